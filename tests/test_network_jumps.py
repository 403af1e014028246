"""Costly codes that jump, are random or rest on a value, inside a network."""

import copy
import functools

import numpy as np
import pytest
from numpy.testing import assert_allclose
from small_network import INPUTS, TEST, coverage, points, run

from nested_gp import Code, NestedGP

MANY = points(200_000, seed=7)
LATCH = [
    Code("travel", lambda a, b: a * b / 2 + 3 * (a + b / 2 > 0.8), ("a", "b")),  # below 0.3, or above 3
    Code("force", lambda travel, b: np.cos(travel) + b, ("travel", "b")),
]


@functools.cache
def latch():
    model = NestedGP(INPUTS, LATCH)
    return model.fit(model.sample(40))


def within(result, truth, factor):
    low, high = result.confidence_interval()
    return truth / factor < low.value < truth < high.value < truth * factor


def test_a_jump_stays_sharp_and_its_doubt_stays_near_it():
    truth = run(LATCH, TEST)["force"]
    posterior = latch().posterior(TEST)
    assert np.mean(np.abs(posterior.mean - truth) > 0.01) < 0.05
    assert coverage(posterior, truth) > 0.95
    assert np.median(posterior.std) < 0.01
    assert within(latch().probability(above=1.2), np.mean(run(LATCH, MANY)["force"] > 1.2), 1.5)


@pytest.mark.parametrize("method", ["linear", "monte_carlo"])
def test_each_side_of_a_jump_goes_downstream_by_itself(method):
    """The formula is flat on both sides, and huge between them, where no result lies."""
    step = Code("step", lambda travel: np.select([travel < 1, travel > 2], [0, 1], 100.0), ("travel",), cost=0)
    model = NestedGP(INPUTS, [LATCH[0], step]).tell({"travel": latch().runs_["travel"]})
    across = np.column_stack([np.linspace(0.45, 0.65, 200), np.full(200, 0.5)])
    assert 0.4 < model.posterior(across, method).std.max() < 1


@pytest.mark.parametrize("strategy", ["best", "chained", "clustering"])
def test_designs_go_to_the_jump(strategy):
    a, b = latch().ask(6, strategy)["travel"]
    assert np.median(np.abs(a + b / 2 - 0.8)) < 0.1


def test_no_code_is_run_at_a_blend_of_two_branches():
    model = NestedGP(INPUTS, LATCH).fit(points(8))  # too few runs to tell the jump from a slope
    assert np.any(np.abs(model.predict(TEST, code="travel") - 1.6) < 0.5)
    travel, _ = model.ask(20, "clustering")["force"]
    assert np.all(np.abs(travel - 1.6) > 0.8)


def test_no_code_is_run_far_beyond_the_results_before_it():
    codes = [Code("twice", lambda a: 2 * a, ("a",)), Code("y", np.add, ("twice", "b"))]
    model = NestedGP(INPUTS, codes).fit(points(10) * [0.2, 1])
    assert model.ask(10, "clustering")["y"][0].max() < 0.6


def test_runs_for_a_goal_sharpen_that_answer():
    model = copy.deepcopy(latch())
    before = model.probability(above=2, code="travel")
    after = model.enrich(16, goal=before).probability(above=2, code="travel")
    assert len(model.runs_["force"].values) == 40
    assert np.ptp(after.confidence_interval()) < 0.8 * np.ptp(before.confidence_interval())
    assert within(after, 0.45, 1.2)


def test_answers_are_about_a_new_run_of_a_random_code():
    rng = np.random.default_rng(0)
    codes = [
        Code("load", lambda a: a + 0.5 * rng.normal(size=len(a)), ("a",)),
        Code("energy", np.square, ("load",), cost=0),
    ]
    model = NestedGP(INPUTS, codes).fit(points(300))
    energy = run(codes, MANY)["energy"]
    assert model.predict([[0.5, 0]]) == pytest.approx(0.5, abs=0.1)  # the square of the mean is 0.25
    assert_allclose(model.moments(), [energy.mean(), energy.var()], rtol=0.3)
    assert within(model.probability(above=np.quantile(energy, 0.95)), 0.05, 3)


def test_a_result_that_rests_on_zero_does_so_for_the_next_code_too():
    codes = [
        Code("damage", lambda a, b: np.maximum(np.sin(2 * a) + b**2 - 1.4, 0), ("a", "b")),
        Code("margin", np.negative, ("damage",), cost=0),
    ]
    model = NestedGP(INPUTS, codes).fit(points(60))
    truth = np.mean(run(codes, MANY)["damage"] > 0)
    assert within(model.probability(above=0, code="damage"), truth, 1.6)
    assert model.probability(below=0).value == pytest.approx(truth, rel=0.2)
    assert model.quantile(0.5, code="damage").value == 0
