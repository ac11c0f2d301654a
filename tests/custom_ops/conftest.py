"""With ONNXMASK_LIBRARY set to another build of the library, the tests that run in this process use that build."""

import os
from pathlib import Path

import pytest

from onnxmask_ops import library


@pytest.fixture(autouse=True)
def _select_library(monkeypatch):
    if path := os.environ.get("ONNXMASK_LIBRARY"):
        monkeypatch.setattr(library, "LIBRARY_PATH", Path(path))
