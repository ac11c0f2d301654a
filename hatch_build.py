"""The build hook that compiles the kernel library into the wheel."""

import platform
import shutil
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class LibraryBuildHook(BuildHookInterface[Any]):
    """Adds the library to the package or, if it cannot be built, a file that states the cause."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        """Build the library: into the checkout if `version` is "editable", and otherwise into `build_data`."""
        sys.path.insert(0, str(Path(self.root, "custom_ops")))
        from onnxmask_ops.library import BUILD_ERROR_PATH, LIBRARY_PATH

        self._staging_directory = tempfile.mkdtemp(prefix="onnxmask-")
        directory = LIBRARY_PATH.parent if version == "editable" else Path(self._staging_directory)
        path = directory / LIBRARY_PATH.name
        try:
            from onnxmask_ops.build.library import build_library

            build_library(path)
            build_data.update(pure_python=False, tag=f"py3-none-{_get_platform_tag()}")
        except Exception as error:  # the install succeeds on any platform, and sessions then run function bodies
            self.app.display_warning(f"building without the kernel library: {error}")
            path.unlink(missing_ok=True)
            path = directory / BUILD_ERROR_PATH.name
            path.write_text(str(error).partition("\n")[0], encoding="utf-8")
        if version != "editable":
            build_data["force_include"][str(path)] = f"onnxmask_ops/{path.name}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        """Remove the staging directory."""
        shutil.rmtree(self._staging_directory)


def _get_platform_tag() -> str:
    """Return the wheel's platform tag. The library holds no Python, so one wheel serves every Python version."""
    from onnxmask_ops.build.tools import GLIBC_VERSION

    is_glibc = platform.libc_ver()[0] == "glibc"
    name = f"manylinux_{GLIBC_VERSION}_{platform.machine()}" if is_glibc else sysconfig.get_platform()
    return name.replace("-", "_").replace(".", "_")
