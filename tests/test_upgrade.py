"""What users stored or wrote for earlier releases still serves. Each release wrote the files in its folder."""

import pickle
import re
import sys
import types
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from meacd import sample
from nested_gp import Code, NestedGP
from tbcf import TBCF

HERE = Path(__file__).parent
PROGRAMS = re.split(r"^### (.*)\n", (HERE / "release_0_2/programs.txt").read_text(encoding="utf-8"), flags=re.MULTILINE)


def arrays(name):
    with np.load(HERE / f"{name}.npz") as file:
        return tuple(file.values())


@pytest.fixture
def runs_from_pickle():
    changelog = (HERE.parent / "CHANGELOG.md").read_text(encoding="utf-8")
    names = {}
    exec(re.search(r"```python\n(.*?)```", changelog, re.DOTALL)[1], names)
    return names["runs_from_pickle"]


def test_the_runs_of_a_tbcf_come_out_of_its_pickle_and_into_a_new_model(runs_from_pickle):
    runs = runs_from_pickle(HERE / "release_0_1/tbcf.pickle")
    np.testing.assert_equal(runs, arrays("release_0_1/tbcf"))
    model = TBCF(lambda X: np.exp(X[:, 0]) * X[:, 1], [(0, 1), stats.norm(2, 0.1)], runs=runs)
    np.testing.assert_equal(model.runs_, runs)
    assert model.fit(tol=1e-4).predict([[1, 2]])[0] == pytest.approx(2 * np.e, rel=1e-3)


def test_the_runs_of_a_network_come_out_of_its_pickle_and_into_a_new_model(runs_from_pickle):
    runs = runs_from_pickle(HERE / "release_0_1/nested_gp.pickle")
    codes = [Code("a", None, ("x",)), Code("b", None, ("a", "w"))]
    model = NestedGP({"x": (0, 1), "w": stats.norm(2, 0.1)}, codes).tell(runs)
    for name in "ab":
        arguments, values = model.runs_[name]
        np.testing.assert_equal((*arguments, values), arrays(f"release_0_1/{name}"))
    assert model.predict([[0.5, 2]])[0] == pytest.approx((0.5 + np.exp(0.5)) / 2, rel=1e-2)


def test_a_tbcf_of_0_2_is_fitted_again_from_its_pickle_with_no_new_run(runs_from_pickle):
    runs = runs_from_pickle(HERE / "release_0_2/tbcf.pickle")
    np.testing.assert_equal(runs, arrays("release_0_2/tbcf"))
    model = TBCF(pytest.fail, [(0, 1), stats.randint(1, 4)], runs=runs).fit(tol=1e-3)
    assert model.predict([[1, 2]])[0] == pytest.approx(2 * np.e, rel=1e-3)


def test_a_network_of_0_2_with_a_vector_result_and_failures_gives_its_finished_runs(runs_from_pickle):
    runs = runs_from_pickle(HERE / "release_0_2/nested_gp.pickle")
    codes = [Code("a", None, ("x",)), Code("b", None, ("a", "w"))]
    model = NestedGP({"x": (0, 1), "w": (1, 3)}, codes).tell(runs)
    for name in "ab":
        arguments, values = model.runs_[name]
        np.testing.assert_equal((*arguments, values), arrays(f"release_0_2/{name}"))
    assert model.predict([[0.5, 2]])[0] == pytest.approx(2 * np.exp([0, 0.25, 0.5]).mean(), rel=2e-2)


def test_a_gp_of_0_2_gives_its_table(runs_from_pickle):
    X, y = runs_from_pickle(HERE / "release_0_2/gp.pickle")
    given_X, given_y = arrays("release_0_2/gp")
    order = given_X[:, 0].argsort()
    np.testing.assert_equal(X, given_X[order])
    np.testing.assert_allclose(y, given_y[order], rtol=1e-13)


def test_a_pickle_without_runs_is_refused(runs_from_pickle, tmp_path):
    (tmp_path / "model.pickle").write_bytes(pickle.dumps(types.SimpleNamespace(degree=3)))
    with pytest.raises(ValueError, match="no table of runs"):
        runs_from_pickle(tmp_path / "model.pickle")


@pytest.mark.parametrize("program", PROGRAMS[2::2], ids=PROGRAMS[1::2])
def test_the_programs_in_the_docs_of_0_2_run_unchanged(program, tmp_path, monkeypatch):
    """They hold their own assertions. Each is the main module, where a process pool looks for its functions."""
    main = types.ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", main)
    monkeypatch.setenv("MPLBACKEND", "agg")
    monkeypatch.chdir(tmp_path)
    exec(program.replace("while len(X) < 60", "while len(X) < 28"), vars(main))  # one round of the study's nine


def test_a_seed_gives_the_design_that_saved_outputs_belong_to():
    expected = [[0.69771741, 0.6805727], [0.25673414, -1.61798109], [0.04676072, 0.52448328]]
    np.testing.assert_allclose(sample(3, [(0, 1), stats.norm()], seed=1), expected, atol=1e-8)
