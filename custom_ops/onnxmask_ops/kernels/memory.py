"""Prefetching and non-temporal stores, for kernels that are limited by memory bandwidth."""

from onnxmask_ops.native import simd
from onnxmask_ops.native.arrays import alloc_stack
from onnxmask_ops.native.jit import Array, always_inline, jit

_MIN_STREAMING_BYTES = 20 << 20  # from this size on, little of the result stays in a 32 MB cache for its consumer
CACHE_LINE_FLOATS = 16
_CHUNK_SIZE = 256
_PREFETCH_BYTES = 4096  # the hardware prefetcher stops at every page boundary


@always_inline
def prefetch_ahead(array: Array, offset: int) -> None:
    """Prefetch the memory one page after `offset` in `array`."""
    simd.prefetch(array, offset + _PREFETCH_BYTES // simd.sizeof(array))


@jit
def should_stream(out: Array, input_count: int) -> bool:
    """Return whether `out` and the `input_count` elements read to compute it exceed the cache.

    A task that uses non-temporal stores must end with a fence.
    """
    return bool((len(out) + input_count) * simd.sizeof(out) >= _MIN_STREAMING_BYTES and simd.can_stream(out))


@jit
def write_output(out: Array, start: int, source: Array, streaming: bool) -> None:
    """Copy `source` to `start` in `out`, a complete output tensor, with non-temporal stores if `streaming`."""
    if not streaming:
        simd.copy(out, start, source, 0, len(source))
        return
    like = simd.zero_register(out)
    head = min(-start % simd.count_lanes(like), len(source))
    tail = len(source) - (len(source) - head) % simd.count_lanes(like)
    simd.copy(out, start, source, 0, head)
    for i in range(head, tail, simd.count_lanes(like)):
        simd.store_nontemporal(out, start + i, simd.load(source, i, like))
    simd.copy(out, start + tail, source, tail, len(source) - tail)


@jit
def write_as_int64(out: Array, start: int, values: Array, addend: int) -> None:
    """Write the narrow integers `values`, plus `addend`, to `start` in `out`, a complete int64 output.

    Do nothing if `out` is empty.
    """
    buffer, streaming = alloc_stack(_CHUNK_SIZE, out), should_stream(out, len(out))
    for written in range(0, len(values) if len(out) else 0, _CHUNK_SIZE):
        chunk = values[written : written + _CHUNK_SIZE]
        target = buffer if streaming else out[start + written :]
        for i in range(len(chunk)):
            target[i] = chunk[i] + addend
        if streaming:
            write_output(out, start + written, buffer[: len(chunk)], True)
