"""Benchmarks of the kernel library: its build time, and the time to a first result."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import onnxmask
import onnxmask_ops
from benchmarks import measure
from models import hub
from onnxmask_ops.library import get_instruction_set

_START_COUNT = 15
_FIRST_RESULT_SCRIPT = """
import sys, time
start = time.perf_counter()
import numpy as np, onnxruntime as ort
options, (model, feeds, use_kernels) = ort.SessionOptions(), sys.argv[1:]
options.intra_op_num_threads, options.log_severity_level = 1, 4
if use_kernels:
    import onnxmask_ops
    onnxmask_ops.register(options)
session = ort.InferenceSession(model, options)
session.run(None, dict(np.load(feeds)))
print(time.perf_counter() - start, open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


def _build_compile_table(directory: Path) -> str:
    """Time builds of a copy of the package in `directory`, which also holds the object cache."""
    package = shutil.copytree(Path(onnxmask_ops.__file__).parent, directory / "onnxmask_ops")
    environment = os.environ | {"XDG_CACHE_HOME": str(directory), "PYTHONPATH": str(directory)}
    rows = []
    for name, edit in {"empty cache": "", "no change": "", "`select.py` edited": "# edited\n"}.items():
        with (package / "kernels/select.py").open("a") as file:
            file.write(edit)
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "onnxmask_ops.build"], check=True, capture_output=True, env=environment)
        rows.append([name, f"{time.perf_counter() - start:.1f}"])
    megabytes = Path(onnxmask_ops.get_library_path()).stat().st_size / 1e6
    summary = f"On {os.cpu_count()} cores, running the {get_instruction_set()} kernels. Size: {megabytes:.1f} MB."
    return f"{summary}\n\n" + measure.format_table(["build", "seconds"], rows)


def _build_startup_table(directory: Path) -> str:
    fast_path, feeds_path, batch = directory / "minilm.onnx", directory / "feeds.npz", hub.make_token_feeds([16])
    onnxmask.convert(hub.download_minilm(), "fast", verify=False, unpad=True).save(fast_path)
    np.savez(feeds_path, **batch, token_type_ids=np.zeros_like(batch["input_ids"]))
    variants = {
        "the source, on stock onnxruntime": (hub.download_minilm(), ""),
        "the unpadded fast model, on its function bodies": (fast_path, ""),
        "the same, after `onnxmask_ops.register`": (fast_path, "yes"),
    }
    samples: dict[str, list[list[float]]] = {name: [] for name in variants}
    for _ in range(_START_COUNT):
        for name, (model_path, use_kernels) in variants.items():
            output = subprocess.check_output(
                [sys.executable, "-c", _FIRST_RESULT_SCRIPT, model_path, feeds_path, use_kernels]
            )
            samples[name].append(list(map(float, output.split())))
    best = {name: np.min(values, axis=0) for name, values in samples.items()}
    rows = [[name, measure.format_milliseconds(seconds), f"{kib / 1024:.0f}"] for name, (seconds, kib) in best.items()]
    return measure.format_table(["MiniLM, 16 tokens, in a new process", "ms to the first answer", "peak MiB"], rows)


def build_tables(directory: Path) -> dict[str, str]:
    """Return the Markdown tables by title. `directory` holds temporary files."""
    return {
        "Building the library": _build_compile_table(directory),
        "Starting on the library": _build_startup_table(directory),
    }
