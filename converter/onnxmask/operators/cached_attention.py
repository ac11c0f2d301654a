"""CachedAttention: MaskedAttention on the past keys and values concatenated with the new ones."""

import functools

import onnx_ir as ir

from onnxmask.analysis.axis_map import map_no_axes
from onnxmask.analysis.value_info import get_rank
from onnxmask.graph.nodes import get_inputs
from onnxmask.operators.definition import OpDefinition, register_operator
from onnxmask.operators.masked_attention import build_scores, infer_attention
from onnxmask.operators.masked_softmax import build_masked_softmax
from onnxmask.rewriter.builder import Builder
from onnxmask_ops.operators import CACHED_ATTENTION


def _decompose(node: ir.Node, builder: Builder) -> ir.Value:
    query, key, value, past_key, past_value = get_inputs(node, 5)
    key, value = (
        builder.Concat(past, new, axis=get_rank(new) - 2) for past, new in ((past_key, key), (past_value, value))
    )
    return builder.MatMul(
        build_masked_softmax(builder, node, build_scores(builder, node, query, key), node.inputs[5:]), value
    )


register_operator(
    OpDefinition(
        CACHED_ATTENTION,
        standard_op=None,
        validate=None,
        infer=functools.partial(infer_attention, first_term_index=5),
        decompose=_decompose,
        bit_exact=False,
        map_axes=map_no_axes,
        data_dependent_outputs=None,
    )
)
