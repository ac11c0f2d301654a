"""Detection of a padding mask that is summed to the sequence lengths that a fused attention operator takes."""

import onnx_ir as ir

from onnxmask.analysis.matching import get_axes
from onnxmask.analysis.value_info import get_rank, get_shape, get_value_info
from onnxmask.graph.nodes import get_operator, get_optional_input, get_present_inputs
from onnxmask.graph.op_types import COMPARISON_OPS, RESHAPE_OPS
from onnxmask.rewriter.builder import TargetConfig
from onnxmask.rules.patterns.fill_select import has_one_element

# The index of the input that holds one length for each sequence.
_LENGTHS_INPUT_INDICES = {
    "Attention": 6,
    "com.microsoft::Attention": 3,
    "com.microsoft::GroupQueryAttention": 5,
    "com.microsoft::MultiHeadAttention": 4,
    "com.microsoft::QAttention": 5,
    "com.microsoft::QOrderedAttention": 17,
}
# Output 1 of these is the sum of each row of input 7.
_EMBEDDING_OPS = ("com.microsoft::EmbedLayerNormalization", "com.microsoft::QEmbedLayerNormalization")
_EMBEDDING_MASK_INDEX = 7
_ORDER_PRESERVING_OPS = RESHAPE_OPS | COMPARISON_OPS | {"Cast", "Not", "Add", "Sub", "Mul", "Min", "Max"}


def _strip_elementwise_nodes(value: ir.Value) -> ir.Value:
    """Skip the nodes that reshape `value`, or combine it with a scalar constant."""
    while (node := value.producer()) is not None and get_operator(node) in _ORDER_PRESERVING_OPS:
        inputs = get_present_inputs(node)[: 1 if node.op_type in RESHAPE_OPS else None]
        variables = [
            operand for operand in inputs if not (get_value_info(operand).foldable and has_one_element(operand))
        ]
        if len(variables) != 1:
            break
        value = variables[0]
    return value


def _find_summed_mask(lengths: ir.Value) -> ir.Value | None:
    lengths = _strip_elementwise_nodes(lengths)
    node = lengths.producer()
    if node is not None and get_operator(node) in _EMBEDDING_OPS and lengths.index() == 1:
        return get_optional_input(node, _EMBEDDING_MASK_INDEX)
    if node is None or get_operator(node) != "ReduceSum":
        return None
    mask = get_present_inputs(node)[0]
    sums_tokens = get_axes(node) in ([-1], [get_rank(mask) - 1]) and get_shape(mask)[-1] != 1
    return mask if sums_tokens and sum(dim != 1 for dim in get_shape(mask)) <= 2 else None


def describe_summed_mask(node: ir.Node, config: TargetConfig) -> str | None:
    """Describe the hazard if the sequence lengths of `node` are the sums of a graph input. `config` is unused.

    A mask that the graph builds from lengths is always right-padded, but a mask from an input may not be.
    """
    index = _LENGTHS_INPUT_INDICES.get(get_operator(node))
    lengths = None if index is None else get_optional_input(node, index)
    mask = lengths and _find_summed_mask(lengths)
    if mask is None or not (origin := _strip_elementwise_nodes(mask)).is_graph_input():
        return None
    return f"it takes the mask from {origin.name!r} as one length per sequence, which is correct only for right padding"
