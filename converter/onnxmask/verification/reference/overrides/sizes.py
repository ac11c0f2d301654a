"""Computes with sizes as PyTorch does: they may have any integer type, and a computed dim of 0 means 0."""

import math
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxmask.analysis import dims
from onnxmask.analysis.selection_sizes import list_selection_sizes
from onnxmask.analysis.value_info import Array, get_value_info
from onnxmask.graph.dtypes import T
from onnxmask.graph.nodes import get_attribute, get_operator, get_present_inputs, get_subgraphs
from onnxmask.verification.reference.override_registry import ValueGetter
from onnxmask.verification.reference.overrides.evaluation import evaluate_node, get_input_arrays

_NARROW_TYPES = (T.INT8, T.INT16, T.INT32, T.UINT8, T.UINT16, T.UINT32)
_FIRST_SIZE_INPUT = {"Concat": 0, "Range": 0, "Slice": 1}  # the inputs from this index on must have one type


def widen_sizes(node: ir.Node, get_value: ValueGetter, model: ir.Model) -> Any:
    """Compute a `node` of `model` with its narrow integer sizes cast to int64. `get_value` reads its inputs."""
    dtypes = [value and get_value_info(value).dtype for value in node.inputs]
    narrow_indices = [index for index, dtype in enumerate(dtypes) if dtype in _NARROW_TYPES]
    if not narrow_indices or get_subgraphs(node) or not onnx.defs.has(get_operator(node)):
        return None
    if (first := _FIRST_SIZE_INPUT.get(node.op_type)) is not None:
        indices = [index for index in narrow_indices if index >= first and T.INT64 in dtypes[first:]]
    else:
        formals = onnx.defs.get_schema(node.op_type).inputs
        int64_only = [index for index, formal in enumerate(formals) if set(formal.types) == {"tensor(int64)"}]
        indices = [index for index in narrow_indices if index in int64_only]
    if not indices:
        return None
    arrays = get_input_arrays(node, get_value)
    return evaluate_node(node, [x.astype(np.int64) if index in indices else x for index, x in enumerate(arrays)], model)


def _can_reshape(x: Array, shape: list[int]) -> bool:
    """Decide whether `x` fits `shape` when each 0 in it copies a dim of `x`."""
    try:
        x.reshape([size or x.shape[axis] for axis, size in enumerate(shape)])
    except (IndexError, ValueError):
        return False
    return True


def reshape_empty_selection(node: ir.Node, get_value: ValueGetter, model: ir.Model) -> Any:
    """Compute a Reshape `node` of `model` that fails because a selection is empty, with that dim at 0.

    `get_value` reads its inputs.
    """
    if get_operator(node) != "Reshape" or get_attribute(node, "allowzero"):
        return None
    (x, shape), (data, shape_value) = get_input_arrays(node, get_value), get_present_inputs(node)
    target, input_dims = get_value_info(shape_value).symbolic_value, get_value_info(data).shape
    if x.size or not target or input_dims is None or _can_reshape(x, shape.tolist()):
        return None
    # Exactly one selection must be empty. An empty graph input is not a fault of the model.
    empty_dims = [dim for dim, size in zip(input_dims, x.shape, strict=True) if size == 0]
    counts = list_selection_sizes(empty_dims, data)
    if len(counts) != 1 or not all(dims.zero_implies_empty(counts[0], (dim,)) for dim in empty_dims):
        return None
    sizes = [x.shape[axis] if target[axis] == 0 else int(size) for axis, size in enumerate(shape)]
    target = tuple(input_dims[axis] if dim == 0 else dim for axis, dim in enumerate(target))
    if counts[0] not in list_selection_sizes(target, data) or (-1 in sizes and (None in target or -1 not in target)):
        return None
    if -1 in sizes:  # it has the value that it would have for any other count
        factor, symbols = dims.factorize_dims(input_dims)
        divisor, canceled = dims.factorize_dims(dim for dim in target if dim is not None and dim != -1)
        actual_sizes = dict(zip(input_dims, x.shape, strict=True))
        if canceled - symbols or (symbols - canceled).keys() - actual_sizes.keys():
            return None
        sizes[sizes.index(-1)] = (
            factor * math.prod(actual_sizes[dim] for dim in (symbols - canceled).elements()) // divisor
        )
    return x.reshape(sizes)
