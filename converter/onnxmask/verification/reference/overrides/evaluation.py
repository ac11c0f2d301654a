"""Evaluates a single node on arrays other than its own inputs."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from onnxmask.verification.reference.interpreter import Interpreter
from onnxmask.verification.reference.override_registry import ValueGetter


def get_input_arrays(node: ir.Node, get_value: ValueGetter) -> list[Any]:
    """Return the array of each input of `node` from `get_value`, or None for an omitted input."""
    return [value and get_value(value) for value in node.inputs]


def evaluate_node(node: ir.Node, arrays: Sequence[Any], model: ir.Model) -> tuple[Any, ...]:
    """Return the outputs of `node` for `arrays`, which may have any types, in the opsets of `model`."""
    inputs = [None if array is None else ir.Value(name=f"in{index}") for index, array in enumerate(arrays)]
    attributes = dict(node.attributes)
    copy = ir.node(node.op_type, inputs, attributes, domain=node.domain, num_outputs=len(node.outputs), name=node.name)
    for index, value in enumerate(copy.outputs):
        value.name = f"out{index}"
    outputs = [new for new, old in zip(copy.outputs, node.outputs, strict=True) if old.name]
    for value in set(copy.outputs) - set(outputs):
        value.name = ""
    graph = ir.Graph(list(filter(None, inputs)), outputs, nodes=[copy], opset_imports=dict(model.opset_imports))
    feeds = {f"in{index}": array for index, array in enumerate(arrays) if array is not None}
    results = Interpreter(ir.Model(graph, ir_version=model.ir_version))(feeds)
    return tuple(results.get(str(value.name)) for value in copy.outputs)
