"""Ctrl-C gives status 130 at any point, and leaves no file behind."""

import os
import sys

import onnx
import pytest

from tests.support import parse_model, run_python

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")

SETUP = """
import os, signal, sys, threading, time
signal.signal(signal.SIGINT, signal.default_int_handler)
def send_sigint():
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(20)
def replace_interrupt(error):
    try:
        send_sigint()
    except KeyboardInterrupt:
        raise error
def swallow_interrupt():
    try:
        send_sigint()
    except KeyboardInterrupt:
        time.sleep(20)
"""
IMPORT_HOOK = "sys.addaudithook(lambda event, args: event == 'import' and args[0] == '%s' and send_sigint())"
INTERRUPT_POINTS = {
    "importing click": IMPORT_HOOK % "click",
    "importing onnx": IMPORT_HOOK % "onnx",
    "saving": "os.fsync = lambda _: send_sigint()",
    "as a mismatch": """
from onnxmask import api, MismatchError
api.convert = lambda *_, **__: replace_interrupt(MismatchError("differ", {"x": [1]}))""",
    "as another error": "os.fsync = lambda _: replace_interrupt(ImportError())",
    "swallowed": "from onnxmask import api; api.convert = lambda *_, **__: swallow_interrupt()",
}
MAIN = "from onnxmask.cli import main; main()"


def assert_interrupted(process, directory):
    assert (process.returncode, process.stderr.strip(), os.listdir(directory)) == (
        130,
        "error: interrupted",
        ["m.onnx"],
    )


@pytest.mark.parametrize("point", INTERRUPT_POINTS)
def test_interrupt_exits_130_at_any_point(point, tmp_path):
    onnx.save(parse_model("g (float[n] x) => (float[n] y) { y = Neg(x) }"), tmp_path / "m.onnx")
    process = run_python(
        f"{SETUP}\n{INTERRUPT_POINTS[point]}\n{MAIN}", "convert", "m.onnx", "-o", "out", "--no-verify", cwd=tmp_path
    )
    assert_interrupted(process, tmp_path)


def test_interrupt_stops_an_infinite_loop_in_onnxruntime(tmp_path):
    text = """g (float x) => (float y) <bool go = {1}> { y = Loop("", go, x) <
        body = b (int64 i, bool c, float v) => (bool d, float w) { d = Identity(c)  w = Neg(v) }> }"""
    onnx.save(parse_model(text), tmp_path / "m.onnx")
    interrupt_setup = """
import onnxruntime as ort
run = ort.InferenceSession.run
def run_and_interrupt(*arguments):
    threading.Timer(0.2, send_sigint).start()
    return run(*arguments)
ort.InferenceSession.run = run_and_interrupt"""
    assert_interrupted(
        run_python(f"{SETUP}\n{interrupt_setup}\n{MAIN}", "run", "m.onnx", "--no-verify", cwd=tmp_path), tmp_path
    )
