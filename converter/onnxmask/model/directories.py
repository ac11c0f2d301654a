"""Model directories: the model files to convert, and the configuration and tokenizer files to copy."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from onnxmask.errors import FileError
from onnxmask.model import atomic, external_data, saving
from onnxmask.model.loading import load_model


def _iter_files(directory: Path, excluded: frozenset[Path]) -> Iterator[Path]:
    """Yield the files under `directory`, following links, except into `.git` and the `excluded` real paths."""
    excluded |= {directory.resolve()}  # a link to an ancestor would recurse without end
    for path in sorted(directory.iterdir()):
        if path.name == ".git":
            continue
        if path.is_file():
            yield path
        elif not path.is_dir():
            raise FileError(f"cannot read {str(path)!r}: it is a broken link, or is not a regular file")
        elif path.resolve() not in excluded:
            yield from _iter_files(path, excluded)


def _check_output_directory(source: Path, output: Path) -> None:
    """Raise OSError if writing to `output` could replace a file of `source` other than by converting it in place."""
    source, output = source.resolve(), output.resolve()
    if output.exists() and not output.is_dir():
        raise OSError("the source is a directory, so the output must be a directory")
    if output in source.parents:
        raise OSError("it contains the source directory")
    if source in output.parents and output.exists() and any(output.iterdir()):
        raise OSError("it is inside the source directory, and is not empty")


def _copy_file(source: Path, output: Path) -> None:
    with source.open("rb") as source_file, atomic.replace_file(output) as output_file:
        shutil.copyfileobj(source_file, output_file)


def prepare_output_directory(source: Path, output: Path) -> tuple[list[Path], list[Path]]:
    """Create `output`, and copy to it each file under `source` that is not a model or a model's external data.

    Returns:
        The model files and the copied files, relative to `source`. Nothing is copied if `output` is `source`.
    """
    with atomic.translate_write_errors(output):
        _check_output_directory(source, output)
    paths = [path.relative_to(source) for path in _iter_files(source, frozenset([output.resolve()]))]
    model_paths = [path for path in paths if path.suffix.lower() == ".onnx"]
    if not model_paths:
        raise FileError(f"cannot read {str(source)!r}: the directory contains no .onnx file")
    copied_paths = []
    if source.resolve() != output.resolve():
        data_files: set[Path] = set()
        for path in model_paths:
            with contextlib.suppress(FileError):  # converting the file reports this error
                data_files |= external_data.get_data_files(load_model(source / path))
        copied_paths = [
            path for path in paths if path not in model_paths and (source / path).resolve() not in data_files
        ]
    directories = sorted({(output / path).parent for path in (*model_paths, *copied_paths)})
    for directory in directories:
        if not directory.resolve().is_relative_to(output.resolve()):
            raise FileError(f"cannot write {str(directory)!r}: it links to a directory outside {str(output)!r}")
    for directory in directories:
        with atomic.translate_write_errors(directory):
            directory.mkdir(parents=True, exist_ok=True)
    for path in copied_paths:
        _copy_file(source / path, output / path)
    # Links come first, so that an in-place conversion reads each before its target is replaced.
    return sorted(model_paths, key=lambda path: not (source / path).is_symlink()), copied_paths


def copy_model_if_missing(source: Path, output: Path) -> bool:
    """Copy the model file `source` and its external data to `output`. Return False if `output` already exists."""
    if output.exists():
        return False
    try:
        model = load_model(source)
    except FileError:
        model = None
    if model is not None and external_data.get_data_files(model):
        saving.save_model(model, output)
    else:
        _copy_file(source, output)
    return True
