"""How TBCF treats a simulator, its runs and its arguments."""

import copy
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from tensor_cases import BOREHOLE, ISHIGAMI, UNIT, Recorder, borehole, draw, error, ishigami, linear

from tbcf import TBCF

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


def test_complex_values_cost_no_real_run():
    simulator = Recorder(lambda X: [x**0.5 for x in X[:, 0].tolist()])
    model = TBCF(simulator, [(-0.3, 1)])
    with pytest.raises(ValueError, match="real numbers"):
        model.fit()
    assert model.n_runs_ == np.sum(np.array(simulator.points) >= 0) > 0


def test_a_failure_in_a_corner_that_the_laws_hardly_reach_does_not_stop_the_fit(caplog):
    def function(X):
        return np.where(np.abs(X).min(axis=1) > 2.4, np.nan, np.exp(X.sum(axis=1) / 9))

    assert TBCF(function, [stats.norm()] * 4).fit(tol=1e-3).error_ < 1e-3
    assert "not checked there" in caplog.text


@pytest.mark.parametrize("how", [{"tol": 1e-4}, {"tol": 0, "budget": 40}])
def test_saved_runs_give_the_same_model_without_the_function(how):
    model = TBCF(ishigami, ISHIGAMI).fit(**how)
    again = TBCF(None, ISHIGAMI, runs=model.runs_).fit(**how)
    assert again.error_ == model.error_
    np.testing.assert_array_equal(again.predict(draw(ISHIGAMI)), model.predict(draw(ISHIGAMI)))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_keeps_the_function(duplicate):
    simulator = Recorder(ishigami)
    assert duplicate(TBCF(simulator, ISHIGAMI)).function is simulator


def test_models_in_threads_leave_the_warning_filters_alone():
    before = list(warnings.filters)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda k: TBCF(None, [stats.gamma(3 + k)]), range(8)))
    assert warnings.filters == before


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
        ({"degree": 101}, "from 1 to 100"),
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
    [np.sum, np.transpose, np.ravel, lambda X: X[:, :, None, None] * [1, 2], lambda X: X[1:]],
)
def test_a_wrong_output_is_refused(function):
    with pytest.raises(ValueError, match=r"a row per run"):
        TBCF(function, [UNIT] * 3).fit()


def test_other_mistakes_are_named():
    with pytest.raises(ValueError, match="not fitted"):
        TBCF(ishigami, ISHIGAMI).predict([[0, 0, 0]])
    with pytest.raises(ValueError, match="y of runs"):
        TBCF(ishigami, ISHIGAMI, runs=(np.zeros((4, 3)), np.zeros(3)))
    with pytest.raises(ValueError, match="includes 50 earlier runs"):
        TBCF(ishigami, ISHIGAMI, runs=(draw(ISHIGAMI, 50), np.zeros(50))).fit(budget=40)
    with pytest.raises(ValueError, match="too narrow"):
        TBCF(ishigami, [(1e16, 1e16 + 2)])
    with pytest.raises(ValueError, match="seed must"):
        TBCF(ishigami, ISHIGAMI, seed=1.5)
    with pytest.raises(ValueError, match="callable"):
        TBCF(ISHIGAMI, ishigami)
