"""Steep but continuous fronts."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

from meacd import MEACD, multi_indices, sample
from uq_surrogates.models.piecewise.expansion import Basis
from uq_surrogates.models.piecewise.fronts import Design, Phase, fit_front, squash


def design(n, d):
    return sample(n, [(0, 1)] * d, seed=0)


def fit(function, n, d):
    x = design(n, d)
    return MEACD([(0, 1)] * d).fit(x, function(x))


def squared_errors(model, function, d):
    """At random points, over the variance."""
    x = np.random.default_rng(1).random((10_000, d))
    return (model.predict(x) - function(x)) ** 2 / function(x).var(0)


def bent(x):
    return x[:, 0] - 0.3 - 0.4 * x[:, 1] ** 2


def bifurcation(x):
    return (1 + x[:, 1]) * np.tanh(500 * (3 * x[:, 0] - 1) * (1 + x[:, 1]))


def test_the_slopes_match_finite_differences():
    rng = np.random.default_rng(0)
    x, phi = rng.random((30, 2)), rng.normal(size=30)
    profile = Basis(np.array([0.5, 0.5, 0.1]), np.array([0.5, 0.5, 0.8]), multi_indices(3, 3))
    terms = Design(x, profile)
    assert_allclose(terms(phi)[0], profile(np.c_[x, squash(phi)]), atol=1e-12)
    assert_allclose(terms(phi)[1], (terms(phi + 1e-6)[0] - terms(phi - 1e-6)[0]) / 2e-6, atol=1e-6)


def test_the_phase_slides_onto_the_front():
    x = design(200, 2)
    basis = Basis.around(x, multi_indices(2, 2))
    start = np.linalg.lstsq(basis(x), 8 * (x[:, 0] - 0.5), rcond=None)[0]
    front = fit_front(x, np.arctan(20 * bent(x))[:, None], Phase(basis, start, np.full(6, 10)), 2, 20)
    assert np.corrcoef(front.phase(x), bent(x))[0, 1] > 0.999


def test_left_out_residuals_count_the_phases_freedom():
    x = design(120, 2)
    f = np.arctan(20 * bent(x))[:, None] + 0.01 * np.random.default_rng(0).normal(size=(120, 1))
    basis = Basis.around(x, multi_indices(2, 2))
    phase = Phase(basis, np.linalg.lstsq(basis(x), 20 * bent(x), rcond=None)[0], np.full(6, 10))
    front = fit_front(x, f, phase, 0, 3)
    assert 5 < (1 - front.slack).sum() < len(front.c) + 6


@pytest.mark.parametrize(
    ("function", "n", "d"),
    [
        (lambda x: (1 + x[:, 1]) * np.exp(-np.exp(-(20 + 30 * x[:, 1]) * bent(x))), 300, 2),
        (lambda x: np.arctan(70 * bent(x)) + x[:, 1] ** 2, 150, 2),
        (lambda x: np.tanh(40 * (np.hypot(x[:, 0] - 0.45, x[:, 1] - 0.5) - 0.3)) + x[:, 0] * x[:, 1], 200, 2),
        (lambda x: x[:, 1] / (1 + (25 * bent(x)) ** 2), 200, 2),
        (lambda x: np.tanh(10 * (x @ [1, 0.7, -0.5, 0.3, 0.6, 0] + 0.4 * x[:, 0] * x[:, 5] - 1.1)) + x[:, 2], 300, 6),
        (lambda x: np.c_[special.expit(50 * bent(x)), x[:, 1] + 1 / np.cosh(25 * bent(x)), x.prod(1)], 150, 2),
    ],
    ids=["lopsided", "slow tails", "closed", "ridge", "six inputs", "three outputs"],
)
def test_a_front_is_resolved(function, n, d):
    model = fit(function, n, d)
    error = squared_errors(model, function, d).mean()
    assert error < 1e-5
    assert np.sqrt(error) / 5 < model.error_ < 0.01


def test_a_front_in_one_input_is_resolved_on_most_designs():
    def function(x):
        return special.erf(60 * (x[:, 0] - 0.37)) + np.sin(3 * x[:, 0])

    designs = [sample(100, [(0, 1)], seed=seed) for seed in range(9)]  # so few runs lie inside that each one counts
    models = [MEACD([(0, 1)]).fit(x, function(x)) for x in designs]
    errors = np.sqrt([squared_errors(model, function, 1).mean() for model in models])
    stated = np.array([model.error_ for model in models])
    assert np.median(errors) < 0.003
    assert np.all(errors / 5 < stated)
    assert np.median(stated) < 0.02


def test_a_noisy_front_is_one_element_and_the_noise_is_reported():
    def front(x):
        return np.tanh(25 * bent(x)) + x[:, 1]

    x = design(400, 2)
    y = front(x) + np.random.default_rng(0).normal(0, 0.03, 400)
    model = MEACD().fit(x, y)
    assert model.n_elements_ == 1
    assert squared_errors(model, front, 2).mean() < 2e-4
    assert model.error_ == pytest.approx(0.03 / y.std(), rel=0.3)


def test_a_front_beside_a_jump():
    def tee(x):
        return np.where(x[:, 1] > 0.65 - 0.2 * x[:, 0], 3 + x[:, 0] ** 2, np.arctan(50 * bent(x)))

    model = fit(tee, 500, 2)
    assert model.n_elements_ == 2
    assert np.quantile(squared_errors(model, tee, 2), 0.98) < 1e-7


def test_a_noisy_jump_stays_a_jump():
    x = design(400, 2)
    model = MEACD().fit(x, 2.0 * (bent(x) > 0) + np.random.default_rng(0).normal(0, 0.03, 400))
    line = np.c_[np.linspace(0, 1, 2000), np.full(2000, 0.5)]
    assert model.n_elements_ == 2
    assert np.abs(model.predict(line) - 1).min() > 0.8


def test_a_thin_front_is_a_border_until_suggested_runs_resolve_it():
    x = design(200, 2)
    model = MEACD([(0, 1)] * 2).fit(x, bifurcation(x))
    assert model.n_elements_ == 2
    assert model.error_ > 0.02
    for _ in range(4):
        x = np.vstack([x, model.suggest(20)])
        model.fit(x, bifurcation(x))
    assert squared_errors(model, bifurcation, 2).mean() < 1e-5


def test_plain_chaos_has_no_front():
    x = design(200, 2)
    assert MEACD(n_elements=(1, 1)).fit(x, np.tanh(30 * bent(x))).error_ > 0.03


def test_a_front_with_a_two_level_input_is_sure_only_on_those_levels():
    def front(x):
        return np.tanh(20 * (x[:, 0] - 0.4 - 0.2 * x[:, 2])) + x[:, 1]

    x = np.c_[design(200, 2), np.random.default_rng(0).integers(2, size=200)]
    model = MEACD().fit(x, front(x))
    points = np.array([[0.42, 0.5, 0], [0.58, 0.5, 1], [0.5, 0.5, 0.5]])
    assert_allclose(model.predict(points[:2]), front(points[:2]), atol=1e-3)
    assert_allclose(model.confidence(points), [1, 1, 0], atol=0.3)


def test_half_a_thin_front_does_not_cost_the_border():
    x = sample(600, [(0, 1)] * 2, seed=23)  # a front through one side alone fits these runs, and is wild beyond them
    assert squared_errors(MEACD().fit(x, bifurcation(x)), bifurcation, 2).mean() < 0.02


def test_a_thin_front_does_not_bend_back_into_a_corner():
    near = design(50, 2) * [0.004, 1] + [1 / 3 - 0.002, 0]
    x = np.r_[design(120, 2), near]
    phase = MEACD().fit(x, bifurcation(x))._model.shared.models[0].phase
    halfway, far = phase(np.array([[2 / 3, 0.05], [1, 0.05]]))
    assert far / halfway > 1.5  # 2 for a plane
