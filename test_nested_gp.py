"""A tour of the slides "GPR for nested code networks", in their order. It needs only nested_gp.py beside it."""

import doctest

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import nested_gp
from nested_gp import (
    NUGGET,
    Candidates,
    Code,
    GaussianProcess,
    Network,
    VarianceReduction,
    arguments,
    by_name,
    clustering,
    compose,
    design,
    fit_nested_gp,
    linearise,
    minimax,
    predict,
    run_network,
    space_filling,
)

# The slides' analytical example is y3(y2(y1(x))). They give no formulas, so these are stand-ins.
CHAIN = [
    Code("y1", lambda x: np.sin(3 * x) + 0.5 * x, ("x",)),
    Code("y2", lambda y1: np.cos(2.5 * y1), ("y1",)),
    Code("y3", lambda y2: np.exp(y2) * np.sin(3 * y2), ("y2",)),
]
LINE = {"x": (-1, 1)}
GRID = np.linspace(-1, 1, 101)[:, None]


def points(n, d=2, seed=0):
    return np.random.default_rng(seed).random((n, d))


def wave(X):
    return np.sin(6 * X[:, :1]) + X[:, 1:2] ** 2


def chain_error(network):
    y = run_network(CHAIN, by_name(["x"], GRID))["y3"]
    return np.sqrt(np.mean((predict(network, GRID)[0] - y) ** 2)) / y.std()


class Exact:
    """A node of one argument whose mean, slope and error are given, so that answers have closed forms."""

    def __init__(self, mean, slope, std):
        self.mean = mean
        self.slope = slope
        self.std = std

    def derivative(self, X, directions):
        return self.slope(X)[:, None, :] @ directions

    def errors(self, X):
        return np.full((len(X), 1, 1), self.std)


def noisy_square(first_std, second_std):
    """y2 = (x + ε1)² + ε2."""
    nodes = {"y1": Exact(np.copy, np.ones_like, first_std), "y2": Exact(np.square, lambda X: 2 * X, second_std)}
    return Network(["x"], {"y1": ["x"], "y2": ["y1"]}, nodes)


def test_the_example_in_the_docstring_runs():
    assert doctest.testmod(nested_gp) == (0, 7)


# Existence of a code structure


def test_results_may_be_scalars_or_vectors():
    codes = [
        Code("pair", lambda a, b: np.column_stack([a + b, a - b]), ("a", "b")),
        Code("y", lambda b, pair: b + pair[:, 0] / pair[:, 1], ("b", "pair")),
    ]
    values = run_network(codes, by_name(["a", "b"], [[3, 1], [5, 3]]))
    assert_array_equal(values["pair"], [[4, 2], [8, 2]])
    assert_array_equal(values["y"], [[3], [7]])


def test_a_code_cannot_spoil_its_runs():
    values = run_network([Code("y", lambda x: np.negative(x, out=x), ("x",))], by_name(["x"], GRID))
    assert_array_equal(values["x"], GRID)


@pytest.mark.parametrize(
    ("work", "message"),
    [
        (lambda: by_name(["a", "b"], [1, 2]), r"shape \(n, 2\)"),
        (lambda: by_name(["a"], [[np.nan]]), "finite"),
        (lambda: fit_nested_gp(LINE, [Code("y", lambda x: x * np.nan, ("x",))], 4), "finite"),
        (lambda: fit_nested_gp(LINE, [Code("y", lambda x: x[:2], ("x",))], 4), r"\(4,\) or \(4, m\)"),
        (lambda: fit_nested_gp(LINE, CHAIN, 4, strategy="greedy"), "strategy"),
        (lambda: fit_nested_gp(LINE, CHAIN, 1), "n_start"),
        (lambda: fit_nested_gp(LINE, CHAIN[::-1], 4), r"'y3' needs .* inputs in \['x'\]"),
        (lambda: fit_nested_gp(LINE, [CHAIN[0]._replace(name="x")], 4), "a new name"),
        (lambda: fit_nested_gp(LINE, [CHAIN[0]._replace(cost=0)], 4), "a positive cost"),
        (lambda: fit_nested_gp(LINE, [CHAIN[0], CHAIN[0]._replace(name="z")], 4), "no code reads 'y1'"),
    ],
)
def test_bad_input_is_refused(work, message):
    with pytest.raises(ValueError, match=message):
        work()


# GP approximation of the code network


def bessel_matern(A, B, lengths):
    """Matérn's correlation from its general definition, at ν = 5/2."""
    s = np.sqrt(5) * np.linalg.norm((A[:, None] - B) / lengths, axis=2) + 1e-12
    return 2**-1.5 / special.gamma(2.5) * s**2.5 * special.kv(2.5, s)


def test_a_node_is_its_prior_conditioned_on_the_runs():
    X = points(12)
    Y = np.hstack([wave(X), 5 * wave(X[:, ::-1])])
    new = points(5, seed=1)
    gp = GaussianProcess(X, Y)
    inverse = np.linalg.inv(bessel_matern(X, X, gp.lengths) + NUGGET * np.eye(12))
    k = bessel_matern(new, X, gp.lengths)
    centred = Y - Y.mean(axis=0)
    correlation = bessel_matern(new, new, gp.lengths) - k @ inverse @ k.T
    sigma = centred.T @ inverse @ centred / 12

    assert_allclose(gp.mean(X), Y, atol=1e-5)
    assert_allclose(gp.mean(new), Y.mean(axis=0) + k @ inverse @ centred, atol=1e-7)
    assert_allclose(gp.covariance(new, new[:3]), correlation[:, :3], atol=1e-9)
    errors = gp.errors(new)
    assert_allclose(errors @ errors.transpose(0, 2, 1), correlation.diagonal()[:, None, None] * sigma, rtol=1e-4)


def test_the_lengths_are_of_maximum_likelihood():
    X = points(20) * [1, 1000]
    y = wave(points(20))[:, 0] * np.cos(3 * points(20)[:, 1])

    def likelihood(lengths):
        K = bessel_matern(X, X, lengths) + NUGGET * np.eye(20)
        variance = (y - y.mean()) @ np.linalg.solve(K, y - y.mean()) / 20
        return stats.multivariate_normal(np.full(20, y.mean()), variance * K).logpdf(y)

    lengths = GaussianProcess(X, y[:, None]).lengths
    for change in [1.1, 1], [0.9, 1], [1, 1.1], [1, 0.9]:
        assert likelihood(lengths * change) < likelihood(lengths)


def test_the_derivative_is_that_of_the_mean():
    gp = GaussianProcess(points(15), np.hstack([wave(points(15)), points(15)]))
    X = points(6, seed=1)
    direction = points(6, seed=2)
    difference = (gp.mean(X + 1e-4 * direction) - gp.mean(X - 1e-4 * direction)) / 2e-4
    assert_allclose(gp.derivative(X, direction[:, :, None])[:, :, 0], difference, atol=1e-4)


def test_the_predictor_is_the_mean_of_the_realisations_and_not_the_composed_means():
    network = noisy_square(0.5, 0.3)
    x = np.array([[0.0], [1.0]])
    y_hat, std = predict(network, x, M=100_000)
    assert_allclose(compose(network, x)["y2"], x**2)
    assert_allclose(y_hat, x**2 + 0.5**2, atol=0.01)
    assert_allclose(std**2, 4 * x**2 * 0.5**2 + 2 * 0.5**4 + 0.3**2, rtol=0.03)


def test_knowing_the_structure_beats_the_blind_box():
    whole = Code("y", lambda x: run_network(CHAIN, {"x": x[:, None]})["y3"], ("x",))
    assert chain_error(fit_nested_gp(LINE, CHAIN, 14)) < chain_error(fit_nested_gp(LINE, [whole], 14)) / 3


def test_the_minimax_criterion_is_the_largest_distance_to_the_design():
    corners = np.array([[0, 0], [0, 4], [3, 0], [3, 4]])
    assert minimax(np.array([[0, 0]]), corners) == 5
    assert minimax(np.array([[0, 0], [3, 4], [50, 50]]), corners) == 3


def test_a_space_filling_design_has_a_small_criterion_and_full_projections():
    X = space_filling(16, 2, np.random.default_rng(0))
    cloud = points(4000)
    others = [minimax(stats.qmc.LatinHypercube(2, rng=seed).random(16), cloud) for seed in range(40)]
    assert minimax(X, cloud) < np.quantile(others, 0.2)
    assert_array_equal(np.sort(np.floor(16 * X), axis=0).T, [range(16)] * 2)


# Code networks add errors (local enrichment)


def test_clustering_fills_the_widest_gap_of_every_code_and_then_the_next():
    line = np.arange(9.0)[:, None]
    picks = list(clustering({"a": Candidates(line, line[[0]]), "b": Candidates(line, line[[0, 1, 5, 8]])}))
    assert [pick["a"] for pick in picks[:4]] == [8, 4, 2, 6]
    assert picks[0]["b"] == 3
    assert sorted(pick["b"] for pick in picks if "b" in pick) == [2, 3, 4, 6, 7]


def test_clustering_looks_for_gaps_only_where_upstream_codes_reach_and_in_any_units():
    codes = [Code("y1", lambda a: 1e-6 * a, ("a",)), Code("y2", lambda y1, a, b: 1e6 * y1 + a * b, ("y1", "a", "b"))]
    bounds = {"a": (0, 1), "b": (0, 1e3)}
    start = fit_nested_gp(bounds, codes, 6).nodes["y2"].X
    nodes = fit_nested_gp(bounds, codes, 6, budget=20, strategy="clustering").nodes
    X = nodes["y2"].X
    assert len(nodes["y1"].X) == len(X) == 16  # even a code as plain as y1 gets its share
    assert_allclose(1e6 * X[:, 0], X[:, 1], atol=1e-2)
    assert minimax(X[:, 1:] / [1, 1e3], points(1000)) < 0.7 * minimax(start[:, 1:] / [1, 1e3], points(1000))


# Remarks on the optimization problem


def test_the_taylor_expansion_of_a_chain():
    x = np.array([[0.0], [1.0], [-3.0]])
    linear = linearise(noisy_square(0.5, 0.3), x)
    assert_allclose(linear.means["y2"], x**2)
    assert_allclose(linear.effects["y2"][:, :, linear.own["y1"]][:, 0], 2 * x * 0.5)
    assert_allclose(linear.std("y2") ** 2, (2 * x * 0.5) ** 2 + 0.3**2)


@pytest.mark.parametrize(("sign", "std"), [(1, 0.2), (-1, 0)])
def test_an_error_that_two_branches_share_adds_up_or_cancels(sign, std):
    weights = np.array([[1.0, sign]])
    nodes = {
        "source": Exact(np.copy, np.ones_like, 0.1),
        "branch": Exact(np.copy, np.ones_like, 0),
        "join": Exact(lambda X: X @ weights.T, lambda X: np.ones_like(X) * weights, 0),
    }
    network = Network(["x"], {"source": ["x"], "branch": ["source"], "join": ["source", "branch"]}, nodes)
    assert linearise(network, [[1.0]]).std("join").item() == pytest.approx(std)


def test_the_linearisation_agrees_with_monte_carlo_behind_a_curve():
    times = np.linspace(0, 1, 30)
    codes = [
        Code("curve", lambda a, b: np.outer(np.sin(4 * a) + b, 1 + times) + np.outer(b**2, times**2), ("a", "b")),
        Code("y", lambda curve: np.column_stack([curve.sum(axis=1), curve[:, 0] ** 2]), ("curve",)),
    ]
    network = fit_nested_gp({"a": (0, 1), "b": (0, 1)}, codes, 20)
    X = points(10)
    y_hat, std = predict(network, X, M=1000)
    linear = linearise(network, X)
    assert_allclose(linear.std("y"), std, rtol=0.15)
    assert np.all(np.abs(linear.means["y"] - y_hat) < 0.3 * std)
    assert np.mean(np.abs(y_hat - run_network(codes, by_name("ab", X))["y"]) < 2 * std) >= 0.85


# Code networks compensate errors (global enrichment)


def variance_after(gp, extra, x):
    """The variance of a scalar node at x, by conditioning its prior afresh on its runs and the extra points."""
    X = np.vstack([gp.X, extra])
    k = gp.correlation(x, X)
    left = 1 - np.sum(k * np.linalg.solve(gp.correlation(X, X) + NUGGET * np.eye(len(X)), k.T).T, axis=1)
    return gp.root.item() ** 2 * left


def test_the_variance_after_a_run_needs_no_run():
    gp = GaussianProcess(points(8), wave(points(8)))
    cloud = points(40, seed=1)
    before = variance_after(gp, cloud[:0], cloud)
    candidates = Candidates(cloud[:6], gp.X)
    reduction = VarianceReduction(before, gp.covariance(cloud, cloud[:6]), gp.variance(cloud), NUGGET, candidates)
    assert_allclose(reduction.gains, [np.sum(before - variance_after(gp, x, cloud)) for x in cloud[:6]], rtol=1e-4)

    reduction.add(0)
    before = variance_after(gp, cloud[0], cloud)
    expected = [np.sum(before - variance_after(gp, cloud[[0, i]], cloud)) for i in range(1, 6)]
    assert_allclose(reduction.gains, [0, *expected], rtol=1e-4)


@pytest.fixture(scope="module", params=range(3))
def by_definition(request):
    """A chain, and ∫ 𝕍(Y^lin | 𝒳 ∪ extra) by the slides' formulas, with extra = {code: rows of GRID}."""
    network = fit_nested_gp(LINE, CHAIN, 7, seed=request.param)
    means = compose(network, GRID)
    x = {code.name: arguments(means, code.inputs) for code in CHAIN}
    slopes = {name: (gp.mean(x[name] + 1e-5) - gp.mean(x[name] - 1e-5)) / 2e-5 for name, gp in network.nodes.items()}

    def integral(extra):
        variance = 0
        for name, gp in network.nodes.items():
            variance = slopes[name][:, 0] ** 2 * variance + variance_after(gp, x[name][extra.get(name, [])], x[name])
        return variance.sum()

    return network, integral


def test_chained_i_optimal_minimises_the_integrated_variance(by_definition):
    network, integral = by_definition
    picks = design(network, {}, GRID, "chained")
    rows = []
    for _ in range(2):
        rows_then = [[*rows, i] for i in range(len(GRID))]
        rows = min(rows_then, key=lambda rows: integral(dict.fromkeys(network.nodes, rows)))
        assert next(picks) == dict.fromkeys(network.nodes, rows[-1])


@pytest.mark.parametrize("tau", [(1, 1, 1), (1000, 1, 1), (1, 1000, 1000)])
def test_best_i_optimal_maximises_the_reduction_per_unit_of_cost(by_definition, tau):
    network, integral = by_definition
    costs = dict(zip(network.nodes, tau, strict=True))
    picks = design(network, costs, GRID, "best")
    extra = {name: [] for name in costs}
    for _ in range(2):
        now = integral(extra)
        gains = {
            (name, i): (now - integral(extra | {name: [*extra[name], i]})) / costs[name]
            for name in costs
            for i in range(len(GRID))
        }
        [(name, i)] = next(picks).items()
        assert gains[name, i] == pytest.approx(max(gains.values()), rel=1e-4)
        extra[name].append(i)


def test_the_variances_of_a_vector_output_add():
    codes = [
        Code("small", lambda a: np.sin(6 * a), ("a",)),
        Code("large", lambda b: np.sin(6 * b), ("b",)),
        Code("y", lambda small, large: np.column_stack([small, 100 * large]), ("small", "large"), cost=1e9),
    ]
    assert len(fit_nested_gp({"a": (0, 1), "b": (0, 1)}, codes, 6, budget=2).nodes["large"].X) == 8


# Analytical example: sequential vs clustering-based designs


@pytest.fixture(scope="module")
def enriched():
    return {strategy: fit_nested_gp(LINE, CHAIN, 6, 24, strategy) for strategy in ("clustering", "chained", "best")}


def test_every_design_spends_its_budget_and_cuts_the_error(enriched):
    start = chain_error(fit_nested_gp(LINE, CHAIN, 6))
    for network in enriched.values():
        assert sum(len(gp.X) for gp in network.nodes.values()) == 3 * 6 + 24
        assert chain_error(network) < start / 10
        for code in CHAIN:
            assert_allclose(network.nodes[code.name].Y, code.function(network.nodes[code.name].X))


def test_chained_runs_pass_on_true_results_and_the_others_run_apart(enriched):
    for strategy, network in enriched.items():
        assert np.array_equal(network.nodes["y2"].X, network.nodes["y1"].Y) == (strategy == "chained")


def test_equal_first_results_do_not_end_the_enrichment():
    codes = [Code("y", lambda x: np.maximum(x - 0.9, 0), ("x",))]
    assert not fit_nested_gp(LINE, codes, 4).nodes["y"].Y.any()
    assert fit_nested_gp(LINE, codes, 4, budget=20).nodes["y"].Y.any()


def test_best_i_optimal_spares_the_costly_code_and_counts_its_cost():
    codes = [CHAIN[0]._replace(cost=5), *CHAIN[1:]]
    costs = []
    network = fit_nested_gp(LINE, codes, 6, 20, watch=lambda cost, network: costs.append(cost))
    runs = [len(gp.X) for gp in network.nodes.values()]
    assert runs[0] < max(runs[1:])
    assert costs[0] == 42
    assert 62 - 5 < costs[-1] == np.dot(runs, [5, 1, 1]) <= 62
