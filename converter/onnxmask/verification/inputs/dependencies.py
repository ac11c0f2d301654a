"""Dependency analysis: which values depend on which inputs, and where masks originate."""

from collections.abc import Iterator

import onnx_ir as ir

from onnxmask.analysis.dims import Dim
from onnxmask.analysis.matching import get_producer, skip_no_ops
from onnxmask.analysis.value_info import get_declared_dtype, get_value_info
from onnxmask.graph.dtypes import NUMERIC_TYPES, T
from onnxmask.graph.nodes import get_operator, get_present_inputs, get_subgraphs, iter_nodes
from onnxmask.graph.op_types import COMPARISON_OPS, DATA_MOVEMENT_OPS, RESHAPE_OPS
from onnxmask.operators.data_dependent import has_data_dependent_shape
from onnxmask.verification.inputs.user_inputs import get_required_inputs

COMPARISON_OPERATORS = COMPARISON_OPS | {f"aten::{name}" for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_SHAPE_OPERATORS = {"Shape", "Size", "aten::size"}
_NONZERO_OPERATORS = {
    "NonZero",
    "onnxmask_NonZero",
    "tf::Where",
    "aten::nonzero",
    "aten::nonzero_numpy",
    "aten::argwhere",
}


def is_mask_input(value: ir.Value) -> bool:
    """Return whether the graph input `value` is a bool or has "mask" in its name."""
    return get_declared_dtype(value) == T.BOOL or "mask" in str(value.name).lower()


def strip_views(value: ir.Value) -> ir.Value:
    """Return the value that `value` is derived from through casts, transposes and reshapes."""
    while node := get_producer(value, "Cast", "CastLike", "Transpose", *RESHAPE_OPS):
        value = get_present_inputs(node)[0]
    return skip_no_ops(value)


def _find_zero_tested_values(graph: ir.Graph) -> Iterator[ir.Value]:
    """Yield the values that `graph` casts to bool or passes to NonZero."""
    for node in iter_nodes(graph):
        to_bool = node.op_type in ("Cast", "CastLike") and get_value_info(node.outputs[0]).dtype == T.BOOL
        if to_bool or get_operator(node) in _NONZERO_OPERATORS:
            yield from map(strip_views, get_present_inputs(node)[:1])


class DependencyAnalysis:
    """The masks of a model, and the graph inputs that each of its values depends on."""

    def __init__(self, model: ir.Model) -> None:
        """Analyze `model`, which must be inlined and have value info."""
        inputs = get_required_inputs(model)
        self._roots = {value: frozenset([value]) for value in inputs}
        self._zero_tested = set(_find_zero_tested_values(model.graph))
        self._data_independent_dims: set[Dim] = {dim for value in inputs for dim in get_value_info(value).shape or ()}
        # Masks that are not computed from other masks alone: inputs, comparisons and numbers tested for zero.
        self.masks = {
            value
            for value in inputs
            if get_value_info(value).dtype in NUMERIC_TYPES and (is_mask_input(value) or value in self._zero_tested)
        }
        self.mask_derived = set(self.masks)
        self.data_dependent: set[ir.Value] = set()  # values whose shapes depend on the data
        self.rank_derived: set[ir.Value] = set()  # from TopK's indices or OneHot, so not every pattern can occur
        self.comparisons: list[ir.Node] = []  # comparisons of data, not of shapes
        self._analyze_graph(model.graph)

    def get_root_inputs(self, value: ir.Value) -> frozenset[ir.Value]:
        """Return the graph inputs whose elements the elements of `value` depend on."""
        return self._roots.get(value, frozenset())

    def _analyze_graph(self, graph: ir.Graph) -> None:
        for node in graph:
            inputs = get_present_inputs(node)[: 1 if node.op_type == "CastLike" else None]
            for body in get_subgraphs(node):
                carried = body.inputs[1:] if node.op_type == "Loop" else body.inputs
                self._roots.update(dict.fromkeys(carried, frozenset().union(*map(self.get_root_inputs, inputs))))
                self._analyze_graph(body)
                inputs.extend(body.outputs)
            self._propagate_data_dependence(node, inputs)
            self._propagate_rank_dependence(node, inputs)
            if get_operator(node) not in _SHAPE_OPERATORS and any(
                get_value_info(value).symbolic_value is None for value in inputs
            ):
                self._propagate_root_inputs(node, [value for value in inputs if self.get_root_inputs(value)])

    def _propagate_data_dependence(self, node: ir.Node, inputs: list[ir.Value]) -> None:
        inherits = not self.data_dependent.isdisjoint(inputs)
        for value in node.outputs:
            shape = get_value_info(value).shape
            is_data_independent = shape is not None and all(
                isinstance(dim, int) or dim in self._data_independent_dims for dim in shape
            )
            is_count = get_operator(node) in _SHAPE_OPERATORS or get_value_info(value).symbolic_value is not None
            if has_data_dependent_shape(node) or (inherits and (is_count or not is_data_independent)):
                self.data_dependent.add(value)
            else:
                self._data_independent_dims.update(shape or ())

    def _propagate_rank_dependence(self, node: ir.Node, inputs: list[ir.Value]) -> None:
        name = get_operator(node)
        if name in ("TopK", "OneHot"):
            self.rank_derived.add(node.outputs[-1])
        elif (
            not self.rank_derived.isdisjoint(inputs if name in COMPARISON_OPERATORS else inputs[:1])
            and name in DATA_MOVEMENT_OPS | COMPARISON_OPERATORS
        ):
            self.rank_derived.update(node.outputs)

    def _propagate_root_inputs(self, node: ir.Node, operands: list[ir.Value]) -> None:
        if not operands:
            return
        roots = frozenset().union(*map(self.get_root_inputs, operands))
        if get_operator(node) in COMPARISON_OPERATORS:
            self.comparisons.append(node)
        for value in node.outputs:
            self._roots[value] = roots
            dtype = T.BOOL if get_operator(node) in COMPARISON_OPERATORS else get_value_info(value).dtype
            is_new_mask = dtype == T.BOOL and all(get_value_info(operand).dtype != T.BOOL for operand in operands)
            if self.mask_derived.issuperset(operands):
                self.mask_derived.add(value)
            elif is_new_mask or (value in self._zero_tested and dtype in NUMERIC_TYPES - {T.BOOL}):
                self.masks.add(value)
                self.mask_derived.add(value)

    def find_upstream_masks(self, values: list[ir.Value], max_node_count: int) -> list[ir.Value]:
        """Return the nearest masks that determine `values` or their shapes, visiting up to `max_node_count` nodes."""
        queue = list(dict.fromkeys(values))
        visited, limit = set(queue), len(queue) + max_node_count
        for value in queue:
            node = value.producer()
            may_depend_on_mask = (
                value in self.mask_derived or value in self.data_dependent or get_value_info(value).dtype == T.BOOL
            )
            if node is not None and may_depend_on_mask and value not in self.masks and len(queue) < limit:
                unvisited = [operand for operand in dict.fromkeys(get_present_inputs(node)) if operand not in visited]
                queue += unvisited
                visited.update(unvisited)
        return [value for value in queue if value in self.masks]


def is_controllable(mask: ir.Value) -> bool:
    """Return whether ordinary inputs can make `mask` true. They cannot for IsNaN and IsInf, which need no coverage."""
    return not get_producer(mask, "IsNaN", "IsInf")
