import shutil

import pytest

from onnxmask_ops.build import cache, library
from onnxmask_ops.build.units import ENTRY_UNIT, KERNEL_UNITS, KERNELS
from onnxmask_ops.native.targets import TARGET

CODE = bytes(range(256)) * 64
CORRUPTIONS = {
    "emptied": lambda contents: b"",
    "truncated": lambda contents: contents[: len(contents) // 2],
    "flipped bit": lambda contents: contents[:-1] + bytes([contents[-1] ^ 1]),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_entry_is_a_miss(tmp_path, monkeypatch, corruption):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    cache.write_entry("key", CODE)
    assert cache.read_entry("key") == CODE
    (path,) = (tmp_path / "onnxmask").iterdir()
    path.write_bytes(CORRUPTIONS[corruption](path.read_bytes()))
    assert cache.read_entry("key") is None


def test_unwritable_cache_is_ignored(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    cache.write_entry("key", CODE)
    assert cache.read_entry("key") is None


def compute_keys(target=TARGET):
    """Return the cache key of each unit for `target`."""
    return {unit: library._compute_unit_key(unit, target, ["avx2"]) for unit in (ENTRY_UNIT, *KERNEL_UNITS)}


@pytest.mark.parametrize(
    ("edited_file", "expected_units"),
    [
        ("kernels/select.py", {"select"}),
        ("kernels/unique/sort.py", {"unique"}),
        ("kernels/broadcast.py", {"attention", "fill", "select"}),
        ("native/simd/vectors.py", {ENTRY_UNIT, *KERNEL_UNITS}),
        ("kernels/registry.py", {ENTRY_UNIT, *KERNEL_UNITS}),
        ("registration.py", set()),
    ],
)
def test_edit_invalidates_only_dependent_units(tmp_path, monkeypatch, edited_file, expected_units):
    original_keys = compute_keys()
    package = shutil.copytree(cache._PACKAGE_DIRECTORY, tmp_path / "copy", ignore=shutil.ignore_patterns("lib*.so"))
    monkeypatch.setattr(cache, "_PACKAGE_DIRECTORY", package)
    with (package / edited_file).open("a") as file:
        file.write("EDITED = True\n")
    assert {unit for unit, key in compute_keys().items() if key != original_keys[unit]} == expected_units


def test_keys_and_symbols_are_distinct():
    targets = [TARGET, TARGET._replace(bounds_check=True), TARGET._replace(instruction_set="avx2")]
    keys = [key for target in targets for key in compute_keys(target).values()]
    assert len(set(keys)) == len(keys)
    assert len({kernel.get_symbol("avx2") for kernel in KERNELS}) == len(KERNELS)
