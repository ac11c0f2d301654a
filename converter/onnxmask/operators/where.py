"""Where: selects x where the condition is true, and y elsewhere."""

import onnx_ir as ir

from onnxmask.analysis import axis_map, shape_functions
from onnxmask.analysis.value_info import ValueInfo, get_dtype, get_value_info
from onnxmask.graph.nodes import get_inputs, get_present_inputs
from onnxmask.operators.common.checks import check_broadcast, check_mask
from onnxmask.operators.common.promotion import check_type, promote_safely
from onnxmask.operators.common.signed_zeros import build_sign_preserving_where
from onnxmask.operators.definition import OpDefinition, register_operator
from onnxmask.rewriter.builder import Builder
from onnxmask_ops.operators import WHERE


def build_checked_where(builder: Builder, condition: ir.Value, x: ir.Value, y: ir.Value) -> ir.Value:
    """Build an onnxmask Where node from `condition`, and `x` and `y` promoted to a common type.

    Raise TypeError or ValueError if an argument is provably invalid.
    """
    check_type(get_dtype(x))
    check_type(get_dtype(y))
    check_mask(condition, ValueError, "condition")
    check_broadcast(condition, x, y)
    dtype = promote_safely(get_dtype(x), get_dtype(y))
    return builder.canonical(WHERE, condition, builder.cast(x, dtype), builder.cast(y, dtype))[0]


def _infer_output(node: ir.Node) -> ValueInfo:
    _, x, y = get_present_inputs(node)
    types = {get_value_info(x).dtype, get_value_info(y).dtype} - {None}
    return ValueInfo(types.pop() if len(types) == 1 else None, shape_functions.broadcast_input_shapes(node))


register_operator(
    OpDefinition(
        WHERE,
        standard_op="Where",
        validate=lambda node, builder: build_checked_where(builder, *get_inputs(node, 3)),
        infer=_infer_output,
        decompose=lambda node, builder: build_sign_preserving_where(node, builder, *get_inputs(node, 3)),
        bit_exact=True,
        map_axes=axis_map.map_elementwise,
        data_dependent_outputs=None,
    )
)
