"""The command line."""

from onnxmask.cli import interrupts

__all__ = ["main"]


def main() -> None:
    """Run the `onnxmask` command."""
    with interrupts.exit_on_interrupt():
        from onnxmask.cli import parser

        parser.run_command_line()
