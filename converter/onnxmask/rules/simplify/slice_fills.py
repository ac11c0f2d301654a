"""The rule for x[:, a:b] = scalar, which exporters write as a ScatterND with one index for each element or row."""

import functools

import numpy as np
import onnx_ir as ir

from onnxmask.analysis.dim_aliasing import has_unproven_equality
from onnxmask.analysis.matching import get_producer, skip_no_ops
from onnxmask.analysis.selects import SELECT_OPS, match_select
from onnxmask.analysis.value_info import Array, get_rank, get_shape, get_value_info
from onnxmask.graph.dtypes import T
from onnxmask.graph.nodes import get_attribute, get_inputs, get_present_inputs
from onnxmask.rewriter.builder import SLICE_END, Builder
from onnxmask.rewriter.registry import Phase, RuleResult, rule
from onnxmask.rules.patterns.fill_select import build_select
from onnxmask.rules.patterns.index_grids import (
    IndexSet,
    SliceBounds,
    SlicedRange,
    get_slice_bounds,
    match_index_grid,
    read_stored_array,
    strip_reshapes,
)
from onnxmask.rules.simplify.masked_writes import get_uniform_value

_SLOW_MESSAGE = "it fills a slice through a list of indices, which is slower than a mask"
_MAX_INDEX_RUNS = 4  # each evenly spaced run of constant indices costs up to eight nodes


def _strip_transposes(value: ir.Value) -> tuple[ir.Value, list[int]]:
    """Return `base` and `perm` such that `value` is Transpose(base, perm)."""
    perm = list(range(get_rank(value)))
    while node := get_producer(value, "Transpose"):
        inner_perm = get_attribute(node, "perm", range(len(perm))[::-1])
        value, perm = get_present_inputs(node)[0], [inner_perm[axis] for axis in perm]
    return skip_no_ops(value), perm


def _is_axis_size(limit: ir.Value, x: ir.Value, axis: int) -> bool:
    """Decide whether the scalar `limit` equals x.shape[axis], even if two input dims with one name differ."""
    if get_value_info(limit).symbolic_value != (get_shape(x)[axis],):
        return False
    if gather := get_producer(limit, "Gather"):
        shape, index = get_inputs(gather, 2)
        shape_node = get_producer(shape, "Shape")
        if (
            shape_node
            and skip_no_ops(get_present_inputs(shape_node)[0]) is x
            and get_value_info(shape).shape == (get_rank(x),)
        ):
            return get_value_info(index).symbolic_value in ((axis,), (axis - get_rank(x),))
    return isinstance(get_shape(x)[axis], int) or not has_unproven_equality(limit, x)


def _resolve_bound(builder: Builder, bound: ir.Value | int, size: ir.Value) -> ir.Value:
    """Return a Slice's `bound` as an index from the front of an axis of `size`. It is not clamped."""
    if isinstance(bound, ir.Value) and (array := get_value_info(bound).array) is not None:
        bound = int(array.item())
    if isinstance(bound, int):
        return builder.Add(size, bound) if bound < 0 else builder.constant(bound, T.INT64)
    bound = builder.cast(bound, T.INT64)
    return builder.Where(builder.Less(bound, 0), builder.Add(size, bound), bound)


def _build_progression_mask(
    builder: Builder, positions: ir.Value, start: ir.Value, end: ir.Value, step: int
) -> ir.Value:
    """Return `positions` in range(start, end, step). A negative `start` counts as 0."""
    conditions = []
    if get_value_info(end).symbolic_value != (SLICE_END,):
        conditions.append(builder.Less(positions, end))
    if get_value_info(start).symbolic_value != (0,) or not conditions:
        conditions.append(builder.Not(builder.Less(positions, start)))
    if step > 1:
        array = get_value_info(start).array
        remainder = builder.Mod(builder.maximum(start, 0), step) if array is None else max(array.item(), 0) % step
        conditions.append(builder.Equal(builder.Mod(positions, step), remainder))
    return functools.reduce(builder.And, conditions)


def _split_progressions(indices: Array) -> list[range]:
    """Split sorted, distinct `indices` into evenly spaced runs that do not change sign."""
    runs: list[range] = []
    for remaining in (indices[indices < 0], indices[indices >= 0]):
        while len(remaining) and len(runs) <= _MAX_INDEX_RUNS:
            steps = np.diff(remaining)
            changes = np.flatnonzero(steps != steps[:1])
            length = changes[0] + 1 if len(changes) else len(remaining)
            runs.append(range(int(remaining[0]), int(remaining[length - 1]) + 1, int(steps[0]) if length > 1 else 1))
            remaining = remaining[length:]
    return runs


def _covers_axis(index_set: IndexSet, x: ir.Value, axis: int) -> bool:
    """Decide whether `index_set` contains every index of `axis` of `x`."""
    if isinstance(index_set, SlicedRange):
        return index_set.bounds is None and _is_axis_size(index_set.limit, x, axis)
    return len(index_set) == get_shape(x)[axis] and np.array_equal(index_set, np.arange(len(index_set)))


def _build_axis_mask(builder: Builder, index_set: IndexSet, x: ir.Value, axis: int) -> ir.Value | None:
    """Return a bool tensor of the rank of `x` that is true along `axis` at the indices of `index_set`."""
    size, positions = builder.gather_dim(x, axis), builder.make_axis_range(x, axis)
    if isinstance(index_set, SlicedRange):
        limit, bounds = index_set
        masks = [] if _is_axis_size(limit, x, axis) else [builder.Less(positions, limit)]
        if bounds is not None:
            start, end = (_resolve_bound(builder, bound, limit if masks else size) for bound in bounds[:2])
            masks.append(_build_progression_mask(builder, positions, start, end, bounds.step))
        mask = functools.reduce(builder.And, masks)
    else:
        runs = _split_progressions(index_set)
        if len(runs) > _MAX_INDEX_RUNS:
            return None
        masks = []
        for run in runs:
            start, end = _resolve_bound(builder, run.start, size), _resolve_bound(builder, run.stop or SLICE_END, size)
            masks.append(_build_progression_mask(builder, positions, start, end, run.step))
        mask = functools.reduce(builder.Or, masks)
    return builder.unsqueeze(mask, [other_axis for other_axis in range(get_rank(x)) if other_axis != axis])


def _is_same_bound(first: ir.Value, second: ir.Value) -> bool:
    if get_value_info(first).array is not None:
        return get_value_info(first).symbolic_value == get_value_info(second).symbolic_value
    return strip_reshapes(first) is strip_reshapes(second)


def _selects_slice(index_set: IndexSet, bounds: SliceBounds, x: ir.Value, axis: int) -> bool:
    """Decide whether `index_set` lists the indices that a Slice with `bounds` takes from `axis` of `x`."""
    if isinstance(index_set, SlicedRange):
        limit, range_bounds = index_set
        if range_bounds is None or range_bounds.step != bounds.step or not _is_axis_size(limit, x, axis):
            return False
        return _is_same_bound(range_bounds.start, bounds.start) and _is_same_bound(range_bounds.end, bounds.end)
    size, start, end = get_shape(x)[axis], get_value_info(bounds.start).array, get_value_info(bounds.end).array
    if not isinstance(size, int) or start is None or end is None:
        return False
    indices = range(size)[start.item() : end.item() : bounds.step]
    return len(indices) == len(index_set) and np.array_equal(index_set, indices)


def _match_nested_fill(node: ir.Node, index_set: IndexSet) -> tuple[ir.Value, ir.Value] | None:
    """Return `mask` and `value` of x[a:b] = masked_fill(x[a:b], mask, value), where `mask` is equal in every row.

    The dynamo exporter writes one ScatterND for each sliced axis, and this is what the inner one has become.
    """
    data, indices, updates = get_inputs(node, 3)
    (x, perm), (filled, updates_perm) = _strip_transposes(data), _strip_transposes(updates)
    inner = match_select(get_producer(filled, *SELECT_OPS))
    slice_node = inner and get_producer(inner.false_value, "Slice")
    if not (inner and slice_node) or updates_perm != perm or skip_no_ops(get_present_inputs(slice_node)[0]) is not x:
        return None
    axis, constant_indices = perm[0], read_stored_array(indices)
    if constant_indices is not None and not np.array_equal(constant_indices.ravel(), index_set):  # type: ignore[arg-type]
        return None  # the rows are written in another order
    bounds, mask_shape = get_slice_bounds(slice_node, axis), get_shape(inner.condition)
    is_per_row = get_shape(inner.true_value) == () and len(mask_shape) == len(perm) and mask_shape[axis] == 1
    is_plain_list = constant_indices is not None or isinstance(index_set, SlicedRange)
    if not (bounds and is_per_row and is_plain_list and _selects_slice(index_set, bounds, x, axis)):
        return None
    return inner.condition, inner.true_value


@rule(name="slice_fill", phase=Phase.SIMPLIFY, op_types=["ScatterND"], slow=_SLOW_MESSAGE)
def rewrite_slice_fill(node: ir.Node, builder: Builder) -> RuleResult:
    """Rewrite x[:, a:b] = scalar as masked_fill(x, a <= position < b, scalar)."""
    data, indices, updates = get_inputs(node, 3)
    if (
        get_attribute(node, "reduction", "none") != "none"
        or get_value_info(node.outputs[0]).foldable
        or not get_value_info(data).shape
    ):
        return None
    index_sets = match_index_grid(indices)
    if index_sets is None or len(index_sets) > get_rank(data):
        return None
    if all(not isinstance(index_set, SlicedRange) and len(index_set) == 1 for index_set in index_sets):
        return None  # one index: ScatterND copies `x` and one block, which is faster than Where
    x, perm = _strip_transposes(data)
    masks = []
    value = get_uniform_value(builder, updates)
    if value is None:
        nested_fill = _match_nested_fill(node, index_sets[0]) if len(index_sets) == 1 else None
        if nested_fill is None:
            return None
        masks, value = [nested_fill[0]], nested_fill[1]
    for axis, index_set in zip(perm, index_sets, strict=False):
        if not _covers_axis(index_set, x, axis):
            if (mask := _build_axis_mask(builder, index_set, x, axis)) is None:
                return None
            masks.append(mask)
    condition = functools.reduce(builder.And, masks) if masks else builder.constant(True, T.BOOL)
    return builder.transpose(build_select(builder, condition, value, x), perm)
