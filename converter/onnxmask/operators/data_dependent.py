"""Detects nodes whose output shapes depend on the input values."""

import onnx_ir as ir

from onnxmask.analysis.value_info import get_value_info
from onnxmask.graph.nodes import get_operator, get_present_inputs, is_used
from onnxmask.operators.definition import DATA_DEPENDENT_OUTPUTS

_PYTORCH_OPS = (
    *("nonzero", "nonzero_numpy", "argwhere", "masked_select"),
    *("unique", "_unique", "_unique2", "unique_dim", "unique_consecutive", "unique_dim_consecutive"),
)
_TENSORFLOW_OPS = ("Where", "Unique", "UniqueV2", "UniqueWithCounts", "UniqueWithCountsV2")
_FOREIGN_OPS = {*(f"aten::{name}" for name in _PYTORCH_OPS), *(f"tf::{name}" for name in _TENSORFLOW_OPS)}


def has_data_dependent_shape(node: ir.Node) -> bool:
    """Check whether `node` has an output whose shape depends on the input values.

    For standard and onnxmask operators, that output must be used, and the last input must not be a constant.
    """
    name, inputs = get_operator(node), get_present_inputs(node)
    if not inputs:
        return False
    if name not in DATA_DEPENDENT_OUTPUTS:
        return name in _FOREIGN_OPS or (name == "aten::where" and len(inputs) == 1)
    dependent_outputs = [
        value for index, value in enumerate(node.outputs) if index in DATA_DEPENDENT_OUTPUTS[name].indices
    ]
    return not get_value_info(inputs[-1]).foldable and any(map(is_used, dependent_outputs))
