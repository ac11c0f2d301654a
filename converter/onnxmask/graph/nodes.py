"""Node accessors and graph traversal."""

import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import onnx_ir as ir

from onnxmask_ops.operators import DOMAIN, OPERATORS

ATEN, PRIM, TENSORFLOW, CAFFE2 = "aten::", "prim::", "tf::", "caffe2::"
_DOMAIN_PREFIXES = {
    "org.pytorch.aten": ATEN,
    "aten": ATEN,
    "org.pytorch.prim": PRIM,
    "prim": PRIM,
    "ai.onnx.converters.tensorflow": TENSORFLOW,
    "org.pytorch._caffe2": CAFFE2,
}
_GRAPH_TYPES = (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS)
# Framework operators that exporters leave in the standard domain.
_DOMAINLESS_PREFIXES = {
    **dict.fromkeys(("Fill", "ZerosLike", "OnesLike", "Select", "SelectV2"), TENSORFLOW),
    **dict.fromkeys(("UniqueV2", "UniqueWithCounts", "UniqueWithCountsV2"), TENSORFLOW),
    **dict.fromkeys(("ConstantFill", "GivenTensorFill"), CAFFE2),
    "ATen": ATEN,
}
_POSSIBLY_FOREIGN_OPS = {"Where", "Unique", *_DOMAINLESS_PREFIXES}


class UnknownError(Exception):
    """A required type, shape, constant or input is unknown. The rewriter reports the message as a decline reason."""


def get_canonical_name(domain: str, op_type: str) -> str | None:
    """Return `op_type` without its variant suffix if it names an onnxmask operator in `domain`, or else None."""
    name = re.sub(r"_\d+$", "", op_type) if domain == DOMAIN else None
    return name if name in OPERATORS else None


def get_operator(node: ir.Node) -> str:
    """Return the normalized operator name of `node`: "Where", "onnxmask_Where", "aten::where" or "tf::Where"."""
    name, domain = node.op_type, node.domain
    if not domain and name[:1].isupper() and name not in _POSSIBLY_FOREIGN_OPS:
        return name
    if canonical_name := get_canonical_name(domain, name):
        return canonical_name
    if domain:
        prefix = _DOMAIN_PREFIXES.get(domain, f"{domain}::")
    elif (name == "Where" and len(node.inputs) == 1) or (name == "Unique" and "out_idx" in node.attributes):
        prefix = TENSORFLOW
    else:
        prefix = _DOMAINLESS_PREFIXES.get(name, "" if name[:1].isupper() else ATEN)
    if prefix == ATEN:
        name = str(get_attribute(node, "operator", name)).removeprefix(ATEN)
        name = name if name.endswith("__") else name.removesuffix("_")
    return prefix + name


def is_foreign(node: ir.Node) -> bool:
    """Check whether `node` is a PyTorch, TensorFlow or Caffe2 operator that the exporter left in the model."""
    return get_operator(node).startswith((ATEN, PRIM, TENSORFLOW, CAFFE2))


def get_node_label(node: ir.Node) -> str:
    """Return the name of `node` for messages: its own, or else its first named output's, or else its op type."""
    return node.name or next((value.name for value in node.outputs if value.name), node.op_type)


def get_attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    """Return the value of the attribute `name` of `node`, or `default` if it has none."""
    attribute = node.attributes.get(name)
    return default if attribute is None or attribute.value is None else attribute.value


def serialize_attributes(node: ir.Node) -> tuple[bytes, ...]:
    """Serialize the attributes of `node`, except references, for use as a cache key."""
    attributes = (attribute for attribute in node.attributes.values() if not attribute.is_ref())
    return tuple(ir.serde.serialize_attribute(attribute).SerializeToString() for attribute in attributes)


def get_optional_input(node: ir.Node, index: int) -> ir.Value | None:
    """Return the input of `node` at `index`, or None if it is omitted."""
    return node.inputs[index] if index < len(node.inputs) else None


def get_inputs(node: ir.Node, count: int) -> list[ir.Value]:
    """Return the first `count` inputs of `node`. Raise UnknownError if any of them is omitted."""
    values = [value for value in node.inputs[:count] if value is not None]
    if len(values) < count:
        raise UnknownError(f"it needs {count} inputs, but has {len(values)}")
    return values


def get_present_inputs(node: ir.Node) -> list[ir.Value]:
    """Return the inputs of `node` that are not omitted."""
    return [value for value in node.inputs if value is not None]


def get_axis(node: ir.Node, rank: int, default: int = 0) -> int:
    """Return the `axis` attribute of `node`, or `default`, normalized to the range [0, `rank`)."""
    axis: int = get_attribute(node, "axis", default)
    return range(rank)[axis]


def get_uses(value: ir.Value) -> Collection[tuple[ir.Node, int]]:
    """Return the (consumer, input index) pairs of `value` without copying them.

    onnx-ir's public `uses()` makes a copy, which takes quadratic time for a value with many consumers.
    """
    return value._uses


def is_used(value: ir.Value) -> bool:
    """Check whether `value` has a consumer or is a graph output."""
    return bool(get_uses(value)) or value.is_graph_output()


def get_subgraphs(node: ir.Node) -> list[ir.Graph]:
    """Return the graphs in the attributes of `node`."""
    graphs: list[ir.Graph] = []
    for attribute in node.attributes.data.values():
        if attribute.type in _GRAPH_TYPES and attribute.value is not None:
            graphs += [attribute.value] if attribute.type == ir.AttributeType.GRAPH else attribute.value
    return graphs


def iter_graphs(graph: ir.Graph) -> Iterator[ir.Graph]:
    """Yield `graph` and, recursively, its subgraphs."""
    yield graph
    for node in graph:
        for subgraph in get_subgraphs(node):
            yield from iter_graphs(subgraph)


def iter_model_graphs(model: ir.Model) -> Iterator[ir.Graph]:
    """Yield the main graph of `model`, the body of each function, and all their subgraphs."""
    for root_graph in (model.graph, *(function.graph for function in model.functions.values())):
        yield from iter_graphs(root_graph)


def list_values(graph: ir.Graph) -> list[ir.Value]:
    """List the inputs, initializers and node outputs of `graph`, excluding those of its subgraphs."""
    return [*graph.inputs, *graph.initializers.values(), *(value for node in graph for value in node.outputs)]


def iter_nodes(nodes: Iterable[ir.Node]) -> Iterator[ir.Node]:
    """Yield `nodes`, such as a graph's, recursively in execution order, each after the nodes of its subgraphs."""
    for node in nodes:
        for subgraph in get_subgraphs(node):
            yield from iter_nodes(subgraph)
        yield node


def iter_all_inputs(node: ir.Node) -> Iterator[ir.Value]:
    """Yield the inputs of `node` and of every node in its subgraphs."""
    yield from get_present_inputs(node)
    for graph in get_subgraphs(node):
        for inner_node in graph:
            yield from iter_all_inputs(inner_node)


def detach_nodes(nodes: Iterable[ir.Node]) -> None:
    """Clear the inputs of discarded `nodes`, so that they no longer count as consumers."""
    for node in nodes:
        for index in range(len(node.inputs)):
            node.replace_input_with(index, None)
