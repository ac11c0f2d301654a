"""Traverses a graph, and builds a padded copy of each node that depends on a selection."""

from collections.abc import Collection

import onnx_ir as ir

from onnxmask.analysis import dims
from onnxmask.analysis.data_propagation import get_true_count
from onnxmask.analysis.dims import Symbol
from onnxmask.analysis.value_info import get_value_info
from onnxmask.graph.nodes import (
    UnknownError,
    get_operator,
    get_present_inputs,
    get_subgraphs,
    is_used,
    iter_all_inputs,
    iter_nodes,
)
from onnxmask.operators.data_dependent import has_data_dependent_shape
from onnxmask.operators.definition import DATA_DEPENDENT_OUTPUTS
from onnxmask.passes.static_shapes import gather_scatter, reductions, reshapes, shape_ops, slices  # noqa: F401  The imports register handlers.
from onnxmask.passes.static_shapes.bounds import UNBOUNDED_REASON
from onnxmask.passes.static_shapes.branches import SUBGRAPH_REASON, pad_if
from onnxmask.passes.static_shapes.ranking import PADDED_KEY
from onnxmask.passes.static_shapes.rows import PaddedTensor
from onnxmask.passes.static_shapes.rowwise import pad_rowwise
from onnxmask.passes.static_shapes.selections import build_selection_axis
from onnxmask.passes.static_shapes.state import HANDLERS, PaddingState
from onnxmask.rewriter.builder import BUILT_KEY
from onnxmask.rewriter.failures import UNEXPECTED_ERRORS, classify_error
from onnxmask_ops.operators import EXPAND, FILL

# The inputs whose values determine the output shape.
_SIZE_INPUTS = {
    **dict.fromkeys(("ConstantOfShape", FILL.op_type, "HannWindow", "HammingWindow", "BlackmanWindow"), slice(1)),
    **dict.fromkeys(("Reshape", "Expand", EXPAND.op_type, "Tile", "TopK", "Split", "Pad", "OneHot"), slice(1, 2)),
    **dict.fromkeys(("Slice", "Resize", "Upsample", "CenterCropPad", "SplitToSequence", "DFT"), slice(1, None)),
    "Range": slice(None),
}


class UnsupportedNodeError(Exception):
    """A node that depends on a selection cannot be padded."""

    def __init__(self, node: ir.Node, reason: str, cause: Exception | None = None) -> None:
        """Record the `reason` why `node` cannot be padded. `cause` is the error to raise, if it was unexpected."""
        super().__init__(reason)
        self.node, self.reason, self.cause = node, reason, cause


def _get_count_symbol(node: ir.Node) -> Symbol | None:
    """Return the symbol for the number of true elements in a mask, if `node` sums that mask."""
    symbolic_value = get_value_info(node.outputs[0]).symbolic_value if get_operator(node) == "ReduceSum" else None
    return symbolic_value[0] if symbolic_value and isinstance(symbolic_value[0], Symbol) else None


def is_selection(node: ir.Node) -> bool:
    """Return whether `node` introduces a data-dependent size that is not yet padded."""
    if get_operator(node) == "NonMaxSuppression":
        return PADDED_KEY not in node.metadata_props
    if _get_count_symbol(node) is not None:  # a rule may have built it from a selection whose size alone was used
        return BUILT_KEY in node.meta
    return get_operator(node) in DATA_DEPENDENT_OUTPUTS and (
        has_data_dependent_shape(node) or not any(map(is_used, node.outputs))
    )


def find_selections(node: ir.Node) -> list[ir.Node]:
    """Return the selections in the subgraphs of `node`, followed by `node` if it is one."""
    return list(filter(is_selection, iter_nodes([node])))


def _is_sized_by_count(state: PaddingState, node: ir.Node) -> bool:
    size_inputs = node.inputs[_SIZE_INPUTS.get(get_operator(node), slice(0))]
    if get_subgraphs(node):
        size_inputs = get_present_inputs(node)[: 1 if node.op_type == "If" else 2]
    return not state.count_dependent.isdisjoint(size_inputs) and not all(
        dims.is_static(get_value_info(value).shape) for value in node.outputs
    )


def _dispatch_node(state: PaddingState, node: ir.Node) -> list[PaddedTensor]:
    op_type = get_operator(node)
    if op_type == "If":
        return pad_if(state, node, pad_node)
    if get_subgraphs(node):
        raise UnknownError(SUBGRAPH_REASON)
    has_padded_input = any(state[value].padded_axes for value in get_present_inputs(node))
    if op_type in HANDLERS and (
        has_padded_input or is_selection(node) or op_type not in ("Unique", "NonMaxSuppression")
    ):
        return list(HANDLERS[op_type](state, node))
    if _is_sized_by_count(state, node):
        raise UnknownError(UNBOUNDED_REASON)
    return pad_rowwise(state, node)


def _mark_count_dependent(state: PaddingState, node: ir.Node) -> None:
    if get_operator(node) in ("Shape", "Size"):
        depends_on_count = bool(state[get_present_inputs(node)[0]].padded_axes)
    else:
        depends_on_count = not state.count_dependent.isdisjoint(iter_all_inputs(node))
    if depends_on_count:
        state.count_dependent.update(value for value in node.outputs if get_value_info(value).array is None)


def pad_node(state: PaddingState, node: ir.Node) -> None:
    """Build the padded copy of `node` and record its outputs in `state`, or raise `UnsupportedNodeError`."""
    try:
        for old, new in zip(node.outputs, _dispatch_node(state, node), strict=False):
            state.set_padded(old, new)
    except UnknownError as error:
        raise UnsupportedNodeError(node, str(error)) from error
    except UNEXPECTED_ERRORS as error:
        failure = classify_error(error, node, state.opset, "pad_to")
        raise UnsupportedNodeError(node, str(failure), failure) from error
    _mark_count_dependent(state, node)


def _record_mask_count(state: PaddingState, node: ir.Node, count: Symbol) -> None:
    """Record that `node`, a mask.sum(), is the count of what that mask selects, although it reads no selection."""
    state.count_dependent.add(node.outputs[0])
    if not state[mask := get_present_inputs(node)[0]].padded_axes:
        state.axes_by_symbol.setdefault(count, build_selection_axis(state, mask))


def propagate_padding(state: PaddingState, graph: ir.Graph, skipped: Collection[ir.Node]) -> None:
    """Pad each node of `graph` that depends on a selection, and record the results in `state`.

    The selections in `skipped` stay dynamic.
    """
    selections_by_node = {
        node: selections
        for node in graph
        if (selections := find_selections(node)) and not any(selection in skipped for selection in selections)
    }
    counts = {
        _get_count_symbol(selection) or get_true_count(get_present_inputs(selection)[-1])
        for selections in selections_by_node.values()
        for selection in selections
    }
    for node in graph:
        selects = any(_get_count_symbol(selection) is None for selection in selections_by_node.get(node, ()))
        if (
            selects
            or any(state[value].padded_axes for value in iter_all_inputs(node))
            or _is_sized_by_count(state, node)
        ):
            pad_node(state, node)
        elif node.outputs:
            _mark_count_dependent(state, node)
        if (count := _get_count_symbol(node)) is not None and count in counts:
            _record_mask_count(state, node, count)
        for value in node.outputs:
            if value.is_graph_output() and len(state[value].padded_axes) > 1:
                raise UnsupportedNodeError(
                    node, f"the output {value.name!r} has two data-dependent axes, but only one count output"
                )
