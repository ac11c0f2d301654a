"""Evaluates the sizes that a model computes from constants, as a detector does to resize its image."""

import contextlib

import numpy as np
import onnx_ir as ir

from onnxmask.analysis.shape_inference import infer_node
from onnxmask.analysis.validation import MALFORMED_NODE_ERRORS
from onnxmask.analysis.value_info import (
    MAX_CONSTANT_SIZE,
    get_constant,
    get_dtype,
    get_value_info,
    make_array_info,
    set_value_info,
)
from onnxmask.graph.dtypes import T
from onnxmask.graph.nodes import get_operator, get_present_inputs, iter_all_inputs, iter_nodes, serialize_attributes
from onnxmask.graph.op_types import RESHAPE_OPS
from onnxmask.graph.single_node import make_single_node

# Every runtime gives the same results for these operators on these types.
_EXACT_OPS = RESHAPE_OPS | {
    "Cast",
    "Concat",
    "Gather",
    "Slice",
    "Transpose",
    "Add",
    "Sub",
    "Mul",
    "Div",
    "Floor",
    "Ceil",
}
_EXACT_OPS |= {"Min", "Max", "ReduceMin", "ReduceMax", "Less", "Greater", "Not"}
_EXACT_TYPES = {T.FLOAT, T.DOUBLE, T.INT32, T.INT64, T.BOOL}


def _fold_node(node: ir.Node, opset: int) -> None:
    from onnx.reference import ReferenceEvaluator  # slow to import

    proto = make_single_node(node.op_type, node.inputs, serialize_attributes(node), 1)
    feeds = {name: get_constant(value) for name, value in zip(proto.input, node.inputs, strict=True) if value}
    with contextlib.suppress(*MALFORMED_NODE_ERRORS, RuntimeError), np.errstate(all="raise"):
        (output,) = ReferenceEvaluator(proto, opsets={"": opset}).run(None, feeds)
        result = np.asarray(output)
        dtype = get_dtype(node.outputs[0])
        if np.isfinite(result).all() and result.size <= MAX_CONSTANT_SIZE:
            set_value_info(node.outputs[0], make_array_info(result.astype(dtype.numpy()), dtype))


def _can_fold(node: ir.Node) -> bool:
    if get_operator(node) not in _EXACT_OPS or (result := get_value_info(node.outputs[0])).array is not None:
        return False
    inputs = [get_value_info(value) for value in get_present_inputs(node)]
    return result.dtype in _EXACT_TYPES and all(
        info.array is not None and info.dtype in _EXACT_TYPES for info in inputs
    )


def fold_constant_sizes(graph: ir.Graph, opset: int) -> None:
    """Constant-fold small tensors in `graph` at `opset`. Only the value info changes, not the nodes.

    A selection from a tensor whose size becomes known then gets a constant capacity.
    """
    changed: set[ir.Value] = set()
    for node in iter_nodes(graph):
        if not changed.isdisjoint(iter_all_inputs(node)):
            infer_node(node, opset)
            changed.update(node.outputs)
        if _can_fold(node):
            _fold_node(node, opset)
            changed.update(value for value in node.outputs if get_value_info(value).array is not None)
