"""MaskedAttention: MaskedSoftmax(query @ transpose(key)) @ value."""

import onnx_ir as ir

from onnxmask.analysis import axis_map, shape_functions
from onnxmask.analysis.axis_map import AxisMap, AxisMapping
from onnxmask.analysis.dims import broadcast_shapes
from onnxmask.analysis.value_info import ValueInfo, get_rank, get_shape, get_value_info
from onnxmask.graph.nodes import get_attribute, get_inputs, get_present_inputs
from onnxmask.operators.definition import OpDefinition, register_operator
from onnxmask.operators.masked_softmax import build_masked_softmax
from onnxmask.rewriter.builder import Builder
from onnxmask_ops.operators import MASKED_ATTENTION


def _get_perms(node: ir.Node) -> list[list[int]]:
    """Return the permutations that `node` applies to its query, key and value."""
    pairs = zip(("query_perm", "key_perm", "value_perm"), get_inputs(node, 3), strict=True)
    return [list(get_attribute(node, name, range(get_rank(value)))) for name, value in pairs]


def infer_attention(node: ir.Node, first_term_index: int = 3) -> ValueInfo:
    """Infer the output of the attention `node`, whose bias, mask and offset inputs start at `first_term_index`."""
    pairs = zip(get_inputs(node, 3), _get_perms(node), strict=True)
    query, key, value = ([get_shape(operand)[axis] for axis in perm] for operand, perm in pairs)
    terms = [get_value_info(term).shape for term in get_present_inputs(node)[first_term_index:]]
    scores = broadcast_shapes((*query[:-1], 1), (*key[:-2], 1, 1), (*value[:-2], 1, 1), *terms)
    return shape_functions.make_info_like(get_present_inputs(node)[0], scores and (*scores[:-1], value[-1]))


def build_scores(builder: Builder, node: ir.Node, query: ir.Value, key: ir.Value) -> ir.Value:
    """Build `query` @ transpose(`key`), after applying the perm attributes of `node`."""
    *batch_axes, row_axis, column_axis = get_attribute(node, "key_perm", range(get_rank(key)))
    return builder.MatMul(
        builder.transpose(query, get_attribute(node, "query_perm")),
        builder.transpose(key, [*batch_axes, column_axis, row_axis]),
    )


def _decompose(node: ir.Node, builder: Builder) -> ir.Value:
    query, key, value = get_inputs(node, 3)
    weights = build_masked_softmax(builder, node, build_scores(builder, node, query, key), node.inputs[3:])
    return builder.MatMul(weights, builder.transpose(value, get_attribute(node, "value_perm")))


def map_attention_axes(node: ir.Node, opset: int) -> AxisMap:
    """Keep the query axis and then the batch axes of the attention `node`, at any `opset`."""
    perms, rank, kept = _get_perms(node), get_rank(node.outputs[0]), []
    for offset in range(2, rank + 1):
        operand_axes = [perm[-offset] if offset <= len(perm) else None for perm in perms]
        if offset == 2:
            operand_axes[1:] = None, None
        term_axes = [axis_map.get_axis_from_end(term, offset) for term in node.inputs[3:]]
        kept.append(AxisMapping((*operand_axes, *term_axes), (rank - offset,)))
    return AxisMap(kept)


register_operator(
    OpDefinition(
        MASKED_ATTENTION,
        standard_op=None,
        validate=None,
        infer=infer_attention,
        decompose=_decompose,
        bit_exact=False,
        map_axes=map_attention_axes,
        data_dependent_outputs=None,
    )
)
