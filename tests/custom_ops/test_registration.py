"""`register`, with the library present, missing or corrupt."""

import os
import shutil
from pathlib import Path

import pytest

import onnxmask
import onnxmask_ops
from tests.custom_ops.support import run_script
from tests.support import MODELS, run_cli, run_python

RUN_FAST_MODEL = """
import numpy as np, onnxruntime as ort, onnxmask_ops
onnxmask_ops.register(options := ort.SessionOptions())
(y,) = ort.InferenceSession("fast.onnx", options).run(None, {"x": np.ones((1, 9, 32), np.float32)})
print(y.shape, onnxmask_ops.why_no_kernels())
"""
FAULTS = {"installed without its kernel library": Path.unlink, "does not load": lambda path: path.write_text("text")}


def test_registering_twice():
    code = "onnxmask_ops.register(options := ort.SessionOptions()); session = open_session(options=options)"
    assert run_script(f"{code}; print(session.run(None, {{'x': np.array([0, 4])}})[0])") == "[[1]]"


def test_kernels_are_available():
    assert onnxmask_ops.why_no_kernels() is None


def test_running_imports_no_compiler_and_writes_no_cache(tmp_path):
    onnxmask.convert(MODELS / "attention.onnx", "fast", verify=False).save(tmp_path / "fast.onnx")
    (home := tmp_path / "home").mkdir()
    code = RUN_FAST_MODEL + "import sys; print({'numba', 'llvmlite', 'onnx', 'onnx_ir', 'torch'} & set(sys.modules))"
    environment = os.environ | {"HOME": str(home), "XDG_CACHE_HOME": str(home), "PATH": ""}
    assert run_python(code, cwd=tmp_path, env=environment).stdout == "(1, 9, 32) None\nset()\n"
    assert not list(home.rglob("*onnxmask*"))


@pytest.mark.parametrize("reason", FAULTS)
def test_function_bodies_run_without_the_library(reason, tmp_path, monkeypatch):
    library_path = Path(onnxmask_ops.__file__).with_name(Path(onnxmask_ops.get_library_path()).name)
    package = shutil.copytree(library_path.parent, tmp_path / "site/onnxmask_ops")
    FAULTS[reason](package / library_path.name)
    monkeypatch.setenv("PYTHONPATH", str(package.parent), prepend=os.pathsep)

    process = run_cli("convert", MODELS / "attention.onnx", "-o", "fast.onnx", "--target", "fast", cwd=tmp_path)
    assert process.returncode == 0
    assert "\npartly verified: only the function bodies ran" in process.stdout
    assert reason in process.stdout
    assert run_cli("verify", MODELS / "attention.onnx", "fast.onnx", cwd=tmp_path).returncode == 1

    process = run_python(RUN_FAST_MODEL, cwd=tmp_path)
    assert process.stdout.startswith("(1, 9, 32) onnxmask")
    assert reason in process.stderr
    assert "will run as their standard function bodies" in process.stderr
