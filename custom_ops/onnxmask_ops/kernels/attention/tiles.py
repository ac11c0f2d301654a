"""Bounds on the logits of a tile of scores, from which attention decides whether it must compute the tile."""

from typing import Any, NamedTuple

import numpy as np

from onnxmask_ops.kernels.attention.matmul import MICRO_ROWS
from onnxmask_ops.kernels.attention.scores import EXP_UNDERFLOW, BroadcastMatrices, MaskParams, load_row
from onnxmask_ops.kernels.sizes import ceil_div
from onnxmask_ops.native import simd
from onnxmask_ops.native.calls import Call
from onnxmask_ops.native.jit import Array, always_inline, jit
from onnxmask_ops.native.simd import LANES
from onnxmask_ops.native.tasks import parallel
from onnxmask_ops.native.tensors import alloc_scratch

TILE_ROWS, TILE_KEYS = 4 * MICRO_ROWS, 64
_INFINITY = np.float32(np.inf)


class TileRanges(NamedTuple):
    """The minimum and the maximum of each tile of an operand. A broadcast operand is read only once."""

    bounds: Array
    block_count: int  # row blocks per matrix
    tile_count: int  # tiles per row block


class MaskBounds(NamedTuple):
    """The per-tile ranges of the bias, the mask and the offset."""

    bias: TileRanges
    mask: TileRanges
    offset: TileRanges


@parallel
def _scan_tiles(
    call: Call, task: int, ranges: TileRanges, data: Array, rows: int, columns: int, blocks_per_task: int
) -> None:
    zero = simd.zeros(ranges.bounds, LANES)
    for index in range(
        task * blocks_per_task, min((task + 1) * blocks_per_task, len(ranges.bounds) // (2 * ranges.tile_count))
    ):
        matrix, first_row = index // ranges.block_count, index % ranges.block_count * TILE_ROWS
        for tile in range(ranges.tile_count):
            low, high, nan = zero + np.inf, zero - np.inf, zero
            for row in range(matrix * rows + first_row, matrix * rows + min(first_row + TILE_ROWS, rows)):
                for column in range(tile * TILE_KEYS, min((tile + 1) * TILE_KEYS, columns), LANES):
                    values = simd.to_float(load_row(data, row * columns, 1, column, columns - column))
                    if columns - column < LANES:
                        values = simd.select(
                            simd.mask_first(columns - column, zero), values, data[row * columns + column]
                        )
                    low, high = simd.minimum(values, low), simd.maximum(values, high)
                    nan = simd.select(values != values, values, nan)
            offset, nan_or_zero = 2 * (index * ranges.tile_count + tile), simd.reduce_add(nan)
            ranges.bounds[offset], ranges.bounds[offset + 1] = (
                simd.reduce_min(low) + nan_or_zero,
                simd.reduce_max(high) + nan_or_zero,
            )


@jit
def _get_stored_shape(operand: BroadcastMatrices, key_count: int) -> tuple[int, int]:
    """Return the row count and the column count of each matrix of `operand`, as stored."""
    columns = key_count if operand.column_stride else 1
    return max(operand.size // columns, 1), columns


@jit
def _compute_ranges(call: Call, operand: BroadcastMatrices, key_count: int) -> TileRanges:
    rows, columns = _get_stored_shape(operand, key_count)
    block_count, tile_count = ceil_div(rows, TILE_ROWS), ceil_div(columns, TILE_KEYS)
    count = len(operand.data) // (rows * columns)
    ranges = TileRanges(alloc_scratch(call, 2 * count * block_count * tile_count, np.float32), block_count, tile_count)
    blocks_per_task = ceil_div(1 << 16, min(rows, TILE_ROWS) * columns)
    _scan_tiles(
        call, ceil_div(count * block_count, blocks_per_task), ranges, operand.data, rows, columns, blocks_per_task
    )
    return ranges


@jit
def _sample_range(operand: BroadcastMatrices, key_count: int) -> tuple[Any, Any]:
    """Return the minimum and the maximum of the first elements of the tiles of `operand`."""
    rows, columns = _get_stored_shape(operand, key_count)
    minimum, maximum = _INFINITY, -_INFINITY
    for matrix in range(0, len(operand.data), rows * columns):
        for row in range(matrix, matrix + rows * columns, TILE_ROWS * columns):
            for offset in range(row, row + columns, TILE_KEYS):
                minimum, maximum = min(minimum, operand.data[offset]), max(maximum, operand.data[offset])
    return minimum, maximum


@jit
def _is_position_bias(params: MaskParams, key_count: int) -> bool:
    """Return whether the bias appears to encode positions, and no tile can be fully masked.

    Such a bias is as large as the scores, so it is not scanned.
    """
    minimum, maximum = _sample_range(params.mask, key_count)
    if (minimum == 0 if params.mask_keeps else maximum > 0) or _sample_range(params.offset, key_count)[
        0
    ] < -EXP_UNDERFLOW:
        return False
    minimum, maximum = _sample_range(params.bias, key_count)
    return bool(-EXP_UNDERFLOW < minimum < maximum)


@jit
def _build_unbounded_ranges(call: Call) -> TileRanges:
    bounds = alloc_scratch(call, 2, np.float32)
    bounds[0], bounds[1] = -_INFINITY, _INFINITY
    return TileRanges(bounds, 1, 1)


@jit
def compute_mask_bounds(call: Call, params: MaskParams, key_count: int) -> MaskBounds:
    """Compute the per-tile ranges of the operands in `params`, for `key_count` keys, in scratch memory of `call`."""
    bias = (
        _build_unbounded_ranges(call)
        if _is_position_bias(params, key_count)
        else _compute_ranges(call, params.bias, key_count)
    )
    return MaskBounds(
        bias, _compute_ranges(call, params.mask, key_count), _compute_ranges(call, params.offset, key_count)
    )


@always_inline
def _get_tile_range(ranges: TileRanges, matrix: int, block: int, tile: int) -> tuple[Any, Any]:
    if not len(ranges.bounds):
        return np.float32(0), np.float32(0)
    index = (matrix * ranges.block_count + min(block, ranges.block_count - 1)) * ranges.tile_count + min(
        tile, ranges.tile_count - 1
    )
    offset = min(2 * index, len(ranges.bounds) - 2)  # one pair may stand for all matrices
    return ranges.bounds[offset], ranges.bounds[offset + 1]


@jit
def bound_logits(
    mask_bounds: MaskBounds, params: MaskParams, matrix_indices: Any, block: int, tile: int, max_score: Any
) -> tuple[Any, Any, bool]:
    """Return the minimum and the maximum logit of a tile, and whether its logits equal the scaled scores.

    The tile is number `tile` of row block `block`, in the matrices `matrix_indices` of `params` and `mask_bounds`. No
    scaled score exceeds `max_score` in magnitude. Rounding is monotonic, so the bounds are sound. They are infinite
    where a NaN is possible.
    """
    low, high = _get_tile_range(mask_bounds.bias, matrix_indices[0], block, tile)
    is_unmasked = low == 0 and high == 0
    low, high = low - max_score, high + max_score
    if not (low <= high and max_score < _INFINITY):
        low, high = -_INFINITY, _INFINITY
    if len(mask_bounds.mask.bounds):
        minimum, maximum = _get_tile_range(mask_bounds.mask, matrix_indices[1], block, tile)
        any_masked, all_masked = (minimum == 0, maximum == 0) if params.mask_keeps else (maximum > 0, minimum > 0)
        if any_masked:
            low, high = (params.fill, params.fill) if all_masked else (min(low, params.fill), max(high, params.fill))
            is_unmasked = False
            if np.isnan(params.fill):
                low, high = -_INFINITY, _INFINITY
    minimum, maximum = _get_tile_range(mask_bounds.offset, matrix_indices[2], block, tile)
    if not (low + minimum <= high + maximum and high < _INFINITY):
        return -_INFINITY, _INFINITY, False
    return low + minimum, high + maximum, is_unmasked and minimum == 0 and maximum == 0
