"""The prebuilt shared library that holds the kernels."""

import ctypes
import functools
import sys
from pathlib import Path

_SUFFIX = {"win32": "dll", "darwin": "dylib"}.get(sys.platform, "so")
LIBRARY_PATH = Path(__file__).with_name(f"libonnxmask.{_SUFFIX}")
BUILD_ERROR_PATH = Path(__file__).with_name("build_error.txt")  # written in place of a library that cannot be built


def get_library_path() -> str:
    """Return the path of the kernel library, for `SessionOptions.register_custom_ops_library`.

    Raises:
        FileNotFoundError: onnxmask was installed without the library.
    """
    if not LIBRARY_PATH.is_file():
        cause = f" ({BUILD_ERROR_PATH.read_text(encoding='utf-8')})" if BUILD_ERROR_PATH.is_file() else ""
        raise FileNotFoundError(f"onnxmask was installed without its kernel library{cause}")
    return str(LIBRARY_PATH)


@functools.cache
def get_instruction_set() -> str | None:
    """Return the instruction set whose kernels run on this processor, or None if the library has none for it."""
    function = ctypes.CDLL(get_library_path()).OnnxmaskGetInstructionSet
    function.restype = ctypes.c_char_p
    name: bytes | None = function()
    return name.decode() if name else None


def why_no_kernels() -> str | None:
    """Return the reason that the kernels cannot run in this process, or None if they can."""
    try:
        instruction_set = get_instruction_set()
    except FileNotFoundError as error:
        return str(error)
    except OSError as error:
        return f"onnxmask's kernel library does not load ({error})"
    return None if instruction_set else "onnxmask's kernels need a processor with AVX2, FMA and BMI2"
