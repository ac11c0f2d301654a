"""A node that still fails to run because its repair was skipped is reported as a failure, not as a mismatch."""

import itertools

import pytest

import onnxmask
from tests.converter.rules.test_every_rule import CASES
from tests.converter.verification.test_verification import corrupt_rule
from tests.support import parse_model

TARGETS = ["standard", "fast"]
EMPTY_RESHAPE = """g (float[n, 4] x, bool[n] m) => (float[?, ?] y) <int64[3] shape = {0, -1, 2}> {
    rows = Compress <axis = 0> (x, m)  cube = Reshape(rows, shape)  y = Flatten(cube)
}"""


@pytest.mark.parametrize(
    ("rule", "target"),
    [
        *itertools.product(["expand_keeping_size", "repeated_row"], TARGETS),
        ("attention_mask_for_each_key", "standard"),  # the fast target's kernel accepts these masks
        ("attention_mask_for_each_query", "standard"),
    ],
)
def test_skipped_repair_is_reported_as_a_remaining_failure(rule, target):
    text, options = CASES[rule][0]
    report = onnxmask.convert(parse_model(text, **options), target, skip=[rule]).report
    assert not report.verification.verified
    assert "the model still fails to run" in report.verification.detail
    assert [(problem.kind, problem.node) for problem in report.problems] == [("fails to run", "y")]


@pytest.mark.parametrize("target", TARGETS)
def test_input_sets_that_still_run_are_compared(target):
    model = parse_model(EMPTY_RESHAPE)
    repaired = onnxmask.convert(model, target).report.verification
    verification = onnxmask.convert(model, target, skip=["empty_reshape"]).report.verification
    assert (repaired.verified, verification.verified) == (True, False)
    assert verification.missed[0].startswith("the model still fails to run on some inputs (node 'cube' (Reshape)")
    assert 0 < verification.runs < repaired.runs


def test_model_that_fails_on_every_input_is_not_verified():
    model = parse_model("g (float[n, 1] x) => (float[n, 3] y) <int64[2] shape = {-1, 3}> { y = Expand(x, shape) }")
    verification = onnxmask.convert(model, skip=["expand_keeping_size"], inputs={"x": [[1], [2]]}).report.verification
    assert str(verification).startswith("not verified: the model still fails to run: node 'y' (Expand)")


def test_wrong_rewrite_beside_a_skipped_repair_is_a_mismatch(monkeypatch):
    model = parse_model("""g (float[n, 1] x, bool[n, 1] m, float v) => (float[n, 3] y) <int64[2] shape = {-1, 3}> {
        filled = aten.masked_fill(x, m, v)  y = Expand(filled, shape)
    }""")
    corrupt_rule(monkeypatch, "aten_masked_fill", lambda builder, value: builder.Reshape(value, [1001]))
    with pytest.raises(onnxmask.MismatchError) as raised:
        onnxmask.convert(model, skip=["expand_keeping_size"])
    assert raised.value.rule == "aten_masked_fill"
