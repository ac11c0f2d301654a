"""The compiled implementation of CreateKernelV2."""

import numpy as np

from onnxmask_ops.native import abi
from onnxmask_ops.native.abi import Api, CustomOp, Op
from onnxmask_ops.native.arrays import alloc_stack
from onnxmask_ops.native.cpu_features import has_vbmi2
from onnxmask_ops.native.ffi import call_function, calloc, check_status, create_error, load_word, store_word
from onnxmask_ops.native.jit import jit
from onnxmask_ops.operators import ELEMENT_TYPES

_INTS, _FLOAT = map(abi.ATTRIBUTE_KINDS.index, ("ints", "float"))
_TRAITS = np.zeros((max(element.code for element in ELEMENT_TYPES) + 1, 2), np.int64)  # by element type
for _element in ELEMENT_TYPES:
    _TRAITS[_element.code] = _element.signed, _element.infinity


@jit
def _get_item(op: int, field: int, index: int) -> int:
    item: int = load_word(load_word(op, field), index)
    return item


@jit
def _get_input_type(api: int, info: int, index: int) -> int:
    """Return the element type of input `index`, or 0 if it is absent or not a tensor."""
    type_info, tensor_info, code = alloc_stack(1, np.int64), alloc_stack(1, np.int64), alloc_stack(1, np.int32)
    code[0] = 0
    if check_status(api, call_function(load_word(api, Api.KernelInfo_GetInputTypeInfo), info, index, type_info)):
        if (
            check_status(api, call_function(load_word(api, Api.CastTypeInfoToTensorInfo), type_info[0], tensor_info))
            and tensor_info[0]
        ):
            check_status(api, call_function(load_word(api, Api.GetTensorElementType), tensor_info[0], code))
        call_function(load_word(api, Api.ReleaseTypeInfo), type_info[0])
    return int(code[0])


@jit
def _resolve_element_type(op: int, api: int, info: int) -> tuple[int, int]:
    """Return the node's element type and an OrtStatus. Kernels assume that their inputs have that width."""
    element, name = load_word(op, Op.FIXED_ELEMENT_TYPE), load_word(op, Op.NAME)
    for index in range(load_word(op, Op.INPUT_COUNT)):
        if _get_item(op, Op.INPUT_TYPES, index):
            continue  # onnxruntime has checked it
        code = _get_input_type(api, info, index)
        if code == 0 and _get_item(op, Op.OPTIONAL_INPUTS, index):
            continue
        if not (0 < code < 64 and _get_item(op, Op.INPUT_TYPE_MASKS, index) >> code & 1):
            message = "%s: %s cannot have ONNX element type %d. Run `onnxmask convert` on the model."
            return 0, create_error(api, message, name, _get_item(op, Op.INPUT_NAMES, index), code)
        if _get_item(op, Op.GENERIC_INPUTS, index):
            if element and code != element:
                return 0, create_error(api, "%s: its inputs differ in type. Run `onnxmask convert` on the model.", name)
            element = code
    return element, 0


@jit
def _get_requested_outputs(api: int, info: int) -> int:
    """Return a bit mask of the outputs that the node names."""
    count, size, output_mask = alloc_stack(1, np.int64), alloc_stack(1, np.int64), 0
    count[0] = 0
    check_status(api, call_function(load_word(api, Api.KernelInfo_GetOutputCount), info, count))
    for index in range(count[0]):
        size[0] = 0
        check_status(api, call_function(load_word(api, Api.KernelInfo_GetOutputName), info, index, 0, size))
        if size[0] > 1:  # the size includes the terminating null
            output_mask |= 1 << index
    return output_mask


@jit
def _read_attribute(op: int, api: int, info: int, index: int, out: int, capacity: int) -> int:
    """Return the length of attribute `index`, or -1 if it is absent.

    Unless `out` is null, write the values there, as int64 or float64.
    """
    name = _get_item(op, Op.ATTRIBUTE_NAMES, index)
    kind = _get_item(op, Op.ATTRIBUTE_KINDS, index)
    value = alloc_stack(1, np.int64)
    if kind == _INTS:
        value[0] = capacity
        is_present = check_status(
            api, call_function(load_word(api, Api.KernelInfoGetAttributeArray_int64), info, name, out, value)
        )
        return int(value[0]) if is_present else -1
    if kind == _FLOAT:
        float_value = alloc_stack(1, np.float32)
        float_value[0] = 0
        is_present = check_status(
            api, call_function(load_word(api, Api.KernelInfoGetAttribute_float), info, name, float_value)
        )
        value[0] = np.float64(float_value[0]).view(np.int64)
    else:
        is_present = check_status(
            api, call_function(load_word(api, Api.KernelInfoGetAttribute_int64), info, name, value)
        )
    default = _get_item(op, Op.ATTRIBUTE_DEFAULTS, index)
    if not (is_present or default):
        return -1
    if out:
        store_word(out, 0, value[0] if is_present else load_word(default, 0))
    return 1


@jit
def _create_state(op: int, api: int, info: int) -> int:
    """Allocate a kernel state that holds the node's attributes. Return null if out of memory."""
    count = load_word(op, Op.ATTRIBUTE_COUNT)
    used = size = abi.ATTRIBUTES + 2 * count
    for index in range(count):
        size += max(_read_attribute(op, api, info, index, 0, 0), 0)
    state: int = calloc(size, 8)
    for index in range(count if state else 0):
        length = _read_attribute(op, api, info, index, state + 8 * used, size - used)
        store_word(state, abi.ATTRIBUTES + 2 * index, used)
        store_word(state, abi.ATTRIBUTES + 2 * index + 1, length)
        used += max(length, 0)
    return state


def create_kernel(op: int, api: int, info: int, result: int) -> int:
    """Check a node's types, read its attributes and select its kernel.

    `op` is the OrtCustomOp, `api` the OrtApi table and `info` the OrtKernelInfo. Store the address of the new state at
    `result`, and return an OrtStatus.
    """
    element, status = _resolve_element_type(op, api, info)
    if status:
        return status
    axis, memory_info = load_word(op, Op.AXIS_ATTRIBUTE), alloc_stack(1, np.int64)
    has_axis = axis >= 0 and _read_attribute(op, api, info, axis, 0, 0) >= 0
    kernel_index = _get_item(op, Op.AXIS_KERNELS, element) if has_axis else _get_item(op, Op.KERNELS, element)
    state = _create_state(op, api, info)
    if not state:
        return int(create_error(api, "out of memory"))
    store_word(state, abi.ENTRY, call_function(load_word(op, Op.FIND_KERNEL), kernel_index))
    store_word(state, abi.API, api)
    store_word(state, abi.REQUESTED_OUTPUTS, _get_requested_outputs(api, info))
    store_word(state, abi.SIGNED, _TRAITS[element, 0])
    store_word(state, abi.INFINITY, _TRAITS[element, 1])
    store_word(state, abi.HAS_VBMI2, has_vbmi2())
    status = call_function(
        load_word(api, Api.CreateCpuMemoryInfo), abi.ARENA_ALLOCATOR, abi.DEFAULT_MEMORY, memory_info
    )
    if status:
        call_function(load_word(op, CustomOp.KernelDestroy), state)
        return int(status)
    store_word(state, abi.MEMORY_INFO, memory_info[0])
    store_word(result, 0, state)
    return 0
