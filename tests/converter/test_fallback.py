"""An optional rewrite is disabled if onnxruntime cannot load its result."""

import dataclasses

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest

import onnxmask
from onnxmask.rules import RULES
from tests.converter.rules.model_text import MASKED_READ
from tests.support import assert_equal, parse_model, run_model

# Once `x` has one consumer, onnxruntime quantizes it again, with a zero point of the wrong type.
QUANTIZED_VIEW = """g (float[n] a, float[k] b) => (int64 y, float[k] w) <float step = {0.04}, int8 origin = {0},
    float zero = {0}> { q = QuantizeLinear(a, step, origin)  d = DequantizeLinear(q, step, origin)  dims = Shape(b)
    x = Reshape(d, dims)  c = Cast <to = 1> (x)  m = Greater(c, zero) %s y = Size(s)
    other = IsNaN(b)  f = ConstantOfShape(dims)  w = Where(other, f, b) }"""
FEEDS = {"a": np.float32([1, -1, 2]), "b": np.float32([np.nan, 1, 2])}


@pytest.mark.parametrize("target", ["standard", "fast"])
@pytest.mark.parametrize("verify", [True, False])
def test_an_optimizer_bug_disables_only_the_rewrite_that_exposes_it(target, verify):
    source = parse_model(QUANTIZED_VIEW % MASKED_READ, 21)
    result = onnxmask.convert(source, target, verify=verify)
    assert not result.report.problems
    assert result.report.verification.verified == verify
    assert result.report.applied
    assert_equal(run_model(result, FEEDS), run_model(source, FEEDS))


def test_check_and_session_disable_the_same_rewrite():
    source = parse_model(QUANTIZED_VIEW % MASKED_READ, 21)
    assert not [finding for finding in onnxmask.check(source) if finding.kind == "fails to load"]
    session = onnxmask.InferenceSession(source, target="standard")
    assert [declined.rule for declined in session.report.declined if "would not load" in declined.reason] == [
        "masked_count"
    ]
    assert_equal(session.run(None, FEEDS), run_model(source, FEEDS))


def test_two_faulty_rules_are_both_disabled_and_repairs_stay(monkeypatch):
    def build_unloadable(node, builder):
        return builder.Reshape(node.inputs[0], builder.constant([1.5], ir.DataType.FLOAT))

    for name in ("masked_count", "masked_reduction"):
        monkeypatch.setitem(RULES, name, dataclasses.replace(RULES[name], rewrite=build_unloadable))
    source = parse_model("""g (float[n] x, bool[n] m) => (int64 count, float[1] total, bool[n] either) {
        count = Size(x)  total = ReduceSum(x)  either = Add(m, m) }""")
    report = onnxmask.convert(source).report
    assert (report.applied, report.verification.verified) == ({"bool_operand": 1}, True)
    assert {declined.rule for declined in report.declined} == {"masked_count", "masked_reduction"}


def test_a_session_on_the_kernels_retries_with_the_same_options():
    source = parse_model(QUANTIZED_VIEW % MASKED_READ, 21)
    for session_options in (None, ort.SessionOptions()):
        session = onnxmask.InferenceSession(source, session_options)
        assert session.report.target == "fast"
        assert_equal(session.run(None, FEEDS), run_model(source, FEEDS))
