"""Finds the regions that masked attention works on, and decides whether to unpad each."""

import itertools
from collections.abc import Collection, Iterator
from dataclasses import replace

import onnx_ir as ir

from onnxmask.analysis.attention import GROUP_QUERY_ATTENTION, PRODUCT_OPS, find_attention_values
from onnxmask.analysis.dims import Symbol
from onnxmask.analysis.mask_values import (
    CERTAIN_MASK_MAGNITUDE,
    SAFE_MASK_MAGNITUDE,
    get_source_magnitude,
    is_below_magnitude,
)
from onnxmask.analysis.value_info import get_shape, get_value_info
from onnxmask.graph.dtypes import FLOAT_TYPES, T
from onnxmask.graph.nodes import (
    get_operator,
    get_present_inputs,
    iter_all_inputs,
    iter_nodes,
)
from onnxmask.passes.unpadding.attention_fusion import find_fusions
from onnxmask.passes.unpadding.attention_masks import AttentionMatch, get_mask_terms
from onnxmask.passes.unpadding.branches import get_main_graph, iter_output_uses, iter_scopes, list_output_names
from onnxmask.passes.unpadding.declines import ATTENTION_OPS, explain_missing_region, format_node, may_have_input_mask
from onnxmask.passes.unpadding.dispatch import KEY_FLAGS_KEY
from onnxmask.passes.unpadding.isolation import prove_isolation
from onnxmask.passes.unpadding.liveness import DEFAULT_MARGINS, Liveness, SafetyMargins
from onnxmask.passes.unpadding.mask_diagonal import has_unmasked_diagonal
from onnxmask.passes.unpadding.regions import PackedRegion, PaddingRequiredError, get_zeroed_outputs, trace_region
from onnxmask.passes.unpadding.rewrite import RegionRewriter, can_pack, list_token_operands
from onnxmask.passes.unpadding.token_layout import get_token_axes
from onnxmask.report import DeclineKind
from onnxmask.rewriter.builder import Builder, TargetConfig
from onnxmask.rewriter.graph_rewriter import GraphRewriter
from onnxmask.rewriter.registry import Declined, Region, graph_pass
from onnxmask.rules import RULES
from onnxmask_ops.operators import PACKED_ATTENTION

_ADVICE = "--unpad would skip the padded tokens"
_DECOMPOSITION_RULES = ("sum_of_scores", "onnxruntime_matmul", "onnxruntime_rotary_embedding", "onnxruntime_attention")

_NAN_PRODUCING_OPS = (
    "Softmax",
    "LogSoftmax",
    "Div",
    "Reciprocal",
    "Log",
    "Sqrt",
    "Pow",
    "Attention",
    PACKED_ATTENTION.op_type,
)
_WEIGHTED_OPS = (
    *PRODUCT_OPS,
    "Gemm",
    "Conv",
    *(f"com.microsoft::{name}" for name in ("QGemm", "MatMulNBits", "MatMulBnb4")),
)
_MIN_OPSET = 11


def _find_input_dependent_values(graph: ir.Graph) -> set[ir.Value]:
    """Return the values that depend on the elements of a model input, in `graph` and the graphs around it."""
    graph = get_main_graph(graph)
    input_dependent = {value for value in graph.inputs if not get_value_info(value).foldable}
    for node in iter_nodes(graph):
        if node.op_type not in ("Shape", "Size") and not input_dependent.isdisjoint(iter_all_inputs(node)):
            input_dependent.update(node.outputs)
    return input_dependent


def _find_roots(graph: ir.Graph, input_dependent: Collection[ir.Value]) -> list[ir.Value]:
    """Return the tensors upstream of any attention's values that may be [batch, tokens, features], in graph order."""
    attention_nodes = (node for node in graph if get_operator(node) in ATTENTION_OPS)
    pending, visited = list(filter(None, map(find_attention_values, attention_nodes))), set()
    while pending:
        value = pending.pop()
        if value in input_dependent and value not in visited and get_value_info(value).dtype not in (T.BOOL, T.INT64):
            visited.add(value)
            pending += get_present_inputs(node) if (node := value.producer()) else []
    captured = (value for node in graph for value in get_present_inputs(node) if value.graph is not graph)
    candidates = dict.fromkeys((*graph.inputs, *captured, *(output for node in graph for output in node.outputs)))
    ordered = filter(visited.__contains__, candidates)
    shapes = ((value, get_value_info(value).shape or ()) for value in ordered)
    return [value for value, shape in shapes if len(shape) == 3 and isinstance(shape[2], int) and shape[2] > 1]


def _get_input_dims(graph: ir.Graph) -> set[Symbol]:
    inputs = get_main_graph(graph).inputs
    return {dim for value in inputs for dim in get_value_info(value).shape or () if isinstance(dim, Symbol)}


def _may_broadcast_root(region: PackedRegion, roots: Collection[ir.Value], input_dims: Collection[Symbol]) -> bool:
    """Return whether the root may have one token or one sequence, as a slice may, and be broadcast before attention.

    A dim of a graph input is not broadcast by tensors that are sized from it, such as position embeddings.
    """
    for node in itertools.takewhile(lambda node: node is not region.attentions[0].node, region.nodes):
        root_inputs = [value for value in get_present_inputs(node) if value in roots and node.outputs[0] in roots]
        for value in filter(region.layouts.__contains__, root_inputs):
            for input_dim, output_dim in zip(get_shape(value), get_shape(node.outputs[0]), strict=True):
                is_broadcast = (
                    isinstance(input_dim, Symbol)
                    and isinstance(output_dim, Symbol)
                    and output_dim.broadcast_of
                    and input_dim != output_dim
                )
                if is_broadcast and (
                    input_dim not in input_dims or any(operand not in region.layouts for operand in root_inputs)
                ):
                    return True
    return False


def _has_unbroadcast_values(region: PackedRegion, graph: ir.Graph) -> bool:
    """Return whether the first attention's values have the root's token dim, and all inputs have its batch dim.

    Weights @ values does not broadcast over keys, so a term that only queries and keys have, like DETR's positions,
    cannot add tokens.
    """
    token_axis, root_shape = get_token_axes(region.layouts[region.root])[0], get_shape(region.root)
    values = find_attention_values(region.attentions[0].node)
    input_shapes = (get_value_info(value).shape for value in get_main_graph(graph).inputs)
    return (
        values is not None
        and (get_value_info(values).shape or ())[-2:-1] == (root_shape[token_axis],)
        and all(shape is not None and shape[:1] in ((), (root_shape[1 - token_axis],)) for shape in input_shapes)
    )


def _is_masked(attention: AttentionMatch, region: PackedRegion, input_dependent: Collection[ir.Value]) -> bool:
    takes_lengths = get_operator(attention.node) == GROUP_QUERY_ATTENTION
    return any(
        term in input_dependent and (takes_lengths or (get_value_info(term).shape or (1,))[-1] != 1)
        for term in get_mask_terms(attention, region.layouts)
    )


def _find_masked_attention(region: PackedRegion, input_dependent: Collection[ir.Value]) -> ir.Node | None:
    masked = (attention for attention in region.attentions if _is_masked(attention, region, input_dependent))
    return next((attention.node for attention in masked), None)


def _find_query_masked_attention(region: PackedRegion, input_dependent: Collection[ir.Value]) -> ir.Node | None:
    """Return an attention of `region`, which masks no key, whose scores still have a term from an input."""
    for attention in region.attentions:
        if any(term in input_dependent for term in get_mask_terms(attention, region.layouts)):
            return attention.node
    return None


def _get_mask_magnitude(attention: AttentionMatch, region: PackedRegion) -> float:
    terms = get_mask_terms(attention, region.layouts)
    return (
        float("inf")
        if attention.scores is None
        and (get_value_info(terms[0]).dtype == T.BOOL or get_operator(attention.node) == GROUP_QUERY_ATTENTION)
        else get_source_magnitude(terms)
    )


def _find_decline_reason(region: PackedRegion, graph: ir.Graph, input_dependent: Collection[ir.Value]) -> str | None:
    for attention in region.attentions:
        name = format_node(attention.node)
        if not _is_masked(attention, region, input_dependent):
            return f"{name} attends to padded tokens: no input masks its keys"
        if not region.downstream_values.isdisjoint(get_mask_terms(attention, region.layouts)):
            return f"the mask of {name} is computed from the tokens, or from the shape of a tensor that attends to them"
        if is_below_magnitude(_get_mask_magnitude(attention, region), CERTAIN_MASK_MAGNITUDE):
            return (
                f"the mask value of {name} is above {-CERTAIN_MASK_MAGNITUDE:,.0f}, so padded tokens keep some weight. "
                "Set a lower one with --mask-value"
            )
        if has_unmasked_diagonal(attention, region):
            return f"the mask of {name} lets every token attend to itself, so no token is padding"
    for node, consumers in region.recurrent_consumers.items():
        if consumers.lengths in region.downstream_values:
            return f"{format_node(node)} feeds a recurrent layer whose sequence_lens depends on the tokens"
    for node in region.token_selections:
        if not region.downstream_values.isdisjoint(get_present_inputs(node)[1:]):
            return f"{format_node(node)} selects a token by an index that depends on all tokens"
    if region.cache_outputs and (consumer := next(iter((*region.token_selections, *region.poolings)), None)):
        return (
            f"{format_node(consumer)} may select padded tokens, whose keys would then stay in "
            f"{region.cache_outputs[0].name!r}. Export the model with an output for every token"
        )
    for value in get_zeroed_outputs(region, graph):
        if consumer := next((use for use in iter_output_uses(value, graph) if isinstance(use, ir.Node)), None):
            return (
                f"{format_node(consumer)} reads the tokens {value.name!r} after they leave an If, "
                "where they are not traced. Move that node into the branches"
            )
        if len(get_token_axes(region.layouts.get(value, ()))) > 1:
            return (
                f"the output {value.name!r} holds attention's scores or weights. Export the model without that output"
            )
    return None


def find_regions(graph: ir.Graph, opset: int, allows_assumptions: bool = False) -> Iterator[PackedRegion | Declined]:
    """Yield each region of `graph` that can be unpadded at `opset`, and the reason for each that cannot.

    Each region starts at the earliest possible root. `allows_assumptions` admits roots that only --unpad may use.
    """
    input_dependent, nodes = _find_input_dependent_values(graph), list(graph)
    node_indices: dict[ir.Node | None, int] = {node: index for index, node in enumerate(nodes)}
    visited_by_axis: tuple[set[ir.Value], set[ir.Value]] = set(), set()  # indexed by the batch axis
    first_decline: Declined | None = None  # from the first trace that failed before any masked attention
    first_error: PaddingRequiredError | None = None
    has_result = False
    roots, input_dims = dict.fromkeys(_find_roots(graph, input_dependent)), _get_input_dims(graph)
    for root in roots:
        for batch_axis, visited in enumerate(visited_by_axis):
            if root in visited or (get_value_info(root).shape or ())[1 - batch_axis] == 1:
                continue
            start_index = node_indices.get(root.producer(), -1) + 1
            try:
                region = trace_region(nodes[start_index:], root, batch_axis, opset, input_dependent)
            except PaddingRequiredError as error:
                visited.update(error.padded_values)
                if masked_node := _find_masked_attention(error.region, input_dependent):
                    has_result = True
                    yield Declined(str(error), ir_node=masked_node)
                elif (batch_axis == 0 and first_decline is None) or (
                    first_error
                    and first_error.region.root is root
                    and len(error.region.nodes) > len(first_error.region.nodes)
                ):  # the trace with the true batch axis gets further
                    first_error, first_decline = error, Declined(str(error), ir_node=error.node)
                continue
            saves_work = any(get_operator(node) in _WEIGHTED_OPS and can_pack(node, region) for node in region.nodes)
            if not saves_work:
                continue
            if region.attentions and _may_broadcast_root(region, roots, input_dims):
                if not (allows_assumptions and _has_unbroadcast_values(region, graph)):
                    continue
                region.assumes_batch_size = True
            visited.update(region.layouts)
            if _find_masked_attention(region, input_dependent):
                visited_by_axis[1 - batch_axis].update(region.layouts)
                has_result = True
                reason = _find_decline_reason(region, graph, input_dependent)
                yield Declined(reason, ir_node=region.attentions[0].node) if reason else region
            elif attention := _find_query_masked_attention(region, input_dependent):
                reason = f"the mask of {format_node(attention)} is the same for every key, so no token is padding"
                first_decline = first_decline or Declined(reason, ir_node=attention)
    attention_nodes = (node for node in graph if get_operator(node) in ATTENTION_OPS)
    if first_decline and not has_result and any(may_have_input_mask(node, input_dependent) for node in attention_nodes):
        yield first_decline


def _get_requested_margins(region: PackedRegion, graph: ir.Graph) -> SafetyMargins:
    """Return the margins for --unpad, which guard a per-token operand only if the model itself may put NaN in it."""
    input_dependent, may_hold_nan = _find_input_dependent_values(graph), set[ir.Value]()
    for node in iter_nodes(get_main_graph(graph)):
        produces_nan = (
            node.op_type in _NAN_PRODUCING_OPS
            and get_value_info(node.outputs[0]).dtype in FLOAT_TYPES
            and node.outputs[0] in input_dependent
        )
        if produces_nan or (
            node.op_type not in ("Shape", "Size") and not may_hold_nan.isdisjoint(iter_all_inputs(node))
        ):
            may_hold_nan.update(node.outputs)
    operands = dict.fromkeys([region.root, *list_token_operands(region)])
    return DEFAULT_MARGINS._replace(guarded_values=tuple(value for value in operands if value in may_hold_nan))


def _get_min_mask_magnitude(region: PackedRegion) -> float:
    return min(_get_mask_magnitude(attention, region) for attention in region.attentions)


def _explain_opt_in(region: PackedRegion, graph: ir.Graph, config: TargetConfig) -> str | None:
    """Explain why `region` needs --unpad, as a suffix of `_ADVICE`. Return None if it needs no option."""
    if names := list_output_names(get_zeroed_outputs(region, graph), graph):
        return f", and {names[0]!r} would be zero there"
    if any(node.op_type == "DynamicQuantizeLinear" for node in region.nodes):
        return ", and leave them out of the ranges of its dynamic quantization"
    if any(get_operator(attention.node) == GROUP_QUERY_ATTENTION for attention in region.attentions):
        return ", with the same outputs"  # the range analysis does not bound that operator
    if region.assumes_batch_size:
        return ", assuming that its position embeddings are no larger than its tokens"
    batch_size = get_shape(region.root)[1 - get_token_axes(region.layouts[region.root])[0]]
    # A batch size that is a broadcast of input dims is no smaller than any of them.
    input_dims = _get_input_dims(graph) - (batch_size.broadcast_of if isinstance(batch_size, Symbol) else set())
    for term in (term for attention in region.attentions for term in get_mask_terms(attention, region.layouts)):
        leading_dim = (get_value_info(term).shape or (1,))[0]
        if region.sizes.resolve(leading_dim) is None and leading_dim in input_dims:
            return ", assuming that the mask and the tokens have the same batch size"
    if config.uses_kernels and config.pad_to is None and config.opset >= _MIN_OPSET:
        return None
    is_small = is_below_magnitude(_get_min_mask_magnitude(region), SAFE_MASK_MAGNITUDE)
    return ", with the same outputs" + " unless large values there outweigh its mask value" * is_small


def _rewrite_next_region(
    graph: ir.Graph, config: TargetConfig, declines: dict[ir.Node | None, Declined]
) -> Region | None:
    """Build the replacement for the first region that `config` allows, adding those that it skips to `declines`."""
    for region in find_regions(graph, config.opset, config.unpad or not config.uses_kernels):
        if isinstance(region, Declined):
            if config.unpad:
                declines.setdefault(region.ir_node, region)
        elif KEY_FLAGS_KEY in region.attentions[0].node.meta:
            continue  # already rewritten; nodes with unused outputs keep the old attention in the graph
        elif not config.unpad and (reason := _explain_opt_in(region, graph, config)):
            declines[region.attentions[0].node] = Declined(_ADVICE + reason, kind=DeclineKind.ADVICE)
        else:
            fusions = find_fusions(region, config.provider)
            if config.unpad:
                margins: SafetyMargins | str = _get_requested_margins(region, graph)
            else:
                margins = prove_isolation(region, fusions, _get_min_mask_magnitude(region))
            if isinstance(margins, SafetyMargins):
                return RegionRewriter(graph, Liveness(Builder(config), region, margins), fusions).build_replacement()
            declines[region.attentions[0].node] = Declined(f"{_ADVICE}, though {margins}", kind=DeclineKind.ADVICE)
    return None


def _find_advice_after_decomposition(graph: ir.Graph, config: TargetConfig) -> dict[ir.Node | None, Declined]:
    """Return the advice for a copy of `graph`, after the rules that decompose its operators only under --unpad."""
    rules = [RULES[name] for name in _DECOMPOSITION_RULES]
    operators = {get_operator(node) for node in iter_nodes(graph)}
    if operators.isdisjoint(op_type for rule in rules for op_type in rule.op_types):
        return {}
    copy, advice = graph.clone(), dict[ir.Node | None, Declined]()
    originals = dict(zip(iter_nodes(copy), iter_nodes(graph), strict=True))
    rewriter = GraphRewriter(copy, replace(config, unpad=True))
    rewriter.apply_rules(rules)
    for scope in iter_scopes(copy) if rewriter.steps else ():
        _rewrite_next_region(scope, replace(config, target="standard"), advice)
    return {originals[rewriter.get_origins(node)[0]]: declined for node, declined in advice.items() if node}


@graph_pass(name="unpad", is_requested=lambda config: config.unpad)
def unpad_tokens(graph: ir.Graph, config: TargetConfig) -> Iterator[Region | Declined]:
    """Compute only the tokens that an output needs: with --unpad, or in the fast target if no output changes.

    `graph` is the main graph, and `config` holds those options.
    """
    declines: dict[ir.Node | None, Declined] = {}
    attention_nodes = [node for scope in iter_scopes(graph) for node in scope if get_operator(node) in ATTENTION_OPS]
    scopes = list(dict.fromkeys(node.graph for node in attention_nodes if node.graph is not None))
    is_applied = False
    for scope in scopes:
        while region := _rewrite_next_region(scope, config, declines):
            is_applied = True
            yield region
    if is_applied:  # report only the source's attentions, not nodes that this pass created
        declines = {node: declined for node, declined in declines.items() if node in attention_nodes}
    elif not config.unpad:
        declines = declines or _find_advice_after_decomposition(graph, config)
    elif not declines and len(graph):
        input_dependent = _find_input_dependent_values(graph)
        declined = explain_missing_region(
            graph, input_dependent, [root for scope in scopes for root in _find_roots(scope, input_dependent)]
        )
        declines[declined.ir_node] = declined
    yield from (replace(declined, ir_node=node) for node, declined in declines.items())
