"""The library in a host: here, Python with only onnxruntime."""

import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime as ort
import pytest

import onnxmask
import onnxmask_ops
from tests.custom_ops.library.support import read_profiled_operators
from tests.support import MODELS, parse_model, run_python

NONZERO = parse_model("g (int64[n] x) => (int64[?, ?] y) { y = ours.NonZero(x) }").SerializeToString()
X = {"x": np.array([0, 4])}


@pytest.fixture
def library():
    """Return the path of the kernel library."""
    return onnxmask_ops.get_library_path()


def create_options(*libraries):
    """Return session options with `libraries` registered."""
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    for path in libraries:
        options.register_custom_ops_library(path)
    return options


@pytest.mark.skipif(not shutil.which("readelf"), reason="needs binutils")
def test_library_needs_only_libc_and_exports_two_functions(library):
    def run_tool(*arguments):
        return subprocess.run([*arguments, library], capture_output=True, text=True, check=True).stdout

    assert re.findall(r"NEEDED.*\[(\w+)", run_tool("readelf", "--dynamic")) == ["libc"]
    assert run_tool("nm", "--dynamic", "--defined-only", "--format=just-symbols").split() == [
        "OnnxmaskGetInstructionSet",
        "RegisterCustomOps",
    ]
    assert "TEXTREL" not in run_tool("readelf", "--dynamic")


def test_concurrent_registration(library):
    def run_session(_):
        return ort.InferenceSession(NONZERO, create_options(library)).run(None, X)[0].tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run_session, range(40))) == [[[1]]] * 40


def test_saved_model_runs_on_its_kernels(library, tmp_path):
    fast = onnxmask.convert(MODELS / "attention.onnx", "fast", verify=False)
    assert "onnxmask_MaskedAttention" in fast.report.after
    fast.save(tmp_path / "fast.onnx")
    options = create_options(library)
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = ort.InferenceSession(tmp_path / "fast.onnx", options)
    session.run(None, {"x": np.ones((1, 9, 32), np.float32)})
    assert "onnxmask_MaskedAttention" in read_profiled_operators(session.end_profiling())


def test_bad_shapes_are_errors(library):
    model = parse_model("g (bool[a] m, float[b] x) => (float[?] y) { y = ours.Where(m, x, x) }")
    session = ort.InferenceSession(model.SerializeToString(), create_options(library))
    with pytest.raises(Exception, match="axis -1 has sizes 3 and 2"):
        session.run(None, {"m": np.ones(3, bool), "x": np.ones(2, np.float32)})


def test_repeated_registration_does_not_grow_memory(library):
    code = """
import sys, onnxruntime as ort
def measure_growth():
    get_resident_bytes = lambda: int(open("/proc/self/statm").read().split()[1]) * 4096
    before = get_resident_bytes()
    for _ in range(1000):
        ort.SessionOptions().register_custom_ops_library(sys.argv[1])
    return get_resident_bytes() - before
print(min(measure_growth() for _ in range(3)))
"""
    assert int(run_python(code, library).stdout) < 100_000
