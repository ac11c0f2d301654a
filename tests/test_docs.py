"""The examples in the docs run, and their links resolve. The code blocks of each page run in order."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import MODELS, ROOT, run_python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def find_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def make_page_param(page):
    downloads = "hf_hub_download" in page.read_text(encoding="utf-8")
    return pytest.param(page, id=page.name, marks=[pytest.mark.real_models] if downloads else [])


@pytest.mark.parametrize("page", [make_page_param(page) for page in PAGES if find_code_blocks(page, "(?:sh|python)")])
def test_examples_run(page, tmp_path):
    shutil.copytree(MODELS, tmp_path / "models")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    shell = ["bash", "-e", "-c", "".join(find_code_blocks(page, "sh"))]
    for process in (
        subprocess.run(shell, cwd=tmp_path, env=environment, capture_output=True, text=True),
        run_python("".join(find_code_blocks(page, "python")), cwd=tmp_path),
    ):
        assert process.returncode == 0, process.stdout + process.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        assert (page.parent / target).exists()
        if anchor:
            assert f"# {anchor.replace('-', ' ')}\n" in (page.parent / target).read_text(encoding="utf-8").lower()
