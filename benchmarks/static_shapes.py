"""Benchmark static-shape detectors against their sources on the CPU: python -m benchmarks.static_shapes DIRECTORY

DIRECTORY contains the exports of models/detectors.py.
"""

import argparse
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

import onnxmask
from benchmarks import measure

_PAD_SIZE = 100
_NOISE_AMPLITUDES = {"grey": 0, "faint noise": 0.1, "loud noise": 1}


def _measure_model(path: Path, threads: int) -> list[list[str]]:
    source = onnx.load(path)
    static = ir.to_proto(onnxmask.convert(source, provider="cuda", pad_to=_PAD_SIZE, verify=False).model)
    (image,) = source.graph.input
    noise = np.random.default_rng(0).random([dim.dim_value for dim in image.type.tensor_type.shape.dim], "f") - 0.5
    feeds = {image.name: noise}
    workloads = {
        "source": measure.make_stock_workload(source, feeds, threads),
        "static": measure.make_stock_workload(static, feeds, threads),
    }
    rows = []
    for name, amplitude in _NOISE_AMPLITUDES.items():
        feeds[image.name] = 0.5 + amplitude * noise
        detection_count, best = len(workloads["source"]()[0]), measure.time_workloads(workloads, skip_slow=False)
        times = map(measure.format_milliseconds, best.values())
        rows.append(
            [path.stem, name, str(detection_count), *times, measure.format_ratio(best["static"] / best["source"])]
        )
    return rows


def main() -> None:
    """Print the Markdown table for the models in the directory named on the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    rows = [
        row for path in sorted(arguments.directory.glob("*.onnx")) for row in _measure_model(path, arguments.threads)
    ]
    print(measure.format_table(["model", "image", "detections", "source, ms", "static, ms", "static / source"], rows))


if __name__ == "__main__":
    main()
