"""Detects malformed nodes.

Loading runs only `validate_node`, because rules repair many nodes that ONNX's checker rejects. `find_schema_violation`
runs after a rule has raised an exception, to decide whether the node or the rule is at fault.
"""

import onnx
import onnx_ir as ir

from onnxmask.analysis.value_info import get_value_info
from onnxmask.errors import FileError
from onnxmask.graph.nodes import (
    UnknownError,
    get_attribute,
    get_node_label,
    get_operator,
    get_subgraphs,
    serialize_attributes,
)
from onnxmask.graph.single_node import make_single_node
from onnxmask_ops.operators import UNIQUE

# The exceptions that code can raise when it reads a malformed node.
MALFORMED_NODE_ERRORS = (UnknownError, LookupError, ValueError, TypeError, AttributeError, ArithmeticError)


def validate_node(node: ir.Node) -> None:
    """Raise FileError if an attribute of `node` has no type, or if its `sorted` attribute is not 0 or 1."""
    for name, attribute in node.attributes.items():
        if attribute.type == ir.AttributeType.UNDEFINED and not attribute.is_ref():
            raise FileError(f"node {get_node_label(node)!r}: its attribute {name!r} has no type")
    if get_attribute(node, "sorted") not in (None, 0, 1) and get_operator(node) in ("Unique", UNIQUE.op_type):
        raise FileError(f"node {get_node_label(node)!r}: `sorted` must be 0 or 1")


def has_schema(node: ir.Node, opset: int) -> bool:
    """Return whether `node` is a standard operator that ONNX defines at `opset`."""
    return not node.domain and get_operator(node) == node.op_type and onnx.defs.has(node.op_type, opset)


def find_schema_violation(node: ir.Node, opset: int) -> str | None:
    """Return how `node` violates its ONNX schema at `opset`, or None if it does not or has no schema.

    The input and output counts, the attributes and the shapes are checked. Element types are not, since an unsupported
    element type is what many rules repair.
    """
    if not has_schema(node, opset) or get_subgraphs(node):
        return None
    proto = make_single_node(node.op_type, node.inputs, serialize_attributes(node), len(node.outputs))
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": opset}
    try:
        onnx.checker.check_node(proto, context)
    except onnx.checker.ValidationError as error:
        return str(error).partition("\n")[0]

    types, constants = {}, {}
    for name, value in zip(proto.input, node.inputs, strict=True):
        if value is None:
            continue
        value_info = get_value_info(value)
        if value_info.dtype is None:
            return None
        dims = [dim if isinstance(dim, int) else None for dim in value_info.shape or ()]
        shape = None if value_info.shape is None else dims
        types[name] = onnx.helper.make_tensor_type_proto(value_info.dtype, shape)
        if value_info.array is not None and value_info.array.dtype.kind in "iu":
            constants[name] = onnx.numpy_helper.from_array(value_info.array)
    try:
        onnx.shape_inference.infer_node_outputs(onnx.defs.get_schema(node.op_type, opset), proto, types, constants)
    except onnx.shape_inference.InferenceError as error:
        return str(error).partition("\n")[0]
    except (onnx.checker.ValidationError, RuntimeError, *MALFORMED_NODE_ERRORS):
        pass  # an unsupported element type, or a limitation of ONNX's inference
    return None
