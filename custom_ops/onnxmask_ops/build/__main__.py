"""Build the kernel library: python -m onnxmask_ops.build"""

import argparse
import sys
from pathlib import Path

from onnxmask_ops.build.library import build_library
from onnxmask_ops.build.tools import BuildError
from onnxmask_ops.library import LIBRARY_PATH
from onnxmask_ops.native.targets import INSTRUCTION_SETS, TARGET, Target


def main() -> None:
    """Build the library that the command-line arguments describe."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=LIBRARY_PATH, help="by default, the package's library")
    parser.add_argument("--triple", default=TARGET.triple, help="the LLVM target triple; by default, the host's")
    parser.add_argument("--instruction-set", action="append", default=[], choices=list(INSTRUCTION_SETS))
    parser.add_argument("--bounds-check", action="store_true", help="check every array and vector access")
    arguments = parser.parse_args()
    target = Target(arguments.triple, bounds_check=arguments.bounds_check)
    try:
        build_library(arguments.output, target, arguments.instruction_set)
    except BuildError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
