"""Handlers for operators that read a count (Shape, Size), or that create a tensor whose size depends on one."""

import onnx_ir as ir

from onnxmask.analysis.value_info import get_dtype, get_rank, get_shape, get_value_info
from onnxmask.graph.dtypes import T
from onnxmask.graph.nodes import UnknownError, get_attribute, get_inputs, get_present_inputs
from onnxmask.passes.static_shapes.bounds import UNBOUNDED_REASON, fold_scalars, get_size_elements, stack_scalars
from onnxmask.passes.static_shapes.rows import ALL_ROWS, PaddedAxis, PaddedTensor
from onnxmask.passes.static_shapes.rowwise import pad_rowwise, truncate_to_required_rows
from onnxmask.passes.static_shapes.state import PaddingState, register_handler
from onnxmask_ops.operators import EXPAND, FILL


@register_handler("Shape", "Size")
def _pad_shape_or_size(state: PaddingState, node: ir.Node) -> list[PaddedTensor]:
    """Return the source's sizes, with the count in place of each padded size."""
    builder, (old,) = state.builder, get_inputs(node, 1)
    x, constant = state[old], get_value_info(node.outputs[0]).array
    if constant is not None:
        return [PaddedTensor(builder.constant(constant, T.INT64))]
    if not x.padded_axes:
        return pad_rowwise(state, node)
    state.static_dims.update(
        {dim: get_shape(x.value)[axis] for axis, dim in enumerate(get_shape(old)) if axis not in x.padded_axes}
    )
    axes = range(get_rank(old))[get_attribute(node, "start", 0) : get_attribute(node, "end")]
    sizes = [state.get_rows(x, axis).count for axis in axes]
    return [
        PaddedTensor(stack_scalars(builder, sizes) if node.op_type == "Shape" else fold_scalars(builder, "Mul", sizes))
    ]


def _broadcast_to_shape(
    state: PaddingState, node: ir.Node, x: PaddedTensor | None, shape: ir.Value
) -> tuple[PaddedTensor | None, PaddedTensor]:
    """Prepare to broadcast `x` to the source tensor `shape`.

    Returns `x` aligned to the output, and the padded shape vector, whose `padded_axes` are those of the output.
    """
    builder, elements, rank = state.builder, get_size_elements(state, shape), get_rank(node.outputs[0])
    if any(element.depends_on_count and element.rows is None for element in elements):
        raise UnknownError(UNBOUNDED_REASON)
    sizes = [element.value for element in elements]
    input_axes = {} if x is None else {rank - get_rank(x.value) + axis: axis for axis in range(get_rank(x.value))}
    operands_by_axis: dict[int, list[PaddedAxis]] = {axis: [] for axis in range(rank)}
    for axis, element in enumerate(elements, rank - len(elements)):
        is_padded = x is not None and input_axes.get(axis) in x.padded_axes
        if element.rows is not None:
            operands_by_axis[axis].append(element.rows)
        elif is_padded and element.dim != 1:
            operands_by_axis[axis].append(PaddedAxis.from_size(builder, sizes[axis - rank]))
    for axis, input_axis in input_axes.items():
        if x is not None and (
            input_axis in x.padded_axes or (operands_by_axis[axis] and get_shape(x.value)[input_axis] != 1)
        ):
            operands_by_axis[axis].append(state.get_rows(x, input_axis))
    if [len({rows.untruncated for rows in operands}) for operands in operands_by_axis.values() if operands] == [1]:
        state.rowwise_nodes[node], x = ALL_ROWS, x and truncate_to_required_rows(state, node, x)
        operands_by_axis = {
            axis: [state.truncate_axis(rows, state.get_required_row_count(node)) for rows in operands]
            for axis, operands in operands_by_axis.items()
        }
    results = {axis: state.broadcast_axes(operands) for axis, operands in operands_by_axis.items() if operands}
    for axis, rows in results.items():
        if axis >= rank - len(elements):
            sizes[axis - rank] = rows.capacity
        if (
            x is not None
            and axis in input_axes
            and (input_axes[axis] in x.padded_axes or get_shape(x.value)[input_axes[axis]] != 1)
        ):
            x = x.align_to(builder, input_axes[axis], rows)
    return x, PaddedTensor(
        stack_scalars(state.builder, sizes), {axis: rows for axis, rows in results.items() if not rows.all_valid}
    )


@register_handler("Expand", EXPAND.op_type)
def _pad_expand(state: PaddingState, node: ir.Node) -> list[PaddedTensor]:
    old, shape = get_inputs(node, 2)
    x, sizes = _broadcast_to_shape(state, node, state[old], shape)
    assert x is not None
    return [PaddedTensor(state.builder.copy_node(node, [x.value, sizes.value])[0], sizes.padded_axes)]


@register_handler("ConstantOfShape", FILL.op_type)
def _pad_fill(state: PaddingState, node: ir.Node) -> list[PaddedTensor]:
    shape, *other_inputs = get_present_inputs(node)
    if get_attribute(node, "upper_bounds"):
        raise UnknownError("its upper bounds may be below the padded size")
    _, sizes = _broadcast_to_shape(state, node, None, shape)
    inputs = [sizes.value, *(state[value].value for value in other_inputs)]
    return [PaddedTensor(state.builder.copy_node(node, inputs)[0], sizes.padded_axes)]


@register_handler("Tile")
def _pad_tile(state: PaddingState, node: ir.Node) -> list[PaddedTensor]:
    """Pad a Tile. A repeat that depends on a count is supported only on an axis of size 1."""
    old, vector = get_inputs(node, 2)
    repeats = get_size_elements(state, vector)
    if not any(repeat.depends_on_count for repeat in repeats):
        return pad_rowwise(state, node)
    padded_axes = {
        axis: repeat.rows for axis, repeat in enumerate(repeats) if repeat.rows and get_shape(old)[axis] == 1
    }
    if state[old].padded_axes or len(padded_axes) < sum(repeat.depends_on_count for repeat in repeats):
        raise UnknownError(UNBOUNDED_REASON)
    sizes = [padded_axes[i].capacity if i in padded_axes else repeats[i].value for i in range(len(repeats))]
    inputs = [state[old].value, stack_scalars(state.builder, sizes)]
    return [PaddedTensor(state.builder.copy_node(node, inputs)[0], padded_axes)]


@register_handler("Range")
def _pad_range(state: PaddingState, node: ir.Node) -> list[PaddedTensor]:
    if state.count_dependent.isdisjoint(node.inputs):
        return pad_rowwise(state, node)
    builder, dtype = state.builder, get_dtype(node.outputs[0])
    if dtype not in (T.INT32, T.INT64):
        raise UnknownError(UNBOUNDED_REASON)
    start, limit, step = (get_size_elements(state, value)[0] for value in get_inputs(node, 3))
    if limit.rows is None or start.may_be_negative or step.dim != 1:
        raise UnknownError(UNBOUNDED_REASON)
    if start.dim == 0:
        return [PaddedTensor(builder.cast(limit.rows.source_indices, dtype), {0: limit.rows})]
    rows = PaddedAxis.from_count(builder, builder.Max(builder.Sub(limit.value, start.value), 0), limit.rows.capacity)
    return [PaddedTensor(builder.cast(builder.Add(rows.padded_indices, start.value), dtype), {0: rows})]
