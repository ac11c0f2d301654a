"""Attention with the standard operator's masks. The kernel merges them into one bias, so it needs no extra nodes."""

from typing import Any

import numpy as np

from onnxmask_ops.kernels.attention.heads import attend_heads
from onnxmask_ops.kernels.attention.operands import prepare_attention, read_permuted
from onnxmask_ops.kernels.attention.scores import (
    BroadcastMatrices,
    MaskParams,
    read_mask_inputs,
    view_as_matrices,
)
from onnxmask_ops.kernels.attention.workspace import Sizes
from onnxmask_ops.kernels.broadcast import compute_offset
from onnxmask_ops.native.arrays import alloc_stack
from onnxmask_ops.native.calls import Call, get_attribute, raise_error
from onnxmask_ops.native.jit import Array, jit
from onnxmask_ops.native.tensors import MAX_RANK, Tensor, alloc_scratch
from onnxmask_ops.operators import ATTENTION

_SCALE, _CAUSAL, _QUERY_PERM = map(ATTENTION.get_attribute_index, ("scale", "causal", "query_perm"))
_MASKED_BIAS = np.float32(-np.inf)
_MAX_STACK_FLOATS = 1 << 12  # a smaller buffer is not worth a call to the allocator


@jit
def _compute_bias_shape(shape: Array, input_shape: Array, sizes: Sizes, causal: bool) -> int:
    """Write `input_shape` to `shape`, expanded to every query and key if `causal`, and return the rank."""
    rank = max(len(input_shape), 2)
    for axis_from_end in range(1, rank + 1):
        shape[rank - axis_from_end] = input_shape[-axis_from_end] if axis_from_end <= len(input_shape) else 1
    if causal:
        shape[rank - 2], shape[rank - 1] = sizes.query_count, sizes.key_count
    return rank


@jit
def _build_bias(
    out: Array, rows: int, columns: int, bias: BroadcastMatrices, mask: BroadcastMatrices, causal: bool
) -> None:
    for index in range(len(out) // columns):
        matrix, row = index // rows, index % rows
        target = out[index * columns : (index + 1) * columns]
        visible_count = min(row + 1, columns) if causal else columns
        if len(mask.data):
            flags = mask.data[matrix * mask.size + row * mask.row_stride :]
            for column in range(visible_count):
                target[column] = 0 if flags[np.uint64(column * mask.column_stride)] else _MASKED_BIAS
        else:
            bias_row = bias.data[matrix * bias.size + row * bias.row_stride :]
            for column in range(visible_count):
                target[column] = bias_row[np.uint64(column * bias.column_stride)] if len(bias_row) else 0
        for column in range(visible_count, columns):
            target[column] = _MASKED_BIAS


@jit
def _is_fully_masked(row: Array) -> bool:
    index = 0
    while (
        index < len(row) and row[index] == _MASKED_BIAS and row[-1 - index] == _MASKED_BIAS
    ):  # padding lies at either end
        index += 1
    return index == len(row)


@jit
def _zero_masked_rows(out: Array, bias: BroadcastMatrices, sizes: Sizes) -> None:
    columns, has_masked_row = sizes.key_count if bias.column_stride else 1, False
    for start in range(0, len(bias.data), columns):
        has_masked_row |= _is_fully_masked(bias.data[start : start + columns])
    for index in range(len(out) // sizes.value_size if has_masked_row else 0):
        start = (
            compute_offset(bias.batch_plan, index // sizes.query_count) * bias.size
            + index % sizes.query_count * bias.row_stride
        )
        if _is_fully_masked(bias.data[start : start + columns]):
            for offset in range(index * sizes.value_size, (index + 1) * sizes.value_size):
                out[offset] = 0


def standard_attention(call: Call, element: Any) -> None:
    """Run Attention for `call`. `element` is unused, since the operator takes only float32."""
    query = read_permuted(call, 0, get_attribute(call, _QUERY_PERM, np.int64))
    key = read_permuted(call, 1, get_attribute(call, _QUERY_PERM + 1, np.int64))
    value = read_permuted(call, 2, get_attribute(call, _QUERY_PERM + 2, np.int64))
    mask_inputs, causal = read_mask_inputs(call, 3), get_attribute(call, _CAUSAL, np.int64)[0] != 0
    tensors, sizes, shape, is_empty = prepare_attention(call, query, key, value, mask_inputs, 0)
    if is_empty:
        return
    if len(mask_inputs.bias.data) and len(mask_inputs.mask.data):
        raise_error(call, "Attention takes a bias or a mask, not both")
    bias = view_as_matrices(mask_inputs.bias, shape)
    mask = view_as_matrices(mask_inputs.mask, shape)
    absent = view_as_matrices(mask_inputs.offset, shape)
    if causal or len(mask.data):
        dims, count = alloc_stack(MAX_RANK, np.int64), 1
        bias_shape = dims[
            : _compute_bias_shape(
                dims, mask_inputs.mask.shape if len(mask.data) else mask_inputs.bias.shape, sizes, causal
            )
        ]
        for size in bias_shape:
            count *= size
        combined = (
            alloc_stack(_MAX_STACK_FLOATS, np.float32)[:count]
            if count <= _MAX_STACK_FLOATS
            else alloc_scratch(call, count, np.float32)
        )
        _build_bias(combined, bias_shape[-2], bias_shape[-1], bias, mask, causal)
        bias = view_as_matrices(Tensor(combined, bias_shape), shape)
    no_mask = BroadcastMatrices(mask.data[:0], absent.batch_plan, absent.size, 0, 0)
    scale = np.float32(get_attribute(call, _SCALE, np.float64)[0])
    attend_heads(call, tensors, sizes, MaskParams(bias, no_mask, absent, scale, np.float32(0), False, False))
    _zero_masked_rows(tensors.result.data, bias, sizes)
