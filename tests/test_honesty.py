"""Ordinary tables on which an answer must be right, or its interval must say that it may not be."""

import warnings

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.spatial.distance import cdist
from sklearn.base import clone

from meacd import MEACD
from nested_gp import GP
from tbcf import TBCF
from uq_surrogates import Surrogate, sample
from uq_surrogates.core.repeats import merge_repeats
from uq_surrogates.models.sheets import with_processes

SQUARE = [(0, 1)] * 2
NORMAL = [stats.norm()] * 3
both = pytest.mark.parametrize("Model", [MEACD, GP])


def ends(result):
    low, high = result.confidence_interval()
    return low.value, high.value


def smooth(X):
    return np.sin(3 * X[:, 0]) + X[:, 0] * X[:, 1]


# The choice


def test_each_output_takes_the_model_that_suits_it():
    def outputs(X):
        return np.c_[np.sin(9 * X[:, 0]) + np.abs(X[:, 1] - 0.4) ** 1.5, X[:, 0] + (X @ [1, 0.7] > 0.8)]

    X, test = sample(50, SQUARE, seed=0), sample(1000, SQUARE, seed=1)
    errors = [
        np.abs(M(SQUARE).fit(X, outputs(X)).predict(test) - outputs(test)).mean(0) for M in (Surrogate, GP, MEACD)
    ]
    np.testing.assert_allclose(errors[0], np.min(errors[1:], axis=0), rtol=1e-6)
    assert np.argmin(errors[1:], axis=0).tolist() == [0, 1]


def test_an_output_that_runs_away_before_a_jump_spoils_only_its_neighbourhood():
    def ignition(X):
        delay = 1.2 - X[:, 0] - 0.5 * X[:, 1]
        return np.where(delay < 0, 3 + X[:, 1], np.sin(2 * X[:, 1]) / 5 - 0.1 + 0.004 / (np.abs(delay) + 0.004))

    X, test = sample(80, SQUARE, seed=0), sample(1000, SQUARE, seed=1)
    X[:30, 1] = 0.5 + X[:30, 1] / 2
    X[:30, 0] = 1.2 - 0.5 * X[:30, 1] - 0.03 * (X[:30, 0] - 0.3)  # as aimed runs lie
    emulator = MEACD(SQUARE, n_elements=(2, 2)).fit(X, ignition(X))._emulator
    models = with_processes(emulator.regression, emulator.table, seed=0), emulator.regression
    ours, plain = (np.quantile(np.abs(model.mean(test)[:, 0] - ignition(test)), 0.75) for model in models)
    assert ours < min(plain / 2, 0.02)


@pytest.mark.parametrize("Model", [Surrogate, GP])
@pytest.mark.parametrize("value", [-9999, 8])
def test_one_bad_run_stays_out_of_the_fit_but_is_followed_up(Model, value):
    X, test = sample(50, SQUARE, seed=0), sample(200, SQUARE, seed=1)
    model = Model(SQUARE).fit(X, np.where(np.arange(50) == 7, value, smooth(X)))
    assert model.outliers_.tolist() == [7]
    np.testing.assert_allclose(model.predict(test), smooth(test), atol=1e-3)
    result = model.probability(above=4) if value > 0 else model.probability(below=-4)
    assert result.value == 0 and 1 / 100 < ends(result)[1] < 1 / 5
    assert cdist(model.suggest(2, goal=result), X[[7]]).min() < 0.15


# Tails


@both
def test_intervals_hold_beyond_the_outputs_that_the_runs_have_shown(Model):
    """A hinge that sets in at 1.2σ passes this threshold once in a hundred."""
    intervals = []
    for seed in range(8):
        X = sample(36, NORMAL, seed=seed)
        model = Model(NORMAL).fit(X, np.maximum(X.sum(axis=1) / np.sqrt(3) - 1.2, 0) ** 1.5)
        intervals.append(ends(model.probability(above=(stats.norm.isf(0.01) - 1.2) ** 1.5)))
    low, high = np.transpose(intervals)
    assert np.sum((low < 0.01) & (high > 0.01)) >= 7
    assert np.median(high - low) < 0.06


def test_an_exact_fit_does_not_rule_out_a_second_way_to_fail():
    def margin(X):
        return np.minimum(3 - X[:, 0], 4 * (3 - X[:, 1]))

    X = 0.6 * sample(10, NORMAL, seed=0)
    assert (margin(X) == 3 - X[:, 0]).all()
    while True:
        model = Surrogate(NORMAL).fit(X, margin(X))
        with warnings.catch_warnings(action="ignore"):
            result = model.probability(below=0)
        if np.ptp(ends(result)) < 0.2 * result.value:
            break
        X = np.vstack([X, model.suggest(4, goal=result)])
        assert len(X) < 80
    assert result.value == pytest.approx(1 - stats.norm.cdf(3) ** 2, rel=0.2)


@both
@pytest.mark.parametrize("sign", [1, -1])
def test_an_output_over_decades_is_right_in_each_of_them(Model, sign):
    def rate(X):
        return sign * (1 + X[:, 1]) * np.exp(-40 / (1 + X[:, 0]))

    X, test = sample(40, SQUARE, seed=0), sample(200, SQUARE, seed=1)
    model = Model(SQUARE).fit(X, rate(X))
    np.testing.assert_allclose(model.predict(test), rate(test), rtol=0.02)
    assert len(model.outliers_) == 0 and model.error_ < 0.03


# Outputs that rest on a value


@both
@pytest.mark.parametrize("floor", [0, 7.3])
def test_an_output_that_is_mostly_at_its_floor(Model, floor):
    X = sample(80, SQUARE, seed=0)
    model = Model(SQUARE).fit(X, floor + np.maximum(X.sum(axis=1) - 1.4, 0))
    assert model.probability(above=floor).value == pytest.approx(0.18, abs=0.04)
    assert model.probability(below=floor).value < 0.02
    assert model.quantile(0.5).value == floor


def test_a_count_is_not_above_itself():
    dice = [stats.randint(1, 7)] * 2
    X = sample(30, dice, seed=0)
    for model in TBCF(lambda X: X.sum(axis=1), dice).fit(), GP(dice).fit(X, X.sum(axis=1)):
        for threshold, chance in (3, 33 / 36), (7, 15 / 36), (11, 1 / 36), (12, 0):
            assert model.probability(above=threshold).value == pytest.approx(chance, abs=0.005)
            assert model.probability(below=14 - threshold).value == pytest.approx(chance, abs=0.005)


# Random simulators


@both
@pytest.mark.parametrize(
    "noise",
    [lambda X, rng: rng.normal(0, 0.6 * X[:, 1] + 0.05), lambda X, rng: rng.exponential(0.3, len(X))],
    ids=["growing", "skewed"],
)
def test_answers_are_about_a_new_run(Model, noise):
    rng = np.random.default_rng(0)
    X, many = sample(400, SQUARE, seed=0), rng.random((10**5, 2)) * [1, 0.2] + [0, 0.8]
    view = Model(SQUARE).fit(X, X[:, 0] + noise(X, rng)).under({1: (0.8, 1)})
    y = many[:, 0] + noise(many, rng)
    assert view.moments().variance == pytest.approx(y.var(), rel=0.25)
    low, high = ends(view.probability(above=np.quantile(y, 0.97)))
    assert 0.005 < low < 0.03 < high < 0.08


@both
def test_a_random_pass_or_fail(Model):
    X = sample(300, SQUARE, seed=0)
    y = 1.0 * (np.random.default_rng(0).random(300) < 0.02 + 0.2 * X[:, 0])
    model = Model(SQUARE).fit(X, y)
    assert model.moments().mean == pytest.approx(y.mean(), abs=0.02)
    assert model.probability(above=0).value == pytest.approx(y.mean(), abs=0.02)


@both
def test_the_long_tail_of_the_noise_holds_no_outliers(Model):
    X = sample(200, SQUARE, seed=0)
    y = X[:, 0] - 1 + stats.lognorm(1).ppf((np.random.default_rng(0).permutation(200) + 0.5) / 200)
    assert len(Model(SQUARE).fit(X, y).outliers_) == 0


@pytest.mark.parametrize("seed", range(3))
def test_a_random_count_may_pass_the_greatest_that_was_seen(seed):
    X = sample(100, SQUARE, seed=seed)
    y = np.minimum(np.random.default_rng(seed).poisson(3, 100), 6)  # as if the 3% above had not come up
    low, high = ends(GP(SQUARE).fit(X, y).probability(above=6))
    assert low < stats.poisson(3).sf(6) < 2 * high < 0.4


# Laws and labels


@pytest.mark.parametrize("step", [1e-3, 1e-6])
def test_finite_differences_are_real_runs(step):
    X = np.vstack([sample(15, SQUARE, seed=0).round(2) + offset for offset in step * np.eye(3, 2)])
    assert len(merge_repeats(X, smooth(X)[:, None])[0].X) == 45


@pytest.mark.parametrize(
    ("law", "mean"),
    [
        (stats.rv_discrete(values=([0.2, 0.9, 1.5], [0.5, 0.49, 0.01])), 0.556),
        (stats.binom(3, 0.5, loc=0.1), 1.6),
        (stats.Normal(mu=5, sigma=2), 5),
    ],
)
def test_a_law_is_read_whole_and_survives_a_clone(law, mean):
    X = sample(200, [law], seed=0)
    assert clone(GP([law])).fit(X, X[:, 0]).moments().mean == pytest.approx(mean, abs=1e-3)


@pytest.mark.skipif(not hasattr(stats, "Binomial"), reason="SciPy's newer laws are all continuous")
def test_a_discrete_law_of_the_newer_kind():
    inputs = [stats.make_distribution(stats.poisson)(mu=3)]
    assert sample(4096, inputs, seed=0).mean() == pytest.approx(3, abs=0.01)


def test_outputs_are_read_by_name():
    X = pd.DataFrame(sample(20, SQUARE, seed=0), columns=["a", "b"])
    y = pd.DataFrame({"u": X.a, "v": 100 * X.b})
    model = GP(SQUARE).fit(X, y)
    np.testing.assert_allclose(model.probability(above={"v": 90, "u": 0.5}).value, [0.5, 0.1], atol=0.01)
    assert model.score(X, y[["v", "u"]]) > 0.999


def test_row_labels_must_agree_unless_one_index_was_reset():
    X = pd.DataFrame(sample(20, SQUARE, seed=0), columns=["a", "b"])
    model = GP().fit(X.drop(3), X.a.drop(3).reset_index(drop=True))
    for call in (
        lambda: model.fit(X.drop(3), X.a.drop(7)),
        lambda: model.fit({"a": X.a, "b": X.b.sort_values()}, X.a.to_numpy()),
        lambda: model.score(X, X.a.sort_values()),
        lambda: TBCF(None, SQUARE, runs=(X, X.a.sort_values())),
    ):
        with pytest.raises(ValueError, match="row labels"):
            call()


def test_a_mask_is_kept_and_an_arrow_table_is_read():
    X = sample(20, SQUARE, seed=0)
    with pytest.raises(ValueError, match="NaN"):
        GP().fit(list(np.ma.masked_greater(X, 0.9)), X[:, 0])
    arrow = pytest.importorskip("pyarrow")
    model = GP().fit(arrow.table({"a": X[:, 0], "b": X[:, 1]}), arrow.table({"y": X[:, 0]}))
    np.testing.assert_allclose(model.predict(arrow.table({"b": [0.1], "a": [0.7]})), [[0.7]], atol=1e-4)


def test_other_inputs_leave_no_old_answer_standing():
    X = sample(20, SQUARE, seed=0)
    model = GP(SQUARE).fit(X, X[:, 0]).set_params(inputs=[(0, 2)] * 2)
    with pytest.raises(ValueError, match="not fitted"):
        model.moments()


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        (stats.norm.ppf, "thin out"),
        (lambda U: U**3, "lean"),
        (lambda U: np.c_[U[:, 0], np.where(np.arange(len(U)) < 64, U[:, 0], U[:, 1])], "correlated"),
        (lambda U: np.c_[U[:, 0], U[:, 1].round()], "two values"),
    ],
)
def test_runs_that_contradict_a_uniform_box_are_spoken_of(shape, message):
    X = shape(sample(128, SQUARE, seed=0))
    with pytest.warns(UserWarning, match=message):
        GP().fit(X, X.sum(axis=1)).moments()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("inputs", [None, [(0, 1)] * 20])
def test_a_latin_hypercube_of_the_laws_is_not(inputs):
    X = stats.qmc.LatinHypercube(20, rng=0).random(80)
    assert MEACD(inputs).fit(X, X.sum(axis=1)).moments().mean == pytest.approx(10, rel=0.01)


@both
def test_a_level_of_an_erratic_input_that_was_never_run(Model):
    inputs = [(0, 1), stats.randint(0, 7)]
    X = sample(56, inputs, seed=0)
    X = X[X[:, 1] != 3]
    with pytest.warns(UserWarning, match=r"never run at \[3"):
        Model(inputs).fit(X, X[:, 0] + np.array([0, 3, -2, 9, 4, -1, 2])[X[:, 1].astype(int)]).moments()


@both
def test_error_bars_hold_a_kink_between_the_values_of_a_grid(Model):
    X = np.stack(np.meshgrid(*[np.linspace(0, 1, 4)] * 2), axis=-1).reshape(-1, 2)
    test = sample(500, SQUARE, seed=0)
    mean, std = Model(SQUARE).fit(X, np.abs(X[:, 0] - 0.5) + X[:, 1]).posterior(test)
    assert np.mean(np.abs(np.abs(test[:, 0] - 0.5) + test[:, 1] - mean) < 1.96 * std) > 0.9
    assert np.median(std) < 0.2
