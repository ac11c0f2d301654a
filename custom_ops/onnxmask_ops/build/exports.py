"""The library's global state and its exported functions."""

from typing import Any

from llvmlite import ir as llvm

from onnxmask_ops.build import table
from onnxmask_ops.build.units import KERNELS
from onnxmask_ops.native import entry, prepare
from onnxmask_ops.native.layout import SYMBOL, Library
from onnxmask_ops.native.llvm_helpers import WORD, declare_function, define_function, emit_call, emit_load, to_word
from onnxmask_ops.native.targets import TARGET

# The compiled Python functions that the module of `build_exports` refers to, by symbol.
ENTRY_FUNCTIONS = {
    f"onnxmask_{function.__name__}": function
    for function in (
        prepare.create_kernel,
        entry.register_custom_ops,
        entry.get_name_and_merge,
        entry.get_instruction_set,
    )
}
EXPORTED_SYMBOLS = {
    "RegisterCustomOps": "onnxmask_register_custom_ops",
    "OnnxmaskGetInstructionSet": "onnxmask_get_instruction_set",
}


def _declare_entry_function(module: Any, symbol: str) -> Any:
    return declare_function(module, symbol, ENTRY_FUNCTIONS[symbol].__code__.co_argcount)


def _define_kernel_lookup(module: Any, library: Any, instruction_sets: list[str]) -> Any:
    """Define `kernel index -> address`. A set that is not in `instruction_sets` uses the last that is."""
    tables = [
        [
            declare_function(module, kernel.get_symbol(name if name in instruction_sets else instruction_sets[-1]), 2)
            for kernel in KERNELS
        ]
        for name in TARGET.kernel_instruction_sets
    ]
    builder = define_function(module, "find_kernel", 1)
    kernels = emit_load(builder, to_word(module, tables), emit_load(builder, library, Library.TARGET))
    builder.ret(emit_load(builder, kernels, builder.function.args[0]))
    return builder.function


def build_exports(instruction_sets: list[str]) -> Any:
    """Return the module that holds the operator table, for a library with kernels for `instruction_sets`."""
    module = llvm.Module()
    library = llvm.GlobalVariable(module, llvm.ArrayType(WORD, len(Library)), SYMBOL)
    lookup = _define_kernel_lookup(module, to_word(module, library), instruction_sets)
    ops = table.define_custom_ops(module, _declare_entry_function(module, "onnxmask_create_kernel"), lookup)
    fields = {
        Library.OPS: ops,
        Library.OP_COUNT: len(ops),
        Library.GET_NAME_HOOK: _declare_entry_function(module, "onnxmask_get_name_and_merge"),
        Library.TARGET_NAMES: list(TARGET.kernel_instruction_sets),
    }
    library.initializer = library.value_type([to_word(module, fields.get(field, 0)) for field in Library])
    for name, symbol in EXPORTED_SYMBOLS.items():
        function = _declare_entry_function(module, symbol)
        exported = declare_function(module, name, len(function.args))
        if TARGET.system == "windows":
            exported.linkage = "dllexport"
        builder = llvm.IRBuilder(exported.append_basic_block())
        builder.ret(emit_call(builder, function, *exported.args))
    return module
