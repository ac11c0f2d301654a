"""Overrides a subgraph's inputs: with mixed, all-true and all-false masks, and with values at its thresholds."""

import functools
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxmask.analysis.value_info import Array, get_value_info
from onnxmask.graph.dtypes import FLOAT_TYPES
from onnxmask.graph.nodes import get_operator, get_present_inputs, is_foreign
from onnxmask.graph.op_types import DATA_MOVEMENT_OPS, ELEMENTWISE_OPS, REDUCTION_OPS
from onnxmask.verification.arrays import to_bool
from onnxmask.verification.compare.partitioning import Partitioner, SubgraphPair
from onnxmask.verification.graph_queries import is_constant, list_consumed_values
from onnxmask.verification.inputs.dependencies import COMPARISON_OPERATORS, DependencyAnalysis, strip_views
from onnxmask.verification.inputs.elements import (
    ALL_TRUE,
    MASK_STYLES,
    MIXED,
    generate_mixed_mask,
    inject_values,
    list_boundary_values,
)
from onnxmask.verification.inputs.hints import list_moderate_constants

MAX_SEARCH_NODE_COUNT = 64  # the number of nodes before a subgraph that are searched for its masks
_MAX_THRESHOLD_NODE_COUNT = 8  # a larger subgraph may rely on properties of its inputs, such as sorted scores
_TRANSPARENT_OPS = (
    ELEMENTWISE_OPS | DATA_MOVEMENT_OPS | REDUCTION_OPS | {"Shape", "Size", "NonZero"}
)  # a rule may match through these


class InputOverride(NamedTuple):
    """A change to some intermediate values of the source, before a subgraph pair runs on them."""

    description: str
    transforms: dict[ir.Value, Callable[[Array], Array]]
    recomputed_nodes: list[ir.Node]  # the nodes through which those values determine the other inputs


def _override_mask(mask: ir.Value, style: str, data: Array) -> Array:
    """Give `data` a pattern of `style`. Similar masks get one pattern, since a rule may have proved them equal."""
    producer = mask.producer()
    random = np.random.default_rng(zlib.crc32((producer.op_type if producer else str(mask.name)).encode()))
    pattern = generate_mixed_mask(random, data.shape) if style == MIXED else np.full(data.shape, style == ALL_TRUE)
    return np.where(pattern == to_bool(data), data, pattern.astype(data.dtype))


def _inject_thresholds(constants: list[float], data: Array) -> Array:
    return inject_values(np.random.default_rng(0), data, list_boundary_values(constants, data.dtype))


def _is_same_predicate(node: ir.Node, other: ir.Node) -> bool:
    def list_input_names(predicate: ir.Node) -> list[str | None]:
        return [value.name for value in get_present_inputs(predicate) if not is_constant(value)]

    return node.op_type == other.op_type and list_input_names(node) == list_input_names(other)


def _can_override(mask: ir.Value, pair: SubgraphPair, dependencies: DependencyAnalysis, source: Partitioner) -> bool:
    """Return false for a mask that `pair` computes or recomputes, or whose pattern a pass may rely on."""
    if mask in dependencies.rank_derived or source.values.get(str(mask.name)) is not mask:
        return False
    producer = mask.producer()
    return producer is None or not any(
        _is_same_predicate(node, producer) for node in (*pair.source.nodes, *pair.converted.nodes)
    )


def _find_thresholds(
    pair: SubgraphPair, inputs: Sequence[ir.Value], dependencies: DependencyAnalysis
) -> dict[ir.Value, list[float]]:
    """Return the constants that either subgraph of `pair` compares each float input with."""
    float_inputs = {
        value.name: value
        for value in inputs
        if get_value_info(value).dtype in FLOAT_TYPES
        and dependencies.get_root_inputs(value)
        and value not in dependencies.mask_derived
    }
    thresholds: dict[ir.Value, list[float]] = defaultdict(list)
    for node in (
        (*pair.source.nodes, *pair.converted.nodes) if len(pair.source.nodes) <= _MAX_THRESHOLD_NODE_COUNT else ()
    ):
        operands = get_present_inputs(node) if get_operator(node) in COMPARISON_OPERATORS else []
        for data, other in zip(operands, reversed(operands), strict=True):
            value = float_inputs.get(data.name) or float_inputs.get(strip_views(data).name)
            if value is not None and (constants := list_moderate_constants(other)):
                thresholds[value] += constants
    return thresholds


def _find_nodes_to_recompute(
    changed: Sequence[ir.Value], inputs: Sequence[ir.Value], dependencies: DependencyAnalysis, source: Partitioner
) -> list[ir.Node]:
    """Return the nodes through which the `changed` values determine `inputs`, in execution order."""
    queue, ancestors = list(inputs), set[ir.Node]()
    for value in queue:
        node = value.producer()
        if (
            node is None
            or node in ancestors
            or value in changed
            or len(ancestors) > 2 * MAX_SEARCH_NODE_COUNT + len(inputs)
        ):
            continue
        if (
            value in dependencies.data_dependent
            or value in dependencies.mask_derived
            or get_operator(node) in _TRANSPARENT_OPS
            or is_foreign(node)
        ):
            ancestors.add(node)
            queue += list_consumed_values(node)
    stale, nodes = set(changed), []
    for node in sorted(ancestors, key=source.order.__getitem__):
        if not stale.isdisjoint(list_consumed_values(node)):
            stale.update(node.outputs)
            nodes.append(node)
    return nodes


def generate_overrides(
    pair: SubgraphPair,
    inputs: Sequence[ir.Value],
    masks: Sequence[ir.Value],
    dependencies: DependencyAnalysis,
    source: Partitioner,
) -> Iterator[InputOverride]:
    """Yield the overrides of `masks` and of the thresholds of `pair`.

    `inputs` are the source's values that either subgraph consumes. `dependencies` and `source` describe the source.
    """
    if masks := [mask for mask in masks if _can_override(mask, pair, dependencies, source)]:
        recomputed = _find_nodes_to_recompute(masks, inputs, dependencies, source)
        for style in MASK_STYLES:
            transforms: dict[ir.Value, Callable[[Array], Array]] = {
                mask: functools.partial(_override_mask, mask, style) for mask in masks
            }
            yield InputOverride(f"with its masks set {style}", transforms, recomputed)
    if thresholds := _find_thresholds(pair, inputs, dependencies):
        transforms = {
            value: functools.partial(_inject_thresholds, constants) for value, constants in thresholds.items()
        }
        yield InputOverride(
            "with values set on its thresholds",
            transforms,
            _find_nodes_to_recompute(list(transforms), inputs, dependencies, source),
        )
