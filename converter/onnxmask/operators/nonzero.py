"""NonZero: the indices of the nonzero elements, with shape [rank, count]."""

import onnx_ir as ir

from onnxmask.analysis import axis_map
from onnxmask.analysis.data_propagation import get_true_count
from onnxmask.analysis.dims import Symbol
from onnxmask.analysis.value_info import ValueInfo, get_dtype, get_rank, get_value_info
from onnxmask.graph.dtypes import T
from onnxmask.graph.nodes import get_inputs
from onnxmask.operators.common import masks
from onnxmask.operators.common.promotion import check_type
from onnxmask.operators.definition import DataDependentOutputs, OpDefinition, register_operator
from onnxmask.rewriter.builder import Builder
from onnxmask_ops.operators import NONZERO


def build_checked_nonzero(builder: Builder, x: ir.Value) -> ir.Value:
    """Build an onnxmask NonZero node on `x`. Raise TypeError if its element type is unsupported."""
    check_type(get_dtype(x))
    return builder.canonical(NONZERO, x)[0]


def build_padded_nonzero(
    builder: Builder, x: ir.Value, size: ir.Value, padding: ir.Value | int = 0
) -> tuple[ir.Value, ir.Value]:
    """Return the nonzero indices of `x`, truncated or padded with `padding` to [rank, `size`], and the true count."""
    mask = builder.flatten(masks.cast_to_bool(builder, x))
    flat_indices = remaining = masks.find_true_indices(builder, mask, size)
    coordinates = []
    for axis in range(get_rank(x) - 1, 0, -1):
        dim = builder.Max(builder.gather_dim(x, axis), 1)
        quotient = builder.Div(remaining, dim)
        coordinates.append(builder.Sub(remaining, builder.Mul(quotient, dim)))
        remaining = quotient
    stacked = builder.concat(
        *(builder.unsqueeze(coordinate, [0]) for coordinate in (remaining, *reversed(coordinates)))
    )
    return builder.Where(builder.Less(flat_indices, builder.gather_dim(mask)), stacked, padding), masks.count_true(
        builder, mask
    )


def _infer_output(node: ir.Node) -> ValueInfo:
    (x,) = get_inputs(node, 1)
    shape = get_value_info(x).shape
    return ValueInfo(T.INT64, (Symbol() if shape is None else max(len(shape), 1), get_true_count(x)))


def _decompose(node: ir.Node, builder: Builder) -> ir.Value:
    (x,) = get_inputs(node, 1)
    return builder.NonZero(builder.flatten(x) if get_value_info(x).shape == () else x)


register_operator(
    OpDefinition(
        NONZERO,
        standard_op="NonZero",
        validate=lambda node, builder: build_checked_nonzero(builder, *get_inputs(node, 1)),
        infer=_infer_output,
        decompose=_decompose,
        bit_exact=True,
        map_axes=axis_map.map_no_axes,
        data_dependent_outputs=DataDependentOutputs(indices=(0,)),
    )
)
