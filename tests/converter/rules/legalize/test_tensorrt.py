"""`check` for CUDA reports the nodes that TensorRT does not support, in the source and in the converted model."""

import pytest

import onnxmask
from onnxmask.report import FindingKind
from tests.support import parse_model

LOOP = """g (float[n] x, int64 t, bool go) => (float[?] y) {
    y = Loop (t, go, x) <body = b (int64 i, bool on, float[?] s) => (bool more, float[?] next) {
        more = Identity(on)  next = %s
    }>
}"""
TOP_K = "g (float[%s] x) => (float[?] y) <int64[1] k = {%s}> { y, i = TopK(x, k) }"
CASES = {
    "g (float[n] x, bool[n] m) => (float[?] y) { y = Compress(x, m) }": "no Compress",
    "g (float[n] x, bool[n] m) => (float[?] y) { y = ours.MaskedSelect(x, m) }": None,
    "g (float[n] x) => (float[?] y) { y = Unique(x) }": "may be more",
    "g (float[5000] x) => (float[?] y) { y = Unique(x) }": "is 5,000",
    "g (float[100] x) => (float[?] y) { y = Unique(x) }": None,
    "g (float[9, k] x) => (float[?, ?] y) { y = Unique <axis = 0> (x) }": "refuses a Loop",
    TOP_K % ("n", 3841): "is 3,841",
    TOP_K % ("n", 3840): None,
    LOOP % "Concat <axis = 0> (s, x)": "refuses a Loop",
    LOOP % "Add(s, x)": None,
}


def get_tensorrt_reasons(text, provider):
    return " ".join(
        finding.reason
        for finding in onnxmask.check(parse_model(text), provider)
        if finding.kind == FindingKind.TENSORRT
    )


@pytest.mark.parametrize(("text", "expected"), CASES.items())
def test_tensorrt_limits_are_reported_only_for_cuda(text, expected):
    assert expected in get_tensorrt_reasons(text, "cuda") if expected else not get_tensorrt_reasons(text, "cuda")
    assert not get_tensorrt_reasons(text, "cpu")
