"""TBCF on smooth functions: the slides' way, exact statistics, and growth from a tolerance."""

import logging
import math
import pickle
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats
from tensor_cases import BOREHOLE, ISHIGAMI, UNIT, Recorder, borehole, draw, error, ishigami, linear, sine_of_sum

from tbcf import TBCF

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


@pytest.mark.parametrize("counts", [[1, 3, 2, 5], [1, 0, 4, 2]])
def test_moments_under_a_histogram(counts):
    law = stats.rv_histogram((counts, np.arange(5.0)), density=False).freeze()
    np.testing.assert_allclose(TBCF(lambda X: X[:, 0], [law]).fit().moments(), law.stats(), rtol=1e-4)


def test_scipys_newer_laws():
    laws = [stats.Normal(mu=1, sigma=2), stats.truncate(stats.Normal(), -1, 1)]
    assert TBCF(lambda X: X.sum(axis=1), laws).fit().moments().mean == pytest.approx(1)


# Skewed inputs, and outputs over decades


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("sigma", [0.3, 0.5, 1])
def test_a_power_law_of_lognormals_takes_few_runs(sigma):
    powers = np.array([1.3, -0.7, 0.6, -1.4])
    model = TBCF(lambda X: np.prod(X**powers, axis=1), [stats.lognorm(sigma)] * 4).fit(tol=1e-3, budget=200)
    log_variance = sigma**2 * powers @ powers
    assert model.moments().mean == pytest.approx(np.exp(log_variance / 2), rel=1e-3)
    assert model.moments().variance == pytest.approx(np.exp(log_variance) * np.expm1(log_variance), rel=1e-2)


@pytest.mark.parametrize("law", [stats.lognorm(0.8, loc=-3), stats.loguniform(1e-2, 1e2), stats.expon(0.2)])
def test_a_skewed_input_serves_a_root_and_a_polynomial_alike(law):
    def function(X):
        return np.sqrt(X[:, 0] - min(law.support()[0], 0)) * X[:, 1] ** 2

    model = TBCF(function, [law] * 2).fit(tol=1e-5, budget=100)
    assert error(model, function, [law] * 2) < 3e-5
    assert model.degrees_[0] < 15 and model.degrees_[1] <= 4


# Discrete inputs


@pytest.mark.parametrize("how", [{"tol": 1e-9}, {"tree": ((0, 1), (2, 3)), "rank": 3, "degree": 8}])
def test_discrete_inputs_are_run_at_their_values_and_have_exact_moments(how):
    sizes = stats.rv_discrete(values=([0.5, 1.25, 4], [0.2, 0.79, 0.01]))
    laws = [stats.randint(2, 6), sizes, stats.randint(7, 8), (0, 1)]
    model = TBCF(lambda X: (X[:, 0] % 2) * X[:, 3] + X[:, 2] / X[:, 1], laws).fit(**how)
    assert [set(column) for column in model.runs_[0].T[:3]] == [{2, 3, 4, 5}, {0.5, 1.25, 4}, {7}]
    mean, square = (sizes.pk @ (7 / sizes.xk) ** power for power in (1, 2))
    np.testing.assert_allclose(model.moments(), (1 / 4 + mean, 5 / 48 + square - mean**2))


def test_a_count_with_no_upper_end():
    model = TBCF(lambda X: 0.9 ** X[:, 0] * X[:, 1], [stats.poisson(4), (0, 2)]).fit()
    assert model.moments().mean == pytest.approx(np.exp(-0.4), abs=1e-6)
    assert not (model.runs_[0][:, 0] % 1).any()


# From a tolerance


@pytest.mark.parametrize(("tol", "runs"), [(1e-2, 140), (1e-4, 250), (1e-7, 500)])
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


def test_many_inputs_take_large_batches_and_pickle():
    simulator, laws = Recorder(lambda X: np.sin(X.sum(axis=1) / 10)), [UNIT] * 120
    model = pickle.loads(pickle.dumps(TBCF(simulator, laws).fit(tol=1e-2)))
    assert error(model, simulator.function, laws) < 1e-2
    assert model.n_runs_ < 20 * 120 and len(simulator.batches) < 40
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
    model = TBCF(lambda X: X.prod(axis=1), [(0.99, 1.01)] * 1010).fit(tree=linear(1010), rank=1, degree=1)
    assert pickle.loads(pickle.dumps(model)).predict(np.ones((1, 1010))) == pytest.approx([1])
    assert model.tree_[1] == 1009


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


# Properties

quick = settings(derandomize=True, deadline=None, max_examples=6, database=None)
powers_of_ten = st.integers(-30, 30).map(lambda k: 10.0**k)


@quick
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
