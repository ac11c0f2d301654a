"""The handle of one kernel call, and access through it to the node's state, onnxruntime's API and error reporting."""

from typing import Any

from numba import types
from numba.core import cgutils

from onnxmask_ops.native import abi, simd
from onnxmask_ops.native.abi import Api
from onnxmask_ops.native.arrays import view_memory
from onnxmask_ops.native.ffi import emit_formatted_status, lower_arguments
from onnxmask_ops.native.jit import Array, always_inline, inline, intrinsic, jit
from onnxmask_ops.native.llvm_helpers import WORD, emit_api_call, emit_load

Call = Any  # a pointer to the 64-bit fields below; each parallel task has its own
STATE, CONTEXT, STATUS, ALLOCATOR, LAST_BLOCK = range(5)


def emit_field_pointer(builder: Any, call: Any, index: int) -> Any:
    """Emit with `builder` a pointer to field `index` of `call`."""
    return builder.gep(call, [WORD(index)])


def _emit_api_table(builder: Any, call: Any) -> Any:
    return emit_load(builder, builder.load(emit_field_pointer(builder, call, STATE)), abi.API)


def emit_invoke_api(builder: Any, call: Any, function: Api, arguments: list[Any]) -> Any:
    """Emit with `builder` a call of the OrtApi `function` with `arguments`, through the API table of `call`."""
    return emit_api_call(builder, _emit_api_table(builder, call), function, *arguments)


def emit_status_check(context: Any, builder: Any, call: Any, status: Any) -> None:
    """Emit with `context` and `builder` code that stores a non-null `status` in `call` and unwinds the kernel."""
    with builder.if_then(cgutils.is_not_null(builder, status), likely=False):
        builder.store(status, emit_field_pointer(builder, call, STATUS))
        context.call_conv.return_user_exc(builder, RuntimeError)


def bind_api_function(function: Api, checked: bool = True) -> Any:
    """Return the OrtApi `function` as an intrinsic `(call, *arguments)`.

    An array is passed as its address. If `checked`, an error status unwinds the kernel.
    """

    @intrinsic
    def invoke(_typingctx: Any, call: Any, *arguments: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            values = lower_arguments(context, builder, arguments, args[1])
            status = emit_invoke_api(builder, args[0], function, values)
            if checked:
                emit_status_check(context, builder, args[0], status)

        return types.void(call, types.StarArgTuple.from_types(arguments)), emit

    return invoke


def emit_error_status(builder: Any, call: Any, message: str, format_arguments: list[Any]) -> Any:
    """Emit with `builder` an OrtStatus for `call`, whose text is `message` formatted with `format_arguments`."""
    return emit_formatted_status(builder, _emit_api_table(builder, call), message, format_arguments)


@intrinsic
def raise_error(_typingctx: Any, call: Any, message: Any, *format_arguments: Any) -> Any:
    """Abort `call` with an error that onnxruntime reports. Each `%d` in `message` takes one of `format_arguments`."""
    if not isinstance(message, types.StringLiteral):
        return None

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        values = lower_arguments(context, builder, format_arguments, args[2])
        emit_status_check(context, builder, args[0], emit_error_status(builder, args[0], message.literal_value, values))

    return types.void(call, message, types.StarArgTuple.from_types(format_arguments)), emit


@intrinsic
def load_state(_typingctx: Any, call: Any, index: Any) -> Any:
    """Load word `index` of the node state of `call`. `abi` defines the layout."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        state = builder.inttoptr(builder.load(emit_field_pointer(builder, args[0], STATE)), WORD.as_pointer())
        return builder.load(builder.gep(state, [args[1]]))

    return types.int64(call, types.int64), emit


@always_inline
def can_compress(call: Call) -> bool:
    """Return whether the processor that runs `call` supports `simd.compress`."""
    return bool(simd.AVX512 and load_state(call, abi.HAS_VBMI2))


@jit
def has_attribute(call: Call, index: int) -> bool:
    """Return whether the node of `call` has attribute `index`."""
    return bool(load_state(call, abi.ATTRIBUTES + 2 * index + 1) >= 0)


@inline
def get_attribute(call: Call, index: int, like: Any) -> Array:
    """Return attribute `index` of the node of `call`, as an array like `like` (int64 or float64), empty if absent."""
    start, count = load_state(call, abi.ATTRIBUTES + 2 * index), load_state(call, abi.ATTRIBUTES + 2 * index + 1)
    values: Array = view_memory(call[STATE] + 8 * start, max(count, 0), like)
    return values
