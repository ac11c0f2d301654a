"""Edits a copy of a model, for the transforms that build a reference."""

import itertools
from collections.abc import Sequence

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from onnxmask.graph.opset import get_opset
from onnxmask.rewriter.builder import Builder, TargetConfig


class ModelEditor:
    """Owns a copy of a model, and gives unique names to the nodes that are added to it."""

    def __init__(self, model: ir.Model, prefix: str) -> None:
        """Copy `model`. New nodes and values get names that start with `prefix`, so that no other model has them."""
        self.model = model.clone()
        self._names = (f"{prefix}:{index}" for index in itertools.count())

    def create_builder(self) -> Builder:
        """Return a builder for the model's opset."""
        return Builder(TargetConfig(get_opset(self.model)))

    def insert_before(self, anchor: ir.Node, nodes: Sequence[ir.Node]) -> None:
        """Name `nodes` and their outputs, and insert them before `anchor`."""
        assert anchor.graph is not None
        for node in nodes:
            node.name = next(self._names)
            for value in node.outputs:
                value.name = next(self._names)
        anchor.graph.insert_before(anchor, nodes)

    def replace_value(self, old: ir.Value, new: ir.Value) -> None:
        """Give `new` the name, the declared type and the consumers of `old`."""
        new.name, old.name = old.name, next(self._names)
        new.type, new.shape = old.type, old.shape
        old.replace_all_uses_with(new, replace_graph_outputs=True)

    def finish(self) -> ir.Model:
        """Remove unused nodes, and return the edited model."""
        RemoveUnusedNodesPass()(self.model)
        return self.model
