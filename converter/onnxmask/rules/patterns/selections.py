"""Patterns for indices that list the true elements of a mask, and for the values that they select."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxmask.analysis.data_propagation import get_slices, get_true_count
from onnxmask.analysis.dims import Dim
from onnxmask.analysis.matching import get_producer, is_no_op, skip_no_ops
from onnxmask.analysis.value_info import get_rank, get_shape, get_value_info
from onnxmask.graph.dtypes import T
from onnxmask.graph.nodes import UnknownError, get_attribute, get_operator, get_present_inputs
from onnxmask.graph.op_types import RESHAPE_OPS
from onnxmask_ops.operators import MASKED_SELECT, NONZERO

NONZERO_OPS = ("NonZero", NONZERO.op_type)
READ_OPS = ("GatherND", "Gather", "Compress", MASKED_SELECT.op_type)


class _Column(NamedTuple):
    """One coordinate of a tensor of indices."""

    mask: ir.Value | None  # None if the coordinate is 0, 1, 2, ...
    coordinate: int
    size: Dim
    axis: int  # the axis along which the coordinate varies, as a negative index


class MaskSelection(NamedTuple):
    """The indices of x[:, ..., mask]."""

    mask: ir.Value  # the input of NonZero, which need not be bool
    first_axis: int  # the first axis that the mask indexes; earlier axes are selected in full
    indices: ir.Value


class MaskedRead(NamedTuple):
    """The operands of x[mask]."""

    x: ir.Value
    mask: ir.Value


def _get_varying_axes(value: ir.Value) -> list[int]:
    """Return the axes of `value` whose dim is not 1, as negative indices."""
    shape = get_shape(value)
    return [axis - len(shape) for axis, dim in enumerate(shape) if dim != 1]


def _match_nonzero(value: ir.Value) -> tuple[ir.Value, int] | None:
    """Match `value` as NonZero(mask) or its transpose. Return the mask and the axis that holds the coordinates."""
    transpose = get_producer(value, "Transpose")
    if transpose is not None:
        nonzero = _match_nonzero(get_present_inputs(transpose)[0])
        return nonzero and (nonzero[0], nonzero[1] ^ (list(get_attribute(transpose, "perm", [1, 0])) == [1, 0]))
    node = get_producer(value, *NONZERO_OPS)
    return (
        (skip_no_ops(get_present_inputs(node)[0]), 0)
        if node and get_value_info(get_present_inputs(node)[0]).shape
        else None
    )


def _get_selected_coordinates(node: ir.Node, value: ir.Value, axis: int, rank: int) -> list[int] | None:
    """Return the coordinates that a Slice, Split or Gather `node` takes from NonZero's result into `value`.

    `axis` is the axis that holds the coordinates, and `rank` is the rank of the mask.
    """
    if node.op_type == "Slice":
        slices = get_slices(node)
        return list(range(rank)[slices[axis] or slice(0)]) if list(slices) == [axis] else None
    if get_attribute(node, "axis", 0) % 2 != axis:
        return None
    if node.op_type == "Split":
        has_unit_outputs = all(get_shape(output)[axis] == 1 for output in node.outputs)
        return [node.outputs.index(value)] if has_unit_outputs else None
    array = get_value_info(get_present_inputs(node)[1]).array
    return (
        None
        if array is None or array.ndim > 1
        else [int(index) % rank for index in array.flat if -rank <= index < rank]
    )


def _match_column(value: ir.Value) -> _Column | None:
    """Match `value` as one coordinate of NonZero's result, or as 0, 1, 2, ..., through any reshapes."""
    value, nonzero = skip_no_ops(value), _match_nonzero(value)
    node, array = value.producer(), get_value_info(value).array
    if nonzero is not None:
        return (
            _Column(nonzero[0], 0, get_true_count(nonzero[0]), -1 - nonzero[1]) if get_rank(nonzero[0]) == 1 else None
        )
    if array is not None:
        is_arange = len(_get_varying_axes(value)) == 1 and np.array_equal(array.ravel(), np.arange(array.size))
        return _Column(None, 0, array.size, _get_varying_axes(value)[0]) if is_arange else None
    if node is None or node.domain or not get_present_inputs(node):
        return None
    inputs = get_present_inputs(node)
    if node.op_type == "Range":
        is_arange = (get_value_info(inputs[0]).symbolic_value, get_value_info(inputs[2]).symbolic_value) == ((0,), (1,))
        return _Column(None, 0, get_shape(value)[0], -1) if is_arange else None
    if node.op_type in ("Slice", "Split", "Gather"):
        nonzero = _match_nonzero(inputs[0])
        coordinates = nonzero and _get_selected_coordinates(node, value, nonzero[1], get_rank(nonzero[0]))
        if nonzero and coordinates and len(coordinates) == len(_get_varying_axes(value)) == 1:
            return _Column(nonzero[0], coordinates[0], get_true_count(nonzero[0]), _get_varying_axes(value)[0])
    elif node.op_type == "Expand":
        column = _match_column(inputs[0])
        return column if column and get_shape(value)[column.axis] == column.size else None
    elif node.op_type in RESHAPE_OPS or node.op_type == "Transpose":
        column, input_axes, output_axes = (
            _match_column(inputs[0]),
            _get_varying_axes(inputs[0]),
            _get_varying_axes(value),
        )
        preserves_dims = [get_shape(inputs[0])[axis] for axis in input_axes] == [
            get_shape(value)[axis] for axis in output_axes
        ]
        if (
            column
            and preserves_dims
            and column.axis in input_axes
            and (node.op_type != "Transpose" or len(input_axes) == 1)
        ):
            return column._replace(axis=output_axes[input_axes.index(column.axis)])
    return None


def _match_columns(indices: ir.Value) -> list[_Column | None]:
    """Match each coordinate along the last axis of the `indices` of a GatherND or ScatterND."""
    nonzero, concat = _match_nonzero(indices), get_producer(indices, "Concat")
    if nonzero is not None and nonzero[1] == 1:
        return [_Column(nonzero[0], axis, get_true_count(nonzero[0]), -2) for axis in range(get_rank(nonzero[0]))]
    if concat is not None and get_attribute(concat, "axis") in (-1, get_rank(indices) - 1):
        return [column for operand in get_present_inputs(concat) for column in _match_columns(operand)]
    return [_match_column(indices) if get_shape(indices)[-1:] == (1,) else None]


def match_mask_selection(indices: ir.Value, x: ir.Value) -> MaskSelection | None:
    """Match the `indices` of a GatherND or ScatterND on `x` as the selection x[:, ..., mask]."""
    try:
        matches = _match_columns(indices)
        columns, shape = [column for column in matches if column is not None], get_shape(x)
        grid = get_shape(indices)[:-1]
    except UnknownError:
        return None
    mask = columns[-1].mask if len(columns) == len(matches) <= len(shape) else None
    if mask is None or (first_axis := len(columns) - get_rank(mask)) < 0:
        return None
    count = get_true_count(mask)
    expected = [_Column(None, 0, shape[axis], axis - first_axis - 2) for axis in range(first_axis)]
    expected += [_Column(mask, axis, count, -2) for axis in range(get_rank(mask))]
    return (
        MaskSelection(mask, first_axis, indices)
        if columns == expected and grid == (*shape[:first_axis], count)
        else None
    )


def get_leading_ranges(selection: MaskSelection) -> list[ir.Value]:
    """Return the vectors 0, 1, 2, ... with which `selection` indexes the axes before its mask."""
    ranges = []
    for column in _flatten_concat(selection.indices)[: selection.first_axis]:
        while (node := get_producer(column, "Expand", "Transpose", *RESHAPE_OPS)) is not None:
            column = get_present_inputs(node)[0]
        ranges.append(column)
    return ranges


def _flatten_concat(indices: ir.Value) -> list[ir.Value]:
    """Return the operands of the nested Concat nodes that produce `indices`."""
    concat = get_producer(indices, "Concat")
    return (
        [column for operand in get_present_inputs(concat) for column in _flatten_concat(operand)]
        if concat
        else [indices]
    )


def match_masked_read(value: ir.Value) -> MaskedRead | None:
    """Match `value` as x[mask], computed by GatherND, Gather, Compress or MaskedSelect."""
    node = get_producer(value, *READ_OPS)
    if node is None or len(get_present_inputs(node)) != 2 or get_attribute(node, "batch_dims"):
        return None
    x, index = get_present_inputs(node)
    if not get_value_info(x).shape or not get_value_info(index).shape:
        return None
    if node.op_type == "GatherND":
        selection = match_mask_selection(index, x)
        return MaskedRead(x, selection.mask) if selection and selection.first_axis == 0 else None
    if node.op_type == MASKED_SELECT.op_type:
        return MaskedRead(x, skip_no_ops(index))
    default_axis = 0 if node.op_type == "Gather" or get_rank(x) == 1 else None
    if get_attribute(node, "axis", default_axis) not in (0, -get_rank(x)):
        return None
    if node.op_type == "Compress":
        return MaskedRead(x, skip_no_ops(index)) if get_shape(index) == get_shape(x)[:1] else None
    try:
        column = _match_column(index) if get_rank(index) == 1 else None
    except UnknownError:
        return None
    return MaskedRead(x, column.mask) if column and column.mask is not None and get_rank(column.mask) == 1 else None


def is_same_mask(a: ir.Value, b: ir.Value) -> bool:
    """Return whether `a` and `b` are the same value, ignoring no-ops and casts to bool."""

    def strip_bool_casts(mask: ir.Value) -> ir.Value:
        cast = get_producer(mask, "Cast")
        return (
            strip_bool_casts(get_present_inputs(cast)[0])
            if cast and get_value_info(mask).dtype == T.BOOL
            else skip_no_ops(mask)
        )

    return strip_bool_casts(a) is strip_bool_casts(b)


def find_data_dependent_origin(value: ir.Value) -> ir.Value:
    """Return the first value with a data-dependent shape on the path to `value`, a masked read or its indices."""
    while (node := skip_no_ops(value).producer()) is not None:
        is_indexed_read = get_operator(node) in ("Gather", "GatherND") and match_masked_read(value) is not None
        if not (is_indexed_read or is_index_rearrangement(node)):
            break
        # In a Concat, the coordinates of the mask come last. In a read, the indices are input 1.
        value = get_present_inputs(node)[-1 if node.op_type == "Concat" else is_indexed_read]
    return skip_no_ops(value)


def is_index_rearrangement(node: ir.Node) -> bool:
    """Return whether `node` is a no-op, or only rearranges int64 values such as NonZero's result."""
    is_rearrangement = node.op_type in (*RESHAPE_OPS, "Transpose", "Slice", "Split", "Gather", "Concat", "Expand")
    rearranges_indices = (
        is_rearrangement
        and not node.domain
        and bool(get_present_inputs(node))
        and get_value_info(node.outputs[0]).dtype == T.INT64
    )
    return is_no_op(node) or (rearranges_indices and match_masked_read(node.outputs[0]) is None)
