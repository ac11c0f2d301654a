"""examples/host.c, built against conda-forge's onnxruntime-cpp, whose prefix is in ONNXRUNTIME_CPP."""

import os
import platform
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import onnxmask
import onnxmask_ops
from tests.custom_ops.library.support import read_profiled_operators
from tests.support import ROOT, run_model

pytestmark = [pytest.mark.skipif("ONNXRUNTIME_CPP" not in os.environ, reason="set ONNXRUNTIME_CPP")]
_ATTENTION = "onnxmask_PackedAttention"


def _build_unpadded_bert(directory):
    """Return an unpadded BERT and its inputs, with sequence lengths that cover each attention code path."""
    families = pytest.importorskip("models.families")
    source = families.export_model(
        families.Transformer.from_config("bert", "tokens", "eager"), directory / "bert.onnx", dynamo=False
    )
    mask = (np.arange(130) < np.array([[130], [2], [40]])).astype(np.int64)
    feeds = {"ids": np.random.default_rng(0).integers(3, families.VOCABULARY_SIZE, mask.shape), "mask": mask}
    return onnxmask.convert(source, "fast", verify=False, unpad=True), feeds


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    """Return a function that runs the host under an optional launcher, and compares its output with Python's.

    That function returns the operators that ran. The host is built in a directory from `tmp_path_factory`.
    """
    directory, prefix = tmp_path_factory.mktemp("host"), Path(os.environ["ONNXRUNTIME_CPP"])
    headers = next(prefix.glob("include/**/onnxruntime_c_api.h")).parent
    link_options = [f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lonnxruntime", "-pthread"]
    subprocess.run(
        ["cc", ROOT / "examples/host.c", f"-I{headers}", *link_options, "-o", directory / "host"], check=True
    )
    fast, feeds = _build_unpadded_bert(directory)
    fast.save(directory / "fast.onnx")
    arguments = [directory / "host", onnxmask_ops.get_library_path(), "fast.onnx", "4", "result"]
    for name, array in feeds.items():
        array.tofile(directory / name)
        arguments += ["x".join(map(str, array.shape)), name]
    expected = run_model(fast, feeds, kernels=True)[0]

    def compare(*launcher):
        process = subprocess.run([*launcher, *arguments], cwd=directory, capture_output=True, text=True)
        assert process.returncode == 0, process.stderr[-3000:]
        actual = np.fromfile(directory / "result", np.float32).reshape(expected.shape)
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)
        (profile,) = directory.glob("result_*.json")
        return read_profiled_operators(profile.replace(directory / "profile.json"))

    return compare


def test_multithreaded_host_matches_python(host):
    operators = host()
    assert _ATTENTION in operators
    assert "Softmax" not in operators


@pytest.mark.skipif(not shutil.which("valgrind"), reason="needs valgrind")
def test_nothing_leaks_on_a_processor_with_only_avx2(host, tmp_path):
    """Check for leaks under Valgrind, which has no AVX-512. onnxruntime itself leaks a few bytes at startup."""
    (tmp_path / "known").write_text("{\nstart\nMemcheck:Leak\n...\nfun:*CreateEnv*\n}\n")
    options = ["--leak-check=full", "--error-exitcode=9", f"--suppressions={tmp_path / 'known'}"]
    assert _ATTENTION in host("valgrind", *options)


@pytest.mark.skipif(platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs qemu-x86_64")
@pytest.mark.parametrize(("processor", "operator"), [("SandyBridge", "Softmax"), ("Haswell", _ATTENTION)])
def test_older_processors(host, processor, operator):
    assert operator in host("qemu-x86_64", "-cpu", processor)
