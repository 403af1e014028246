"""A tour of meacd.py: each step against an independent oracle, then whole fits, then what users throw at it."""

import itertools
import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from numpy.testing import assert_allclose, assert_array_equal
from scipy import spatial, stats
from scipy.cluster import hierarchy
from sklearn.base import clone
from sklearn.cluster import ward_tree
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.neighbors import KNeighborsClassifier, kneighbors_graph
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import meacd
from meacd import MEACD, design_matrix, nearest_neighbors, ols_press, sample, sobol

quick = settings(max_examples=15, deadline=None, derandomize=True, database=None)


def random(*shape, seed=0):
    return np.random.default_rng(seed).random(shape)


def hyperplane(x):
    return np.where(x[:, 0] + 0.3 * x[:, 1] > 0.5, 1.0, -1.0)


def wavy(x):
    above = x[:, 1] > 0.5 + 0.2 * np.sin(6 * x[:, 0])
    return np.where(above, 2 + np.sin(3 * x[:, 0]) * x[:, 1], np.exp(x[:, 0] - x[:, 1]) - 1)


def bifurcation(x, t):
    return (1 + x[:, 1:]) * np.tanh(0.5 * (3 * x[:, :1] - 1) * (1 + x[:, 1:]) * t)


def fit(function, n, d=2, **options):
    x = sobol(n, d, seed=0)
    return MEACD([(0, 1)] * d, **options).fit(x, function(x))


def error(model, function, d=2):
    x = random(20_000, d)
    return np.mean((model.predict(x) - function(x)) ** 2)


def grid(*counts):
    return np.array(list(itertools.product(*(np.linspace(0, 1, n) for n in counts))))


# Step 1


def test_sobol_points_are_scipys():
    assert_array_equal(sobol(1000, 40), stats.qmc.Sobol(40, scramble=False).random(1024)[:1000])


def test_scrambling_keeps_one_point_in_each_stratum():
    x = sobol(256, 5, seed=1)
    assert_array_equal(np.sort((256 * x).astype(int), axis=0), np.tile(np.arange(256)[:, None], 5))
    assert len(np.unique((16 * x[:, :2]).astype(int), axis=0)) == 256
    assert not np.isin(x, sobol(256, 5, seed=2)).any()


def test_sample_follows_the_inputs_and_is_shifted_off_the_faces():
    p = sample(1024, {"a": (1, 1.5), "b": stats.norm(10, 5)})
    assert_allclose(p[0], [1.0005, stats.norm(10, 5).ppf(1e-3)])
    assert stats.kstest(p[:, 1], stats.norm(10, 5).cdf).statistic < 2e-3


# Step 2


def test_design_matrix_holds_the_monomials_by_degree():
    assert_array_equal(design_matrix([[2, 3]], 2), [[1, 2, 3, 4, 6, 9]])
    assert design_matrix(random(4, 5), 10).shape == (4, 3003)


@pytest.mark.parametrize("repeated_column", [False, True])
def test_press_equals_explicit_refits(repeated_column):
    A, b = random(30, 5), random(30, seed=1)
    A = np.c_[A, A[:, 0]] if repeated_column else A
    misses = [b[i] - A[i] @ np.linalg.pinv(np.delete(A, i, 0), 1e-12) @ np.delete(b, i) for i in range(30)]
    coefficients, press = ols_press(A, b)
    assert_allclose(coefficients, np.linalg.pinv(A, 1e-12) @ b)
    assert press == pytest.approx(np.mean(np.square(misses)))


def test_press_of_an_interpolant_is_infinite():
    assert ols_press(random(4, 4), random(4))[1] == np.inf


# Step 3


@pytest.mark.parametrize(("n", "d", "k"), [(5, 1, 4), (3000, 2, 10), (2000, 6, 70)])
def test_neighbours_are_scipys(n, d, k):
    x = random(n, d)
    assert_array_equal(nearest_neighbors(x, k), spatial.KDTree(x).query(x, k + 1)[1][:, 1:])


def test_neighbours_among_heavy_ties():
    x = (4 * random(3000, 3)).round()
    found = nearest_neighbors(x, 30)
    assert_allclose(np.linalg.norm(x[found] - x[:, None], axis=2), spatial.KDTree(x).query(x, 31)[0][:, 1:])
    assert all(len({i, *row}) == 31 for i, row in enumerate(found))


def test_gradients_do_not_see_a_jump():
    x = sobol(500, 2)
    f = (2 * x[:, 0] - x[:, 1] + 5 * hyperplane(x))[:, None]
    assert_allclose(meacd.gradients(x, f, (6, 10)), np.tile([2, -1], (500, 1)))


# Step 4


def test_connected_ward_is_scikit_learns():
    x, points = random(300, 2), random(300, 3, seed=1)
    children, *_, heights = ward_tree(points, connectivity=kneighbors_graph(x, 8), return_distance=True)
    merges = meacd.ward(points, nearest_neighbors(x, 8))
    assert_array_equal(np.sort(merges[:, :2]), np.sort(children))
    assert_allclose(merges[:, 2], heights)


def test_ward_joins_a_graph_in_pieces_last():
    points = random(60, 2) + np.repeat([0, 10, 30], 20)[:, None]
    merges = meacd.ward(points, nearest_neighbors(points, 19))
    assert_allclose(merges[:, 2], hierarchy.linkage(points, "ward")[:, 2])


def test_ward_in_linear_memory_is_scipys():
    points = random(400, 3)
    ours, scipys = meacd.chain_ward(points), hierarchy.linkage(points, "ward")
    assert_allclose(np.c_[np.sort(ours[:, :2]), ours[:, 2:]], scipys)
    assert_allclose(meacd.chain_ward(points.round())[:, 2], hierarchy.linkage(points.round(), "ward")[:, 2], atol=1e-9)


def test_paper_splits_a_step_into_two_constants():
    x = np.linspace(0, 1, 50)
    model = MEACD(method="paper").fit(x, np.sign(x - 0.5))
    assert (model.n_elements_, model.degrees_) == (2, [0, 0])
    assert_allclose(model.predict([0.1, 0.45, 0.55, 0.9]), [-1, -1, 1, 1])


def test_paper_stops_early_on_a_regular_function():
    model = fit(lambda x: bifurcation(x, 1), 500, method="paper", n_connect=10)
    assert model.n_elements_ == 1
    assert error(model, lambda x: bifurcation(x, 1)) < 1e-7


# Step 5


def test_backpropagation_matches_finite_differences():
    network, x, one_hot = meacd.MLP(2, 3, np.random.default_rng(0)), random(20, 2), np.eye(3)[np.arange(20) % 3]
    loss, gradient = network.backward(x, one_hot)
    for direction in np.random.default_rng(1).normal(size=(5, len(gradient))):
        network.weights += 1e-8 * direction
        assert (network.backward(x, one_hot)[0] - loss) / 1e-8 == pytest.approx(gradient @ direction, rel=1e-3)
        network.weights -= 1e-8 * direction


def test_paper_beats_plain_chaos_on_a_partial_jump_and_caution_helps():
    def partial(x):
        return np.sign(x[:, 0] - 0.5) * (0.5 * x[:, 1] - 0.25)

    model, x = fit(partial, 500, method="paper"), random(20_000, 2)
    assert error(model, partial) < error(fit(partial, 500, method="paper", n_elements=(1, 1)), partial) / 3
    cautious = model.predict(x, theta=0.85)
    assert_array_equal(np.isnan(cautious), model.confidence(x) < 0.85)
    assert np.isfinite(cautious).mean() > 0.9
    assert np.nanmean((cautious - partial(x)) ** 2) < error(model, partial) / 3


@pytest.mark.parametrize("method", ["paper", "robust"])
def test_users_classifier_decides_the_element(method):
    nearest, x = KNeighborsClassifier(1), random(500, 2)
    model = fit(hyperplane, 200, method=method, classifier=nearest)
    training = sobol(200, 2, seed=0)
    assert np.mean(model.element(x) == model.labels_[spatial.KDTree(training).query(x)[1]]) > 0.995
    assert not hasattr(nearest, "classes_")


# The robust steps


def test_legendre_basis_is_numpys():
    x = np.linspace(2, 5, 30)[:, None]
    basis = meacd.Basis.around(x, np.arange(8)[:, None])
    assert_allclose(basis(x), np.polynomial.legendre.legvander(np.linspace(-1, 1, 30), 7), atol=1e-12)


def test_ridge_press_equals_explicit_refits():
    x = random(40, 2)
    f = np.sin(4 * x[:, :1]) + x[:, 1:] + 0.1 * random(40, 1, seed=1)
    model = meacd.expand(x, f, 5, 30, None)
    A, penalty = model.basis(x), np.exp(meacd.traits(model.basis.k) @ model.decay) * model.basis.k.any(1)
    for i in range(40):
        rest = np.delete(A, i, 0)
        c = np.linalg.solve(rest.T @ rest + np.diag(penalty), rest.T @ np.delete(f, i))
        assert model.squares[i] == pytest.approx((A[i] @ c - f[i, 0]) ** 2, rel=1e-4)


def test_border_matches_rejection_sampling():
    x = np.array([[0.0], [0.2], [0.45], [0.7], [1.0]])
    inside, basis = x[:, 0] > 0.5, meacd.Basis.around(x, np.array([[0], [1]]))
    border = meacd.propagate(basis, np.ones((1, 2)), x, inside, np.zeros(5, int))
    draws = np.random.default_rng(0).normal(size=(400_000, 2))
    fits = ((draws @ basis(x).T > 0) == inside).all(1)
    assert_allclose(border.mean[0], draws[fits].mean(0), atol=0.1)  # the method is approximate
    assert border.evidence + 1 == pytest.approx(np.log(fits.mean()), abs=0.15)  # two terms cost a half each


# Whole robust fits


@pytest.mark.parametrize(
    ("function", "d", "n", "elements", "bound"),
    [
        (hyperplane, 2, 500, 2, 0.015),
        (wavy, 2, 500, 2, 0.06),
        (lambda x: 1.0 * (np.abs(x - 0.45).max(1) < 0.3), 3, 800, 2, 0.01),
        (lambda x: np.abs(np.sin(2 * x[:, 0]) + x[:, 1] - 1.1), 2, 500, 2, 1e-12),
        (lambda x: (3.3 * x[:, 0] + x[:, 1]) % 1, 2, 500, 5, 0.02),
        (lambda x: np.sin(x.sum(1) / 3) + (x[:, 1] + x[:, 2] > x[:, 7] + 0.5), 10, 600, 2, 0.01),
        (lambda x: np.sin(3 * x[:, 0] + x[:, 1]) * np.exp(x[:, 1] * x[:, 2]), 3, 300, 1, 1e-8),
    ],
    ids=["straight", "curved", "corners", "crease", "saw", "ten inputs", "smooth"],
)
def test_shapes_need_no_settings(function, d, n, elements, bound):
    model = fit(function, n, d)
    assert model.n_elements_ == elements
    assert error(model, function, d) < bound


def test_a_history_is_one_model():
    def history(x):
        return bifurcation(x, np.linspace(0, 10, 20))

    model = fit(history, 700)
    assert error(model, history) < 1e-6
    assert_array_equal(model.predict(random(5, 2))[:, 0], 0)


def test_an_output_of_pure_noise_spoils_no_other():
    x, test = sobol(300, 2, seed=0), random(5000, 2)
    model = MEACD().fit(x, np.c_[wavy(x), 1 + 1e-9 * random(300)])
    assert model.n_elements_ == 2
    assert np.median(np.abs(model.predict(test) - np.c_[wavy(test), np.ones(5000)])) < 1e-4


def test_an_exact_element_stays_exact_when_refitted():
    def contact(x):
        return np.maximum(x[:, :4] @ [1, 0.8, -0.6, 0.4] + x[:, 4] ** 2 - 1.1, 0) * (1 + x[:, 5]) + x[:, 6] / 3

    assert error(fit(contact, 800, 7), contact, 7) < 1e-5


@pytest.mark.parametrize("law", [stats.loguniform(1e-6, 1), stats.lognorm(2)])
def test_skewed_inputs_are_straightened_where_that_helps(law):
    X, test = sample(100, [law, (0, 1)], seed=0), sample(1000, [law, (0, 1)], seed=1)
    for function in (lambda X: np.log(X[:, 0]) + X[:, 1]), (lambda X: X[:, 0] * X[:, 1]):
        assert MEACD([law, (0, 1)]).fit(X, function(X)).score(test, function(test)) > 1 - 1e-8


def test_no_confidence_where_the_maps_lose_an_input():
    x = sobol(50, 2, seed=0)
    assert_allclose(MEACD().fit(x * [1, 0], x[:, 0]).confidence([[0.5, 0], [0.5, 0.1]]), [1, 0])
    assert_allclose(MEACD([(0, 1)] * 2, "paper").fit(x, x[:, 0]).confidence([[1, 1], [3, 1]]), [1, 0])


def test_strays_on_a_thin_front_spoil_no_element():
    model, x = fit(lambda x: bifurcation(x, 600), 1000), random(5000, 2)
    x = x[np.abs(x[:, 0] - 1 / 3) > 0.02]
    assert_allclose(model.predict(x), bifurcation(x, 600), atol=1e-3)
    assert 0 < np.abs(sobol(1000, 2, seed=0)[model.strays_, 0] - 1 / 3).max() < 0.02


def test_a_small_element_is_found_among_many_points():
    def corner(x):
        return x[:, 0] + (x.max(1) < 0.2)

    model = fit(corner, 8000, 4)
    assert_array_equal(model.labels_ == np.bincount(model.labels_).argmin(), sobol(8000, 4, seed=0).max(1) < 0.2)
    assert error(model, corner, 4) < 0.2**4 / 2


@pytest.mark.parametrize("seed", range(3))
def test_noise_makes_no_elements_and_is_reported(seed):
    x = sobol(400, 2, seed)
    model = MEACD().fit(x, np.sin(4 * x[:, 0]) + np.random.default_rng(seed).normal(0, 0.2, 400))
    assert model.n_elements_ == 1
    assert model.loo_error_ == pytest.approx(0.04, rel=0.25)


def test_loo_error_counts_the_gates_mistakes():
    model = fit(wavy, 500)
    assert 1 / 3 < model.loo_error_ / error(model, wavy) < 3


def test_confidence_is_low_where_the_model_is_wrong():
    model, x = fit(wavy, 300), random(20_000, 2)
    wrong, confidence = np.abs(model.predict(x) - wavy(x)) > 0.1, model.confidence(x)
    assert wrong[confidence < 0.85].mean() > 20 * wrong[confidence > 0.85].mean()
    assert np.mean(confidence > 0.85) > 0.9


def test_far_from_the_data_nothing_is_wild_or_confident():
    model, far = fit(lambda x: np.sin(9 * x[:, 0] * x[:, 1]), 300), [[3, 3], [-5, 0.5], [100, -100]]
    assert np.abs(model.predict(far)).max() < 3
    assert model.confidence(far).max() < 0.1


def test_a_polynomial_in_normal_inputs_is_exact_in_the_tails():
    inputs, tails = [stats.norm(10, 0.1), stats.norm()], np.array([[9.6, 4], [10.4, -4]])
    X = sample(64, inputs, seed=0)
    model = MEACD(inputs).fit(X, X[:, 0] * X[:, 1] ** 2)
    assert_allclose(model.predict(tails), tails[:, 0] * 16, rtol=1e-6)
    assert model.degrees_ == [2]
    assert model.moments().mean == pytest.approx(10, rel=1e-3)


@pytest.mark.parametrize("counts", [(100, 8), (6, 100), (25, 25)])
def test_grids_predict_between_their_lines(counts):
    assert error(MEACD().fit(grid(*counts), wavy(grid(*counts))), wavy) < 0.06


def test_bounds_on_the_elements_hold():
    def stairs(x):
        return np.floor(4 * x[:, 0])

    assert [fit(stairs, 200, n_elements=pair).n_elements_ for pair in ((1, 10), (1, 1), (2, 2), (6, 8))] == [4, 1, 2, 6]


def test_moments_and_indices_of_the_hyperplane():
    model, first = fit(hyperplane, 1000), np.array([0.71, 0.03]) / 0.91
    assert_allclose(model.moments(), (0.3, 0.91), atol=5e-3)
    assert_allclose(model.sobol_indices(), (first, 1 - first[::-1]), atol=0.01)


def test_indices_of_several_outputs():
    model = fit(lambda x: np.c_[x[:, 0] + 2 * x[:, 1], np.prod(x - 0.5, axis=1), 0 * x[:, 0]], 50)
    assert_allclose(model.sobol_indices(), ([[0.2, 0, 0], [0.8, 0, 0]], [[0.2, 1, 0], [0.8, 1, 0]]), atol=1e-3)


def test_suggested_runs_beat_space_filling_ones():
    model, x = fit(wavy, 150), sobol(150, 2, seed=0)
    for _ in range(5):
        x = np.vstack([x, model.suggest(20)])
        model.fit(x, wavy(x))
    assert len(np.unique(x, axis=0)) == 250
    assert error(model, wavy) < error(fit(wavy, 250), wavy) / 10


# Habits


def test_dataframes_are_matched_by_name_and_models_pickle():
    frame = pd.DataFrame(sobol(100, 2, seed=0), columns=["a", "b"])
    y = hyperplane(frame.to_numpy())
    for model in MEACD().fit(frame, pd.Series(y)), MEACD({"b": (0, 1), "a": (0, 1)}).fit(frame.assign(note="-"), y):
        assert_allclose(pickle.loads(pickle.dumps(model)).predict(frame[["b", "a"]]), y)
        with pytest.raises(ValueError, match=r"lacks the columns \['b'\]"):
            model.predict(frame[["a"]])
    assert "100 runs, 2 elements" in repr(model)


def test_scikit_learn_can_drive_it():
    x = sobol(90, 2, seed=0)
    y = x[:, 0] ** 3 + x[:, 1]
    assert clone(MEACD(degree=(1, 2))).degree == (1, 2)
    assert cross_val_score(make_pipeline(StandardScaler(), MEACD()), x, y, cv=3).min() > 0.9999
    assert GridSearchCV(MEACD(), {"degree": [(0, 1), (0, 3)]}, cv=3).fit(x, y).best_params_ == {"degree": (0, 3)}


def test_runs_at_one_point_are_averaged():
    x = np.linspace(0, 1, 20)
    model = MEACD().fit(np.r_[x, x], np.r_[x + 1, x - 1])
    assert_allclose(model.predict(x), x, atol=1e-9)
    assert model.labels_.shape == (40,)


X = sobol(50, 2, seed=0)
Y = X.sum(1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: MEACD().fit(X, np.where(np.arange(50) == 17, np.nan, Y)), r"y has NaN or inf in 1 rows, \[17\]"),
        (lambda: MEACD().fit(X.T, Y), "transposed"),
        (lambda: MEACD([(0, 1)] * 2).fit(X.T, Y), "transposed"),
        (lambda: MEACD().fit(X, Y[1:]), r"\(50, 2\) and y \(49,\)"),
        (lambda: MEACD(method="paper").fit(X[:10], Y[:10]), "at least 11 points"),
        (lambda: MEACD([(1, 0), (0, 1)]).fit(X, Y), "reversed"),
        (lambda: MEACD(degree=(3, 1)).fit(X, Y), "degree .* reversed"),
        (lambda: MEACD({"a": (0, 1), "b": stats.expon(0.5)}).fit(X, Y), "support .* 'b'"),
        (lambda: MEACD([stats.norm([0, 1])] * 2).fit(X, Y), "scalar parameters"),
        (lambda: MEACD([stats.poisson(1)] * 2).fit(X, Y), "continuous"),
        (lambda: MEACD(method="paper", degree=(10, 10)).fit(random(200, 20), random(200)), "design matrix, too large"),
        (lambda: MEACD().fit(random(50, 41), Y), "at most 40"),
        (lambda: MEACD(method="best").fit(X, Y), "method"),
        (lambda: MEACD(classifier="svm").fit(X, Y), "predict_proba"),
        (lambda: MEACD([(0, 1)] * 2).fit(X * [1, 0], Y).moments(), "never varied"),
        (lambda: MEACD().moments(), "not fitted"),
        (lambda: MEACD().sobol_indices(), "not fitted"),
        (lambda: MEACD().predict(X), "not fitted"),
        (lambda: MEACD().suggest(1), "not fitted"),
        (lambda: MEACD().fit(X, Y).predict(X, theta=85), "theta"),
        (lambda: MEACD().fit(X, Y).predict(1e9 * X), "units"),
        (lambda: MEACD().set_params(degrees=3), "degrees"),
        (lambda: sobol(8, 41), "1 to 40"),
        (lambda: sobol(10**12, 2), "n must be"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


# Properties


@settings(quick, max_examples=5)
@given(st.integers(0, 99), st.integers(-12, 12), st.integers(-12, 12), st.sampled_from([-1, 1]))
def test_units_order_repeats_and_constant_columns_change_nothing(seed, x_power, y_power, sign):
    x, test, rows = sobol(150, 2, seed), random(1000, 2), np.random.default_rng(seed).permutation(200) % 150
    scale = sign * 10.0**y_power

    def convert(x):
        return np.c_[(x + 3) * [10.0**x_power, 1], np.full(len(x), 7)]

    changed = MEACD().fit(convert(x[rows]), scale * (wavy(x[rows]) + 50)).predict(convert(test)) / scale - 50
    assert np.isclose(changed, MEACD().fit(x, wavy(x)).predict(test), rtol=0, atol=1e-3).mean() > 0.99


@quick
@given(st.integers(1, 4), st.integers(0, 3), st.integers(0, 99), st.sampled_from(["robust", "paper"]))
def test_polynomials_are_recovered(d, degree, seed, method):
    c = np.random.default_rng(seed).normal(size=meacd.n_terms(degree, d))

    def polynomial(x):
        return design_matrix(x, degree) @ c

    assert error(fit(polynomial, 200, d, method=method, degree=(0, 5)), polynomial, d) < 1e-12


@settings(quick, max_examples=100)
@given(st.data())
def test_any_array_gives_finite_answers_or_a_value_error(data):
    numbers = st.sampled_from([st.floats(), st.floats(-5, 5), st.integers(0, 2).map(float)])
    X = data.draw(arrays(float, array_shapes(min_side=0, max_side=12), elements=data.draw(numbers), fill=st.nothing()))
    y = data.draw(arrays(float, len(X), elements=data.draw(numbers), fill=st.nothing()))
    try:
        model = MEACD().fit(X, y)
    except ValueError as refusal:
        assert type(refusal) is ValueError
        assert any(word in str(refusal) for word in ("X ", "y "))
    else:
        assert np.abs(model.predict(X) - y.mean()).max() <= 2 * np.ptp(y) + 1e-9 * np.abs(y).max()
        assert np.all((model.confidence(X) >= 0) & (model.confidence(X) <= 1))
