"""onnxmask makes the masks and fills in ONNX models load, give the right numbers and run fast."""

import importlib
from typing import TYPE_CHECKING, Any

from onnxmask.errors import FileError, InternalError, MismatchError, ModelError, OnnxmaskError, UsageError

if TYPE_CHECKING:
    from onnxmask import ops
    from onnxmask.api import Result, check, convert, verify
    from onnxmask.report import Finding, Report, Verification
    from onnxmask.session import InferenceSession

__all__ = [
    "FileError",
    "Finding",
    "InferenceSession",
    "InternalError",
    "MismatchError",
    "ModelError",
    "OnnxmaskError",
    "Report",
    "Result",
    "UsageError",
    "Verification",
    "check",
    "convert",
    "ops",
    "verify",
]

# The module of each name that is imported on first use, so that `onnxmask --help` does not import onnx.
_LAZY_MODULES = {
    **dict.fromkeys(("Result", "check", "convert", "verify"), "api"),
    **dict.fromkeys(("Finding", "Report", "Verification"), "report"),
    "InferenceSession": "session",
}


def __getattr__(name: str) -> Any:
    if name == "ops":
        return importlib.import_module("onnxmask.ops")
    if name in _LAZY_MODULES:
        return getattr(importlib.import_module(f"onnxmask.{_LAZY_MODULES[name]}"), name)
    raise AttributeError(f"module 'onnxmask' has no attribute {name!r}")
