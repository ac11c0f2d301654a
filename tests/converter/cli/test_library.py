import json
from pathlib import Path

import onnx
import pytest

import onnxmask_ops
from tests.support import MODELS, parse_model, run_cli

NESTED = """g (bool c, bool[2] m, uint8[2] x) => (uint8[2] y) {
    y = If(c) <then_branch = t () => (uint8[2] r) { r = ours.Where_2(m, x, x) },
               else_branch = e () => (uint8[2] s) { s = Identity(x) }> }"""


@pytest.fixture
def model_path(tmp_path):
    onnx.save(parse_model(NESTED), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def test_library_is_copied_without_a_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    process = run_cli("library", "-o", tmp_path / "lib.so")
    assert (process.returncode, process.stderr) == (0, "")
    assert (tmp_path / "lib.so").read_bytes() == Path(onnxmask_ops.get_library_path()).read_bytes()


def test_operators_of_fast_and_source_models_are_listed(model_path, tmp_path):
    process = run_cli("library", model_path, MODELS / "attention.onnx", "-o", tmp_path / "lib.so", "--json")
    fast_operators, source_operators = json.loads(process.stdout)["operators"].values()
    assert fast_operators == ["onnxmask_Where"]
    assert "onnxmask_MaskedAttention" in source_operators


def test_model_is_not_overwritten(model_path):
    expected = model_path.read_bytes()
    assert run_cli("library", model_path, "-o", model_path).returncode == 2
    assert model_path.read_bytes() == expected
