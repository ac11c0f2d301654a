"""Timing, the sessions that are timed, and the formatting of results."""

import math
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.parser
import onnxruntime as ort

import onnxmask

Workload = Callable[[], Any]
_ROUND_COUNT = 5
_ROUND_SECONDS = 0.02
_SLOW_FACTOR = 5  # a workload this many times slower than the third fastest is timed only once
_CACHE_FLUSH_BYTES = 256 << 20
_PEAK_MEMORY_SCRIPT = """
import sys, numpy as np, onnxruntime as ort
options = ort.SessionOptions()
options.intra_op_num_threads, options.log_severity_level = 1, 4
if sys.argv[1].endswith("fast.onnx"):
    import onnxmask_ops
    onnxmask_ops.register(options)
session, feeds = ort.InferenceSession(sys.argv[1], options), dict(np.load(sys.argv[2]))
open("/proc/self/clear_refs", "w").write("5")  # reset the peak, to exclude loading
session.run(None, feeds)
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
_ONNX_TYPES = {"float32": "float", "float64": "double"}


def _time_calls(workload: Workload, call_count: int = 1) -> float:
    """Return the mean time in seconds of `call_count` calls of `workload`."""
    start = time.perf_counter()
    for _ in range(call_count):
        workload()
    return (time.perf_counter() - start) / call_count


def time_workloads(
    workloads: Mapping[str, Workload], round_count: int = _ROUND_COUNT, skip_slow: bool = True
) -> dict[str, float]:
    """Return the best time in seconds of each of `workloads` over `round_count` rounds.

    The workloads are interleaved, so that machine load affects them equally. If `skip_slow` is true, one that is far
    slower than the others is timed only once.
    """
    best = {name: _time_calls(workload) for name, workload in workloads.items()}
    cutoff = max(_SLOW_FACTOR * sorted(best.values())[:3][-1], 0.3)
    for _ in range(round_count):
        for name, workload in workloads.items():
            if not skip_slow or best[name] < cutoff:
                if best[name] < 0.1:
                    workload()  # warm up: the previous workload evicted this one's data
                best[name] = min(best[name], _time_calls(workload, math.ceil(_ROUND_SECONDS / best[name])))
    return best


def time_cold_workloads(workloads: Mapping[str, Workload]) -> dict[str, float]:
    """Return the best time in seconds of each of `workloads`, flushing the CPU caches before every call."""
    flush_buffer, best = np.zeros(_CACHE_FLUSH_BYTES, np.uint8), dict.fromkeys(workloads, math.inf)
    for _ in range(_ROUND_COUNT):
        for name, workload in workloads.items():
            flush_buffer += 1
            best[name] = min(best[name], _time_calls(workload))
    return best


def create_options(threads: int) -> ort.SessionOptions:
    """Create SessionOptions with `threads` intra-op threads."""
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    # Idle threads of one session would otherwise spin on the cores that the next one needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def parse_model(body: str, feeds: Mapping[str, np.ndarray], outputs: str, opset: int = 18) -> onnx.ModelProto:
    """Parse a model from ONNX text.

    Args:
        body: The nodes.
        feeds: Arrays whose names, types and ranks become the inputs. Equal sizes share a dynamic dim.
        outputs: The declarations of the outputs.
        opset: The version of the standard domain.
    """
    inputs = ", ".join(
        _ONNX_TYPES.get(array.dtype.name, array.dtype.name)
        + (str([f"n{dim}" for dim in array.shape]).replace("'", "") if array.ndim else "")
        + f" {name}"
        for name, array in feeds.items()
    )
    return onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : {opset}]> g ({inputs}) => ({outputs}) {{ {body} }}'
    )


def make_stock_workload(model: Any, feeds: Mapping[str, np.ndarray], threads: int) -> Workload:
    """Return a workload that runs `model` on `feeds` on stock onnxruntime, with `threads` threads."""
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return make_workload(ort.InferenceSession(source, create_options(threads)), feeds)


def make_onnxmask_workload(model: Any, feeds: Mapping[str, np.ndarray], threads: int) -> Workload:
    """Return a workload that runs `model`, converted for the fast target, on `feeds` with `threads` threads."""
    return make_workload(onnxmask.InferenceSession(model, create_options(threads), target="fast"), feeds)


class OpenVinoSession:
    """A model on OpenVINO in float32, with the `run` method of an onnxruntime session."""

    def __init__(self, path: Path, threads: int) -> None:
        sys.modules["openvino_telemetry"] = None  # otherwise the import sends usage statistics
        import openvino

        settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32", "ENABLE_CPU_PINNING": False}
        self.request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()

    def run(self, outputs: None, feeds: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        """Return all outputs for `feeds`. `outputs` is ignored."""
        return list(self.request.infer(dict(feeds)).values())


def try_load_openvino(path: Path, threads: int) -> OpenVinoSession | None:
    """Load the model at `path` on OpenVINO with `threads` threads. Return None if OpenVINO rejects it."""
    try:
        return OpenVinoSession(path, threads)
    except RuntimeError:
        return None


def make_workload(session: Any, feeds: Mapping[str, np.ndarray]) -> Workload:
    """Return a workload that runs `session` on `feeds`."""
    return lambda: session.run(None, feeds)


def measure_peak_mib(model_path: Path, feeds: Mapping[str, np.ndarray], directory: Path) -> str:
    """Return the formatted peak memory of a new process that runs `model_path` on `feeds`.

    The kernels are registered if the file is named fast.onnx. `directory` holds temporary files.
    """
    np.savez(directory / "feeds.npz", **feeds)
    process = subprocess.run(
        [sys.executable, "-c", _PEAK_MEMORY_SCRIPT, model_path, directory / "feeds.npz"],
        capture_output=True,
        check=True,
    )
    return f"{int(process.stdout) / 1024:.0f}"


def format_table(headings: list[str], rows: list[list[str]]) -> str:
    """Format `headings` and `rows` as a Markdown table."""
    return "\n".join(f"| {' | '.join(row)} |" for row in [headings, ["---"] * len(headings), *rows])


def format_ratio(ratio: float) -> str:
    """Format `ratio` with two or three significant digits, as in "1.24x"."""
    if ratio >= 10:
        return f"{ratio:.0f}x"
    return f"{ratio:.1f}x" if ratio >= 1.995 else f"{ratio:.2f}x"


def format_milliseconds(seconds: float) -> str:
    """Format `seconds` as a number of milliseconds."""
    return f"{1000 * seconds:.3g}" if seconds < 0.1 else f"{1000 * seconds:.0f}"
