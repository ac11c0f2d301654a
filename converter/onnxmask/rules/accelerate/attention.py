"""Fuses decomposed attention: two matrix products around a softmax."""

import onnx_ir as ir

from onnxmask.analysis.attention import strip_scaling
from onnxmask.analysis.matching import get_producer, is_no_op, is_used_only_by, skip_no_ops
from onnxmask.analysis.value_info import get_rank, get_shape
from onnxmask.graph.nodes import get_attribute, get_axis, get_inputs, get_present_inputs
from onnxmask.rewriter.builder import Builder
from onnxmask.rewriter.registry import Declined, Phase, RuleResult, rule
from onnxmask.rules.patterns.cost_model import get_outputs_if_kernel
from onnxmask.rules.patterns.heads import (
    SLOW_ATTENTION_REASON,
    AttentionOperands,
    prepare_attention_operands,
    split_head_groups,
)
from onnxmask_ops.operators import CACHED_ATTENTION, MASKED_ATTENTION, MASKED_SOFTMAX


@rule(name="masked_attention", phase=Phase.ACCELERATE, op_types=["MatMul"], slow=SLOW_ATTENTION_REASON)
def fuse_masked_attention(node: ir.Node, builder: Builder) -> RuleResult:
    """Fuse MaskedSoftmax(query @ key) @ value into MaskedAttention."""
    weights, value = get_inputs(node, 2)
    softmax = get_producer(weights, MASKED_SOFTMAX.op_type)
    if softmax is None:
        return None
    product = get_producer(softmax.inputs[0], "MatMul")
    if product is None:
        return Declined("its scores are not a MatMul followed by at most a scale, a mask and two added terms")
    if skip_no_ops(value) is skip_no_ops(weights) or not (
        is_used_only_by(weights, node) and is_used_only_by(product.outputs[0], softmax)
    ):
        return Declined("the scores or the weights are needed elsewhere too")
    (query, _, query_scale), (key, _, key_scale) = (
        strip_scaling(operand, product) for operand in get_inputs(product, 2)
    )
    attributes = {**softmax.attributes, "scale": get_attribute(softmax, "scale", 1.0) * query_scale * key_scale}
    operands = prepare_attention_operands(builder, (query, key, value), softmax.inputs[1:], transposed_key=True)
    if cached_inputs := _split_cache_inputs(builder, operands):
        (output,) = builder.canonical(CACHED_ATTENTION, *cached_inputs, *operands.terms, **attributes)
    else:
        (output,) = builder.canonical(
            MASKED_ATTENTION, *operands.tensors, *operands.terms, **attributes, **operands.perms
        )
    return get_outputs_if_kernel(output) and operands.merge_head_groups(builder, output)


def _split_cache_inputs(builder: Builder, operands: AttentionOperands) -> list[ir.Value] | None:
    """Return CachedAttention's inputs, if the key and the value are appended to caches that nothing else consumes."""
    concats = [get_producer(tensor, "Concat") for tensor in operands.ungrouped_tensors[1:]]
    if operands.perms["key_perm"] or operands.perms["value_perm"]:
        return None
    pairs = []
    for concat in concats:
        if concat is None or len(concat.inputs) != 2 or _has_other_consumers(concat.outputs[0]):
            return None
        rank = get_rank(concat.outputs[0])
        if get_axis(concat, rank) != rank - 2 or any(get_rank(tensor) != rank for tensor in get_present_inputs(concat)):
            return None
        pairs.append(
            [
                tensor if operands.group_count is None else split_head_groups(builder, tensor, operands.group_count)
                for tensor in get_present_inputs(concat)
            ]
        )
    (past_key, key), (past_value, value) = pairs
    if get_shape(past_key)[-2] != get_shape(past_value)[-2]:
        return None
    return [builder.transpose(operands.tensors[0], operands.perms["query_perm"]), key, value, past_key, past_value]


def _has_other_consumers(cache: ir.Value) -> bool:
    """Return whether the concatenated `cache` is needed outside a single attention."""
    consumers = [node for node in cache.consumers() if node.op_type != "Shape" and node.graph is not None]
    if len(consumers) == 1 and is_no_op(consumers[0]):
        return cache.is_graph_output() or _has_other_consumers(consumers[0].outputs[0])
    return cache.is_graph_output() or len(consumers) != 1
