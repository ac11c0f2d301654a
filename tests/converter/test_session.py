"""InferenceSession is a drop-in replacement for onnxruntime's."""

import inspect
import warnings

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import helper, numpy_helper

import onnxmask
import onnxmask_ops
from onnxmask import pipeline
from onnxmask.options import TARGETS
from onnxmask.runtime import runner, session_options
from onnxmask.runtime.providers import startup
from onnxmask_ops import extensions
from tests.converter.model.test_load_save import MASK, save_weighted_model
from tests.support import parse_model

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
SELECT = parse_model("g (float[n] x, bool[n] m) => (float[n] y) <float seven = {7}> { y = Where(m, seven, x) }")
FEEDS = {"x": np.zeros(2, np.float32), "m": np.array([True, False])}
without_cuda = pytest.mark.skipif(CUDA in ort.get_available_providers(), reason="this onnxruntime has CUDA")


def run_first_output(session, feeds=FEEDS):
    return session.run(None, feeds)[0].tolist()


def assert_no_data_directory(options):
    with pytest.raises(RuntimeError):
        options.get_session_config_entry(runner.DATA_DIRECTORY_KEY)


def test_it_takes_onnxruntimes_arguments_and_converts():
    our_parameters, ort_parameters = (
        inspect.signature(item).parameters for item in (onnxmask.InferenceSession, ort.InferenceSession)
    )
    assert [name for name, item in our_parameters.items() if item.kind == item.POSITIONAL_OR_KEYWORD] == list(
        ort_parameters
    )[:4]
    unrelated = {"source", "provider", "verify", "inputs", "input_shapes", "seed", "tolerance"}
    assert inspect.signature(onnxmask.convert).parameters.keys() - unrelated <= our_parameters.keys()
    assert onnxmask.InferenceSession(SELECT, None, [CPU], [{}], skip="fast_where").report.after == {"Where": 1}
    with pytest.raises(TypeError, match="target='standard'"):
        onnxmask.InferenceSession(SELECT, None, None, "standard")
    with pytest.raises(onnxmask.UsageError, match="no rule"):
        onnxmask.InferenceSession(SELECT, skip=["nothing"])


@pytest.mark.parametrize("node", ["Trilu", "Squeeze"])
@pytest.mark.parametrize("other_output", ["z = Identity(x)", "z = Compress <axis = 1> (x, m)"])
def test_declined_pad_to_raises_and_names_the_node(node, other_output):
    model = parse_model(f"""g (float[6, 6] x, bool[6] m) => (float[?, 6] y, float[6, ?] z) {{
        rows = Compress <axis = 0> (x, m)  y = {node}(rows)  {other_output} }}""")
    with pytest.raises(onnxmask.ModelError, match=rf"pad_to=2 .* stops at node 'y' \({node}\)"):
        onnxmask.InferenceSession(model, pad_to=2)


def test_pad_to_without_a_selection_warns_of_a_dynamic_output():
    model = parse_model(
        "g (float[6] x, int64[1] end) => (float[?] y) <int64[1] start = {0}> { y = Slice(x, start, end) }"
    )
    with pytest.warns(UserWarning, match="pad_to=2 padded nothing, so output 'y'"):
        onnxmask.InferenceSession(model, pad_to=2)
    with warnings.catch_warnings(action="error"):
        onnxmask.InferenceSession(parse_model("g (float[6] x) => (float[6] y) { y = Neg(x) }"), pad_to=2)


def test_pad_to_pads_the_output():
    model = parse_model("g (float[n] x, bool[n] m) => (float[?] y) { y = Compress(x, m) }")
    assert run_first_output(onnxmask.InferenceSession(model, pad_to=3), FEEDS | {"x": np.float32([4, 5])}) == [4, 0, 0]


def test_shared_options_keep_their_settings_and_gain_no_data_directory(tmp_path):
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "saved.onnx"), 3
    for value in (1, 2):
        session = onnxmask.InferenceSession(save_weighted_model(tmp_path / str(value) / "m.onnx", value), options)
        assert run_first_output(session, {"m": MASK}) == (MASK * value).tolist()
        assert session.end_profiling()
        assert_no_data_directory(options)
        assert_no_data_directory(session.get_session_options())
        session.set_providers([CPU])
        assert run_first_output(session, {"m": MASK}) == (MASK * value).tolist()
    assert (options.enable_profiling, options.log_severity_level) == (True, 3)
    assert onnx.load(tmp_path / "saved.onnx", load_external_data=False).graph.output[0].name == "y"


@pytest.mark.skipif(not extensions.find_library(), reason="needs onnxruntime-extensions")
def test_the_callers_own_operators_run_beside_external_weights(tmp_path):
    model = onnx.load(path := save_weighted_model(tmp_path / "m.onnx"), load_external_data=False)
    model.graph.node.append(helper.make_node("Cast", ["y"], ["f"], to=1))
    model.graph.node.append(helper.make_node("NegPos", ["f"], ["neg", "pos"], domain="ai.onnx.contrib"))
    model.graph.output.insert(0, helper.make_tensor_value_info("pos", 1, None))
    model.opset_import.append(helper.make_opsetid("ai.onnx.contrib", 1))
    path.write_bytes(model.SerializeToString())
    onnxmask_ops.register(options := ort.SessionOptions())
    session = onnxmask.InferenceSession(path, options, target="standard")
    assert (run_first_output(session, {"m": MASK}), session.report.notes) == ((MASK * 7).tolist(), [])
    assert_no_data_directory(options)


def test_the_callers_data_directory_is_used(tmp_path):
    options = ort.SessionOptions()
    options.add_session_config_entry(runner.DATA_DIRECTORY_KEY, str(tmp_path))
    session = onnxmask.InferenceSession(save_weighted_model(tmp_path / "m.onnx", 3).read_bytes(), options)
    assert run_first_output(session, {"m": MASK}) == (MASK * 3).tolist()
    assert options.get_session_config_entry(runner.DATA_DIRECTORY_KEY) == str(tmp_path)


@pytest.mark.parametrize("size", [1, 100])
@pytest.mark.parametrize("target", TARGETS)
def test_an_initializer_in_the_options_is_used(size, target):
    model = parse_model(
        "g (int16[n] x, bool[n] m) => (int16[n] y) { d = Shape(x)  e = Expand(w, d)  y = Where(m, e, x) }"
    )
    model.graph.initializer.append(numpy_helper.from_array(np.ones(size, np.int16), "w"))
    options, override = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(np.full(size, 7, np.int16))
    options.add_initializer("w", override)
    session = onnxmask.InferenceSession(model, options, target=target)
    assert run_first_output(session, {"x": np.zeros(100, np.int16), "m": np.ones(100, bool)}) == [7] * 100
    assert [value.name for value in session.get_inputs()] == ["x", "m"]


def test_other_initializers_stay_constant():
    options, override = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(np.float32([1]))
    options.add_initializer("another", override)
    session = onnxmask.InferenceSession(SELECT, options)
    assert session.report.applied == onnxmask.InferenceSession(SELECT).report.applied
    assert not session.get_overridable_initializers()


def test_external_initializers_in_the_options_are_used(tmp_path):
    options, override = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(np.full(3000, 9, np.int16))
    options.add_external_initializers(["w"], [override])
    assert (
        run_first_output(onnxmask.InferenceSession(save_weighted_model(tmp_path / "m.onnx"), options), {"m": MASK})
        == (MASK * 9).tolist()
    )
    assert session_options.get_data_directory(options) is None


@without_cuda
@pytest.mark.parametrize("providers", [None, [], [CPU], ort.get_available_providers()])
def test_the_cpu_gets_the_kernels(providers):
    with warnings.catch_warnings(action="error"):
        assert onnxmask.InferenceSession(SELECT, providers=providers).report.target == "fast"


@without_cuda
@pytest.mark.parametrize("arguments", [([CUDA, CPU], [{"device_id": 0}, {}]), ([(CUDA, {"device_id": 0}), CPU],)])
def test_cuda_and_then_the_cpu_falls_back_with_a_warning(arguments):
    with pytest.warns(UserWarning, match=CUDA):
        session = onnxmask.InferenceSession(SELECT, None, *arguments)
    assert (session.report.provider, session.report.target, run_first_output(session)) == ("cpu", "fast", [7, 0])


@pytest.mark.parametrize(
    ("started_provider", "config"), [(CUDA, ("cuda", "fast")), ("CoreMLExecutionProvider", ("cpu", "standard"))]
)
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_another_provider_gets_standard_operators(started_provider, config, monkeypatch):
    monkeypatch.setattr(startup, "probe_providers", lambda *_: [started_provider, CPU])
    report = onnxmask.InferenceSession(SELECT, providers=[started_provider, CPU]).report
    assert ((report.provider, report.target), report.after) == (config, {"Where": 1})


def save_ort_file(path):
    options = ort.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(path / "m.ort"), 3
    ort.InferenceSession(SELECT.SerializeToString(), options)
    return path / "m.ort"


def make_sparse_model(_):
    model = parse_model("g (float[2] x, bool[2] m) => (float[2] y) { y = Where(m, w, x) }")
    values, indices = numpy_helper.from_array(np.float32([7]), "w"), numpy_helper.from_array(np.int64([0]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [2]))
    return model


@pytest.mark.parametrize(
    ("make_source", "reason"),
    [
        (save_ort_file, ".ort format"),
        (lambda path: save_ort_file(path).read_bytes(), ".ort"),
        (make_sparse_model, "sparse"),
    ],
)
def test_a_model_that_cannot_be_converted_runs_unchanged(make_source, reason, tmp_path):
    session = onnxmask.InferenceSession(make_source(tmp_path))
    assert run_first_output(session) == [7, 0]
    assert "runs as it is" in str(session.report)
    assert reason in session.report.notes[0]
    with pytest.raises(onnxmask.FileError, match=reason):
        onnxmask.InferenceSession(make_source(tmp_path), pad_to=4)


def test_a_conversion_that_does_not_load_falls_back_to_the_source(monkeypatch):
    convert, broken = pipeline.convert, parse_model("g (float[n] x) => (float[n] y) { y = Nope(x) }")
    monkeypatch.setattr(pipeline, "convert", lambda _, options: convert(onnxmask.session.load_model(broken), options))
    session = onnxmask.InferenceSession(SELECT)
    assert (run_first_output(session), "has no Nope" in session.report.notes[0]) == ([7, 0], True)


def test_a_model_that_onnxruntime_also_rejects_raises_our_error(tmp_path):
    with pytest.raises(onnxmask.FileError, match="No such file"):
        onnxmask.InferenceSession(tmp_path / "missing.onnx")
    with pytest.raises(onnxmask.ModelError, match=r"\(MatMul\): incompatible dimensions|: incompatible dimensions"):
        onnxmask.InferenceSession(parse_model("g (float[2,3] x) => (float[2,3] y) { y = MatMul(x, x) }"))


def test_without_kernels_it_runs_the_standard_form_and_says_so(monkeypatch):
    fast = onnxmask.convert(SELECT, "fast", verify=False).model
    monkeypatch.setattr(onnxmask_ops, "why_no_kernels", lambda: "there is no symbol")
    for model in (SELECT, fast):
        with pytest.warns(UserWarning, match="no symbol, so the session runs the standard form"):
            session = onnxmask.InferenceSession(model)
        assert (run_first_output(session), session.report.target, len(session.report.notes)) == ([7, 0], "standard", 1)


@without_cuda
def test_both_builds_of_onnxruntime_are_named(tmp_path, monkeypatch):
    (tmp_path / "onnxruntime_gpu-1.0.dist-info").mkdir()
    (tmp_path / "onnxruntime_gpu-1.0.dist-info" / "METADATA").write_text("Name: onnxruntime-gpu\nVersion: 1.0\n")
    assert startup.describe_package_conflict() is None
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(startup, "describe_package_conflict", startup.describe_package_conflict.__wrapped__)
    repair = "both installed.*pip uninstall -y onnxruntime onnxruntime-gpu"
    with pytest.raises(onnxmask.UsageError, match=repair):
        onnxmask.InferenceSession(SELECT, providers=[CUDA])
    with pytest.warns(UserWarning, match=repair):
        onnxmask.InferenceSession(SELECT, providers=ort.get_available_providers())
