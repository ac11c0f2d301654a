"""Model serialization: binary protobuf, or the text format that onnx associates with the file's extension."""

from pathlib import Path

import onnx
import onnx.parser
from google.protobuf import json_format, text_format
from google.protobuf.message import DecodeError

from onnxmask.errors import FileError
from onnxmask.model.structure import MAX_SUBGRAPH_DEPTH

BINARY_FORMAT = "protobuf"

_MAX_REASON_LENGTH = 200
_EXPORT_HINT = "Export it with torch.onnx.export."
_MESSAGES_BY_MAGIC = {
    b"version https://git-lfs": "it is a Git LFS pointer, not the model. Run `git lfs pull`.",
    b"PK\x03\x04": f"it is a zip archive, such as a PyTorch checkpoint, not an ONNX model. {_EXPORT_HINT}",
    **{
        bytes([0x80, protocol]): f"it is a pickle, such as a PyTorch checkpoint, not an ONNX model. {_EXPORT_HINT}"
        for protocol in range(2, 6)
    },
}


def get_format(path: Path) -> str:
    """Return the name of the onnx serialization format for the extension of `path`. The default is binary."""
    return onnx.serialization.registry.get_format_from_file_extension(path.suffix) or BINARY_FORMAT


def reject_other_formats(header: bytes) -> None:
    """Raise FileError if `header`, the first bytes of a file, is empty or identifies a format other than ONNX."""
    if not header:
        raise FileError("it is empty")
    if header[4:8] == b"ORTM":
        raise FileError("it is in onnxruntime's own .ort format. Convert the ONNX model that it was made from.")
    for magic, message in _MESSAGES_BY_MAGIC.items():
        if header.startswith(magic):
            raise FileError(message)


def parse_model(data: bytes, format_name: str = BINARY_FORMAT) -> onnx.ModelProto:
    """Parse `data` in the serialization format `format_name`. Raise FileError if that fails."""
    reject_other_formats(data)
    try:
        return onnx.load_model_from_string(data, format_name)
    except DecodeError:
        raise FileError(
            f"it is truncated, is not an ONNX model, or nests subgraphs more than {MAX_SUBGRAPH_DEPTH} deep"
        ) from None
    except (json_format.Error, text_format.Error, onnx.parser.ParseError, ValueError, IndexError) as error:
        reason = " ".join(str(error).split())[:_MAX_REASON_LENGTH]
        raise FileError(
            f"it does not parse as {format_name}, the format that its extension selects: {reason}"
        ) from None


def serialize_model(model: onnx.ModelProto, format_name: str) -> bytes:
    """Serialize `model` in the format `format_name`."""
    return onnx.serialization.registry.get(format_name).serialize_proto(model)  # type: ignore[no-any-return]
