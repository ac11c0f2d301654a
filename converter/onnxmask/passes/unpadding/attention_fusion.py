"""Finds the self-attentions of a region that PackedAttention can compute."""

import math
from typing import Any, NamedTuple

import onnx_ir as ir

from onnxmask.analysis.attention import ScoreStep, find_weights_producer, get_scale_factor, match_score_formula
from onnxmask.analysis.matching import get_producer, is_no_op
from onnxmask.analysis.value_info import get_value_info
from onnxmask.graph.dtypes import T
from onnxmask.graph.nodes import (
    get_attribute,
    get_inputs,
    get_operator,
    get_optional_input,
    get_present_inputs,
    is_used,
)
from onnxmask.passes.unpadding.attention_masks import AttentionMatch
from onnxmask.passes.unpadding.layout_propagation import VIEW_OPS
from onnxmask.passes.unpadding.packing import get_feature_sizes
from onnxmask.passes.unpadding.regions import PackedRegion
from onnxmask.passes.unpadding.token_layout import Factor, Layout, Role, get_axis_size, get_feature_dims, has_role
from onnxmask.rules.patterns.attention_operator import describe_unsupported_feature, get_attention_scale

type ScoreTerm = tuple[ir.Value, Layout]  # a bias or a mask, and the layout of the scores that it applies to


class HeadOperand(NamedTuple):
    """A query, key or value, before any views and scaling."""

    tensor: ir.Value
    scale: float
    head_count: int
    head_size: int


class AttentionFusion(NamedTuple):
    """The inputs and attributes of one PackedAttention node."""

    attention: AttentionMatch
    query: HeadOperand
    key: HeadOperand
    value: HeadOperand
    terms: dict[str, ScoreTerm]  # bias, mask and offset; empty for an Attention node, whose bias is built later
    attributes: dict[str, Any]


def preserves_rows(node: ir.Node, region: PackedRegion) -> bool:
    """Return whether `node` preserves the values and the order of each token's features in `region`."""
    is_single_concat = get_operator(node) == "Concat" and len(node.inputs) == 1
    if not (get_operator(node) in VIEW_OPS or is_no_op(node) or is_single_concat):
        return False
    x = get_present_inputs(node)[0]
    if x not in region.layouts or not region.is_packable(x):
        return False
    perm = get_attribute(node, "perm", range(len(region.layouts[x]))[::-1]) if node.op_type == "Transpose" else ()
    order = [axis for axis in perm if get_feature_dims((region.layouts[x][axis],))]
    return order == sorted(order)


def _get_head_repeat_count(node: ir.Node, head_size: int, region: PackedRegion) -> int | None:
    """Return how many times the Expand `node` repeats each head, if it does nothing else."""
    input_layout, output_layout = region.layouts[get_present_inputs(node)[0]], region.layouts[node.outputs[0]]
    changed_axes = [
        axis for axis, pair in enumerate(zip(input_layout, output_layout, strict=False)) if pair[0] != pair[1]
    ]
    if (
        len(input_layout) != len(output_layout)
        or len(changed_axes) != 1
        or math.prod(get_feature_sizes(output_layout[changed_axes[0] + 1 :])) != head_size
    ):
        return None
    return get_feature_sizes(output_layout[changed_axes[0] :])[0]


def _trace_operand(
    value: ir.Value, head_size: int, region: PackedRegion, *, skips_scaling: bool = False, skips_repeats: bool = False
) -> HeadOperand:
    """Trace `value` back through views, and optionally through scaling and repeated heads."""
    scale, head_count = 1.0, math.prod(get_feature_sizes(region.layouts[value])) // head_size
    while (node := value.producer()) in region.nodes and len(token_inputs := region.get_token_inputs(node)) == 1:
        assert node is not None
        if skips_scaling and (factor := get_scale_factor(ScoreStep(node, token_inputs[0]))):
            scale *= factor
        elif (
            skips_repeats
            and get_operator(node) == "Expand"
            and (repeat_count := _get_head_repeat_count(node, head_size, region))
        ):
            head_count //= repeat_count
        elif not preserves_rows(node, region):
            break
        value = token_inputs[0]
    return HeadOperand(value, scale, head_count, head_size)


def _match_decomposed_attention(
    node: ir.Node, attentions: dict[ir.Node, AttentionMatch], region: PackedRegion
) -> AttentionFusion | None:
    """Match the attention that ends in `node`, which computes weights @ value."""
    weights, value = get_inputs(node, 2)
    softmax, is_guarded = find_weights_producer(weights, region.layouts) if weights in region.layouts else (None, False)
    attention = attentions.get(softmax) if softmax else None
    product = attention and get_producer(attention.scores, "MatMul")
    formula = attention and match_score_formula(attention.steps)
    if not (attention and product and formula):
        return None
    query, key = get_inputs(product, 2)
    if not all(operand in region.layouts and region.is_packable(operand) for operand in (query, key, value)):
        return None
    token_axis = (Factor(region.sequence_length, Role.TOKEN),)
    *_, query_axis, query_features = region.layouts[query]
    *_, value_axis, value_features = region.layouts[value]
    head_counts = {
        get_axis_size(map(Factor, get_feature_dims(region.layouts[operand][:-2])))
        for operand in (query, key, value, weights)
    }
    if (
        {query_axis, value_axis, region.layouts[key][-1]} != {token_axis}
        or has_role(query_features + value_features)
        or len(head_counts) > 1
    ):
        return None
    head_sizes = [math.prod(get_feature_sizes((axis,))) for axis in (query_features, value_features)]
    key_operand = _trace_operand(key, head_sizes[0], region, skips_scaling=True, skips_repeats=True)
    value_operand = _trace_operand(value, head_sizes[1], region, skips_repeats=True)
    if key_operand.head_count != value_operand.head_count:
        key_operand = _trace_operand(key, head_sizes[0], region, skips_scaling=True)
        value_operand = _trace_operand(value, head_sizes[1], region)
    query_operand = _trace_operand(query, head_sizes[0], region, skips_scaling=True)
    terms = {name: (term, region.layouts[step.node.outputs[0]]) for name, (term, step) in formula.terms.items()}
    attributes = formula.attributes
    scale = attributes["scale"] * query_operand.scale * key_operand.scale
    return AttentionFusion(
        attention,
        query_operand,
        key_operand,
        value_operand,
        terms,
        attributes | {"scale": scale, "nan_to_zero": int(is_guarded)},
    )


def _match_attention_operator(attention: AttentionMatch, region: PackedRegion) -> AttentionFusion | None:
    node = attention.node
    tensors = get_inputs(node, 3)
    if (
        tensors[0] not in region.layouts
        or get_optional_input(node, 4)
        or any(map(is_used, node.outputs[1:]))
        or describe_unsupported_feature(node)
    ):
        return None
    head_counts = [
        get_attribute(node, f"{name}_num_heads", 1) if len(region.layouts[tensors[0]]) == 3 else 1
        for name in ("q", "kv", "kv")
    ]
    sizes = [get_feature_sizes(region.layouts[tensor][-1:]) for tensor in tensors]
    query, key, value = (
        _trace_operand(tensor, math.prod(size) // head_count, region)
        for tensor, size, head_count in zip(tensors, sizes, head_counts, strict=True)
    )
    return AttentionFusion(
        attention, query, key, value, {}, {"scale": get_attention_scale(node, query.head_size), "nan_to_zero": 1}
    )


def find_fusions(region: PackedRegion, provider: str) -> dict[ir.Node, AttentionFusion]:
    """Return the fusions of `region`, keyed by the node that produces each result.

    An Attention node is not fused if `provider` is CUDA, whose own kernel is faster.
    """
    attentions, fusions = {attention.node: attention for attention in region.attentions}, {}
    for node in region.nodes:
        if node in region.poolings or get_value_info(node.outputs[0]).dtype not in (T.FLOAT, T.FLOAT16, T.DOUBLE):
            continue
        if get_operator(node) == "MatMul":
            fusions[node] = _match_decomposed_attention(node, attentions, region)
        elif get_operator(node) == "Attention" and provider != "cuda":
            fusions[node] = _match_attention_operator(attentions[node], region)
    return {node: fusion for node, fusion in fusions.items() if fusion is not None}
