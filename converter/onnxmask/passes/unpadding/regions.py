"""Traces the tokens from a root tensor to the nodes that pool them, select from them or output them."""

import functools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_ir as ir

from onnxmask.analysis.attention import GROUP_QUERY_ATTENTION
from onnxmask.analysis.axis_map import AxisMap, AxisMapping, get_axis_map
from onnxmask.analysis.data_propagation import get_slices
from onnxmask.analysis.dims import Dim, Symbol
from onnxmask.analysis.selects import SELECT_OPS, match_select
from onnxmask.analysis.value_info import get_rank, get_shape, get_value_info
from onnxmask.graph.nodes import (
    UnknownError,
    get_attribute,
    get_axis,
    get_inputs,
    get_operator,
    get_optional_input,
    get_present_inputs,
    get_subgraphs,
    is_used,
    iter_all_inputs,
)
from onnxmask.passes.unpadding.attention_masks import (
    AttentionMatch,
    get_mask_input,
    match_softmax,
    may_mask_single_queries,
    split_scores,
)
from onnxmask.passes.unpadding.declines import format_node
from onnxmask.passes.unpadding.layout_propagation import (
    TokenMixingError,
    UnprovenLayoutError,
    prepend_cache,
    propagate_layouts,
)
from onnxmask.passes.unpadding.recurrent_consumers import RecurrentConsumers, match_recurrent_consumers
from onnxmask.passes.unpadding.token_layout import (
    DimResolver,
    Factor,
    Layout,
    Role,
    flatten_layout,
    get_axis_size,
    get_token_axes,
    has_role,
    make_feature_axis,
)

_MAX_SELECTED_TOKEN_COUNT = 8  # per sequence, for a Slice
_MAX_POOLING_DISTANCE = 8  # in nodes, before the node that reads all tokens


class MaskedPooling(NamedTuple):
    """A node that discards tokens by its own mask. Its output is correct at every position, including padding."""

    mask: ir.Value
    reads_where_true: bool  # whether it keeps the tokens where the mask is true, or where it is false
    mask_axes: tuple[int | None, ...]  # for each axis of the tokens, the matching axis of the mask
    layout: Layout  # of the tokens


@dataclass
class PackedRegion:
    """The nodes that process one stream of tokens, and the layouts of their values."""

    root: ir.Value
    origin: ir.Value  # the token ids from which the root is looked up, or else the root
    opset: int
    sizes: DimResolver
    batch_size: Dim
    sequence_length: Dim
    layouts: dict[ir.Value, Layout]  # of the values that depend on the tokens, position by position
    nodes: dict[ir.Node, AxisMap] = field(default_factory=dict)  # the consumers of those values, in order
    shape_consumers: list[ir.Node] = field(default_factory=list)  # these read only a shape or a type
    attentions: list[AttentionMatch] = field(default_factory=list)
    poolings: dict[ir.Node, MaskedPooling] = field(default_factory=dict)
    token_selections: list[ir.Node] = field(default_factory=list)  # as in a classifier's head
    cache_outputs: list[ir.Value] = field(default_factory=list)  # of GroupQueryAttention; zero at dead tokens
    recurrent_consumers: dict[ir.Node, RecurrentConsumers] = field(default_factory=dict)  # by token selection
    assumes_batch_size: bool = False  # whether an operand with an unproven batch size is added to the tokens
    downstream_values: set[ir.Value] = field(default_factory=set)  # every value computed from the tokens

    @functools.cached_property
    def masking_nodes(self) -> set[ir.Node]:
        """Return the steps of all attentions, whose outputs matter at dead tokens too. Valid only after tracing."""
        return {step.node for attention in self.attentions for step in attention.steps}

    def get_token_inputs(self, node: ir.Node) -> list[ir.Value]:
        """Return the inputs of `node` that have a token axis."""
        return [value for value in get_present_inputs(node) if value in self.layouts]

    def is_packable(self, value: ir.Value) -> bool:
        """Return whether `value` has a static number of elements for each token."""
        factors = flatten_layout(self.layouts[value])
        token_sizes = [factor.size for factor in factors if factor.is_token]
        return token_sizes == [self.sequence_length] and all(
            factor.role or isinstance(factor.size, int) for factor in factors
        )


class PaddingRequiredError(Exception):
    """A node may read the dead tokens of a value."""

    def __init__(self, node: ir.Node, region: PackedRegion, cause: TokenMixingError) -> None:
        super().__init__(f"{format_node(node)} {cause.verdict}: {cause}")
        self.node, self.region = node, region

    @property
    def padded_values(self) -> set[ir.Value]:
        """Return the values that must stay padded: the node's inputs, and those from which they are computed."""
        needed = {value for value in iter_all_inputs(self.node) if value in self.region.layouts}
        for node in reversed(self.region.nodes):
            if not needed.isdisjoint(node.outputs):
                needed.update(self.region.get_token_inputs(node))
        return needed


def match_token_lookup(
    value: ir.Value, axis_indices: Sequence[int | None], opset: int
) -> tuple[int, list[int | None]] | None:
    """Match a `value` that is looked up, cast or dequantized token by token, at `opset`.

    Returns:
        The index of the input that holds the tokens, and the axes of that input which map to `axis_indices`.
    """
    node = value.producer()
    if node is None or node.op_type not in ("Gather", "GatherBlockQuantized", "DequantizeLinear", "Cast"):
        return None
    index, axis_map = int(node.op_type.startswith("Gather")), get_axis_map(node, opset)
    axes = [None if axis_index is None else axis_map.find_by_output(0, axis_index) for axis_index in axis_indices]
    input_axes = [axis and axis.inputs[index] for axis in axes]
    return (
        (index, input_axes)
        if [axis is None for axis in input_axes] == [axis is None for axis in axis_indices]
        else None
    )


def _create_region(root: ir.Value, batch_axis: int, opset: int) -> PackedRegion:
    """Create the region of `root`, which is [batch, tokens, features] or [tokens, batch, features]."""
    sizes, origin = DimResolver(), root
    axis_indices: Sequence[int | None] = [batch_axis, 1 - batch_axis]
    while lookup := match_token_lookup(origin, axis_indices, opset):
        input_index, axis_indices = lookup
        origin = get_inputs(origin.producer(), input_index + 1)[input_index]  # type: ignore[arg-type]
    batch_size, sequence_length = (sizes.register_axis(origin, axis_index or 0) for axis_index in axis_indices)
    axes = [() if batch_size == 1 else (Factor(batch_size, Role.BATCH),), (Factor(sequence_length, Role.TOKEN),)]
    layout = (axes[batch_axis], axes[1 - batch_axis], make_feature_axis(get_shape(root)[2]))
    return PackedRegion(
        root, origin, opset, sizes, batch_size, sequence_length, {root: layout}, downstream_values={root}
    )


def _reads_only_metadata(node: ir.Node, region: PackedRegion) -> bool:
    op_type = get_operator(node)
    return op_type in ("Shape", "Size") or (op_type == "CastLike" and node.inputs[0] not in region.layouts)


def _is_token_selection(node: ir.Node, axis_map: AxisMap, region: PackedRegion) -> bool:
    """Return whether `node` selects a few whole tokens of each sequence."""
    if get_operator(node) not in ("Gather", "GatherND", "Slice") or region.get_token_inputs(node) != [node.inputs[0]]:
        return False
    x = get_present_inputs(node)[0]
    *leading, last = region.layouts[x]
    has_only_role_axes = all(factor.role for axis in leading for factor in axis) and not has_role(last)
    if not (region.is_packable(x) and has_only_role_axes and axis_map.find_by_input(0, len(leading))):
        return False
    if node.op_type != "Slice":
        return True
    slices = [axis_slice for axis, axis_slice in get_slices(node).items() if not axis_map.find_by_input(0, axis)]
    return all(
        axis_slice and axis_slice.step == 1 and len(range(2**40)[axis_slice]) <= _MAX_SELECTED_TOKEN_COUNT
        for axis_slice in slices
    )


def _selects_every_token(node: ir.Node, region: PackedRegion) -> bool:
    """Return whether the token selection `node` has as many tokens as the batch, or a dynamic number of sequences."""
    sizes = [region.sizes.resolve(dim) for dim in (get_value_info(node.outputs[0]).shape or ())[:-1]]
    if region.sequence_length not in sizes:
        return False
    sizes.remove(region.sequence_length)
    counts = [size for size in sizes if isinstance(size, int)]
    return len(counts) < len(sizes) or (isinstance(region.batch_size, int) and math.prod(counts) >= region.batch_size)


def _visit_permutation(node: ir.Node, region: PackedRegion) -> None:
    """Record the recurrent layers that ignore the padding which `node` gathers, or raise TokenMixingError."""
    consumers, layout = match_recurrent_consumers(node), region.layouts[get_present_inputs(node)[0]]
    if consumers is None or [factor.role for factor in layout[consumers.batch_axis]] == [Role.TOKEN]:
        raise TokenMixingError(
            "it gathers whole sequences with their padding, so no token could be skipped. "
            "Reorder the batch before the layers, or outside the model"
        )
    region.recurrent_consumers[node] = consumers


def _visit_softmax(node: ir.Node, region: PackedRegion) -> dict[ir.Value, Layout] | None:
    """Record `node` as an attention and return the layout of its weights, if it normalizes over tokens."""
    *leading, keys = layout = region.layouts[get_present_inputs(node)[0]]
    is_last_axis = get_axis(node, len(layout), -1 if region.opset >= 13 else 1) == len(leading)
    if not is_last_axis or [factor.role for factor in keys] != [Role.TOKEN]:
        if may_mask_single_queries(match_softmax(node, region.layouts), region.layouts):
            raise TokenMixingError(
                "minus infinity in its mask may make a padded row NaN, which later reaches real tokens"
            )
        return None
    *heads, queries = split_scores(layout)[:-1]
    if has_role(tuple(flatten_layout(tuple(heads))[1:])) or get_token_axes(tuple(heads)):
        raise UnprovenLayoutError("its scores are not laid out as [batch, heads, queries, keys]")
    if has_role(queries) and queries != (Factor(region.sequence_length, Role.TOKEN),):
        raise UnprovenLayoutError("its query axis merges the tokens with another axis")
    region.attentions.append(match_softmax(node, region.layouts))
    return {node.outputs[0]: (*leading, (Factor(keys[0].size, Role.WEIGHT),))}


def _visit_attention(node: ir.Node, region: PackedRegion) -> dict[ir.Value, Layout]:
    """Record an Attention `node` whose keys and values are the tokens. Its queries may belong to another sequence."""
    query, key, value = get_inputs(node, 3)
    token_inputs = region.get_token_inputs(node)
    if get_optional_input(node, 6):
        raise UnprovenLayoutError("nonpad_kv_seqlen is not supported. Pass the padding as attn_mask")
    if any(map(is_used, node.outputs[3:])):
        raise UnprovenLayoutError("its qk_matmul_output is used. Export the model without attention weights")
    if not {key, value} <= set(token_inputs) <= {query, key, value}:
        raise UnprovenLayoutError("its keys and values are not both computed from the tokens, or its mask or cache is")
    keys, values = (_get_head_layout(operand, get_attribute(node, "kv_num_heads"), region) for operand in (key, value))
    if (cache := get_optional_input(node, 4)) is not None:
        total_length = (
            get_shape(node.outputs[1])[2] if node.outputs[1:] and get_value_info(node.outputs[1]).shape else Symbol()
        )
        keys, values = (prepend_cache(operand, cache, total_length, 2, region.sizes) for operand in (keys, values))
    results = {
        output: layout for output, layout in zip(node.outputs[1:], (keys, values), strict=False) if is_used(output)
    }
    if query in token_inputs:
        batch, heads, queries, _ = _get_head_layout(query, get_attribute(node, "q_num_heads"), region)
        rank_3_layout = (batch, queries, make_feature_axis(get_axis_size((*heads, *values[3]))))
        results[node.outputs[0]] = rank_3_layout if get_rank(query) == 3 else (batch, heads, queries, values[3])
    else:
        heads, queries = (), make_feature_axis(region.sizes.register_axis(query, -2))
    region.attentions.append(AttentionMatch(node, (keys[0], heads, queries, keys[2]), [], None))
    return results


def _visit_group_query_attention(node: ir.Node, region: PackedRegion) -> dict[ir.Value, Layout]:
    """Record a GroupQueryAttention `node`. It runs padded, so that it can still update its cache in place."""
    operands = [value for value in node.inputs[:3] if value is not None]
    if get_mask_input(node) is None or region.get_token_inputs(node) != operands:
        raise UnprovenLayoutError("its query, key and value are not the only inputs that are computed from the tokens")
    if any(map(is_used, node.outputs[3:])):
        raise UnprovenLayoutError("its output_qk is used. Export the model without attention weights")
    if get_attribute(node, "kv_cache_bit_width") or get_attribute(node, "sliding_window_cache"):
        raise UnprovenLayoutError("a quantized or sliding-window cache is not supported")
    caches = [value for value in node.outputs[1:3] if is_used(value)]
    if consumer := next((consumer for value in caches for consumer in value.consumers()), None):
        raise UnprovenLayoutError(f"its cache is not traced into {format_node(consumer)}")
    # With one head, each operand has the layout [batch, 1, tokens, features].
    (batch, _, tokens, _), *_ = (_get_head_layout(operand, 1, region) for operand in operands)
    region.attentions.append(AttentionMatch(node, (batch, (), tokens, tokens), [], None))
    region.cache_outputs += caches
    return {node.outputs[0]: (batch, tokens, make_feature_axis(get_shape(node.outputs[0])[2]))}


def _get_head_layout(x: ir.Value, head_count: int, region: PackedRegion) -> Layout:
    """Return the layout of `x`, as [batch, heads, tokens, head size]. `head_count` splits an `x` of rank 3."""
    layout: Layout | None = region.layouts[x]
    if layout and len(layout) == 3:
        layout = region.sizes.reshape_layout(layout, [region.batch_size, region.sequence_length, head_count, None])
        layout = layout and (layout[0], layout[2], layout[1], layout[3])
    if not layout or not region.is_packable(x) or has_role(layout[1] + layout[3]):
        raise UnprovenLayoutError(f"its input {x.name!r} does not have a static head count and head size")
    if layout[2] != (Factor(region.sequence_length, Role.TOKEN),) or get_axis_size(layout[0]) != region.batch_size:
        raise UnprovenLayoutError(f"its input {x.name!r} is not laid out as [batch, heads, tokens, head size]")
    return layout


def _infer_output_layouts(node: ir.Node, region: PackedRegion) -> dict[ir.Value, Layout]:
    op_type, axis_map = get_operator(node), get_axis_map(node, region.opset)
    region.nodes[node] = axis_map
    if node in region.poolings:
        return {}
    if get_subgraphs(node):
        raise UnprovenLayoutError("the tokens enter its subgraph")
    if op_type == "Attention":
        return _visit_attention(node, region)
    if op_type == GROUP_QUERY_ATTENTION:
        return _visit_group_query_attention(node, region)
    if op_type == "Softmax" and (weights := _visit_softmax(node, region)):
        return weights
    if op_type == "DynamicQuantizeLinear":  # its range is then that of the live tokens
        axes = range(get_rank(get_present_inputs(node)[0]))
        region.nodes[node] = axis_map = AxisMap([AxisMapping((axis,), (axis, None, None)) for axis in axes])
    try:
        return propagate_layouts(node, axis_map, region.layouts, region.sizes)
    except TokenMixingError:
        if not _is_token_selection(node, axis_map, region):
            raise
    if _selects_every_token(node, region):
        _visit_permutation(node, region)
    region.token_selections.append(node)
    return {}


def _visit_node(node: ir.Node, region: PackedRegion) -> None:
    inputs = list(iter_all_inputs(node))
    token_input = next((value for value in inputs if value in region.layouts), None)
    if token_input is not None and _reads_only_metadata(node, region):
        region.shape_consumers.append(node)
        inputs = [value for value in inputs if value not in region.layouts]
    elif token_input is not None:
        try:
            results = _infer_output_layouts(node, region)
        except TokenMixingError as error:
            raise PaddingRequiredError(node, region, error) from None
        except UnknownError as error:
            raise PaddingRequiredError(node, region, UnprovenLayoutError(str(error))) from None
        for value, layout in results.items():
            for size, axis in zip(get_value_info(value).shape or (), layout, strict=False):
                region.sizes.equate(size, axis)
            if get_token_axes(layout):
                region.layouts[value] = layout
    if not region.downstream_values.isdisjoint(inputs):
        region.downstream_values.update(node.outputs)


def _match_pooling(node: ir.Node, region: PackedRegion, input_dependent: Collection[ir.Value]) -> MaskedPooling | None:
    token_inputs = region.get_token_inputs(node)
    select = match_select(node) if get_operator(node) in SELECT_OPS else None
    if len(token_inputs) != 1 or not region.is_packable(token_inputs[0]):
        return None
    layout = region.layouts[token_inputs[0]]
    other_inputs = [value for value in get_present_inputs(node) if value is not token_inputs[0]]
    if select is None and (get_operator(node) not in ("Mul", "MatMul") or not other_inputs):
        return None
    mask = select.condition if select else other_inputs[0]
    axis_map = get_axis_map(node, region.opset)
    index = node.inputs.index(token_inputs[0])
    if mask not in input_dependent or mask in region.downstream_values or get_value_info(mask).shape is None:
        return None
    input_to_mask_axis = {
        axis.inputs[index]: axis.inputs[node.inputs.index(mask)] for axis in (*axis_map.kept, *axis_map.reduced)
    }
    mask_axes = tuple(input_to_mask_axis.get(axis) for axis in range(len(layout)))
    mask_token_axis = mask_axes[get_token_axes(layout)[0]]
    if (
        mask_token_axis is None
        or get_shape(mask)[mask_token_axis] == 1
        or any(len(axis) > 1 for axis in layout if has_role(axis))
    ):
        return None
    return MaskedPooling(mask, select is None or select.true_value is token_inputs[0], mask_axes, layout)


def _find_pooling_before(
    node: ir.Node | None, region: PackedRegion, input_dependent: Collection[ir.Value]
) -> tuple[ir.Node, MaskedPooling] | None:
    """Return the nearest masked pooling at or before `node` that `region` does not have yet."""
    for _ in range(_MAX_POOLING_DISTANCE):
        if node is None or node in region.poolings or len(set(region.get_token_inputs(node))) != 1:
            return None
        if pooling := _match_pooling(node, region, input_dependent):
            return node, pooling
        node = region.get_token_inputs(node)[0].producer()
    return None


def get_token_outputs(region: PackedRegion, graph: ir.Graph) -> list[ir.Value]:
    """Return the outputs of `graph` that have a token axis in `region`."""
    return [value for value in graph.outputs if value in region.layouts and value is not region.root]


def get_zeroed_outputs(region: PackedRegion, graph: ir.Graph) -> list[ir.Value]:
    """Return the outputs of `graph` that are zero at masked positions once `region` is unpadded."""
    return [*get_token_outputs(region, graph), *region.cache_outputs]


def trace_region(
    nodes: Sequence[ir.Node], root: ir.Value, batch_axis: int, opset: int, input_dependent: Collection[ir.Value]
) -> PackedRegion:
    """Trace the tokens from a root tensor, restarting whenever another masked pooling is found.

    Args:
        nodes: The nodes after `root`, in topological order.
        root: A tensor of rank 3 whose last axis holds features.
        batch_axis: The batch axis of `root`, 0 or 1. The other of the two holds the tokens.
        opset: The version of the default domain.
        input_dependent: The values that depend on the elements of a graph input.

    Raises:
        PaddingRequiredError: A node may read dead tokens.
    """
    poolings: dict[ir.Node, MaskedPooling] = {}
    while True:
        region = _create_region(root, batch_axis, opset)
        region.poolings = dict(poolings)
        try:
            for node in nodes:
                _visit_node(node, region)
        except PaddingRequiredError as error:
            match = _find_pooling_before(error.node, region, input_dependent)
            if match is None:
                raise
        else:
            token_outputs = (value for value in region.layouts if value.is_graph_output())
            matches = (_find_pooling_before(value.producer(), region, input_dependent) for value in token_outputs)
            match = next(filter(None, matches), None)
            if match is None:
                return region
        poolings[match[0]] = match[1]
