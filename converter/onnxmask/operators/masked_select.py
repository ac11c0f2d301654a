"""MaskedSelect: x[mask], for a mask over the leading axes of x. The closest standard operator is Compress."""

import onnx_ir as ir

from onnxmask.analysis import shape_functions
from onnxmask.analysis.axis_map import AxisMap, AxisMapping
from onnxmask.analysis.data_propagation import get_true_count
from onnxmask.analysis.value_info import ValueInfo, get_dtype, get_rank, get_shape, get_value_info
from onnxmask.graph.nodes import get_inputs
from onnxmask.operators.common.checks import check_mask, format_shape
from onnxmask.operators.common.promotion import check_type
from onnxmask.operators.definition import DATA_DEPENDENT_OUTPUTS, DataDependentOutputs, OpDefinition, register_operator
from onnxmask.rewriter.builder import Builder
from onnxmask_ops.operators import MASKED_SELECT


def merge_leading_axes(builder: Builder, x: ir.Value, axis_count: int) -> ir.Value:
    """Reshape `x` so that its first `axis_count` axes become one."""
    if axis_count in (1, get_rank(x)):
        return x if axis_count == 1 else builder.flatten(x)
    matrix = builder.Flatten(x, axis=axis_count)
    return (
        matrix
        if get_rank(x) == axis_count + 1
        else builder.reshape(x, builder.concat(builder.shape(matrix, 0, 1), builder.shape(x, axis_count)))
    )


def _validate_node(node: ir.Node, builder: Builder) -> ir.Value:
    x, mask = get_inputs(node, 2)
    check_type(get_dtype(x))
    check_mask(mask, TypeError)
    x_shape, mask_shape = get_value_info(x).shape, get_value_info(mask).shape
    if x_shape is not None and mask_shape is not None and not 1 <= len(mask_shape) <= len(x_shape):
        raise ValueError(
            f"a mask of shape {format_shape(mask_shape)} cannot index the leading axes of {format_shape(x_shape)}"
        )
    return builder.canonical(MASKED_SELECT, x, mask)[0]


def _infer_output(node: ir.Node) -> ValueInfo:
    x, mask = get_inputs(node, 2)
    return shape_functions.make_info_like(x, (get_true_count(mask), *get_shape(x)[get_rank(mask) :]))


def _decompose(node: ir.Node, builder: Builder) -> ir.Value:
    """Decompose into NonZero and a gather, as exporters do. TensorRT has no Compress."""
    x, mask = get_inputs(node, 2)
    if get_rank(mask) == 1:
        return builder.Gather(x, builder.flatten(builder.NonZero(mask)), axis=0)
    return builder.GatherND(x, builder.Transpose(builder.NonZero(mask), perm=[1, 0]))


def _map_axes(node: ir.Node, opset: int) -> AxisMap:
    x, mask = get_inputs(node, 2)
    mask_rank = get_rank(mask)
    return AxisMap([AxisMapping((axis, None), (axis - mask_rank + 1,)) for axis in range(mask_rank, get_rank(x))])


register_operator(
    OpDefinition(
        MASKED_SELECT,
        standard_op=None,
        validate=_validate_node,
        infer=_infer_output,
        decompose=_decompose,
        bit_exact=True,
        map_axes=_map_axes,
        data_dependent_outputs=DataDependentOutputs(indices=(0,)),
    )
)
DATA_DEPENDENT_OUTPUTS["Compress"] = DataDependentOutputs(indices=(0,))
