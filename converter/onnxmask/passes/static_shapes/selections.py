"""Handlers for the operators that introduce a data-dependent axis: NonZero, masked selection and Unique."""

import onnx_ir as ir

from onnxmask.analysis.matching import get_producer, skip_no_ops
from onnxmask.analysis.value_info import get_dtype, get_rank, get_shape, get_value_info
from onnxmask.graph.dtypes import T
from onnxmask.graph.nodes import UnknownError, get_attribute, get_axis, get_inputs, get_present_inputs
from onnxmask.graph.op_types import RESHAPE_OPS
from onnxmask.operators.common import masks
from onnxmask.operators.common.sort_keys import build_element_keys, build_slice_keys, rank_rows
from onnxmask.operators.unique import group_by_sorting
from onnxmask.passes.static_shapes.reshapes import flatten_leading_axes
from onnxmask.passes.static_shapes.routing import match_router
from onnxmask.passes.static_shapes.rows import PaddedAxis, PaddedTensor
from onnxmask.passes.static_shapes.state import PaddingState, register_handler
from onnxmask.rewriter.builder import SLICE_END
from onnxmask_ops.operators import MASKED_SELECT, NONZERO, UNIQUE

_INVALID_KEY_OFFSET = 4  # a valid sort key exceeds the length by at most 3, for the type's limits and NaN


def _find_mask_origin(mask: ir.Value) -> ir.Value:
    """Return the earliest value that has the same nonzero elements as `mask`, in the same order."""
    node = get_producer(mask, "Cast", *RESHAPE_OPS)
    if node is None or (
        node.op_type == "Cast" and T.BOOL not in (get_dtype(mask), get_value_info(node.inputs[0] or mask).dtype)
    ):
        return skip_no_ops(mask)
    return _find_mask_origin(get_present_inputs(node)[0])


def _flatten_tensor(state: PaddingState, x: PaddedTensor) -> PaddedTensor:
    if x.padded_axes:
        return flatten_leading_axes(state, x, get_rank(x.value))
    return PaddedTensor(state.builder.flatten(x.value))


def build_selection_axis(state: PaddingState, mask: ir.Value) -> PaddedAxis:
    """Return the axis that `mask` selects, with one padded row for each mask element. It is cached in `state`.

    If `mask` is itself padded, a row is valid only if its mask element is both valid and true.
    """
    builder, flat = state.builder, _flatten_tensor(state, state[mask])

    def build_axis() -> PaddedAxis:
        selected = masks.cast_to_bool(builder, flat.value)
        return PaddedAxis(builder, builder.And(flat.padded_axes[0].valid, selected) if flat.padded_axes else selected)

    return state.intern_axis(("selected", _find_mask_origin(mask), flat.padded_axes.get(0)), build_axis)


def _truncate_routed_tokens(state: PaddingState, mask: ir.Value, x: PaddedTensor, axis: int) -> PaddedTensor:
    """Reduce `axis` to one row for each token, if `mask` is a router's: an expert gets a token at most once."""
    router, rows = match_router(mask, state.opset), x.padded_axes[axis]
    if router is None or state[mask].padded_axes:
        return x
    builder = state.builder

    def build_axis() -> PaddedAxis:
        tokens = PaddedAxis.from_count(builder, rows.count, builder.Div(rows.capacity, router.experts_per_token))
        tokens.router = router
        return tokens

    return x.gather_first_rows(builder, axis, state.intern_axis(("routed", rows), build_axis))


@register_handler("NonZero", NONZERO.op_type)
def _pad_nonzero(state: PaddingState, node: ir.Node) -> list[PaddedTensor]:
    builder, (old,) = state.builder, get_inputs(node, 1)
    mask = state[old] if get_rank(old) else _flatten_tensor(state, state[old])
    rank, coordinates = get_rank(mask.value), []
    for axis in range(rank):
        indices = state.get_rows(mask, axis).source_indices
        if rank > 1:
            indices = builder.Expand(builder.unsqueeze(indices, range(1, rank - axis)), builder.shape(mask.value))
        coordinates.append(builder.unsqueeze(builder.flatten(indices), [0]))
    return [
        _truncate_routed_tokens(
            state, old, PaddedTensor(builder.concat(*coordinates), {1: build_selection_axis(state, old)}), 1
        )
    ]


def _align_to_mask(
    state: PaddingState, node: ir.Node, x: PaddedTensor, axis: int, mask: PaddedTensor, mask_axis: int
) -> PaddedTensor:
    """Align `axis` of `x` to `mask_axis` of `mask`, whose length may differ."""
    builder = state.builder
    if axis in x.padded_axes or mask_axis in mask.padded_axes:
        return x.align_to(builder, axis, state.get_rows(mask, mask_axis))
    if get_shape(x.value)[axis] == get_shape(mask.value)[mask_axis]:
        return PaddedTensor(masks.require_same_sizes(builder, x.value, mask.value, 1, mask_axis, axis), x.padded_axes)
    size, start = builder.shape(mask.value, mask_axis, mask_axis + 1), builder.constant([0], T.INT64)
    if node.op_type != "Compress" and state.branch_condition is None:
        excess = builder.Slice(mask.value, builder.shape(x.value, axis, axis + 1), [SLICE_END], [mask_axis])
        start = builder.add_runtime_check(start, excess, "the mask selects an element outside the tensor")
    return PaddedTensor(masks.pad_axis(builder, builder.Slice(x.value, start, size, [axis]), axis, size), x.padded_axes)


@register_handler(MASKED_SELECT.op_type)
def _pad_masked_select(state: PaddingState, node: ir.Node) -> list[PaddedTensor]:
    old, old_mask = get_inputs(node, 2)
    x, mask = state[old], state[old_mask]
    for axis in range(get_rank(old_mask)):
        x = _align_to_mask(state, node, x, axis, mask, axis)
    x = flatten_leading_axes(state, x, get_rank(old_mask))
    return [
        _truncate_routed_tokens(
            state, old_mask, PaddedTensor(x.value, {**x.padded_axes, 0: build_selection_axis(state, old_mask)}), 0
        )
    ]


@register_handler("Compress")
def _pad_compress(state: PaddingState, node: ir.Node) -> list[PaddedTensor]:
    """Pad a Compress, which ignores the elements of its condition beyond the input's length."""
    builder, (old, old_mask) = state.builder, get_inputs(node, 2)
    x = state[old] if "axis" in node.attributes else _flatten_tensor(state, state[old])
    axis, mask, rows = get_axis(node, get_rank(x.value)), state[old_mask], build_selection_axis(state, old_mask)
    input_rows, mask_rows = state.get_rows(x, axis), state.get_rows(mask, 0)
    if input_rows is not mask_rows:
        in_range = builder.And(rows.valid, builder.Less(mask_rows.source_indices, input_rows.count))
        rows = state.intern_axis(("in_range", rows, input_rows), lambda: PaddedAxis(builder, in_range))
    x = _align_to_mask(state, node, x, axis, mask, 0)
    return [PaddedTensor(x.value, {**x.padded_axes, axis: rows})]


@register_handler("Unique", UNIQUE.op_type)
def _pad_unique(state: PaddingState, node: ir.Node) -> list[PaddedTensor]:
    """Sort the invalid rows last, as a group of their own, and exclude that group from the count."""
    builder, x = state.builder, state[get_inputs(node, 1)[0]]
    by_slices = "axis" in node.attributes and get_rank(x.value) > 1
    x, axis = (x, get_axis(node, get_rank(x.value))) if by_slices else (_flatten_tensor(state, x), 0)
    if x.padded_axes.keys() - {axis}:
        raise UnknownError("it compares slices whose own size depends on the data")
    input_rows = state.pack_axis(state.get_rows(x, axis))
    x = x.align_to(builder, axis, input_rows)
    if by_slices:
        keys = build_slice_keys(builder, x.value, axis, native=False)
        width = get_shape(keys)[1]
        ranks = rank_rows(builder, keys, width if isinstance(width, int) else None)
    else:
        ranks = build_element_keys(builder, x.value, native=False)
    if x.padded_axes:
        ranks = builder.Where(input_rows.valid, ranks, builder.Add(input_rows.capacity, _INVALID_KEY_OFFSET))
    index, inverse, counts, group_count = group_by_sorting(builder, ranks, bool(get_attribute(node, "sorted", 1)))
    if x.padded_axes:
        group_count = builder.Sub(
            group_count, builder.cast(builder.Less(input_rows.count, input_rows.capacity), T.INT64)
        )
    rows = PaddedAxis.from_count(builder, group_count, input_rows.capacity)
    values = PaddedTensor(masks.gather_padded(builder, x.value, index, axis), {axis: rows})
    other_outputs = [
        PaddedTensor(index, {0: rows}),
        PaddedTensor(inverse, {0: input_rows} if x.padded_axes else {}),
        PaddedTensor(counts, {0: rows}),
    ]
    return [values, *other_outputs]
