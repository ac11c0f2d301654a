"""The "onnxmask" logger, and `-v`."""

import json
import logging
import re

import onnx

import onnxmask
from tests.support import parse_model, run_cli

# The Where is rewritten. The rule for `aten.masked_fill` declines, since the element type of its input is unknown.
MODEL_TEXT = """g (bool[2] m) => (bool[2] y, float[2] z) {
    y = Where(m, m, m)  u = local.Unknown(m)  z = aten.masked_fill(u, m, u) }"""


def test_verbose_logs_phases_rewrites_and_declines_on_stderr(tmp_path):
    onnx.save(parse_model(MODEL_TEXT), tmp_path / "model.onnx")
    process = run_cli("convert", "model.onnx", "-o", "out.onnx", "--no-verify", "--json", "-v", cwd=tmp_path)
    assert json.loads(process.stdout)["applied"] == {"wider_type": 1}
    for pattern in (
        r"phase legalise, iteration 1: 1 rewrite in [\d.]+ ms",
        r"pass unpad: 0 rewrites in [\d.]+ ms",
        r"applied wider_type at 'y' \(Where\) in [\d.]+ ms",
        r"declined aten_masked_fill at 'z' \(masked_fill\) in [\d.]+ ms: .* is unknown",
        r"saving: done in [\d.]+ ms",
    ):
        assert len(re.findall(rf"^\[ *[\d.]+ s\] {pattern}$", process.stderr, re.MULTILINE)) == 1, pattern


def test_names_from_the_model_are_logged_as_plain_text(caplog):
    model = parse_model("g (bool[2] m) => (bool[2] y) { y = Where(m, m, m) }")
    model.graph.node[0].name = "%s[bold]\x1b[2J\n"
    with caplog.at_level(logging.DEBUG, "onnxmask"):
        onnxmask.convert(model, verify=False)
        logging.getLogger("onnxmask").info("%s", model.graph.node[0].name)
    assert any(r"'%s[bold]\x1b[2J\n'" in message for message in caplog.messages)
    assert all(message.isprintable() for message in caplog.messages)


def test_nothing_is_logged_by_default(caplog):
    onnxmask.convert(parse_model(MODEL_TEXT), verify=False)
    assert not [record for record in caplog.records if record.name == "onnxmask"]
