"""Attention for one head, a block of queries at a time, computing only the tiles that can affect the result.

A tile of scores is one of three things:
- constant: the mask gives all its logits one value, so it acts as a single key whose value is the sum of its values;
- negligible: every logit is so far below its row's maximum that its weight is exactly zero;
- computed.
A tile whose values are not all finite is always computed, since 0 * inf is NaN. For the same reason, a head with
such a tile gets exactly the weights of a plain softmax, including denormals.
"""

from typing import Any

import numpy as np

from onnxmask_ops.kernels.attention.matmul import (
    MICRO_ROWS,
    MatrixView,
    multiply_matrices,
    pack_matrix,
    slice_rows,
    unpack_matrix,
)
from onnxmask_ops.kernels.attention.scores import (
    EXP_UNDERFLOW,
    MaskParams,
    compute_logits,
    compute_mask_offsets,
    exponentiate_row,
)
from onnxmask_ops.kernels.attention.tiles import TILE_KEYS, TILE_ROWS, MaskBounds, bound_logits
from onnxmask_ops.kernels.attention.workspace import (
    Head,
    PackedHead,
    QueryBlock,
    Sizes,
    alloc_workspace,
    bound_row_norm,
    pack_head,
)
from onnxmask_ops.kernels.broadcast import compute_offset
from onnxmask_ops.kernels.memory import CACHE_LINE_FLOATS
from onnxmask_ops.kernels.sizes import round_up
from onnxmask_ops.native import simd
from onnxmask_ops.native.calls import Call
from onnxmask_ops.native.jit import always_inline, jit
from onnxmask_ops.native.simd import LANES

_ROUNDING_MARGIN = np.float32(1.01)  # covers rounding in the norms and the scores
_INFINITY = np.float32(np.inf)


@jit
def _compute_tile(
    block: QueryBlock,
    packed: PackedHead,
    sizes: Sizes,
    params: MaskParams,
    mask_offsets: Any,
    first_row: int,
    tile: int,
    tile_position: int,
) -> None:
    stride, first_key, zero = len(block.weights) // TILE_ROWS, tile * TILE_KEYS, simd.zeros(block.row_max, LANES)
    rows, count = min(TILE_ROWS, sizes.query_count - first_row), min(TILE_KEYS, sizes.key_count - first_key)
    scores = MatrixView(block.weights, tile_position * TILE_KEYS, stride, 1)
    queries = MatrixView(block.queries, 0, len(block.queries) // TILE_ROWS, 1)
    keys = MatrixView(packed.keys, first_key * sizes.head_size, TILE_KEYS, 1)
    multiply_matrices(scores, queries, keys, rows, count, sizes.head_size, False)
    for row in range(rows):
        offset, running_max = scores.start + row * stride, simd.load(block.row_max, row * LANES, zero)
        if block.is_unmasked[tile] and count == TILE_KEYS:
            for i in range(offset, offset + TILE_KEYS, LANES):
                logit = simd.load(block.weights, i, zero) * params.scale
                simd.store(block.weights, i, logit)
                running_max = simd.maximum(logit, running_max)
        else:
            for i in range(count // LANES * LANES, TILE_KEYS, LANES):
                values = simd.load(block.weights, offset + i, zero)
                simd.store(block.weights, offset + i, simd.select(simd.mask_first(count - i, zero), values, -np.inf))
            for column in range(
                first_key + TILE_KEYS, first_key + 2 * TILE_KEYS, CACHE_LINE_FLOATS
            ):  # the next tile's bias
                simd.prefetch(params.bias.data, mask_offsets[0] + (first_row + row) * params.bias.row_stride + column)
            tile_row = block.weights[offset : offset + count]
            running_max = simd.maximum(
                compute_logits(tile_row, tile_row, 1, params, mask_offsets, first_row + row, first_key), running_max
            )
        simd.store(block.row_max, row * LANES, running_max)
    block.computed_tiles[tile_position], block.bounds[tile] = tile, np.nan


@jit
def _finish_block(
    out: MatrixView,
    rows: int,
    block: QueryBlock,
    packed: PackedHead,
    sizes: Sizes,
    computed_count: int,
    nan_to_zero: bool,
) -> None:
    """Convert the logits to weights, and multiply them by the values into the block's rows of `out`."""
    stride = len(block.weights) // TILE_ROWS
    width = round_up(sizes.value_size, LANES)
    tile_count = len(packed.key_norms)
    computed_width, zero = computed_count * TILE_KEYS, simd.zeros(out.data, LANES)
    has_constant, all_finite = False, True
    for tile in range(tile_count):
        has_constant |= block.constants[tile] > -np.inf
        all_finite &= packed.is_finite[tile] != 0
    for row in range(rows):
        weights, row_max = block.weights[row * stride :], simd.reduce_max(simd.load(block.row_max, row * LANES, zero))
        if all_finite:  # a constant `flush` keeps its test out of the loop
            total = exponentiate_row(weights[:computed_width], row_max, weights[:0], True)
        else:
            total = exponentiate_row(weights[:computed_width], row_max, weights[:0], False)
        if has_constant or not computed_count:
            simd.copy(weights, computed_width, block.constants, 0, tile_count)
            total += TILE_KEYS * exponentiate_row(
                weights[computed_width : computed_width + tile_count], row_max, weights[:0], True
            )
            total -= (tile_count * TILE_KEYS - sizes.key_count) * weights[computed_width + tile_count - 1]
        if nan_to_zero and np.isnan(total):
            for i in range(computed_width + tile_count):
                weights[i] = 0
            total = np.float32(1)
        factor = np.float32(1) / total
        if not all_finite:
            for i in range(computed_width + tile_count):
                weights[i] *= factor
            factor = np.float32(1)
        block.row_max[row * LANES] = factor
    results = MatrixView(block.results, 0, width, 1)
    tile_weights, sums = MatrixView(block.weights, computed_width, stride, 1), MatrixView(packed.sums, 0, width, 1)
    multiply_matrices(results, tile_weights, sums, round_up(rows, MICRO_ROWS), width, tile_count * has_constant, False)
    for tile_position in range(computed_count):
        first_key = block.computed_tiles[tile_position] * TILE_KEYS
        tile_weights = MatrixView(block.weights, tile_position * TILE_KEYS, stride, 1)
        values = MatrixView(packed.values, first_key * width, width, 1)
        multiply_matrices(results, tile_weights, values, rows, width, min(TILE_KEYS, sizes.key_count - first_key), True)
    unpack_matrix(out, rows, sizes.value_size, block.results, block.row_max)


@always_inline
def _classify_tiles(
    block: QueryBlock,
    packed: PackedHead,
    params: MaskParams,
    mask_bounds: MaskBounds,
    matrix_indices: Any,
    first_row: int,
    query_norm: Any,
) -> tuple[Any, Any]:
    """Bound each tile, for queries of norm at most `query_norm`.

    Return the maximum finite bound and the maximum constant.
    """
    max_bound, max_constant = -_INFINITY, -_INFINITY
    for tile in range(len(packed.key_norms)):
        max_score = query_norm * packed.key_norms[tile] * _ROUNDING_MARGIN * abs(params.scale)
        low, high, block.is_unmasked[tile] = bound_logits(
            mask_bounds, params, matrix_indices, first_row // TILE_ROWS, tile, max_score
        )
        if not packed.is_finite[tile]:
            block.constants[tile], block.bounds[tile] = -_INFINITY, _INFINITY
        elif low == high and high < _INFINITY:
            block.constants[tile], block.bounds[tile] = high, np.nan
            max_constant = max(max_constant, high)
        else:
            block.constants[tile], block.bounds[tile] = -_INFINITY, high
        if high < _INFINITY:
            max_bound = max(max_bound, high)
    return max_bound, max_constant


@always_inline
def _compute_tiles(
    block: QueryBlock,
    packed: PackedHead,
    sizes: Sizes,
    params: MaskParams,
    mask_offsets: Any,
    first_row: int,
    max_bound: Any,
) -> int:
    """Compute the tiles that may hold a row's maximum, then those that are significant given the actual maxima.

    Return the number of computed tiles.
    """
    tile_count, computed_count, threshold, zero = len(packed.key_norms), 0, max_bound, simd.zeros(block.row_max, LANES)
    for _ in range(2):
        for tile in range(tile_count):
            if block.bounds[tile] >= threshold - EXP_UNDERFLOW:
                _compute_tile(block, packed, sizes, params, mask_offsets, first_row, tile, computed_count)
                computed_count += 1
        threshold = _INFINITY
        for row in range(min(TILE_ROWS, sizes.query_count - first_row)):
            threshold = min(threshold, simd.reduce_max(simd.load(block.row_max, row * LANES, zero)))
    for tile in range(tile_count):
        if block.constants[tile] < threshold - EXP_UNDERFLOW:
            block.constants[tile] = -np.inf
    return computed_count


@jit
def attend_tiled(
    call: Call,
    head: Head,
    sizes: Sizes,
    params: MaskParams,
    mask_bounds: MaskBounds,
    batch: int,
    partition: int,
    partition_count: int,
) -> None:
    """Compute every `partition_count`-th block of the queries of `head`, starting with block `partition`.

    The head has `sizes` and index `batch`, and is masked by `params`, whose per-tile bounds are `mask_bounds`. The
    workspace is scratch memory of `call`.
    """
    packed, block = alloc_workspace(call, sizes)
    pack_head(packed, head, sizes)
    depth, stride = round_up(sizes.head_size, LANES), len(block.weights) // TILE_ROWS
    mask_offsets = compute_mask_offsets(params, batch)
    matrix_indices = (
        compute_offset(params.bias.batch_plan, batch),
        compute_offset(params.mask.batch_plan, batch),
        compute_offset(params.offset.batch_plan, batch),
    )

    for first_row in range(partition * TILE_ROWS, sizes.query_count, partition_count * TILE_ROWS):
        rows = min(TILE_ROWS, sizes.query_count - first_row)
        queries = block.queries[: round_up(rows, MICRO_ROWS) * depth]
        pack_matrix(queries, depth, slice_rows(head.query, first_row), rows, sizes.head_size)
        for i in range(rows * stride, round_up(rows, MICRO_ROWS) * stride):
            block.weights[i] = 0  # stale denormals in the padding rows would slow the products
        max_bound, max_constant = _classify_tiles(
            block, packed, params, mask_bounds, matrix_indices, first_row, bound_row_norm(queries, depth)
        )
        for i in range(rows * LANES):
            block.row_max[i] = max_constant
        computed_count = _compute_tiles(block, packed, sizes, params, mask_offsets, first_row, max_bound)
        _finish_block(
            slice_rows(head.result, first_row), rows, block, packed, sizes, computed_count, params.nan_to_zero
        )
