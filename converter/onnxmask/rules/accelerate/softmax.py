"""Fuses a Softmax with the scaling and masking before it, and with the NaN guard after it."""

import numpy as np
import onnx_ir as ir

from onnxmask.analysis.attention import (
    get_constant_scalar,
    get_exclusive_producer,
    is_attention_weights,
    is_last_axis_softmax,
    match_fusable_scores,
)
from onnxmask.analysis.mask_values import may_be_mask
from onnxmask.analysis.matching import get_producer, is_used_only_by
from onnxmask.analysis.selects import SELECT_OPS, match_nan_guard, match_select
from onnxmask.analysis.value_info import get_value_info
from onnxmask.graph.dtypes import T
from onnxmask.graph.nodes import get_inputs
from onnxmask.rewriter.builder import Builder
from onnxmask.rewriter.registry import Declined, Phase, RuleResult, rule
from onnxmask.rules.patterns.cost_model import get_outputs_if_kernel, is_kernel_profitable
from onnxmask_ops.operators import MASKED_SOFTMAX


@rule(
    name="masked_softmax",
    phase=Phase.ACCELERATE,
    op_types=["Softmax"],
    slow="scale, mask and softmax each take a pass over the scores",
)
def fuse_masked_softmax(node: ir.Node, builder: Builder) -> RuleResult:
    """Fuse Softmax(where(mask, fill, x * scale + bias) + offset) into MaskedSoftmax."""
    scores, consumer, scale, bias, mask, offset, outer_scale, attributes = match_fusable_scores(node)
    # A softmax between two products is fused even without a mask, so that MaskedAttention can then absorb it.
    is_attention = get_exclusive_producer(scores, consumer, "MatMul") is not None and is_attention_weights(node)
    if mask is None and not (is_attention or any(map(may_be_mask, filter(None, (bias, offset))))):
        return None
    if get_value_info(get_inputs(node, 1)[0]).dtype != T.FLOAT:
        return Declined("the kernel takes float32 only")
    if not is_last_axis_softmax(node, builder.config.opset):
        return Declined("the softmax is not over the last axis")
    if outer_scale != 1 and (bias or offset):
        return Declined("the scores are scaled after a term is added")
    if not is_kernel_profitable(node):
        return None
    if outer_scale != 1 and mask is not None:
        with np.errstate(over="ignore"):
            attributes["fill"] = float(np.float32(attributes["fill"] * outer_scale))
    outputs = builder.canonical(MASKED_SOFTMAX, scores, bias, mask, offset, scale=scale * outer_scale, **attributes)
    return get_outputs_if_kernel(outputs[0])


@rule(name="softmax_nan_guard", phase=Phase.ACCELERATE, op_types=SELECT_OPS)
def fuse_softmax_nan_guard(node: ir.Node, builder: Builder) -> RuleResult:
    """Fuse Where(IsNaN(p), 0, p) into the MaskedSoftmax that produces p."""
    select = match_select(node) if match_nan_guard(node) else None
    is_nan = select and get_exclusive_producer(select.condition, node, "IsNaN")
    softmax = select and get_producer(select.false_value, MASKED_SOFTMAX.op_type)
    if not (select and is_nan and softmax) or get_constant_scalar(select.true_value, select.false_value) is None:
        return None
    if not is_used_only_by(select.false_value, node, is_nan):
        return None
    return builder.canonical(MASKED_SOFTMAX, *softmax.inputs, **{**softmax.attributes, "nan_to_zero": 1})
