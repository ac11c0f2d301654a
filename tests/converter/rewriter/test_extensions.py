"""Rules and passes that are registered through `onnxmask.rewriter`."""

import pytest

import onnxmask
from onnxmask import rewriter
from onnxmask.passes import PASSES
from onnxmask.rewriter import Declined, Phase, graph_pass, rule
from onnxmask.rules import RULES
from tests.support import parse_model, run_python

BOOL_WHERE = parse_model("g (bool[n] m) => (bool[n] y) { y = Where(m, m, m) }")


@pytest.fixture(autouse=True)
def unregister_extension():
    yield
    RULES.pop("extension", None)
    PASSES.pop("extension", None)


def test_every_exported_name_is_defined_and_every_function_is_documented():
    exported = [getattr(rewriter, name) for name in rewriter.__all__]
    assert all(item.__doc__ for item in exported if callable(item))


def test_an_extension_runs_after_a_built_in_rule_that_matches_any_operator():
    assert RULES["wider_type"].op_types == (rewriter.ANY_OP_TYPE,)
    dtypes = []

    @rule(name="extension", phase=Phase.LEGALIZE, op_types=["Where"])
    def record_dtype(node, builder):
        dtypes.append(rewriter.get_dtype(node.outputs[0]).name)

    onnxmask.convert(BOOL_WHERE, verify=False)
    assert dtypes
    assert "BOOL" not in dtypes


def test_an_extension_that_is_registered_before_the_built_in_rules_follows_them():
    process = run_python("""
from onnxmask.rewriter import Phase, rule
rule(name="extension", phase=Phase.RECOGNIZE, op_types=["Where"])(lambda node, builder: None)
from onnxmask.rules import RULES
print(list(RULES)[-1])""")
    assert process.stdout == "extension\n"


def test_an_extension_may_redefine_its_own_name_but_not_a_built_in_one():
    for _ in range(2):
        rule(name="extension", phase=Phase.FUSE, op_types=["Where"])(lambda node, builder: None)
    for name in ("lower", "unpad"):
        with pytest.raises(onnxmask.UsageError, match=f"two rules or passes are named '{name}'"):
            rule(name=name, phase=Phase.FUSE, op_types=["Where"])(lambda node, builder: None)


def test_op_types_must_not_be_a_string():
    with pytest.raises(TypeError, match="must be a list"):
        rule(name="extension", phase=Phase.FUSE, op_types="Where")


def test_a_pass_declines_with_the_type_that_the_report_lists():
    @graph_pass(name="extension")
    def decline_first_node(graph, config):
        yield Declined("unsupported", ir_node=graph[0])

    report = onnxmask.convert(BOOL_WHERE, verify=False).report
    assert report.declined == [Declined("unsupported", rule="extension", node="y")]
