"""Attention for one head with too few keys for tile skipping to help."""

from typing import NamedTuple

import numpy as np

from onnxmask_ops.kernels.attention.matmul import (
    MICRO_ROWS,
    MatrixView,
    multiply_matrices,
    pack_matrix,
    slice_rows,
    unpack_matrix,
)
from onnxmask_ops.kernels.attention.scores import MaskParams, compute_mask_offsets, compute_softmax_block
from onnxmask_ops.kernels.attention.tiles import TILE_ROWS
from onnxmask_ops.kernels.attention.workspace import Head, Sizes
from onnxmask_ops.kernels.sizes import round_up, split_array
from onnxmask_ops.native.arrays import alloc_stack
from onnxmask_ops.native.jit import Array, always_inline, jit
from onnxmask_ops.native.simd import LANES

MAX_UNTILED_KEYS = 128
_MAX_WEIGHT_COUNT = TILE_ROWS * MAX_UNTILED_KEYS


class Workspace(NamedTuple):
    """Buffers for a head's keys and values, and for one block of queries. Rows are padded to full vectors."""

    keys: MatrixView
    values: MatrixView
    queries: MatrixView
    results: MatrixView
    ones: Array  # scale factors of 1, for `unpack_matrix`


class BufferSizes(NamedTuple):
    """The length of each buffer of a `Workspace`, in floats."""

    keys: int
    values: int
    queries: int
    results: int
    ones: int


@always_inline
def _compute_row_strides(sizes: Sizes) -> tuple[int, int, int]:
    """Return the padded row lengths of the queries, the transposed keys and the values."""
    return round_up(sizes.head_size, LANES), round_up(sizes.key_count, LANES), round_up(sizes.value_size, LANES)


@always_inline
def compute_buffer_sizes(sizes: Sizes) -> BufferSizes:
    """Return the length of each buffer of a `Workspace` for `sizes`."""
    depth, key_stride, width = _compute_row_strides(sizes)
    return BufferSizes(
        keys=sizes.head_size * key_stride,
        values=sizes.key_count * width,
        queries=TILE_ROWS * depth,
        results=TILE_ROWS * width,
        ones=TILE_ROWS * LANES,
    )


@always_inline
def split_workspace(memory: Array, sizes: Sizes) -> Workspace:
    """Split `memory` into a `Workspace` for `sizes`."""
    depth, key_stride, width = _compute_row_strides(sizes)
    lengths = compute_buffer_sizes(sizes)
    keys, rest = split_array(memory, lengths.keys)
    values, rest = split_array(rest, lengths.values)
    queries, rest = split_array(rest, lengths.queries)
    results, ones = split_array(rest, lengths.results)
    for row in range(TILE_ROWS):
        ones[row * LANES] = 1
    return Workspace(
        MatrixView(keys, 0, key_stride, 1),
        MatrixView(values, 0, width, 1),
        MatrixView(queries, 0, depth, 1),
        MatrixView(results, 0, width, 1),
        ones,
    )


@jit
def attend_few_keys(head: Head, sizes: Sizes, params: MaskParams, batch: int, workspace: Workspace) -> None:
    """Compute attention for `head`, which has `sizes` and index `batch`, masked by `params`.

    Values, queries and results are used in place if their layout allows, and are otherwise packed into `workspace`.
    """
    depth, key_stride, width = workspace.queries.row_stride, workspace.keys.row_stride, workspace.values.row_stride
    scores = MatrixView(alloc_stack(_MAX_WEIGHT_COUNT, np.float32), 0, key_stride, 1)
    row_stats = alloc_stack(TILE_ROWS, np.float32)
    value, mask_offsets = head.value, compute_mask_offsets(params, batch)
    pack_matrix(workspace.keys.data, key_stride, head.key, sizes.head_size, sizes.key_count)
    if value.column_stride != 1 or not value.row_stride == sizes.value_size == width:
        pack_matrix(workspace.values.data, width, value, sizes.key_count, sizes.value_size)
        value = workspace.values
    for first_row in range(0, sizes.query_count, TILE_ROWS):
        rows = min(TILE_ROWS, sizes.query_count - first_row)
        query, result = slice_rows(head.query, first_row), slice_rows(head.result, first_row)
        in_place = rows >= MICRO_ROWS and query.column_stride == 1 and sizes.value_size == width
        if not in_place:
            pack_matrix(
                workspace.queries.data[: round_up(rows, MICRO_ROWS) * depth], depth, query, rows, sizes.head_size
            )
        multiply_matrices(
            scores, query if in_place else workspace.queries, workspace.keys, rows, key_stride, sizes.head_size, False
        )
        compute_softmax_block(scores.data, row_stats[:rows], sizes.key_count, params, mask_offsets, first_row)
        multiply_matrices(result if in_place else workspace.results, scores, value, rows, width, sizes.key_count, False)
        if not in_place:
            unpack_matrix(result, rows, sizes.value_size, workspace.results.data, workspace.ones)
