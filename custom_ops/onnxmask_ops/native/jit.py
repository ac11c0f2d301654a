"""Compiles Python functions to LLVM IR that does not depend on Numba's runtime.

Numba has no public API for that, so this module uses its compiler classes.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, cast

import numba
import numba.extending
import numpy as np
import numpy.typing as npt
from llvmlite import binding
from llvmlite import ir as llvm
from numba.core import cgutils, codegen, compiler, registry, typed_passes, untyped_passes
from numba.core.compiler_machinery import PassManager

from onnxmask_ops.native.llvm_helpers import WORD
from onnxmask_ops.native.targets import TARGET

Array = npt.NDArray[Any]
to_int64 = cast(Callable[[Any], int], np.int64)  # Numba promotes int64 with uint64 to float64


class _UnlinkedLibrary(codegen.JITCodeLibrary):  # type: ignore[misc]
    """The unoptimized IR of one function. Numba's own library links and optimizes again at each level of calls."""

    def __init__(self, name: str) -> None:
        super().__init__(registry.cpu_target.target_context.codegen(), name)

    def add_llvm_module(self, module: Any) -> None:
        """Link `module` into this library without optimizing it."""
        self._final_module.link_in(module)

    def finalize(self) -> None:
        """Mark the library as finalized, without generating machine code."""
        self._finalized = True


class _MinimalCompiler(compiler.CompilerBase):  # type: ignore[misc]
    """Numba's nopython pipeline, without the passes for language features that kernels do not use."""

    def define_pipelines(self) -> list[Any]:
        """Return a list that holds the one pass manager."""
        manager = PassManager("onnxmask")
        for compiler_pass in (
            untyped_passes.TranslateByteCode,
            untyped_passes.FixupArgs,
            untyped_passes.IRProcessing,
            untyped_passes.InlineInlinables,
            untyped_passes.ReconstructSSA,
            typed_passes.NopythonTypeInference,
            typed_passes.PreLowerStripPhis,
            typed_passes.NativeLowering,
            typed_passes.NoPythonBackend,
        ):
            manager.add_pass(compiler_pass)
        manager.finalize()
        return [manager]


@functools.cache
def compile_function(function: Callable[..., Any], argument_types: tuple[Any, ...], force_inline: bool = False) -> Any:
    """Return Numba's CompileResult of `function` for `argument_types`. `force_inline` makes LLVM inline its calls."""
    flags, target = compiler.Flags(), registry.cpu_target
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.no_rewrites = True
    flags.nrt = False  # without reference counts or allocation, an error cannot leak memory
    flags.error_model, flags.forceinline, flags.boundscheck = "numpy", force_inline, TARGET.bounds_check
    contexts, library = (target.typing_context, target.target_context), _UnlinkedLibrary(function.__name__)
    return compiler.compile_extra(*contexts, function, argument_types, None, flags, {}, library, _MinimalCompiler)


def _iterate_dependencies(library: Any, visited: set[Any]) -> Iterator[Any]:
    """Yield `library` and the libraries that it calls, callers first, except those in `visited`."""
    if library not in visited:
        visited.add(library)
        yield library
        for callee in library._linking_libraries if isinstance(library, _UnlinkedLibrary) else ():
            yield from _iterate_dependencies(callee, visited)


def build_module(functions: Mapping[str, Callable[..., int]]) -> Any:
    """Return an unoptimized LLVM module with a C function for each symbol in `functions`.

    Each function takes and returns 64-bit words, and must not raise.
    """
    context, libraries = registry.cpu_target.target_context, []
    wrappers = context.create_module("onnxmask")
    for symbol, function in functions.items():
        arity = function.__code__.co_argcount
        compiled = compile_function(function, (numba.int64,) * arity)
        wrapper = llvm.Function(wrappers, llvm.FunctionType(WORD, [WORD] * arity), symbol)
        builder = llvm.IRBuilder(wrapper.append_basic_block())
        _, result = context.call_internal_no_propagate(builder, compiled.fndesc, compiled.signature, wrapper.args)
        builder.ret(context.cast(builder, result, compiled.signature.return_type, numba.int64))
        libraries.append(compiled.library)
    module, visited = binding.parse_assembly(str(wrappers)), set[Any]()
    for root in libraries:
        for library in _iterate_dependencies(root, visited):
            is_ours = isinstance(library, _UnlinkedLibrary)
            module.link_in(library._final_module if is_ours else library._get_module_for_linking(), preserve=True)
    return module


def dispatch[F: Callable[..., Any]](select_function: Callable[..., F], force_inline: bool = False) -> F:
    """Define a function whose body `select_function` chooses at compile time, from the argument types.

    It is callable from compiled code, with positional arguments. Literal arguments do not specialize it.
    `force_inline` makes LLVM inline its calls.
    """

    def type_call(_typingctx: Any, *arguments: Any) -> Any:
        argument_types = tuple(map(numba.types.unliteral, arguments))
        compiled = compile_function(select_function(*argument_types), argument_types, force_inline)

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            context.add_linking_libs([compiled.library])
            values = cgutils.unpack_tuple(builder, args[0])
            return context.call_internal(builder, compiled.fndesc, compiled.signature, values)

        return compiled.signature.return_type(numba.types.StarArgTuple.from_types(argument_types)), emit

    return cast(F, numba.extending.intrinsic(type_call))


def jit[F: Callable[..., Any]](function: F) -> F:
    """Make `function` callable from compiled code, with positional arguments."""
    return dispatch(lambda *_: function)


def always_inline[F: Callable[..., Any]](function: F) -> F:
    """Compile `function` as `jit` does, and make LLVM inline it. Use it for the steps of an inner loop."""
    return dispatch(lambda *_: function, force_inline=True)


def inline[F: Callable[..., Any]](function: F) -> F:
    """Inline `function` before type inference. Only such a function can return an array or stack memory."""
    return cast(F, numba.njit(inline="always")(function))


def intrinsic(definition: Callable[..., Any]) -> Any:
    """Define a function by the LLVM IR that `definition` emits. Constant arguments have literal types."""
    return numba.extending.intrinsic(prefer_literal=True)(definition)
