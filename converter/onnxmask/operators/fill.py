"""Fill: creates a tensor of the given dims in which every element has one value."""

import math
from collections.abc import Sequence

import onnx_ir as ir

from onnxmask.analysis import axis_map, shape_functions
from onnxmask.analysis.value_info import ValueInfo, get_dtype, get_value_info
from onnxmask.graph.dtypes import NUMERIC_TYPES, T, format_dtype
from onnxmask.graph.nodes import get_attribute, get_inputs
from onnxmask.operators.common.checks import check_scalar, format_shape
from onnxmask.operators.common.promotion import check_type
from onnxmask.operators.definition import OpDefinition, register_operator
from onnxmask.rewriter.builder import Builder
from onnxmask_ops.operators import FILL

_MAX_ELEMENT_COUNT = 2**63 - 1


def build_checked_fill(
    builder: Builder, dims: ir.Value, value: ir.Value, upper_bounds: Sequence[int] | None = None
) -> ir.Value:
    """Build a Fill node from `dims`, the scalar `value` and optional `upper_bounds` on the dims.

    Raise TypeError or ValueError if an argument is provably invalid.
    """
    check_type(get_dtype(value))
    if get_dtype(dims) not in (T.INT32, T.INT64):
        raise TypeError(f"dims must be int32 or int64, not {format_dtype(get_dtype(dims))}")
    check_scalar(value)
    shape, dim_values = get_value_info(dims).shape, get_value_info(dims).symbolic_value or ()
    if shape is not None and len(shape) != 1:
        raise ValueError(
            f"dims must be a vector, but {dims.name or 'it'!r} has shape {format_shape(shape)}. Reshape it to rank 1."
        )
    if upper_bounds is not None and shape and isinstance(shape[0], int) and shape[0] != len(upper_bounds):
        raise ValueError(f"there are {shape[0]} dims but {len(upper_bounds)} upper bounds")
    for axis, dim in enumerate(dim_values):
        if isinstance(dim, int) and dim < 0:
            raise ValueError(f"dims must not be negative, but dim {axis} is {dim}")
        if isinstance(dim, int) and upper_bounds and dim > upper_bounds[axis]:
            raise ValueError(f"dim {axis} is {dim}, above its upper bound of {upper_bounds[axis]}")
    if math.prod(dim if isinstance(dim, int) else 0 for dim in dim_values) > _MAX_ELEMENT_COUNT:
        raise ValueError(f"dims {list(dim_values)} ask for more elements than a tensor can hold")
    return builder.canonical(FILL, dims, value, upper_bounds=list(upper_bounds) if upper_bounds else None)[0]


def fits_constant_of_shape(builder: Builder, value: ir.Value) -> bool:
    """Check whether `value` is a constant that ConstantOfShape accepts at the target opset."""
    value_info = get_value_info(value)
    return (
        value_info.array is not None
        and value_info.dtype in NUMERIC_TYPES
        and (value_info.dtype != T.BFLOAT16 or builder.config.opset >= 20)
    )


def require_scalar(builder: Builder, value: ir.Value) -> ir.Value:
    """Return `value`, with a runtime check that its rank is 0 if the rank is unknown."""
    if get_value_info(value).shape is not None:
        return value
    has_axes = builder.Greater(builder.Size(builder.Shape(value)), 0)
    return builder.Reshape(
        value, builder.add_runtime_check(builder.constant([], T.INT64), has_axes, "the value must have rank 0")
    )


def build_fill(
    builder: Builder, dims: ir.Value, value: ir.Value, upper_bounds: Sequence[int] | None = None
) -> ir.Value:
    """Fill a tensor of shape `dims` with `value` in standard nodes, checking any `upper_bounds` at run time."""
    dims_info, dims = get_value_info(dims), builder.cast(dims, T.INT64)
    if dims_info.shape is None:
        is_not_vector = builder.Not(builder.Equal(builder.Size(builder.Shape(dims)), 1))
        dims = builder.flatten(builder.add_runtime_check(dims, is_not_vector, "dims must be a vector"))
    if upper_bounds and dims_info.array is None:
        if dims_info.shape != (len(upper_bounds),):
            dims = builder.Reshape(dims, [len(upper_bounds)])
        dims = builder.add_runtime_check(
            dims, builder.Greater(dims, list(upper_bounds)), "a dim is above its upper bound"
        )
    array = get_value_info(value).array
    if array is not None and fits_constant_of_shape(builder, value):
        return builder.ConstantOfShape(dims, value=ir.Tensor(array.reshape(1), get_dtype(value)))
    return builder.Expand(require_scalar(builder, value), dims)


def build_zero_slice(builder: Builder, x: ir.Value, axis: int) -> ir.Value:
    """Build zeros with the type and shape of `x`, except for size 1 on `axis`."""
    return build_fill(
        builder,
        builder.concat(builder.shape(x, 0, axis), [1], builder.shape(x, axis + 1)),
        builder.make_zero(get_dtype(x)),
    )


def _get_arguments(node: ir.Node) -> tuple[ir.Value, ir.Value, Sequence[int] | None]:
    dims, value = get_inputs(node, 2)
    return dims, value, get_attribute(node, "upper_bounds")


def _infer_output(node: ir.Node) -> ValueInfo:
    dims, value = get_inputs(node, 2)
    return shape_functions.make_info_like(value, shape_functions.read_shape_tensor(dims))


register_operator(
    OpDefinition(
        FILL,
        standard_op=None,
        validate=lambda node, builder: build_checked_fill(builder, *_get_arguments(node)),
        infer=_infer_output,
        decompose=lambda node, builder: build_fill(builder, *_get_arguments(node)),
        bit_exact=True,
        map_axes=axis_map.map_fill,
        data_dependent_outputs=None,
    )
)
