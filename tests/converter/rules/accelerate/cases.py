"""For each accelerate rule, a model that it rewrites, followed by similar models that it must not."""

from tests.converter.rules.model_text import (
    FAST,
    LOW,
    NAN_GUARD,
    QKV,
    RANK4,
    SCORES,
    TWO,
    X_AND_MASK,
    format_constant,
    make_case,
    make_size_cases,
)

HEAD_INPUTS = "float[2, 3, n, 8] heads, bool[2, 1, 1, n] m"
UNFLATTEN = (
    format_constant("merged", "int64[3]", "6, -1, 8")
    + "q = Reshape(heads, merged)  t = Transpose <perm = [0, 2, 1]> (q) "
    + "s = MatMul(q, t)  flat = Shape(s)  rest = Shape <start = 1> (s) " + format_constant("front", "int64[2]", "2, 3")
    + "apart = Concat <axis = 0> (front, rest)  r = Reshape(s, apart) " + LOW
    + "w = Where(m, r, low)  back = Reshape(w, flat)  p = Softmax <axis = %d> (back)  y = MatMul(p, q)"
)  # fmt: skip
REPEATED = (
    format_constant("two", "int64[1]", 2) + format_constant("thrice", "int64[5]", "1, 1, 3, 1, 1")
    + format_constant("front", "int64[2]", "2, 6")
    + format_constant("free", "int64[4]", "2, 6, -1, 8") + "rest = Shape <start = 2> (v) "
    + "whole = Concat <axis = 0> (front, rest)  u = Unsqueeze(v, two)  e = Expand(u, thrice) "
    + "r = Reshape(e, %s)  y = Shape <start = -2> (r)"
)  # fmt: skip
TOKENS, RANK3 = "float[b, n, 4] x, float[b, n, 4] z, float[4] g", "float[?, ?, ?] y"
CONTRIB = TOKENS + ", int32[b, n] mask"

ROTARY_INPUTS = "float[b, n, 4] x, int64[1] offset"
ROTARY = (
    "angles = Constant <value = float[2] {0.1, 0.2}> ()  rows = Constant <value_ints = [4096, 1]> () "
    "cache = Expand(angles, rows)  first = Sub(offset, offset) "
    "y = com.microsoft.RotaryEmbedding(x, first, cache, cache)"
)

CASES = {
    "sum_of_scores": (
        make_case(TOKENS, "s = Sum(x, z, g)  y = Softmax(s)", RANK3, **FAST),
        make_case(TOKENS, "s = Sum(x, z, g)  y = Tanh(s)", RANK3, **FAST),
        make_case(TOKENS, "s = Sum(x, z, g)  y = Softmax(s)", RANK3),
    ),
    "onnxruntime_matmul": (
        make_case(TOKENS, "s = com.microsoft.FusedMatMul <transB = 1> (x, z)  y = Softmax(s)", RANK3, **FAST),
        make_case(TOKENS, "y = com.microsoft.FusedMatMul <transB = 1> (x, z)", RANK3, **FAST),
        make_case(TOKENS, "s = com.microsoft.FusedMatMul <transB = 1> (x, z)  y = Softmax(s)", RANK3),
    ),
    "onnxruntime_rotary_embedding": (
        make_case(ROTARY_INPUTS, ROTARY, RANK3, unpad=True),
        make_case(ROTARY_INPUTS, ROTARY, RANK3, **FAST),
    ),
    "shape_of_scores": (
        make_case(QKV, SCORES + "y = MatMul(p, v)  d = Shape(s)", RANK4 + ", int64[4] d", **FAST),
        make_case(QKV.replace("bool[n, k]", "bool[j, k]"), SCORES + "y = Shape(p)", "int64[4] y", **FAST),
        make_case(QKV, SCORES + "y = MatMul(p, v)  d = Shape(y)", RANK4 + ", int64[4] d", **FAST),
    ),
    "shape_of_repeated_heads": (
        make_case("float[2, 2, k, 8] v", REPEATED % "whole", "int64[2] y", **FAST),
        make_case("float[2, 2, k, 8] v", REPEATED % "free", "int64[2] y", **FAST),
        make_case("float[2, 2, k, 8] v", REPEATED % "whole", "int64[2] y"),
    ),
    "unflatten_heads": (
        make_case(HEAD_INPUTS, UNFLATTEN % 2, RANK3, **FAST),
        make_case(HEAD_INPUTS, UNFLATTEN % 1, RANK3, **FAST),
        make_case(HEAD_INPUTS, UNFLATTEN % 2, RANK3 + ", float[?, ?, ?] p", **FAST),
        make_case(HEAD_INPUTS, UNFLATTEN % 2, RANK3),
    ),
    "onnxruntime_attention": (
        make_case(CONTRIB, 'y = com.microsoft.MultiHeadAttention <num_heads = 2> (x, z, z, "", mask)', RANK3, **FAST),
        make_case(
            CONTRIB,
            "y, k, v = com.microsoft.MultiHeadAttention <num_heads = 2> (x, z, z)",
            RANK3 + ", float[?, ?, ?, ?] k",
            **FAST,
        ),
        make_case(CONTRIB, 'y = com.microsoft.MultiHeadAttention <num_heads = 2> (x, z, z, "", mask)', RANK3),
    ),
    "residual_as_sum": (
        make_case(TOKENS, "s = Add(x, z)  y = LayerNormalization(s, g)", RANK3, **FAST),
        make_case(TOKENS, "s = Add(x, g)  y = LayerNormalization(s, g)", RANK3, **FAST),
        make_case(TOKENS, "s = Add(x, z)  n = LayerNormalization(s, g)  y = Mul(n, s)", RANK3, **FAST),
    ),
    "unfuse_skip_normalization": (
        make_case(TOKENS, "y = com.microsoft.SkipLayerNormalization(x, z, g, g, g)", RANK3, opset=13, **FAST),
        make_case(TOKENS, "y = com.microsoft.SkipLayerNormalization(x, z, g)", RANK3, opset=13, **FAST),
    ),
    "masked_softmax": (
        make_case(X_AND_MASK, LOW + TWO + "s = Div(x, two)  w = Where(m, s, low)  y = Softmax(w)", **FAST),
        make_case(X_AND_MASK, LOW + "w = Where(m, low, x)  y = Softmax(w)"),
        make_case(X_AND_MASK, LOW + "w = Where(m, low, x)  y = Softmax <axis = 0> (w)", **FAST),
        make_case(X_AND_MASK, LOW + "w = Where(m, low, x)  y = Softmax(w)", "float[?, ?] y, float[?, ?] w", **FAST),
        make_case(X_AND_MASK, TWO + "w = Add(x, two)  y = Softmax(w)", **FAST),
        make_case(
            "float[a, n, k] x, bool[n, k] m",
            LOW + "w = Where(m, low, x)  y = Softmax(w)",
            "float[?, ?, ?] y",
            opset=11,
            **FAST,
        ),
        make_case("double[n, k] x, double[n, k] b", "w = Add(x, b)  y = Softmax(w)", "double[?, ?] y", **FAST),
    ),
    "softmax_nan_guard": (
        make_case(X_AND_MASK, NAN_GUARD % "zero", **FAST),
        make_case(X_AND_MASK, NAN_GUARD % "two", **FAST),
    ),
    "masked_attention": (
        make_case(QKV, SCORES + "y = MatMul(p, v)", RANK4, **FAST),
        make_case(QKV.replace("k,", "n,").replace("k]", "n]"), SCORES + "y = MatMul(p, p)", RANK4, **FAST),
        make_case(QKV, SCORES + "y = MatMul(p, v)", RANK4 + ", float[?, ?, ?, ?] p", **FAST),
        make_case(QKV, SCORES + "u = Transpose <perm = [0, 1, 3, 2]> (q)  y = MatMul(u, p)", RANK4, **FAST),
    ),
    "standard_attention": (
        make_case(QKV, "y = Attention <is_causal = 1> (q, key, v, m)", RANK4, opset=23, **FAST),
        make_case(QKV, "y = Attention <softcap = 2.0> (q, key, v, m)", RANK4, opset=23, **FAST),
    ),
    "repeated_kernel": (
        make_case(X_AND_MASK, "a = Neg(x)  b = Neg(x)  p = Where(m, a, x)  q = Where(m, b, x)  y = Add(p, q)", **FAST),
        make_case(
            X_AND_MASK,
            "a = RandomNormalLike(x)  b = RandomNormalLike(x)  p = Where(m, a, x)  q = Where(m, b, x)  y = Add(p, q)",
            **FAST,
        ),
        make_case(
            X_AND_MASK,
            "a = Elu(x)  b = Elu <alpha = 2.0> (x)  p = Where(m, a, x)  q = Where(m, b, x)  y = Add(p, q)",
            **FAST,
        ),
    ),
    "fast_where": make_size_cases(TWO + "y = Where(m, two, x)", "float[?] y"),
    "fast_expand": make_size_cases(format_constant("d", "int64[2]", "3, 1") + "y = Expand(x, d)", "float[?, ?] y"),
    "fast_nonzero": make_size_cases("y = NonZero(x)", "int64[1, ?] y"),
    "fast_compress": make_size_cases("y = Compress(x, m)", "float[?] y"),
    "fast_unique": make_size_cases("y = Unique(x)", "int64[?] y", "int64"),
}
