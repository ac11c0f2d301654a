"""Inlines an If whose condition depends on a count. Both branches run, and the condition selects the valid rows."""

from collections.abc import Callable

import onnx_ir as ir

from onnxmask.analysis.matching import get_producer
from onnxmask.analysis.value_info import get_rank, get_shape, get_value_info
from onnxmask.graph.dtypes import T
from onnxmask.graph.nodes import (
    UnknownError,
    get_attribute,
    get_inputs,
    get_operator,
    get_present_inputs,
    get_subgraphs,
    iter_nodes,
)
from onnxmask.graph.op_types import ELEMENTWISE_OPS, PREDICATE_OPS, REDUCTION_OPS, RESHAPE_OPS
from onnxmask.passes.static_shapes.rows import PaddedAxis, PaddedTensor
from onnxmask.passes.static_shapes.state import PaddingState

SUBGRAPH_REASON = "its subgraphs cannot be padded"
_MAX_SEARCH_DEPTH = 8
_EMPTY_SAFE_OPS = ELEMENTWISE_OPS | REDUCTION_OPS | {"Constant", "ConstantOfShape", "Shape", "NonMaxSuppression"}
_EMPTY_SAFE_OPS |= {"Concat", "Gather", "Slice", "Squeeze", "Transpose", "Unsqueeze"}
type NodeVisitor = Callable[[PaddingState, ir.Node], None]


def _tests_mask_reduction(value: ir.Value, reduced: bool = False, depth: int = 0) -> bool:
    """Return whether `value` is a test of mask.any() or mask.sum()."""
    node = value.producer()
    if reduced and get_value_info(value).dtype == T.BOOL:
        return True
    if (
        node is None
        or depth > _MAX_SEARCH_DEPTH
        or get_operator(node) not in {"Cast", *PREDICATE_OPS, *RESHAPE_OPS, *REDUCTION_OPS}
    ):
        return False
    reduced = reduced or get_operator(node) in REDUCTION_OPS
    return any(_tests_mask_reduction(operand, reduced, depth + 1) for operand in get_present_inputs(node))


def _tests_for_empty(value: ir.Value) -> bool:
    """Return whether `value` compares a tensor's size with 0."""
    node = get_producer(value, "Equal", "Greater", "Not")
    if node is None or node.op_type == "Not":
        return node is not None and _tests_for_empty(get_present_inputs(node)[0])
    size, zero = get_present_inputs(node)
    product = get_producer(size, "ReduceProd")
    symbolic_value = get_value_info(get_present_inputs(product)[0] if product else size).symbolic_value
    return get_value_info(zero).symbolic_value == (0,) and symbolic_value is not None and None not in symbolic_value


def _is_count_condition(state: PaddingState, node: ir.Node) -> bool:
    """Return whether the If `node` branches on a count or on an empty tensor.

    The branches of any other If may be costly, or may fail on inputs that its condition excludes.
    """
    (condition,) = get_inputs(node, 1)
    if condition in state.count_dependent or _tests_mask_reduction(condition):
        return True
    inner_nodes = (inner_node for branch in get_subgraphs(node) for inner_node in iter_nodes(branch))
    return _tests_for_empty(condition) and all(
        get_operator(inner_node) in _EMPTY_SAFE_OPS for inner_node in inner_nodes
    )


def _inline_branch(
    state: PaddingState, branch: ir.Graph, taken: ir.Value | None, visit_node: NodeVisitor
) -> list[PaddedTensor]:
    builder, outer_condition = state.builder, state.branch_condition
    if taken is not None:
        state.branch_condition = taken if outer_condition is None else builder.And(outer_condition, taken)
    for value in branch.initializers.values():
        state.set_padded(value, PaddedTensor(builder.Constant(value=value.const_value)))
    for node in branch:
        visit_node(state, node)
    state.branch_condition = outer_condition
    return [state[value] for value in branch.outputs]


def _build_conditional_axis(state: PaddingState, x: PaddedTensor, axis: int, taken: ir.Value) -> PaddedAxis:
    """Return the rows of `x` along `axis`, marked valid only if `taken` is true."""
    builder, input_rows = state.builder, state.get_rows(x, axis)
    rows = input_rows.untruncated

    def build_axis() -> PaddedAxis:
        return PaddedAxis(
            builder, builder.And(rows.valid, taken), builder.Where(taken, rows.count, 0) if rows.is_packed else None
        )

    return state.truncate_axis(state.intern_axis(("if", rows, taken), build_axis), input_rows.row_limit)


def _merge_branch_outputs(
    state: PaddingState, results: tuple[PaddedTensor, PaddedTensor], taken: tuple[ir.Value, ir.Value]
) -> PaddedTensor:
    builder, (first, second) = state.builder, results
    if get_rank(first.value) != get_rank(second.value):
        raise UnknownError("its branches have outputs of different ranks")
    axes = range(get_rank(first.value))
    differing = [axis for axis in axes if state.get_rows(first, axis) is not state.get_rows(second, axis)]
    if not differing:
        stacked = builder.Concat(*(builder.unsqueeze(x.value, [0]) for x in results), axis=0)  # Where would lose a -0.0
        return PaddedTensor(builder.Gather(stacked, builder.cast(taken[1], T.INT64)), first.padded_axes)
    if len(differing) > 1:
        raise UnknownError("its branches have outputs that may differ in more than one dim")
    (axis,) = differing
    nonempty = [(x, condition) for x, condition in zip(results, taken, strict=True) if get_shape(x.value)[axis] != 0]
    branch_rows = [_build_conditional_axis(state, x, axis, condition) for x, condition in nonempty]
    rows = branch_rows[0] if len(branch_rows) == 1 else state.concat_axes(branch_rows)
    return PaddedTensor(builder.concat(*(x.value for x, _ in nonempty), axis=axis), {**first.padded_axes, axis: rows})


def pad_if(state: PaddingState, node: ir.Node, visit_node: NodeVisitor) -> list[PaddedTensor]:
    """Inline the If `node` into `state`, and return its outputs. `visit_node` pads each node of a branch."""
    builder, (condition,) = state.builder, get_inputs(node, 1)
    branches = [get_attribute(node, name) for name in ("then_branch", "else_branch")]
    constant = get_value_info(condition).array
    if constant is not None:
        return _inline_branch(state, branches[0 if constant.item() else 1], None, visit_node)
    if not _is_count_condition(state, node):
        raise UnknownError(f"its condition does not depend on a count, and {SUBGRAPH_REASON}")
    predicate = builder.reshape_to_scalar(state[condition].value)
    taken = (predicate, builder.Not(predicate))
    first, second = (
        _inline_branch(state, branch, is_taken, visit_node) for branch, is_taken in zip(branches, taken, strict=True)
    )
    return [_merge_branch_outputs(state, results, taken) for results in zip(first, second, strict=True)]
