"""Non-owning arrays over raw memory."""

from typing import Any

from numba import types
from numba.core import cgutils

from onnxmask_ops.native.jit import intrinsic
from onnxmask_ops.native.llvm_helpers import WORD

ALIGNMENT = 64


def _emit_array(context: Any, builder: Any, array_type: Any, pointer: Any, count: Any) -> Any:
    item_type = context.get_data_type(array_type.dtype)
    item_size = WORD(context.get_abi_sizeof(item_type))
    array = context.make_array(array_type)(context, builder)
    data = builder.bitcast(pointer, item_type.as_pointer())
    context.populate_array(array, data=data, shape=[count], strides=[item_size], itemsize=item_size, meminfo=None)
    return array._getvalue()


def _get_array_type(like: Any) -> Any:
    """Return the 1-D array type for `like`: a NumPy type, a scalar or an array."""
    return types.Array(getattr(like, "dtype", like), 1, "C")


@intrinsic
def view_memory(_typingctx: Any, address: Any, count: Any, like: Any) -> Any:
    """Return an array over `count` elements at `address`, with the element type of `like`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _emit_array(
            context, builder, signature.return_type, builder.inttoptr(args[0], cgutils.voidptr_t), args[1]
        )

    return _get_array_type(like)(types.int64, types.int64, like), emit


@intrinsic
def alloc_stack(_typingctx: Any, count: Any, like: Any) -> Any:
    """Allocate an uninitialized array of `count` elements like `like` on the stack.

    `count` must be a constant. The array lives until the caller returns.
    """
    if not isinstance(count, types.IntegerLiteral):
        return None

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        with builder.goto_entry_block():
            memory = builder.alloca(context.get_data_type(signature.return_type.dtype), count.literal_value)
        memory.align = ALIGNMENT
        return _emit_array(context, builder, signature.return_type, memory, WORD(count.literal_value))

    return _get_array_type(like)(count, like), emit


@intrinsic
def fetch_and_increment(_typingctx: Any, counter: Any) -> Any:
    """Increment `counter[0]` atomically, and return the previous value of that element of `counter`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw(
            "add", context.make_array(counter)(context, builder, args[0]).data, WORD(1), "monotonic"
        )

    return types.int64(counter), emit
