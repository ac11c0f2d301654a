"""Expand: broadcasts x with a shape, like ONNX's Expand."""

import onnx_ir as ir

from onnxmask.analysis import axis_map, shape_functions
from onnxmask.analysis.dims import broadcast_shapes
from onnxmask.analysis.value_info import ValueInfo, get_value_info
from onnxmask.graph.nodes import get_inputs
from onnxmask.operators.definition import OpDefinition, register_operator
from onnxmask_ops.operators import EXPAND


def _infer_output(node: ir.Node) -> ValueInfo:
    x, shape = get_inputs(node, 2)
    return shape_functions.make_info_like(
        x, broadcast_shapes(get_value_info(x).shape, shape_functions.read_shape_tensor(shape))
    )


register_operator(
    OpDefinition(
        EXPAND,
        standard_op="Expand",
        validate=None,
        infer=_infer_output,
        decompose=lambda node, builder: builder.Expand(*get_inputs(node, 2)),
        bit_exact=True,
        map_axes=axis_map.map_expand,
        data_dependent_outputs=None,
    )
)
