"""Terminal output: text, tables and progress. Text from a model is never interpreted as markup."""

import contextlib
import io
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence

from rich import box
from rich.console import Console, RenderableType
from rich.status import Status
from rich.table import Table
from rich.text import Text

from onnxmask.errors import sanitize_text
from onnxmask.logs import log_duration, logger

_MAX_NAME_LENGTH = 60

_spinners: list[Status] = []  # empty unless the command line is showing progress
_active_steps: list[str] = []  # the outermost first


def create_console(file: io.StringIO | None = None, stderr: bool = False) -> Console:
    """Return a console without markup that writes to `file`, or else to stdout, or to stderr if `stderr`."""
    console = Console(file=file, stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)
    if not console.is_terminal:
        console.width = 160
    return console


def render_text(renderable: RenderableType) -> str:
    """Return `renderable` as plain text."""
    create_console(buffer := io.StringIO()).print(renderable)
    return buffer.getvalue().rstrip()


def build_table(
    headings: Sequence[str], rows: Iterable[Sequence[object]], numeric_columns: Sequence[int] = ()
) -> Table:
    """Return a table of `rows` under `headings`. The columns at the indices `numeric_columns` are right-aligned."""
    table = Table(box=box.SIMPLE_HEAD if create_console().is_terminal else box.ASCII2, show_edge=False, pad_edge=False)
    for index, heading in enumerate(headings):
        table.add_column(heading, justify="right" if index in numeric_columns else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(sanitize_text(cell)) for cell in row))
    return table


def summarize_names(names: Sequence[str], scope: str = "") -> str:
    """Return the first of `names`, its `scope` if any, and a count of the others: "'a' in f and 2 more"."""
    name = names[0] if len(names[0]) <= _MAX_NAME_LENGTH else f"...{names[0][-_MAX_NAME_LENGTH:]}"
    text = f"{name!r} in {scope}" if scope else repr(name)
    return f"{text} and {len(names) - 1} more" if len(names) > 1 else text


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun`, in the plural unless `count` is 1."""
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


@contextlib.contextmanager
def show_progress(description: str) -> Iterator[Callable[[str], None]]:
    """Track the step `description`, and show it and its nested steps beside a spinner if stderr is a terminal.

    With `-v` there is no spinner, since it would overwrite the log.
    """
    with contextlib.ExitStack() as stack:
        if not logger.isEnabledFor(logging.INFO):
            _spinners.append(stack.enter_context(create_console(stderr=True).status("")))
            stack.callback(_spinners.pop)
        yield stack.enter_context(track_step(description))


@contextlib.contextmanager
def track_step(description: str) -> Iterator[Callable[[str], None]]:
    """Log and display the long-running step `description`. Yield a function that sets its progress, as in "3 of 8"."""
    depth = len(_active_steps)

    def update_spinner(*steps: str) -> None:
        if _spinners:
            _active_steps[depth:] = steps
            _spinners[-1].update(Text(sanitize_text(": ".join(_active_steps))))

    update_spinner(description)
    try:
        with log_duration(description):
            yield lambda progress: update_spinner(f"{description}, {progress}")
    finally:
        update_spinner()
