"""The types and registries of rules and passes. A rule replaces one node, and a pass replaces a region."""

import enum
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from onnxmask.errors import UsageError
from onnxmask.report import Declined as Declined
from onnxmask.rewriter.builder import Builder, TargetConfig
from onnxmask_ops.operators import Operator

ANY_OP_TYPE = "*"  # matches any node that has inputs
LINEAGE_KEY = "onnxmask.lineage"


class Phase(enum.Enum):
    """The groups of rules, in the order in which they run. The value is what `onnxmask rules` prints."""

    RECOGNIZE = "recognise"  # converts framework operators and repairs invalid nodes
    SIMPLIFY = "simplify"  # simplifies the patterns that exporters emit
    FUSE = "fuse"  # fuses the remaining patterns into onnxmask's operators
    ACCELERATE = "accelerate"  # selects kernels, only for the fast target on the CPU
    LOWER = "lower"  # decomposes onnxmask's operators into standard ones
    LEGALIZE = "legalise"  # rewrites nodes that the provider has no kernel for

    @property
    def is_optional(self) -> bool:
        """Whether the model runs without this phase. Its rules may not raise the opset or need a missing kernel."""
        return self in (Phase.SIMPLIFY, Phase.FUSE, Phase.ACCELERATE)

    @property
    def is_lowering(self) -> bool:
        """Whether the phase only rewrites toward nodes that the provider runs. `--only` does not disable it."""
        return self in (Phase.LOWER, Phase.LEGALIZE)


@dataclass(frozen=True)
class Region:
    """A replacement for values of one graph. A new value may not be computed from the value that it replaces."""

    node: ir.Node  # identifies the region in reports
    builder: Builder  # holds the new nodes
    values: Mapping[ir.Value, ir.Value]  # the new value for each old one
    outputs: Mapping[str, ir.Value] = field(default_factory=dict)  # graph outputs to add, by name
    note: str = ""  # added to the report
    zeroed_outputs: Sequence[str] = ()  # the graph outputs that become zero at masked positions
    graph: ir.Graph | None = None  # the subgraph that receives the new nodes; by default the main graph


# A value for each output of the node (None for an unused one), `Declined`, or None if the rule does not match.
RuleResult = ir.Value | Sequence[ir.Value | None] | Declined | None
type RuleFunction = Callable[[ir.Node, Builder], RuleResult]
# The rewriter replaces each region before it resumes the generator.
type PassFunction = Callable[[ir.Graph, TargetConfig], Iterator[Region | Declined]]


@dataclass(frozen=True)
class Rule:
    """A registered rule. `rule` describes the fields."""

    name: str
    summary: str
    phase: Phase
    op_types: tuple[str, ...]
    rewrite: RuleFunction
    slow: str | None = None
    is_extension: bool = False  # defined outside this package


@dataclass(frozen=True)
class Pass:
    """A registered pass. `graph_pass` describes the fields."""

    name: str
    summary: str
    is_requested: Callable[[TargetConfig], bool]
    find_regions: PassFunction
    is_extension: bool = False  # defined outside this package


RULES: dict[str, Rule] = {}
PASSES: dict[str, Pass] = {}


def get_lineage(node: ir.Node) -> tuple[Rule, ...]:
    """Return the rules that led from a node of the source model to `node`, in order."""
    rules: tuple[Rule, ...] = node.meta.get(LINEAGE_KEY, ())
    return rules


def rule(
    *, name: str, phase: Phase, op_types: Iterable[str | Operator], slow: str | None = None
) -> Callable[[RuleFunction], RuleFunction]:
    """Return a decorator that registers a function as a rule. The first line of its docstring is the summary.

    An extension's rule is tried on a node after all built-in rules of its phase.

    Args:
        name: The name in reports, `--skip` and `--only`.
        phase: The phase in which the rule runs.
        op_types: The operators whose nodes the rule is tried on.
        slow: What `check` reports about a node that the rule rewrites.
    """
    if isinstance(op_types, str):
        raise TypeError(f"op_types must be a list, such as [{op_types!r}]")
    names = tuple(op_type if isinstance(op_type, str) else op_type.op_type for op_type in op_types)

    def register(function: RuleFunction) -> RuleFunction:
        _add_entry(RULES, Rule(name, _get_summary(function), phase, names, function, slow, _is_extension(function)))
        return function

    return register


def graph_pass(
    *, name: str, is_requested: Callable[[TargetConfig], bool] = lambda config: False
) -> Callable[[PassFunction], PassFunction]:
    """Return a decorator that registers a generator as a pass. Passes run once, in order, after the fuse phase.

    Args:
        name: The name in reports, `--skip` and `--only`.
        is_requested: Returns whether an option requests the pass. `--only` does not disable a requested pass, and its
            failure is an error. If any other pass fails, the conversion restarts without it.
    """

    def register(function: PassFunction) -> PassFunction:
        _add_entry(PASSES, Pass(name, _get_summary(function), is_requested, function, _is_extension(function)))
        return function

    return register


def set_order[T: (Rule, Pass)](registry: dict[str, T], functions: Sequence[RuleFunction | PassFunction]) -> None:
    """Sort `registry` into the order of `functions`. Entries with other functions follow, in registration order."""
    indices = {function: index for index, function in enumerate(functions)}

    def get_index(entry: T) -> int:
        return indices.get(entry.rewrite if isinstance(entry, Rule) else entry.find_regions, len(indices))

    entries = sorted(registry.values(), key=get_index)
    registry.clear()
    registry.update((entry.name, entry) for entry in entries)


def _add_entry[T: (Rule, Pass)](registry: dict[str, T], entry: T) -> None:
    """Add `entry` to `registry`. An extension may redefine its own entry, as a notebook cell does when it is rerun."""
    existing = RULES.get(entry.name) or PASSES.get(entry.name)
    if existing and not (existing.is_extension and entry.is_extension and entry.name in registry):
        raise UsageError(f"two rules or passes are named {entry.name!r}. Give the extension's another name.")
    registry[entry.name] = entry


def _is_extension(function: RuleFunction | PassFunction) -> bool:
    return not (function.__module__ or "").startswith("onnxmask.")


def _get_summary(function: RuleFunction | PassFunction) -> str:
    return (function.__doc__ or "").partition("\n")[0]
