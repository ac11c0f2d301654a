"""Our operators with those of onnxruntime-extensions, which has no build for Python 3.14."""

import shutil

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import onnxmask
import onnxmask_ops
from onnxmask_ops import extensions
from tests.support import parse_model, run_cli, run_python

with_extensions = pytest.mark.skipif(not extensions.find_library(), reason="needs onnxruntime-extensions")
without_extensions = pytest.mark.skipif(bool(extensions.find_library()), reason="onnxruntime-extensions is installed")

NONZERO = parse_model("g (int64[n] x) => (int64[?, ?] y) { y = ours.NonZero(x) }").SerializeToString()
BOTH = parse_model("""g (int64[n] x) => (int64[?, ?] y, string[1] z) <string[1] text = {"a"}> {
    y = ours.NonZero(x)  z = ai.onnx.contrib.StringUpper(text) }""").SerializeToString()
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "c", "mask", "##s"]
RUN_IN_THREADS = """
import sys, numpy as np, onnxruntime as ort, onnxmask_ops
from concurrent.futures import ThreadPoolExecutor
def run_session(_):
    session = ort.InferenceSession("both.onnx", options)
    return str([output.tolist() for output in session.run(None, {"x": np.array([0, 4])})])
for _ in range(3):
    options = ort.SessionOptions()
    for step in sys.argv[1:]:
        if step == "register":
            onnxmask_ops.register(options)
        elif step == "session":
            run_session(None)
        else:
            options.register_custom_ops_library(step)
    print(*set(ThreadPoolExecutor(4).map(run_session, range(8))))
"""


def build_text_classifier():
    """Build an in-graph BERT tokenizer, followed by one attention layer under its mask."""
    model = parse_model("""g (string[1] text) => (float[1, 8] y)
        <int64[n] ids, int64[n] mask, int64[1] first = {0}, int64 zero = {0}, float low = {-1e9}> {
        ids, types, mask = ai.onnx.contrib.BertTokenizer(text)
        batch = Unsqueeze(ids, first)  x = Gather(table, batch)  keep = Cast<to = 9>(mask)
        keys = Transpose<perm = [0, 2, 1]>(x)  scores = MatMul(x, keys)  masked = Where(keep, scores, low)
        weights = Softmax(masked)  context = MatMul(weights, x)  y = Gather<axis = 1>(context, zero) }""")
    model.graph.node[0].attribute.append(onnx.helper.make_attribute("vocab_file", "\n".join(VOCABULARY)))
    table = np.random.default_rng(0).standard_normal((len(VOCABULARY), 8), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(table, "table"))
    return model


def create_options(*library_paths):
    """Return session options with `library_paths` registered."""
    options = ort.SessionOptions()
    for path in library_paths:
        options.register_custom_ops_library(path)
    return options


@with_extensions
@pytest.mark.parametrize(
    "order",
    [
        *("ours theirs", "theirs ours", "ours theirs ours", "ours copy theirs", "theirs copy ours"),
        *("register", "register theirs", "theirs register", "register session theirs", "ours register theirs"),
    ],
)
def test_libraries_register_in_any_order(order, tmp_path):
    ours = onnxmask_ops.get_library_path()
    paths = {"ours": ours, "theirs": extensions.find_library(), "copy": shutil.copy(ours, tmp_path)}
    (tmp_path / "both.onnx").write_bytes(BOTH)
    process = run_python(RUN_IN_THREADS, *(paths.get(step, step) for step in order.split()), cwd=tmp_path)
    assert (process.stdout, process.stderr) == ("[[[1]], ['A']]\n" * 3, ""), process.stderr


@with_extensions
def test_merging_domains_leaves_other_options_unchanged():
    ours, feeds = onnxmask_ops.get_library_path(), {"x": np.array([0, 4])}
    earlier_options = create_options(ours)
    session = ort.InferenceSession(BOTH, create_options(ours, extensions.find_library()))
    assert session.run(None, feeds)[1].tolist() == ["A"]
    for options in (earlier_options, create_options(ours), create_options(ours, ours)):
        assert ort.InferenceSession(NONZERO, options).run(None, feeds)[0].tolist() == [[1]]


@with_extensions
@pytest.mark.parametrize("target", ["standard", "fast"])
def test_model_with_a_tokenizer_works_through_each_interface(target):
    model, feeds = build_text_classifier(), {"text": np.array(["a masks b"], object)}
    source = ort.InferenceSession(model.SerializeToString(), create_options(extensions.find_library()))
    assert not [finding for finding in onnxmask.check(model, target=target) if finding.kind.startswith("fails")]
    result = onnxmask.convert(model, target)
    assert result.report.verification.runs
    assert not result.report.problems
    assert onnxmask.verify(model, result.model).runs
    for options in (None, create_options(extensions.find_library())):
        session = onnxmask.InferenceSession(model, options, target=target)
        np.testing.assert_allclose(session.run(None, feeds), source.run(None, feeds), atol=1e-6)
        assert bool(session.report.applied) == (target == "fast")


@without_extensions
def test_missing_package_is_named(tmp_path):
    onnx.save(build_text_classifier(), path := tmp_path / "model.onnx")
    with pytest.raises(onnxmask.ModelError, match="needs onnxruntime-extensions"):
        onnxmask.InferenceSession(path)
    for arguments in (["check"], ["convert", "-o", tmp_path / "out.onnx"], ["verify", path], ["run"]):
        process = run_cli(*arguments, path)
        assert "needs onnxruntime-extensions" in process.stdout + process.stderr, arguments
