"""Attention: the masking semantics of ONNX's Attention, on inputs that broadcast and may be transposed."""

import numpy as np
import onnx_ir as ir

from onnxmask.analysis.axis_map import AxisMap
from onnxmask.analysis.value_info import get_dtype, get_rank
from onnxmask.graph.nodes import get_attribute, get_inputs, get_optional_input
from onnxmask.operators.definition import OpDefinition, register_operator
from onnxmask.operators.masked_attention import build_scores, infer_attention, map_attention_axes
from onnxmask.operators.masked_softmax import build_masked_softmax
from onnxmask.rewriter.builder import Builder
from onnxmask_ops.operators import ATTENTION


def _decompose(node: ir.Node, builder: Builder) -> ir.Value:
    (query, key, value), bias, mask = get_inputs(node, 3), get_optional_input(node, 3), get_optional_input(node, 4)
    scores, zero, negative_infinity = (
        build_scores(builder, node, query, key),
        builder.make_zero(get_dtype(query)),
        builder.constant(-np.inf, get_dtype(query)),
    )
    if mask is not None:
        bias = builder.Where(mask, bias or zero, negative_infinity)
    if get_attribute(node, "causal"):
        is_future_key = builder.Greater(
            builder.make_axis_range(scores, -1), builder.unsqueeze(builder.make_axis_range(scores, -2), [1])
        )
        bias = builder.Where(is_future_key, negative_infinity, bias or zero)
    result = builder.MatMul(
        build_masked_softmax(builder, node, scores, [bias]), builder.transpose(value, get_attribute(node, "value_perm"))
    )
    if bias is None:
        return result
    is_unmasked = builder.cast(
        builder.Not(builder.Equal(builder.unsqueeze(bias, range(1 - get_rank(bias))), negative_infinity)),
        get_dtype(query),
    )
    return builder.Where(builder.Greater(builder.ReduceMax(is_unmasked, axes=[-1]), zero), result, zero)


def _map_axes(node: ir.Node, opset: int) -> AxisMap:
    """Keep the batch axes, and the query axis unless a causal mask makes the result depend on the query index."""
    kept = map_attention_axes(node, opset).kept
    return AxisMap(kept[1:] if get_attribute(node, "causal") else kept)


register_operator(
    OpDefinition(
        ATTENTION,
        standard_op=None,
        validate=None,
        infer=infer_attention,
        decompose=_decompose,
        bit_exact=False,
        map_axes=_map_axes,
        data_dependent_outputs=None,
    )
)
