"""Builds the packed copy of a region. A node that cannot be packed runs as before, with zeros at dead tokens."""

import functools
import math
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from onnxmask.analysis.attention import GROUP_QUERY_ATTENTION
from onnxmask.analysis.value_info import get_dtype, get_shape, get_value_info
from onnxmask.graph.dtypes import FLOAT_TYPES, T
from onnxmask.graph.nodes import get_attribute, get_operator, get_present_inputs, is_used
from onnxmask.operators.fill import build_fill
from onnxmask.passes.unpadding.attention_fusion import AttentionFusion, HeadOperand, preserves_rows
from onnxmask.passes.unpadding.attention_masks import reshape_to_heads
from onnxmask.passes.unpadding.branches import list_output_names
from onnxmask.passes.unpadding.dispatch import KEY_FLAGS_KEY, KeyFlags
from onnxmask.passes.unpadding.liveness import Liveness
from onnxmask.passes.unpadding.packing import (
    Packing,
    get_feature_sizes,
    get_packed_dims,
    reshape_from_rows,
    reshape_to_rows,
)
from onnxmask.passes.unpadding.regions import PackedRegion, get_token_outputs, get_zeroed_outputs
from onnxmask.passes.unpadding.token_layout import Layout, Role, flatten_layout, get_axis_size, get_token_axes, has_role
from onnxmask.rewriter.registry import Region
from onnxmask_ops.operators import EXPAND, PACKED_ATTENTION

_EXPAND_OPS = ("Expand", EXPAND.op_type)
_ROTARY_OP = "RotaryEmbedding"

type TokenAxes = tuple[int | None, int | None]  # the batch axis and the token axis


def _find_operand_token_axes(node: ir.Node, index: int, region: PackedRegion) -> TokenAxes | None:
    """Return the batch and token axes of input `index`, which has no layout, or None if it cannot be packed."""
    token_input, operand = region.get_token_inputs(node)[0], node.inputs[index]
    assert operand is not None
    role_axes: dict[Role | None, int | None] = {}
    for axis_index, factors in enumerate(region.layouts[token_input]):
        axis = region.nodes[node].find_by_input(node.inputs.index(token_input), axis_index)
        operand_axis = axis and axis.inputs[index]
        if any(factor.role for factor in factors) and operand_axis is not None:
            if len(factors) == 1:
                role_axes[factors[0].role] = operand_axis
            elif get_shape(operand)[operand_axis] != 1:
                return None
    batch_axis, token_axis = role_axes.get(Role.BATCH), role_axes.get(Role.TOKEN)
    if all(axis_index is None or get_shape(operand)[axis_index] == 1 for axis_index in (batch_axis, token_axis)):
        return None, None
    return None if token_axis is None else (batch_axis, token_axis)


def can_pack(node: ir.Node, region: PackedRegion) -> bool:
    """Return whether `node` can run on the packed form of its inputs in `region`."""
    token_outputs = [value for value in node.outputs if value in region.layouts]
    token_values = [*token_outputs, *region.get_token_inputs(node)]
    if not token_outputs or node in region.masking_nodes or not all(map(region.is_packable, token_values)):
        return False
    if any(factor.role == Role.WEIGHT for value in token_values for factor in flatten_layout(region.layouts[value])):
        return False
    operand_indices = [
        index for index, value in enumerate(node.inputs) if value is not None and value not in region.layouts
    ]
    return get_operator(node) not in ("Attention", GROUP_QUERY_ATTENTION) and all(
        _find_operand_token_axes(node, index, region) for index in operand_indices
    )


def list_token_operands(region: PackedRegion) -> Iterator[ir.Value]:
    """Yield the float operands that enter `region` with a value for each token, such as another stream of tokens."""
    for node in (node for node in region.nodes if node not in region.masking_nodes and node not in region.poolings):
        for index, value in enumerate(node.inputs):
            if value is None or value in region.downstream_values or get_value_info(value).dtype not in FLOAT_TYPES:
                continue
            if _find_operand_token_axes(node, index, region) != (None, None):
                yield value


class RegionRewriter:
    """Builds the nodes that replace a region, converting each value between its forms on demand."""

    def __init__(self, graph: ir.Graph, liveness: Liveness, fusions: dict[ir.Node, AttentionFusion]) -> None:
        self.graph, self.liveness, self.fusions = graph, liveness, fusions
        self.builder, self.region = liveness.builder, liveness.region
        self.live_packing = Packing(liveness, liveness.build_live_mask())
        self._packings: dict[ir.Value, Packing] = {}  # the packing in which each value was computed
        self._packed: dict[tuple[ir.Value, Packing], ir.Value] = {}
        self._rows: dict[tuple[ir.Value, Packing], ir.Value] = {}
        self._rotary_rows: dict[tuple[ir.Value, ir.Value], ir.Value] = {}
        self._masked_rows: dict[tuple[ir.Value, Packing], tuple[ir.Value, ir.Value]] = {}
        self._padded = {self.region.root: self.region.root}
        self._replaced: dict[ir.Value, ir.Value] = {}

    @functools.cached_property
    def selected_packing(self) -> Packing:
        """Return the packing of the tokens that a token selection reads."""
        return Packing(self.liveness, self.liveness.is_selected)

    def _iter_required_inputs(self, node: ir.Node, only_selected: bool) -> Iterator[tuple[ir.Value, bool]]:
        """Yield each token input of `node`, and whether only its selected tokens are needed."""
        if node in self.fusions:
            _, query, key, value, terms, _ = self.fusions[node]
            yield query.tensor, only_selected
            yield from (
                (operand, False) for operand in (key.tensor, value.tensor, *(term for term, _ in terms.values()))
            )
        else:
            only_selected = node in self.region.token_selections or (only_selected and can_pack(node, self.region))
            yield from ((operand, only_selected) for operand in self.region.get_token_inputs(node))

    def _find_required_nodes(self) -> dict[ir.Node, bool]:
        """Map the required nodes, in order, to whether only their selected tokens are read."""
        needs_only_selected, required_nodes = dict.fromkeys(get_token_outputs(self.region, self.graph), False), {}
        for node in reversed(self.region.nodes):
            output_flags = [needs_only_selected[value] for value in node.outputs if value in needs_only_selected]
            if output_flags or any(is_used(value) and value not in self.region.layouts for value in node.outputs):
                required_nodes[node] = bool(output_flags) and all(output_flags)
                for value, only_selected in self._iter_required_inputs(node, required_nodes[node]):
                    needs_only_selected[value] = only_selected and needs_only_selected.get(value, True)
        return dict(reversed(required_nodes.items()))

    def get_rows(self, value: ir.Value, packing: Packing) -> ir.Value:
        """Return `value` as rows, with the tokens of `packing`."""
        if (value, packing) not in self._rows:
            source_packing, layout = self._packings.get(value), self.region.layouts[value]
            if source_packing is packing or value is self.region.root:
                rows = reshape_to_rows(self.builder, self.get_packed(value, packing), layout)
            elif source_packing is None:
                rows = packing.pack(self._padded[value], layout)
            else:
                rows = packing.select_rows(self.get_rows(value, source_packing), source_packing)
            self._rows[value, packing] = rows
        return self._rows[value, packing]

    def get_packed(self, value: ir.Value, packing: Packing) -> ir.Value:
        """Return `value` in packed form, with the tokens of `packing`."""
        layout = self.region.layouts[value]
        if value is self.region.root:
            token_axis = get_token_axes(layout)[0]
            return packing.pack_broadcast_operand(value, 1 - token_axis, token_axis)
        if (value, packing) not in self._packed:
            self._packed[value, packing] = reshape_from_rows(self.builder, self.get_rows(value, packing), layout)
        return self._packed[value, packing]

    def get_padded(self, value: ir.Value) -> ir.Value:
        """Return `value` in padded form."""
        if value in self.region.layouts and value not in self._padded:
            self._padded[value] = self.live_packing.unpack(
                self.get_rows(value, self.live_packing), self.region.layouts[value]
            )
        return self._padded.get(value, value)

    def _get_packed_input(self, node: ir.Node, index: int, packing: Packing) -> ir.Value | None:
        value = node.inputs[index]
        if value is None or value in self.region.layouts:
            return value and self.get_packed(value, packing)
        batch_axis, token_axis = _find_operand_token_axes(node, index, self.region) or (None, None)
        return value if token_axis is None else packing.pack_broadcast_operand(value, batch_axis, token_axis)

    def _gather_rotary_caches(self, inputs: list[ir.Value | None]) -> list[ir.Value | None]:
        """Replace RotaryEmbedding's position_ids with the cache rows that they select.

        With position_ids, onnxruntime rejects a sequence that is longer than the caches, as the packed one may be.
        """
        x, cos_cache, sin_cache, position_ids, *_ = (*inputs, None)
        if cos_cache is None or sin_cache is None or position_ids is None:
            return inputs
        for cache in (cos_cache, sin_cache):
            if (cache, position_ids) not in self._rotary_rows:
                self._rotary_rows[cache, position_ids] = self.builder.Gather(cache, position_ids)
        return [x, self._rotary_rows[cos_cache, position_ids], self._rotary_rows[sin_cache, position_ids]]

    def _pack_node(self, node: ir.Node, packing: Packing) -> None:
        builder, first_input, result = self.builder, get_present_inputs(node)[0], node.outputs[0]
        self._packings.update({value: packing for value in node.outputs if value in self.region.layouts})
        outputs: Sequence[ir.Value]
        if preserves_rows(node, self.region):  # no node is built until a consumer needs the packed form
            self._rows[result, packing] = self.get_rows(first_input, packing)
            return
        if get_operator(node) in _EXPAND_OPS:
            target_shape = builder.constant(
                [abs(size) for size in get_packed_dims(self.region.layouts[result])], T.INT64
            )
            outputs = builder.copy_node(node, [self.get_packed(first_input, packing), target_shape])
        else:
            inputs = [self._get_packed_input(node, index, packing) for index in range(len(node.inputs))]
            outputs = builder.copy_node(
                node, self._gather_rotary_caches(inputs) if get_operator(node) == _ROTARY_OP else inputs
            )
        for old_output, new_output in zip(node.outputs, outputs, strict=True):
            if old_output in self.region.layouts:
                self._packed[old_output, packing] = new_output
            else:
                self._replaced[old_output] = new_output

    def _copy_padded_node(self, node: ir.Node) -> None:
        outputs = self.builder.copy_node(node, [value and self.get_padded(value) for value in node.inputs])
        for old_output, new_output in zip(node.outputs, outputs, strict=True):
            (self._padded if old_output in self.region.layouts else self._replaced)[old_output] = new_output

    def _rewrite_token_selection(self, node: ir.Node) -> None:
        builder, x = self.builder, get_present_inputs(node)[0]
        source_packing = self._packings.get(x, self.live_packing)
        row_indices = builder.Gather(
            builder.flatten(source_packing.row_indices), self.liveness.build_selected_indices(node)
        )
        new_values = {node.outputs[0]: builder.Gather(self.get_rows(x, source_packing), row_indices)}
        if consumers := self.region.recurrent_consumers.get(node):
            for consumer in consumers.nodes:
                outputs = builder.copy_node(
                    consumer, [value and new_values.get(value, value) for value in consumer.inputs]
                )
                new_values.update(zip(consumer.outputs, outputs, strict=True))
            for consumer in consumers.nodes:  # their token inputs differ at the padding, so they replace nothing
                new_values.pop(get_present_inputs(consumer)[0], None)
        self._replaced.update(new_values)

    def _split_masked_rows(self, bias: ir.Value, queries: Packing) -> tuple[ir.Value, ir.Value]:
        """Return `bias` with its fully masked rows cleared, and [queries, heads, 1] factors that zero those rows."""
        if (bias, queries) not in self._masked_rows:
            builder, region, dtype = self.builder, self.region, get_dtype(bias)
            row_maximum = builder.cast(builder.ReduceMax(self.liveness.replace_nan(bias), axes=[3]), T.FLOAT)
            has_key = builder.Greater(row_maximum, builder.constant(-math.inf, T.FLOAT))
            factors = builder.Expand(
                builder.cast(has_key, dtype),
                region.sizes.build_vector(builder, [region.batch_size, 1, region.sequence_length, 1]),
            )
            factors = builder.GatherND(builder.transpose(factors, [0, 2, 1, 3]), queries.coordinates)
            self._masked_rows[bias, queries] = builder.Where(has_key, bias, builder.make_zero(dtype)), factors
        return self._masked_rows[bias, queries]

    def _build_packed_attention(self, node: ir.Node, queries: Packing) -> None:
        builder, region, keys = self.builder, self.region, self.live_packing
        attention, query, key, value, terms, attributes = self.fusions[node]

        def reshape_operand(operand: HeadOperand, packing: Packing) -> ir.Value:
            return builder.Reshape(self.get_rows(operand.tensor, packing), [-1, operand.head_count, operand.head_size])

        term_inputs = {
            name: reshape_to_heads(builder, self.get_padded(term), layout, region.batch_size, region.sizes)
            for name, (term, layout) in terms.items()
        }
        row_factors = None
        if attention.scores is None:
            term_inputs["bias"] = self.liveness.build_attention_mask(attention)
            if self.liveness.may_produce_nan(
                term_inputs["bias"]
            ):  # `nan_to_zero` would zero more than the fully masked rows
                term_inputs["bias"], row_factors = self._split_masked_rows(term_inputs["bias"], queries)
                attributes = attributes | {"nan_to_zero": 0}
        (result,) = builder.canonical(
            PACKED_ATTENTION,
            *(reshape_operand(query, queries), reshape_operand(key, keys), reshape_operand(value, keys)),
            *(queries.sequence_offsets, keys.sequence_offsets, queries.token_positions, keys.token_positions),
            *map(term_inputs.get, ("bias", "mask", "offset")),
            **attributes,
        )
        output, result = node.outputs[0], result if row_factors is None else builder.Mul(result, row_factors)
        self._packings[output] = queries
        self._rows[output, queries] = builder.Reshape(
            result, [-1, math.prod(get_feature_sizes(region.layouts[output]))]
        )

    def _rewrite_shape_consumer(self, node: ir.Node) -> ir.Value:
        builder, region, x = self.builder, self.region, self.region.get_token_inputs(node)[0]
        if node.op_type == "CastLike":
            return builder.cast(get_present_inputs(node)[0], get_dtype(x))
        if node.op_type == "Size":
            return region.sizes.build_scalar(builder, get_axis_size(flatten_layout(region.layouts[x])))
        axes = region.layouts[x][get_attribute(node, "start", 0) : get_attribute(node, "end")]
        return region.sizes.build_vector(builder, list(map(get_axis_size, axes)))

    def build_replacement(self) -> Region:
        """Build the new nodes, and return the values that they replace."""
        region = self.region
        self._replaced = {node.outputs[0]: self._rewrite_shape_consumer(node) for node in region.shape_consumers}
        for node, only_selected in self._find_required_nodes().items():
            if node in self.fusions:
                self._build_packed_attention(node, self.selected_packing if only_selected else self.live_packing)
            elif node in region.token_selections:
                self._rewrite_token_selection(node)
            elif can_pack(node, region):
                self._pack_node(node, self.selected_packing if only_selected else self.live_packing)
            else:
                self._copy_padded_node(node)
        for value in get_token_outputs(region, self.graph):
            if value in self._packings:
                self._replaced[value] = self.live_packing.unpack(
                    self.get_rows(value, self.live_packing), region.layouts[value], self.liveness.is_real
                )
            else:
                self._replaced[value] = zero_padded_tokens(self.liveness, self._padded[value], region.layouts[value])
        selects_tokens = len(region.token_selections) > len(region.recurrent_consumers)
        region.attentions[0].node.meta[KEY_FLAGS_KEY] = KeyFlags(self.liveness.key_flags[0], selects_tokens)
        output_names = list_output_names(get_zeroed_outputs(region, self.graph), self.graph)
        return Region(
            region.attentions[0].node, self.builder, self._replaced, zeroed_outputs=output_names, graph=self.graph
        )


def zero_padded_tokens(liveness: Liveness, x: ir.Value, layout: Layout) -> ir.Value:
    """Zero the tokens of `x` that `liveness` marks as not real. `x` has the padded `layout`, and any cache is kept."""
    builder, region, factors = liveness.builder, liveness.region, flatten_layout(layout)
    is_kept, (total_length,) = liveness.is_real, (factor.size for factor in factors if factor.is_token)
    if total_length != region.sequence_length:
        cache_shape = builder.Sub(
            region.sizes.build_vector(builder, [region.batch_size, total_length]),
            builder.concat([0], builder.shape(is_kept, 1)),
        )
        is_kept = builder.Concat(build_fill(builder, cache_shape, builder.constant(True, T.BOOL)), is_kept, axis=1)
    if next(factor for factor in factors if factor.role).is_token:
        is_kept = builder.transpose(is_kept, [1, 0])
    if any(len(axis) > 1 for axis in layout):
        is_kept = region.sizes.build_reshape(
            builder, is_kept, [factor.size if factor.role else 1 for factor in factors]
        )
        is_kept = builder.Expand(is_kept, region.sizes.build_vector(builder, [factor.size for factor in factors]))
        is_kept = region.sizes.build_reshape(builder, is_kept, list(map(get_axis_size, layout)))
    else:
        is_kept = builder.Squeeze(is_kept, axes=[1]) if region.batch_size == 1 else is_kept
        is_kept = builder.unsqueeze(is_kept, [index for index, axis in enumerate(layout) if not has_role(axis)])
    return builder.Where(is_kept, x, builder.make_zero(get_dtype(x)))
