"""Tests of the pad_to pass: its outputs, its reports, and the nodes at which it declines."""

import dataclasses

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import onnxmask
from onnxmask.analysis.shape_inference import init_model_info
from onnxmask.graph.nodes import list_values
from onnxmask.passes import PASSES
from onnxmask.passes.static_shapes import find_unpaddable_selection
from onnxmask.rewriter.builder import TargetConfig
from onnxmask.rewriter.graph_rewriter import GraphRewriter
from tests.converter.passes.static_shapes.support import convert_padded, create_cpu_session
from tests.support import (
    NUMERIC_DTYPES,
    assert_equal,
    create_session,
    list_op_types,
    parse_model,
    run_model,
    run_session,
    sample_array,
    to_onnx_dtype,
    to_proto,
)

GRAPH_TEMPLATE = """g (float[n, 3] x, bool[n] m, int64[n] ids, float[k, 3] table) => (%s) {
    zero = Constant <value = int64[1] {0}> ()  one = Constant <value = int64[1] {1}> ()
    w = Constant <value = float[3, 2] {1, 2, 3, 4, 5, 6}> ()
    z = NonZero(m)  i = Squeeze(z, zero)  s = Gather(x, i)  %s
}"""
ROW_WISE = {
    "elementwise": ("float[?, 3] y", "e = Exp(s)  y = Div(e, s)"),
    "softmax in a row": ("float[?, 3] y", "y = Softmax(s)"),
    "matrix product": ("float[?, 2] y", "y = MatMul(s, w)"),
    "matrix product from the left": ("float[2, ?] y", "t = Transpose(s)  v = Transpose(w)  y = MatMul(v, t)"),
    "sum of each row": ("float[?] y", "y = ReduceSum <keepdims = 0> (s, one)"),
    "transpose and concat": ("float[6, ?] y", "t = Transpose(s)  y = Concat <axis = 0> (t, t)"),
    "lookup": ("float[?, 3] y", "c = Gather(ids, i)  back = Sub(c, one)  y = Gather(table, back)"),
    "indices too": ("int64[?] i, float[?, 3] s", ""),
    "fill in its shape": (
        "float[?, 3] y",
        "d = Shape(s)  f = ConstantOfShape <value = float[1] {2}> (d)  y = Concat <axis = 0> (f)",
    ),
    "its length as a number": ("float[?, 3] s, int64 y, int64[2] d", "y = Size(s)  d = Shape(s)"),
    "unique": ("int64[?] y, int64[n] inverse, int64[?] c", "y, first, inverse, c = Unique(ids)"),
}


@pytest.mark.parametrize("case", ROW_WISE.values(), ids=ROW_WISE)
@pytest.mark.parametrize("target", ["standard", "fast"])
def test_padded_outputs_match_with_zero_some_and_overflowing_rows(case, target):
    model = parse_model(GRAPH_TEMPLATE % case)
    if "Unique" in case[1]:
        del model.graph.node[:6]
    result = onnxmask.convert(model, target, pad_to=3)
    onnx.checker.check_model(to_proto(result), full_check=True)
    assert not result.report.problems
    assert not {"NonZero", "Compress", "Unique", "MaskedSelect"} & {
        name.removeprefix("onnxmask_") for name in list_op_types(result)
    }
    names = [value.name for value in result.model.graph.outputs]
    for row_count, true_count in [(0, 0), (6, 0), (6, 2), (6, 3), (6, 5)]:
        x = np.random.default_rng(0).normal(size=(row_count, 3)).astype(np.float32)
        feeds = {
            "x": x,
            "m": np.arange(row_count)[::-1] < true_count,
            "ids": np.arange(row_count) % max(true_count, 1) + 1,
            "table": x[:true_count],
        }
        actual = dict(zip(names, run_model(result, feeds, kernels=True), strict=True))
        for name, expected in zip(names, run_model(model, feeds), strict=False):
            if f"{name}_count" in actual:
                axis = int("Transpose" in case[1])
                assert (actual[f"{name}_count"], actual[name].shape[axis]) == (expected.shape[axis], 3)
                actual[name], expected = (
                    np.take(array, range(min(expected.shape[axis], 3)), axis) for array in (actual[name], expected)
                )
            np.testing.assert_allclose(actual[name], expected, rtol=1e-6)


UNSUPPORTED = {
    "Trilu": ("float[?, 3] y", "y = Trilu(s)"),
    "Squeeze": ("float[?, ?] y", "y = Squeeze(s)"),
    "TopK": ("float[?, 3] y", "d = Shape(i)  y, p = TopK <axis = 0, sorted = 0> (s, d)"),
    "ConstantOfShape": ("float[?] y, int64[?] i", "d = Shape(i)  e = Pow(d, d)  y = ConstantOfShape(e)"),
    "GatherElements": ("float[?, 1] y", "t = Transpose(z)  y = GatherElements <axis = 1> (x, t)"),
    "Loop": (
        "float[?, 3] y",
        """y = Loop(one, "", s) <body = b (int64 turn, bool go, float[?, 3] a) => (bool on, float[?, 3] r) {
            on = Identity(go)  r = Neg(a) }>""",
    ),
    "If": (
        "float[?, 3] y",
        """flag = Gather(m, zero)  y = If(flag) <then_branch = a () => (float[?, 3] r) { r = Neg(s) },
            else_branch = b () => (float[?, 3] e) { e = Abs(s) }>""",
    ),
}


@pytest.mark.parametrize("name", UNSUPPORTED)
def test_unsupported_node_is_reported_and_model_still_runs(name):
    model = parse_model(GRAPH_TEMPLATE % UNSUPPORTED[name])
    result = onnxmask.convert(model, pad_to=3, verify=False)
    assert "pad_to" not in result.report.applied
    assert sum(f"node 'y' ({name})" in str(problem) for problem in result.report.problems) == 1
    x = np.arange(9, dtype="f").reshape(3, 3)
    feeds = {"x": x, "m": [True, False, True], "ids": [0, 1, 2], "table": x}
    assert_equal(run_model(result, feeds), run_model(model, feeds))


def find_unpaddable_in_model(model):
    loaded = ir.from_proto(model)
    init_model_info(loaded)
    GraphRewriter(loaded.graph, TargetConfig(18)).apply_rules(())
    uses = [len(value.uses()) for value in list_values(loaded.graph)]
    declined = find_unpaddable_selection(loaded.graph, TargetConfig(18))
    assert uses == [len(value.uses()) for value in list_values(loaded.graph)]
    return declined


def test_find_unpaddable_selection_does_not_modify_graph():
    assert find_unpaddable_in_model(parse_model(GRAPH_TEMPLATE % ROW_WISE["lookup"])) is None
    declined = find_unpaddable_in_model(
        parse_model(GRAPH_TEMPLATE % ("float[?, 3] y", "first = Trilu(s)  y = Trilu(first)"))
    )
    assert declined.ir_node.op_type == "NonZero"
    assert "node 'first' (Trilu)" in declined.reason


def test_unpaddable_selection_does_not_affect_unrelated_selections():
    result = onnxmask.convert(
        parse_model(GRAPH_TEMPLATE % ("float[?, 3] y, int64[?] u", "y = Trilu(s)  u = Unique(ids)")), pad_to=3
    )
    assert [value.name for value in result.model.graph.outputs] == ["y", "u", "u_count"]
    assert len(result.report.problems) == 1


WEIGHTED = """g (float[1000, 3] x, bool[1000] m) => (float[?, ?] y) <float[3, 2] w = {1, 2, 3, 4, 5, 6}> {
    s = Compress <axis = 0> (x, m)  p = MatMul(s, w)  y = %s }"""


@pytest.mark.parametrize(("last", "rows"), [("Relu(p)", 5), ("Softmax <axis = 0> (p)", 1000)])
def test_rows_are_truncated_only_if_all_consumers_are_rowwise(last, rows):
    (note,) = onnxmask.convert(parse_model(WEIGHTED % last), pad_to=5).report.notes
    assert f"MatMul x1 now compute invalid rows too, in {rows * 6:,} multiply-adds" in note


@pytest.mark.parametrize("rows", [6, "n"])
def test_padding_is_idempotent(rows):
    model = parse_model(f"""g (float[1, {rows}, 4] b, float[1, 1, {rows}] q) => (int64[?, 3] y) <int64[1] k = {{9}}> {{
        y = NonMaxSuppression(b, q, k) }}""")
    once = onnxmask.convert(model, pad_to=3, verify=False)
    assert once.report.applied == {"pad_to": 1}
    assert not onnxmask.convert(to_proto(once), pad_to=3, verify=False).report.applied


def test_suppression_keeps_the_order_of_the_lowest_scores():
    model = parse_model("""g (float[1, 4, 4] b, float[1, 1, 4] q, bool[4] m) => (int64[?, 3] y) <int64[1] k = {9}> {
        c = Compress <axis = 1> (b, m)  s = Compress <axis = 2> (q, m)  y = NonMaxSuppression(c, s, k) }""")
    disjoint_boxes = np.float32([[[0, 2 * i, 1, 2 * i + 1] for i in range(4)]])
    lowest = np.finfo("f").min
    pool = np.float32([-np.inf, *(float(lowest) + steps * 2.0**104 for steps in range(4)), 0, -lowest, np.inf])
    source, padded = create_session(model), create_session(onnxmask.convert(model, pad_to=4, verify=False))
    random = np.random.default_rng(0)
    for _ in range(300):
        feeds = {"b": disjoint_boxes, "q": random.choice(pool, (1, 1, 4)), "m": random.random(4) < 0.8}
        table, count = run_session(padded, feeds)
        assert table[:count].tolist() == run_session(source, feeds)[0].tolist()


@pytest.mark.parametrize("dtype", NUMERIC_DTYPES, ids=str)
def test_selected_elements_keep_their_bits(dtype):
    name = onnx.TensorProto.DataType.Name(to_onnx_dtype(dtype)).lower()
    model = parse_model(f"""g ({name}[20] x, bool[20] m, {name}[3] t) => ({name}[?] y) {{
        s = ours.MaskedSelect(x, m)  y = Concat <axis = 0> (t, s) }}""")
    random = np.random.default_rng(0)
    x, t, m = sample_array(random, dtype, 20), sample_array(random, dtype, 3), random.random(20) < 0.7
    actual, count = run_session(
        create_cpu_session(convert_padded(model, 23, provider="cuda")), {"x": x, "m": m, "t": t}
    )
    assert_equal([actual[:count]], [np.concatenate([t, x[m]])], bits=True)


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int32", "int64"])
def test_no_value_of_a_valid_row_ranks_below_an_invalid_one(dtype, largest):
    name = onnx.TensorProto.DataType.Name(to_onnx_dtype(dtype)).lower()
    model = parse_model(f"""g ({name}[60] x, bool[60] m) => ({name}[?] y, int64[?] p) {{
        s = Compress(x, m)  n = Shape(s)  y, p = TopK <largest = {largest}> (s, n) }}""")
    random = np.random.default_rng(0)
    x, m = sample_array(random, dtype, 60, distinct=3), random.random(60) < 0.7
    y, p, count, _ = run_session(create_cpu_session(convert_padded(model, 60, provider="cuda")), {"x": x, "m": m})
    ranks = np.unique(x[m], return_inverse=True)[1]  # NaN is the greatest
    order = np.argsort(-ranks if largest else ranks, kind="stable")
    assert_equal([y[:count], p[:count]], [x[m][order], order])


ROUTED = """g (float[6, 4] logits, int64[6, 2] arbitrary) => (float[?, 2] y) <int64[1] k = {2}, int64 one = {1}> {
    best, chosen = TopK(logits, k)  hit = Equal(%s, one)  z = NonZero(hit)  f = Cast <to = 1> (z)
    p = Transpose(f)  square = MatMul(f, p)  y = MatMul(p, square) }"""


@pytest.mark.parametrize(("choices", "capacity"), [("chosen", 6), ("arbitrary", 12)])
def test_expert_has_one_row_per_token_only_if_choices_are_provably_distinct(choices, capacity):
    model = parse_model(ROUTED % choices)
    result = convert_padded(model, 12)
    assert f"in {2 * 4 * capacity} multiply-adds" in result.report.notes[0]
    feeds = {"logits": np.tile(np.float32([0, 3, 2, 1]), (6, 1)), "arbitrary": np.ones((6, 2), np.int64)}
    actual, count = run_model(result, feeds)
    assert_equal([actual[:count]], run_model(model, feeds))


def test_two_data_dependent_axes_in_one_output_are_declined():
    body = "u = Unique(ids)  f = Cast <to = 1> (u)  c = ReduceSum(s, one)  y = Mul(c, f)"
    assert "two data-dependent axes" in str(
        onnxmask.convert(parse_model(GRAPH_TEMPLATE % ("float[?, ?] y", body)), pad_to=3).report.problems[0]
    )


def test_count_output_name_collision_raises():
    with pytest.raises(onnxmask.ModelError, match="'s_count'"):
        onnxmask.convert(
            parse_model(GRAPH_TEMPLATE % ("float[?, 3] s, float[n, 3] s_count", "s_count = Neg(x)")), pad_to=3
        )


def test_strings_are_padded_with_empty_ones():
    model = parse_model("g (string[n, 2] x, bool[n] m) => (string[?, 2] y) { y = Compress <axis = 0> (x, m) }")
    feeds = {"x": np.array([["a", "b"], ["c", "d"]], object), "m": [False, True]}
    assert_equal(run_model(onnxmask.convert(model, pad_to=2), feeds), [np.array([["c", "d"], ["", ""]], object), 1])


def test_the_pass_obeys_skip_and_only():
    model = parse_model(GRAPH_TEMPLATE % ROW_WISE["elementwise"])
    skipped = onnxmask.convert(model, pad_to=3, skip=["pad_to"])
    assert {"NonZero", "Compress"} & set(list_op_types(skipped))
    assert skipped.report.problems == []
    assert "pad_to" not in skipped.report.applied
    assert onnxmask.convert(model, pad_to=3, only=["pad_to"]).report.applied == {"pad_to": 1}


def test_mismatch_is_attributed_to_the_faulty_pass(monkeypatch):
    original_pass = PASSES["pad_to"]

    def find_faulty_regions(graph, config):
        for region in original_pass.find_regions(graph, config):
            negated = {old: region.builder.Neg(new) for old, new in region.values.items() if old.is_graph_output()}
            yield dataclasses.replace(region, values={**region.values, **negated})

    monkeypatch.setitem(PASSES, "pad_to", dataclasses.replace(original_pass, find_regions=find_faulty_regions))
    with pytest.raises(onnxmask.MismatchError) as caught:
        onnxmask.convert(parse_model(GRAPH_TEMPLATE % ROW_WISE["softmax in a row"]), pad_to=3)
    assert caught.value.rule == "pad_to"
