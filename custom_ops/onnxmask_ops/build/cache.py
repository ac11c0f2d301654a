"""A cache of object code, keyed by everything that the code depends on. Each file starts with a checksum."""

import ast
import contextlib
import functools
import hashlib
import os
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_CHECKSUM_SIZE = hashlib.sha256().digest_size


@functools.cache
def _list_imported_files(path: Path) -> list[Path]:
    """List the source files of this package that the file at `path` imports directly."""
    if path == _PACKAGE_DIRECTORY / "kernels" / "registry.py":
        return []  # it imports every kernel, and a unit depends only on its own, which are passed to `compute_key`
    names = []
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.ImportFrom):
            names += [str(node.module), *(f"{node.module}.{alias.name}" for alias in node.names)]
    stems = [_PACKAGE_DIRECTORY.joinpath(*name.split(".")[1:]) for name in names if name.startswith("onnxmask_ops.")]
    return [file for stem in stems for file in (stem.with_suffix(".py"), stem / "__init__.py") if file.is_file()]


def compute_key(modules: Iterable[str], settings: object) -> str:
    """Hash `settings`, the compiler versions, and the source of `modules` and of all that they import."""
    pending = [_PACKAGE_DIRECTORY.joinpath(*module.split(".")).with_suffix(".py") for module in modules]
    files = set()
    while pending:
        if (file := pending.pop()) not in files:
            files.add(file)
            pending += _list_imported_files(file)
    versions = [metadata.version(name) for name in ("numba", "llvmlite")]
    sources = [file.read_bytes() for file in sorted(files)]
    return hashlib.sha256(repr((settings, versions, sources)).encode()).hexdigest()[:32]


def _get_path(key: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "onnxmask", key)


def _compute_checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def read_entry(key: str) -> bytes | None:
    """Return the code stored under `key`, or None if the file is missing or corrupt."""
    with contextlib.suppress(OSError):
        contents = _get_path(key).read_bytes()
        checksum, code = contents[:_CHECKSUM_SIZE], contents[_CHECKSUM_SIZE:]
        if checksum == _compute_checksum(key, code):
            return code
    return None


def write_entry(key: str, code: bytes) -> None:
    """Store `code` under `key`, unless the cache directory is not writable."""
    path = _get_path(key)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(_compute_checksum(key, code) + code)
