"""Clears declared sizes and ranks that are not proven. A tracer declares those of its example inputs."""

from collections import defaultdict
from collections.abc import Collection

import onnx_ir as ir

from onnxmask.analysis.dims import Dim, Symbol
from onnxmask.analysis.value_info import get_value_info
from onnxmask.graph.nodes import get_subgraphs, is_foreign, iter_all_inputs, iter_nodes


def find_traced_value_names(graph: ir.Graph) -> set[str | None]:
    """Return the names of the outputs of foreign nodes in `graph`, and of all values that depend on them."""
    traced: set[ir.Value] = set()
    for node in iter_nodes(graph):
        if is_foreign(node) or (traced and any(value in traced for value in iter_all_inputs(node))):
            traced.update(node.outputs)
    return {value.name for value in traced}


def clear_unproven_shapes(graph: ir.Graph, traced_names: Collection[str | None]) -> None:
    """Reduce the declared shapes in `graph` to what shape inference proves.

    onnxruntime folds declared sizes into new nodes and reuses buffers by them, so a wrong size changes results. A graph
    output with no consumer keeps its declaration, unless that is provably wrong or the output is in `traced_names`.
    """
    ambiguous = _find_ambiguous_dim_names(graph)
    for node in iter_nodes(graph):
        first_carried = 2 if node.op_type == "Loop" else 0  # skip the iteration number and the condition
        carried = [value for subgraph in get_subgraphs(node) for value in subgraph.inputs[first_carried:]]
        for value in (*node.outputs, *carried):
            is_output = value.graph is graph and value.is_graph_output()
            stale = _contradicts_inferred_shape(value) or (value.name in traced_names and not is_foreign(node))
            if is_output and not (stale or value.uses()):
                continue
            if value.shape is not None and isinstance(value.type, ir.TensorType):
                declared = [None if _get_dim_name(dim) in ambiguous else dim for dim in value.shape]
                value.shape = _get_proven_shape(value, ir.Shape(declared), keep_rank=is_output)


def _get_dim_name(dim: int | ir.SymbolicDim) -> str | None:
    return None if isinstance(dim, int) else dim.value


def _find_ambiguous_dim_names(graph: ir.Graph) -> set[str | None]:
    """Return the dim names that are declared for several independent sizes: input dims or selection counts."""
    symbols_by_name: dict[str | None, set[Symbol]] = defaultdict(set)
    for value in (*graph.inputs, *(value for node in iter_nodes(graph) for value in node.outputs)):
        for declared, inferred in zip(value.shape or (), get_value_info(value).shape or (), strict=False):
            if isinstance(inferred, Symbol) and (inferred.name or inferred.is_count) and _get_dim_name(declared):
                symbols_by_name[_get_dim_name(declared)].add(inferred)
    return {name for name, symbols in symbols_by_name.items() if len(symbols) > 1}


def _contradicts_inferred_shape(value: ir.Value) -> bool:
    inferred = get_value_info(value).shape
    if inferred is None or value.shape is None:
        return False
    pairs = zip(value.shape, inferred, strict=False)
    return len(inferred) != len(value.shape) or any(
        isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs
    )


def _get_proven_shape(value: ir.Value, declared: ir.Shape, keep_rank: bool) -> ir.Shape | None:
    """Return the inferred shape of `value`, with the dim names of `declared`.

    `keep_rank` keeps the declared rank if none is inferred, since ONNX requires a rank on each model output.
    """
    inferred = get_value_info(value).shape
    if inferred is None:
        return ir.Shape([None] * len(declared)) if keep_rank else None
    return ir.Shape(
        list(map(_get_proven_dim, declared if len(declared) == len(inferred) else [None] * len(inferred), inferred))
    )


def _get_proven_dim(declared: int | ir.SymbolicDim | None, inferred: Dim) -> int | ir.SymbolicDim | None:
    if isinstance(inferred, int):
        return inferred
    return None if isinstance(declared, int) else declared
