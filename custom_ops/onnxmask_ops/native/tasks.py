"""Runs a kernel, or its tasks on onnxruntime's thread pool, so that no exception escapes and no memory leaks."""

from typing import Any

from llvmlite import ir as llvm
from numba import types
from numba.core import cgutils

from onnxmask_ops.native.abi import Api
from onnxmask_ops.native.calls import (
    ALLOCATOR,
    CONTEXT,
    LAST_BLOCK,
    STATE,
    STATUS,
    emit_error_status,
    emit_field_pointer,
    emit_invoke_api,
    emit_status_check,
)
from onnxmask_ops.native.jit import compile_function, intrinsic
from onnxmask_ops.native.llvm_helpers import WORD, emit_load

_CALL = types.CPointer(types.int64)


def _emit_guarded_call(
    context: Any, builder: Any, body: Any, argument_types: Any, values: list[Any], state: Any, kernel_context: Any
) -> Any:
    """Emit a call of `body` with a new `call`, free its scratch memory, and return its OrtStatus."""
    call = cgutils.alloca_once(builder, WORD, size=5)
    for index, word in enumerate([state, kernel_context, WORD(0), WORD(0), WORD(0)]):
        builder.store(word, emit_field_pointer(builder, call, index))
    compiled = compile_function(body, (_CALL, *argument_types))
    context.add_linking_libs([compiled.library])
    outcome, _ = context.call_internal_no_propagate(builder, compiled.fndesc, compiled.signature, [call, *values])

    status, last_block = emit_field_pointer(builder, call, STATUS), emit_field_pointer(builder, call, LAST_BLOCK)
    with builder.if_then(builder.and_(outcome.is_error, cgutils.is_null(builder, builder.load(status)))):
        builder.store(emit_error_status(builder, call, "internal error in an onnxmask kernel", []), status)
    allocator = builder.load(emit_field_pointer(builder, call, ALLOCATOR))
    test_block, free_block, exit_block = (builder.append_basic_block(name) for name in ("test", "free", "done"))
    builder.branch(test_block)
    builder.position_at_end(test_block)
    block = builder.load(last_block)
    builder.cbranch(cgutils.is_null(builder, block), exit_block, free_block)
    builder.position_at_end(free_block)
    builder.store(emit_load(builder, block, 0), last_block)
    emit_invoke_api(builder, call, Api.AllocatorFree, [allocator, block])
    builder.branch(test_block)
    builder.position_at_end(exit_block)
    with builder.if_then(cgutils.is_not_null(builder, allocator)):
        emit_invoke_api(builder, call, Api.ReleaseAllocator, [allocator])
    return builder.load(status)


def wrap_kernel(kernel: Any) -> Any:
    """Wrap `kernel` as an intrinsic `(state, context, element) -> OrtStatus`, from which no exception escapes."""

    @intrinsic
    def run(_typingctx: Any, state: Any, kernel_context: Any, element: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return _emit_guarded_call(context, builder, kernel, [element], [args[2]], args[0], args[1])

        return types.int64(state, kernel_context, element), emit

    return run


def parallel(task: Any) -> Any:
    """Turn `task`, a function `(call, index, *arguments)`, into `(call, count, *arguments)`.

    The result runs `count` tasks on onnxruntime's thread pool.
    """

    def define_worker(context: Any, module: Any, job_type: Any, argument_types: list[Any]) -> Any:
        """Define the `void (job, index)` that ParallelFor calls. Only the first error is kept."""
        function_type = llvm.FunctionType(llvm.VoidType(), [job_type.as_pointer(), WORD])
        function = llvm.Function(module, function_type, module.get_unique_name(task.__name__))
        function.linkage = "internal"
        builder = llvm.IRBuilder(function.append_basic_block())
        parent, packed = cgutils.unpack_tuple(builder, builder.load(function.args[0]), 2)
        values = [function.args[1], *cgutils.unpack_tuple(builder, packed, len(argument_types))]
        inherited = (builder.load(emit_field_pointer(builder, parent, index)) for index in (STATE, CONTEXT))
        status = _emit_guarded_call(context, builder, task, [types.int64, *argument_types], values, *inherited)
        with builder.if_then(cgutils.is_not_null(builder, status), likely=False):
            swap = builder.cmpxchg(emit_field_pointer(builder, parent, STATUS), WORD(0), status, "monotonic")
            with builder.if_then(builder.not_(builder.extract_value(swap, 1))):
                emit_invoke_api(builder, parent, Api.ReleaseStatus, [status])
        builder.ret_void()
        return function

    @intrinsic
    def run(_typingctx: Any, call: Any, count: Any, *arguments: Any) -> Any:
        argument_types = [types.unliteral(argument_type) for argument_type in arguments]

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            call, count, packed = args
            job = cgutils.alloca_once_value(builder, cgutils.make_anonymous_struct(builder, [call, packed]))
            function = define_worker(context, builder.module, job.type.pointee, argument_types)
            with builder.if_else(builder.icmp_signed("==", count, WORD(1))) as (single_task, multiple_tasks):
                with single_task:
                    builder.call(function, [job, WORD(0)]).attributes.add("noinline")
                with multiple_tasks:
                    kernel_context = builder.load(emit_field_pointer(builder, call, CONTEXT))
                    pointers = [builder.ptrtoint(pointer, WORD) for pointer in (function, job)]
                    api_arguments = [kernel_context, pointers[0], count, WORD(0), pointers[1]]
                    emit_status_check(
                        context,
                        builder,
                        call,
                        emit_invoke_api(builder, call, Api.KernelContext_ParallelFor, api_arguments),
                    )
            emit_status_check(context, builder, call, builder.load(emit_field_pointer(builder, call, STATUS)))

        return types.void(call, types.int64, types.StarArgTuple.from_types(argument_types)), emit

    return run
