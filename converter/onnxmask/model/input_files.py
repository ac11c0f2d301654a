"""Reading of a model's inputs from a file or a `test_data_set` directory. Nothing is unpickled."""

import contextlib
import json
import os
import re
import tokenize
import warnings
import zipfile
import zlib
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from onnxmask.analysis.value_info import Array
from onnxmask.errors import FileError, UsageError
from onnxmask.graph.dtypes import FLOAT_TYPES

_TEST_DATA_FILE = re.compile(r"input_(\d+)\.pb")
_FIRST_UNNAMED_ARRAY = "arr_0"  # as numpy.savez names it
_READ_ERRORS = (OSError, ValueError, TypeError, LookupError, EOFError, MemoryError, RuntimeError, OverflowError)
_FORMAT_ERRORS = (zlib.error, zipfile.BadZipFile, DecodeError, tokenize.TokenError)  # NumPy tokenizes its header


@contextlib.contextmanager
def _translate_read_errors(path: Path) -> Iterator[None]:
    """Convert I/O and parsing errors to a FileError that names `path`."""
    try:
        yield
    except UsageError:
        raise
    except (*_READ_ERRORS, *_FORMAT_ERRORS) as error:
        reason = getattr(error, "strerror", None) or str(error)
        raise FileError(f"cannot read {os.fspath(path)!r}: {reason}") from None


def filter_required_inputs(inputs: Sequence[ir.Value]) -> list[ir.Value]:
    """Return those of the graph `inputs` that have no default value."""
    return [value for value in inputs if not value.is_initializer()]


def _get_only_input(path: Path, inputs: Sequence[ir.Value]) -> ir.Value:
    required = filter_required_inputs(inputs)
    if len(required) != 1:
        raise UsageError(
            f"{os.fspath(path)!r} holds one array, but the model's inputs are {[value.name for value in required]}. "
            "Write them with numpy.savez(file, name=array, ...)."
        )
    return required[0]


def _select_names(path: Path, names: Collection[str], inputs: Sequence[ir.Value]) -> list[str]:
    """Return those of `names` that are inputs. The others are ignored with a warning, unless an input is missing."""
    input_names = {value.name for value in inputs}
    if extra := [name for name in names if name not in input_names]:
        if missing := [value.name for value in filter_required_inputs(inputs) if value.name not in names]:
            raise UsageError(f"the model has no input {extra[0]!r}, and {os.fspath(path)!r} lacks {missing}")
        warnings.warn(f"ignoring {extra} in {os.fspath(path)!r}: the model has no such inputs", stacklevel=1)
    return [name for name in names if name in input_names]


@contextlib.contextmanager
def _translate_pickle_error() -> Iterator[None]:
    """Replace NumPy's error for an object array, which suggests `allow_pickle` and has no type of its own."""
    try:
        yield
    except ValueError as error:
        if "allow_pickle" in str(error):
            raise ValueError("it holds pickled objects, which are never loaded") from None
        raise


def _load_numpy(path: Path, inputs: Sequence[ir.Value]) -> dict[str, Any]:
    with path.open("rb") as file:
        if file.peek().startswith(np.lib.format.MAGIC_PREFIX):
            name = str(_get_only_input(path, inputs).name)
            with _translate_pickle_error():
                return {name: np.lib.format.read_array(file, allow_pickle=False)}
        if not zipfile.is_zipfile(file):
            raise ValueError("it is not an .npz or .npy file. Write one with numpy.savez(file, name=array).")
        with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            if archive.files == [_FIRST_UNNAMED_ARRAY] and len(filter_required_inputs(inputs)) == 1:
                keys = {str(_get_only_input(path, inputs).name): _FIRST_UNNAMED_ARRAY}
            else:
                keys = {name: name for name in _select_names(path, archive.files, inputs)}
            with _translate_pickle_error():
                return {name: np.asarray(archive[key]) for name, key in keys.items()}


def _convert_json_array(data: Any, value: ir.Value) -> Array:
    """Convert the JSON `data` to an array for the input `value`. A float may be "NaN", "Infinity" or "-Infinity"."""
    if isinstance(value.type, ir.SequenceType):
        raise ValueError(f"input {value.name!r} is a sequence. Give it in a test_data_set directory.")
    if any(element is None for element in np.asarray(data, object).flat):
        raise ValueError(f'{value.name!r} holds null. Write "NaN" for a NaN.')
    try:
        return np.asarray(data, np.float64 if value.dtype in FLOAT_TYPES else None)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{value.name!r} is not a rectangular array of numbers: {error}") from None


def _load_json(path: Path, inputs: Sequence[ir.Value]) -> dict[str, Any]:
    document = json.loads(path.read_bytes())
    if not isinstance(document, dict):
        document = {_get_only_input(path, inputs).name: document}
    by_name = {value.name: value for value in inputs}
    return {name: _convert_json_array(document[name], by_name[name]) for name in _select_names(path, document, inputs)}


def _convert_tensor(tensor: onnx.TensorProto) -> Array:
    if not tensor.data_type:
        raise ValueError("it is not a serialized TensorProto")
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        raise ValueError("its tensor refers to external data. Store the values in the file itself.")
    return onnx.numpy_helper.to_array(tensor)


def _load_protobuf(path: Path, value: ir.Value) -> Any:
    with _translate_read_errors(path):
        if isinstance(value.type, ir.SequenceType):
            return list(map(_convert_tensor, onnx.SequenceProto.FromString(path.read_bytes()).tensor_values))
        return _convert_tensor(onnx.TensorProto.FromString(path.read_bytes()))


def _read_tensor_name(path: Path) -> str:
    with _translate_read_errors(path), contextlib.suppress(DecodeError):  # it may be a SequenceProto
        return str(onnx.TensorProto.FromString(path.read_bytes()).name)
    return ""


def _index_test_data(directory: Path) -> dict[int, Path]:
    matches = ((_TEST_DATA_FILE.fullmatch(path.name), path) for path in sorted(directory.iterdir()))
    return {int(match[1]): path for match, path in matches if match}


def _load_test_data(directory: Path, inputs: Sequence[ir.Value]) -> dict[str, Any]:
    """Load a test_data_set directory.

    Tensors are matched by name if every tensor has an input's name. Otherwise input_N.pb is the Nth required input.
    """
    paths, required = _index_test_data(directory), filter_required_inputs(inputs)
    if required and not paths:
        raise ValueError("the directory has no input_0.pb. Give a test_data_set directory, or a file.")
    by_name = {value.name: value for value in inputs}
    named_paths = {_read_tensor_name(path): path for path in paths.values()}
    if len(named_paths) == len(paths) and named_paths.keys() <= by_name.keys():
        return {name: _load_protobuf(path, by_name[name]) for name, path in named_paths.items()}
    if sorted(paths) != list(range(len(required))):
        raise UsageError(
            f"{os.fspath(directory)!r} holds {[path.name for path in paths.values()]}, "
            f"but the model's inputs are {[value.name for value in required]}"
        )
    return {str(value.name): _load_protobuf(paths[index], value) for index, value in enumerate(required)}


def list_input_files(path: Path) -> list[Path]:
    """Return the files that `load_inputs` reads for `path`."""
    with _translate_read_errors(path):
        return list(_index_test_data(path).values()) if path.is_dir() else [path]


def load_inputs(location: str | os.PathLike[str], inputs: Sequence[ir.Value]) -> dict[str, Any]:
    """Read the arrays at `location` for `inputs`, a graph's inputs, and return them by input name."""
    path = Path(location)
    with _translate_read_errors(path):
        if path.is_dir():
            return _load_test_data(path, inputs)
        if path.suffix.lower() == ".pb":
            value = _get_only_input(path, inputs)
            return {str(value.name): _load_protobuf(path, value)}
        return (_load_json if path.suffix.lower() == ".json" else _load_numpy)(path, inputs)
