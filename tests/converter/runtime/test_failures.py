"""Tests that the installed onnxruntime's errors are parsed into a node, a cause and a category."""

import numpy as np
import pytest

from onnxmask.runtime.failures import ErrorCategory, OrtError, parse_ort_error
from onnxmask.runtime.runner import Runner, create_quiet_options
from tests.support import parse_model

BRANCHES = "then_branch = t () => (float[?] o) { o = Add(x, w) }, else_branch = e () => (float[?] p) { p = Neg(x) }"
FEEDS = {"x": np.ones(3, np.float32), "w": np.ones(4, np.float32), "m": np.array(True), "i": np.array([7])}


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Add(x, w)", "node 'y' (Add): axes of sizes 3 and 4 do not broadcast"),
        (f"y = If(m) <{BRANCHES}>", "node 'o' (Add): axes of sizes 3 and 4 do not broadcast"),
        ("y = Reshape(x, i)", "node 'y' (Reshape): shape [3] cannot be reshaped to [7]"),
        ("y = Unsqueeze(x, i)", "node 'y' (Unsqueeze): axis 7 is not in valid range [-2,1]"),
        ("b = Add(m, m)  y = Neg(x)", "node 'b' (Add): Add does not take bool, the type of 'm'"),
        ("y = Add(x, i)", "node 'y' (Add): Add needs one type, and is given float and int64"),
        ("y = Cast(x)", "node 'y' (Cast): required attribute 'to' is missing"),
        ("y = Neg(x, x)", "node 'y' (Neg): it has 2 inputs, and takes from 1 to 1"),
        ("y = local.Mine(x)", "the domain 'local' has no known operator Mine"),
    ],
)
def test_error_names_the_node_and_the_cause(body, message):
    model = parse_model(f"g (float[a] x, float[b] w, bool m, int64[1] i) => (float[?] y) {{ {body} }}")
    model.graph.output[0].type.tensor_type.ClearField("shape")
    with pytest.raises(OrtError) as raised:
        Runner(model, create_quiet_options())(FEEDS)
    assert str(raised.value).removeprefix("onnxruntime cannot load it: ") == message


def test_unrecognized_text_is_truncated_and_sanitized():
    text = str(parse_ort_error(RuntimeError("Something\x1b new.\nIt " + "goes on " * 10_000)))
    assert text.startswith(r"something\x1b new; it goes on")
    assert len(text) < 210


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Could not find an implementation for Where(16) node with name 'y'", ErrorCategory.NO_KERNEL),
        ("Unsupported data type: bool", ErrorCategory.NO_KERNEL | ErrorCategory.UNSUPPORTED_TYPE),
        ("This type is not yet supported", ErrorCategory.UNSUPPORTED_TYPE),
        ("Input 1 must be a constant initializer", ErrorCategory.NEEDS_CONSTANT),
        ("Failed to allocate memory for requested buffer of size 8", ErrorCategory.OUT_OF_MEMORY),
        ("Exiting due to terminate flag being set to true.", ErrorCategory.TERMINATED),
        ("ConstantOfShape got a negative dim", ErrorCategory.OTHER),
        ("while running Neg node. Name:'allocate' Status Message: invalid shape", ErrorCategory.OTHER),
        ("No Op registered for terminate with domain_version of 18", ErrorCategory.OTHER),
    ],
)
def test_error_is_classified(text, expected):
    assert parse_ort_error(RuntimeError(text)).category == expected


def test_timeout_is_classified_as_terminated():
    model = parse_model("""g (float x) => (float y) <bool go = {1}> { y = Loop("", go, x) <
        body = b (int64 i, bool c, float v) => (bool d, float w) { d = Identity(c)  w = Neg(v) }> }""")
    with pytest.raises(OrtError) as raised:
        Runner(model, create_quiet_options())({"x": np.ones((), np.float32)}, timeout_seconds=0.05)
    assert raised.value.category == ErrorCategory.TERMINATED
