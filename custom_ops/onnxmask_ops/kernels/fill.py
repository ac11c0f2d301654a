"""Fill and Expand."""

from typing import Any

import numpy as np

from onnxmask_ops.kernels.broadcast import BroadcastPlan, broadcast_dims, build_plan, copy_broadcast
from onnxmask_ops.kernels.memory import should_stream, write_output
from onnxmask_ops.kernels.sizes import ceil_div
from onnxmask_ops.native import simd
from onnxmask_ops.native.arrays import alloc_stack
from onnxmask_ops.native.calls import Call, get_attribute, has_attribute, raise_error
from onnxmask_ops.native.jit import Array, inline
from onnxmask_ops.native.tasks import parallel
from onnxmask_ops.native.tensors import MAX_RANK, Tensor, alloc_output, read_dims, read_input
from onnxmask_ops.operators import FILL

_UPPER_BOUNDS = FILL.get_attribute_index("upper_bounds")
_TASK_BYTES = 1 << 18
_TILE_SIZE = 2048


@parallel
def _broadcast_blocks(call: Call, task: int, out: Array, source: Array, plan: BroadcastPlan) -> None:
    block_size = _TASK_BYTES // simd.sizeof(out)
    begin, end = task * block_size, min((task + 1) * block_size, len(out))
    if not should_stream(out, 0):
        copy_broadcast(out[begin:end], source, plan, begin)
        return
    buffer = alloc_stack(_TILE_SIZE, out)
    for start in range(begin, end, _TILE_SIZE):
        tile = buffer[: min(_TILE_SIZE, end - start)]
        if start == begin or len(source) > 1:
            copy_broadcast(tile, source, plan, start)
        write_output(out, start, tile, True)
    simd.fence()


@inline
def _broadcast_to_output(call: Call, source: Tensor, shape: Array) -> None:
    out = alloc_output(call, 0, shape, source.data)
    if len(out):
        _broadcast_blocks(
            call, ceil_div(len(out) * simd.sizeof(out), _TASK_BYTES), out, source.data, build_plan(source.shape, shape)
        )


def expand(call: Call, element: Any) -> None:
    """Run Expand for `call`, on elements as wide as `element`."""
    x, dims = read_input(call, 0, element), alloc_stack(MAX_RANK, np.int64)
    rank = broadcast_dims(call, dims, read_dims(call, 1, dims), x.shape)
    _broadcast_to_output(call, x, dims[:rank])


def fill(call: Call, element: Any) -> None:
    """Run Fill for `call`, on elements as wide as `element`."""
    value, dims = read_input(call, 1, element), alloc_stack(MAX_RANK, np.int64)
    if len(value.shape):
        raise_error(call, "value must have rank 0, but it has rank %d", len(value.shape))
    rank, bounds = read_dims(call, 0, dims), get_attribute(call, _UPPER_BOUNDS, np.int64)
    if has_attribute(call, _UPPER_BOUNDS) and len(bounds) != rank:
        raise_error(call, "there are %d dims but %d upper bounds", rank, len(bounds))
    for axis in range(len(bounds)):
        if dims[axis] > bounds[axis]:
            raise_error(call, "dim %d is %d, above its upper bound of %d", axis, dims[axis], bounds[axis])
    _broadcast_to_output(call, value, dims[:rank])
