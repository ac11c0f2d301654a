"""Hazards: nodes that are correct only for some inputs. The author's intent is unknown, so no rule repairs them."""

import contextlib
from typing import NamedTuple

import onnx_ir as ir

from onnxmask.diagnostics.accumulation import describe_lost_accumulation
from onnxmask.diagnostics.frozen_dims import describe_frozen_reshape
from onnxmask.diagnostics.mask_lengths import describe_summed_mask
from onnxmask.graph.nodes import UnknownError
from onnxmask.report import FindingKind
from onnxmask.rewriter.builder import TargetConfig


class Hazard(NamedTuple):
    """A hazard's finding kind, its description, and what the user can do about it."""

    kind: FindingKind
    reason: str
    remedy: str


_CHECKS = (
    (
        FindingKind.WRONG,
        describe_summed_mask,
        "pad on the right, or export attention that takes the mask itself",
    ),
    (
        FindingKind.WRONG,
        describe_lost_accumulation,
        "if indices can repeat, export with dynamo=True, which writes reduction='add'",
    ),
    (
        FindingKind.FROZEN,
        describe_frozen_reshape,
        "export with dynamo=True, or compute that dim from the input's size",
    ),
)


def find_hazard(node: ir.Node, config: TargetConfig) -> Hazard | None:
    """Return the first hazard of `node` under the target `config`, if it has one."""
    for kind, describe, remedy in _CHECKS:
        with contextlib.suppress(UnknownError):
            if reason := describe(node, config):
                return Hazard(kind, reason, remedy)
    return None
