"""For each rule, a model on which it fires, followed by near misses on which it must not."""

from tests.converter.rules.model_text import (
    ARITHMETIC_WHERE,
    TRUE,
    TWO,
    UNTYPED,
    X_AND_MASK,
    ZEROS,
    format_constant,
    make_case,
)

CASES = {
    "aten_masked_fill": (
        make_case(X_AND_MASK, TWO + "y = aten.masked_fill(x, m, two)"),
        make_case(X_AND_MASK, UNTYPED + TWO + "y = aten.masked_fill(o, m, two)"),
    ),
    "aten_fill": (
        make_case(X_AND_MASK, TWO + "y = aten.fill_(x, two)"),
        make_case(X_AND_MASK, UNTYPED + TWO + "y = aten.fill_(o, two)"),
    ),
    "aten_full": (
        make_case(X_AND_MASK, "y = aten.ones_like(x)"),
        make_case(X_AND_MASK, format_constant("quantized", "int64", 12) + "y = aten.ones_like(x, quantized)"),
    ),
    "aten_fill_diagonal": (
        make_case(X_AND_MASK, TWO + "y = aten.fill_diagonal(x, two)"),
        make_case("float[n] x", TWO + "y = aten.fill_diagonal(x, two)", "float[?] y"),
    ),
    "aten_index_fill": (
        make_case(X_AND_MASK, TWO + ZEROS + "y = aten.index_fill(x, dim, dim, two)"),
        make_case(X_AND_MASK + ", int64 dim", TWO + "y = aten.index_fill(x, dim, dim, two)"),
    ),
    "prim_constant": (
        make_case(X_AND_MASK, "v = prim.Constant <value = 2.5> ()  y = aten.masked_fill(x, m, v)"),
        make_case(X_AND_MASK, 'v = prim.Constant <value = "cpu"> ()  y = aten.clone(x, v)'),
    ),
    "aten_clone": (make_case(X_AND_MASK, "y = aten.clone(x)"), make_case(X_AND_MASK, "y = aten.clone()")),
    "aten_size": (
        make_case(X_AND_MASK, ZEROS + "y = aten.size(x, dim)", "int64 y"),
        make_case(X_AND_MASK + ", int64 dim", "y = aten.size(x, dim)", "int64 y"),
    ),
    "aten_compare": (
        make_case(X_AND_MASK, TWO + "y = aten.lt(x, two)", "bool[?, ?] y"),
        make_case(X_AND_MASK, UNTYPED + "y = aten.lt(x, o)", "bool[?, ?] y"),
    ),
    "aten_logic": (
        make_case(X_AND_MASK, "y = aten.bitwise_not(m)", "bool[?, ?] y"),
        make_case("int32[n] x", "y = aten.bitwise_and(x, x)", "int32[?] y", opset=17),
    ),
    "aten_where": (
        make_case(X_AND_MASK, TWO + "y = aten.where(m, x, two)"),
        make_case("bool[n] m", "y = aten.where(m)", "int64[?] y"),
    ),
    "aten_nonzero_tuple": (
        make_case("bool[n] m", "y = aten.where(m)", "int64[?] y"),
        make_case(X_AND_MASK, UNTYPED + "y = aten.where(o)", "int64[?] y"),
    ),
    "aten_nonzero": (
        make_case(X_AND_MASK, "y = aten.nonzero(m)", "int64[?, 2] y"),
        make_case(X_AND_MASK, "y = aten.nonzero()", "int64[?, 2] y"),
    ),
    "aten_nonzero_static": (
        make_case(X_AND_MASK, format_constant("s", "int64", 3) + "y = aten.nonzero_static(m, s)", "int64[3, 2] y"),
        make_case("bool[] m", format_constant("s", "int64", 3) + "y = aten.nonzero_static(m, s)", "int64[3, 2] y"),
    ),
    "aten_count_nonzero": (
        make_case(X_AND_MASK, "y = aten.count_nonzero(m)", "int64 y"),
        make_case(X_AND_MASK + ", int64[1] dims", "y = aten.count_nonzero(m, dims)", "int64[?] y"),
    ),
    "aten_masked_select": (
        make_case(X_AND_MASK, "y = aten.masked_select(x, m)", "float[?] y"),
        make_case(X_AND_MASK, "y = aten.masked_select(x)", "float[?] y"),
    ),
    "aten_masked_scatter": (
        make_case(X_AND_MASK, "y = aten.masked_scatter(x, m, x)"),
        make_case(X_AND_MASK, UNTYPED + "y = aten.masked_scatter(o, m, x)"),
    ),
    "aten_index": (
        make_case(X_AND_MASK, "l = SequenceConstruct(m)  y = aten.index(x, l)", "float[?] y"),
        make_case("float[n] x, int64[k] i", "l = SequenceConstruct(i)  y = aten.index(x, l)", "float[?] y"),
    ),
    "aten_index_put": (
        make_case(X_AND_MASK, TWO + "l = SequenceConstruct(m)  y = aten.index_put(x, l, two)"),
        make_case("float[n, k] x, bool[n] m", TWO + "l = SequenceConstruct(m, m)  y = aten.index_put(x, l, two)"),
    ),
    "aten_unique": (
        make_case(X_AND_MASK, TRUE + "y, i, c = aten._unique2(x, yes, yes, yes)", "float[?] y"),
        make_case(X_AND_MASK, format_constant("dim", "int64", 2) + "y, i, c = aten.unique_dim(x, dim)"),
    ),
    "aten_unique_consecutive": (
        make_case(X_AND_MASK, TRUE + "y, i, c = aten.unique_consecutive(m, yes, yes)", "bool[?] y"),
        make_case(X_AND_MASK + ", int64 dim", TRUE + "y, i, c = aten.unique_consecutive(x, yes, yes, dim)"),
    ),
    "constant_fill": (
        make_case(
            X_AND_MASK, "y = ConstantFill <value = 3.0, dtype = 6, extra_shape = [2]> (x)", "int32[?, ?, 2] y", opset=8
        ),
        make_case(X_AND_MASK, "y = ConstantFill <dtype = 8> (x)", "string[?, ?] y"),
    ),
    "given_tensor_fill": (
        make_case("", "y = GivenTensorFill <shape = [1, 2], values = [1.0, 2.0]> ()"),
        make_case("", "y = GivenTensorFill <shape = [2, 2], values = [1.0, 2.0]> ()"),
    ),
    "tf_fill": (make_case("int32[2] d, float v", "y = tf.Fill(d, v)"), make_case("int32[2] d", "y = tf.Fill(d)")),
    "tf_fill_like": (
        make_case(X_AND_MASK, "y = tf.OnesLike(x)"),
        make_case("string[n] x", "y = tf.OnesLike(x)", "string[?] y"),
    ),
    "tf_where": (
        make_case(X_AND_MASK, "y = Where(x)", "int64[?, 2] y"),
        make_case(X_AND_MASK, "y = tf.Where()", "int64[?, 2] y"),
    ),
    "tf_select": (
        make_case("float[3, 3] x, bool[3] m", "u = Neg(x)  y = tf.Select(m, x, u)"),
        make_case("float[3, 3] x, bool[] m", "u = Neg(x)  y = tf.Select(m, x, u)"),
    ),
    "tf_unique": (
        make_case("int16[n] x", "y, i = Unique <out_idx = 6> (x)", "int16[?] y, int32[?] i"),
        make_case("int64[n] x", "y, i = Unique(x)", "int64[?] y, int64[?] i"),
        make_case(X_AND_MASK, format_constant("both", "int32[2]", "0, 1") + "y, i = tf.UniqueV2(x, both)"),
    ),
    "tf2onnx_where": (
        make_case(X_AND_MASK, ARITHMETIC_WHERE % "n", producer="tf2onnx"),
        make_case(X_AND_MASK, ARITHMETIC_WHERE % "n"),
        make_case(X_AND_MASK, ARITHMETIC_WHERE % "m", producer="tf2onnx"),
    ),
    "canonical_operands": (
        make_case(X_AND_MASK + ", int64 v", "y = ours.MaskedFill(x, m, v)"),
        make_case(X_AND_MASK + ", float v", "y = ours.MaskedFill(x, m, v)"),
    ),
    "invalid_where": (
        make_case(X_AND_MASK + ", int64[k] j", "y = Where(m, j, x)"),
        make_case(X_AND_MASK, "y = Where(m, x, x)"),
    ),
    "unreliable_unique": (
        make_case(X_AND_MASK, "y = Unique(x)", "float[?] y"),
        make_case("int64[n, 2] x", "y = Unique <axis = 0> (x)", "int64[?, 2] y"),
        make_case("int32[n] x", "f = Cast <to = 1> (x)  y = Unique(f)", "float[?] y"),
    ),
}
