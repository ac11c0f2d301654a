"""The share of a model's work that a slow finding stands for."""

import pytest

import onnxmask
from onnxmask.cli.formatting import format_findings
from onnxmask.terminal import render_text
from tests.support import parse_model

GRAPH = """g (float[n, 512] x, bool[n, 512] mask, float[512, %d] weight) => (float[n, ?] y) <float zero = {0}> {
    masked = Where(mask, zero, x)
    y = MatMul(masked, weight)
}"""


@pytest.mark.parametrize(("column_count", "expected"), [(16, "about 50% of the work"), (8192, "1 negligible")])
def test_slow_finding_is_weighed_against_the_model(column_count, expected):
    (finding,) = onnxmask.check(parse_model(GRAPH % column_count), target="fast")
    assert finding.work_share == pytest.approx(1 / (1 + column_count / 16))
    assert expected in render_text(format_findings([finding]))
