"""Bar and dot charts of the benchmark results."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks import unpadding
from benchmarks.kernels import HEADLINE_SIZE, Row


def draw_kernels(rows: Sequence[Row], path: Path) -> None:
    """Save to `path` a chart of `rows`, with a line for each kernel and a dot for each of its cases."""
    speedups: dict[str, list[float]] = {}
    for row in rows:
        if row.size == HEADLINE_SIZE:
            form = f": {row.name.partition(': ')[2]}" if ": " in row.name else ""
            speedups.setdefault(row.name.split(",")[0] + form, []).append(row.speedup)
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes = figure.subplots()
    for position, values in enumerate(speedups.values()):
        axes.plot(sorted(values), [position] * len(values), "o-", color="#1f6feb", alpha=0.75, linewidth=1)
    axes.axvline(1, color="#444")
    axes.axvline(2, color="#999", linestyle=":")
    axes.set_xscale("log")
    ticks = [0.5, 1, 2, 4, 8, 16, 32, 64]
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.set_yticks(range(len(speedups)), list(speedups))
    axes.minorticks_off()
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel(
        f"speed-up over the fastest of onnxruntime, NumPy, PyTorch and pandas\n"
        f"{HEADLINE_SIZE:,} elements; a dot for each case"
    )
    figure.savefig(path, dpi=110, metadata={"Software": None})


_SERIES = {
    "fast": ("onnxmask, fast target", "#1f6feb"),
    "standard": ("onnxmask, standard ONNX", "#8bb8fa"),
    "by hand": ("sorted and cut by hand", "#777"),
    "OpenVINO": ("OpenVINO", "#ccc"),
}


def draw_unpadding(rows: Sequence[unpadding.Row], path: Path) -> None:
    """Save to `path` a chart of the first model in `rows`, with a group of bars for each batch."""
    rows = [row for row in rows if row.model == rows[0].model]
    figure = Figure(figsize=(8, 4.4), layout="constrained")
    axes = figure.subplots()
    for index, (name, (label, color)) in enumerate(_SERIES.items()):
        speedups = [row.seconds["stock"] / row.seconds[name] for row in rows]
        bars = axes.barh(
            [position + 0.2 * index for position in range(len(rows))], speedups, 0.2, label=label, color=color
        )
        axes.bar_label(bars, fmt="%.1fx", padding=2, fontsize=8)
    axes.axvline(1, color="#444", linewidth=0.8, zorder=0)
    axes.set_yticks([position + 0.3 for position in range(len(rows))], [row.batch for row in rows])
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel(f"speed-up over stock onnxruntime: {rows[0].model}, one thread")
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(path, dpi=110, metadata={"Software": None})
