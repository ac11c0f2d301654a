"""The vector type, its operators and its constructors."""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir as llvm
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from onnxmask_ops.native.jit import intrinsic
from onnxmask_ops.native.targets import TARGET

AVX512 = TARGET.instruction_set == "avx512"
REGISTER_BYTES = 64 if AVX512 else 32
LANES = REGISTER_BYTES // 4  # of float32

INT32, INT64 = llvm.IntType(32), llvm.IntType(64)


class Vector(types.Type):  # type: ignore[misc]
    """The Numba type of a vector of `lanes` elements of `dtype`."""

    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"Vector({dtype}x{lanes})")


class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, llvm.VectorType(manager.lookup(vector.dtype).get_value_type(), vector.lanes))


register_model(Vector)(_VectorModel)


def build_constant(element: Any, values: Any) -> Any:
    """Return an LLVM constant vector of `values`, whose element type is `element`."""
    return llvm.Constant(llvm.VectorType(element, len(values)), list(values))


def emit_broadcast(context: Any, builder: Any, value: Any, value_type: Any, vector: Vector) -> Any:
    """Broadcast the scalar `value`, of `value_type`, to the type `vector`, using `context` and `builder`.

    Return a vector unchanged.
    """
    if isinstance(value_type, Vector):
        return value
    undefined = context.get_value_type(vector)(llvm.Undefined)
    first = builder.insert_element(undefined, context.cast(builder, value, value_type, vector.dtype), INT32(0))
    return builder.shuffle_vector(first, undefined, build_constant(INT32, [0] * vector.lanes))


def emit_intrinsic_call(builder: Any, name: str, return_type: Any, args: list[Any]) -> Any:
    """Emit with `builder` a call of the LLVM intrinsic `name`, with `args` and `return_type`."""
    function = cgutils.get_or_insert_function(
        builder.module, llvm.FunctionType(return_type, [a.type for a in args]), name
    )
    return builder.call(function, args)


def get_type_suffix(vector: Any) -> str:
    """Return the suffix, such as "v8f32", that LLVM's intrinsic names use for the type `vector`."""
    return f"v{vector.count}{vector.element.intrinsic_name}"


def define_lanewise(argument_types: tuple[Any, ...], compute: Callable[..., Any], return_type: Any = None) -> Any:
    """Return the signature and the emitter of the lanewise operation `compute`.

    `argument_types` are vectors of one type, and scalars that broadcast to it. `return_type` defaults to that vector
    type.
    """
    vector = next(value_type for value_type in argument_types if isinstance(value_type, Vector))

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pairs = zip(args, signature.args, strict=True)
        return compute(
            builder, *(emit_broadcast(context, builder, value, value_type, vector) for value, value_type in pairs)
        )

    return (return_type or vector)(*argument_types), emit


def _define_operator(function: Any, on_floats: Any, on_unsigned: Any, compares: bool = False) -> None:
    def typer(left: Any, right: Any) -> Any:
        if isinstance(left, Vector) and (right == left or isinstance(right, types.Number | types.Boolean)):
            return Vector(types.boolean, left.lanes) if compares else left
        return None

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        compute = on_floats if isinstance(signature.args[0].dtype, types.Float) else on_unsigned
        return define_lanewise(signature.args, compute)[1](context, builder, signature, args)

    type_callable(function)(lambda context: typer)
    for right in (Vector, types.Number, types.Boolean):
        lower_builtin(function, Vector, right)(lower)


def _define_comparison(function: Any, symbol: str) -> None:
    # As in Python, only `!=` holds for NaN.
    floats = llvm.IRBuilder.fcmp_unordered if symbol == "!=" else llvm.IRBuilder.fcmp_ordered
    _define_operator(
        function, lambda b, x, y: floats(b, symbol, x, y), lambda b, x, y: b.icmp_unsigned(symbol, x, y), compares=True
    )


_define_operator(operator.add, llvm.IRBuilder.fadd, llvm.IRBuilder.add)
_define_operator(operator.sub, llvm.IRBuilder.fsub, llvm.IRBuilder.sub)
_define_operator(operator.mul, llvm.IRBuilder.fmul, llvm.IRBuilder.mul)
_define_operator(operator.and_, None, llvm.IRBuilder.and_)
for _function, _symbol in ((operator.lt, "<"), (operator.gt, ">"), (operator.eq, "=="), (operator.ne, "!=")):
    _define_comparison(_function, _symbol)


@intrinsic
def zeros(_typingctx: Any, like: Any, lanes: Any) -> Any:
    """Return a vector of `lanes` zeros with the element type of `like`, an array or a NumPy type."""
    if not isinstance(lanes, types.IntegerLiteral):
        return None
    vector = Vector(like.dtype, lanes.literal_value)
    return vector(like, lanes), lambda context, *_: context.get_constant_null(vector)


@intrinsic
def zero_register(_typingctx: Any, array: Any) -> Any:
    """Return a vector of zeros that fills one register, with the element type of `array`."""
    vector = Vector(array.dtype, 8 * REGISTER_BYTES // array.dtype.bitwidth)
    return vector(array), lambda context, *_: context.get_constant_null(vector)


@intrinsic
def count_lanes(_typingctx: Any, vector: Any) -> Any:
    """Return the number of lanes of `vector`, as a constant."""
    return types.int64(vector), lambda *_: INT64(vector.lanes)


@intrinsic
def sizeof(_typingctx: Any, like: Any) -> Any:
    """Return the element size in bytes of `like`: an array, a scalar or a NumPy type.

    Unlike `itemsize`, it is a constant.
    """
    return types.int64(like), lambda *_: INT64(getattr(like, "dtype", like).bitwidth // 8)


@intrinsic
def splat(_typingctx: Any, scalar: Any, like: Any) -> Any:
    """Broadcast `scalar` to a vector of the type of `like`."""
    return define_lanewise((scalar, like), lambda builder, value, _: value)


def emit_lane_mask(context: Any, builder: Any, count: Any, lanes: int) -> Any:
    """Emit with `context` and `builder` a mask of `lanes` lanes, of which the first `count` are true."""
    capped = builder.select(builder.icmp_signed("<", count, INT64(lanes)), count, INT64(lanes))
    limit = emit_broadcast(context, builder, capped, types.int64, Vector(types.int32, lanes))
    return builder.icmp_signed("<", build_constant(INT32, range(lanes)), limit)


@intrinsic
def mask_first(_typingctx: Any, count: Any, like: Any) -> Any:
    """Return a boolean vector as long as `like`, whose first `count` lanes are true."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_lane_mask(context, builder, args[0], like.lanes)

    return Vector(types.boolean, like.lanes)(types.int64, like), emit
