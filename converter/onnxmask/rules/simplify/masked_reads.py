"""Rules for x[mask], and for the reductions and sizes that are computed from it."""

import numpy as np
import onnx_ir as ir

from onnxmask.analysis.data_propagation import get_true_count
from onnxmask.analysis.dataflow import is_zero_sign_observable
from onnxmask.analysis.matching import get_axes, get_producer
from onnxmask.analysis.value_info import get_dtype, get_rank, get_shape, get_value_info
from onnxmask.graph.dtypes import FLOAT_TYPES, T
from onnxmask.graph.nodes import get_attribute, get_inputs, get_present_inputs
from onnxmask.operators.common import masks
from onnxmask.operators.masked_select import merge_leading_axes
from onnxmask.rewriter.builder import Builder
from onnxmask.rewriter.registry import Declined, Phase, RuleResult, rule
from onnxmask.rules.patterns import escape_analysis
from onnxmask.rules.patterns.cost_model import get_outputs_if_kernel
from onnxmask.rules.patterns.fill_select import build_select
from onnxmask.rules.patterns.lifting import ElementwiseLifter, find_masked_read
from onnxmask.rules.patterns.selections import NONZERO_OPS, find_data_dependent_origin, match_masked_read
from onnxmask.runtime.providers import has_kernel
from onnxmask_ops.operators import MASKED_SELECT

_EXTREMUM_OPS = ("ReduceMax", "ReduceMin")
_NO_NEGATIVE_ZERO_OPS = ("ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceLogSum")


def get_reduction_identity(op_type: str, dtype: ir.DataType) -> object:
    """Return the identity element of the reduction `op_type` for `dtype`."""
    if op_type not in _EXTREMUM_OPS:
        return int(op_type == "ReduceProd")
    is_minimum = op_type == "ReduceMin"
    if dtype in FLOAT_TYPES:
        return np.inf if is_minimum else -np.inf
    if dtype == T.BOOL:
        return is_minimum
    return dtype.max if is_minimum else dtype.min


def _find_read_output(value: ir.Value) -> ir.Value:
    """Return the output of the masked read that `find_masked_read` finds in the expression `value`."""
    node = value.producer()
    if match_masked_read(value) or node is None:
        return value
    return _find_read_output(next(operand for operand in get_present_inputs(node) if find_masked_read(operand)))


def build_masked_float_extremum(
    builder: Builder, op_type: str, x: ir.Value, mask: ir.Value, axes: list[int]
) -> ir.Value:
    """Build the maximum or minimum of x[mask] with static shapes, and with onnxruntime's handling of NaN.

    The CPU kernel propagates a NaN only if it is the first element, so each unselected row is replaced by the first
    selected row rather than by the identity.

    Args:
        builder: The builder that receives the new nodes.
        op_type: "ReduceMax" or "ReduceMin".
        x: The float tensor.
        mask: A bool mask over the leading axes of `x`.
        axes: The axes of x[mask] to reduce.
    """
    rows, flat_mask = merge_leading_axes(builder, x, get_rank(mask)), builder.flatten(mask)
    identity = get_reduction_identity(op_type, get_dtype(x))
    identity_row = builder.Expand(builder.constant(identity, get_dtype(x)), builder.concat([1], builder.shape(rows, 1)))
    indicators = builder.Concat(builder.cast(flat_mask, T.FLOAT), builder.constant([1], T.FLOAT), axis=0)
    first_row = builder.Gather(
        builder.Concat(rows, identity_row, axis=0), builder.ArgMax(indicators, axis=0, keepdims=1), axis=0
    )
    is_selected, is_nan = masks.align_mask(builder, flat_mask, rows), builder.IsNaN(rows)
    is_kept = builder.And(is_selected, builder.Not(is_nan))  # a later NaN could hide the extremum
    result = builder.reduce(op_type, build_select(builder, is_kept, rows, first_row), axes)
    if builder.config.provider != "cuda":
        return result
    # CUDA propagates any NaN. As the second of two elements, it propagates on CUDA and is dropped on the CPU.
    has_nan = masks.reduce_any(builder, builder.And(is_selected, is_nan), axes)
    nan_or_result = build_select(builder, has_nan, builder.constant(np.nan, get_dtype(x)), result)
    return builder.reduce(
        op_type, builder.concat(builder.unsqueeze(result, [0]), builder.unsqueeze(nan_or_result, [0])), [0]
    )


def _build_masked_mean(builder: Builder, masked: ir.Value, mask: ir.Value, axes: list[int]) -> ir.Value:
    """Build the mean over `axes` of `masked`, which is zero outside `mask`. An empty mean is 0, as on onnxruntime."""
    dtype, count = get_dtype(masked), masks.count_true(builder, mask)
    for axis in axes[get_rank(mask) :]:
        count = builder.Mul(count, builder.gather_dim(masked, axis))
    sum_dtype = T.DOUBLE if dtype == T.DOUBLE else T.FLOAT
    sum_dtype = sum_dtype if dtype in FLOAT_TYPES else T.INT64
    total = builder.reduce("ReduceSum", builder.cast(masked, sum_dtype), axes)
    return builder.cast(builder.Div(total, builder.cast(builder.maximum(count, 1), sum_dtype)), dtype)


def _describe_value_change(node: ir.Node, builder: Builder) -> str | None:
    """Return why reducing the full tensor could give a different result from `node`, or None."""
    (selected,) = get_inputs(node, 1)
    if node.op_type == "ReduceMean" and get_dtype(selected) in (T.INT64, T.UINT64):
        return "the sum could overflow where the mean does not"
    adds_integers = node.op_type not in (*_EXTREMUM_OPS, "ReduceMean") and get_dtype(selected) not in FLOAT_TYPES
    if adds_integers and not has_kernel(node, builder.config):
        return "it has no kernel, and would overflow differently in a wider type"
    has_no_negative_zero = node.op_type in _NO_NEGATIVE_ZERO_OPS or get_producer(selected, "Abs", "Exp", "Sigmoid")
    if not has_no_negative_zero and is_zero_sign_observable(node.outputs[0], builder.cache):
        return "the result could be -0.0, and a later node depends on its sign"
    return None


@rule(
    name="masked_reduction",
    phase=Phase.SIMPLIFY,
    op_types=escape_analysis.MASKABLE_REDUCTIONS,
    slow="it copies out the selected elements only to reduce them",
)
def rewrite_masked_reduction(node: ir.Node, builder: Builder) -> RuleResult:
    """Rewrite x[mask].sum() as where(mask, x, 0).sum(), and other reductions likewise."""
    (selected,) = get_inputs(node, 1)
    read = find_masked_read(selected)
    if read is None or get_shape(selected)[:1] != (get_true_count(read.mask),):
        return None
    rank, mask_rank, node_axes = get_rank(selected), get_rank(read.mask), get_axes(node)
    if not node_axes and get_attribute(node, "noop_with_empty_axes"):
        return None
    axes = sorted({axis % rank for axis in node_axes or range(rank)})
    if 0 not in axes:
        return None
    if not escape_analysis.has_only_uses(escape_analysis.REDUCTION_USES, _find_read_output(selected), builder):
        return Declined("the selected elements have other consumers")
    if rank > 1 and builder.config.provider != "cuda":
        return Declined("on the CPU, reducing every row is slower than gathering a few")
    if reason := _describe_value_change(node, builder):
        return Declined(reason)
    mask, dtype = masks.resize_mask(builder, masks.cast_to_bool(builder, read.mask), read.x), get_dtype(selected)
    lifted = ElementwiseLifter(builder, read.mask, read.x, rank).lift(selected)
    if node.op_type in _EXTREMUM_OPS and dtype in FLOAT_TYPES:
        result = build_masked_float_extremum(builder, node.op_type, lifted, mask, axes)
    else:
        identity = get_reduction_identity(node.op_type, dtype)
        masked = build_select(
            builder, masks.align_mask(builder, mask, lifted), lifted, builder.constant(identity, dtype)
        )
        full_axes = [*range(mask_rank), *(axis + mask_rank - 1 for axis in axes[1:])]
        if node.op_type == "ReduceMean":
            result = _build_masked_mean(builder, masked, mask, full_axes)
        else:
            result = builder.reduce(node.op_type, masked, full_axes)
    return builder.unsqueeze(result, axes) if get_attribute(node, "keepdims", 1) else result


@rule(
    name="masked_count",
    phase=Phase.FUSE,
    op_types=escape_analysis.SIZE_OPS,
    slow="it lists the selected elements only to count them",
)
def rewrite_masked_count(node: ir.Node, builder: Builder) -> RuleResult:
    """Compute the shape or size of nonzero(mask) or x[mask] from the sum of the mask."""
    (selected,) = get_inputs(node, 1)
    read, shape = match_masked_read(selected), get_value_info(selected).shape
    if shape is None:
        return None
    if read is not None:
        mask = read.mask
    elif (origin := get_producer(find_data_dependent_origin(selected), *NONZERO_OPS)) is not None:
        mask = get_present_inputs(origin)[0]
    else:
        return None
    other_dims = [dim for dim in shape if dim != get_true_count(mask)]
    if len(other_dims) != len(shape) - 1 or not (read or all(isinstance(dim, int) for dim in other_dims)):
        return None
    if not escape_analysis.has_only_uses(escape_analysis.COUNT_USES, selected, builder):
        return None
    bool_mask = masks.cast_to_bool(builder, mask)
    if read and not get_producer(selected, "GatherND", "Gather") and get_shape(mask) == get_shape(read.x)[:1]:
        # Compress ignores the excess elements of a mask that is too long.
        bool_mask = masks.require_same_sizes(builder, bool_mask, read.x, 1)
    count = builder.unsqueeze(masks.count_true(builder, bool_mask), [0])
    dim_vectors = (
        [count, builder.shape(read.x, get_rank(mask))]
        if read
        else [[dim] if isinstance(dim, int) else count for dim in shape]
    )
    sizes = builder.concat(*dim_vectors)
    if node.op_type == "Shape":
        start, end = get_attribute(node, "start", 0), get_attribute(node, "end", len(shape))
        return sizes if (start, end) == (0, len(shape)) else builder.Slice(sizes, [start], [end])
    total = builder.Gather(sizes, 0)
    for axis in range(1, len(shape)):
        total = builder.Mul(total, builder.Gather(sizes, axis))
    return total


@rule(
    name="masked_read",
    phase=Phase.FUSE,
    op_types=["GatherND", "Gather"],
    slow="it lists every selected index, and then reads one element at a time",
)
def rewrite_masked_read(node: ir.Node, builder: Builder) -> RuleResult:
    """Rewrite GatherND(x, Transpose(NonZero(mask))) as masked_select(x, mask)."""
    read = match_masked_read(node.outputs[0])
    is_padded = builder.config.pad_to is not None
    if read is None or not (builder.config.uses_kernels or is_padded):
        return None
    if not escape_analysis.has_only_uses(escape_analysis.READ_USES, node.outputs[0], builder):
        return Declined("the indices have other consumers")
    (selected,) = builder.canonical(MASKED_SELECT, read.x, masks.cast_to_bool(builder, read.mask))
    return selected if is_padded else get_outputs_if_kernel(selected)
