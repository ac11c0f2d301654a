"""Unique along an axis: group the slices by a hash, check the groups, then sort one slice of each."""

from typing import Any, NamedTuple

import numpy as np

from onnxmask_ops.kernels.sizes import ceil_div
from onnxmask_ops.kernels.unique.flat import COUNTS, INVERSE, SORTED, VALUES, write_index_and_counts
from onnxmask_ops.kernels.unique.groups import group_keys, remap_ids
from onnxmask_ops.kernels.unique.keys import (
    BLOCK_SIZE,
    CHUNK_SIZE,
    MAX_KEY_COUNT,
    Entries,
    Keys,
    encode_keys,
    get_nan_key,
    scan_key_range,
    wrap_elements,
    wrap_unsigned,
)
from onnxmask_ops.kernels.unique.sort import Pairs, slice_pairs, sort_into, sort_keys
from onnxmask_ops.native import simd
from onnxmask_ops.native.arrays import alloc_stack
from onnxmask_ops.native.calls import Call, get_attribute, raise_error
from onnxmask_ops.native.jit import Array, always_inline, jit, to_int64
from onnxmask_ops.native.tasks import parallel
from onnxmask_ops.native.tensors import (
    alloc_output,
    alloc_output_vector,
    alloc_scratch,
    is_output_requested,
    read_input,
)
from onnxmask_ops.operators import UNIQUE

_AXIS = UNIQUE.get_attribute_index("axis")
_HASH_MULTIPLIER = np.uint64(0xD1B54A32D192ED03)
_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)
_HASH_SHIFT = np.uint64(29)
_MAX_ATTEMPTS = 64


class _Rows(NamedTuple):
    """The slices as rows of keys."""

    keys: Array
    width: int
    rows_per_task: int
    nan: Any  # the key of NaN, where the type has one


@always_inline
def _mix_bits(word: Any) -> Any:
    word = (word ^ (word >> _HASH_SHIFT)) * _HASH_MULTIPLIER
    word = (word ^ (word >> _HASH_SHIFT)) * _GOLDEN_RATIO
    return word ^ (word >> _HASH_SHIFT)


@parallel
def _encode_rows(call: Call, task: int, rows: _Rows, source: Keys, count: int, inner: int) -> None:
    """Encode `source`, viewed as [outer, count, inner], into `rows`."""
    begin, end = task * rows.rows_per_task, min((task + 1) * rows.rows_per_task, count)
    if inner == rows.width:
        encode_keys(rows.keys[begin * inner : end * inner], source, begin * inner)
        return
    buffer = alloc_stack(CHUNK_SIZE, source.data)
    for outer in range(rows.width // max(inner, 1)):
        row, column = begin, 0
        for start in range(begin * inner, end * inner, CHUNK_SIZE):
            chunk = buffer[: min(CHUNK_SIZE, end * inner - start)]
            encode_keys(chunk, source, outer * count * inner + start)
            for key in chunk:
                rows.keys[row * rows.width + outer * inner + column] = key
                row, column = (row + 1, 0) if column + 1 == inner else (row, column + 1)


@parallel
def _hash_rows(call: Call, task: int, hashes: Array, rows: _Rows, salts: Array, distinct_nans: bool) -> None:
    for index in range(task * rows.rows_per_task, min((task + 1) * rows.rows_per_task, len(hashes))):
        row, total, has_nan = rows.keys[index * rows.width :], np.uint64(0), False
        for i in range(rows.width):
            total += _mix_bits(row[i] + salts[i])
            has_nan |= row[i] == rows.nan
        hashes[index] = _mix_bits(salts[rows.width] + np.uint64(index)) if has_nan and distinct_nans else total


@parallel
def _check_groups(
    call: Call, task: int, collision: Array, rows: _Rows, first_indices: Array, inverse: Array, distinct_nans: bool
) -> None:
    differs = False
    for index in range(task * rows.rows_per_task, min((task + 1) * rows.rows_per_task, len(inverse))):
        first_index = to_int64(first_indices[np.uint64(inverse[index])])
        if first_index != index:
            row, other = rows.keys[index * rows.width :], rows.keys[first_index * rows.width :]
            for i in range(rows.width):
                differs |= (row[i] != other[i]) | (distinct_nans & (row[i] == rows.nan))
    if differs:
        collision[0] = 1


@jit
def _group_rows(call: Call, rows: _Rows, inverse: Array, distinct_nans: bool) -> Entries:
    """Return the distinct rows in order of first occurrence. After a hash collision, retry with new salts."""
    hashes, salts = alloc_scratch(call, len(inverse), np.uint64), alloc_scratch(call, rows.width + 1, np.uint64)
    collision, task_count = alloc_stack(1, np.int64), ceil_div(len(inverse), rows.rows_per_task)
    for attempt in range(_MAX_ATTEMPTS):
        for i in range(len(salts)):
            salts[i] = _mix_bits(np.uint64(attempt * len(salts) + i + 1))
        _hash_rows(call, task_count, hashes, rows, salts, distinct_nans)
        groups = group_keys(call, wrap_unsigned(hashes), False, True, is_output_requested(call, COUNTS), inverse)
        collision[0] = 0
        _check_groups(call, task_count, collision, rows, groups.first_indices, inverse, distinct_nans)
        if not collision[0]:
            return groups
    raise_error(call, "distinct slices have colliding hashes under every salt")
    return groups


@parallel
def _break_ties(call: Call, task: int, order: Array, leading_keys: Array, rows: _Rows, first_indices: Array) -> None:
    """Sort each run of equal `leading_keys` that starts in this block by the remaining columns, in order."""
    begin, end = task * BLOCK_SIZE, min((task + 1) * BLOCK_SIZE, len(order))
    while 0 < begin < end and leading_keys[begin] == leading_keys[begin - 1]:
        begin += 1
    while begin < end < len(order) and leading_keys[end] == leading_keys[end - 1]:
        end += 1
    size, block_order = end - begin, order[begin:end]
    unsorted = Pairs(alloc_scratch(call, size, np.uint64), alloc_scratch(call, size, np.uint32))
    result = Pairs(alloc_scratch(call, size, np.uint64), block_order)
    simd.copy(result.keys, 0, leading_keys, begin, size)
    pending = alloc_scratch(call, size // 4 + 2, np.uint32)
    ties = alloc_scratch(call, 3 * (size // 2 + 1), np.int64)
    stack_size = 0
    start, stop, column = 0, size, 0
    while True:
        run_start = start
        for i in range(start + 1, stop + 1):
            if i == stop or result.keys[i] != result.keys[run_start]:
                if i - run_start > 1 and column + 1 < rows.width:
                    ties[stack_size], ties[stack_size + 1], ties[stack_size + 2] = run_start, i, column + 1
                    stack_size += 3
                run_start = i
        if not stack_size:
            return
        stack_size -= 3
        start, stop, column = ties[stack_size], ties[stack_size + 1], ties[stack_size + 2]
        for i in range(start, stop):
            unsorted.keys[i], unsorted.tags[i] = (
                rows.keys[first_indices[block_order[i]] * rows.width + column],
                block_order[i],
            )
        sort_into(slice_pairs(result, start, stop), slice_pairs(unsorted, start, stop), pending)


@jit
def _sort_groups(call: Call, rows: _Rows, groups: Entries, inverse: Array) -> Entries:
    count = len(groups.first_indices)
    leading_keys = wrap_unsigned(alloc_scratch(call, count, np.uint64))
    for i in range(count):
        leading_keys.data[i] = rows.keys[groups.first_indices[i] * rows.width]
    keys, order = sort_keys(call, leading_keys, scan_key_range(call, leading_keys), True)
    _break_ties(call, ceil_div(count, BLOCK_SIZE), order, keys, rows, groups.first_indices)
    out = Entries(
        groups.keys, alloc_scratch(call, count, np.uint32), alloc_scratch(call, len(groups.counts), np.uint32)
    )
    new_indices = alloc_scratch(call, count, np.int64)
    for new_index in range(count):
        new_indices[order[new_index]], out.first_indices[new_index] = new_index, groups.first_indices[order[new_index]]
        if len(out.counts):
            out.counts[new_index] = groups.counts[order[new_index]]
    remap_ids(call, ceil_div(len(inverse), BLOCK_SIZE), inverse, new_indices, new_indices[:0])
    return out


@parallel
def _pack_rows(call: Call, task: int, packed: Array, rows: _Rows, low: Any, bits: int) -> None:
    block_out = packed[task * rows.rows_per_task : (task + 1) * rows.rows_per_task]
    keys = rows.keys[task * rows.rows_per_task * rows.width :]
    for column in range(rows.width):
        for i in range(len(block_out)):
            block_out[i] = (block_out[i] << np.uint64(bits) if column else np.uint64(0)) | (
                keys[np.uint64(i * rows.width + column)] - low
            )


@jit
def _group_slices(call: Call, rows: _Rows, count: int, is_sorted: bool, distinct_nans: bool, inverse: Array) -> Entries:
    """Group equal `rows`.

    Short rows of small integers are packed into one key, losslessly and in order. Other rows are hashed.
    """
    if len(rows.keys) and rows.width <= 64:
        key_range = scan_key_range(call, wrap_unsigned(rows.keys))
        bits = simd.bit_length(key_range.high - key_range.low)
        if bits * rows.width <= 64 and not (distinct_nans and key_range.high == rows.nan):
            packed = alloc_scratch(call, count, np.uint64)
            _pack_rows(call, ceil_div(count, rows.rows_per_task), packed, rows, key_range.low, bits)
            return group_keys(call, wrap_unsigned(packed), is_sorted, True, is_output_requested(call, COUNTS), inverse)
    groups = _group_rows(call, rows, inverse if len(inverse) else alloc_scratch(call, count, np.int64), distinct_nans)
    return _sort_groups(call, rows, groups, inverse) if is_sorted and len(groups.first_indices) > 1 else groups


@parallel
def _copy_slices(call: Call, task: int, out: Array, x: Array, first_indices: Array, rows: _Rows, inner: int) -> None:
    count = len(x) // rows.width
    for outer in range(rows.width // inner):
        for index in range(task * rows.rows_per_task, min((task + 1) * rows.rows_per_task, len(first_indices))):
            target = out[(outer * len(first_indices) + index) * inner :]
            source = x[(outer * count + first_indices[index]) * inner :]
            for i in range(inner):
                target[i] = source[i]


def unique_slices(call: Call, element: Any) -> None:
    """Run Unique with an axis for `call`, on elements as wide as `element`."""
    x, axis = read_input(call, 0, element), get_attribute(call, _AXIS, np.int64)[0]
    if not -len(x.shape) <= axis < len(x.shape):
        raise_error(call, "axis %d is out of range for rank %d", axis, len(x.shape))
    count, inner, source = x.shape[axis], 1, wrap_elements(call, x.data)
    if count > MAX_KEY_COUNT:
        raise_error(call, "Unique takes at most %d elements or slices, but got %d", MAX_KEY_COUNT, count)
    for dim in x.shape[axis % len(x.shape) + 1 :]:
        inner *= dim
    width = len(x.data) // max(count, 1)
    rows = _Rows(
        alloc_scratch(call, len(x.data), element), width, max(BLOCK_SIZE // max(width, 1), 1), get_nan_key(source)
    )
    _encode_rows(call, ceil_div(count, rows.rows_per_task), rows, source, count, inner)

    is_sorted, distinct_nans = get_attribute(call, SORTED, np.int64)[0] != 0, source.infinity != 0 and len(x.shape) > 1
    groups = _group_slices(
        call, rows, count, is_sorted, distinct_nans, alloc_output_vector(call, INVERSE, count, np.int64)
    )
    x.shape[axis] = len(groups.first_indices)
    values = alloc_output(call, VALUES, x.shape, element)
    if len(values):
        _copy_slices(
            call,
            ceil_div(len(groups.first_indices), rows.rows_per_task),
            values,
            x.data,
            groups.first_indices,
            rows,
            inner,
        )
    write_index_and_counts(call, groups, len(groups.first_indices))
