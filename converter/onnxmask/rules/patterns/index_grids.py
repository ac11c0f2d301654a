"""Patterns for ScatterND indices that are a Cartesian product of per-axis index sets, as exported for a slice."""

import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxmask.analysis.dim_aliasing import has_unproven_equality
from onnxmask.analysis.matching import get_axes, get_producer, skip_no_ops
from onnxmask.analysis.value_info import Array, get_rank, get_shape, get_value_info
from onnxmask.graph.dtypes import T
from onnxmask.graph.nodes import get_attribute, get_optional_input, get_present_inputs
from onnxmask.graph.op_types import RESHAPE_OPS

_MAX_READ_SIZE = 1 << 22  # elements of a stored tensor


class SliceBounds(NamedTuple):
    """The `starts` and `ends` inputs of a Slice of one axis, and its positive step."""

    start: ir.Value
    end: ir.Value
    step: int


class SlicedRange(NamedTuple):
    """Range(0, limit, 1), or a Slice of it."""

    limit: ir.Value
    bounds: SliceBounds | None


type IndexSet = Array | SlicedRange  # an array holds sorted, distinct constants


def read_stored_array(value: ir.Value) -> Array | None:
    """Return the elements of `value` if it is a constant, even one that is too large for `ValueInfo` to hold."""
    if not get_value_info(value).foldable or get_value_info(value).array is not None:
        return get_value_info(value).array
    value = skip_no_ops(value)
    node = get_producer(value, "Constant")
    tensor = get_attribute(node, "value") if node else value.const_value
    return None if tensor is None or tensor.size > _MAX_READ_SIZE else np.asarray(tensor.numpy())


def get_slice_bounds(node: ir.Node, axis: int) -> SliceBounds | None:
    """Return the bounds of the Slice `node`, if it slices only `axis` and has a constant positive step."""
    if len(get_present_inputs(node)) < 3:
        return None
    x, start, end = get_present_inputs(node)[:3]
    axes, steps = (
        (default,) if (value := get_optional_input(node, index)) is None else get_value_info(value).symbolic_value
        for index, default in ((3, 0), (4, 1))
    )
    if get_shape(start) != (1,) or axes not in ((axis,), (axis - get_rank(x),)) or not steps:
        return None
    return SliceBounds(start, end, steps[0]) if isinstance(steps[0], int) and steps[0] > 0 else None


def strip_reshapes(value: ir.Value) -> ir.Value:
    """Return the value that `value` is a reshape of, through any number of reshapes and no-ops."""
    while node := get_producer(value, *RESHAPE_OPS):
        value = get_present_inputs(node)[0]
    return skip_no_ops(value)


class GridColumn(NamedTuple):
    """One coordinate of ScatterND's indices."""

    value: ir.Value  # before it is broadcast to the grid
    varying_axes: list[int]  # the axes of the grid where its dim is not 1, counted from the end
    grid_shape: ir.Value | None  # the `shape` input of the Expand that broadcasts it


def split_columns(indices: ir.Value) -> list[GridColumn] | None:
    """Split `indices` into its coordinates. The grid is the shape of `indices` without the last axis."""
    concat = get_producer(indices, "Concat")
    is_last_axis_concat = concat is not None and get_attribute(concat, "axis") in (-1, get_rank(indices) - 1)
    columns = []
    for column in get_present_inputs(concat) if concat and is_last_axis_concat else [indices]:
        if get_shape(column)[-1:] != (1,):
            return None
        shape, grid_shape = get_shape(column)[:-1], None
        unsqueeze = get_producer(column, "Unsqueeze")
        if unsqueeze and get_axes(unsqueeze) in ([-1], [len(shape)]):
            column = get_present_inputs(unsqueeze)[0]
            if expand := get_producer(column, "Expand"):
                column, grid_shape = get_present_inputs(expand)
                shape = get_shape(column)
        columns.append(
            GridColumn(column, [axis - len(shape) for axis, dim in enumerate(shape) if dim != 1], grid_shape)
        )
    return columns


def _match_index_set(value: ir.Value) -> IndexSet | None:
    """Match `value` as constant indices, or as Range(0, limit, 1) with an optional Slice."""
    value = strip_reshapes(value)
    if (array := read_stored_array(value)) is not None:
        return np.unique(array)
    bounds = None
    if slice_node := get_producer(value, "Slice"):
        value, bounds = get_present_inputs(slice_node)[0], get_slice_bounds(slice_node, 0)
    range_node = get_producer(value, "Range")
    if range_node is None or (slice_node and bounds is None):
        return None
    start, limit, step = get_present_inputs(range_node)
    is_arange = get_value_info(start).symbolic_value == (0,) and get_value_info(step).symbolic_value == (1,)
    return SlicedRange(limit, bounds) if is_arange else None


def _is_broadcast_of(value: ir.Value, operands: set[ir.Value]) -> bool:
    """Return whether `value` is a sum of `operands`, which the legacy exporter builds to get their broadcast shape."""
    add = get_producer(value, "Add")
    return skip_no_ops(value) in operands or (
        add is not None and all(_is_broadcast_of(operand, operands) for operand in get_present_inputs(add))
    )


def _spans_grid(columns: list[GridColumn], indices: ir.Value) -> bool:
    """Decide whether each axis of the grid has the length of exactly one column, or else a length of 1."""
    grid = get_shape(indices)[:-1]
    axes = [axis for column in columns for axis in column.varying_axes]
    if sorted(axes) != [axis - len(grid) for axis, dim in enumerate(grid) if dim != 1]:
        return False
    operands = {skip_no_ops(column.value) for column in columns}
    for value, varying_axes, grid_shape in columns:
        if len(varying_axes) > 1:
            return False
        if grid_shape is not None and any(get_shape(value)[axis] != grid[axis] for axis in varying_axes):
            return False
        if grid_shape is not None and has_unproven_equality(indices):
            shape_node = get_producer(grid_shape, "Shape")
            if not (
                shape_node
                and not shape_node.attributes
                and _is_broadcast_of(get_present_inputs(shape_node)[0], operands)
            ):
                return False
    return True


def _split_constant_grid(indices: Array) -> list[IndexSet] | None:
    """Return the index set of each axis, if the constant `indices` lists their Cartesian product exactly once."""
    rows = indices.reshape(-1, indices.shape[-1])
    index_sets, ranks = zip(*(np.unique(column, return_inverse=True) for column in rows.T), strict=True)
    lengths = [len(index_set) for index_set in index_sets]
    if math.prod(lengths) != len(rows):
        return None
    return list(index_sets) if np.bincount(np.ravel_multi_index(ranks, lengths)).max() == 1 else None


def match_index_grid(indices: ir.Value) -> list[IndexSet] | None:
    """Return the index set of each leading axis, if `indices` lists their Cartesian product."""
    if get_value_info(indices).dtype != T.INT64 or not get_value_info(indices).shape or 0 in get_shape(indices):
        return None
    if (array := read_stored_array(indices)) is not None:
        return _split_constant_grid(array)
    columns = split_columns(indices)
    if columns is None or not _spans_grid(columns, indices):
        return None
    index_sets = [index_set for column in columns if (index_set := _match_index_set(column.value)) is not None]
    return index_sets if len(index_sets) == len(columns) else None
