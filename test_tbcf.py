"""A tour of tbcf.py: the polynomials, the slides' method, growth from a tolerance, and a simulator that fails."""

import logging
import math
import pickle
import tracemalloc
import warnings
from functools import reduce

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from scipy import special, stats

import tbcf
from tbcf import TBCF

UNIT = stats.uniform(-1, 2)
ISHIGAMI = [stats.uniform(-np.pi, 2 * np.pi)] * 3
BOREHOLE = [stats.norm(0.1, 0.0161812), stats.norm(7.71, 1.0056)] + [
    stats.uniform(low, high - low)
    for low, high in [(63070, 115600), (990, 1110), (63.1, 116), (700, 820), (1120, 1680), (9855, 12045)]
]
quick = settings(derandomize=True, deadline=None, max_examples=12, database=None)


def ishigami(X):
    return np.sin(X[:, 0]) * (1 + 0.1 * X[:, 2] ** 4) + 7 * np.sin(X[:, 1]) ** 2


def borehole(X):
    x1, x2, x3, x4, x5, x6, x7, x8 = X.T
    log_ratio = x2 - np.log(x1)
    return 2 * np.pi * x3 * (x4 - x6) / (log_ratio * (1 + 2 * x7 * x3 / (log_ratio * x1**2 * x8) + x3 / x5))


def sine_of_sum(X):
    return np.sin(X.sum(axis=1))


def linear(d):
    return reduce(lambda left, leaf: (left, leaf), range(d))


def draw(laws, n=2000):
    rng = np.random.default_rng(1)
    return np.column_stack([law.rvs(n, random_state=rng) for law in laws])


def error(model, function, laws):
    """The RMS error over the standard deviation, for the worst output."""
    X = draw(laws)
    y = function(X)
    return np.max(np.sqrt(np.mean((model.predict(X) - y) ** 2, axis=0)) / y.std(axis=0))


class Recorder:
    """A simulator that records its batches, and raises once when it has made `fail_after` runs."""

    def __init__(self, function, fail_after=math.inf, failure=OSError):
        self.function, self.fail_after, self.failure, self.batches = function, fail_after, failure, []

    @property
    def points(self):
        return [tuple(x) for batch in self.batches for x in batch]

    def __call__(self, X):
        if len(self.points) >= self.fail_after:
            self.fail_after = math.inf
            raise self.failure
        self.batches.append(X.copy())
        return self.function(X)


# The leaves


@pytest.mark.parametrize(
    ("law", "classical"),
    [
        (UNIT, lambda k, x: special.eval_legendre(k, x) * math.sqrt(2 * k + 1)),
        (stats.norm(), lambda k, x: special.eval_hermitenorm(k, x) / math.sqrt(math.factorial(k))),
        (stats.expon(), lambda k, x: special.eval_laguerre(k, x) * (-1) ** k),
    ],
)
def test_polynomials_are_the_classical_ones(law, classical):
    x = law.ppf(np.linspace(0.01, 0.99, 20))
    values = tbcf.orthonormal_polynomials(tbcf.quantiles(law), tbcf.MASS, 6)(x)
    np.testing.assert_allclose(values, [classical(k, x) for k in range(7)], atol=1e-9)


@pytest.mark.parametrize("law", [stats.beta(2, 5), stats.lognorm(0.2), stats.gumbel_r(3, 2), stats.triang(0.3)])
def test_polynomials_are_orthonormal_for_any_law(law):
    polynomials = tbcf.orthonormal_polynomials(tbcf.quantiles(law), tbcf.MASS, 4)
    x = np.linspace(law.ppf(1e-25), law.isf(1e-25), 200_001)
    values = polynomials(x)
    np.testing.assert_allclose(values * law.pdf(x) @ values.T * (x[1] - x[0]), np.eye(5), atol=1e-5)


@pytest.mark.parametrize("law", [UNIT, stats.norm(), stats.gamma(3)])
def test_leja_points_interpolate_stably_within_reach(law):
    x, points = tbcf.quantiles(law), np.array([law.median()])
    for _ in range(40):
        points = tbcf.add_leja_point(x, points)
    assert np.linalg.norm(tbcf.leaf_space(x, points)[1], 2) < 2
    assert np.abs(stats.norm.ppf(law.cdf(points))).max() < 5.51


def test_a_far_tail_that_scipy_cannot_invert_is_left_out():
    law = stats.invgauss(0.2)
    np.testing.assert_allclose(TBCF(lambda X: X[:, 0], [law]).fit().moments(), law.stats())


def test_kron_dot_is_the_kronecker_product():
    rng = np.random.default_rng(0)
    matrices, Z = [rng.random(shape) for shape in [(2, 3), (4, 2), (3, 5)]], rng.random((30, 7))
    np.testing.assert_allclose(tbcf.kron_dot(matrices, Z), reduce(np.kron, matrices) @ Z)


# The slides' method


def rank_two(X):
    return np.prod(1 + X + X**3, axis=1) + np.prod(2 - X**2, axis=1)


@pytest.mark.parametrize(
    "tree", [((0, (1, 2)), (3, 4)), linear(5), (0, 1, 2, 3, 4), ((4, 0, 2), (3, 1)), [[[3], 1], [0, [2, 4]]]]
)
@pytest.mark.parametrize("given_sizes", [{"rank": 2, "degree": 3}, {"tol": 1e-10}])
def test_a_low_rank_function_is_recovered_on_any_tree(tree, given_sizes):
    laws = [UNIT, stats.norm(), stats.beta(2, 3), UNIT, stats.gamma(4, scale=0.2)]
    assert error(TBCF(rank_two, laws).fit(tree=tree, **given_sizes), rank_two, laws) < 1e-10


@pytest.mark.parametrize(("rank", "runs", "band"), [(1, 88, 2.7e-2), (3, 660, 4.9e-5), (6, 2508, 1.3e-7)])
def test_the_borehole_table(rank, runs, band):
    models = [TBCF(borehole, BOREHOLE, seed=seed).fit(tree=linear(8), rank=rank, degree=10) for seed in range(5)]
    X = draw(BOREHOLE)
    errors = [np.linalg.norm(model.predict(X) - borehole(X)) / np.linalg.norm(borehole(X)) for model in models]
    assert np.median(errors) < band
    assert max(model.n_runs_ for model in models) <= runs
    assert math.isnan(models[0].error_)


def test_the_cost_is_known_beforehand_and_a_level_is_one_batch():
    simulator, tree = Recorder(sine_of_sum), (((0, 1), (2, 3)), ((4, 5), (6, 7)))
    model = TBCF(simulator, [UNIT] * 8).fit(tree=tree, rank=2, degree=9)
    assert [len(batch) for batch in simulator.batches] == [8 * 10 * 2, 4 * 4 * 2, 2 * 4 * 2, 4]
    assert (model.tree_, set(model.ranks_.values()), model.degrees_) == (tree, {2}, [9] * 8)
    with pytest.raises(ValueError, match="212 runs"):
        TBCF(pytest.fail, [UNIT] * 8).fit(tree=tree, rank=2, degree=9, budget=211)


# Moments and Sobol indices


def test_ishigami_has_its_closed_form_statistics():
    model = TBCF(ishigami, ISHIGAMI).fit(tol=1e-10)
    v1, v2, v13 = (1 + 0.1 * np.pi**4 / 5) ** 2 / 2, 49 / 8, 0.08 * np.pi**8 / 225
    np.testing.assert_allclose(model.moments(), (3.5, v1 + v2 + v13), atol=1e-8)
    exact = np.array([[v1, v2, 0], [v1 + v13, v2, v13]]) / (v1 + v2 + v13)
    np.testing.assert_allclose(model.sobol_indices(), exact, atol=1e-9)


@pytest.mark.parametrize("how", [{}, {"tree": ((2, 0, 3), 1), "rank": 3, "degree": 1}])
def test_each_output_has_its_own_statistics_whatever_its_scale(how):
    laws = [stats.norm(2, 0.5), stats.lognorm(0.3), stats.beta(2, 5), stats.expon(1)]
    model = TBCF(lambda X: np.column_stack([1e-9 * X.prod(axis=1), 1e9 * X.sum(axis=1)]), laws).fit(**how)
    mean, variance = np.array([law.stats() for law in laws]).T
    square, of_product = mean**2 + variance, np.prod(mean**2 + variance) - np.prod(mean**2)
    np.testing.assert_allclose(model.moments().mean, [1e-9 * mean.prod(), 1e9 * mean.sum()])
    np.testing.assert_allclose(model.moments().variance, [1e-18 * of_product, 1e18 * variance.sum()])
    first, total = model.sobol_indices()
    np.testing.assert_allclose(first[:, 0], variance / mean**2 * np.prod(mean**2) / of_product)
    np.testing.assert_allclose(total[:, 0], variance / square * square.prod() / of_product)
    np.testing.assert_allclose([first[:, 1], total[:, 1]], [variance / variance.sum()] * 2)


def test_a_high_degree_leaves_the_variance_right_under_unbounded_tails():
    model = TBCF(lambda X: np.sin(3 * X[:, 0]), [stats.norm()]).fit()
    assert model.degrees_[0] > 20
    np.testing.assert_allclose(model.moments(), (0, (1 - np.exp(-18)) / 2), atol=1e-6)


@pytest.mark.parametrize("value", [0.0, 0.1])
def test_a_constant_has_no_variance_to_share(value):
    model = TBCF(lambda X: np.full(len(X), value), [UNIT] * 3).fit()
    np.testing.assert_allclose(model.moments(), (value, 0), atol=1e-15)
    assert not np.any(model.sobol_indices())


# From a tolerance


@pytest.mark.parametrize(("tol", "runs"), [(1e-2, 130), (1e-4, 250), (1e-7, 500)])
def test_the_tolerance_is_met_in_few_runs_and_the_error_is_honest(tol, runs):
    model = TBCF(borehole, BOREHOLE).fit(tol=tol)
    actual = error(model, borehole, BOREHOLE)
    assert model.error_ <= tol and actual < 2 * tol and model.n_runs_ < runs
    assert 0.2 < model.error_ / actual < 5


def test_hidden_pairs_are_found():
    def pairs(X):
        return np.exp(-((X[:, :4] - 0.7 * X[:, 4:]) ** 2)).sum(axis=1)

    model = TBCF(pairs, [UNIT] * 8).fit(tol=1e-5)
    assert [model.ranks_.get((i, i + 4)) for i in range(4)] == [2] * 4
    assert error(model, pairs, [UNIT] * 8) < 2e-5 and model.n_runs_ < 1600


@pytest.mark.parametrize(
    "function",
    [
        lambda X: X.prod(axis=1),  # vanishes on the axes
        lambda X: X[:, 0] * X[:, 5],  # idle inputs lie between the two that count
        lambda X: np.cos(4 * X).sum(axis=1),  # even
        lambda X: special.eval_legendre(9, X[:, 2]) + X[:, 3],  # no terms of low degree
        lambda X: 1e7 + sine_of_sum(X),
    ],
)
def test_symmetry_and_offsets_hide_nothing(function):
    assert error(TBCF(function, [UNIT] * 6).fit(), function, [UNIT] * 6) < 2e-6


@pytest.mark.parametrize("d", [1, 3])
def test_a_curve_costs_no_more_runs_than_a_few_of_its_values(d):
    def curve(X):
        return np.exp(np.outer(X[:, 0], np.linspace(0.1, 2, 50))) + X.sum(axis=1, keepdims=True)

    model = TBCF(curve, [UNIT] * d).fit()
    assert error(model, curve, [UNIT] * d) < 3e-6 and model.n_runs_ < 60 * d
    assert model.predict(np.zeros((7, d))).shape == (7, 50)


def test_hundreds_of_inputs_take_large_batches_and_pickle():
    simulator, laws = Recorder(lambda X: np.sin(X.sum(axis=1) / 10)), [UNIT] * 200
    model = pickle.loads(pickle.dumps(TBCF(simulator, laws).fit(tol=1e-2)))
    assert error(model, simulator.function, laws) < 1e-2
    assert model.n_runs_ < 20 * 200 and len(simulator.batches) < 40
    np.testing.assert_allclose(model.sobol_indices().total, model.sobol_indices().total.mean(), rtol=0.02)


def test_many_weak_even_inputs_take_few_runs():
    def function(X):
        return np.log(1 + X**2 @ (1 / np.arange(1, 41)))

    model = TBCF(function, [UNIT] * 40).fit(tol=1e-3)
    assert error(model, function, [UNIT] * 40) < 2e-3 and model.n_runs_ < 60 * 40


def test_a_function_that_a_whole_branch_lacks_takes_no_search_per_node():
    def griewank(X):
        return np.sum(X**2, axis=1) / 10 - np.prod(np.cos(2 * X / np.sqrt(np.arange(1, 101))), axis=1)

    model = TBCF(griewank, [UNIT] * 100).fit(tol=1e-3)
    assert error(model, griewank, [UNIT] * 100) < 1e-3 and model.n_runs_ < 45 * 100


def test_a_tree_may_be_deeper_than_the_recursion_limit():
    model = TBCF(lambda X: X.prod(axis=1), [stats.uniform(0.99, 0.02)] * 1100).fit(tree=linear(1100), rank=1, degree=1)
    assert pickle.loads(pickle.dumps(model)).moments().mean == pytest.approx(1)
    assert model.tree_[1] == 1099


def test_prediction_takes_constant_extra_memory():
    model, X = TBCF(ishigami, ISHIGAMI).fit(), draw(ISHIGAMI, 300_000)
    tracemalloc.start()
    y = model.predict(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < y.nbytes + 3e6
    np.testing.assert_allclose(y, ishigami(X), atol=1e-4)


def test_progress_is_logged_and_the_seed_alone_decides(caplog):
    with caplog.at_level(logging.INFO, "tbcf"):
        first, again, other = (TBCF(ishigami, ISHIGAMI, seed=seed).fit(tol=1e-3) for seed in (0, 0, 1))
    assert "runs, error" in caplog.text and f"{first.n_runs_} runs" in repr(first)
    np.testing.assert_array_equal(first.runs_[0], again.runs_[0])
    assert not np.array_equal(first.runs_[0][0], other.runs_[0][0])


# When the tolerance is out of reach


def test_a_larger_budget_buys_a_better_model_and_none_is_exceeded():
    errors = []
    for budget in (13, 100, 400):
        simulator = Recorder(borehole)
        with pytest.warns(UserWarning, match=f"budget of {budget}"):
            errors.append(error(TBCF(simulator, BOREHOLE).fit(tol=0, budget=budget), borehole, BOREHOLE))
        assert 0.8 * budget < len(simulator.points) <= budget
    assert np.all(np.less(errors, [0.5, 1e-2, 1e-5]))


@pytest.mark.parametrize(
    ("function", "noise", "most"),
    [
        (sine_of_sum, 1e-4, 1e-2),
        (lambda X: np.sign(X.sum(axis=1) - 0.2), 0, 1.5),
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


def test_a_node_with_many_children_grows_no_further_than_the_budget_pays():
    model = TBCF(lambda X: np.exp(X.mean(axis=1)) + X[:, 0] * X[:, 1], [UNIT] * 22)
    with pytest.warns(UserWarning, match="budget"):
        model.fit(tree=tuple(range(22)), budget=400)
    assert model.n_runs_ > 300 and model.error_ < 0.5


def test_a_function_that_is_mostly_zero_does_not_pass_for_constant():
    with pytest.warns(UserWarning, match="above tol"):
        model = TBCF(lambda X: np.maximum(X.sum(axis=1) - 1.5, 0) ** 3, [UNIT] * 3).fit(budget=1500)
    assert model.moments().variance > 0


@pytest.mark.parametrize("limit", [{"rank": 1}, {"degree": 2}])
def test_rank_or_degree_alone_is_an_upper_limit(limit):
    with pytest.warns(UserWarning, match="limit on rank or degree"):
        model = TBCF(borehole, BOREHOLE).fit(**limit)
    assert max(model.ranks_.values()) <= limit.get("rank", 9) and max(model.degrees_) <= limit.get("degree", 99)


# No run is lost or repeated


@pytest.mark.parametrize("failure", [OSError, KeyboardInterrupt])
@pytest.mark.parametrize("how", [{"tol": 1e-5}, {"tree": linear(8), "rank": 2, "degree": 5}])
def test_a_fit_goes_on_after_a_crash_as_if_there_had_been_none(failure, how):
    simulator = Recorder(borehole, fail_after=60, failure=failure)
    model = TBCF(simulator, BOREHOLE)
    with pytest.raises(failure):
        model.fit(**how)
    np.testing.assert_array_equal(model.runs_[0], simulator.points)
    model.fit(**how)
    np.testing.assert_array_equal(simulator.points, TBCF(borehole, BOREHOLE).fit(**how).runs_[0])


def test_the_finite_rows_of_a_batch_are_kept():
    model = TBCF(lambda X: np.where(np.arange(len(X)) == 3, np.nan, ishigami(X)), ISHIGAMI)
    with pytest.raises(ValueError, match="NaN or inf at 1 of 20"):
        model.fit()
    model.function = simulator = Recorder(ishigami)
    assert model.fit().n_runs_ == 19 + len(simulator.points)
    assert len(simulator.batches[0]) == 1


@pytest.mark.parametrize("failed", [np.nan, None, pd.NA, "diverged", OSError(), [1.0, pd.NA], [1.0], []])
@pytest.mark.parametrize("container", [list, pd.Series])
def test_however_a_point_fails_the_others_are_kept(failed, container):
    model = TBCF(lambda X: container([failed, *(2 * X[1:]).tolist()]), [UNIT] * 2)
    for message in "NaN or inf at 1 of 20", "the function":  # the second fit asks only for the point that failed
        with pytest.raises(ValueError, match=message):
            model.fit()
        np.testing.assert_array_equal(model.runs_[1], 2 * model.runs_[0])
        assert model.n_runs_ == 19


def test_a_refit_that_the_budget_stops_early_is_no_worse():
    model = TBCF(borehole, BOREHOLE).fit(tol=1e-3)
    before = error(model, borehole, BOREHOLE)
    with pytest.warns(UserWarning, match="budget"):
        model.fit(tol=1e-8, budget=model.n_runs_ + 10)
    assert error(model, borehole, BOREHOLE) <= before


def test_a_tighter_tolerance_builds_on_the_runs_made():
    simulator = Recorder(borehole)
    model = TBCF(simulator, BOREHOLE).fit(tol=1e-3).fit(tol=1e-7)
    assert len(set(simulator.points)) == len(simulator.points) == model.n_runs_
    assert model.n_runs_ < 1.4 * TBCF(borehole, BOREHOLE).fit(tol=1e-7).n_runs_


def test_a_refit_finds_its_runs_even_without_a_seed():
    model = TBCF(lambda X: X[:, 0], [UNIT] * 2, seed=None).fit()
    model.function = pytest.fail
    model.fit()


def test_runs_survive_a_csv_file_in_any_order_and_with_repeats(tmp_path):
    inputs = dict(zip("abcdefgh", BOREHOLE, strict=True))
    X, y = TBCF(borehole, inputs).fit(tol=1e-4).runs_
    pd.DataFrame(X, columns=list(inputs)).assign(y=y).to_csv(tmp_path / "runs.csv", float_format="%.15g")
    table = pd.concat([pd.read_csv(tmp_path / "runs.csv")] * 2).iloc[::-1, ::-1]
    assert TBCF(pytest.fail, inputs, runs=(table, table["y"])).fit(tol=1e-4).n_runs_ == len(X)


def test_a_pickle_holds_the_model_and_the_runs_but_not_the_simulator():
    model = TBCF(lambda X: ishigami(X), ISHIGAMI).fit(tol=1e-2)
    loaded, X = pickle.loads(pickle.dumps(model)), draw(ISHIGAMI)
    np.testing.assert_array_equal(loaded.predict(X), model.predict(X))
    with pytest.raises(ValueError, match=r"set model\.function"):
        loaded.fit(tol=1e-8)
    loaded.function = ishigami
    assert loaded.fit(tol=1e-8).error_ < 1e-8 < model.error_


def test_a_simulator_may_overwrite_its_argument_and_squeeze_its_result():
    def careless(X):
        y = np.squeeze(ishigami(X)).tolist()
        X[:] = 0
        return y

    assert error(TBCF(careless, ISHIGAMI).fit(), ishigami, ISHIGAMI) < 2e-6


# Arguments


def test_names_serve_in_trees_and_data_frames():
    model = TBCF(lambda X: X[:, 0] * X[:, 1] - X[:, 2], {"a": (0, 5), "b": (1, 3), "c": UNIT})
    model.fit(tree=(("b", "a"), "c"))
    assert model.predict(pd.DataFrame({"c": [1], "note": ["x"], "b": [2], "a": [3]})) == pytest.approx([5])


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ({"tree": (0, 1)}, r"lacks \[2\]"),
        ({"tree": ((0, 1), (1, 2))}, r"repeats \[1\]"),
        ({"tree": (1, 2, 3)}, "tree holds 3"),
        ({"tree": (0, 1, 2, ())}, r"tree holds \(\)"),
        ({"budget": 7}, "budget=7 is too small"),
        ({"tol": -1}, "tol must"),
        ({"tol": np.nan}, "tol must"),
        ({"rank": 0}, "rank must"),
        ({"degree": 2.5}, "degree must"),
        ({"degree": 101}, "at most 100"),
    ],
)
def test_bad_settings_are_refused_before_any_run(how, message):
    with pytest.raises(ValueError, match=message):
        TBCF(pytest.fail, [UNIT] * 3).fit(**how)


@pytest.mark.parametrize("sizes", [{"rank": 3, "degree": 5}, {}])
def test_a_tree_too_wide_to_hold_is_refused_before_any_run(sizes):
    with pytest.raises(ValueError, match="fewer children"):
        TBCF(pytest.fail, [UNIT] * 30).fit(tree=tuple(range(30)), **sizes)


def test_moments_too_large_to_hold_are_refused():
    model = TBCF(lambda X: X.prod(axis=1), [UNIT] * 40).fit(tree=tuple(range(40)), rank=1, degree=1)
    with pytest.raises(ValueError, match="fewer children"):
        model.moments()


@pytest.mark.parametrize("law", [stats.cauchy(), stats.t(3), stats.pareto(2.5)])
def test_heavy_tails_are_refused(law):
    with pytest.raises(ValueError, match=r"tails of inputs\['load'\]"):
        TBCF(pytest.fail, {"load": law})


@pytest.mark.parametrize(
    "function",
    [np.sum, np.transpose, np.ravel, lambda X: X[:, :, None, None] * [1, 2], lambda X: 1j * X, lambda X: X[1:]],
)
def test_a_wrong_output_is_refused(function):
    with pytest.raises(ValueError, match=r"shape \(n,\) or \(n, m\)"):
        TBCF(function, [UNIT] * 3).fit()


def test_other_mistakes_are_named():
    with pytest.raises(ValueError, match="not fitted"):
        TBCF(ishigami, ISHIGAMI).predict([[0, 0, 0]])
    with pytest.raises(ValueError, match="one row of y per point"):
        TBCF(ishigami, ISHIGAMI, runs=(np.zeros((4, 3)), np.zeros(3)))
    with pytest.raises(ValueError, match="includes 50 earlier runs"):
        TBCF(ishigami, ISHIGAMI, runs=(draw(ISHIGAMI, 50), np.zeros(50))).fit(budget=40)
    with pytest.raises(ValueError, match="too narrow"):
        TBCF(ishigami, [(1e16, 1e16 + 2)])
    with pytest.raises(ValueError, match="seed must"):
        TBCF(ishigami, ISHIGAMI, seed=1.5)
    with pytest.raises(ValueError, match="callable"):
        TBCF(ISHIGAMI, ishigami)


# Properties

powers_of_ten = st.integers(-30, 30).map(lambda k: 10.0**k)


@settings(quick, max_examples=8)
@given(powers_of_ten, st.floats(-1e3, 1e3), powers_of_ten, st.floats(-1e3, 1e3), st.permutations(range(4)))
def test_units_and_order_do_not_matter(x_unit, x_offset, y_unit, y_offset, order):
    def function(X):
        return np.exp(X[:, 0] * X[:, 1]) + X[:, 2] / (3 + X[:, 3])

    def converted(X):
        return y_unit * (y_offset + function(X[:, order] / x_unit - x_offset))

    laws = [stats.uniform(x_unit * (x_offset - 1), 2 * x_unit)] * 4
    model, plain = TBCF(converted, laws).fit(tol=1e-5), TBCF(function, [UNIT] * 4).fit(tol=1e-5)
    assert error(model, converted, laws) < 3e-5
    np.testing.assert_allclose(np.array(model.sobol_indices())[:, order], plain.sobol_indices(), atol=1e-4)


@st.composite
def trees(draw):
    groups = list(draw(st.permutations(range(draw(st.integers(1, 6))))))
    while len(groups) > 1:
        size, at = draw(st.integers(2, 3)), draw(st.integers(0, len(groups) - 2))
        groups[at : at + size] = [tuple(groups[at : at + size])]
    return groups[0]


@quick
@given(trees(), st.integers(1, 3), st.integers(1, 4), st.integers(0, 99))
def test_any_sum_of_products_of_polynomials_is_recovered(tree, rank, degree, seed):
    laws = [UNIT] * sum(character.isdigit() for character in str(tree))
    coefficients = np.random.default_rng(seed).standard_normal((degree + 1, rank, len(laws)))

    def function(X):
        return np.einsum("ndk,krd->nrd", X[..., None] ** np.arange(degree + 1), coefficients).prod(axis=2).sum(axis=1)

    for how in {"tree": tree, "rank": rank, "degree": degree}, {"tree": tree, "tol": 1e-9}, {"tol": 1e-9}:
        assert error(TBCF(function, laws, seed=seed).fit(**how), function, laws) < 1e-8


@quick
@given(st.integers(13, 300), st.integers(0, 99))
def test_no_budget_is_exceeded(budget, seed):
    simulator = Recorder(borehole)
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        model = TBCF(simulator, BOREHOLE, seed=seed).fit(tol=1e-9, budget=budget)
    assert model.n_runs_ == len(set(simulator.points)) == len(simulator.points) <= budget
    assert error(model, borehole, BOREHOLE) < 0.5


PLANE = TBCF(lambda X: X[:, 0] - 2 * X[:, 1], [UNIT] * 2).fit(tree=(0, 1), rank=2, degree=1)
odd_dtypes = st.sampled_from([np.float16, np.int8, np.uint8, np.bool_, np.complex64, np.dtype("U1")])


@settings(quick, max_examples=100)
@given(hnp.arrays(odd_dtypes, hnp.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3)))
def test_any_array_gives_the_right_answer_or_a_clear_error(X):
    try:
        y = PLANE.predict(X)
    except ValueError as refusal:
        assert str(refusal).startswith("X ")
    else:
        np.testing.assert_allclose(y, X.astype(float) @ [1, -2], atol=1e-5)
