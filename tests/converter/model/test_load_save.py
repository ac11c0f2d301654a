"""Tests that saving never loses data, and that an invalid file produces a one-line error."""

import gc
import os
import pickle
import signal
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import helper, numpy_helper

import onnxmask
from onnxmask.model import saving
from tests.support import MODELS, parse_model, run_cli, run_python

requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="sets limits on a process")
MASK = np.arange(3000) % 2 == 0


def save_weighted_model(path, value=7, location="weights.bin"):
    """Save to `path` a model that needs conversion, with weights equal to `value` in the data file `location`."""
    model = parse_model(
        "g (bool[3000] m) => (int16[3000] y) { zero = Constant <value = int16 {0}> ()  y = Where(m, w, zero) }"
    )
    model.graph.initializer.append(numpy_helper.from_array(np.full(3000, value, np.int16), "w"))
    path.parent.mkdir(exist_ok=True, parents=True)
    onnx.save(model, path, save_as_external_data=True, location=location)
    return path


def assert_weights_intact(path, value=7):
    assert (
        onnxmask.InferenceSession(path, target="standard").run(None, {"m": MASK})[0].tolist() == (MASK * value).tolist()
    )


def read_all_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_weights_are_copied_to_a_directory_with_a_unicode_name(tmp_path):
    source, directory = save_weighted_model(tmp_path / "мои модели" / "a b.onnx"), tmp_path / "出力 [1]"
    directory.mkdir()
    assert run_cli("convert", source.name, "-o", directory / "ü.onnx", cwd=source.parent).returncode == 0
    source.with_name("weights.bin").unlink()
    assert sorted(path.name for path in directory.iterdir()) == ["ü.onnx", "ü.onnx.data"]
    assert numpy_helper.to_array(onnx.load(directory / "ü.onnx").graph.initializer[0]).tolist() == [7] * 3000


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_non_utf8_paths_are_supported(tmp_path):
    source, directory = save_weighted_model(tmp_path / "a.onnx"), tmp_path / os.fsdecode(b"caf\xe9")
    directory.mkdir()
    onnxmask.convert(source).save(output := directory / os.fsdecode(b"\xff.onnx"))
    assert_weights_intact(output)
    assert onnxmask.convert(output).report.verification.verified


def test_a_data_path_may_leave_the_directory_and_return(tmp_path):
    (tmp_path / "a").mkdir()
    save_with_data_location(source := tmp_path / "a" / "m.onnx", "../a/weights.bin")
    for path in (tmp_path / "out.onnx", source):
        onnxmask.convert(source).save(path)
        assert_weights_intact(path)


def test_saving_in_place_does_not_modify_the_data_file(tmp_path):
    first, second = save_weighted_model(tmp_path / "a.onnx", location="a.onnx.data"), tmp_path / "b.onnx"
    second.write_bytes(first.read_bytes())
    first.chmod(0o640)
    before = read_all_files(tmp_path)
    onnxmask.convert(first).save(first)
    assert [path for path, data in read_all_files(tmp_path).items() if data != before.get(path)] == [first]
    assert first.stat().st_mode & 0o777 == 0o640
    assert_weights_intact(first)


def test_overwriting_a_model_keeps_a_shared_data_file(tmp_path):
    target, other_model = save_weighted_model(tmp_path / "a.onnx", 1, "a.onnx.data"), tmp_path / "b.onnx"
    other_model.write_bytes(target.read_bytes())
    result = onnxmask.convert(save_weighted_model(tmp_path / "other" / "c.onnx", 2))
    for _ in range(2):
        result.save(target)
    assert_weights_intact(target, 2)
    assert_weights_intact(other_model, 1)
    assert len(list(tmp_path.glob("*.data"))) == 2


def test_the_output_may_not_be_the_data_file(tmp_path):
    source = save_weighted_model(tmp_path / "a.onnx")
    with pytest.raises(onnxmask.FileError, match="holds the model's weights"):
        onnxmask.convert(source).save(tmp_path / "weights.bin")
    assert_weights_intact(source)


def test_hugging_face_cache_symlinks_are_supported(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "abc"
    save_weighted_model(blobs / "0123").with_name("weights.bin").rename(blobs / "4567")
    snapshot.mkdir(parents=True)
    for name, blob in (("model.onnx", "0123"), ("weights.bin", "4567")):
        (snapshot / name).symlink_to(f"../../blobs/{blob}")
    before, result = read_all_files(blobs), onnxmask.convert(snapshot / "model.onnx")
    assert result.report.verification.verified
    for path in (tmp_path / "out.onnx", snapshot / "model.onnx"):
        result.save(path)
        assert_weights_intact(path)
    assert read_all_files(blobs) == before


def test_hard_linked_data_file_is_accepted(tmp_path):
    source = save_weighted_model(tmp_path / "a.onnx")
    os.link(tmp_path / "weights.bin", tmp_path / "copy.bin")
    onnxmask.convert(source).save(tmp_path / "b.onnx")
    assert_weights_intact(tmp_path / "b.onnx")


def test_external_weights_of_an_ir_model_are_saved(tmp_path, monkeypatch):
    monkeypatch.chdir(save_weighted_model(tmp_path / "in" / "a.onnx").parent)
    onnxmask.convert(ir.load("a.onnx")).save(tmp_path / "b.onnx")
    assert_weights_intact(tmp_path / "b.onnx")


@requires_linux
def test_external_tensor_count_may_exceed_the_open_file_limit(tmp_path):
    body = "v1 = Where(m, w0, v0) " + " ".join(f"v{index + 1} = Add(w{index}, v{index})" for index in range(1, 300))
    model = parse_model(f"g (bool[2] m, int16[2] v0) => (int16[2] v300) {{ {body} }}")
    model.graph.initializer.extend(numpy_helper.from_array(np.ones(2, np.int16), f"w{index}") for index in range(300))
    onnx.save(model, tmp_path / "a.onnx", save_as_external_data=True, size_threshold=0)
    limit = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))"
    process = run_python(
        f"{limit}; from onnxmask.cli import main; main()", "convert", "a.onnx", "-o", "b.onnx", cwd=tmp_path
    )
    assert "\nverified" in process.stdout


def test_oversized_inline_weights_become_external(tmp_path, monkeypatch):
    result = onnxmask.convert(onnx.load(save_weighted_model(tmp_path / "in" / "a.onnx")))
    monkeypatch.setattr(saving, "MAX_INLINE_BYTES", 1000)
    result.save(tmp_path / "b.onnx")
    assert (tmp_path / "b.onnx.data").stat().st_size == 6000
    assert_weights_intact(tmp_path / "b.onnx")


@requires_linux
@pytest.mark.parametrize("max_file_size", [100, 6100])
def test_a_full_disk_changes_nothing(tmp_path, max_file_size):
    source, output = (
        save_weighted_model(tmp_path / "in" / "a.onnx", 2),
        save_weighted_model(tmp_path / "out.onnx", 1, "out.onnx.data"),
    )
    model = onnx.load(source, load_external_data=False)
    model.doc_string = "long" * 2000
    source.write_bytes(model.SerializeToString())
    before = read_all_files(tmp_path)
    limit = f"import resource, onnxmask.cli.commands; resource.setrlimit(resource.RLIMIT_FSIZE, {(max_file_size,) * 2})"
    process = run_python(f"{limit}; from onnxmask.cli import main; main()", "convert", source, "-o", output)
    assert (process.returncode, process.stderr.count("\n")) == (2, 1)
    assert read_all_files(tmp_path) == before


_KILL_DURING_SAVE_SCRIPT = """
import os, signal, sys, onnxmask
result, steps = onnxmask.convert(sys.argv[1], verify=False), iter(range(int(sys.argv[3])))
def kill_after_steps(event, arguments):
    is_file_operation = event in ("open", "os.rename", "os.remove", "os.chmod")
    if is_file_operation and sys.argv[4] in str(arguments[0]) and next(steps, None) is None:
        os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(kill_after_steps)
result.save(sys.argv[2])
"""


@requires_linux
def test_a_kill_at_any_step_leaves_the_old_output_or_the_new(tmp_path):
    source, output = (
        save_weighted_model(tmp_path / "in" / "a.onnx", 2),
        save_weighted_model(tmp_path / "out.onnx", 1, "out.onnx.data"),
    )
    old, step = output.read_bytes(), 0
    while run_python(_KILL_DURING_SAVE_SCRIPT, source, output, step, tmp_path).returncode == -signal.SIGKILL:
        assert_weights_intact(output, 1 if output.read_bytes() == old else 2)
        step += 1
    assert step > 4
    assert_weights_intact(output, 2)
    assert_weights_intact(source, 2)


@requires_linux
def test_a_model_over_2_gb_converts_in_little_memory(tmp_path):
    size = 2**31 + 2**20
    model = parse_model("g (int64[n] i, bool[n] m) => (bool[n] y) { r = Gather(w, i)  y = Where(m, r, m) }")
    weights = model.graph.initializer.add(
        name="w", data_type=onnx.TensorProto.BOOL, dims=[size], data_location=onnx.TensorProto.EXTERNAL
    )
    weights.external_data.add(key="location", value="w.bin")
    (tmp_path / "a.onnx").write_bytes(model.SerializeToString())
    with (tmp_path / "w.bin").open("wb") as file:
        file.seek(size - 1)
        file.write(b"\x01")
    peak = (
        "import atexit; atexit.register(lambda: print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0]))"
    )
    process = run_python(
        f"{peak}; from onnxmask.cli import main; main()",
        "convert",
        tmp_path / "a.onnx",
        "-o",
        tmp_path / "b.onnx",
        "--no-verify",
    )
    assert int(process.stdout.split()[-1]) < 300_000
    feeds = {"i": np.array([0, size - 1]), "m": np.array([True, True])}
    assert onnxmask.InferenceSession(tmp_path / "b.onnx").run(None, feeds)[0].tolist() == [False, True]
    (tmp_path / "b.onnx.data").unlink()


def save_with_data_location(path, location):
    model = onnx.load(save_weighted_model(path), load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location
    path.write_bytes(model.SerializeToString())


def save_with_escaping_symlink(path):
    save_weighted_model(path).with_name("weights.bin").rename(path.parent.parent / "secret")
    path.with_name("weights.bin").symlink_to("../secret")


def format_nested_ifs(depth):
    body = "y0 = Identity(x)"
    for level in range(1, depth + 1):
        else_branch = "else_branch = e () => (bool z) { z = Not(x) }"
        body = f"y{level} = If (x) <then_branch = t () => (bool y{level - 1}) {{ {body} }}, {else_branch}>"
    return f"g (bool x) => (bool y{depth}) {{ {body} }}"


def serialize_function_chain(last_index, make_body):
    """Serialize a model with functions f0 to f<last_index>. `make_body` returns the body of all but the last."""
    header = '<domain: "local", opset_import: ["" : 18, "local" : 1]>'
    functions = " ".join(
        f"{header} f{i} (x) => (y) {{ {make_body(i) if i < last_index else 'y = Neg(x)'} }}"
        for i in range(last_index + 1)
    )
    return parse_model("g (float x) => (float y) { y = local.f0(x) }", functions=functions).SerializeToString()


def serialize_deeply_nested_model():
    model = onnx.ModelProto(ir_version=10, opset_import=[helper.make_opsetid("", 18)])
    graph = model.graph
    for _ in range(31):
        graph = graph.node.add(op_type="If").attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
        graph.name = "g"
    return model.SerializeToString()


class MkdirOnUnpickle:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


ATTENTION = (MODELS / "attention.onnx").read_bytes()
BAD_FILES = {
    "No such file": lambda path: None,
    "contains no .onnx file": Path.mkdir,
    "it is empty": Path.touch,
    "truncated": lambda path: path.write_bytes(ATTENTION[: len(ATTENTION) // 2]),
    "lacks a graph": lambda path: path.write_bytes(ATTENTION[:2]),
    "not an ONNX model": lambda path: path.write_text("<!DOCTYPE html><html>Not found</html>"),
    "Git LFS pointer": lambda path: path.write_text(
        "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"
    ),
    "zip archive, such as a PyTorch checkpoint": lambda path: path.write_bytes(b"PK\x03\x04" + bytes(60)),
    "pickle, such as a PyTorch checkpoint": lambda path: path.write_bytes(pickle.dumps(MkdirOnUnpickle(), 2)),
    "weights are missing": lambda path: save_weighted_model(path).with_name("weights.bin").unlink(),
    "'weights.bin' is truncated": lambda path: (
        save_weighted_model(path).with_name("weights.bin").write_bytes(bytes(10))
    ),
    "'../secret' lies outside": lambda path: save_with_data_location(path, "../secret"),
    "lies outside the model's directory": lambda path: save_with_data_location(
        path, str(path.parent.parent / "secret")
    ),
    "'weights.bin' lies outside": save_with_escaping_symlink,
    "has a cycle": lambda path: onnx.save(parse_model("g (float x) => (float y) { a = Add(x, y)  y = Neg(a) }"), path),
    "'b', which nothing defines": lambda path: onnx.save(
        parse_model("g (float x) => (float y) { y = Add(x, b) }"), path
    ),
    "is not UTF-8": lambda path: path.write_bytes(ATTENTION.replace(b"Softmax", b"Softm\xffx")),
    "`sorted` must be 0 or 1": lambda path: onnx.save(
        parse_model("g (int64[n] x) => (int64[m] y) { y = Unique<sorted=2>(x) }"), path
    ),
    "recursive": lambda path: path.write_bytes(serialize_function_chain(2, lambda i: f"y = local.f{1 - i}(x)")),
    "functions nest more than 64": lambda path: path.write_bytes(
        serialize_function_chain(70, lambda i: f"y = local.f{i + 1}(x)")
    ),
    "more than 1,000,000 nodes": lambda path: path.write_bytes(
        serialize_function_chain(40, lambda i: f"t = local.f{i + 1}(x)  y = local.f{i + 1}(t)")
    ),
    "more than 30 deep": lambda path: path.write_bytes(serialize_deeply_nested_model()),
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_invalid_model_produces_a_one_line_error(message, tmp_path):
    (tmp_path / "in").mkdir()
    BAD_FILES[message](path := tmp_path / "in" / "model.onnx")
    process = run_cli("convert", path, "-o", tmp_path / "out.onnx", cwd=tmp_path)
    assert (process.returncode, process.stderr.count("\n"), process.stdout) == (2, 1, "")
    assert message in process.stderr
    assert not {"out.onnx", "unpickled"} & set(os.listdir(tmp_path))


def test_a_malformed_node_is_named():
    with pytest.raises(onnxmask.ModelError, match=r"node 'y'.*malformed"):
        onnxmask.convert(parse_model('g (int64[n, 2] x) => (int64[m, 2] y) { y = Unique<axis="a">(x) }'))


def test_a_malformed_node_is_not_padded():
    with pytest.raises(onnxmask.ModelError, match="malformed"):
        onnxmask.convert(
            parse_model("g (float[n] x, bool[n] c) => (float[m] y) { y = Compress<axis=0.5>(x, c) }"), pad_to=3
        )


def test_an_attribute_needs_a_type():
    model = parse_model("g (float[n] x) => (float[n] y) { y = Softmax<axis=0>(x) }")
    model.graph.node[0].attribute[0].ClearField("type")
    with pytest.raises(onnxmask.FileError, match="'axis' has no type"):
        onnxmask.convert(model)


@pytest.mark.parametrize("is_enabled", [False, True])
def test_garbage_collector_state_is_restored(is_enabled):
    (gc.enable if is_enabled else gc.disable)()
    try:
        onnxmask.convert(ATTENTION, verify=False)
        with pytest.raises(onnxmask.FileError):
            onnxmask.convert(b"")
        assert gc.isenabled() == is_enabled
    finally:
        gc.enable()


def test_a_string_is_not_a_condition():
    model = parse_model("g (string[n] c, int8[n] x) => (int8[n] y) { y = Where(c, x, x) }")
    assert onnxmask.convert(model).report.problems


def test_deep_nesting_within_the_limit_converts():
    assert onnxmask.convert(
        parse_model(format_nested_ifs(20).replace("Identity(x)", "Where(x, x, x)"))
    ).report.verification.verified


def test_model_bytes_with_external_data_are_rejected(tmp_path):
    with pytest.raises(onnxmask.FileError, match="give its path"):
        onnxmask.convert(save_weighted_model(tmp_path / "a.onnx").read_bytes())
