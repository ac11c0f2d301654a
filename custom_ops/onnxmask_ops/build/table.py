"""The operator table as native OrtCustomOps."""

import struct
from typing import Any

from onnxmask_ops.build.units import KERNELS, get_kernel
from onnxmask_ops.kernels.registry import AXIS_KERNEL_FUNCTIONS
from onnxmask_ops.native import abi
from onnxmask_ops.native.abi import Api, CustomOp, Op
from onnxmask_ops.native.llvm_helpers import (
    WORD,
    define_function,
    emit_api_call,
    emit_call,
    emit_libc_call,
    emit_load,
    to_word,
)
from onnxmask_ops.operators import MAX_VARIANT_COUNT, OPERATORS, Attribute, Operator, Port


def _define_constant_function(module: Any, value: int) -> Any:
    builder = define_function(module, "constant", 0)
    builder.ret(WORD(value))
    return builder.function


def _define_field_getter(module: Any, field: Op) -> Any:
    builder = define_function(module, "get", 1)
    builder.ret(emit_load(builder, builder.function.args[0], field))
    return builder.function


def _define_item_getter(module: Any, field: Op) -> Any:
    builder = define_function(module, "get_item", 2)
    op, index = builder.function.args
    builder.ret(emit_load(builder, emit_load(builder, op, field), index))
    return builder.function


def _define_compute_function(module: Any) -> Any:
    builder = define_function(module, "compute", 2)
    state, context = builder.function.args
    builder.ret(emit_call(builder, emit_load(builder, state, abi.ENTRY), state, context))
    return builder.function


def _define_destroy_function(module: Any) -> Any:
    builder = define_function(module, "destroy", 1)
    (state,) = builder.function.args
    api, memory_info = emit_load(builder, state, abi.API), emit_load(builder, state, abi.MEMORY_INFO)
    emit_api_call(builder, api, Api.ReleaseMemoryInfo, memory_info)
    builder.ret(emit_libc_call(builder, "free", state))
    return builder.function


def _build_shared_fields(module: Any, create_kernel: Any, find_kernel: Any) -> dict[int, Any]:
    return {
        CustomOp.version: abi.API_VERSION,
        CustomOp.GetName: _define_field_getter(module, Op.NAME),
        CustomOp.GetExecutionProviderType: _define_constant_function(module, 0),  # the CPU
        CustomOp.GetInputType: _define_item_getter(module, Op.INPUT_TYPES),
        CustomOp.GetInputTypeCount: _define_field_getter(module, Op.INPUT_COUNT),
        CustomOp.GetOutputType: _define_item_getter(module, Op.OUTPUT_TYPES),
        CustomOp.GetOutputTypeCount: _define_field_getter(module, Op.OUTPUT_COUNT),
        CustomOp.GetInputCharacteristic: _define_item_getter(module, Op.OPTIONAL_INPUTS),
        # Outputs are optional, because the type of a required output cannot be inferred from several inputs.
        CustomOp.GetOutputCharacteristic: _define_constant_function(module, 1),
        CustomOp.GetInputMemoryType: _define_constant_function(module, abi.DEFAULT_MEMORY),
        CustomOp.CreateKernelV2: create_kernel,
        CustomOp.KernelComputeV2: _define_compute_function(module),
        CustomOp.KernelDestroy: _define_destroy_function(module),
        Op.FIND_KERNEL: find_kernel,
    }


def _get_declared_type(operator: Operator, port: Port) -> int:
    """Return the type code of `port`, or 0 (any type, checked by `create_kernel`) if it allows several."""
    types = port.types or operator.element_types
    return types[0].code if len(types) == 1 else 0


def _encode_default(attribute: Attribute) -> list[int] | int:
    if attribute.default is None:
        return 0
    if attribute.kind == "float":
        return list(struct.unpack("q", struct.pack("d", attribute.default)))
    return [int(attribute.default)]


def _list_kernel_indices(operator: Operator, has_axis: bool) -> list[int]:
    indices = [0] * (max(element.code for element in operator.element_types) + 1)
    for element in operator.element_types:
        indices[element.code] = KERNELS.index(get_kernel(operator, element.width, has_axis))
    return indices


def _build_operator_fields(operator: Operator) -> dict[int, Any]:
    inputs, attributes = operator.inputs, operator.attributes
    return {
        Op.INPUT_COUNT: len(inputs),
        Op.INPUT_NAMES: [port.name for port in inputs],
        Op.INPUT_TYPES: [_get_declared_type(operator, port) for port in inputs],
        Op.INPUT_TYPE_MASKS: [
            sum(1 << element.code for element in port.types or operator.element_types) for port in inputs
        ],
        Op.OPTIONAL_INPUTS: [port.optional for port in inputs],
        Op.GENERIC_INPUTS: [not port.types for port in inputs],
        Op.OUTPUT_COUNT: len(operator.outputs),
        Op.OUTPUT_TYPES: [_get_declared_type(operator, port) for port in operator.outputs],
        Op.ATTRIBUTE_COUNT: len(attributes),
        Op.ATTRIBUTE_NAMES: [attribute.name for attribute in attributes],
        Op.ATTRIBUTE_KINDS: [abi.ATTRIBUTE_KINDS.index(attribute.kind) for attribute in attributes],
        Op.ATTRIBUTE_DEFAULTS: [_encode_default(attribute) for attribute in attributes],
        Op.FIXED_ELEMENT_TYPE: operator.element_types[0].code if len(operator.element_types) == 1 else 0,
        Op.AXIS_ATTRIBUTE: operator.get_attribute_index("axis") if operator in AXIS_KERNEL_FUNCTIONS else -1,
        Op.KERNELS: _list_kernel_indices(operator, has_axis=False),
        Op.AXIS_KERNELS: _list_kernel_indices(operator, has_axis=True),
    }


def define_custom_ops(module: Any, create_kernel: Any, find_kernel: Any) -> list[Any]:
    """Define in `module` an OrtCustomOp for each name of each operator, and return their addresses.

    `create_kernel` is the function for CreateKernelV2, and `find_kernel` the one for `abi.Op.FIND_KERNEL`.
    """
    shared_fields, ops = _build_shared_fields(module, create_kernel, find_kernel), []
    for operator in OPERATORS.values():
        fields = shared_fields | _build_operator_fields(operator)
        values = [to_word(module, fields.get(index, 0)) for index in range(abi.OP_WORD_COUNT)]
        for number in range(1, MAX_VARIANT_COUNT + 1):
            values[Op.NAME] = operator.get_variant_op_type(number)
            ops.append(to_word(module, values))
    return ops
