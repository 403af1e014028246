"""calibrate against posteriors that are known, on simulators that serve as their own model and on fitted ones."""

import pickle
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

from nested_gp import GP, Code, NestedGP
from uq_surrogates import sample
from uq_surrogates.answers import calibration
from uq_surrogates.core.estimator import Estimator
from uq_surrogates.core.inputs import read_inputs
from uq_surrogates.core.model import Belief, Model
from uq_surrogates.core.surface import Surface
from uq_surrogates.models.choice import crowded, piecewise_weights

TIMES = np.linspace(0, 1, 20)
LINE = {"level": stats.norm(0, 10), "slope": stats.norm(0, 10)}


class Known(Model, Estimator):
    """A function with stated error bars, which all its outputs share, and a stated scatter."""

    n_errors = 10**4

    def __init__(self, function, inputs, doubt=lambda X: 0 * X[:, :1], scatter=0.0, names=None):
        self.function, self.doubt, self.scatter = function, doubt, scatter
        self.n_noises = int(scatter > 0)
        inputs = read_inputs(inputs)
        self.m = self.mean(inputs.from_scores(np.zeros((1, len(inputs.laws))))).shape[1]
        self.surface = Surface(self, inputs, (self.m,), 0, names)

    def _surface(self, code=None):
        return self.surface

    def mean(self, X):
        return self.function(X).reshape(len(X), -1)

    def belief(self, X):
        return Belief.normal(self.mean(X), self.doubt(X).repeat(self.m, axis=1))

    def errors(self, X):
        return self.belief(X).rms()[:, :, None]

    def noise(self, X, mean):
        return np.full_like(mean, self.scatter)


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(calibration, "N_PARTICLES", 256)


def line(X):
    return X[:, :1] + X[:, 1:] * TIMES


def noise_of(size, shape=20):
    return np.random.default_rng(0).normal(0, size, shape)


def assert_normal(result, A, y, noise, prior):
    """The posterior of y = A x + noise, under a normal prior of that covariance."""
    A, y = A / np.reshape(noise, (-1, 1)), y / noise
    covariance = np.linalg.inv(A.T @ A + np.linalg.inv(prior))
    std = np.sqrt(covariance.diagonal())
    assert np.abs((result.value - covariance @ A.T @ y) / std).max() < 0.2
    assert result.samples.std(axis=0) == pytest.approx(std, rel=0.12)
    assert np.all(result.model_error == 0)


def holds(result, truth):
    low, high = result.confidence_interval(0.99)
    return ((low.value <= truth) & (truth <= high.value)).all()


def test_ten_parameters_narrowed_a_hundredfold():
    A = np.random.default_rng(1).normal(size=(14, 10))
    y = A @ np.linspace(-1, 1, 10) + noise_of(0.02, 14)
    result = Known(lambda X: X @ A.T, [stats.norm()] * 10).calibrate(y, 0.02)
    assert_normal(result, A, y, 0.02, np.eye(10))
    assert result.names == list(range(10))
    assert result.error < 1e-3


def test_correlated_priors_missing_measurements_and_a_noise_for_each():
    noise = np.linspace(5, 30, 20)
    y = np.where(TIMES < 0.3, np.nan, 4 + TIMES + noise * noise_of(1))
    correlation = np.array([[1, -0.8], [-0.8, 1]])
    result = Known(line, LINE).under(correlation=correlation).calibrate(y, noise)
    assert_normal(result, np.c_[TIMES**0, TIMES][6:], y[6:], noise[6:], 100 * correlation)


def test_two_narrow_modes_keep_their_weights_beside_a_region_of_doubt():
    def doubt(X):
        return 3 * (np.abs(X[:, :1] ** 2 - 1) > 0.2)

    model = Known(lambda X: np.c_[X[:, 0] ** 2, X[:, 1:]], [stats.norm(0.5), (0, 1), (0, 1)], doubt)
    result = model.calibrate([1, 0.3, 0.6], 0.002)
    assert np.mean(result.samples[:, 0] > 0) == pytest.approx(special.expit(1), abs=0.05)


def test_a_curved_ridge_against_a_bound():
    result = Known(lambda X: X[:, 0] * X[:, 1], [(0, 1), (0, 1)]).calibrate([0.1], 0.001)
    assert stats.kstest(result.samples[:, 0], stats.loguniform(0.1, 1).cdf).statistic < 0.05


def test_a_discrete_parameter_takes_its_own_values():
    result = Known(lambda X: X[:, 0] * X[:, 1], [stats.randint(1, 5), (0, 1)]).calibrate([1.5], 0.01)
    assert [np.mean(result.samples[:, 0] == k) for k in (2, 3, 4)] == pytest.approx(np.array([6, 4, 3]) / 13, abs=0.05)
    assert result.value[0] == 3


def test_an_inferred_noise_gives_students_law():
    y = 3 + noise_of(0.1, 5)
    result = Known(lambda X: X.repeat(5, axis=1), [(0, 10)]).calibrate(y)
    low, high = result.confidence_interval(0.9)
    assert high.value - low.value == pytest.approx(2 * stats.t(4).ppf(0.95) * stats.sem(y), rel=0.12)
    assert result.noise == pytest.approx(y.std(ddof=1), rel=0.2)


def test_an_error_that_the_outputs_share_does_not_average_out(quick):
    model = Known(lambda X: X.repeat(200, axis=1), [(0, 10)], lambda X: 0.1 + 0 * X)
    result = model.calibrate(5 + noise_of(0.1, 200), 0.1)
    assert 0.1 < result.samples.std() < 0.35  # 0.01 if it did; and the error bars are doubted
    assert result.error > 1


def test_a_random_simulators_scatter_adds_to_the_noise():
    result = Known(lambda X: X, [(0, 10)], scatter=0.4).calibrate([5], 0.3)
    assert result.samples.std() == pytest.approx(0.5, rel=0.1)
    assert result.error < 1e-3


@pytest.mark.parametrize("noise", [0.02, None])
def test_a_wrong_simulator_gets_a_model_error_and_a_wider_posterior(noise, quick):
    bias = 0.5 * np.sin(7 * TIMES)
    result = Known(line, LINE).calibrate(1 + 2 * TIMES + bias + noise_of(0.02), noise)
    assert holds(result, [1, 2])
    assert result.samples.std(axis=0).max() < 4  # the priors' is 10
    assert result.model_error == pytest.approx((bias - np.polyval(np.polyfit(TIMES, bias, 1), TIMES)).std(), rel=0.1)
    assert result.noise == pytest.approx(0.02, rel=0.5)


def two_outputs():
    inputs = {"time": (0, 1)} | LINE
    return Known(lambda X: np.c_[X[:, 1] + X[:, 2] * X[:, 0], 1e3 * X[:, 2] * X[:, 0]], inputs, names=["a", "b"])


def test_at_gives_each_output_its_own_noise_and_model_error(quick):
    measured = {"b": 2e3 * TIMES + noise_of(30)[::-1], "a": 1 + 2 * TIMES + np.sin(9 * TIMES) + noise_of(0.05)}
    result = two_outputs().calibrate(measured, at={"time": TIMES})
    assert result.names == ["level", "slope"]
    assert result.noise == pytest.approx([0.05, 30], rel=0.5)
    assert result.model_error[0] > 0.3
    assert result.model_error[1] == 0
    assert holds(result, [1, 2])


def test_names_row_order_and_units_do_not_matter(quick):
    table = pd.DataFrame({"time": TIMES, "b": 2e3 * TIMES, "a": 1 + 2 * TIMES})[:6]
    table.loc[2, "a"] = np.nan
    plain = two_outputs().calibrate(table[["a", "b"]].to_numpy(), [0.1, 50], {0: TIMES[:6]})
    named = two_outputs().calibrate(table[::-1], {"b": 50, "a": 0.1}, table[["time"]][::-1])
    assert np.array_equal(plain.samples, named.samples)
    y = 1 + TIMES + noise_of(0.1)
    small = Known(lambda X: line(X) * 2.0**-60, LINE).calibrate(y * 2.0**-60)
    assert small.value == pytest.approx(Known(line, LINE).calibrate(y).value, abs=0.01)


def decay(X):
    return X[:, :1] * np.exp(-X[:, 1:] * TIMES) * np.cos(X[:, 1:] * TIMES)


def test_aimed_runs_reach_the_simulators_posterior_and_avoid_failures(quick):
    inputs = {"start": (40, 100), "rate": (0.5, 9)}
    y = decay(np.array([[70, 3]]))[0] + noise_of(0.02)
    exact = Known(decay, inputs).calibrate(y, 0.02)
    model = GP(inputs).fit(X := sample(6, inputs, seed=0), decay(X))
    first = pickle.loads(pickle.dumps(model.calibrate(y, 0.02)))
    assert first.error > 1
    assert holds(first, exact.value)
    failed = model.suggest(1, goal=first)
    assert np.abs(model.suggest(2, goal=first, avoid=failed) - failed).max(axis=1).min() > 0.1
    for _ in range(3):
        model.fit(X := np.vstack([X, model.suggest(3, goal=first)]), decay(X))
    last = model.calibrate(y, 0.02)
    assert last.error < 0.3
    assert (np.abs(last.value - exact.value) < 0.3 * exact.samples.std(axis=0)).all()
    assert model.under(last).moments().mean == pytest.approx(decay(exact.samples).mean(axis=0), abs=0.01)


def test_few_runs_give_wide_intervals_that_hold(quick):
    inputs = [(40, 100), (0.5, 9)]
    model = GP(inputs).fit(X := sample(6, inputs, seed=1), decay(X))
    truths = sample(4, inputs, seed=2)
    results = [model.calibrate(y + noise_of(0.02), 0.02) for y in decay(truths)]
    assert all(map(holds, results, truths))
    assert np.median([result.samples.std(axis=0) for result in results], axis=0)[0] < 10  # the prior's is 17


def test_aimed_runs_refute_the_noise_that_sparse_ones_suggest():
    x = np.r_[np.linspace(0, 1, 16), np.linspace(0.5, 0.51, 10)]
    model = GP([(0, 1)]).fit(x, x + 0.05 * np.sin(300 * x**2))
    mean, std = model.posterior([0.505])
    assert mean == pytest.approx(0.505 + 0.05 * np.sin(300 * 0.505**2), abs=1e-4)
    assert std < 1e-3


def test_aimed_runs_count_most_in_the_choice_of_a_regression():
    plain = sample(24, [(0, 1)] * 2, seed=0)
    crowd = crowded(np.vstack([plain, 0.5 + plain[:16] / 20]))
    assert crowd[24:].all()
    assert not crowded(np.random.default_rng(0).random((200, 1))).any()
    smooth = SimpleNamespace(left_out=np.where(crowd, 1e-3, 1)[:, None])
    piecewise = SimpleNamespace(left_out=np.where(crowd, 1e-2, 0.3)[:, None], strays=crowd & False, has_borders=False)
    assert piecewise_weights(smooth, piecewise, crowd) == 0
    assert piecewise_weights(smooth, piecewise, crowd & False) == 1


def test_a_network_runs_only_the_code_that_was_measured(quick):
    codes = [Code("near", lambda x, k: np.exp(-k * x), ("x", "k")), Code("far", np.multiply, ("near", "k"))]
    network = NestedGP({"x": (0, 1), "k": (0, 5)}, codes)
    network.fit(network.sample(6))
    data = {"measured": np.exp(-2 * TIMES[5::5]), "noise": 1e-3, "at": {"x": TIMES[5::5]}, "code": "near"}
    before = network.calibrate(**data)
    assert set(network.ask(3, goal=before)) == {"near"}
    after = network.enrich(6, goal=before).calibrate(**data)
    assert after.error < before.error / 2
    assert after.value == pytest.approx([2], abs=0.01)


def test_a_fixed_input_stays_fixed_in_the_table_and_the_picture(quick):
    pytest.importorskip("matplotlib").use("agg")
    result = Known(line, LINE).under({"level": 1}).calibrate(1 + 2 * TIMES, 0.01)
    assert str(result).splitlines()[1].split() == ["level", "1", "1", "1"]
    assert [axes.get_xlabel() for axes in result.plot()[-1]] == ["level", "slope"]


AT = {"time": [0.1, 0.2, 0.3]}
ONES = np.ones((3, 2))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.ones(3), 1), "measured has shape"),
        ((ONES.T, 1, AT), "measured has shape"),
        ((ONES * np.nan, 1, AT), "measured holds only NaN"),
        ((ONES * np.inf, 1, AT), "measured has inf"),
        (({"a": [1, 2, 3], "c": [1, 2, 3]}, 1, AT), "measured lacks"),
        ((ONES, 0, AT), "noise .* positive"),
        ((ONES, [1, np.nan], AT), "noise .* positive"),
        ((ONES, [1, 1, 1], AT), "noise has shape"),
        ((ONES, "big", AT), "noise must be"),
        ((ONES, 1, {"tim": [1, 2, 3]}), "at holds 'tim'"),
        ((ONES, 1, [0.1, 0.2, 0.3]), "at must be a table"),
        ((ONES, 1, AT | {"level": [1] * 3, "slope": [1] * 3}), "not all"),
        ((ONES, 1, {"time": [0, np.nan, 1]}), "of at has NaN"),
        ((pd.DataFrame(ONES, columns=["a", "b"]), 1, pd.DataFrame(AT)[::-1]), "row labels"),
        ((ONES[:1], None, {"time": [0.5]}), "give noise"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        two_outputs().calibrate(*arguments)


def test_measurements_in_other_units_are_a_model_error_even_where_the_surrogate_is_unsure_somewhere():
    def both(X):
        return np.c_[X[:, 0] * X[:, 1], 300 + X[:, 0] * X[:, 1]]

    model = Known(both, [(0, 1), (1, 2)], doubt=lambda X: 1e-4 + 50.0 * (X[:, :1] > 0.95))
    at = np.linspace(1, 2, 5)
    result = model.calibrate(both(np.c_[np.full(5, 0.4), at]) - [0, 273], noise=0.01, at={1: at})
    low, high = result.confidence_interval()
    assert result.model_error[1] == pytest.approx(273, rel=0.01)
    assert low.value[0] < 0.4 < high.value[0]
