"""Rewrites preserve large integers, NaN and -0.0, and foreign nodes follow the semantics of their framework."""

import itertools

import numpy as np
import onnx.reference
import pytest

import onnxmask
from onnxmask.runtime.providers.cpu import get_max_opset
from tests.converter.rules.model_text import MASKED_READ
from tests.support import (
    CONFIGS,
    assert_converts,
    assert_equal,
    create_converted_sessions,
    create_session,
    list_op_types,
    parse_model,
    run_session,
)

MASKS = [np.array(values) for values in itertools.product([False, True], repeat=3)]


def assert_matches_source(model, all_feeds):
    sessions = [session for config in CONFIGS for session in create_converted_sessions(model, **config)]
    source = create_session(model)
    for feeds, session in itertools.product(all_feeds, sessions):
        assert_equal(run_session(session, feeds), run_session(source, feeds))


@pytest.mark.parametrize(("type_name", "large"), [("int32", 2**31 - 2), ("int64", 2**62)])
def test_an_integer_mean_does_not_overflow(type_name, large):
    model = parse_model(f"g ({type_name}[n] x, bool[n] m) => ({type_name}[1] y) {{ {MASKED_READ} y = ReduceMean(s) }}")
    assert_matches_source(
        model, [{"x": np.full(3, sign * large, type_name), "m": mask} for mask in MASKS[1:] for sign in (1, -1)]
    )


@pytest.mark.parametrize("op_type", ["ReduceMax", "ReduceMin"])
def test_masked_extremum_propagates_nan_like_the_source(op_type):
    model = parse_model(f"g (float[n] x, bool[n] m) => (float[1] y) {{ {MASKED_READ} y = {op_type}(s) }}")
    assert "NonZero" not in list_op_types(onnxmask.convert(model))
    orders = itertools.permutations([np.nan, 1, 2])
    assert_matches_source(model, [{"x": np.array(x, np.float32), "m": mask} for x in orders for mask in MASKS[1:]])


SIGN_CONSUMERS = ["y = Reciprocal(w)", "h = Mul(w, one)  y = Div(one, h)", "minus = Neg(one)  y = Pow(w, minus)"]
ZERO_PRODUCERS = [
    MASKED_READ + "u = Neg(s)  w = ScatterND(x, i, u)",
    MASKED_READ + "w = ReduceSum(s)",
    MASKED_READ + "w = ReduceMax(s)",
]


@pytest.mark.parametrize("producer", ZERO_PRODUCERS)
@pytest.mark.parametrize("consumer", SIGN_CONSUMERS)
def test_observable_negative_zero_is_preserved(producer, consumer):
    model = parse_model(f"g (float[n] x, bool[n] m) => (float[?] y) <float one = {{1}}> {{ {producer} {consumer} }}")
    rows = [[0, -0.0, -np.inf], [-0.0, -0.0, -0.0], [np.nan, -1e-45, 0]]
    assert_matches_source(model, [{"x": np.array(x, np.float32), "m": mask} for x in rows for mask in MASKS[1::2]])


@pytest.mark.parametrize("guard", ["Add(w, tiny)", "Clip(w, tiny)", "Max(tiny, w)"])
def test_nonzero_divisor_does_not_block_the_rewrite(guard):
    body = f"{MASKED_READ} w = ReduceSum(s)  d = {guard}  y = Div(x, d)"
    model = parse_model(f"g (float[n] x, bool[n] m) => (float[n] y) <float tiny = {{1e-9}}> {{ {body} }}")
    assert "NonZero" not in list_op_types(onnxmask.convert(model, verify=False))


def test_foreign_fill_preserves_negative_zero_only_if_observable():
    text = "g (float[n] x, bool[n] m, float v) => (float[n] y) { w = aten.masked_fill(x, m, v)  y = %s(w) }"
    feeds = {"x": np.array([0, 0, -0.0], np.float32), "m": MASKS[4], "v": np.float32(-0.0)}
    assert_converts(parse_model(text % "Reciprocal"), feeds, [np.array([-np.inf, np.inf, -np.inf], np.float32)])
    assert list_op_types(onnxmask.convert(parse_model(text % "Exp"))) == ["Where", "Exp"]


@pytest.mark.parametrize(
    ("node", "values", "inverse", "counts"),
    [
        ("aten._unique2(x, yes, yes, yes)", [1, 2, np.nan, np.nan], [1, 2, 0, 3, 1], [1, 2, 1, 1]),
        ("tf.UniqueWithCounts <out_idx = 7> (x)", [2, np.nan, 1, np.nan], [0, 1, 2, 3, 0], [2, 1, 1, 1]),
    ],
)
def test_foreign_unique_treats_nans_as_distinct(node, values, inverse, counts):
    model = parse_model(
        f"g (float[n] x) => (float[?] y, int64[?] i, int64[?] c) <bool yes = {{1}}> {{ y, i, c = {node} }}"
    )
    feeds = {"x": np.array([2, np.nan, 1, np.nan, 2], np.float32)}
    assert_converts(model, feeds, [np.array(values, np.float32), np.array(inverse), np.array(counts)])
    assert onnxmask.convert(model, inputs=feeds).report.verification.verified


@pytest.mark.parametrize(
    ("node", "expected"),
    [
        ("ConstantFill <value = 9007199254740993> (x)", np.int64(2**53 + 1)),
        ("ConstantFill <value = 2.5> (x)", np.float32(2.5)),
        ("ConstantFill <value = 3, dtype = 1> (x)", np.float32(3)),
        ("ConstantFill(x, v)", np.int32(7)),
    ],
)
def test_constant_fill_takes_its_type_from_its_value(node, expected):
    type_name = expected.dtype.name.replace("float32", "float")
    model = parse_model(f"g (float[n] x, int32[1] v) => ({type_name}[n] y) {{ y = {node} }}", 9)
    assert_converts(model, {"x": np.zeros(2, np.float32), "v": np.array([7], np.int32)}, [np.full(2, expected)])
    assert onnxmask.convert(model).report.verification.verified


@pytest.mark.skipif(get_max_opset() < 24, reason="this onnxruntime has no Attention")
@pytest.mark.parametrize(
    ("attributes", "sequence_length", "column_count", "declared"),
    [("", 32, 32, 32), ("", 32, 20, "c"), ("", 32, 1, "c"), ("", 32, 20, 20), ("<scale = 0.0>", 4, 4, 4)],
)
def test_the_standard_attention_follows_its_specification(attributes, sequence_length, column_count, declared):
    tensor, node = f"float[1, 2, {sequence_length}, 8]", f"y = Attention {attributes} (q, q, q, m)"
    model = parse_model(f"g ({tensor} q, float[{sequence_length}, {declared}] m) => ({tensor} y) {{ {node} }}", 24)
    random = np.random.default_rng(0)
    feeds = {
        "q": random.standard_normal((1, 2, sequence_length, 8), np.float32),
        "m": np.zeros((sequence_length, column_count), np.float32),
    }
    feeds["m"][0], feeds["m"][1] = np.finfo(np.float32).min, -np.inf
    # At opset 24, onnxruntime departs from the specification by treating the lowest float as minus infinity.
    reference_mask = np.where(feeds["m"] == np.finfo(np.float32).min, np.float32(-np.inf), feeds["m"])
    (expected,) = onnx.reference.ReferenceEvaluator(model).run(None, feeds | {"m": reference_mask})
    for session in create_converted_sessions(model, target="fast"):
        np.testing.assert_allclose(run_session(session, feeds)[0], expected, atol=1e-5)
