"""Rules for TensorFlow operators, and for the patterns that tf2onnx converts them to."""

import itertools

import onnx_ir as ir

from onnxmask.analysis.matching import get_producer, skip_no_ops
from onnxmask.analysis.value_info import get_constant, get_declared_dtype, get_dtype, get_rank, get_value_info
from onnxmask.graph.dtypes import T
from onnxmask.graph.nodes import get_attribute, get_inputs, get_operator, get_present_inputs
from onnxmask.operators.common import indexing, masks
from onnxmask.operators.unique import build_unique_distinct_nans
from onnxmask.rewriter.builder import Builder
from onnxmask.rewriter.registry import Declined, Phase, RuleResult, rule
from onnxmask_ops.operators import FILL, WHERE


@rule(name="tf_fill", phase=Phase.RECOGNIZE, op_types=["tf::Fill"])
def convert_tf_fill(node: ir.Node, builder: Builder) -> RuleResult:
    """Convert TensorFlow's Fill to Fill."""
    dims, value = get_inputs(node, 2)
    return builder.canonical(
        FILL, dims, builder.reshape_to_scalar(value) if get_value_info(value).shape == (1,) else value
    )


@rule(name="tf_fill_like", phase=Phase.RECOGNIZE, op_types=["tf::ZerosLike", "tf::OnesLike"])
def convert_tf_fill_like(node: ir.Node, builder: Builder) -> RuleResult:
    """Convert TensorFlow's ZerosLike and OnesLike to fill(shape(x), 0 or 1)."""
    (x,) = get_inputs(node, 1)
    if get_operator(node) == "tf::OnesLike" and get_dtype(x) == T.STRING:
        return Declined("OnesLike is not defined for strings")
    value = (
        builder.make_zero(get_dtype(x)) if get_operator(node) == "tf::ZerosLike" else builder.constant(1, get_dtype(x))
    )
    return builder.canonical(FILL, builder.Shape(x), value)


@rule(name="tf_where", phase=Phase.RECOGNIZE, op_types=["tf::Where"])
def convert_tf_where(node: ir.Node, builder: Builder) -> RuleResult:
    """Convert TensorFlow's Where(x) to the transpose of NonZero(x)."""
    return indexing.build_argwhere(builder, *get_inputs(node, 1))


@rule(name="tf_select", phase=Phase.RECOGNIZE, op_types=["tf::Select", "tf::SelectV2"])
def convert_tf_select(node: ir.Node, builder: Builder) -> RuleResult:
    """Convert TensorFlow's Select and SelectV2 to Where. In Select, a vector condition selects rows."""
    condition, x, y = get_inputs(node, 3)
    if get_operator(node) == "tf::Select" and get_rank(condition) == 1:
        condition = masks.align_mask(builder, condition, x)
    return builder.canonical(WHERE, condition, x, y)


@rule(
    name="tf_unique",
    phase=Phase.RECOGNIZE,
    op_types=["tf::Unique", "tf::UniqueV2", "tf::UniqueWithCounts", "tf::UniqueWithCountsV2"],
)
def convert_tf_unique(node: ir.Node, builder: Builder) -> RuleResult:
    """Convert TensorFlow's Unique, UniqueWithCounts and their V2 variants to an unsorted Unique."""
    x, *axis = get_inputs(node, 2 if get_operator(node) in ("tf::UniqueV2", "tf::UniqueWithCountsV2") else 1)
    axes = get_constant(axis[0]).ravel().tolist() if axis else []
    if len(axes) > 1:
        return Declined(f"it takes one axis, but has {len(axes)}")
    values, _, inverse, counts = build_unique_distinct_nans(builder, x, False, axes[0] if axes else None)
    dtype = T(
        get_attribute(node, "out_idx") or get_declared_dtype(node.outputs[min(1, len(node.outputs) - 1)]) or T.INT32
    )
    return values, builder.cast(inverse, dtype), builder.cast(counts, dtype)


def _match_masked_products(term: ir.Value) -> list[tuple[ir.Value, ir.Value]]:
    """Return each (condition, operand) for which `term` is Cast(condition) * operand."""
    product = get_producer(term, "Mul")
    return [
        (skip_no_ops(get_present_inputs(cast)[0]), operand)
        for factor, operand in itertools.permutations(get_present_inputs(product) if product else [], 2)
        if (cast := get_producer(factor, "Cast")) and get_value_info(get_present_inputs(cast)[0]).dtype == T.BOOL
    ]


def match_arithmetic_where(node: ir.Node) -> tuple[ir.Value, ir.Value, ir.Value] | None:
    """Return (c, a, b) if the Add `node` computes c * a + !c * b."""
    for first, second in itertools.permutations(get_present_inputs(node), 2):
        for (condition, x), (opposite, y) in itertools.product(
            _match_masked_products(first), _match_masked_products(second)
        ):
            negation = get_producer(opposite, "Not")
            if negation and skip_no_ops(get_present_inputs(negation)[0]) is condition:
                return condition, x, y
    return None


@rule(name="tf2onnx_where", phase=Phase.RECOGNIZE, op_types=["Add"])
def rewrite_arithmetic_where(node: ir.Node, builder: Builder) -> RuleResult:
    """Rewrite c * a + !c * b as where(c, a, b) in a model from tf2onnx."""
    match = match_arithmetic_where(node)
    if match and not builder.config.producer.startswith("tf2onnx"):
        return Declined("the model is not from tf2onnx, so the arithmetic may be intended")
    return match and builder.canonical(WHERE, *match)
