"""Analysis of whether a node that failed on generated inputs would fail on all inputs."""

import contextlib

import onnx
import onnx_ir as ir

from onnxmask.analysis import dims
from onnxmask.analysis.shape_inference import get_schema, init_model_info
from onnxmask.analysis.validation import MALFORMED_NODE_ERRORS
from onnxmask.analysis.value_info import get_constant, get_shape, get_value_info
from onnxmask.graph.dtypes import FLOAT_TYPES, T
from onnxmask.graph.nodes import (
    UnknownError,
    get_axis,
    get_inputs,
    get_node_label,
    get_present_inputs,
    get_subgraphs,
    iter_all_inputs,
    serialize_attributes,
)
from onnxmask.graph.op_types import DATA_MOVEMENT_OPS, ELEMENTWISE_OPS, RANDOM_OPS, REDUCTION_OPS
from onnxmask.graph.single_node import make_single_node
from onnxmask.rewriter.builder import TargetConfig
from onnxmask.rewriter.graph_rewriter import GraphRewriter
from onnxmask.runtime.failures import ErrorCategory, OrtError

# These operators can fail on the values of a float or bool input. Most operators cannot.
_FLOAT_VALIDATING_OPS = frozenset(["Compress", "Dropout", "NonMaxSuppression", "OneHot", "Range", "Resize", "Upsample"])


def _depends_on_inputs(start: ir.Value) -> bool:
    """Return whether the elements of `start` depend on a graph input or on a random operator."""
    pending, visited = [start], {start}
    while pending:
        value = pending.pop()
        node = value.producer()
        if get_value_info(value).array is not None or value.is_initializer():
            continue
        if node is None or node.op_type in RANDOM_OPS:
            return True
        unvisited = set(iter_all_inputs(node)) - visited
        visited |= unvisited
        pending += unvisited
    return False


def _can_reject_values(node: ir.Node, index: int, value: ir.Value) -> bool:
    """Return whether `node` can fail because of the elements of `value`, its input at `index`."""
    dtype = get_value_info(value).dtype
    if node.domain or get_subgraphs(node) or node.op_type in _FLOAT_VALIDATING_OPS or dtype in (None, T.STRING):
        return True
    if dtype in FLOAT_TYPES or dtype == T.BOOL:
        return False
    if node.op_type in ELEMENTWISE_OPS:
        return node.op_type in ("Div", "Mod")
    if node.op_type in ("ScatterElements", "ScatterND"):
        return index == 1
    if node.op_type in ("Concat", "MatMul"):
        return False
    return index > 0 or node.op_type == "ConstantOfShape" or node.op_type not in DATA_MOVEMENT_OPS | REDUCTION_OPS


def _has_fixed_inputs(node: ir.Node) -> bool:
    """Return whether the inputs of `node` have static shapes, and those that it can reject have fixed values."""
    return all(
        dims.is_static(get_value_info(value).shape)
        and not (_can_reject_values(node, index, value) and _depends_on_inputs(value))
        for index, value in enumerate(node.inputs)
        if value is not None
    )


def _fails_shape_inference(node: ir.Node, opset: int) -> bool:
    """Return whether ONNX shape inference rejects `node`, given our static dims, which onnxruntime may not know."""
    schema = get_schema(node.op_type, opset)
    if (
        schema is None
        or node.domain
        or get_subgraphs(node)
        or any(not get_value_info(x).dtype for x in get_present_inputs(node))
    ):
        return False
    node_proto = make_single_node(node.op_type, node.inputs, serialize_attributes(node), len(node.outputs))
    types, constants = {}, {}
    for name, value_info in (
        (name, get_value_info(x)) for name, x in zip(node_proto.input, node.inputs, strict=True) if x is not None
    ):
        shape = (
            None if value_info.shape is None else [dim if isinstance(dim, int) else None for dim in value_info.shape]
        )
        types[name] = onnx.helper.make_tensor_type_proto(value_info.dtype or 0, shape)
        if value_info.array is not None:
            constants[name] = onnx.numpy_helper.from_array(value_info.array, name)
    try:
        onnx.shape_inference.infer_node_outputs(schema, node_proto, types, constants)
    except onnx.shape_inference.InferenceError:
        return True
    return False


def _has_invalid_constant(node: ir.Node) -> bool:
    """Detect a constant index outside a static axis, or a constant shape that no input size can be reshaped to."""
    if node.op_type not in ("Gather", "GatherElements", "Reshape"):
        return False
    data, operand = get_inputs(node, 2)
    shape, constant = get_shape(data), get_constant(operand)
    if node.op_type == "Reshape":
        static_size = dims.get_static_size(tuple(dim for dim in shape if isinstance(dim, int)))
        return bool(static_size and (constant > 0).all() and constant.prod() % static_size)
    size = shape[get_axis(node, len(shape))]
    return isinstance(size, int) and bool(((constant < -size) | (constant >= size)).any())


def _has_excess_index_depth(node: ir.Node) -> bool:
    """Return whether the index tuples of a GatherND or ScatterND are longer than the rank of its data."""
    if node.op_type not in ("GatherND", "ScatterND"):
        return False
    data, indices = get_inputs(node, 2)
    index_depth = get_shape(indices)[-1]
    return isinstance(index_depth, int) and index_depth > len(get_shape(data))


def is_input_independent_failure(model: ir.Model, failure: OrtError, config: TargetConfig) -> bool:
    """Return True only if `failure`, raised by a run of `model`, provably occurs for all inputs.

    `config` gives the model's opset. Nodes in subgraphs are not analyzed, since the inputs decide whether they run.
    """
    if failure.node and ErrorCategory.UNSUPPORTED_TYPE in failure.category:
        return True
    model = model.clone()
    node = next((candidate for candidate in model.graph if get_node_label(candidate) == failure.node), None)
    if node is None or ErrorCategory.OUT_OF_MEMORY in failure.category:
        return False
    init_model_info(model)
    GraphRewriter(model.graph, config).apply_rules(())
    with contextlib.suppress(UnknownError, onnx.checker.ValidationError, *MALFORMED_NODE_ERRORS):
        checks = (_has_fixed_inputs, _has_invalid_constant, _has_excess_index_depth)
        return _fails_shape_inference(node, config.opset) or any(check(node) for check in checks)
    return False
