"""Where NestedGP runs its codes."""

import logging

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.spatial.distance import pdist
from small_network import CODES, INPUTS, TEST, TIMES, TRUTH, error, fresh_model, points, without_functions

from nested_gp import Code, NestedGP, minimax


def test_the_start_is_a_latin_hypercube_with_small_gaps():
    law = stats.norm(5, 2)
    X = NestedGP({"a": (0, 1), "b": law}, CODES).sample(20)
    u, cloud = np.column_stack([X[:, 0], law.cdf(X[:, 1])]), points(5000)
    assert_allclose(np.sort(u, axis=0).T, [np.arange(0.025, 1, 0.05)] * 2, atol=0.0125)
    others = [minimax(stats.qmc.LatinHypercube(2, rng=seed).random(20), cloud) for seed in range(20)]
    assert minimax(u, cloud) < np.quantile(others, 0.1)


@pytest.mark.parametrize("strategy", ["best", "chained", "clustering"])
def test_enrichment_keeps_to_its_budget_and_cuts_the_error(strategy):
    model = fresh_model()
    before = error(model.predict(TEST), TRUTH)
    model.enrich(30.5, strategy)
    assert 56 + 26.5 < model.cost_ <= 56 + 30.5
    assert error(model.predict(TEST), TRUTH) < before / 3


def test_chained_runs_pass_on_true_outputs():
    model = fresh_model()
    runs = model.enrich(12, "chained").runs_
    assert_array_equal(runs["join"].arguments, [runs["source"].values, runs["branch"].values])


def test_best_favours_the_cheaper_of_two_like_codes():
    codes = [
        Code("dear", lambda a: np.sin(15 * a), ("a",), cost=50),
        Code("cheap", lambda b: np.sin(15 * b), ("b",)),
        Code("sum", np.add, ("dear", "cheap"), cost=0),
    ]
    model = NestedGP(INPUTS, codes)
    assert len(model.fit(model.sample(10)).ask(5)["cheap"][0]) >= 4  # one run in five may explore
    model.codes = [codes[0]._replace(cost=0.02), *codes[1:]]
    assert len(model.ask(5)["dear"][0]) >= 4


def test_clustering_stays_where_upstream_codes_reach():
    model = fresh_model()
    source, branch = model.ask(10, "clustering")["join"]
    assert_allclose(branch, np.cos(3 * source), atol=0.05)


@pytest.mark.parametrize("strategy", ["best", "chained", "clustering"])
def test_ask_and_tell_serve_codes_that_run_elsewhere(strategy):
    fitted = fresh_model()
    model = NestedGP(INPUTS, without_functions(CODES)).tell(fitted.runs_)
    assert_array_equal(model.predict(TEST), fitted.predict(TEST))
    asked, functions = model.ask(8, strategy), {code.name: code.function for code in CODES}
    assert sum(len(arguments[0]) for arguments in asked.values()) == (8 if strategy == "best" else 24)
    assert pdist(np.column_stack(asked["source"])).min() > 0.05
    model.tell({name: (arguments, functions[name](*arguments)) for name, arguments in asked.items()})
    assert error(model.predict(TEST), TRUTH) < error(fitted.predict(TEST), TRUTH) / 2


def test_a_smeared_shock_is_never_passed_to_a_code():
    codes = [
        Code("shock", lambda a, b: (1 + b[:, None]) * np.less(TIMES, 0.2 + 0.6 * a[:, None]), ("a", "b"), cost=3),
        Code("moment", lambda shock: shock.max(axis=1) * np.mean(shock * TIMES, axis=1), ("shock",)),
    ]
    X = points(15)
    shock = codes[0].function(*X.T)
    runs = {"shock": (tuple(X.T), shock), "moment": ((shock[:8],), codes[1].function(shock[:8]))}
    shocks = NestedGP(INPUTS, codes).tell(runs).ask(3, "clustering")["moment"][0]
    assert [len(set(shock)) for shock in shocks] == [2] * 3


def test_the_runs_and_the_seed_determine_the_fit_after_enrich(caplog):
    model = fresh_model()
    with caplog.at_level(logging.INFO):
        model.enrich(12)
    assert "budget" in caplog.text
    assert_array_equal(NestedGP(INPUTS, CODES).tell(model.runs_).posterior(TEST), model.posterior(TEST))


def test_designs_serve_every_final_code_whatever_its_units():
    codes = [Code("huge", lambda a: 1e9 * np.sin(9 * a), ("a",)), Code("tiny", lambda b: np.sin(9 * b), ("b",))]
    model = NestedGP(INPUTS, codes)
    model.fit(model.sample(6)).enrich(10)
    assert min(len(runs.values) for runs in model.runs_.values()) >= 9
    assert list(model.ask(3, threshold={"tiny": 0.5})) == ["tiny"]
    with pytest.raises(ValueError, match=r"threshold=\{'huge': level\}"):
        model.ask(3, threshold=0.5)


def test_runs_aimed_at_a_threshold_find_both_failure_regions():
    codes = [
        Code("sway", lambda a, b: a + 0.5 * np.tanh(b), ("a", "b"), cost=3),
        Code("stress", lambda sway: np.sqrt(1 + sway**2), ("sway",)),
        Code("margin", lambda stress: np.sqrt(17) - stress, ("stress",), cost=0),
    ]
    b = stats.norm.ppf(np.arange(0.5, 2000) / 2000)
    truth = 2 * stats.norm.sf(4 - 0.5 * np.tanh(b)).mean()
    model = NestedGP({"a": stats.norm(), "b": stats.norm()}, codes)
    result = model.fit(model.sample(10)).enrich(50, threshold=0).probability(below=0)
    low, high = result.confidence_interval()
    assert result.value == pytest.approx(truth, rel=0.05)
    assert 0.5 * truth < low.value < truth < high.value < 2 * truth
    assert model.runs_["sway"].values.min() < -3.5 < 3.5 < model.runs_["sway"].values.max()


@pytest.mark.parametrize("strategy", ["best", "chained", "clustering"])
def test_every_strategy_can_aim_at_a_threshold(strategy):
    model = NestedGP(INPUTS, [Code("y", lambda a, b: a + b + 1e-2 * np.sin(1e4 * a * b), ("a", "b"))]).fit(points(30))
    aimed, plain = (np.add(*model.ask(5, strategy, threshold)["y"]) for threshold in (0.6, None))
    assert np.median(np.abs(aimed - 0.6)) < np.median(np.abs(plain - 0.6)) / 2


def test_some_runs_look_where_the_model_suspects_nothing():
    model = NestedGP(
        {"a": stats.norm(), "b": stats.norm()}, [Code("y", lambda a, b: a + np.sin(1e4 * b) / 50, ("a", "b"))]
    )
    a, b = model.fit(model.sample(15)).ask(20, threshold=3)["y"]
    away = np.abs(a - 3) > 1
    assert 3 <= away.sum() <= 7  # a fifth, and more where few runs have gone as far out
    assert np.all(np.hypot(a, b)[away] > 3)


def test_a_failing_branch_does_not_keep_runs_from_another():
    codes = [
        Code("fragile", lambda a, b: np.where(a > 0.5, np.nan, a + b), ("a", "b")),
        Code("sturdy", lambda a: np.sin(20 * a**3), ("a",)),
    ]
    model = NestedGP(INPUTS, codes)
    with pytest.raises(ValueError, match="fragile"):
        model.fit(model.sample(12))
    asked = model.ask(6, "clustering")
    assert asked["fragile"][0].max() < 0.6 < asked["sturdy"][0].max()
