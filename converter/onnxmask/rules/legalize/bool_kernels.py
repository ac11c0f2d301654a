"""Rules for bool operands that the operator's schema allows but the provider has no kernel for."""

import dataclasses

import onnx_ir as ir

from onnxmask.analysis.value_info import get_dtype
from onnxmask.graph.dtypes import T
from onnxmask.graph.nodes import get_attribute, get_inputs
from onnxmask.graph.op_types import MASK_AND_FILL_OPS
from onnxmask.report import FindingKind
from onnxmask.rewriter.builder import Builder, TargetConfig
from onnxmask.rewriter.registry import ANY_OP_TYPE, Phase, RuleResult, rule
from onnxmask.rules.faults import register_fault
from onnxmask.rules.patterns.operand_types import (
    assign_float_type,
    compute_as_float,
    find_float_compatible_bool_groups,
    has_kernel_for_types,
)
from onnxmask.runtime.providers import cpu, has_kernel

_NO_KERNEL_MESSAGE = "onnxruntime has no kernel for bool"


def _has_only_float_kernel(node: ir.Node, config: TargetConfig) -> bool:
    """Return whether `node` has no kernel for its bool inputs, but would have one if they were float32."""
    groups = find_float_compatible_bool_groups(node, config.opset)
    if (
        not groups
        or node.op_type in {*MASK_AND_FILL_OPS, "EyeLike"}
        or any(T.BOOL not in group.allowed for group in groups)
    ):
        return False
    return not has_kernel_for_types(node, {}, config) and has_kernel_for_types(node, assign_float_type(groups), config)


@register_fault(FindingKind.LOAD, ANY_OP_TYPE)
def describe_missing_bool_kernel(node: ir.Node, config: TargetConfig) -> str | None:
    """Report that `node` has no CPU kernel for bool at the opset of `config`."""
    cpu_config = config if config.provider == "cpu" else dataclasses.replace(config, provider="cpu")
    return _NO_KERNEL_MESSAGE if _has_only_float_kernel(node, cpu_config) else None


@rule(name="bool_through_float", phase=Phase.LEGALIZE, op_types=[ANY_OP_TYPE])
def run_bool_as_float(node: ir.Node, builder: Builder) -> RuleResult:
    """Run a node on 0.0 and 1.0 if it has no kernel for bool."""
    if not (_has_only_float_kernel(node, builder.config) or describe_missing_bool_kernel(node, builder.config)):
        return None
    return compute_as_float(builder, node, find_float_compatible_bool_groups(node, builder.config.opset))


@register_fault(FindingKind.LOAD, "EyeLike")
def describe_missing_eye_like_kernel(node: ir.Node, config: TargetConfig) -> str | None:
    """Report an EyeLike `node` with a bool input or output that has no CPU kernel at the opset of `config`."""
    has_bools = T.BOOL in (get_dtype(get_inputs(node, 1)[0]), get_attribute(node, "dtype"))
    return _NO_KERNEL_MESSAGE if has_bools and not cpu.has_kernel(node, config.opset) else None


@rule(name="eye_of_floats", phase=Phase.LEGALIZE, op_types=["EyeLike"])
def run_eye_like_as_float(node: ir.Node, builder: Builder) -> RuleResult:
    """Compute an EyeLike with a bool input or output in float32."""
    (x,) = get_inputs(node, 1)
    dtype = T(get_attribute(node, "dtype", get_dtype(x)))
    if T.BOOL not in (dtype, get_dtype(x)) or (
        has_kernel(node, builder.config) and not describe_missing_eye_like_kernel(node, builder.config)
    ):
        return None
    return builder.cast(builder.EyeLike(builder.cast(x, T.FLOAT), k=get_attribute(node, "k")), dtype)
