"""Rules for PyTorch's fill operators that were exported as ATen nodes."""

import onnx_ir as ir

from onnxmask.analysis.value_info import get_dtype, get_rank, get_value_info
from onnxmask.graph.dtypes import T
from onnxmask.graph.nodes import get_inputs, get_operator
from onnxmask.operators.common.promotion import get_pytorch_dtype
from onnxmask.rewriter.builder import Builder
from onnxmask.rewriter.registry import Declined, Phase, RuleResult, rule
from onnxmask.rules.recognize.aten_arguments import build_size_vector, get_int_argument, get_result_dtype
from onnxmask_ops.operators import FILL, MASKED_FILL


def _build_scalar(builder: Builder, value: ir.Value, dtype: ir.DataType) -> ir.Value:
    return builder.cast(builder.reshape_to_scalar(value), dtype)


def _build_masked_fill(builder: Builder, x: ir.Value, mask: ir.Value, value: ir.Value) -> RuleResult:
    return builder.canonical(MASKED_FILL, x, builder.cast(mask, T.BOOL), _build_scalar(builder, value, get_dtype(x)))


@rule(name="aten_masked_fill", phase=Phase.RECOGNIZE, op_types=["aten::masked_fill"])
def convert_aten_masked_fill(node: ir.Node, builder: Builder) -> RuleResult:
    """Convert aten::masked_fill to MaskedFill, casting the value to the type of x."""
    return _build_masked_fill(builder, *get_inputs(node, 3))


@rule(name="aten_fill", phase=Phase.RECOGNIZE, op_types=["aten::fill", "aten::zero"])
def convert_aten_fill(node: ir.Node, builder: Builder) -> RuleResult:
    """Convert aten::fill and aten::zero to fill(shape(x), value)."""
    (x,) = get_inputs(node, 1)
    value = builder.make_zero(T.INT64) if get_operator(node) == "aten::zero" else get_inputs(node, 2)[1]
    return builder.canonical(FILL, builder.Shape(x), _build_scalar(builder, value, get_dtype(x)))


@rule(
    name="aten_full",
    phase=Phase.RECOGNIZE,
    op_types=(f"aten::{form % kind}" for form in ("%s", "%s_like", "new_%s") for kind in ("full", "zeros", "ones")),
)
def convert_aten_full(node: ir.Node, builder: Builder) -> RuleResult:
    """Convert aten::full, zeros and ones, and their _like and new_ variants, to Fill."""
    name = get_operator(node)
    is_new, is_like, has_value = "new_" in name, "_like" in name, "full" in name
    inputs = get_inputs(node, 1 + is_new + has_value)
    value = inputs[-1] if has_value else builder.constant("ones" in name, T.FLOAT)
    dtype = get_result_dtype(node, len(inputs), get_dtype(inputs[0]) if is_new or is_like else get_pytorch_dtype(value))
    return builder.canonical(
        FILL,
        builder.Shape(inputs[0]) if is_like else build_size_vector(builder, inputs[is_new]),
        _build_scalar(builder, value, dtype),
    )


@rule(name="aten_fill_diagonal", phase=Phase.RECOGNIZE, op_types=["aten::fill_diagonal"])
def convert_aten_fill_diagonal(node: ir.Node, builder: Builder) -> RuleResult:
    """Convert aten::fill_diagonal to masked_fill(x, row == column, value)."""
    x, value = get_inputs(node, 2)
    rank = get_rank(x)
    if rank < 2:
        return Declined(f"fill_diagonal needs a rank of at least 2, but {x.name!r} has rank {rank}")
    rows, *other_indices = (
        builder.unsqueeze(builder.make_axis_range(x, axis), range(1, rank - axis)) for axis in range(rank)
    )
    if rank == 2 and get_int_argument(node, 2):
        # With wrap=True, the diagonal of a tall matrix restarts after a gap of one row.
        period = builder.Add(builder.gather_dim(x, 1), 1)
        rows = builder.Sub(rows, builder.Mul(builder.Div(rows, period), period))
    mask = builder.Equal(rows, other_indices[0])
    for indices in other_indices[1:]:
        mask = builder.And(mask, builder.Equal(rows, indices))
    return _build_masked_fill(builder, x, mask, value)


@rule(name="aten_index_fill", phase=Phase.RECOGNIZE, op_types=["aten::index_fill"])
def convert_aten_index_fill(node: ir.Node, builder: Builder) -> RuleResult:
    """Convert aten::index_fill to masked_fill(x, position in index, value)."""
    x, _, index, value = get_inputs(node, 4)
    rows = x if get_rank(x) else builder.flatten(x)
    axis, index = (get_int_argument(node, 1) or 0) % get_rank(rows), builder.flatten(index)
    all_false = builder.Expand(builder.make_zero(T.BOOL), builder.shape(rows, axis, axis + 1))
    selected = builder.ScatterElements(
        all_false, index, builder.Expand(builder.constant(1, T.BOOL), builder.shape(index)), axis=0
    )
    mask = (
        builder.reshape_to_scalar(selected)
        if get_value_info(x).shape == ()
        else builder.unsqueeze(selected, range(1, get_rank(x) - axis))
    )
    return _build_masked_fill(builder, x, mask, value)
