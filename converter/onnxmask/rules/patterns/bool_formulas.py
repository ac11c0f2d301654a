"""Patterns for log1p, atan2 and isclose on bools.

PyTorch's exporters decompose these functions in the type of their operand, which gives wrong results for bool.
"""

import onnx_ir as ir

from onnxmask.analysis.value_info import get_value_info
from onnxmask.graph.dtypes import T
from onnxmask.graph.nodes import get_present_inputs
from onnxmask.rewriter.builder import Builder


def _get_sole_consumer(node: ir.Node | None, op_type: str) -> ir.Node | None:
    """Return the consumer of the first output of `node`, if it is the only one and has `op_type`."""
    if node is None or node.outputs[0].is_graph_output():
        return None
    consumers = node.outputs[0].consumers()
    return consumers[0] if [consumer.op_type for consumer in consumers] == [op_type] else None


def rebuild_bool_formula(builder: Builder, node: ir.Node) -> ir.Value | None:
    """Return a replacement for an Add or Div of bools that is part of log1p, atan2 or isclose, or else None.

    Args:
        builder: The builder that receives the new nodes.
        node: The node with bool operands.
    """
    a, b = get_present_inputs(node)[0], get_present_inputs(node)[-1]
    if node.op_type == "Div" and builder.config.producer == "pytorch" and _get_sole_consumer(node, "Atan"):
        # atan2(0, 0) is 0, so 0 / 0 becomes 0 / 1.
        return builder.Div(builder.cast(a, T.FLOAT), builder.cast(builder.Or(b, builder.Not(a)), T.FLOAT))
    if node.op_type != "Add" or get_value_info(a).symbolic_value != (1,):
        return None
    if _get_sole_consumer(node, "Log"):  # log1p
        return builder.Add(builder.cast(a, T.FLOAT), builder.cast(b, T.FLOAT))
    if builder.config.producer == "pytorch" and _get_sole_consumer(_get_sole_consumer(node, "LessOrEqual"), "Or"):
        return builder.And(builder.constant(False, T.BOOL), b)  # the tolerance of isclose, which is far below 1
    return None
