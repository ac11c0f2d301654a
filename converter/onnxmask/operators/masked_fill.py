"""MaskedFill: selects a scalar where the mask is true, and x elsewhere."""

import onnx_ir as ir

from onnxmask.analysis import axis_map, shape_functions
from onnxmask.analysis.value_info import get_dtype, get_value_info
from onnxmask.graph.nodes import get_inputs
from onnxmask.operators.common.checks import check_broadcast, check_mask, check_scalar
from onnxmask.operators.common.promotion import check_type, convert_fill_value
from onnxmask.operators.common.signed_zeros import build_sign_preserving_where
from onnxmask.operators.definition import OpDefinition, register_operator
from onnxmask.operators.fill import require_scalar
from onnxmask.rewriter.builder import Builder
from onnxmask_ops.operators import MASKED_FILL


def cast_fill_value(builder: Builder, value: ir.Value, x: ir.Value) -> ir.Value:
    """Cast the scalar `value` to the type of `x`. Raise ValueError for a constant outside that type's range."""
    check_type(get_dtype(x))
    check_type(get_dtype(value))
    check_scalar(value)
    if get_dtype(value) != get_dtype(x) and get_value_info(value).array is not None:
        return builder.constant(convert_fill_value(get_value_info(value).array, get_dtype(x)), get_dtype(x))
    return builder.cast_like(value, x)


def build_checked_masked_fill(builder: Builder, x: ir.Value, mask: ir.Value, value: ir.Value) -> ir.Value:
    """Build a MaskedFill node from `x`, `mask` and `value`. Raise TypeError or ValueError if one is invalid."""
    check_mask(mask, TypeError)
    check_broadcast(x, mask)
    return builder.canonical(MASKED_FILL, x, mask, cast_fill_value(builder, value, x))[0]


def _decompose(node: ir.Node, builder: Builder) -> ir.Value:
    x, mask, value = get_inputs(node, 3)
    return build_sign_preserving_where(node, builder, mask, require_scalar(builder, value), x)


register_operator(
    OpDefinition(
        MASKED_FILL,
        standard_op=None,
        validate=lambda node, builder: build_checked_masked_fill(builder, *get_inputs(node, 3)),
        infer=shape_functions.infer_broadcast,
        decompose=_decompose,
        bit_exact=True,
        map_axes=axis_map.map_elementwise,
        data_dependent_outputs=None,
    )
)
