"""Separates the failures that a conversion left in place, for example under --skip, from those that it caused."""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import onnx_ir as ir

from onnxmask.errors import ModelError
from onnxmask.graph.nodes import get_node_label
from onnxmask.runtime.failures import OrtError


class UnrepairedFaults(NamedTuple):
    """The nodes that fail to run both before and after a conversion, although the reference computes their intent."""

    source_nodes: Collection[str]  # their labels in the source
    origins: Mapping[str, Collection[str]]  # for the label of each converted node, those of them that it replaces

    def includes_any(self, nodes: Iterable[ir.Node]) -> bool:
        """Return whether one of the source's `nodes` is unrepaired."""
        return any(get_node_label(node) in self.source_nodes for node in nodes)

    def find_causes(self, error: ModelError) -> Collection[str]:
        """Return the unrepaired nodes that may have caused `error` in a run of the converted model.

        onnxruntime renames the nodes that it fuses or inlines, so an unknown name may belong to any of them.
        """
        return self.origins.get(error.node, self.source_nodes) if isinstance(error, OrtError) else ()
