"""A tour of the ME-ACD paper: each step of meacd.py against an independent oracle, then the paper's own results.

The oracles are SciPy, or the paper's pseudo-code followed one point at a time.
"""

import doctest
import itertools
import shutil
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import spatial, stats
from scipy.cluster import hierarchy

import meacd
from meacd import design_matrix, fit_meacd, nearest_neighbors, ols_press, sobol, sobol_design

SQUARE = [stats.uniform(), stats.uniform()]


def random(*shape, seed=0):
    return np.random.default_rng(seed).random(shape)


def step(x):
    """Eq. 7."""
    return np.where(x[:, 0] < 0.5, -1.0, 1.0)


def hyperplane(x):
    """Eq. 31."""
    return np.where(x[:, 0] + 0.3 * x[:, 1] > 0.5, 1.0, -1.0)


def multiple(x):
    """Eq. 33."""
    regions = [(x**2).sum(1) < 0.25**2, x[:, 0] < 0.5 - 0.3 * x[:, 1], ((x - 1) ** 2).sum(1) > 0.3**2]
    return np.select(regions, [3.0, 2.0, 1.0], 0.0)


def partial(x):
    """Eq. 34."""
    return step(x) * (0.5 * x[:, 1] - 0.25)


def bifurcation(x, t):
    """Eq. 35."""
    return (1 + x[:, 1]) * np.tanh(0.5 * (3 * x[:, 0] - 1) * (1 + x[:, 1]) * t)


def refitted_press(A, b):
    """Eq. 11, by N separate fits."""
    misses = []
    for i in range(len(b)):
        others = np.arange(len(b)) != i
        misses.append(A[i] @ np.linalg.lstsq(A[others], b[others], rcond=1e-12)[0] - b[i])
    return np.mean(np.square(misses))


def groups(labels):
    """A partition, whatever numbers its elements bear."""
    return {frozenset(np.flatnonzero(labels == label)) for label in set(labels)}


class NearestRun:
    """A classifier that needs no training, for the tests that are not about Step 5."""

    def fit(self, x, labels):
        self.tree = spatial.KDTree(x)
        self.one_hot = np.eye(labels.max() + 1)[labels]

    def predict_proba(self, x):
        return self.one_hot[self.tree.query(x)[1]]


def quick_fit(x, B, laws=None, **settings):
    return fit_meacd(x, B, laws, classifier=NearestRun(), **settings)


# Step 1: sampling


@pytest.mark.parametrize("n", [0, 1, 1000, 4096])
def test_sobol_points_are_scipys(n):
    assert_array_equal(sobol(n, 40), stats.qmc.Sobol(40, scramble=False).random(4096)[:n])


def test_eq_3_maps_each_input_by_its_own_law():
    laws = [stats.uniform(1, 0.5), stats.norm(10, 5)]
    p = np.array([[1.1, 10], [1.5, 15]])
    x = meacd.to_unit_cube(p, laws)
    assert_allclose(x, [[0.2, 0.5], [1, 0.8413447]], rtol=1e-7)
    assert_allclose(meacd.from_unit_cube(x, laws), p)


def test_figure_2_follows_the_laws_and_is_shifted_off_the_faces():
    normal = stats.norm(10, 5)
    p = sobol_design(512, [stats.uniform(1, 0.5), normal])
    assert_allclose(p[0], [1.0005, normal.ppf(1e-3)])
    assert stats.kstest(p[:, 1], normal.cdf).statistic < 2 / 512


# Step 2: the design matrix and least squares


def test_eq_5_counts_the_columns_of_table_5():
    assert meacd.n_terms(10, 5) == 3003


def test_algorithm_2_holds_every_monomial_by_increasing_degree():
    assert_array_equal(design_matrix([[2, 3]], 2), [[1, 2, 3, 4, 6, 9]])
    k = meacd.multi_indices(4, 3)
    assert sorted(map(tuple, k)) == [powers for powers in itertools.product(range(5), repeat=3) if sum(powers) <= 4]
    assert np.all(np.diff(k.sum(axis=1)) >= 0)
    x = random(7, 3)
    assert_allclose(design_matrix(x, 4), np.prod(x[:, None] ** k, axis=2))


@pytest.mark.parametrize("columns", [[0, 1, 2, 3], [0, 1, 2, 2]], ids=["full rank", "a repeated column"])
@pytest.mark.parametrize("outputs", [(), (3,)])
def test_algorithm_1_gives_the_pseudo_inverse_and_the_error_of_n_refits(columns, outputs):
    A = random(30, 4)[:, columns]
    b = random(30, *outputs, seed=1)
    coefficients, press = ols_press(A, b)
    assert_allclose(coefficients, np.linalg.pinv(A, 1e-12) @ b)
    assert press == pytest.approx(refitted_press(A, b))


def test_algorithm_1_keeps_the_small_singular_values_of_high_degrees():
    A = design_matrix(random(100, 1), 12)
    coefficients = random(13, seed=1)
    assert_allclose(ols_press(A, A @ coefficients)[0], coefficients, atol=1e-5)


def test_press_is_infinite_if_one_point_alone_decides_a_coefficient():
    assert ols_press(np.c_[np.ones(9), np.arange(9) == 0], random(9))[1] == np.inf


# Step 3: derivatives


@pytest.mark.parametrize(("N", "d", "k"), [(5, 1, 4), (3000, 2, 10), (1000, 6, 150)])
def test_neighbours_are_scipys(N, d, k):
    x = random(N, d)
    assert_array_equal(nearest_neighbors(x, k), spatial.KDTree(x).query(x, k + 1)[1][:, 1:])


def test_neighbours_among_ties_are_distinct_and_never_the_point_itself():
    x = (4 * random(2000, 3)).round()
    J = nearest_neighbors(x, 30)
    assert_allclose(np.linalg.norm(x[J] - x[:, None], axis=2), spatial.KDTree(x).query(x, 31)[0][:, 1:])
    assert all(len({i, *row}) == 31 for i, row in enumerate(J))


def test_kd_tree_halves_the_widest_axis():
    x = random(200, 2) * [1, 10]
    below, above = meacd.kd_tree(x, np.arange(200)).halves
    assert len(below.rows) == len(above.rows) == 100
    assert below.high[1] < above.low[1]


def algorithm_3(x, B, k_min, k_max):
    space_F = np.c_[x, B]
    J = spatial.KDTree(space_F).query(space_F, k_max + 1)[1][:, 1:]
    D = np.empty_like(x)
    for i, I in enumerate(J):
        A = x[i] - x[I]
        F = B[i] - B[I]
        k_opt = min(range(k_min, k_max + 1), key=lambda k: refitted_press(A[:k], F[:k]))
        D[i] = np.linalg.lstsq(A[:k_opt], F[:k_opt], rcond=None)[0]
    return D


def test_algorithm_3_takes_the_number_of_neighbours_with_the_least_press():
    x = random(60, 2)
    B = bifurcation(x, 3)
    J = nearest_neighbors(np.c_[x, B], 8)
    assert_allclose(meacd.gradients(x, B, J, (4, 8)), algorithm_3(x, B, 4, 8))


def test_neighbours_in_the_space_f_do_not_see_a_jump():
    x = sobol(500, 2)
    f = np.c_[2 * x[:, 0] - x[:, 1] + 5 * hyperplane(x), 3 * x[:, 1]]
    D = meacd.gradients(x, f, nearest_neighbors(np.c_[x, f], 10), (6, 10))
    assert_allclose(D, np.tile([2, 0, -1, 3], (500, 1)), atol=1e-9)


# Step 4: the partition and the local models


def ward_by_definition(points, neighbors):
    """The partitions into 1, 2, 3 ... clusters: of the pairs that touch, merge the one that adds the least squares."""
    N = len(points)
    connected = np.zeros((N, N), dtype=bool)
    connected[np.arange(N)[:, None], neighbors] = True
    connected |= connected.T

    def squares(rows):
        return len(rows) * points[rows].var(axis=0).sum()

    clusters = [[i] for i in range(N)]
    history = [set(map(frozenset, clusters))]
    while len(clusters) > 1:
        pairs = [(a, b) for a, b in itertools.combinations(clusters, 2) if connected[np.ix_(a, b)].any()]
        a, b = min(pairs, key=lambda pair: squares(pair[0] + pair[1]) - squares(pair[0]) - squares(pair[1]))
        clusters = [cluster for cluster in clusters if cluster not in (a, b)] + [a + b]
        history.insert(0, set(map(frozenset, clusters)))
    return history


def all_partitions(merges):
    """Figure 3, as sets of rows."""
    order = hierarchy.leaves_list(merges)
    return [{frozenset(order[start:stop]) for start, stop in elements} for elements in meacd.partitions(merges)]


def test_ward_without_a_diagram_merges_any_pair():
    points = random(20, 3)
    assert all_partitions(meacd.ward(points)) == ward_by_definition(points, nearest_neighbors(points, 19))


def test_ward_with_a_diagram_merges_only_clusters_that_touch():
    points = random(40, 3)
    neighbors = nearest_neighbors(random(40, 2, seed=1), 4)
    assert all_partitions(meacd.ward(points, neighbors)) == ward_by_definition(points, neighbors)


def test_ward_joins_a_diagram_in_pieces_last():
    points = random(60, 2) + np.repeat([0, 10, 30], 20)[:, None]
    merges = meacd.ward(points, nearest_neighbors(points, 19))
    assert_allclose(merges[:, 2:], hierarchy.linkage(points, "ward")[:, 2:])


@pytest.mark.parametrize(("n_min", "n_max"), [(0, 8), (0, 2), (6, 8)])
def test_eq_29_takes_the_degree_with_the_least_press(n_min, n_max):
    x = random(25, 1)
    b = np.sin(6 * x[:, 0]) + 0.3 * random(25, seed=1)
    press = {n: refitted_press(x ** np.arange(n + 1), b) for n in range(n_min, n_max + 1)}
    model = meacd.local_model(design_matrix(x, 8), b, 1, (n_min, n_max))
    assert model.degree == min(press, key=press.get)
    assert model.press == pytest.approx(min(press.values()))
    assert_allclose(model(x), np.polynomial.Polynomial.fit(x[:, 0], b, model.degree)(x[:, 0]))


def select_among_plateaus(n_elements, tol):
    """Algorithm 4 with constant models, on plateaus that part from the rest one by one, from the right.

    Cutting the first plateau from the second lowers the mean PRESS but raises the worst, because the first is noisy.
    """
    noise = np.r_[np.tile([-1, 1], 10), np.zeros(60)]
    level = np.repeat([0, 1.3, 6, 40], 20)
    merges = meacd.ward(level[:, None])
    labels, models = meacd.select_partition(np.ones((80, 1)), level + noise, merges, 1, n_elements, (0, 0), tol)
    for e, model in enumerate(models):
        assert model.coefficients == pytest.approx(level[labels == e].mean())
    return len(models)


def test_eq_30_judges_a_partition_by_its_worst_element():
    assert select_among_plateaus((1, 4), tol=0) == 3


def test_algorithm_4_keeps_to_the_range_of_elements():
    assert select_among_plateaus((1, 2), tol=0) == 2
    assert select_among_plateaus((4, 4), tol=0) == 4


def test_algorithm_4_stops_at_the_first_partition_that_is_good_enough():
    assert select_among_plateaus((1, 4), tol=10) == 2


def test_algorithm_4_breaks_a_tie_towards_more_elements():
    B = np.r_[np.tile([-1.0, 1], 5), np.repeat([10, 10.1], 5)]  # the left half stays the worst when the right is cut
    merges = meacd.ward(np.repeat([[0], [10], [11]], [10, 5, 5], axis=0))
    assert len(meacd.select_partition(np.ones((20, 1)), B, merges, 1, (1, 3), (0, 0), 0)[1]) == 3


# Step 5: the classifier


def test_network_is_two_layers_of_50_relus_and_a_softmax():
    network = meacd.MLP(2, 3, np.random.default_rng(0))
    assert [W.shape for W in network.weights] == [(3, 50), (51, 50), (51, 3)]
    x = random(9, 2)
    a = x
    for W in network.weights:
        z = np.c_[a, np.ones(9)] @ W
        a = z.clip(0)
    assert_allclose(network.predict_proba(x), np.exp(z) / np.exp(z).sum(axis=1, keepdims=True))


def test_backpropagation_differentiates_the_cross_entropy():
    rng = np.random.default_rng(0)
    network = meacd.MLP(2, 3, rng)
    x = random(20, 2)
    one_hot = np.eye(3)[np.arange(20) % 3]
    loss, gradient = network.backward(x, one_hot)
    assert loss == pytest.approx(-np.log(network.predict_proba(x)[one_hot == 1]).mean())
    for W, g in zip(network.weights, gradient, strict=True):
        nudge = 1e-8 * rng.normal(size=W.shape)
        W += nudge
        assert network.backward(x, one_hot)[0] - loss == pytest.approx(np.vdot(g, nudge), rel=1e-3)
        W -= nudge


def test_training_follows_adam(monkeypatch):
    monkeypatch.setattr(meacd, "N_EPOCHS", 5)
    x = random(50, 2)  # one batch, so the order of the rows cannot matter
    labels = (hyperplane(x) > 0).astype(int)
    network = meacd.MLP(2, 2, np.random.default_rng(0))
    m = [0, 0, 0]
    v = [0, 0, 0]
    for t in range(1, 6):
        for i, g in enumerate(network.backward(x, np.eye(2)[labels])[1]):
            m[i] = 0.9 * m[i] + 0.1 * g
            v[i] = 0.999 * v[i] + 0.001 * g**2
            network.weights[i] -= 0.01 * m[i] / (1 - 0.9**t) / (np.sqrt(v[i] / (1 - 0.999**t)) + 1e-8)
    assert_allclose(meacd.train_mlp(x, labels, 0.01, seed=0).predict_proba(x), network.predict_proba(x))


@pytest.mark.parametrize(("gain", "epochs"), [(1, 200), (0, 12)], ids=["still learning", "converged"])
def test_training_takes_shuffled_batches_of_200_until_it_converges_or_for_200_epochs(monkeypatch, gain, epochs):
    batches = []

    def backward(network, x, one_hot):
        batches.append(x[:, 0])
        return -gain * len(batches), [0 * W for W in network.weights]

    monkeypatch.setattr(meacd.MLP, "backward", backward)
    meacd.train_mlp(np.arange(450.0)[:, None], np.arange(450) % 2, 0.01, seed=0)
    assert [len(batch) for batch in batches] == [200, 200, 50] * epochs
    assert sorted(np.concatenate(batches[:3])) == list(range(450))
    assert set(batches[0]) != set(batches[3])


def test_the_most_accurate_of_21_learning_rates_is_kept():
    assert_allclose(sorted(meacd.LEARNING_RATES), np.outer(np.logspace(-7, -1, 7), [1, 2, 5]).ravel())
    x = random(100, 2)
    labels = (hyperplane(x) > 0).astype(int)
    labels[:10] = 1 - labels[:10]  # so that no network is perfect
    chosen = meacd.select_mlp(x, labels, seed=0, rates=[1e-7, 1e-3, 2e-7])
    assert_array_equal(chosen.predict_proba(x), meacd.train_mlp(x, labels, 1e-3, seed=0).predict_proba(x))


# Section 3.7: the steps together


@pytest.mark.parametrize("n_connect", [None, 5])
def test_the_runs_are_clustered_in_the_space_d_and_connected_in_the_space_x(n_connect):
    laws = [stats.norm(10, 5), stats.uniform(1, 0.5)]
    x = random(45, 2)
    B = np.sin(9 * x[:, 0]) + hyperplane(x)
    space_D = np.c_[B, algorithm_3(x, B, 6, 10)]
    neighbors = spatial.KDTree(x).query(x, 1 + (n_connect or 44))[1]
    model = quick_fit(meacd.from_unit_cube(x, laws), B, laws, n_elements=(8, 8), n_connect=n_connect)
    assert groups(model.labels) == ward_by_definition(space_D, neighbors)[7]


def test_eq_19_takes_the_likeliest_element_and_theta_leaves_out_the_doubtful():
    class Ramp:
        def predict_proba(self, x):
            return np.c_[1 - x, x]

    left = meacd.LocalModel(0, np.array([7.0]), 0)
    right = meacd.LocalModel(1, np.array([1.0, 8]), 0)
    model = meacd.PiecewiseModel([stats.uniform(0, 8)], None, [left, right], Ramp())
    p = [[1], [3], [5], [6]]
    assert_allclose(model.predict(p), [7, 7, 6, 7])
    assert_allclose(model.predict(p, theta=0.75), [7, np.nan, np.nan, 7])


def test_any_classifier_can_replace_the_network():
    x = sobol(100, 2)
    classifier = NearestRun()
    model = fit_meacd(x, hyperplane(x), classifier=classifier)
    x_test = random(1000, 2)
    assert_allclose(model.predict(x_test), hyperplane(x)[spatial.KDTree(x).query(x_test)[1]])
    assert vars(classifier) == {}  # a copy was fitted


def test_several_outputs_share_one_partition():
    x = sobol(200, 2)
    model = quick_fit(x, np.c_[x[:, 1], step(x)], degree=(0, 1))
    assert_allclose(model.predict([[0.2, 0.3], [0.9, 0.6]]), [[0.3, -1], [0.6, 1]])


# The paper's results


def test_figure_1_a_step_becomes_two_constants():
    x = np.linspace(0, 1, 50)[:, None]
    model = fit_meacd(x, step(x), degree=(0, 0))
    assert_array_equal(model.labels == model.labels[0], step(x) < 0)
    assert_allclose(model.predict([[0.1], [0.45], [0.55], [0.9]]), [-1, -1, 1, 1])


def test_figure_4_the_derivatives_give_a_steep_front_its_own_element():
    x = np.linspace(0, 1, 50)[:, None]
    labels = quick_fit(x, 10 * np.tanh(10 * (x[:, 0] - 0.5)), n_elements=(2, 2)).labels
    assert labels[0] == labels[-1] != labels[24] == labels[25]


def test_figure_5_the_elements_are_the_true_regions():
    x = sobol_design(1000, SQUARE)
    assert groups(quick_fit(x, multiple(x), degree=(0, 0)).labels) == groups(multiple(x))


@pytest.mark.parametrize("function", [hyperplane, partial])
def test_figures_6_7_and_9_elements_beat_plain_chaos_and_caution_removes_most_of_the_error(function):
    x = sobol_design(500, SQUARE)
    x_test = random(20_000, 2)
    model = fit_meacd(x, function(x))
    chaos = fit_meacd(x, function(x), n_elements=(1, 1), degree=(0, 20))
    E = np.mean((model.predict(x_test) - function(x_test)) ** 2)
    assert np.mean((chaos.predict(x_test) - function(x_test)) ** 2) > 2 * E
    cautious = model.predict(x_test, theta=0.85)
    assert np.isfinite(cautious).mean() > 0.9
    assert np.nanmean((cautious - function(x_test)) ** 2) < E / 2


def test_figure_11_a_regular_bifurcation_keeps_one_element_and_every_point():
    x = sobol_design(500, SQUARE)
    x_test = random(1000, 2)
    model = fit_meacd(x, bifurcation(x, 1), n_connect=10)
    assert len(model.models) == 1
    assert np.mean((model.predict(x_test, theta=1) - bifurcation(x_test, 1)) ** 2) < 1e-7


def test_figure_11_an_irregular_bifurcation_takes_three_elements_or_more():
    x = sobol_design(500, SQUARE)
    x_test = random(1000, 2)
    model = quick_fit(x, bifurcation(x, 10), n_connect=10)
    chaos = quick_fit(x, bifurcation(x, 10), n_elements=(1, 1))
    assert len(model.models) >= 3
    E = np.mean((model.predict(x_test) - bifurcation(x_test, 10)) ** 2)
    assert np.mean((chaos.predict(x_test) - bifurcation(x_test, 10)) ** 2) > 10 * E


# The file itself


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sobol(8, 41), "1 to 40 dimensions"),
        (lambda: sobol(2**40, 2), "ask for 0 to"),
        (lambda: fit_meacd(random(30), random(30)), r"p has shape \(30,\)"),
        (lambda: fit_meacd(random(2, 30), random(30)), "one row of each per run"),
        (lambda: fit_meacd(random(30, 2), np.r_[random(29), np.nan]), r"B has NaN or inf in rows \[29\]"),
        (lambda: fit_meacd(2 * random(30, 2), random(30)), "outside the unit cube"),
        (lambda: fit_meacd(random(30, 3), random(30), SQUARE), "2 inputs"),
        (lambda: fit_meacd(random(9, 2), random(9)), "1 to 8 neighbours"),
        (lambda: fit_meacd(random(30, 2), random(30), degree=(3, 1)), r"degree is \(3, 1\)"),
        (lambda: quick_fit(random(30, 2), random(30)).predict(random(5, 1)), r"p has shape \(5, 1\)"),
        (lambda: fit_meacd(random(30, 2), random(30), n_elements=(0, 5)), "the least from 1 to 30"),
        (lambda: fit_meacd(random(30, 2), random(30), n_elements=(4, 5), degree=(4, 5)), "too few for degree 4"),
        (lambda: fit_meacd(random(30, 2) * [1, 2], random(30), SQUARE), "column 1 of p leaves its law's range"),
        (lambda: quick_fit(random(30, 2), random(30), SQUARE).predict([[-1, 0]]), "column 0 of p leaves"),
        (lambda: quick_fit(random(30, 2), random(30)).predict([[0, 0]], theta=85), "from 0 to 1"),
        (lambda: ols_press(random(30, 2), random(29)), r"A has shape \(30, 2\) and b \(29,\)"),
        (lambda: design_matrix(random(1000, 20), 10), "lower the degree"),
        (lambda: meacd.ward(random(30_000, 2)), "give n_connect"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_the_example_in_the_docstring_holds():
    failed, attempted = doctest.testmod(meacd)
    assert attempted > 0
    assert failed == 0


def test_pasted_alone_it_says_where_the_estimator_is(tmp_path):
    shutil.copy(meacd.__file__, tmp_path)
    program = "import sys; sys.modules['uq_surrogates'] = None; from meacd import MEACD"
    result = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert "copy it beside this file, or install the project" in result.stderr
