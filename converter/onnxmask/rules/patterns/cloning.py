"""Cloning of the nodes that feed one consumer, so that a rule can change them without affecting other consumers."""

from collections.abc import Callable, Hashable, Mapping

import onnx_ir as ir

from onnxmask.analysis.mask_paths import MAX_PATH_NODE_COUNT
from onnxmask.rewriter.builder import Builder


class ProducerCloner:
    """A cache of the cloned producers of one consumer. Other consumers keep the original nodes.

    Cloners with the same purpose share their clones, so that the layers of a model reuse one rewritten mask.
    """

    def __init__(self, builder: Builder, consumer: ir.Node, purpose: str) -> None:
        """Create a cloner that adds nodes to `builder` for `consumer`, and shares them under the key `purpose`."""
        self.builder, self._consumer, self._key = builder, consumer, f"onnxmask.{purpose}"
        self._cache: dict[Hashable, ir.Value] = {}

    def get_or_create(self, value: ir.Value, variant: Hashable, create: Callable[[], ir.Value]) -> ir.Value:
        """Return the cached replacement of `value` for the key `variant`, calling `create` if there is none.

        After `MAX_PATH_NODE_COUNT` values have been visited, return `value` itself instead of calling `create`.
        """
        if (value, variant) not in self._cache:
            self._cache[value, variant] = value
            shared = value.meta.get(self._key, {}).get(variant)
            if shared is not None and self._precedes_consumer(shared.producer()):
                self._cache[value, variant] = shared
            elif len(self._cache) < MAX_PATH_NODE_COUNT and (new := create()) is not value:
                self._cache[value, variant] = value.meta.setdefault(self._key, {})[variant] = new
        return self._cache[value, variant]

    def _precedes_consumer(self, node: ir.Node | None) -> bool:
        graph = self._consumer.graph
        if node is None or graph is None or node.graph is not graph:
            return False
        return next(candidate for candidate in graph if candidate in (node, self._consumer)) is node

    def clone_with_inputs(self, value: ir.Value, inputs: Mapping[int, ir.Value]) -> ir.Value:
        """Clone the producer of `value` with `inputs` substituted by index. Return `value` if no input changes."""
        node = value.producer()
        if node is None or all(node.inputs[index] is new for index, new in inputs.items()):
            return value
        return self.builder.copy_node(node, substitute_inputs(node, inputs))[0]


def substitute_inputs(node: ir.Node, inputs: Mapping[int, ir.Value]) -> list[ir.Value | None]:
    """Return the inputs of `node`, with those at the indices in `inputs` replaced."""
    return [inputs.get(index, value) for index, value in enumerate(node.inputs)]
