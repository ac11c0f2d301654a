"""Handlers for TopK and NonMaxSuppression, which rank invalid rows last.

Padded rows keep the source's order, so ties are broken as in the source.
"""

import numpy as np
import onnx_ir as ir

from onnxmask.analysis import dims
from onnxmask.analysis.matching import get_producer, skip_no_ops
from onnxmask.analysis.value_info import get_dtype, get_rank, get_shape, get_value_info
from onnxmask.graph.dtypes import FLOAT_TYPES, T
from onnxmask.graph.nodes import (
    UnknownError,
    get_attribute,
    get_axis,
    get_inputs,
    get_optional_input,
    get_present_inputs,
)
from onnxmask.operators.common import masks
from onnxmask.operators.common.sort_keys import build_element_keys
from onnxmask.operators.fill import build_fill
from onnxmask.passes.static_shapes.bounds import fold_scalars, get_size_elements, stack_scalars
from onnxmask.passes.static_shapes.rows import ALL_ROWS, PaddedAxis, PaddedTensor, clamp_size, ensure_nonempty
from onnxmask.passes.static_shapes.rowwise import MIXES_ROWS_REASON, pad_rowwise
from onnxmask.passes.static_shapes.state import PaddingState, RowRequirement, register_handler
from onnxmask.rewriter.builder import BUILT_KEY, SLICE_END, Builder

PADDED_KEY = "onnxmask.padded"  # marks a NonMaxSuppression whose output is already padded
_BEYOND_FLOAT32 = 1e300
_LARGEST_ULP = 2.0**104  # the spacing of float32 values next to the lowest one


def _match_threshold(x: ir.Value, rows: PaddedAxis, largest: bool) -> ir.Value | None:
    """Return c if the valid rows of the vector `x` are those where x > c, or x < c if `largest` is false."""
    comparison = get_producer(rows.valid, "Greater" if largest else "Less")
    if comparison is None or skip_no_ops(get_present_inputs(comparison)[0]) is not skip_no_ops(x):
        return None
    threshold = get_present_inputs(comparison)[1]
    constant = get_value_info(threshold).array
    if constant is None or constant.size != 1 or constant.ndim > 1 or get_dtype(x) not in FLOAT_TYPES:
        return None
    return threshold if abs(float(constant.item())) < np.finfo(np.float16).max else None


def _build_sort_keys(builder: Builder, x: PaddedTensor, axis: int, largest: bool) -> ir.Value:
    """Build sort keys that order the valid rows as `x` does, and the invalid rows last.

    NaN is the greatest value, as in onnxruntime. The keys avoid the limits of their type.
    """
    dtype, invalid_sign = get_dtype(x.value), -1 if largest else 1
    threshold = _match_threshold(x.value, x.padded_axes[axis], largest)
    if threshold is not None:
        return builder.Where(x.padded_axes[axis].valid, x.value, threshold)
    if dtype.bitwidth == 64:
        ranks = build_element_keys(builder, builder.flatten(x.value), native=False)
        return PaddedTensor(builder.reshape(ranks, builder.shape(x.value)), x.padded_axes).fill_invalid_rows(
            builder, invalid_sign * ALL_ROWS, [axis]
        )
    keys = builder.cast(x.value, T.DOUBLE)
    if dtype in FLOAT_TYPES:
        low, high, nan = (builder.constant(factor * _BEYOND_FLOAT32, T.DOUBLE) for factor in (-1, 1, 2))
        keys = builder.Where(builder.IsNaN(keys), nan, builder.Min(builder.Max(keys, low), high))
    return PaddedTensor(keys, x.padded_axes).fill_invalid_rows(builder, invalid_sign * 3 * _BEYOND_FLOAT32, [axis])


def _build_top_k_axis(state: PaddingState, input_rows: PaddedAxis, k: ir.Value) -> PaddedAxis:
    """Return the output axis of a TopK. If `k` depends on a count, the capacity is its upper bound."""
    builder, (size,) = state.builder, get_size_elements(state, k)
    if not size.depends_on_count:
        return PaddedAxis.from_size(builder, size.value)
    if size.rows is input_rows:
        return state.pack_axis(input_rows)
    capacity = fold_scalars(builder, "Min", [input_rows.capacity, (size.rows or input_rows).capacity])
    return state.intern_axis(
        ("top_k", input_rows, size.dim), lambda: PaddedAxis.from_count(builder, size.value, capacity)
    )


@register_handler("TopK")
def _pad_top_k(state: PaddingState, node: ir.Node) -> list[PaddedTensor]:
    builder, (old, k) = state.builder, get_inputs(node, 2)
    x, axis, largest = state[old], get_axis(node, get_rank(old), -1), get_attribute(node, "largest", 1)
    if axis not in x.padded_axes and not get_size_elements(state, k)[0].depends_on_count:
        return pad_rowwise(state, node)
    if not get_attribute(node, "sorted", 1):
        raise UnknownError("it has sorted=0, so its order may change with the number of rows")
    input_rows = state.get_rows(x, axis)
    rows = _build_top_k_axis(state, input_rows, k)
    size, data = stack_scalars(builder, [rows.capacity]), x.value
    keys = _build_sort_keys(builder, x, axis, largest) if axis in x.padded_axes else data
    if rows.all_valid and state.branch_condition is not None:  # the If may guard against fewer than k rows
        keys, data = (masks.pad_axis(builder, value, axis, size) for value in (keys, data))
    if rows.size == 0:  # ONNX rejects a constant k of 0
        padded_indices = builder.cast(builder.Slice(keys, [0], [0], [axis]), T.INT64)
    else:
        padded_indices = builder.copy_node(node, [keys, size])[1]
    if rows.all_valid and state.branch_condition is not None:
        padded_indices = builder.Min(padded_indices, builder.Max(builder.Sub(input_rows.capacity, 1), 0))
    source_indices = (
        padded_indices
        if input_rows.all_valid
        else builder.Gather(_get_source_indices(builder, input_rows, rows), padded_indices)
    )
    padded_axes = x.treat_as_static([axis]).padded_axes if rows.all_valid else {**x.padded_axes, axis: rows}
    return [
        PaddedTensor(builder.GatherElements(data, padded_indices, axis=axis), padded_axes),
        PaddedTensor(source_indices, padded_axes),
    ]


def _get_source_indices(builder: Builder, input_rows: PaddedAxis, rows: PaddedAxis) -> ir.Value:
    return ensure_nonempty(builder, input_rows.source_indices, 0) if rows.all_valid else input_rows.source_indices


def _exclude_invalid_scores(
    builder: Builder, scores: PaddedTensor, threshold: ir.Value | None
) -> list[ir.Value | None]:
    """Return scores and a score threshold that no invalid row passes, so that suppression skips those rows."""
    if not scores.padded_axes:
        return [scores.value, threshold]
    if threshold is not None:
        return [scores.fill_invalid_rows(builder, -np.inf), threshold]
    minus_infinity = builder.constant([-np.inf], T.FLOAT)
    return [
        PaddedTensor(_raise_above_minus_infinity(builder, scores.value), scores.padded_axes).fill_invalid_rows(
            builder, -np.inf
        ),
        minus_infinity,
    ]


def _raise_above_minus_infinity(builder: Builder, scores: ir.Value) -> ir.Value:
    """Map -inf to the lowest float32, and keep the order of all scores.

    The consecutive floats from the lowest one up that occur in `scores` each move up by one ULP to make room.
    """
    lowest, ulp, infinity = (builder.constant(number, T.FLOAT) for number in (T.FLOAT.min, _LARGEST_ULP, np.inf))
    is_above = builder.Greater(scores, builder.constant(-np.inf, T.FLOAT))
    score_count = builder.gather_dim(builder.flatten(scores))
    offsets = builder.Div(builder.Sub(builder.Where(is_above, scores, infinity), lowest), ulp)
    offsets = builder.cast(builder.Min(offsets, builder.cast(score_count, T.FLOAT)), T.INT64)
    unused = build_fill(builder, builder.Add(score_count, [1]), builder.make_zero(T.FLOAT))
    indices = builder.flatten(offsets)
    used = builder.ScatterElements(
        unused, indices, build_fill(builder, builder.shape(indices), builder.constant(1, T.FLOAT))
    )
    must_move = builder.Less(offsets, builder.ArgMin(used, axis=0))
    return builder.Where(is_above, builder.Where(must_move, builder.Add(scores, ulp), scores), lowest)


def _compute_box_limit(state: PaddingState, node: ir.Node, boxes: ir.Value) -> int:
    """Return a constant limit on the boxes for each class that keeps every box that the consumers need."""
    max_boxes = get_optional_input(node, 2)
    requirement = state.required_rows.get(node.outputs[0], RowRequirement())
    size = get_shape(boxes)[1]
    if max_boxes is None:
        return 0
    (requested,) = get_size_elements(state, max_boxes)
    bounds = (ALL_ROWS, size, requested.rows.size if requested.rows else requested.dim)
    limit = max(0, min(bound for bound in bounds if isinstance(bound, int)))
    return limit if requirement.needs_count else min(limit, requirement.row_count)


def _build_limit_mask(builder: Builder, selected: ir.Value, limit: ir.Value) -> ir.Value:
    """Build a mask of the rows of `selected` that are among the first `limit` of their image and class."""
    groups = builder.Slice(selected, [0], [2], [1])
    earlier = builder.Sub(builder.make_axis_range(selected), builder.Max(limit, 0))
    differs = builder.Not(builder.Equal(groups, builder.Gather(groups, builder.Max(earlier, 0))))
    return builder.Or(builder.Less(earlier, 0), masks.reduce_any(builder, differs, [1]))


@register_handler("NonMaxSuppression")
def _pad_non_max_suppression(state: PaddingState, node: ir.Node) -> list[PaddedTensor]:
    builder, (boxes, scores) = state.builder, (state[value] for value in get_inputs(node, 2))
    if boxes.padded_axes.keys() - {1} or scores.padded_axes.keys() - {2}:
        raise UnknownError(MIXES_ROWS_REASON)
    input_rows = state.get_rows(boxes, 1)
    scores = scores.align_to(builder, 2, input_rows)
    max_boxes, iou_threshold, threshold = (
        value and state[value].value for value in (get_optional_input(node, i) for i in (2, 3, 4))
    )
    group_count = builder.Mul(builder.gather_dim(scores.value, 0), builder.gather_dim(scores.value, 1))
    limit = _compute_box_limit(state, node, boxes.value)
    masked_scores, threshold = _exclude_invalid_scores(builder, scores, threshold)
    inputs = [
        _expose_static_shape(builder, boxes.value),
        masked_scores and _expose_static_shape(builder, masked_scores),
    ]
    static_limit = builder.constant([SLICE_END if limit >= ALL_ROWS else limit], T.INT64)
    (selected,) = builder.copy_node(node, [*inputs, static_limit, iou_threshold, threshold])
    builder.nodes[-1].metadata_props[PADDED_KEY] = "1"
    del builder.nodes[-1].meta[BUILT_KEY]  # skip legalization: the source node's types are the only ones possible

    capacity = builder.Mul(group_count, clamp_size(builder, input_rows.capacity, max(limit, 1)))
    shape = stack_scalars(builder, [capacity, builder.constant(3, T.INT64)])
    padded = builder.Concat(selected, build_fill(builder, shape, builder.constant(-1, T.INT64)), axis=0)
    padded = builder.reshape(builder.Slice(padded, [0], stack_scalars(builder, [capacity])), shape)
    valid = builder.Greater(builder.Gather(padded, 0, axis=1), -1)
    if max_boxes is None or get_value_info(max_boxes).array is not None:
        rows = PaddedAxis(builder, valid, masks.count_true(builder, valid))
    else:
        rows = PaddedAxis(
            builder, builder.And(valid, _build_limit_mask(builder, padded, builder.reshape_to_scalar(max_boxes)))
        )
    columns = [builder.Max(builder.Slice(padded, [index], [index + 1], [1]), 0) for index in range(3)]
    if not input_rows.all_valid:
        columns[2] = builder.Gather(input_rows.source_indices, columns[2])
    return [PaddedTensor(builder.concat(*columns, axis=1), {0: rows})]


def _expose_static_shape(builder: Builder, x: ir.Value) -> ir.Value:
    """Reshape `x` to its own shape, if that is static, so that other tools' shape inference can see it."""
    if dims.get_static_size(get_shape(x)) and dims.is_static(get_shape(x)):
        return builder.Reshape(x, list(get_shape(x)))
    return x
