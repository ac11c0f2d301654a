"""What a conversion preserves, and how it handles subgraphs, functions and old opsets."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import helper, numpy_helper

import onnxmask
from onnxmask.rewriter.registry import RULES, Phase, Rule
from onnxmask.runtime.providers.cpu import get_max_opset
from onnxmask_ops.operators import WHERE
from tests.support import (
    CONFIGS,
    MODELS,
    assert_converts,
    assert_equal,
    list_op_types,
    parse_model,
    run_model,
    to_proto,
)

BOOL_WHERE = "g (bool[n] c, bool[n] a, bool[n] b) => (bool[n] y) { y = Where(c, a, b) }"
BOOL_FEEDS = {
    "c": np.array([True, False, True]),
    "a": np.array([True, True, False]),
    "b": np.array([False, False, True]),
}
BOOL_EXPECTED = [np.array([True, False, False])]


def test_a_model_without_findings_is_unchanged():
    model = parse_model(
        "g (bool[n] c, float[n] a) => (float[n] y) { unused = Neg(a)  y = local.Pick(c, a) }",
        functions=PICK % "Where(c, a, a)",
    )
    assert to_proto(onnxmask.convert(model)) == to_proto(ir.from_proto(model))


def test_names_and_metadata_are_kept():
    model = parse_model(BOOL_WHERE, producer="someone")
    model.doc_string, model.graph.node[0].name, model.graph.output[0].doc_string = "about", "pick", "the answer"
    helper.set_model_props(model, {"licence": "MIT"})
    after = to_proto(onnxmask.convert(model))
    assert (after.graph.input, after.graph.output, after.metadata_props) == (
        model.graph.input,
        model.graph.output,
        model.metadata_props,
    )
    assert (after.doc_string, after.producer_name, after.graph.node[-1].name) == ("about", "someone", "pick")


@pytest.mark.parametrize("kind", ["proto", "bytes", "ir"])
def test_the_source_is_never_modified(kind):
    model = onnx.load(MODELS / "token_cleaner.onnx")
    source = {"proto": model, "bytes": model.SerializeToString(), "ir": ir.from_proto(model)}[kind]
    before = None if kind == "bytes" else to_proto(source)
    assert onnxmask.convert(source, "fast").report.applied
    assert before is None or to_proto(source) == before


def test_an_initializer_that_is_an_input_is_not_a_constant():
    model = parse_model("g (int64[1] d, float v = {1}) => (float[?] y) { y = tf.Fill(d, v) }")
    assert_equal(run_model(onnxmask.convert(model), {"d": [2], "v": np.float32(5)}), [np.array([5, 5], np.float32)])


def test_sizes_that_a_tracer_declared_are_dropped():
    model = parse_model("g (bool[n] m) => (int64[2] s, int64[7, 1] y) { y = aten.argwhere(m)  s = Shape(y) }")
    assert_converts(model, {"m": BOOL_FEEDS["c"]}, [np.array([2, 1]), np.array([[0], [2]])])


def test_types_propagate_through_sequences():
    model = parse_model("""g (bool[n] c, bool[n] a, bool[n] b) => (bool[n] y) {
        first = Constant <value = int64 {0}> ()
        both = SequenceConstruct(a, b)
        t = SequenceAt(both, first)
        y = Where(c, t, b)
    }""")
    assert_converts(model, BOOL_FEEDS, BOOL_EXPECTED)


def test_our_nodes_in_a_function_get_bodies():
    text = "g (bool[n] c, bool[n] a, bool[n] b) => (bool[n] y) { y = local.Pick(c, a) }"
    function = PICK.replace("18]", '18, "ai.onnx.contrib" : 1]') % "ai.onnx.contrib.onnxmask_Where(c, a, c)"
    assert_converts(parse_model(text, functions=function), BOOL_FEEDS, BOOL_EXPECTED)


def test_loop_bodies_are_rewritten():
    model = parse_model("""g (bool[n] c, bool[n] a, bool[n] b) => (bool[n] y) {
        times = Constant <value = int64 {2}> ()
        go = Constant <value = bool {1}> ()
        y = Loop (times, go, b) <body = body (int64 i, bool on, bool[n] state) => (bool more, bool[n] next) {
            more = Identity(on)
            flipped = aten.bitwise_not(state)
            next = Where(c, a, flipped)
        }>
    }""")
    assert_converts(model, BOOL_FEEDS, BOOL_EXPECTED)
    assert onnxmask.convert(model).report.verification.verified


PICK = '<domain: "local", opset_import: ["" : 18]> Pick (c, a) => (o) { o = %s }'
OUTER = '<domain: "local", opset_import: ["" : 18, "local" : 1]> Outer (c, a) => (o) { o = local.Pick(c, a) }'
NEGATE = '<domain: "local", opset_import: ["" : 18]> Flip (a) => (o) { o = Not(a) }'


def test_only_the_functions_that_need_it_are_inlined():
    text = """g (bool[n] c, bool[n] a, float[n] x) => (bool[n] y, float[n] z) {
        f = local.Flip(a)  y = local.Outer(c, f)  z = local.Outer(c, x)
    }"""
    model = parse_model(text, functions=PICK % "Where(c, a, a)" + OUTER + NEGATE)
    result, x = onnxmask.convert(model), np.array([1, 2, 3], np.float32)
    assert [function.name for function in to_proto(result).functions] == ["Flip"]
    assert result.report.findings[0].where == "function local:Pick"
    assert_converts(model, {"c": BOOL_FEEDS["c"], "a": BOOL_FEEDS["a"], "x": x}, [~BOOL_FEEDS["a"], x])


@pytest.mark.parametrize("opset", range(9, get_max_opset() + 1))
def test_conversion_works_at_every_opset(opset):
    text = """g (float[n, k] x, bool[n, k] m, int16 v) => (float[?] u, float[?] s, int16[?, ?] f) {
        y = ours.MaskedFill(x, m, v)  u = ours.Unique(y)  s = ours.MaskedSelect(x, m)  d = Shape(x)  f = ours.Fill(d, v)
    }"""
    x, mask = np.array([[3, np.nan], [1, 3]], np.float32), np.array([[False, False], [True, False]])
    expected = [np.array([3, 7, np.nan], np.float32), x[mask], np.full((2, 2), 7, np.int16)]
    cast = parse_model("g (bool[n] m) => (float[n] y) { y = Cast <to = 1> (m) }", opset)
    configs = CONFIGS[:2] if onnxmask.check(cast, "cuda") else CONFIGS  # CUDA's kernels lag behind the newest opset
    assert_converts(parse_model(text, opset), {"x": x, "m": mask, "v": np.int16(7)}, expected, configs)
    assert onnxmask.convert(parse_model(BOOL_WHERE, opset)).report.opset == (opset, opset)


def test_an_opset_newer_than_the_runtime_still_converts():
    result = onnxmask.convert(parse_model(BOOL_WHERE, onnx.defs.onnx_opset_version()))
    assert list_op_types(result) == ["Cast", "Cast", "Where", "Cast"]


def test_raising_the_opset_rewrites_the_other_nodes():
    text = """g (float[n, 2, 3] x) => (float[?, ?] y, float[n, 2, 3] p) {
        p = Softmax <axis = 1> (x)
        c = Clip <min = 0.0, max = 1.0> (x)
        s = Slice <starts = [1], ends = [2], axes = [1]> (c)
        r = Squeeze <axes = [1]> (s)
        y = ours.Unique <axis = 0> (r)
    }"""
    result = onnxmask.convert(parse_model(text, 9))
    assert (result.report.opset, result.report.verification.verified) == ((9, 14), True)


def test_ir_version_3_keeps_its_weights_constant():
    model = parse_model("g (bool[n] c, float[n] x, float v = {2}) => (float[n] y) { y = Where(c, v, x) }", 9)
    model.ir_version = 3
    assert_converts(model, {"c": BOOL_FEEDS["c"], "x": np.zeros(3, np.float32)}, [np.array([2, 0, 2], np.float32)])


def test_unsorted_nodes_are_sorted():
    model = parse_model("g (bool[n] c, bool[n] a, bool[n] b) => (bool[n] y) { y = Where(c, t, b)  t = Identity(a) }")
    assert_converts(model, BOOL_FEEDS, BOOL_EXPECTED)


def test_rules_cannot_undo_each_other_forever(monkeypatch):
    def rewrite_as_canonical(node, builder):
        return builder.canonical(WHERE, *node.inputs)

    monkeypatch.setitem(RULES, "again", Rule("again", "", Phase.SIMPLIFY, ("Where",), rewrite_as_canonical))
    assert onnxmask.convert(parse_model(BOOL_WHERE)).report.applied == {"again": 1, "lower": 1, "wider_type": 1}


def test_skip_and_only_select_rules():
    path = MODELS / "token_cleaner.onnx"
    assert "masked_reduction" not in onnxmask.convert(path, skip=["masked_reduction"]).report.applied
    assert onnxmask.convert(path, only=["masked_reduction"]).report.applied.keys() == {
        "masked_reduction",
        "lower",
        "wider_type",
    }
    with pytest.raises(onnxmask.UsageError, match="no rule 'nothing'"):
        onnxmask.convert(path, skip=["nothing"])


@pytest.mark.parametrize("config", CONFIGS, ids=str)
def test_a_fast_model_converts_to_any_target(config):
    fast = onnxmask.convert(MODELS / "attention.onnx", "fast", verify=False).model
    result = onnxmask.convert(fast, **config)
    assert bool(result.model.functions) == (config.get("target") == "fast")
    assert result.report.verification.verified


def test_nodes_that_need_different_bodies_get_different_names():
    """Check that the stored format appends a number to the name, and uses no overloads."""
    dtypes = ["float", "int64", "int16", "bool", "float"]
    body = " ".join(
        f"c{i} = Cast <to = {getattr(onnx.TensorProto, k.upper())}> (x)  y{i} = Where(m, c{i}, v{i})"
        for i, k in enumerate(dtypes)
    )
    inputs, outputs = (", ".join(f"{kind}[n] {name}{i}" for i, kind in enumerate(dtypes)) for name in "vy")
    result = onnxmask.convert(parse_model(f"g (float[n] x, bool[n] m, {inputs}) => ({outputs}) {{ {body} }}"), "fast")
    assert [name.removeprefix("onnxmask_Where") for name in list_op_types(result) if name != "Cast"] == [
        "",
        "",
        "_2",
        "_3",
        "",
    ]
    assert not any(function.overload for function in to_proto(result).functions)
    assert to_proto(onnxmask.convert(result.model, "fast")) == to_proto(result)


def test_a_stored_model_of_version_1_still_runs():
    """Pin the stored format, which later releases must keep reading."""
    text = """g (float[n, k] x, bool[n, k] m, float v) => (float[?] u, int64[?] c, int64[2, ?] z, float[?, ?] y) {
        f = ours.MaskedFill(x, m, v)
        w = ours.Where_2(m, f, x)
        s = ours.MaskedSelect(w, m)
        u, "", "", c = ours.Unique <sorted = 0> (s)
        z = ours.NonZero(m)
        d = Shape(x)
        e = ours.Fill <upper_bounds = [4, 4]> (d, v)
        b = ours.Expand(v, d)
        p = ours.MaskedSoftmax <scale = 0.5, fill = -1000.0, mask_keeps = 0, nan_to_zero = 1> (e, b, m, b)
        y = ours.MaskedAttention <scale = 0.0, key_perm = [1, 0]> (x, x, p, "", "", b)
    }"""
    feeds = {"x": np.ones((2, 2), np.float32), "m": np.eye(2, dtype=bool), "v": np.float32(3)}
    expected = [np.array([3], np.float32), np.array([2]), np.array([[0, 1], [0, 1]]), np.full((2, 2), 0.5, np.float32)]
    assert_converts(parse_model(text), feeds, expected)


def test_a_later_version_of_our_operators_is_rejected():
    model = parse_model("g (bool[n] m) => (int64[1, ?] y) { y = ours.NonZero(m) }")
    model.opset_import[1].version = 2
    with pytest.raises(onnxmask.ModelError, match="version 2"):
        onnxmask.convert(model)


def test_a_long_chain_needs_no_recursion():
    nodes = [helper.make_node("Where", ["c", f"v{index}", "b"], [f"v{index + 1}"]) for index in range(1500)]
    model = parse_model("g (bool[n] c, float[n] v0) => (float[n] v1500) { v1500 = Identity(v0) }")
    model.graph.initializer.append(numpy_helper.from_array(np.float32(1), "b"))
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    assert onnxmask.convert(model, "fast", verify=False).report.applied == {"fast_where": 1500}
