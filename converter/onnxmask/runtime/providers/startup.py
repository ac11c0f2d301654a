"""Detection of the providers that start on this machine, with installation advice if CUDA does not."""

import functools
import importlib.metadata
import warnings
from collections.abc import Sequence
from typing import Any

import onnx
import onnxruntime as ort

from onnxmask.errors import UsageError
from onnxmask.graph.single_node import make_single_node, make_single_node_model
from onnxmask.runtime.providers import PROVIDER_NAMES

CPU, CUDA = PROVIDER_NAMES["cpu"], PROVIDER_NAMES["cuda"]
# Every build lists the Azure provider, which runs only nodes that call a remote service.
CPU_ONLY_PROVIDERS = frozenset([CPU, "AzureExecutionProvider"])

_ORT_PACKAGES = ("onnxruntime", "onnxruntime-gpu")
_INSTALL_COMMANDS = (
    '`pip uninstall -y onnxruntime onnxruntime-gpu` and then `pip install "onnxruntime-gpu[cuda,cudnn]"`'
)


@functools.cache
def describe_package_conflict() -> str | None:
    """Return a message if both onnxruntime and onnxruntime-gpu are installed, and otherwise None."""
    if all(any(importlib.metadata.distributions(name=name)) for name in _ORT_PACKAGES):
        return (
            "onnxruntime and onnxruntime-gpu are both installed, and overwrite each other's files. "
            f"Run {_INSTALL_COMMANDS}."
        )
    return None


def _describe_missing_cuda() -> str:
    if CUDA in ort.get_available_providers():
        state, remedy = (
            "could not start",
            f"It needs an NVIDIA driver, and the libraries that {_INSTALL_COMMANDS} bring.",
        )
    else:
        state, remedy = "is not in this onnxruntime", f"Run {_INSTALL_COMMANDS}, on a machine with an NVIDIA driver."
    return f"{CUDA} {state}. {describe_package_conflict() or remedy}"


def require_cuda(active_providers: Sequence[str] | None = None) -> None:
    """Raise UsageError unless CUDA is among `active_providers`, a session's providers.

    If `active_providers` is None, check the providers that this onnxruntime build offers.
    """
    if CUDA not in (ort.get_available_providers() if active_providers is None else active_providers):
        raise UsageError(_describe_missing_cuda())


def get_provider_name(provider: Any) -> Any:
    """Return the name of `provider`, which is either a name or a (name, options) pair."""
    return provider if isinstance(provider, str) else provider[0]


def probe_providers(providers: Sequence[Any], provider_options: Any) -> list[str]:
    """Return the names of those `providers` that start with `provider_options`.

    If CUDA does not start, warn if the CPU is listed too, and otherwise raise UsageError.
    """
    names = list(map(get_provider_name, providers))
    if CUDA in names and CPU not in names:
        require_cuda()
    active_providers = names
    if not CPU_ONLY_PROVIDERS.issuperset(names):
        types = {"i0": onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, [1])}
        model = make_single_node_model(make_single_node("Identity", list(types), (), 1), types, {"": 13})
        active_providers = ort.InferenceSession(
            model.SerializeToString(), None, providers, provider_options
        ).get_providers()
    if CUDA in names and CPU not in names:
        require_cuda(active_providers)
    if CUDA in names and CUDA not in active_providers:
        warnings.warn(f"falling back to the CPU: {_describe_missing_cuda()}", stacklevel=3)
    elif describe_package_conflict():
        warnings.warn(str(describe_package_conflict()), stacklevel=3)
    return [name for name in names if name in active_providers]
