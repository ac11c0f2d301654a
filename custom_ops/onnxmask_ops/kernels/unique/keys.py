"""Sort keys: unsigned integers with the width and the order of the elements. Equal values have equal keys."""

from typing import Any, NamedTuple

import numpy as np

from onnxmask_ops.kernels.memory import prefetch_ahead
from onnxmask_ops.kernels.sizes import ceil_div
from onnxmask_ops.native import abi, simd
from onnxmask_ops.native.arrays import alloc_stack
from onnxmask_ops.native.calls import Call, load_state
from onnxmask_ops.native.jit import Array, jit
from onnxmask_ops.native.tasks import parallel
from onnxmask_ops.native.tensors import alloc_scratch

MAX_KEY_COUNT = (1 << 32) - 1  # positions and counts are uint32
CHUNK_SIZE = 1024  # keys are encoded this many at a time, so that they stay in the cache
BLOCK_SIZE = 32 * CHUNK_SIZE  # the keys per task


class Keys(NamedTuple):
    """Elements, with the type properties that are needed to encode them as keys."""

    data: Array
    sign: Any  # the sign bit; 0 for unsigned types
    infinity: Any  # its bit pattern; 0 for integers


class Entries(NamedTuple):
    """Distinct keys."""

    keys: Array
    first_indices: Array  # the index of each key's first occurrence; may be empty
    counts: Array  # may be empty


class KeyRange(NamedTuple):
    """The minimum and the maximum of a set of keys, and whether they are already sorted."""

    low: Any
    high: Any
    shift: Any  # all keys agree in this many low bits
    ascending: bool


@jit
def wrap_elements(call: Call, data: Array) -> Keys:
    """Wrap `data`, which has the element type of the node of `call`, as keys."""
    sign = load_state(call, abi.SIGNED) << (8 * simd.sizeof(data) - 1)
    return Keys(data, np.uint64(sign), np.uint64(load_state(call, abi.INFINITY)))


@jit
def wrap_unsigned(data: Array) -> Keys:
    """Wrap the unsigned integers `data` as keys."""
    return Keys(data, np.uint64(0), np.uint64(0))


@jit
def get_nan_key(keys: Keys) -> Any:
    """Return the key that all NaNs in `keys` share, which follows that of infinity."""
    return keys.sign + keys.infinity + np.uint64(1)


@jit
def encode_keys(out: Array, keys: Keys, start: int) -> None:
    """Fill `out` with the encoded `keys`, starting at index `start`."""
    source, vector = keys.data[start:], simd.zero_register(keys.data)
    sign, vector_end = simd.splat(keys.sign, vector), len(out) - len(out) % simd.count_lanes(vector)
    for i in range(0, len(out), simd.count_lanes(vector)):
        bits = simd.load(source, i, vector) if i < vector_end else simd.load_partial(source, i, len(out) - i, vector)
        prefetch_ahead(source, i)
        key = bits + sign
        if keys.infinity:
            magnitude = bits & ~keys.sign
            key = simd.select(
                magnitude > keys.infinity, get_nan_key(keys), simd.select(magnitude == bits, key, sign - magnitude)
            )
        if i < vector_end:
            simd.store(out, i, key)
        else:
            simd.store_partial(out, i, len(out) - i, key)


@jit
def decode_keys(out: Array, sorted_keys: Array, keys: Keys) -> None:
    """Decode `sorted_keys` to `out`.

    Zero and NaN have several bit patterns, and take that of their first occurrence in `keys`.
    """
    sign, infinity, ambiguous = keys.sign, keys.infinity, False
    for i in range(len(out)):
        key = np.uint64(sorted_keys[i])
        out[i] = (sign - key) | sign if infinity != 0 and key < sign else key - sign
        ambiguous |= (key == sign) | (key > sign + infinity)
    if not (ambiguous and infinity):
        return
    for i in range(len(out)):
        if sorted_keys[i] == sign or sorted_keys[i] > sign + infinity:
            for bits in keys.data:
                if (bits & ~sign == 0) if sorted_keys[i] == sign else (bits & ~sign > infinity):
                    out[i] = bits
                    break


@jit
def compute_extremes(values: Array) -> tuple[Any, Any, Any]:
    """Return the minimum and the maximum of `values`, and the bits in which any value differs from the first."""
    low, high, varying_bits = values[0], values[0], values[0] ^ values[0]
    for i in range(len(values)):
        low, high, varying_bits = min(low, values[i]), max(high, values[i]), varying_bits | (values[i] ^ values[0])
    return np.uint64(low), np.uint64(high), np.uint64(varying_bits)


@parallel
def _scan_blocks(call: Call, block: int, block_stats: Array, keys: Keys) -> None:
    """Compute the statistics of one `block` of `keys`.

    Chunks overlap by one key, so that every adjacent pair is compared.
    """
    buffer = alloc_stack(CHUNK_SIZE, keys.data)
    low = ~np.uint64(0)
    high = np.uint64(0)
    varying_bits = np.uint64(0)
    has_descent = False
    stop = min((block + 1) * BLOCK_SIZE + 1, len(keys.data))
    for start in range(block * BLOCK_SIZE, stop, CHUNK_SIZE - 1):
        chunk = buffer[: min(CHUNK_SIZE, stop - start)]
        encode_keys(chunk, keys, start)
        chunk_low, chunk_high, chunk_bits = compute_extremes(chunk)
        low, high, varying_bits = min(low, chunk_low), max(high, chunk_high), varying_bits | chunk_bits
        for i in range(0 if has_descent else len(chunk) - 1):
            has_descent |= chunk[i] > chunk[i + 1]
    block_stats[4 * block], block_stats[4 * block + 1], block_stats[4 * block + 2], block_stats[4 * block + 3] = (
        low,
        high,
        varying_bits,
        has_descent,
    )


@jit
def scan_key_range(call: Call, keys: Keys) -> KeyRange:
    """Return the range of `keys`, which must not be empty, using the thread pool of `call`."""
    block_count = ceil_div(len(keys.data), BLOCK_SIZE)
    block_stats = alloc_scratch(call, 4 * block_count, np.uint64)
    _scan_blocks(call, block_count, block_stats, keys)
    low, high, varying_bits, has_descent = block_stats[0], block_stats[1], block_stats[2], block_stats[3]
    for i in range(4, len(block_stats), 4):
        low, high = min(low, block_stats[i]), max(high, block_stats[i + 1])
        varying_bits, has_descent = varying_bits | block_stats[i + 2], has_descent | block_stats[i + 3]
    return KeyRange(low, high, np.uint64(simd.count_trailing_zeros(varying_bits) & 63), has_descent == 0)
