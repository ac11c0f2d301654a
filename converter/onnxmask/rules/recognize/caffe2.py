"""Rules for the fill operators of Caffe2 and early ONNX."""

import math

import numpy as np
import onnx_ir as ir

from onnxmask.analysis.value_info import get_dtype
from onnxmask.graph.dtypes import NUMERIC_TYPES, T
from onnxmask.graph.nodes import get_attribute, get_optional_input
from onnxmask.rewriter.builder import Builder
from onnxmask.rewriter.registry import Declined, Phase, RuleResult, rule
from onnxmask_ops.operators import FILL

# Caffe2's data type codes differ from ONNX's.
_CAFFE2_TYPES = {
    1: T.FLOAT,
    2: T.INT32,
    5: T.BOOL,
    6: T.UINT8,
    7: T.INT8,
    8: T.UINT16,
    9: T.INT16,
    10: T.INT64,
    12: T.FLOAT16,
    13: T.DOUBLE,
}


def _build_output_shape(node: ir.Node, builder: Builder) -> ir.Value:
    """Build the output shape of the fill `node` from its first input and its attributes."""
    shape_input = get_optional_input(node, 0)
    if shape_input is None:
        return builder.constant(get_attribute(node, "shape", ()), T.INT64)
    dims = builder.cast(shape_input, T.INT64) if get_attribute(node, "input_as_shape") else builder.Shape(shape_input)
    return builder.concat(dims, builder.constant(get_attribute(node, "extra_shape", ()), T.INT64))


@rule(name="constant_fill", phase=Phase.RECOGNIZE, op_types=["caffe2::ConstantFill"])
def convert_constant_fill(node: ir.Node, builder: Builder) -> RuleResult:
    """Convert ConstantFill to Fill."""
    value_input, number = get_optional_input(node, 1), get_attribute(node, "value", 0.0)
    if "dtype" in node.attributes:
        code = get_attribute(node, "dtype")
        dtype = (_CAFFE2_TYPES if node.domain else {int(candidate): candidate for candidate in NUMERIC_TYPES}).get(code)
        if dtype is None:
            return Declined(f"its dtype, {code}, is not a numeric type")
    elif value_input is not None:
        dtype = get_dtype(value_input)
    else:
        dtype = T.INT64 if isinstance(number, int) else T.FLOAT
    value = (
        builder.reshape_to_scalar(value_input)
        if value_input
        else builder.constant(np.array(number).astype(dtype.numpy()), dtype)
    )
    return builder.canonical(FILL, _build_output_shape(node, builder), builder.cast(value, dtype))


@rule(name="given_tensor_fill", phase=Phase.RECOGNIZE, op_types=["caffe2::GivenTensorFill"])
def convert_given_tensor_fill(node: ir.Node, builder: Builder) -> RuleResult:
    """Convert GivenTensorFill to a constant."""
    values, shape = get_attribute(node, "values", ()), get_attribute(node, "shape", ())
    if get_optional_input(node, 0) is not None:
        return builder.Reshape(builder.constant(values, T.FLOAT), _build_output_shape(node, builder))
    if math.prod(shape) != len(values) or min(shape, default=0) < 0:
        return Declined(f"it has {len(values)} values for the shape {list(shape)}")
    return builder.constant(np.reshape(values, shape), T.FLOAT)
