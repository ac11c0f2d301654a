"""`onnxmask library`: copies the kernel library out of the package."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir
from rich.text import Text

import onnxmask_ops
from onnxmask import api, terminal
from onnxmask.errors import FileError, sanitize_text
from onnxmask.graph.nodes import get_operator, iter_model_graphs
from onnxmask.model import atomic, saving
from onnxmask.model.loading import load_model
from onnxmask.options import Options


@dataclass
class LibraryReport:
    """The file that `write_library` wrote, and the operators that each model uses."""

    output: str
    bytes: int
    operators: dict[str, list[str]]  # by model path, the operators that run on the library

    def __rich__(self) -> Text:
        lines = [f"{path} uses {', '.join(names) or 'no kernel'}" for path, names in self.operators.items()]
        return Text("\n".join(map(sanitize_text, [*lines, f"wrote {self.output} ({self.bytes / 1e6:.1f} MB)"])))


def _list_kernel_operators(model: ir.Model) -> list[str]:
    return sorted(
        {get_operator(node) for graph in iter_model_graphs(model) for node in graph} & onnxmask_ops.OPERATORS.keys()
    )


def write_library(model_paths: Sequence[Path], output_path: Path, options: Options) -> LibraryReport:
    """Copy the library to `output_path`, and list the operators that each of `model_paths` uses.

    A model without our operators is listed as `convert` would write it for the fast target, with `options`.
    """
    atomic.check_destination(output_path, model_paths, "the model")
    try:
        library_bytes = Path(onnxmask_ops.get_library_path()).read_bytes()
    except FileNotFoundError as error:
        raise FileError(str(error)) from None
    fast_options = replace(options, target="fast", verify=False)
    operators = {}
    for path in model_paths:
        with terminal.track_step(f"reading {path.name}"):
            model = load_model(path)
            saving.check_destination(model, output_path)
            operators[str(path)] = _list_kernel_operators(model) or _list_kernel_operators(
                api.convert(model, **fast_options.to_arguments(api.convert)).model
            )
    with atomic.replace_file(output_path) as file:
        file.write(library_bytes)
    return LibraryReport(str(output_path), len(library_bytes), operators)
