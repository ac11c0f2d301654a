"""The `mask_value` option, which sets the value of every mask before a softmax."""

import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxmask.analysis import mask_paths as paths
from onnxmask.analysis.mask_paths import get_data_inputs, read_source_scalar
from onnxmask.analysis.mask_values import (
    CERTAIN_MASK_MAGNITUDE,
    DEFAULT_MASK_FILTER_VALUE,
    MASKED_FRACTION,
    MIN_MASK_MAGNITUDE,
    find_masked_elements,
    match_scaled_indicator,
)
from onnxmask.analysis.value_info import Array, get_dtype, get_value_info
from onnxmask.graph.dtypes import FLOAT_TYPES, T
from onnxmask.graph.nodes import get_attribute, get_operator, get_optional_input, get_present_inputs
from onnxmask.rewriter.builder import BUILT_KEY, Builder
from onnxmask.rewriter.registry import Phase, RuleResult, rule
from onnxmask.rules.patterns.cloning import ProducerCloner
from onnxmask_ops.operators import OPERATORS, Operator


class _MaskSignature(NamedTuple):
    """The inputs and the attribute through which an operator that contains a softmax receives its masks."""

    term_indices: tuple[int, ...]  # the scores, and the inputs that are added to them
    condition_index: int | None = None  # the input that says which keys are masked
    fill_attribute: str | None = None  # holds the mask value; if None, the condition is merged into the first term
    default_fill: float = -math.inf


def _get_mask_signature(operator: Operator) -> _MaskSignature:
    input_indices = {port.name: index for index, port in enumerate(operator.inputs)}
    term_indices = tuple(input_indices[name] for name in ("x", "bias", "offset") if name in input_indices)
    return _MaskSignature(
        term_indices,
        input_indices["mask"],
        "fill" if any(attribute.name == "fill" for attribute in operator.attributes) else None,
    )


_MASK_SIGNATURES = {
    "Softmax": _MaskSignature((0,)),
    "Attention": _MaskSignature((3,), 3),
    "com.microsoft::Attention": _MaskSignature((5,), 3, "mask_filter_value", DEFAULT_MASK_FILTER_VALUE),
    "com.microsoft::MultiHeadAttention": _MaskSignature((5,), 4, "mask_filter_value", DEFAULT_MASK_FILTER_VALUE),
    **{
        op_type: _get_mask_signature(ours)
        for op_type, ours in OPERATORS.items()
        if any(port.name == "bias" for port in ours.inputs)
    },
}
_CONDITION_OPS = paths.COPY_OPS | {"Not", "And", "Or", "ReduceMin", "ReduceMax", "ReduceSum"}


class _MaskValueCloner(ProducerCloner):
    """Clones the nodes before a softmax, with each mask constant replaced by `mask_value`."""

    def __init__(self, builder: Builder, consumer: ir.Node, mask_value: float) -> None:
        super().__init__(builder, consumer, "mask_value")
        self.mask_value = mask_value

    def clamp_mask_value(self, dtype: ir.DataType, finite: bool = False) -> float:
        """Return the mask value, clamped to the range of `dtype`. Minus infinity is clamped only with `finite`."""
        if math.isinf(self.mask_value) and not finite:
            return self.mask_value
        return max(self.mask_value, float(dtype.min))

    def rewrite_term(self, value: ir.Value, sign: int = 1) -> ir.Value:
        """Return `value` with its mask constants replaced. It is added to the scores after multiplication by `sign`."""
        return self.get_or_create(value, sign, lambda: self._rewrite_producer(value, sign))

    def rewrite_addend(self, value: ir.Value) -> ir.Value:
        """Rewrite `value`, a term other than the scores. If it is a graph input, replace its mask value at run time."""
        dtype, source = get_value_info(value).dtype, paths.strip_copies(value)
        if (
            dtype == T.BOOL
            or get_value_info(source).dtype not in FLOAT_TYPES
            or source.producer()
            or get_value_info(source).foldable
        ):
            return self.rewrite_term(value)

        def build_runtime_replacement() -> ir.Value:
            is_masked = self.builder.Less(
                value, self.builder.constant(-MASKED_FRACTION * CERTAIN_MASK_MAGNITUDE, get_dtype(value))
            )
            return self.builder.Where(is_masked, self.build_mask_value(get_dtype(value)), value)

        return self.get_or_create(value, "graph_input", build_runtime_replacement)

    def build_mask_value(self, dtype: ir.DataType) -> ir.Value:
        """Return the mask value as a constant of type `dtype`."""
        return self.builder.constant(self.clamp_mask_value(dtype), dtype)

    def _rewrite_producer(self, value: ir.Value, sign: int) -> ir.Value:
        node, array = value.producer(), paths.read_float_constant(value)
        if array is not None:
            return self._rewrite_constant(value, array, sign)
        if node is None or get_value_info(value).dtype == T.BOOL:
            return value
        op_type, inputs = get_operator(node), get_data_inputs(node)
        if match := match_scaled_indicator(node):
            return self._rewrite_product(value, *match)
        if (
            op_type == "Log"
            and get_value_info(paths.strip_copies(indicator := get_present_inputs(node)[0])).dtype not in FLOAT_TYPES
        ):
            return self._rewrite_logarithm(value, indicator)
        if op_type in ("Mul", "Div", *paths.CLAMP_OPS):  # their constants are scales or bounds, not masks
            is_negating = op_type not in paths.CLAMP_OPS and any(
                (read_source_scalar(operand) or 0) < 0 for operand in inputs.values()
            )
            sign = -sign if is_negating else sign
            inputs = {index: operand for index, operand in inputs.items() if read_source_scalar(operand) is None}
        if op_type == "Add" and sign == 1 and sum(map(paths.contains_scores, inputs.values())) == 1:
            return self.clone_with_inputs(
                value, {index: self.rewrite_addend(operand) for index, operand in inputs.items()}
            )
        negated_index = {"Neg": 0, "Sub": 1}.get(op_type)
        new_inputs = {
            index: self.rewrite_term(operand, -sign if index == negated_index else sign)
            for index, operand in inputs.items()
        }
        for index, operand in enumerate(node.inputs):
            if operand is not None and index not in inputs and get_value_info(operand).dtype == T.BOOL:
                new_inputs[index] = self._rewrite_condition(operand)
        return self.clone_with_inputs(value, new_inputs)

    def _rewrite_constant(self, value: ir.Value, array: Array, sign: int) -> ir.Value:
        dtype, node = get_dtype(value), value.producer()
        if (
            not array.size or max(-float(array.min()), float(array.max())) < MIN_MASK_MAGNITUDE
        ):  # avoids copying weights
            return value
        new_value = np.array(sign * self.clamp_mask_value(dtype), dtype.numpy())
        is_changed = find_masked_elements(sign * array.astype(np.float64)) & (array != new_value)
        if not is_changed.any():
            return value
        new_array = np.where(is_changed, new_value, array)
        if node is not None and node.op_type == "ConstantOfShape":
            return self.builder.ConstantOfShape(*node.inputs, value=ir.Tensor(new_array.reshape(1), dtype))
        return self.builder.constant(new_array, dtype)

    def _rewrite_product(self, value: ir.Value, index: int, factor: float) -> ir.Value:
        """Rewrite indicator * constant. The constant stays finite, since zero times infinity is NaN."""
        node = value.producer()
        assert node is not None
        constant = get_present_inputs(node)[index]
        new_value = np.array(
            math.copysign(self.clamp_mask_value(get_dtype(constant), finite=True), factor), get_dtype(constant).numpy()
        )
        if float(new_value) == factor:
            return value
        shape = [1] * len(get_value_info(constant).shape or ())
        return self.clone_with_inputs(
            value, {index: self.builder.constant(new_value.reshape(shape), get_dtype(constant))}
        )

    def _rewrite_logarithm(self, value: ir.Value, indicator: ir.Value) -> ir.Value:
        """Replace the -inf of log(`indicator`) with the mask value. A positive element keeps its logarithm."""
        builder, dtype = self.builder, get_dtype(value)
        is_unmasked = builder.Greater(indicator, builder.make_zero(dtype))
        return builder.Where(
            is_unmasked, builder.Log(builder.Max(indicator, builder.constant(1, dtype))), self.build_mask_value(dtype)
        )

    def _rewrite_condition(self, value: ir.Value) -> ir.Value:
        """Rewrite a condition that compares a mask with its old value, as in (mask == lowest).all(-1)."""

        def clone_condition() -> ir.Value:
            node = value.producer()
            op_type, inputs = node and get_operator(node), dict(enumerate(get_present_inputs(node))) if node else {}
            if op_type in _CONDITION_OPS or (
                op_type == "Greater" and get_value_info(inputs[0]).dtype not in FLOAT_TYPES
            ):
                return self.clone_with_inputs(
                    value, {index: self._rewrite_condition(operand) for index, operand in inputs.items()}
                )
            if op_type != "Equal" or get_value_info(inputs[0]).dtype not in FLOAT_TYPES:
                return value
            compared_values = [operand for operand in inputs.values() if read_source_scalar(operand) is None]
            if all(self.rewrite_term(operand) is operand for operand in compared_values):
                return value
            return self.clone_with_inputs(
                value, {index: self.rewrite_term(operand) for index, operand in inputs.items()}
            )

        return self.get_or_create(value, "condition", clone_condition)


@rule(name="mask_value", phase=Phase.RECOGNIZE, op_types=_MASK_SIGNATURES)
def rewrite_mask_value(node: ir.Node, builder: Builder) -> RuleResult:
    """Set the value that each mask before a softmax adds or fills in, if --mask-value is given."""
    if builder.config.mask_value is None or (node.domain and BUILT_KEY in node.meta):  # set before fusion
        return None
    signature, cloner = _MASK_SIGNATURES[get_operator(node)], _MaskValueCloner(builder, node, builder.config.mask_value)
    inputs = list(node.inputs)
    condition = None if signature.condition_index is None else get_optional_input(node, signature.condition_index)
    for index in signature.term_indices:
        if (rewrite_term := get_optional_input(node, index)) is not None:
            inputs[index] = cloner.rewrite_addend(rewrite_term) if index else cloner.rewrite_term(rewrite_term)
    if (
        signature.condition_index is not None
        and condition is not None
        and not signature.fill_attribute
        and get_value_info(condition).dtype == T.BOOL
    ):
        dtype, inputs[signature.condition_index] = get_dtype(get_present_inputs(node)[0]), None
        inputs[signature.term_indices[0]] = builder.Where(
            condition, inputs[signature.term_indices[0]] or builder.make_zero(dtype), cloner.build_mask_value(dtype)
        )
    fill = (
        get_attribute(node, signature.fill_attribute, signature.default_fill)
        if signature.fill_attribute and condition
        else 0
    )
    new_value = cloner.clamp_mask_value(T.FLOAT)
    changes_fill = fill <= -MIN_MASK_MAGNITUDE and fill != np.float32(new_value)
    if not changes_fill and tuple(inputs) == tuple(node.inputs):
        return None
    outputs = builder.copy_node(node, inputs)
    if signature.fill_attribute and changes_fill:
        builder.nodes[-1].attributes[signature.fill_attribute] = ir.AttrFloat32(signature.fill_attribute, new_value)
    return outputs
