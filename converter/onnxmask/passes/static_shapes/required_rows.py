"""A backward analysis of how many rows of each value the graph's outputs need."""

from collections.abc import Mapping

import onnx_ir as ir

from onnxmask.graph.nodes import get_operator, get_subgraphs
from onnxmask.passes.static_shapes.rows import ALL_ROWS
from onnxmask.passes.static_shapes.state import PaddingState, RowRequirement

_UNUSED = RowRequirement(0, needs_count=False)


def _get_input_requirement(
    state: PaddingState, node: ir.Node, index: int, output_requirements: list[RowRequirement]
) -> RowRequirement:
    if get_operator(node) in ("Shape", "Size"):
        return RowRequirement(0, needs_count=True)
    if node not in state.rowwise_nodes or (node, index) in state.fully_read_inputs:
        return RowRequirement()
    limit, row_count = state.rowwise_nodes[node], max(requirement.row_count for requirement in output_requirements)
    needs_count = any(requirement.needs_count for requirement in output_requirements)
    if limit == ALL_ROWS:
        return RowRequirement(row_count, needs_count)
    # The count of x[:limit] depends on no later row.
    return RowRequirement(limit if needs_count else min(row_count, limit), needs_count=False)


def compute_required_rows(
    state: PaddingState, graph: ir.Graph, outputs: Mapping[ir.Value, RowRequirement]
) -> dict[ir.Value, RowRequirement]:
    """Propagate the requirements in `outputs` backward to every value of `graph`.

    `state` is that of a completed traversal, which has found the row-wise nodes.
    """
    requirements = dict(outputs)

    def add_requirement(value: ir.Value, requirement: RowRequirement) -> None:
        previous = requirements.get(value, _UNUSED)
        requirements[value] = RowRequirement(
            max(requirement.row_count, previous.row_count), requirement.needs_count or previous.needs_count
        )

    def visit_node(node: ir.Node) -> None:
        output_requirements = [requirements.setdefault(value, _UNUSED) for value in node.outputs]
        for branch in get_subgraphs(node):
            for branch_output, result in zip(branch.outputs, node.outputs, strict=False):
                is_forwarded = len(state[result].padded_axes) == 1 and state[branch_output].value is state[result].value
                add_requirement(branch_output, requirements[result] if is_forwarded else RowRequirement())
            for inner in reversed(branch):
                visit_node(inner)
        for index, value in enumerate(node.inputs):
            if value is not None:
                add_requirement(value, _get_input_requirement(state, node, index, output_requirements))

    for node in reversed(graph):
        visit_node(node)
    return requirements
