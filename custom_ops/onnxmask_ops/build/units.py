"""The translation units of the library, and the symbols that each defines."""

from typing import NamedTuple

from onnxmask_ops.kernels.registry import AXIS_KERNEL_FUNCTIONS, KERNEL_FUNCTIONS, KernelFunction
from onnxmask_ops.operators import OPERATORS, Operator

ENTRY_UNIT = "entry"  # the operator table and RegisterCustomOps, compiled for the baseline instruction set


class Kernel(NamedTuple):
    """A kernel function, specialized for one element width."""

    function: KernelFunction
    width: int  # in bytes

    @property
    def module(self) -> str:
        """Return the name of the module that defines the function, relative to `onnxmask_ops.kernels`."""
        return self.function.__module__.removeprefix("onnxmask_ops.kernels.")

    @property
    def unit(self) -> str:
        """Return the top-level module or package under `kernels`. Its kernels share compiled helper functions."""
        return self.module.partition(".")[0]

    def get_symbol(self, instruction_set: str) -> str:
        """Return the name of this kernel's C function for `instruction_set`."""
        return f"onnxmask_{self.function.__name__}_{self.width}_{instruction_set}"


def get_kernel(operator: Operator, width: int, has_axis: bool) -> Kernel:
    """Return the kernel for a node of `operator` with elements of `width` bytes and, if `has_axis`, an axis."""
    functions = AXIS_KERNEL_FUNCTIONS if has_axis and operator in AXIS_KERNEL_FUNCTIONS else KERNEL_FUNCTIONS
    return Kernel(functions[operator], width)


# The operator table refers to a kernel by its index in this list.
KERNELS = sorted(
    {
        get_kernel(operator, element.width, has_axis)
        for operator in OPERATORS.values()
        for element in operator.element_types
        for has_axis in (False, True)
    },
    key=lambda kernel: (kernel.module, kernel.function.__name__, kernel.width),
)
KERNEL_UNITS = sorted({kernel.unit for kernel in KERNELS})
