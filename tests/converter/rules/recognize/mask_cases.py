"""For each rule that repairs a mask, a model on which it fires, followed by near misses on which it must not."""

from tests.converter.rules.model_text import COUNT, MASK_INDICES, X_AND_MASK, ZERO, format_constant, make_case

PYTORCH, BOOLS = {"producer": "pytorch"}, "bool[?, ?] y"
ATTENTION, HEADS = "y = Attention(q, q, q, m)", "float[?, ?, ?, ?] y"
HALF = "float16[n, k] x, bool[n, k] m"
NARROWED = "h = Cast <to = 10> (low)  f = Cast <to = 10> (m)  b = Mul(f, h)  s = Add(x, b)  y = Softmax(s)"
ROUNDED = (
    format_constant("low", "float", -1e4) + format_constant("top", "uint8", 255)
    + "s = Where(m, low, x)  q = QuantizeLinear(s, step, top)  d = DequantizeLinear(q, step, top)  y = Softmax(d)"
)  # fmt: skip
FILLED = format_constant("low", "float", -1e4) + "s = Where(m, low, x)  y = Softmax(s)"
ROW_WRITE = (
    format_constant("one", "int64[1]", 1) + format_constant("all", "int64[1]", -1)
    + format_constant("start", "int64[1]", 0) + "u = Unsqueeze(rows, one)  d = Shape(x)  m = Expand(u, d) "
    + MASK_INDICES + COUNT + "f = Reshape(v, all)  w = Slice(f, start, c)  y = ScatterND(x, i, w)"
)  # fmt: skip


def make_attention_case(mask):
    return make_case(f"float[b, 2, s, 4] q, float[{mask}] m", ATTENTION, HEADS, opset=23)


CASES = {
    "bool_operand": (
        make_case(X_AND_MASK, "y = Add(m, m)", BOOLS),
        make_case(X_AND_MASK, "y = Add(x, x)"),
        make_case(X_AND_MASK, "y = Or(m, m)", BOOLS),
    ),
    "bool_declared_as_number": (make_case(X_AND_MASK, "y = Not(m)"), make_case(X_AND_MASK, "y = Not(m)", BOOLS)),
    "gather_by_mask": (
        make_case("float[n, k] x, bool[n] m", "y = Gather(x, m)"),
        make_case(X_AND_MASK, format_constant("i", "int64[1]", 0) + "y = Gather(x, i)"),
    ),
    "scatter_by_mask": (
        make_case(X_AND_MASK, ZERO + "y = ScatterND(x, m, zero)"),
        make_case(
            "float[4] x, float[1] v", format_constant("i", "int64[1, 1]", 0) + "y = ScatterND(x, i, v)", "float[4] y"
        ),
    ),
    "expand_keeping_size": tuple(
        make_case("float[n, 1] x", format_constant("d", "int64[2]", f"{size}, 3") + "y = Expand(x, d)")
        for size in (-1, 1)
    ),
    "where_on_rows": (
        make_case("float[4, 6] x, bool[4] m", ZERO + "y = Where(m, zero, x)", **PYTORCH),
        make_case("float[4, 4] x, bool[4] m", ZERO + "y = Where(m, zero, x)", **PYTORCH),
        make_case("float[n, k] x, bool[k] m", ZERO + "y = Where(m, zero, x)", **PYTORCH),
    ),
    "repeated_row": tuple(
        make_case(f"float[n, 3] x, bool[n] rows, float[{size}] v", ROW_WRITE, **PYTORCH) for size in (3, 90)
    ),
    "attention_mask_for_each_key": (make_attention_case("s, 1"), make_attention_case("s, s")),
    "attention_mask_for_each_query": (make_attention_case("1, s"), make_attention_case("s, s")),
    "attention_in_float32": (
        make_case(
            "bfloat16[1, 2, 3, 4] q", "y = Attention <is_causal = 1> (q, q, q)", "bfloat16[1, 2, 3, 4] y", opset=23
        ),
        make_attention_case("s, s"),
    ),
    "bool_through_float": (
        make_case("bool[1, 4, n, k] m", "y = DepthToSpace <blocksize = 2> (m)", "bool[?, ?, ?, ?] y"),
        make_case(X_AND_MASK, "y = Transpose(m)", BOOLS),
    ),
    "eye_of_floats": (make_case(X_AND_MASK, "y = EyeLike(m)", BOOLS), make_case(X_AND_MASK, "y = EyeLike(x)")),
    "finite_mask": tuple(
        make_case(HALF, format_constant("low", "float", low) + NARROWED, "float16[?, ?] y") for low in (-1e9, -1e4)
    ),
    "unquantized_mask": tuple(
        make_case(X_AND_MASK, format_constant("step", "float", step) + ROUNDED) for step in (40, 0.05)
    ),
    "mask_value": (
        make_case(X_AND_MASK, FILLED, mask_value=-30),
        make_case(X_AND_MASK, FILLED),
        make_case(X_AND_MASK, "y = Softmax(x)", mask_value=-30),
    ),
}
