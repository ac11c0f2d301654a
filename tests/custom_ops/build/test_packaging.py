"""The build's failure paths, and the linker configuration of other platforms."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest
from llvmlite import binding

from onnxmask_ops.build import tools
from onnxmask_ops.build.units import ENTRY_UNIT, KERNELS
from onnxmask_ops.native.targets import Target
from tests.support import ROOT, run_python


def test_wheel_is_built_without_a_compiler(tmp_path):
    code = (
        "import sys; from hatchling import build; sys.modules['llvmlite'] = None; print(build.build_wheel(sys.argv[1]))"
    )
    process = run_python(code, tmp_path)
    assert process.stdout.endswith("-py3-none-any.whl\n"), process.stderr
    with zipfile.ZipFile(tmp_path / process.stdout.splitlines()[-1]) as wheel:
        assert not [name for name in wheel.namelist() if "libonnxmask" in name or "/kernels/" in name]
        wheel.extractall(tmp_path / "site")
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    reason = run_python("import onnxmask_ops; print(onnxmask_ops.why_no_kernels())", env=environment).stdout
    assert "installed without its kernel library" in reason
    assert "llvmlite" in reason


def test_link_error_names_the_cause():
    with pytest.raises(tools.BuildError, match="linking failed"):
        tools.link_objects([b"not an object file"], Target("x86_64-unknown-linux-gnu"), "libonnxmask.so")
    with pytest.raises(tools.BuildError, match="no linker configuration for x86_64-unknown-freebsd"):
        tools.link_objects([], Target("x86_64-unknown-freebsd"), "libonnxmask.so")


def compile_stub_kernels(triple, instruction_set):
    """Return an object file for `triple` with an empty function for each kernel of `instruction_set`.

    Compiling the real kernels takes a minute.
    """
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    text = "".join(f"define i64 @{kernel.get_symbol(instruction_set)}() {{ ret i64 0 }}\n" for kernel in KERNELS)
    machine = binding.Target.from_triple(triple).create_target_machine(reloc="pic", codemodel="small")
    return machine.emit_object(binding.parse_assembly(f'target triple = "{triple}"\n{text}'))


@pytest.mark.parametrize(
    ("triple", "suffix", "magic"),
    [("aarch64-unknown-linux-gnu", "so", b"\x7fELF"), ("arm64-apple-darwin", "dylib", b"\xcf\xfa\xed\xfe")],
)
def test_entry_unit_links_for_other_platforms(triple, suffix, magic):
    target = Target(triple)
    objects = [*tools.compile_units([ENTRY_UNIT], target, ["baseline"]), compile_stub_kernels(triple, "baseline")]
    code = tools.link_objects(objects, target, f"libonnxmask.{suffix}")
    assert code.startswith(magic)
    assert b"RegisterCustomOps" in code


@pytest.mark.skipif(sys.platform == "win32", reason="needs bash")
def test_setup_names_a_missing_interpreter(tmp_path):
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    (tmp_path / ".python-version").write_text("3.99\n")
    process = subprocess.run([tmp_path / "scripts/setup"], capture_output=True, text=True)
    assert (process.returncode, process.stderr.count("\n")) == (1, 1)
    assert "uv python install 3.99" in process.stderr
    assert not (tmp_path / ".venv").exists()
