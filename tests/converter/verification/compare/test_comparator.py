"""The tolerance follows each output's scale and the source's drift, and all rows of a padded output are compared."""

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import quantize_dynamic

import onnxmask
from onnxmask.verification.compare.comparator import Comparator
from onnxmask.verification.compare.error_stats import compute_error_stats
from tests.support import parse_model, run_cli, to_proto


def build_scaled_model(factor, size=1):
    return parse_model(f"""g (float[n, 8] x) => (float[n, 8] y) <float a = {{{size}}}, float b = {{{factor}}}> {{
        t = Tanh(x)  u = Mul(t, a)  y = Mul(u, b)
    }}""")


@pytest.mark.parametrize("size", [1e-9, 1, 1e9])
def test_tolerance_is_relative_to_the_output_scale(size):
    with pytest.raises(onnxmask.MismatchError, match=r"an error of 0\.01 of its scale"):
        onnxmask.verify(build_scaled_model(1, size), build_scaled_model(1.01, size))


def test_user_tolerance_replaces_the_default_and_the_error_is_reported():
    verification = onnxmask.verify(build_scaled_model(1), build_scaled_model(1.01), tolerance=0.02)
    assert (verification.verified, verification.allowance) == (True, 0.02)
    assert verification.largest_error == pytest.approx(0.01, rel=1e-3)
    assert "agree within 0.01 (0.02 allowed; cosine 1.000000)" in verification.detail
    with pytest.raises(onnxmask.MismatchError):
        onnxmask.verify(build_scaled_model(1), build_scaled_model(1.01), tolerance=0.005)


def test_tolerance_that_accepts_zeros_does_not_verify():
    assert onnxmask.verify(build_scaled_model(1), build_scaled_model(0), tolerance=1).missed == (
        "a tolerance of 1 accepts even an output of zeros",
    )


def test_the_command_takes_a_tolerance(tmp_path):
    paths = [tmp_path / "a.onnx", tmp_path / "b.onnx"]
    for factor, path in zip((1, 1.01), paths, strict=True):
        onnx.save(build_scaled_model(factor), path)
    assert run_cli("verify", *paths, "--tolerance", "0.02").returncode == 0


@pytest.mark.parametrize("tolerance", [-1, np.nan, np.inf, "loose"])
def test_a_tolerance_must_be_a_number(tolerance):
    with pytest.raises(onnxmask.UsageError, match="the tolerance must be"):
        onnxmask.verify(build_scaled_model(1), build_scaled_model(1), tolerance=tolerance)


def test_error_stats_match_numpy():
    random = np.random.default_rng(0)
    for size in (1e-6, 1, 100):
        expected = random.normal(0, size, (7, 50)).astype(np.float32)
        actual = expected + random.normal(0, size / 10, expected.shape).astype(np.float32)
        norms = np.linalg.norm(expected), np.linalg.norm(actual)
        max_error, norm_error = (
            np.abs(actual - expected).max() / np.abs(expected).max(),
            np.linalg.norm(actual - expected) / norms[0],
        )
        assert compute_error_stats(expected, actual) == pytest.approx(
            (max_error, norm_error, np.vdot(expected, actual) / np.prod(norms)), rel=1e-4
        )


def test_a_mask_value_does_not_hide_the_errors_beside_it():
    assert compute_error_stats(np.array([-1e9, 1.0]), np.array([-1e9, 2.0])).max_error == 1


def create_padded_outputs(rows, count):
    return {"y": np.array(rows, np.float32), "y_count": np.array(count, np.int64)}


@pytest.mark.parametrize(
    ("expected", "actual", "message"),
    [
        ([5, 6], create_padded_outputs([5, 6, 0], 2), None),
        ([5, 6, 7], create_padded_outputs([5, 6, 7], 3), None),
        ([5, 6, 7, 8], create_padded_outputs([5, 6, 7], 4), None),
        ([], create_padded_outputs([0, 0, 0], 0), None),
        ([5, 6], create_padded_outputs([5, 6, 9], 2), "at [2] it is 9.0, not 0.0"),
        ([5, 6], create_padded_outputs([5, 6, 0, 0], 2), "is float32[4], not float32[3]"),
        ([5, 6], create_padded_outputs([5, 6], 2), "is float32[2], not float32[3]"),
        ([5, 6], create_padded_outputs([5, 6, 0], 3), "'y_count' is 3"),
        ([5, 6, 7, 8], create_padded_outputs([5, 6, 7], 3), "'y_count' is 3"),
    ],
)
def test_a_padded_output_has_its_size_its_zeros_and_its_count(expected, actual, message):
    text = Comparator({}, pad_to=3).find_difference({"y": np.array(expected, np.float32)}, actual)
    assert text is None if message is None else message in text


def test_a_padded_output_keeps_one_size():
    source = parse_model("g (float[n] x, bool[n] m) => (float[?] y) { y = Compress(x, m) }")
    growing = parse_model("""g (float[n] x, bool[n] m) => (float[?] y, int64 y_count) <float[1] zero = {0}> {
        r = Compress(x, m)  y = Concat <axis = 0> (r, zero)  y_count = Size(r)
    }""")
    assert onnxmask.verify(source, onnxmask.convert(source, pad_to=4).model).verified
    with pytest.raises(onnxmask.MismatchError, match="output 'y' is float32"):
        onnxmask.verify(source, growing)


def test_error_of_a_canceling_sum_may_scale_with_its_terms():
    text = (
        "g (float[n] x) => (float y) { n = Neg(x)  both = Concat <axis = 0> (%s)  y = ReduceSum <keepdims = 0> (both) }"
    )
    feeds = {"x": np.random.default_rng(0).normal(0, 100, 1001)}
    source, other = parse_model(text % "x, n"), parse_model((text % "n, x").replace("both", "swapped"))
    assert onnxmask.verify(source, other, inputs=feeds).largest_error < np.inf


@pytest.fixture(scope="module")
def quantized_path(tmp_path_factory):
    layer = """k{0} = Transpose <perm = [0, 2, 1]> (x{0})  q{0} = MatMul(x{0}, w)  s{0} = MatMul(q{0}, k{0})
        f{0} = Where(m, s{0}, low)  p{0} = Softmax(f{0})  a{0} = MatMul(p{0}, x{0})  o{0} = MatMul(a{0}, v)
        z{0} = Add(o{0}, x{0})  x{1} = LayerNormalization(z{0}, gain) """
    body = "".join(layer.format(index, index + 1) for index in range(4))
    model = parse_model(
        f"g (float[b, s, 192] x0, bool[b, 1, s] m) => (float[b, s, 192] x4) <float low = {{-1e9}}> {{ {body} }}"
    )
    w, v = np.random.default_rng(0).standard_normal((2, 192, 192), np.float32)
    weights = {"w": w / 192, "v": v / 14, "gain": np.ones(192, np.float32)}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    path = tmp_path_factory.mktemp("quantized") / "model.onnx"
    quantize_dynamic(model, path, op_types_to_quantize=["MatMul"])
    return path


def test_a_quantized_model_may_drift_as_far_as_its_source(quantized_path):
    verification = onnxmask.convert(quantized_path, "fast").report.verification
    assert verification.verified
    assert 1e-4 < verification.largest_error < verification.allowance
    assert "as the source drifts" in verification.detail
    with pytest.raises(onnxmask.MismatchError):
        onnxmask.convert(quantized_path, "fast", tolerance=1e-4)


def test_fault_smaller_than_the_drift_is_detected(quantized_path):
    wrong = to_proto(onnxmask.convert(quantized_path, "fast", verify=False))
    assert onnxmask.verify(quantized_path, wrong).verified
    first = next(node for node in wrong.graph.node if "MaskedAttention" in node.op_type)
    next(attribute for attribute in first.attribute if attribute.name == "scale").f *= 1.002
    with pytest.raises(onnxmask.MismatchError):
        onnxmask.verify(quantized_path, wrong)


def test_unstable_output_is_verified_only_by_its_subgraphs():
    model = parse_model("""g (float[n, 64] x, bool[n, 64] m) => (double[n, 64] y)
        <float low = {-1e9}, double huge = {1e12}, int64 down = {0}> {
        f = aten.masked_fill(x, m, low)  p = Softmax(f)  wide = Cast <to = 11> (p)
        sums = CumSum(wide, down)  phase = Mul(sums, huge)  y = Sin(phase)
    }""")
    random = np.random.default_rng(0)
    feeds = {"x": random.normal(size=(999, 64)), "m": random.random((999, 64)) < 0.1}
    result = onnxmask.convert(model, "fast", inputs=feeds)
    assert result.report.verification.verified
    assert result.report.verification.largest_error > 0.5
    assert "only the checks of the rewritten parts count" in result.report.verification.detail
    missed = onnxmask.verify(model, result.model, inputs=feeds).missed
    assert missed == ("output 'y' drifts too far in the source itself to be compared",)
