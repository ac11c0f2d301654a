"""Parses the command line. The commands, and their slow imports, are in `commands`."""

import gc
import io
import logging
import os
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from onnxmask import logs
from onnxmask.cli import interrupts
from onnxmask.errors import FileError, OnnxmaskError, sanitize_text
from onnxmask.options import DEFAULT_RUN_TARGET, OPTION_SPECS, Options

type _Parameter = Callable[[Any], Any]  # a click decorator

_PATH_TYPE = click.Path(path_type=Path, readable=False)
_MODEL_ARGUMENT = click.argument("model", type=_PATH_TYPE)
_OUTPUT_CHANGING_OPTIONS = ("pad_to", "unpad", "mask_value")
_REWRITE_OPTIONS = (*_OUTPUT_CHANGING_OPTIONS, "skip", "only")
_INPUT_OPTIONS = ("inputs", "input_shapes", "seed")


def _parse_shapes(context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> dict[str, list[int]]:
    shapes = {}
    for text in texts:
        name, equals, dims = text.rpartition("=")
        sizes = [dim.strip() for dim in dims.strip("[]() ").lower().replace("x", ",").split(",") if dim.strip()]
        if not equals or not all(size.isdecimal() for size in sizes):
            raise click.BadParameter(f"{text!r} does not have the form NAME=1,128")
        shapes[name] = list(map(int, sizes))
    return shapes


def _create_option(name: str, default: Any = None) -> _Parameter:
    """Return the click option for the field `name` of `Options`. `default` overrides the field's default."""
    spec, flag = OPTION_SPECS[name], name.replace("_", "-")
    default = getattr(Options, name) if default is None else default
    if default is True:
        help_text = f"Do not {spec.help[0].lower()}{spec.help[1:]}"
        return click.option(f"--no-{flag}", name, is_flag=True, flag_value=False, default=True, help=help_text)
    if default is False:
        return click.option(f"--{flag}", name, is_flag=True, help=spec.help)
    settings: dict[str, Any] = {"type": _PATH_TYPE if spec.value_type is os.PathLike else spec.value_type}
    if spec.choices:
        settings = {"type": click.Choice(spec.choices), "show_default": True}
    if name == "input_shapes":
        flag, settings["callback"] = "input-shape", _parse_shapes
    if spec.is_repeatable:
        settings |= {"multiple": True, "help": f"{spec.help} May be repeated."}
    else:
        settings |= {"default": default, "help": spec.help}
    return click.option(f"--{flag}", name, metavar=spec.metavar, **settings)


def _create_output_option(help_text: str, metavar: str | None = None, required: bool = True) -> _Parameter:
    return click.option("-o", "--output", type=_PATH_TYPE, required=required, metavar=metavar, help=help_text)


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="onnxmask")
def cli() -> None:
    """Make the masks and fills in ONNX models load, give the right numbers and run fast.

    Exit status: 0 done; 1 the model has a problem; 2 bad usage or an unreadable file.
    """


def _add_command(name: str, summary: str, *parameters: _Parameter | str) -> None:
    """Add the command `name`, which calls `commands.HANDLERS[name]`. A string in `parameters` names an option."""

    def invoke(verbose: bool, **arguments: Any) -> int:
        if verbose:
            logs.log_to_stderr()
        from onnxmask.cli import commands

        other_arguments = {key: value for key, value in arguments.items() if key not in OPTION_SPECS}
        return commands.run_command(name, Options.from_arguments(arguments), other_arguments)

    callback: Any = invoke
    common_options = (
        click.option("--json", "as_json", is_flag=True, help="Print JSON."),
        click.option("-v", "--verbose", is_flag=True, help="Log each phase, rewrite and decline on stderr."),
    )
    for parameter in reversed((*parameters, *common_options)):
        callback = (_create_option(parameter) if isinstance(parameter, str) else parameter)(callback)
    cli.command(name, help=summary)(callback)


_add_command(
    "convert",
    "Rewrite a model, or each model in a directory, verify the result and save it.",
    _MODEL_ARGUMENT,
    _create_output_option("The file or directory to write. It may be the source."),
    *("target", "provider", *_REWRITE_OPTIONS, *_INPUT_OPTIONS, "tolerance", "verify"),
)
_add_command(
    "check", "List what will fail, be wrong or be slow.", _MODEL_ARGUMENT, "target", "provider", *_REWRITE_OPTIONS
)
_add_command(
    "verify",
    "Compare two models' outputs. Pass the --pad-to, --unpad and --mask-value that were passed to convert.",
    _MODEL_ARGUMENT,
    click.argument("converted", type=_PATH_TYPE),
    *("provider", *_OUTPUT_CHANGING_OPTIONS, *_INPUT_OPTIONS, "tolerance"),
)
_add_command(
    "run",
    "Convert a model in memory, verify it and run it.",
    _MODEL_ARGUMENT,
    _create_output_option("Save the outputs as .npz, .json, .npy or .pb.", "FILE", required=False),
    _create_option("target", DEFAULT_RUN_TARGET),
    *("provider", *_REWRITE_OPTIONS, *_INPUT_OPTIONS, "tolerance", "verify"),
)
_add_command(
    "bench",
    "Time the source model and its standard, fast and unpadded conversions.",
    *(_MODEL_ARGUMENT, "provider", *_REWRITE_OPTIONS, *_INPUT_OPTIONS),
    click.option(
        "--threads",
        "thread_count",
        type=click.IntRange(0, 1024),
        default=0,
        metavar="N",
        help="The number of intra-op threads. By default, one for each core.",
    ),
)
_add_command(
    "library",
    "Copy the kernel library, for any onnxruntime host, and list the operators that the models run on it.",
    click.argument("models", nargs=-1, type=_PATH_TYPE, metavar="[MODEL]..."),
    _create_output_option("The file to write.", "FILE.so"),
    *_REWRITE_OPTIONS,
)
_add_command("rules", "List every rule and what it does.")


def run_command_line() -> None:
    """Run the command that `sys.argv` names, and exit with its status."""
    gc.set_threshold(100_000)  # a graph is many small objects, and the default spends a third of the time on them
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.getLogger("onnx_ir").setLevel(logging.CRITICAL)  # it warns of faults that we report ourselves
    warnings.filterwarnings("ignore", "The onnxtxt format is experimental")
    warnings.formatwarning = lambda message, *_, **__: f"warning: {sanitize_text(message)}\n"
    try:
        status = cli.main(prog_name="onnxmask", standalone_mode=False)
        sys.stdout.flush()
        sys.exit(status)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except click.ClickException as error:
        message, status = f"{error.format_message()} See `onnxmask --help`.", error.exit_code
    except OnnxmaskError as error:
        message, status = str(error), error.exit_status
    except click.Abort:
        raise KeyboardInterrupt from None
    except OSError as error:  # such as a full disk under stdout or the temporary directory
        message = ": ".join(map(str, filter(None, (error.filename, error.strerror or error))))
        status = FileError.exit_status
        sys.stdout = io.StringIO()  # otherwise Python would flush stdout again at exit, and print a traceback
    except MemoryError:
        message, status = "out of memory. With --no-verify, external weights stay on disk.", 1
    interrupts.exit_if_interrupted()
    click.echo(f"error: {sanitize_text(message)}", err=True)
    sys.exit(status)
