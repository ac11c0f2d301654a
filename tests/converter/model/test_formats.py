"""Tests of text formats, map types, and protected output paths."""

import os
import sys

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import helper

import onnxmask
from tests.converter.model.test_load_save import MASK, assert_weights_intact, read_all_files, save_weighted_model
from tests.support import parse_model, run_cli, run_python

TEXT_SUFFIXES = [".onnxtxt", ".json", ".textproto"]
pytestmark = pytest.mark.filterwarnings("ignore:The onnxtxt format")


@pytest.mark.parametrize("suffix", TEXT_SUFFIXES)
def test_text_format_round_trips(suffix, tmp_path):
    onnxmask.convert(save_weighted_model(tmp_path / "in" / "m.onnx"), "fast", verify=False).save(
        path := tmp_path / f"m{suffix}"
    )
    assert path.read_bytes().isascii()
    assert onnx.load(path).graph.output[0].name == "y"
    assert_weights_intact(path)


@pytest.mark.parametrize("suffix", TEXT_SUFFIXES)
@pytest.mark.parametrize("content", [b"{ not a model", b"\xff\xfe", b'{"hidden_size": 384}', b"[]", b"5"])
def test_invalid_text_produces_a_one_line_error(suffix, content, tmp_path):
    (path := tmp_path / f"m{suffix}").write_bytes(content)
    with pytest.raises(onnxmask.FileError, match=r"^cannot read [^\n]*$"):
        onnxmask.check(path)


def make_model_with_maps():
    """Build a model with a map input and a ZipMap output, like a scikit-learn export."""
    model = parse_model("g (bool[1,2] m) => (bool[1,2] y) { y = Where(m, m, m) }")
    floats = helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, None)
    by_label = helper.make_map_type_proto(onnx.TensorProto.INT64, floats)
    model.graph.input.append(helper.make_value_info("features", by_label))
    model.graph.output.append(helper.make_value_info("scores", helper.make_sequence_type_proto(by_label)))
    model.graph.node.extend(
        [
            helper.make_node("DictVectorizer", ["features"], ["x"], domain="ai.onnx.ml", int64_vocabulary=[1, 2]),
            helper.make_node("ZipMap", ["x"], ["scores"], domain="ai.onnx.ml", classlabels_int64s=[3, 4]),
        ]
    )
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
    return model


def test_maps_pass_through(tmp_path):
    source, feeds = make_model_with_maps(), {"m": np.ones((1, 2), bool), "features": {2: 0.5}}
    result = onnxmask.convert(source)
    result.save(tmp_path / "m.onnx")
    saved = onnx.load(tmp_path / "m.onnx").graph
    assert (saved.input, saved.output, result.report.problems) == (source.graph.input, source.graph.output, [])
    for session in (ort.InferenceSession(tmp_path / "m.onnx"), onnxmask.InferenceSession(source, target="standard")):
        assert session.run(["scores"], feeds) == [[{3: 0, 4: 0.5}]]


def test_run_saves_a_map_as_keys_and_values(tmp_path):
    model = make_model_with_maps()
    del model.graph.node[1]
    model.graph.input[1].CopyFrom(helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [1, 2]))
    onnx.save(model, tmp_path / "m.onnx")
    np.savez(tmp_path / "in.npz", m=[[True, False]], x=[[0.25, 0.75]])
    process = run_cli("run", "m.onnx", "--inputs", "in.npz", "-o", "out.npz", "--target", "standard", cwd=tmp_path)
    assert process.returncode == 0
    outputs = dict(np.load(tmp_path / "out.npz"))
    assert (outputs["scores.0.keys"].tolist(), outputs["scores.0.values"].tolist()) == ([3, 4], [0.25, 0.75])


@pytest.mark.parametrize(
    ("command", "output", "reason"),
    [
        ("run", "weights.bin", "the model's weights"),
        ("run", "link", "the model's weights"),
        ("run", "m.onnx", "the model"),
        ("run", "in.npz", "the inputs"),
        ("convert", "../directory/in.npz", "the inputs"),
        ("convert", "a" * 300, "too long"),
    ],
)
def test_output_may_not_overwrite_an_input_file(command, output, reason, tmp_path):
    directory = save_weighted_model(tmp_path / "directory" / "m.onnx").parent
    (directory / "link").symlink_to("weights.bin")
    np.savez(directory / "in.npz", m=MASK)
    before = read_all_files(directory)
    process = run_cli(command, "m.onnx", "--inputs", "in.npz", "-o", output, cwd=directory)
    assert (process.returncode, process.stderr.count("\n"), read_all_files(directory)) == (2, 1, before)
    assert process.stderr.endswith(f"{reason}\n")


def test_source_data_file_is_protected_even_if_unused(tmp_path):
    result = onnxmask.convert(save_weighted_model(tmp_path / "m.onnx"), verify=False)
    result.model.graph.initializers.clear()
    with pytest.raises(onnxmask.FileError, match="holds the model's weights"):
        result.save(tmp_path / "weights.bin")


def test_replaying_a_mismatch_does_not_overwrite_its_inputs(tmp_path):
    for name in ("Neg", "Abs"):
        onnx.save(parse_model(f"g (float[n] x) => (float[n] y) {{ y = {name}(x) }}"), tmp_path / name)
    np.savez(tmp_path / "Abs.mismatch.npz", x=[0.1])
    before = read_all_files(tmp_path)
    assert run_cli("verify", "Neg", "Abs", "--inputs", "Abs.mismatch.npz", cwd=tmp_path).returncode == 1
    assert read_all_files(tmp_path) == before


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.parametrize("options", [[], ["--json"]])
def test_full_disk_on_stdout_produces_a_one_line_error(options):
    redirect = "import os; os.dup2(os.open('/dev/full', os.O_WRONLY), 1)"
    process = run_python(f"{redirect}; from onnxmask.cli import main; main()", "rules", *options)
    assert (process.returncode, process.stderr) == (2, "error: No space left on device\n")


def test_deleted_working_directory_raises_file_error(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.rmdir(tmp_path)
    with pytest.raises(onnxmask.FileError, match="No such file"):
        onnxmask.check("m.onnx")
