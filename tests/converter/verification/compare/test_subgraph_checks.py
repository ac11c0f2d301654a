"""Each rewritten subgraph is checked in isolation."""

import onnx_ir as ir
import pytest

import onnxmask
from onnxmask import pipeline
from onnxmask.rewriter.registry import RULES, Phase, Rule
from tests.support import parse_model

# No input passes this filter, so the outputs alone say nothing of what is done where it passes.
ALWAYS_FALSE_FILTER = """g (float[n] x) => (float[n] y) <float two = {2}> {
    s = Sigmoid(x)  m = Greater(s, two)  y = %s
}"""
MASKED_FILL = ALWAYS_FALSE_FILTER % "aten.masked_fill(x, m, two)"


@pytest.fixture
def install_rule(monkeypatch):
    """Return a function that installs a rule named `injected`, ahead of all other rules."""

    def install(operator, rewrite, phase=Phase.RECOGNIZE):
        others = dict(RULES)
        for name in others:
            monkeypatch.delitem(RULES, name)
        for name, rule in ({"injected": Rule("injected", "", phase, (operator,), rewrite)} | others).items():
            monkeypatch.setitem(RULES, name, rule)

    original_rules = dict(RULES)
    yield install
    monkeypatch.undo()
    RULES.clear()
    RULES.update(original_rules)


def test_correct_rewrite_behind_an_always_false_mask_is_verified():
    verification = onnxmask.convert(parse_model(MASKED_FILL)).report.verification
    assert verification.verified
    assert "1 rewritten part also checked alone" in verification.detail


def test_wrong_rewrite_is_detected_by_mask_overrides_and_attributed_without_replay(install_rule, monkeypatch):
    install_rule(
        "aten::masked_fill", lambda node, builder: builder.Where(node.inputs[1], node.inputs[0], node.inputs[0])
    )
    step_limits, convert = [], pipeline.convert_inlined

    def record_step_limit(source, options, *rest):
        step_limits.append(options.max_steps)
        return convert(source, options, *rest)

    monkeypatch.setattr(pipeline, "convert_inlined", record_step_limit)
    with pytest.raises(onnxmask.MismatchError, match=r"value 'y' differs .* with its masks set mixed") as raised:
        onnxmask.convert(parse_model(MASKED_FILL))
    assert raised.value.rule == "injected"
    assert not any(step_limits)


def test_bisection_names_the_wrong_rule_among_several(install_rule):
    def swap_branches(node, builder):
        x, mask, value = node.inputs
        return builder.Where(mask, x, value)

    install_rule("onnxmask_MaskedFill", swap_branches, Phase.LOWER)
    with pytest.raises(onnxmask.MismatchError) as raised:
        onnxmask.convert(parse_model(MASKED_FILL))
    assert raised.value.rule == "injected"


def test_rewrite_that_drops_an_always_false_mask_is_not_verified(install_rule):
    install_rule("aten::masked_fill", lambda node, builder: builder.Identity(node.inputs[0]))
    verification = onnxmask.convert(parse_model(MASKED_FILL)).report.verification
    assert str(verification).startswith(
        "partly verified: injected at 'y' was not exercised: its mask 'm' was never true"
    )
    assert not verification.verified


def test_overridden_masks_reach_a_rewrite_of_the_selected_rows(install_rule):
    model = parse_model("""g (float[n] x) => (float y) <float two = {2}> {
        s = Sigmoid(x)  m = Greater(s, two)  rows = Compress(x, m)  low = Neg(rows)  y = ReduceSum <keepdims = 0> (low)
    }""")
    install_rule("Neg", lambda node, builder: builder.Abs(node.inputs[0]))
    with pytest.raises(onnxmask.MismatchError, match="Rule 'injected'"):
        onnxmask.convert(model, only=["injected"])


def test_a_branch_that_never_ran_is_named():
    text = """g (float[n] x, bool[n] m) => (float[n] y) <int64 many = {100000}, float one = {1}> {
        size = Size(x)  big = Greater(size, many)
        y = If (big) <then_branch = a () => (float[n] p) { p = aten.masked_fill(x, m, one) },
                      else_branch = b () => (float[n] q) { q = Neg(x) }>
    }"""
    (missed,) = onnxmask.convert(parse_model(text)).report.verification.missed
    assert "node 'p' in its subgraph never ran" in missed
    assert onnxmask.convert(parse_model(text.replace("100000", "9"))).report.verification.verified


def test_a_fault_that_later_nodes_hide_is_still_caught(install_rule):
    model = parse_model(
        "g (float[n] x, bool[n] m, float v) => (float[n] y) { f = aten.masked_fill(x, m, v)  y = Sign(f) }"
    )

    def scale_fill_value(node, builder):
        x, mask, value = node.inputs
        return builder.Where(mask, builder.Mul(value, builder.constant(1.001, ir.DataType.FLOAT)), x)

    install_rule("aten::masked_fill", scale_fill_value)
    with pytest.raises(onnxmask.MismatchError, match="value 'f'"):
        onnxmask.convert(model)


def test_two_models_that_differ_where_no_input_reaches_are_partly_verified():
    verification = onnxmask.verify(
        parse_model(ALWAYS_FALSE_FILTER % "Where(m, two, x)"), parse_model(ALWAYS_FALSE_FILTER % "Where(m, s, x)")
    )
    assert verification.missed == (
        "the models differ in 'y' with its masks set mixed, and no input propagated that to an output",
    )


def test_two_models_may_use_one_name_for_two_things():
    text = "g (float[n] x, float[n] z, bool[n] k) => (float[n] y) { m = %s(k)  y = Where(m, %s) }"
    assert onnxmask.verify(parse_model(text % ("Identity", "x, z")), parse_model(text % ("Not", "z, x"))).verified


def test_end_to_end_comparison_covers_only_the_branches_that_ran():
    text = """g (float[n] x) => (float[n] y) <int64 many = {%d}> {
        size = Size(x)  big = Greater(size, many)
        y = If (big) <then_branch = a () => (float[n] p) { p = %s(x) },
                      else_branch = b () => (float[n] q) { q = Neg(x) }>
    }"""
    (missed,) = onnxmask.verify(
        parse_model(text % (9999, "Abs")), parse_model(text % (9999, "Relu")), tolerance=0
    ).missed
    assert "node 'p' in its subgraph never ran" in missed
    assert onnxmask.verify(parse_model(text % (9, "Identity")), parse_model(text % (9, "Max")), tolerance=0).verified


def test_mask_from_top_k_is_not_overridden(install_rule):
    model = parse_model("""g (float[n, 4] x) => (int64[n] y)
        <int64[1] two = {2}, int64 zero = {0}, int64[1] last = {1}> {
        best, experts = TopK(x, two)  m = Equal(experts, zero)  c = Cast <to = 7> (m)
        y = ReduceSum <keepdims = 0> (c, last)
    }""")
    install_rule("ReduceSum", lambda node, builder: builder.ReduceMax(*node.inputs, keepdims=0))
    assert onnxmask.convert(model, inputs={"x": [[0, 1, 2, 3], [3, 2, 1, 0]]}).report.verification.verified


INNER_COMPARISON = "g (float[n] x) => (bool[n] y) <float c = {%s}> { s = Sigmoid(x)  y = %s(s, c) }"


def test_inner_comparison_is_checked_at_its_threshold(install_rule):
    model = parse_model(INNER_COMPARISON % (0.3217, "aten.gt"))
    assert onnxmask.convert(model).report.verification.verified
    install_rule("aten::gt", lambda node, builder: builder.GreaterOrEqual(*node.inputs))
    with pytest.raises(onnxmask.MismatchError, match="with values set on its thresholds"):
        onnxmask.convert(model)


def test_models_with_slightly_different_thresholds_are_not_verified():
    (missed,) = onnxmask.verify(
        parse_model(INNER_COMPARISON % (0.3217, "Greater")), parse_model(INNER_COMPARISON % (0.3217001, "Greater"))
    ).missed
    assert "differ in 'y' with values set on its thresholds" in missed
