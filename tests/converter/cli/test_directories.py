"""Conversion of a model directory, and the exit status of --unpad."""

import json

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import onnxmask
from onnxmask.cli.parser import cli
from onnxmask.errors import FileError
from tests.converter.cli.test_cli import PADDED_ATTENTION
from tests.support import parse_model, run_model

NO_ATTENTION = "g (float[2] x) => (float[2] y) { y = Add(x, weight) }"


def build_plain_model():
    model = parse_model(NO_ATTENTION)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([1, 2]), "weight"))
    return model


def run_convert(source, output, *arguments):
    """Convert `source` to `output` with `arguments`, and return the exit status and the JSON."""
    command = ["convert", str(source), "-o", str(output), "--json", *arguments]
    result = CliRunner().invoke(cli, command, standalone_mode=False, catch_exceptions=False)
    return result.return_value, json.loads(result.stdout)


def read_files(directory):
    return {
        path.relative_to(directory).as_posix(): path.read_bytes() for path in directory.rglob("*") if path.is_file()
    }


@pytest.fixture
def snapshot(tmp_path):
    """Create a Hugging Face cache snapshot, whose files link into a directory of blobs."""
    source = tmp_path / "snapshot"
    (source / "onnx").mkdir(parents=True)
    (tmp_path / "blobs").mkdir()
    (source / "config.json").write_text("{}")
    onnx.save(parse_model(PADDED_ATTENTION), source / "text.onnx")
    onnx.save(
        build_plain_model(),
        source / "onnx/plain.onnx",
        save_as_external_data=True,
        location="plain.onnx_data",
        size_threshold=0,
    )
    for index, name in enumerate(read_files(source)):
        blob = (source / name).rename(tmp_path / "blobs" / str(index))
        (source / name).symlink_to(blob)
    return source


@pytest.mark.parametrize("output_name", ["new/output", "snapshot/output", "snapshot"])
def test_directory_is_converted(snapshot, tmp_path, output_name):
    blobs, output = read_files(tmp_path / "blobs"), tmp_path / output_name
    status, data = run_convert(snapshot, output, "--unpad")
    assert status == 0
    assert {name: "unpad" in report["applied"] for name, report in data["models"].items()} == {
        "text.onnx": True,
        "onnx/plain.onnx": False,
    }
    assert data["copied"] == ([] if output == snapshot else ["config.json"])
    assert (output / "config.json").read_text() == "{}"
    assert run_model(output / "onnx/plain.onnx", {"x": np.float32([1, 1])})[0].tolist() == [2, 3]
    assert read_files(tmp_path / "blobs") == blobs


def test_failed_file_is_copied_and_existing_files_are_kept(snapshot, tmp_path):
    output = tmp_path / "output"
    output.mkdir()
    (output / "notes.txt").write_text("notes")
    (snapshot / "broken.onnx").write_text("not a model")
    (snapshot / "onnx/cycle").symlink_to(snapshot)
    for is_copied in (True, False):
        status, data = run_convert(snapshot, output, "--no-verify")
        assert (status, data["models"]["broken.onnx"]["copied"]) == (2, is_copied)
        assert sorted(read_files(output)) == [
            "broken.onnx",
            "config.json",
            "notes.txt",
            "onnx/plain.onnx",
            "onnx/plain.onnx.data",
            "text.onnx",
        ]


@pytest.mark.parametrize(
    ("output_name", "message"),
    [
        (".", "contains the source"),
        ("snapshot/onnx", "not empty"),
        ("blobs/0", "must be a directory"),
        ("linked", "outside"),
    ],
)
def test_unsafe_output_is_rejected(snapshot, tmp_path, output_name, message):
    (tmp_path / "linked").mkdir()
    (tmp_path / "linked/onnx").symlink_to(snapshot / "onnx")
    files = read_files(tmp_path)
    with pytest.raises(FileError, match=message):
        run_convert(snapshot, tmp_path / output_name)
    assert read_files(tmp_path) == files


def test_unpadding_nothing_is_a_problem(snapshot, tmp_path):
    status, data = run_convert(snapshot / "onnx/plain.onnx", tmp_path / "output.onnx", "--unpad")
    assert (status, [problem["reason"] for problem in data["problems"]]) == (1, ["--unpad unpadded nothing"])
    assert run_convert(snapshot / "onnx", tmp_path / "output", "--unpad")[0] == 1
    assert run_convert(snapshot / "onnx", tmp_path / "output", "--unpad", "--skip", "unpad")[0] == 0
    with pytest.warns(UserWarning, match="unpadded nothing"):
        session = onnxmask.InferenceSession(build_plain_model(), unpad=True)
    assert session.run(None, {"x": np.float32([1, 1])})[0].tolist() == [2, 3]
