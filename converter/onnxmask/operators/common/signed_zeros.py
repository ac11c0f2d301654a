"""A Where in standard nodes that preserves -0.0. onnxruntime's kernel may turn a selected -0.0 into 0.0."""

import onnx_ir as ir

from onnxmask.analysis.dataflow import is_zero_sign_observable
from onnxmask.analysis.value_info import get_dtype
from onnxmask.graph.dtypes import T
from onnxmask.rewriter.builder import Builder


def build_sign_preserving_where(
    node: ir.Node, builder: Builder, condition: ir.Value, x: ir.Value, y: ir.Value
) -> ir.Value:
    """Build Where(`condition`, `x`, `y`) to replace `node`, restoring the sign of zeros if a consumer observes it."""
    if not is_zero_sign_observable(node.outputs[0], builder.cache):
        return builder.Where(condition, x, y)
    compute_dtype = T.DOUBLE if get_dtype(x) == T.DOUBLE else T.FLOAT
    x_float, y_float = builder.cast(x, compute_dtype), builder.cast(y, compute_dtype)
    zero, one, minus_one = (builder.constant(number, compute_dtype) for number in (0, 1, -1))
    selected = builder.Where(condition, x_float, y_float)
    is_negative = builder.Less(builder.Where(condition, builder.Reciprocal(x_float), builder.Reciprocal(y_float)), zero)
    is_negative = builder.Or(is_negative, builder.Less(selected, zero))  # the reciprocal of -inf is not below 0
    return builder.cast_like(builder.Mul(builder.Abs(selected), builder.Where(is_negative, minus_one, one)), x)
