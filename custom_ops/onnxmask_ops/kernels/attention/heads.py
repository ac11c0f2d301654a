"""Attention over a batch of heads, by tiles, by blocks or by single rows, whichever suits their size."""

from typing import NamedTuple

import numpy as np

from onnxmask_ops.kernels.attention.few_keys import (
    MAX_UNTILED_KEYS,
    attend_few_keys,
    compute_buffer_sizes,
    split_workspace,
)
from onnxmask_ops.kernels.attention.flash import attend_tiled
from onnxmask_ops.kernels.attention.matmul import MatrixView, multiply_vector_matrix
from onnxmask_ops.kernels.attention.scores import MaskParams, compute_mask_offsets, compute_softmax_row
from onnxmask_ops.kernels.attention.tiles import TILE_ROWS, MaskBounds, compute_mask_bounds
from onnxmask_ops.kernels.attention.workspace import Head, Sizes
from onnxmask_ops.kernels.sizes import ceil_div
from onnxmask_ops.native.arrays import alloc_stack
from onnxmask_ops.native.calls import Call
from onnxmask_ops.native.jit import Array, jit
from onnxmask_ops.native.tasks import parallel
from onnxmask_ops.native.tensors import alloc_scratch

_MAX_ROW_QUERIES = 3  # up to this, packing the keys costs more than it saves
_MAX_ROW_SCORES = 48
_MAX_STACK_FLOATS = 1 << 14  # a smaller buffer is not worth a call to the allocator
_MAX_TASKS = 64
_MIN_TASKS = 8
_MULTIPLIES_PER_TASK = 1 << 17


class MatrixBatch(NamedTuple):
    """A batch of matrices within an array."""

    data: Array
    strides: Array


class AttentionTensors(NamedTuple):
    query: MatrixBatch
    key: MatrixBatch
    value: MatrixBatch
    result: MatrixBatch  # its rows are contiguous
    batch_shape: Array


@jit
def count_heads(batch_shape: Array) -> int:
    """Return the number of heads in `batch_shape`."""
    count = 1
    for size in batch_shape:
        count *= size
    return count


@jit
def _get_matrix(tensor: MatrixBatch, batch_shape: Array, batch: int) -> MatrixView:
    start = 0
    for axis_from_end in range(1, len(tensor.strides) - 1):
        start += batch % batch_shape[-axis_from_end] * tensor.strides[-2 - axis_from_end]
        batch //= batch_shape[-axis_from_end]
    return MatrixView(tensor.data, start, tensor.strides[-2], tensor.strides[-1])


@jit
def get_head(tensors: AttentionTensors, batch: int) -> Head:
    """Return the matrices of head `batch` in `tensors`, with the key transposed."""
    key = _get_matrix(tensors.key, tensors.batch_shape, batch)
    transposed = MatrixView(key.data, key.start, key.column_stride, key.row_stride)
    query = _get_matrix(tensors.query, tensors.batch_shape, batch)
    value = _get_matrix(tensors.value, tensors.batch_shape, batch)
    return Head(query, transposed, value, _get_matrix(tensors.result, tensors.batch_shape, batch))


@parallel
def _attend_by_tiles(
    call: Call,
    task: int,
    tensors: AttentionTensors,
    sizes: Sizes,
    params: MaskParams,
    mask_bounds: MaskBounds,
    partition_count: int,
) -> None:
    batch = task // partition_count
    attend_tiled(
        call, get_head(tensors, batch), sizes, params, mask_bounds, batch, task % partition_count, partition_count
    )


@parallel
def _attend_by_rows(
    call: Call, task: int, tensors: AttentionTensors, sizes: Sizes, params: MaskParams, heads_per_task: int
) -> None:
    weights = (
        alloc_stack(_MAX_STACK_FLOATS, np.float32)[: sizes.key_count]
        if sizes.key_count <= _MAX_STACK_FLOATS
        else alloc_scratch(call, sizes.key_count, np.float32)
    )
    for batch in range(task * heads_per_task, min((task + 1) * heads_per_task, count_heads(tensors.batch_shape))):
        (query, key, value, result), mask_offsets = get_head(tensors, batch), compute_mask_offsets(params, batch)
        for row in range(sizes.query_count):
            query_offset, out_offset = query.start + row * query.row_stride, result.start + row * result.row_stride
            multiply_vector_matrix(weights, query.data[query_offset : query_offset + sizes.head_size], key)
            compute_softmax_row(weights, weights, 1, params, mask_offsets, row)
            multiply_vector_matrix(result.data[out_offset : out_offset + sizes.value_size], weights, value)


@parallel
def _attend_by_blocks(
    call: Call, task: int, tensors: AttentionTensors, sizes: Sizes, params: MaskParams, heads_per_task: int
) -> None:
    float_count = sum(compute_buffer_sizes(sizes))
    workspace = split_workspace(
        alloc_stack(_MAX_STACK_FLOATS, np.float32)
        if float_count <= _MAX_STACK_FLOATS
        else alloc_scratch(call, float_count, np.float32),
        sizes,
    )
    for batch in range(task * heads_per_task, min((task + 1) * heads_per_task, count_heads(tensors.batch_shape))):
        attend_few_keys(get_head(tensors, batch), sizes, params, batch, workspace)


@jit
def attend_heads(call: Call, tensors: AttentionTensors, sizes: Sizes, params: MaskParams) -> None:
    """Compute attention for every head of `tensors`, masked by `params`, on the thread pool of `call`.

    None of `sizes` may be 0.
    """
    query, key, value = tensors.query, tensors.key, tensors.value
    head_count, score_count = count_heads(tensors.batch_shape), sizes.query_count * sizes.key_count
    contiguous = query.strides[-1] == 1 and value.strides[-1] == 1 and (key.strides[-1] == 1 or key.strides[-2] == 1)
    heads_per_task = max(
        ceil_div(_MULTIPLIES_PER_TASK, score_count * (sizes.head_size + sizes.value_size)), head_count // _MAX_TASKS
    )
    if contiguous and (sizes.query_count <= _MAX_ROW_QUERIES or score_count <= _MAX_ROW_SCORES):
        _attend_by_rows(call, ceil_div(head_count, heads_per_task), tensors, sizes, params, heads_per_task)
    elif sizes.key_count <= MAX_UNTILED_KEYS:
        _attend_by_blocks(call, ceil_div(head_count, heads_per_task), tensors, sizes, params, heads_per_task)
    else:
        partition_count = max(min(_MIN_TASKS // head_count, sizes.query_count // (4 * TILE_ROWS)), 1)
        _attend_by_tiles(
            call,
            head_count * partition_count,
            tensors,
            sizes,
            params,
            compute_mask_bounds(call, params, sizes.key_count),
            partition_count,
        )
