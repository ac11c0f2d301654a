"""Runs the compiler processes and the linker."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from onnxmask_ops.native.targets import TARGET_VARIABLE, Target

GLIBC_VERSION = "2.28"  # the oldest that onnxruntime's wheels support
# onnxruntime keeps the library's addresses in objects that outlive its handle, so the library is never unloaded.
# Without -nostdlib, Zig spends ten seconds on compiling a runtime that the library does not use.
_LINUX_OPTIONS = ("-Wl,-z,nodelete", "-Wl,-z,defs", "-s", "-nostdlib", "-lc")


class BuildError(Exception):
    """The library could not be compiled or linked."""


def _run_module(task: str, arguments: Sequence[str | Path], environment: Mapping[str, str]) -> None:
    command = [sys.executable, "-P", "-m", *arguments]
    process = subprocess.run(
        command, env={**os.environ, **environment}, capture_output=True, text=True, errors="replace"
    )
    if process.returncode:
        raise BuildError(f"{task} failed with exit status {process.returncode}\n{process.stderr.strip()}")


def compile_units(units: Sequence[str], target: Target, instruction_sets: Sequence[str]) -> list[bytes]:
    """Return the object code of each of `units` for `target`, in a library with kernels for `instruction_sets`."""
    search_path = filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")])
    environment = {TARGET_VARIABLE: target.serialize(), "PYTHONPATH": os.pathsep.join(search_path)}
    with tempfile.TemporaryDirectory(prefix="onnxmask-") as directory:
        arguments = ["onnxmask_ops.build.worker", directory, ",".join(instruction_sets), *units]
        _run_module(f"compiling for {target.instruction_set}", arguments, environment)
        return [Path(directory, f"{unit}.o").read_bytes() for unit in units]


def _get_zig_target(target: Target) -> str:
    architecture = "x86_64" if target.is_x86 else target.triple.partition("-")[0].replace("arm64", "aarch64")
    libc = "musl" if "musl" in target.triple else f"gnu.{GLIBC_VERSION}"
    systems = {"linux": f"linux-{libc}", "darwin": "macos", "windows": "windows-gnu"}
    if target.system not in systems:
        raise BuildError(f"there is no linker configuration for {target.triple}")
    return f"{architecture}-{systems[target.system]}"


def link_objects(objects: Sequence[bytes], target: Target, library_name: str) -> bytes:
    """Link `objects` with Zig into a shared library for `target`, named `library_name`, and return its contents."""
    with tempfile.TemporaryDirectory(prefix="onnxmask-") as directory:
        paths = [Path(directory, f"{index}.o") for index in range(len(objects))]
        for path, code in zip(paths, objects, strict=True):
            path.write_bytes(code)
        library = Path(directory, library_name)
        options = ["-target", _get_zig_target(target), "-shared", *(_LINUX_OPTIONS if target.system == "linux" else ())]
        caches = dict.fromkeys(["ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"], directory)  # home may be read-only
        _run_module("linking", ["ziglang", "cc", *options, "-o", library, *paths], caches)
        return library.read_bytes()
