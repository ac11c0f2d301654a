"""Classifies an exception from a rule or pass as a malformed model or as an internal error."""

import itertools
import traceback
from collections.abc import Iterator
from pathlib import Path

import onnx_ir as ir

from onnxmask.analysis.validation import MALFORMED_NODE_ERRORS, find_schema_violation, has_schema
from onnxmask.errors import InternalError, ModelError, OnnxmaskError
from onnxmask.graph.nodes import UnknownError, get_node_label, get_present_inputs, iter_nodes
from onnxmask.report import Declined, DeclineKind
from onnxmask.rewriter.builder import BUILT_KEY

# The exceptions that either a malformed node or a bug can cause.
UNEXPECTED_ERRORS = (*MALFORMED_NODE_ERRORS, AssertionError, NameError, RuntimeError)
# The exceptions that an out-of-range argument causes. Without a schema, they are the only sign of a malformed node.
_ARGUMENT_ERRORS = (UnknownError, LookupError, ValueError, ArithmeticError)
_MAX_NEIGHBOR_COUNT = 64  # a rule reads only nearby nodes, and may fail on each of thousands


class MalformedNodeError(ModelError):
    """A node of the source model is invalid."""

    def __init__(self, node: ir.Node, violation: str) -> None:
        super().__init__(f"node {get_node_label(node)!r} ({node.op_type}) is malformed: {violation}")


def _iter_neighbors(root: ir.Node) -> Iterator[ir.Node]:
    """Yield `root`, then its transitive producers and consumers in breadth-first order."""
    queue, visited = [root], {root}
    for node in queue:
        yield node
        producers = [value.producer() for value in get_present_inputs(node)]
        consumers = [consumer for value in node.outputs for consumer in value.consumers()]
        for neighbor in (*producers, *consumers):
            if neighbor is not None and neighbor not in visited:
                visited.add(neighbor)
                queue.append(neighbor)


def classify_error(error: Exception, scope: ir.Node | ir.Graph, opset: int, rule_name: str | None) -> OnnxmaskError:
    """Return a MalformedNodeError if an invalid node explains `error`, and otherwise an InternalError.

    Args:
        error: The exception. An OnnxmaskError is returned unchanged.
        scope: The node that was being processed, or the graph if the node is not known.
        opset: The model's opset.
        rule_name: The rule or pass that raised `error`, or None if the diagnostics did.
    """
    if isinstance(error, OnnxmaskError):
        return error
    nodes = (
        itertools.islice(_iter_neighbors(scope), _MAX_NEIGHBOR_COUNT)
        if isinstance(scope, ir.Node)
        else iter_nodes(scope)
    )
    for node in nodes:
        if BUILT_KEY not in node.meta and (violation := find_schema_violation(node, opset)):
            return MalformedNodeError(node, violation)
    location = ""
    if isinstance(scope, ir.Node):
        if isinstance(error, _ARGUMENT_ERRORS) and BUILT_KEY not in scope.meta and not has_schema(scope, opset):
            return MalformedNodeError(scope, repr(error))
        location = f" at node {get_node_label(scope)!r}"
    frame = traceback.extract_tb(error.__traceback__)[-1]
    component = "the diagnostics" if rule_name is None else repr(rule_name)
    remedy = "" if rule_name is None else f" --skip {rule_name} avoids it."
    return InternalError(
        f"internal error in {component}{location}: {error!r} ({Path(frame.filename).name}:{frame.lineno}). "
        f"This is a bug, not a fault of the model.{remedy}",
        rule_name,
    )


def decline_failure(failure: MalformedNodeError | InternalError) -> Declined:
    """Return the `Declined` that reports `failure`."""
    kind = DeclineKind.INTERNAL_ERROR if isinstance(failure, InternalError) else DeclineKind.MALFORMED_NODE
    return Declined(str(failure), kind=kind)
