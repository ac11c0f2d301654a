"""Rules for PyTorch's selection operators that were exported as ATen nodes."""

import onnx_ir as ir

from onnxmask.analysis.value_info import get_constant, get_rank, get_value_info
from onnxmask.graph.dtypes import T
from onnxmask.graph.nodes import UnknownError, get_inputs, get_operator, get_present_inputs, is_used
from onnxmask.operators.common import indexing, masks
from onnxmask.operators.unique import build_unique_consecutive, build_unique_distinct_nans
from onnxmask.rewriter.builder import Builder
from onnxmask.rewriter.registry import Declined, Phase, RuleResult, rule
from onnxmask.rules.patterns.fill_select import build_pytorch_where
from onnxmask.rules.recognize.aten_arguments import build_size_vector, get_argument, get_int_argument, get_list_items
from onnxmask_ops.operators import NONZERO


@rule(name="aten_where", phase=Phase.RECOGNIZE, op_types=["aten::where"])
def convert_aten_where(node: ir.Node, builder: Builder) -> RuleResult:
    """Convert aten::where(condition, x, y) to Where, with PyTorch's type promotion."""
    if len(get_present_inputs(node)) == 1:
        return None
    return build_pytorch_where(node, builder)


@rule(name="aten_nonzero_tuple", phase=Phase.RECOGNIZE, op_types=["aten::nonzero_numpy", "aten::where"])
def convert_aten_nonzero_tuple(node: ir.Node, builder: Builder) -> RuleResult:
    """Convert aten::where(condition) and aten::nonzero_numpy to the rows of NonZero(condition)."""
    if len(get_present_inputs(node)) != 1:
        return None
    (x,) = get_inputs(node, 1)
    indices, declared_type = builder.canonical(NONZERO, x)[0], node.outputs[0].type
    count = max(get_rank(x), 1) if len(node.outputs) == 1 else len(node.outputs)
    rows = [builder.Gather(indices, axis) for axis in range(count)]
    return (
        builder.SequenceConstruct(*rows)
        if count != len(node.outputs) or isinstance(declared_type, ir.SequenceType)
        else rows
    )


@rule(name="aten_nonzero", phase=Phase.RECOGNIZE, op_types=["aten::nonzero", "aten::argwhere"])
def convert_aten_nonzero(node: ir.Node, builder: Builder) -> RuleResult:
    """Convert aten::nonzero and aten::argwhere to the transpose of NonZero."""
    return indexing.build_argwhere(builder, *get_inputs(node, 1))


@rule(name="aten_nonzero_static", phase=Phase.RECOGNIZE, op_types=["aten::nonzero_static"])
def convert_aten_nonzero_static(node: ir.Node, builder: Builder) -> RuleResult:
    """Convert aten::nonzero_static to nodes with no data-dependent shape."""
    x, size = get_inputs(node, 2)
    return indexing.build_nonzero_static(builder, x, size, get_argument(node, 2) or builder.constant(-1, T.INT64))


@rule(name="aten_count_nonzero", phase=Phase.RECOGNIZE, op_types=["aten::count_nonzero"])
def convert_aten_count_nonzero(node: ir.Node, builder: Builder) -> RuleResult:
    """Convert aten::count_nonzero to ReduceSum(x != 0)."""
    (x,), dims = get_inputs(node, 1), get_argument(node, 1)
    axes = (
        [] if dims is None or get_value_info(x).shape == () else get_constant(build_size_vector(builder, dims)).tolist()
    )
    indicators = builder.cast(masks.cast_to_bool(builder, x), T.INT64)
    return builder.reduce("ReduceSum", indicators, [axis % get_rank(x) for axis in axes] or None)


@rule(name="aten_masked_select", phase=Phase.RECOGNIZE, op_types=["aten::masked_select"])
def convert_aten_masked_select(node: ir.Node, builder: Builder) -> RuleResult:
    """Convert aten::masked_select to MaskedSelect, broadcasting its operands first."""
    return indexing.build_masked_select(builder, *get_inputs(node, 2))


@rule(name="aten_masked_scatter", phase=Phase.RECOGNIZE, op_types=["aten::masked_scatter"])
def convert_aten_masked_scatter(node: ir.Node, builder: Builder) -> RuleResult:
    """Convert aten::masked_scatter to where(mask, source[cumulative count of mask], x)."""
    x, mask, values = get_inputs(node, 3)
    x, mask = indexing.broadcast_pair(builder, x, builder.cast(mask, T.BOOL))
    flat = [builder.flatten(operand) for operand in (x, mask, builder.cast_like(values, x))]
    result = masks.build_masked_scatter(builder, flat[0], flat[1], flat[2])
    return result if flat[0] is x else builder.reshape(result, builder.shape(x))


def _match_mask_index(node: ir.Node) -> tuple[ir.Value, int] | None:
    """Return the mask and the first axis that it indexes, if the ATen `node` indexes by a mask."""
    indices = get_inputs(node, 2)[1]
    present = [(index, axis) for axis, index in enumerate(get_list_items(indices) or [indices]) if index is not None]
    if not any(get_value_info(index).dtype in (T.BOOL, T.UINT8) for index, _ in present):
        return None
    if len(present) > 1:
        raise UnknownError("a mask is mixed with other indices")
    return present[0]


@rule(name="aten_index", phase=Phase.RECOGNIZE, op_types=["aten::index"])
def convert_aten_index(node: ir.Node, builder: Builder) -> RuleResult:
    """Convert aten::index with one mask to masked_select(x, mask)."""
    match = _match_mask_index(node)
    return match and indexing.build_index(builder, get_inputs(node, 1)[0], *match)


@rule(name="aten_index_put", phase=Phase.RECOGNIZE, op_types=["aten::index_put", "aten::_index_put_impl"])
def convert_aten_index_put(node: ir.Node, builder: Builder) -> RuleResult:
    """Convert aten::index_put with one mask to nodes with no data-dependent shape."""
    (x, _, values), match = get_inputs(node, 3), _match_mask_index(node)
    return match and indexing.build_index_put(builder, x, *match, values, bool(get_int_argument(node, 3)))


@rule(name="aten_unique", phase=Phase.RECOGNIZE, op_types=["aten::_unique", "aten::_unique2", "aten::unique_dim"])
def convert_aten_unique(node: ir.Node, builder: Builder) -> RuleResult:
    """Convert aten::_unique, _unique2 and unique_dim to a sorted Unique, since PyTorch always sorts."""
    (x,), axis = get_inputs(node, 1), get_int_argument(node, 1) if get_operator(node) == "aten::unique_dim" else None
    try:
        values, _, inverse, counts = build_unique_distinct_nans(builder, x, True, axis)
    except (TypeError, ValueError) as error:
        return Declined(str(error))
    needs_reshape = axis is None and len(get_value_info(x).shape or ()) != 1 and any(map(is_used, node.outputs[1:2]))
    return values, builder.reshape(inverse, builder.shape(x)) if needs_reshape else inverse, counts


@rule(
    name="aten_unique_consecutive",
    phase=Phase.RECOGNIZE,
    op_types=["aten::unique_consecutive", "aten::unique_dim_consecutive"],
)
def convert_aten_unique_consecutive(node: ir.Node, builder: Builder) -> RuleResult:
    """Convert aten::unique_consecutive to a selection of the elements that differ from their predecessor."""
    return build_unique_consecutive(
        builder, get_inputs(node, 1)[0], get_int_argument(node, 1 if "_dim_" in get_operator(node) else 3)
    )
