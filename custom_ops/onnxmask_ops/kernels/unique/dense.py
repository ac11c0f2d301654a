"""Groups keys that span a small range, through direct-address tables and without sorting."""

import numpy as np

from onnxmask_ops.kernels.memory import write_as_int64
from onnxmask_ops.kernels.sizes import ceil_div
from onnxmask_ops.kernels.unique.keys import BLOCK_SIZE, CHUNK_SIZE, MAX_KEY_COUNT, Entries, KeyRange, Keys, encode_keys
from onnxmask_ops.native import simd
from onnxmask_ops.native.arrays import alloc_stack, fetch_and_increment
from onnxmask_ops.native.calls import Call
from onnxmask_ops.native.jit import Array, jit, to_int64
from onnxmask_ops.native.tasks import parallel
from onnxmask_ops.native.tensors import alloc_scratch

_MAX_WORKERS = 8


@jit
def compute_table_size(keys: Keys, key_range: KeyRange) -> int:
    """Return the size of a direct-address table for `keys`, or 0 if `key_range` is too wide for one."""
    span = (key_range.high - key_range.low) >> key_range.shift
    return to_int64(span) + 1 if span < min(2 * len(keys.data), MAX_KEY_COUNT) else 0


@jit
def _compute_slots(slots: Array, keys: Keys, key_range: KeyRange, start: int) -> None:
    buffer = alloc_stack(CHUNK_SIZE, keys.data)
    encode_keys(buffer[: len(slots)], keys, start)
    for i in range(len(slots)):
        slots[i] = (buffer[i] - key_range.low) >> key_range.shift


@parallel
def _fill_tables(
    call: Call, worker: int, tables: Entries, table_size: int, state: Array, keys: Keys, key_range: KeyRange
) -> None:
    """Process blocks last to first, so that the last index stored in a slot is its first occurrence.

    `state[0]` counts the claimed blocks.
    """
    first_indices = tables.first_indices[worker * table_size : (worker + 1) * table_size]
    counts = tables.counts[worker * table_size : (worker + 1) * table_size]
    buffer, block_count = alloc_stack(CHUNK_SIZE, np.uint32), ceil_div(len(keys.data), BLOCK_SIZE)
    while True:
        block = block_count - 1 - fetch_and_increment(state)
        if block < 0:
            return
        if not state[1 + worker]:
            state[1 + worker] = 1
            for slot in range(len(first_indices)):
                first_indices[slot] = MAX_KEY_COUNT
            for slot in range(len(counts)):
                counts[slot] = 0
        for start in range(
            (min((block + 1) * BLOCK_SIZE, len(keys.data)) - 1) // CHUNK_SIZE * CHUNK_SIZE,
            block * BLOCK_SIZE - 1,
            -CHUNK_SIZE,
        ):
            slots = buffer[: min(CHUNK_SIZE, len(keys.data) - start)]
            _compute_slots(slots, keys, key_range, start)
            for i in range(len(slots) - 1, -1, -1):
                first_indices[slots[np.uint64(i)]] = start + i
            for i in range(len(slots) if len(counts) else 0):
                counts[slots[i]] += 1


@jit
def group_dense_keys(
    call: Call, keys: Keys, key_range: KeyRange, table_size: int, with_counts: bool
) -> tuple[Entries, Array]:
    """Return the sorted groups of `keys`, and a table with the group index of each slot.

    The table has `table_size` slots that cover `key_range`, and is scratch memory of `call`. Counts are computed if
    `with_counts`.
    """
    worker_count = min(max(2 * len(keys.data) // table_size, 1), ceil_div(len(keys.data), 2 * BLOCK_SIZE), _MAX_WORKERS)
    tables = Entries(
        keys.data[:0],
        alloc_scratch(call, worker_count * table_size, np.uint32),
        alloc_scratch(call, worker_count * table_size * with_counts, np.uint32),
    )
    state = alloc_stack(16, np.int64)
    for i in range(len(state)):
        state[i] = 0
    _fill_tables(call, worker_count, tables, table_size, state, keys, key_range)
    first_worker = 0
    while not state[1 + first_worker]:
        first_worker += 1
    first_indices = tables.first_indices[first_worker * table_size : (first_worker + 1) * table_size]
    counts = tables.counts[first_worker * table_size : (first_worker + 1) * table_size]
    for worker in range(first_worker + 1, worker_count):
        if state[1 + worker]:
            other_first = tables.first_indices[worker * table_size :]
            other_counts = tables.counts[worker * table_size :]
            for slot in range(len(first_indices)):
                first_indices[slot] = min(first_indices[slot], other_first[slot])
            for slot in range(len(counts)):
                counts[slot] += other_counts[slot]

    capacity = min(table_size, len(keys.data) + 1)
    distinct_keys = alloc_scratch(call, capacity, keys.data)
    positions = alloc_scratch(call, capacity, np.uint32)
    group_count = np.uint64(0)
    for slot in range(table_size):  # an empty slot is written too, and then overwritten
        position = first_indices[slot]
        distinct_keys[group_count], positions[group_count], first_indices[slot] = (
            key_range.low + (np.uint64(slot) << key_range.shift),
            position,
            group_count,
        )
        if with_counts:
            counts[group_count] = counts[slot]
        group_count += np.uint64(position != MAX_KEY_COUNT)
    return Entries(distinct_keys[:group_count], positions[:group_count], counts[:group_count]), first_indices


@parallel
def write_inverse(call: Call, block: int, inverse: Array, table: Array, keys: Keys, key_range: KeyRange) -> None:
    """Write one `block` of `inverse`, as a task of `call`, by looking up `keys` in `table`, which spans `key_range`."""
    buffer = alloc_stack(CHUNK_SIZE, np.uint32)
    for start in range(block * BLOCK_SIZE, min((block + 1) * BLOCK_SIZE, len(inverse)), CHUNK_SIZE):
        slots = buffer[: min(CHUNK_SIZE, len(inverse) - start)]
        _compute_slots(slots, keys, key_range, start)
        for i in range(len(slots)):
            slots[i] = table[slots[i]]
        write_as_int64(inverse, start, slots, 0)
    simd.fence()
