"""Arithmetic on vectors, and on the bits of a word."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir as llvm
from numba import types
from numba.core import cgutils

from onnxmask_ops.native.jit import intrinsic
from onnxmask_ops.native.simd.vectors import (
    AVX512,
    INT32,
    INT64,
    Vector,
    build_constant,
    define_lanewise,
    emit_broadcast,
    emit_intrinsic_call,
    get_type_suffix,
)


@intrinsic
def select(_typingctx: Any, condition: Any, if_true: Any, if_false: Any) -> Any:
    """Select `if_true` in the lanes where `condition` is true, and `if_false` in the others."""
    vector = if_true if isinstance(if_true, Vector) else if_false

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(
            args[0], *(emit_broadcast(context, builder, args[i], signature.args[i], vector) for i in (1, 2))
        )

    return vector(condition, if_true, if_false), emit


@intrinsic
def fma(_typingctx: Any, a: Any, b: Any, c: Any) -> Any:
    """Compute `a` * `b` + `c` in each lane."""
    return define_lanewise(
        (a, b, c),
        lambda builder, *v: emit_intrinsic_call(builder, f"llvm.fmuladd.{get_type_suffix(v[0].type)}", v[0].type, [*v]),
    )


@intrinsic
def maximum(_typingctx: Any, value: Any, current: Any) -> Any:
    """Return the lanewise maximum of `value` and `current`. A NaN in `value` is ignored."""
    return define_lanewise(
        (value, current), lambda builder, x, y: builder.select(builder.fcmp_ordered(">", x, y), x, y)
    )


@intrinsic
def minimum(_typingctx: Any, value: Any, current: Any) -> Any:
    """Return the lanewise minimum of `value` and `current`. A NaN in `value` is ignored."""
    return define_lanewise(
        (value, current), lambda builder, x, y: builder.select(builder.fcmp_ordered("<", x, y), x, y)
    )


@intrinsic
def compress(_typingctx: Any, vector: Any, mask: Any) -> Any:
    """Move the lanes of `vector` whose bits are set in `mask` to the front. Use it only if `calls.can_compress`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector_type = args[0].type
        lane_mask = builder.bitcast(
            builder.trunc(args[1], llvm.IntType(vector_type.count)), llvm.VectorType(llvm.IntType(1), vector_type.count)
        )
        instruction = {8: "vpcompressb", 16: "vpcompressw"}.get(vector.dtype.bitwidth)
        if AVX512 and instruction:  # these need VBMI2, which LLVM must not use anywhere else
            function_type = llvm.FunctionType(vector_type, [vector_type, lane_mask.type])
            return builder.asm(function_type, instruction + " $0, $0 {$2}", "=v,0,^Yk", [args[0], lane_mask], False)
        return emit_intrinsic_call(
            builder,
            f"llvm.experimental.vector.compress.{get_type_suffix(vector_type)}",
            vector_type,
            [args[0], lane_mask, args[0]],
        )

    return vector(vector, types.uint64), emit


@intrinsic
def sort_pairs(_typingctx: Any, vector: Any) -> Any:
    """Sort each even lane of `vector` with the following lane, as unsigned integers."""

    def compute(builder: Any, value: Any) -> Any:
        lanes = range(vector.lanes)
        swapped = builder.shuffle_vector(value, value, build_constant(INT32, [lane ^ 1 for lane in lanes]))
        low, high = (builder.select(builder.icmp_unsigned(test, value, swapped), value, swapped) for test in "<>")
        return builder.shuffle_vector(
            low, high, build_constant(INT32, [lane + lane % 2 * vector.lanes for lane in lanes])
        )

    return define_lanewise((vector,), compute)


@intrinsic
def to_float(_typingctx: Any, vector: Any) -> Any:
    """Convert `vector`, of unsigned integers or float32, to float32."""
    result = Vector(types.float32, vector.lanes)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return args[0] if vector == result else builder.uitofp(args[0], context.get_value_type(result))

    return result(vector), emit


@intrinsic
def shift_left(_typingctx: Any, vector: Any, count: Any) -> Any:
    """Shift the bit pattern of each float32 in `vector` left by `count` bits."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        counts = emit_broadcast(context, builder, args[1], count, Vector(types.int32, vector.lanes))
        return builder.bitcast(builder.shl(builder.bitcast(args[0], counts.type), counts), args[0].type)

    return vector(vector, count), emit


def _define_reduction(combine: Callable[[Any, Any, Any], Any]) -> Any:
    def fold(builder: Any, value: Any) -> Any:
        while value.type.count > 1:
            count = value.type.count
            halves = (range(count // 2), range(count // 2, count))
            value = combine(
                builder, *(builder.shuffle_vector(value, value, build_constant(INT32, half)) for half in halves)
            )
        return builder.extract_element(value, INT32(0))

    return intrinsic(lambda _typingctx, vector: define_lanewise((vector,), fold, vector.dtype))


reduce_add = _define_reduction(llvm.IRBuilder.fadd)
reduce_max = _define_reduction(lambda builder, x, y: builder.select(builder.fcmp_ordered(">", x, y), x, y))
reduce_min = _define_reduction(lambda builder, x, y: builder.select(builder.fcmp_ordered("<", x, y), x, y))


@intrinsic
def movemask(_typingctx: Any, condition: Any) -> Any:
    """Pack the boolean vector `condition` into an integer, with lane 0 in the lowest bit."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.zext(builder.bitcast(args[0], llvm.IntType(condition.lanes)), INT64)

    return types.uint64(condition), emit


def _define_bit_count(count: Callable[[Any, Any], Any]) -> Any:
    return intrinsic(
        lambda _typingctx, word: (types.int64(types.uint64), lambda _, builder, __, args: count(builder, args[0]))
    )


popcount = _define_bit_count(llvm.IRBuilder.ctpop)
count_trailing_zeros = _define_bit_count(lambda builder, word: builder.cttz(word, cgutils.false_bit))
bit_length = _define_bit_count(lambda builder, word: builder.sub(INT64(64), builder.ctlz(word, cgutils.false_bit)))
