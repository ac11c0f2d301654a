"""Verdicts, attribution of a mismatch to a rule, and generated inputs."""

import dataclasses

import numpy as np
import onnx_ir as ir
import pytest

import onnxmask
from onnxmask.cli import commands
from onnxmask.model.loading import load_model
from onnxmask.options import Options
from onnxmask.rewriter.registry import RULES
from onnxmask.verification.inputs import generation
from tests.support import MODELS, parse_model

CLEANER = MODELS / "token_cleaner.onnx"
WRITE = """g (float[n] x, bool[n] m) => (float[n] y) {
    i = NonZero(m)  t = Transpose(i)  count = Shape <end = 1> (t)  v = ConstantOfShape(count)  y = ScatterND(x, t, v)
}"""


def corrupt_rule(monkeypatch, name, corrupt):
    """Make the rule `name` return `corrupt(builder, result)`, through `monkeypatch`."""
    rule = RULES[name]

    def rewrite(node, builder):
        result = rule.rewrite(node, builder)
        return result and corrupt(builder, result if isinstance(result, ir.Value) else result[0])

    monkeypatch.setitem(RULES, name, dataclasses.replace(rule, rewrite=rewrite))


def test_wrong_rule_is_named_and_no_model_is_written(monkeypatch, tmp_path):
    corrupt_rule(monkeypatch, "masked_write_of_scalar", lambda builder, value: builder.Abs(value))
    with pytest.raises(onnxmask.MismatchError, match="Rule 'masked_write_of_scalar' caused this") as raised:
        commands.run_command(
            "convert", Options(), {"model": CLEANER, "output": tmp_path / "out.onnx", "as_json": False}
        )
    assert raised.value.exit_status == 1
    assert [path.name for path in tmp_path.iterdir()] == ["out.onnx.mismatch.npz"]
    with pytest.raises(onnxmask.MismatchError):
        onnxmask.convert(CLEANER, inputs=tmp_path / "out.onnx.mismatch.npz")


def test_copied_data_must_be_exact_even_after_arithmetic(monkeypatch):
    corrupt_rule(
        monkeypatch,
        "where_of_fill",
        lambda builder, value: builder.Mul(value, builder.constant(1 + 2**-23, ir.DataType.FLOAT)),
    )
    model = parse_model(
        "g (float[n, n] x, bool[n, n] m) => (float[n, n] y) "
        "{ s = MatMul(x, x)  d = Shape(m)  f = ConstantOfShape(d)  y = Where(m, f, s) }"
    )
    with pytest.raises(onnxmask.MismatchError) as raised:
        onnxmask.convert(model)
    assert raised.value.rule == "where_of_fill"


def test_a_result_that_does_not_load_is_a_mismatch(monkeypatch):
    corrupt_rule(monkeypatch, "mask_value", lambda builder, value: builder.Sqrt(builder.Shape(value)))
    source = parse_model("""g (float[n] x, bool[n] m) => (float[n] y) <float low = {-1e4}>
        { s = Where(m, x, low)  y = Softmax(s) }""")
    with pytest.raises(onnxmask.MismatchError, match="the source loads but the converted model does not"):
        onnxmask.verify(source, onnxmask.convert(source, verify=False, mask_value=-30).model)


def test_a_repair_that_does_not_load_is_a_problem(monkeypatch):
    corrupt_rule(monkeypatch, "unreliable_unique", lambda builder, value: builder.Sqrt(builder.Shape(value)))
    report = onnxmask.convert(parse_model("g (float[n] x) => (float[?] y) { y = Unique(x) }")).report
    assert not report.verification.verified
    assert report.problems


def build_mask_model(body):
    return parse_model(
        f"g (float[n] x, bool[n] m) => (float[?] y) {{ zero = Constant <value = float {{0}}> ()  {body} }}"
    )


@pytest.mark.parametrize(
    "body",
    [
        "c = Cast <to = 1> (m)  y = Mul(c, x)",  # differs only on NaN and infinity
        "all = ReduceMin(m)  w = Where(m, x, zero)  y = Where(all, zero, w)",  # only an all-true mask
        "any = ReduceMax(m)  w = Where(m, x, zero)  y = Where(any, w, x)",  # only an all-false mask
        "w = Where(m, x, zero)  a = Constant <value_ints = [0]> ()  b = Constant <value_ints = [2]> () "
        "y = Slice(w, a, b)",  # only a second size
    ],
)
def test_input_sets_distinguish_nearly_equivalent_models(body):
    source, other = build_mask_model("y = Where(m, x, zero)"), build_mask_model(body)
    source.opset_import[0].version = other.opset_import[0].version = 20
    with pytest.raises(onnxmask.MismatchError, match="output 'y'"):
        onnxmask.verify(source, other)


@pytest.mark.parametrize("dtype", ["float", "bfloat16", "string"])
def test_a_source_that_cannot_load_is_checked_against_definitions(dtype):
    model = parse_model(
        f"g ({dtype}[n] x, bool[n] m) => ({dtype}[?] y) "
        "{ s = aten.masked_select(x, m)  y = Concat <axis = 0> (s, x) }"
    )
    verification = onnxmask.convert(model).report.verification
    assert verification.verified
    assert "NumPy definitions" in verification.detail


@pytest.mark.parametrize("selection", ["Where(m, r, x)", "aten.where(m, r, x)"])
def test_both_models_generate_the_same_random_numbers(selection):
    assert onnxmask.convert(
        build_mask_model(f"r = RandomNormalLike(x)  y = {selection}"), "fast"
    ).report.verification.verified


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("g (float[] x) => (float[] y) { y = Neg(x) }", "--input-shape"),
        ("g (seq(float[2]) x) => (int64 y) { y = SequenceLength(x) }", "--inputs"),
        ("g (float[100000, 100000] x) => (float[?, ?] y) { y = Neg(x) }", "--inputs"),
        (
            "g (float[n] x) => (float[1001] y) { d = Constant <value = int64[1] {1001}> ()  y = Reshape(x, d) }",
            "--input-shape",
        ),
        ("g (float[n] x) => (float[n] y) { y = local.Unknown(x) }", "cannot load"),
    ],
)
def test_unverified_result_gives_the_reason(text, reason):
    verification = onnxmask.convert(parse_model(text)).report.verification
    assert str(verification).startswith("not verified")
    assert reason in verification.detail


def test_user_shape_allows_verification():
    model = parse_model(
        "g (float[n] x) => (float[1001] y) { d = Constant <value = int64[1] {1001}> ()  y = Reshape(x, d) }"
    )
    assert "(1 size)" in onnxmask.convert(model, input_shapes={"x": [1001]}).report.verification.detail


def test_generated_inputs_suit_a_language_model():
    text = """g (int64[batch, seq] input_ids, int64[batch, seq] token_type_ids, int64[batch, total] attention_mask,
        float[batch, 2, past, 4] past_key, int64[batch] lengths, float[900] words, float[2] types) => (float[?, ?] y) {
        a = Gather(words, input_ids)  b = Gather(types, token_type_ids)  y = Add(a, b)
    }"""
    for spec in generation.REGULAR_SPECS:
        feeds = generation.load_or_generate_inputs(
            load_model(parse_model(text)), generation.VerificationConfig(None, {}), spec
        )
        batch_size, sequence_length = feeds["input_ids"].shape
        assert feeds["attention_mask"].shape == (batch_size, feeds["past_key"].shape[2] + sequence_length)
        assert set(np.unique(feeds["attention_mask"])) | set(np.unique(feeds["token_type_ids"])) <= {0, 1}
        assert (feeds["input_ids"].max() < 900, feeds["lengths"].max()) == (True, sequence_length)


def test_dims_that_are_formulas_are_evaluated():
    model = parse_model("g (float[m] y, float[n] x) => (float[?] z) { z = Neg(x) }")
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "2*n + 1"
    feeds = generation.load_or_generate_inputs(load_model(model), generation.VerificationConfig(None, {}))
    assert len(feeds["y"]) == 2 * len(feeds["x"]) + 1


def test_seed_determines_the_inputs():
    first, repeated, other = (
        generation.load_or_generate_inputs(load_model(CLEANER), generation.VerificationConfig(None, {}, seed))["scores"]
        for seed in (1, 1, 2)
    )
    assert (first == repeated).all()
    assert (first != other).any()


def test_models_with_other_interfaces_do_not_match():
    with pytest.raises(onnxmask.MismatchError, match="different inputs"):
        onnxmask.verify(CLEANER, MODELS / "attention.onnx")
