"""The platforms and instruction sets that the library is compiled for."""

import os
from typing import NamedTuple

from llvmlite import binding

TARGET_VARIABLE = "ONNXMASK_BUILD_TARGET"


class InstructionSet(NamedTuple):
    """A processor model and feature list, as LLVM names them."""

    cpu: str
    features: str


INSTRUCTION_SETS = {
    "baseline": InstructionSet("generic", ""),
    "avx2": InstructionSet("x86-64-v3", "-movbe"),
    "avx512": InstructionSet("x86-64-v4", "-movbe,-prefer-256-bit"),
}


class Target(NamedTuple):
    """The configuration of one object file. Kernel modules read it on import, so a process compiles for one target."""

    triple: str
    instruction_set: str = "baseline"
    bounds_check: bool = False

    @property
    def is_x86(self) -> bool:
        """Return whether the architecture is x86-64."""
        return self.triple.startswith("x86_64")

    @property
    def system(self) -> str:
        """Return the operating system: "linux", "darwin" or "windows", or an empty string for any other."""
        return next((name for name in ("linux", "darwin", "windows") if name in self.triple), "")

    @property
    def kernel_instruction_sets(self) -> tuple[str, ...]:
        """Return the instruction sets of this platform's kernels, slowest first."""
        return ("avx2", "avx512") if self.is_x86 else ("baseline",)

    def serialize(self) -> str:
        """Return the value of `TARGET_VARIABLE` that makes this the `TARGET` of a new process."""
        return f"{self.triple} {self.instruction_set} {self.bounds_check}"


def _read_target() -> Target:
    if TARGET_VARIABLE not in os.environ:
        return Target(binding.get_process_triple())
    triple, instruction_set, bounds_check = os.environ[TARGET_VARIABLE].split()
    return Target(triple, instruction_set, bounds_check == "True")


TARGET = _read_target()
