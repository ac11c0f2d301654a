"""Every rule fires on its first case, with a verified result, and does not fire on its near misses."""

import dataclasses
import runpy
from pathlib import Path

import pytest

import onnxmask
from onnxmask.passes import PASS_ORDER, PASSES
from onnxmask.rules import RULE_ORDER, RULES
from tests.support import parse_model, to_proto

CASES = {
    name: cases
    for path in sorted(Path(__file__).parent.rglob("*cases.py"))
    for name, cases in runpy.run_path(path)["CASES"].items()
}


def convert_case(case):
    text, settings = case
    options = {key: settings[key] for key in ("target", "provider", "mask_value", "unpad") if key in settings}
    return onnxmask.convert(
        parse_model(text, **{key: settings[key] for key in settings.keys() - options.keys()}), **options
    ), options


def test_every_rule_has_cases():
    assert CASES.keys() == RULES.keys()
    assert all(rule.summary for rule in RULES.values())


@pytest.mark.parametrize("name", CASES)
def test_rule_fires_and_is_idempotent(name):
    result, options = convert_case(CASES[name][0])
    assert name in result.report.applied
    assert result.report.verification.verified
    # A rule that prepares for --unpad may be tested on a model with no padding, which is reported as a slow problem.
    assert {problem.kind for problem in result.report.problems} <= ({"slow"} if options.get("unpad") else set())
    reconverted = onnxmask.convert(to_proto(result), verify=False, **options)
    assert (reconverted.report.applied, to_proto(reconverted)) == ({}, to_proto(result))


@pytest.mark.parametrize("name", CASES)
def test_rule_is_tried_but_does_not_fire_on_near_misses(name, monkeypatch):
    rule, visited_nodes = RULES[name], []

    def rewrite(node, builder):
        visited_nodes.append(node)
        return rule.rewrite(node, builder)

    monkeypatch.setitem(RULES, name, dataclasses.replace(rule, rewrite=rewrite))
    for case in CASES[name][1:]:
        assert name not in convert_case(case)[0].report.applied, case
    assert visited_nodes


def test_every_rule_and_pass_is_in_the_explicit_order():
    assert [rule.rewrite for rule in RULES.values()] == RULE_ORDER
    assert [graph_pass.find_regions for graph_pass in PASSES.values()] == PASS_ORDER
