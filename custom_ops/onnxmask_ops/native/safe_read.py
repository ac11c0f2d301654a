"""Reads memory through the operating system, which returns an error for an invalid address instead of a fault."""

import numpy as np

from onnxmask_ops.native.arrays import alloc_stack
from onnxmask_ops.native.ffi import bind_libc
from onnxmask_ops.native.jit import jit
from onnxmask_ops.native.targets import TARGET

_pipe, _read, _write, _close = map(bind_libc, ("pipe", "read", "write", "close"))
_process_vm_readv, _getpid, _read_process_memory = map(bind_libc, ("process_vm_readv", "getpid", "ReadProcessMemory"))
_CURRENT_PROCESS = -1  # Windows' pseudo handle


@jit
def _copy_through_pipe(target: int, source: int, size: int) -> bool:
    descriptors = alloc_stack(2, np.int32)
    if np.int32(_pipe(descriptors)):
        return False
    copied = _write(descriptors[1], source, size) == size and _read(descriptors[0], target, size) == size
    _close(descriptors[0])
    _close(descriptors[1])
    return bool(copied)


@jit
def _copy_on_linux(target: int, source: int, size: int) -> bool:
    """Try process_vm_readv first, as it is faster. Some sandboxes deny it, and QEMU does not implement it."""
    local, remote = alloc_stack(2, np.int64), alloc_stack(2, np.int64)
    local[0], local[1], remote[0], remote[1] = target, size, source, size
    return bool(_process_vm_readv(_getpid(), local, 1, remote, 1, 0) == size) or _copy_through_pipe(
        target, source, size
    )


@jit
def _copy_on_windows(target: int, source: int, size: int) -> bool:
    return bool(np.int32(_read_process_memory(_CURRENT_PROCESS, source, target, size, 0)))


# (target, source, size) -> whether all `size` bytes were copied
try_copy = {"linux": _copy_on_linux, "windows": _copy_on_windows}.get(TARGET.system, _copy_through_pipe)


@jit
def try_load_word(address: int, index: int) -> int:
    """Return word `index` at `address`, or 0 if that memory is not readable."""
    result = alloc_stack(1, np.int64)
    return int(result[0]) if address and try_copy(result.ctypes.data, address + 8 * index, 8) else 0
