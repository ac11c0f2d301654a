"""MaskedSoftmax: softmax(where(masked, fill, x * scale + bias) + offset) over the last axis."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxmask.analysis import axis_map, shape_functions
from onnxmask.analysis.axis_map import AxisMap
from onnxmask.analysis.value_info import get_dtype, get_rank
from onnxmask.graph.nodes import get_attribute, get_inputs
from onnxmask.operators.definition import OpDefinition, register_operator
from onnxmask.rewriter.builder import Builder
from onnxmask_ops.operators import MASKED_SOFTMAX


def build_masked_softmax(
    builder: Builder, node: ir.Node, scores: ir.Value, terms: Sequence[ir.Value | None]
) -> ir.Value:
    """Build the MaskedSoftmax of `scores` in standard nodes, with the attributes of `node`.

    `terms` holds the bias, the mask and the offset. Each may be None, and trailing ones may be omitted.
    """
    bias, mask, offset = [*terms, None, None, None][:3]
    dtype, scale = get_dtype(scores), get_attribute(node, "scale", 1.0)
    if scale != 1:
        scores = builder.Mul(scores, builder.constant(scale, dtype))
    if bias is not None:
        scores = builder.Add(scores, bias)
    if mask is not None:
        fill = builder.constant(get_attribute(node, "fill", -np.inf), dtype)
        scores = (
            builder.Where(mask, scores, fill)
            if get_attribute(node, "mask_keeps")
            else builder.Where(mask, fill, scores)
        )
    if offset is not None:
        scores = builder.Add(scores, offset)
    weights = builder.Softmax(scores, axis=-1 if builder.config.opset >= 11 else get_rank(scores) - 1)
    return (
        builder.Where(builder.IsNaN(weights), builder.make_zero(dtype), weights)
        if get_attribute(node, "nan_to_zero")
        else weights
    )


def _map_axes(node: ir.Node, opset: int) -> AxisMap:
    return AxisMap(axis_map.map_elementwise(node, opset).kept[:-1])


register_operator(
    OpDefinition(
        MASKED_SOFTMAX,
        standard_op=None,
        validate=None,
        infer=shape_functions.infer_broadcast,
        decompose=lambda node, builder: build_masked_softmax(builder, node, get_inputs(node, 1)[0], node.inputs[1:]),
        bit_exact=False,
        map_axes=_map_axes,
        data_dependent_outputs=None,
    )
)
