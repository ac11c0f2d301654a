"""Infers suitable input values from the nodes that consume a model's inputs."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import onnx_ir as ir

from onnxmask.analysis.matching import get_producer, skip_no_ops
from onnxmask.analysis.value_info import get_value_info, make_tensor_info
from onnxmask.graph.dtypes import FLOAT_TYPES, NUMERIC_TYPES
from onnxmask.graph.nodes import get_attribute, get_operator, get_present_inputs, iter_nodes
from onnxmask.graph.op_types import RESHAPE_OPS
from onnxmask.verification.arrays import to_native
from onnxmask.verification.graph_queries import get_stored_tensor, is_constant
from onnxmask.verification.inputs.dependencies import DependencyAnalysis, strip_views

_MAX_MODERATE_MAGNITUDE = 1e4  # a larger threshold after arithmetic says nothing about the inputs
_VALUE_PRESERVING_OPS = ("Cast", "CastLike", "Expand", "Tile", *RESHAPE_OPS)
# The inputs that determine how much memory or time an operator takes.
_SIZE_INPUTS = {
    **dict.fromkeys(("ConstantOfShape", "Loop", "onnxmask_Fill", "tf::Fill", "aten::full"), slice(0, 1)),
    **dict.fromkeys(("Expand", "Tile", "Pad", "OneHot", "onnxmask_Expand", "aten::new_full"), slice(1, 2)),
    "Resize": slice(1, None),
    "Range": slice(0, None),
}


@dataclass
class InputHints:
    """Constraints on the generated values, by input name."""

    constants: dict[str, set[float]] = field(default_factory=lambda: defaultdict(set))  # comparison thresholds
    size_inputs: set[str] = field(default_factory=set)  # large values in these would exhaust memory

    def collect(self, model: ir.Model, dependencies: DependencyAnalysis) -> None:
        """Add the hints that `model` gives. `dependencies` is the analysis of that model."""
        for node in dependencies.comparisons:
            operands = get_present_inputs(node)
            for data, other in zip(operands, reversed(operands), strict=True):
                for root in dependencies.get_root_inputs(data):
                    is_direct = strip_views(data) is root or get_value_info(data).dtype not in FLOAT_TYPES
                    self.constants[str(root.name)].update(
                        _list_constants(other) if is_direct else list_moderate_constants(other)
                    )
        for node in iter_nodes(model.graph):
            for value in get_present_inputs(node)[_SIZE_INPUTS.get(get_operator(node), slice(0))]:
                self.size_inputs.update(str(root.name) for root in dependencies.get_root_inputs(value))


def _list_constants(value: ir.Value) -> list[float]:
    """Return the finite elements of `value` if it is a small constant, possibly cast or repeated."""
    while get_value_info(value).array is None and (node := get_producer(value, *_VALUE_PRESERVING_OPS)):
        value = get_present_inputs(node)[0]
    tensor = get_stored_tensor(skip_no_ops(value)) if is_constant(skip_no_ops(value)) else None
    value_info = (
        make_tensor_info(tensor)
        if get_value_info(value).array is None and tensor is not None
        else get_value_info(value)
    )
    if value_info.array is None or value_info.dtype not in NUMERIC_TYPES:
        return []
    return [element for element in to_native(value_info.array).ravel().tolist() if math.isfinite(element)]


def list_moderate_constants(value: ir.Value) -> list[float]:
    """Return the finite elements of the small constant `value` whose magnitude is at most 10,000."""
    return [element for element in _list_constants(value) if abs(element) <= _MAX_MODERATE_MAGNITUDE]


def iter_consumers(value: ir.Value, depth: int = 4) -> Iterator[tuple[ir.Node, int]]:
    """Yield each consumer of `value` with its input index, looking through up to `depth` reshapes and casts."""
    for node, index in value.uses():
        yield node, index
        if depth and index == 0 and (node.op_type in RESHAPE_OPS or node.op_type == "Cast"):
            yield from iter_consumers(node.outputs[0], depth - 1)


def get_table_size(value: ir.Value) -> int | None:
    """Return the row count of the smallest table that the input `value` indexes, as token ids do."""
    sizes = []
    for node, index in iter_consumers(value):
        table = get_present_inputs(node)[0].shape
        if index == 1 and node.op_type == "Gather" and table:
            sizes.append(table[get_attribute(node, "axis", 0) % len(table)])
    return min((size for size in sizes if isinstance(size, int)), default=None)


def is_divisor(value: ir.Value) -> bool:
    """Return whether the input `value` is the divisor of a Div or a Mod."""
    return any(index == 1 and node.op_type in ("Div", "Mod") for node, index in iter_consumers(value))


def get_channel_count(value: ir.Value) -> int | None:
    """Return the size that a Conv requires of axis 1 of the input `value`, or None if no Conv consumes it."""
    for node, index in value.uses():
        weights = get_present_inputs(node)[1].shape if index == 0 and node.op_type == "Conv" else None
        if weights and len(weights) > 1 and isinstance(size := weights[1], int):
            return size * int(get_attribute(node, "group", 1))
    return None
