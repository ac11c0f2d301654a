"""Benchmark onnxmask against other libraries, check every result, and write the tables and the charts.

python -m benchmarks --output docs      regenerate docs/figures.md and its charts
python -m benchmarks kernels --only unique --sizes 1000000
"""

import argparse
import datetime
import platform
import re
import tempfile
from importlib.metadata import version
from pathlib import Path

import torch

from benchmarks import attention, chart, converter, end_to_end, kernels, library, unpadding

_SUITES = ("unpadding", "models", "attention", "kernels", "library", "converter")
_LIBRARIES = ("onnxruntime", "openvino", "numpy", "torch", "pandas", "numba")


def _format_header() -> str:
    cpuinfo_path = Path("/proc/cpuinfo")
    text = cpuinfo_path.read_text() if cpuinfo_path.exists() else ""
    processor = match[1] if (match := re.search(r"model name\s*: (.*)", text)) else platform.machine()
    if "avx512f" in text:
        processor += " with AVX-512"
    libraries = ", ".join(f"{name} {version(name)}" for name in _LIBRARIES)
    return (
        f"# Figures\n\nWritten by `python -m benchmarks` on {datetime.date.today()} ({processor}; {libraries}).\n\n"
        'A heading "a / b" is a\'s time over b\'s, so above 1 b is the quicker. "Stock" is the source model on '
        "onnxruntime with its default optimizations. Each time is the best of several rounds in which the contenders "
        "take turns, on one thread unless it says otherwise. [Performance](performance.md) reads the results."
    )


def _run_suite(suite: str, arguments: argparse.Namespace, directory: Path) -> dict[str, str]:
    """Run `suite`, and return its Markdown sections by title."""
    threads = arguments.threads
    if suite == "unpadding":
        batch_rows = unpadding.run_benchmarks(arguments.models, directory)
        chart.draw_unpadding(batch_rows, arguments.output / "unpadding.png")
        return unpadding.build_tables(batch_rows, arguments.models, directory)
    if suite == "models":
        return end_to_end.build_tables(arguments.models, directory, arguments.only)
    if suite == "attention":
        return {
            "Attention": attention.build_attention_table(threads),
            "MaskedSoftmax": attention.build_softmax_table(threads),
        }
    if suite == "kernels":
        rows = kernels.run_benchmarks(arguments.only, arguments.sizes, threads)
        chart.draw_kernels(rows, arguments.output / "speed.png")
        return {"Kernels": kernels.build_table(rows)}
    if suite == "library":
        return library.build_tables(directory)
    return {
        "Converting and starting": converter.build_speed_table(directory),
        "Nodes in the source / standard / fast": converter.build_node_count_table(directory),
    }


def _read_sections(page_path: Path) -> dict[str, str]:
    """Return the sections that an earlier run wrote to `page_path`, so that suites which are not rerun are kept."""
    sections = page_path.read_text(encoding="utf-8").split("\n## ")[1:] if page_path.exists() else []
    return {title: text.strip() for title, _, text in (section.partition("\n") for section in sections)}


def main() -> None:
    """Run the suites that the command line selects, and update figures.md after each."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(_SUITES)}; all by default")
    parser.add_argument("--only", default="", help="the kernel cases or the models whose name contains this text")
    parser.add_argument("--sizes", type=int, nargs="+", default=kernels.SIZES)
    parser.add_argument("--threads", type=int, default=1, help="the thread count of the kernels and attention suites")
    parser.add_argument(
        "--models", type=Path, default=Path("build/models"), help="the cache directory of exported models"
    )
    parser.add_argument(
        "--output", type=Path, default=Path("build"), help="the directory for figures.md and the charts"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(_SUITES):
        parser.error(f"unknown suite {unknown.pop()!r}")
    torch.set_num_threads(arguments.threads)
    arguments.output.mkdir(parents=True, exist_ok=True)
    page_path = arguments.output / "figures.md"
    for suite in arguments.suites or _SUITES:
        with tempfile.TemporaryDirectory() as directory:
            sections = _read_sections(page_path) | _run_suite(suite, arguments, Path(directory))
        text = "\n\n".join([_format_header(), *(f"## {title}\n\n{table}" for title, table in sections.items())])
        page_path.write_text(text + "\n", encoding="utf-8")
    print(page_path.read_text(encoding="utf-8"))


if __name__ == "__main__":
    main()
