"""Rules for the ATen nodes that usually accompany masks and fills: constants, sizes, comparisons and logic."""

import onnx_ir as ir

from onnxmask.analysis.value_info import get_dtype, get_rank
from onnxmask.graph.dtypes import T
from onnxmask.graph.nodes import get_attribute, get_inputs, get_operator
from onnxmask.operators.common.promotion import promote_as_pytorch
from onnxmask.rewriter.builder import Builder
from onnxmask.rewriter.registry import Declined, Phase, RuleResult, rule
from onnxmask.rules.recognize.aten_arguments import get_int_argument

_COMPARISON_OPS = {
    "eq": "Equal",
    "ne": "Equal",
    "lt": "Less",
    "gt": "Greater",
    "le": "LessOrEqual",
    "ge": "GreaterOrEqual",
}
_LOGICAL_OPS = {
    **{f"aten::{kind}_{name}": name.title() for kind in ("bitwise", "logical") for name in ("not", "and", "or", "xor")},
    **{f"aten::__{name}__": name.title() for name in ("and", "or", "xor")},
}


@rule(name="prim_constant", phase=Phase.RECOGNIZE, op_types=["prim::Constant"])
def convert_prim_constant(node: ir.Node, builder: Builder) -> RuleResult:
    """Convert a prim::Constant that holds numbers or a tensor to Constant."""
    value = get_attribute(node, "value")
    if isinstance(value, ir.TensorProtocol):
        return builder.Constant(value=value)
    items = value if isinstance(value, tuple | list) else [value]
    if not all(isinstance(item, int | float) for item in items):
        return None
    return builder.constant(value, T.DOUBLE if any(isinstance(item, float) for item in items) else T.INT64)


@rule(name="aten_clone", phase=Phase.RECOGNIZE, op_types=["aten::clone", "aten::contiguous", "aten::detach"])
def convert_aten_clone(node: ir.Node, builder: Builder) -> RuleResult:
    """Replace aten::clone, contiguous and detach with their input."""
    return get_inputs(node, 1)[0]


@rule(name="aten_size", phase=Phase.RECOGNIZE, op_types=["aten::size", "aten::sym_size"])
def convert_aten_size(node: ir.Node, builder: Builder) -> RuleResult:
    """Convert aten::size(x, dim) to Shape(x)[dim]."""
    (x,), axis = get_inputs(node, 1), get_int_argument(node, 1)
    return (
        builder.Shape(x)
        if axis is None
        else builder.Gather(builder.Shape(x), axis if axis >= 0 else axis + get_rank(x))
    )


@rule(name="aten_compare", phase=Phase.RECOGNIZE, op_types=(f"aten::{name}" for name in _COMPARISON_OPS))
def convert_aten_comparison(node: ir.Node, builder: Builder) -> RuleResult:
    """Convert aten::eq, ne, lt, le, gt and ge to standard comparisons, with PyTorch's type promotion."""
    name, (x, y) = get_operator(node).removeprefix("aten::"), get_inputs(node, 2)
    dtype = promote_as_pytorch(x, y)
    result = builder.add_node(_COMPARISON_OPS[name], builder.cast(x, dtype), builder.cast(y, dtype))
    return builder.Not(result) if name == "ne" else result


@rule(name="aten_logic", phase=Phase.RECOGNIZE, op_types=_LOGICAL_OPS)
def convert_aten_logic(node: ir.Node, builder: Builder) -> RuleResult:
    """Convert ATen's logical and bitwise operators to Not, And, Or and Xor, or to their Bitwise variants."""
    name = _LOGICAL_OPS[get_operator(node)]
    inputs = get_inputs(node, 1 if name == "Not" else 2)
    dtype = T.BOOL if "logical" in get_operator(node) else promote_as_pytorch(inputs[0], inputs[-1])
    inputs = [builder.cast(value, dtype) for value in inputs]
    if dtype == T.BOOL or builder.config.opset >= 18:
        return builder.add_node(name if dtype == T.BOOL else f"Bitwise{name}", *inputs)
    if name != "Not":
        return Declined(f"Bitwise{name} needs opset 18")
    return builder.cast(builder.Sub(-1, builder.cast(inputs[0], T.INT64)), get_dtype(inputs[0]))
