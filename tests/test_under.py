"""Answers under other laws, quantiles and groups of inputs, on every estimator."""

import functools
import pickle

import matplotlib
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

from nested_gp import Code, NestedGP
from tbcf import TBCF
from uq_surrogates import Surrogate, sample
from uq_surrogates.core.dependence import Rows

INPUTS = {"a": stats.norm(1, 2), "b": stats.norm(), "c": stats.norm()}
SLOPES = np.array([1, 2, -1])
LINKED = [[1, 0.5, 0], [0.5, 1, 0], [0, 0, 1]]  # under which the variance is 13, and else 9
X = sample(40, INPUTS, seed=0)
every = pytest.mark.parametrize("kind", ["Surrogate", "NestedGP", "TBCF"])


@functools.cache
def fitted(kind="Surrogate"):
    if kind == "TBCF":
        return TBCF(lambda X: X @ SLOPES, INPUTS).fit(tol=1e-4)
    if kind == "NestedGP":
        codes = [Code("u", lambda a, b: a + 2 * b, ("a", "b")), Code("y", np.subtract, ("u", "c"))]
        return NestedGP(INPUTS, codes).fit(X)
    return Surrogate(INPUTS).fit(X, X @ SLOPES)


@every
def test_a_view_answers_under_its_laws_and_leaves_the_model_alone(kind):
    model = fitted(kind)
    np.testing.assert_allclose(model.under({"a": 2, 2: (0, 1)}).moments(), [1.5, 4 + 1 / 12], rtol=2e-3)
    linked = model.under(correlation=LINKED)
    assert linked.probability(above=1 + 4 * np.sqrt(13)).value == pytest.approx(special.ndtr(-4), rel=0.05)
    np.testing.assert_allclose(linked.sobol_indices([("a", "b"), "c"]).first, [12 / 13, 1 / 13], atol=0.01)
    with pytest.raises(ValueError, match=r"groups=\[\('a', 'b'\), \('c',\)\]"):
        linked.sobol_indices()
    np.testing.assert_allclose(model.moments(), [1, 9], rtol=2e-3)


@every
@pytest.mark.parametrize("q", [1e-5, 0.5, 0.99])
def test_quantiles_have_intervals_that_hold_and_are_narrow(kind, q):
    low, high = fitted(kind).quantile(q).confidence_interval(0.9999)
    assert low.value < 1 + 3 * special.ndtri(q) < high.value < low.value + 1.5


@every
def test_laws_that_leave_the_runs_are_spoken_of(kind):
    with pytest.warns(UserWarning, match="no runs"):
        fitted(kind).under({"b": stats.norm(8, 1)}).moments()


def test_rows_are_drawn_together_and_the_later_law_holds():
    rows = pd.DataFrame({"c": [0.0, 1, 2], "b": [0.0, 0.5, 1]})  # in which 2 b - c is 0
    view = fitted().under(correlation=LINKED).under(rows=rows)
    np.testing.assert_allclose(view.moments(), [1, 4], rtol=2e-3)
    np.testing.assert_allclose(view.under({"b": 0}).moments(), [0, 4 + 2 / 3], atol=0.01)
    np.testing.assert_allclose(view.sobol_indices([("a",), ("b", "c")]).total, [1, 0], atol=0.01)


@pytest.mark.parametrize(("n", "k"), [(1, 2), (7, 1), (50, 3), (20, 6), (30, 80)])
def test_every_row_is_as_likely_as_any_other(n, k):
    rows = Rows(list(range(k)), np.random.default_rng(0).random((n, k)))
    counts = np.unique(
        rows.from_scores(special.ndtri(stats.qmc.Sobol(k, rng=0).random(2**15))), axis=0, return_counts=True
    )[1]
    np.testing.assert_allclose(counts, np.full(n, 2**15 / n), rtol=0.05)


def test_a_view_follows_a_refit_and_its_goal_serves_the_model():
    model = Surrogate([(0, 1)] * 2).fit(x := sample(12, [(0, 1)] * 2, seed=0), np.sin(5 * x.prod(axis=1)))
    corner = model.under({0: (0.8, 1.2)})
    with pytest.warns(UserWarning, match="no runs"):
        goal = pickle.loads(pickle.dumps(model.under({0: (0.8, 3)}).moments()))
    new = np.vstack([corner.suggest(4), model.suggest(4, goal=goal)])
    assert new[:, 0].min() >= 0.8 and new[:, 0].max() <= 1
    model.fit(x, x[:, 1])
    assert corner.predict([[0.9, 0.25]]) == pytest.approx(0.25, abs=1e-3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.under({"z": 1}), "laws holds 'z'"),
        (lambda model: model.under({"a": "wide"}), r"laws\['a'\]"),
        (lambda model: model.under({"a": np.nan}), r"laws\['a'\]"),
        (lambda model: model.under([1, 2, 3]), "laws must"),
        (lambda model: model.under(model.moments()), "laws must"),
        (lambda model: model.under(correlation=np.eye(2)), "correlation has shape"),
        (lambda model: model.under(correlation=2 * np.eye(3)), "correlation must"),
        (lambda model: model.under(correlation=1.9 * np.eye(3) - 0.9), "correlation has a negative"),
        (lambda model: model.under(rows={"z": [1]}), "rows holds 'z'"),
        (lambda model: model.under(rows=np.ones((4, 2))), "rows has shape"),
        (lambda model: model.quantile(95), "q must"),
        (lambda model: model.sobol_indices([("a", "z")]), "groups holds 'z'"),
        (lambda model: model.sobol_indices([()]), "empty group"),
        (lambda model: model.suggest(1, goal=0.3), "goal must"),
        (lambda model: model.moments(code="y"), "only a network"),
        (lambda model: model.probability(above={"y": 1}), "above has names"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(fitted())


def test_results_print_as_tables_and_draw_their_numbers():
    model = Surrogate(INPUTS).fit(X, {"sum": X @ SLOPES, "first": X[:, 0]})
    lines = [line.split() for line in str(model.moments()).splitlines()]
    assert [line[:2] for line in lines[1:]] == [[what, y] for what in ("mean", "variance") for y in ("sum", "first")]
    np.testing.assert_allclose(np.array(lines[3][2:], float), 9, rtol=0.01)

    matplotlib.use("agg")
    widths = [bar.get_width() for bar in fitted().sobol_indices().plot().patches]
    np.testing.assert_allclose(widths, np.tile([4, 4, 1], 2) / 9, atol=0.01)
    np.testing.assert_allclose(*fitted().plot().lines[1].get_data(), atol=1e-3)
