"""Benchmarks of each kernel against the fastest baseline library, through InferenceSession.run."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from benchmarks import measure
from benchmarks.kernel_cases import CASES
from benchmarks.measure import format_ratio

SIZES = (100, 10_000, 3 * 2**20, 30_000_000)
HEADLINE_SIZE = SIZES[2]
_SMALL_SIZE = 1000
_SLOW_FACTOR = 3  # a baseline that takes over 0.1 s and this many times the fastest one is skipped at larger sizes


@dataclass
class Row:
    """The measurements of one case at one size. `baseline` names the fastest other library."""

    name: str
    size: int
    seconds: float
    baseline: str
    speedup: float
    copy_time_ratio: float  # our time divided by that of copying the same number of bytes
    two_thread_speedup: float
    cold_speedup: float


def _make_copy_workload(bytes_read: int, bytes_written: int) -> measure.Workload:
    """Return a workload with the same memory traffic: a memset, or a copy of half the total."""
    if bytes_read < _SMALL_SIZE:
        target = np.ones(bytes_written, np.uint8)
        return lambda: target.fill(0)
    source, target = np.ones((2, (bytes_read + bytes_written) // 2), np.uint8)
    return lambda: np.copyto(target, source)


def _measure_case(name: str, size: int, threads: int, dropped_baselines: set[str]) -> Row:
    case = CASES[name](size)
    ours, expected = measure.make_onnxmask_workload(case.model, case.feeds, threads), case.compute_expected()
    for actual_output, expected_output in zip(ours(), expected, strict=True):
        np.testing.assert_array_equal(actual_output, expected_output, err_msg=name)
    # Below a few microseconds, calling onnxruntime costs more than any work, so it is the only fair baseline.
    baselines = {} if size < _SMALL_SIZE else dict(case.baselines)
    baselines["onnxruntime"] = measure.make_stock_workload(case.model, case.feeds, threads)
    baselines = {baseline: workload for baseline, workload in baselines.items() if baseline not in dropped_baselines}
    copy_workload = _make_copy_workload(
        sum(array.nbytes for array in case.feeds.values()), sum(array.nbytes for array in expected)
    )
    best = measure.time_workloads({"ours": ours, "memory": copy_workload, **baselines})
    baseline = min(baselines, key=best.__getitem__)
    dropped_baselines |= {other for other in baselines if best[other] > max(0.1, _SLOW_FACTOR * best[baseline])}
    by_thread_count = (
        measure.time_workloads(
            {str(count): measure.make_onnxmask_workload(case.model, case.feeds, count) for count in (1, 2)}
        )
        if size == SIZES[-1]
        else {"1": 1, "2": 1}
    )
    cold = measure.time_cold_workloads({"ours": ours, baseline: baselines[baseline]}) if size == HEADLINE_SIZE else best
    speedup, cold_speedup = (seconds[baseline] / seconds["ours"] for seconds in (best, cold))
    return Row(
        name,
        size,
        best["ours"],
        baseline,
        speedup,
        best["ours"] / best["memory"],
        by_thread_count["1"] / by_thread_count["2"],
        cold_speedup,
    )


def run_benchmarks(name_filter: str, sizes: Sequence[int], threads: int) -> list[Row]:
    """Measure the cases whose name contains `name_filter`, at each of `sizes`, with `threads` threads."""
    rows: list[Row] = []
    for name in (case_name for case_name in CASES if name_filter in case_name):
        dropped_baselines: set[str] = set()
        for size in sorted(sizes):
            rows.append(_measure_case(name, size, threads, dropped_baselines))
            print(rows[-1], file=sys.stderr)
    return rows


def _format_cells(row: Row) -> dict[str, str]:
    """Return the table cells of `row` by column heading."""
    cells = {
        f"peer / ours at {row.size:,}": format_ratio(row.speedup)
        if row.size < _SMALL_SIZE
        else f"{format_ratio(row.speedup)} {row.baseline}"
    }
    if row.size == HEADLINE_SIZE:
        cells["the same, from a cold cache"] = format_ratio(row.cold_speedup)
    if row.size >= HEADLINE_SIZE:
        cells[f"ours, ms (ours / a copy) at {row.size:,}"] = (
            f"{measure.format_milliseconds(row.seconds)} ({row.copy_time_ratio:.1f})"
        )
    if row.size == SIZES[-1]:
        cells["ours: 1 thread / 2"] = format_ratio(row.two_thread_speedup)
    return cells


def build_table(rows: Sequence[Row]) -> str:
    """Return the Markdown section for `rows`, with one table row per case."""
    lines: dict[str, dict[str, str]] = {}
    for row in rows:
        lines.setdefault(row.name, {"work": row.name}).update(_format_cells(row))
    description = (
        "Sizes are in elements. The peer is the quickest of onnxruntime, NumPy, PyTorch and pandas, and is named; "
        "at 100 elements it is onnxruntime. A call repeats on the same data, which stays in the processor's cache if "
        'it fits, except in the cold column. "A copy" copies or sets as many bytes as the work reads and writes.'
    )
    return f"{description}\n\n" + measure.format_table(
        list(lines[rows[0].name]), [list(cells.values()) for cells in lines.values()]
    )
