"""Unchecked memory access and C calls from compiled Python. Addresses are integers."""

from typing import Any

from llvmlite import ir as llvm
from numba import types
from numba.core import cgutils

from onnxmask_ops.native import llvm_helpers
from onnxmask_ops.native.abi import Api
from onnxmask_ops.native.jit import intrinsic, jit
from onnxmask_ops.native.llvm_helpers import WORD

_MESSAGE_BYTES = 256


def lower_arguments(context: Any, builder: Any, argument_types: tuple[Any, ...], packed: Any) -> list[Any]:
    """Convert the tuple `packed`, of `argument_types`, to a list of words, using `context` and `builder`.

    An array is passed as its address.
    """
    result = []
    for argument_type, value in zip(argument_types, cgutils.unpack_tuple(builder, packed), strict=True):
        if isinstance(argument_type, types.Array):
            result.append(builder.ptrtoint(context.make_array(argument_type)(context, builder, value).data, WORD))
        else:
            result.append(context.cast(builder, value, argument_type, types.int64))
    return result


def emit_formatted_status(builder: Any, api: Any, message: str, values: list[Any]) -> Any:
    """Emit with `builder` an OrtStatus, created through `api`, whose text is `message` formatted with `values`."""
    text = cgutils.snprintf_stackbuffer(builder, _MESSAGE_BYTES, message.replace("%d", "%lld"), *values)
    return llvm_helpers.emit_create_status(builder, api, builder.ptrtoint(text, WORD))


@intrinsic
def load_word(_typingctx: Any, address: Any, index: Any) -> Any:
    """Load word `index` at `address`."""
    return types.int64(types.int64, types.int64), lambda _, builder, __, args: llvm_helpers.emit_load(builder, *args)


@intrinsic
def store_word(_typingctx: Any, address: Any, index: Any, value: Any) -> Any:
    """Store `value` to word `index` at `address`."""
    signature = types.void(types.int64, types.int64, types.int64)
    return signature, lambda _, builder, __, args: llvm_helpers.emit_store(builder, *args)


@intrinsic
def swap_word(_typingctx: Any, address: Any, index: Any, value: Any) -> Any:
    """Store `value` to word `index` at `address` atomically, and return the previous value."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("xchg", llvm_helpers.emit_word_pointer(builder, args[0], args[1]), args[2], "seq_cst")

    return types.int64(types.int64, types.int64, types.int64), emit


def bind_string(value: str) -> Any:
    """Return an intrinsic that returns the address of the C string `value`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return llvm_helpers.to_word(builder.module, value)

    return intrinsic(lambda _typingctx: (types.int64(), emit))


def bind_symbol(symbol: str) -> Any:
    """Return an intrinsic that returns the address of the linker symbol `symbol`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        module = builder.module
        return llvm_helpers.to_word(module, module.globals.get(symbol) or llvm.GlobalVariable(module, WORD, symbol))

    return intrinsic(lambda _typingctx: (types.int64(), emit))


@intrinsic
def call_function(_typingctx: Any, function: Any, *arguments: Any) -> Any:
    """Call the C function at address `function` with `arguments`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return llvm_helpers.emit_call(builder, args[0], *lower_arguments(context, builder, arguments, args[1]))

    return types.int64(types.int64, types.StarArgTuple.from_types(arguments)), emit


def bind_libc(name: str) -> Any:
    """Return the libc function `name` as an intrinsic. If it returns a C int, only the low 32 bits are valid."""

    @intrinsic
    def invoke(_typingctx: Any, *arguments: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return llvm_helpers.emit_libc_call(builder, name, *lower_arguments(context, builder, arguments, args[0]))

        return types.int64(types.StarArgTuple.from_types(arguments)), emit

    return invoke


@intrinsic
def create_error(_typingctx: Any, api: Any, message: Any, *values: Any) -> Any:
    """Create an OrtStatus through `api`.

    Each `%d` in `message` takes an integer from `values`, and each `%s` a string's address.
    """
    if not isinstance(message, types.StringLiteral):
        return None

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_formatted_status(
            builder, args[0], message.literal_value, lower_arguments(context, builder, values, args[2])
        )

    return types.int64(types.int64, message, types.StarArgTuple.from_types(values)), emit


@jit
def check_status(api: int, status: int) -> bool:
    """Return whether the OrtStatus `status` is null, and release it through `api` if it is not."""
    if status:
        call_function(load_word(api, Api.ReleaseStatus), status)
    return status == 0


calloc, free = bind_libc("calloc"), bind_libc("free")
