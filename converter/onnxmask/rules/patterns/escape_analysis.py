"""Escape analysis for selected indices and elements, whose length depends on the data.

A rewrite removes such a value from the graph only if every use of it can be rewritten.
"""

from collections.abc import Callable

import onnx_ir as ir

from onnxmask.analysis.dataflow import SuccessorFunction, is_reachable
from onnxmask.graph.nodes import get_operator, get_present_inputs
from onnxmask.graph.op_types import REDUCTION_OPS, RESHAPE_OPS
from onnxmask.rewriter.builder import Builder
from onnxmask.rules.patterns.lifting import find_masked_read, is_elementwise
from onnxmask.rules.patterns.selections import (
    find_data_dependent_origin,
    is_index_rearrangement,
    match_mask_selection,
    match_masked_read,
)

MASKABLE_REDUCTIONS = REDUCTION_OPS - {"ReduceLogSumExp"}
SIZE_OPS = ("Shape", "Size")

type _NodePredicate = Callable[[ir.Node], bool]


def _make_escape_search(is_sink: _NodePredicate, is_transparent: _NodePredicate) -> SuccessorFunction:
    """Return a search for a use that escapes.

    A path does not escape if it goes only through `is_transparent` nodes and ends at an `is_sink` node.
    """

    def get_successors(value: ir.Value) -> bool | list[ir.Value]:
        consumers = [node for node in value.consumers() if not is_sink(node)]
        if value.is_graph_output() or not all(map(is_transparent, consumers)):
            return True
        return [output for node in consumers for output in node.outputs]

    return get_successors


def _is_read(node: ir.Node) -> bool:
    return match_masked_read(node.outputs[0]) is not None


def _is_size_query(node: ir.Node) -> bool:
    return get_operator(node) in SIZE_OPS


def _is_reduction(node: ir.Node) -> bool:
    return _is_size_query(node) or (
        get_operator(node) in MASKABLE_REDUCTIONS and find_masked_read(get_present_inputs(node)[0]) is not None
    )


def _is_write(node: ir.Node) -> bool:
    return (
        get_operator(node) == "ScatterND"
        and match_mask_selection(get_present_inputs(node)[1], get_present_inputs(node)[0]) is not None
    )


def _preserves_rows(node: ir.Node) -> bool:
    return is_index_rearrangement(node) or is_elementwise(node) or _is_read(node)


COUNT_USES = _make_escape_search(_is_size_query, lambda node: is_index_rearrangement(node) or _is_read(node))
READ_USES = _make_escape_search(lambda node: _is_read(node) or _is_size_query(node), is_index_rearrangement)
REDUCTION_USES = _make_escape_search(_is_reduction, _preserves_rows)
WRITE_USES = _make_escape_search(
    lambda node: _is_write(node) or _is_reduction(node),
    lambda node: _preserves_rows(node) or get_operator(node) in (*RESHAPE_OPS, "Expand", "Slice"),
)


def has_only_uses(allowed_uses: SuccessorFunction, value: ir.Value, builder: Builder) -> bool:
    """Return whether the data-dependent origin of `value` has only allowed uses, so that rewriting them removes it.

    Args:
        allowed_uses: `COUNT_USES`, `READ_USES`, `REDUCTION_USES` or `WRITE_USES`.
        value: A masked read, or indices that come from NonZero.
        builder: The builder whose cache holds the results of earlier searches.
    """
    return not is_reachable(find_data_dependent_origin(value), allowed_uses, builder.cache)
