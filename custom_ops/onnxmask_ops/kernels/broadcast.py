"""Broadcasting: computes the common shape of several tensors, and reads any range of a tensor broadcast to it."""

from typing import NamedTuple

import numpy as np

from onnxmask_ops.native import simd
from onnxmask_ops.native.arrays import alloc_stack
from onnxmask_ops.native.calls import Call, raise_error
from onnxmask_ops.native.jit import Array, inline, jit, to_int64
from onnxmask_ops.native.tensors import MAX_RANK

_PLAN_AXES = MAX_RANK + 2
_SMALL_BLOCK = 48  # for blocks with fewer elements, a table lookup per element is faster than locating each block
_TABLE_SIZE = 512


class BroadcastPlan(NamedTuple):
    """The dims and strides of a tensor within a larger shape.

    Axes are merged and listed innermost first. A dim of 0 ends the list.
    """

    dims: Array
    strides: Array


@jit
def broadcast_dims(call: Call, dims: Array, rank: int, shape: Array) -> int:
    """Broadcast the first `rank` entries of `dims` with `shape` in place, and return the new rank.

    Abort `call` if the shapes are incompatible.
    """
    added = max(len(shape) - rank, 0)
    for axis in range(rank + added - 1, -1, -1):
        dims[axis] = dims[axis - added] if axis >= added else 1
    rank += added
    for axis_from_end in range(1, len(shape) + 1):
        dim, other_dim = dims[rank - axis_from_end], shape[len(shape) - axis_from_end]
        if dim == 1:
            dims[rank - axis_from_end] = other_dim
        elif other_dim != 1 and other_dim != dim:
            raise_error(call, "shapes do not broadcast: axis -%d has sizes %d and %d", axis_from_end, dim, other_dim)
    return rank


@jit
def _merge_axes(plan: BroadcastPlan, shape: Array, out_shape: Array) -> None:
    count, stride = 0, 1
    for axis_from_end in range(1, len(out_shape) + 1):
        dim = out_shape[len(out_shape) - axis_from_end]
        if dim == 1:
            continue
        has_stride = axis_from_end <= len(shape) and shape[len(shape) - axis_from_end] != 1
        if count and has_stride == (plan.strides[count - 1] != 0):
            plan.dims[count - 1] *= dim
        else:
            plan.dims[count], plan.strides[count] = dim, stride * has_stride
            count += 1
        stride *= dim if has_stride else 1
    for axis in range(count, 2):
        plan.dims[axis], plan.strides[axis] = 1, 0
    plan.dims[max(count, 2)] = 0


@inline
def build_plan(shape: Array, out_shape: Array) -> BroadcastPlan:
    """Build the plan that broadcasts a tensor of `shape` to `out_shape`, which must have at least one element."""
    plan = BroadcastPlan(alloc_stack(_PLAN_AXES, np.int64), alloc_stack(_PLAN_AXES, np.int64))
    _merge_axes(plan, shape, out_shape)
    return plan


@jit
def compute_offset(plan: BroadcastPlan, index: int) -> int:
    """Return the source offset, under `plan`, of the element at the flat `index` of the broadcast shape."""
    offset, axis, remainder = 0, 0, np.uint64(index)
    while remainder and plan.dims[axis]:
        dim = np.uint64(plan.dims[axis])
        offset += to_int64(remainder % dim) * plan.strides[axis]
        remainder //= dim
        axis += 1
    return offset


@jit
def _repeat_elements(out: Array, values: Array, repeats: int) -> None:
    """Write each of `values` `repeats` times. Stores are full vectors, and the next run overwrites the excess."""
    narrow, wide = simd.zeros(out, 8), simd.zero_register(out)
    vectorized_count = min(max((len(out) - max(simd.count_lanes(wide), 8)) // repeats, 0), len(values))
    if repeats <= 8:
        for i in range(vectorized_count):
            simd.store(out, i * repeats, simd.splat(values[i], narrow))
    else:
        for i in range(vectorized_count):
            vector = simd.splat(values[i], wide)
            for offset in range(i * repeats, (i + 1) * repeats, simd.count_lanes(wide)):
                simd.store(out, offset, vector)
    for i in range(vectorized_count, len(values)):
        run, value = out[i * repeats : (i + 1) * repeats], values[i]
        for j in range(len(run)):
            run[j] = value


@jit
def _broadcast_by_table(out: Array, source: Array, plan: BroadcastPlan, start: int) -> None:
    """Implement `copy_broadcast` for several consecutive short axes, through a table of offsets."""
    axis, block_size = 0, 1
    while block_size * plan.dims[axis] < _SMALL_BLOCK and plan.dims[axis + 1]:
        block_size *= plan.dims[axis]
        axis += 1
    table, rows = alloc_stack(_TABLE_SIZE, np.uint32), min(plan.dims[axis], _TABLE_SIZE // block_size)
    for i in range(rows * block_size):
        table[i] = compute_offset(plan, i) if i < block_size else table[i - block_size] + plan.strides[axis]
    written = 0
    while written < len(out):
        row, skipped = (start + written) // block_size, (start + written) % block_size
        count = min(min(rows, plan.dims[axis] - row % plan.dims[axis]) * block_size - skipped, len(out) - written)
        target = out[written : written + count]
        offsets = table[skipped:]
        origin = source[compute_offset(plan, row * block_size) :]
        for i in range(count):
            target[i] = origin[offsets[i]]
        written += count


@jit
def copy_broadcast(out: Array, source: Array, plan: BroadcastPlan, start: int) -> None:
    """Fill `out` with `source`, broadcast by `plan`, starting at the flat index `start`."""
    run_length, rows = plan.dims[0], plan.dims[1]
    if run_length * rows < _SMALL_BLOCK and plan.dims[2]:
        _broadcast_by_table(out, source, plan, start)
        return
    written = 0
    while written < len(out):
        position, remaining = start + written, len(out) - written
        offset, length = compute_offset(plan, position), min(run_length - position % run_length, remaining)
        repeats = min(rows - position // run_length % rows, remaining // run_length) if length == run_length else 1
        count = repeats * length
        if plan.strides[0] == 0:
            _repeat_elements(out[written : written + count], source[offset : offset + repeats], length)
        else:
            simd.copy(out, written, source, offset, length)
            while length < count:
                simd.copy(out, written + length, out, written, min(length, count - length))
                length *= 2
        written += count
