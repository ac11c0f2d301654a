"""Loading of a model from a path, bytes, a proto or an IR model. The source is never modified."""

import os
from pathlib import Path

import onnx
import onnx_ir as ir

from onnxmask.errors import FileError
from onnxmask.graph import garbage_collection
from onnxmask.model import external_data, formats, map_types
from onnxmask.model.structure import check_structure, check_utf8

ModelSource = str | os.PathLike[str] | bytes | onnx.ModelProto | ir.Model


def _read_proto(path: Path) -> onnx.ModelProto:
    with path.open("rb") as file:
        formats.reject_other_formats(file.peek(64))
        if path.stat().st_size > onnx.checker.MAXIMUM_PROTOBUF:
            raise FileError(
                "it exceeds protobuf's limit of 2 GB. A model of this size must store its weights as external data."
            )
        return formats.parse_model(file.read(), formats.get_format(path))


def _deserialize(proto: onnx.ModelProto) -> ir.Model:
    if not (proto.HasField("graph") and proto.ir_version and (proto.opset_import or proto.ir_version < 3)):
        raise FileError("it is truncated, or is not an ONNX model: it lacks a graph, an IR version or an opset")
    if proto.training_info or any(graph.sparse_initializer for graph in map_types.iter_graph_protos(proto.graph)):
        raise FileError("it holds sparse initializers or training information, which would be lost")
    check_utf8(proto)
    try:
        return map_types.from_proto(proto)
    except (RuntimeError, ValueError, TypeError) as error:
        while error.__cause__ is not None:
            error = error.__cause__  # type: ignore[assignment]
        raise FileError(f"it is not a valid ONNX model: {error}") from None


def _load_and_validate(source: ModelSource, data_directory: Path | None) -> ir.Model:
    path = get_source_path(source)
    if isinstance(source, ir.Model):
        try:
            model = source.clone()
        except (RuntimeError, ValueError):  # cloning needs a sorted graph
            model = _deserialize(ir.to_proto(source))
    elif isinstance(source, onnx.ModelProto):
        copy = onnx.ModelProto()  # onnx-ir's tensors would write their names into the caller's proto
        copy.CopyFrom(source)
        model = _deserialize(copy)
    elif path is not None:
        model = _deserialize(_read_proto(path))
    elif isinstance(source, bytes | bytearray | memoryview):
        model = _deserialize(formats.parse_model(bytes(source)))
    else:
        raise TypeError(f"expected a path, bytes, an onnx.ModelProto or an ir.Model, not {type(source).__name__}")
    check_structure(model)
    if data_directory is not None:
        path = data_directory / "model.onnx"
    if path is None and not isinstance(source, ir.Model):
        for tensor in external_data.list_tensors(model):
            if isinstance(tensor, ir.ExternalTensor):
                raise FileError(f"it keeps weights in {tensor.location!r}, so give its path, not its contents")
    external_data.replace_tensors(model, lambda tensor: external_data.resolve_tensor(tensor, path))
    return model


def get_source_path(source: ModelSource) -> Path | None:
    """Return the absolute path of `source`, or None if it is an in-memory model."""
    return Path(source).absolute() if isinstance(source, str | os.PathLike) else None


@garbage_collection.pause_gc()
def load_model(source: ModelSource, data_directory: Path | None = None) -> ir.Model:
    """Load and validate a copy of `source`. Raise FileError if it is unreadable or invalid.

    External data is resolved in `data_directory`, which defaults to the model's directory.
    """
    name = repr(os.fspath(source)) if isinstance(source, str | os.PathLike) else "the model"
    try:
        return _load_and_validate(source, data_directory)
    except OSError as error:
        raise FileError(f"cannot read {name}: {error.strerror}") from None
    except RecursionError:
        raise FileError(f"cannot read {name}: it nests too deep") from None
    except FileError as error:
        raise type(error)(f"cannot read {name}: {error}") from None
