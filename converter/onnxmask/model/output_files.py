"""Writing of named arrays in the format that the file's extension selects. Nothing is pickled."""

import json
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
import onnx_ir as ir

from onnxmask.analysis.value_info import Array
from onnxmask.errors import UsageError
from onnxmask.model import atomic


def _to_builtin_dtype(array: Array) -> Array:
    """Convert `array` to a dtype that .npz supports: objects to str, and ml_dtypes types to float32."""
    if array.dtype == object:
        return array.astype(str)
    return array.astype(np.float32) if array.dtype.isbuiltin == 2 else array


def _iter_npz_entries(name: str, value: Any) -> Iterator[tuple[str, Array]]:
    """Yield the arrays of `value`: name.0, name.1, ... for a sequence, and name.keys and name.values for a map."""
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from _iter_npz_entries(f"{name}.{index}", item)
    elif isinstance(value, dict):
        yield f"{name}.keys", np.array(list(value))
        yield f"{name}.values", np.array(list(value.values()))
    else:
        yield name, _to_builtin_dtype(np.asarray(value))


def _write_npz(file: BinaryIO, arrays: Mapping[str, Any]) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        for name, value in arrays.items():
            for key, array in _iter_npz_entries(name, value):
                # numpy.savez would treat the names "file" and "allow_pickle" as its own arguments.
                with archive.open(f"{key}.npy", "w", force_zip64=True) as entry:
                    np.lib.format.write_array(entry, array, allow_pickle=False)


def _write_npy(file: BinaryIO, arrays: Mapping[str, Any]) -> None:
    (array,) = arrays.values()
    np.lib.format.write_array(file, _to_builtin_dtype(np.asarray(array)), allow_pickle=False)


def _write_tensor_proto(file: BinaryIO, arrays: Mapping[str, Any]) -> None:
    ((name, array),) = arrays.items()
    file.write(onnx.numpy_helper.from_array(np.asarray(array), name).SerializeToString())


def _convert_to_json(value: Any) -> Any:
    """Convert `value` to lists, dicts and scalars.

    JSON has no NaN or infinity, so they become "NaN", "Infinity" and "-Infinity", as in protobuf's JSON mapping.
    """
    if isinstance(value, list):
        return list(map(_convert_to_json, value))
    if isinstance(value, Mapping):
        return {key: _convert_to_json(item) for key, item in value.items()}
    if value is None:  # an optional output
        return None
    array = _to_builtin_dtype(np.asarray(value))
    if array.dtype.kind != "f":
        return array.tolist()
    elements, is_special = array.astype(object), ~np.isfinite(array)
    elements[is_special] = [json.dumps(number) for number in array[is_special].tolist()]
    return elements.tolist()


def _write_json(file: BinaryIO, arrays: Mapping[str, Any]) -> None:
    file.write(json.dumps(_convert_to_json(arrays)).encode() + b"\n")


_WRITERS = {"": _write_npz, ".npz": _write_npz, ".json": _write_json, ".npy": _write_npy, ".pb": _write_tensor_proto}


def check_output_format(path: Path, outputs: Sequence[ir.Value]) -> None:
    """Raise UsageError unless the extension of `path` selects a format that can store the graph outputs `outputs`."""
    writer = _WRITERS.get(path.suffix.lower())
    if writer is None:
        raise UsageError(f"cannot write {str(path)!r}: the outputs' file must end in .npz, .json, .npy or .pb")
    is_one_tensor = len(outputs) == 1 and isinstance(outputs[0].type, ir.TensorType)
    if writer in (_write_npy, _write_tensor_proto) and not is_one_tensor:
        raise UsageError(
            f"cannot write {str(path)!r}: a {path.suffix} file holds one tensor, but the model's outputs are "
            f"{[value.name for value in outputs]}. Use .npz or .json."
        )


def save_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    """Write `arrays`, a mapping from name to value, to `path` atomically. The extension selects the format."""
    with atomic.replace_file(path) as file:
        _WRITERS[path.suffix.lower()](file, arrays)
