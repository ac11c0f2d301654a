"""Tests of the files that `--inputs` reads and `run -o` writes."""

import json
import re

import numpy as np
import onnx
import pytest

import onnxmask
from onnxmask.model.loading import load_model
from onnxmask.model.output_files import save_arrays
from onnxmask.verification.inputs.user_inputs import read_inputs
from tests.support import parse_model, run_cli

NEGATE = parse_model("g (float[n] x) => (float[n] y) { y = Neg(x) }")
SUBTRACT = parse_model("g (float[n] x, float[n] z) => (float[n] y, float[n] w) { y = Sub(x, z)  w = Neg(x) }")
X, Z = np.float32([1, 2]), np.float32([5, 7])


def read_lists(model, path):
    return {name: np.asarray(data).tolist() for name, data in read_inputs(load_model(model), path).items()}


def write_test_data(directory, arrays, names):
    for index, (array, name) in enumerate(zip(arrays, names, strict=True)):
        onnx.save_tensor(onnx.numpy_helper.from_array(array, name), directory / f"input_{index}.pb")
    onnx.save_tensor(onnx.numpy_helper.from_array(arrays[0], "y"), directory / "output_0.pb")


def test_extra_arrays_are_ignored_and_never_unpickled(tmp_path):
    np.savez(tmp_path / "in.npz", x=X, z=Z, labels=np.array([{}]))
    with pytest.warns(UserWarning, match=r"ignoring \['labels'\]"):
        assert read_lists(SUBTRACT, tmp_path / "in.npz") == {"x": [1, 2], "z": [5, 7]}


@pytest.mark.parametrize("name", ["in.npy", "in.npz", "in.pb", "in.json"])
def test_unnamed_array_feeds_the_only_input(name, tmp_path):
    np.save(tmp_path / "in.npy", X.astype(">f8"))
    np.savez(tmp_path / "in.npz", X)
    onnx.save_tensor(onnx.numpy_helper.from_array(X), tmp_path / "in.pb")
    (tmp_path / "in.json").write_text("[1, 2]")
    assert read_lists(NEGATE, tmp_path / name) == {"x": [1, 2]}
    with pytest.raises(onnxmask.UsageError, match=r"\['x', 'z'\]"):
        read_lists(SUBTRACT, tmp_path / name)


@pytest.mark.parametrize(("arrays", "names"), [((X, Z), ("", "")), ((X, Z), ("a", "b")), ((Z, X), ("z", "x"))])
def test_test_data_set_by_index_or_name(arrays, names, tmp_path):
    write_test_data(tmp_path, arrays, names)
    assert read_lists(SUBTRACT, tmp_path) == {"x": [1, 2], "z": [5, 7]}


def test_test_data_set_is_in_numeric_order(tmp_path):
    names = [f"x{index}" for index in range(12)]
    model = parse_model(
        f"g ({', '.join(f'float {name}' for name in names)}) => (float y) {{ y = Sum({', '.join(names)}) }}"
    )
    write_test_data(tmp_path, np.arange(12, dtype=np.float32), [""] * 12)
    assert read_lists(model, tmp_path) == dict(zip(names, range(12), strict=True))


def test_test_data_set_with_a_sequence(tmp_path):
    (tmp_path / "input_0.pb").write_bytes(onnx.numpy_helper.from_list([X, Z], "x").SerializeToString())
    model = parse_model("g (seq(float[2]) x) => (int64 y) { y = SequenceLength(x) }")
    assert read_lists(model, tmp_path) == {"x": [[1, 2], [5, 7]]}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("notes.txt", b"", "has no input_0.pb"),
        ("input_1.pb", b"", "holds ['input_1.pb']"),
        ("input_0.pb", b"", "not a serialized TensorProto"),
        ("input_0.pb", b"\xff\xff", "input_0.pb"),
        ("in.npy", b"1,2", "not an .npz or .npy file"),
        ("in.npy", b"\x93NUMPY\x01\x00\x04\x00{'a'", "cannot read"),
        ("in.json", b"[1, 2", "line 1"),
        ("in.json", b"[1, null]", "null"),
        ("in.json", b'{"x": [[1], [2, 3]]}', "not a rectangular array"),
        ("in.json", b'{"y": [1]}', "has no input 'y'"),
    ],
)
def test_bad_inputs_name_the_cause(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(onnxmask.OnnxmaskError, match=re.escape(message)):
        read_lists(NEGATE, tmp_path / name if name.startswith("in.") else tmp_path)


@pytest.mark.parametrize("name", ["in.npy", "in.npz"])
def test_object_array_is_rejected_as_pickled(name, tmp_path):
    np.save(tmp_path / "in.npy", np.array([{}]))
    np.savez(tmp_path / "in.npz", x=np.array([{}]))
    with pytest.raises(onnxmask.FileError, match="holds pickled objects"):
        read_lists(NEGATE, tmp_path / name)


def test_input_named_pickle_keeps_its_error_message(tmp_path):
    (tmp_path / "in.json").write_text("[null]")
    with pytest.raises(onnxmask.FileError, match="'pickle' holds null"):
        read_lists(parse_model("g (float[n] pickle) => (float[n] y) { y = Neg(pickle) }"), tmp_path / "in.json")


@pytest.mark.parametrize("suffix", [".npz", ".npy", ".pb", ".json", ".JSON", ""])
def test_saved_arrays_are_read_back(suffix, tmp_path):
    x = np.float32([0.1, np.nan, np.inf, -np.inf])
    save_arrays(tmp_path / f"out{suffix}", {"x": x})
    np.testing.assert_array_equal(read_inputs(load_model(NEGATE), tmp_path / f"out{suffix}")["x"], x, strict=True)


def test_json_is_standard_for_every_kind_of_output(tmp_path):
    outputs = {"scalar": np.array(np.nan), "text": np.array(["ü"], object), "sequence": [X], "maps": [{3: 0.5}]}
    save_arrays(tmp_path / "out.json", outputs)
    expected = {"scalar": "NaN", "text": ["ü"], "sequence": [[1, 2]], "maps": [{"3": 0.5}]}
    assert json.loads((tmp_path / "out.json").read_text()) == expected


@pytest.mark.parametrize(
    ("output", "message"),
    [("out.json", ""), ("out.npy", "holds one tensor"), ("out.csv", "must end in"), ("input_0.pb", "holds the inputs")],
)
def test_run_reads_a_directory_and_writes_the_format_named(output, message, tmp_path):
    onnx.save(SUBTRACT, tmp_path / "m.onnx")
    write_test_data(tmp_path, (X, Z), ("", ""))
    process = run_cli("run", "m.onnx", "--inputs", ".", "-o", output, "--target", "standard", cwd=tmp_path)
    assert (process.returncode, message in process.stderr) == (2 if message else 0, True)
    if not message:
        assert json.loads((tmp_path / output).read_text()) == {"y": [-4, -5], "w": [-1, -2]}
