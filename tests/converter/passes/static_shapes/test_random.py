"""Tests random chains of operators after a selection. Values are small integers, so ties are common and sums exact."""

import os
import re

import numpy as np
import pytest

from tests.converter.passes.static_shapes.support import assert_padded, convert_padded, create_cpu_session, run_by_name
from tests.support import create_session, parse_model

GRAPH_COUNT, ROW_COUNT = int(os.environ.get("ONNXMASK_RANDOM_GRAPHS", 80)), 7
GRAPH = """g (float[{rows}, 4] x, float[{rows}] v, bool[{rows}] m, bool[{rows}] m2) => ({outputs})
<int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[1] last = {{-1}}, int64[1] far = {{9223372036854775807}},
 int64[2] fours = {{-1, 4}}, int64[2] front = {{0, 1}}, int64 i0 = {{0}}, int64 i1 = {{1}}, int64 i2 = {{2}},
 float[1] half = {{0.5}}> {{ {body} }}"""
# A step computes boxes B_ and scores S_ from the pair (b, s), and optionally (c, t). K is a small integer.
GATHER_ROWS = "  B_ = Gather(b, p_)  S_ = Gather(s, p_)"
SUPPRESS = """u_ = Unsqueeze(b, zero)  q_ = Unsqueeze(s, front)  r_ = NonMaxSuppression(u_, q_, %s)
    kept_ = Gather <axis = 1> (r_, i2)"""
EMPTY = "d_ = Shape(s)  none_ = Equal(d_, zero)  "
STEPS = {
    "selection": "f_ = Cast <to = 1> (K)  g_ = Less(s, f_)  z_ = NonZero(g_)  p_ = Squeeze(z_, zero)" + GATHER_ROWS,
    "compress": "g_ = Greater(s, half)  B_ = Compress <axis = 0> (b, g_)  S_ = Compress(s, g_)",
    "unique": "S_, p_ = Unique <sorted = 0> (s)  B_ = Gather(b, p_)",
    "concat": "B_ = Concat <axis = 0> (b, c)  S_ = Concat <axis = 0> (s, t)",
    "row-wise": "B_ = Neg(b)  r_ = ReduceMax <keepdims = 0> (b, one)  S_ = Sub(r_, s)",
    "reduction": "r_ = ReduceMin(b, zero)  B_ = Sub(b, r_)  q_ = ReduceSum(t)  S_ = Sub(s, q_)",
    "cumsum": "B_ = Identity(b)  S_ = CumSum(s, i0)",
    "softmax": "e_ = Softmax <axis = 0> (b)  o_ = Add(e_, e_)  B_ = Abs(b)  S_ = Neg(s)",
    "top k": "d_ = Shape(s)  k_ = Min(d_, K)  S_, p_ = TopK(s, k_)  B_ = Gather(b, p_)",
    "sort": "d_ = Shape(s)  a_, p_ = TopK <largest = 0> (s, d_)" + GATHER_ROWS,
    "suppression": SUPPRESS % "K, half, half" + "  p_ = Identity(kept_)" + GATHER_ROWS,
    "scatter": """g_ = Less(s, half)  z_ = NonZero(g_)  p_ = Transpose(z_)  r_ = GatherND(b, p_)  n_ = Mul(r_, half)
        B_ = ScatterND(b, p_, n_)  S_ = Identity(s)""",
    "scatter to a static tensor": """d_ = Size(s)  r_ = Range(i0, d_, i1)  p_ = Mod(r_, i2)
        S_ = ScatterElements <reduction = "add"> (v, p_, s)  B_ = Identity(x)""",
    "count": """d_ = Shape(b)  f_ = ConstantOfShape <value = float[1] {1}> (d_)  B_ = Add(b, f_)
        n_ = Size(t)  h_ = Cast <to = 1> (n_)  S_ = Sub(s, h_)""",
    "if": EMPTY
    + """e_ = If(none_) <then_branch = then_ () => (int64[0] no_) { no_ = Constant <value = int64[0] {}> () },
        else_branch = else_ () => (int64[?] kept_) { %s }>  p_ = Slice(e_, zero, K)"""
    % (SUPPRESS % "far, half")
    + GATHER_ROWS,
    "if, with a placeholder": EMPTY
    + """B_, S_ = If(none_) <
        then_branch = then_ () => (float[?, 4] a_, float[?] e_) { a_ = Identity(c)  e_ = Identity(t) },
        else_branch = else_ () => (float[?, 4] f_, float[?] g_) { f_ = Neg(b)  g_ = Neg(s) }>""",
    "prefix": "B_ = Slice(b, zero, K)  S_ = Slice(s, zero, K)",
    "suffix": "B_ = Slice(b, K, far)  S_ = Slice(s, K, far)",
    "merge": """w_ = Concat <axis = 1> (b, b)  B_ = Reshape(w_, fours)  u_ = Unsqueeze(s, one)  n_ = Neg(u_)
        j_ = Concat <axis = 1> (u_, n_)  S_ = Reshape(j_, last)""",
}


def generate_graph_text(random, required_step):
    body = (
        "B0 = Compress <axis = 0> (x, m)  S0 = Compress(v, m)  B1 = Compress <axis = 0> (x, m2)  S1 = Compress(v, m2)"
    )
    names = [*random.choice(list(STEPS), random.integers(1, 6)), required_step]
    outputs = []
    for number, name in enumerate(random.permutation(names), 2):
        first, second = max(0, number - random.choice([1, 1, 1, 2])), random.integers(number)
        substitutions = {"b": f"B{first}", "s": f"S{first}", "c": f"B{second}", "t": f"S{second}", "K": f"K{number}"}
        step = re.sub(r"\b[bsctK]\b", lambda match, substitutions=substitutions: substitutions[match[0]], STEPS[name])
        body += f"\n K{number} = Constant <value = int64[1] {{{random.integers(1, 6)}}}> ()  "
        body += re.sub(r"_\b", str(number), re.sub(r"\b([a-z]+)_\b", r"\1_of_", step))
        if name == "softmax":
            outputs.append(f"float[?, 4] o_of{number}")
        if number == len(names) + 1 or random.random() < 0.2:
            outputs += [f"float[?, 4] B{number}", f"float[?] S{number}"][random.integers(2) :]
    return GRAPH.format(rows=random.choice([ROW_COUNT, "rows"]), outputs=", ".join(outputs), body=body)


@pytest.mark.parametrize("seed", range(GRAPH_COUNT))
def test_a_random_graph_matches_its_source(seed):
    random = np.random.default_rng(seed)
    model = parse_model(generate_graph_text(random, list(STEPS)[seed % len(STEPS)]))
    size = int(random.choice([1, 3, 50]))
    result = convert_padded(model, size, provider=random.choice(["cpu", "cuda"]))
    source, static, shapes = create_session(model), create_cpu_session(result), set()
    for density in (0, 0.2, 0.5, 0.5, 0.8, 1):
        x, v = random.integers(-2, 3, (ROW_COUNT, 4)).astype("f"), random.integers(-1, 4, ROW_COUNT).astype("f")
        feeds = {
            "x": x,
            "v": v,
            "m": random.random(ROW_COUNT) < density,
            "m2": random.random(ROW_COUNT) < random.random(),
        }
        actual = run_by_name(static, feeds)
        assert_padded(actual, run_by_name(source, feeds), size)
        shapes.add(tuple(output.shape for output in actual.values()))
    assert len(shapes) == 1
