"""Unique over a flattened tensor."""

from typing import Any

import numpy as np

from onnxmask_ops.kernels.sizes import ceil_div
from onnxmask_ops.kernels.unique.groups import copy_as_int64, group_keys
from onnxmask_ops.kernels.unique.keys import BLOCK_SIZE, Entries, decode_keys, wrap_elements
from onnxmask_ops.native.calls import Call, get_attribute
from onnxmask_ops.native.jit import Array, jit
from onnxmask_ops.native.tasks import parallel
from onnxmask_ops.native.tensors import alloc_output_vector, is_output_requested, read_input
from onnxmask_ops.operators import UNIQUE

VALUES, INDEX, INVERSE, COUNTS = range(4)
SORTED = UNIQUE.get_attribute_index("sorted")


@jit
def write_index_and_counts(call: Call, groups: Entries, count: int) -> None:
    """Write the index and counts outputs of `call` from `groups`, which has `count` entries."""
    for index, values in ((INDEX, groups.first_indices), (COUNTS, groups.counts)):
        out = alloc_output_vector(call, index, count, np.int64)
        copy_as_int64(call, ceil_div(len(out), BLOCK_SIZE), out, values)


@parallel
def _gather_values(call: Call, block: int, out: Array, source: Array, positions: Array) -> None:
    target, block_positions = out[block * BLOCK_SIZE : (block + 1) * BLOCK_SIZE], positions[block * BLOCK_SIZE :]
    for i in range(len(target)):
        target[i] = source[block_positions[i]]


def unique(call: Call, element: Any) -> None:
    """Run Unique without an axis for `call`, on elements as wide as `element`."""
    keys = wrap_elements(call, read_input(call, 0, element).data)
    is_sorted = get_attribute(call, SORTED, np.int64)[0] != 0
    inverse = alloc_output_vector(call, INVERSE, len(keys.data), np.int64)
    groups = group_keys(
        call, keys, is_sorted, is_output_requested(call, INDEX), is_output_requested(call, COUNTS), inverse
    )
    count = len(groups.keys) if is_sorted else len(groups.first_indices)
    values = alloc_output_vector(call, VALUES, count, element)
    if is_sorted:
        decode_keys(values, groups.keys, keys)
    else:
        _gather_values(call, ceil_div(len(values), BLOCK_SIZE), values, keys.data, groups.first_indices)
    write_index_and_counts(call, groups, count)
