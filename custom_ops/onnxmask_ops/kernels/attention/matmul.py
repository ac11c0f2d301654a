"""Small float32 matrix products and matrix packing, for attention."""

from typing import Any, NamedTuple

import numpy as np

from onnxmask_ops.kernels.attention.scores import load_row, store_row
from onnxmask_ops.kernels.memory import CACHE_LINE_FLOATS, prefetch_ahead
from onnxmask_ops.kernels.sizes import round_up
from onnxmask_ops.native import simd
from onnxmask_ops.native.arrays import alloc_stack
from onnxmask_ops.native.jit import Array, always_inline, jit
from onnxmask_ops.native.simd import LANES

MICRO_ROWS = 6  # with _MICRO_COLUMNS columns, the accumulators fill three quarters of the registers
_MICRO_COLUMNS = 64 if LANES == 16 else 16
_HALF_COLUMNS = max(_MICRO_COLUMNS // 2, LANES)
_PREFETCH_ROWS = 12
_UNROLLED_LANES = 4 * LANES
_SQUARE_SIZE = LANES * LANES


class MatrixView(NamedTuple):
    """A matrix within an array."""

    data: Array
    start: int
    row_stride: int
    column_stride: int


@always_inline
def slice_rows(matrix: MatrixView, row: int) -> MatrixView:
    """Return a view of `matrix` that starts at `row`."""
    return MatrixView(matrix.data, matrix.start + row * matrix.row_stride, matrix.row_stride, matrix.column_stride)


@always_inline
def _multiply_micro_tile(
    c: MatrixView, a: MatrixView, b: MatrixView, row: int, column: int, depth: int, accumulate: bool, zero: Any
) -> None:
    c_offset, c_stride = c.start + row * c.row_stride + column, c.row_stride
    c0 = c1 = c2 = c3 = c4 = c5 = zero
    if accumulate:
        c0, c1 = simd.load(c.data, c_offset, zero), simd.load(c.data, c_offset + c_stride, zero)
        c2, c3 = simd.load(c.data, c_offset + 2 * c_stride, zero), simd.load(c.data, c_offset + 3 * c_stride, zero)
        c4, c5 = simd.load(c.data, c_offset + 4 * c_stride, zero), simd.load(c.data, c_offset + 5 * c_stride, zero)
    left, a_stride = a.data, np.uint64(a.row_stride)
    for k in range(depth):
        right = simd.load(b.data, b.start + column + k * b.row_stride, zero)
        a_offset = np.uint64(a.start + row * a.row_stride + k)
        c0 = simd.fma(left[a_offset], right, c0)
        c1 = simd.fma(left[a_offset + a_stride], right, c1)
        c2 = simd.fma(left[a_offset + np.uint64(2) * a_stride], right, c2)
        c3 = simd.fma(left[a_offset + np.uint64(3) * a_stride], right, c3)
        c4 = simd.fma(left[a_offset + np.uint64(4) * a_stride], right, c4)
        c5 = simd.fma(left[a_offset + np.uint64(5) * a_stride], right, c5)
    simd.store(c.data, c_offset, c0)
    simd.store(c.data, c_offset + c_stride, c1)
    simd.store(c.data, c_offset + 2 * c_stride, c2)
    simd.store(c.data, c_offset + 3 * c_stride, c3)
    simd.store(c.data, c_offset + 4 * c_stride, c4)
    simd.store(c.data, c_offset + 5 * c_stride, c5)


@jit
def multiply_matrices(
    c: MatrixView, a: MatrixView, b: MatrixView, rows: int, columns: int, depth: int, accumulate: bool
) -> None:
    """Compute `c` = `a` @ `b`, or add the product to `c` if `accumulate`.

    The inner dim is `depth`. `columns` is rounded up to LANES, and `rows` to MICRO_ROWS. Without `accumulate`, the last
    micro-tile overlaps the previous one instead, so a matrix of at least MICRO_ROWS rows needs no padding rows.
    """
    column = 0
    while column < columns:
        remaining = columns - column + LANES - 1
        width = _MICRO_COLUMNS
        if remaining < _MICRO_COLUMNS:
            width = _HALF_COLUMNS if remaining >= _HALF_COLUMNS else LANES
        for first_row in range(0, rows, MICRO_ROWS):
            row = first_row if accumulate else max(min(first_row, rows - MICRO_ROWS), 0)
            if width == _MICRO_COLUMNS:
                _multiply_micro_tile(c, a, b, row, column, depth, accumulate, simd.zeros(c.data, _MICRO_COLUMNS))
            elif width == _HALF_COLUMNS:
                _multiply_micro_tile(c, a, b, row, column, depth, accumulate, simd.zeros(c.data, _HALF_COLUMNS))
            else:
                _multiply_micro_tile(c, a, b, row, column, depth, accumulate, simd.zeros(c.data, LANES))
        column += width


@jit
def multiply_vector_matrix(out: Array, vector: Array, matrix: MatrixView) -> None:
    """Compute `out` = `vector` @ `matrix` without packing. The rows or the columns of `matrix` must be contiguous."""
    data, start, row_stride, column_stride = matrix
    zero, wide, column = simd.zeros(out, LANES), simd.zeros(out, _UNROLLED_LANES), 0
    if column_stride != 1 and len(out) > 1:
        for column in range(len(out)):
            total, offset = zero, start + column * column_stride
            for k in range(0, len(vector), LANES):
                prefetch_ahead(data, offset + k)
                total = simd.fma(
                    load_row(vector, 0, 1, k, len(vector) - k), load_row(data, offset, 1, k, len(vector) - k), total
                )
            out[column] = simd.reduce_add(total)
        return
    while column + _UNROLLED_LANES <= len(out):
        sums = wide
        for k in range(len(vector)):
            for line in range(0, _UNROLLED_LANES, CACHE_LINE_FLOATS):
                simd.prefetch(data, start + (k + _PREFETCH_ROWS) * row_stride + column + line)
            sums = simd.fma(vector[k], simd.load(data, start + k * row_stride + column, wide), sums)
        simd.store(out, column, sums)
        column += _UNROLLED_LANES
    for tail_column in range(column, len(out), LANES):
        total = zero
        for k in range(len(vector)):
            total = simd.fma(
                vector[k], load_row(data, start + k * row_stride, 1, tail_column, len(out) - tail_column), total
            )
        store_row(out, tail_column, len(out) - tail_column, total)


@jit
def pack_matrix(out: Array, width: int, source: MatrixView, rows: int, columns: int) -> None:
    """Copy the `rows` x `columns` matrix `source` to `out`, and zero the remainder of `out`.

    The rows of `out` have length `width`, a multiple of LANES.
    """
    data, start, row_stride, column_stride = source
    zero, full_columns = simd.zeros(out, LANES), columns - columns % LANES
    for offset in range(rows * width, len(out), LANES):
        simd.store(out, offset, zero)
    for column in range(full_columns, width, LANES):
        for row in range(rows):
            simd.store(out, row * width + column, zero)
    if column_stride == 1:
        for row in range(rows):
            for column in range(0, columns, LANES):
                simd.store(
                    out, row * width + column, load_row(data, start + row * row_stride, 1, column, columns - column)
                )
        return
    square_rows, square = rows - rows % LANES if row_stride == 1 else 0, alloc_stack(_SQUARE_SIZE, np.float32)
    for row in range(0, square_rows, LANES):
        for column in range(0, full_columns, LANES):
            simd.transpose(out, row * width + column, width, data, start + row + column * column_stride, column_stride)
        if full_columns < columns:
            for column in range(full_columns, full_columns + LANES):
                line = simd.load(data, start + row + column * column_stride, zero) if column < columns else zero
                simd.store(square, (column - full_columns) * LANES, line)
            simd.transpose(out, row * width + full_columns, width, square, 0, LANES)
    for row in range(square_rows, rows):
        for column in range(columns):
            out[np.uint64(row * width + column)] = data[np.uint64(start + row * row_stride + column * column_stride)]


@jit
def unpack_matrix(out: MatrixView, rows: int, columns: int, packed: Array, factors: Array) -> None:
    """Copy the `rows` x `columns` matrix `packed` to `out`, scaling row i by element i * LANES of `factors`."""
    width, zero = round_up(columns, LANES), simd.zeros(packed, LANES)
    for row in range(rows):
        for column in range(0, columns, LANES):
            scaled = simd.load(packed, row * width + column, zero) * factors[row * LANES]
            store_row(out.data, out.start + row * out.row_stride + column, columns - column, scaled)
