"""Detection of x + scatter(zeros), PyTorch's legacy export of index_put(accumulate=True), index_add and scatter_add."""

import numpy as np
import onnx_ir as ir

from onnxmask.analysis.matching import get_producer
from onnxmask.analysis.value_info import get_rank, get_shape
from onnxmask.graph.nodes import get_attribute, get_axis, get_inputs, get_operator, get_present_inputs
from onnxmask.graph.op_types import RESHAPE_OPS
from onnxmask.rewriter.builder import TargetConfig
from onnxmask.rules.patterns.fill_select import has_one_element
from onnxmask.rules.patterns.index_grids import read_stored_array, split_columns

_REDUCTION_OPSET = 16
_DISTINCT_INDEX_OPS = ("NonZero", "Range", "TopK", "Unique", "NonMaxSuppression")
_DISTINCTNESS_PRESERVING_OPS = (*RESHAPE_OPS, "Cast", "Compress", "Expand", "Gather", "Slice", "Split", "Transpose")


def _is_distinct(indices: ir.Value, axis: int | None = None) -> bool:
    """Decide whether `indices` evidently has no duplicates, along `axis` if it is a constant."""
    if (array := read_stored_array(indices)) is not None:
        return bool(np.diff(np.sort(array, axis), axis=axis or 0).all())
    while node := get_producer(indices, "Add", "Sub", *_DISTINCTNESS_PRESERVING_OPS):
        inputs = get_present_inputs(node)
        if node.op_type in ("Add", "Sub") and not any(map(has_one_element, inputs)):
            return False
        indices = inputs[node.op_type in ("Add", "Sub") and has_one_element(inputs[0])]
    if (array := read_stored_array(indices)) is not None:
        return len(np.unique(array)) == array.size
    node = get_producer(indices, *_DISTINCT_INDEX_OPS)
    return node is not None and (node.op_type != "Unique" or indices.index() != 2)  # output 2 is the inverse


def _can_repeat_rows(indices: ir.Value) -> bool:
    """Decide whether two index tuples of a ScatterND may be equal."""
    if (array := read_stored_array(indices)) is not None:
        rows = array.reshape(-1, array.shape[-1])
        return len(np.unique(rows, axis=0)) < len(rows)
    columns = split_columns(indices)
    if columns is None:
        return not _is_distinct(indices) and any(dim != 1 for dim in get_shape(indices)[:-1])
    distinct_axes = {axis for column in columns if _is_distinct(column.value) for axis in column.varying_axes}
    return any(axis not in distinct_axes for column in columns for axis in column.varying_axes)


def _is_zero_fill(value: ir.Value) -> bool:
    node = get_producer(value, "ConstantOfShape")
    return node is not None and ("value" not in node.attributes or not get_attribute(node, "value").numpy().any())


def _is_stored_zeros(value: ir.Value) -> bool:
    array = read_stored_array(value)
    return array is not None and not array.any()


def describe_lost_accumulation(node: ir.Node, config: TargetConfig) -> str | None:
    """Describe the hazard if `node` is such a scatter and its indices can repeat. `config` gives the opset."""
    if node.op_type not in ("Scatter", "ScatterElements", "ScatterND") or node.domain:
        return None
    data, indices, _ = get_inputs(node, 3)
    consumers = [get_operator(consumer) for consumer in node.outputs[0].consumers()]
    if get_attribute(node, "reduction", "none") != "none" or consumers != ["Add"]:
        return None
    if node.op_type == "ScatterND":
        # Stored zeros come from the model's own code: the exporter's are a ConstantOfShape, even at a fixed shape.
        can_repeat = _is_zero_fill(data) and _can_repeat_rows(indices)
    else:
        # From opset 16 scatter_add has its reduction, which leaves index_add, whose indices are an expanded vector.
        axis = get_axis(node, get_rank(indices))
        is_exporter_form = config.opset < _REDUCTION_OPSET or get_producer(indices, "Expand") is not None
        adds_to_zeros = is_exporter_form and (_is_zero_fill(data) or _is_stored_zeros(data))
        can_repeat = adds_to_zeros and get_shape(indices)[axis] != 1 and not _is_distinct(indices, axis)
    if can_repeat:
        return "it accumulates by scattering into zeros with no reduction, so a repeated index is added only once"
    return None
