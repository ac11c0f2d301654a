"""A stable MSD radix sort. Each digit is taken from the range that its keys actually span."""

from typing import NamedTuple

import numpy as np

from onnxmask_ops.kernels.sizes import ceil_div
from onnxmask_ops.kernels.unique.keys import BLOCK_SIZE, CHUNK_SIZE, KeyRange, Keys, compute_extremes, encode_keys
from onnxmask_ops.native import simd
from onnxmask_ops.native.arrays import alloc_stack
from onnxmask_ops.native.calls import Call
from onnxmask_ops.native.jit import Array, jit, to_int64
from onnxmask_ops.native.tasks import parallel
from onnxmask_ops.native.tensors import alloc_scratch

_WINDOW = 8  # digits are sorted until no unsorted run is longer than this
_DIGIT_BITS = 12
_RADIX = 1 << _DIGIT_BITS
_PREFIX_BITS = 16
_BUCKET_SIZE = 2048  # keys in a first-level bucket, so that the rest of the sort stays in the cache
_MAX_BUCKETS = 1024
_SAMPLES_PER_BUCKET = 16
_MAX_TASKS = 16


class Pairs(NamedTuple):
    keys: Array
    tags: Array  # a uint32 payload for each key; or empty


@jit
def slice_pairs(pairs: Pairs, start: int, stop: int) -> Pairs:
    """Return a view of `pairs` from `start` to `stop`."""
    return Pairs(pairs.keys[start:stop], pairs.tags[start:stop])


@jit
def _sort_nearby_keys(keys: Array) -> None:
    """Sort `keys`, each within `_WINDOW` of its final index, by odd-even transposition."""
    like = simd.zero_register(keys)
    for phase in range(_WINDOW):
        shifted = keys[phase & 1 :]
        vector_end = len(shifted) - len(shifted) % simd.count_lanes(like)
        for i in range(0, vector_end, simd.count_lanes(like)):
            simd.store(shifted, i, simd.sort_pairs(simd.load(shifted, i, like)))
        tail_count = (len(shifted) - vector_end) & ~1
        simd.store_partial(
            shifted, vector_end, tail_count, simd.sort_pairs(simd.load_partial(shifted, vector_end, tail_count, like))
        )


@jit
def _sort_nearby_pairs(out: Pairs, pairs: Pairs) -> None:
    """Sort `pairs`, each within `_WINDOW` of its final index, by counting the inversions among its neighbors."""
    keys, tags = pairs
    vector, ranks = simd.zero_register(keys), alloc_stack(64, keys)
    start = 0
    while start < len(keys):
        count = min(simd.count_lanes(vector), len(keys) - start)
        if _WINDOW <= start <= len(keys) - simd.count_lanes(vector) - _WINDOW:
            current, rank = simd.load(keys, start, vector), vector + _WINDOW
            for step in range(1, _WINDOW):
                rank = simd.select(simd.load(keys, start + step, vector) < current, rank + 1, rank)
                rank = simd.select(simd.load(keys, start - step, vector) > current, rank - 1, rank)
            simd.store(ranks, 0, rank)
        else:
            count = min(count, _WINDOW)
            for i in range(start, start + count):
                scalar_rank = _WINDOW
                for j in range(max(i - _WINDOW + 1, 0), min(i + _WINDOW, len(keys))):
                    other = keys[np.uint64(j)]
                    scalar_rank += int((j > i) & (other < keys[i])) - int((j < i) & (other > keys[i]))
                ranks[i - start] = scalar_rank
        for lane in range(count):
            source = np.uint64(start + lane)
            target = source + np.uint64(ranks[lane]) - np.uint64(_WINDOW)
            out.keys[target], out.tags[target] = keys[source], tags[source]
        start += count


@jit
def sort_into(out: Pairs, pairs: Pairs, pending: Array) -> None:
    """Sort `pairs` into `out`, overwriting `pairs`.

    `pending` is scratch space of a quarter of their length, plus two.
    """
    ends = alloc_stack(_RADIX, np.uint32)
    pending[0], pending[1], stack_size = 0, len(pairs.keys), 2 * int(len(pairs.keys) > _WINDOW)
    while stack_size:
        stack_size -= 2
        start, stop = to_int64(pending[stack_size]), to_int64(pending[stack_size + 1])
        (keys, tags), temporary = slice_pairs(pairs, start, stop), slice_pairs(out, start, stop)
        low, high, _ = compute_extremes(keys)
        if low == high:
            continue
        shift = np.uint64(max(simd.bit_length(high - low) - min(simd.bit_length(len(keys)) - 1, _DIGIT_BITS), 0))
        next_free = ends[: to_int64((high - low) >> shift) + 1]
        for digit in range(len(next_free)):
            next_free[digit] = 0
        for i in range(len(keys)):
            next_free[(keys[i] - low) >> shift] += 1
        offset = 0
        for digit in range(len(next_free)):
            size = to_int64(next_free[digit])
            if size > _WINDOW and shift:
                pending[stack_size], pending[stack_size + 1] = start + offset, start + offset + size
                stack_size += 2
            next_free[digit] = offset
            offset += size
        for i in range(len(keys)):
            key = keys[i]
            target = next_free[(key - low) >> shift]
            next_free[(key - low) >> shift] = target + 1
            temporary.keys[target] = key
            if len(tags):
                temporary.tags[target] = tags[i]
        simd.copy(keys, 0, temporary.keys, 0, len(keys))
        simd.copy(tags, 0, temporary.tags, 0, len(tags))
    if len(pairs.tags):
        _sort_nearby_pairs(out, pairs)
    else:
        _sort_nearby_keys(pairs.keys)
        simd.copy(out.keys, 0, pairs.keys, 0, len(pairs.keys))


class _Buckets(NamedTuple):
    """The first level of the sort: ranges of key prefixes that hold about equally many keys."""

    prefix_to_bucket: Array
    low: np.uint64
    shift: int  # negative for a logarithmic scale
    bucket_count: int


@jit
def _compute_prefixes(out: Array, keys: Array, low: np.uint64, shift: int) -> None:
    if shift >= 0:
        for i in range(len(keys)):
            out[i] = (keys[i] - low) >> np.uint64(shift)
    else:  # a float's exponent, and the top of its mantissa
        for i in range(len(keys)):
            out[i] = (np.float64(np.float64(keys[i] - low) + 1).view(np.int64) >> -shift) - (1023 << 52 + shift)


@jit
def _choose_buckets(call: Call, keys: Keys, key_range: KeyRange) -> _Buckets:
    """Balance the buckets on a sample of `keys`.

    Equal ranges would put most floats, or skewed ids, in a few buckets.
    """
    bucket_count = min(len(keys.data) // _BUCKET_SIZE, _MAX_BUCKETS)
    bits, sample_count = min(simd.bit_length(bucket_count) + 7, _PREFIX_BITS), bucket_count * _SAMPLES_PER_BUCKET
    sample = alloc_scratch(call, sample_count + 1, keys.data)
    prefixes = alloc_scratch(call, sample_count + 1, np.uint32)
    table, zero_prefix_count = alloc_scratch(call, (1 << bits) + 1, np.uint16), 0
    for i in range(sample_count):
        encode_keys(sample[i : i + 1], keys, i * (len(keys.data) // sample_count))
    sample[sample_count] = key_range.high
    shift = max(simd.bit_length(key_range.high - key_range.low) - bits, 0)
    _compute_prefixes(prefixes, sample, key_range.low, shift)
    for i in range(sample_count):
        zero_prefix_count += prefixes[i] == 0
    if shift and 4 * zero_prefix_count > sample_count:
        shift = bits - 6 - 52
        _compute_prefixes(prefixes, sample, key_range.low, shift)
    table = table[: prefixes[sample_count] + 1]
    for prefix in range(len(table)):
        table[prefix] = 0
    for i in range(sample_count):
        table[prefixes[i]] += 1
    cumulative_count = 0
    for prefix in range(len(table)):
        table[prefix], cumulative_count = cumulative_count // _SAMPLES_PER_BUCKET, cumulative_count + table[prefix]
    return _Buckets(table, key_range.low, shift, bucket_count + 1)


@parallel
def _partition_keys(
    call: Call, task: int, out: Pairs, keys: Keys, buckets: _Buckets, cursors: Array, count_only: bool
) -> None:
    """Count one task's keys into `cursors` if `count_only`, or else scatter them to the offsets in `cursors`."""
    buffer = alloc_stack(CHUNK_SIZE, keys.data)
    prefixes = alloc_stack(CHUNK_SIZE, np.uint32)
    task_cursors = cursors[task * buckets.bucket_count :]
    items_per_task = ceil_div(len(keys.data), len(cursors) // buckets.bucket_count)
    stop = min((task + 1) * items_per_task, len(keys.data))
    for start in range(task * items_per_task, stop, CHUNK_SIZE):
        chunk = buffer[: min(CHUNK_SIZE, stop - start)]
        encode_keys(chunk, keys, start)
        _compute_prefixes(prefixes, chunk, buckets.low, buckets.shift)
        if count_only:
            for i in range(len(chunk)):
                task_cursors[buckets.prefix_to_bucket[prefixes[i]]] += 1
            continue
        for i in range(len(chunk)):
            bucket = buckets.prefix_to_bucket[prefixes[i]]
            target = task_cursors[bucket]
            task_cursors[bucket], out.keys[target] = target + 1, chunk[i]
            # The hardware prefetcher cannot track this many streams, so each new cache line would stall.
            simd.prefetch(out.keys, target + 64 // simd.sizeof(chunk))
            if len(out.tags):
                out.tags[target] = start + i
                simd.prefetch(out.tags, target + 16)


@parallel
def _sort_buckets(call: Call, task: int, pairs: Pairs, ends: Array, task_count: int) -> None:
    first, last, max_size = len(ends) * task // task_count, len(ends) * (task + 1) // task_count, 0
    for bucket in range(first, last):
        max_size = max(max_size, to_int64(ends[bucket]) - (to_int64(ends[bucket - 1]) if bucket else 0))
    temporary = Pairs(
        alloc_scratch(call, max_size, pairs.keys), alloc_scratch(call, max_size * (len(pairs.tags) > 0), np.uint32)
    )
    pending = alloc_scratch(call, max_size // 4 + 2, np.uint32)
    for bucket in range(first, last):
        bucket_pairs = slice_pairs(pairs, to_int64(ends[bucket - 1]) if bucket else 0, to_int64(ends[bucket]))
        simd.copy(temporary.keys, 0, bucket_pairs.keys, 0, len(bucket_pairs.keys))
        simd.copy(temporary.tags, 0, bucket_pairs.tags, 0, len(bucket_pairs.tags))
        sort_into(bucket_pairs, slice_pairs(temporary, 0, len(bucket_pairs.keys)), pending)


@parallel
def _encode_with_indices(call: Call, block: int, out: Pairs, keys: Keys) -> None:
    block_pairs = slice_pairs(out, block * BLOCK_SIZE, (block + 1) * BLOCK_SIZE)
    encode_keys(block_pairs.keys, keys, block * BLOCK_SIZE)
    for i in range(len(block_pairs.tags)):
        block_pairs.tags[i] = block * BLOCK_SIZE + i


@jit
def sort_keys(call: Call, keys: Keys, key_range: KeyRange, with_indices: bool) -> Pairs:
    """Return `keys`, which span `key_range`, sorted in scratch memory of `call`.

    If `with_indices`, each is tagged with its original index.
    """
    count = len(keys.data)
    out = Pairs(alloc_scratch(call, count, keys.data), alloc_scratch(call, count * with_indices, np.uint32))
    if key_range.ascending:
        _encode_with_indices(call, ceil_div(count, BLOCK_SIZE), out, keys)
        return out
    if count < 4 * _BUCKET_SIZE:
        _encode_with_indices(call, 1, out, keys)
        ends = alloc_stack(1, np.uint32)
        ends[0] = count
    else:
        buckets, task_count = _choose_buckets(call, keys, key_range), min(ceil_div(count, BLOCK_SIZE), _MAX_TASKS)
        cursors = alloc_scratch(call, task_count * buckets.bucket_count, np.uint32)
        for i in range(len(cursors)):
            cursors[i] = 0
        _partition_keys(call, task_count, out, keys, buckets, cursors, True)
        offset = 0
        for bucket in range(buckets.bucket_count):
            for i in range(bucket, len(cursors), buckets.bucket_count):
                cursors[i], offset = offset, offset + cursors[i]
        _partition_keys(call, task_count, out, keys, buckets, cursors, False)
        ends = cursors[len(cursors) - buckets.bucket_count :]
    task_count = min(ceil_div(count, BLOCK_SIZE), 4 * _MAX_TASKS)
    _sort_buckets(call, task_count, out, ends, task_count)
    return out
