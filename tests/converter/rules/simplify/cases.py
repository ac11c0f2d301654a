"""For each rule, a model on which it fires, followed by near misses on which it must not."""

from tests.converter.rules.model_text import (
    COUNT,
    CUDA,
    EXPAND,
    FAST,
    MASK_INDICES,
    MASKED_READ,
    ONES,
    TWO,
    X_AND_MASK,
    ZEROS,
    format_constant,
    make_case,
)

REWRITTEN = MASKED_READ + "u = Softmax(s)  w = NonZero(m)  j = Transpose(w)  y = ScatterND(x, j, u)"
ROWS = (
    format_constant("i", "int64[2, 1]", "0, 2") + format_constant("d", "int64[2]", "2, 3") + TWO + "u = Expand(two, d) "
)
STEPS = format_constant("r", "int64[3, 1]", "0, 1, 2") + format_constant("c", "int64[3]", "0, 1, 2") + TWO

CASES = {
    "slice_fill": (
        make_case("float[4, 3] x", ROWS + "y = ScatterND(x, i, u)"),
        make_case("float[4, 3] x", ROWS + 'y = ScatterND <reduction = "add"> (x, i, u)'),
        make_case("float[4, 3] x, float[2, 3] v", ROWS + "y = ScatterND(x, i, v)"),
        make_case("float[4, 3] x, int64[2, 1] j", ROWS + "y = ScatterND(x, j, u)"),
        make_case(
            "float[4, 3] x",
            format_constant("i", "int64[2, 2]", "0, 0, 1, 1")
            + format_constant("u", "float[2]", "7, 7")
            + "y = ScatterND(x, i, u)",
        ),
    ),
    "constant_comparison": (
        make_case("float[3, 3] x", STEPS + "m = GreaterOrEqual(r, c)  y = Where(m, x, two)", opset=15),
        make_case("float[3, 3] x", STEPS + "m = GreaterOrEqual(r, c)  y = Where(m, x, two)", opset=16),
        make_case("float[3, 3] x", STEPS + "m = LessOrEqual(x, two)  y = Where(m, x, two)", opset=15),
    ),
    "expand_shape": (
        make_case(X_AND_MASK, "d = Shape(m) " + EXPAND),
        make_case("float[1, 1] x, int64[2] d", EXPAND),
    ),
    "arithmetic_on_fill": (
        make_case("int64[2] d, float v", ONES + "y = Mul(v, ones)"),
        make_case("int64[2] d, float[1, 1, 1] v", ONES + "y = Mul(v, ones)", "float[?, ?, ?] y"),
        make_case("int64[2] d, float[k] v", ONES + "y = Mul(v, ones)"),
    ),
    "expand_of_constant": (
        make_case("int64[2] d", TWO + "y = Expand(two, d)", **FAST),
        make_case("int64[2] d", TWO + "y = Expand(two, d)"),
        make_case("int64[2] d, float v", "y = Expand(v, d)", **FAST),
        make_case("int64[1] d", format_constant("c", "float[1, 1]", 2) + "y = Expand(c, d)", **FAST),
    ),
    "where_of_fill": (
        make_case(X_AND_MASK, "d = Shape(x) " + ONES + "y = Where(m, ones, x)"),
        make_case("float[3] x, bool[3] m, int64[2] d", ONES + "y = Where(m, ones, x)"),
    ),
    "masked_write_of_scalar": (
        make_case(X_AND_MASK, MASK_INDICES + COUNT + TWO + "u = Expand(two, c)  y = ScatterND(x, i, u)"),
        make_case(
            X_AND_MASK, MASK_INDICES + COUNT + TWO + 'u = Expand(two, c)  y = ScatterND <reduction = "add"> (x, i, u)'
        ),
        make_case(
            "float[n, n] x, bool[n, n] m",
            MASK_INDICES
            + COUNT
            + TWO
            + format_constant("swap", "int64[2]", "1, 0")
            + "j = Gather <axis = 1> (i, swap)  u = Expand(two, c)  y = ScatterND(x, j, u)",
        ),
    ),
    "masked_write_of_function": (
        make_case(X_AND_MASK, MASKED_READ + "u = Tanh(s)  y = ScatterND(x, i, u)"),
        make_case(X_AND_MASK, MASKED_READ + "u = Softmax(s)  y = ScatterND(x, i, u)"),
        make_case(X_AND_MASK, MASKED_READ + ZEROS + "u = CumSum(s, dim)  y = ScatterND(x, i, u)"),
        make_case(
            "int64[n] x",
            "m = Cast <to = 9> (x) "
            + MASKED_READ
            + format_constant("ten", "int64", 10)
            + "u = Div(ten, s)  y = ScatterND(x, i, u)",
            "int64[?] y",
        ),
        make_case(
            X_AND_MASK,
            MASK_INDICES
            + "t = Transpose(m)  w = NonZero(t)  j = Transpose(w)  xt = Transpose(x) "
            + "s = GatherND(xt, j)  y = ScatterND(x, i, s)",
        ),
    ),
    "masked_write_of_values": (
        make_case(X_AND_MASK, REWRITTEN, **CUDA),
        make_case(X_AND_MASK, REWRITTEN),
        make_case(X_AND_MASK, MASKED_READ + "u = Softmax(s)  y = ScatterND(x, i, u)", **CUDA),
    ),
    "masked_reduction": (
        make_case(X_AND_MASK, MASKED_READ + "e = Exp(s)  y = ReduceMean(e)", "float[1] y"),
        make_case(X_AND_MASK, MASKED_READ + "y = ReduceSum(s)", "float[1] y, float[?] s"),
        make_case(X_AND_MASK, MASKED_READ + "y = ReduceSum <noop_with_empty_axes = 1> (s)", "float[?] y"),
        make_case(
            "float[n, k] x, bool[n] m",
            MASKED_READ + format_constant("a", "int64[1]", 1) + "y = ReduceSum(s, a)",
            **CUDA,
        ),
    ),
    "masked_count": (
        make_case(X_AND_MASK, MASK_INDICES + "y = Size(i)", "int64 y"),
        make_case(X_AND_MASK, MASK_INDICES + "y = Size(i)", "int64 y, int64[?, 2] i"),
        make_case(X_AND_MASK, MASK_INDICES + "j = Concat <axis = 0> (i, i)  y = Size(j)", "int64 y"),
    ),
    "masked_read": (
        make_case(X_AND_MASK, MASKED_READ, "float[?] s", **FAST),
        make_case(X_AND_MASK, MASKED_READ, "float[?] s"),
        make_case(X_AND_MASK, MASKED_READ, "float[?] s", **FAST, **CUDA),
        make_case("float[3, 3] x, bool[3, 3] m", MASKED_READ, "float[?] s", **FAST),
        make_case(X_AND_MASK, MASKED_READ, "float[?] s, int64[?, 2] i", **FAST),
        make_case("float[n, n] x, bool[n, n] m", "z = NonZero(m)  y = GatherND(x, z)", "float[?] y", **FAST),
        make_case(X_AND_MASK, "z = NonZero(m)" + ZEROS + "r = Gather(z, dim)  y = Gather(x, r)", **FAST),
    ),
}
