"""The type constraints of standard operators, and helpers that rebuild a node with other input types."""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir

from onnxmask.analysis.shape_inference import get_schema
from onnxmask.analysis.value_info import ValueInfo, get_value_info, set_value_info
from onnxmask.graph.dtypes import NUMERIC_TYPES, T
from onnxmask.graph.nodes import get_subgraphs
from onnxmask.rewriter.builder import Builder, TargetConfig
from onnxmask.runtime.providers import cpu, has_kernel

type InputTypes = Mapping[int, ir.DataType]  # keyed by input index


class TypeGroup(NamedTuple):
    """The inputs and outputs of a node that share one type parameter of its schema."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    actual: frozenset[ir.DataType]  # the types that the inputs have
    allowed: frozenset[ir.DataType]  # the types that the schema allows

    def assign_type(self, dtype: ir.DataType) -> dict[int, ir.DataType]:
        """Return a mapping from each input index of the group to `dtype`."""
        return dict.fromkeys(self.inputs, dtype)


def get_type_groups(node: ir.Node, opset: int) -> Sequence[TypeGroup]:
    """Return the numeric and bool type groups of `node` at `opset`. Only standard nodes without subgraphs have any."""
    if node.domain or get_subgraphs(node):
        return ()
    dtypes = tuple(value and get_value_info(value).dtype for value in node.inputs)
    return _compute_type_groups(node.op_type, opset, dtypes, len(node.outputs))


@functools.lru_cache(maxsize=4096)
def _compute_type_groups(
    op_type: str, opset: int, dtypes: tuple[ir.DataType | None, ...], output_count: int
) -> Sequence[TypeGroup]:
    schema = get_schema(op_type, opset)
    if schema is None or not schema.inputs or len(dtypes) > schema.max_input:
        return ()
    members: dict[str, dict[int, ir.DataType]] = defaultdict(dict)
    for index, dtype in enumerate(dtypes):
        if dtype is not None:
            members[_get_type_parameter(schema.inputs, index)][index] = dtype
    constraints = {constraint.type_param_str: constraint.allowed_type_strs for constraint in schema.type_constraints}
    return [
        TypeGroup(
            tuple(types),
            tuple(index for index in range(output_count) if _get_type_parameter(schema.outputs, index) == name),
            frozenset(types.values()),
            frozenset(
                dtype for dtype in NUMERIC_TYPES if f"tensor({dtype.name.lower()})" in constraints.get(name, [name])
            ),
        )
        for name, types in members.items()
        if NUMERIC_TYPES.issuperset(types.values())
    ]


def _get_type_parameter(formals: Sequence[Any], index: int) -> str:
    """Return the type parameter of the input or output at `index`. The last of `formals` may be variadic."""
    return str(formals[min(index, len(formals) - 1)].type_str)


def has_kernel_for_types(node: ir.Node, types: InputTypes, config: TargetConfig) -> bool:
    """Return whether `node`, with its inputs retyped as in `types`, has a kernel for `config` and on the CPU."""
    inputs = [
        value and _make_placeholder(types.get(index, get_value_info(value).dtype))
        for index, value in enumerate(node.inputs)
    ]
    probe = ir.Node("", node.op_type, inputs, list(node.attributes.values()), num_outputs=len(node.outputs))
    return has_kernel(probe, config) and cpu.has_kernel(probe, config.opset)


def _make_placeholder(dtype: ir.DataType | None) -> ir.Value:
    value = ir.Value()
    set_value_info(value, ValueInfo(dtype))
    return value


def cast_inputs(builder: Builder, node: ir.Node, types: InputTypes) -> list[ir.Value | None]:
    """Return the inputs of `node`, using `builder` to cast those whose index is in `types`."""
    return [
        builder.cast(value, types[index]) if value and index in types else value
        for index, value in enumerate(node.inputs)
    ]


def find_float_compatible_bool_groups(node: ir.Node, opset: int) -> list[TypeGroup]:
    """Return the bool type groups of `node` for which the schema at `opset` also allows float32."""
    return [group for group in get_type_groups(node, opset) if group.actual == {T.BOOL} and T.FLOAT in group.allowed]


def assign_float_type(groups: Sequence[TypeGroup]) -> InputTypes:
    """Return a mapping from each input index of `groups` to float32."""
    return {index: T.FLOAT for group in groups for index in group.inputs}


def compute_as_float(builder: Builder, node: ir.Node, groups: Sequence[TypeGroup]) -> list[ir.Value]:
    """Rebuild `node` in `builder` with the bool inputs of `groups` as 0.0 and 1.0, and convert its results to bool.

    The conversion is `> 0`, because a Cast would turn -inf, the maximum of an empty tensor, into true.
    """
    outputs = builder.copy_node(node, cast_inputs(builder, node, assign_float_type(groups)))
    bool_outputs = {index for group in groups for index in group.outputs}
    return [
        builder.Greater(value, builder.make_zero(T.FLOAT)) if index in bool_outputs else value
        for index, value in enumerate(outputs)
    ]
