"""Hash aggregation, for keys with many duplicates.

Each worker has its own table, so a key may be listed once per worker. Aggregation aborts as soon as sorting would be
faster, which also bounds the cost of colliding keys.
"""

from typing import Any, NamedTuple

import numpy as np

from onnxmask_ops.kernels.memory import write_as_int64
from onnxmask_ops.kernels.sizes import ceil_div
from onnxmask_ops.kernels.unique.keys import BLOCK_SIZE, CHUNK_SIZE, Entries, Keys, encode_keys
from onnxmask_ops.native import simd
from onnxmask_ops.native.arrays import alloc_stack, fetch_and_increment
from onnxmask_ops.native.calls import Call
from onnxmask_ops.native.jit import Array, always_inline, jit
from onnxmask_ops.native.tasks import parallel
from onnxmask_ops.native.tensors import alloc_scratch

_MAX_WORKERS = 8
_MAX_SKEWED_KEYS = 4 << 20
_SPARSE_SLOTS = 1 << 17
_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)
_HASH_SHIFT = np.uint64(32)
_ONE = np.uint64(1)


class Aggregation(NamedTuple):
    entries: Entries  # empty if aggregation aborted
    block_offsets: Array  # for each block, the entry index that its ids are relative to
    is_single_worker: bool  # if so, the entries are distinct and in order of first occurrence


@always_inline
def _hash_key(key: Any, bits: int) -> Any:
    return (key ^ (key >> _HASH_SHIFT)) * _GOLDEN_RATIO >> np.uint64(64 - bits)


@jit
def _insert_keys(ids: Array, chunk: Array, table: Array, entries: Entries, entry_count: int, start: int) -> int:
    """Find or insert each key of `chunk`. Return the new entry count, or -1 after too many collisions."""
    slots, misses, miss_count = alloc_stack(CHUNK_SIZE, np.uint32), alloc_stack(CHUNK_SIZE, np.uint16), np.uint64(0)
    bits, slot_mask, probes = simd.count_trailing_zeros(len(table)), np.uint64(len(table) - 1), 0
    for i in range(len(chunk)):
        slots[i] = _hash_key(chunk[i], bits)
    for i in range(len(chunk)):
        ids[i] = table[slots[i]]
    # Most keys are in their home slot. Without a branch on that, their cache misses overlap.
    for i in range(len(chunk)):
        misses[miss_count] = i
        miss_count += np.uint64((entries.keys[ids[i]] != chunk[i]) | (ids[i] == 0))
    for i in misses[:miss_count]:
        key, slot = chunk[i], np.uint64(slots[i]) + np.uint64(ids[i] != 0) & slot_mask
        entry = table[slot]
        while entry != 0 and entries.keys[entry] != key:
            slot = (slot + _ONE) & slot_mask
            entry = table[slot]
            probes += 1
            if probes > 8 * CHUNK_SIZE:
                return -1
        if entry == 0:
            entries.keys[entry_count], entries.first_indices[entry_count] = key, start + i
            table[slot] = entry = np.uint32(entry_count)
            entry_count += 1
        ids[i] = entry
    return entry_count


@jit
def _build_table(call: Call, size: int, keys: Array) -> tuple[Array]:
    """Build a hash table of `size` slots that holds `keys[1:]`."""
    table, bits = alloc_scratch(call, size, np.uint32), simd.count_trailing_zeros(size)
    for i in range(size):
        table[i] = 0
    for entry in range(1, len(keys)):
        slot = _hash_key(keys[entry], bits)
        while table[slot]:
            slot = (slot + _ONE) & np.uint64(size - 1)
        table[slot] = entry
    return (table,)


@parallel
def _aggregate_blocks(
    call: Call, worker: int, shared: Entries, sizes: Array, owners: Array, inverse: Array, keys: Keys, limit: int
) -> None:
    """Aggregate blocks until none is left. `sizes` ends with the index of the next block and an abort flag."""
    capacity, key_count = len(shared.keys) // (len(sizes) - 2), len(keys.data)
    base = worker * capacity
    entries = Entries(shared.keys[base:], shared.first_indices[base:], shared.counts[base:])
    buffer = alloc_stack(CHUNK_SIZE, keys.data)
    ids = alloc_stack(CHUNK_SIZE, np.uint32)
    table = entries.first_indices[:0]
    entry_count, seen = 1, 0  # entry 0 stands for an empty slot
    while True:
        block = fetch_and_increment(sizes[-2:])
        if block >= len(owners):
            break
        owners[block] = worker
        for start in range(block * BLOCK_SIZE, min((block + 1) * BLOCK_SIZE, key_count), CHUNK_SIZE):
            chunk, previous_count = buffer[: min(CHUNK_SIZE, key_count - start)], entry_count
            encode_keys(chunk, keys, start)
            # A table that fits in the cache is kept sparse, since collisions dominate the cost.
            required_size = max(3 * (entry_count + CHUNK_SIZE), min(16 * entry_count, _SPARSE_SLOTS, key_count))
            if len(table) < required_size:
                table = _build_table(call, 2 << simd.bit_length(required_size - 1), entries.keys[:entry_count])[0]
            entry_count = _insert_keys(ids, chunk, table, entries, entry_count, start)
            seen += len(chunk)
            # Of `seen` keys drawn from d values, about seen^2 / 2d repeat.
            exceeds_limit = float(seen) * seen > 2.0 * limit * (seen - entry_count + 16)
            if (
                entry_count < 0
                or entry_count >= capacity - CHUNK_SIZE
                or (exceeds_limit and 2 * entry_count > seen)
                or sizes[-1]
            ):
                sizes[-1] = 1
                simd.fence()
                return
            if len(entries.counts):
                for entry in range(previous_count, entry_count):
                    entries.counts[entry] = 0
                for i in range(len(chunk)):
                    entries.counts[ids[i]] += 1
            write_as_int64(inverse, start, ids[: len(chunk)], -1)
    simd.fence()
    sizes[worker] = entry_count - 1


@jit
def aggregate_keys(call: Call, keys: Keys, limit: int, with_counts: bool, inverse: Array) -> Aggregation:
    """List up to `limit` distinct `keys` in scratch memory of `call`, with their counts if `with_counts`.

    Unless `inverse` is empty, it receives the entry index of each key, relative to its block's offset.
    """
    # Skewed keys may pass the limit, since the common ones stay in the cache however many rare ones there are.
    capacity = max(limit, min(len(keys.data) // 8, _MAX_SKEWED_KEYS)) + CHUNK_SIZE + 1
    block_count = ceil_div(len(keys.data), BLOCK_SIZE)
    worker_count = min(ceil_div(block_count, 2), _MAX_WORKERS)
    size = worker_count * capacity
    shared = Entries(
        alloc_scratch(call, size, keys.data),
        alloc_scratch(call, size, np.uint32),
        alloc_scratch(call, size * with_counts, np.uint32),
    )
    sizes, block_offsets = alloc_scratch(call, worker_count + 2, np.int64), alloc_scratch(call, block_count, np.int64)
    for i in range(len(sizes)):
        sizes[i] = 0
    _aggregate_blocks(call, worker_count, shared, sizes, block_offsets, inverse, keys, limit)
    total, active_workers = 0, 0
    if not sizes[-1]:
        for worker in range(worker_count):
            for i in range(sizes[worker]):
                source = worker * capacity + 1 + i
                shared.keys[total + i], shared.first_indices[total + i] = (
                    shared.keys[source],
                    shared.first_indices[source],
                )
                if with_counts:
                    shared.counts[total + i] = shared.counts[source]
            sizes[worker], total, active_workers = total, total + sizes[worker], active_workers + (sizes[worker] > 0)
        for block in range(block_count):
            block_offsets[block] = sizes[block_offsets[block]]
    return Aggregation(
        Entries(shared.keys[:total], shared.first_indices[:total], shared.counts[:total]),
        block_offsets,
        active_workers == 1,
    )
