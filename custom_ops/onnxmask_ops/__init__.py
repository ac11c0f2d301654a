"""onnxmask's native operators for onnxruntime."""

from onnxmask_ops.library import get_library_path, why_no_kernels
from onnxmask_ops.operators import DOMAIN, OPERATORS, VERSION
from onnxmask_ops.registration import register

__all__ = ["DOMAIN", "OPERATORS", "VERSION", "get_library_path", "register", "why_no_kernels"]
