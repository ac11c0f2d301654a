"""Ctrl-C during session creation raises KeyboardInterrupt in the caller, and the process stays usable."""

from tests.custom_ops.support import linux_only, run_script

pytestmark = linux_only

_INTERRUPT_PRELUDE = """
import signal, time
signal.signal(signal.SIGALRM, signal.default_int_handler)
def is_interrupted(delay, function):
    try:
        signal.setitimer(signal.ITIMER_REAL, delay)
        function()
        for _ in range(3000):  # a signal that another thread takes does not end a sleep
            time.sleep(0.01)
    except KeyboardInterrupt:
        return True
"""


def test_interrupt_at_any_point_of_session_creation():
    code = """
chain = " ".join(f"v{i + 1} = ai.onnx.contrib.onnxmask_NonZero(v{i})" for i in range(200))
data = build_model(f"v0 = Identity(x) {chain} y = Identity(v200)")
open_session(data)
start = time.perf_counter()
open_session(data)
duration = time.perf_counter() - start
print(all(is_interrupted(duration * step / 40, lambda: open_session(data)) for step in range(1, 41)), run_nonzero())
"""
    assert run_script(_INTERRUPT_PRELUDE + code) == "True [[1]]"
