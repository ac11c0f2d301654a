"""Handlers for gathers and scatters, which convert source indices to padded indices."""

from collections.abc import Sequence

import onnx_ir as ir

from onnxmask.analysis.data_propagation import get_slices
from onnxmask.analysis.matching import get_producer, is_no_op, skip_no_ops
from onnxmask.analysis.value_info import get_dtype, get_rank, get_shape, get_value_info
from onnxmask.graph.dtypes import T
from onnxmask.graph.nodes import UnknownError, get_attribute, get_axis, get_inputs, get_present_inputs
from onnxmask.graph.op_types import RESHAPE_OPS
from onnxmask.operators.fill import build_zero_slice
from onnxmask.passes.static_shapes.rows import PaddedAxis, PaddedTensor, ensure_nonempty
from onnxmask.passes.static_shapes.rowwise import MIXES_ROWS_REASON, align_inputs, pad_rowwise
from onnxmask.passes.static_shapes.state import PaddingState, register_handler
from onnxmask.rewriter.builder import Builder

_LAYOUT_OPS = RESHAPE_OPS | {"Transpose", "Split", "Expand"}
_INDEXING_OPS = {"Gather", "GatherElements", "GatherND", "Slice"}
_SCRATCH_ROWS_KEY = "onnxmask.spared"  # on a scatter's output: (axes with a scratch row, tensor with those rows)


def _match_concat_column(builder: Builder, node: ir.Node) -> ir.Value | None:
    """Return the column that the Gather or Slice `node` extracts, if its input is a Concat of single columns."""
    table, *other_inputs = get_present_inputs(node)
    concat, last = get_producer(table, "Concat"), get_rank(table) - 1
    if concat is None or get_axis(concat, last + 1) != last or get_shape(table)[-1] != len(concat.inputs):
        return None
    columns = get_present_inputs(concat)
    if any(get_shape(column)[-1] != 1 for column in columns):
        return None
    if node.op_type == "Slice":
        slices = get_slices(node)
        selected = columns[slices[last] or slice(0)] if list(slices) == [last] else []
        return selected[0] if len(selected) == 1 else None
    index = get_value_info(other_inputs[0]).array
    if node.op_type != "Gather" or get_axis(node, last + 1) != last or index is None or index.shape not in ((), (1,)):
        return None
    return columns[index.item()] if index.ndim else builder.Squeeze(columns[index.item()], axes=[last])


def _recover_padded_indices(builder: Builder, source_indices: ir.Value, rows: PaddedAxis) -> ir.Value | None:
    """Return the padded indices that `source_indices` were computed from, as TopK's are. That saves a sort."""
    node = source_indices.producer()
    if rows.is_source_indices(source_indices):
        return rows.padded_indices
    if node is None or node.graph is not None or node.domain:
        return None
    if is_no_op(node):
        return _recover_padded_indices(builder, skip_no_ops(source_indices), rows)
    if node.op_type not in _LAYOUT_OPS | _INDEXING_OPS:
        return None
    data, *other_inputs = get_present_inputs(node)
    if node.op_type in _INDEXING_OPS and (column := _match_concat_column(builder, node)) is not None:
        return _recover_padded_indices(builder, column, rows)
    padded_indices = _recover_padded_indices(builder, data, rows)
    if padded_indices is None:
        return None
    if padded_indices is rows.padded_indices and node.op_type == "Gather":
        return other_inputs[0] if get_dtype(other_inputs[0]) == T.INT64 else builder.cast(other_inputs[0], T.INT64)
    return builder.copy_node(node, [padded_indices, *node.inputs[1:]])[node.outputs.index(source_indices)]


def _convert_indices(builder: Builder, source_indices: ir.Value, rows: PaddedAxis | None) -> ir.Value:
    """Convert `source_indices`, which may be negative, to padded indices of `rows`. None means a static axis."""
    source_indices = builder.cast(source_indices, T.INT64)
    if rows is None:
        return source_indices
    return _recover_padded_indices(builder, source_indices, rows) or rows.to_padded_indices(
        builder.Where(builder.Less(source_indices, 0), builder.Add(source_indices, rows.count), source_indices)
    )


def _convert_index_columns(builder: Builder, x: PaddedTensor, indices: ir.Value, axes: Sequence[int]) -> list[ir.Value]:
    """Return the padded indices for each of `axes`. The last axis of `indices` has one column for each."""
    if len(axes) == 1:
        return [_convert_indices(builder, indices, x.padded_axes.get(axes[0]))]
    return [
        _convert_indices(builder, builder.Slice(indices, [i], [i + 1], [-1]), x.padded_axes.get(axis))
        for i, axis in enumerate(axes)
    ]


def _get_indexed_axes(node: ir.Node, x: PaddedTensor, indices: PaddedTensor) -> Sequence[int]:
    if not node.op_type.endswith("ND"):
        return [get_axis(node, get_rank(x.value))]
    depth, batch_dims = get_shape(indices.value)[-1], get_attribute(node, "batch_dims", 0)
    if not isinstance(depth, int) or not depth or get_rank(indices.value) - 1 in indices.padded_axes:
        raise UnknownError("the number of axes that it indexes is unknown")
    return range(batch_dims, batch_dims + depth)


def _check_other_axes(x: PaddedTensor, indices: PaddedTensor, indexed_axis: int) -> None:
    """Require `x` and `indices` to have the same padding on every axis but `indexed_axis`.

    GatherElements and ScatterElements do not broadcast: they use a prefix of the longer axis.
    """
    for axis in {*x.padded_axes, *indices.padded_axes} - {indexed_axis}:
        if (
            axis not in x.padded_axes
            or axis not in indices.padded_axes
            or x.padded_axes[axis].untruncated is not indices.padded_axes[axis].untruncated
        ):
            raise UnknownError(MIXES_ROWS_REASON)


@register_handler("Gather", "GatherElements", "GatherND")
def _pad_gather(state: PaddingState, node: ir.Node) -> list[PaddedTensor]:
    builder, (x, indices) = state.builder, (state[value] for value in get_inputs(node, 2))
    axes = _get_indexed_axes(node, x, indices)
    if node.op_type == "GatherElements":
        _check_other_axes(x, indices, axes[0])
    indexes_padded_axis = not x.padded_axes.keys().isdisjoint(axes)
    has_constant_indices = get_value_info(indices.value).array is not None and all(
        isinstance(get_shape(x.value)[axis], int) for axis in axes
    )
    if not (indexes_padded_axis or indices.padded_axes) and (state.branch_condition is None or has_constant_indices):
        return pad_rowwise(state, node)
    (data, aligned_indices), rows = align_inputs(
        state, node, [x.treat_as_static(axes), indices], fully_read_input=0 if indexes_padded_axis else None
    )
    assert data is not None and aligned_indices is not None
    padded_indices, value = aligned_indices.value, data.value
    if indexes_padded_axis:
        padded_indices = builder.concat(*_convert_index_columns(builder, x, padded_indices, axes), axis=-1)
    if not x.padded_axes.keys() >= set(axes):  # a converted index is always in range
        padded_indices = state.mask_invalid_rows(PaddedTensor(padded_indices, aligned_indices.padded_axes), 0)
    for axis in axes:
        value = ensure_nonempty(builder, value, axis)
    return [PaddedTensor(builder.copy_node(node, [value, padded_indices])[0], rows[0])]


def _match_row_range(indices: ir.Value) -> ir.Value | None:
    """Return the vector 0, 1, 2, ... if `indices` only broadcasts it across its other axes."""
    expand = get_producer(indices, "Expand")
    if expand is None or get_rank(column := get_present_inputs(expand)[0]) != get_rank(indices):
        return None
    if set(get_shape(column)[1:]) != {1} or get_shape(column)[0] != get_shape(indices)[0]:
        return None
    while (node := column.producer()) is not None and node.op_type in _LAYOUT_OPS - {"Expand"}:
        if len(node.outputs) > 1:
            return None
        column = get_present_inputs(node)[0]
    is_range = (
        node is not None
        and node.op_type == "Range"
        and get_value_info(get_present_inputs(node)[0]).symbolic_value == (0,)
    )
    return column if is_range and sum(dim != 1 for dim in get_shape(get_present_inputs(expand)[0])) <= 1 else None


def _append_scratch_rows(builder: Builder, x: ir.Value, axes: list[int]) -> ir.Value:
    """Append a scratch row to each of `axes`. Consecutive scatters reuse the same scratch rows."""
    previous_axes, extended = x.meta.get(_SCRATCH_ROWS_KEY, (None, x))
    if previous_axes == axes:
        return extended  # type: ignore[no-any-return]
    for axis in axes:
        x = builder.Concat(x, build_zero_slice(builder, x, axis), axis=axis)
    return x


def _align_updates(state: PaddingState, node: ir.Node, x: PaddedTensor, indices: PaddedTensor, depth: int) -> ir.Value:
    updates, indices_rank = state[get_inputs(node, 3)[2]], get_rank(indices.value)
    references = [(indices, axis) for axis in range(indices_rank)]
    if node.op_type == "ScatterND":
        references = [*references[:-1], *((x, axis) for axis in range(depth, get_rank(x.value)))]
    for axis, (reference, reference_axis) in enumerate(references):
        if axis in updates.padded_axes or reference_axis in reference.padded_axes:
            updates = updates.align_to(state.builder, axis, state.get_rows(reference, reference_axis))
    return updates.value


@register_handler("ScatterElements", "ScatterND")
def _pad_scatter(state: PaddingState, node: ir.Node) -> list[PaddedTensor]:
    """Redirect the updates of invalid rows to a scratch row, which is then sliced off."""
    builder, (x, indices) = state.builder, (state[value] for value in get_inputs(node, 2))
    axes = _get_indexed_axes(node, x, indices)
    if get_dtype(x.value) == T.STRING:
        raise UnknownError("it scatters strings, which threads cannot safely write to one scratch row")
    if node.op_type == "ScatterElements":
        _check_other_axes(x, indices, axes[0])
    updates, row_indices = _align_updates(state, node, x, indices, len(axes)), None
    columns = _convert_index_columns(builder, x, indices.value, axes)
    if node.op_type == "ScatterElements" and axes == [0] and get_shape(updates)[1:] == get_shape(x.value)[1:]:
        row_indices = _match_row_range(columns[0]) if get_attribute(node, "reduction", "none") == "none" else None
    if row_indices is not None:  # an index for each row, not for each element
        columns = [builder.unsqueeze(row_indices, [1])]
        indices = PaddedTensor(columns[0], indices.treat_as_static(range(1, get_rank(updates))).padded_axes)
    scratch_axes = [axis for axis in axes if axis == axes[0] or not isinstance(get_shape(x.value)[axis], int)]
    for index, axis in enumerate(axes):
        size, column = builder.gather_dim(x.value, axis), columns[index]
        if axis in scratch_axes and axis not in x.padded_axes:
            column = builder.Where(builder.Less(column, 0), builder.Add(column, size), column)
        shifted = PaddedTensor(builder.Sub(column, size) if axis in scratch_axes else column, indices.padded_axes)
        columns[index] = (
            builder.Add(state.mask_invalid_rows(shifted, 0), size)
            if axis in scratch_axes
            else state.mask_invalid_rows(shifted, 0)
        )
    inputs = [_append_scratch_rows(builder, x.value, scratch_axes), builder.concat(*columns, axis=-1), updates]
    written = builder.copy_node(node, inputs)[0] if row_indices is None else builder.ScatterND(*inputs)
    result = builder.Slice(written, [0] * len(scratch_axes), [-1] * len(scratch_axes), scratch_axes)
    result.meta[_SCRATCH_ROWS_KEY] = (scratch_axes, written)
    return [PaddedTensor(result, x.padded_axes)]
