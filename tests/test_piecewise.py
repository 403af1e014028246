"""MEACD as its users meet it."""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from numpy.testing import assert_allclose, assert_array_equal
from scipy import spatial, stats
from sklearn.neighbors import KNeighborsClassifier

from meacd import MEACD, design_matrix, fit_meacd, n_terms, sample

quick = settings(deadline=None, derandomize=True, database=None, max_examples=10)


def design(n, d, seed=0):
    return sample(n, [(0, 1)] * d, seed=seed)


def random(*shape, seed=1):
    return np.random.default_rng(seed).random(shape)


def grid(*counts):
    return np.stack(np.meshgrid(*[np.linspace(0, 1, count) for count in counts]), -1).reshape(-1, len(counts))


def fit(function, n, d=2, **options):
    x = design(n, d)
    return MEACD(**options).fit(x, function(x))


def error(model, function, d=2):
    """The RMS error over the standard deviation, for each output."""
    x = random(10_000, d)
    return np.sqrt(np.mean((model.predict(x) - function(x)) ** 2, axis=0) / function(x).var(0))


def smooth(x):
    return np.sin(3 * x[:, 0]) + x[:, -1] ** 2 + x[:, 0] * x[:, -1]


def step(x):
    return np.where(x[:, 0] + 0.3 * x[:, 1] > 0.5, 1.0, -1.0)


def kink(x):
    return np.abs(np.sin(2 * x[:, 0]) + x[:, 1] - 1.1)


def wavy(x):
    above = x[:, 1] > 0.5 + 0.2 * np.sin(6 * x[:, 0])
    return np.where(above, 2 + np.sin(3 * x[:, 0]) * x[:, 1], np.exp(x[:, 0] - x[:, 1]) - 1)


# The search


@pytest.mark.parametrize(
    ("function", "d", "n", "elements", "bound"),
    [
        (step, 2, 300, 2, 0.15),
        (wavy, 2, 300, 2, 0.25),
        (kink, 2, 300, 2, 1e-5),
        (lambda x: (3.3 * x[:, 0] + x[:, 1]) % 1, 2, 500, 5, 0.5),
        (lambda x: np.sin(3 * x[:, 0] + x[:, 1]) * np.exp(x[:, 1] * x[:, 2]), 3, 300, 1, 1e-4),
    ],
    ids=["straight", "curved", "kink", "saw", "smooth"],
)
def test_shapes_need_no_settings(function, d, n, elements, bound):
    model = fit(function, n, d)
    assert model.n_elements_ == elements
    assert error(model, function, d) < bound


@pytest.mark.parametrize(("d", "n"), [(17, 300), (22, 300), (30, 60), (40, 100)])
def test_few_active_inputs_among_many(d, n):
    def terms(x):
        return np.exp(x[:, 0] + x[:, 1])

    assert error(fit(terms, n, d), terms, d) < 1e-3


def test_a_kink_among_idle_inputs():
    def bent(x):
        return np.abs(x[:, 2] - 0.7 * x[:, 11] - 0.2) + np.sin(x[:, 5])

    assert error(fit(bent, 200, 16), bent, 16) < 0.01


def test_a_small_element_is_found_among_many_runs():
    def corner(x):
        return x[:, 0] + (x.max(1) < 0.2)

    model = fit(corner, 5000, 4)
    assert_array_equal(model.labels_ == np.bincount(model.labels_).argmin(), design(5000, 4).max(1) < 0.2)


def test_a_small_element_is_found_in_inputs_that_look_idle():
    x = design(1000, 3)
    inside = ((x - 0.5) ** 2).sum(1) < 0.012
    labels = MEACD().fit(x, x[:, 0] + inside).labels_
    assert_array_equal(labels == labels[inside.argmax()], inside)


def test_noise_makes_no_elements_and_is_reported():
    x = design(400, 2)
    y = np.sin(4 * x[:, 0]) + np.random.default_rng(0).normal(0, 0.2, 400)
    model = MEACD().fit(x, y)
    assert (model.n_elements_, len(model.strays_)) == (1, 0)
    assert model.loo_error_ == pytest.approx(0.04, rel=0.25)
    assert model.error_ == pytest.approx(0.2 / y.std(), rel=0.25)


@pytest.mark.parametrize("counts", [(100, 8), (6, 100)])
def test_grids_predict_between_their_lines(counts):
    assert error(MEACD().fit(grid(*counts), wavy(grid(*counts))), wavy) < 0.25


def test_bounds_on_the_elements_hold():
    def stairs(x):
        return np.floor(4 * x[:, 0])

    assert [fit(stairs, 200, n_elements=pair).n_elements_ for pair in ((1, 10), (1, 1), (2, 2), (6, 8))] == [4, 1, 2, 6]


def test_a_smooth_output_is_not_searched_but_a_faint_jump_is(caplog):
    def faint(x):
        return smooth(x) + 0.03 * (x[:, 1] > 0.6 * x[:, 0] + 0.2)

    with caplog.at_level("INFO", "meacd"):
        assert 1e-4 < fit(lambda x: np.log(1 + x.sum(1)) + 1, 40, 3).error_ < 0.03
    assert "leave-one-out" not in caplog.text
    assert fit(faint, 120).n_elements_ == 2


# Random simulators


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    "run", [lambda rng, mean: rng.binomial(1, mean), lambda rng, mean: rng.poisson(mean)], ids=["pass or fail", "count"]
)
def test_discrete_noise_is_not_sorted_into_elements(run, seed):
    x = design(120, 2, seed)
    y = run(np.random.default_rng(seed), 0.1 + 0.3 * x[:, 0])
    model = MEACD().fit(x, y)
    assert (model.n_elements_, len(model.strays_)) == (1, 0)
    assert model.predict(random(2000, 2)).mean() == pytest.approx(y.mean(), abs=0.01)


def test_a_random_pass_or_fail_beside_a_jump_keeps_its_mean():
    x = design(150, 2)
    y = 3 * (x[:, 0] > 0.5) + np.random.default_rng(0).binomial(1, 0.3, 150)
    model = MEACD().fit(x, y)
    for low in 0, 0.6:
        predicted = model.predict(random(2000, 2) * [0.4, 1] + [low, 0])
        assert predicted.mean() == pytest.approx(y[np.abs(x[:, 0] - low - 0.2) < 0.2].mean(), abs=0.05)
        assert predicted.std() < 0.3  # sorted by its value, the noise would bring 0.46


def test_a_few_large_values_of_skewed_noise_are_no_front():
    x = design(200, 2)
    mean = 1 + 3 * x[:, 0] + x[:, 1]
    y = np.random.default_rng(0).exponential(mean) - 1
    assert np.abs(MEACD().fit(x, y).predict(x) + 1 - mean).max() < 1.5


# Tables with a history


@pytest.mark.parametrize("values", [[3], [20], [-9999] * 12, [1e20, -9999, 30, 6]], ids=str)
def test_outliers_are_named_and_bend_nothing(values):
    x = design(100, 3)
    y = smooth(x)
    rows = np.sort(np.random.default_rng(0).choice(100, len(values), replace=False))
    y[rows] = values
    model = MEACD().fit(x, y)
    assert_array_equal(model.strays_, rows)
    assert error(model, smooth, 3) < 1e-4
    assert model.error_ > 0.1  # they may be real


@pytest.mark.parametrize("value", [-9999, 1.2])
def test_an_outlier_hides_no_jump_and_no_jump_hides_it(value):
    x = design(300, 2)
    row = np.argmin(np.hypot(*(x - [0.3, 0.2]).T))
    model = MEACD().fit(x, np.where(np.arange(300) == row, value, wavy(x)))
    assert (model.n_elements_, model.strays_.tolist()) == (2, [row])


def test_one_run_beyond_a_threshold_leaves_its_probability_in_doubt():
    x = design(100, 2)
    _, high = MEACD().fit(x, np.arange(100) == 34).probability(above=0.5).confidence_interval()
    assert high.value > 0.01


def test_a_narrow_peak_is_no_outlier():
    def peak(x):
        return 0.1 * np.sin(30 * x[:, 0]) - x[:, 0] + np.exp(-((50 * (x[:, 0] - 0.65)) ** 2))

    x = random(100, 1, seed=2)
    assert error(MEACD().fit(x, peak(x)), peak, 1) < 0.15


def test_equal_runs_give_their_constant_but_no_certainty():
    with pytest.warns(UserWarning):
        model = MEACD().fit(design(20, 2), np.zeros((20, 13)))
    assert_array_equal(model.predict(random(5, 2)), 0)
    assert model.probability(above=0.5).confidence_interval()[1].value.min() > 0.01


def test_odd_runs_that_lie_together_are_an_element():
    x = design(200, 3)
    model = MEACD().fit(x, np.where(x[:, 0] + x[:, 1] > 1.6, -9999, smooth(x)))
    assert (model.n_elements_, len(model.strays_)) == (2, 0)


def test_a_crowd_of_runs_spoils_nothing():
    x = np.r_[design(30, 2), 0.4 + 1e-3 * random(100, 2)]
    assert error(MEACD().fit(x, smooth(x)), smooth) < 1e-4


@pytest.mark.parametrize("method", ["robust", "paper"])
def test_replicates_are_averaged_and_their_scatter_is_reported(method):
    x = np.linspace(0, 1, 20)
    model = MEACD(method=method).fit(np.r_[x, x], np.r_[x + 1, x - 1])
    assert_allclose(model.predict(x), x, atol=1e-9)
    assert model.labels_.shape == (40,)
    assert model.error_ > 0.9


# Several outputs


def test_exact_outputs_of_different_inputs_are_both_exact():
    def two(x):
        return np.c_[x[:, 0] * x[:, 1], ((x[:, 2:4] - 0.5) ** 2).sum(1)]

    assert error(fit(two, 100, 10), two, 10).max() < 1e-9


def test_noise_in_one_output_spoils_no_other():
    x = design(300, 2)
    test = random(5000, 2)
    model = MEACD().fit(x, np.c_[wavy(x), 1 + 1e-9 * random(300), x[:, 0] + random(300, seed=2) - 0.5])
    assert model.n_elements_ == 2
    misses = np.median(np.abs(model.predict(test) - np.c_[wavy(test), np.ones(5000), test[:, 0]]), axis=0)
    assert (misses < [1e-6, 1e-9, 0.05]).all()


def test_outputs_with_different_borders_are_each_resolved():
    def three(x):
        return np.c_[wavy(x), kink(x), np.tanh(30 * (x[:, 0] - 0.7))]

    model = pickle.loads(pickle.dumps(fit(three, 200)))
    assert (error(model, three) < [0.25, 1e-5, 1e-3]).all()
    assert 1 / 3 < model.error_ / (error(model, three)[0] / np.sqrt(3)) < 3


def test_a_wide_table_keeps_an_unlike_column_and_a_constant_one():
    def history(x):
        return np.c_[np.sin(np.linspace(0, 3, 500) * (1 + x[:, :1])), np.cos(5 * x[:, 1]) * x[:, 2]]

    x = design(100, 3)
    test = random(200, 3)
    predicted = MEACD().fit(x, np.c_[history(x), random(100)]).predict(test)
    assert_allclose(predicted[:, :-1], history(test), atol=1e-4)
    assert_array_equal(predicted[:, 0], 0)


# Laws


@pytest.mark.parametrize("law", [stats.loguniform(1e-6, 1), stats.lognorm(2)])
def test_skewed_inputs_are_straightened_where_that_helps(law):
    inputs = [law, (0, 1)]
    X = sample(100, inputs, seed=0)
    test = sample(1000, inputs, seed=1)
    for function in (lambda X: np.log(X[:, 0]) + X[:, 1]), (lambda X: X[:, 0] * X[:, 1]):
        assert MEACD(inputs).fit(X, function(X)).score(test, function(test)) > 1 - 1e-8


def test_a_polynomial_is_exact_far_in_the_tails():
    inputs = [stats.lognorm(1), stats.norm()]
    X = sample(64, inputs, seed=0)
    model = MEACD(inputs).fit(X, X[:, 0] * X[:, 1] ** 2)
    assert_allclose(model.predict([[100, 5], [200, -4]]), [2500, 3200], rtol=1e-6)
    assert model.degrees_ == [2]


def test_far_from_the_runs_nothing_else_is_wild_or_confident():
    model = fit(lambda x: np.sin(9 * x[:, 0] * x[:, 1]), 150)
    far = [[3, 3], [-5, 0.5], [100, -100]]
    assert np.abs(model.predict(far)).max() < 3
    assert model.confidence(far).max() < 0.25


def test_no_confidence_where_the_maps_lose_an_input():
    x = design(50, 2)
    assert_allclose(MEACD().fit(x * [1, 0], x[:, 0]).confidence([[0.5, 0], [0.5, 0.1]]), [1, 0])
    assert_allclose(MEACD([(0, 1)] * 2, "paper").fit(x, x[:, 0]).confidence([[1, 1], [3, 1]]), [1, 0])


def test_moments_and_indices_of_a_step():
    model = fit(step, 1000)
    first = np.array([0.71, 0.03]) / 0.91
    assert_allclose(tuple(model.moments()), (0.3, 0.91), atol=5e-3)
    assert_allclose(tuple(model.sobol_indices()), (first, 1 - first[::-1]), atol=0.01)


# The error


def test_suggested_runs_cut_the_error_and_error_follows():
    x = design(150, 2)
    model = MEACD([(0, 1)] * 2).fit(x, wavy(x))
    before = model.error_
    for _ in range(5):
        assert 1 / 3 < model.error_ / error(model, wavy) < 3
        x = np.vstack([x, model.suggest(20)])
        model.fit(x, wavy(x))
    assert model.error_ < before / 3
    assert error(model, wavy) < error(fit(wavy, 250), wavy) / 3


def test_the_error_is_that_under_the_laws():
    x = design(300, 2)
    assert MEACD([stats.norm(0.8, 0.03)] * 2).fit(x, step(x)).error_ < 1e-4
    assert MEACD([stats.norm(0.385, 0.01)] * 2).fit(x, step(x)).error_ > 0.2


def test_the_error_sees_between_the_levels_of_a_grid():
    def front(x):
        return np.tanh(40 * (x[:, 0] - 0.35)) * (1 + x[:, 1])

    model = MEACD().fit(grid(10, 10), front(grid(10, 10)))
    assert 1 / 4 < model.error_ / error(model, front) < 4


# The published method


def test_the_papers_method_is_the_reference():
    x = grid(12, 12)[np.lexsort(grid(12, 12).T[::-1])]
    test = random(500, 2)
    model = MEACD(method="paper", n_connect=10).fit(3 * x + 1, wavy(x))
    reference = fit_meacd(x, wavy(x), n_connect=10)
    assert model.n_elements_ == len(reference.models)
    assert np.isclose(model.predict(3 * test + 1, 0.85), reference.predict(test, 0.85), equal_nan=True).mean() > 0.99
    assert model.loo_error_ == pytest.approx(max(local.press for local in reference.models))
    assert 1 / 3 < model.error_ / error(reference, wavy) < 3


@pytest.mark.parametrize("method", ["paper", "robust"])
def test_the_users_classifier_decides_the_element(method):
    nearest = KNeighborsClassifier(1)
    x = random(500, 2)
    model = fit(step, 200, method=method, classifier=nearest)
    closest = spatial.KDTree(design(200, 2)).query(x)[1]
    assert np.mean(model.element(x) == model.labels_[closest]) > 0.995
    assert np.isclose(model.predict(x), step(design(200, 2))[closest]).mean() > 0.995
    assert not hasattr(nearest, "classes_")


# Any input

X = design(50, 2)
Y = X.sum(1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: MEACD(method="paper").fit(X[:10], Y[:10]), "at least 11 points"),
        (lambda: MEACD(degree=(3, 1)).fit(X, Y), "degree .* reversed"),
        (lambda: MEACD(method="paper", degree=(10, 10)).fit(random(200, 20), random(200)), "too large"),
        (lambda: MEACD().fit(random(50, 41), Y), "at most 40"),
        (lambda: MEACD(method="best").fit(X, Y), "method"),
        (lambda: MEACD(tol=-1).fit(X, Y), "tol"),
        (lambda: MEACD(classifier="svm").fit(X, Y), "predict_proba"),
        (lambda: MEACD().confidence(X), "not fitted"),
        (lambda: MEACD().element(X), "not fitted"),
        (lambda: MEACD().fit(X, Y).predict(X, theta=85), "theta"),
        (lambda: MEACD().fit(X, Y).predict(1e9 * X), "units"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@settings(quick, max_examples=3)
@given(st.integers(0, 99), st.integers(-12, 12), st.integers(-12, 12), st.sampled_from([-1, 1]))
def test_units_order_repeats_and_constant_columns_change_nothing(seed, x_power, y_power, sign):
    x = design(150, 2, seed)
    test = random(1000, 2)
    rows = np.random.default_rng(seed).permutation(200) % 150
    scale = sign * 10.0**y_power

    def convert(x):
        return np.c_[(x + 3) * [10.0**x_power, 1], np.full(len(x), 7)]

    changed = MEACD().fit(convert(x[rows]), scale * (wavy(x[rows]) + 50)).predict(convert(test)) / scale - 50
    assert np.isclose(changed, MEACD().fit(x, wavy(x)).predict(test), rtol=0, atol=1e-3).mean() > 0.99


@quick
@given(st.integers(1, 4), st.integers(1, 3), st.integers(0, 99), st.sampled_from(["robust", "paper"]))
def test_polynomials_are_recovered(d, degree, seed, method):
    c = np.random.default_rng(seed).normal(size=n_terms(degree, d))

    def polynomial(x):
        return design_matrix(x, degree) @ c

    assert error(fit(polynomial, 200, d, method=method, degree=(0, 5)), polynomial, d) < 1e-9


@pytest.mark.filterwarnings("ignore::UserWarning")  # of equal runs
@settings(quick, max_examples=60)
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
        assert 0 <= model.error_ < np.inf
