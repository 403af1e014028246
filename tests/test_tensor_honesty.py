"""TBCF where it could be wrong yet sure: rare regimes, small budgets, noise and kinks."""

import itertools
import math
import pickle

import numpy as np
import pytest
from scipy import stats
from tensor_cases import BOREHOLE, ISHIGAMI, UNIT, Recorder, borehole, error, ishigami, linear, sine_of_sum

from tbcf import TBCF
from uq_surrogates.models.tensor import hybrid
from uq_surrogates.models.tensor.validation import corner_design


@pytest.fixture
def network_only(monkeypatch):
    monkeypatch.setattr(hybrid, "MAX_FEATURES", 0)


@pytest.fixture(autouse=True)
def small_processes(monkeypatch):
    """Fewer runs make the Gaussian processes quick."""
    monkeypatch.setattr(hybrid, "MAX_RUNS", 150)


# Rare regimes


@pytest.mark.parametrize("d", [1, 3, 4, 5, 11, 12, 16])
def test_any_three_inputs_meet_in_all_their_corners(d):
    high = corner_design(d, np.random.default_rng(d))
    for triple in itertools.combinations(range(d), min(d, 3)):
        assert len(set(map(bytes, high[:, triple]))) == 2 ** len(triple)


def yielding(X):
    return (X[:, 0] + 20 * np.maximum(X[:, 0] - X[:, 1], 0)) / X[:, 2]


def dent(X):
    return X.sum(axis=1) + np.maximum(0.04 - np.sum((X - 0.3) ** 2, axis=1), 0)


@pytest.mark.usefixtures("network_only")
@pytest.mark.parametrize(
    ("function", "laws"),
    [
        (yielding, [stats.norm(300, 30), stats.norm(380, 25), stats.norm(200, 5)]),
        (lambda X: np.column_stack([X[:, 0], 1e-9 * np.maximum(X.sum(axis=1) - 1.6, 0)]), [UNIT] * 2),
        (lambda X: np.exp(X[:, 0]) + np.maximum(X[:, 1] - X[:, 3] + X[:, 5] - 2.1, 0), [UNIT] * 6),
        (dent, [UNIT] * 2),
    ],
)
def test_a_regime_that_few_cases_reach_is_not_missed_in_silence(function, laws):
    for seed in range(3):
        with pytest.warns(UserWarning, match="above tol"):
            TBCF(function, laws, seed=seed).fit(budget=200)


def test_two_rare_faults_are_tried_together():
    model = TBCF(lambda X: X[:, 0] + 1000 * X[:, 1] * X[:, 2], [UNIT, *[stats.bernoulli(1e-3)] * 2]).fit()
    assert model.moments().variance == pytest.approx(4 / 3, rel=1e-5)


def test_a_singular_corner_is_resolved():
    def function(X):
        return np.sqrt(X.sum(axis=1) + 2)

    for seed in range(4):
        assert error(TBCF(function, [UNIT] * 2, seed=seed).fit(tol=1e-4), function, [UNIT] * 2, 50_000) < 5e-4


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scale", [1, 1e-20])
def test_a_narrow_peak_is_climbed(scale):
    model = TBCF(lambda X: scale * np.exp(-100 * np.sum((X - 0.3) ** 2, axis=1)), [(0, 1)] * 4).fit(tol=1e-3)
    assert model.predict([[0.3] * 4]) / scale == pytest.approx([1], abs=0.01)


@pytest.mark.usefixtures("network_only")
def test_a_run_that_was_handed_in_is_not_contradicted_in_silence():
    def function(X):
        return np.exp(X[:, 0]) + (np.abs(X - 0.5).max(axis=1) < 0.01)

    spot = np.full((1, 2), 0.5)
    assert TBCF(function, [UNIT] * 2).fit().error_ < 1e-6
    with pytest.warns(UserWarning, match="above tol"):
        TBCF(function, [UNIT] * 2, runs=(spot, function(spot))).fit(budget=300)


@pytest.mark.parametrize("value", [0.0, 0.1])
def test_equal_runs_give_a_constant_but_no_certainty(value):
    with pytest.warns(UserWarning, match="same value"):
        model = TBCF(lambda X: np.full(len(X), value), [UNIT] * 3).fit(budget=10)
    np.testing.assert_allclose(model.moments(), (value, 0), atol=1e-15)
    assert not np.any(model.sobol_indices())
    assert model.moments().confidence_interval()[1].mean > value + 0.01


# When the tolerance is out of reach


@pytest.mark.filterwarnings("error")
def test_a_larger_budget_buys_a_better_model_and_none_is_exceeded():
    for budget, most in [(13, 0.6), (80, 3e-3), (400, 1e-5)]:
        simulator = Recorder(borehole)
        model = TBCF(simulator, BOREHOLE).fit(tol=0, budget=budget)
        actual = error(model, borehole, BOREHOLE)
        assert 0.8 * budget < len(simulator.points) <= budget
        assert actual < most and 0.2 < model.error_ / actual < 5


@pytest.mark.usefixtures("network_only")
@pytest.mark.parametrize("budget", [14, 17, 33, 61, 150])
def test_no_budget_is_exceeded(budget):
    simulator = Recorder(borehole)
    with pytest.warns(UserWarning, match=f"budget of {budget}"):
        model = TBCF(simulator, BOREHOLE, seed=budget).fit(tol=1e-9, budget=budget)
    assert model.n_runs_ == len(set(simulator.points)) == len(simulator.points) <= budget


def test_a_gaussian_process_takes_over_and_gives_every_answer():
    def function(X):
        return np.column_stack([np.exp(X[:, 0]) + X[:, 1] * X[:, 2], np.full(len(X), 2)])

    model = pickle.loads(pickle.dumps(TBCF(function, [UNIT] * 3).fit(tol=0, budget=25)))
    assert "Gaussian process" in repr(model) and len(model.ranks_) == 4 and len(model.degrees_) == 3
    low, high = model.moments().confidence_interval()
    assert low.mean[0] < np.sinh(1) < high.mean[0] < low.mean[0] + 0.2
    assert high.mean[1] == pytest.approx(2)
    parts = np.array([np.sinh(2) / 2 - np.sinh(1) ** 2, 1 / 9, 1 / 9])
    total = parts / parts[:2].sum()
    low, high = model.sobol_indices().confidence_interval()
    assert (low.total[:, 0] <= total).all() and (total <= high.total[:, 0]).all()


@pytest.mark.parametrize(
    ("function", "noise", "most"),
    [
        (sine_of_sum, 1e-4, 5e-4),
        (lambda X: np.sign(X.sum(axis=1) - 0.2), 0, 0.7),
        (lambda X: np.abs(X.sum(axis=1)), 0, 0.3),
    ],
)
def test_noise_a_jump_or_a_kink_stops_it_at_a_bounded_cost(function, noise, most):
    rng = np.random.default_rng(0)
    with pytest.warns(UserWarning, match="above tol.*jump"):
        model = TBCF(lambda X: function(X) + noise * rng.standard_normal(len(X)), [UNIT] * 3).fit()
    actual = error(model, function, [UNIT] * 3)
    assert model.n_runs_ < 15_000 and actual < most and 0.2 < model.error_ / actual < 5


def test_validation_points_that_the_fit_could_not_mend_still_count():
    def function(X):
        return np.log(X[:, 0]) + X[:, 1]

    laws = [stats.arcsine(), UNIT]
    with pytest.warns(UserWarning, match="above tol"):
        model = TBCF(function, laws).fit(tol=1e-3)
    assert 0.25 < model.error_ / error(model, function, laws) < 4


@pytest.mark.usefixtures("network_only")
def test_a_node_with_many_children_grows_no_further_than_the_budget_pays():
    model = TBCF(lambda X: np.exp(X.mean(axis=1)) + X[:, 0] * X[:, 1], [UNIT] * 22)
    with pytest.warns(UserWarning, match="budget"):
        model.fit(tree=tuple(range(22)), budget=400)
    assert model.n_runs_ > 300 and model.error_ < 0.5


@pytest.mark.usefixtures("network_only")
def test_a_function_that_is_mostly_zero_does_not_pass_for_constant():
    with pytest.warns(UserWarning, match="above tol"):
        model = TBCF(lambda X: np.maximum(X.sum(axis=1) - 1.5, 0) ** 3, [UNIT] * 3).fit(budget=1500)
    assert model.moments().variance > 0


@pytest.mark.parametrize("limit", [{"rank": 1}, {"degree": 2}])
def test_rank_or_degree_alone_is_an_upper_limit(limit):
    with pytest.warns(UserWarning, match="limit on rank or degree"):
        model = TBCF(borehole, BOREHOLE).fit(**limit)
    assert max(model.ranks_.values()) <= limit.get("rank", 9) and max(model.degrees_) <= limit.get("degree", 99)


# Intervals


@pytest.mark.parametrize("threshold", [2.0, 4.5])
def test_the_interval_of_a_probability_holds_and_closes_in(threshold):
    """The sampling error is part of a 95% interval, so one seed in twenty may miss."""
    widths = []
    for tol in 1e-2, 1e-5:
        models = [TBCF(lambda X: np.exp(X.sum(axis=1) / 4), [stats.norm()] * 4, seed=seed) for seed in range(6)]
        results = [model.fit(tol=tol).probability(above=np.exp(threshold / 2)) for model in models]
        low, high = np.array([result.confidence_interval() for result in results]).T[0]
        assert np.sum((low <= stats.norm.sf(threshold)) & (stats.norm.sf(threshold) <= high)) >= 5
        widths.append(np.mean(high - low))
    assert widths[1] < min(widths[0], 0.2 * stats.norm.sf(threshold))


@pytest.mark.usefixtures("network_only")
def test_the_interval_of_a_mean_is_useful_where_polynomials_run_wild_in_the_tails():
    law = stats.lognorm(0.7)
    model = TBCF(lambda X: np.sin(X[:, 0]) + 1 / X[:, 1], [law] * 2).fit(tol=0, budget=150)
    low, high = model.moments().confidence_interval()
    x = law.ppf((np.arange(10**5) + 0.5) / 10**5)
    assert low.mean < np.sin(x).mean() + law.mean() < high.mean < low.mean + 0.5


@pytest.mark.usefixtures("network_only")
@pytest.mark.parametrize(("radius", "widest"), [(1.5, 10), (4, 30)])
def test_error_bars_hold_and_are_useful_in_the_bulk_and_far_out(radius, widest):
    functions = [lambda X: np.exp(-X.sum(axis=1) / 3), lambda X: X[:, 0] / (1 + X.sum(axis=1))]
    angles = np.linspace(0, 2 * np.pi, 200)
    X = np.exp(0.5 * radius * np.column_stack([np.cos(angles), np.sin(angles)]))
    ratios = []
    for function, seed in itertools.product(functions, range(4)):
        mean, std = TBCF(function, [stats.lognorm(0.5)] * 2, seed=seed).fit(tol=1e-3).posterior(X)
        ratios.append(np.abs(mean - function(X)) / std)
    assert np.mean(np.array(ratios) < 1.96) > 0.9
    assert np.median(ratios) > 1 / widest


def test_where_a_polynomial_stops_the_error_bar_says_so():
    model = TBCF(lambda X: np.sin(3 * X[:, 0]), [stats.norm()]).fit()
    X = np.array([[2.0], [6], [-9]])
    mean, std = model.posterior(X)
    assert (np.abs(mean - np.sin(3 * X[:, 0])) < 1.96 * std).all()
    assert std[0] < 1e-4 and std.max() < 10


def test_a_fit_that_nothing_validates_claims_nothing():
    model = TBCF(ishigami, ISHIGAMI).fit(tree=linear(3), rank=1, degree=2)
    low, high = model.sobol_indices().confidence_interval()
    assert math.isnan(model.error_) and (low.total == 0).all() and (high.total == 1).all()


# A sweep


@pytest.mark.filterwarnings("ignore:the error is")
def test_on_random_problems_the_error_is_what_it_claims():
    shapes = [np.square, np.exp, np.tanh, np.abs, lambda t: np.sin(2 * t)]
    ratios = []
    for seed in range(12):
        rng = np.random.default_rng(seed)
        d = rng.choice([1, 2, 4, 7])
        laws = [[UNIT, stats.norm(0, 0.5), stats.triang(0.3, -1, 2)][k] for k in rng.integers(3, size=d)]
        terms = [(shapes[rng.integers(5)], rng.integers(d, size=2)) for _ in range(2)]

        def function(X, terms=terms):
            return sum(shape(X[:, at] @ [0.9, 0.5]) for shape, at in terms)

        model = TBCF(function, laws, seed=seed).fit(tol=1e-4, budget=int(rng.integers(10, 40) * d))
        ratios.append((model.error_ + 1e-4) / (error(model, function, laws) + 1e-4))
    assert np.sum(np.abs(np.log(ratios)) > np.log(4)) <= 1


def kinked(X):
    return np.abs(X[:, 0] - 0.3) * X[:, 2] + X[:, 1]


def test_a_high_degree_calls_for_more_validation(network_only):
    laws = [stats.uniform()] * 3
    for seed in range(10):
        model = TBCF(kinked, laws, seed=seed).fit(tol=3e-3)
        assert error(model, kinked, laws, 8000) < 2 * model.error_


def test_the_error_along_a_kink_counts_when_the_budget_ends_the_growth(network_only):
    laws = [stats.uniform()] * 3
    models = [TBCF(kinked, laws, seed=seed).fit(tol=0, budget=200) for seed in range(6)]
    assert np.median([error(model, kinked, laws, 8000) / model.error_ for model in models]) < 3
