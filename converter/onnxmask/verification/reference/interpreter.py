"""Runs a model one node at a time, for sources that onnxruntime cannot run or computes wrongly.

Masks, fills and framework operators follow their NumPy definitions. Any other node runs in its own onnxruntime session
or, if onnxruntime has no kernel for it, on onnx.reference.
"""

import functools
import itertools
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import onnx
import onnx.reference
import onnx_ir as ir

from onnxmask.analysis.value_info import get_value_info
from onnxmask.errors import ModelError
from onnxmask.graph.dtypes import T
from onnxmask.graph.nodes import (
    get_attribute,
    get_node_label,
    get_operator,
    get_subgraphs,
    is_used,
    iter_all_inputs,
    iter_nodes,
)
from onnxmask.graph.op_types import RANDOM_OPS
from onnxmask.graph.single_node import make_single_node_model
from onnxmask.runtime.failures import OrtError
from onnxmask.runtime.runner import Feeds, Runner
from onnxmask.verification.arrays import ValueMap, to_array, to_native
from onnxmask.verification.graph_queries import list_consumed_values
from onnxmask.verification.reference import framework_operators
from onnxmask.verification.reference.definitions import DEFINITIONS, select_elements
from onnxmask.verification.reference.deterministic_random import create_seed_attribute, is_seedable
from onnxmask.verification.reference.engines import create_single_thread_options
from onnxmask.verification.reference.override_registry import NAN_REPLACEMENTS, OVERRIDES, list_override_dependencies
from onnxmask.verification.reference.perturbation import Perturbation
from onnxmask.verification.reference.serialization import create_type_proto, get_type_key, serialize_anonymized
from onnxmask_ops import extensions

_MAX_ITERATION_COUNT = 100_000
_MAX_OVERRIDE_DEPTH = 6

type NodeRunner = Callable[[Feeds], Sequence[Any]]
type NodeCallback = Callable[[ir.Node, ValueMap], None]


class NodeError(ModelError):
    """The interpreter failed at the node whose label is `node`."""

    def __init__(self, node: ir.Node, cause: object) -> None:
        self.node = get_node_label(node)
        super().__init__(f"node {self.node!r} ({get_operator(node)}): {cause}")


def _plan_releases(model: ir.Model) -> dict[ir.Node, list[ir.Value]]:
    """Map each node to the values that can be freed after it. An override may read the inputs of nearby ancestors."""
    nodes = list(model.graph)
    last_reachable = {node: index for index, node in enumerate(nodes)}
    for _ in range(_MAX_OVERRIDE_DEPTH):
        successors = ((node, (other for value in node.outputs for other in value.consumers())) for node in nodes)
        last_reachable = {
            node: max([last_reachable[node], *(last_reachable.get(other, 0) for other in consumers)])
            for node, consumers in successors
        }
    last_use: dict[ir.Value, int] = {}
    for node in nodes:
        inner = [other for graph in get_subgraphs(node) for other in iter_nodes(graph)]
        for value in (
            *iter_all_inputs(node),
            *(dependency for other in (node, *inner) for dependency in list_override_dependencies(other, model)),
        ):
            last_use[value] = max(last_use.get(value, 0), last_reachable[node])
    released = defaultdict(list)
    for value, index in last_use.items():
        if not value.is_graph_output():
            released[nodes[index]].append(value)
    return released


def _replace_nan(original: Any, replacement: Any) -> Any:
    """Return `original`, with each NaN replaced by the matching element of `replacement`."""
    is_float = isinstance(original, np.ndarray) and to_native(original).dtype.kind == "f"
    if not is_float or original.shape != replacement.shape:
        return original
    return np.where(np.isnan(to_native(original)), replacement, original)


class Interpreter:
    """Evaluates a model by the reference definitions and overrides."""

    def __init__(self, model: ir.Model) -> None:
        """Prepare to run `model`, in which all functions but those of onnxmask's operators must be inlined."""
        self.model = model
        self._node_runners: dict[Hashable, NodeRunner] = {}  # nodes that differ only in names share a session
        self._serialized_nodes: dict[ir.Node, bytes] = {}
        self._perturbation: Perturbation | None = None
        self._callback: NodeCallback | None = None
        self._nan_replacements = NAN_REPLACEMENTS
        self._has_replaced_nan = False

    @functools.cached_property
    def _release_plan(self) -> dict[ir.Node, list[ir.Value]]:
        return _plan_releases(self.model)

    def __call__(
        self, feeds: Feeds, taps: Collection[ir.Value] = (), perturbation: Perturbation | None = None
    ) -> dict[str, Any]:
        """Return the outputs and the `taps` for `feeds`, by name. `perturbation` changes the rounding of each node."""
        self._has_replaced_nan = False
        results = self._run_model(feeds, taps, perturbation)
        if self._has_replaced_nan:
            self._nan_replacements = []
            try:
                as_written = self._run_model(feeds, (), perturbation)
            except ModelError:  # the source fails, so it has no values to keep
                return results
            finally:
                self._nan_replacements = NAN_REPLACEMENTS
            results |= {name: _replace_nan(data, results[name]) for name, data in as_written.items()}
        return results

    def _run_model(self, feeds: Feeds, taps: Collection[ir.Value], perturbation: Perturbation | None) -> dict[str, Any]:
        graph = self.model.graph
        values = ValueMap({value: feeds[str(value.name)] for value in graph.inputs if value.name in feeds})
        for node in graph:
            self.run([node], values, perturbation)
            for value in self._release_plan[node]:
                if value not in taps:
                    values.pop(value, None)
        return {str(value.name): values[value] for value in (*graph.outputs, *taps)}

    def run(
        self,
        nodes: Iterable[ir.Node],
        values: ValueMap,
        perturbation: Perturbation | None = None,
        callback: NodeCallback | None = None,
    ) -> None:
        """Run `nodes` on `values`, and add their outputs to it.

        `perturbation` changes the rounding of each node. `callback` is called after each node, in subgraphs too.
        """
        self._perturbation, self._callback = perturbation, callback
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            self._run_nodes(nodes, values)

    def _run_graph(self, graph: ir.Graph, values: ValueMap) -> list[Any]:
        self._run_nodes(graph, values)
        return [values[value] for value in graph.outputs]

    def _run_nodes(self, nodes: Iterable[ir.Node], values: ValueMap) -> None:
        for node in nodes:
            try:
                results = self._run_node(node, values)
            except Exception as error:  # NumPy and onnx.reference raise many types on unsuitable inputs
                if get_subgraphs(node) and isinstance(error, ModelError):
                    raise
                cause = error.cause if isinstance(error, OrtError) else error
                raise NodeError(node, cause) from None
            results = results if isinstance(results, tuple) else (results,)
            if any(map(is_used, node.outputs[len(results) :])):
                raise ModelError(f"node {get_node_label(node)!r} has more outputs than {get_operator(node)} gives")
            for value, result in zip(node.outputs, results, strict=False):
                data = np.asarray(result) if isinstance(result, np.generic) else result
                values[value] = self._perturbation.perturb_output(node, data) if self._perturbation else data
            if self._callback:
                self._callback(node, values)

    def _run_node(self, node: ir.Node, values: ValueMap) -> Any:
        for replace in self._nan_replacements:
            if (replaced := replace(node, values.__getitem__, self.model)) is not None:
                self._has_replaced_nan = True
                return replaced
        for override in OVERRIDES:
            if (overridden := override(node, values.__getitem__, self.model)) is not None:
                return overridden
        name, inputs = get_operator(node), [value and values[value] for value in node.inputs]
        if name in DEFINITIONS:
            return DEFINITIONS[name](node, *inputs)
        if name == "Constant" and "value" in node.attributes:
            return to_array(get_attribute(node, "value"))
        if name == "If":
            return tuple(self._run_graph(get_attribute(node, "then_branch" if inputs[0] else "else_branch"), values))
        if name == "Loop":
            return self._run_loop(get_attribute(node, "body"), values, *inputs)
        if (
            name == "Add"
            and (self.model.producer_name or "").startswith("tf2onnx")
            and (operands := framework_operators.match_tf2onnx_select(node))
        ):
            condition, x, y = (values[value] for value in operands)
            return select_elements(condition, x, y, x.dtype)
        return self._run_in_own_session(node, values)

    def _run_in_own_session(self, node: ir.Node, values: ValueMap) -> tuple[Any, ...]:
        consumed = list_consumed_values(node)
        feeds = {f"i{index}": values[value] for index, value in enumerate(consumed)}
        if self._perturbation and feeds:
            feeds["i0"] = self._perturbation.perturb_input(node, feeds["i0"])
        if node not in self._serialized_nodes:
            self._serialized_nodes[node] = self._serialize_node(node, consumed)
        key = (self._serialized_nodes[node], *(get_type_key(data) for data in feeds.values()))
        if key not in self._node_runners or get_operator(node) in RANDOM_OPS:  # a new session restarts the seed
            self._node_runners[key] = self._create_node_runner(node, feeds)
        return tuple(self._node_runners[key](feeds))

    def _serialize_node(self, node: ir.Node, consumed: list[ir.Value]) -> bytes:
        """Serialize `node` without its names and with a fixed seed. `consumed` are the values that it reads."""
        proto = serialize_anonymized(node, {str(value.name): f"i{index}" for index, value in enumerate(consumed)})
        if is_seedable(node, self.model):
            attributes = [attribute for attribute in proto.attribute if attribute.name != "seed"]
            proto.ClearField("attribute")
            proto.attribute.extend([*attributes, ir.serde.serialize_attribute(create_seed_attribute(node))])
        return bytes(proto.SerializeToString())

    def _run_loop(
        self, body: ir.Graph, values: ValueMap, max_trip_count: Any = None, condition: Any = None, *state: Any
    ) -> Any:
        has_condition, condition = condition is not None, np.array(True) if condition is None else condition
        scan_outputs: list[list[Any]] = []
        for index in itertools.count():
            if (max_trip_count is not None and index >= max_trip_count) or (has_condition and not condition):
                break
            if index == _MAX_ITERATION_COUNT:
                raise ModelError(f"a Loop ran for more than {_MAX_ITERATION_COUNT:,} iterations")
            values.update(zip(body.inputs, (np.array(index), condition, *state), strict=True))
            condition, *results = self._run_graph(body, values)
            state, scan_outputs = tuple(results[: len(state)]), [*scan_outputs, results[len(state) :]]
        if not scan_outputs and len(body.outputs) > len(state) + 1:
            raise ModelError("a Loop that never runs has no defined shape for its scan outputs")
        return (*state, *map(np.stack, zip(*scan_outputs, strict=True)))

    def _create_node_runner(self, node: ir.Node, feeds: Feeds) -> NodeRunner:
        proto = onnx.NodeProto.FromString(self._serialized_nodes[node])
        model = make_single_node_model(
            proto, {name: create_type_proto(value) for name, value in feeds.items()}, self.model.opset_imports
        )
        for output, value in zip(model.graph.output, (value for value in node.outputs if value.name), strict=True):
            if get_value_info(value).dtype == T.BFLOAT16:
                output.type.tensor_type.elem_type = T.BFLOAT16
        options = create_single_thread_options()
        if node.domain in extensions.DOMAINS:
            extensions.register_extensions(options)
        try:
            runner = Runner(onnx.ModelProto.FromString(model.SerializeToString()), options)
        except ModelError:
            if node.domain:
                raise
            evaluator = onnx.reference.ReferenceEvaluator(model)
            return lambda inputs: _align_outputs(proto, evaluator.run(None, dict(inputs)))
        return lambda inputs: _align_outputs(proto, runner(inputs).values())


def _align_outputs(proto: onnx.NodeProto, results: Any) -> list[Any]:
    """Return `results`, with None inserted for each omitted output of `proto`."""
    remaining = iter(results)
    return [next(remaining) if name else None for name in proto.output]
