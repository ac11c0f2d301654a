"""Builds the shared library, and compiles only the translation units that are not in the cache."""

import os
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from onnxmask_ops.build import cache, tools
from onnxmask_ops.build.units import ENTRY_UNIT, KERNEL_UNITS, KERNELS
from onnxmask_ops.native.targets import TARGET, Target


def _compute_unit_key(unit: str, target: Target, instruction_sets: Sequence[str]) -> str:
    modules = [f"kernels.{kernel.module}" for kernel in KERNELS if kernel.unit == unit]
    settings = unit, target, tuple(instruction_sets) if unit == ENTRY_UNIT else ()
    return cache.compute_key(["build.worker", *modules], settings)


def _load_objects(keys: dict[Target, dict[str, str]], instruction_sets: Sequence[str]) -> list[bytes]:
    """Return the object code for `keys`, which has the cache key of each unit of each target."""
    objects = {key: code for units in keys.values() for key in units.values() if (code := cache.read_entry(key))}

    def compile_units(target: Target, units: list[str]) -> None:
        sys.stderr.write(f"compiling {', '.join(units)} for {target.instruction_set}\n")
        for unit, code in zip(units, tools.compile_units(units, target, instruction_sets), strict=True):
            objects[keys[target][unit]] = code
            cache.write_entry(keys[target][unit], code)

    # Units share compiled helpers within a process, so each target gets only as many processes as it has cores.
    process_count = max((os.cpu_count() or 1) // len(instruction_sets), 1)
    missing = {target: [unit for unit, key in units.items() if key not in objects] for target, units in keys.items()}
    with ThreadPoolExecutor(len(keys) * process_count) as pool:
        jobs = [
            pool.submit(compile_units, target, units[start::process_count])
            for target, units in missing.items()
            for start in range(min(process_count, len(units)))
        ]
    for job in jobs:
        job.result()
    return [objects[key] for units in keys.values() for key in units.values()]


def build_library(output_path: Path, target: Target = TARGET, instruction_sets: Sequence[str] = ()) -> None:
    """Write the library to `output_path`, unless that file is up to date.

    Args:
        output_path: The library file. It is replaced atomically.
        target: The platform, and whether to check bounds.
        instruction_sets: The instruction sets to compile the kernels for. By default, all of the platform's.

    Raises:
        BuildError: A unit does not compile, or the objects do not link.
    """
    instruction_sets = instruction_sets or target.kernel_instruction_sets
    units: dict[Target, list[str]] = {target._replace(instruction_set=name): KERNEL_UNITS for name in instruction_sets}
    units[target] = [ENTRY_UNIT, *units.get(target, ())]
    keys = {
        unit_target: {unit: _compute_unit_key(unit, unit_target, instruction_sets) for unit in names}
        for unit_target, names in units.items()
    }
    library_key = cache.compute_key(["build.tools"], (keys, output_path.name))
    code = cache.read_entry(library_key)
    if code is None:
        code = tools.link_objects(_load_objects(keys, instruction_sets), target, output_path.name)
        cache.write_entry(library_key, code)
    if not output_path.exists() or output_path.read_bytes() != code:
        partial_path = output_path.with_name(f"{output_path.name}.{os.getpid()}")  # a process may have the file mapped
        partial_path.write_bytes(code)
        partial_path.replace(output_path)
