"""Helpers that emit LLVM IR in which every integer and address is a 64-bit word."""

from typing import Any

from llvmlite import ir as llvm

from onnxmask_ops.native import abi
from onnxmask_ops.native.abi import Api

WORD = llvm.IntType(64)
_BYTE = llvm.IntType(8)


def _define_global(module: Any, contents: Any, constant: bool) -> Any:
    variable = llvm.GlobalVariable(module, contents.type, module.get_unique_name("data"))
    variable.linkage, variable.initializer, variable.global_constant = "private", contents, constant
    return variable


def to_word(module: Any, value: Any) -> Any:
    """Convert `value` to a word in `module`.

    An integer keeps its value. A string, a list (which stays writable) or a function becomes its address.
    """
    if isinstance(value, int):
        return WORD(int(value))
    if isinstance(value, str):
        text = bytearray(value.encode() + b"\0")
        value = _define_global(module, llvm.ArrayType(_BYTE, len(text))(text), constant=True)
    elif isinstance(value, list):
        items = [to_word(module, item) for item in value]
        value = _define_global(module, llvm.ArrayType(WORD, len(items))(items), constant=False)
    if isinstance(value, llvm.GlobalValue):
        return llvm.FormattedConstant(WORD, f"ptrtoint (ptr {value.get_reference()} to i64)")
    return value


def declare_function(module: Any, name: str, arity: int) -> Any:
    """Declare in `module` an external function `name`, such as one from libc, that takes `arity` words."""
    return module.globals.get(name) or llvm.Function(module, llvm.FunctionType(WORD, [WORD] * arity), name)


def define_function(module: Any, name: str, arity: int) -> Any:
    """Add to `module` a private function `name` that takes `arity` words, and return a builder for its body."""
    function = declare_function(module, module.get_unique_name(name), arity)
    function.linkage = "private"
    return llvm.IRBuilder(function.append_basic_block())


def emit_word_pointer(builder: Any, address: Any, index: Any) -> Any:
    """Emit with `builder` a pointer to word `index` at `address`."""
    return builder.gep(builder.inttoptr(address, WORD.as_pointer()), [to_word(builder.module, index)])


def emit_load(builder: Any, address: Any, index: Any) -> Any:
    """Emit with `builder` a load of word `index` at `address`."""
    return builder.load(emit_word_pointer(builder, address, index))


def emit_store(builder: Any, address: Any, index: Any, value: Any) -> None:
    """Emit with `builder` a store of `value` to word `index` at `address`."""
    builder.store(value, emit_word_pointer(builder, address, index))


def emit_call(builder: Any, function: Any, *arguments: Any) -> Any:
    """Emit with `builder` a call of the C function at address `function`, with `arguments`."""
    values = [to_word(builder.module, argument) for argument in arguments]
    function_type = llvm.FunctionType(WORD, [WORD] * len(values))
    return builder.call(builder.inttoptr(to_word(builder.module, function), function_type.as_pointer()), values)


def emit_libc_call(builder: Any, name: str, *arguments: Any) -> Any:
    """Emit with `builder` a call of the libc function `name`, with `arguments`."""
    return emit_call(builder, declare_function(builder.module, name, len(arguments)), *arguments)


def emit_api_call(builder: Any, api: Any, function: Api, *arguments: Any) -> Any:
    """Emit with `builder` a call of `function` from the OrtApi table `api`, with `arguments`."""
    return emit_call(builder, emit_load(builder, api, function), *arguments)


def emit_create_status(builder: Any, api: Any, message: Any) -> Any:
    """Emit with `builder` a call through `api` that creates an INVALID_ARGUMENT status with `message`."""
    return emit_api_call(builder, api, Api.CreateStatus, abi.INVALID_ARGUMENT, message)
