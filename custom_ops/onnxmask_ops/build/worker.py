"""A process that compiles translation units for the `TARGET` in its environment."""

import gc
import sys
from pathlib import Path

from onnxmask_ops.build import compiler
from onnxmask_ops.build.units import ENTRY_UNIT


def main(output_directory: str, instruction_sets: str, *units: str) -> None:
    """Write `<unit>.o` to `output_directory` for each of `units`. `instruction_sets` is comma-separated."""
    gc.disable()  # the compiler allocates millions of objects, and frees few
    for unit in units:
        if unit == ENTRY_UNIT:
            code = compiler.compile_entry_unit(instruction_sets.split(","))
        else:
            code = compiler.compile_kernel_unit(unit)
        Path(output_directory, f"{unit}.o").write_bytes(code)


if __name__ == "__main__":
    main(*sys.argv[1:])
