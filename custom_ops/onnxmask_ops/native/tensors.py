"""A kernel's inputs, outputs and scratch memory, as ordinary arrays."""

from typing import Any, NamedTuple

import numpy as np

from onnxmask_ops.native import abi, simd
from onnxmask_ops.native.abi import Api
from onnxmask_ops.native.arrays import ALIGNMENT, alloc_stack, view_memory
from onnxmask_ops.native.calls import (
    ALLOCATOR,
    CONTEXT,
    LAST_BLOCK,
    Call,
    bind_api_function,
    load_state,
    raise_error,
)
from onnxmask_ops.native.jit import Array, inline, jit
from onnxmask_ops.operators import INT32

MAX_RANK = 64
_MAX_ELEMENTS = float(1 << 59)  # so that a size in bytes fits in a word
_INT32 = INT32.code

_count_inputs = bind_api_function(Api.KernelContext_GetInputCount)
_get_input = bind_api_function(Api.KernelContext_GetInput)
_get_output = bind_api_function(Api.KernelContext_GetOutput)
_get_data = bind_api_function(Api.GetTensorMutableData)
_get_info = bind_api_function(Api.GetTensorTypeAndShape)
_get_type = bind_api_function(Api.GetTensorElementType)
_get_rank = bind_api_function(Api.GetDimensionsCount)
_get_dims = bind_api_function(Api.GetDimensions)
_release_info = bind_api_function(Api.ReleaseTensorTypeAndShapeInfo, checked=False)
_get_allocator = bind_api_function(Api.KernelContext_GetAllocator)
_allocate = bind_api_function(Api.AllocatorAlloc)


class Tensor(NamedTuple):
    data: Array  # flat
    shape: Array


@jit
def is_output_requested(call: Call, index: int) -> bool:
    """Return whether the node of `call` names output `index`."""
    return bool(load_state(call, abi.REQUESTED_OUTPUTS) >> index & 1)


@jit
def _query_input(call: Call, index: int, dims: Array) -> tuple[int, int, int, int]:
    """Return the address, element count, rank and type of input `index`, or zeros if it is absent.

    Write its shape to `dims`.
    """
    result = alloc_stack(1, np.int64)
    _count_inputs(call, call[CONTEXT], result)
    if index >= result[0]:
        return 0, 0, 0, 0
    _get_input(call, call[CONTEXT], index, result)
    value = result[0]
    if value == 0:
        return 0, 0, 0, 0
    _get_info(call, value, result)
    info, code = result[0], alloc_stack(1, np.int32)
    _get_type(call, info, code)
    _get_rank(call, info, result)
    rank = result[0]
    _get_dims(call, info, dims, min(rank, MAX_RANK))
    _release_info(call, info)
    if rank > MAX_RANK:
        raise_error(call, "input %d has rank %d, and the limit is %d", index, rank, MAX_RANK)
    count = 1
    for axis in range(rank):
        count *= dims[axis]
    _get_data(call, value, result)
    return result[0], count, rank, code[0]


@inline
def read_input(call: Call, index: int, like: Any) -> Tensor:
    """Return input `index` of `call`, whose elements must be as wide as `like`.

    An absent input has rank 0 and no elements.
    """
    dims = alloc_stack(MAX_RANK, np.int64)
    address, count, rank, _ = _query_input(call, index, dims)
    return Tensor(view_memory(address, count, like), dims[:rank])


@jit
def read_dims(call: Call, index: int, dims: Array) -> int:
    """Copy input `index` of `call`, an int32 or int64 vector, into `dims`, and return its length."""
    address, count, rank, code = _query_input(call, index, dims)
    if rank != 1:
        raise_error(call, "dims must be a vector, but it has rank %d", rank)
    if count > MAX_RANK:
        raise_error(call, "dims asks for rank %d, and the limit is %d", count, MAX_RANK)
    for i in range(count):
        dims[i] = (
            view_memory(address, count, np.int32)[i] if code == _INT32 else view_memory(address, count, np.int64)[i]
        )
        if dims[i] < 0:
            raise_error(call, "dims must not be negative, but dim %d is %d", i, dims[i])
    return count


@jit
def _create_output(call: Call, index: int, shape: Array) -> tuple[int, int]:
    count, estimate = 1, 1.0
    for dim in shape:
        count *= dim
        estimate = min(estimate, 2 * _MAX_ELEMENTS) * dim
    if estimate > _MAX_ELEMENTS:
        raise_error(call, "output %d would have too many elements", index)
    if not is_output_requested(call, index):
        return 0, 0
    result = alloc_stack(1, np.int64)
    _get_output(call, call[CONTEXT], index, shape, len(shape), result)
    if result[0] == 0:
        raise_error(call, "output %d could not be allocated", index)
    _get_data(call, result[0], result)
    return result[0], count


@inline
def alloc_output(call: Call, index: int, shape: Array, like: Any) -> Array:
    """Allocate output `index` of `call` with `shape`, and return it as a flat array like `like`.

    The array is empty if the node does not name the output.
    """
    address, count = _create_output(call, index, shape)
    data: Array = view_memory(address, count, like)
    return data


@inline
def alloc_output_vector(call: Call, index: int, count: int, like: Any) -> Array:
    """Allocate output `index` of `call` as a vector of `count` elements like `like`."""
    shape = alloc_stack(1, np.int64)
    shape[0] = count
    return alloc_output(call, index, shape, like)


@jit
def _alloc_scratch_bytes(call: Call, size: int) -> int:
    if size == 0:
        return 0
    result = alloc_stack(1, np.int64)
    if call[ALLOCATOR] == 0:
        _get_allocator(call, call[CONTEXT], load_state(call, abi.MEMORY_INFO), result)
        call[ALLOCATOR] = result[0]
    _allocate(call, call[ALLOCATOR], size + ALIGNMENT, result)
    if result[0] == 0:
        raise_error(call, "%d bytes of scratch memory could not be allocated", size)
    view_memory(result[0], 1, np.int64)[0] = call[LAST_BLOCK]
    call[LAST_BLOCK] = result[0]
    return int(result[0] + ALIGNMENT)


@inline
def alloc_scratch(call: Call, count: int, like: Any) -> Array:
    """Allocate an uninitialized array of `count` elements like `like` from onnxruntime's arena.

    It is freed when `call`, a kernel or a task, ends.
    """
    data: Array = view_memory(_alloc_scratch_bytes(call, count * simd.sizeof(like)), count, like)
    return data
