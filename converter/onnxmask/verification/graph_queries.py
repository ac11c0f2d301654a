"""Graph queries that the inputs, the reference and the comparison share."""

import onnx_ir as ir

from onnxmask.graph.nodes import (
    get_attribute,
    get_operator,
    get_present_inputs,
    get_subgraphs,
    iter_all_inputs,
)


def get_stored_tensor(value: ir.Value) -> ir.TensorProtocol | None:
    """Return the tensor of `value` if it is an initializer or the output of a Constant."""
    node = value.producer()
    if node is None:
        return value.const_value if value.is_initializer() else None
    tensor: ir.TensorProtocol | None = get_attribute(node, "value") if get_operator(node) == "Constant" else None
    return tensor


def is_constant(value: ir.Value) -> bool:
    """Return whether `value` comes from a Constant, or is an initializer that a feed cannot replace."""
    node = value.producer()
    return get_operator(node) == "Constant" if node else value.is_initializer() and not value.is_graph_input()


def list_consumed_values(node: ir.Node) -> list[ir.Value]:
    """Return the values of its own graph that `node` consumes, directly or in its subgraphs."""
    if not get_subgraphs(node):
        return get_present_inputs(node)
    return [value for value in iter_all_inputs(node) if value.graph is node.graph]
