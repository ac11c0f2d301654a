"""Analyzes the source's size tensors: which elements depend on a count, and their upper bounds."""

import math
import operator as arithmetic
from collections.abc import Callable, Sequence
from functools import reduce

import onnx_ir as ir

from onnxmask.analysis import dims
from onnxmask.analysis.dims import Dim, Symbol
from onnxmask.analysis.matching import get_producer
from onnxmask.analysis.value_info import MAX_CONSTANT_SIZE, get_rank, get_shape, get_value_info
from onnxmask.graph.dtypes import T
from onnxmask.graph.nodes import UnknownError, get_operator, get_present_inputs
from onnxmask.graph.op_types import RESHAPE_OPS
from onnxmask.passes.static_shapes.rows import ALL_ROWS, PaddedAxis, SizeElement
from onnxmask.passes.static_shapes.state import PaddingState
from onnxmask.rewriter.builder import Builder

UNBOUNDED_REASON = "its output size is computed from a count and has no known upper bound"
_FOLD_FUNCTIONS: dict[str, Callable[[int, int], int]] = {
    "Add": arithmetic.add,
    "Mul": arithmetic.mul,
    "Div": lambda a, b: math.trunc(a / b),
    "Min": min,
    "Max": max,
}
_INDEX_TYPES = (T.INT32, T.INT64)


def fold_scalars(builder: Builder, op_type: str, values: Sequence[ir.Value]) -> ir.Value:
    """Reduce the scalars `values` with the binary operator `op_type`, using `builder`. Constants are folded."""

    def fold_pair(a: ir.Value, b: ir.Value) -> ir.Value:
        first, second = get_value_info(a).array, get_value_info(b).array
        if first is None or second is None:
            return builder.add_node(op_type, a, b)
        return builder.constant(
            max(-ALL_ROWS, min(_FOLD_FUNCTIONS[op_type](int(first), int(second)), ALL_ROWS)), T.INT64
        )

    return reduce(fold_pair, values)


def stack_scalars(builder: Builder, sizes: Sequence[ir.Value]) -> ir.Value:
    """Stack the scalars `sizes` into a vector with `builder`, as a constant if they all are."""
    constants = [get_value_info(size).array for size in sizes]
    if all(constant is not None for constant in constants):
        return builder.constant(constants, T.INT64)
    return builder.concat(*(builder.unsqueeze(size, [0]) for size in sizes))


def _get_upper_bound(size: SizeElement) -> ir.Value | None:
    if not size.depends_on_count:
        return size.value
    return None if size.rows is None else size.rows.capacity


def _build_upper_bound(builder: Builder, op_type: str, operands: Sequence[SizeElement]) -> ir.Value | None:
    """Build an upper bound on `op_type` applied to `operands`, or return None if there is none."""
    bounds = [bound for bound in map(_get_upper_bound, operands) if bound is not None]
    if op_type == "Min":
        return fold_scalars(builder, op_type, bounds) if bounds else None
    if op_type == "Sub":
        return None if operands[1].may_be_negative else _get_upper_bound(operands[0])
    if len(bounds) < len(operands) or (op_type == "Mul" and any(operand.may_be_negative for operand in operands)):
        return None
    if op_type == "Div" and not (isinstance(operands[1].dim, int) and operands[1].dim > 0):
        return None
    return fold_scalars(builder, op_type, bounds)


def _match_operation(state: PaddingState, vector: ir.Value, index: int) -> tuple[str, list[SizeElement]] | None:
    """Return the operator that computes `vector[index]`, and its operands. A copy is a Min of one operand."""
    node = vector.producer()
    if node is None or not get_present_inputs(node):
        return None
    op_type, inputs = get_operator(node), get_present_inputs(node)
    if op_type == "Clip" and len(inputs) == 3:
        bounds = [get_size_elements(state, value)[0] for value in inputs[1:]]
        return "Max", bounds
    if op_type in RESHAPE_OPS or op_type in ("Cast", "ReduceMin"):
        inputs = inputs[:1]
    elif op_type == "Where":
        op_type, inputs = "Max", inputs[1:]
    elif op_type not in (*_FOLD_FUNCTIONS, "Sub"):
        return None
    sizes = [dims.get_static_size(get_value_info(value).shape) for value in inputs]
    if any(
        get_value_info(value).dtype not in _INDEX_TYPES or (get_value_info(value).rank or 0) > 1 for value in inputs
    ):
        return None
    if not all(size and size <= MAX_CONSTANT_SIZE for size in sizes):
        return None
    if op_type == "ReduceMin":
        if dims.get_static_size(get_value_info(vector).shape) == 1:
            return ("Min", get_size_elements(state, inputs[0]))
        return None
    operands = [
        get_size_elements(state, value)[0 if size == 1 else index] for value, size in zip(inputs, sizes, strict=True)
    ]
    return op_type if len(operands) > 1 else "Min", operands


def _analyze_operation(state: PaddingState, vector: ir.Value, index: int, dim: Dim, value: ir.Value) -> SizeElement:
    builder, operation = state.builder, _match_operation(state, vector, index)
    if operation is None:
        return SizeElement(dim, value, depends_on_count=True, may_be_negative=True)
    op_type, operands = operation
    if len(operands) == 1:
        return operands[0]
    may_be_negative = op_type == "Sub" or any(operand.may_be_negative for operand in operands)
    is_choice = get_producer(vector, "Where", "Clip") is not None
    if not is_choice and not any(operand.depends_on_count for operand in operands):
        if op_type in ("Min", "Max"):
            constant = get_value_info(fold_scalars(builder, op_type, [operand.value for operand in operands])).array
            if constant is not None:
                return _make_constant_element(builder, int(constant))
        return SizeElement(dim, value, may_be_negative=may_be_negative)
    bound, zero = _build_upper_bound(builder, op_type, operands), builder.constant(0, T.INT64)
    rows = None
    if bound is not None:
        rows = PaddedAxis.from_count(builder, builder.Max(value, 0), fold_scalars(builder, "Max", [bound, zero]))
    return SizeElement(
        dim,
        value,
        rows,
        depends_on_count=True,
        may_be_negative=may_be_negative,
        sub_operands=tuple(operands) if op_type == "Sub" else (),
    )


def _make_constant_element(builder: Builder, number: int) -> SizeElement:
    return SizeElement(number, builder.constant(number, T.INT64), may_be_negative=number < 0)


def _is_static_dim(state: PaddingState, dim: Dim) -> bool:
    if isinstance(dim, int) or dim in state.static_dims:
        return True
    return bool(dim.factors) and all(_is_static_dim(state, factor) for factor in dim.factors)


def _analyze_element(state: PaddingState, vector: ir.Value, index: int, inferred: Dim | None) -> SizeElement:
    builder, dim = state.builder, Symbol() if inferred is None else state.static_dims.get(inferred, inferred)
    if isinstance(dim, int):
        return _make_constant_element(builder, dim)
    value = builder.cast(builder.Gather(builder.flatten(state[vector].value), index), T.INT64)
    if vector not in state.count_dependent or (inferred is not None and _is_static_dim(state, inferred)):
        return SizeElement(dim, value, may_be_negative=inferred is None)
    if dim in state.axes_by_symbol:
        return SizeElement(dim, value, state.axes_by_symbol[dim], depends_on_count=True)
    return _analyze_operation(state, vector, index, dim, value)


def get_size_elements(state: PaddingState, vector: ir.Value) -> list[SizeElement]:
    """Return the elements of `vector`, a small integer tensor of the source. They are cached in `state`."""
    if vector not in state.size_elements:
        length, concat = dims.get_static_size(get_shape(vector)), get_producer(vector, "Concat")
        if length is None:
            raise UnknownError("its output rank is unknown")
        if concat is not None and get_rank(vector) == 1:
            state.size_elements[vector] = [
                element for operand in get_present_inputs(concat) for element in get_size_elements(state, operand)
            ]
        else:
            symbolic_value = get_value_info(vector).symbolic_value or [None] * length
            state.size_elements[vector] = [
                _analyze_element(state, vector, index, inferred) for index, inferred in enumerate(symbolic_value)
            ]
    return state.size_elements[vector]
