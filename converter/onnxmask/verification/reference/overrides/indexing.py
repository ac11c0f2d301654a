"""Computes indexing by masks, masks of rows and -1 in Expand as PyTorch and NumPy do."""

from collections.abc import Sequence
from operator import ne
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxmask.analysis.dims import multiply_dims
from onnxmask.analysis.matching import get_producer
from onnxmask.analysis.value_info import Array, get_value_info
from onnxmask.graph.nodes import get_attribute, get_operator, get_present_inputs
from onnxmask.verification.reference.override_registry import ValueGetter
from onnxmask.verification.reference.overrides.evaluation import get_input_arrays


def _scatter_by_mask(node: ir.Node, x: Array, mask: Array, updates: Array) -> Array:
    if mask.shape[-1:] == (1,) and x.shape[mask.ndim - 1 : mask.ndim] != (1,):
        mask = mask[..., 0]
    tensor, _, values = get_present_inputs(node)
    if updates.size and (updates == updates.flat[0]).all():
        updates = updates.flat[0]
    elif get_value_info(values).shape == get_value_info(tensor).shape or not updates.size:
        updates = updates[mask] if updates.shape == x.shape else updates
    result = x.copy()
    result[mask] = x[mask] + updates if get_attribute(node, "reduction") == "add" else updates
    return result


def index_by_mask(node: ir.Node, get_value: ValueGetter, model: ir.Model) -> Any:
    """Compute a Gather or Scatter `node` of `model` whose indices are a mask. `get_value` reads its inputs."""
    if get_operator(node) not in ("Gather", "GatherND", "ScatterND"):
        return None
    x, indices, *updates = get_input_arrays(node, get_value)
    if indices.dtype not in (np.bool_, np.uint8):
        return None
    if updates:
        return _scatter_by_mask(node, x, indices != 0, *updates)
    leading_slices = [slice(None)] * (get_attribute(node, "axis", 0) % x.ndim)
    return x[*leading_slices, indices != 0]


def expand_keeping_sizes(node: ir.Node, get_value: ValueGetter, model: ir.Model) -> Any:
    """Compute an Expand `node` of `model` in which -1 keeps a size. `get_value` reads its inputs."""
    if get_operator(node) != "Expand" or -1 not in (get_value_info(get_present_inputs(node)[1]).symbolic_value or ()):
        return None
    x, shape = get_input_arrays(node, get_value)
    sizes = [x.shape[axis] if size == -1 else size for axis, size in enumerate(shape, -len(shape))]
    return np.broadcast_to(x, np.broadcast_shapes(x.shape, sizes)).copy()


def _can_broadcast(mask_shape: Sequence[Any], tensor_shape: Sequence[Any]) -> bool:
    """Apply NumPy's broadcasting rule. A symbolic dim is compatible with any size."""
    pairs = zip(reversed(mask_shape), reversed(tensor_shape), strict=False)
    return all(len({size for size in pair if isinstance(size, int)} - {1}) < 2 for pair in pairs)


def _is_declared_as_row_mask(mask: ir.Value, tensor: ir.Value) -> bool:
    mask_shape, tensor_shape = get_value_info(mask).shape, get_value_info(tensor).shape
    if not mask_shape or not tensor_shape:
        return False
    if any(mask_size == 1 != size for mask_size, size in zip(mask_shape, tensor_shape, strict=False)):
        return False
    trailing = tensor_shape[-len(mask_shape) :]
    are_declared = all(size != 1 if isinstance(size, int) else size.name for size in (*mask_shape, *trailing))
    names_match = mask_shape == tensor_shape[: len(mask_shape)] and all(map(ne, mask_shape, trailing))
    return (are_declared and names_match) or not _can_broadcast(mask_shape, tensor_shape)


def fill_masked_rows(node: ir.Node, get_value: ValueGetter, model: ir.Model) -> Any:
    """Compute x[rows] = scalar, only on inputs for which the Where `node` of `model` fails as it is written.

    `get_value` reads those inputs.
    """
    if get_operator(node) != "Where" or model.producer_name != "pytorch":
        return None
    rows, value, x = get_input_arrays(node, get_value)
    mask, _, tensor = get_present_inputs(node)
    if value.ndim or _can_broadcast(rows.shape, x.shape) or not _is_declared_as_row_mask(mask, tensor):
        return None
    result = x.copy()
    result[rows != 0] = value
    return result


def _writes_one_row_by_row_mask(node: ir.Node) -> bool:
    """Check for indices from a mask of rows that was expanded, and for updates that are cut from one row."""
    tensor, value, updates = get_present_inputs(node)
    for op_type in ("Transpose", "NonZero", "Expand", "Unsqueeze"):
        if (producer := get_producer(value, op_type)) is None:
            return False
        value = get_present_inputs(producer)[0]
    slice_node = get_producer(updates, "Slice")
    shape = get_value_info(tensor).shape
    mask_rank = get_value_info(value).rank
    if slice_node is None or shape is None or not mask_rank:
        return False
    return get_value_info(get_present_inputs(slice_node)[0]).shape == (multiply_dims(shape[mask_rank:]),) != (1,)


def scatter_repeated_row(node: ir.Node, get_value: ValueGetter, model: ir.Model) -> Any:
    """Compute x[rows] = row, only on inputs for which the ScatterND `node` of `model` has too few updates.

    `get_value` reads those inputs.
    """
    if get_operator(node) != "ScatterND" or model.producer_name != "pytorch" or "reduction" in node.attributes:
        return None
    x, indices, row = get_input_arrays(node, get_value)
    if indices.ndim != 2 or len(row) >= len(indices) or not _writes_one_row_by_row_mask(node):
        return None
    result = x.copy()
    result[*indices.T] = np.resize(row, len(indices))
    return result
