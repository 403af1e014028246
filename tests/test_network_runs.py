"""How NestedGP keeps runs, and what happens when things go wrong."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from small_network import CODES, INPUTS, TEST, TIMES, TRUTH, error, fresh_model, points, run, without_functions

from nested_gp import Code, NestedGP


def test_runs_may_be_told_one_code_at_a_time_and_count_once():
    fitted = fresh_model()
    model = NestedGP(INPUTS, CODES).tell({"join": (([], []), [])})
    for name, runs in fitted.runs_.items():
        with pytest.raises(ValueError, match="not fitted"):
            model.predict(TEST)
        model.tell({name: runs})
    assert model.tell(fitted.runs_).cost_ == fitted.cost_


def test_a_pickle_predicts_without_the_codes_and_resumes_with_them():
    model = fresh_model()
    loaded = pickle.loads(pickle.dumps(model))
    assert_array_equal(loaded.posterior(TEST), model.posterior(TEST))
    with pytest.raises(ValueError, match="have no function"):
        loaded.enrich(4)
    loaded.codes = CODES
    assert_array_equal(loaded.enrich(4).predict(TEST), model.enrich(4).predict(TEST))


def test_a_design_that_was_saved_with_fewer_digits_is_not_run_again():
    fitted = fresh_model()
    saved = {name: ([x.astype("f4") for x in xs], y.astype("f4")) for name, (xs, y) in fitted.runs_.items()}
    model = NestedGP(INPUTS, CODES).tell(saved)
    assert model.fit(model.sample(14)).cost_ == fitted.cost_
    assert model.fit(model.sample(14) + 1e-3).cost_ == 2 * fitted.cost_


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
def test_work_resumes_after_a_crash_or_an_interrupt(trouble, raised):
    fitted = fresh_model()

    def broken(source):
        raise trouble

    model = NestedGP(INPUTS, [CODES[0], CODES[1]._replace(function=broken), CODES[2]])
    with pytest.raises(raised, match=r"code 'branch' .* at source=\["):
        model.fit(model.sample(14))
    assert model.cost_ == 28
    model.codes = [CODES[0]._replace(function=broken), *CODES[1:]]  # the source must not run again
    assert_array_equal(model.fit(model.sample(14)).predict(TEST), fitted.predict(TEST))


def test_tell_keeps_the_good_rows_of_a_batch_with_failures():
    model = fresh_model()
    with pytest.raises(ValueError, match="gave NaN or inf in 2 runs"):
        model.tell({"branch": (([0.1, 0.2, 0.3],), [None, np.cos(0.6), np.inf])})
    assert model.cost_ == 57
    assert_array_equal(model.failed_["branch"], [[0.1, 0.3]])
    assert_array_equal(model.tell({"branch": (([0.1],), [np.cos(0.3)])}).failed_["branch"], [[0.3]])


def test_a_recorded_failure_counts_as_a_live_one():
    codes = [CODES[0], CODES[1]._replace(function=lambda s: np.where(s > 1.3, np.nan, np.cos(3 * s))), CODES[2]]
    live, recorded, X = NestedGP(INPUTS, codes), NestedGP(INPUTS, without_functions(codes)), points(14)
    for model, outputs in (live, None), (recorded, run(codes, X)):
        with pytest.raises(ValueError, match="code 'branch' gave NaN or inf in 2 runs"):
            model.fit(X, outputs)
        assert model.cost_ == 14 * 2 + 12 + 12 and list(model.failed_) == ["branch"]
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


def test_new_codes_may_change_the_costs_but_not_the_wiring():
    model = fresh_model()
    model.codes = [code._replace(cost=100) for code in CODES]
    assert model.enrich(99).cost_ == 42 * 100
    with pytest.raises(ValueError, match="keep the wiring"):
        model.codes = [*CODES[:2], CODES[2]._replace(inputs=("branch", "source"))]


def test_replicates_all_count_but_a_table_counts_once():
    x = np.repeat(np.linspace(0, 1, 6), 20)
    outputs = {"broke": np.tile(np.arange(20) < 2, 6)}
    model = NestedGP({"x": (0, 1)}, [Code("broke", None, ("x",))]).fit(x, outputs)
    assert model.fit(x, outputs).tell(model.runs_).cost_ == 120
    assert model.predict([0.5]) == pytest.approx(0.1, abs=0.01)
    with pytest.raises(ValueError, match="in 1 runs"):
        model.tell({"broke": (([0.0],), [np.nan])})
    assert not model.failed_


@pytest.mark.parametrize("bad", [None, "diverged", np.zeros(7), np.full(40, 1j)])
@pytest.mark.parametrize("recorded", [False, True])
def test_one_bad_row_loses_no_other_run(bad, recorded):
    def solver(a):
        return [bad if i == 3 else x * TIMES for i, x in enumerate(a)]

    X = points(8)
    model = NestedGP(INPUTS, [Code("curve", solver, ("a",)), Code("y", lambda curve: curve[:, -1], ("curve",))])
    with pytest.raises(ValueError, match="code 'curve' gave NaN or inf in 1 runs"):
        model.fit(X, {"curve": solver(X[:, 0]), "y": X[:, 0]} if recorded else None)
    assert model.cost_ == 14
    assert_array_equal(model.failed_["curve"], [X[[3], 0]])


@pytest.mark.parametrize("strategy", ["best", "chained", "clustering"])
def test_enrich_spends_its_budget_around_a_region_that_fails_and_reports_once(strategy):
    seen = []

    def fragile(a, b):
        seen.extend(zip(a, b, strict=True))
        return np.where(a > 0.8, np.nan, CODES[0].function(a, b))

    model = NestedGP(INPUTS, [CODES[0]._replace(function=fragile), CODES[1]]).fit(points(10) * [0.7, 1])
    with pytest.raises(ValueError, match="code 'source' gave NaN or inf") as report:
        model.enrich(45, strategy)
    failures = len(model.failed_["source"][0])
    assert f"in {failures} runs" in str(report.value)
    assert failures < len(seen) / 3
    assert 30 + 42 <= model.cost_ + 2 * failures <= 30 + 45
    assert len(seen) == len(set(seen)) == failures + len(model.runs_["source"].values)

    truth = run(CODES, TEST)["branch"]
    mean, std = model.posterior(TEST)
    safe = TEST[:, 0] < 0.6
    assert error(mean[safe], truth[safe]) < 0.01
    assert np.median(std[safe]) < 0.01
    assert np.mean(std[TEST[:, 0] > 0.9] > truth.std()) > 0.9
    with pytest.warns(UserWarning, match="where codes fail"):
        model.moments()


@pytest.mark.parametrize(
    ("codes", "message"),
    [
        ([Code("p", None, ("a", "q")), Code("q", None, ("p",)), Code("r", None, ("q",))], "loop, p -> q -> p"),
        ([Code("p", None, ("aa",))], r"unknown names \['aa'\]"),
        ([Code("a", None, ("b",))], r"duplicate names \['a'\]"),
        ([Code("p", None, ("a",), cost=-1)], "positive"),
        ([Code("p", None, ("a",), cost=None)], "positive"),
        ([Code("p", None, {"a", "b"})], "in the order of its arguments"),
        ([Code("p", None, ())], "has 0 inputs"),
        ([Code("p", ("a",), np.sin)], "give a callable"),
        (CODES[0], "a list of Code"),
        ([], "a list of Code"),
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
        (lambda model: NestedGP(INPUTS, [Code("p", lambda a: [a, a], "a")]).fit(TEST), r"\(2, 500\) for 500"),
        (lambda model: model.tell([1]), "must be a dict"),
        (lambda model: model.tell({"branch": 1.0}), "a tuple of arrays"),
        (lambda model: model.enrich(1e9), "2000 runs"),
        (lambda model: model.fit(points(2001)), "at most 2000"),
        (lambda model: model.fit(TEST, {"source": TRUTH}), r"lacks the codes \['branch', 'join'\]"),
        (lambda model: model.tell({"sauce": ((), ())}), "not a code"),
        (lambda model: model.tell({"source": (TEST, TRUTH)}), "a tuple of arrays"),
        (lambda model: model.tell({"branch": (([1, 2],), [1, 2, 3])}), r"shape \(3,\) for 2"),
        (lambda model: model.tell({"branch": (([1, 2],), np.eye(2))}), r"shape \(2, 2\) for 2"),
        (lambda model: model.tell({"branch": (([1],), [1]), "join": (([1], [1, 2]), [1])}), "'branch' has shape"),
        (lambda model: model.predict(TEST, code="a"), "not a code"),
        (lambda model: model.ask(1, threshold=[1, 2]), "threshold has shape"),
    ],
)
def test_bad_calls_are_refused_and_change_nothing(work, message):
    model = fresh_model()
    with pytest.raises(ValueError, match=message):
        work(model)
    assert model.cost_ == 56
