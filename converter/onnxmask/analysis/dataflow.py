"""Memoized reachability queries over the dataflow graph. Each value is visited once, so many queries stay linear."""

from collections.abc import Callable, Iterable

import numpy as np
import onnx_ir as ir

from onnxmask.analysis.shape_inference import OWNER_KEY
from onnxmask.analysis.value_info import get_value_info
from onnxmask.graph.dtypes import FLOAT_TYPES, T
from onnxmask.graph.nodes import get_operator, get_present_inputs, get_subgraphs

# Returns True for a target value, False to stop the search at this value, or else the values to visit next.
type SuccessorFunction = Callable[[ir.Value], bool | Iterable[ir.Value]]

SIGNED_ZEROS_KEY = "onnxmask.signed_zeros"  # marks a function output whose caller distinguishes -0.0 from 0.0
_ZERO_SIGN_INSENSITIVE_OPS = (
    "Abs",
    "Cos",
    "Cosh",
    "Exp",
    "Log",
    "LogSoftmax",
    "Sigmoid",
    "Softmax",
    "Softplus",
    "ReduceL2",
)


def is_reachable(start: ir.Value, get_successors: SuccessorFunction, cache: dict[object, dict[ir.Value, bool]]) -> bool:
    """Check whether a search from `start` reaches a value for which `get_successors` returns True.

    `cache` stores the result for each visited value, keyed by `get_successors`.
    """
    results = cache.setdefault(get_successors, {})
    pending: list[tuple[ir.Value, list[ir.Value] | None]] = [(start, None)]
    while pending:
        value, successors = pending.pop()
        if successors is not None:
            results[value] = any(results[successor] for successor in successors)
        elif value not in results:
            outcome = get_successors(value)
            results[value] = outcome is True
            if not isinstance(outcome, bool):
                successors = list(outcome)
                pending += [(value, successors), *((successor, None) for successor in successors)]
    return results[start]


def _observes_zero_sign(node: ir.Node, index: int) -> bool:
    """Check whether `node` computes different results for -0.0 and 0.0 in the input at `index`."""
    name = get_operator(node)
    if name == "Pow":
        exponent = get_value_info(get_present_inputs(node)[-1]).array
        return index == 0 and (exponent is None or bool((exponent < 0).any()))
    if name in ("Cast", "CastLike"):
        return get_value_info(node.outputs[0]).dtype == T.STRING
    return name in ("Reciprocal", "BitCast") or (name == "Div" and index == 1)


def _discards_zero_sign(node: ir.Node) -> bool:
    """Check whether `node` maps -0.0 and 0.0 to one result, as a positive lower bound or adding a constant does.

    The exception is adding -0.0.
    """
    name = get_operator(node)
    if name in ("Clip", "Max"):
        bounds = [
            get_value_info(value).array for value in (node.inputs[1:2] if name == "Clip" else node.inputs) if value
        ]
        return any(array is not None and (array > 0).all() for array in bounds)
    if name == "Add":
        constants = [
            get_value_info(value).array for value in get_present_inputs(node) if get_value_info(value).foldable
        ]
        return any(array is None or not (np.signbit(array) & (array == 0)).any() for array in constants)
    return name in _ZERO_SIGN_INSENSITIVE_OPS


def _follow_zero_sign(value: ir.Value) -> bool | list[ir.Value]:
    """Return True if a consumer observes the sign of a zero in `value`, or else the values that it propagates to."""
    if get_value_info(value).dtype not in (*FLOAT_TYPES, None):
        return False
    if SIGNED_ZEROS_KEY in value.meta or any(_observes_zero_sign(node, index) for node, index in value.uses()):
        return True
    consumers = [node for node in value.consumers() if not _discards_zero_sign(node)]
    if value.is_graph_output() and value.graph is not None and OWNER_KEY in value.graph.meta:
        consumers.append(value.graph.meta[OWNER_KEY])
    subgraph_inputs = [
        subgraph_input for node in consumers for graph in get_subgraphs(node) for subgraph_input in graph.inputs
    ]
    return [*subgraph_inputs, *(output for node in consumers for output in node.outputs)]


def is_zero_sign_observable(value: ir.Value, cache: dict[object, dict[ir.Value, bool]]) -> bool:
    """Check whether a downstream node, such as Div, can distinguish -0.0 from 0.0 in `value`. `cache` memoizes this."""
    return get_value_info(value).dtype in FLOAT_TYPES and is_reachable(value, _follow_zero_sign, cache)
