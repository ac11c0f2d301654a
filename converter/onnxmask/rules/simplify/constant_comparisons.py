"""The rule for comparisons of constants that onnxruntime does not fold, which keeps it from folding their consumers."""

import onnx_ir as ir

from onnxmask.analysis.value_info import get_dtype, get_value_info
from onnxmask.graph.dtypes import SIGNED_TYPES, UNSIGNED_TYPES, T
from onnxmask.graph.nodes import get_inputs
from onnxmask.rewriter.builder import Builder
from onnxmask.rewriter.registry import Phase, RuleResult, rule

_FIRST_FOLDING_OPSET = 16
_SLOW_MESSAGE = "onnxruntime does not constant-fold it below opset 16, and so rebuilds a constant mask in every run"


@rule(name="constant_comparison", phase=Phase.FUSE, op_types=["GreaterOrEqual", "LessOrEqual"], slow=_SLOW_MESSAGE)
def rewrite_constant_comparison(node: ir.Node, builder: Builder) -> RuleResult:
    """Rewrite >= and <= on constants with Less, which onnxruntime constant-folds at every opset."""
    if builder.config.opset >= _FIRST_FOLDING_OPSET or not get_value_info(node.outputs[0]).foldable:
        return None
    larger, smaller = get_inputs(node, 2)[:: 1 if node.op_type == "GreaterOrEqual" else -1]
    if get_dtype(larger) in SIGNED_TYPES | UNSIGNED_TYPES:
        return builder.Not(builder.Less(larger, smaller))
    if get_dtype(larger) in (T.FLOAT, T.DOUBLE):  # Not(Less) would be true for NaN
        return builder.Or(builder.Less(smaller, larger), builder.Equal(smaller, larger))
    return None  # onnxruntime folds no comparison of float16
