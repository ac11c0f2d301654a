"""Size arithmetic, for partitioning work and memory."""

from onnxmask_ops.native.jit import Array, always_inline


@always_inline
def ceil_div(count: int, divisor: int) -> int:
    """Return `count` divided by `divisor`, rounded up."""
    return -(-count // divisor)


@always_inline
def round_up(count: int, multiple: int) -> int:
    """Round `count` up to a multiple of `multiple`."""
    return ceil_div(count, multiple) * multiple


@always_inline
def split_array(memory: Array, count: int) -> tuple[Array, Array]:
    """Return the first `count` elements of `memory`, and the remainder."""
    return memory[:count], memory[count:]
