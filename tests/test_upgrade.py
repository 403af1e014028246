"""What users stored with release 0.1 still opens. The files in release_0_1 were written by that release."""

import re
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from meacd import sample
from nested_gp import Code, NestedGP
from tbcf import TBCF

HERE = Path(__file__).parent
STORED = HERE / "release_0_1"


def arrays(name):
    with np.load(STORED / f"{name}.npz") as file:
        return tuple(file.values())


@pytest.fixture
def runs_from_pickle():
    changelog = (HERE.parent / "CHANGELOG.md").read_text(encoding="utf-8")
    names = {}
    exec(re.search(r"```python\n(.*?)```", changelog, re.DOTALL)[1], names)
    return names["runs_from_pickle"]


def test_the_runs_of_a_tbcf_come_out_of_its_pickle_and_into_a_new_model(runs_from_pickle):
    runs = runs_from_pickle(STORED / "tbcf.pickle")
    np.testing.assert_equal(runs, arrays("tbcf"))
    model = TBCF(lambda X: np.exp(X[:, 0]) * X[:, 1], [(0, 1), stats.norm(2, 0.1)], runs=runs)
    np.testing.assert_equal(model.runs_, runs)
    assert model.fit(tol=1e-4).predict([[1, 2]])[0] == pytest.approx(2 * np.e, rel=1e-3)


def test_the_runs_of_a_network_come_out_of_its_pickle_and_into_a_new_model(runs_from_pickle):
    runs = runs_from_pickle(STORED / "nested_gp.pickle")
    codes = [Code("a", None, ("x",)), Code("b", None, ("a", "w"))]
    model = NestedGP({"x": (0, 1), "w": stats.norm(2, 0.1)}, codes).tell(runs)
    for name in "ab":
        arguments, values = model.runs_[name]
        np.testing.assert_equal((*arguments, values), arrays(name))
    assert model.predict([[0.5, 2]])[0] == pytest.approx((0.5 + np.exp(0.5)) / 2, rel=1e-2)


def test_a_seed_gives_the_design_that_saved_outputs_belong_to():
    expected = [[0.69771741, 0.6805727], [0.25673414, -1.61798109], [0.04676072, 0.52448328]]
    np.testing.assert_allclose(sample(3, [(0, 1), stats.norm()], seed=1), expected, atol=1e-8)
