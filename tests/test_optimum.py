"""minimize, on model-written problems whose optimum and risks have a closed form."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from meacd import MEACD
from nested_gp import GP, Code, NestedGP
from tbcf import TBCF
from uq_surrogates import sample

SQUARE = {"a": (0, 1), "b": (0, 1)}
BEAM = {"a": (1, 5), "b": (1, 5), "load": stats.norm(3, 0.5)}
OVER = ["a", "b"]


def beam(X):
    a, b, load = X.T
    return np.c_[a + 2 * b, a * b - load]


def beam_risk(x):
    return BEAM["load"].sf(x[0] * x[1])


def least_cost(risk):
    return 2 * np.sqrt(2 * BEAM["load"].isf(risk))


def fitted(function, inputs, n, estimator=GP, seed=0):
    X = sample(n, inputs, seed=seed)
    return estimator(inputs).fit(X, function(X))


def formula(function, inputs):
    """A model without error, which leaves only the search to be tested."""
    code = Code("y", lambda *columns: function(np.column_stack(columns)), tuple(inputs), cost=0)
    network = NestedGP(inputs, [code])
    return network.fit(network.sample(4))


@pytest.fixture(scope="module")
def model():
    X = sample(40, BEAM, seed=0)
    return GP(BEAM).fit(X, pd.DataFrame(beam(X), columns=["mass", "strength"]))


@pytest.mark.parametrize("risk", [0.5, 0.01, 1e-6])
def test_the_design_is_safe_and_hardly_dearer_than_the_best(model, risk):
    best = model.minimize(OVER, risk=risk)
    low, high = best.confidence_interval()
    assert best.success
    assert low.risks[0] <= beam_risk(best.x) <= high.risks[0] <= risk
    assert best.value == pytest.approx(best.x @ [1, 2], rel=1e-4)
    assert best.value < 1.02 * least_cost(risk)


def test_the_other_answers_agree_at_the_design_with_its_scatter(model):
    best = model.minimize(OVER, scatter={"a": stats.norm(0, 0.1), "b": (-0.1, 0.1)}, risk={"strength": 0.01})
    view = model.under(best)
    assert view.probability(below=0).value[1] == pytest.approx(best.risks[0], rel=0.1)
    mean, variance = view.moments()
    assert mean[0] == pytest.approx(best.value, rel=1e-3)
    assert variance[0] == pytest.approx(0.01 + 4 * 0.04 / 12, rel=0.02)


def test_it_prints_names_and_serves_as_a_goal_after_a_pickle(model):
    best = pickle.loads(pickle.dumps(model.minimize(["b", "a"], risk=0.01)))
    assert all(words in repr(best) for words in ("cost", "risks strength", "design: b = 1.4", "success: True"))
    assert model.suggest(2, goal=best).shape == (2, 3)


def test_a_view_sets_the_laws_of_the_random_inputs(model):
    fixed = model.under({"load": 2}).minimize(OVER)
    assert fixed.x == pytest.approx([2, 1], rel=0.01)
    rows = model.under(rows={"load": np.r_[np.full(9, 2.5), 3.5]})
    assert rows.minimize(OVER, risk=0.2).x.prod() == pytest.approx(2.5, rel=0.01)
    assert rows.minimize(OVER, risk=0.05).x.prod() == pytest.approx(3.5, rel=0.01)


def test_correlated_inputs():
    inputs = {"a": (0, 5), "u": stats.norm(), "v": stats.norm()}
    exact = formula(lambda X: np.c_[X[:, 0], X @ [1, -1, -1]], inputs)
    best = exact.under(correlation=[[1, 0, 0], [0, 1, -0.5], [0, -0.5, 1]]).minimize("a", risk=0.01)
    assert best.x[0] == pytest.approx(stats.norm.isf(0.01), rel=0.02)


def test_each_margin_has_its_own_risk():
    inputs = SQUARE | {"u": stats.norm(0.3, 0.1)}
    exact = formula(lambda X: np.c_[X[:, 0] + X[:, 1], X[:, :2] - X[:, 2:]], inputs)
    assert exact.minimize(OVER, risk=[0.1, 1e-4]).x == pytest.approx(inputs["u"].isf([0.1, 1e-4]), abs=0.005)


@pytest.mark.parametrize("q", [0.1, 0.9999])
def test_a_quantile_of_the_cost(q):
    exact = formula(lambda X: (X[:, 0] - 0.5) ** 2 + X[:, 0] * X[:, 1] / 10, {"a": (0, 1), "u": stats.norm()})
    best = exact.minimize("a", quantile=q)
    slope = stats.norm.ppf(q) / 10
    assert best.x[0] == pytest.approx(0.5 - slope / 2, abs=0.02)
    assert best.value == pytest.approx(slope / 2 - slope**2 / 4, abs=0.002)


def test_the_deep_well_is_best_until_scatter_spoils_it():
    def wells(X):
        return -1.3 * np.exp(-np.sum((X - 0.2) ** 2, axis=1) / 0.005) - np.exp(-np.sum((X - 0.7) ** 2, axis=1) / 0.1)

    exact = formula(wells, SQUARE)
    assert exact.minimize().x == pytest.approx(0.2, abs=0.01)
    assert exact.minimize(scatter=dict.fromkeys(SQUARE, stats.norm(0, 0.05))).x == pytest.approx(0.7, abs=0.02)


def test_a_whole_value_with_a_continuous_one_that_must_follow_it():
    def stack(X):
        assert (X[:, 0] % 1 == 0).all()
        return np.c_[X[:, 0] / 20 + X[:, 1], X[:, 0] / 20 * X[:, 1] - X[:, 2]]

    inputs = {"n": stats.randint(1, 200), "t": (0.1, 5), "load": stats.norm(1, 0.1)}
    n, t = formula(stack, inputs).minimize(["n", "t"], risk=0.02).x
    assert n == 22
    assert n * t / 20 == pytest.approx(inputs["load"].isf(0.02), rel=0.01)


@pytest.mark.parametrize("scatter", [0, 0.05])
def test_a_margin_that_only_says_pass_or_fail(scatter):
    exact = formula(lambda X: np.c_[np.sum(X**2, axis=1), np.where(X.sum(axis=1) > 1, 1, -1)], SQUARE)
    best = exact.minimize(scatter={"a": stats.norm(0, scatter)} if scatter else None, risk=0.01)
    border = 1 + scatter * stats.norm.isf(0.01)
    assert best.success
    assert best.x.sum() > border
    assert best.x @ best.x < 1.04 * border**2 / 2


def test_if_no_design_is_safe_it_gives_the_least_risky():
    """The margin is negative on average, so a wider law fails less often, though its quantile is lower."""
    exact = formula(
        lambda X: np.c_[X[:, 0], X[:, 0] / 10 - 0.5 + (0.1 + X[:, 1]) * X[:, 2]], SQUARE | {"u": stats.norm()}
    )
    best = exact.minimize(OVER, risk=0.01)
    assert not best.success
    assert best.risks[0] == pytest.approx(stats.norm.cdf(0.4 / 1.1), abs=0.01)


def test_the_noise_of_a_random_simulator_counts_in_the_risk():
    noise = np.random.default_rng(0).normal(0, 0.05, 150)
    noisy = fitted(lambda X: np.c_[X[:, 0], X[:, 0] - 0.3 + noise], {"a": (0, 1)}, len(noise))
    assert 0.002 < stats.norm(0.3, 0.05).sf(noisy.minimize(risk=0.05).x[0]) < 0.05


def test_few_runs_give_a_cautious_design():
    def wavy(X):
        return np.c_[X[:, 0], X[:, 0] + 0.15 * np.sin(9 * X[:, 0]) + 0.2 * np.sin(7 * X[:, 1]) - 0.4]

    def risk(x):
        b = np.linspace(0, 1, 2000)
        return np.mean(wavy(np.c_[np.full_like(b, x[0]), b])[:, 1] < 0)

    few, many = (fitted(wavy, SQUARE, n).minimize("a", risk=0.1) for n in (12, 60))
    assert few.risks[0] < 0.05
    assert risk(few.x) <= few.confidence_interval()[1].risks[0]
    assert many.success
    assert 0.06 < risk(many.x) <= 0.1


def test_batches_lead_from_no_safe_run_to_the_optimum():
    def island(X):
        return np.c_[X.sum(axis=1), 0.1 - np.linalg.norm(X - 0.8, axis=1)]

    X = sample(8, SQUARE, seed=0)
    assert (island(X)[:, 1] < 0).all()
    model = GP(SQUARE).fit(X, island(X))
    goal = model.minimize()
    for _ in range(5):
        X = np.vstack([X, model.suggest(3, goal=goal)])
        model.fit(X, island(X))
    best = model.minimize()
    assert best.success
    assert island(best.x[None])[0, 1] >= 0
    assert best.value < 1.6 - 0.1 * np.sqrt(2) + 0.01


def test_runs_keep_away_from_those_that_failed(model):
    best = model.minimize(OVER, risk=0.01)
    failed = model.suggest(3, goal=best)
    again = model.suggest(3, goal=best, avoid=failed)
    assert np.abs(again[:, None] - failed).max(axis=2).min() > 0.05


@pytest.mark.parametrize("estimator", [MEACD, TBCF])
def test_the_other_estimators(estimator):
    model = TBCF(beam, BEAM).fit(budget=200) if estimator is TBCF else fitted(beam, BEAM, 60, MEACD)
    assert model.minimize(OVER, risk=0.01).value == pytest.approx(least_cost(0.01), rel=0.02)


def test_a_network_runs_only_the_code_that_the_design_needs():
    codes = [
        Code("mass", lambda a, b: a + 2 * b, ("a", "b"), cost=0),
        Code("strength", lambda a, b: np.sqrt(a * b), ("a", "b")),
        Code("margin", lambda strength, load: strength**2 - load, ("strength", "load"), cost=0),
    ]
    network = NestedGP(BEAM, codes)
    network.fit(network.sample(12))
    network.enrich(2, goal=network.minimize(OVER, risk=0.01, code=("mass", "margin")))
    best = network.minimize(OVER, risk=0.01, code=("mass", "margin"))
    assert beam_risk(best.x) <= 0.01
    assert best.value < 1.01 * least_cost(0.01)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"over": ["a", "c"]}, "over holds 'c'"),
        ({"over": ["a", "a"]}, "over .* each once"),
        ({"over": []}, "over .* name the inputs"),
        ({"over": None}, "'load'.* no range"),
        ({"risk": None}, "risk is missing"),
        ({"risk": 0}, "risk must be"),
        ({"risk": 0.6}, "risk must be"),
        ({"risk": [0.1, 0.1]}, "risk must be"),
        ({"risk": np.nan}, "risk has NaN"),
        ({"risk": {"mass": 0.1}}, "risk lacks"),
        ({"scatter": stats.norm()}, "scatter must be a dict"),
        ({"scatter": {"load": stats.norm()}}, "scatter holds 'load'"),
        ({"scatter": {"a": 0.1}}, r"scatter\['a'\]"),
        ({"quantile": 1}, "quantile must be"),
    ],
)
def test_bad_input_is_named(model, arguments, words):
    with pytest.raises(ValueError, match=words):
        model.minimize(**{"over": OVER, "risk": 0.01} | arguments)
