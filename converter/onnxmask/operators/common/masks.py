"""Node builders that find, count, read and write the elements that a mask selects."""

import onnx_ir as ir

from onnxmask.analysis.dim_aliasing import has_unproven_equality
from onnxmask.analysis.value_info import ValueInfo, get_dtype, get_rank, get_shape, get_value_info, set_value_info
from onnxmask.graph.dtypes import T
from onnxmask.operators.fill import build_fill, build_zero_slice
from onnxmask.rewriter.builder import SLICE_END, Builder
from onnxmask_ops.operators import WHERE

ALIASED_DIMS_MESSAGE = "two input dims with one name differ"
_INVALID_DIM = -2  # Reshape rejects this dim, and its error message includes the node's name


def cast_to_bool(builder: Builder, x: ir.Value) -> ir.Value:
    """Build `x` != 0. NaN is nonzero, and so is every string except the empty one."""
    if get_dtype(x) != T.STRING:
        return builder.cast(x, T.BOOL)
    # Equal accepts strings only from opset 19. An unsorted Unique gives the prepended empty string index 0.
    inverse = builder.add_multi_output_node(
        "Unique", 3, builder.Concat(builder.constant([""], T.STRING), builder.flatten(x), axis=0), sorted=0
    )[2]
    return builder.reshape(builder.cast(builder.Slice(inverse, [1], [SLICE_END]), T.BOOL), builder.shape(x))


def count_true(builder: Builder, mask: ir.Value) -> ir.Value:
    """Build the number of true elements in `mask`, as an int64 scalar."""
    return builder.reduce("ReduceSum", builder.cast(mask, T.INT64))


def reduce_any(builder: Builder, mask: ir.Value, axes: list[int]) -> ir.Value:
    """Build the logical OR of `mask` over `axes`, with those axes removed."""
    return builder.Greater(builder.reduce("ReduceSum", builder.cast(mask, T.INT32), axes), builder.make_zero(T.INT32))


def sort_ascending(builder: Builder, vector: ir.Value, size: ir.Value | None = None) -> tuple[ir.Value, ir.Value]:
    """Return the `size` smallest elements of `vector` (default: all) in ascending order, and their indices.

    The sort is not stable.
    """
    k = builder.shape(vector) if size is None else size
    if get_value_info(k).symbolic_value == (0,):  # ONNX rejects a constant k of 0
        return builder.Slice(vector, [0], [0]), builder.constant([], T.INT64)
    values, indices = builder.add_multi_output_node("TopK", 2, vector, k, axis=0, largest=0)
    if size is None:
        for result in (values, indices):
            set_value_info(result, ValueInfo(get_dtype(result), get_value_info(vector).shape))
    return values, indices


def unsort_vector(builder: Builder, vector: ir.Value, order: ir.Value) -> ir.Value:
    """Undo the permutation `order` of `vector`, so that result[order] = vector."""
    return builder.ScatterElements(vector, order, vector, axis=0)


def count_cumulative(builder: Builder, mask: ir.Value) -> ir.Value:
    """Build the inclusive prefix sum of the bool vector `mask`, as int64."""
    if builder.config.provider != "cuda":
        return builder.CumSum(builder.cast(mask, T.INT64), 0)
    # CUDA's CumSum takes quadratic time, so use a stable partition that moves the true elements to the front.
    # A true element's new index is the true count before it, and a false element shifts by the true count after it.
    positions = builder.make_axis_range(mask)
    order = sort_ascending(builder, builder.Where(mask, positions, builder.Add(positions, builder.gather_dim(mask))))[1]
    sorted_positions = unsort_vector(builder, positions, order)
    return builder.Where(
        mask,
        builder.Add(sorted_positions, 1),
        builder.Sub(count_true(builder, mask), builder.Sub(sorted_positions, positions)),
    )


def find_true_indices(builder: Builder, mask: ir.Value, size: ir.Value) -> ir.Value:
    """Return the indices of the first `size` true elements of the vector `mask`, padded with its length.

    `size` has shape [1].
    """
    length = builder.gather_dim(mask)
    candidates = builder.Concat(
        builder.Where(mask, builder.make_axis_range(mask), length), builder.Expand(length, size), axis=0
    )
    return sort_ascending(builder, candidates, size)[0]


def pad_axis(builder: Builder, x: ir.Value, axis: int, size: ir.Value) -> ir.Value:
    """Append zeros to `axis` of `x` if it is shorter than `size`. Pad is avoided, since it supports too few types."""
    pad_size = builder.maximum(builder.Sub(size, builder.shape(x, axis, axis + 1)), 0)
    dims = builder.concat(builder.shape(x, 0, axis), pad_size, builder.shape(x, axis + 1))
    return builder.Concat(x, build_fill(builder, dims, builder.make_zero(get_dtype(x))), axis=axis)


def build_assert(builder: Builder, x: ir.Value, condition: ir.Value, message: str) -> ir.Value:
    """Return `x`, without a copy, through a node that fails at run time with `message` unless `condition` is true.

    `condition` is one bool, or one for each axis of `x`.
    """
    checked = builder.Reshape(x, builder.Where(condition, builder.shape(x), _INVALID_DIM))
    builder.nodes[-1].name = message
    set_value_info(checked, ValueInfo(get_dtype(x), get_shape(x)))
    return checked


def require_same_sizes(
    builder: Builder, x: ir.Value, reference: ir.Value, axis_count: int, reference_start: int = 0, x_start: int = 0
) -> ir.Value:
    """Return `x`, with a runtime check if its dims equal those of `reference` only by dim aliasing.

    The check compares `axis_count` dims, from axis `x_start` of `x` and from axis `reference_start` of `reference`.
    """
    if x is reference or not has_unproven_equality(x, reference):
        return x
    leading_dims = [builder.shape(x, 0, x_start)] if x_start else []
    expected_shape = builder.concat(
        *leading_dims,
        builder.shape(reference, reference_start, reference_start + axis_count),
        builder.shape(x, x_start + axis_count),
    )
    return build_assert(builder, x, builder.Equal(builder.shape(x), expected_shape), ALIASED_DIMS_MESSAGE)


def resize_like(
    builder: Builder, x: ir.Value, reference: ir.Value, axis_count: int, reference_start: int = 0
) -> ir.Value:
    """Truncate or zero-pad the first `axis_count` axes of `x` to the dims of `reference` from `reference_start` on."""
    target_dims, shape = get_shape(reference)[reference_start : reference_start + axis_count], get_shape(x)
    if shape[:axis_count] == target_dims:
        return require_same_sizes(builder, x, reference, axis_count, reference_start)
    is_unproven = has_unproven_equality(x, reference)
    for axis in range(axis_count):
        if shape[axis] != target_dims[axis] or is_unproven:
            size = builder.shape(reference, reference_start + axis, reference_start + axis + 1)
            x = pad_axis(builder, builder.Slice(x, [0], size, [axis]), axis, size)
    set_value_info(x, ValueInfo(get_dtype(x), target_dims + shape[axis_count:]))
    return x


def resize_mask(builder: Builder, mask: ir.Value, x: ir.Value, start_axis: int = 0) -> ir.Value:
    """Resize `mask` to the dims of `x` from `start_axis` on, so that it selects the same elements.

    Indexing by NonZero allows a mask of another size, and fails only if a true element is out of bounds for `x`.
    """
    rank, target_dims = get_rank(mask), get_shape(x)[start_axis : start_axis + get_rank(mask)]
    if get_shape(mask) == target_dims:
        return require_same_sizes(builder, mask, x, rank, start_axis)
    out_of_bounds = [
        builder.flatten(
            builder.Slice(mask, builder.shape(x, start_axis + axis, start_axis + axis + 1), [SLICE_END], [axis])
        )
        for axis in range(rank)
        if get_shape(mask)[axis] != target_dims[axis] or has_unproven_equality(mask, x)
    ]
    pad_sizes = builder.Sub(builder.shape(x, start_axis, start_axis + rank), builder.shape(mask))
    pad_dtype = T.BOOL if builder.config.opset >= 13 else T.FLOAT  # Pad accepts bool from opset 13
    resized = builder.cast(
        builder.Pad(builder.cast(mask, pad_dtype), builder.Concat([0] * rank, pad_sizes, axis=0)), T.BOOL
    )
    set_value_info(resized, ValueInfo(T.BOOL, target_dims))
    is_in_bounds = builder.Equal(count_true(builder, builder.concat(*out_of_bounds)), 0)
    return build_assert(builder, resized, is_in_bounds, "the mask selects an element outside the tensor")


def align_mask(builder: Builder, mask: ir.Value, x: ir.Value, start_axis: int = 0) -> ir.Value:
    """Append axes to `mask`, which indexes the axes of `x` from `start_axis` on, so that it broadcasts against `x`."""
    return builder.unsqueeze(mask, range(get_rank(mask), get_rank(x) - start_axis))


def gather_padded(builder: Builder, x: ir.Value, indices: ir.Value, axis: int = 0) -> ir.Value:
    """Gather `indices` of `x` along `axis`. An index equal to the size of that axis gives zeros."""
    return builder.Gather(builder.Concat(x, build_zero_slice(builder, x, axis), axis=axis), indices, axis=axis)


def build_masked_scatter(
    builder: Builder, x: ir.Value, mask: ir.Value, values: ir.Value, axis: int = 0, repeat: bool = False
) -> ir.Value:
    """Write `values`, in order along `axis`, to `x` where `mask` is true. No shape depends on the mask's values.

    `mask` has the shape of the axes of `x` from `axis` on. With `repeat`, `values` holds either one value to broadcast
    or exactly one for each true element.
    """
    flat_mask = builder.flatten(mask)
    indices = count_cumulative(builder, flat_mask)
    if repeat:
        size = builder.gather_dim(values, axis)
        is_single = builder.Equal(size, 1)
        if builder.config.provider != "cuda":  # on CUDA, the check would force a host synchronization
            is_mismatch = builder.Not(builder.Or(is_single, builder.Equal(size, count_true(builder, flat_mask))))
            indices = builder.add_runtime_check(
                indices, is_mismatch, "the mask does not select as many elements as there are values"
            )
        indices = builder.Where(is_single, 1, indices)
    padded_values = builder.Concat(build_zero_slice(builder, values, axis), values, axis=axis)
    gathered = builder.Gather(
        padded_values, indices if get_rank(mask) == 1 else builder.reshape(indices, builder.shape(mask)), axis=axis
    )
    return builder.canonical(WHERE, align_mask(builder, mask, x, axis), gathered, x)[0]


def pad_vector(builder: Builder, vector: ir.Value, size: int, padding: ir.Value) -> ir.Value:
    """Truncate `vector` to `size` elements, or extend it to that size with the scalar `padding`."""
    padded = builder.Slice(
        builder.Concat(vector, build_fill(builder, builder.constant([size], T.INT64), padding), axis=0), [0], [size]
    )
    return builder.Reshape(padded, [size])
