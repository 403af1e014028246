"""Run every Python block of the README and the docs, in an empty folder that holds only the modules it imports."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent
MODULES = {"meacd", "nested_gp", "tbcf"}


def scripts():
    """A page's blocks run as one script, except that each recipe stands alone."""
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]:
        blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)
        if page.stem == "recipes":
            yield from (pytest.param(block, id=f"recipe {i}") for i, block in enumerate(blocks, 1))
        elif blocks:
            yield pytest.param("\n".join(blocks), id=page.stem)


def run(script, folder):
    for module in MODULES.intersection(re.findall(r"(?:from|import) (\w+)", script)):
        shutil.copy(ROOT / f"{module}.py", folder)
    (folder / "study.py").write_text(script, encoding="utf-8")
    done = subprocess.run([sys.executable, "study.py"], cwd=folder, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("script", list(scripts()))
def test_documented_code_runs(script, tmp_path):
    run(script, tmp_path)


@pytest.mark.parametrize("module", sorted(MODULES))
def test_a_module_stands_alone(module, tmp_path):
    loaded = set(run(f"import {module}, sys; print(*sys.modules)", tmp_path).split())
    assert loaded & {*MODULES, "sklearn", "pandas", "matplotlib"} == {module}
