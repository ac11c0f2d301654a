"""The overrides that the interpreter tries on each node, before the definition of its operator.

An override computes the evident intent of a node that onnxruntime rejects or computes wrongly. Overrides evaluate
nodes with the interpreter, so it cannot import them; the `overrides` package fills these lists instead.
"""

from collections.abc import Callable, Iterable
from typing import Any

import onnx_ir as ir

type ValueGetter = Callable[[ir.Value], Any]  # returns the data of an earlier value
type Override = Callable[[ir.Node, ValueGetter, ir.Model], Any]  # returns the outputs, or None if it does not apply
type DependencyLister = Callable[[ir.Node, ir.Model], Iterable[ir.Value]]

OVERRIDES: list[Override] = []  # the first that applies is used
# These guess the author's intent, so they may change only the output elements that are NaN without them.
NAN_REPLACEMENTS: list[Override] = []
DEPENDENCY_LISTERS: list[DependencyLister] = []


def list_override_dependencies(node: ir.Node, model: ir.Model) -> list[ir.Value]:
    """Return the distant ancestors in `model` that an override reads to compute `node`."""
    return [value for list_dependencies in DEPENDENCY_LISTERS for value in list_dependencies(node, model)]
