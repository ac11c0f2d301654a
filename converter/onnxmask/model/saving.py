"""Saving of a model. An existing data file is never overwritten, so other models that use it still load."""

import filecmp
import hashlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path

import onnx
import onnx_ir as ir

from onnxmask.model import atomic, external_data, formats, map_types

ProgressCallback = Callable[[int, int], None]  # (bytes written, total bytes)

MAX_INLINE_BYTES = onnx.checker.MAXIMUM_PROTOBUF - (1 << 27)  # reserves 128 MiB for the graph
_MAX_SMALL_TENSOR_BYTES = 1024  # these stay inline even if the model exceeds MAX_INLINE_BYTES
_MMAP_ALIGNMENT = 1 << 16  # a large tensor starts at a multiple of this, so that it can be memory-mapped


def _write_data_file(
    path: Path, tensors: list[ir.TensorProtocol], progress: ProgressCallback | None
) -> tuple[Path, bool, dict[int, int]]:
    """Write `tensors` to a data file next to `path`. Return its path, whether it is new, and offsets by tensor id."""
    offsets, digest, total_bytes = {}, hashlib.sha256(), sum(tensor.nbytes for tensor in tensors)
    with atomic.open_temporary_file(path) as (file, temporary_path):
        for tensor in tensors:
            file.write(bytes(-file.tell() % (_MMAP_ALIGNMENT if tensor.nbytes >= 16 * _MMAP_ALIGNMENT else 64)))
            offsets[id(tensor)] = file.tell()
            for chunk in external_data.iter_chunks(tensor):
                file.write(chunk)
                digest.update(chunk)
                if progress:
                    progress(min(file.tell(), total_bytes), total_bytes)
        atomic.sync_and_close(file)
        stem = os.fsencode(path.name).decode(errors="replace")  # the model stores the data file's name as UTF-8
        for suffix in ("", f".{digest.hexdigest()[:12]}", temporary_path.stem.removeprefix(".onnxmask")):
            data_path = path.with_name(f"{stem}{suffix}.data")
            if not os.path.lexists(data_path):
                temporary_path.rename(data_path)
                return data_path, True, offsets
            if (
                data_path.is_file()
                and not data_path.is_symlink()
                and filecmp.cmp(data_path, temporary_path, shallow=False)
            ):
                return data_path, False, offsets
        raise FileExistsError(f"{data_path.name} exists")


def _is_same_directory_entry(first: Path, second: Path) -> bool:
    return first.name == second.name and first.parent.resolve() == second.parent.resolve()


def check_destination(model: ir.Model, path: Path, data_files: Iterable[Path] = ()) -> None:
    """Raise FileError if `path` is not writable as a file, or is a data file of `model` or one of `data_files`.

    `data_files` are those of the source model, which `model` may no longer refer to after its weights were rewritten.
    """
    atomic.check_destination(path, {*external_data.get_data_files(model), *data_files}, "the model's weights")


def save_model(
    model: ir.Model, path: Path, source: Path | None = None, progress: ProgressCallback | None = None
) -> None:
    """Write `model` to `path` atomically.

    Args:
        model: The model, which is not modified.
        path: The output file. Its extension selects the format.
        source: The file that the model was loaded from. If it is `path`, the model keeps its data files. Otherwise its
            external tensors are copied to a data file next to `path`.
        progress: Called after each chunk of external data is written.
    """
    check_destination(model, path)
    tensors = list({id(tensor): tensor for tensor in external_data.list_tensors(model)}.values())
    external = [tensor for tensor in tensors if isinstance(tensor, ir.ExternalTensor)]
    inline = [
        tensor for tensor in tensors if not isinstance(tensor, ir.ExternalTensor) and tensor.dtype != ir.DataType.STRING
    ]
    relocated: dict[int, ir.TensorProtocol] = {}
    if source is not None and _is_same_directory_entry(source, path) and not path.is_symlink():
        for tensor in external:
            if isinstance(tensor, external_data.ResolvedTensor):
                relocated[id(tensor)] = external_data.relocate_tensor(
                    tensor, tensor.declared_path.relative_to(source.parent).as_posix(), tensor.offset
                )
    to_write: list[ir.TensorProtocol] = [tensor for tensor in external if id(tensor) not in relocated]
    if sum(tensor.nbytes for tensor in inline) > MAX_INLINE_BYTES:
        to_write += [tensor for tensor in inline if tensor.nbytes > _MAX_SMALL_TENSOR_BYTES]

    data_path, is_new = path, False
    if to_write:
        data_path, is_new, offsets = _write_data_file(path, to_write, progress)
        relocated |= {
            id(tensor): external_data.relocate_tensor(tensor, data_path.name, offsets[id(tensor)])
            for tensor in to_write
        }
    try:
        if relocated:
            model = model.clone()
            external_data.replace_tensors(model, lambda tensor: relocated.get(id(tensor), tensor))
        with atomic.replace_file(path) as file:
            file.write(formats.serialize_model(map_types.to_proto(model), formats.get_format(path)))
    except Exception:
        if is_new:
            data_path.unlink()
        raise
