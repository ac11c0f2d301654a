"""Unpadding of random transformers, with token-wise steps and steps that mix tokens."""

import os

import numpy as np
import onnx
import pytest

import onnxmask
from tests.converter.passes.unpadding.support import make_edge_case_masks
from tests.support import create_converted_sessions, create_session, parse_model, run_session

CASE_COUNT = int(os.environ.get("ONNXMASK_RANDOM_GRAPHS", "60"))
REGRESSION_SEEDS = {
    "a slice that is broadcast, after attention that stays padded": 130,
    "NaN from attention to another stream": 73,
}
GRAPH = """g (int64[b, t] ids, int64[b, t] mask, int64[b, t] other) => ({outputs})
    <float one = {{1}}, float nought = {{0}}, float low = {{{low}}}, int64 zero = {{0}}, int64 unit = {{1}},
    int64 three = {{3}}, int64[1] first = {{0}}, int64[1] second = {{1}}, int64[1] third = {{2}},
    int64[1] last = {{-1}}, int64[1] start = {{-1000}}, int64[1] end = {{1000}}, int64[2] middle = {{1, 2}},
    int64[2] rows = {{-1, 8}}, int64[4] heads = {{0, 0, 2, 4}}, int64[3] joined = {{0, 0, 8}}> {{
    x0 = Gather(table, ids)  beside = Gather(table, other)
    sizes = Shape(ids)  tokens = Gather(sizes, unit)  column = Range(zero, tokens, unit)
    row = Unsqueeze(column, second)  ahead = Sub(column, row)  earlier = LessOrEqual(ahead, zero)
    distance = Abs(ahead)  near = Less(distance, three)
    wide = Unsqueeze(mask, third)  weights = Cast <to = 1> (wide)  real = Cast <to = 9> (wide)
    {body}
}}"""
# In these templates, X is the step's input, Y is its output, and a name that ends in _ is local to the step.
ATTENTION_PATTERNS = [
    "o_ = And(keys_, keys_)",
    "o_ = And(keys_, earlier)",
    "o_ = And(keys_, near)",
    "queries_ = Unsqueeze(real, second)  o_ = And(keys_, queries_)",
    "self_ = Equal(ahead, zero)  o_ = Or(keys_, self_)",
]
MASKINGS = [
    "f_ = Cast <to = 1> (o_)  hide_ = Sub(one, f_)  bias_ = Mul(hide_, low)  w_ = Add(s_, bias_)",
    "bias_ = Where(o_, nought, low)  w_ = Add(bias_, s_)",
    "w_ = Where(o_, s_, low)",
    "far_ = Cast <to = 1> (distance)  sloped_ = Sub(s_, far_)  w_ = Where(o_, sloped_, low)",
]
SOFTMAXES = ["p_ = Softmax(w_)", "u_ = Softmax(w_)  bad_ = IsNaN(u_)  p_ = Where(bad_, nought, u_)"]
WEIGHTED_SUMS = [
    *["a_ = MatMul(p_, vt_)"] * 8,
    "c_ = Where(o_, p_, nought)  a_ = MatMul(c_, vt_)",
    "c_ = MatMul(p_, vt_)  d_ = MatMul(p_, qt_)  a_ = Add(c_, d_)",
    "c_ = Transpose <perm = [0, 1, 3, 2]> (p_)  a_ = MatMul(c_, vt_)",
    "c_ = Sub(one, p_)  d_ = MatMul(c_, vt_)  a_ = Tanh(d_)",
    "c_ = MatMul(p_, p_)  a_ = MatMul(c_, vt_)",
]
ATTENTION = """m_ = Unsqueeze({mask}, middle)  keys_ = Cast <to = 9> (m_)
    q_ = MatMul(X, w1)  qh_ = Reshape(q_, heads)  qt_ = Transpose <perm = [0, 2, 1, 3]> (qh_)
    v_ = MatMul({values}, w2)  vh_ = Reshape(v_, heads)  vt_ = Transpose <perm = [0, 2, 1, 3]> (vh_)
    kh_ = Reshape({keys}, heads)  kt_ = Transpose <perm = [0, 2, 3, 1]> (kh_)  s_ = MatMul(qt_, kt_)
    {open}  {masking}  {weighing}
    {summing}  at_ = Transpose <perm = [0, 2, 1, 3]> (a_)  j_ = Reshape(at_, joined)  Y = Add(j_, X)"""
CHANNELS_FIRST = "c_ = Transpose <perm = [0, 2, 1]> (X)  d_ = %s  Y = Transpose <perm = [0, 2, 1]> (d_)"
TOKENWISE_STEPS = [
    "m_ = MatMul(X, w2)  Y = Tanh(m_)",
    "Y = LayerNormalization(X, gain)",
    "p_ = Gather(table, column)  Y = Add(X, p_)",
    "Y = Mul(X, weights)",
    "Y = Where(real, X, one)",
    "s_ = Shape(X)  r_ = Reshape(X, rows)  g_ = Gemm(r_, w1, gain)  Y = Reshape(g_, s_)",
    "Y = Softmax(X)",
    "a_, b_ = Split <axis = 2, num_outputs = 2> (X)  n_ = Neg(b_)  Y = Concat <axis = 2> (n_, a_)",
    "t_ = Transpose <perm = [1, 0, 2]> (X)  m_ = MatMul(t_, w2)  Y = Transpose <perm = [1, 0, 2]> (m_)",
    "Y = Mul(beside, X)",
    "Y = Where(real, X, x0)",
    "s_ = Shape(X)  f_ = Expand(gain, s_)  Y = Max(X, f_)",
    CHANNELS_FIRST % "Conv(c_, pointwise)",
]
MIXING_STEPS = [
    "c_ = CumSum(X, unit)  Y = Tanh(c_)",
    "m_ = ReduceMean(X, second)  Y = Add(X, m_)",
    "m_ = ReduceMean(X, first)  Y = Add(X, m_)",
    "k_ = Mul(X, weights)  m_ = ReduceMean(k_, second)  Y = Add(X, m_)",
    "f_ = Slice(X, first, second, second)  Y = Add(X, f_)",
    "f_ = Slice(X, last, end, second)  m_ = MatMul(f_, w1)  Y = Add(m_, X)",
    "f_ = Slice(X, first, second, first)  Y = Add(X, f_)",
    "Y = Slice(X, last, start, second, last)",
    "Y = Slice(X, last, start, first, last)",
    "a_ = Slice(X, second, end, second)  b_ = Slice(X, first, second, second)  Y = Concat <axis = 1> (a_, b_)",
    "Y = Softmax <axis = 1> (X)",
    "s_ = Shape(X)  t_ = Transpose <perm = [1, 0, 2]> (X)  Y = Reshape(t_, s_)",
    "s_ = Shape(X)  t_ = Transpose <perm = [0, 2, 1]> (X)  Y = Reshape(t_, s_)",
    "f_ = Gather <axis = 1> (X, first)  s_ = Shape(X)  e_ = Expand(f_, s_)  Y = Sub(X, e_)",
    "t_ = Transpose <perm = [0, 2, 1]> (X)  g_ = MatMul(t_, X)  m_ = MatMul(X, g_)  Y = Tanh(m_)",
    "m_ = ReduceMax(X)  Y = Sub(X, m_)",
    "Y = Trilu(X)",
    "k_ = Mul(X, weights)  t_ = Transpose <perm = [0, 2, 1]> (k_)  g_ = MatMul(t_, X)  m_ = MatMul(X, g_) Y = Tanh(m_)",
    "s_ = Shape(X)  w_ = Unsqueeze(distance, first)  c_ = Slice(w_, first, second, third)  i_ = Expand(c_, s_) "
    "Y = GatherElements <axis = 1> (X, i_)",
    CHANNELS_FIRST % "Conv <pads = [1, 1]> (c_, window)",
]
POOLING = """t_ = Transpose <perm = [0, 2, 1]> (X)  %s  s_ = MatMul(q_, t_)  m_ = Unsqueeze(mask, second)
    o_ = Cast <to = 9> (m_)  %s  p_ = Softmax(w_)  a_ = MatMul(p_, X)  Y = ReduceSum <keepdims = 0> (a_, second)"""
QUERIES = ["q_ = Identity(w1)", "q_ = Gather <axis = 1> (X, first)", "q_ = Tanh(beside)"]
ENDINGS = [
    *(POOLING % pair for pair in zip(QUERIES, MASKINGS, strict=False)),
    "s_ = ReduceSum <keepdims = 0> (X, third)  o_ = Cast <to = 9> (mask)  w_ = Where(o_, s_, low)  p_ = Softmax(w_) "
    "u_ = Unsqueeze(p_, third)  k_ = Mul(X, u_)  Y = ReduceSum <keepdims = 0> (k_, second)",
    "w_ = Where(real, X, low)  p_ = Softmax <axis = 1> (w_)  k_ = Mul(p_, X) Y = ReduceSum <keepdims = 0> (k_, second)",
    "k_ = Where(real, nought, X)  Y = ReduceSum <keepdims = 0> (k_, second)",
    "Y = Gather <axis = 1> (X, zero)",
    "s_ = Slice(X, last, end, second)  Y = Squeeze(s_, second)",
    "k_ = Mul(X, weights)  Y = ReduceSum <keepdims = 0> (k_, second)",
    "k_ = Where(real, X, low)  Y = ReduceMax <keepdims = 0> (k_, second)",
    "w_ = Unsqueeze(other, third)  f_ = Cast <to = 1> (w_)  k_ = Mul(X, f_)  Y = ReduceSum <keepdims = 0> (k_, second)",
    "n_ = ReduceSum(mask, second)  i_ = Sub(n_, unit)  Y = GatherND <batch_dims = 1> (X, i_)",
    "i_ = ArgMax <axis = 1> (ids)  Y = GatherND <batch_dims = 1> (X, i_)",
    "Y = ReduceMean <keepdims = 0> (X, second)",
]
WEIGHTS = {"table": (20, 8), "w1": (8, 8), "w2": (8, 8), "gain": (8,), "pointwise": (8, 8, 1), "window": (8, 8, 3)}


def make_random_model(rng):
    def write_attention():
        fragments = {
            "open": ATTENTION_PATTERNS,
            "masking": MASKINGS,
            "weighing": SOFTMAXES,
            "mask": ["mask"] * 5 + ["other"],
        }
        streams = [*["X"] * 8, "x0", "beside"]
        fragments |= {"summing": WEIGHTED_SUMS, "keys": streams, "values": streams}
        return ATTENTION.format(**{name: rng.choice(choices) for name, choices in fragments.items()})

    steps = [write_attention() for _ in range(rng.integers(1, 3))]
    steps += [*rng.choice(TOKENWISE_STEPS, rng.integers(4)), *rng.choice(MIXING_STEPS, int(rng.random() < 0.4))]
    rng.shuffle(steps)
    connections = [(f"x{index}", f"x{index + 1}") for index in range(len(steps))] + [(f"x{len(steps)}", "y")]
    connections += [(f"x{rng.integers(len(steps))}", "z")] * (rng.random() < 0.2)
    steps += list(rng.choice(ENDINGS, len(connections) - len(steps)))
    return build_model(steps, connections, rng)


def build_model(steps, connections, rng, mask_value=None):
    """Connect `steps` by `connections`, their pairs of input and output names."""
    body = "\n".join(
        step.replace("_ ", f"_{y} ").replace("_,", f"_{y},").replace("_)", f"_{y})").replace("X", x).replace("Y", y)
        for step, (x, y) in zip(steps, connections, strict=True)
    )
    outputs = ", ".join(f"float[b, 8] {y}" for _, y in connections if y in "yz")
    model = parse_model(
        GRAPH.format(outputs=outputs, low=mask_value or rng.choice([-1e4, -1e9, -3e38, -np.inf]), body=body)
    )
    for name, shape in WEIGHTS.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(rng.normal(0, 0.3, shape).astype("f"), name))
    return model


@pytest.mark.parametrize("seed", sorted({*range(CASE_COUNT), *REGRESSION_SEEDS.values()}))
def test_pooled_outputs_never_change(seed):
    rng = np.random.default_rng(seed)
    assert_outputs_unchanged(make_random_model(rng), rng)


@pytest.mark.parametrize("first_stream", ["x0", "beside"])
@pytest.mark.parametrize("link", ["cross-attention", "sum"])
def test_nan_at_padding_spreads_from_another_stream(link, first_stream):
    """A window with -inf gives NaN at the padded queries that are far from every real token."""
    second_stream = "beside" if first_stream == "x0" else "x0"

    def write_attention(keys, pattern):
        fragments = {"masking": MASKINGS[2], "weighing": SOFTMAXES[0], "summing": WEIGHTED_SUMS[0]}
        return ATTENTION.format(mask="mask", keys=keys, values=keys, open=pattern, **fragments)

    windowed = write_attention(second_stream if link == "cross-attention" else "X", ATTENTION_PATTERNS[2])
    steps = [
        windowed,
        f"Y = Add(X, {second_stream})",
        write_attention("X", ATTENTION_PATTERNS[0]),
        "Y = Gather <axis = 1> (X, zero)",
    ]
    rng = np.random.default_rng(0)
    model = build_model(steps, [(first_stream, "x1"), ("x1", "x2"), ("x2", "x3"), ("x3", "y")], rng, -np.inf)
    assert "unpad" in onnxmask.convert(model, verify=False, unpad=True).report.applied
    assert_outputs_unchanged(model, rng)


def assert_outputs_unchanged(model, rng):
    source = create_session(model)
    converted = [*create_converted_sessions(model, target="fast"), *create_converted_sessions(model, unpad=True)]
    for batch_size, sequence_length in [(6, 11), (3, 1), (1, 7)]:
        mask, other = (rng.permutation(make_edge_case_masks(sequence_length, rng))[:batch_size] for _ in range(2))
        feeds = {"ids": rng.integers(0, 20, (batch_size, sequence_length)), "mask": mask, "other": other}
        for session in converted:
            for actual, expected in zip(run_session(session, feeds), run_session(source, feeds), strict=True):
                # A float32 score that is added to -1e4 keeps only three decimals.
                np.testing.assert_allclose(actual, expected, rtol=2e-3, atol=2e-3, strict=True)


def test_many_random_models_are_unpadded():
    models = [make_random_model(np.random.default_rng(seed)) for seed in range(30)]
    assert sum("unpad" in onnxmask.convert(model, "fast", verify=False).report.applied for model in models) > 10
