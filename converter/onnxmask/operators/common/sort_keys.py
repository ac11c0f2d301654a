"""Sort keys and ranks for elements or slices. The keys contain no NaN, and those for TopK avoid the type's limits."""

import numpy as np
import onnx_ir as ir

from onnxmask.analysis.dims import Symbol
from onnxmask.analysis.value_info import ValueInfo, get_dtype, get_rank, get_shape, get_value_info, set_value_info
from onnxmask.graph.dtypes import FLOAT_TYPES, T
from onnxmask.operators.common import masks
from onnxmask.operators.fill import build_fill
from onnxmask.rewriter.builder import SLICE_END, Builder

_FLOAT64_MAX = np.finfo(np.float64).max
# The clip limit and the largest key, indexed by whether the elements are float64.
_SENTINEL_KEYS = {False: (1e300, 2e300), True: (np.nextafter(_FLOAT64_MAX, 0), _FLOAT64_MAX)}
_MAX_MERGE_ITERATIONS = 64


def _rank_with_unique(builder: Builder, keys: ir.Value) -> ir.Value:
    return builder.add_multi_output_node("Unique", 3, keys)[2]


def mark_run_starts(builder: Builder, x: ir.Value, axis: int = 0) -> ir.Value:
    """Build a bool vector that marks each slice of `x` along `axis` that is first or differs from its predecessor."""
    positions = builder.make_axis_range(x, axis)
    differs = builder.Not(
        builder.Equal(x, builder.Gather(x, builder.Max(builder.Sub(positions, 1), 0), axis=axis or None))
    )
    if other_axes := [other for other in range(len(get_value_info(x).shape or ())) if other != axis]:
        differs = masks.reduce_any(builder, differs, other_axes)
    return builder.Or(differs, builder.Equal(positions, 0))


def _rank_by_sorting(builder: Builder, keys: ir.Value) -> ir.Value:
    """Build the dense rank of each element of `keys`: its index among the sorted distinct keys."""
    sorted_keys, order = masks.sort_ascending(builder, keys)
    return masks.unsort_vector(
        builder, builder.Sub(masks.count_cumulative(builder, mark_run_starts(builder, sorted_keys)), 1), order
    )


def build_element_keys(builder: Builder, vector: ir.Value, native: bool) -> ir.Value:
    """Build NaN-free keys that sort like the elements of `vector`. All NaNs share the largest key.

    With `native`, the keys are for the standard Unique. Otherwise they are small integers for TopK. CUDA's TopK
    pads with the largest finite value and negates keys, so it must not receive a type's limits: those are clipped, and
    separated again after ranking.
    """
    dtype, rank_keys = get_dtype(vector), _rank_with_unique if native else _rank_by_sorting
    if dtype == T.STRING:
        return _rank_with_unique(builder, vector)
    if dtype not in FLOAT_TYPES:
        signed = builder.cast(vector, T.INT64)
        signed = builder.Add(signed, -(2**63)) if dtype == T.UINT64 else signed
        if native or dtype.bitwidth < 64:
            return signed if native else rank_keys(builder, signed)
        at_limit = (builder.cast(builder.Equal(signed, limit), T.INT64) for limit in (SLICE_END, -SLICE_END - 1))
        excess = builder.Sub(*at_limit)
        return builder.Add(rank_keys(builder, builder.Sub(signed, excess)), excess)
    as_double = builder.cast(vector, T.DOUBLE)
    clip_limit, max_key = (builder.constant(key, T.DOUBLE) for key in _SENTINEL_KEYS[dtype == T.DOUBLE])
    exceeds_limit = builder.Greater(as_double, clip_limit)
    clipped = builder.Where(exceeds_limit, clip_limit, as_double)
    is_nan = builder.IsNaN(clipped)
    if dtype != T.DOUBLE:
        keys = builder.Where(is_nan, max_key, clipped)
        return keys if native else rank_keys(builder, keys)
    # float64 has no unused value, so its maximum, infinity and NaN share a key until after ranking.
    excess = builder.Add(
        builder.cast(exceeds_limit, T.INT64), builder.cast(builder.Greater(as_double, max_key), T.INT64)
    )
    return builder.Add(rank_keys(builder, builder.Where(is_nan, clip_limit, clipped)), builder.Where(is_nan, 3, excess))


def build_slice_keys(builder: Builder, x: ir.Value, axis: int, native: bool) -> ir.Value:
    """Build one row of keys for each slice of `x` along `axis`. `native` is as for `build_element_keys`.

    An extra column keeps the rows non-empty, and makes each slice that contains NaN distinct.
    """
    matrix = builder.Flatten(
        builder.transpose(x, [axis, *(other for other in range(get_rank(x)) if other != axis)]), axis=1
    )
    other_dims = get_shape(x)[:axis] + get_shape(x)[axis + 1 :]
    keys = builder.reshape(build_element_keys(builder, builder.flatten(matrix), native), builder.shape(matrix))
    if get_dtype(x) in FLOAT_TYPES:
        has_nan = masks.reduce_any(
            builder, builder.IsNaN(builder.cast(matrix, T.FLOAT) if get_dtype(x) == T.BFLOAT16 else matrix), [1]
        )
        extra_column = builder.Where(has_nan, builder.Add(builder.make_axis_range(matrix), 1), 0)
    elif all(isinstance(dim, int) and dim for dim in other_dims):
        return keys
    else:
        extra_column = build_fill(builder, builder.shape(matrix, 0, 1), builder.make_zero(T.INT64))
    return builder.Concat(keys, builder.unsqueeze(builder.cast_like(extra_column, keys), [1]), axis=1)


def _rank_matrix(builder: Builder, matrix: ir.Value) -> ir.Value:
    return builder.reshape(_rank_by_sorting(builder, builder.flatten(matrix)), builder.shape(matrix))


def _merge_column_pairs(builder: Builder, ranks: ir.Value) -> ir.Value:
    """Merge each pair of columns of `ranks` into one, preserving row order. An odd last column pairs with itself."""
    column_count = builder.gather_dim(ranks, 1)
    even_columns = builder.Range(0, column_count, 2)
    left, right = (
        builder.Gather(ranks, columns, axis=1)
        for columns in (even_columns, builder.Min(builder.Add(even_columns, 1), builder.Sub(column_count, 1)))
    )
    return _rank_matrix(builder, builder.Add(builder.Mul(left, builder.Size(ranks)), right))


def rank_rows(builder: Builder, keys: ir.Value, column_count: int | None) -> ir.Value:
    """Build the lexicographic rank of each row of `keys`. `column_count` is None if it is known only at run time.

    Each iteration halves the number of columns, so the total cost is that of two sorts.
    """
    ranks = _rank_matrix(builder, keys)
    if column_count is not None:
        for _ in range((column_count - 1).bit_length()):
            ranks = _merge_column_pairs(builder, ranks)
        return builder.flatten(ranks)
    body = Builder(builder.config)
    inputs = [ir.val("round", T.INT64, []), ir.val("wide", T.BOOL, []), ir.val("ranks", T.INT64, [None, None])]
    set_value_info(inputs[2], ValueInfo(T.INT64, (Symbol(), Symbol())))
    merged = _merge_column_pairs(body, inputs[2])
    outputs = [body.Greater(body.gather_dim(merged, 1), 1), merged]
    for output, body_input in zip(outputs, inputs[1:], strict=True):
        output.type, output.shape = body_input.type, body_input.shape
    graph = ir.Graph(inputs, outputs, nodes=body.nodes, name="halve")
    return builder.flatten(
        builder.Loop(_MAX_MERGE_ITERATIONS, builder.Greater(builder.gather_dim(ranks, 1), 1), ranks, body=graph)
    )
