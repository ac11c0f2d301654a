"""Groups equal keys, by a direct-address table, hash aggregation or sorting."""

import numpy as np

from onnxmask_ops.kernels.memory import write_as_int64
from onnxmask_ops.kernels.sizes import ceil_div
from onnxmask_ops.kernels.unique.dense import compute_table_size, group_dense_keys, write_inverse
from onnxmask_ops.kernels.unique.hash_aggregation import aggregate_keys
from onnxmask_ops.kernels.unique.keys import (
    BLOCK_SIZE,
    CHUNK_SIZE,
    MAX_KEY_COUNT,
    Entries,
    KeyRange,
    Keys,
    encode_keys,
    scan_key_range,
    wrap_unsigned,
)
from onnxmask_ops.kernels.unique.sort import Pairs, sort_keys
from onnxmask_ops.native import simd
from onnxmask_ops.native.calls import Call, can_compress, raise_error
from onnxmask_ops.native.jit import Array, dispatch, jit
from onnxmask_ops.native.tasks import parallel
from onnxmask_ops.native.tensors import alloc_scratch

_MAX_HASHED_KEYS = 6 << 20  # beyond a fraction of this, a hash table misses the cache too often
_PREFETCH_DISTANCE = 32


@parallel
def _count_runs(call: Call, block: int, offsets: Array, keys: Array) -> None:
    current = keys[max(block * BLOCK_SIZE, 1) : (block + 1) * BLOCK_SIZE]
    previous, run_count = keys[max(block * BLOCK_SIZE, 1) - 1 :], int(block == 0)
    for i in range(len(current)):
        run_count += current[i] != previous[i]
    offsets[block + 1] = run_count


@parallel
def _list_runs(call: Call, block: int, groups: Entries, inverse: Array, offsets: Array, pairs: Pairs) -> None:
    """Write the key of each run, its start (temporarily, in `counts`), and the run index of each element."""
    keys, tags = pairs
    begin, first_group, group = block * BLOCK_SIZE, offsets[block], offsets[block + 1] - 1
    # Going backwards, the last store to a group is that of its first element, and no branch is needed.
    for i in range(min(begin + BLOCK_SIZE, len(keys)) - 1, begin - 1, -1):
        index, group_index = np.uint64(i), np.uint64(group)
        if len(inverse):
            simd.prefetch(inverse, tags[np.uint64(max(i - _PREFETCH_DISTANCE, 0))])
            inverse[tags[index]] = group
        if group >= first_group:
            groups.keys[group_index] = keys[index]
            if len(groups.first_indices):
                groups.first_indices[group_index] = tags[index]
            if len(groups.counts):
                groups.counts[group_index] = i
        group -= keys[index] != keys[np.uint64(max(i - 1, 0))]


@parallel
def _list_keys(call: Call, block: int, out: Array, offsets: Array, keys: Array) -> None:
    """Write the key of each run, when no other output is requested."""
    block_out, written = out[offsets[block] : offsets[block + 1]], int(block == 0)
    i, stop, like = max(block * BLOCK_SIZE, 1), min((block + 1) * BLOCK_SIZE, len(keys)), simd.zero_register(keys)
    if written:
        block_out[0] = keys[0]
    is_vectorized = can_compress(call)
    while is_vectorized and i + simd.count_lanes(like) <= stop and written + simd.count_lanes(like) <= len(block_out):
        run_starts = simd.movemask(simd.load(keys, i, like) != simd.load(keys, i - 1, like))
        simd.store(block_out, written, simd.compress(simd.load(keys, i, like), run_starts))
        i, written = i + simd.count_lanes(like), written + simd.popcount(run_starts)
    while written < len(block_out):
        block_out[np.uint64(written)] = keys[np.uint64(i)]
        i, written = i + 1, written + (keys[np.uint64(i)] != keys[np.uint64(i - 1)])


@jit
def _group_by_sorting(
    call: Call, keys: Keys, key_range: KeyRange, with_indices: bool, with_counts: bool, inverse: Array
) -> Entries:
    pairs = sort_keys(call, keys, key_range, with_indices or len(inverse) > 0)
    block_count = ceil_div(len(keys.data), BLOCK_SIZE)
    offsets = alloc_scratch(call, block_count + 1, np.int64)
    _count_runs(call, block_count, offsets, pairs.keys)
    offsets[0] = 0
    for block in range(block_count):
        offsets[block + 1] += offsets[block]
    count = offsets[block_count]
    counts = alloc_scratch(call, count * with_counts, np.uint32)
    if count < len(pairs.keys):
        groups = Entries(
            alloc_scratch(call, count, keys.data), alloc_scratch(call, count * with_indices, np.uint32), counts
        )
    else:
        groups = Entries(pairs.keys, pairs.tags[: count * with_indices], counts)
    if with_counts or len(pairs.tags):
        _list_runs(call, block_count, groups, inverse, offsets, pairs)
    elif count < len(pairs.keys):
        _list_keys(call, block_count, groups.keys, offsets, pairs.keys)
    if with_counts:
        for i in range(count - 1):
            counts[i] = counts[i + 1] - counts[i]
        counts[count - 1] = len(pairs.keys) - counts[count - 1]
    return groups


@parallel
def remap_ids(call: Call, block: int, ids: Array, mapping: Array, block_offsets: Array) -> None:
    """Replace one `block` of `ids` by `mapping[ids]`, as a task of `call`.

    Unless `block_offsets` is empty, the ids of each block are relative to its offset in `mapping`.
    """
    block_ids = ids[block * BLOCK_SIZE : (block + 1) * BLOCK_SIZE]
    table = mapping[block_offsets[block] if len(block_offsets) else 0 :]
    for i in range(len(block_ids)):
        block_ids[i] = table[np.uint64(block_ids[i])]


@parallel
def _permute_groups(call: Call, block: int, out: Entries, groups: Entries, new_indices: Array, bitmap: Array) -> None:
    for i in range(block * BLOCK_SIZE, min((block + 1) * BLOCK_SIZE, len(new_indices))):
        first_index = groups.first_indices[i]
        word = 2 * (first_index >> 6)
        new_indices[i] = new_index = bitmap[word + 1] + simd.popcount(bitmap[word] & ((1 << (first_index & 63)) - 1))
        out.first_indices[new_index] = first_index
        if len(out.counts):
            out.counts[new_index] = groups.counts[i]


@jit
def _order_by_first_occurrence(call: Call, groups: Entries, key_count: int) -> tuple[Entries, Array]:
    """Reorder `groups` by first occurrence, and also return the new index of each.

    A group's new index is the number of groups that occur before it.
    """
    bitmap = alloc_scratch(call, 2 * (key_count // 64 + 1), np.int64)  # pairs of a 64-bit mask and its rank
    for i in range(len(bitmap)):
        bitmap[i] = 0
    for first_index in groups.first_indices:
        bitmap[2 * (first_index >> 6)] |= 1 << (first_index & 63)
    for i in range(2, len(bitmap), 2):
        bitmap[i + 1] = bitmap[i - 1] + simd.popcount(bitmap[i - 2])
    new_indices = alloc_scratch(call, len(groups.first_indices), np.int64)
    out = Entries(
        groups.keys[:0],
        alloc_scratch(call, len(new_indices), np.uint32),
        alloc_scratch(call, len(groups.counts), np.uint32),
    )
    _permute_groups(call, ceil_div(len(new_indices), BLOCK_SIZE), out, groups, new_indices, bitmap)
    return out, new_indices


@jit
def _merge_entries(groups: Entries, entries: Entries, group_ids: Array) -> None:
    """Compute the first indices and the counts of `groups` from those of their `entries`."""
    for i in range(len(groups.first_indices)):
        groups.first_indices[i] = MAX_KEY_COUNT
    for i in range(len(groups.counts)):
        groups.counts[i] = 0
    for entry in range(len(group_ids)):
        if len(groups.first_indices):
            groups.first_indices[group_ids[entry]] = min(
                groups.first_indices[group_ids[entry]], entries.first_indices[entry]
            )
        if len(groups.counts):
            groups.counts[group_ids[entry]] += entries.counts[entry]


@parallel
def _find_first_occurrences(call: Call, block: int, first_indices: Array, pairs: Pairs) -> None:
    """Map each duplicate, in the runs that start in `block`, to the first index of its key."""
    (keys, tags), i = pairs, block * BLOCK_SIZE
    stop = min(i + BLOCK_SIZE, len(keys))
    while 0 < i < stop and keys[i] == keys[i - 1]:
        i += 1
    while i < stop:
        key, first_index = keys[np.uint64(i)], tags[np.uint64(i)]
        i += 1
        while i < len(keys) and keys[np.uint64(i)] == key:
            first_indices[tags[np.uint64(i)]] = first_index
            i += 1


@jit
def _group_in_input_order(call: Call, keys: Keys, key_range: KeyRange, with_counts: bool, inverse: Array) -> Entries:
    """Group `keys` in order of first occurrence.

    Sorting only finds the duplicates. The other steps run in input order, which avoids scattering every key back.
    """
    key_count = len(keys.data)
    pairs, group_ids = sort_keys(call, keys, key_range, True), alloc_scratch(call, key_count, np.uint32)
    for i in range(key_count):
        group_ids[i] = i
    _find_first_occurrences(call, ceil_div(key_count, BLOCK_SIZE), group_ids, pairs)
    first_indices = pairs.tags
    counts = alloc_scratch(call, key_count * with_counts, np.uint32)
    group_count = np.uint64(0)
    for i in range(len(counts)):
        counts[i] = 0
    for i in range(key_count):
        first_index = group_ids[i]
        first_indices[group_count] = i
        group_ids[i] = group_count if first_index == i else group_ids[first_index]
        group_count += np.uint64(first_index == i)
        if with_counts:
            counts[group_ids[i]] += 1
    copy_as_int64(call, ceil_div(len(inverse), BLOCK_SIZE), inverse, group_ids)
    return Entries(keys.data[:0], first_indices[:group_count], counts[:group_count])


@parallel
def copy_as_int64(call: Call, block: int, out: Array, source: Array) -> None:
    """Copy one `block` of `source` to the int64 output `out`, as a task of `call`."""
    write_as_int64(out, block * BLOCK_SIZE, source[block * BLOCK_SIZE : (block + 1) * BLOCK_SIZE], 0)
    simd.fence()


@jit
def _group_by_table(
    call: Call, keys: Keys, key_range: KeyRange, slot_count: int, is_sorted: bool, with_counts: bool, inverse: Array
) -> Entries:
    groups, table = group_dense_keys(call, keys, key_range, slot_count, with_counts)
    if not is_sorted:
        groups, new_indices = _order_by_first_occurrence(call, groups, len(keys.data))
        for slot in range(slot_count if len(inverse) else 0):
            table[slot] = new_indices[table[slot]]
    write_inverse(call, ceil_div(len(inverse), BLOCK_SIZE), inverse, table, keys, key_range)
    return groups


def _group_wide_keys(
    call: Call, keys: Keys, is_sorted: bool, with_indices: bool, with_counts: bool, inverse: Array
) -> Entries:
    key_count = len(keys.data)
    empty = alloc_scratch(call, 0, np.uint32)
    block_count = ceil_div(len(inverse), BLOCK_SIZE)
    # The first keys often show that no table can span them, which saves a pass over the rest.
    key_range, with_indices = (
        scan_key_range(call, Keys(keys.data[:CHUNK_SIZE], keys.sign, keys.infinity)),
        with_indices or not is_sorted,
    )
    is_scanned = key_count <= CHUNK_SIZE
    if not is_scanned and compute_table_size(keys, key_range):
        key_range, is_scanned = scan_key_range(call, keys), True
    slot_count = compute_table_size(keys, key_range)
    if slot_count:
        return _group_by_table(call, keys, key_range, slot_count, is_sorted, with_counts, inverse)

    entries, block_offsets, is_single_worker = Entries(keys.data[:0], empty, empty), inverse[:0], False
    if key_count > CHUNK_SIZE:
        # Sorting is fastest when only keys move, and slowest when the original order must be restored.
        divisor = 2
        if is_sorted:
            divisor = 3 if with_indices or block_count else 6
        entries, block_offsets, is_single_worker = aggregate_keys(
            call, keys, min(key_count, _MAX_HASHED_KEYS) // divisor, with_counts, inverse
        )
    if is_single_worker and not is_sorted:
        return entries
    is_aggregated = len(entries.keys) > 0
    remaining_keys = wrap_unsigned(entries.keys) if is_aggregated else keys
    if is_aggregated or not is_scanned:
        key_range = scan_key_range(call, remaining_keys)
    if not (is_aggregated or is_sorted):
        return _group_in_input_order(call, keys, key_range, with_counts, inverse)
    group_ids = (
        alloc_scratch(call, len(entries.keys) * (with_indices or with_counts or block_count > 0), np.int64)
        if is_aggregated
        else inverse
    )
    groups = _group_by_sorting(call, remaining_keys, key_range, with_indices, with_counts, group_ids)
    if is_aggregated:
        _merge_entries(groups, entries, group_ids)
        if not is_sorted:
            groups, new_indices = _order_by_first_occurrence(call, groups, key_count)
            remap_ids(call, ceil_div(len(group_ids), BLOCK_SIZE), group_ids, new_indices, block_offsets[:0])
        remap_ids(call, block_count, inverse, group_ids, block_offsets)
    return groups


def _group_narrow_keys(
    call: Call, keys: Keys, is_sorted: bool, with_indices: bool, with_counts: bool, inverse: Array
) -> Entries:
    """Group keys of one or two bytes. A table serves all but short inputs, which are widened to share compiled code."""
    key_range = scan_key_range(call, keys)
    slot_count = compute_table_size(keys, key_range)
    if slot_count:
        return _group_by_table(call, keys, key_range, slot_count, is_sorted, with_counts, inverse)
    narrow, wide = alloc_scratch(call, len(keys.data), keys.data), alloc_scratch(call, len(keys.data), np.uint32)
    encode_keys(narrow, keys, 0)
    for i in range(len(narrow)):
        wide[i] = narrow[i]
    groups = _group_by_width(call, wrap_unsigned(wide), is_sorted, with_indices, with_counts, inverse)
    for i in range(len(groups.keys)):
        narrow[i] = groups.keys[i]
    return Entries(narrow[: len(groups.keys)], groups.first_indices, groups.counts)


_group_by_width = dispatch(
    lambda call, keys, *_: _group_narrow_keys if keys[0].dtype.bitwidth <= 16 else _group_wide_keys
)


@jit
def group_keys(
    call: Call, keys: Keys, is_sorted: bool, with_indices: bool, with_counts: bool, inverse: Array
) -> Entries:
    """Return the distinct `keys`, in scratch memory of `call`.

    They are sorted if `is_sorted`. Otherwise they are in order of first occurrence, and only their indices are
    returned. `first_indices` is set if `with_indices` or not `is_sorted`, and `counts` if `with_counts`. `inverse` is
    filled unless it is empty.
    """
    if len(keys.data) > MAX_KEY_COUNT:
        raise_error(call, "Unique takes at most %d elements or slices, but got %d", MAX_KEY_COUNT, len(keys.data))
    if not len(keys.data):
        empty = alloc_scratch(call, 0, np.uint32)
        return Entries(keys.data, empty, empty)
    return _group_by_width(call, keys, is_sorted, with_indices, with_counts, inverse)
