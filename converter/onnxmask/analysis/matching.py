"""Pattern-matching queries on nodes and values that depend on value info."""

import onnx_ir as ir

from onnxmask.analysis.value_info import get_value_info
from onnxmask.graph.nodes import (
    UnknownError,
    get_attribute,
    get_operator,
    get_optional_input,
    get_present_inputs,
    get_uses,
)


def get_axes(node: ir.Node) -> list[int] | None:
    """Return the axes of `node` from its second input or its `axes` attribute, or None if it has neither.

    Raise UnknownError if the input is not constant.
    """
    value = get_optional_input(node, 1)
    if value is None:
        return list(get_attribute(node, "axes")) if "axes" in node.attributes else None
    array = get_value_info(value).array
    if array is None:
        raise UnknownError("its axes are not constant")
    return [int(axis) for axis in array.flat]


def is_no_op(node: ir.Node) -> bool:
    """Check whether `node` returns its input: Identity, a cast to the same type, or Max or Min of one input."""
    if node.domain or not get_present_inputs(node):
        return False
    if node.op_type in ("Cast", "CastLike"):
        input_dtype = get_value_info(get_present_inputs(node)[0]).dtype
        return input_dtype is not None and input_dtype == get_value_info(node.outputs[0]).dtype
    return node.op_type == "Identity" or (node.op_type in ("Max", "Min") and len(node.inputs) == 1)


def skip_no_ops(value: ir.Value) -> ir.Value:
    """Return the value that `value` is a copy of, following no-op producers upstream."""
    while (node := value.producer()) is not None and is_no_op(node):
        value = get_present_inputs(node)[0]
    return value


def get_producer(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """Return the producer of `value`, skipping no-ops, if its operator is one of `op_types`, or else None."""
    node = None if value is None else skip_no_ops(value).producer()
    return node if node is not None and get_operator(node) in op_types else None


def is_used_only_by(value: ir.Value, *consumers: ir.Node) -> bool:
    """Check whether `value` and its no-op copies are used only by `consumers`, and are not graph outputs."""

    def has_no_other_use(alias: ir.Value) -> bool:
        return not alias.is_graph_output() and all(
            node in consumers or (is_no_op(node) and has_no_other_use(node.outputs[0])) for node, _ in get_uses(alias)
        )

    return has_no_other_use(skip_no_ops(value))
