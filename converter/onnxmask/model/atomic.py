"""Atomic file writes: the destination is either replaced completely or left unchanged."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from onnxmask.errors import FileError


@contextlib.contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Convert an OSError to a FileError that names `path`."""
    try:
        yield
    except OSError as error:
        raise FileError(f"cannot write {str(path)!r}: {error.strerror or error}") from None


def is_same_file_as_any(path: Path, files: Iterable[Path]) -> bool:
    """Return whether `path` is one of `files`, following symbolic and hard links."""
    return os.path.exists(path) and any(os.path.exists(file) and path.samefile(file) for file in files)


def check_destination(path: Path, protected_files: Iterable[Path] = (), description: str = "") -> None:
    """Raise FileError if `path` is not a valid output file.

    Args:
        path: The output file.
        protected_files: Files that must not be replaced.
        description: What `protected_files` contain, for the error message.
    """
    with translate_write_errors(path):
        if not path.parent.is_dir():
            raise OSError("its directory does not exist")
        if path.exists() and not path.is_file():
            raise OSError("it is not a regular file")
        if is_same_file_as_any(path, protected_files):
            raise OSError(f"it holds {description}")


@contextlib.contextmanager
def open_temporary_file(path: Path) -> Iterator[tuple[BinaryIO, Path]]:
    """Yield a new file in the directory of `path`, and its path. It is deleted on exit unless it was renamed."""
    check_destination(path)
    temporary_path = path.with_name(f".onnxmask-{secrets.token_hex(6)}.tmp")
    try:
        with translate_write_errors(path), temporary_path.open("xb") as file:
            yield file, temporary_path
    finally:
        with contextlib.suppress(OSError):
            temporary_path.unlink()


def sync_and_close(file: BinaryIO) -> None:
    """Flush `file` to disk and close it."""
    file.flush()
    os.fsync(file.fileno())
    file.close()


@contextlib.contextmanager
def replace_file(path: Path) -> Iterator[BinaryIO]:
    """Yield a file that replaces `path` on exit. If `path` is a symbolic link, its target is not modified."""
    with open_temporary_file(path) as (file, temporary_path):
        yield file
        sync_and_close(file)
        if path.exists() and not path.is_symlink():
            shutil.copymode(path, temporary_path)
        temporary_path.replace(path)
