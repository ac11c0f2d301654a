"""The repair of x[rows] = row, for which PyTorch's legacy exporter does not repeat the row."""

import onnx_ir as ir

from onnxmask.analysis.data_propagation import get_true_count
from onnxmask.analysis.dims import multiply_dims
from onnxmask.analysis.matching import get_axes, get_producer
from onnxmask.analysis.value_info import get_rank, get_shape, get_value_info
from onnxmask.graph.nodes import get_inputs, get_present_inputs
from onnxmask.operators.common import indexing
from onnxmask.report import FindingKind
from onnxmask.rewriter.builder import Builder, TargetConfig
from onnxmask.rewriter.registry import Phase, RuleResult, rule
from onnxmask.rules.faults import register_fault
from onnxmask.rules.patterns.selections import match_mask_selection


def _match_row_write(node: ir.Node) -> tuple[ir.Value, ir.Value] | None:
    """Return `row_mask` and `row` if `node` has this form:

    ScatterND(x, indices of Expand(Unsqueeze(row_mask), Shape(x)), flattened row[:count])
    """
    x, indices, updates = get_inputs(node, 3)
    selection, slice_node = match_mask_selection(indices, x), get_producer(updates, "Slice")
    expand = selection and get_producer(selection.mask, "Expand")
    unsqueeze = expand and get_producer(expand.inputs[0], "Unsqueeze")
    if (
        not (selection and unsqueeze and slice_node)
        or "reduction" in node.attributes
        or get_shape(selection.mask) != get_shape(x)
    ):
        return None
    row_mask, (row, *bounds) = get_present_inputs(unsqueeze)[0], get_present_inputs(slice_node)
    row_size = multiply_dims(get_shape(x)[get_rank(row_mask) :])
    bound_values = [get_value_info(bound).symbolic_value for bound in bounds[:2]]
    takes_count = bound_values == [(0,), (get_true_count(selection.mask),)]
    indexes_rows = get_axes(unsqueeze) == list(range(get_rank(row_mask), get_rank(x))) and get_shape(row_mask)[0] != 1
    return (row_mask, row) if takes_count and indexes_rows and get_shape(row) == (row_size,) != (1,) else None


@register_fault(FindingKind.RUN, "ScatterND")
def describe_unrepeated_row(node: ir.Node, config: TargetConfig) -> str | None:
    """Report a ScatterND `node` whose updates cover only one selected row, if `config.producer` is PyTorch."""
    if config.producer == "pytorch" and _match_row_write(node):
        return "it has values for one row, so it fails when its mask selects more"
    return None


@rule(name="repeated_row", phase=Phase.RECOGNIZE, op_types=["ScatterND"])
def repair_row_write(node: ir.Node, builder: Builder) -> RuleResult:
    """Repeat the row in x[rows] = row for every row that the mask selects."""
    match = _match_row_write(node) if describe_unrepeated_row(node, builder.config) else None
    if match is None:
        return None
    (x,), (row_mask, row) = get_inputs(node, 1), match
    return indexing.build_index_put(
        builder, x, row_mask, 0, builder.reshape(row, builder.shape(x, get_rank(row_mask))), accumulate=False
    )
