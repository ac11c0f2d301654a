"""Structural validation: a model must be an acyclic graph within the documented limits."""

import functools
import graphlib
from typing import Any

import onnx_ir as ir
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from onnxmask.analysis.validation import validate_node
from onnxmask.errors import FileError
from onnxmask.graph.nodes import get_node_label, get_present_inputs, get_subgraphs, iter_graphs, iter_nodes

MAX_SUBGRAPH_DEPTH = 30  # protobuf itself stops reading a little deeper
MAX_FUNCTION_DEPTH = 64
MAX_NODE_COUNT = 1_000_000  # with every function inlined


@functools.cache
def _list_text_fields(descriptor: Any) -> list[tuple[str, bool]]:
    """List the string and message fields of `descriptor`, as (name, whether the field is singular)."""
    field_types = (FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_MESSAGE)
    return [(field.name, field.has_presence) for field in descriptor.fields if field.type in field_types]


def check_utf8(message: Message) -> None:
    """Raise FileError if a string in `message` is not UTF-8. protobuf reads it as bytes and then cannot write it."""
    for name, is_singular in _list_text_fields(message.DESCRIPTOR):
        if is_singular and not message.HasField(name):
            continue
        for value in [getattr(message, name)] if is_singular else getattr(message, name):
            if isinstance(value, bytes):
                raise FileError(f"it is corrupt: its {name} {value[:60]!r} is not UTF-8")
            if not isinstance(value, str):
                check_utf8(value)


def _check_graph(graph: ir.Graph, outer_scopes: list[set[ir.Value]]) -> bool:
    """Validate the nodes of `graph`, and return whether they are topologically sorted."""
    if len(outer_scopes) > MAX_SUBGRAPH_DEPTH:
        raise FileError(f"its subgraphs nest more than {MAX_SUBGRAPH_DEPTH} deep, which is the limit")
    defined, is_sorted = {*graph.inputs, *graph.initializers.values()}, True
    scopes = [defined, *outer_scopes]
    for node in graph:
        validate_node(node)
        for value in get_present_inputs(node):
            if not any(value in scope for scope in scopes):
                if value.producer() is None:
                    raise FileError(f"node {get_node_label(node)!r} reads {value.name!r}, which nothing defines")
                is_sorted = False
        for subgraph in get_subgraphs(node):
            is_sorted &= _check_graph(subgraph, scopes)
        defined.update(node.outputs)
    for value in graph.outputs:
        if not any(value in scope for scope in scopes) and value.producer() is None:
            raise FileError(f"nothing defines the output {value.name!r}")
    return is_sorted


def _check_functions(model: ir.Model) -> None:
    """Raise FileError if the functions of `model` are recursive, or exceed the depth or node count limit."""
    graphs: dict[ir.OperatorIdentifier | None, ir.Graph] = {
        key: function.graph for key, function in model.functions.items()
    }
    graphs[None] = model.graph
    calls = {
        key: [node.op_identifier() for node in iter_nodes(graph) if node.op_identifier() in model.functions]
        for key, graph in graphs.items()
    }
    try:
        order = list(graphlib.TopologicalSorter(calls).static_order())
    except graphlib.CycleError as error:
        raise FileError(
            f"its functions are recursive: {' calls '.join(repr(key[1]) for key in error.args[1][::-1])}"
        ) from None
    depths: dict[ir.OperatorIdentifier | None, int] = {}
    node_counts: dict[ir.OperatorIdentifier | None, int] = {}
    for key in order:
        depths[key] = max((depths[callee] + 1 for callee in calls[key]), default=0)
        node_counts[key] = sum(map(len, iter_graphs(graphs[key]))) + sum(node_counts[callee] for callee in calls[key])
        if depths[key] > MAX_FUNCTION_DEPTH:
            raise FileError(f"its functions nest more than {MAX_FUNCTION_DEPTH} deep, which is the limit")
        if node_counts[key] > MAX_NODE_COUNT:
            raise FileError(f"with its functions inlined it has more than {MAX_NODE_COUNT:,} nodes, which is the limit")


def check_structure(model: ir.Model) -> None:
    """Raise FileError if `model` is structurally invalid. Sort its nodes if they are not in topological order."""
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        if not _check_graph(graph, []):
            try:
                graph.sort()
            except ValueError:
                raise FileError("its graph has a cycle: some node depends on its own result") from None
    _check_functions(model)
