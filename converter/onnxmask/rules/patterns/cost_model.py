"""The cost model that decides whether a node is faster as an onnxmask kernel."""

from collections.abc import Sequence

import onnx_ir as ir

from onnxmask.analysis import dims
from onnxmask.analysis.value_info import get_value_info
from onnxmask.graph.dtypes import T
from onnxmask.graph.nodes import get_operator, get_present_inputs
from onnxmask.graph.op_types import DATA_MOVEMENT_OPS
from onnxmask.operators.definition import DATA_DEPENDENT_OUTPUTS
from onnxmask_ops.operators import MASKED_FILL, OPERATORS, WHERE

MIN_KERNEL_ELEMENT_COUNT = 1000  # below this, the overhead of a call is as large as the computation


def is_kernel_profitable(node: ir.Node) -> bool:
    """Return whether `node` is large enough for a kernel, and is not constant-folded by onnxruntime."""
    inputs, output = get_present_inputs(node), node.outputs[0]
    if all(get_value_info(value).foldable for value in inputs):
        return False
    # The size of a data-dependent output is unknown, so only the inputs count.
    is_data_dependent = get_operator(node) in DATA_DEPENDENT_OUTPUTS
    sizes = [
        dims.get_static_size(get_value_info(value).shape)
        for value in (inputs if is_data_dependent else [*inputs, output])
    ]
    return None in sizes or max(filter(None, sizes), default=0) >= MIN_KERNEL_ELEMENT_COUNT


def get_outputs_if_kernel(result: ir.Value) -> Sequence[ir.Value] | None:
    """Return the outputs of the new onnxmask node that produces `result`, or None if lowering would decompose it."""
    node = result.producer()
    return node.outputs if node is not None and runs_as_kernel(node) else None


def runs_as_kernel(node: ir.Node, ignore_cost: bool = False) -> bool:
    """Return whether the onnxmask `node` has a kernel for its types and, unless `ignore_cost`, is faster on it."""
    signature = OPERATORS[node.op_type]
    data = [
        value
        for value, port in zip(node.inputs, signature.inputs, strict=False)
        if value is not None and not port.types
    ]
    dtypes = {get_value_info(value).dtype for value in data}
    if len(dtypes) != 1 or not dtypes <= {element.code for element in signature.element_types}:
        return False
    if ignore_cost:
        return True
    producers = [producer for value in data if (producer := value.producer()) is not None and not producer.domain]
    if dtypes == {T.FLOAT16} and any(producer.op_type not in DATA_MOVEMENT_OPS for producer in producers):
        return False  # onnxruntime keeps float16 arithmetic in float32
    if signature in (WHERE, MASKED_FILL) and any(producer.op_type == "DequantizeLinear" for producer in producers):
        return False  # onnxruntime has its own fusion for a quantized Where
    return is_kernel_profitable(node)
