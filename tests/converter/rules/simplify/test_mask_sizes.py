"""A masked write never resizes x, whatever the size of a mask that the exporter broadcasts."""

import numpy as np
import pytest

from tests.support import CONFIGS, assert_converts, create_converted_sessions, parse_model, run_session

WRITE = """g (float[a, b] x, bool[c, d] m) => (float[a, b] y) {
    s = Shape(x)  e = Expand(m, s)  n = NonZero(e)  i = Transpose(n)  k = Shape <end = 1> (i)
    two = Constant <value_float = 2.0> ()  u = Expand(two, k)  y = ScatterND(x, i, u)
}"""


@pytest.mark.parametrize(("shape", "mask"), [((2, 3), (1, 3)), ((2, 0), (2, 0)), ((2, 0), (2, 1)), ((0, 3), (1, 1))])
def test_a_broadcast_mask_fills_x(shape, mask):
    feeds = {"x": np.zeros(shape, np.float32), "m": np.ones(mask, bool)}
    assert_converts(parse_model(WRITE), feeds, [np.full(shape, 2, np.float32)])


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize("length", [0, 3])
def test_a_mask_that_would_resize_x_fails(config, length):
    for session in create_converted_sessions(parse_model(WRITE), **config):
        with pytest.raises(Exception, match="Reshape"):
            run_session(session, {"x": np.zeros((2, 1), np.float32), "m": np.ones((2, length), bool)})
