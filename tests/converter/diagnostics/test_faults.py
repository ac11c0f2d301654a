"""Tests of the faults that are detected without running the model."""

import onnx
import pytest

import onnxmask
from onnxmask.rewriter.registry import Phase
from onnxmask.rules import RULES
from tests.support import parse_model, run_cli

STEPS = "<int64[1,3] steps = {0, 1, 2}, float zero = {0}>"
PADDED = "m = Less(steps, lengths)"


def find_frozen_sizes(text):
    return [finding for finding in onnxmask.check(parse_model(text)) if finding.kind == "frozen size"]


@pytest.mark.parametrize(
    "text",
    [
        f"g (float[2,t] x, int64[2,1] lengths) => (float[2,t] y) {STEPS} {{ {PADDED}  y = Where(m, x, zero) }}",
        f"g (float[2,t] x, int64[2,1] lengths) => (float[2,t] y) {STEPS} {{ {PADDED} f = Cast<to=1>(m) y = Mul(x,f) }}",
        f"""g (float[2,t,8] x, int64[2,1] lengths) => (float[2,t,8] y) {STEPS} {{
            {PADDED}  last = Constant<value_ints=[2]>()  u = Unsqueeze(m, last)  y = Where(u, x, zero) }}""",
        "g (float[t,t] x) => (float[t,t] y) <float[3,3] m = {0,-1e9,-1e9, 0,0,-1e9, 0,0,0}> { y = Add(x, m) }",
        "g (float[t,t] x) => (float[t,t] y) <bool[3,3] m = {1,0,0, 1,1,0, 1,1,1}> { y = Where(m, x, x) }",
        """g (float[b,1,t] x, bool[b,1,3] m) => (float[b,1,?] y) {
            p = MaxPool<kernel_shape=[2], strides=[2]>(x)  r = Relu(p)  y = Where(m, r, r) }""",
        "g (float[t,8] x, bool[3] m) => (float[?,8] y) { i = NonZero(m)  j = Transpose(i)  y = GatherND(x, j) }",
        "g (float[b,t] x, float[b,3] attention_mask) => (float[b,t] y) { y = Mul(x, attention_mask) }",
    ],
)
def test_frozen_mask_is_a_finding_but_not_a_problem(text):
    (finding,) = find_frozen_sizes(text)
    assert (finding.node, finding.fixed) == ("y", False)
    assert "fixed length 3 on the dynamic axis 't'" in finding.reason
    assert not onnxmask.convert(parse_model(text), verify=False).report.problems


@pytest.mark.parametrize(
    "text",
    [
        f"g (float[b,3] x, int64[b,1] lengths) => (float[b,3] y) {STEPS} {{ {PADDED}  y = Where(m, x, zero) }}",
        "g (float[b,t] x, bool[b,1] m) => (float[b,t] y) <float z = {0}> { y = Where(m, x, z) }",
        "g (float[b,h] x) => (float[b,h] y) <float[3] bias = {1, 2, 3}> { y = Add(x, bias) }",
        "g (float[b,h] x) => (float[b,h] y) <float[3] bias = {0, 0, 0}> { y = Add(x, bias) }",
        "g (float[b,h] x) => (float[b,h] y) <bool[3] m = {1, 0, 1}, float z = {0}> { y = Where(m, x, z) }",
        "g (float[3,t] x, bool[3] m) => (float[?,t] y) { i = NonZero(m)  j = Transpose(i)  y = GatherND(x, j) }",
        "g (float[?] x, int64[1] s, bool[3] m) => (float[?] y) { r = Reshape(x, s)  y = Where(m, r, r) }",
    ],
)
def test_other_fixed_sizes_are_not_frozen_masks(text):
    assert not find_frozen_sizes(text)


def test_a_mask_node_that_stays_on_the_cpu_is_a_problem():
    model = parse_model("g (bool[n] m, int64[1] k) => (bool[?] y) { y = Tile(m, k) }")
    legalize_rules = [rule.name for rule in RULES.values() if rule.phase == Phase.LEGALIZE]
    (problem,) = onnxmask.convert(model, provider="cuda", verify=False, skip=legalize_rules).report.problems
    assert (problem.kind, problem.operator) == ("runs on the CPU", "Tile")


def test_string_node_on_the_cpu_is_a_warning(tmp_path):
    onnx.save(
        parse_model("g (bool[n] m, string[n] a, string[n] b) => (string[n] y) { y = Where(m, a, b) }"), tmp_path / "m"
    )
    process = run_cli("convert", "m", "-o", "out", "--provider", "cuda", "--no-verify", cwd=tmp_path)
    assert (process.returncode, process.stderr) == (0, "warning: node 'y' stays on the CPU, where strings always run\n")


SELECTIONS = (
    "g (float[n] x, bool[n] m) => (float[?] y, float[?] z) {{ a = Compress(x, m)  y = {}(a)  z = Compress(x, m) }}"
)


def list_shape_hints(text):
    return [finding.why_not for finding in onnxmask.check(parse_model(text)) if finding.kind == "data-dependent shape"]


def test_pad_to_is_suggested_only_where_it_works():
    assert list_shape_hints(SELECTIONS.format("Neg")) == ["--pad-to N makes it static"] * 2
    first_hint, second_hint = list_shape_hints(SELECTIONS.format("local.Mine"))
    assert (first_hint.startswith("--pad-to stops at node 'y'"), second_hint) == (True, "")


def test_declined_pad_to_is_a_problem_even_without_a_remaining_selection():
    model = parse_model("""g (float[1,n,4] boxes, float[1,1,n] scores) => (int64[?,3] y) <int64 max_boxes = {9}> {
        kept = NonMaxSuppression(boxes, scores, max_boxes)  y = local.Mine(kept) }""")
    (problem,) = onnxmask.convert(model, pad_to=4, verify=False).report.problems
    assert "stops at node 'y'" in problem.why_not
