"""Where and MaskedFill. Both only move bits, so one kernel serves every type of a width."""

from typing import Any, NamedTuple

import numpy as np

from onnxmask_ops.kernels.broadcast import BroadcastPlan, broadcast_dims, build_plan, compute_offset, copy_broadcast
from onnxmask_ops.kernels.memory import prefetch_ahead, should_stream
from onnxmask_ops.kernels.sizes import ceil_div
from onnxmask_ops.native import simd
from onnxmask_ops.native.arrays import alloc_stack
from onnxmask_ops.native.calls import Call, raise_error
from onnxmask_ops.native.jit import Array, inline, jit
from onnxmask_ops.native.tasks import parallel
from onnxmask_ops.native.tensors import MAX_RANK, Tensor, alloc_output, read_input

_TILE_SIZE = 2048  # three operands of this length stay in the first-level cache
_BUFFER_SIZE = 2 * _TILE_SIZE
_TASK_SIZE = 32 * _TILE_SIZE


class _Operand(NamedTuple):
    data: Array
    plan: BroadcastPlan


@jit
def _blend_tile(out: Array, condition: Array, x: Array, y: Array, streaming: bool) -> None:
    like = simd.zero_register(out)
    vector_end = len(out) - len(out) % simd.count_lanes(like)
    for i in range(0, vector_end, simd.count_lanes(like)):
        result = simd.select(simd.load(condition, i, like) != 0, simd.load(x, i, like), simd.load(y, i, like))
        if streaming:
            prefetch_ahead(condition, i)
            prefetch_ahead(x, i)
            prefetch_ahead(y, i)
            simd.store_nontemporal(out, i, result)
        else:
            simd.store(out, i, result)
    for i in range(vector_end, len(out)):
        out[i] = x[i] if condition[i] else y[i]


@jit
def _load_tile(operand: _Operand, buffer: Array, start: int, count: int, is_first_tile: bool) -> tuple[Array]:
    """Return `count` consecutive broadcast elements: a view of `operand` if possible, or else a copy in `buffer`."""
    data, plan = operand
    run_length = plan.dims[0]
    if plan.strides[0] and (run_length == len(data) > start + count or start % run_length + count <= run_length):
        return (data[compute_offset(plan, start) :],)
    period = run_length * plan.dims[1]
    if plan.strides[0] and run_length < _TILE_SIZE and start % period + count <= period:
        # One short row, as of a padding mask, fills the tile. A copy that is a row longer serves the next tiles too.
        if is_first_tile or start % period < _TILE_SIZE:
            copy_broadcast(buffer[: count + run_length], data, plan, start - start % run_length)
        return (buffer[start % run_length :],)
    if is_first_tile or len(data) > 1:
        copy_broadcast(buffer[:count], data, plan, start)
    return (buffer,)


@parallel
def _select_blocks(call: Call, task: int, out: Array, condition: _Operand, x: _Operand, y: _Operand) -> None:
    conditions = alloc_stack(_BUFFER_SIZE, np.uint8)
    xs = alloc_stack(_BUFFER_SIZE, out)
    ys = alloc_stack(_BUFFER_SIZE, out)
    begin, streaming = task * _TASK_SIZE, should_stream(out, len(x.data) + len(y.data))
    for start in range(begin, min(begin + _TASK_SIZE, len(out)), _TILE_SIZE):
        target, is_first_tile = out[start : start + _TILE_SIZE], start == begin
        count = len(target)
        _blend_tile(
            target,
            _load_tile(condition, conditions, start, count, is_first_tile)[0],
            _load_tile(x, xs, start, count, is_first_tile)[0],
            _load_tile(y, ys, start, count, is_first_tile)[0],
            streaming,
        )
    if streaming:
        simd.fence()


@inline
def _select_elements(call: Call, condition: Tensor, x: Tensor, y: Tensor) -> None:
    dims, rank = alloc_stack(MAX_RANK, np.int64), 0
    for operand_shape in (condition.shape, x.shape, y.shape):
        rank = broadcast_dims(call, dims, rank, operand_shape)
    shape = dims[:rank]
    out = alloc_output(call, 0, shape, x.data)
    if len(out):
        _select_blocks(
            call,
            ceil_div(len(out), _TASK_SIZE),
            out,
            _Operand(condition.data, build_plan(condition.shape, shape)),
            _Operand(x.data, build_plan(x.shape, shape)),
            _Operand(y.data, build_plan(y.shape, shape)),
        )


def where(call: Call, element: Any) -> None:
    """Run Where for `call`, on elements as wide as `element`."""
    _select_elements(call, read_input(call, 0, np.uint8), read_input(call, 1, element), read_input(call, 2, element))


def masked_fill(call: Call, element: Any) -> None:
    """Run MaskedFill for `call`, on elements as wide as `element`."""
    value = read_input(call, 2, element)
    if len(value.shape):
        raise_error(call, "value must have rank 0, but it has rank %d", len(value.shape))
    _select_elements(call, read_input(call, 1, np.uint8), value, read_input(call, 0, element))
