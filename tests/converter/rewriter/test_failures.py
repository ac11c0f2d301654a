"""An exception in a rule or pass is an internal error, unless a malformed node explains it."""

import dataclasses

import numpy as np
import onnx
import pytest

import onnxmask
from onnxmask.diagnostics.inspection import Inspector
from onnxmask.passes import PASSES
from onnxmask.passes.static_shapes.state import HANDLERS
from onnxmask.report import DeclineKind
from onnxmask.rewriter.registry import Phase, Rule
from onnxmask.rules import RULES
from tests.support import parse_model, run_cli

NEGATE = parse_model("g (float[n] x) => (float[n] y) { y = Neg(x) }")
COMPRESS = parse_model("g (float[n] x, bool[n] m) => (float[?] y) { y = Compress(x, m) }")
FEEDS = {"x": np.float32([1, -2])}


def make_failing_function(error):
    def raise_error(*_):
        raise error

    return raise_error


def add_rule(monkeypatch, op_type, rewrite, phase=Phase.SIMPLIFY):
    monkeypatch.setitem(RULES, "buggy", Rule("buggy", "", phase, (op_type,), rewrite))


@pytest.mark.parametrize("phase", [Phase.RECOGNIZE, Phase.SIMPLIFY, Phase.LEGALIZE])
@pytest.mark.parametrize("error_type", [AttributeError, TypeError, IndexError, ValueError, NameError, AssertionError])
def test_a_bug_in_a_rule_is_an_internal_error_that_names_the_rule(error_type, phase, monkeypatch):
    add_rule(monkeypatch, "Neg", make_failing_function(error_type("oops")), phase)
    expected = rf"internal error in 'buggy' at node 'y': {error_type.__name__}\('oops'\) \(test_failures.py:\d+\)"
    with pytest.warns(RuntimeWarning, match=expected):
        report = onnxmask.convert(NEGATE, verify=False).report
    assert [(declined.rule, declined.kind) for declined in report.declined] == [("buggy", DeclineKind.INTERNAL_ERROR)]
    assert list(report.to_dict()["declined"][0]) == ["rule", "node", "reason"]
    assert "malformed" not in str(report)


def test_an_invalid_return_value_is_an_internal_error(monkeypatch):
    add_rule(monkeypatch, "Neg", lambda node, builder: 7)
    with pytest.warns(RuntimeWarning, match="internal error in 'buggy'"):
        onnxmask.check(NEGATE)


def test_a_bug_on_a_framework_operator_is_an_internal_error(monkeypatch):
    add_rule(monkeypatch, "aten::digamma", lambda node, builder: node.missing_attribute)
    with pytest.warns(RuntimeWarning, match="internal error in 'buggy' at node 'y': AttributeError"):
        onnxmask.check(parse_model("g (float[n] x) => (float[n] y) { y = aten.digamma(x) }"))


@pytest.mark.parametrize("producer", ['Softmax <axis = "a"> (x)', "Softmax <axis = 5> (x)", "Add(x)"])
def test_an_exception_near_a_malformed_node_names_that_node(producer, monkeypatch, recwarn):
    add_rule(monkeypatch, "Neg", make_failing_function(TypeError("oops")))
    model = parse_model(f"g (float[n] x) => (float[n] y) {{ t = {producer}  y = Neg(t) }}")
    (declined,) = (entry for entry in onnxmask.convert(model, verify=False).report.declined if entry.rule == "buggy")
    assert declined.kind == DeclineKind.MALFORMED_NODE
    assert declined.reason.startswith("node 't'")
    assert not recwarn


def test_a_malformed_model_gets_a_one_line_error(tmp_path):
    model = parse_model('g (int64[n, 2] x) => (int64[m, 2] y) { y = Unique <axis = "a"> (x) }')
    onnx.save(model, tmp_path / "model.onnx")
    process = run_cli("check", tmp_path / "model.onnx")
    assert (process.returncode, process.stderr.count("\n")) == (1, 1)
    assert process.stderr.startswith("error: node 'y' (Unique) is malformed: Mismatched attribute type")


def test_a_bug_in_a_requested_pass_raises(monkeypatch):
    monkeypatch.setitem(HANDLERS, "Compress", make_failing_function(AttributeError("oops")))
    for function in (onnxmask.convert, onnxmask.InferenceSession):
        with pytest.raises(onnxmask.InternalError, match="internal error in 'pad_to' at node 'y'") as raised:
            function(COMPRESS, pad_to=3)
        assert raised.value.rule == "pad_to"


def test_a_session_runs_despite_a_bug_in_a_rule_and_a_pass(monkeypatch):
    raise_error = make_failing_function(TypeError("oops"))
    add_rule(monkeypatch, "Neg", raise_error)
    monkeypatch.setitem(PASSES, "unpad", dataclasses.replace(PASSES["unpad"], find_regions=raise_error))
    with pytest.warns(RuntimeWarning, match="internal error"):
        session = onnxmask.InferenceSession(NEGATE)
    assert session.run(None, FEEDS)[0].tolist() == [-1, 2]
    assert [declined.rule for declined in session.report.declined] == ["buggy", "unpad"]


def test_a_session_runs_the_source_after_a_bug_that_stops_the_conversion(monkeypatch):
    monkeypatch.setattr(Inspector, "inspect_node", make_failing_function(AttributeError("oops")))
    with pytest.raises(onnxmask.InternalError):
        onnxmask.convert(NEGATE)
    with pytest.warns(RuntimeWarning, match="without conversion: internal error in the diagnostics"):
        session = onnxmask.InferenceSession(NEGATE)
    assert session.run(None, FEEDS)[0].tolist() == [-1, 2]
    assert "internal error" in session.report.notes[0]
