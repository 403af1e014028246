"""A tour of nested_gp: one process, then networks, designs, and what happens when things go wrong."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.spatial.distance import pdist
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

import nested_gp
from nested_gp import GP, Code, NestedGP, Process, gaussian, matern52

quick = settings(max_examples=10, derandomize=True, deadline=None, database=None)

TIMES = np.linspace(0, 1, 200)
INPUTS = {"a": (0, 1), "b": (0, 1)}
CODES = [
    Code("source", lambda a, b: np.sin(3 * a) + b**2, ("a", "b"), cost=2.0),
    Code("branch", lambda source: np.cos(3 * source), ("source",)),
    Code("join", lambda source, branch: source * branch + np.exp(-source), ("source", "branch")),
]


def points(n, d=2, seed=0):
    return np.random.default_rng(seed).random((n, d))


def wave(X):
    return np.sin(4 * X[:, 0]) + X[:, 1] ** 2


def run(codes, X, names=INPUTS):
    values = dict(zip(names, X.T, strict=True))
    for code in codes:
        values[code.name] = code.function(*(values[name] for name in code.inputs))
    return values


def error(predicted, y):
    return np.sqrt(np.mean((predicted - y) ** 2)) / y.std()


def coverage(posterior, y):
    return np.mean(np.abs(posterior.mean - y) <= 1.96 * posterior.std)


def without_functions(codes):
    return [code._replace(function=None) for code in codes]


TEST = points(500, seed=99)
TRUTH = run(CODES, TEST)["join"]


@pytest.fixture(scope="module")
def fitted():
    model = NestedGP(INPUTS, CODES)
    return model.fit(model.sample(14))


@pytest.fixture
def model(fitted):
    return copy.deepcopy(fitted)


# One Gaussian process


@pytest.mark.parametrize(("kernel", "nu"), [(gaussian, np.inf), (matern52, 2.5)])
def test_a_process_is_scikit_learns_with_an_unknown_mean(kernel, nu):
    x, lengths, noise = points(25), np.array([0.3, 0.6]), 1e-3
    y = wave(x) / 5 + 0.4
    process = Process(x, y[:, None], kernel, np.r_[np.log(lengths), 0, 0, np.log(noise), 0])
    flat_prior = kernels.ConstantKernel(1e6)
    oracle = GaussianProcessRegressor(flat_prior + kernels.Matern(lengths, nu=nu), alpha=noise, optimizer=None)
    expected_mean, expected_std = oracle.fit(x, y).predict(TEST, return_std=True)
    mean, std, _ = process.predict(TEST, with_std=True, with_jacobian=False)
    assert_allclose(mean[:, 0], expected_mean, atol=1e-5)
    assert_allclose(std[:, 0] / process.sigma, np.sqrt(expected_std**2 + noise), rtol=1e-4)


def test_two_runs_have_a_closed_form():
    process = Process(np.array([[0.0], [1.0]]), np.array([[0.0], [1.0]]), gaussian, np.array([0, 0, -40, 0.0]))
    mean, std, _ = process.predict(np.array([[0.5]]), with_std=True, with_jacobian=False)
    rho, k = np.exp(-1 / 2), np.exp(-1 / 8)
    assert mean.item() == pytest.approx(0.5)
    assert std.item() ** 2 == pytest.approx((1.5 + rho / 2 - 2 * k) / (2 * (1 - rho)), rel=1e-5)


@pytest.mark.parametrize("kernel", [gaussian, matern52])
@pytest.mark.parametrize("columns", [1, 3])
@pytest.mark.parametrize("bends", [0, 1])
def test_the_likelihoods_gradient_matches_finite_differences(kernel, columns, bends):
    x, y = points(20), points(20, columns, seed=1)
    theta = np.array([-1.0, -0.5, 0.7 * bends, -1.2 * bends, -3.0, 0.8 * bends])

    def loss(theta):
        return nested_gp.restricted_likelihood(x, y, kernel, theta)[0]

    _, gradient, hessian = nested_gp.restricted_likelihood(x, y, kernel, theta)
    assert_allclose(gradient, [(loss(theta + h) - loss(theta - h)) / 2e-5 for h in 1e-5 * np.eye(6)], atol=1e-5)
    assert np.linalg.eigvalsh(hessian).min() > 0


@pytest.mark.parametrize("kernel", [gaussian, matern52])
def test_the_jacobian_matches_finite_differences_beyond_the_runs_too(kernel):
    process = Process(points(20), points(20, 3, seed=1), kernel, np.array([-1.0, -0.5, 1.5, -2.0, -3.0, 0.8]))
    x = 2 * points(30, seed=2) - 0.5
    jacobian = process.predict(x, with_std=False, with_jacobian=True)[2]
    steps = [
        process.predict(x + h, False, False)[0] - process.predict(x - h, False, False)[0] for h in 1e-6 * np.eye(2)
    ]
    assert_allclose(jacobian, np.dstack(steps) / 2e-6, atol=1e-5)


@pytest.mark.parametrize("a", [-6, 0, 0.3, 6])
def test_unbend_undoes_bend(a):
    u = np.linspace(0, 1, 11)
    assert_allclose(nested_gp.unbend(nested_gp.bend(u, a)[0], a)[0], u, atol=1e-12)


@pytest.mark.parametrize(
    ("function", "n", "bound"),
    [
        (wave, 40, 1e-3),
        (lambda X: np.abs(X[:, 0] - 0.4) + X[:, 1], 60, 0.03),  # a kink
        (lambda X: (1 + X[:, 0]) ** 3 / (0.1 + X[:, 1]) ** 2, 30, 1e-3),  # a power law, which the bends straighten
        (lambda X: np.maximum(wave(X) - 0.5, 0), 60, 0.15),  # a plateau
        (lambda X: np.sin(30 * X[:, 0]) * np.sin(25 * X[:, 1]), 400, 0.1),  # ripples that few runs take for noise
    ],
)
def test_a_gp_needs_no_settings(function, n, bound):
    X = points(n)
    posterior = GP().fit(X, function(X)).posterior(TEST)
    assert error(posterior.mean, function(TEST)) < bound
    assert coverage(posterior, function(TEST)) > 0.85


def test_bends_do_not_explain_away_a_handful_of_runs():
    designs = [points(8, seed=seed) for seed in range(4)]
    fits = [GP().fit(X, run(CODES, X)["source"]) for X in designs]
    assert np.mean([coverage(gp.posterior(TEST), run(CODES, TEST)["source"]) for gp in fits]) > 0.9


def test_noise_is_found_from_repeated_runs():
    X = np.tile(points(30), (3, 1))
    y = wave(X) + np.random.default_rng(1).normal(0, 0.1, len(X))
    mean, std = GP().fit(X, y).posterior(TEST)
    assert np.std(mean - wave(TEST)) < 0.06
    assert 0.08 < np.median(std) < 0.16


def test_rounded_outputs_are_smoothed():
    X = points(60)
    assert np.std(GP().fit(X, wave(X).round(2)).predict(TEST) - wave(TEST)) < 0.005


def test_data_may_come_as_users_hold_them():
    X = np.array([[i, j] for i in range(6) for j in range(5)])
    y = wave(X / 5)
    clean = GP().fit(X.astype(float), y).predict(4 * TEST)
    assert_array_equal(GP().fit(X.tolist() * 2, y.tolist() * 2).predict(4 * TEST), clean)
    table = GP().fit(pd.DataFrame({"p": X[:, 0], "q": X[:, 1], "fixed": 7}), pd.Series(y))
    shuffled = pd.DataFrame({"fixed": 7, "q": 4 * TEST[:, 1], "p": 4 * TEST[:, 0]})
    assert_allclose(table.predict(shuffled), clean, atol=1e-4)
    assert table.posterior(shuffled.assign(fixed=14)).std.min() > 0.1  # nothing is known of other values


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


def test_a_constant_is_reproduced_and_no_points_give_no_rows():
    gp = GP().fit(points(10), np.full(10, 0.1))
    assert_array_equal(gp.predict(TEST), 0.1)
    assert gp.posterior(np.empty((0, 2))).std.shape == (0,)


def test_each_column_of_a_vector_has_its_own_process():
    X = points(30)
    both = GP().fit(X, np.column_stack([wave(X), 1e6 * np.abs(X[:, 1] - 0.5)]))
    assert_allclose(both.predict(TEST)[:, 0], GP().fit(X, wave(X)).predict(TEST), atol=1e-9)


@quick
@given(st.integers(-100, 100), st.integers(-100, 100), st.sampled_from([-1, 1]), st.randoms())
def test_units_and_order_do_not_matter(x_power, y_power, sign, random):
    X, order = points(20), random.sample(range(20), 20)
    expected = GP().fit(X, wave(X)).posterior(TEST)
    x_unit, y_unit = sign * np.array([10.0**x_power, 3]), sign * 10.0**y_power
    gp = GP().fit(((X + 5) * x_unit)[order, ::-1], (wave(X)[order] - 100) * y_unit)
    mean, std = gp.posterior(((TEST + 5) * x_unit)[:, ::-1])
    assert_allclose(mean / y_unit + 100, expected.mean, atol=1e-4)
    assert_allclose(std / abs(y_unit), expected.std, rtol=0.05, atol=1e-5)


@quick
@given(arrays.arrays(int, 4, elements=st.integers(-9, 9)))
def test_planes_and_saddles_are_recovered(c):
    def function(X):
        return c[0] + X @ c[1:3] + c[3] * X.prod(axis=1)

    X = points(25)
    assert_allclose(GP().fit(X, function(X)).predict(TEST), function(TEST), atol=2e-3)


@settings(quick, max_examples=60)
@given(
    st.data(), st.integers(0, 7), st.sampled_from([(), (1,), (2,), (0,), (2, 2)]), st.sampled_from([(), (2,), (20,)])
)
def test_any_odd_array_gives_an_answer_or_a_value_error(data, n, x_shape, y_shape):
    numbers = st.sampled_from([0, 1, -1, 0.1, 1 + 1e-15, 1e-30, 1e30, 2, 3])
    X = data.draw(arrays.arrays(float, (n, *x_shape), elements=numbers, fill=st.nothing()))
    y = data.draw(arrays.arrays(float, (n, *y_shape), elements=numbers | st.just(np.nan)))
    try:
        mean, std = GP().fit(X, y).posterior(X)
    except ValueError as refusal:
        assert str(refusal).startswith(("X has", "y has"))
    else:
        assert mean.shape == std.shape == y.shape and np.isfinite([mean, std]).all()
        assert np.all(np.abs(mean - y) <= 10 * std + 1e-3 * np.abs(y).max())


# Networks


def test_knowing_the_network_beats_the_blind_box(model):
    X = model.sample(14)
    assert error(model.predict(TEST), TRUTH) < error(GP().fit(X, run(CODES, X)["join"]).predict(TEST), TRUTH) / 5
    assert_array_equal(model.predict(TEST), model.posterior(TEST).mean)
    assert repr(model) == "NestedGP(2 inputs; source: 14 runs, branch: 14 runs, join: 14 runs; cost 56)"


def test_a_linear_code_scales_the_error_bars_of_the_one_it_reads():
    X = points(12)
    model = NestedGP(INPUTS, [CODES[0], Code("triple", lambda s: 1 - 3 * s, ("source",))]).fit(X)
    alone = GP().fit(X, run(CODES, X)["source"]).posterior(TEST)
    assert_allclose(model.posterior(TEST), [1 - 3 * alone.mean, 3 * alone.std], atol=1e-3)


@pytest.mark.parametrize("method", ["linear", "monte_carlo"])
def test_errors_that_two_branches_share_cancel(method):
    branches = [CODES[0], Code("up", lambda s: 2 * s, ("source",)), Code("down", lambda s: -s, ("source",))]
    u, v = 8 * points(20).T - 4

    def std(join):
        model = NestedGP(INPUTS, [*branches, Code("join", join, ("up", "down"))])
        return model.tell({"join": ((u, v), join(u, v))}).fit(points(10)).posterior(TEST[:50], method).std

    assert np.median(std(lambda up, down: up + 2 * down) / std(lambda up, down: up - 2 * down)) < 0.01


def test_a_network_fitted_on_a_grid_stays_honest():
    X = np.dstack(np.meshgrid(*[np.linspace(0, 1, 4)] * 2)).reshape(-1, 2)
    assert coverage(NestedGP(INPUTS, CODES).fit(X).posterior(TEST), TRUTH) > 0.9


def test_a_network_gives_no_rows_for_no_points(model):
    X = np.empty((0, 2))
    assert np.shape([model.predict(X), *model.posterior(X), *model.posterior(X, "monte_carlo")]) == (5, 0)


def test_monte_carlo_agrees_with_the_linearisation(model):
    linear, sampled = model.posterior(TEST[:100]), model.posterior(TEST[:100], "monte_carlo")
    assert np.median(sampled.std / linear.std) == pytest.approx(1, abs=0.1)
    assert np.median(np.abs(sampled.mean - linear.mean) / linear.std) < 0.1


def test_recorded_runs_need_no_functions_and_no_order(model):
    X = model.sample(14)
    table = pd.DataFrame(run(CODES, X)).iloc[::-1, ::-1]
    offline = NestedGP(INPUTS, without_functions(CODES)[::-1]).fit(table, table)
    assert_allclose(offline.posterior(TEST), model.posterior(TEST), atol=1e-9)


def test_vectors_and_curves_pass_between_codes():
    codes = [
        Code("pair", lambda a, b: np.column_stack([1 + a + b, 1e5 * (1 + a * b)]), ("a", "b")),
        Code("pulse", lambda pair: pair[:, 1:] * np.exp(-pair[:, :1] * TIMES), ("pair",)),
        Code("impulse", lambda pulse, b: np.cumsum(pulse, axis=1) * (1 + b[:, None]), ("pulse", "b")),
    ]
    model, truth = NestedGP(INPUTS, codes).fit(points(20)).enrich(6), run(codes, TEST)["impulse"]
    posterior = model.posterior(TEST)
    assert error(posterior.mean, truth) < 0.01 and coverage(posterior, truth) > 0.85
    assert model.posterior(TEST[:3], "monte_carlo").std.shape == (3, 200)
    assert model.ask(4, "chained")["impulse"][0].shape == (4, 200)


def test_curves_in_different_units_may_lie_end_to_end():
    codes = [
        Code("both", lambda a, b: np.hstack([np.outer(1e6 * a, 1 + TIMES), np.outer(b, 1 + TIMES)]), ("a", "b")),
        Code("total", lambda both: both[:, 0] / 1e6 + both[:, -1] ** 2, ("both",)),
    ]
    assert error(NestedGP(INPUTS, codes).fit(points(15)).predict(TEST), run(codes, TEST)["total"]) < 0.01


def test_a_moving_front_is_followed():
    def front(X):
        return (1 + X[:, 1:]) * np.tanh(40 * (TIMES - 0.2 - 0.6 * X[:, :1]))

    posterior = GP().fit(points(40), front(points(40))).posterior(TEST)
    assert error(posterior.mean, front(TEST)) < 0.1 and coverage(posterior, front(TEST)) > 0.9


def test_a_smeared_shock_is_never_passed_to_a_code():
    codes = [
        Code("shock", lambda a, b: (1 + b[:, None]) * np.less(TIMES, 0.2 + 0.6 * a[:, None]), ("a", "b"), cost=3),
        Code("moment", lambda shock: shock.max(axis=1) * np.mean(shock * TIMES, axis=1), ("shock",)),
    ]
    model = NestedGP(INPUTS, codes)
    model.fit(model.sample(15)).enrich(30)
    assert error(model.predict(TEST), run(codes, TEST)["moment"]) < 0.05


def test_a_pickle_predicts_without_the_codes_and_resumes_with_them(model):
    loaded = pickle.loads(pickle.dumps(model))
    assert_array_equal(loaded.posterior(TEST), model.posterior(TEST))
    with pytest.raises(ValueError, match="have no function"):
        loaded.enrich(4)
    loaded.codes = CODES
    assert_array_equal(loaded.enrich(4).predict(TEST), model.enrich(4).predict(TEST))


# Designs


def test_minimax_of_evenly_spaced_points_is_half_their_step():
    assert nested_gp.minimax(np.arange(0.1, 1, 0.2)[:, None], np.linspace(0, 1, 101)[:, None]) == pytest.approx(0.1)


def test_the_start_is_a_latin_hypercube_with_small_gaps():
    law = stats.norm(5, 2)
    X = NestedGP({"a": (0, 1), "b": law}, CODES).sample(20)
    u, cloud = np.column_stack([X[:, 0], law.cdf(X[:, 1])]), points(5000)
    assert_allclose(np.sort(u, axis=0).T, [np.arange(0.025, 1, 0.05)] * 2, atol=0.0125)
    others = [nested_gp.minimax(stats.qmc.LatinHypercube(2, seed=seed).random(20), cloud) for seed in range(20)]
    assert nested_gp.minimax(u, cloud) < min(others)


def test_the_weighted_cloud_integrates_without_bias():
    u, weights = nested_gp.draw_cloud(3, np.random.default_rng(0))
    assert_allclose(np.average((u - 0.5) ** 2, axis=0, weights=weights), 1 / 12, rtol=0.03)


def test_variance_reduction_equals_that_of_refitting():
    X, cloud, weights = points(10), points(60, seed=1), points(60, 1, seed=2)
    node = nested_gp.Node(X, wave(X)[:, None], np.ones(2), seed=0)
    theta = np.array([-1.0, -0.5, 0.5, 0, -6, 0])

    def variance(x):
        node.processes = [process := Process(x, np.zeros((len(x), 1)), matern52, theta)]
        return process.spread(process.correlate(nested_gp.embed(cloud, theta)[0])[0]) ** 2

    reduction = nested_gp.VarianceReduction(node, cloud, weights * variance(X), nested_gp.Candidates(cloud[:8], X))
    expected = [np.sum(weights * (variance(X) - variance(np.vstack([X, x])))) for x in cloud[:8]]
    assert_allclose(reduction.gains, expected, rtol=1e-6)
    reduction.add(0)
    X = np.vstack([X, cloud[0]])
    expected = [np.sum(weights * (variance(X) - variance(np.vstack([X, x])))) for x in cloud[1:8]]
    assert_allclose(reduction.gains, [0, *expected], rtol=1e-6)


@pytest.mark.parametrize("strategy", ["best", "chained", "clustering"])
def test_enrichment_keeps_to_its_budget_and_stays_honest_on_average(strategy):
    coverages = []
    for seed in range(3):
        model = NestedGP(INPUTS, CODES, seed).fit(points(14, seed=seed))
        before = error(model.predict(TEST), TRUTH)
        posterior = model.enrich(42.5, strategy).posterior(TEST)
        assert 56 + 38.5 < model.cost_ <= 56 + 42.5
        assert error(posterior.mean, TRUTH) < before / 5
        coverages.append(coverage(posterior, TRUTH))
    assert np.mean(coverages) > 0.85


def test_chained_runs_pass_on_true_outputs(model):
    runs = model.enrich(12, "chained").runs_
    assert_array_equal(runs["join"].arguments, [runs["source"].values, runs["branch"].values])


def test_best_favours_the_cheaper_of_two_like_codes():
    codes = [
        Code("dear", lambda a: np.abs(a - 0.4), ("a",), cost=50),
        Code("cheap", lambda b: np.abs(b - 0.4), ("b",)),
        Code("sum", np.add, ("dear", "cheap")),
    ]
    model = NestedGP(INPUTS, codes)
    asked = model.fit(model.sample(10)).ask(12)
    assert len(asked["cheap"][0]) > 2 * len(asked.get("dear", [[]])[0])


def test_clustering_stays_where_upstream_codes_reach(model):
    source, branch = model.ask(10, "clustering")["join"]
    assert_allclose(branch, np.cos(3 * source), atol=0.05)


@pytest.mark.parametrize("strategy", ["best", "chained", "clustering"])
def test_ask_and_tell_serve_codes_that_run_elsewhere(fitted, strategy):
    model = NestedGP(INPUTS, without_functions(CODES)).tell(fitted.runs_)
    assert_array_equal(model.predict(TEST), fitted.predict(TEST))
    asked, functions = model.ask(8, strategy), {code.name: code.function for code in CODES}
    assert sum(len(arguments[0]) for arguments in asked.values()) == (8 if strategy == "best" else 24)
    assert pdist(np.column_stack(asked["source"])).min() > 0.05
    model.tell({name: (arguments, functions[name](*arguments)) for name, arguments in asked.items()})
    assert error(model.predict(TEST), TRUTH) < error(fitted.predict(TEST), TRUTH) / 2


def test_runs_may_be_told_one_code_at_a_time_and_count_once(fitted):
    model = NestedGP(INPUTS, CODES).tell({"join": (([], []), [])})
    for name, runs in fitted.runs_.items():
        with pytest.raises(ValueError, match="not fitted"):
            model.predict(TEST)
        model.tell({name: runs})
    assert model.tell(fitted.runs_).cost_ == fitted.cost_


# When things go wrong


def test_no_code_is_called_twice_at_a_point_or_can_spoil_the_runs():
    seen = []

    def scribbler(a):
        seen.extend(a)
        a *= 2
        return np.sin(a)

    grid = np.array([[a, b] for a in np.linspace(0, 1, 5) for b in np.linspace(0, 1, 4)])
    model = NestedGP(INPUTS, [Code("first", scribbler, ("a",)), Code("last", np.add, ("first", "b"))])
    model.fit(grid).fit(grid).enrich(6, "chained")
    assert len(seen) == len(set(seen)) == 8
    assert_array_equal(model.runs_["first"].arguments[0], seen)


@pytest.mark.parametrize(
    ("trouble", "raised"), [(OSError("disk full"), RuntimeError), (KeyboardInterrupt(), KeyboardInterrupt)]
)
def test_work_resumes_after_a_crash_or_an_interrupt(fitted, trouble, raised):
    def broken(source):
        raise trouble

    model = NestedGP(INPUTS, [CODES[0], CODES[1]._replace(function=broken), CODES[2]])
    with pytest.raises(raised, match=r"code 'branch' .* at source=\["):
        model.fit(model.sample(14))
    assert model.cost_ == 28
    model.codes = [CODES[0]._replace(function=broken), *CODES[1:]]  # the source must not run again
    assert_array_equal(model.fit(model.sample(14)).predict(TEST), fitted.predict(TEST))


@pytest.mark.parametrize("strategy", ["best", "chained", "clustering"])
def test_work_goes_on_around_a_region_that_gives_nan(strategy):
    seen = []

    def fragile(a, b):
        seen.extend(zip(a, b, strict=True))
        return np.where(a > 0.8, np.nan, CODES[0].function(a, b))

    model = NestedGP(INPUTS, [CODES[0]._replace(function=fragile), CODES[1]])
    with pytest.raises(ValueError, match=r"code 'source' gave NaN or inf in 3 runs: a=\["):
        model.fit(model.sample(15))
    assert model.cost_ == model.fit(model.sample(15)).cost_ == 36  # the other rows went on to the next code
    for _ in range(8):
        try:
            model.enrich(60 - model.cost_, strategy)
        except ValueError as failure:
            assert "gave NaN" in str(failure)
    assert model.cost_ > 57 and len(seen) == len(set(seen))
    assert len(model.failed_["source"][0]) + len(model.runs_["source"].values) == len(seen)
    safe = TEST[TEST[:, 0] < 0.8]
    assert error(model.predict(safe), run(CODES, safe)["branch"]) < 0.01


def test_tell_keeps_the_good_rows_of_a_batch_with_failures(model):
    with pytest.raises(ValueError, match="gave NaN or inf in 2 runs"):
        model.tell({"branch": (([0.1, 0.2, 0.3],), [None, np.cos(0.6), np.inf])})
    assert model.cost_ == 57
    assert_array_equal(model.failed_["branch"], [[0.1, 0.3]])
    assert_array_equal(model.tell({"branch": (([0.1],), [np.cos(0.3)])}).failed_["branch"], [[0.3]])


def test_a_recorded_failure_counts_as_a_live_one():
    codes = [CODES[0], CODES[1]._replace(function=lambda s: np.where(s > 1.3, np.nan, np.cos(3 * s))), CODES[2]]
    live, recorded, X = NestedGP(INPUTS, codes), NestedGP(INPUTS, without_functions(codes)), points(14)
    for model, outputs in (live, None), (recorded, run(codes, X)):
        with pytest.raises(ValueError, match="code 'branch' gave NaN or inf in 4 runs"):
            model.fit(X, outputs)
        assert model.cost_ == 14 * 2 + 10 + 10 and list(model.failed_) == ["branch"]
    assert_array_equal(recorded.predict(TEST), live.predict(TEST))


def test_a_mended_code_can_be_tried_again():
    model = NestedGP(INPUTS, [CODES[0]._replace(function=lambda a, b: a * np.nan), *CODES[1:]])
    with pytest.raises(ValueError, match="gave NaN or inf in 5 runs"):
        model.fit(points(5))
    model.codes = CODES
    with pytest.raises(ValueError, match="empty failed_"):
        model.fit(points(5))
    model.failed_.clear()
    assert model.fit(points(5)).cost_ == 20


def test_new_codes_may_change_the_costs_but_not_the_wiring(model):
    model.codes = [code._replace(cost=100) for code in CODES]
    assert model.enrich(99).cost_ == 42 * 100
    with pytest.raises(ValueError, match="keep the wiring"):
        model.codes = [*CODES[:2], CODES[2]._replace(inputs=("branch", "source"))]


@pytest.mark.parametrize(
    ("codes", "message"),
    [
        ([Code("p", None, ("a", "q")), Code("q", None, ("p",)), Code("r", None, ("q",))], "loop, p -> q -> p"),
        ([Code("p", None, ("aa",))], r"unknown names \['aa'\]"),
        ([Code("a", None, ("b",))], r"duplicate names \['a'\]"),
        ([Code("p", None, ("a",)), Code("q", None, ("b",))], r"exactly one code.*\['p', 'q'\]"),
        ([Code("p", None, ("a",), cost=0)], "positive"),
        ([Code("p", None, ("a",), cost=None)], "positive"),
        ([Code("p", None, {"a", "b"})], "in the order of its arguments"),
        ([Code("p", None, ())], "has 0 inputs"),
        ([Code("p", ("a",), np.sin)], "give a callable"),
        (CODES[0], "a list of Code"),
        ([], "exactly one code"),
    ],
)
def test_bad_wiring_is_refused(codes, message):
    with pytest.raises(ValueError, match=message):
        NestedGP(INPUTS, codes)


@pytest.mark.parametrize(
    ("work", "message"),
    [
        (lambda model: model.predict(TEST.T), "transposed"),
        (lambda model: model.predict([[0, np.nan]]), r"NaN or inf in 1 rows, \[0\]"),
        (lambda model: model.posterior(TEST, "exact"), "method must be"),
        (lambda model: model.ask(1, "greedy"), "strategy must be"),
        (lambda model: model.enrich(0, "greedy"), "strategy must be"),
        (lambda model: model.ask(513), "from 1 to 512"),
        (lambda model: model.sample(2.5), "an integer"),
        (lambda model: model.enrich(-1), "budget must be"),
        (lambda model: model.enrich(None), "budget must be"),
        (lambda model: NestedGP(INPUTS, CODES, np.random.default_rng(0)), "seed must be"),
        (lambda model: NestedGP(INPUTS, [Code("p", lambda a: [a, a], "a")]).fit(TEST), r"\(2, 500\), not \(500,\) or"),
        (lambda model: model.tell([1]), "must be a dict"),
        (lambda model: model.tell({"branch": 1.0}), "a tuple of arrays"),
        (lambda model: model.enrich(1e9), "2000 runs"),
        (lambda model: model.fit(points(2001)), "at most 2000"),
        (lambda model: model.fit(TEST, {"source": TRUTH}), r"lacks the codes \['branch', 'join'\]"),
        (lambda model: model.tell({"sauce": ((), ())}), "not a code"),
        (lambda model: model.tell({"source": (TEST, TRUTH)}), "a tuple of arrays"),
        (lambda model: model.tell({"branch": (([1, 2],), [1, 2, 3])}), r"shape \(3,\), not \(2,\)"),
        (lambda model: model.tell({"branch": (([1, 2],), np.eye(2))}), r"shape \(2, 2\), not \(2,\)"),
        (lambda model: model.tell({"branch": (([1],), [1j])}), "complex"),
        (lambda model: GP().fit(points(2001), np.zeros(2001)), "at most 2000"),
        (lambda model: GP().fit(points(5, 101), np.zeros(5)), "from 1 to 100"),
        (lambda model: GP().fit([1, 1, 2], [1, 1, 2]), "2 distinct rows"),
        (lambda model: GP().predict(TEST), "not fitted"),
    ],
)
def test_bad_calls_are_refused_and_change_nothing(model, work, message):
    with pytest.raises(ValueError, match=message):
        work(model)
    assert model.cost_ == 56
