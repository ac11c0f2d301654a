"""Handlers for Slice, Split and Pad along a padded axis, or with arguments that depend on a count."""

import onnx_ir as ir

from onnxmask.analysis.axis_map import get_axis_map
from onnxmask.analysis.data_propagation import get_slices
from onnxmask.analysis.value_info import get_constant, get_dtype, get_rank, get_shape
from onnxmask.graph.dtypes import T
from onnxmask.graph.nodes import UnknownError, get_attribute, get_axis, get_inputs, get_optional_input
from onnxmask.passes.static_shapes.bounds import UNBOUNDED_REASON, fold_scalars, get_size_elements, stack_scalars
from onnxmask.passes.static_shapes.rows import ALL_ROWS, PaddedAxis, PaddedTensor, SizeElement, clamp_size
from onnxmask.passes.static_shapes.rowwise import pad_rowwise
from onnxmask.passes.static_shapes.state import PaddingState, register_handler
from onnxmask.rewriter.builder import Builder
from onnxmask.rules.patterns.fill_select import build_select

_MAX_STEP = 2**31  # a larger step selects the same rows, and could overflow


def _slice_prefix(state: PaddingState, x: PaddedTensor, axis: int, limit: int) -> PaddedTensor:
    """Build x[:limit] along `axis`."""
    builder, input_rows = state.builder, x.padded_axes[axis]
    all_rows, x = input_rows.untruncated, state.truncate_tensor(x, axis, limit)
    if limit <= all_rows.min_count:
        return x.treat_as_static([axis])
    if state.truncate_axis(all_rows, limit) is all_rows:
        return x
    count, capacity = (clamp_size(builder, size, limit) for size in (all_rows.count, all_rows.capacity))
    rows = state.intern_axis(("prefix", all_rows, limit), lambda: PaddedAxis.from_count(builder, count, capacity))
    if input_rows.row_limit < limit:
        rows = state.truncate_axis(rows, input_rows.row_limit)
    return PaddedTensor(x.value, {**x.padded_axes, axis: rows})


def _build_slice_capacity(
    builder: Builder, input_rows: PaddedAxis, start: SizeElement, end: SizeElement, step: int
) -> ir.Value:
    if step > 0 and isinstance(start.dim, int) and start.dim < 0:
        return clamp_size(builder, input_rows.capacity, -start.dim)
    if step < 0 or end.may_be_negative or (end.depends_on_count and end.rows is None):
        return input_rows.capacity
    return fold_scalars(builder, "Min", [input_rows.capacity, end.rows.capacity if end.rows else end.value])


def _slice_range(
    state: PaddingState, x: PaddedTensor, axis: int, start: SizeElement, end: SizeElement, step: int
) -> PaddedTensor:
    """Build x[start:end:step] along `axis`."""
    builder, input_rows = state.builder, state.get_rows(x, axis)

    def clamp_index(index: ir.Value, lowest: int) -> ir.Value:
        normalized = builder.Add(index, builder.Where(builder.Less(index, 0), input_rows.count, 0))
        return builder.Min(
            builder.Max(normalized, lowest), input_rows.count if step > 0 else builder.Sub(input_rows.count, 1)
        )

    first, stop = clamp_index(start.value, 0), clamp_index(end.value, 0 if step > 0 else -1)

    def build_axis() -> PaddedAxis:
        span = builder.Sub(stop, first) if step > 0 else builder.Sub(first, stop)
        count = builder.Div(builder.Add(builder.Max(span, 0), abs(step) - 1), abs(step))
        return PaddedAxis.from_count(builder, count, _build_slice_capacity(builder, input_rows, start, end, step))

    rows = state.intern_axis(("slice", input_rows, start.dim, end.dim, step), build_axis)
    return x.gather_rows(builder, axis, builder.Add(builder.Mul(rows.padded_indices, step), first), rows)


@register_handler("Slice")
def _pad_slice(state: PaddingState, node: ir.Node) -> list[PaddedTensor]:
    builder, x, axis_map = state.builder, state[get_inputs(node, 1)[0]], get_axis_map(node, state.opset)
    if state.count_dependent.isdisjoint(node.inputs[1:]) and all(
        axis_map.find_by_input(0, axis) for axis in x.padded_axes
    ):
        return pad_rowwise(state, node)
    (old, starts, ends), axes, steps = get_inputs(node, 3), list(get_slices(node)), get_optional_input(node, 4)
    strides = [1] * len(axes) if steps is None else get_constant(steps).tolist()
    for index, (axis, step) in enumerate(zip(axes, strides, strict=True)):
        start, end = get_size_elements(state, starts)[index], get_size_elements(state, ends)[index]
        is_prefix = (start.dim, step) == (0, 1)
        if axis not in x.padded_axes and not (start.depends_on_count or end.depends_on_count):
            vectors = (stack_scalars(builder, [element.value]) for element in (start, end))
            x = PaddedTensor(builder.Slice(x.value, *vectors, [axis], [step]), x.padded_axes)
        elif (
            is_prefix
            and axis in x.padded_axes
            and (end.dim == get_shape(old)[axis] or end.rows is x.padded_axes[axis].untruncated)
        ):
            continue
        elif is_prefix and axis in x.padded_axes and isinstance(end.dim, int) and end.dim >= 0:
            x = _slice_prefix(state, x, axis, min(end.dim, ALL_ROWS))
            if axes == list(x.padded_axes) == [axis]:
                state.rowwise_nodes[node] = min(end.dim, ALL_ROWS)
        else:
            x = _slice_range(state, x, axis, start, end, max(-_MAX_STEP, min(step, _MAX_STEP)))
    return [x]


@register_handler("Split")
def _pad_split(state: PaddingState, node: ir.Node) -> list[PaddedTensor]:
    builder, x, sizes = state.builder, state[get_inputs(node, 1)[0]], get_optional_input(node, 1)
    axis = get_axis(node, get_rank(x.value))
    if axis not in x.padded_axes and sizes not in state.count_dependent:
        return pad_rowwise(state, node)
    if len(node.outputs) == 1:
        return [x]
    if sizes is None and "split" not in node.attributes:
        raise UnknownError("it splits a data-dependent axis into equal lengths")
    sizes = sizes or builder.constant(get_attribute(node, "split"), T.INT64)
    outputs, start = [], builder.constant(0, T.INT64)
    for size in get_size_elements(state, sizes):
        length = size.value
        rows = size.rows or PaddedAxis.from_count(builder, length, state.get_rows(x, axis).capacity)
        rows = rows if size.depends_on_count else PaddedAxis.from_size(builder, length)
        outputs.append(x.gather_rows(builder, axis, builder.Add(rows.source_indices, start), rows))
        start = builder.Add(start, length)
    return outputs


def _build_extended_axis(
    state: PaddingState, input_rows: PaddedAxis, before: SizeElement, after: SizeElement
) -> PaddedAxis:
    """Return the axis that results from adding `before` and `after` rows around `input_rows`."""
    builder, count = state.builder, fold_scalars(state.builder, "Add", [input_rows.count, before.value, after.value])
    if before.dim == 0 and after.sub_operands:  # it may pad to a target length, by target - input length
        target_length, input_length = after.sub_operands
        if input_length.rows is input_rows or (input_rows.all_valid and input_length.dim == input_rows.size):
            if not target_length.depends_on_count:
                return PaddedAxis.from_size(builder, target_length.value)
            if target_length.rows is not None:
                return target_length.rows
    if any(element.depends_on_count and element.rows is None for element in (before, after)):
        raise UnknownError(UNBOUNDED_REASON)
    zero = builder.constant(0, T.INT64)
    added = [
        element.rows.capacity if element.rows else fold_scalars(builder, "Max", [element.value, zero])
        for element in (before, after)
    ]
    return PaddedAxis.from_count(builder, count, fold_scalars(builder, "Add", [input_rows.capacity, *added]))


@register_handler("Pad")
def _pad_constant_pad(state: PaddingState, node: ir.Node) -> list[PaddedTensor]:
    builder, x, axis_map = state.builder, state[get_inputs(node, 1)[0]], get_axis_map(node, state.opset)
    if state.count_dependent.isdisjoint(node.inputs[1:2]) and all(
        axis_map.find_by_input(0, axis) for axis in x.padded_axes
    ):
        return pad_rowwise(state, node)
    if get_attribute(node, "mode", "constant") != "constant":
        raise UnknownError("its mode is not 'constant', so it repeats rows of a selection")
    pads = get_size_elements(state, get_inputs(node, 2)[1])
    fill_value = get_optional_input(node, 2)
    axes = get_optional_input(node, 3)
    rank = get_rank(x.value)
    constant = (
        builder.reshape_to_scalar(state[fill_value].value) if fill_value else builder.make_zero(get_dtype(x.value))
    )
    for index, axis in enumerate(range(rank) if axes is None else get_constant(axes) % rank):
        before, after, input_rows = pads[index], pads[index + len(pads) // 2], state.get_rows(x, int(axis))
        if before.dim == after.dim == 0:
            continue
        if input_rows.all_valid and not (before.depends_on_count or after.depends_on_count):
            rows = PaddedAxis.from_size(
                builder, fold_scalars(builder, "Add", [input_rows.count, before.value, after.value])
            )
        else:
            rows = _build_extended_axis(state, input_rows, before, after)
        source_indices = builder.Sub(rows.source_indices, before.value)
        in_range = builder.And(builder.Greater(source_indices, -1), builder.Less(source_indices, input_rows.count))
        x = x.gather_rows(builder, int(axis), source_indices, rows)
        x = PaddedTensor(
            build_select(builder, builder.unsqueeze(in_range, range(1, rank - axis)), x.value, constant), x.padded_axes
        )
    return [x]
