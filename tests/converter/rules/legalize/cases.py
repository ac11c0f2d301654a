"""For each rule, a model on which it fires, followed by near misses on which it must not."""

from tests.converter.rules.model_text import CUDA, FAST, ONES, X_AND_MASK, format_constant, make_case

DEQUANTIZED = format_constant("step", "float", 0.1) + "d = DequantizeLinear(q, step)  y = ours.MaskedSoftmax(d)"

CASES = {
    "view_of_dequantized": (
        make_case("int8[n, k] q", DEQUANTIZED, opset=21, **FAST),
        make_case("int8[n, k] q", DEQUANTIZED, opset=20, **FAST),
        make_case("uint8[n, k] q", DEQUANTIZED, opset=21, **FAST),
    ),
    "lower": (
        make_case(X_AND_MASK, "y = ours.Where(m, x, x)"),
        make_case(X_AND_MASK, "y = ours.Where(m, x, x)", **FAST),
    ),
    "nonzero_of_bool": (
        make_case("double[n] x", "y = NonZero(x)", "int64[1, ?] y"),
        make_case(X_AND_MASK, "y = NonZero(x)", "int64[2, ?] y"),
    ),
    "fill_by_expand": (
        make_case("int64[2] d", "y = ConstantOfShape <value = bfloat16[1] {16256}> (d)", "bfloat16[?, ?] y", **CUDA),
        make_case("int64[2] d", ONES, "float[?, ?] ones"),
    ),
    "trilu_by_where": (
        make_case("string[n, k] x", "y = Trilu(x)", "string[?, ?] y"),
        make_case(X_AND_MASK, "y = Trilu(x)"),
    ),
    "gather_of_strings": (
        make_case("string[n, k] x", "y = Unique <axis = 0> (x)", "string[?, ?] y"),
        make_case("string[n, k] x", "y = Unique <axis = 1> (x)", "string[?, ?] y"),
    ),
    "wider_type": (
        make_case("uint64[n] x, bool[n] m, uint64 v", "y = Where(m, x, v)", "uint64[?] y"),
        make_case(X_AND_MASK, "y = Where(m, x, x)"),
        make_case("int16[n] x", "y = Relu(x)", "int16[?] y"),
    ),
}
