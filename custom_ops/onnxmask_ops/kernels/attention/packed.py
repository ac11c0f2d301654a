"""PackedAttention: processes one sequence at a time, with its slice of the bias, the mask and the offset."""

from typing import Any, NamedTuple

import numpy as np

from onnxmask_ops.kernels.attention.heads import AttentionTensors, MatrixBatch, attend_heads
from onnxmask_ops.kernels.attention.scores import MaskInputs, build_mask_params, read_mask_inputs
from onnxmask_ops.kernels.attention.workspace import Sizes
from onnxmask_ops.native import simd
from onnxmask_ops.native.arrays import alloc_stack
from onnxmask_ops.native.calls import Call, raise_error
from onnxmask_ops.native.jit import Array, inline, jit
from onnxmask_ops.native.tensors import Tensor, alloc_output, alloc_scratch, read_input

_FIRST_MASK_INPUT = 7


class _Sequences(NamedTuple):
    """The sequence layout of the queries or of the keys."""

    bounds: Array
    columns: Array
    max_length: int
    column_limit: int  # one more than the maximum column


class _MaskInput(NamedTuple):
    """A bias, mask or offset, with a buffer for slicing it."""

    tensor: Tensor
    buffer: Array  # holds one sequence's slice
    shape: Array  # of that slice: key heads, query heads per key head, queries, keys


@jit
def _read_sequences(call: Call, bounds: Tensor, columns: Tensor, token_count: int) -> _Sequences:
    if len(bounds.shape) != 1 or len(columns.shape) != 1 or len(columns.data) != token_count:
        raise_error(call, "bounds and columns must be vectors, with a column for each of the %d tokens", token_count)
    if not len(bounds.data) or bounds.data[0] != 0 or bounds.data[-1] != token_count:
        raise_error(call, "bounds must run from 0 to the number of tokens, %d", token_count)
    max_length, column_limit = 0, 0
    for index in range(1, len(bounds.data)):
        if bounds.data[index] < bounds.data[index - 1]:
            raise_error(call, "bounds must not decrease, but bound %d does", index)
        max_length = max(max_length, bounds.data[index] - bounds.data[index - 1])
    for column in columns.data:
        if not 0 <= column < 1 << 62:
            raise_error(call, "a column cannot be %d", column)
        column_limit = max(column_limit, column + 1)
    return _Sequences(bounds.data, columns.data, max_length, column_limit)


@jit
def _compute_slice_size(call: Call, mask_input: Tensor, heads: int, queries: _Sequences, keys: _Sequences) -> int:
    """Return the maximum element count of one sequence's slice of `mask_input`."""
    if not len(mask_input.shape) and not len(mask_input.data):
        return 0
    if len(mask_input.shape) != 4:
        raise_error(call, "a bias, mask or offset must have rank 4, not %d", len(mask_input.shape))
    if mask_input.shape[0] not in (1, len(keys.bounds) - 1) or mask_input.shape[1] not in (1, heads):
        raise_error(
            call,
            "a bias, mask or offset for %d sequences and %d heads does not fit",
            mask_input.shape[0],
            mask_input.shape[1],
        )
    if (mask_input.shape[2] != 1 and mask_input.shape[2] < queries.column_limit) or (
        mask_input.shape[3] != 1 and mask_input.shape[3] < keys.column_limit
    ):
        raise_error(
            call, "a column lies outside a bias, mask or offset of %d by %d", mask_input.shape[2], mask_input.shape[3]
        )
    rows = 1 if mask_input.shape[2] == 1 else queries.max_length
    columns = 1 if mask_input.shape[3] == 1 else keys.max_length
    return int(mask_input.shape[1] * rows * columns)


@inline
def _prepare_mask_input(call: Call, tensor: Tensor, heads: int, queries: _Sequences, keys: _Sequences) -> _MaskInput:
    return _MaskInput(
        tensor,
        alloc_scratch(call, _compute_slice_size(call, tensor, heads, queries, keys), tensor.data),
        alloc_stack(4, np.int64),
    )


@jit
def _is_consecutive(columns: Array) -> bool:
    is_consecutive = True
    for index in range(1, len(columns)):
        is_consecutive &= columns[index] == columns[0] + index
    return is_consecutive


@jit
def _slice_mask_input(mask_input: _MaskInput, sequence: int, group_size: int, queries: Array, keys: Array) -> Tensor:
    """Return `mask_input` at the columns `queries` and `keys` of `sequence`.

    It is copied unless they cover all columns.
    """
    if not len(mask_input.buffer):
        return Tensor(mask_input.buffer, mask_input.shape[:0])
    source, shape = mask_input.tensor
    batch_size, heads, height, width = shape[0], shape[1], shape[2], shape[3]
    rows, columns = 1 if height == 1 else len(queries), 1 if width == 1 else len(keys)
    mask_input.shape[1] = min(group_size, heads)
    mask_input.shape[0], mask_input.shape[2], mask_input.shape[3] = heads // mask_input.shape[1], rows, columns
    first_head, is_consecutive = min(sequence, batch_size - 1) * heads, _is_consecutive(keys[:columns])
    if is_consecutive and columns == width and rows == height and _is_consecutive(queries[:rows]):
        return Tensor(source[first_head * height * width :][: heads * height * width], mask_input.shape)
    for head in range(heads):
        matrix = (first_head + head) * height
        for row in range(rows):
            start, out_offset = (matrix + min(queries[row], height - 1)) * width, (head * rows + row) * columns
            if is_consecutive:
                simd.copy(mask_input.buffer, out_offset, source, start + min(keys[0], width - 1), columns)
            else:
                for index in range(columns):
                    mask_input.buffer[out_offset + index] = source[start + keys[index]]
    return Tensor(mask_input.buffer[: heads * rows * columns], mask_input.shape)


@jit
def _view_heads(data: Array, strides: Array, first_token: int, heads: int, group_size: int, size: int) -> MatrixBatch:
    """View `data`, of shape [tokens, heads, size], as one matrix per head, starting at `first_token`.

    With a `group_size` of 1, each head is broadcast to all of its query heads.
    """
    strides[0], strides[1], strides[2], strides[3] = group_size * size, size if group_size > 1 else 0, heads * size, 1
    return MatrixBatch(data[first_token * heads * size :], strides)


@jit
def _check_shapes(call: Call, query: Array, key: Array, value: Array) -> None:
    if len(query) != 3 or len(key) != 3 or len(value) != 3:
        raise_error(call, "query, key and value must be [tokens, heads, size]")
    if query[2] != key[2] or query[2] == 0:
        raise_error(call, "queries have size %d, and keys have size %d", query[2], key[2])
    if key[0] != value[0] or key[1] != value[1]:
        raise_error(call, "there are %d keys of %d heads, but %d values of %d", key[0], key[1], value[0], value[1])
    if key[1] == 0 or query[1] % key[1]:
        raise_error(call, "%d heads of queries cannot share %d heads of keys", query[1], key[1])


def packed_attention(call: Call, element: Any) -> None:
    """Run PackedAttention for `call`. `element` is unused, since the operator takes only float32."""
    query = read_input(call, 0, np.float32)
    key = read_input(call, 1, np.float32)
    value = read_input(call, 2, np.float32)
    _check_shapes(call, query.shape, key.shape, value.shape)
    queries = _read_sequences(call, read_input(call, 3, np.int64), read_input(call, 5, np.int64), query.shape[0])
    keys = _read_sequences(call, read_input(call, 4, np.int64), read_input(call, 6, np.int64), key.shape[0])
    if len(queries.bounds) != len(keys.bounds):
        raise_error(call, "the queries have %d bounds, but the keys have %d", len(queries.bounds), len(keys.bounds))
    heads, key_heads, depth, width = query.shape[1], key.shape[1], query.shape[2], value.shape[2]
    mask_inputs = read_mask_inputs(call, _FIRST_MASK_INPUT)
    group_size = heads // key_heads
    shape = alloc_stack(4, np.int64)
    bias = _prepare_mask_input(call, mask_inputs.bias, heads, queries, keys)
    mask = _prepare_mask_input(call, mask_inputs.mask, heads, queries, keys)
    offset, strides = _prepare_mask_input(call, mask_inputs.offset, heads, queries, keys), alloc_stack(16, np.int64)
    shape[0], shape[1], shape[2] = query.shape[0], heads, width
    out = alloc_output(call, 0, shape[:3], np.float32)

    for sequence in range(len(keys.bounds) - 1 if len(out) else 0):
        first_query, first_key = queries.bounds[sequence], keys.bounds[sequence]
        rows = queries.columns[first_query : queries.bounds[sequence + 1]]
        columns = keys.columns[first_key : keys.bounds[sequence + 1]]
        if not (len(rows) and len(columns)):
            for index in range(first_query * heads * width, (first_query + len(rows)) * heads * width):
                out[index] = 0
            continue
        shape[0], shape[1], shape[2], shape[3] = key_heads, group_size, len(rows), len(columns)
        slices = MaskInputs(
            _slice_mask_input(bias, sequence, group_size, rows, columns),
            _slice_mask_input(mask, sequence, group_size, rows, columns),
            _slice_mask_input(offset, sequence, group_size, rows, columns),
        )
        tensors = AttentionTensors(
            _view_heads(query.data, strides[:4], first_query, heads, group_size, depth),
            _view_heads(key.data, strides[4:8], first_key, key_heads, 1, depth),
            _view_heads(value.data, strides[8:12], first_key, key_heads, 1, width),
            _view_heads(out, strides[12:], first_query, heads, group_size, width),
            shape[:2],
        )
        attend_heads(
            call, tensors, Sizes(len(rows), len(columns), depth, width), build_mask_params(call, slices, shape)
        )
