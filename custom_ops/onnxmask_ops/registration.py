"""Registers the kernel library on session options."""

import threading
import warnings
from typing import Any

from onnxmask_ops import extensions, library

_lock = threading.Lock()


def register(session_options: Any) -> None:
    """Let sessions run onnxmask's kernels, and onnxruntime-extensions' operators where that is installed.

    Where the kernels cannot run, this warns, and their nodes run as function bodies.

    Args:
        session_options: The `onnxruntime.SessionOptions` of those sessions.
    """
    reason = library.why_no_kernels()
    if reason:
        warnings.warn(f"{reason}, so onnxmask's operators will run as their standard function bodies", stacklevel=2)
    with _lock:
        if not reason:
            session_options.register_custom_ops_library(library.get_library_path())  # a repeat changes nothing
        extensions.register_extensions(session_options)
