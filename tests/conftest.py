"""Rebuilds the kernel library before the tests run, if a kernel was edited."""

import importlib.util

import pytest


def pytest_configure(config):
    has_compiler = all(map(importlib.util.find_spec, ("onnxmask_ops.build", "numba", "ziglang")))
    if has_compiler and not hasattr(config, "workerinput"):
        from onnxmask_ops.build.library import build_library
        from onnxmask_ops.build.tools import BuildError
        from onnxmask_ops.library import LIBRARY_PATH

        try:
            build_library(LIBRARY_PATH)
        except BuildError as error:
            raise pytest.UsageError(str(error)) from None
