"""The CPU provider's kernels, found by loading single-node models on the installed onnxruntime.

The kernel registry is not used. It omits nodes that run by other means, such as float16 through float32, and the GPU
build cannot list it without a driver.
"""

import functools

import onnx
import onnx_ir as ir
import onnxruntime as ort

from onnxmask.analysis.value_info import get_value_info
from onnxmask.graph.nodes import serialize_attributes
from onnxmask.graph.single_node import make_single_node, make_single_node_model

_MIN_OPSET = 7


def get_ort_version() -> str:
    """Return the version of the installed onnxruntime."""
    return str(ort.__version__)


def has_kernel(node: ir.Node, opset: int) -> bool:
    """Return whether the CPU provider can load `node` at `opset`. Return True if an input type is unknown."""
    types = tuple(0 if value is None else get_value_info(value).dtype for value in node.inputs)
    if None in types:
        return True
    attributes = serialize_attributes(node)
    return _can_load_node(
        node.op_type, min(max(opset, _MIN_OPSET), get_max_opset()), types, attributes, len(node.outputs)
    )


@functools.cache
def get_max_opset() -> int:
    """Return the highest ONNX opset that the installed onnxruntime loads."""
    opsets = range(onnx.defs.onnx_opset_version(), _MIN_OPSET, -1)
    return next(opset for opset in opsets if _can_load_node("Abs", opset, (onnx.TensorProto.FLOAT,), (), 1))


@functools.lru_cache(maxsize=4096)
def _can_load_node(
    op_type: str, opset: int, types: tuple[int, ...], attributes: tuple[bytes, ...], output_count: int
) -> bool:
    node = make_single_node(op_type, [dtype or None for dtype in types], attributes, output_count)
    inputs = {
        name: onnx.helper.make_tensor_type_proto(dtype, None)
        for name, dtype in zip(node.input, types, strict=True)
        if name
    }
    model = make_single_node_model(node, inputs, {"": opset})
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=False)
    except Exception:  # onnxruntime's errors share no base class
        return False
    return True
