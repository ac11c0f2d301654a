"""Inspection of a caller's SessionOptions. onnxruntime cannot list or copy them, so a probe session is used."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import onnxruntime as ort
from onnx import helper

from onnxmask.graph.nodes import iter_model_graphs
from onnxmask.graph.single_node import IR_VERSION
from onnxmask.runtime.runner import DATA_DIRECTORY_KEY

_SILENT_SETTINGS = {"enable_profiling": False, "optimized_model_filepath": "", "log_severity_level": 4}
_SENTINEL_SHAPE = [0, 1, 0, 1, 0, 1, 0]  # a shape that no real initializer has
_lock = threading.Lock()


@dataclass(frozen=True)
class SessionOptionsInfo:
    """The result of `inspect_session_options`."""

    overridden_initializers: set[str]  # the model's initializers that the options may replace
    copy: Any  # the options without custom operators and providers, or None if they cannot be copied


def get_data_directory(options: Any) -> Path | None:
    """Return the external data directory that the SessionOptions `options` specify, if any."""
    try:
        directory = options.get_session_config_entry(DATA_DIRECTORY_KEY)
    except RuntimeError:  # there is no such entry
        return None
    return Path(directory) if directory else None


@contextlib.contextmanager
def _silence_options(options: Any) -> Iterator[dict[str, Any]]:
    """Temporarily disable the logging and file output of `options`. Yield the original settings."""
    with _lock:
        settings = {name: getattr(options, name) for name in _SILENT_SETTINGS}
        try:
            _apply_settings(options, _SILENT_SETTINGS)
            yield settings
        finally:
            _apply_settings(options, settings)


def _apply_settings(options: Any, settings: dict[str, Any]) -> None:
    for name, setting in settings.items():
        setattr(options, name, setting)


def _build_probe_model(names: list[str]) -> onnx.ModelProto:
    """Build a model that outputs the shapes of initializers called `names`. They are inputs too, to prevent folding."""
    dtype, prefix = onnx.TensorProto.FLOAT, "_" * max(map(len, names))
    nodes = [helper.make_node("Shape", [name], [f"{prefix}{index}"]) for index, name in enumerate(names)]
    graph = helper.make_graph(
        nodes,
        "shapes",
        [helper.make_tensor_value_info(name, dtype, None) for name in names],
        [helper.make_tensor_value_info(node.output[0], onnx.TensorProto.INT64, None) for node in nodes],
        [helper.make_tensor(name, dtype, _SENTINEL_SHAPE, []) for name in names],
    )
    return helper.make_model(graph, ir_version=IR_VERSION, opset_imports=[helper.make_opsetid("", 13)])


def inspect_session_options(options: Any, model: ir.Model) -> SessionOptionsInfo:
    """Find the initializers of `model` that the SessionOptions `options` override, and copy the options."""
    names = list({name for graph in iter_model_graphs(model) for name in graph.initializers})
    probed_names = names or ["none"]
    with _silence_options(options) as settings:
        try:
            probe = _build_probe_model(probed_names).SerializeToString()
            session = ort.InferenceSession(probe, options, enable_fallback=False)
            shapes = session.run(None, {})
        except Exception:  # options with external initializers reject any model that lacks them
            return SessionOptionsInfo(set(names), None)
    copy = session.get_session_options()
    _apply_settings(copy, settings)
    return SessionOptionsInfo(
        {name for name, shape in zip(names, shapes, strict=False) if shape.tolist() != _SENTINEL_SHAPE}, copy
    )
