"""Regenerate the CUDA kernel table from onnxruntime's docs/OperatorKernels.md.

python scripts/update_cuda_kernels.py path/to/OperatorKernels.md 1.30.0
"""

import argparse
import json
import re
from pathlib import Path

TABLE_PATH = Path(__file__).parent.parent / "converter/onnxmask/runtime/providers/cuda_kernels.json"

Kernel = tuple[int, int | None, dict[str, str]]  # first and last opset, and the types of each type parameter
# The document omits kernels that have no type parameter. These are registered in onnxruntime's source.
_UNDOCUMENTED_KERNELS: dict[str, list[Kernel]] = {"NonMaxSuppression": [(11, None, {}), (10, 10, {})]}


def parse_kernel_table(markdown: str) -> dict[str, list[Kernel]]:
    """Return the CUDA kernels of each operator in `markdown`, the text of OperatorKernels.md."""
    section = markdown.split("## Operators implemented by CUDAExecutionProvider")[1].split("\n## ")[0]
    kernels: dict[str, list[Kernel]] = {}
    prefix = name = ""
    for line in section.splitlines():
        if domain := re.match(r"\|\*\*Operator Domain:\*\* \*(.+?)\*", line):
            prefix = "" if domain[1] == "ai.onnx" else f"{domain[1]}::"
        elif row := re.match(r"\|(\w*)\|[^|]*\|\[?(\d+)(\+|, (\d+)\]|)\|(.*)\|", line):
            name = prefix + row[1] if row[1] else name
            last_opset = None if row[3] == "+" else int(row[4] or row[2])
            types = {
                parameter: " ".join(re.findall(r"(?<!\()tensor\((\w+)\)", type_list))
                for parameter, type_list in re.findall(r"\*\*(\w+)\*\* = ([^*]*)", row[5])
            }
            kernels.setdefault(name, []).append((int(row[2]), last_opset, types))
    return kernels


def main() -> None:
    """Parse the document named on the command line, and write the table to TABLE_PATH."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("document", type=Path)
    parser.add_argument("version", help="the onnxruntime version that the document belongs to")
    arguments = parser.parse_args()
    kernels = _UNDOCUMENTED_KERNELS | parse_kernel_table(arguments.document.read_text(encoding="utf-8"))
    rows = ",\n".join(f"{json.dumps(name)}: {json.dumps(versions)}" for name, versions in sorted(kernels.items()))
    TABLE_PATH.write_text(
        f'{{"onnxruntime": {json.dumps(arguments.version)}, "kernels": {{\n{rows}\n}}}}\n', encoding="utf-8"
    )


if __name__ == "__main__":
    main()
