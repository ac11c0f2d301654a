"""Handlers for operators that reduce along a padded axis. Invalid rows are set to the reduction's identity."""

import numpy as np
import onnx_ir as ir

from onnxmask.analysis.axis_map import get_axis_map
from onnxmask.analysis.value_info import get_constant, get_dtype, get_rank, get_shape
from onnxmask.graph.dtypes import FLOAT_TYPES, T
from onnxmask.graph.nodes import UnknownError, get_attribute, get_inputs, get_present_inputs
from onnxmask.graph.op_types import REDUCTION_OPS
from onnxmask.passes.static_shapes.rows import PaddedTensor
from onnxmask.passes.static_shapes.rowwise import pad_rowwise
from onnxmask.passes.static_shapes.state import PaddingState, register_handler
from onnxmask.rules.simplify.masked_reads import build_masked_float_extremum, get_reduction_identity


def _find_mixed_axes(state: PaddingState, node: ir.Node) -> tuple[PaddedTensor, list[int]]:
    """Return the first input of `node`, and its padded axes along which `node` combines elements."""
    x, axis_map = state[get_inputs(node, 1)[0]], get_axis_map(node, state.opset)
    return x, [axis for axis in x.padded_axes if axis_map.find_by_input(0, axis) is None]


def _build_mean(state: PaddingState, x: PaddedTensor, reduced: list[int]) -> ir.Value:
    """Build the mean of the valid rows over the `reduced` axes. The mean of no rows is 0, as in onnxruntime."""
    builder, dtype = state.builder, get_dtype(x.value)
    accumulator_dtype = T.FLOAT if dtype in FLOAT_TYPES - {T.DOUBLE} else T.DOUBLE
    count = state.get_rows(x, reduced[0]).count
    for axis in reduced[1:]:
        count = builder.Mul(count, state.get_rows(x, axis).count)
    total = builder.reduce(
        "ReduceSum", builder.cast(x.fill_invalid_rows(builder, 0, reduced), accumulator_dtype), reduced
    )
    return builder.cast(builder.Div(total, builder.cast(builder.Max(count, 1), accumulator_dtype)), dtype)


@register_handler(*REDUCTION_OPS)
def _pad_reduction(state: PaddingState, node: ir.Node) -> list[PaddedTensor]:
    x, axes = _find_mixed_axes(state, node)
    if not axes:
        return pad_rowwise(state, node)
    reduced = [axis.inputs[0] or 0 for axis in get_axis_map(node, state.opset).reduced]
    if not reduced:
        raise UnknownError("its axes are not constant")
    builder, op_type, dtype = state.builder, node.op_type, get_dtype(x.value)
    if op_type == "ReduceMean":
        result = _build_mean(state, x, reduced)
    elif op_type in ("ReduceMax", "ReduceMin") and dtype in FLOAT_TYPES and list(x.padded_axes) == [0]:
        result = build_masked_float_extremum(builder, op_type, x.value, x.padded_axes[0].valid, reduced)
    else:
        identity = get_reduction_identity("ReduceMax" if op_type == "ReduceLogSumExp" else op_type, dtype)
        result = builder.reduce(op_type, x.fill_invalid_rows(builder, identity, axes), reduced)
    other_axes = x.treat_as_static(reduced).padded_axes
    if get_attribute(node, "keepdims", 1):
        return [PaddedTensor(builder.unsqueeze(result, reduced), other_axes)]
    kept_axes = [axis for axis in range(get_rank(x.value)) if axis not in reduced]
    return [PaddedTensor(result, {kept_axes.index(axis): rows for axis, rows in other_axes.items()})]


@register_handler("Softmax", "LogSoftmax", "CumSum", "LpNormalization")
def _pad_scan_or_normalization(state: PaddingState, node: ir.Node) -> list[PaddedTensor]:
    if node.op_type == "CumSum":
        get_constant(get_inputs(node, 2)[1])
    x, axes = _find_mixed_axes(state, node)
    if not axes:
        return pad_rowwise(state, node)
    filled = x.fill_invalid_rows(state.builder, -np.inf if "Softmax" in node.op_type else 0, axes)
    other_inputs = [state[value].value for value in get_present_inputs(node)[1:]]
    return [PaddedTensor(state.builder.copy_node(node, [filled, *other_inputs])[0], x.padded_axes)]


@register_handler("DynamicQuantizeLinear")
def _pad_dynamic_quantize(state: PaddingState, node: ir.Node) -> list[PaddedTensor]:
    """Set invalid rows to 0, which the quantization range always includes."""
    x = state[get_inputs(node, 1)[0]]
    quantized, *parameters = state.builder.copy_node(node, [x.fill_invalid_rows(state.builder, 0)])
    return [PaddedTensor(quantized, x.padded_axes), *map(PaddedTensor, parameters)]


@register_handler("ArgMax", "ArgMin")
def _pad_arg_extremum(state: PaddingState, node: ir.Node) -> list[PaddedTensor]:
    """Pack the valid rows first and repeat the last one, then clamp the resulting index to the valid rows."""
    builder, (x, axes) = state.builder, _find_mixed_axes(state, node)
    if not axes:
        return pad_rowwise(state, node)
    rows = state.pack_axis(x.padded_axes[axes[0]])
    indices = builder.Range(0, builder.Max(rows.capacity, 1), 1)
    (result,) = pad_rowwise(state, node, [x.gather_rows(builder, axes[0], indices, rows).treat_as_static(axes)])
    return [PaddedTensor(builder.Min(result.value, builder.Sub(rows.count, 1)), result.padded_axes)]


@register_handler("MatMul", "Gemm", "Einsum")
def _pad_matrix_product(state: PaddingState, node: ir.Node) -> list[PaddedTensor]:
    """Zero the invalid rows of both operands along each summed axis, since 0 * NaN is NaN."""
    inputs = state.get_inputs(node)
    for summed in get_axis_map(node, state.opset).reduced:
        operands = [(i, x, axis) for i, x in enumerate(inputs) if x and (axis := summed.inputs[i]) is not None]
        if not any(axis in x.padded_axes for _, x, axis in operands):
            continue
        summed_rows = [
            state.get_rows(x, axis) for _, x, axis in operands if axis in x.padded_axes or get_shape(x.value)[axis] != 1
        ]
        rows = state.broadcast_axes(summed_rows)
        for index, x, axis in operands:
            aligned = x.align_to(state.builder, axis, rows)
            inputs[index] = PaddedTensor(
                aligned.fill_invalid_rows(state.builder, 0, [axis]), aligned.treat_as_static([axis]).padded_axes
            )
    return pad_rowwise(state, node, inputs)
