"""NestedGP's predictions and answers: scalars, vectors, curves and known formulas."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from small_network import (
    CODES,
    INPUTS,
    TEST,
    TIMES,
    TRUTH,
    coverage,
    error,
    fresh_model,
    points,
    run,
    without_functions,
)

from nested_gp import GP, Code, NestedGP


def test_knowing_the_network_beats_the_blind_box():
    model = fresh_model()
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


def test_a_network_gives_no_rows_for_no_points():
    model = fresh_model()
    X = np.empty((0, 2))
    assert np.shape([model.predict(X), *model.posterior(X), *model.posterior(X, "monte_carlo")]) == (5, 0)


def test_monte_carlo_agrees_with_the_linearisation():
    model = fresh_model()
    linear, sampled = model.posterior(TEST[:100]), model.posterior(TEST[:100], "monte_carlo")
    assert np.median(sampled.std / linear.std) == pytest.approx(1, abs=0.1)
    assert np.median(np.abs(sampled.mean - linear.mean) / linear.std) < 0.1


def test_recorded_runs_need_no_functions_and_no_order():
    model = fresh_model()
    X = model.sample(14)
    table = pd.DataFrame(run(CODES, X)).iloc[::-1, ::-1]
    offline = NestedGP(INPUTS, without_functions(CODES)[::-1]).fit(table, table)
    assert_allclose(offline.posterior(TEST), model.posterior(TEST), atol=1e-9)


def test_row_labels_that_disagree_are_refused():
    table = pd.DataFrame(run(CODES, points(8)))
    model = NestedGP(INPUTS, without_functions(CODES))
    for outputs in table.sort_values("a"), dict(table) | {"branch": table["branch"].sort_values()}:
        with pytest.raises(ValueError, match="same row labels in another order"):
            model.fit(table, outputs)
    assert not model.runs_


def test_units_do_not_matter():
    model = fresh_model()
    codes = [
        Code("source", lambda a, b: 1e8 * CODES[0].function(a / 1e-6, b - 50), ("a", "b")),
        Code("branch", lambda source: -CODES[1].function(source / 1e8), ("source",)),
        Code("join", lambda source, branch: CODES[2].function(source / 1e8, -branch), ("source", "branch")),
    ]
    scaled = NestedGP({"a": (0, 1e-6), "b": (50, 51)}, codes)
    mean, std = scaled.fit(scaled.sample(14)).posterior(TEST * [1e-6, 1] + [0, 50])
    assert np.all(np.abs(mean - model.predict(TEST)) < std)


def test_error_is_near_the_true_error_and_falls_with_it():
    model = fresh_model()
    before = model.error_
    assert 1 / 4 < before / error(model.predict(TEST), TRUTH) < 4
    assert model.enrich(40).error_ < before / 2


def test_any_code_gives_its_result_and_several_final_codes_need_a_choice():
    codes = [*CODES[:2], Code("pair", lambda source: np.column_stack([source**2, np.exp(source)]), ("source",))]
    model = NestedGP(INPUTS, codes).fit(points(20))
    for name in "source", "branch", "pair":
        truth = run(codes, TEST)[name]
        assert model.posterior(TEST, code=name).std.shape == truth.shape
        assert error(model.predict(TEST, code=name), truth) < 0.03
    for work in model.moments, lambda: model.predict(TEST):
        with pytest.raises(ValueError, match=r"several final codes, \['branch', 'pair'\].*code='branch'"):
            work()


def test_a_tuple_of_codes_stands_side_by_side_by_name():
    model = fresh_model()
    both = ("join", "source")
    apart = [model.posterior(TEST[:20], code=name) for name in both]
    assert_allclose(model.posterior(TEST[:20], code=both), np.stack(apart, axis=2), rtol=1e-6)
    chances = model.probability(above={"source": 1, "join": 0}, code=both).value
    assert_allclose(chances, [np.mean(TRUTH > 0), np.mean(run(CODES, TEST)["source"] > 1)], atol=0.06)
    with pytest.raises(ValueError, match="each code once"):
        model.predict(TEST, code=("join", "join"))


def test_a_code_may_read_only_a_yes_or_no():
    codes = [Code("gain", lambda on: 2.0 + 5 * on, ("on",)), Code("y", lambda gain, a: gain * np.exp(a), ("gain", "a"))]
    model = NestedGP({"on": stats.bernoulli(0.4), "a": (0, 1)}, codes)
    model.fit(model.sample(12)).enrich(4)
    assert sorted(model.runs_["gain"].arguments[0]) == [0, 1]
    assert_allclose(model.predict([[0, 0.5], [1, 0.5]]), np.exp(0.5) * np.array([2, 7]), rtol=1e-3)
    assert model.posterior([[0.5, 0.5]], code="gain").std > 0.5


def test_a_code_behind_one_that_is_nearly_always_zero_is_not_taken_for_a_constant():
    codes = [Code("spill", lambda a: np.maximum(a - 0.9, 0), ("a",)), Code("y", np.exp, ("spill",))]
    model = NestedGP({"a": (0, 1)}, codes).fit([0.1, 0.3, 0.5, 0.7]).enrich(16)
    assert model.predict([0.98]) == pytest.approx(np.exp(0.08), abs=0.02)


def test_two_runs_are_too_few_where_more_are_possible():
    with pytest.raises(ValueError, match=r"not fitted.*'source': 2"):
        NestedGP(INPUTS, CODES[:1]).tell({"source": (([0, 1], [0, 1]), [5, 5])}).predict(TEST)


# Vectors and curves


def test_vectors_and_curves_pass_between_codes():
    codes = [
        Code("pair", lambda a, b: np.column_stack([1 + a + b, 1e5 * (1 + a * b)]), ("a", "b")),
        Code("pulse", lambda pair: pair[:, 1:] * np.exp(-pair[:, :1] * TIMES), ("pair",)),
        Code("impulse", lambda pulse, b: np.cumsum(pulse, axis=1) * (1 + b[:, None]), ("pulse", "b")),
    ]
    model, truth = NestedGP(INPUTS, codes).fit(points(20)).enrich(2), run(codes, TEST)["impulse"]
    posterior = model.posterior(TEST)
    assert error(posterior.mean, truth) < 0.01 and coverage(posterior, truth) > 0.85
    assert model.posterior(TEST[:3], "monte_carlo").std.shape == (3, 40)
    assert model.ask(4, "chained")["impulse"][0].shape == (4, 40)


def test_curves_in_different_units_may_lie_end_to_end():
    codes = [
        Code("both", lambda a, b: np.hstack([np.outer(1e6 * a, 1 + TIMES), np.outer(b, 1 + TIMES)]), ("a", "b")),
        Code("total", lambda both: both[:, 0] / 1e6 + both[:, -1] ** 2, ("both",)),
    ]
    assert error(NestedGP(INPUTS, codes).fit(points(15)).predict(TEST), run(codes, TEST)["total"]) < 0.01


@pytest.mark.parametrize("width", [16, 60])
def test_the_errors_of_like_columns_add_up(width):
    codes = [
        Code("loads", lambda a, b: np.outer(np.sin(6 * a * b + 2 * b), 1 + np.arange(width) / 100), ("a", "b")),
        Code("total", lambda loads: loads.sum(axis=1), ("loads",)),
    ]
    model = NestedGP(INPUTS, codes).fit(points(15))
    assert_allclose(model.posterior(TEST).std, model.posterior(TEST, code="loads").std.sum(axis=1), rtol=0.1, atol=1e-3)


def test_a_wide_curve_takes_little_memory_and_loses_nothing():
    times = np.linspace(0, 1, 10_000)
    codes = [
        Code("curve", lambda a, b: np.exp(-np.outer(1 + a, times)) * (1 + b[:, None]), ("a", "b")),
        Code("area", lambda curve: curve.mean(axis=1), ("curve",)),
    ]
    model = NestedGP(INPUTS, codes).fit(points(10))
    tracemalloc.start()
    asked = model.ask(1, "chained")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert asked["area"][0].shape == (1, 10_000)
    assert peak < 100e6

    truth = run(codes, TEST[:20])
    curve, area = (model.posterior(TEST[:20], code=name) for name in ("curve", "area"))
    assert error(curve.mean, truth["curve"]) < 0.02
    assert coverage(curve, truth["curve"]) > 0.8
    model.codes = [codes[0], codes[1]._replace(cost=0)]
    exact = model.posterior(TEST[:20])
    assert_allclose(exact.mean, curve.mean.mean(axis=1))
    assert_allclose(exact, area, atol=2e-3)


# Known formulas


def test_a_formula_in_the_middle_is_called_and_never_emulated():
    codes = [CODES[0], Code("branch", lambda source: np.abs(source - 1), ("source",), cost=0), CODES[2]]
    X = points(20)
    model = NestedGP(INPUTS, codes).fit(X)
    assert list(model.runs_) == ["source", "join"]
    assert "branch" not in model.ask(3, "chained")
    assert_array_equal(model.predict(TEST, code="branch"), np.abs(model.predict(TEST, code="source") - 1))
    assert error(model.predict(TEST), run(codes, TEST)["join"]) < 0.05

    outputs = {name: run(codes, X)[name] for name in ("source", "join")}
    assert_array_equal(NestedGP(INPUTS, codes).fit(X, outputs).predict(TEST), model.predict(TEST))
    assert_array_equal(NestedGP(INPUTS, codes).tell(model.runs_).predict(TEST), model.predict(TEST))


def test_an_error_that_can_reach_a_kink_counts():
    source = NestedGP(INPUTS, CODES[:1]).fit(points(8)).posterior(TEST[:1])

    def std(stds_above):
        level = source.mean + stds_above * source.std
        excess = Code("excess", lambda source: np.maximum(source - level, 0), ("source",), cost=0)
        return NestedGP(INPUTS, [CODES[0], excess]).fit(points(8)).posterior(TEST[:1]).std / source.std

    assert_allclose([std(-5), std(0), std(1), std(5)], [[1], [1], [0.96 / 1.96], [0]], atol=1e-4)


def test_a_steep_formula_keeps_its_intervals_within_reason():
    codes = [CODES[0], Code("y", lambda source: np.exp(30 * source), ("source",), cost=0)]
    model = NestedGP(INPUTS, codes).fit(points(6))
    predicted, std = model.posterior(TEST)
    assert 0.1 * predicted.max() < std.max() < 10 * predicted.max()


def test_a_formula_that_rests_on_the_threshold_is_sure_of_it():
    excess = Code("excess", lambda source: np.maximum(source - 1.5, 0), ("source",), cost=0)
    low, high = NestedGP(INPUTS, [CODES[0], excess]).fit(points(40)).probability(above=0).confidence_interval()
    truth = np.mean(run(CODES, points(400_000))["source"] > 1.5)
    assert 0.8 * truth < low.value < truth < high.value < 1.2 * truth


def test_a_formula_may_read_and_return_curves():
    codes = [
        Code("pulse", lambda a, b: (1 + b[:, None]) * np.sin(np.outer(2 + a, TIMES)), ("a", "b")),
        Code("power", np.square, ("pulse",), cost=0),
        Code("peak", lambda power: power.max(axis=1), ("power",), cost=0),
    ]
    posterior = NestedGP(INPUTS, codes).fit(points(15)).enrich(3).posterior(TEST)
    assert error(posterior.mean, run(codes, TEST)["peak"]) < 0.01
    assert coverage(posterior, run(codes, TEST)["peak"]) > 0.85


def test_a_pickle_needs_its_formulas_back():
    codes = [CODES[0], CODES[1]._replace(cost=0)]
    model = NestedGP(INPUTS, codes).fit(points(8))
    loaded = pickle.loads(pickle.dumps(model))
    assert_array_equal(loaded.predict(TEST, code="source"), model.predict(TEST, code="source"))
    with pytest.raises(ValueError, match=r"set model\.codes"):
        loaded.predict(TEST)
    loaded.codes = codes
    assert_array_equal(loaded.predict(TEST), model.predict(TEST))


def test_a_formula_without_a_value_gives_nan_and_a_warning():
    codes = [
        CODES[0],
        Code("root", lambda source: np.sqrt(source - 0.6), ("source",), cost=0),
        Code("y", np.sin, ("root",)),
    ]
    model = NestedGP(INPUTS, codes).fit(points(15)).enrich(6)
    assert np.isnan(model.posterior([[0, 0], [0.5, 0.5]])).tolist() == [[True, False]] * 2
    assert model.error_ < 0.2
    with pytest.warns(UserWarning, match="a known formula has no value"):
        model.moments()
    with pytest.raises(ValueError, match="gives 'y' no value anywhere"):
        NestedGP(INPUTS, [Code("y", lambda a: np.log(-a), ("a",), cost=0)]).moments()


def test_a_formula_may_lack_a_value_in_a_far_tail():
    stiffness = stats.norm(1, 0.2)
    codes = [Code("mass", np.exp, ("size",)), Code("rate", lambda k, m: np.sqrt(k / m), ("k", "mass"), cost=0)]
    model = NestedGP({"k": stiffness, "size": (1, 2)}, codes)
    model.fit(model.sample(30)).enrich(2, threshold=0.25)
    mean = stiffness.expect(np.sqrt, lb=0) * 2 * (np.exp(-0.5) - np.exp(-1))
    assert model.moments().mean == pytest.approx(mean, rel=1e-4)
    assert model.sobol_indices().first[0] == pytest.approx(0.33, abs=0.01)
    low, high = model.probability(below=0.25).confidence_interval()
    truth = stiffness.cdf(0.25**2 * np.exp(np.linspace(1, 2, 10_001))).mean()
    assert 0.9 * truth < low.value < truth < high.value < 1.1 * truth


def test_monte_carlo_leaves_out_draws_without_a_value():
    codes = [Code("wavy", lambda a: np.sin(9 * a), ("a",)), Code("y", np.sqrt, ("wavy",), cost=0)]
    model = NestedGP(INPUTS, codes).fit(points(5))
    X = TEST[np.isfinite(model.predict(TEST))]
    assert np.isfinite(model.posterior(X, method="monte_carlo")).all()


def test_a_discrete_network_that_is_run_everywhere_is_exact():
    inputs = {"n": stats.randint(1, 5), "k": stats.randint(0, 3)}
    codes = [
        Code("a", lambda n, k: np.sin(7 * n * n + 3 * k), ("n", "k")),
        Code("y", lambda a, n: np.cos(9 * a) * n, ("a", "n")),
    ]
    X = np.array([(n, k) for n in range(1, 5) for k in range(3)], dtype=float)
    model = NestedGP(inputs, codes).fit(X)
    assert_array_equal(model.predict(X), run(codes, X, inputs)["y"])
    assert model.error_ == 0
    assert model.ask(3) == {}
    assert model.tell({"y": (([0, 0], [1, 1]), [0, 2])}).error_ > 0.01  # replicates show noise


def test_formulas_alone_need_no_runs():
    model = NestedGP(INPUTS, [Code("y", np.add, ("a", "b"), cost=0)])
    assert model.enrich(5).error_ == model.cost_ == 0
    assert model.probability(above=1.9).value == pytest.approx(0.005, rel=0.03)


# Answers


def holds(result, field, truth):
    low, high = (getattr(end, field) for end in result.confidence_interval())
    return np.all((low <= truth) & (truth <= high))


def test_moments_and_indices_of_any_code_under_a_discrete_law():
    codes = [Code("area", lambda fins, t: fins * t, ("fins", "t")), Code("y", lambda area: area**2, ("area",))]
    model = NestedGP({"fins": stats.randint(1, 5), "t": (0, 1)}, codes)
    model.fit(model.sample(16)).enrich(6)
    assert set(model.runs_["area"].arguments[0]) == {1, 2, 3, 4}
    assert model.moments().mean == pytest.approx(7.5 / 3, rel=1e-3)
    assert holds(model.moments("area"), "mean", 1.25)
    first = np.array([1.25 / 4, 6.25 / 12]) / (2.5 - 1.25**2)
    assert_allclose(model.sobol_indices(code="area").first, first, atol=5e-3)


def test_answers_say_when_the_laws_lie_off_the_runs():
    model = NestedGP({"a": (0, 3), "b": (0, 1)}, CODES).fit(points(30))
    with pytest.warns(UserWarning, match="no runs"):
        model.moments()


def test_other_laws_are_checked_against_the_runs_behind_a_formula():
    codes = [Code("sum", np.add, ("a", "b"), cost=0), Code("y", np.square, ("sum",))]
    model = NestedGP(INPUTS, codes).fit(points(20))
    assert model.under({"a": 0.5}).moments().mean == pytest.approx(13 / 12, rel=1e-3)
    with pytest.warns(UserWarning, match="code 'y' has no runs"):
        model.under({"a": (2, 3)}).moments()


def test_the_doubt_about_a_tail_passes_through_a_formula():
    model = NestedGP(INPUTS, [CODES[0], Code("y", np.negative, ("source",), cost=0)]).fit(points(12))
    alone = GP(INPUTS).fit(points(12), run(CODES, points(12))["source"]).probability(above=1.85)
    assert_allclose(model.probability(below=-1.85).confidence_interval(), alone.confidence_interval(), rtol=0.1)
