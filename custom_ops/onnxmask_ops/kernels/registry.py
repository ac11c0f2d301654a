"""The kernel functions of each operator.

The build cache does not follow this module's imports, so that editing a kernel invalidates only its own unit.
"""

from collections.abc import Callable
from typing import Any

from onnxmask_ops import operators
from onnxmask_ops.kernels.attention.cached import cached_attention
from onnxmask_ops.kernels.attention.masked import masked_attention
from onnxmask_ops.kernels.attention.packed import packed_attention
from onnxmask_ops.kernels.attention.softmax import masked_softmax
from onnxmask_ops.kernels.attention.standard import standard_attention
from onnxmask_ops.kernels.compress import masked_select, nonzero
from onnxmask_ops.kernels.fill import expand, fill
from onnxmask_ops.kernels.select import masked_fill, where
from onnxmask_ops.kernels.unique.flat import unique
from onnxmask_ops.kernels.unique.slices import unique_slices
from onnxmask_ops.native.calls import Call

KernelFunction = Callable[[Call, Any], None]

KERNEL_FUNCTIONS: dict[operators.Operator, KernelFunction] = {
    operators.MASKED_FILL: masked_fill,
    operators.WHERE: where,
    operators.FILL: fill,
    operators.EXPAND: expand,
    operators.NONZERO: nonzero,
    operators.MASKED_SELECT: masked_select,
    operators.UNIQUE: unique,
    operators.MASKED_SOFTMAX: masked_softmax,
    operators.MASKED_ATTENTION: masked_attention,
    operators.CACHED_ATTENTION: cached_attention,
    operators.ATTENTION: standard_attention,
    operators.PACKED_ATTENTION: packed_attention,
}

# The kernels for nodes that have an `axis` attribute. They are separate functions so that each compiles independently.
AXIS_KERNEL_FUNCTIONS: dict[operators.Operator, KernelFunction] = {operators.UNIQUE: unique_slices}
