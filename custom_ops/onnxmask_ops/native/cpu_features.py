"""Run-time detection of CPU features."""

from typing import Any

from llvmlite import ir as llvm
from numba import types

from onnxmask_ops.native.jit import intrinsic, jit
from onnxmask_ops.native.llvm_helpers import WORD
from onnxmask_ops.native.targets import TARGET

_REGISTER = llvm.IntType(32)
_EAX, _EBX, _ECX = range(3)
_BASIC, _STRUCTURED, _EXTENDED = 1, 7, 0x80000001  # leaves of CPUID

_OSXSAVE = 1 << 27
_BASIC_FOR_AVX2 = 1 << 12 | 1 << 23 | _OSXSAVE | 1 << 28  # with FMA, POPCNT and AVX
_AVX2 = 1 << 3 | 1 << 5 | 1 << 8  # with BMI and BMI2
_LZCNT = 1 << 5
_AVX512 = 1 << 16 | 1 << 17 | 1 << 28 | 1 << 30 | 1 << 31  # F, DQ, CD, BW and VL
_VBMI2 = 1 << 6
_SAVES_YMM, _SAVES_ZMM = 0x06, 0xE6  # bits of XCR0, which lists the registers that the operating system saves
_X86 = TARGET.is_x86


def _bind_instruction(name: str) -> Any:
    """Return the x86 instruction `name` as an intrinsic `eax -> (eax, ebx, ecx, edx)`, with ecx set to zero.

    On other architectures it returns zeros.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if not _X86:
            return context.get_constant_null(signature.return_type)
        function_type = llvm.FunctionType(llvm.LiteralStructType([_REGISTER] * 4), [_REGISTER] * 2)
        inputs = [builder.trunc(args[0], _REGISTER), _REGISTER(0)]
        result = builder.asm(function_type, name, "={ax},={bx},={cx},={dx},0,2", inputs, True)
        registers = [builder.zext(builder.extract_value(result, index), WORD) for index in range(4)]
        return context.make_tuple(builder, signature.return_type, registers)

    return intrinsic(lambda _typingctx, eax: (types.UniTuple(types.int64, 4)(types.int64), emit))


_cpuid, _xgetbv = _bind_instruction("cpuid"), _bind_instruction("xgetbv")


@jit
def _has_bits(register: int, bits: int) -> bool:
    return register & bits == bits


@jit
def select_instruction_set() -> int:
    """Return the index in `Target.kernel_instruction_sets` of the best that this processor supports, or -1."""
    if not _X86:
        return 0
    if _cpuid(0)[_EAX] < _STRUCTURED or not _has_bits(_cpuid(_BASIC)[_ECX], _BASIC_FOR_AVX2):
        return -1
    saved, features = _xgetbv(0)[_EAX], _cpuid(_STRUCTURED)[_EBX]
    if not (_has_bits(saved, _SAVES_YMM) and _has_bits(features, _AVX2) and _has_bits(_cpuid(_EXTENDED)[_ECX], _LZCNT)):
        return -1
    return 1 if _has_bits(saved, _SAVES_ZMM) and _has_bits(features, _AVX512) else 0


@jit
def has_vbmi2() -> bool:
    """Return whether the processor supports VBMI2. The result is valid only on a processor with AVX-512."""
    return _has_bits(_cpuid(_STRUCTURED)[_ECX], _VBMI2)
