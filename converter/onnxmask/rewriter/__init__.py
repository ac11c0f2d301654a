"""The public interface for writing rules and passes. docs/extending.md has an example of each."""

from onnxmask.analysis.axis_map import get_axis_map
from onnxmask.analysis.dim_aliasing import has_unproven_equality
from onnxmask.analysis.matching import get_producer, is_used_only_by
from onnxmask.analysis.value_info import ValueInfo, get_constant, get_dtype, get_rank, get_shape, get_value_info
from onnxmask.graph.nodes import UnknownError, get_attribute, get_inputs, get_operator, get_optional_input
from onnxmask.report import Declined
from onnxmask.rewriter.builder import Builder, TargetConfig
from onnxmask.rewriter.registry import ANY_OP_TYPE, Phase, Region, RuleResult, graph_pass, rule

__all__ = [
    "ANY_OP_TYPE",
    "Builder",
    "Declined",
    "Phase",
    "Region",
    "RuleResult",
    "TargetConfig",
    "UnknownError",
    "ValueInfo",
    "get_attribute",
    "get_axis_map",
    "get_constant",
    "get_dtype",
    "get_inputs",
    "get_operator",
    "get_optional_input",
    "get_producer",
    "get_rank",
    "get_shape",
    "get_value_info",
    "graph_pass",
    "has_unproven_equality",
    "is_used_only_by",
    "rule",
]
