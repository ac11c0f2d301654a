"""Reads the query, the key and the value, and allocates the output."""

from typing import NamedTuple

import numpy as np

from onnxmask_ops.kernels.attention.heads import AttentionTensors, MatrixBatch
from onnxmask_ops.kernels.attention.scores import (
    MaskInputs,
    broadcast_mask_inputs,
)
from onnxmask_ops.kernels.attention.workspace import Sizes
from onnxmask_ops.kernels.broadcast import broadcast_dims
from onnxmask_ops.native.arrays import alloc_stack
from onnxmask_ops.native.calls import Call, raise_error
from onnxmask_ops.native.jit import Array, inline, jit
from onnxmask_ops.native.tensors import MAX_RANK, Tensor, alloc_output, read_input


class PermutedTensor(NamedTuple):
    """An input, transposed by its `perm` attribute."""

    data: Array
    shape: Array
    strides: Array


@jit
def _permute_axes(call: Call, tensor: Tensor, index: int, perm: Array, shape: Array, strides: Array) -> PermutedTensor:
    rank, seen_axes = len(tensor.shape), 0
    if rank < 2:
        raise_error(call, "input %d must have rank 2 or more, but it has rank %d", index, rank)
    if len(perm) and len(perm) != rank:
        raise_error(call, "input %d has rank %d, but its perm has %d entries", index, rank, len(perm))
    out = PermutedTensor(tensor.data, shape[:rank], strides[:rank])
    for axis in range(rank):
        source = perm[axis] if len(perm) else axis
        if not 0 <= source < rank or seen_axes >> source & 1:
            raise_error(call, "the perm of input %d is not a permutation", index)
        seen_axes |= 1 << source
        out.shape[axis], out.strides[axis] = tensor.shape[source], tensor.shape[source] != 1
        for inner_axis in range(source + 1, rank):
            out.strides[axis] *= tensor.shape[inner_axis]
    return out


@inline
def read_permuted(call: Call, index: int, perm: Array) -> PermutedTensor:
    """Return input `index` of `call` as a view transposed by `perm`. An empty `perm` is the identity."""
    tensor = read_input(call, index, np.float32)
    return _permute_axes(call, tensor, index, perm, alloc_stack(MAX_RANK, np.int64), alloc_stack(MAX_RANK, np.int64))


class AttentionProblem(NamedTuple):
    tensors: AttentionTensors
    sizes: Sizes
    shape: Array  # of the result
    is_empty: bool  # there are no scores, and the result is already written


@jit
def _build_problem(
    call: Call,
    query: PermutedTensor,
    key: PermutedTensor,
    value: PermutedTensor,
    mask_inputs: MaskInputs,
    past_length: int,
    dims: Array,
    strides: Array,
) -> AttentionProblem:
    if query.shape[-1] != key.shape[-1]:
        raise_error(call, "queries have size %d, but keys have size %d", query.shape[-1], key.shape[-1])
    rank = 0
    for shape in (query.shape[:-2], key.shape[:-2], value.shape[:-2]):
        rank = broadcast_dims(call, dims, rank, shape)
    dims[rank], dims[rank + 1] = query.shape[-2], past_length + key.shape[-2]
    rank = broadcast_mask_inputs(call, dims, rank + 2, mask_inputs)
    sizes = Sizes(dims[rank - 2], dims[rank - 1], query.shape[-1], value.shape[-1])
    if sizes.key_count != past_length + value.shape[-2]:
        raise_error(call, "there are %d keys, but %d values", sizes.key_count, past_length + value.shape[-2])
    dims[rank - 1] = sizes.value_size
    out, stride = alloc_output(call, 0, dims[:rank], np.float32), 1
    for index in range(0 if sizes.key_count else len(out)):
        out[index] = 0
    for axis in range(rank - 1, -1, -1):
        strides[axis] = stride
        stride *= dims[axis]
    tensors = AttentionTensors(
        MatrixBatch(query.data, query.strides),
        MatrixBatch(key.data, key.strides),
        MatrixBatch(value.data, value.strides),
        MatrixBatch(out, strides[:rank]),
        dims[: rank - 2],
    )
    return AttentionProblem(tensors, sizes, dims[:rank], not (len(out) and sizes.key_count))


@inline
def prepare_attention(
    call: Call,
    query: PermutedTensor,
    key: PermutedTensor,
    value: PermutedTensor,
    mask_inputs: MaskInputs,
    past_length: int,
) -> AttentionProblem:
    """Check the shapes of `query`, `key`, `value` and `mask_inputs`, and allocate the output of `call`.

    `past_length` cached keys and values precede `key` and `value`.
    """
    return _build_problem(
        call,
        query,
        key,
        value,
        mask_inputs,
        past_length,
        alloc_stack(MAX_RANK, np.int64),
        alloc_stack(MAX_RANK, np.int64),
    )
