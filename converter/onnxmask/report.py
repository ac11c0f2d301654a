"""The results of `check`, `convert` and `verify`: findings, declined rewrites and the conversion report."""

import dataclasses
import enum
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import onnx_ir as ir
from rich.console import Group, RenderableType
from rich.text import Text

from onnxmask import terminal
from onnxmask.errors import sanitize_text

COUNT_SUFFIX = "_count"  # appended to the name of an output that --pad-to pads, to name its row count
NOTHING_UNPADDED = "--unpad unpadded nothing"


class FindingKind(enum.StrEnum):
    """The category of a finding. The value is what `check` prints."""

    LOAD = "fails to load"
    RUN = "fails to run"
    WRONG = "wrong numbers"
    FROZEN = "frozen size"
    OFF_GPU = "runs on the CPU"
    TENSORRT = "beyond TensorRT"
    SHAPE = "data-dependent shape"
    SLOW = "slow"


@dataclass(frozen=True)
class Finding:
    """A defect of one node."""

    kind: FindingKind
    node: str
    operator: str
    reason: str
    where: str = ""  # the subgraphs or the function that contain the node
    fixed: bool = False  # whether `convert` fixes it, with the same options
    why_not: str = ""  # why `convert` does not fix it
    work_share: float | None = None  # for a slow node, its estimated fraction of the model's work, if that is known

    def __str__(self) -> str:
        scope = f" in {self.where}" if self.where else ""
        reasons = "; ".join(filter(None, (self.reason, self.why_not)))
        return sanitize_text(f"node {self.node!r} ({self.operator}){scope}: {reasons}")


def describe_value_changes(findings: Iterable[Finding]) -> Iterator[str]:
    """Yield a note for each repair in `findings` that can change a value which onnxruntime returns for the source."""
    node_names = defaultdict(list)
    for finding in findings:
        if finding.kind == FindingKind.WRONG and finding.fixed:
            node_names[finding.operator, finding.reason].append(finding.node)
    for (operator, reason), names in node_names.items():
        nodes = terminal.summarize_names(names)
        yield f"values change from the source's where {operator} {nodes} was wrong: {reason}"


class DeclineKind(enum.Enum):
    """Why a rewrite was declined."""

    UNSUPPORTED = enum.auto()  # a precondition of the rewrite does not hold, or cannot be proved
    ADVICE = enum.auto()  # the rewrite would apply if an option requested it
    MALFORMED_NODE = enum.auto()  # the rule or pass raised an exception on an invalid node
    INTERNAL_ERROR = enum.auto()  # the rule or pass has a bug


@dataclass(frozen=True)
class Declined:
    """A rewrite that matched a node but was not applied.

    A rule returns `Declined(reason)`, and a pass yields `Declined(reason, ir_node=node)`. The entries of
    `Report.declined` have `rule` and `node` instead of `ir_node`.
    """

    reason: str
    _: KW_ONLY
    ir_node: ir.Node | None = field(default=None, repr=False)
    kind: DeclineKind = DeclineKind.UNSUPPORTED
    retry: bool = False  # the result depends on later nodes, which have no value info during the first sweep
    rule: str = ""  # the name of the rule or pass
    node: str = ""  # the name of the node

    def to_dict(self) -> dict[str, str]:
        """Return the entry as `--json` prints it."""
        return {"rule": self.rule, "node": self.node, "reason": self.reason}


@dataclass(frozen=True)
class Verification:
    """The result of comparing a converted model with its source."""

    verified: bool
    detail: str  # what was compared, or why nothing was and how to enable it
    runs: int = 0  # the number of input sets that were compared
    rejected: int = 0  # the number of input sets that the source failed on
    missed: tuple[str, ...] = ()  # what no input exercised, which leaves the result partly verified
    largest_error: float = 0.0  # as a fraction of an output's scale
    allowance: float = 0.0  # the tolerance, in the same unit
    cosine: float = 1.0  # the lowest cosine similarity of an output to the source's

    def __str__(self) -> str:
        if self.verified:
            return sanitize_text(f"verified: {self.detail}")
        return sanitize_text(f"{'partly' if self.missed else 'not'} verified: {self.detail}")


@dataclass
class Report:
    """What a conversion changed, declined and left unfixed."""

    target: str
    provider: str
    runtime: str  # the onnxruntime version and provider whose kernel table was used
    opset: tuple[int, int]  # before and after
    before: dict[str, int]  # node counts by operator
    after: dict[str, int]
    applied: dict[str, int]  # rewrite counts by rule
    declined: list[Declined]
    findings: list[Finding]  # in the source
    problems: list[Finding]  # nodes that still cannot run as requested
    verification: Verification = field(default=Verification(False, "verification was turned off"))
    notes: list[str] = field(default_factory=list)  # such as why a session runs the model without conversion
    zeroed_outputs: list[str] = field(default_factory=list)  # outputs that --unpad sets to zero at masked positions

    def get_unpad_problem(self) -> Finding | None:
        """Return the entry of `problems` which says that `unpad` unpadded nothing, if there is one."""
        return next((problem for problem in self.problems if problem.reason == NOTHING_UNPADDED), None)

    def to_dict(self) -> dict[str, Any]:
        """Return the report as `--json` prints it."""
        return dataclasses.asdict(self) | {"declined": [declined.to_dict() for declined in self.declined]}

    def _format_lines(self) -> Iterator[str]:
        yield f"target: {self.target}, for {self.runtime}"
        if self.opset[0] != self.opset[1]:
            yield f"opset: raised from {self.opset[0]} to {self.opset[1]}, which the rewrites need"
        yield "applied: " + (", ".join(f"{name} x{count}" for name, count in self.applied.items()) or "nothing")
        groups = defaultdict(list)
        for declined in self.declined:
            groups[declined.rule, declined.kind == DeclineKind.INTERNAL_ERROR].append(declined)
        for first, *others in groups.values():
            if first.kind == DeclineKind.ADVICE:
                yield f"advice: {first.reason}"
            else:
                nodes = terminal.summarize_names([declined.node for declined in (first, *others)])
                yield f"declined: {first.rule} at {nodes}: {first.reason}"
        if self.zeroed_outputs:
            names = ", ".join(map(repr, self.zeroed_outputs))
            yield f"zero at masked positions: {names}. Do not use --unpad if a client reads those positions."
        yield from (f"note: {note}" for note in self.notes)

    def __rich__(self) -> RenderableType:
        before, after = self.before, self.after
        changed = sorted(name for name in {*before, *after} if before.get(name) != after.get(name))
        rows = [(name, before.get(name, 0), after.get(name, 0)) for name in changed]
        rows.append(("all nodes", sum(before.values()), sum(after.values())))
        return Group(
            terminal.build_table(["operator", "before", "after"], rows, (1, 2)),
            Text(""),
            *(Text(sanitize_text(line)) for line in self._format_lines()),
            Text(str(self.verification), "green" if self.verification.verified else "yellow"),
        )

    def __str__(self) -> str:
        return terminal.render_text(self)
