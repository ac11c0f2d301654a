"""Vector loads and stores. Bounds are checked only in a build with --bounds-check."""

from typing import Any

from llvmlite import ir as llvm
from numba import types
from numba.core import cgutils

from onnxmask_ops.native.jit import intrinsic
from onnxmask_ops.native.simd.vectors import (
    INT32,
    INT64,
    LANES,
    REGISTER_BYTES,
    Vector,
    build_constant,
    emit_intrinsic_call,
    emit_lane_mask,
    get_type_suffix,
)
from onnxmask_ops.native.targets import TARGET


def _emit_pointer(context: Any, builder: Any, signature: Any, args: Any, lanes: int, count: Any = None) -> Any:
    """Emit the address of `lanes` elements, or of the first `count` of them, at `args[0][args[1]]`."""
    array = context.make_array(signature.args[0])(context, builder, args[0])
    if TARGET.bounds_check:
        used = INT64(lanes)
        if count is not None:
            used = builder.select(builder.icmp_signed("<", count, used), count, used)
        with builder.if_then(builder.icmp_signed(">", used, INT64(0))):
            for index in (args[1], builder.add(args[1], builder.sub(used, INT64(1)))):
                cgutils.do_boundscheck(context, builder, index, array.nitems)
    element = context.get_data_type(signature.args[0].dtype)
    return builder.bitcast(builder.gep(array.data, [args[1]]), llvm.VectorType(element, lanes).as_pointer())


@intrinsic
def load(_typingctx: Any, array: Any, offset: Any, like: Any) -> Any:
    """Load as many elements as `like` has lanes from `array`, starting at `offset`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_emit_pointer(context, builder, signature, args, like.lanes), align=1)

    return Vector(array.dtype, like.lanes)(array, types.int64, like), emit


@intrinsic
def load_partial(_typingctx: Any, array: Any, offset: Any, count: Any, like: Any) -> Any:
    """Load `count` elements of `array` at `offset` into a vector as long as `like`. The other lanes are zero."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = _emit_pointer(context, builder, signature, args, like.lanes, args[2])
        vector = context.get_value_type(signature.return_type)
        lane_mask = emit_lane_mask(context, builder, args[2], like.lanes)
        return emit_intrinsic_call(
            builder,
            f"llvm.masked.load.{get_type_suffix(vector)}.p0",
            vector,
            [pointer, INT32(1), lane_mask, vector(None)],
        )

    return Vector(array.dtype, like.lanes)(array, types.int64, types.int64, like), emit


@intrinsic
def store(_typingctx: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Store `vector` to `array` at `offset`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _emit_pointer(context, builder, signature, args, vector.lanes), align=1)

    return (types.void(array, types.int64, vector), emit) if array.dtype == vector.dtype else None


@intrinsic
def store_partial(_typingctx: Any, array: Any, offset: Any, count: Any, vector: Any) -> Any:
    """Store the first `count` lanes of `vector` to `array` at `offset`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer = _emit_pointer(context, builder, signature, args, vector.lanes, args[2])
        arguments = [args[3], pointer, INT32(1), emit_lane_mask(context, builder, args[2], vector.lanes)]
        emit_intrinsic_call(
            builder, f"llvm.masked.store.{get_type_suffix(args[3].type)}.p0", llvm.VoidType(), arguments
        )

    return (types.void(array, types.int64, types.int64, vector), emit) if array.dtype == vector.dtype else None


@intrinsic
def can_stream(_typingctx: Any, array: Any) -> Any:
    """Return whether `array` is aligned to the register size, as `store_nontemporal` requires."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = builder.ptrtoint(context.make_array(array)(context, builder, args[0]).data, INT64)
        return cgutils.is_null(builder, builder.and_(address, INT64(REGISTER_BYTES - 1)))

    return types.boolean(array), emit


@intrinsic
def store_nontemporal(_typingctx: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Store `vector` to `array` at `offset`, bypassing the cache.

    This avoids reading the cache line first. Other threads see the store only after `fence`.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        instruction = builder.store(
            args[2], _emit_pointer(context, builder, signature, args, vector.lanes), REGISTER_BYTES
        )
        instruction.set_metadata("nontemporal", builder.module.add_metadata([INT32(1)]))

    return (types.void(array, types.int64, vector), emit) if array.dtype == vector.dtype else None


@intrinsic
def prefetch(_typingctx: Any, array: Any, offset: Any) -> Any:
    """Prefetch the cache line of `array` at `offset`. This never faults, so `offset` may be out of bounds."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        element = builder.gep(context.make_array(array)(context, builder, args[0]).data, [args[1]])
        arguments = [builder.bitcast(element, cgutils.voidptr_t), INT32(0), INT32(3), INT32(1)]  # read, L1, data
        emit_intrinsic_call(builder, "llvm.prefetch.p0", llvm.VoidType(), arguments)

    return types.void(array, types.int64), emit


@intrinsic
def fence(_typingctx: Any) -> Any:
    """Order all earlier stores, including non-temporal ones, before any later access."""
    return types.void(), lambda _, builder, *__: builder.fence("seq_cst") and None


@intrinsic
def transpose(
    _typingctx: Any,
    target: Any,
    target_offset: Any,
    target_stride: Any,
    source: Any,
    source_offset: Any,
    source_stride: Any,
) -> Any:
    """Transpose a LANES x LANES block of float32.

    It is read from `source` at `source_offset`, with rows `source_stride` apart, and written to `target` at
    `target_offset`, with rows `target_stride` apart.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def emit_row_pointer(array: Any, offset: Any, stride: Any, index: int) -> Any:
            position = builder.add(offset, builder.mul(stride, INT64(index)))
            return _emit_pointer(context, builder, signature, [array, position], LANES)

        half = LANES // 2
        shuffles = [build_constant(INT32, [base + i // 2 + i % 2 * LANES for i in range(LANES)]) for base in (0, half)]
        rows = [builder.load(emit_row_pointer(args[3], args[4], args[5], index), align=1) for index in range(LANES)]
        for _ in range(half.bit_length()):  # log2(LANES) perfect shuffles make a transpose
            rows = [builder.shuffle_vector(rows[i], rows[i + half], order) for i in range(half) for order in shuffles]
        for index, vector in enumerate(rows):
            builder.store(vector, emit_row_pointer(args[0], args[1], args[2], index), align=1)

    return types.void(target, types.int64, types.int64, source, types.int64, types.int64), emit


@intrinsic
def copy(_typingctx: Any, target: Any, target_offset: Any, source: Any, source_offset: Any, count: Any) -> Any:
    """Copy `count` elements from `source` at `source_offset` to `target` at `target_offset`.

    The ranges must not overlap.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointers = []
        for array, offset in (args[:2], args[2:4]):
            last = builder.sub(builder.add(offset, args[4]), INT64(1))
            _emit_pointer(context, builder, signature, [array, last], 1, args[4])
            pointers.append(_emit_pointer(context, builder, signature, [array, offset], 1, args[4]))
        cgutils.raw_memcpy(builder, *pointers, args[4], target.dtype.bitwidth // 8)

    return (types.void(target, types.int64, source, types.int64, types.int64), emit) if target == source else None
