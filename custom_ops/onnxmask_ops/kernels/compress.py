"""NonZero and MaskedSelect: pack the mask into bits and count them, then write each block at its offset."""

from typing import Any, NamedTuple

import numpy as np

from onnxmask_ops.kernels.memory import prefetch_ahead, should_stream, write_output
from onnxmask_ops.kernels.sizes import ceil_div
from onnxmask_ops.native import abi, simd
from onnxmask_ops.native.arrays import alloc_stack
from onnxmask_ops.native.calls import Call, can_compress, load_state, raise_error
from onnxmask_ops.native.jit import Array, always_inline, inline, jit
from onnxmask_ops.native.tasks import parallel
from onnxmask_ops.native.tensors import MAX_RANK, Tensor, alloc_output, alloc_scratch, read_input

_CHUNK_SIZE = 2048  # elements whose positions are listed at once
_CHUNK_WORD_COUNT = _CHUNK_SIZE // 64
_POSITIONS_SIZE = _CHUNK_SIZE + 8  # a list is written eight entries at a time
_TASK_WORD_COUNT = 32 * _CHUNK_WORD_COUNT
_ONE = np.uint64(1)
_ROUNDING_BIAS = float(1 << 52)  # adding it leaves an integer in the low bits of a double
# The positions of the set bits of each byte.
_SET_BITS = np.argsort(~np.arange(256)[:, None] >> np.arange(8) & 1, kind="stable").astype(np.uint16).ravel()


class _Bitmap(NamedTuple):
    bits: Array  # a bit for each element
    offsets: Array  # the number of set bits before each task's block, followed by the total


@parallel
def _pack_blocks(call: Call, task: int, bitmap: _Bitmap, data: Array, value_mask: int) -> None:
    bits = bitmap.bits[task * _TASK_WORD_COUNT : (task + 1) * _TASK_WORD_COUNT]
    block = data[task * _TASK_WORD_COUNT * 64 :]
    chunk, full_word_count, set_count = simd.zeros(data, 64), min(len(bits), len(block) // 64), 0
    for i in range(full_word_count):
        for line in range(0, 64, 64 // simd.sizeof(data)):
            prefetch_ahead(block, 64 * i + line)
        bits[i] = simd.movemask(simd.load(block, 64 * i, chunk) & value_mask != 0)
    if full_word_count < len(bits):
        bits[full_word_count] = 0
        for bit in range(len(block) - 64 * full_word_count):
            bits[full_word_count] |= int(block[64 * full_word_count + bit] & np.uint64(value_mask) != 0) << bit
    for i in range(len(bits)):
        set_count += simd.popcount(bits[i])
    bitmap.offsets[task + 1] = set_count


@inline
def _build_bitmap(call: Call, data: Array, value_mask: int) -> _Bitmap:
    word_count = ceil_div(len(data), 64)
    task_count = ceil_div(word_count, _TASK_WORD_COUNT)
    stack_buffer = alloc_stack(64, np.int64)
    memory = (
        stack_buffer if word_count + task_count < 64 else alloc_scratch(call, word_count + task_count + 1, np.int64)
    )
    bitmap = _Bitmap(memory[:word_count], memory[word_count : word_count + task_count + 1])
    _pack_blocks(call, task_count, bitmap, data, value_mask)
    bitmap.offsets[0] = 0
    for task in range(task_count):
        bitmap.offsets[task + 1] += bitmap.offsets[task]
    return bitmap


@jit
def list_set_bits(positions: Array, bits: Array) -> int:
    """Write to `positions` the indices of the set bits in `bits` (at most 64 words), and return their count.

    Up to 8 further entries are overwritten.
    """
    set_count, count = 0, 0
    for i in range(len(bits)):
        set_count += simd.popcount(bits[i])
    if set_count <= 2 * len(bits):
        occupied = np.uint64(0)
        for i in range(len(bits)):
            occupied |= np.uint64(bits[i] != 0) << np.uint64(i)
        while occupied:
            i = simd.count_trailing_zeros(occupied)
            occupied &= occupied - _ONE
            word, end = np.uint64(bits[i]), count + simd.popcount(bits[i])
            while True:  # writing four entries unconditionally avoids most branch mispredictions
                for k in range(4):
                    positions[np.uint64(count + k)] = 64 * i + simd.count_trailing_zeros(word)
                    word &= word - _ONE
                count += 4
                if count >= end:
                    break
            count = end
        return count
    like = simd.zeros(positions, 8)
    for i in range(len(bits)):
        for shift in range(0, 64, 8):
            byte = bits[i] >> shift & 255
            simd.store(positions, count, simd.load(_SET_BITS, 8 * byte, like) + (64 * i + shift))
            count += simd.popcount(byte)
    return count


@always_inline
def _float_to_int(number: float) -> int:
    """Convert an integral double below 2^52 to an integer. AVX2 has no vector instruction for that."""
    return np.float64(number + _ROUNDING_BIAS).view(np.int64) & ((1 << 52) - 1)  # type: ignore[return-value]


@jit
def _unravel_indices(out: Array, out_index: int, positions: Array, base: int, shape: Array) -> None:
    """Write the coordinates of the flat indices `base + positions` to `out`, starting at column `out_index`."""
    count, stride = len(positions), len(out) // max(len(shape), 1)
    remainders = alloc_stack(_CHUNK_SIZE, np.float64)
    buffer = alloc_stack(_CHUNK_SIZE, np.int64)
    streaming = should_stream(out, 0)
    for i in range(count if len(shape) > 1 else 0):
        remainders[i] = float(base) + np.int32(positions[i])
    for axis in range(max(len(shape), 1) - 1, -1, -1):
        row = buffer[:count] if streaming else out[axis * stride + out_index :]
        if len(shape) <= 1:
            for i in range(count):
                row[i] = base + positions[i]
        else:
            dim = float(shape[axis])
            reciprocal = 1 / dim
            for i in range(count):
                quotient = np.floor((remainders[i] + 0.5) * reciprocal)  # exact below 2^50, and a vector operation
                row[i] = _float_to_int(remainders[i] - quotient * dim)
                remainders[i] = quotient
        if streaming:
            write_output(out, axis * stride + out_index, row, True)


@parallel
def _write_indices(call: Call, task: int, out: Array, bitmap: _Bitmap, shape: Array) -> None:
    positions, out_index = alloc_stack(_POSITIONS_SIZE, np.uint16), bitmap.offsets[task]
    for word in range(task * _TASK_WORD_COUNT, min((task + 1) * _TASK_WORD_COUNT, len(bitmap.bits)), _CHUNK_WORD_COUNT):
        count = list_set_bits(positions, bitmap.bits[word : word + _CHUNK_WORD_COUNT])
        if count:
            _unravel_indices(out, out_index, positions[:count], 64 * word, shape)
        out_index += count
    simd.fence()


def nonzero(call: Call, element: Any) -> None:
    """Run NonZero for `call`, on elements as wide as `element`."""
    x, shape = read_input(call, 0, element), alloc_stack(2, np.int64)
    sign = 1 << (8 * simd.sizeof(x.data) - 1) if load_state(call, abi.INFINITY) else 0  # -0.0 is zero
    bitmap = _build_bitmap(call, x.data, ~sign)
    shape[0], shape[1] = max(len(x.shape), 1), bitmap.offsets[-1]
    out = alloc_output(call, 0, shape, np.int64)
    if len(out):
        _write_indices(call, len(bitmap.offsets) - 1, out, bitmap, x.shape)


@jit
def _compress_elements(out: Array, source: Array, bits: Array) -> int:
    """Copy the elements of `source` whose `bits` are set to `out`, one register at a time. Return their count."""
    like, count = simd.zero_register(source), 0
    lane_mask = ~np.uint64(0) >> np.uint64(64 - simd.count_lanes(like))
    for i in range(len(bits)):
        for shift in range(0, 64, simd.count_lanes(like)):
            flags = np.uint64(bits[i] >> shift) & lane_mask
            prefetch_ahead(source, 64 * i + shift)
            simd.store(out, count, simd.compress(simd.load(source, 64 * i + shift, like), flags))
            count += simd.popcount(flags)
    return count


@parallel
def _write_elements(call: Call, task: int, out: Array, bitmap: _Bitmap, x: Array) -> None:
    positions = alloc_stack(_POSITIONS_SIZE, np.uint16)
    buffer = alloc_stack(_CHUNK_SIZE, x)
    out_index = bitmap.offsets[task]
    dense = can_compress(call) and bitmap.offsets[task + 1] - out_index > 2 * _TASK_WORD_COUNT
    for word in range(task * _TASK_WORD_COUNT, min((task + 1) * _TASK_WORD_COUNT, len(bitmap.bits)), _CHUNK_WORD_COUNT):
        source, bits = x[64 * word :], bitmap.bits[word : word + _CHUNK_WORD_COUNT]
        if dense and len(source) >= _CHUNK_SIZE:
            count = _compress_elements(buffer, source, bits)
            write_output(out, out_index, buffer[:count], should_stream(out, len(x)))
        else:
            count, target = list_set_bits(positions, bits), out[out_index:]
            for i in range(count):
                target[i] = source[positions[i]]
        out_index += count
    simd.fence()


@parallel
def _write_rows(
    call: Call, task: int, out: Array, bitmap: _Bitmap, x: Array, row_size: int, partition_count: int
) -> None:
    """Copy the rows that one block of the mask selects. `partition_count` tasks share the rows of a block."""
    block, partition, vector = task // partition_count, task % partition_count, simd.zero_register(x)
    positions, out_index = alloc_stack(_POSITIONS_SIZE, np.uint16), bitmap.offsets[block]
    for word in range(
        block * _TASK_WORD_COUNT, min((block + 1) * _TASK_WORD_COUNT, len(bitmap.bits)), _CHUNK_WORD_COUNT
    ):
        count = list_set_bits(positions, bitmap.bits[word : word + _CHUNK_WORD_COUNT])
        begin, end = count * partition // partition_count, count * (partition + 1) // partition_count
        selected, source, start = positions[begin:end], x[64 * word * row_size :], (out_index + begin) * row_size
        out_index += count
        # A short row is copied as one vector, except near the end, where that would be out of bounds.
        vectorized_count = (
            max(len(selected) - simd.count_lanes(vector), 0) if row_size <= simd.count_lanes(vector) else 0
        )
        for i in range(vectorized_count):
            simd.store(out, start + i * row_size, simd.load(source, selected[i] * row_size, vector))
        for i in range(vectorized_count, len(selected)):
            simd.copy(out, start + i * row_size, source, selected[i] * row_size, row_size)


@jit
def _select_by_coordinates(call: Call, out: Array, x: Tensor, mask: Tensor, row_size: int) -> None:
    """Select rows in the rare case that the shape of `mask` differs from the leading dims of `x`."""
    out_index = 0
    for index in range(len(mask.data)):
        if mask.data[index]:
            remainder, offset, stride = index, 0, row_size
            for axis in range(len(mask.shape) - 1, -1, -1):
                coordinate, remainder = remainder % mask.shape[axis], remainder // mask.shape[axis]
                if coordinate >= x.shape[axis]:
                    raise_error(
                        call,
                        "the mask selects index %d on axis %d, where x has size %d",
                        coordinate,
                        axis,
                        x.shape[axis],
                    )
                offset += coordinate * stride
                stride *= x.shape[axis]
            simd.copy(out, out_index, x.data, offset, row_size)
            out_index += row_size


def masked_select(call: Call, element: Any) -> None:
    """Run MaskedSelect for `call`, on elements as wide as `element`."""
    x, mask, shape = read_input(call, 0, element), read_input(call, 1, np.uint8), alloc_stack(MAX_RANK, np.int64)
    if not 1 <= len(mask.shape) <= len(x.shape):
        raise_error(
            call, "the mask must have a rank from 1 to x's %d, but it has rank %d", len(x.shape), len(mask.shape)
        )
    bitmap, row_shape, row_size, shapes_match = _build_bitmap(call, mask.data, -1), x.shape[len(mask.shape) :], 1, True
    for axis in range(len(mask.shape)):
        shapes_match &= mask.shape[axis] == x.shape[axis]
    shape[0] = bitmap.offsets[-1]
    for axis in range(len(row_shape)):
        shape[axis + 1] = row_shape[axis]
        row_size *= row_shape[axis]
    out = alloc_output(call, 0, shape[: len(row_shape) + 1], element)
    block_count = len(bitmap.offsets) - 1
    if not shapes_match:
        _select_by_coordinates(call, out, x, mask, row_size)
    elif len(out) and row_size == 1:
        _write_elements(call, block_count, out, bitmap, x.data)
    elif len(out):
        partition_count = min(len(out) // (block_count << 17) + 1, 16)
        _write_rows(call, block_count * partition_count, out, bitmap, x.data, row_size, partition_count)
