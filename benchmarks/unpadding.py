"""Benchmarks on padded batches: onnxmask against stock onnxruntime, and against manual length bucketing."""

import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnxruntime as ort

import onnxmask
from benchmarks import measure, zoo
from benchmarks.measure import format_ratio

_PASSAGE_LENGTHS = np.linspace(20, 105, 23).astype(int).tolist()
# (sequence lengths, padded length)
BATCHES = {
    "24 passages in 200 tokens": ([*_PASSAGE_LENGTHS[::2], 200, *_PASSAGE_LENGTHS[1::2]], 200),
    "48 queries in 40": ([4 + index * 7 % 11 for index in range(48)], 40),
    "one query of 11 in 256": ([11], 256),
    "8 sequences of 32 to 512": ([512, 400, 300, 256, 200, 128, 64, 32], 512),
    "8 of 128, no padding": ([128] * 8, 128),
    "one query of 11, no padding": ([11], 11),
}
_MODELS = {"MiniLM": zoo.MINILM, "MiniLM int8": zoo.MINILM_INT8, "reranker": zoo.RERANKER}
_BUCKET_SIZES = (1, 8)


class Row(NamedTuple):
    """The best time in seconds of each variant, for one model and batch."""

    model: str
    batch: str
    seconds: dict[str, float]


def _make_bucketed_workload(
    session: ort.InferenceSession, feeds: zoo.Feeds, lengths: list[int], bucket_size: int
) -> measure.Workload:
    """Return a workload that runs length-sorted buckets, each cut to its longest sequence. Bucketing is not timed."""
    order = np.argsort(lengths)
    groups = [order[start : start + bucket_size] for start in range(0, len(order), bucket_size)]
    buckets = [{name: array[rows, : lengths[rows[-1]]].copy() for name, array in feeds.items()} for rows in groups]
    return lambda: [session.run(None, bucket) for bucket in buckets]


def _check_output(actual: np.ndarray, expected: np.ndarray, lengths: list[int], unquantized: np.ndarray | None) -> None:
    """Compare the real tokens. A quantized model must stay about as close to the `unquantized` output as it was."""
    is_real_token = (np.arange(expected.shape[1]) < np.array(lengths)[:, None])[..., None] if expected.ndim == 3 else 1
    if unquantized is None:
        np.testing.assert_allclose(actual, expected * is_real_token, atol=1e-4)
    else:
        assert np.linalg.norm(actual - unquantized * is_real_token) < 1.1 * np.linalg.norm(
            (expected - unquantized) * is_real_token
        )


def _measure_model(name: str, cache_directory: Path, directory: Path) -> list[Row]:
    path = zoo.get_model_path(_MODELS[name], cache_directory)
    float_session = (
        ort.InferenceSession(zoo.get_model_path(zoo.MINILM, cache_directory), measure.create_options(2))
        if "int8" in name
        else None
    )
    sessions = {"stock": ort.InferenceSession(path, measure.create_options(1))}
    sessions["stock, two"] = ort.InferenceSession(path, measure.create_options(2))
    for target, threads, label in (("standard", 1, "standard"), ("fast", 1, "fast"), ("fast", 2, "fast, two")):
        sessions[label] = onnxmask.InferenceSession(path, measure.create_options(threads), target=target, unpad=True)
    zoo.run_transformers_optimizer(path, directory / "optimized.onnx")
    sessions["optimizer"] = ort.InferenceSession(directory / "optimized.onnx", measure.create_options(1))
    sessions["OpenVINO"] = measure.OpenVinoSession(path, 1)
    rows = []
    for batch, (lengths, padded_length) in BATCHES.items():
        feeds = zoo.make_text_feeds(path, lengths, padded_length)
        workloads = {label: measure.make_workload(session, feeds) for label, session in sessions.items()}
        expected, unquantized = workloads["stock"]()[0], float_session.run(None, feeds)[0] if float_session else None
        for target in ("standard", "fast"):
            _check_output(workloads[target]()[0], expected, lengths, unquantized)
        bucketed = {
            f"by {size}": _make_bucketed_workload(sessions["stock"], feeds, lengths, size) for size in _BUCKET_SIZES
        }
        best = measure.time_workloads(workloads | bucketed, skip_slow=False)
        rows.append(Row(name, batch, best | {"by hand": min(best[label] for label in bucketed)}))
        print(rows[-1], file=sys.stderr)
    return rows


def run_benchmarks(cache_directory: Path, directory: Path) -> list[Row]:
    """Measure every model on every batch. `cache_directory` holds the models, and `directory` temporary files."""
    return [row for name in _MODELS for row in _measure_model(name, cache_directory, directory)]


def _build_speed_table(rows: list[Row]) -> str:
    variants = ("standard", "fast", "by hand", "OpenVINO", "optimizer")
    headings = [
        *("model", "batch", "padding", "stock, ms"),
        *(f"stock / {variant}" for variant in variants),
        *("by hand / fast", "stock: 1 thread / 2", "fast: 1 thread / 2"),
    ]
    lines = []
    for model, batch, best in rows:
        lengths, padded_length = BATCHES[batch]
        speedups = [best["stock"] / best[variant] for variant in variants] + [best["by hand"] / best["fast"]]
        speedups += [best[variant] / best[f"{variant}, two"] for variant in ("stock", "fast")]
        padding = f"{1 - np.mean(lengths) / padded_length:.0%}"
        lines.append([model, batch, padding, measure.format_milliseconds(best["stock"]), *map(format_ratio, speedups)])
    return measure.format_table(headings, lines)


def _build_memory_table(cache_directory: Path, directory: Path) -> str:
    lines = []
    for name, key in _MODELS.items():
        paths = [zoo.get_model_path(key, cache_directory), directory / "standard.onnx", directory / "fast.onnx"]
        for path in paths[1:]:
            onnxmask.convert(paths[0], path.stem, verify=False, unpad=True).save(path)
        for batch in ("24 passages in 200 tokens", "8 sequences of 32 to 512"):
            feeds = zoo.make_text_feeds(paths[0], *BATCHES[batch])
            lines.append([name, batch, *(measure.measure_peak_mib(path, feeds, directory) for path in paths)])
    return measure.format_table(["model", "batch", "stock, MiB", "standard, MiB", "fast, MiB"], lines)


def build_tables(rows: list[Row], cache_directory: Path, directory: Path) -> dict[str, str]:
    """Return the Markdown sections by title: the times in `rows`, and peak memory, which is measured here.

    `cache_directory` holds the models, and `directory` temporary files.
    """
    description = (
        '"Standard" and "fast" are the two targets with `--unpad`. "By hand" is stock onnxruntime on sequences that '
        "are sorted by length and cut, in batches of 1 or of 8, whichever is quicker. OpenVINO computes in float32, "
        'and "optimizer" is `onnxruntime.transformers.optimizer`. The reranker is cross-encoder/ms-marco-MiniLM-L6-v2.'
    )
    memory_table = _build_memory_table(cache_directory, directory)
    return {
        "Padded batches": f"{description}\n\n{_build_speed_table(rows)}",
        "Peak memory on padded batches": f"Of the process during a run.\n\n{memory_table}",
    }
