"""For each rule that repairs a size, a model on which it fires, followed by near misses on which it must not."""

from tests.converter.rules.model_text import format_constant, make_case

SELECTED = "s = Compress <axis = 0> (x, m)  c = Shape <end = 1> (s) " + format_constant("two", "int64[1]", 2)
ROWS, RANK3 = "float[n, 4] x, bool[n] m", "float[?, ?, ?] y"

CASES = {
    "int64_size": (
        make_case("int32[2] d", "y = ConstantOfShape(d)"),
        make_case("int64[2] d", "y = ConstantOfShape(d)"),
        make_case("float[n, k] x, int32[1] i", "y = Slice(x, i, i)"),
        make_case("float[n, k] x, int32[1] i", "y = Gather(x, i)"),
    ),
    "empty_reshape": (
        make_case(ROWS, SELECTED + "d = Concat <axis = 0> (two, two, c)  y = Reshape(s, d)", RANK3),
        make_case(ROWS, SELECTED + "d = Concat <axis = 0> (c, two, two)  y = Reshape(s, d)", RANK3),
        make_case(ROWS, SELECTED + "d = Concat <axis = 0> (two, two, c)  y = Reshape <allowzero = 1> (s, d)", RANK3),
        make_case(
            ROWS, SELECTED + "e = Shape <end = 1> (x)  d = Concat <axis = 0> (two, two, e)  y = Reshape(x, d)", RANK3
        ),
    ),
}
