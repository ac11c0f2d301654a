"""Rewrites do not rely on declared sizes or ranks, on aliased dim names, or on a Reshape dim that may be 0."""

import numpy as np
import onnx_ir as ir
import pytest

import onnxmask
from onnxmask.analysis.value_info import get_value_info
from tests.converter.rules.model_text import MASKED_READ
from tests.support import (
    CONFIGS,
    assert_converts,
    assert_equal,
    create_converted_sessions,
    list_op_types,
    parse_model,
    run_model,
    run_session,
    to_proto,
)


def make_sequence(*shape):
    return np.arange(1, np.prod(shape) + 1, dtype=np.float32).reshape(shape)


def assert_matches_source(model, feeds):
    assert_converts(model, feeds, run_model(model, feeds))


@pytest.mark.parametrize("declared", ["(float[3, 2] u, int64[2] y)", "(int64[2] y) <float[3, 2] u>"])
def test_a_stale_size_is_not_folded_into_new_nodes(declared):
    model = parse_model(
        f"g (float[3, k] a, bool[3] m) => {declared} {{ u = Abs(a)  x = Neg(u) {MASKED_READ} y = Shape(s) }}"
    )
    assert_matches_source(model, {"a": make_sequence(3, 5), "m": np.array([True, False, True])})


def test_an_output_without_consumers_keeps_its_declaration():
    text = f"g (float[n, k] x, bool[n, k] m) => (float[3, 2] u, int64 y) {{ u = Abs(x) {MASKED_READ} y = Size(s) }}"
    result = onnxmask.convert(parse_model(text), verify=False)
    assert result.report.applied
    assert to_proto(result).graph.output == parse_model(text).graph.output


VARIABLE_RANK_BODIES = {
    "Squeeze": "x = Squeeze(a)",
    "If": """x = If (flag) <then_branch = t () => (float[?, ?] p) { p = Neg(a) },
        else_branch = e () => (float[?] q) { q = Reshape(a, flat) }>""",
    "Loop": """x = Loop (none, flag, a) <body = b (int64 it, bool on, float[?] old) => (bool more, float[?] new) {
        more = Identity(on)  new = Reshape(old, flat) }>""",
}


@pytest.mark.parametrize("body", VARIABLE_RANK_BODIES.values(), ids=VARIABLE_RANK_BODIES)
def test_a_declared_rank_is_not_proof(body):
    model = parse_model(f"""g (float[b, n] a, bool flag) => (float y)
        <float[n] x, float low = {{2}}, int64[1] flat = {{-1}}, int64 none = {{0}}> {{
        {body}  m = Greater(x, low) {MASKED_READ} y = ReduceSum <keepdims = 0> (s) }}""")
    assert "masked_reduction" not in onnxmask.convert(model, verify=False).report.applied


def test_a_loop_invariant_rank_is_proven():
    model = parse_model(f"""g (float[n] a, bool[n] m, int64 t, bool go) => (float[?] y) {{
        y = Loop (t, go, a) <body = b (int64 it, bool on, float[3] x) => (bool more, float[?] new) {{
            more = Identity(on) {MASKED_READ} u = Neg(s)  new = ScatterND(x, i, u) }}> }}""")
    assert "ScatterND" not in list_op_types(onnxmask.convert(model, verify=False))
    assert_matches_source(model, {"a": make_sequence(5), "m": make_sequence(5) > 2, "t": np.int64(3), "go": True})


ALIASED_DIM_CASES = {
    "sum": ("float[1]", MASKED_READ + "y = ReduceSum(s)"),
    "write": ("float[?, ?]", MASKED_READ + "u = Neg(s)  y = ScatterND(x, i, u)"),
    "count": ("int64[2]", "s = Compress <axis = 0> (x, row)  y = Shape(s)"),
    "fill": ("float[?, ?]", "d = Shape(m)  f = ConstantOfShape(d)  c = Greater(x, x)  y = Where(c, f, x)"),
}


@pytest.mark.parametrize("config", CONFIGS, ids=str)
@pytest.mark.parametrize(("output_type", "body"), ALIASED_DIM_CASES.values(), ids=ALIASED_DIM_CASES)
def test_unequal_aliased_dims_give_the_same_value_or_an_error(output_type, body, config):
    model = parse_model(f"g (float[n, k] x, bool[n, k] m, bool[n] row) => ({output_type} y) {{ {body} }}")
    sessions, comparison_count = create_converted_sessions(model, **config), 0
    for x, m in [((2, 3), (2, 3)), ((2, 3), (1, 3)), ((2, 3), (2, 1)), ((1, 3), (2, 3)), ((2, 3), (3, 2))]:
        feeds = {"x": make_sequence(*x), "m": make_sequence(*m) == 1, "row": np.ones(m[0], bool)}
        for session in sessions:
            try:
                expected, actual = run_model(model, feeds), run_session(session, feeds)
            except Exception:
                assert x != m
                continue
            assert_equal(actual, expected)
            comparison_count += 1
    assert comparison_count


def test_a_mask_computed_from_its_tensor_needs_no_shape_check():
    model = parse_model(
        f"g (float[n, k] x) => (float[n, k] y) {{ m = IsNaN(x) {MASKED_READ} u = Neg(s)  y = ScatterND(x, i, u) }}"
    )
    assert list_op_types(onnxmask.convert(model)) == ["IsNaN", "Neg", "Where"]


def infer_shapes(text):
    graph = onnxmask.convert(ir.from_proto(parse_model(text)), verify=False).model.graph
    return [get_value_info(value).shape for value in (*graph.inputs, *graph.outputs)]


def test_a_dim_of_a_reshape_is_known_only_if_a_zero_would_leave_no_elements():
    x, like, own_reshape, other_reshape = (
        infer_shapes("""g (float[b, s, 6] x, float[c, d, 6] like) => (float[?] y, float[?] z)
        <int64[2] heads = {2, 3}> {
        front = Shape <end = 2> (x)  dims = Concat <axis = 0> (front, heads)  rows = Flatten <axis = 2> (x)
        y = Reshape(rows, dims)  sizes = Shape(like)  z = Reshape(x, sizes) }""")
    )
    assert own_reshape == (*x[:2], 2, 3)
    assert not {*other_reshape[:2]} & {*x, *like}


def test_dims_propagate_through_div_mod_tile_and_full_slices():
    x, divided, tiled, sliced = infer_shapes("""g (float[b, 4] x) => (float[?] y, float[?] t, float[?] c)
        <int64[1] four = {4}, int64[1] ten = {10}, int64[1] zero = {0}, int64[2] repeats = {1, 3}> {
        rows = Shape <end = 1> (x)  all = Mul(rows, four)  back = Div(all, four)  two = Mod(ten, four)
        dims = Concat <axis = 0> (back, two)  y = ConstantOfShape(dims)
        t = Tile(x, repeats)  c = Slice(x, zero, rows, zero) }""")
    assert (divided, tiled, sliced) == ((x[0], 2), (x[0], 12), x)


def test_a_table_sliced_to_a_length_broadcasts_to_that_length():
    x, _, sliced_table, added = infer_shapes("""g (float[n] x, float[512] table) => (float[?] c, float[?] y)
        <int64[1] zero = {0}> { length = Shape(x)  c = Slice(table, zero, length)  y = Add(c, x) }""")
    assert added == x != sliced_table
