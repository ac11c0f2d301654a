"""Decides which values are subject to rounding error, and computes their tolerances."""

from collections.abc import Collection, Hashable, Iterable

import onnx_ir as ir

from onnxmask.analysis.value_info import get_value_info
from onnxmask.graph.dtypes import FLOAT_TYPES, T
from onnxmask.graph.nodes import (
    get_operator,
    get_present_inputs,
    get_subgraphs,
    is_foreign,
    iter_all_inputs,
    iter_nodes,
)
from onnxmask.graph.op_types import DATA_MOVEMENT_OPS, RANDOM_OPS
from onnxmask.operators import OP_DEFINITIONS

# The error that one node may add, relative to the output's scale.
_NODE_TOLERANCES = {T.FLOAT16: 4e-3, T.BFLOAT16: 2e-2, T.DOUBLE: 1e-12, T.FLOAT: 2e-5}
_MAX_ACCUMULATED_NODE_COUNT = 5  # a larger error must be justified by the source's own drift
_16_BIT_FLOATS = (T.FLOAT16, T.BFLOAT16)
# IEEE 754 fixes their results, so any two implementations agree.
_CORRECTLY_ROUNDED_OPS = {"Add", "Sub", "Mul", "Neg", "Abs", "Max", "Min", "Relu", "Clip", "Floor", "Ceil", "Sign"}
_EXACT_OPS = (
    DATA_MOVEMENT_OPS
    | RANDOM_OPS
    | {"If", "Loop"}
    | {name for name, definition in OP_DEFINITIONS.items() if definition.bit_exact}
)


def is_narrowing_cast(node: ir.Node) -> bool:
    """Return whether `node` rounds to float16. onnxruntime may drop such a cast if its consumer runs in float32."""
    is_cast = get_operator(node) in ("Cast", "CastLike") and get_value_info(node.outputs[0]).dtype == T.FLOAT16
    return is_cast and get_value_info(get_present_inputs(node)[0]).dtype not in (T.FLOAT16, T.BOOL, T.UINT8, T.INT8)


def is_arithmetic(node: ir.Node) -> bool:
    """Return whether two correct implementations of `node` may give different results."""
    dtype, name = get_value_info(node.outputs[0]).dtype if node.outputs else None, get_operator(node)
    if name in _EXACT_OPS or is_foreign(node) or not (dtype is None or dtype in FLOAT_TYPES):
        return False
    return name not in _CORRECTLY_ROUNDED_OPS or dtype == T.FLOAT16  # onnxruntime carries float16 in float32


def get_connectivity(node: ir.Node) -> Hashable:
    """Return a key that identifies `node` by its operator and the names of its inputs and outputs."""
    return get_operator(node), *(value and value.name for value in (*node.inputs, *node.outputs))


def compute_tolerances(nodes: Iterable[ir.Node], unchanged: Collection[Hashable] = ()) -> dict[ir.Value, float]:
    """Return the tolerance of each output of `nodes` that depends on arithmetic.

    A node whose connectivity is in `unchanged` adds no error if its inputs are exact, except in float16.
    """
    tolerances: dict[ir.Value, float] = {}
    for node in nodes:
        inherited = (*iter_all_inputs(node), *(value for graph in get_subgraphs(node) for value in graph.outputs))
        tolerance = max((tolerances.get(value, 0.0) for value in inherited), default=0.0)
        dtype = get_value_info(node.outputs[0]).dtype or T.FLOAT
        rounds_again = tolerance and dtype in _16_BIT_FLOATS and node.op_type in ("Cast", "CastLike")
        may_differ = is_arithmetic(node) and (
            tolerance or dtype == T.FLOAT16 or get_connectivity(node) not in unchanged
        )
        if rounds_again or may_differ or is_narrowing_cast(node):
            tolerance = max(
                tolerance,
                min(tolerance + _NODE_TOLERANCES[dtype], _MAX_ACCUMULATED_NODE_COUNT * _NODE_TOLERANCES[dtype]),
            )
        if tolerance:
            tolerances.update(dict.fromkeys(node.outputs, tolerance))
    return tolerances


def compute_output_tolerances(model: ir.Model, unchanged: Collection[Hashable] = ()) -> dict[str, float]:
    """Return the tolerances of the outputs of `model` by name. `unchanged` is as in `compute_tolerances`."""
    tolerances = compute_tolerances(iter_nodes(model.graph), unchanged)
    return {str(value.name): tolerances[value] for value in model.graph.outputs if value in tolerances}
