"""Makes the source round differently, to measure its drift."""

from typing import Any

import numpy as np
import onnx_ir as ir

from onnxmask.analysis.value_info import Array
from onnxmask.graph.nodes import get_operator
from onnxmask.graph.op_types import REDUCTION_OPS
from onnxmask.verification.reference.rounding import is_arithmetic, is_narrowing_cast

_RELATIVE_PERTURBATIONS = {"float16": 1e-3, "bfloat16": 8e-3, "float32": 4e-6, "float64": 1e-14}
_MAX_PERTURBED_MAGNITUDE = 1e3  # a larger value may include a mask value, which must not change
_QUANTIZATION_STEP_COUNT = 255  # in the range of 8 bits
_ACCUMULATING_OPS = REDUCTION_OPS | {"CumSum", "MatMul", "Gemm", "Conv", "Einsum", "Attention"}


class Perturbation:
    """Changes the last few bits of arithmetic results, as a different implementation would."""

    def __init__(self, seed: int, sign: int, requantize: bool) -> None:
        """Draw noise from `seed`, times `sign`. With `requantize`, a quantizer's input moves by up to half a step."""
        self._random, self._sign, self._requantize = np.random.default_rng(seed), sign, requantize

    def perturb_input(self, node: ir.Node, data: Any) -> Any:
        """Perturb `data`, the first input of `node`. A sum's error scales with its terms, not with its result."""
        if self._requantize and get_operator(node) in ("QuantizeLinear", "DynamicQuantizeLinear"):
            moderate = data[np.abs(data) < _MAX_PERTURBED_MAGNITUDE]
            step = (moderate.max(initial=0) - moderate.min(initial=0)) / _QUANTIZATION_STEP_COUNT
            return (data + self._draw_noise(data.shape) * step / 2).astype(data.dtype)
        return self._perturb(data) if get_operator(node) in _ACCUMULATING_OPS else data

    def perturb_output(self, node: ir.Node, data: Any) -> Any:
        """Perturb `data`, an output of `node`, if that node is subject to rounding."""
        return self._perturb(data) if is_arithmetic(node) or is_narrowing_cast(node) else data

    def _draw_noise(self, shape: tuple[int, ...]) -> Array:
        """Return uniform noise in [-1, 1]."""
        return np.asarray(self._sign * (2 * self._random.random(shape, np.float32) - 1), np.float32)

    def _perturb(self, data: Any) -> Any:
        if not isinstance(data, np.ndarray) or data.dtype.name not in _RELATIVE_PERTURBATIONS:
            return data
        wide: Array = data.astype(np.float64 if data.dtype == np.float64 else np.float32)
        perturbed = wide + wide * (self._draw_noise(data.shape) * _RELATIVE_PERTURBATIONS[data.dtype.name])
        # In float16, onnxruntime may or may not round a score to the coarse steps beside a mask's value.
        limit = np.finfo(np.float16).max if data.dtype == np.float16 else _MAX_PERTURBED_MAGNITUDE
        return np.where(np.abs(perturbed) < limit, perturbed, wide).astype(data.dtype)


def create_perturbations(requantize: bool = False) -> list[Perturbation]:
    """Return perturbations in pairs of opposite sign, so that one of them crosses any nearby threshold.

    With `requantize`, they also change the rounding of quantized activations.
    """
    return [Perturbation(seed, sign, requantize) for seed in (0, 1) for sign in (1, -1)]
