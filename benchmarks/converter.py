"""Benchmarks of conversion time, start-up time, and node counts on real models."""

import subprocess
import sys
from pathlib import Path

import onnx
import onnx.compose
import onnxslim

import onnxmask
from benchmarks import measure
from models import hub

_MODELS_DIRECTORY = Path(__file__).parent.parent / "models"
_FIRST_RESULT_SCRIPT = (
    "import numpy as np, {0}; {0}.InferenceSession({1!r}).run(None, {{'x': np.ones((1, 64, 32), np.float32)}})"
)
_COUNTED_OP_TYPES = ("Where", "NonZero", "ScatterND", "Softmax")


def _replicate_ten_times(path: Path, output_path: Path) -> Path:
    """Save to `output_path` a model with ten independent copies of the graph at `path`."""
    model = onnx.load(path)
    combined = onnx.compose.add_prefix(model, "0")
    for index in range(1, 10):
        graph = onnx.compose.add_prefix(model, str(index)).graph
        for field in ("node", "input", "output", "initializer"):
            getattr(combined.graph, field).extend(getattr(graph, field))
    onnx.save(combined, output_path)
    return output_path


def _make_process_workload(*arguments: str | Path) -> measure.Workload:
    return lambda: subprocess.run([sys.executable, *arguments], check=True, capture_output=True)


def build_speed_table(directory: Path) -> str:
    """Time conversion and start-up, and return the Markdown table. `directory` holds temporary files."""
    piper, large, output_path = (
        hub.download_piper(),
        _replicate_ten_times(hub.download_piper(), directory / "tenfold.onnx"),
        directory / "out.onnx",
    )
    first_result_arguments = {
        name: ("-c", _FIRST_RESULT_SCRIPT.format(name, str(_MODELS_DIRECTORY / "attention.onnx")))
        for name in ("onnxruntime", "onnxmask")
    }
    workloads = {
        "Piper: `convert(verify=False)`": lambda: onnxmask.convert(piper, verify=False),
        "Piper: `onnxslim.slim`": lambda: onnxslim.slim(str(piper)),
        "Piper ten times over: `convert(verify=False)`": lambda: onnxmask.convert(large, verify=False),
        "Piper: `onnxmask convert --no-verify`": _make_process_workload(
            "-m", "onnxmask", "convert", piper, "-o", output_path, "--no-verify"
        ),
        "Piper: `onnxmask convert`": _make_process_workload("-m", "onnxmask", "convert", piper, "-o", output_path),
        "`onnxmask --help`": _make_process_workload("-m", "onnxmask", "--help"),
        "`attention.onnx`, first result on stock onnxruntime": _make_process_workload(
            *first_result_arguments["onnxruntime"]
        ),
        "the same on `onnxmask.InferenceSession`": _make_process_workload(*first_result_arguments["onnxmask"]),
    }
    return measure.format_table(
        ["work", "seconds"],
        [[name, f"{measure.time_workloads({name: workload}, 2)[name]:.2f}"] for name, workload in workloads.items()],
    )


def build_node_count_table(directory: Path) -> str:
    """Return the Markdown table of node counts before and after conversion. `directory` holds the exports."""
    paths = {"MiniLM": hub.download_minilm(), "Piper": hub.download_piper()}
    for name, dynamo in (("dynamo", True), ("TorchScript", False)):
        paths[f"distilgpt2, {name}"] = hub.export_model(hub.TextModel("distilgpt2"), directory / f"{name}.onnx", dynamo)
    rows = []
    for name, path in paths.items():
        standard, fast = (onnxmask.convert(path, target, verify=False).report for target in ("standard", "fast"))
        counts = [
            {op_type: count for op_type, count in op_counts.items() if op_type != "Constant"}
            for op_counts in (standard.before, standard.after, fast.after)
        ]
        cells = [
            [sum(op_counts.values()) for op_counts in counts],
            *([op_counts.get(op_type, 0) for op_counts in counts] for op_type in _COUNTED_OP_TYPES),
        ]
        rows.append([name, *(" / ".join(map(str, cell)) for cell in cells)])
    return measure.format_table(["model", "all nodes but Constant", *_COUNTED_OP_TYPES], rows)
