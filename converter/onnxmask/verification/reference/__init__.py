"""Computes the expected outputs of a model, without importing any rule or pass."""

# These imports register the operator definitions and the overrides.
from onnxmask.verification.reference import attention, framework_operators, overrides  # noqa: F401
