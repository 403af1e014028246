"""The documented code runs, in an empty folder that holds only what a user is told to copy."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
REFERENCES = {"meacd": "MEACD", "nested_gp": "NestedGP", "tbcf": "TBCF"}
# An editable install would lend the folder whatever it lacks.
UNINSTALL = "import sys; sys.meta_path[:] = [f for f in sys.meta_path if 'editable' not in repr(f).lower()]\n"


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def scripts():
    """A page's blocks run as one script, except that each recipe stands alone."""
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]:
        if page.stem == "recipes":
            yield from (pytest.param(block, id=f"recipe {i}") for i, block in enumerate(blocks(page), 1))
        elif blocks(page):
            yield pytest.param("\n".join(blocks(page)), id=page.stem)


def run(script, folder):
    (folder / "study.py").write_text(UNINSTALL + script, encoding="utf-8")
    return subprocess.run([sys.executable, "study.py"], cwd=folder, capture_output=True, text=True, timeout=300)


@pytest.fixture
def project(tmp_path):
    shutil.copytree(ROOT / "uq_surrogates", tmp_path / "uq_surrogates")
    for module in REFERENCES:
        shutil.copy(ROOT / f"{module}.py", tmp_path)
    return tmp_path


@pytest.mark.parametrize("script", list(scripts()))
def test_documented_code_runs(script, project):
    done = run(script, project)
    assert done.returncode == 0, done.stderr


def test_the_dask_recipe_keeps_the_other_runs_when_one_ends_its_worker(project):
    (recipe,) = (block for block in blocks(ROOT / "docs" / "recipes.md") if "dask" in block)
    deadly = (
        "def run_one(point):\n    import os, sys\n    [sys.exit, os._exit, float][min(point, 2)](1)\n    return point\n"
    )
    script = re.sub(r"def run_one\(point\):\n.*\n", deadly, recipe)
    script = script[: script.index("model = TBCF")] + "print(simulate(range(6)))"
    assert run(script, project).stdout.strip() == "[nan, nan, 2, 3, 4, 5]"


@pytest.mark.parametrize(("module", "estimator"), REFERENCES.items())
def test_a_reference_pasted_alone_loads_nothing_else_and_says_what_its_estimator_needs(module, estimator, tmp_path):
    shutil.copy(ROOT / f"{module}.py", tmp_path)
    done = run(f"import {module}; print(*sys.modules); from {module} import {estimator}", tmp_path)
    assert set(done.stdout.split()) & {*REFERENCES, "sklearn", "pandas", "matplotlib"} == {module}
    assert re.search("ImportError: .*uq_surrogates", done.stderr)
