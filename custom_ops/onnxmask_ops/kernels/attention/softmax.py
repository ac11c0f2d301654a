"""MaskedSoftmax."""

from typing import Any

import numpy as np

from onnxmask_ops.kernels.attention.scores import (
    BroadcastMatrices,
    MaskParams,
    broadcast_mask_inputs,
    build_mask_params,
    compute_mask_offsets,
    compute_softmax_row,
    read_mask_inputs,
    view_as_matrices,
)
from onnxmask_ops.kernels.broadcast import broadcast_dims, compute_offset
from onnxmask_ops.kernels.sizes import ceil_div
from onnxmask_ops.native.arrays import alloc_stack
from onnxmask_ops.native.calls import Call, raise_error
from onnxmask_ops.native.jit import Array
from onnxmask_ops.native.tasks import parallel
from onnxmask_ops.native.tensors import MAX_RANK, alloc_output, read_input

_TASK_SIZE = 1 << 15


@parallel
def _compute_softmax_rows(
    call: Call, task: int, out: Array, x: BroadcastMatrices, params: MaskParams, rows: int, columns: int
) -> None:
    rows_per_task = ceil_div(_TASK_SIZE, columns)
    index, stop = task * rows_per_task, min((task + 1) * rows_per_task, len(out) // columns)
    while index < stop:
        batch, first_row = index // rows, index % rows
        mask_offsets = compute_mask_offsets(params, batch)
        scores = x.data[compute_offset(x.batch_plan, batch) * x.size :]
        for row in range(first_row, min(rows, first_row + stop - index)):
            target = out[index * columns : (index + 1) * columns]
            compute_softmax_row(target, scores[row * x.row_stride :], x.column_stride, params, mask_offsets, row)
            index += 1


def masked_softmax(call: Call, element: Any) -> None:
    """Run MaskedSoftmax for `call`. `element` is unused, since the operator takes only float32."""
    x, mask_inputs, dims = read_input(call, 0, np.float32), read_mask_inputs(call, 1), alloc_stack(MAX_RANK, np.int64)
    rank = broadcast_dims(call, dims, 0, x.shape)
    shape = dims[: broadcast_mask_inputs(call, dims, rank, mask_inputs)]
    if not len(shape):
        raise_error(call, "a softmax needs an axis, but the scores have rank 0")
    out = alloc_output(call, 0, shape, np.float32)
    if len(out):
        rows, columns = shape[-2] if len(shape) > 1 else 1, shape[-1]
        task_count = ceil_div(len(out) // columns, ceil_div(_TASK_SIZE, columns))
        _compute_softmax_rows(
            call,
            task_count,
            out,
            view_as_matrices(x, shape),
            build_mask_params(call, mask_inputs, shape),
            rows,
            columns,
        )
