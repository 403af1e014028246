"""GP as users meet it."""

import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats

from meacd import sample
from nested_gp import GP
from uq_surrogates.core.repeats import average
from uq_surrogates.models.kriging import optimiser
from uq_surrogates.models.kriging.regression import Kriging


def kriging(X, Y, start=None):
    return Kriging(average(X, Y)[0], seed=0, start=start)


def points(n, d=2, seed=0):
    return stats.qmc.LatinHypercube(d, rng=seed).random(n)


def wave(X):
    return np.sin(4 * X[:, 0]) + X[:, 1] ** 2


def error(predicted, y):
    return np.sqrt(np.mean(np.mean((predicted - y) ** 2, axis=0) / y.var(axis=0)))


def coverage(posterior, y):
    return np.mean(np.abs(posterior.mean - y) <= 1.96 * posterior.std)


def groups(tree):
    return (
        [{tree}]
        if isinstance(tree, int)
        else [set.union(*(groups(side)[0] for side in tree)), *groups(tree[0]), *groups(tree[1])]
    )


TEST = points(500, seed=99)

# Accuracy, with no settings

CASES = {
    "wave": (wave, 2, 40, 1e-5),
    "kink": (lambda X: np.abs(X[:, 0] - 0.4) + X[:, 1], 2, 60, 0.01),
    "step in a sum": (lambda X: (X[:, 0] > 0.3) + np.sin(4 * X[:, 1]) + X[:, 2], 3, 100, 0.1),
    "power law": (lambda X: (1 + X[:, 0]) ** 3 / (0.1 + X[:, 1]) ** 2, 2, 30, 1e-3),
    "plateau": (lambda X: np.maximum(wave(X) - 0.5, 0), 2, 60, 0.15),
    "ripples": (lambda X: np.sin(30 * X[:, 0]) * np.sin(25 * X[:, 1]), 2, 400, 0.1),
    "faint ripples on a trend": (lambda X: X[:, 0] + 0.05 * np.sin(90 * X[:, 0]), 1, 80, 1e-3),
    "ripples in a sum": (lambda X: np.sum(30 * X**2 - 5 * np.cos(60 * X), axis=1), 2, 120, 1e-2),
    "an oblique wave": (lambda X: np.sin(X @ [3, -2, 1, 2.5, 2]), 5, 60, 1e-2),
    "an effect with no trend": (lambda X: X[:, 1:].sum(axis=1) + np.cos(4 * np.pi * X[:, 0]), 8, 70, 1e-3),
}


@pytest.mark.parametrize(("function", "d", "n", "bound"), CASES.values(), ids=CASES)
def test_a_gp_needs_no_settings(function, d, n, bound):
    X = points(n, d)
    X_test = points(500, d, seed=99)
    posterior = GP().fit(X, function(X)).posterior(X_test)
    assert error(posterior.mean, function(X_test)) < bound
    assert coverage(posterior, function(X_test)) > 0.85


@pytest.mark.parametrize("seed", range(6))
def test_a_narrow_peak_is_found_on_every_design(seed):
    def peak(x):
        return 0.1 * np.sin(30 * x) - x + np.exp(-((50 * (x - 0.65)) ** 2))

    x = points(100, 1, seed)[:, 0]
    assert error(GP().fit(x, peak(x)).predict(TEST[:, 0]), peak(TEST[:, 0])) < 0.01


def test_the_tree_shows_hidden_pairs_and_uses_them():
    pairs = [0, 4], [1, 3], [2, 5]

    def function(X):
        return sum(np.exp(-2 * (X[:, i] - 0.8 * X[:, j]) ** 2) for i, j in pairs)

    X = points(90, 6)
    gp = GP().fit(X, function(X))
    assert all(set(pair) in groups(gp.tree_) for pair in pairs)
    assert error(gp.predict(points(500, 6, 99)), function(points(500, 6, 99))) < 5e-3


def test_idle_inputs_leave_the_tree_and_faint_ones_stay():
    def function(X):
        return np.sin(5 * X[:, :1]) + np.exp(X[:, 1:2]) + 1e-3 * X[:, 2:3]

    X = points(100, 6)
    emulator = kriging(X, function(X))
    X_test = points(200, 6, 99)
    assert error(emulator.mean(X_test), function(X_test)) < 1e-5
    steps = [emulator.mean(X_test + 0.01 * axis) - emulator.mean(X_test) for axis in np.eye(6)]
    assert_allclose(steps[2], 1e-5, rtol=0.01)
    assert_array_equal(steps[3:], 0)


def test_an_oblique_kink_takes_a_ridge_and_still_gives_a_tree():
    X = points(80, 3)
    gp = GP().fit(X, np.abs(X[:, 0] - X[:, 2]))
    assert "ridge" in repr(gp)
    assert {0, 2} in groups(gp.tree_)
    assert GP().fit(X[:, 0], X[:, 0]).tree_ == 0
    assert not hasattr(GP(), "tree_")


@pytest.mark.parametrize(
    ("law", "function"),
    [(stats.cauchy(), np.arctan), (stats.cauchy(), np.positive), (stats.loguniform(1e-8, 1), lambda x: np.log(x) ** 2)],
)
def test_heavy_tailed_inputs_are_resolved(law, function):
    U = np.vstack([points(60), TEST])
    X = np.column_stack([law.ppf(U[:, 0]), U[:, 1]])
    y = function(X[:, 0]) + X[:, 1] ** 2
    emulator = kriging(X[:60], y[:60, None])
    assert error(emulator.mean(X[60:])[:, 0], y[60:]) < 0.01


def test_random_problems_beat_a_plane_and_error_tells_the_truth():
    shapes = [np.square, np.exp, np.tanh, np.abs, np.sign, lambda t: np.sin(2 * t)]
    ratios = []
    covered = []
    for seed in range(16):
        rng = np.random.default_rng(seed)
        d = rng.choice([2, 3, 5])
        n = d * rng.integers(8, 20)
        X = 2 * np.vstack([points(n, d, seed), points(500, d, 99)]) - 1
        y = sum(shapes[k](X[:, rng.integers(d, size=2)] @ rng.uniform(0.4, 1, 2)) for k in rng.integers(6, size=2))
        y = y + rng.choice([0, 0.05]) * rng.normal(size=len(y))
        gp = GP([(-1, 1)] * d).fit(X[:n], y[:n])
        A = np.column_stack([X, np.ones(len(X))])
        actual = error(gp.predict(X[n:]), y[n:])
        assert actual < 1.1 * error(A[n:] @ np.linalg.lstsq(A[:n], y[:n], rcond=None)[0], y[n:])
        ratios.append((actual + 1e-3) / (gp.error_ + 1e-3))
        covered.append(coverage(gp.posterior(X[n:]), y[n:]))
    assert np.mean(np.abs(np.log(ratios)) < np.log(3)) > 0.85
    assert np.mean(covered) > 0.92


def test_a_noisy_plane_is_not_fitted_as_wiggles():
    ratios = []
    for seed in range(4):
        rng = np.random.default_rng(seed)
        A = np.column_stack([rng.random((560, 10)), np.ones(560)])
        y = A @ rng.normal(size=11) + 0.3 * rng.normal(size=560)
        plane = A[60:] @ np.linalg.lstsq(A[:60], y[:60], rcond=None)[0]
        ratios.append(error(GP().fit(A[:60, :10], y[:60]).predict(A[60:, :10]), y[60:]) / error(plane, y[60:]))
    assert np.mean(ratios) < 1.1


@pytest.mark.parametrize("seed", [0, 3])
def test_one_extreme_run_sets_off_no_wild_swings(seed):
    X = np.random.default_rng(seed).random((580, 3))
    y = np.sin(3 * X[:80, 0]) + X[:80, 1] * X[:80, 2]
    y[0] = 20
    assert np.abs(GP().fit(X[:80], y).predict(X[80:])).max() < 60


def test_error_bars_hold_five_standard_deviations_out():
    def power_law(X):
        return (10 + X[:, 0]) / (8 + X[:, 1]) ** 2 * np.sqrt(9 + X[:, 2])

    far = np.random.default_rng(0).normal(size=(300, 3))
    far *= 5 / np.linalg.norm(far, axis=1, keepdims=True)
    designs = [stats.norm.ppf(points(18, 3, seed)) for seed in range(4)]
    assert np.mean([coverage(GP().fit(X, power_law(X)).posterior(far), power_law(far)) for X in designs]) > 0.9


def test_error_is_taken_under_the_laws_and_falls_with_suggested_runs():
    X = points(15) * [0.5, 1]
    gp = GP([(0, 1), (0, 1)]).fit(X, wave(X))
    before = gp.error_
    assert before > 5 * GP().fit(X, wave(X)).error_
    X = np.vstack([X, gp.suggest(10)])
    assert gp.fit(X, wave(X)).error_ < before / 5


def test_error_bars_are_wider_where_the_code_is_rough():
    x = np.linspace(0, 1, 41)
    std = GP().fit(x, np.abs(x - 0.31)).posterior([0.3125, 0.8125]).std
    assert std[0] > 3 * std[1]


def test_bends_do_not_explain_away_a_handful_of_runs():
    designs = [points(8, seed=seed) for seed in range(6)]
    assert np.mean([coverage(GP().fit(X, wave(X)).posterior(TEST), wave(TEST)) for X in designs]) > 0.9


@pytest.mark.parametrize("levels", [(3, 3), (4, 4), (6, 6), (4, 15)])
def test_error_bars_hold_between_the_levels_of_a_grid(levels):
    X = np.dstack(np.meshgrid(*(np.linspace(0, 1, k) for k in levels))).reshape(-1, 2)
    gp = GP().fit(X, wave(X))
    assert coverage(gp.posterior(TEST), wave(TEST)) > 0.9
    on_levels = np.column_stack([X[:, 0], X[::-1, 1]])
    assert gp.posterior(on_levels).std.max() < gp.posterior(TEST).std.max() / 5


@pytest.mark.parametrize(("offset", "unit"), [(0, 1), (1e6, 1), (-0.5e-6, 1e-6)])
def test_an_input_that_never_varied_leaves_doubt_in_any_units(offset, unit):
    X = points(14) * [1, 0] + [0, 0.5]
    gp = GP().fit(X * [1, unit] + [0, offset], wave(X))
    assert coverage(gp.posterior(TEST * [1, unit] + [0, offset]), wave(TEST)) > 0.9
    assert gp.posterior([[0.5, 0.5 * unit + offset]]).std < 1e-3


def test_equal_runs_give_their_value_exactly_but_no_certainty():
    with pytest.warns(UserWarning, match="same value"):
        gp = GP().fit(points(10), np.full(10, 0.1))
    assert_array_equal(gp.predict(TEST), 0.1)
    assert 0.01 < np.median(gp.posterior(TEST).std) < 0.1
    assert gp.error_ == 1


# Tables with a history


def test_noise_is_found_from_replicates():
    X = np.tile(points(30), (3, 1))
    y = wave(X) + np.random.default_rng(1).normal(0, 0.1, len(X))
    mean, std = GP().fit(X, y).posterior(TEST)
    assert np.std(mean - wave(TEST)) < 0.06
    assert 0.08 < np.median(std) < 0.2


def test_replicates_count_by_their_number():
    x = np.repeat(np.linspace(0, 1, 8), 50)
    mean, std = GP().fit(x, np.tile(np.arange(50) < 5, 8)).posterior([0.5])
    assert mean == pytest.approx(0.1)
    assert 0.3 < std < 0.6

    x = np.r_[np.linspace(0, 1, 9), np.full(400, 0.5)]  # one point is known twenty times better than the others
    y = np.random.default_rng(0).normal(size=len(x)) + 3 * x
    assert GP().fit(x, y).predict([0.5]) == pytest.approx(y[x == 0.5].mean(), abs=0.02)


def test_rounded_copies_change_nothing():
    X = points(40)
    y = wave(X) + np.random.default_rng(0).normal(0, 0.1, 40)
    assert_allclose(GP().fit(np.r_[X, X.round(6)], np.r_[y, y]).predict(TEST), GP().fit(X, y).predict(TEST), atol=1e-4)


def test_rounded_outputs_are_smoothed():
    X = points(60)
    assert np.std(GP().fit(X, wave(X).round(2)).predict(TEST) - wave(TEST)) < 0.005


@pytest.mark.parametrize("noise", [0, 1e-5])
def test_an_optimisers_runs_do_no_harm(noise):
    def bowl(X):
        return np.exp((X[:, 1] - 0.4) ** 2 - np.sin(2 * X[:, 0]) + X[:, 0] * X[:, 1] / 2)

    trail = []
    options = {"xatol": 1e-8, "fatol": 1e-14}
    optimize.minimize(
        lambda p: trail.append(p.copy()) or bowl(p[None])[0], [0.4, 0.5], method="Nelder-Mead", options=options
    )
    X = np.vstack([points(30), trail])
    y = bowl(X) + noise * np.random.default_rng(0).normal(size=len(X))
    posterior = GP().fit(X, y).posterior(TEST)
    assert error(posterior.mean, bowl(TEST)) < 3 * error(GP().fit(X[:30], y[:30]).predict(TEST), bowl(TEST))
    assert coverage(posterior, bowl(TEST)) > 0.85


# Several outputs


def test_each_column_of_a_vector_has_its_own_process():
    X = points(30)
    both = GP().fit(X, np.column_stack([wave(X), 1e6 * np.abs(X[:, 1] - 0.5)]))
    assert_allclose(both.predict(TEST)[:, 0], GP().fit(X, wave(X)).predict(TEST), atol=1e-6)


def test_unlike_columns_in_a_wide_table_are_learnt_and_spoil_no_other():
    def wide(X):
        like = np.outer(X[:, 0], 1 + np.arange(37) / 100) + X[:, [1]] ** 2
        return np.column_stack([like, 1e-9 * np.sin(4 * X[:, 3]) * X[:, 2], np.sin(1e6 * X[:, 0]), np.full(len(X), 7)])

    X = points(60, 4)
    X_test = points(300, 4, 99)
    mean, std = GP().fit(X, wide(X)).posterior(X_test)
    assert error(mean[:, :37], wide(X_test)[:, :37]) < 1e-4
    assert error(mean[:, 37], wide(X_test)[:, 37]) < 1e-2
    assert_array_equal(mean[:, 39], 7)
    assert std[:, 39].max() == 0


@pytest.mark.parametrize("m", [4, 40])
def test_the_errors_of_like_columns_add_up(m):
    X = points(15)
    emulator = GP().fit(X, np.outer(np.sin(7 * X.prod(axis=1)), np.resize([1, 2], m)))._emulator
    errors = emulator.errors(TEST)
    std = emulator.belief(TEST).rms()
    assert_allclose(np.linalg.norm(errors, axis=2), std)
    assert_allclose(np.linalg.norm(errors.sum(axis=1), axis=1), std.sum(axis=1), rtol=1e-3)


def test_a_refit_from_an_earlier_one_is_cheap_and_as_good(monkeypatch):
    X = points(44, 3)
    Y = np.exp(X[:, :1] * X[:, 1:2]) + np.sin(3 * X[:, 2:])
    earlier = kriging(X[:40], Y[:40])
    calls = []
    likelihood = optimiser.restricted_likelihood
    monkeypatch.setattr(optimiser, "restricted_likelihood", lambda *args: calls.append(1) or likelihood(*args))
    warm = kriging(X, Y, start=earlier)
    n_warm = len(calls)
    cold = kriging(X, Y)
    assert len(calls) - n_warm > 3 * n_warm
    assert warm.left_out.std() < 2 * cold.left_out.std()


def test_a_refit_drops_the_outputs_bend_once_runs_are_averaged():
    x = points(30)
    y = CASES["power law"][0](x)[:, None]
    earlier = kriging(x, y)
    assert earlier.parts[0].fit.process.model.y_bend > 1
    later = kriging(np.vstack([x, x]), np.vstack([y - 1, y + 1]), start=earlier)
    assert later.parts[0].fit.process.model.y_bend == 0


# Data as users hold them


def test_lists_integers_repeats_and_dataframes_give_the_same_fit():
    X = np.array([[i, j] for i in range(6) for j in range(5)])
    y = wave(X / 5)
    clean = GP().fit(X.astype(float), y).predict(4 * TEST)
    assert_array_equal(GP().fit(X.tolist() * 2, y.tolist() * 2).predict(4 * TEST), clean)
    table = GP().fit(pd.DataFrame({"p": X[:, 0], "q": X[:, 1], "fixed": 7}), pd.Series(y))
    shuffled = pd.DataFrame({"fixed": 7, "q": 4 * TEST[:, 1], "p": 4 * TEST[:, 0]})
    assert_allclose(table.predict(shuffled), clean, atol=1e-6)
    assert table.tree_[1] == 2
    assert table.posterior(shuffled.assign(fixed=14)).std.min() > 0.1  # nothing is known of other values


@pytest.mark.parametrize(("x_unit", "y_unit"), [(1e-80, -1e80), (-1e80, 1e-80), (3, 1)])
def test_units_and_order_do_not_matter(x_unit, y_unit):
    X = points(20)
    expected = GP().fit(X, wave(X)).posterior(TEST)
    order = np.random.default_rng(0).permutation(20)
    gp = GP().fit(((X + 5) * [x_unit, 3])[order, ::-1], (wave(X)[order] - 100) * y_unit)
    mean, std = gp.posterior(((TEST + 5) * [x_unit, 3])[:, ::-1])
    assert_allclose(mean / y_unit + 100, expected.mean, atol=1e-4)
    assert_allclose(std / abs(y_unit), expected.std, rtol=0.05, atol=1e-5)


def test_a_pickle_predicts_the_same_and_no_points_give_no_rows():
    gp = GP().fit(points(20), wave(points(20)))
    assert_array_equal(pickle.loads(pickle.dumps(gp)).posterior(TEST), gp.posterior(TEST))
    assert gp.posterior(np.empty((0, 2))).std.shape == (0,)


def test_too_many_runs_are_refused():
    with pytest.raises(ValueError, match="at most 2000"):
        GP().fit(points(2100, 3), np.arange(2100))


@pytest.mark.filterwarnings("ignore:.*runs gave the same value")
@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.data(), st.integers(3, 14), st.sampled_from([(), (2,), (3,)]), st.sampled_from([(), (2,), (20,)]))
def test_any_odd_array_gives_an_answer_or_a_value_error(data, n, x_shape, y_shape):
    numbers = st.sampled_from([0, 1, -1, 0.1, 1 + 1e-15, 1e-30, 1e30, 2, 3])
    X = data.draw(arrays(float, (n, *x_shape), elements=numbers, fill=st.nothing()))
    y = data.draw(arrays(float, (n, *y_shape), elements=numbers))
    try:
        gp = GP().fit(X, y)
    except ValueError as refusal:
        assert str(refusal).startswith("X has")
    else:
        mean, std = gp.posterior(X)
        assert mean.shape == std.shape == y.shape
        assert np.isfinite([mean, std]).all()
        assert np.isfinite(gp.error_)
        assert np.all(np.abs(mean - y) <= 10 * std + 1e-3 * np.abs(y).max())


def test_a_weak_input_with_no_trend_is_not_taken_for_noise():
    def product(X):
        return np.prod((1 + 0.6 * X[:, 1:]) ** np.linspace(-1, 1, 9), axis=1) * (1 + 0.05 * (X[:, 0] - 0.5) ** 2)

    X, X_new = sample(150, [(0, 1)] * 10, seed=3), points(200, 10)
    assert error(GP().fit(X, product(X)).predict(X_new), product(X_new)) < 1e-3


@pytest.mark.parametrize("sign", [1, -1])
def test_a_rate_over_many_decades_is_resolved_on_any_base_line(sign):
    def rate(X):
        return 5 + sign * (1 + X[:, :1]) * np.exp(10 - 20 / (1 + 2 * X[:, 1:]))

    for seed in range(3):
        X = points(40, seed=seed)
        assert error(kriging(X, rate(X)).mean(TEST), rate(TEST)) < 1e-3


def test_a_bend_does_not_magnify_the_overshoot_beside_a_jump():
    def ignition(X):
        heat = X[:, :1] + X[:, 1:2] ** 2
        return np.where(heat > 1.2, 1700 + 400 * X[:, 2:], 900 + np.exp(4 * heat))

    X_test = points(2000, 3, 99)
    designs = [points(30, 3, seed) for seed in range(8)]
    fits = [kriging(X, ignition(X)) for X in designs]
    assert max(fit.parts[0].fit.process.model.y_bend for fit in fits) > 3
    assert max(fit.mean(X_test).max() for fit in fits) < 3500


def test_with_noise_and_a_bend_the_prediction_is_the_mean_of_a_new_run():
    X = points(400)
    y = np.exp(4 * X[:, :1] + 0.6 * np.random.default_rng(0).normal(size=(400, 1)))
    fit = kriging(X, y)
    assert fit.parts[0].fit.process.model.y_bend > 1
    assert fit.mean(TEST).mean() == pytest.approx(
        np.exp(4 * TEST[:, 0] + 0.18).mean(), rel=0.08
    )  # the median: 16% less


@pytest.mark.parametrize("seed", [1, 2, 8, 9, 14, 22])
def test_the_search_ends_at_the_same_optimum_in_any_units(seed):
    X = points(20, seed=seed)
    losses = [kriging(X, unit * wave(X)[:, None]).parts[0].fit.choice.estimate.loss for unit in (1, -1, 1e3)]
    assert np.ptp(losses) < 3  # the plateau of long lengths lies 10 higher


def test_a_peak_whose_logarithm_is_simple_is_fitted_through_it():
    def peak(X):
        return np.exp(-4 * ((X - 0.4) ** 2).sum(axis=1))

    X, X_new = sample(140, [(0, 1)] * 4, seed=140), points(200, 4)
    assert error(kriging(X, peak(X)[:, None]).mean(X_new)[:, 0], peak(X_new)) < 1e-3
