"""The reference for --mask-value: the source with the new value in each mask form that docs/masks.md lists."""

import math

import numpy as np
import onnx_ir as ir

from onnxmask.analysis.value_info import Array, get_value_info
from onnxmask.graph.dtypes import FLOAT_TYPES, T
from onnxmask.graph.nodes import (
    get_attribute,
    get_operator,
    get_optional_input,
    get_present_inputs,
    iter_nodes,
    list_values,
)
from onnxmask.graph.op_types import RESHAPE_OPS
from onnxmask.rewriter.builder import Builder
from onnxmask.verification.graph_queries import get_stored_tensor, is_constant
from onnxmask.verification.reference.editing import ModelEditor
from onnxmask.verification.reference.features import FeatureAnalysis
from onnxmask.verification.reference.override_registry import list_override_dependencies
from onnxmask_ops.operators import OPERATORS

_MAX_MASK_VALUE = -20.0
_DEFINITE_MASK_VALUE = -1e4
_MAX_DEPTH = 128

_CONVERSIONS = {"Cast", "CastLike", "QuantizeLinear", "DequantizeLinear", *RESHAPE_OPS}
_UNARY = _CONVERSIONS | {"Expand", "onnxmask_Expand", "Gather", "Slice", "Tile", "Transpose", "Trilu", "Neg"}
_SCALING = {"Mul", "Div"}
_LIMITING = {"Max", "Clip"}
_COMBINING = {
    *("Add", "Sub", "Sum", "Min", "Concat", "Pad", "ScatterND", "Where"),
    *("onnxmask_Where", "onnxmask_Fill", "onnxmask_MaskedFill", "aten::masked_fill", "aten::where"),
    *("tf::Select", "tf::SelectV2", "tf::Fill"),
}


def _get_operator(node: ir.Node) -> str:
    return node.op_type if node.op_type in _CONVERSIONS else get_operator(node)


def _get_scalar(value: ir.Value) -> float | None:
    """Return the single element of a constant, as it is stored before any cast."""
    producer = value.producer()
    if producer is None or producer.op_type not in _CONVERSIONS:
        array = get_value_info(value).array
        return float(array.item()) if array is not None and array.size == 1 and array.dtype != object else None
    data, *parameters = get_present_inputs(producer)
    scalar = _get_scalar(data)
    if producer.op_type == "DequantizeLinear" and scalar is not None and is_constant(data):
        scale, zero_point = (*map(_get_scalar, parameters), 0.0)[:2]
        return None if scale is None or zero_point is None else (scalar - zero_point) * scale
    return scalar


def _get_constant(value: ir.Value) -> Array | None:
    tensor = get_stored_tensor(value) if is_constant(value) else None
    return get_value_info(value).array if tensor is None else np.asarray(tensor.numpy())


def _is_indicator(value: ir.Value, trusts_float_inputs: bool, visited: set[ir.Value]) -> bool:
    """Decide whether `value` holds only 0, 1 and -1. Integer inputs are assumed to, as is x in `1 - x`."""
    producer, dtype = value.producer(), get_value_info(value).dtype
    if dtype == T.BOOL or value in visited or _get_scalar(value) in (-1, 0, 1):
        return True
    visited.add(value)
    if (array := _get_constant(value)) is not None:
        return bool(np.isin(array, (-1, 0, 1)).all())
    if producer is None:
        return trusts_float_inputs or dtype not in FLOAT_TYPES
    name, inputs = _get_operator(producer), get_present_inputs(producer)
    scalars = set(map(_get_scalar, inputs))
    if name == "ConstantOfShape":
        return "value" not in producer.attributes or abs(get_attribute(producer, "value").numpy().item()) in (0, 1)
    if name in _UNARY or (name == "Einsum" and _is_permutation(get_attribute(producer, "equation"))):
        inputs = inputs[:1]
    elif name == "Pad":
        inputs = inputs[:3:2]
    elif not (name in ("Sub", "Mul", "Min", "Max", "Where", "Concat") or (name == "Add" and -1 in scalars)):
        return False
    trusts_float_inputs |= name in ("Add", "Sub") and bool(scalars & {-1, 1})
    return len(visited) < _MAX_DEPTH and all(_is_indicator(operand, trusts_float_inputs, visited) for operand in inputs)


def _is_permutation(equation: str) -> bool:
    inputs, _, output = equation.partition("->")
    return sorted(inputs) == sorted(output)


def _find_mask_elements(bias: Array) -> Array:
    """Return true at the elements that are separated by a wide gap from all higher ones."""
    minimum = bias.min(initial=0)
    if minimum <= _DEFINITE_MASK_VALUE:
        is_mask = bias <= 0.9 * _DEFINITE_MASK_VALUE
        return np.asarray(is_mask & (is_mask | (bias > _DEFINITE_MASK_VALUE / 4)).all())
    is_mask = bias <= 0.9 * minimum
    return np.asarray(is_mask & (minimum <= _MAX_MASK_VALUE) & (is_mask | (bias == 0)).all())


def _strip_views(value: ir.Value) -> ir.Value:
    while (producer := value.producer()) and _get_operator(producer) in _UNARY - {"Neg", "Trilu"}:
        value = get_present_inputs(producer)[0]
    return value


class _Substitution:
    """Copies the nodes that compute one node's logits, with new mask constants. Conditions keep their values."""

    def __init__(self, builder: Builder, features: set[ir.Value], mask_value: float) -> None:
        self.builder, self._features, self._mask_value = builder, features, mask_value
        self._copies: dict[tuple[ir.Value, float], ir.Value] = {}

    def clamp_mask_value(self, dtype: ir.DataType) -> float:
        """Return the mask value, limited to the range of `dtype` unless it is -inf."""
        return self._mask_value if self._mask_value == -math.inf else max(self._mask_value, float(dtype.min))

    def create_constant(self, dtype: ir.DataType) -> ir.Value:
        """Return the mask value as a constant of `dtype`."""
        return self.builder.constant(self.clamp_mask_value(dtype), dtype)

    def substitute_bias(self, bias: ir.Value, depth: int = 0) -> ir.Value:
        """Substitute the masks of `bias`, which is added to the scores and may be a graph input, at `depth`."""
        origin, dtype = _strip_views(bias), get_value_info(bias).dtype
        if (
            origin.producer()
            or is_constant(origin)
            or dtype not in FLOAT_TYPES
            or get_value_info(origin).dtype not in FLOAT_TYPES
        ):
            return self.substitute(bias, 1, depth)
        is_mask = self.builder.Less(bias, self.builder.constant(0.9 * _DEFINITE_MASK_VALUE, dtype))
        return self.builder.Where(is_mask, self.create_constant(dtype), bias)

    def substitute(self, value: ir.Value, sign: float = 1, depth: int = 0) -> ir.Value:
        """Return `value` with new mask constants. It reaches the logits with `sign`, through `depth` nodes."""
        if (value, sign) not in self._copies:
            self._copies[value, sign] = self._copy_value(value, sign, depth + 1) if depth < _MAX_DEPTH else value
        return self._copies[value, sign]

    def _copy_value(self, value: ir.Value, sign: float, depth: int) -> ir.Value:
        node, dtype = value.producer(), get_value_info(value).dtype
        if dtype in FLOAT_TYPES and is_constant(value):
            array = _get_constant(value)
            new_array = None if array is None else self._substitute_elements(array, dtype, sign)
            return value if new_array is None else self.builder.constant(new_array, dtype)
        if node is None or dtype == T.BOOL:
            return value
        name = _get_operator(node)
        if name == "ConstantOfShape" and dtype in FLOAT_TYPES and "value" in node.attributes:
            new_array = self._substitute_elements(get_attribute(node, "value").numpy(), dtype, sign)
            if new_array is not None:
                return self.builder.ConstantOfShape(*node.inputs, value=ir.Tensor(new_array.reshape(1), dtype))
        if (
            name == "Log"
            and dtype
            and get_value_info(_strip_views(get_present_inputs(node)[0])).dtype not in FLOAT_TYPES
        ):
            is_positive = self.builder.Greater(node.inputs[0], self.builder.make_zero(dtype))
            return self.builder.Where(is_positive, value, self.create_constant(dtype))
        inputs = self._substitute_factor(node) if name == "Mul" else None
        inputs = inputs or self._substitute_inputs(node, name, sign, depth)
        return value if inputs == list(node.inputs) else self.builder.copy_node(node, inputs)[0]

    def _substitute_elements(self, array: Array, dtype: ir.DataType, sign: float) -> Array | None:
        is_mask = _find_mask_elements(sign * array.astype(np.float64))
        replacement = np.array(sign * self.clamp_mask_value(dtype), array.dtype)
        return np.where(is_mask, replacement, array) if is_mask.any() else None

    def _substitute_factor(self, node: ir.Node) -> list[ir.Value | None] | None:
        """Return the new inputs of `indicator * constant`. The constant stays finite, since 0 * inf is NaN."""
        inputs = get_present_inputs(node)
        for factor, indicator in zip(inputs, reversed(inputs), strict=True):
            scalar, dtype = _get_scalar(factor) or 0, get_value_info(factor).dtype
            if (
                dtype
                and abs(scalar) >= -_MAX_MASK_VALUE
                and _is_indicator(indicator, scalar <= _DEFINITE_MASK_VALUE, set())
            ):
                magnitude = min(-self._mask_value, float(dtype.max))
                new_factor = np.full([1] * (get_value_info(factor).rank or 0), math.copysign(magnitude, scalar))
                return [indicator, self.builder.constant(new_factor, dtype)]
        return None

    def _substitute_inputs(self, node: ir.Node, name: str, sign: float, depth: int) -> list[ir.Value | None]:
        inputs = list(node.inputs)
        adds_bias = name == "Add" and sign > 0 and sum(value in self._features for value in inputs) == 1
        if name in _SCALING and any((_get_scalar(value) or 0) < 0 for value in get_present_inputs(node)):
            sign = -sign
        for index, value in enumerate(node.inputs):
            if value is None:
                continue
            if adds_bias and value not in self._features:
                inputs[index] = self.substitute_bias(value, depth)
            elif name in _COMBINING or (name in _UNARY and index == 0):
                is_negated = (name, index) in (("Neg", 0), ("Sub", 1))
                inputs[index] = self.substitute(value, -sign if is_negated else sign, depth)
            elif name in _SCALING | _LIMITING and _get_scalar(value) is None:
                inputs[index] = self.substitute(value, sign, depth)
        return inputs


def _get_ports(node: ir.Node) -> dict[str, int]:
    """Return the indices of the inputs `x` (logits), `bias`, `offset` and `mask`, for an operator with a softmax."""
    name = get_operator(node)
    if name in OPERATORS:
        ports = {port.name: index for index, port in enumerate(OPERATORS[name].inputs)}
        return ports if "bias" in ports else {}
    return {
        "Softmax": {"x": 0},
        "Attention": {"bias": 3, "mask": 3},
        "com.microsoft::Attention": {"bias": 5, "mask": 3},
        "com.microsoft::MultiHeadAttention": {"bias": 5, "mask": 4},
    }.get(name, {})


def _set_node_mask_value(node: ir.Node, ports: dict[str, int], substitution: _Substitution) -> None:
    inputs = {port: get_optional_input(node, index) for port, index in ports.items()}
    replacements: dict[int, ir.Value | None] = {}
    for port, value in inputs.items():
        if value is not None and port in ("x", "bias", "offset"):
            replacements[ports[port]] = (substitution.substitute if port == "x" else substitution.substitute_bias)(
                value
            )
    mask, builder = inputs.get("mask"), substitution.builder
    if mask is not None and get_operator(node) not in ("Attention", "onnxmask_Attention"):
        name, default = ("fill", -math.inf) if get_operator(node) in OPERATORS else ("mask_filter_value", -1e4)
        if get_attribute(node, name, default) <= _MAX_MASK_VALUE:
            node.attributes[name] = ir.AttrFloat32(name, substitution.clamp_mask_value(T.FLOAT))
    elif mask is not None and get_value_info(mask).dtype == T.BOOL:
        dtype, replacements[ports["mask"]] = get_value_info(get_present_inputs(node)[0]).dtype or T.FLOAT, None
        bias = replacements.get(ports["bias"]) or builder.make_zero(dtype)
        replacements[ports["bias"]] = builder.Where(mask, bias, substitution.create_constant(dtype))
    for index, replacement in replacements.items():
        node.replace_input_with(index, replacement)


def set_mask_value(model: ir.Model, mask_value: float) -> ir.Model:
    """Return a copy of `model` whose masks hold `mask_value`. `model` must be inlined and have value info."""
    editor = ModelEditor(model, "reference")
    features = FeatureAnalysis(editor.model).features
    for node in list(iter_nodes(editor.model.graph)):
        if ports := _get_ports(node):
            substitution = _Substitution(editor.create_builder(), features, mask_value)
            _set_node_mask_value(node, ports, substitution)
            editor.insert_before(node, substitution.builder.nodes)
    return editor.finish()


def share_logit_names(reference: ir.Model, source: ir.Model, converted: ir.Model) -> None:
    """Name the new logits of `reference` as `converted` does, so that they are compared before the Softmax.

    After the Softmax, -30 and -300 are indistinguishable. Names that `source` has are left unchanged.
    """
    source_names = {value.name for value in list_values(source.graph)}
    names = {
        node.outputs[0].name: get_present_inputs(node)[0].name
        for node in converted.graph
        if get_operator(node) == "Softmax"
    }
    for node in reference.graph:
        if get_operator(node) == "Softmax" and not list_override_dependencies(node, reference):
            logits, name = get_present_inputs(node)[0], names.get(node.outputs[0].name)
            if name and source_names.isdisjoint((name, logits.name)):
                logits.name = name
                source_names.add(name)
