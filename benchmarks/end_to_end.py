"""End-to-end benchmarks of real models without padding: the fast target, stock onnxruntime and OpenVINO."""

import json
import statistics
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import onnxruntime as ort

import onnxmask
import onnxmask_ops
from benchmarks import measure, zoo
from benchmarks.measure import format_ratio

_MATMUL_OP_TYPES = ("MatMul", "Gemm")
_HEADLINE_INPUT = "384 tokens"


def _create_session(path: Path, options: ort.SessionOptions) -> ort.InferenceSession:
    onnxmask_ops.register(options)
    return ort.InferenceSession(path, options)


def _profile_operators(path: Path, feeds: zoo.Feeds, directory: Path) -> str:
    """Return the three operators that take the most time in a warm run, with their shares."""
    options = measure.create_options(1)
    options.enable_profiling, options.profile_file_prefix = True, str(directory / "profile")
    session = _create_session(path, options)
    for _ in range(2):
        session.run(None, feeds)
    events = json.loads(Path(session.end_profiling()).read_bytes())
    warmup_end = min(event["ts"] + event["dur"] for event in events if event["name"] == "model_run")
    durations: Counter[str] = Counter()
    for event in events:
        if event["cat"] == "Node" and event["ts"] >= warmup_end:
            name = event["args"]["op_name"].removeprefix("onnxmask_")
            durations["matrix products" if any(op_type in name for op_type in _MATMUL_OP_TYPES) else name] += event[
                "dur"
            ]
    return ", ".join(f"{name} {duration / durations.total():.0%}" for name, duration in durations.most_common(3))


def _check_output(actual: np.ndarray, expected: np.ndarray, is_quantized: bool) -> None:
    assert np.linalg.norm(actual - expected) <= (0.2 if is_quantized else 1e-3) * np.linalg.norm(expected)


def _measure_model(name: str, path: Path, fast_path: Path, threads: int) -> dict[str, dict[str, float]]:
    sessions = {"stock": ort.InferenceSession(path, measure.create_options(threads))}
    sessions["fast"] = _create_session(fast_path, measure.create_options(threads))
    if threads == 1 and (openvino_session := measure.try_load_openvino(path, threads)):
        sessions["OpenVINO"] = openvino_session
    results = {}
    for input_name, feeds in zoo.MODELS[name].make_inputs(path).items():
        workloads = {label: measure.make_workload(session, feeds) for label, session in sessions.items()}
        _check_output(workloads["fast"]()[0], workloads["stock"]()[0], "int8" in name)
        results[input_name] = measure.time_workloads(workloads, round_count=4, skip_slow=False)
    return results


def build_tables(cache_directory: Path, directory: Path, name_filter: str) -> dict[str, str]:
    """Measure the models whose name contains `name_filter`, and return the Markdown sections by title.

    `cache_directory` holds the models, and `directory` temporary files.
    """
    latency, profiles, headline_speedups, fast_path = [], [], [], directory / "fast.onnx"
    for name in (model_name for model_name in zoo.MODELS if name_filter in model_name):
        path = zoo.get_model_path(name, cache_directory)
        onnxmask.convert(path, "fast", verify=False).save(fast_path)
        one_thread, two_threads = (_measure_model(name, path, fast_path, threads) for threads in (1, 2))
        for input_name, best in one_thread.items():
            speedups = [format_ratio(seconds["stock"] / seconds["fast"]) for seconds in (best, two_threads[input_name])]
            openvino_ratio = format_ratio(best["OpenVINO"] / best["fast"]) if "OpenVINO" in best else "-"
            latency.append([name, input_name, measure.format_milliseconds(best["fast"]), *speedups, openvino_ratio])
            print(*latency[-1], sep=" | ", file=sys.stderr)
            if input_name == _HEADLINE_INPUT:
                headline_speedups.append(best["stock"] / best["fast"])
        input_name, feeds = list(zoo.MODELS[name].make_inputs(path).items())[-1]
        profiles.append([name, input_name, _profile_operators(fast_path, feeds, directory)])
        print(*profiles[-1], sep=" | ", file=sys.stderr)
    description = (
        "Each model is saved with `--target fast` and no other option, and run on one sequence with no padding. Its "
        'name gives the PyTorch exporter and the opset; "random" weights stand in where no small model is published. '
        "OpenVINO computes in float32; a dash means that it cannot load the model."
    )
    if headline_speedups:
        mean_speedup = format_ratio(statistics.mean(headline_speedups))
        description += (
            f" At {_HEADLINE_INPUT}, stock / fast averages {mean_speedup} over {len(headline_speedups)} models."
        )
    headings = ["model", "input", "fast, ms", "stock / fast", "stock / fast, 2 threads", "OpenVINO / fast"]
    return {
        "Whole models": f"{description}\n\n{measure.format_table(headings, latency)}",
        "Where the time goes": measure.format_table(["model", "input", "shares of the fast target's time"], profiles),
    }
