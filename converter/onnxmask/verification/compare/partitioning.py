"""Partitions two models at the values that they share by name, into pairs of subgraphs that should be equivalent."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from onnxmask.analysis.value_info import MAX_CONSTANT_SIZE
from onnxmask.graph.nodes import is_used
from onnxmask.report import COUNT_SUFFIX
from onnxmask.verification.graph_queries import get_stored_tensor, is_constant, list_consumed_values


def _get_tensor_key(tensor: ir.TensorProtocol) -> tuple[Any, ...]:
    data = tensor.numpy() if tensor.size <= MAX_CONSTANT_SIZE else None
    elements = data if data is None else (tuple(data.flat) if data.dtype == object else data.tobytes())
    return tensor.dtype, tuple(tensor.shape), elements


def _get_attribute_key(attribute: ir.Attr) -> Hashable:
    if attribute.type == ir.AttributeType.GRAPH:
        return tuple(map(_get_operand_key, attribute.value.outputs)), tuple(map(compute_signature, attribute.value))
    return _get_tensor_key(attribute.value) if attribute.type == ir.AttributeType.TENSOR else repr(attribute.value)


def _get_operand_key(value: ir.Value | None) -> Hashable:
    """Identify a small constant by its elements, and any other value by its name."""
    tensor = get_stored_tensor(value) if value is not None and is_constant(value) else None
    return _get_tensor_key(tensor) if tensor is not None and tensor.size <= MAX_CONSTANT_SIZE else value and value.name


def compute_signature(node: ir.Node) -> Hashable:
    """Return a key that is equal for `node` and a node of another model that computes the same named values."""
    attributes = frozenset(
        (name, _get_attribute_key(attribute))
        for name, attribute in node.attributes.items()
        if attribute.value is not None
    )
    outputs = tuple(value.name for value in node.outputs if is_used(value))
    return node.domain, node.op_type, attributes, tuple(map(_get_operand_key, node.inputs)), outputs


@dataclass
class Subgraph:
    """Some nodes of a graph, with the values that they consume and produce."""

    nodes: list[ir.Node]  # in execution order
    inputs: list[ir.Value]  # including initializers
    outputs: list[ir.Value]


class Partitioner:
    """Extracts subgraphs from one graph."""

    def __init__(self, graph: ir.Graph) -> None:
        self.order = {node: index for index, node in enumerate(graph)}
        values = (*graph.inputs, *graph.initializers.values(), *(value for node in graph for value in node.outputs))
        self.values = {str(value.name): value for value in values if value.name}

    def extract_subgraph(self, outputs: list[ir.Value], is_boundary: Callable[[ir.Value], bool]) -> Subgraph:
        """Return the subgraph that computes `outputs` from the nearest values for which `is_boundary` is true.

        The subgraph includes the Constant nodes that it needs.
        """
        nodes = {node for value in outputs if (node := value.producer())}
        queue, inputs = sorted(nodes, key=self.order.__getitem__), [value for value in outputs if not value.producer()]
        for node in queue:
            for value in list_consumed_values(node):
                producer = value.producer()
                if producer is None or (producer not in nodes and is_boundary(value) and not is_constant(value)):
                    inputs.append(value)
                elif producer not in nodes:
                    nodes.add(producer)
                    queue.append(producer)
        inputs = [value for value in dict.fromkeys(inputs) if value.producer() not in nodes]
        return Subgraph(sorted(nodes, key=self.order.__getitem__), inputs, outputs)


@dataclass
class SubgraphPair:
    """A subgraph of the source, and the subgraph of the converted model that replaces it."""

    source: Subgraph
    converted: Subgraph


def find_differing_pairs(source: Partitioner, converted: Partitioner) -> Iterator[SubgraphPair]:
    """Yield a pair for each node of `source` whose outputs `converted` computes differently."""

    def make_boundary_test(other: Partitioner) -> Callable[[ir.Value], bool]:
        return lambda value: value.name in other.values and is_used(other.values[str(value.name)])

    for node in source.order:
        outputs = [value for value in node.outputs if is_used(value) and make_boundary_test(converted)(value)]
        counterparts = [converted.values[str(value.name)] for value in outputs]
        producers = {value.producer() for value in counterparts}
        if all(
            producer is not None and compute_signature(producer) == compute_signature(node) for producer in producers
        ):
            continue
        if (
            is_constant(node.outputs[0])
            and all(map(is_constant, counterparts))
            and not node.outputs[0].is_graph_output()
        ):
            continue  # a constant belongs to the subgraphs that consume it
        count_names = [f"{value.name}{COUNT_SUFFIX}" for value in counterparts if value.is_graph_output()]
        counterparts += [
            converted.values[name] for name in count_names if name in converted.values and name not in source.values
        ]
        yield SubgraphPair(
            source.extract_subgraph(outputs, make_boundary_test(converted)),
            converted.extract_subgraph(counterparts, make_boundary_test(source)),
        )
