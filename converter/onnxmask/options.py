"""The one declaration of every option: its name, default, validation and help text.

`onnxmask --help` imports this module, so it must not import onnx or NumPy.
"""

import inspect
import math
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any, Self

from onnxmask.errors import UsageError

type Inputs = Mapping[str, Any] | str | os.PathLike[str] | None
type InputShapes = Mapping[str, Sequence[int]] | None

TARGETS = ("standard", "fast")
PROVIDERS = ("cpu", "cuda")
DEFAULT_RUN_TARGET = "fast"  # for `onnxmask run` and InferenceSession, which load the kernels themselves
MAX_PAD_SIZE = 2**31 - 1


@dataclass(frozen=True)
class OptionSpec:
    """How an option is described, parsed and validated."""

    help: str
    value_type: type = str  # of one value on the command line
    metavar: str | None = None
    choices: Sequence[str] = ()
    is_repeatable: bool = False
    is_valid: Callable[[Any], bool] = lambda value: True
    requirement: str = ""  # the error message for a value that fails `is_valid`


def _declare[T](default: T, help: str, *args: Any, **kwargs: Any) -> T:
    """Return a dataclass field with `default`. The other arguments are those of `OptionSpec`."""
    return field(default=default, metadata={"spec": OptionSpec(help, *args, **kwargs)})


@dataclass(frozen=True)
class Options:
    """The options of the command line, `convert`, `check`, `verify` and `InferenceSession`.

    The constructor raises UsageError for an invalid value. `pipeline.check_rule_names` validates `skip` and `only`.
    """

    target: str = _declare(
        "standard", "Write only standard ONNX operators (standard), or also onnxmask's own (fast).", choices=TARGETS
    )
    provider: str = _declare("cpu", "The execution provider that will run the model.", choices=PROVIDERS)
    pad_to: int | None = _declare(
        None,
        "Pad data-dependent axes to this size, and add <output>_count outputs.",
        int,
        "N",
        is_valid=lambda size: size is None or (type(size) is int and 0 < size <= MAX_PAD_SIZE),
        requirement=f"the size to pad to must be an integer from 1 to {MAX_PAD_SIZE}",
    )
    unpad: bool = _declare(False, "Compute only the real tokens. Outputs are zero at padded positions.", bool)
    mask_value: float | None = _declare(
        None,
        "The negative value that attention masks add or fill in.",
        float,
        "V",
        is_valid=lambda value: value is None or (isinstance(value, Real) and value < 0),
        requirement="the mask value must be a negative number",
    )
    skip: Collection[str] = _declare(
        (), "Disable the rules and passes with these names.", metavar="RULE", is_repeatable=True
    )
    only: Collection[str] = _declare(
        (),
        "Enable only these rules and passes, besides lowering, legalization and those that an option requests.",
        metavar="RULE",
        is_repeatable=True,
    )
    inputs: Inputs = _declare(  # noqa: RUF009
        None,
        "Inputs to use instead of generated ones: a .npz, .npy, .pb or .json file, or a test_data_set directory.",
        os.PathLike,
        "PATH",
    )
    input_shapes: InputShapes = _declare(  # noqa: RUF009
        None, "The shapes of generated inputs, by input name.", metavar="NAME=1,128", is_repeatable=True
    )
    seed: int = _declare(
        0,
        "The random seed of the generated inputs.",
        int,
        "N",
        is_valid=lambda seed: isinstance(seed, Integral) and int(seed) >= 0,
        requirement="the seed must be an integer from 0 up",
    )
    tolerance: float | None = _declare(
        None,
        "The error to allow, as a fraction of each output's largest value. By default it is measured.",
        float,
        "T",
        is_valid=lambda value: value is None or (isinstance(value, Real) and 0 <= float(value) < math.inf),
        requirement="the tolerance must be a number from 0 up",
    )
    verify: bool = _declare(True, "Compare the outputs of the converted model with those of the source.", bool)

    # Internal: no command or public function takes these.
    authoring: bool = False  # keep onnxmask's operators at any tensor size, for `ops.model`
    max_steps: int | None = None  # stop after this many rewrites, for bisection

    def __post_init__(self) -> None:
        for name in ("skip", "only"):
            rule_names = getattr(self, name)
            object.__setattr__(self, name, (rule_names,) if isinstance(rule_names, str) else tuple(rule_names))
        for name, spec in OPTION_SPECS.items():
            value = getattr(self, name)
            if spec.choices and value not in spec.choices:
                raise UsageError(f"{name} must be {' or '.join(spec.choices)}, not {value!r}")
            if not spec.is_valid(value):
                raise UsageError(f"{spec.requirement}, not {value!r}")

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        """Build options from the entries of `arguments` that name an option, such as a function's `locals()`."""
        return cls(**{name: value for name, value in arguments.items() if name in OPTION_SPECS})

    def to_arguments(self, function: Callable[..., Any]) -> dict[str, Any]:
        """Return the options that `function` has parameters for, as keyword arguments."""
        return {name: getattr(self, name) for name in inspect.signature(function).parameters if name in OPTION_SPECS}

    @property
    def changes_outputs(self) -> bool:
        """Whether the options request outputs that differ from the source's."""
        return self.pad_to is not None or self.unpad or self.mask_value is not None


OPTION_SPECS: dict[str, OptionSpec] = {
    option.name: option.metadata["spec"] for option in fields(Options) if option.metadata
}


def document_options[F: Callable[..., Any]](function: F) -> F:
    """Expand each line "a, b: See `Options`." in the docstring of `function` into the help text of those options."""

    def expand_line(match: re.Match[str]) -> str:
        return "\n".join(f"{match[1]}{name}: {OPTION_SPECS[name].help}" for name in match[2].split(", "))

    if function.__doc__:  # None under `python -OO`
        function.__doc__ = re.sub(r"^( +)(\w[\w, ]*): See `Options`\.$", expand_line, function.__doc__, flags=re.M)
    return function
