"""Removes the rounding of quantized activations from a model, so that it can be compared within float tolerance.

Each quantized activation gets a float32 counterpart, which the known consumers read in place of the integer codes.
Weights keep their quantized values, and static ranges still saturate.
"""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxmask.graph.dtypes import T
from onnxmask.graph.nodes import get_attribute, get_optional_input, get_present_inputs, iter_nodes
from onnxmask.graph.op_types import RESHAPE_OPS
from onnxmask.rewriter.builder import Builder
from onnxmask.verification.graph_queries import get_stored_tensor
from onnxmask.verification.reference.editing import ModelEditor

_MASK_RANGE = 900  # a range this wide was calibrated on a mask value, and a repair removes its saturation
_QUANTIZERS = ("QuantizeLinear", "DynamicQuantizeLinear")
# The indices of the inputs whose elements an operator copies.
_COPIED_INPUTS = {
    **dict.fromkeys((*RESHAPE_OPS, "Transpose", "Expand", "Tile", "Slice", "Split"), slice(1)),
    **dict.fromkeys(("Gather", "GatherND", "GatherElements", "Compress"), slice(1)),
    **dict.fromkeys(("ScatterND", "ScatterElements", "Pad"), slice(0, 3, 2)),
    "Concat": slice(None),
    "Where": slice(1, 3),
}
# The float operator, and the index at which each triple of codes, scale and zero point starts.
_QLINEAR_OPERATORS = {
    "QLinearMatMul": ("MatMul", (0, 3)),
    "QLinearAdd": ("Add", (0, 3)),
    "QLinearMul": ("Mul", (0, 3)),
    "QLinearWhere": ("Where", (1, 4)),
    "QLinearSoftmax": ("Softmax", (0,)),
    "QLinearSigmoid": ("Sigmoid", (0,)),
}


class UnroundedModel(NamedTuple):
    """A model whose activations are not rounded, and the operators for which that was not possible."""

    model: ir.Model
    unsupported_operators: frozenset[str]  # these still read rounded activations


class _Activation(NamedTuple):
    real: ir.Value
    scale: ir.Value | None  # None for the int32 result of an integer product


class _Unrounder:
    def __init__(self, model: ir.Model) -> None:
        self.editor = ModelEditor(model, "unrounded")
        self.unsupported_operators: set[str] = set()
        self._activations: dict[ir.Value | None, _Activation] = {}

    def convert_node(self, node: ir.Node) -> None:
        """Add the float counterpart of `node`, if it produces or consumes a quantized activation."""
        reads_codes = any(value in self._activations for value in node.inputs)
        if node.op_type in ("Shape", "Size") or not (reads_codes or is_quantizer(node)):
            return
        builder = self.editor.create_builder()
        replacement = self._build_float_node(node, builder)
        if replacement is not None:
            replacement = builder.Identity(replacement)
        elif node.outputs[0] not in self._activations:
            self.unsupported_operators.add(node.op_type)
        self.editor.insert_before(node, builder.nodes)
        if replacement is not None:
            self.editor.replace_value(node.outputs[0], replacement)

    def _build_float_node(self, node: ir.Node, builder: Builder) -> ir.Value | None:
        """Return the replacement of a float output. Record the counterpart of an integer output."""
        name, output, first = node.op_type, node.outputs[0], node.inputs[0]
        if name == "DynamicQuantizeLinear":  # the node stays, for its scale
            self._activations[output] = _Activation(builder.Identity(first), node.outputs[1])
        elif name == "QuantizeLinear":
            self._record_static(node, builder.Cast(first, to=T.FLOAT), 1, builder)
        elif name == "DequantizeLinear" and first in self._activations:
            scale = get_stored_tensor(get_present_inputs(node)[1])
            return builder.Cast(self._activations[first].real, to=scale.dtype if scale else T.FLOAT)
        elif name == "Cast" and self._activations[first].scale is None:
            return builder.Cast(self._activations[first].real, to=get_attribute(node, "to"))
        elif name in _COPIED_INPUTS:
            self._record_copy(node, builder)
        elif name in ("MatMulInteger", "ConvInteger"):
            operands = [self._subtract_zero_point(node, index, index + 2, builder) for index in (0, 1)]
            product = builder.add_node(name.removesuffix("Integer"), *operands, **node.attributes)
            self._activations[output] = _Activation(product, None)
        elif name in ("MatMulIntegerToFloat", "DynamicQuantizeMatMul"):
            is_dynamic = name == "DynamicQuantizeMatMul"
            left = first if is_dynamic else self._dequantize(node, 0, 2, 4, builder)
            product = builder.MatMul(left, self._dequantize(node, 1, *((2, 3) if is_dynamic else (3, 5)), builder))
            bias = get_optional_input(node, 4 if is_dynamic else 6)
            return product if bias is None else builder.Add(product, bias)
        elif name == "QGemm":
            return self._build_gemm(node, builder)
        elif name in _QLINEAR_OPERATORS:
            op_type, starts = _QLINEAR_OPERATORS[name]
            operands = [self._dequantize(node, start, start + 1, start + 2, builder) for start in starts]
            axis = get_attribute(node, "axis", -1) if op_type == "Softmax" else None
            real = builder.add_node(op_type, *node.inputs[: starts[0]], *operands, axis=axis)
            self._record_static(node, real, starts[-1] + 3, builder)
        return None

    def _record_static(self, node: ir.Node, real: ir.Value, scale_index: int, builder: Builder) -> None:
        scale, zero_point = (get_optional_input(node, index) for index in (scale_index, scale_index + 1))
        tensors = [value and get_stored_tensor(value) for value in (scale, zero_point)]
        if tensors[0] and tensors[1] and tensors[0].size == 1 and tensors[1].dtype.is_integer():
            step, offset = (float(tensor.numpy().item()) for tensor in tensors if tensor)
            minimum, maximum = ((limit - offset) * step for limit in (tensors[1].dtype.min, tensors[1].dtype.max))
            if maximum - minimum < _MASK_RANGE:
                real = builder.Min(
                    builder.Max(real, builder.constant(minimum, T.FLOAT)), builder.constant(maximum, T.FLOAT)
                )
        self._activations[node.outputs[0]] = _Activation(real, scale)

    def _record_copy(self, node: ir.Node, builder: Builder) -> None:
        inputs, scales = list(node.inputs), []
        for index in range(len(inputs))[_COPIED_INPUTS[node.op_type]]:
            if activation := self._activations.get(inputs[index]):
                inputs[index] = activation.real
                scales.append(activation.scale)
            elif inputs[index] is not None:
                inputs[index] = builder.Cast(inputs[index], to=T.FLOAT)
        if scales:
            for old, new in zip(node.outputs, builder.copy_node(node, inputs), strict=True):
                self._activations[old] = _Activation(new, scales[0])

    def _subtract_zero_point(self, node: ir.Node, index: int, zero_point_index: int, builder: Builder) -> ir.Value:
        """Return input `index` minus its zero point, as float32."""
        if activation := self._activations.get(node.inputs[index]):
            return activation.real if activation.scale is None else builder.Div(activation.real, activation.scale)
        codes, zero_point = builder.Cast(node.inputs[index], to=T.FLOAT), get_optional_input(node, zero_point_index)
        if zero_point is None:
            return codes
        offset = builder.Cast(zero_point, to=T.FLOAT)
        if get_attribute(node, "transB") or node.op_type == "ConvInteger":  # the output channels are on axis 0
            weights = get_stored_tensor(get_present_inputs(node)[index])
            offset = builder.Reshape(offset, [-1, *np.ones(len(weights.shape) - 1 if weights else 0, int)])
        return builder.Sub(codes, offset)

    def _dequantize(self, node: ir.Node, index: int, scale_index: int, zero_index: int, builder: Builder) -> ir.Value:
        if activation := self._activations.get(node.inputs[index]):
            return activation.real
        return builder.Mul(self._subtract_zero_point(node, index, zero_index, builder), node.inputs[scale_index])

    def _build_gemm(self, node: ir.Node, builder: Builder) -> ir.Value | None:
        left, right = self._subtract_zero_point(node, 0, 2, builder), self._subtract_zero_point(node, 3, 5, builder)
        left, right = (
            builder.Transpose(operand) if get_attribute(node, name) else operand
            for operand, name in ((left, "transA"), (right, "transB"))
        )
        total = builder.MatMul(left, right)
        if (bias := get_optional_input(node, 6)) is not None:
            total = builder.Add(total, builder.Cast(bias, to=T.FLOAT))
        scale = builder.Mul(node.inputs[1], builder.constant(get_attribute(node, "alpha", 1), T.FLOAT))
        real = builder.Mul(total, builder.Mul(scale, node.inputs[4]))
        if get_optional_input(node, 7) is None:
            return real
        self._record_static(node, real, 7, builder)
        return None


def is_quantizer(node: ir.Node) -> bool:
    """Return whether `node` rounds a float activation to integer codes."""
    return node.op_type in (*_QUANTIZERS, "DynamicQuantizeMatMul")


def remove_rounding(model: ir.Model) -> UnroundedModel:
    """Return a copy of `model` in which quantized activations keep their float values."""
    unrounder = _Unrounder(model)
    for node in list(iter_nodes(unrounder.editor.model.graph)):
        unrounder.convert_node(node)
    return UnroundedModel(unrounder.editor.finish(), frozenset(unrounder.unsupported_operators))
