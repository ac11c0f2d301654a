"""Determines whether a NaN reaches the outputs as NaN, or a downstream node maps it to a number."""

import onnx_ir as ir

from onnxmask.analysis.shape_inference import OWNER_KEY
from onnxmask.analysis.value_info import get_value_info, has_value_info
from onnxmask.graph.dtypes import FLOAT_TYPES
from onnxmask.graph.nodes import get_operator, get_present_inputs, get_subgraphs
from onnxmask.graph.op_types import DATA_MOVEMENT_OPS, ELEMENTWISE_OPS, PREDICATE_OPS, REDUCTION_OPS
from onnxmask_ops.operators import OPERATORS, UNIQUE

_LAYER_OPS = """Attention AveragePool BatchNormalization Conv ConvTranspose CumSum Dropout Einsum Gemm GlobalAveragePool
    GroupNormalization InstanceNormalization LayerNormalization LpNormalization MatMul RMSNormalization RotaryEmbedding
    Softmax"""
_CONTRIB_LAYER_OPS = (
    "BiasGelu FastGelu FusedMatMul Gelu QuickGelu SkipLayerNormalization SkipSimplifiedLayerNormalization"
)
# On onnxruntime, each float result that depends on a NaN operand is NaN. Any other operator may drop a NaN.
NAN_PRESERVING_OPS = frozenset(
    {
        *(ELEMENTWISE_OPS - PREDICATE_OPS - {"Pow", "Sign", "ThresholdedRelu"}),
        *(DATA_MOVEMENT_OPS - {"TopK", "Unique"}),
        *(REDUCTION_OPS - {"ReduceMax", "ReduceMin"}),
        *_LAYER_OPS.split(),
        *(f"com.microsoft::{name}" for name in _CONTRIB_LAYER_OPS.split()),
        *(OPERATORS.keys() - {UNIQUE.op_type}),
        *("Loop", "Scan", "SimplifiedLayerNormalization"),
    }
)


def _ignores_values(node: ir.Node, index: int) -> bool:
    return get_operator(node) in ("Shape", "Size") or (get_operator(node) == "CastLike" and index == 1)


def _preserves_nan(node: ir.Node, index: int) -> bool:
    name = get_operator(node)
    if not node.outputs or not has_value_info(node.outputs[0]):
        return False
    if name in ("Cast", "CastLike"):
        return get_value_info(node.outputs[0]).dtype in FLOAT_TYPES
    if name == "Pow":  # NaN ** 0 and 1 ** NaN are 1
        exponent = get_value_info(get_present_inputs(node)[-1]).array
        return index == 0 and exponent is not None and bool(exponent.all())
    if name == "LogSoftmax":  # the float64 kernel clamps its argument
        return get_value_info(node.outputs[0]).dtype != ir.DataType.DOUBLE
    if node.attributes.keys() & {"nan_to_zero", "reduction"}:
        return False
    return name in NAN_PRESERVING_OPS


def find_nan_absorber(start: ir.Value) -> ir.Node | None:
    """Return a node after `start` that may compute a number from a NaN, such as IsNaN or ArgMax.

    A node whose types are not inferred yet counts as one. If there is none, replacing a NaN in `start`
    changes only output elements that were NaN.
    """
    pending, visited = [start], {start}
    for value in pending:
        consumers = []
        for node, index in value.uses():
            if not _ignores_values(node, index):
                if not _preserves_nan(node, index):
                    return node
                consumers.append(node)
        if value.is_graph_output() and value.graph is not None and OWNER_KEY in value.graph.meta:
            consumers.append(owner := value.graph.meta[OWNER_KEY])
            if not has_value_info(owner.outputs[0]):
                return owner  # type: ignore[no-any-return]
        for node in consumers:
            successors = [*node.outputs, *(formal for graph in get_subgraphs(node) for formal in graph.inputs)]
            for successor in successors:
                if successor not in visited and get_value_info(successor).dtype in (*FLOAT_TYPES, None):
                    visited.add(successor)
                    pending.append(successor)
    return None
