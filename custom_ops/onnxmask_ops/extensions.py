"""onnxruntime-extensions, whose operators share the domain of ours."""

import functools
import importlib.machinery
import importlib.util
from typing import Any

from onnxmask_ops.operators import DOMAIN

DOMAINS = (DOMAIN, "com.microsoft.extensions")


@functools.cache
def find_library() -> str | None:
    """Return the path of onnxruntime-extensions' library, or None if that package is not installed."""
    # Importing the package would import torch and transformers, where they are installed.
    package = importlib.util.find_spec("onnxruntime_extensions")
    module = package and importlib.machinery.PathFinder.find_spec(
        "_extensions_pydll", package.submodule_search_locations
    )
    return module.origin if module else None


def _encode_field(number: int, *parts: bytes) -> bytes:
    """Encode a protobuf field of under 128 bytes. This package does not depend on onnx."""
    payload = b"".join(parts)
    return bytes([number << 3 | 2, len(payload)]) + payload


def _is_registered(options: Any) -> bool:
    """Return whether `options` hold the library's operators. onnxruntime has no API for that.

    A model that gives two inputs to its NegPos never loads, and the error is InvalidGraph only if NegPos is known.
    """
    from onnxruntime import InferenceSession
    from onnxruntime.capi.onnxruntime_pybind11_state import InvalidGraph

    field, domain = _encode_field, DOMAIN.encode()
    node = field(1, field(1, b"x"), field(1, b"x"), field(2, b"y"), field(4, b"NegPos"), field(7, domain))
    float32_input = field(11, field(1, b"x"), field(2, field(1, b"\x08\x01")))
    graph = field(7, node, field(2, b"g"), float32_input, field(12, field(1, b"y")))
    model = b"\x08\x08" + graph + field(8, field(1, domain), b"\x10\x01")
    profiling, options.enable_profiling = options.enable_profiling, False
    try:
        InferenceSession(model, options, enable_fallback=False)
    except Exception as error:  # onnxruntime's errors share no base class
        return isinstance(error, InvalidGraph)
    finally:
        options.enable_profiling = profiling
    return False


def register_extensions(options: Any) -> None:
    """Register onnxruntime-extensions on `options`, if it is installed and they do not hold it yet."""
    if (path := find_library()) and not _is_registered(options):
        options.register_custom_ops_library(path)
