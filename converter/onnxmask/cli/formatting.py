"""Formats findings and timings for the commands."""

from collections import defaultdict
from collections.abc import Sequence

from rich.console import Group, RenderableType
from rich.text import Text

from onnxmask.cli.benchmark import Timing
from onnxmask.errors import sanitize_text
from onnxmask.report import Finding, FindingKind
from onnxmask.terminal import build_table, format_count, summarize_names

_MAX_GROUP_COUNT = 6  # printed for each kind of finding
_NEGLIGIBLE_WORK_SHARE = 0.01


def _sum_work_shares(group: Sequence[Finding]) -> float | None:
    """Return the total `work_share` of `group`, or None if a finding has none."""
    shares = [finding.work_share for finding in group if finding.work_share is not None]
    return min(1.0, sum(shares)) if len(shares) == len(group) else None


def _is_negligible(group: Sequence[Finding]) -> bool:
    share = _sum_work_shares(group)
    return share is not None and share < _NEGLIGIBLE_WORK_SHARE


def format_findings(findings: Sequence[Finding]) -> RenderableType:
    """Format `findings` by kind. Findings that differ only in their node share a line, as do negligible ones."""
    if not findings:
        return Text("no findings")
    groups: dict[FindingKind, dict[tuple[str, str, bool], list[Finding]]] = {
        kind: defaultdict(list) for kind in FindingKind
    }
    for finding in findings:
        groups[finding.kind][finding.operator, finding.reason, finding.fixed].append(finding)
    lines = []
    for kind, kind_groups in groups.items():
        if kind_groups:
            lines.append(Text(f"{kind}: {sum(map(len, kind_groups.values()))}", "bold"))
        ranked = sorted(
            (group for group in kind_groups.values() if not _is_negligible(group)),
            key=lambda group: (group[0].fixed, -(_sum_work_shares(group) or 1), -len(group)),
        )
        for group in ranked[:_MAX_GROUP_COUNT]:
            first = group[0]
            status = (
                "convert fixes it" if first.fixed else ": ".join(filter(None, ("not fixed by convert", first.why_not)))
            )
            if share := _sum_work_shares(group):
                status = f"about {share:.0%} of the work; {status}"
            nodes = summarize_names([finding.node for finding in group], first.where)
            lines.append(Text("  " + sanitize_text(f"{first.operator} {nodes}: {first.reason} ({status})")))
        if omitted_groups := ranked[_MAX_GROUP_COUNT:]:
            names = ", ".join(dict.fromkeys(group[0].operator for group in omitted_groups))
            lines.append(
                Text(
                    "  " + sanitize_text(f"and {sum(map(len, omitted_groups))} more, which --json lists: {names[:400]}")
                )
            )
        if negligible := [finding for group in kind_groups.values() if _is_negligible(group) for finding in group]:
            operators = ", ".join(dict.fromkeys(finding.operator for finding in negligible))
            line = (
                f"{len(negligible)} negligible, each under {_NEGLIGIBLE_WORK_SHARE:.0%} of the work, which --json lists"
            )
            lines.append(Text("  " + sanitize_text(f"{line}: {operators}")))
    return Group(
        *lines,
        Text(f"{format_count(len(findings), 'finding')}; convert fixes {sum(finding.fixed for finding in findings)}"),
    )


def format_timings(timings: Sequence[Timing]) -> RenderableType:
    """Format `timings` as a table, followed by their notes."""

    def format_number(number: float | None, template: str) -> str:
        return "-" if number is None else template.format(number)

    cells = [
        (
            timing.variant,
            format_number(timing.milliseconds, "{:.4g}"),
            format_number(timing.speedup, "{:.2f}x"),
            format_number(timing.mask_share, "{:.1%}"),
        )
        for timing in timings
    ]
    notes = [Text(sanitize_text(f"{timing.variant}: {timing.note}")) for timing in timings if timing.note]
    return Group(build_table(["model", "ms", "speed-up", "time in mask operators"], cells, (1, 2, 3)), *notes)
