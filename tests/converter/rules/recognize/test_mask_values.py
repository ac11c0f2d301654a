"""The `mask_value` option, and the repairs of masks that overflow or that set the scale of quantized scores."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

import onnxmask
from tests.support import list_op_types, parse_model, run_model, to_proto

RNG = np.random.default_rng(0)
H = RNG.normal(size=(3, 12, 8)).astype(np.float32) / 2
SCORES, LOWEST = H @ H.swapaxes(1, 2), -3.4028235e38
KEEP = np.arange(12) < np.array([12, 7, 0])[:, None, None]  # the last sequence is all padding
CAUSAL, POSITIONS = np.tri(12, dtype=bool), RNG.normal(size=(12, 12)).astype(np.float32)
FEEDS = {"h": H, "keep": KEEP}


def compute_attention(scores):
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ H


def build_attention(masking, mask_value=LOWEST, dtype=1, outputs="", inputs=""):
    """Build an attention in type `dtype`, where the nodes of `masking` compute `masked` from the scores `s`."""
    model = parse_model(f"""g (float[b, 12, 8] h, bool[b, 1, 12] keep {inputs}) => (float[b, 12, 8] y {outputs})
        <float low = {{{mask_value}}}, float high = {{{-mask_value}}},
         float zero = {{0}}, float one = {{1}}, int64[1] last = {{-1}},
         int64 above = {{1}}, int64[2] square = {{12, 12}}, float two = {{2}}, float16 floor = {{64511}}> {{
        x = Cast <to = {dtype}> (h)  k = Transpose <perm = [0, 2, 1]> (x)  s = MatMul(x, k)
        hide = Not(keep)  kept = Cast <to = {dtype}> (keep)  hidden = Cast <to = {dtype}> (hide)
        {masking}  p = Softmax(masked)  o = MatMul(p, x)  y = Cast <to = 1> (o) }}""")
    constants = {
        "positions": POSITIONS,
        "causal": np.where(CAUSAL, 0, mask_value),
        "both": np.where(CAUSAL, POSITIONS, mask_value),
        "alibi": np.linspace(0, -3e4, 144).reshape(12, 12),
    }
    for name, array in constants.items():
        if name in masking:
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(array), name))
    return model


def add_mask(value, keep=KEEP):
    return SCORES + np.where(keep, 0, value)


TRIANGLE = "f = ConstantOfShape <value = float[1] {-1e9}> (square)  t = Trilu(f, above) "
FORMS = {
    "masked = Where(keep, s, low)": lambda value: np.where(KEEP, SCORES, value),
    "d = Shape(s)  f = Expand(low, d)  masked = Where(hide, f, s)": lambda value: np.where(KEEP, SCORES, value),
    "masked = ours.MaskedFill(s, hide, low)": lambda value: np.where(KEEP, SCORES, value),
    "m = Where(keep, zero, low)  masked = Add(s, m)": add_mask,
    "m = Mul(hidden, low)  masked = Add(m, s)": add_mask,
    "n = Sub(one, kept)  m = Mul(low, n)  masked = Add(s, m)": add_mask,
    "n = Sub(kept, one)  m = Mul(n, high)  masked = Add(s, m)": add_mask,
    "m = Mul(hidden, high)  masked = Sub(s, m)": add_mask,
    "m = Where(hide, high, zero)  masked = Sub(s, m)": add_mask,
    'e = Einsum <equation = "bqk->bqk"> (hidden)  m = Mul(e, high)  masked = Sub(s, m)': add_mask,
    "m = Log(kept)  masked = Add(s, m)": add_mask,
    "m = Mul(hidden, low)  n = Add(positions, m)  masked = Add(s, n)": lambda value: add_mask(value) + POSITIONS,
    "masked = Add(s, causal)": lambda value: add_mask(value, CAUSAL),
    "masked = Add(s, both)": lambda value: SCORES + np.where(CAUSAL, POSITIONS, value),
    TRIANGLE + "masked = Add(s, t)": lambda value: add_mask(value, CAUSAL),
    "m = Mul(hidden, low)  n = Add(s, m)  masked = Add(n, causal)": lambda value: (
        add_mask(value) + np.where(CAUSAL, 0, value)
    ),
    "m = Where(keep, zero, low)  e = Equal(m, low)  c = Cast <to = 7> (e)  r = ReduceMin(c, last)"
    "  a = Cast <to = 9> (r)  n = Where(a, positions, m)  masked = Add(s, n)": lambda value: np.where(
        KEEP.any(-1, keepdims=True), add_mask(value), SCORES + POSITIONS
    ),
}


@pytest.mark.parametrize("masking", FORMS, ids=range(len(FORMS)))
def test_option_sets_every_mask_form(masking):
    result = onnxmask.convert(build_attention(masking), mask_value=-2)
    np.testing.assert_allclose(run_model(result, FEEDS)[0], compute_attention(FORMS[masking](-2)), atol=1e-5)
    assert result.report.verification.verified
    assert not onnxmask.convert(to_proto(result), mask_value=-2, verify=False).report.applied


@pytest.mark.parametrize("mask_value", [-1e4, -100.0])
@pytest.mark.parametrize("value", [-40, -1e9, -np.inf])
def test_option_replaces_any_mask_value(mask_value, value):
    result = onnxmask.convert(
        build_attention("m = Mul(hidden, low)  masked = Add(s, m)", mask_value), "fast", mask_value=value
    )
    np.testing.assert_allclose(run_model(result, FEEDS)[0][:2], compute_attention(add_mask(-1e9))[:2], atol=1e-5)
    assert result.report.applied["mask_value"] == 1


def test_option_sets_input_mask_at_run_time():
    result = onnxmask.convert(
        build_attention("masked = Add(s, user_mask)", inputs=", float[b, 1, 12] user_mask"), mask_value=-2
    )
    user_mask = np.float32(np.where(KEEP, 0.5, LOWEST))
    expected = compute_attention(SCORES + np.where(KEEP, 0.5, -2))
    np.testing.assert_allclose(run_model(result, {**FEEDS, "user_mask": user_mask})[0], expected, atol=1e-5)


@pytest.mark.parametrize("mask", ["m = Identity(keep)", "m = Where(keep, zero, low)"])
def test_option_sets_mask_of_standard_attention(mask):
    source = parse_model(
        f"""g (float[b, 12, 8] h, bool[b, 1, 1, 12] keep) => (float[b, 12, 8] y)
        <float zero = {{0}}, float low = {{-1e9}}>
        {{ {mask}  y = Attention <q_num_heads = 1, kv_num_heads = 1, scale = 1.0> (h, h, h, m) }}""",
        23,
    )
    actual = run_model(onnxmask.convert(source, mask_value=-2), {"h": H, "keep": KEEP[:, None]})[0]
    np.testing.assert_allclose(actual, compute_attention(add_mask(-2)), atol=1e-5)


def test_option_sets_mask_of_fused_model():
    fused = onnxmask.convert(build_attention("masked = Where(keep, s, low)"), "fast", verify=False)
    assert "masked_attention" in fused.report.applied
    actual = run_model(onnxmask.convert(to_proto(fused), mask_value=-2), FEEDS)[0]
    np.testing.assert_allclose(actual, compute_attention(np.where(KEEP, SCORES, -2)), atol=1e-5)


@pytest.mark.parametrize(
    ("node", "mask"),
    [
        ("ours.Attention(h, h, h, , m)", KEEP),
        ("com.microsoft.MultiHeadAttention <num_heads = 1, scale = 1.0> (h, h, h, , m)", KEEP[:, 0].astype(np.int32)),
    ],
    ids=["ours", "onnxruntime's"],
)
def test_option_sets_boolean_mask_of_fused_operators(node, mask):
    declared = "bool[b, 1, 12]" if mask.dtype == bool else "int32[b, 12]"
    source = parse_model(f"g (float[b, 12, 8] h, {declared} m) => (float[b, 12, 8] y) {{ y = {node} }}")
    source.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    actual = run_model(onnxmask.convert(source, mask_value=-2), {"h": H, "m": mask})[0]
    expected = np.where(KEEP, SCORES, SCORES - 2)
    np.testing.assert_allclose(actual, compute_attention(expected), atol=1e-5)


def test_other_consumers_keep_old_value_and_layers_share_new_value():
    layers = "m = Mul(hidden, low)  a = Add(s, m)  q = Softmax(a)  t = MatMul(q, s)  masked = Add(t, m)"
    result = onnxmask.convert(build_attention(layers, outputs=", float[b, 1, 12] m"), mask_value=-2)
    np.testing.assert_array_equal(run_model(result, FEEDS)[1], np.float32(np.where(KEEP, 0, LOWEST)))
    assert list_op_types(result).count("Mul") == 2


@pytest.mark.parametrize(
    "masking",
    [
        "masked = Mul(s, high)",
        "masked = Add(s, alibi)",
        "masked = Max(s, low)",
        "masked = Where(keep, s, zero)",
        "m = Mul(positions, low)  masked = Add(s, m)",
    ],
)
def test_scales_biases_and_bounds_are_not_masks(masking):
    assert (
        "mask_value"
        not in onnxmask.convert(build_attention(masking, -100.0), mask_value=-2, verify=False).report.applied
    )


def test_a_float_input_is_a_mask_only_where_it_is_used_as_one():
    def is_applied(masking):
        source = build_attention(masking, -100.0, inputs=", float[b, 1, 12] user_mask")
        return "mask_value" in onnxmask.convert(source, mask_value=-2, verify=False).report.applied

    assert is_applied("n = Sub(one, user_mask)  m = Mul(n, low)  masked = Add(s, m)")
    assert not is_applied("masked = Mul(user_mask, high)")


def test_search_stops_at_max_path_length():
    chain = "  ".join(f"v{step + 1} = Mul(v{step}, v{step})" for step in range(1500))
    source = build_attention(f"v0 = Identity(hidden)  {chain}  m = Mul(v1500, low)  masked = Add(s, m)")
    assert not onnxmask.convert(source, mask_value=-2, verify=False).report.applied


def find_wrong_outputs(model):
    return [finding for finding in onnxmask.check(model) if str(finding.kind) == "wrong numbers"]


CAST_MASK_VALUE = "l = CastLike(low, x) "


@pytest.mark.parametrize(
    "masking",
    [
        CAST_MASK_VALUE + "m = Mul(hidden, l)  masked = Add(s, m)",
        CAST_MASK_VALUE + "masked = Where(keep, s, l)",
        "w = Where(keep, zero, low)  m = Cast <to = 10> (w)  masked = Add(s, m)",
        "l = Constant <value = float16 {64512}> ()  m = Mul(hidden, l)  masked = Add(s, m)",  # -inf
        CAST_MASK_VALUE + "m = Mul(hidden, l)  a = Add(s, m)  masked = Max(a, floor)",
    ],
    ids=["a factor", "a fill", "a bias", "a constant", "clamped too late"],
)
def test_float16_overflow_is_repaired_to_match_float32(masking):
    source = build_attention(masking, dtype=10)
    (finding,) = find_wrong_outputs(source)
    assert finding.fixed
    assert "infinite" in finding.reason
    result = onnxmask.convert(source)
    assert result.report.verification.verified
    np.testing.assert_allclose(
        run_model(result, FEEDS)[0], compute_attention(np.where(KEEP, SCORES, LOWEST)), atol=5e-3
    )
    assert not find_wrong_outputs(to_proto(result))


def test_the_lowest_float32_overflows_bfloat16_too():
    source = build_attention("w = Mul(hidden, low)  n = Cast <to = 16> (w)  m = Cast <to = 1> (n)  masked = Add(s, m)")
    np.testing.assert_allclose(
        run_model(onnxmask.convert(source), FEEDS)[0], compute_attention(add_mask(LOWEST)), atol=1e-5
    )


@pytest.mark.parametrize(
    ("masking", "mask_value"),
    [
        (CAST_MASK_VALUE + "m = Mul(hidden, l)  masked = Add(s, m)", -1e4),
        (CAST_MASK_VALUE + "w = Where(keep, s, l)  masked = Max(w, floor)", LOWEST),
        ("l = Constant <value = float16 {64512}> ()  masked = Where(keep, s, l)", LOWEST),
    ],
    ids=["in range", "clamped", "explicit infinity"],
)
def test_float16_without_overflow_is_unchanged(masking, mask_value):
    source = build_attention(masking, mask_value, dtype=10)
    assert not find_wrong_outputs(source)
    assert not onnxmask.convert(source, verify=False).report.applied


def test_smaller_mask_value_avoids_widening():
    source = build_attention(CAST_MASK_VALUE + "m = Mul(hidden, l)  masked = Add(s, m)", dtype=10)
    assert onnxmask.convert(source, mask_value=-1e4).report.applied == {"mask_value": 1}


def test_float32_mask_times_infinity_is_reported_but_not_repaired():
    source = build_attention("l = Constant <value = float {-inf}> ()  m = Mul(hidden, l)  masked = Add(s, m)")
    assert [(finding.operator, finding.fixed) for finding in find_wrong_outputs(source)] == [("Mul", False)]


PADDED_FEEDS = {"h": H[:2], "keep": KEEP[:2]}


def quantize_model(model, directory, form="QDQ", codes="QUInt8"):
    class CalibrationReader(quantization.CalibrationDataReader):
        batches = iter([PADDED_FEEDS])

        def get_next(self):
            return next(self.batches, None)

    onnx.save(model, directory / "float.onnx")
    types = dict.fromkeys(("activation_type", "weight_type"), quantization.QuantType[codes])
    form = quantization.QuantFormat[form]
    quantization.quantize_static(directory / "float.onnx", directory / "codes.onnx", CalibrationReader(), form, **types)
    return onnx.load(directory / "codes.onnx")


@pytest.mark.parametrize(
    ("masking", "mask_value", "form", "codes"),
    [
        ("m = Mul(hidden, low)  masked = Add(s, m)", LOWEST, "QDQ", "QUInt8"),
        ("m = Mul(hidden, low)  masked = Add(s, m)", LOWEST, "QOperator", "QUInt8"),
        ("m = Mul(hidden, low)  masked = Add(s, m)", -1e3, "QDQ", "QInt8"),
        ("m = Where(keep, zero, low)  masked = Add(s, m)", -1e9, "QDQ", "QInt16"),
        ("masked = Where(keep, s, low)", -1e4, "QDQ", "QInt8"),
        ("m = Where(keep, zero, low)  masked = Add(s, m)", LOWEST, "QOperator", "QInt8"),
        ("m = Mul(hidden, low)  n = Add(positions, m)  masked = Add(s, n)", LOWEST, "QDQ", "QUInt8"),
    ],
)
def test_quantized_scores_regain_precision(masking, mask_value, form, codes, tmp_path):
    float_model = build_attention(masking, mask_value)
    source, (expected,) = quantize_model(float_model, tmp_path, form, codes), run_model(float_model, PADDED_FEEDS)
    assert np.abs(run_model(source, PADDED_FEEDS)[0] - expected).max() > 0.3
    assert [finding.fixed for finding in find_wrong_outputs(source)] == [True]
    result = onnxmask.convert(source)
    assert result.report.verification.verified
    np.testing.assert_allclose(run_model(result, PADDED_FEEDS)[0], expected, atol=0.04)


def test_smaller_mask_value_quantizes_accurately(tmp_path):
    float_model = build_attention("m = Mul(hidden, low)  masked = Add(s, m)")
    source = quantize_model(to_proto(onnxmask.convert(float_model, mask_value=-20)), tmp_path)
    np.testing.assert_allclose(run_model(source, PADDED_FEEDS)[0], run_model(float_model, PADDED_FEEDS)[0], atol=0.06)
    assert not find_wrong_outputs(source)
