"""The registry of fault checks. A repair rule and `onnxmask check` call the same check, so they cannot disagree."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import onnx_ir as ir

from onnxmask.graph.nodes import UnknownError, get_operator
from onnxmask.report import FindingKind
from onnxmask.rewriter.builder import TargetConfig
from onnxmask.rewriter.registry import ANY_OP_TYPE

type FaultCheck = Callable[[ir.Node, TargetConfig], str | None]  # returns the reason, or None if there is no fault
_CHECKS: dict[str, list[tuple[FindingKind, FaultCheck]]] = defaultdict(list)


def register_fault(kind: FindingKind, *op_types: str) -> Callable[[FaultCheck], FaultCheck]:
    """Return a decorator that registers a fault check, which runs on source nodes and on converted nodes.

    Args:
        kind: The kind of finding that the check reports.
        op_types: The operators whose nodes are checked, or `ANY_OP_TYPE`.
    """

    def register(check: FaultCheck) -> FaultCheck:
        for op_type in op_types:
            _CHECKS[op_type].append((kind, check))
        return check

    return register


def set_check_order(order: Sequence[FaultCheck]) -> None:
    """Sort the registered checks as in `order`, which must list all of them. Checks registered later come last."""
    for checks in _CHECKS.values():
        checks.sort(key=lambda entry: order.index(entry[1]))


def find_faults(node: ir.Node, config: TargetConfig) -> Iterator[tuple[FindingKind, str]]:
    """Yield the kind and the reason of each fault that `node` has under `config`.

    A check that needs an unknown type or shape is skipped.
    """
    for kind, check in (*_CHECKS.get(get_operator(node), ()), *_CHECKS.get(ANY_OP_TYPE, ())):
        try:
            reason = check(node, config)
        except UnknownError:
            continue
        if reason:
            yield kind, reason
