"""Estimates how much more a padded model computes than its source."""

from collections import Counter
from collections.abc import Collection, Iterable

import onnx_ir as ir

from onnxmask.analysis import dims
from onnxmask.analysis.value_info import get_value_info
from onnxmask.graph.nodes import get_attribute, get_operator, get_present_inputs, iter_nodes
from onnxmask.passes.static_shapes.rows import PaddedAxis
from onnxmask.passes.static_shapes.state import PaddingState


def _count_products(node: ir.Node) -> dims.Dim | None:
    """Return the number of products in each output element, for the operators that dominate run time."""
    op_type, shapes = get_operator(node), [get_value_info(value).shape for value in get_present_inputs(node)]
    if len(shapes) < 2 or not shapes[0] or not shapes[1]:
        return None
    if op_type == "Gemm":
        return shapes[0][0 if get_attribute(node, "transA") else 1]
    if "MatMul" in op_type:
        return shapes[0][-1]
    if op_type == "RoiAlign":
        return 4 * max(get_attribute(node, "sampling_ratio", 0), 1) ** 2
    return dims.multiply_dims(shapes[1][1:]) if op_type == "Conv" else None


def _count_multiply_adds(node: ir.Node) -> dims.Dim:
    product_count, shape = _count_products(node), get_value_info(node.outputs[0]).shape if node.outputs else None
    return 0 if product_count is None or shape is None else dims.multiply_dims([*shape, product_count])


def _sum_multiply_adds(nodes: Iterable[ir.Node]) -> int | None:
    total = dims.add_dims(map(_count_multiply_adds, nodes))
    return total if isinstance(total, int) else None


def _describe_overhead(axes: Collection[PaddedAxis], padded_cost: int | None, other_cost: int | None) -> str:
    routers = {rows.router for rows in axes if rows.router and rows.router.expert_count}
    if routers:
        experts_per_token, expert_count = max(
            routers, key=lambda router: router.expert_count / router.experts_per_token
        )
        ratio = expert_count / experts_per_token
        routing = f"{experts_per_token} of {expert_count} experts"
        return f"Every expert runs on every token: {ratio:.1f}x the work of {routing}"
    if padded_cost and other_cost:
        fraction, ratio = padded_cost / (padded_cost + other_cost), 1 + padded_cost / other_cost
        return f"That is {fraction:.0%} of the total, so the model does at most {ratio:.1f}x the source's work"
    return "The source computes only the valid rows: if half are valid, these nodes do 2x the work"


def describe_extra_work(graph: ir.Graph, state: PaddingState) -> str:
    """Return the report's note on the work that the padded nodes in `state` add to `graph`."""
    costly_nodes: dict[ir.Node, PaddedAxis] = {}
    for copy, original in state.builder.copies.items():
        axes = [
            padded_axis
            for value in (*original.outputs, *get_present_inputs(original))
            for padded_axis in state[value].padded_axes.values()
        ]
        if axes and _count_multiply_adds(copy):
            costly_nodes[copy] = axes[0]
    if not costly_nodes:
        return "the static model does little more work: no matrix product or convolution runs on invalid rows"
    replaced = {state.builder.copies[copy] for copy in costly_nodes}
    padded_cost = _sum_multiply_adds(costly_nodes)
    other_cost = _sum_multiply_adds(node for node in iter_nodes(graph) if node not in replaced)
    counts = ", ".join(
        f"{op_type} x{count}" for op_type, count in Counter(node.op_type for node in costly_nodes).items()
    )
    amount = "" if padded_cost is None else f", in {padded_cost:,} multiply-adds"
    overhead = _describe_overhead(costly_nodes.values(), padded_cost, other_cost)
    return f"the static model does more work: {counts} now compute invalid rows too{amount}. {overhead}"
