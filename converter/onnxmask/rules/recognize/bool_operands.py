"""Rules for bool operands that an operator's schema forbids, and for masks mixed with other types.

The repaired nodes follow PyTorch's semantics and type promotion.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable

import numpy as np
import onnx_ir as ir

from onnxmask.analysis.matching import get_producer
from onnxmask.analysis.value_info import get_declared_dtype, get_value_info
from onnxmask.graph.dtypes import FLOAT_TYPES, NUMERIC_TYPES, SIGNED_TYPES, UNSIGNED_TYPES, T, format_dtype
from onnxmask.graph.nodes import get_attribute, get_operator, get_present_inputs
from onnxmask.graph.op_types import DATA_MOVEMENT_OPS
from onnxmask.report import FindingKind
from onnxmask.rewriter.builder import Builder, TargetConfig
from onnxmask.rewriter.registry import ANY_OP_TYPE, Declined, Phase, RuleResult, rule
from onnxmask.rules.faults import register_fault
from onnxmask.rules.patterns import bool_formulas
from onnxmask.rules.patterns.operand_types import (
    TypeGroup,
    cast_inputs,
    compute_as_float,
    get_type_groups,
    has_kernel_for_types,
)

_LOGICAL_EQUIVALENTS = {
    **dict.fromkeys(("Add", "Max", "BitwiseOr"), "Or"),
    **dict.fromkeys(("Mul", "Min", "BitwiseAnd"), "And"),
    **dict.fromkeys(("Sub", "BitwiseXor"), "Xor"),
}
_BOOL_RESULT_OPS = DATA_MOVEMENT_OPS | {
    *("Abs", "Ceil", "Clip", "Dropout", "Floor", "Relu", "Round", "Sign"),
    *("GlobalMaxPool", "MaxPool", "ReduceMax", "ReduceMin", "Einsum", "Gemm", "MatMul"),
}
_INTEGER_RESULT_OPS = {
    "CumProd",
    "CumSum",
    "Mod",
    "Neg",
    "Pow",
    "ReduceL1",
    "ReduceProd",
    "ReduceSum",
    "ReduceSumSquare",
    "Sum",
}
_WRITE_OPS = ("Pad", "Scatter", "ScatterElements", "ScatterND")  # the updates take the type of the data
_MASK_INDEXED_OPS = ("Gather", "GatherND", "ScatterND")
_INTEGER_TYPES = SIGNED_TYPES | UNSIGNED_TYPES
_WAS_BOOL_KEY = "onnxmask.was_bool"  # marks a numeric value that replaces a bool value of the source
_MAX_SEARCH_SIZE = 32


def _is_derived_from(value: ir.Value, predicate: Callable[[ir.Value], bool]) -> bool:
    """Return whether `predicate` holds for `value`, or for a value of the same type that it is computed from."""
    pending = [value]
    for current in pending:
        if predicate(current):
            return True
        if (node := current.producer()) is not None and len(pending) < _MAX_SEARCH_SIZE:
            inputs = get_present_inputs(node)
            data = inputs[:1] if node.op_type in DATA_MOVEMENT_OPS - {"Where", "Concat"} else inputs
            pending += [operand for operand in data if get_value_info(operand).dtype == get_value_info(value).dtype]
    return False


def _was_bool(value: ir.Value) -> bool:
    return _WAS_BOOL_KEY in value.meta


def _is_cast_mask(value: ir.Value) -> bool:
    cast = get_producer(value, "Cast")
    return cast is not None and get_value_info(get_present_inputs(cast)[0]).dtype == T.BOOL


def _is_true_division(node: ir.Node, group: TypeGroup) -> bool:
    """Return whether `node` is a Div that had a bool operand in the source, and so is not an integer division."""
    if node.op_type != "Div" or group.actual & FLOAT_TYPES or get_declared_dtype(node.outputs[0]) in _INTEGER_TYPES:
        return False
    return T.BOOL in group.actual or any(_is_derived_from(value, _was_bool) for value in get_present_inputs(node))


def _needs_promotion(node: ir.Node, group: TypeGroup) -> bool:
    """Return whether `group` mixes a mask or its count with another type, or multiplies or divides floats by integers.

    Any other type mismatch is not repaired, because its intended meaning is unknown.
    """
    if len(group.actual) == 1 or group.actual <= FLOAT_TYPES:
        return False
    if T.BOOL in group.actual or (node.op_type in ("Div", "Mul") and group.actual & FLOAT_TYPES):
        return True
    values = [value for index, value in enumerate(node.inputs) if value and index in group.inputs]
    return any(
        _is_derived_from(operand, _was_bool if get_value_info(operand).dtype in FLOAT_TYPES else _is_cast_mask)
        for operand in values
    )


def _is_invalid_group(node: ir.Node, group: TypeGroup) -> bool:
    """Return whether onnxruntime rejects or misinterprets the types of `group` in a way that this module repairs."""
    if node.op_type == "Where" or (node.op_type in _MASK_INDEXED_OPS and group.inputs == (1,)):
        return False  # other rules repair these
    if group.actual == {T.BOOL}:
        return T.BOOL not in group.allowed or get_attribute(node, "reduction") in ("max", "min")
    return group.allowed == {T.BOOL} or _needs_promotion(node, group) or _is_true_division(node, group)


def _find_invalid_groups(node: ir.Node, config: TargetConfig) -> list[TypeGroup]:
    groups = [
        group for group in get_type_groups(node, config.opset) if group.allowed and _is_invalid_group(node, group)
    ]
    return groups if groups and get_operator(node) == node.op_type else []


@register_fault(FindingKind.LOAD, ANY_OP_TYPE)
def describe_invalid_types(node: ir.Node, config: TargetConfig) -> str | None:
    """Report the operand types of `node` that its schema forbids at the opset of `config`."""
    for group in _find_invalid_groups(node, config):
        names = " and ".join(sorted(map(format_dtype, group.actual)))
        if len(group.actual) > 1 or not group.actual <= group.allowed:
            return f"{node.op_type} is not valid on {names}"
    return None


@register_fault(FindingKind.RUN, "ScatterElements", "ScatterND")
def describe_bool_scatter_reduction(node: ir.Node, config: TargetConfig) -> str | None:
    """Report a scatter `node` with a max or min reduction of bools, which the schema at `config.opset` allows."""
    is_unsupported = any(group.actual == {T.BOOL} <= group.allowed for group in _find_invalid_groups(node, config))
    return f"onnxruntime cannot scatter the {get_attribute(node, 'reduction')} of bools" if is_unsupported else None


def _promote_types(dtypes: Iterable[ir.DataType]) -> ir.DataType:
    """Return the widest float type in `dtypes`, or NumPy's promoted type if there is none."""
    floats = sorted(FLOAT_TYPES.intersection(dtypes), key=lambda dtype: dtype.bitwidth)
    return floats[-1] if floats else T.from_numpy(np.result_type(*(dtype.numpy() for dtype in dtypes)))


def _has_float_input(node: ir.Node) -> bool:
    return any(get_value_info(value).dtype in FLOAT_TYPES for value in get_present_inputs(node))


def _choose_numeric_type(node: ir.Node, group: TypeGroup) -> ir.DataType | None:
    """Return the type to cast the inputs of `group` to, or None if the schema allows no candidate."""
    data_dtype = get_value_info(get_present_inputs(node)[0]).dtype
    candidates = [T.FLOAT, T.INT64, T.INT32, T.UINT8, T.BOOL]
    if node.op_type in _WRITE_OPS and data_dtype is not None and 0 in group.inputs:
        candidates.insert(0, data_dtype)
    elif group.actual != {T.BOOL} and not _is_true_division(node, group):
        candidates.insert(0, _promote_types(group.actual))
    elif node.op_type == "Pow" and not _has_float_input(node):
        candidates.insert(0, T.INT64)
    return next((dtype for dtype in candidates if dtype in group.allowed), None)


def _compute_as_numbers(builder: Builder, node: ir.Node, group: TypeGroup, dtype: ir.DataType) -> list[ir.Value]:
    """Rebuild `node` with the inputs of `group` as 0 and 1 in `dtype`. Compute in float64 if int64 has no kernel."""
    types, cpu_config = group.assign_type(dtype), dataclasses.replace(builder.config, provider="cpu")
    if dtype == T.INT64:
        candidates = (
            (candidate, config) for config in (builder.config, cpu_config) for candidate in (T.INT64, T.DOUBLE)
        )
        types = group.assign_type(
            next(
                (
                    candidate
                    for candidate, config in candidates
                    if has_kernel_for_types(node, group.assign_type(candidate), config)
                ),
                dtype,
            )
        )
    outputs = list(builder.copy_node(node, cast_inputs(builder, node, types)))
    for index in group.outputs:
        outputs[index] = builder.cast(outputs[index], dtype)
        outputs[index].meta[_WAS_BOOL_KEY] = True
    return outputs


def _rewrite_bool_data(builder: Builder, node: ir.Node, group: TypeGroup) -> RuleResult:
    """Rewrite `node`, whose data inputs in `group` are all bool, with PyTorch's semantics."""
    name, inputs = node.op_type, get_present_inputs(node)
    if formula := bool_formulas.rebuild_bool_formula(builder, node):
        return formula
    if name == "BitwiseNot":
        return builder.Not(*inputs)
    if name in _LOGICAL_EQUIVALENTS:
        return functools.reduce(functools.partial(builder.add_node, _LOGICAL_EQUIVALENTS[name]), inputs)
    if name in _BOOL_RESULT_OPS:
        return compute_as_float(builder, node, [group])
    dtype = T.INT64 if name in _INTEGER_RESULT_OPS and not _has_float_input(node) else _choose_numeric_type(node, group)
    return _compute_as_numbers(builder, node, group, dtype or T.FLOAT)


@rule(name="bool_operand", phase=Phase.RECOGNIZE, op_types=[ANY_OP_TYPE])
def cast_bool_operands(node: ir.Node, builder: Builder) -> RuleResult:
    """Cast a mask or its count to a type that the operator accepts, following PyTorch's semantics."""
    invalid_groups = _find_invalid_groups(node, builder.config)
    if not invalid_groups:
        return None
    data_group = next((group for group in invalid_groups if group.actual == {T.BOOL} and 0 in group.inputs), None)
    types: dict[int, ir.DataType] = {}
    for group in invalid_groups:
        dtype = _choose_numeric_type(node, group)
        if dtype is None:
            return Declined("the operator accepts no type that the mask can be cast to")
        if group is not data_group:
            types |= group.assign_type(dtype)
    if data_group is None:
        return builder.copy_node(node, cast_inputs(builder, node, types))
    if types:
        builder.copy_node(node, cast_inputs(builder, node, types))
        node = builder.nodes[-1]
    return _rewrite_bool_data(builder, node, data_group)


@register_fault(FindingKind.LOAD, ANY_OP_TYPE)
def describe_bool_declared_as_number(node: ir.Node, config: TargetConfig) -> str | None:
    """Report a bool output of `node` that is declared as a numeric type, if `node` is otherwise valid for `config`."""
    for value in node.outputs:
        declared = get_declared_dtype(value)
        if (
            get_value_info(value).dtype == T.BOOL
            and declared in NUMERIC_TYPES - {T.BOOL}
            and get_type_groups(node, config.opset)
        ):
            return (
                None
                if _find_invalid_groups(node, config)
                else f"its result is bool, but is declared as {format_dtype(declared)}"
            )
    return None


@rule(name="bool_declared_as_number", phase=Phase.RECOGNIZE, op_types=[ANY_OP_TYPE])
def cast_bool_to_declared_type(node: ir.Node, builder: Builder) -> RuleResult:
    """Cast a bool result to the type that the model declares for it."""
    if not describe_bool_declared_as_number(node, builder.config):
        return None
    pairs = zip(node.outputs, builder.copy_node(node, node.inputs), strict=True)
    return [
        builder.cast(new, get_declared_dtype(old) or T.BOOL) if get_value_info(new).dtype == T.BOOL else new
        for old, new in pairs
    ]
