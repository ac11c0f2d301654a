"""The entry points of the pass. Pads the graph's outputs, and adds a count output for each."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping

import onnx_ir as ir

from onnxmask.analysis.value_info import get_rank, get_shape, get_value_info
from onnxmask.graph.dtypes import T
from onnxmask.graph.nodes import (
    detach_nodes,
    get_node_label,
    get_operator,
    get_subgraphs,
    is_foreign,
    is_used,
    iter_all_inputs,
    iter_nodes,
)
from onnxmask.operators.common import masks
from onnxmask.operators.data_dependent import has_data_dependent_shape
from onnxmask.passes.opsets import UPGRADE_OPSETS
from onnxmask.passes.static_shapes.constant_folding import fold_constant_sizes
from onnxmask.passes.static_shapes.cost_model import describe_extra_work
from onnxmask.passes.static_shapes.propagation import (
    UnsupportedNodeError,
    find_selections,
    is_selection,
    propagate_padding,
)
from onnxmask.passes.static_shapes.required_rows import compute_required_rows
from onnxmask.passes.static_shapes.state import PaddingState, RowRequirement
from onnxmask.report import COUNT_SUFFIX
from onnxmask.rewriter.builder import Builder, TargetConfig
from onnxmask.rewriter.registry import Declined, Region, graph_pass


def _run_propagation(graph: ir.Graph, state: PaddingState, skipped: Collection[ir.Node]) -> PaddingState:
    """Propagate padding through `graph` and return `state`. On failure, detach the new nodes."""
    try:
        propagate_padding(state, graph, skipped)
    except UnsupportedNodeError:
        detach_nodes(state.builder.nodes)
        raise
    return state


def _dry_run(graph: ir.Graph, config: TargetConfig, skipped: Collection[ir.Node]) -> PaddingState:
    """Propagate padding and discard the new nodes, to learn whether it succeeds and which nodes are row-wise."""
    builder = Builder(dataclasses.replace(config, opset=max(config.opset, UPGRADE_OPSETS[-1])))
    state = _run_propagation(graph, PaddingState(builder, config.opset, {}), skipped)
    detach_nodes(builder.nodes)
    return state


def _find_related_selections(graph: ir.Graph, unsupported: ir.Node) -> list[ir.Node]:
    """Return the selections that the node `unsupported` depends on, and the selections that depend on those."""
    while unsupported.graph is not graph:
        unsupported = next(
            node for node in graph if any(unsupported in iter_nodes(subgraph) for subgraph in get_subgraphs(node))
        )
    ancestors = {unsupported}
    for node in reversed(graph):
        if node in ancestors:
            ancestors.update(filter(None, (value.producer() for value in iter_all_inputs(node))))
    dynamic: set[ir.Value] = set()
    related = []
    for node in graph:
        selections = find_selections(node)
        if (selections and node in ancestors) or not dynamic.isdisjoint(iter_all_inputs(node)):
            dynamic.update(node.outputs)
            related += selections
    return related


def _make_declined(error: UnsupportedNodeError, selections: list[ir.Node]) -> Declined:
    node = error.node
    reported = next(filter(has_data_dependent_shape, selections), node)
    reason = f"--pad-to stops at node {get_node_label(node)!r} ({get_operator(node)}): {error.reason}"
    return Declined(reason, ir_node=reported)


def find_unpaddable_selection(graph: ir.Graph, config: TargetConfig) -> Declined | None:
    """Find a selection in `graph` that --pad-to would leave dynamic for `config`, without changing the graph.

    The reason names the first node that cannot be padded.
    """
    try:
        _dry_run(graph, config, ())
    except UnsupportedNodeError as error:
        return _make_declined(error, _find_related_selections(graph, error.node))
    for node in filter(is_foreign, filter(has_data_dependent_shape, iter_nodes(graph))):
        return _make_declined(UnsupportedNodeError(node, "it could not be converted"), [node])
    return None


def _declare_output_shape(new: ir.Value, old: ir.Value, sizes: Mapping[int, int]) -> None:
    """Declare the shape of `new`: that of `old`, overridden by static inferred dims and then by `sizes`."""
    declared = old.shape if old.shape and len(old.shape) == get_rank(new) else [None] * get_rank(new)
    shape = [dim if isinstance(dim, int) else declared[axis] for axis, dim in enumerate(get_shape(new))]
    new.shape = ir.Shape([sizes.get(axis, dim) for axis, dim in enumerate(shape)])


def _build_padded_output(state: PaddingState, old: ir.Value, size: int) -> tuple[ir.Value, ir.Value]:
    """Build the first `size` valid rows of the output `old`, padded with zeros, and their count."""
    builder, x = state.builder, state[old]
    ((axis, rows),) = x.padded_axes.items()
    padded = masks.gather_padded(builder, x.value, rows.find_first_rows(builder.constant(size, T.INT64)), axis)
    padded = builder.Identity(padded)
    _declare_output_shape(padded, old, {axis: size})
    count = builder.Identity(rows.count)
    count.type, count.shape = ir.TensorType(T.INT64), ir.Shape([])
    return padded, count


def _build_region(graph: ir.Graph, state: PaddingState, first_selection: ir.Node, size: int) -> Region:
    # A value with a padded axis needs no replacement, since its consumers are replaced too. An unused one is still
    # listed, so that its producer is removed.
    values = {
        old: new.value
        for old, new in state.padded_tensors.items()
        if old.graph is graph and new.value is not old and not (new.padded_axes and is_used(old))
    }
    counts = {}
    for old in dict.fromkeys(graph.outputs):
        if state[old].padded_axes:
            values[old], counts[f"{old.name}{COUNT_SUFFIX}"] = _build_padded_output(state, old, size)
        elif old in values and get_value_info(values[old]).shape is not None:
            values[old] = state.builder.Identity(values[old])
            _declare_output_shape(values[old], old, {})
    return Region(first_selection, state.builder, values, counts, describe_extra_work(graph, state))


@graph_pass(name="pad_to", is_requested=lambda config: config.pad_to is not None)
def make_shapes_static(graph: ir.Graph, config: TargetConfig) -> Iterator[Region | Declined]:
    """With --pad-to N, make data-dependent shapes static, and give outputs N rows

    N is `config.pad_to`. Yields at most one region of `graph`, and declines at the first node that cannot be padded.
    """
    if config.pad_to is None:
        return
    if any(map(is_selection, iter_nodes(graph))):
        fold_constant_sizes(graph, config.opset)
    skipped: set[ir.Node] = set()
    while selections := [node for node in iter_nodes(graph) if is_selection(node) and node not in skipped]:
        try:
            outputs = dict.fromkeys(graph.outputs, RowRequirement(config.pad_to, needs_count=True))
            required_rows = compute_required_rows(_dry_run(graph, config, skipped), graph, outputs)
            state = _run_propagation(graph, PaddingState(Builder(config), config.opset, required_rows), skipped)
        except UnsupportedNodeError as error:
            if error.cause is not None:
                raise error.cause from error
            dynamic = _find_related_selections(graph, error.node)
            if not skipped:
                yield _make_declined(error, dynamic)
            skipped.update(selections if skipped.issuperset(dynamic) else dynamic)
            continue
        if state.padded_tensors:
            yield _build_region(graph, state, selections[0], config.pad_to)
        else:
            detach_nodes(state.builder.nodes)
        return
