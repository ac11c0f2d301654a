"""CachedAttention. A few queries read the cache in place. For more, the cost of concatenating it is negligible."""

from typing import Any

import numpy as np

from onnxmask_ops.kernels.attention.heads import AttentionTensors, MatrixBatch, attend_heads, count_heads, get_head
from onnxmask_ops.kernels.attention.matmul import multiply_vector_matrix
from onnxmask_ops.kernels.attention.operands import PermutedTensor, prepare_attention, read_permuted
from onnxmask_ops.kernels.attention.scores import (
    MaskParams,
    build_mask_params,
    compute_mask_offsets,
    compute_softmax_row,
    read_mask_inputs,
)
from onnxmask_ops.kernels.attention.workspace import Sizes
from onnxmask_ops.native import simd
from onnxmask_ops.native.arrays import alloc_stack
from onnxmask_ops.native.calls import Call, raise_error
from onnxmask_ops.native.jit import Array, jit
from onnxmask_ops.native.tasks import parallel
from onnxmask_ops.native.tensors import MAX_RANK, alloc_scratch

_MAX_IN_PLACE_QUERIES = 3
_TASK_COUNT = 8


@jit
def _check_cache_shape(call: Call, past: PermutedTensor, new: PermutedTensor, length: int) -> None:
    is_valid = len(past.shape) == len(new.shape) and past.shape[-2] == length
    for axis in range(len(new.shape) if is_valid else 0):
        is_valid &= axis == len(new.shape) - 2 or past.shape[axis] == new.shape[axis]
    if not is_valid:
        raise_error(
            call, "the cache must hold %d tokens, and otherwise have the shape of the keys and the values", length
        )


@parallel
def _attend_in_place(
    call: Call,
    task: int,
    cached: AttentionTensors,
    new: AttentionTensors,
    sizes: Sizes,
    params: MaskParams,
    past_length: int,
) -> None:
    memory = alloc_scratch(call, sizes.key_count + sizes.value_size, np.float32)
    weights, partial = memory[: sizes.key_count], memory[sizes.key_count :]
    head_count = count_heads(new.batch_shape)
    for batch in range(task * head_count // _TASK_COUNT, (task + 1) * head_count // _TASK_COUNT):
        query, key, value, result = get_head(new, batch)
        cache = get_head(cached, batch)
        mask_offsets = compute_mask_offsets(params, batch)
        for row in range(sizes.query_count):
            query_row = query.data[query.start + row * query.row_stride :][: sizes.head_size]
            out = result.data[result.start + row * result.row_stride :][: sizes.value_size]
            multiply_vector_matrix(weights[:past_length], query_row, cache.key)
            multiply_vector_matrix(weights[past_length:], query_row, key)
            compute_softmax_row(weights, weights, 1, params, mask_offsets, row)
            multiply_vector_matrix(out, weights[:past_length], cache.value)
            multiply_vector_matrix(partial, weights[past_length:], value)
            for index in range(sizes.value_size):
                out[index] += partial[index]


@jit
def _concat_cache(call: Call, past: PermutedTensor, new: PermutedTensor, strides: Array) -> MatrixBatch:
    data = alloc_scratch(call, len(past.data) + len(new.data), np.float32)
    past_size, new_size = past.shape[-2] * past.shape[-1], new.shape[-2] * new.shape[-1]
    for matrix in range(len(data) // max(past_size + new_size, 1)):
        simd.copy(data, matrix * (past_size + new_size), past.data, matrix * past_size, past_size)
        simd.copy(data, matrix * (past_size + new_size) + past_size, new.data, matrix * new_size, new_size)
    stride = 1
    for axis_from_end in range(1, len(new.shape) + 1):
        size = new.shape[-axis_from_end] + past.shape[-2] if axis_from_end == 2 else new.shape[-axis_from_end]
        strides[len(new.shape) - axis_from_end] = stride if size != 1 else 0
        stride *= size
    return MatrixBatch(data, strides[: len(new.shape)])


def cached_attention(call: Call, element: Any) -> None:
    """Run CachedAttention for `call`. `element` is unused, since the operator takes only float32."""
    key_strides, value_strides = alloc_stack(MAX_RANK, np.int64), alloc_stack(MAX_RANK, np.int64)
    no_perm = key_strides[:0]
    query = read_permuted(call, 0, no_perm)
    key = read_permuted(call, 1, no_perm)
    value = read_permuted(call, 2, no_perm)
    past_key = read_permuted(call, 3, no_perm)
    past_value = read_permuted(call, 4, no_perm)
    mask_inputs = read_mask_inputs(call, 5)
    past_length = past_key.shape[-2]
    _check_cache_shape(call, past_key, key, past_length)
    _check_cache_shape(call, past_value, value, past_length)
    new, sizes, shape, is_empty = prepare_attention(call, query, key, value, mask_inputs, past_length)
    if is_empty:
        return
    params = build_mask_params(call, mask_inputs, shape)
    if sizes.query_count <= _MAX_IN_PLACE_QUERIES and min(sizes.head_size, sizes.value_size) > 1:
        keys, values = MatrixBatch(past_key.data, past_key.strides), MatrixBatch(past_value.data, past_value.strides)
        _attend_in_place(
            call,
            _TASK_COUNT,
            AttentionTensors(new.query, keys, values, new.result, new.batch_shape),
            new,
            sizes,
            params,
            past_length,
        )
    else:
        keys = _concat_cache(call, past_key, key, key_strides)
        values = _concat_cache(call, past_value, value, value_strides)
        attend_heads(call, AttentionTensors(new.query, keys, values, new.result, new.batch_shape), sizes, params)
