"""Fragments of ONNX text, and helpers that build the test cases of rules from them."""


def make_case(inputs, body, outputs="float[?, ?] y", **settings):
    """Return the text of a graph with `inputs`, `body` and `outputs`, and the `settings` to parse and convert it."""
    return f"g ({inputs}) => ({outputs}) {{ {body} }}", settings


def format_constant(name, type_name, data):
    """Return the text of a Constant node with the output `name`, the type `type_name` and the elements `data`."""
    return f"{name} = Constant <value = {type_name} {{{data}}}> () "


X_AND_MASK = "float[n, k] x, bool[n, k] m"
MASK_INDICES = "z = NonZero(m)  i = Transpose(z) "
MASKED_READ = MASK_INDICES + "s = GatherND(x, i) "
COUNT = "c = Shape <end = 1> (i) "
TWO, ZERO, LOW = (
    format_constant("two", "float", 2),
    format_constant("zero", "float", 0),
    format_constant("low", "float", -1e4),
)
ONES = "ones = ConstantOfShape <value = float[1] {1}> (d) "
EXPAND = (
    "r = Shape(d)  o = ConstantOfShape <value = int64[1] {1}> (r)" + format_constant(" minus", "int64", -1)
    + "t = Mul(o, minus)  e = Equal(d, t)  w = Where(e, o, d)  y = Expand(x, w)"
)  # fmt: skip
ARITHMETIC_WHERE = (
    "n = Not(m)  a = Cast <to = 1> (m)  b = Cast <to = 1> (%s)  u = Log(x)  p = Mul(a, u)  q = Mul(x, b)  y = Add(p, q)"
)
QKV = "float[b, 2, n, 8] q, float[b, 2, k, 8] key, float[b, 2, k, 8] v, bool[n, k] m"
SCORES = LOW + "t = Transpose <perm = [0, 1, 3, 2]> (key)  s = MatMul(q, t)  w = Where(m, low, s)  p = Softmax(w) "
RANK4, FAST, CUDA = "float[?, ?, ?, ?] y", {"target": "fast"}, {"provider": "cuda"}
NAN_GUARD = LOW + ZERO + TWO + "w = Where(m, low, x)  p = Softmax(w)  bad = IsNaN(p)  y = Where(bad, %s, p)"


def make_size_cases(body, outputs, dtype="float"):
    """Return a case that fires, and near misses with small tensors and for CUDA, from `body`, `outputs` and `dtype`."""
    dynamic_inputs, small_inputs = (f"{dtype}[{size}] x, bool[{size}] m" for size in ("n", 9))
    return (
        make_case(dynamic_inputs, body, outputs, **FAST),
        make_case(small_inputs, body, outputs, **FAST),
        make_case(dynamic_inputs, body, outputs, **FAST, **CUDA),
    )


ZEROS, TRUE = format_constant("dim", "int64", 0), format_constant("yes", "bool", 1)
UNTYPED = "o = local.Unknown(x) "  # an output of unknown type
