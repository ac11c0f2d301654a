"""The scratch memory of tiled attention, and the packing of one head into it."""

from typing import Any, NamedTuple

import numpy as np

from onnxmask_ops.kernels.attention.matmul import MatrixView, pack_matrix, slice_rows
from onnxmask_ops.kernels.attention.tiles import TILE_KEYS, TILE_ROWS
from onnxmask_ops.kernels.memory import CACHE_LINE_FLOATS
from onnxmask_ops.kernels.sizes import ceil_div, round_up, split_array
from onnxmask_ops.native import simd
from onnxmask_ops.native.calls import Call
from onnxmask_ops.native.jit import Array, jit
from onnxmask_ops.native.simd import LANES
from onnxmask_ops.native.tensors import alloc_scratch

_NORM_EPSILON = 1e-18  # exceeds any norm that is lost when its square underflows
_INFINITY = np.float32(np.inf)


class Sizes(NamedTuple):
    query_count: int
    key_count: int
    head_size: int  # of a query or a key
    value_size: int  # of a value


class Head(NamedTuple):
    query: MatrixView
    key: MatrixView  # transposed: head_size x key_count
    value: MatrixView
    result: MatrixView


class PackedHead(NamedTuple):
    """One head's keys and values, tile by tile."""

    keys: Array  # each tile is head_size x TILE_KEYS
    values: Array
    key_norms: Array  # the maximum key norm of each tile
    sums: Array  # of each tile's values; zero where they are not finite
    is_finite: Array


class QueryBlock(NamedTuple):
    """Scratch space for one block of queries."""

    queries: Array
    weights: Array  # a row holds the computed tiles side by side, then one entry for every tile
    row_max: Array  # one vector per row: its lanewise maximum logits so far
    results: Array
    bounds: Array  # the upper bound on each tile's logits; NaN once it is computed
    constants: Array  # the logit of each constant tile; else -inf
    is_unmasked: Array
    computed_tiles: Array  # tile indices, in the order of computation


class _BufferSizes(NamedTuple):
    """The length of each float array of `PackedHead` and `QueryBlock`."""

    keys: int
    values: int
    sums: int
    queries: int
    weights: int
    row_max: int
    results: int
    key_norms: int
    is_finite: int
    bounds: int
    constants: int
    is_unmasked: int


@jit
def alloc_workspace(call: Call, sizes: Sizes) -> tuple[PackedHead, QueryBlock]:
    """Allocate the buffers for a head of `sizes` in scratch memory of `call`.

    All floats come from one allocation. Arrays of full vectors come first, so that they stay aligned.
    """
    tile_count = ceil_div(sizes.key_count, TILE_KEYS)
    depth, width = round_up(sizes.head_size, LANES), round_up(sizes.value_size, LANES)
    # An odd number of cache lines per row keeps the rows from evicting each other.
    stride = tile_count * TILE_KEYS + (round_up(tile_count, CACHE_LINE_FLOATS) | CACHE_LINE_FLOATS)
    lengths = _BufferSizes(
        keys=tile_count * TILE_KEYS * sizes.head_size,
        values=sizes.key_count * width,
        sums=tile_count * width,
        queries=TILE_ROWS * depth,
        weights=TILE_ROWS * stride,
        row_max=TILE_ROWS * LANES,
        results=TILE_ROWS * width,
        key_norms=tile_count,
        is_finite=tile_count,
        bounds=tile_count,
        constants=tile_count,
        is_unmasked=tile_count,
    )
    rest = alloc_scratch(call, sum(lengths), np.float32)
    keys, rest = split_array(rest, lengths.keys)
    values, rest = split_array(rest, lengths.values)
    sums, rest = split_array(rest, lengths.sums)
    queries, rest = split_array(rest, lengths.queries)
    weights, rest = split_array(rest, lengths.weights)
    row_max, rest = split_array(rest, lengths.row_max)
    results, rest = split_array(rest, lengths.results)
    key_norms, rest = split_array(rest, lengths.key_norms)
    is_finite, rest = split_array(rest, lengths.is_finite)
    bounds, rest = split_array(rest, lengths.bounds)
    constants, rest = split_array(rest, lengths.constants)
    is_unmasked, rest = split_array(rest, lengths.is_unmasked)
    computed_tiles = alloc_scratch(call, tile_count, np.int64)
    packed = PackedHead(keys, values, key_norms, sums, is_finite)
    return packed, QueryBlock(queries, weights, row_max, results, bounds, constants, is_unmasked, computed_tiles)


@jit
def pack_head(packed: PackedHead, head: Head, sizes: Sizes) -> None:
    """Pack the keys and values of `head`, which has `sizes`, into `packed`, and compute each tile's statistics."""
    width, zero, key, value = round_up(sizes.value_size, LANES), simd.zeros(packed.keys, LANES), head.key, head.value
    for tile in range(len(packed.key_norms)):
        first_key = tile * TILE_KEYS
        count = min(TILE_KEYS, sizes.key_count - first_key)
        keys = packed.keys[first_key * sizes.head_size : (first_key + TILE_KEYS) * sizes.head_size]
        values = packed.values[first_key * width : (first_key + count) * width]
        source = MatrixView(key.data, key.start + first_key * key.column_stride, key.row_stride, key.column_stride)
        pack_matrix(keys, TILE_KEYS, source, sizes.head_size, count)
        pack_matrix(values, width, slice_rows(value, first_key), count, sizes.value_size)

        squares = simd.zeros(keys, TILE_KEYS)
        for offset in range(0, len(keys), TILE_KEYS):
            squares = simd.fma(simd.load(keys, offset, squares), simd.load(keys, offset, squares), squares)
        packed.key_norms[tile] = (
            np.sqrt(simd.reduce_max(squares)) + simd.reduce_add(squares * 0) + _NORM_EPSILON
        )  # NaN unless finite
        nan_or_zero = zero
        for column in range(0, width, LANES):
            total = zero
            for offset in range(column, len(values), width):
                total = total + simd.load(values, offset, zero)
            simd.store(packed.sums, tile * width + column, simd.select(total * 0 == 0, total, 0))
            nan_or_zero = nan_or_zero + total * 0
        packed.is_finite[tile] = simd.reduce_add(nan_or_zero) == 0


@jit
def bound_row_norm(matrix: Array, width: int) -> Any:
    """Return an upper bound on the norms of the rows of `matrix`, each of length `width`.

    The result is NaN or infinite unless all rows are finite.
    """
    max_square, zero = np.float32(0), simd.zeros(matrix, LANES)
    for start in range(0, len(matrix), max(width, 1)):
        squares = zero
        for offset in range(start, start + width, LANES):
            squares = simd.fma(simd.load(matrix, offset, zero), simd.load(matrix, offset, zero), squares)
        square = simd.reduce_add(squares)
        max_square = max(max_square, square if square == square else _INFINITY)
    return np.float32(np.sqrt(max_square) + _NORM_EPSILON)
