"""Handlers for row-wise operators, whose axis map preserves the padded axis. They run on valid and invalid rows."""

from collections import defaultdict
from collections.abc import Sequence

import onnx_ir as ir

from onnxmask.analysis.axis_map import AxisMapping, get_axis_map
from onnxmask.analysis.value_info import get_dtype, get_rank, get_shape
from onnxmask.graph.dtypes import T
from onnxmask.graph.nodes import UnknownError, get_inputs
from onnxmask.passes.static_shapes.rows import ALL_ROWS, PaddedAxis, PaddedTensor
from onnxmask.passes.static_shapes.state import PaddingState, register_handler
from onnxmask.rules.patterns.lifting import can_fail

type Inputs = Sequence[PaddedTensor | None]
MIXES_ROWS_REASON = "it combines rows, so padding would change its result"


def align_axis(
    state: PaddingState, inputs: Inputs, input_axes: Sequence[int | None]
) -> tuple[list[PaddedTensor | None], PaddedAxis]:
    """Broadcast one axis of each of `inputs` to a common padded axis in `state`. Return the inputs and that axis.

    `input_axes` gives the axis of each input, or None for an input that does not have it.
    """
    operands = {
        index: (x, axis)
        for index, (x, axis) in enumerate(zip(inputs, input_axes, strict=True))
        if x is not None and axis is not None and (axis in x.padded_axes or get_shape(x.value)[axis] != 1)
    }
    rows, aligned = state.broadcast_axes([state.get_rows(*operand) for operand in operands.values()]), list(inputs)
    for index, (x, axis) in operands.items():
        aligned[index] = x.align_to(state.builder, axis, rows)
    return aligned, rows


def _find_preserved_axes(state: PaddingState, node: ir.Node, inputs: Inputs) -> list[AxisMapping]:
    axis_map = get_axis_map(node, state.opset)
    mappings = [axis_map.find_by_input(index, axis) for index, x in enumerate(inputs) if x for axis in x.padded_axes]
    if None in mappings:
        raise UnknownError(MIXES_ROWS_REASON)
    return list(dict.fromkeys(filter(None, mappings)))


def align_inputs(
    state: PaddingState, node: ir.Node, inputs: Inputs, fully_read_input: int | None = None
) -> tuple[Inputs, dict[int, dict[int, PaddedAxis]]]:
    """Align the padded axes of a node's inputs, and drop the rows that no consumer needs.

    Args:
        state: The state of the traversal.
        node: The source node.
        inputs: Its padded inputs.
        fully_read_input: The index of an input of which the node may read any row.

    Returns:
        The aligned inputs, and the padded axes of each output by output index.
    """
    axes, output_axes = _find_preserved_axes(state, node, inputs), defaultdict[int, dict[int, PaddedAxis]](dict)
    pairs = enumerate(zip(inputs, state.get_inputs(node), strict=True))
    mixed = {index for index, (x, original) in pairs if x and original and x.padded_axes != original.padded_axes}
    if len(axes) == 1 and mixed <= {fully_read_input}:
        operands = [(x, axis) for x, axis in zip(inputs, axes[0].inputs, strict=True) if x and axis is not None]
        sizes = {
            x.padded_axes[axis].untruncated if axis in x.padded_axes else get_shape(x.value)[axis]
            for x, axis in operands
        }
        if len(sizes - {1}) == 1:
            state.rowwise_nodes[node] = ALL_ROWS
            state.fully_read_inputs.update((node, index) for index in mixed)
            inputs = [x and truncate_to_required_rows(state, node, x) for x in inputs]
    for axis in axes:
        inputs, rows = align_axis(state, inputs, axis.inputs)
        for index, output_axis in enumerate(axis.outputs):
            if output_axis is not None and not rows.all_valid:
                output_axes[index][output_axis] = rows
    return inputs, output_axes


def truncate_to_required_rows(state: PaddingState, node: ir.Node, x: PaddedTensor) -> PaddedTensor:
    """Drop the rows of `x`, an input of the row-wise `node`, beyond the required row count in `state`."""
    for axis in x.padded_axes:
        x = state.truncate_tensor(x, axis, state.get_required_row_count(node))
    return x


def pad_rowwise(state: PaddingState, node: ir.Node, inputs: Inputs | None = None) -> list[PaddedTensor]:
    """Copy the row-wise `node` onto `inputs`, which default to its padded inputs in `state`."""
    inputs, rows = align_inputs(state, node, state.get_inputs(node) if inputs is None else inputs)
    outputs = state.builder.copy_node(node, [None if x is None else x.value for x in inputs])
    return [PaddedTensor(value, rows[index]) for index, value in enumerate(outputs)]


@register_handler("Div", "Mod", "Cast")
def _pad_fallible_op(state: PaddingState, node: ir.Node) -> list[PaddedTensor]:
    """Replace invalid rows with 1 where they could cause an integer division by zero or a string parsing error."""
    if not can_fail(node):
        return pad_rowwise(state, node)
    inputs, rows = align_inputs(state, node, state.get_inputs(node))
    *other_inputs, last = filter(None, inputs)
    result = PaddedTensor(node.outputs[0], rows[0])
    safe = state.mask_invalid_rows(last, "1" if get_dtype(last.value) == T.STRING else 1, result)
    return [PaddedTensor(state.builder.copy_node(node, [*(x.value for x in other_inputs), safe])[0], rows[0])]


@register_handler("RoiAlign")
def _pad_roi_align(state: PaddingState, node: ir.Node) -> list[PaddedTensor]:
    """Zero the invalid boxes, which may have any size and an out-of-range batch index."""
    image = state[get_inputs(node, 1)[0]]
    if image.padded_axes:
        raise UnknownError(MIXES_ROWS_REASON)
    inputs, rows = align_inputs(state, node, state.get_inputs(node))
    regions = [state.mask_invalid_rows(x, 0) for x in inputs[1:] if x]
    return [PaddedTensor(state.builder.copy_node(node, [image.value, *regions])[0], rows[0])]


@register_handler("Concat")
def _pad_concat(state: PaddingState, node: ir.Node) -> list[PaddedTensor]:
    operands = [state[value] for value in node.inputs if value is not None]
    axis = node.attributes["axis"].as_int() % get_rank(operands[0].value)
    if len(operands) == 1 and operands[0].padded_axes:
        state.rowwise_nodes[node] = ALL_ROWS
        return operands
    if not any(axis in x.padded_axes for x in operands):
        return pad_rowwise(state, node)
    rows = state.concat_axes([state.get_rows(x, axis) for x in operands])
    (result,) = pad_rowwise(state, node, [x.treat_as_static([axis]) for x in operands])
    return [PaddedTensor(result.value, {**result.padded_axes, axis: rows})]
