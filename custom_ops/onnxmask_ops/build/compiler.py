"""Compiles one translation unit to object code that needs only the C library, for this process's `TARGET`."""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np
from llvmlite import binding

from onnxmask_ops.build import exports
from onnxmask_ops.build.units import KERNELS, Kernel
from onnxmask_ops.native import jit
from onnxmask_ops.native.targets import INSTRUCTION_SETS, TARGET
from onnxmask_ops.native.tasks import wrap_kernel


def _build_compute_function(kernel: Kernel) -> Callable[[int, int], int]:
    """Wrap `kernel` in the signature of onnxruntime's KernelComputeV2."""
    run = wrap_kernel(kernel.function)
    element = np.dtype(f"u{kernel.width}").type(0)

    def compute(state: int, context: int) -> int:
        status: int = run(state, context, element)
        return status

    return compute


def _create_target_machine() -> Any:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    binding.initialize_native_asmparser()
    cpu, features = INSTRUCTION_SETS[TARGET.instruction_set]
    target = binding.Target.from_triple(TARGET.triple.replace("msvc", "gnu"))  # Zig links with the MinGW runtime
    return target.create_target_machine(cpu, features, opt=3, reloc="pic", codemodel="small")


def _create_pass_builder(machine: Any) -> Any:
    tuning = binding.create_pipeline_tuning_options(speed_level=3)
    tuning.loop_vectorization, tuning.slp_vectorization = True, False  # as in Numba
    return binding.create_pass_builder(machine, tuning)


def _emit_object(module: Any, symbols: Collection[str], visibility: str) -> bytes:
    """Optimize `module` and return its object code, in which only `symbols` are global, with `visibility`."""
    machine = _create_target_machine()
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    for value in (*module.functions, *module.global_variables):
        if value.name in symbols:
            value.visibility = visibility
        elif not value.is_declaration:
            value.linkage = "linkonce_odr" if value.value_kind == binding.ValueKind.function else "private"
    # Simplifying each function before the module pipeline makes the radix sort 10% to 20% faster.
    for function in module.functions:
        if not function.is_declaration:
            builder = _create_pass_builder(machine)
            builder.getFunctionPassManager().run(function, builder)
    builder = _create_pass_builder(machine)
    builder.getModulePassManager().run(module, builder)
    # LLVM inlines a private function at its only call site, which would slow the build; so they become private now.
    for function in module.functions:
        if not function.is_declaration and function.name not in symbols:
            function.linkage = "private"
    code: bytes = machine.emit_object(module)
    return code


def compile_kernel_unit(unit: str) -> bytes:
    """Return the object code of the kernels in `unit`."""
    kernels = [kernel for kernel in KERNELS if kernel.unit == unit]
    functions = {kernel.get_symbol(TARGET.instruction_set): _build_compute_function(kernel) for kernel in kernels}
    return _emit_object(jit.build_module(functions), functions, "hidden")


def compile_entry_unit(instruction_sets: list[str]) -> bytes:
    """Return the object code of the operator table and the exports, which use the kernels of `instruction_sets`."""
    module = jit.build_module(exports.ENTRY_FUNCTIONS)
    module.link_in(binding.parse_assembly(str(exports.build_exports(instruction_sets))))
    return _emit_object(module, exports.EXPORTED_SYMBOLS, "default")
