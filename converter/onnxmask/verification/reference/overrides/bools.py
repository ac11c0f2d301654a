"""Computes operators on bools as PyTorch does: logic stays bool, sums count in int64, and functions take 0 and 1."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxmask.analysis.shape_inference import get_schema
from onnxmask.analysis.value_info import Array, get_value_info
from onnxmask.graph.dtypes import T
from onnxmask.graph.nodes import get_attribute, get_operator, get_present_inputs, get_subgraphs
from onnxmask.graph.opset import get_opset
from onnxmask.verification.arrays import to_native
from onnxmask.verification.reference.definitions import DEFINITIONS, get_declared_output_dtype
from onnxmask.verification.reference.override_registry import ValueGetter
from onnxmask.verification.reference.overrides.evaluation import evaluate_node, get_input_arrays

_BOOL_FUNCTIONS = {
    "Add": np.add,
    "Mul": np.multiply,
    "Max": np.maximum,
    "Min": np.minimum,
    "Sub": np.not_equal,
    "BitwiseAnd": np.bitwise_and,
    "BitwiseOr": np.bitwise_or,
    "BitwiseXor": np.bitwise_xor,
}
_COUNTING_OPS = {
    "CumSum",
    "CumProd",
    "ReduceSum",
    "ReduceProd",
    "ReduceL1",
    "ReduceSumSquare",
    "Sum",
    "Neg",
    "Mod",
    "Pow",
}
_BOOL_PRESERVING_OPS = {
    "Abs",
    "Sign",
    "Clip",
    "Relu",
    "Ceil",
    "Floor",
    "Round",
    "Dropout",
    "TopK",
    "Pad",
    "Flatten",
    "Einsum",
}
_BOOL_PRESERVING_OPS |= {"ReduceMax", "ReduceMin", "MaxPool", "GlobalMaxPool", "MatMul", "Gemm"}
_BOOL_SAFE_OPS = {"Cast", "CastLike", "Shape", "Size", "Identity", "Reshape", "Squeeze", "Unsqueeze", "Transpose"}
_BOOL_SAFE_OPS |= {"Slice", "Gather", "GatherND", "Compress", "SplitToSequence", "SequenceInsert", *DEFINITIONS}
_NON_COUNTING_OPS = {"Cast", "CastLike", "Shape", "Size", "ArgMax", "ArgMin"}
_MAX_SEARCH_VALUE_COUNT = 128


def _get_category(x: Array) -> int:
    """Return 0 for bools, 1 for integers, 2 for floats and -1 for other types."""
    return "biuf".find(to_native(x).dtype.kind.replace("u", "i"))


def _is_mask_count(value: ir.Value) -> bool:
    ancestors = [value]
    for ancestor in ancestors:
        node = ancestor.producer()
        if (
            node is None
            or node.op_type in _NON_COUNTING_OPS
            or not node.inputs
            or len(ancestors) > _MAX_SEARCH_VALUE_COUNT
        ):
            continue
        inputs = get_present_inputs(node)
        if node.op_type in _COUNTING_OPS and get_value_info(inputs[0]).dtype == T.BOOL:
            return True
        ancestors += inputs[:1] if node.op_type.startswith("Gather") else inputs
    return False


def _is_true_division(node: ir.Node, arrays: list[Array]) -> bool:
    if node.op_type != "Div" or any(_get_category(x) > 1 for x in arrays):
        return False
    if get_declared_output_dtype(node) is not None and get_declared_output_dtype(node).kind in "iu":
        return False
    return any(x.dtype == bool for x in arrays) or any(map(_is_mask_count, get_present_inputs(node)))


def _choose_common_type(node: ir.Node, arrays: list[Array], is_data: bool) -> Any:
    """Return the type to which the operands `arrays`, which must have one type, are promoted."""
    if _is_true_division(node, arrays):
        return np.float32
    if is_data and (node.op_type.startswith("Scatter") or node.op_type == "Pad"):
        return arrays[0].dtype
    highest = [x.dtype for x in arrays if _get_category(x) == max(map(_get_category, arrays))]
    return max(highest, key=lambda dtype: dtype.itemsize)


def _compute_decomposed_step(node: ir.Node, arrays: list[Any], model: ir.Model) -> Any:
    """Compute the 1 + x of log1p, the y / x of atan2 or the tolerance of isclose, as PyTorch exports them."""
    chain, value = [node.op_type], node.outputs[0]
    while len(chain) < 3 and len(value.consumers()) == 1 and not value.is_graph_output():
        chain.append(value.consumers()[0].op_type)
        value = value.consumers()[0].outputs[0]
    adds_true = get_value_info(get_present_inputs(node)[0]).symbolic_value == (1,)
    is_from_pytorch = model.producer_name == "pytorch"
    if adds_true and chain[:2] == ["Add", "Log"]:
        return arrays[0].astype(np.float32) + arrays[1]
    if is_from_pytorch and chain[:2] == ["Div", "Atan"]:
        return np.where(arrays[0], arrays[0].astype(np.float32) / arrays[1], np.float32(0))
    return np.zeros_like(arrays[1]) if is_from_pytorch and adds_true and chain == ["Add", "LessOrEqual", "Or"] else None


def _compute_on_bool_data(
    node: ir.Node, arrays: list[Any], data_indices: list[int], allowed_types: Sequence[str], model: ir.Model
) -> Any:
    name = node.op_type
    if (decomposed := _compute_decomposed_step(node, arrays, model)) is not None:
        return decomposed
    if name in _BOOL_FUNCTIONS:
        return functools.reduce(_BOOL_FUNCTIONS[name], arrays)
    if name == "BitwiseNot":
        return ~arrays[0]
    is_count = name in _COUNTING_OPS and all(x is None or _get_category(x) < 2 for x in arrays)
    compute_dtype = np.int64 if name == "Mod" else np.float64 if is_count else np.float32
    first, *rest = evaluate_node(
        node, [x.astype(compute_dtype) if index in data_indices else x for index, x in enumerate(arrays)], model
    )
    if is_count:
        return first.astype(np.int64)
    if not (name in _BOOL_PRESERVING_OPS or "tensor(bool)" in allowed_types):
        return first, *rest
    return tuple(x > 0 if x is not None and x.dtype == np.float32 else x for x in (first, *rest))


def _compute_with_valid_types(node: ir.Node, arrays: list[Any], model: ir.Model) -> Any:
    schema = get_schema(node.op_type, get_opset(model))
    if schema is None or not schema.inputs:
        return None
    names = [schema.inputs[min(index, len(schema.inputs) - 1)].type_str for index in range(len(arrays))]
    constraints = {constraint.type_param_str: constraint.allowed_type_strs for constraint in schema.type_constraints}
    for name in reversed(dict.fromkeys(names)):
        indices = [index for index, x in enumerate(arrays) if x is not None and names[index] == name]
        group, allowed_types = [arrays[index] for index in indices], constraints.get(name, [name])
        dtypes = {x.dtype for x in group}
        if allowed_types == ["tensor(bool)"]:
            dtype: Any = np.dtype(bool)
        elif dtypes == {np.dtype(bool)}:
            takes_floats = "tensor(float)" in allowed_types or "tensor(bool)" not in allowed_types
            if takes_floats and (0 in indices or (node.op_type == "OneHot" and indices == [2])):
                return _compute_on_bool_data(node, arrays, indices, allowed_types, model)
            as_float = "tensor(int64)" not in allowed_types or (node.op_type == "Pow" and _get_category(arrays[0]) == 2)
            dtype = np.dtype(bool if "tensor(bool)" in allowed_types else np.float32 if as_float else np.int64)
        elif group and (_is_true_division(node, group) or (len(dtypes) > 1 and min(map(_get_category, group)) < 2)):
            dtype = _choose_common_type(node, group, 0 in indices)
            dtype = (
                np.dtype(np.float32)
                if _get_category(np.zeros(0, dtype)) < 2 and "tensor(int64)" not in allowed_types
                else dtype
            )
        else:
            continue
        if dtypes - {dtype}:
            return evaluate_node(
                node, [x.astype(dtype) if index in indices else x for index, x in enumerate(arrays)], model
            )
    return None


def compute_with_bool_operands(node: ir.Node, get_value: ValueGetter, model: ir.Model) -> Any:
    """Compute a `node` of `model` that has bool operands or mixed types. `get_value` reads its inputs."""
    if node.domain or get_operator(node) != node.op_type or get_subgraphs(node) or not node.outputs:
        return None
    arrays = get_input_arrays(node, get_value)
    if not all(x is None or (isinstance(x, np.ndarray) and _get_category(x) >= 0) for x in arrays):
        return None
    if node.op_type in ("Gather", "GatherND", "ScatterND") and arrays[1].dtype in (np.bool_, np.uint8):
        return None  # indexing by a mask
    declared_dtype = get_declared_output_dtype(node)
    if node.op_type == "EyeLike":
        dtype = T(get_attribute(node, "dtype")).numpy() if "dtype" in node.attributes else arrays[0].dtype
        result: Any = np.eye(len(arrays[0]), arrays[0].shape[1], get_attribute(node, "k", 0), dtype)
    else:
        result = None if node.op_type in _BOOL_SAFE_OPS else _compute_with_valid_types(node, arrays, model)
    if (
        declared_dtype is None
        or declared_dtype.kind == "b"
        or (result is None and get_value_info(node.outputs[0]).dtype != T.BOOL)
    ):
        return result
    result = evaluate_node(node, arrays, model) if result is None else result
    first, *rest = result if isinstance(result, tuple) else (result,)
    return first.astype(declared_dtype) if first is not None and first.dtype == bool else first, *rest
