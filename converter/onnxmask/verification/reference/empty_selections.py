"""Separates failures on an empty selection, which are faults of the model, from rejections of unsuitable inputs."""

import contextlib

import onnx_ir as ir

from onnxmask.errors import ModelError
from onnxmask.graph.nodes import get_node_label, get_operator, get_present_inputs, iter_nodes
from onnxmask.runtime.failures import OrtError
from onnxmask.runtime.runner import Feeds
from onnxmask.verification.arrays import ValueMap, is_empty
from onnxmask.verification.inputs.dependencies import DependencyAnalysis
from onnxmask.verification.reference.interpreter import Interpreter, NodeError

# These have no result without an element, in any framework: x[m][0], x[m].argmax(), x[m].item().
_REQUIRE_ELEMENTS = {"Gather", "GatherElements", "GatherND", "ArgMax", "ArgMin", "TopK", "Squeeze", "SequenceAt"}


def _is_fault(node: ir.Node, values: ValueMap, dependencies: DependencyAnalysis) -> bool:
    """Return whether `node` consumed an empty selection that no other operand's size had to match."""
    inputs = get_present_inputs(node)
    if not any(
        value in dependencies.data_dependent and value in values and is_empty(values[value]) for value in inputs
    ):
        return False
    # The size of another operand may have to match that of the selection, as in x[m] = v.
    return get_operator(node) == "Reshape" or all(
        value in dependencies.data_dependent or not dependencies.get_root_inputs(value) for value in inputs
    )


def is_empty_selection_fault(
    error: ModelError, feeds: Feeds, dependencies: DependencyAnalysis, interpreter: Interpreter
) -> bool:
    """Return whether `error` names a node that consumed an empty selection, although no input in `feeds` is empty.

    `dependencies` and `interpreter` belong to the model that failed.
    """
    if not isinstance(error, OrtError | NodeError):
        return False
    graph = interpreter.model.graph
    consumers = (node for node in iter_nodes(graph) if not dependencies.data_dependent.isdisjoint(node.inputs))
    node = next((node for node in consumers if get_node_label(node) == error.node), None)
    if node is None or get_operator(node) in _REQUIRE_ELEMENTS or any(map(is_empty, feeds.values())):
        return False
    values = ValueMap({value: feeds[str(value.name)] for value in graph.inputs if value.name in feeds})
    with contextlib.suppress(ModelError):
        interpreter.run(graph, values)
    return _is_fault(node, values, dependencies)
