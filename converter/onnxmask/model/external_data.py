"""Tensors in external data files. They stay on disk, and are copied in chunks."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxmask.analysis.value_info import Array
from onnxmask.errors import FileError
from onnxmask.graph.nodes import iter_model_graphs

_CHUNK_BYTES = 1 << 23


class DataLocationError(FileError):
    """A model refers to a data file outside its directory."""


class ResolvedTensor(ir.ExternalTensor):
    """An external tensor whose data file was located and validated. `declared_path` precedes link resolution."""

    __slots__ = ("entry",)
    declared_path: Path

    def to_unchecked_tensor(self) -> ir.ExternalTensor:
        """Return an equivalent tensor with no base directory, for which onnx-ir skips its path check.

        `resolve_tensor` has already checked the path, and unlike onnx-ir it accepts hard links.
        """
        return ir.ExternalTensor(self.path, self.offset, self.length, self.dtype, shape=self.shape, name=self.name)

    def numpy(self) -> Array:
        """Return a copy. Each memory map keeps a file open, so many tensors would exceed the open file limit."""
        return np.array(self.to_unchecked_tensor().numpy())

    def __array__(self, dtype: Any = None) -> Array:
        return np.asarray(self.numpy(), dtype)

    def tobytes(self) -> bytes:
        """Return the raw bytes of the tensor."""
        return self.to_unchecked_tensor().tobytes()

    def tofile(self, file: Any) -> None:
        """Write the raw bytes of the tensor to `file`."""
        self.to_unchecked_tensor().tofile(file)


def memory_map_tensor(tensor: ir.TensorProtocol) -> Array:
    """Return the elements of `tensor`, memory-mapped if it is external. The array keeps the data file open."""
    return (tensor.to_unchecked_tensor() if isinstance(tensor, ResolvedTensor) else tensor).numpy()


def relocate_tensor(
    tensor: ir.TensorProtocol, location: str, offset: int | None, directory: Path | str = ""
) -> ResolvedTensor:
    """Return an external tensor like `tensor` whose data is at `offset` in the file `location` under `directory`."""
    return ResolvedTensor(
        location,
        offset,
        tensor.nbytes,
        tensor.dtype,
        shape=ir.Shape(tensor.shape.numpy()),
        name=tensor.name or "",
        doc_string=tensor.doc_string,
        metadata_props=dict(tensor.metadata_props),
        base_dir=directory,
    )


def replace_tensors(model: ir.Model, replace: Callable[[ir.TensorProtocol], ir.TensorProtocol]) -> None:
    """Replace every initializer and tensor attribute of `model`, in place, with the result of `replace` on it."""
    for graph in iter_model_graphs(model):
        for value in graph.initializers.values():
            if value.const_value is not None:
                value.const_value = replace(value.const_value)
        for node in graph:
            for name, attribute in list(node.attributes.items()):
                if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
                    if (replacement := replace(attribute.value)) is not attribute.value:
                        node.attributes[name] = ir.AttrTensor(name, replacement)
                elif attribute.type == ir.AttributeType.TENSORS and not attribute.is_ref():
                    node.attributes[name] = ir.AttrTensors(name, list(map(replace, attribute.value)))


def list_tensors(model: ir.Model) -> list[ir.TensorProtocol]:
    """List the initializers and tensor attributes of `model`, including those of subgraphs and functions."""
    tensors: list[ir.TensorProtocol] = []
    replace_tensors(model, lambda tensor: tensors.append(tensor) or tensor)  # type: ignore[func-returns-value]
    return tensors


def get_data_files(model: ir.Model) -> set[Path]:
    """Return the paths of the external data files that `model` refers to."""
    return {Path(tensor.path) for tensor in list_tensors(model) if isinstance(tensor, ir.ExternalTensor)}


def resolve_tensor(tensor: ir.TensorProtocol, model_path: Path | None) -> ir.TensorProtocol:
    """Locate the data file of `tensor`, and check that it is in the model's directory and is long enough.

    `model_path` is the model's file, or None to use the tensor's base directory. An inline or already resolved tensor
    is returned unchanged.
    """
    if not isinstance(tensor, ir.ExternalTensor) or isinstance(tensor, ResolvedTensor):
        return tensor
    location = os.fspath(tensor.location)
    directory = Path(tensor.base_dir if model_path is None else model_path.parent).absolute()
    # A Hugging Face cache links the model and its data into one directory of blobs.
    allowed_directories = [
        directory.resolve(),
        *(path.resolve().parent for path in ([model_path] if model_path else directory.glob("*.onnx"))),
    ]
    is_invalid_location = os.path.isabs(location) or "\0" in location
    if is_invalid_location or not any(
        map((real_path := Path(os.path.realpath(directory / location))).is_relative_to, allowed_directories)
    ):
        raise DataLocationError(f"the data file {location!r} lies outside the model's directory. Move it there.")
    if not real_path.is_file():
        raise FileError(f"the model's weights are missing: there is no file {str(directory / location)!r}")
    offset, file_size = tensor.offset or 0, real_path.stat().st_size
    if offset < 0 or tensor.length not in (None, 0, tensor.nbytes):
        raise FileError(
            f"the tensor {tensor.name!r} needs {tensor.nbytes} bytes, but claims {tensor.length} at offset {offset}"
        )
    if offset + tensor.nbytes > file_size:
        raise FileError(
            f"the data file {location!r} is truncated, or is a Git LFS pointer: it has {file_size} bytes, "
            f"and {tensor.name!r} ends at {offset + tensor.nbytes}"
        )
    resolved = relocate_tensor(tensor, real_path.name, tensor.offset, real_path.parent)
    resolved.declared_path = directory / location
    return resolved


def iter_chunks(tensor: ir.TensorProtocol) -> Iterator[bytes]:
    """Yield the bytes of `tensor`. An external tensor is read in chunks, to bound the memory that is used."""
    if not isinstance(tensor, ir.ExternalTensor):
        yield tensor.tobytes()
        return
    with open(tensor.path, "rb") as file:
        file.seek(tensor.offset or 0)
        for start in range(0, tensor.nbytes, _CHUNK_BYTES):
            chunk = file.read(expected_size := min(_CHUNK_BYTES, tensor.nbytes - start))
            if len(chunk) < expected_size:
                raise FileError(f"the data file {tensor.path!r} shrank while it was being read")
            yield chunk
