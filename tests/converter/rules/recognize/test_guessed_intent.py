"""A repair that guesses intent changes only what is NaN at an output. Any other change of a value is reported."""

import contextlib

import numpy as np
import onnx
import pytest

import onnxmask
from onnxmask.analysis.nan_propagation import NAN_PRESERVING_OPS
from onnxmask.graph.op_types import ELEMENTWISE_OPS, REDUCTION_OPS
from onnxmask.rules.recognize import quantized_masks
from tests.converter.rules.model_text import ARITHMETIC_WHERE, X_AND_MASK
from tests.converter.rules.recognize.test_mask_values import PADDED_FEEDS, build_attention, quantize_model
from tests.support import (
    CONFIGS,
    assert_converts,
    create_converted_sessions,
    create_session,
    parse_model,
    run_model,
    run_session,
)

RANDOM = np.random.default_rng(0)
KEEP = np.array([[True, True, True], [True, False, True], [False, False, False]])
FEEDS = {"s": RANDOM.normal(size=(3, 3)).astype(np.float16), "v": np.float16(RANDOM.normal(size=(3, 3))), "m": KEEP}
FILL = "fill = Cast <to = 10> (low)  masked = Where(m, s, fill)"
PRODUCT = "fill = Cast <to = 10> (low)  n = Not(m)  f = Cast <to = 10> (n)  b = Mul(f, fill)  masked = Add(s, b)"
BIAS = "wide = Where(m, none, low)  b = Cast <to = 10> (wide)  masked = Add(s, b)"
GUARD = "bad = IsNaN(c)  z = Where(bad, zero, c)"
BRANCHES = "<then_branch = t () => (float16[3, 3] a) { a = %s }, else_branch = e () => (float16[3, 3] o) { o = %s }>"
ABSORBERS = {
    "weights": "bad = IsNaN(p)  z = Where(bad, zero, p)",
    "context": GUARD,
    "later": "r = Add(c, v)  t = Transpose(r)  w = Cast <to = 1> (t)  bad = IsNaN(w)  z = Where(bad, zero, t)",
    "self_equality": "good = Equal(c, c)  z = Where(good, c, zero)",
    "threshold": "good = Greater(p, zero)  z = Where(good, p, zero)",
    "row_sum": "r = ReduceSum(p, last)  bad = IsNaN(r)  z = Where(bad, zero, c)",
    "argmax": "z = ArgMax <axis = 1> (c)",
    "maximum": "z = ReduceMax(c, first)",
    "integer_cast": "z = Cast <to = 9> (c)",
    "late_exponent": "e = Constant <value_float = 0.0> ()  z = Pow(c, e)",
    "power": "z = Pow(c, zero)",
    "guard_in_branch": "z = If (yes) <then_branch = t () => (float16[3, 3] a) { bad = IsNaN(c) "
    "a = Where(bad, zero, c) }, else_branch = e () => (float16[3, 3] o) { o = Neg(v) }>",
    "guard_after_branch": f"r = If (yes) {BRANCHES % ('Neg(c)', 'Neg(v)')}  bad = IsNaN(r)  z = Where(bad, zero, v)",
}


def build_float16_attention(masking, tail, low=-1e9):
    return parse_model(f"""g (float16[3, 3] s, float16[3, 3] v, bool[3, 3] m) => (float[?, ?] y)
        <float low = {{{low}}}, float none = {{0}}, float16 zero = {{0}}, float two = {{2}}, bool yes = {{1}},
         int64[1] last = {{1}}, int64[1] first = {{0}}> {{
        {masking}  p = Softmax(masked)  c = MatMul(p, v)  {tail}  y = Cast <to = 1> (z) }}""")


def get_wrong_findings(model):
    return [finding for finding in onnxmask.check(model) if finding.kind == "wrong numbers"]


def has_change_note(report):
    return any(note.startswith("values change") for note in report.notes)


@pytest.mark.parametrize("masking", [FILL, PRODUCT], ids=["fill", "product"])
@pytest.mark.parametrize("absorber", ABSORBERS)
def test_overflow_stays_if_a_later_node_absorbs_the_nan(masking, absorber):
    source = build_float16_attention(masking, ABSORBERS[absorber])
    assert_converts(source, FEEDS, run_model(source, FEEDS))
    report = onnxmask.convert(source, inputs=FEEDS).report
    assert report.verification.runs
    assert not has_change_note(report)
    if (masking, absorber) != (FILL, "weights"):  # that is the usual guard, and no fault
        (finding,) = get_wrong_findings(source)
        assert not finding.fixed
        assert "--mask-value" in finding.why_not


@pytest.mark.parametrize("masking", [FILL, PRODUCT, BIAS], ids=["fill", "product", "bias"])
@pytest.mark.parametrize(
    "tail",
    [
        "r = Relu(c)  q = Pow(r, two)  z = LayerNormalization(q, v)",
        "d = Shape(c)  z = Reshape(c, d)",
        "z = Where(m, c, zero)",
        f"z = If (yes) {BRANCHES % ('Neg(c)', 'Neg(v)')}",
    ],
    ids=["layers", "shape", "selection", "branch"],
)
def test_overflow_repair_changes_only_nan(masking, tail):
    source = build_float16_attention(masking, tail)
    result = onnxmask.convert(source, inputs=FEEDS)
    assert result.report.verification.verified
    assert has_change_note(result.report)
    (expected,), (actual,) = run_model(source, FEEDS), run_model(result, FEEDS)
    assert not np.isnan(actual).any()
    np.testing.assert_allclose(actual, np.where(np.isnan(expected), actual, expected), atol=1e-2)


def test_large_scores_do_not_outweigh_a_mask_that_was_infinite():
    masking = "fill = Cast <to = 10> (low)  b = Where(m, zero, fill)  masked = Add(s, b)"
    source = build_float16_attention(masking, "z = Identity(p)", low=-7e4)
    feeds = FEEDS | {"s": np.tile(np.float16([-5e4, 5e4, -5e4]), (3, 1))}
    result = onnxmask.convert(source, inputs=feeds)
    np.testing.assert_array_equal(run_model(result, feeds)[0], [[0, 1, 0], [0.5, 0, 0.5], [0, 1, 0]])
    assert not onnxmask.convert(result.model, verify=False).report.applied


@pytest.mark.parametrize("opset", [23, 25])
def test_attention_operator_keeps_zeros_for_a_masked_row(opset):
    source = parse_model(
        """g (float16[1, 1, 3, 3] q, bool[3, 3] m) => (float16[1, 1, 3, 3] y) <float low = {-1e9}> {
        fill = Cast <to = 10> (low)  n = Not(m)  f = Cast <to = 10> (n)  b = Mul(f, fill)
        y = Attention(q, q, q, b) }""",
        opset,
    )
    healthy = parse_model(
        "g (float16[1, 1, 3, 3] q, bool[3, 3] m) => (float16[1, 1, 3, 3] y) { y = Attention(q, q, q, m) }", 25
    )
    feeds = {"q": FEEDS["s"][None, None], "m": KEEP}
    result = onnxmask.convert(source, inputs=feeds)
    assert [finding.fixed for finding in get_wrong_findings(source)] == [True]
    (original,), (actual,) = run_model(source, feeds), run_model(result, feeds)
    np.testing.assert_array_equal(actual[0, 0, 2], original[0, 0, 2])
    np.testing.assert_allclose(actual[0, 0, :2], run_model(healthy, feeds)[0][0, 0, :2], atol=2e-3)


@pytest.mark.parametrize("name", sorted(NAN_PRESERVING_OPS & {*ELEMENTWISE_OPS, *REDUCTION_OPS, "Softmax"}))
def test_onnxruntime_preserves_nan(name):
    input_count = onnx.defs.get_schema(name).min_input
    operands = ["x, x, x", "x", "x, c", "c, x"][input_count:] if name not in ("Max", "Min", "Clip") else ["x, c"]
    x = np.where(np.eye(19), np.nan, 0.5)
    for type_name, dtype in (("float16", np.float16), ("float", np.float32), ("double", np.float64)):
        for inputs in operands:
            text = f"g ({type_name}[19] x, {type_name} c) => ({type_name}[?] y) {{ y = {name}({inputs}) }}"
            results = []
            with contextlib.suppress(Exception):  # the operator does not take these types
                opened = create_session(parse_model(text, 24))
                results = [run_session(opened, {"x": dtype(row), "c": dtype(1)})[0] for row in x]
            assert all(np.isnan(result).any() for result in results), (type_name, inputs)


def test_verification_catches_a_defeated_guard(monkeypatch):
    """The reference keeps the source's numbers even if the analysis of NaN flow misses the guard."""
    monkeypatch.setattr("onnxmask.analysis.nan_propagation._preserves_nan", lambda node, index: True)
    source = build_float16_attention(FILL, GUARD)
    assert "finite_mask" in onnxmask.convert(source, verify=False).report.applied
    with pytest.raises(onnxmask.MismatchError):
        onnxmask.convert(source, inputs=FEEDS)


def build_quantized_logits(nodes, step=40):
    return parse_model(f"""g (float[4, 4] a, float[4, 4] b, bool[4, 4] m, int64[4, 4] counts) => (float[4, 4] y)
        <float step = {{{step}}}, int8 origin = {{0}}, float big = {{2000}}, float low = {{-2000}}, float mild = {{-5}},
         float[4] bias = {{-4000, -1500, 300, 2500}}, float[4] stored = {{0, 0, -4000, -4000}}> {{
        s = MatMul(a, b)  {nodes}  q = QuantizeLinear(logits, step, origin)  d = DequantizeLinear(q, step, origin)
        y = Softmax(d) }}""")


LOGIT_FEEDS = {name: np.float32(RANDOM.normal(size=(4, 4)) * 5) for name in "ab"}
LOGIT_FEEDS |= {"m": np.tri(4, dtype=bool), "counts": RANDOM.integers(0, 3, (4, 4))}
UNMASKED_LOGITS = [
    "logits = Add(a, b)",
    "logits = Sub(s, b)",
    "logits = Mul(a, b)",
    "logits = Max(a, low)",
    "logits = Where(m, a, b)",
    "logits = Where(m, s, mild)",
    "logits = Where(m, s, big)",
    "logits = Mul(s, big)",
    "logits = Mul(s, low)",
    "logits = Add(s, low)",
    "factor = Constant <value_float = -1e4> ()  logits = Mul(a, factor)",
    "logits = Add(s, bias)",
    "c = Cast <to = 1> (counts)  t = Mul(c, big)  logits = Add(s, t)",
    "logits = Add(s, b)",
]


@pytest.mark.parametrize("nodes", UNMASKED_LOGITS)
def test_quantized_logits_without_a_mask_stay(nodes):
    source = build_quantized_logits(nodes)
    (expected,) = run_model(source, LOGIT_FEEDS)
    for goal in CONFIGS:
        for opened in create_converted_sessions(source, **goal):
            np.testing.assert_allclose(run_session(opened, LOGIT_FEEDS)[0], expected, atol=1e-6)
    assert onnxmask.convert(source, "fast").report.verification.verified
    assert [finding.fixed for finding in get_wrong_findings(source)] == [False] * (nodes == "logits = Add(s, b)")


def test_a_mask_too_mild_to_explain_the_scale_stays():
    assert not onnxmask.convert(build_quantized_logits("logits = Where(m, s, low)", step=4000)).report.applied


@pytest.mark.parametrize(
    "nodes",
    [
        "logits = Where(m, s, low)",
        "logits = Add(s, stored)",
        "c = Cast <to = 1> (m)  t = Mul(c, big)  logits = Sub(s, t)",
        "dims = Shape(s)  f = Expand(low, dims)  t = Trilu(f)  logits = Add(t, s)",
    ],
)
def test_the_report_says_that_unquantizing_changes_values(nodes):
    report = onnxmask.convert(build_quantized_logits(nodes)).report
    assert report.applied["unquantized_mask"] == 1
    assert report.verification.verified
    assert has_change_note(report)


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
@pytest.mark.parametrize(
    "masking", ["masked = Add(s, causal)", "c = Mul(kept, kept)  n = Sub(one, c)  m = Mul(n, low)  masked = Add(s, m)"]
)
def test_a_mask_is_found_among_quantized_constants(masking, form, tmp_path):
    exact = build_attention(masking, -1e4)
    result = onnxmask.convert(quantize_model(exact, tmp_path, form), verify=False)
    np.testing.assert_allclose(run_model(result, PADDED_FEEDS)[0], run_model(exact, PADDED_FEEDS)[0], atol=0.04)


def test_verification_catches_unquantizing_without_a_mask(monkeypatch):
    monkeypatch.setattr(quantized_masks, "get_proven_magnitude", lambda logits: 1e4)
    with pytest.raises(onnxmask.MismatchError):
        onnxmask.convert(build_quantized_logits("logits = Add(a, b)"), inputs=LOGIT_FEEDS)


@pytest.mark.parametrize(
    ("text", "producer", "expected"),
    [
        (f"g ({X_AND_MASK}) => (float[?, ?] y) {{ {ARITHMETIC_WHERE % 'n'} }}", "tf2onnx", True),
        (f"g ({X_AND_MASK}) => (float[?, ?] y) {{ {ARITHMETIC_WHERE % 'n'} }}", "other", False),
        ("g (float[n] x) => (float[?] y) { y = Unique(x) }", "", True),
        ("g (int32[n] x) => (int32[?] y) { y = Unique(x) }", "", False),
    ],
)
def test_a_session_reports_each_repair_that_changes_values(text, producer, expected):
    assert has_change_note(onnxmask.InferenceSession(parse_model(text, producer=producer)).report) == expected
