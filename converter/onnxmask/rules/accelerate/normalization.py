"""Avoids onnxruntime's SkipLayerNormalization, which is slower on the CPU than the nodes that it fuses."""

import onnx_ir as ir

from onnxmask.analysis.matching import is_no_op
from onnxmask.analysis.value_info import get_value_info
from onnxmask.graph.dtypes import T
from onnxmask.graph.nodes import get_attribute, get_inputs, get_optional_input, is_used
from onnxmask.rewriter.builder import Builder
from onnxmask.rewriter.registry import Declined, Phase, RuleResult, rule
from onnxmask.rules.patterns.cost_model import is_kernel_profitable

_MIN_LAYER_NORMALIZATION_OPSET = 17
_DEFAULT_EPSILON = 1e-12  # of SkipLayerNormalization


def _is_normalized(value: ir.Value) -> bool:
    """Return whether `value` feeds a LayerNormalization, or the ReduceMean and Sub that onnxruntime fuses into one."""
    consumers = [node for node in value.consumers() if node.op_type != "Shape"]
    if len(consumers) == 1 and is_no_op(consumers[0]):
        return _is_normalized(consumers[0].outputs[0])
    return sorted(node.op_type for node in consumers) in (["LayerNormalization"], ["ReduceMean", "Sub"])


@rule(name="residual_as_sum", phase=Phase.ACCELERATE, op_types=["Add"])
def rewrite_residual_as_sum(node: ir.Node, builder: Builder) -> RuleResult:
    """Replace Add before LayerNormalization with Sum, which onnxruntime does not fuse into SkipLayerNormalization."""
    inputs = get_inputs(node, 2)
    if not all(
        get_value_info(operand).dtype == T.FLOAT and get_value_info(operand).rank in (2, 3) for operand in inputs
    ):
        return None
    if builder.config.opset < 8 or not _is_normalized(node.outputs[0]) or not is_kernel_profitable(node):
        return None
    return builder.Sum(*inputs)


@rule(name="unfuse_skip_normalization", phase=Phase.ACCELERATE, op_types=["com.microsoft::SkipLayerNormalization"])
def unfuse_skip_normalization(node: ir.Node, builder: Builder) -> RuleResult:
    """Replace SkipLayerNormalization with the faster LayerNormalization(Sum(x, skip))."""
    (x, skip, scale), shift, bias = get_inputs(node, 3), get_optional_input(node, 3), get_optional_input(node, 4)
    if get_value_info(x).dtype != T.FLOAT or any(map(is_used, node.outputs[1:3])) or not is_kernel_profitable(node):
        return None
    total = builder.Sum(x if bias is None else builder.Add(x, bias), skip)
    epsilon = get_attribute(node, "epsilon", _DEFAULT_EPSILON)
    if builder.config.opset >= _MIN_LAYER_NORMALIZATION_OPSET:
        return builder.LayerNormalization(total, scale, shift, epsilon=epsilon), None, None, total
    if shift is None:
        return Declined("before opset 17, onnxruntime does not fuse a decomposed normalization that has no bias")
    centered = builder.Sub(total, builder.ReduceMean(total, axes=[-1]))
    variance = builder.ReduceMean(builder.Pow(centered, builder.constant(2, T.FLOAT)), axes=[-1])
    deviation = builder.Sqrt(builder.Add(variance, builder.constant(epsilon, T.FLOAT)))
    return builder.Add(builder.Mul(builder.Div(centered, deviation), scale), shift), None, None, total
