"""The command line and the Python functions take their parameters from `Options`."""

import inspect

import pytest

import onnxmask
from onnxmask.cli.parser import cli
from onnxmask.options import DEFAULT_RUN_TARGET, OPTION_SPECS, PROVIDERS, Options
from onnxmask.runtime.providers import PROVIDER_NAMES

FUNCTIONS = [onnxmask.convert, onnxmask.check, onnxmask.verify, onnxmask.InferenceSession.__init__]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (onnxmask.convert, "source target provider verify pad_to"),
        (onnxmask.check, "source provider target pad_to"),
        (onnxmask.verify, "source converted provider"),
    ],
)
def test_positional_parameters_keep_their_documented_order(function, expected):
    parameters = inspect.signature(function).parameters.values()
    names = [parameter.name for parameter in parameters if parameter.kind == parameter.POSITIONAL_OR_KEYWORD]
    assert names == expected.split()


@pytest.mark.parametrize("function", FUNCTIONS)
def test_every_parameter_is_documented(function):
    for name in inspect.signature(function).parameters.keys() - {"self"}:
        assert f"{name}: {OPTION_SPECS[name].help if name in OPTION_SPECS else ''}" in function.__doc__


def test_convert_takes_every_option_with_its_declared_default():
    parameters = inspect.signature(onnxmask.convert).parameters
    assert Options(**{name: parameters[name].default for name in OPTION_SPECS}) == Options()


@pytest.mark.parametrize(("command", "target"), [("convert", "standard"), ("run", DEFAULT_RUN_TARGET)])
def test_the_command_line_has_the_declared_defaults(command, target):
    context = cli.commands[command].make_context(command, ["model.onnx", "-o", "output"])
    assert OPTION_SPECS.keys() <= context.params.keys()
    assert Options.from_arguments(context.params) == Options(target=target, input_shapes={})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"target": "quick"}, "target must be standard or fast, not 'quick'"),
        ({"provider": "tpu"}, "provider must be cpu or cuda"),
        ({"pad_to": 2.0}, "an integer from 1 to"),
        ({"mask_value": 0}, "a negative number"),
        ({"seed": -1}, "the seed must be"),
        ({"tolerance": float("nan")}, "the tolerance must be"),
        ({"only": "unknown"}, "no rule 'unknown'"),
    ],
)
def test_an_invalid_option_is_rejected_before_the_model_is_read(arguments, message, tmp_path):
    with pytest.raises(onnxmask.UsageError, match=message):
        onnxmask.convert(tmp_path / "missing.onnx", **arguments)


def test_every_provider_has_an_onnxruntime_name():
    assert tuple(PROVIDER_NAMES) == PROVIDERS
