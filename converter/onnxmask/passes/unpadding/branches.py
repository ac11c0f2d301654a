"""Relates the branches of If nodes, in which layers may be unpadded, to the main graph."""

from collections.abc import Iterator

import onnx_ir as ir

from onnxmask.analysis.matching import is_no_op
from onnxmask.analysis.shape_inference import OWNER_KEY
from onnxmask.graph.nodes import get_operator, get_subgraphs

GENERATED_GRAPH_PREFIX = "onnxmask."  # of the names of the branches that an earlier conversion added


def iter_scopes(graph: ir.Graph) -> Iterator[ir.Graph]:
    """Yield `graph` and, recursively, the branches of its If nodes, except those that a conversion added."""
    yield graph
    for node in graph:
        for branch in get_subgraphs(node) if get_operator(node) == "If" else ():
            if not (branch.name or "").startswith(GENERATED_GRAPH_PREFIX):
                yield from iter_scopes(branch)


def get_main_graph(graph: ir.Graph) -> ir.Graph:
    """Return the outermost graph that encloses `graph`, or `graph` itself."""
    while (owner := graph.meta.get(OWNER_KEY)) is not None:
        graph = owner.graph
    return graph


def iter_output_uses(value: ir.Value, graph: ir.Graph) -> Iterator[ir.Value | ir.Node]:
    """Yield the model outputs that copy `value`, an output of `graph`, and the nodes outside `graph` that read it."""
    owner: ir.Node | None = graph.meta.get(OWNER_KEY)
    if owner is None:
        yield value
        return
    copies = [result for output, result in zip(graph.outputs, owner.outputs, strict=True) if output is value]
    for copy in copies:
        if copy.is_graph_output():
            assert owner.graph is not None
            yield from iter_output_uses(copy, owner.graph)
        for node in copy.consumers():
            if is_no_op(node) and node.graph is owner.graph and node.inputs[0] is copy:
                copies.append(node.outputs[0])
            else:
                yield node


def list_output_names(values: list[ir.Value], graph: ir.Graph) -> list[str]:
    """Return the names of the model outputs that copy `values`, which are outputs of `graph`."""
    return [str(use.name) for value in values for use in iter_output_uses(value, graph) if isinstance(use, ir.Value)]
