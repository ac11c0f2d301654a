"""Corrects declared types and shapes after a repair. The exporter declared those of the faulty node's outputs."""

from collections.abc import Iterable

import onnx_ir as ir

from onnxmask.analysis.value_info import get_declared_dtype, get_value_info
from onnxmask.graph.nodes import get_subgraphs, iter_all_inputs, iter_nodes
from onnxmask.passes.declared_shapes import clear_unproven_shapes
from onnxmask.rewriter.graph_rewriter import RewriteStep

_REPAIR_RULE_NAMES = {"bool_operand", "int64_size", "gather_by_mask", "expand_keeping_size", "where_on_rows"}


def _find_downstream_values(graph: ir.Graph, steps: Iterable[RewriteStep]) -> set[ir.Value]:
    """Return the outputs of the nodes that `steps` repaired, and all values that depend on them.

    The outputs are matched by name, since a replacement takes the name of the value that it replaces.
    """
    names = {value.name for step in steps if step.rule.name in _REPAIR_RULE_NAMES for value in step.node.outputs}
    downstream: set[ir.Value] = set()
    for node in iter_nodes(graph) if names else ():
        inputs = (*iter_all_inputs(node), *(value for subgraph in get_subgraphs(node) for value in subgraph.outputs))
        if any(value.name in names for value in node.outputs) or not downstream.isdisjoint(inputs):
            downstream.update(node.outputs)
    return downstream


def redeclare_repaired_values(graph: ir.Graph, steps: Iterable[RewriteStep]) -> None:
    """Correct the declared types, and clear the unproven shapes, downstream of the repairs among `steps` in `graph`."""
    values = _find_downstream_values(graph, steps)
    for value in values:
        dtype = get_value_info(value).dtype
        if dtype is not None and get_declared_dtype(value) not in (None, dtype):
            value.type = ir.TensorType(dtype)
    if values:
        clear_unproven_shapes(graph, {value.name for value in values})
