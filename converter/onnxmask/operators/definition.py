"""The registry of operator definitions. No field of a definition has a default, so each must be stated."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from onnxmask.analysis.axis_map import AXIS_MAP_FUNCTIONS, AxisMapFunction
from onnxmask.analysis.shape_functions import SHAPE_FUNCTIONS, ShapeFunction
from onnxmask.rewriter.builder import Builder
from onnxmask_ops.operators import Operator

type NodeRewrite = Callable[[ir.Node, Builder], ir.Value | Sequence[ir.Value]]


class DataDependentOutputs(NamedTuple):
    """The outputs of an operator whose length depends on the input values."""

    indices: tuple[int, ...]


@dataclass(frozen=True)
class OpDefinition:
    """The converter's definition of one onnxmask operator."""

    signature: Operator
    standard_op: str | None  # the equivalent standard operator, which shares `infer` and `data_dependent_outputs`
    validate: NodeRewrite | None  # rebuilds the node with checked and cast inputs; None if only the kernel checks them
    infer: ShapeFunction
    decompose: NodeRewrite
    bit_exact: bool  # the operator only moves data, so all implementations give identical bits
    map_axes: AxisMapFunction
    data_dependent_outputs: DataDependentOutputs | None


OP_DEFINITIONS: dict[str, OpDefinition] = {}
DATA_DEPENDENT_OUTPUTS: dict[str, DataDependentOutputs] = {}


def register_operator(definition: OpDefinition) -> None:
    """Register `definition` and its axis map, shape function and data-dependent outputs."""
    name = definition.signature.op_type
    OP_DEFINITIONS[name], AXIS_MAP_FUNCTIONS[name] = definition, definition.map_axes
    for op_type in filter(None, (name, definition.standard_op)):
        SHAPE_FUNCTIONS[op_type] = definition.infer
        if definition.data_dependent_outputs is not None:
            DATA_DEPENDENT_OUTPUTS[op_type] = definition.data_dependent_outputs
