"""Generated inputs cover the masks and thresholds, and any gap in coverage is reported."""

import numpy as np
import onnx
import pytest

import onnxmask
from onnxmask.model.loading import load_model
from onnxmask.verification.inputs import generation
from tests.support import MODELS, parse_model, run_python, to_proto


def assert_distinguished(text, correct, wrong):
    assert onnxmask.verify(parse_model(text % correct), parse_model(text % correct)).verified
    with pytest.raises(onnxmask.MismatchError):
        onnxmask.verify(parse_model(text % correct), parse_model(text % wrong))


@pytest.mark.parametrize(("dtype", "special"), [("int64", -100), ("int32", 50256), ("uint8", 255), ("float", 0.37)])
def test_inputs_hold_the_constants_that_the_model_compares_with(dtype, special):
    text = f"g ({dtype}[b, s] ids, float[b, s] x) => (float[b, s] y) <{dtype} c = {{{special}}}> {{ %s }}"
    assert_distinguished(text, "m = Equal(ids, c)  n = Neg(x)  y = Where(m, n, x)", "y = Identity(x)")


@pytest.mark.parametrize("dtype", ["float16", "float", "double", "int64"])
def test_inputs_equal_a_threshold(dtype):
    text = (
        f"g ({dtype}[n] x) => (bool[n] y) "
        "{ k = Constant <value = int64 {77}> ()  c = CastLike(k, x)  y = %s(x, c) }"
    )
    assert_distinguished(text, "Greater", "GreaterOrEqual")


def test_inputs_hold_the_constants_of_the_second_model_too():
    text = "g (int64[n] x) => (int64[n] y) <int64 c = {4242}, int64 zero = {0}> { %s }"
    assert_distinguished(text, "y = Identity(x)", "m = Equal(x, c)  y = Where(m, zero, x)")


@pytest.mark.parametrize(("test", "threshold"), [("Greater", 90000), ("Less", 1e-4)])
def test_values_are_scaled_until_a_threshold_after_arithmetic_is_crossed(test, threshold):
    text = f"""g (float[n, 16] x) => (float[?, 16] y) <float c = {{{threshold}}}, int64[1] last = {{1}}> {{
        size = ReduceSumSquare <keepdims = 0> (x, last)  m = {test}(size, c)  r = Compress <axis = 0> (x, m)  y = %s(r)
    }}"""
    assert_distinguished(text, "Identity", "Neg")


def test_score_filter_is_distinguished_from_its_negation():
    wrong = to_proto(MODELS / "score_filter.onnx")
    next(node for node in wrong.graph.node if "scores" in node.output).output[0] = "right"
    wrong.graph.node.append(onnx.helper.make_node("Neg", ["right"], ["scores"]))
    with pytest.raises(onnxmask.MismatchError, match="output 'scores'"):
        onnxmask.verify(MODELS / "score_filter.onnx", wrong)


def test_an_input_that_is_a_size_stays_small():
    model = parse_model("""g (int64[3] dims) => (float[?, ?, ?] y, bool[3] big) <int64 c = {1000000}> {
        y = ConstantOfShape(dims)  big = Greater(dims, c)
    }""")
    assert onnxmask.verify(model, model).rejected == 0


def test_an_empty_axis_is_tried():
    text = "g (float[a, b] x) => (float[?, ?] y) <int64[2] dims = {0, -1}> { y = %s }"
    assert_distinguished(text, "Identity(x)", "Reshape(x, dims)")


def test_masks_have_every_padding_pattern():
    model = load_model(
        parse_model("g (int64[b, s] attention_mask) => (int64[b, s] y) { y = Identity(attention_mask) }")
    )
    input_sets = [
        generation.load_or_generate_inputs(model, generation.VerificationConfig(None, {}), spec)
        for spec in generation.REGULAR_SPECS
    ]
    rows = {
        tuple(map(tuple, (row[:1], np.diff(row)[np.diff(row) != 0])))
        for feeds in input_sets
        for row in feeds["attention_mask"]
    }
    assert {((1,), (-1,)), ((0,), (1,)), ((0,), ()), ((1,), ())} < rows


@pytest.mark.parametrize(
    ("shape", "weights", "reshape"),
    [("b, samples", (2, 1, 400), "Unsqueeze(x, one)"), ("b, c, h, w", (2, 3, 40, 40), "Identity(x)")],
    ids=["audio", "image"],
)
def test_signals_are_longer_than_the_windows_that_slide_over_them(shape, weights, reshape):
    model = parse_model(
        f"g (float[{shape}] x) => (float[] y) <int64[1] one = {{1}}> {{ r = {reshape}  y = Conv(r, w) }}"
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(weights, np.float32), "w"))
    verification = onnxmask.convert(model).report.verification
    assert (verification.verified, verification.runs) == (True, len(generation.REGULAR_SPECS))


@pytest.mark.parametrize(
    "body", ["a = Abs(x)  n = Neg(a)  l = Sub(n, one)  y = Sqrt(l)", "m = Less(x, x)  y = Compress(x, m)"]
)
def test_an_output_that_is_all_nan_or_empty_is_only_partly_verified(body):
    model = parse_model(f"g (float[n] x) => (float[?] y, float[n] z) <float one = {{1}}> {{ {body}  z = Neg(x) }}")
    verification = onnxmask.verify(model, model)
    assert (verification.verified, verification.missed) == (False, ("output 'y' was always empty or all NaN",))
    assert str(verification).startswith("partly verified: output 'y'")


def test_source_that_accepts_one_input_set_is_only_partly_verified():
    model = parse_model("""g (float[a, b] x) => (float[2, 5] y) <int64[2] dims = {2, 5}> { y = Reshape(x, dims) }""")
    verification = onnxmask.verify(model, model)
    assert (verification.verified, verification.runs) == (False, 1)
    assert f"rejected {verification.rejected} input sets (node 'y' (Reshape): shape [3,7] cannot" in verification.detail


def test_no_empty_axis_reaches_a_unique_that_would_crash():
    code = """import onnxmask; from onnxmask.rules import RULES; from tests.support import parse_model
model = parse_model("g (int64[a, b] x) => (int64[?, ?] y) { y = Unique <axis = 0> (x) }")
assert onnxmask.verify(model, model).verified
assert onnxmask.convert(model, skip=list(RULES)).report.verification.verified"""
    assert run_python(code).returncode == 0


def test_values_are_scaled_for_a_threshold_that_only_the_second_model_has():
    text = "g (float[n, 16] x) => (float[n, 16] y) <float c = {9000}, int64[1] last = {1}> { %s }"
    wrong = "s = ReduceSumSquare(x, last)  m = Greater(s, c)  y = Where(m, c, x)"
    assert_distinguished(text, "y = Identity(x)", wrong)


def test_an_empty_input_that_only_the_optimizer_fails_on_is_noted():
    text = """g (float[a, b, 4] x) => (float[?, ?] y)
        <int64 first = {0}, int64[1] axes = {0}, int64 second = {1}, int64 four = {4}> {
        s = Shape(x)  a = Gather(s, first)  b = Gather(s, second)  n = Mul(b, four)
        rows = Unsqueeze(a, axes)  columns = Unsqueeze(n, axes)  dims = Concat <axis = 0> (rows, columns)  %s
    }"""
    verification = onnxmask.verify(parse_model(text % "y = Flatten(x)"), parse_model(text % "y = Reshape(x, dims)"))
    assert verification.verified
    assert "only with onnxruntime's optimizations off" in verification.detail
