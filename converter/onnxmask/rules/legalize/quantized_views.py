"""A workaround that keeps new nodes from triggering a bug in onnxruntime's optimizer.

From opset 21, the optimizer requantizes a reshape, transpose or slice of dequantized int8. It converts only half of the
nodes that it inserts to uint8, and the model then fails to load.
"""

import onnx_ir as ir

from onnxmask.analysis.matching import get_producer
from onnxmask.analysis.value_info import get_value_info
from onnxmask.graph.dtypes import T
from onnxmask.graph.nodes import get_operator, get_present_inputs
from onnxmask.graph.op_types import RESHAPE_OPS
from onnxmask.rewriter.builder import BUILT_KEY, Builder
from onnxmask.rewriter.registry import Phase, RuleResult, rule
from onnxmask_ops.operators import OPERATORS

_FIRST_AFFECTED_OPSET = 21


def _is_dequantized_int8(value: ir.Value | None) -> bool:
    producer = get_producer(value, "DequantizeLinear")
    return producer is not None and get_value_info(get_present_inputs(producer)[0]).dtype == T.INT8


@rule(name="view_of_dequantized", phase=Phase.LEGALIZE, op_types=[*RESHAPE_OPS, "Transpose", "Slice", *OPERATORS])
def copy_dequantized_inputs(node: ir.Node, builder: Builder) -> RuleResult:
    """Copy a dequantized int8 input before a new view of it, or before a function body that may contain one."""
    if builder.config.opset < _FIRST_AFFECTED_OPSET or not (BUILT_KEY in node.meta or get_operator(node) in OPERATORS):
        return None
    is_requantized = {consumer.op_type for consumer in node.outputs[0].consumers()} == {"QuantizeLinear"}
    if (is_requantized and not node.domain) or not any(map(_is_dequantized_int8, node.inputs)):
        return None
    return builder.copy_node(
        node, [builder.Sum(value) if _is_dequantized_int8(value) else value for value in node.inputs]
    )
