"""The exceptions that onnxmask raises. Each message is one line that names the cause."""

from typing import Any


class OnnxmaskError(Exception):
    """The base class. The command line prints the message and exits with `exit_status`."""

    exit_status = 1


class UsageError(OnnxmaskError, ValueError):
    """An option, an input or a provider is invalid or unavailable."""

    exit_status = 2


class FileError(OnnxmaskError):
    """A file cannot be read in the expected format, or cannot be written."""

    exit_status = 2


class ModelError(OnnxmaskError, ValueError):
    """A model cannot be converted or run."""


class MismatchError(OnnxmaskError):
    """Two models gave different outputs on `inputs`. After a conversion, `rule` names the rule that caused it."""

    def __init__(self, message: str, inputs: dict[str, Any] | None = None, rule: str | None = None) -> None:
        super().__init__(message)
        self.inputs, self.rule = inputs or {}, rule


class InternalError(OnnxmaskError):
    """onnxmask or an extension has a bug. `rule` names the rule or pass that failed, if it was one."""

    def __init__(self, message: str, rule: str | None = None) -> None:
        super().__init__(message)
        self.rule = rule


def sanitize_text(text: object) -> str:
    """Return `text` as one line with its control characters escaped, so that it is safe to print on a terminal."""
    return "".join(
        char if char.isprintable() else " " if char == "\n" else ascii(char)[1:-1] for char in str(text).strip()
    )
