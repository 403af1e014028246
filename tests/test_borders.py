"""Borders, the gate, and how honest a piecewise model is about its error."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from meacd import MEACD, sample
from uq_surrogates.models.piecewise.borders import fit_border, propagate
from uq_surrogates.models.piecewise.expansion import Basis
from uq_surrogates.models.piecewise.gate import couple


def design(n, d, seed=0):
    return sample(n, [(0, 1)] * d, seed=seed)


def random(n, d):
    return np.random.default_rng(1).random((n, d))


def grid(*counts):
    return np.stack(np.meshgrid(*[np.linspace(0, 1, count) for count in counts]), -1).reshape(-1, len(counts))


def misplaced(inside, n, d):
    x, test = design(n, d), random(40_000, d)
    return np.mean(fit_border(x, inside(x))(test) != inside(test))


def wavy(x):
    above = x[:, 1] > 0.5 + 0.2 * np.sin(6 * x[:, 0])
    return np.where(above, 2 + np.sin(3 * x[:, 0]) * x[:, 1], np.exp(x[:, 0] - x[:, 1]) - 1)


def test_expectation_propagation_matches_rejection_sampling():
    x = np.array([[0.0], [0.2], [0.45], [0.7], [1.0]])
    inside, basis = x[:, 0] > 0.5, Basis.around(x, np.array([[0], [1]]))
    border = propagate(basis, np.ones((1, 2)), x, inside, np.zeros(5, int))
    draws = np.random.default_rng(0).normal(size=(400_000, 2))
    fits = ((draws @ basis(x).T > 0) == inside).all(1)
    assert_allclose(border.mean[0], draws[fits].mean(0), atol=0.1)  # the method is approximate
    assert border.evidence == pytest.approx(np.log(fits.mean()), abs=0.15)


def test_a_plane_drops_the_inputs_that_do_not_tilt_it():
    x = design(600, 10)
    border = fit_border(x, x[:, 1] + x[:, 2] > x[:, 7] + 0.5)
    assert border.basis.k.sum(1).max() == 1
    assert {1, 2, 7} <= set(np.flatnonzero(border.basis.k.any(0))) and len(border.basis.k) <= 6


def test_a_corner_gets_a_face_for_each_side():
    x = design(1000, 4)
    assert len(fit_border(x, (x < 0.6).all(1)).mean) == 4
    assert misplaced(lambda x: (x > 0.4).any(1), 1000, 3) < 0.004


@pytest.mark.parametrize(
    ("inside", "d"),
    [
        (lambda x: x[:, 0] * (1 + 0.2 * x[:, 1]) + 0.4 * np.log(1 + x[:, 2]) - 0.3 * x[:, 3] ** 1.3 > 0.6, 4),
        (lambda x: x[:, 1] > 0.4 + 0.12 * np.sin(13 * x[:, 0]) + 0.2 * x[:, 0], 2),
        (lambda x: np.hypot(*(x - 0.5).T) < 0.3 + 0.06 * np.cos(5 * np.arctan2(*(x - 0.5).T)), 2),
    ],
    ids=["barely bent", "winding", "five petals"],
)
def test_a_curved_border_keeps_improving(inside, d):
    few, many = misplaced(inside, 1000, d), misplaced(inside, 4000, d)
    assert few < 0.014
    assert many < few / 2


def test_an_element_that_all_its_borders_favour_is_certain():
    chances = {(1, 0): np.array([1.0, 0.5]), (2, 0): np.array([0.3, 0.0]), (2, 1): np.array([0.0, 0.0])}
    assert_allclose(couple(chances, 2, 3), [[0, 1, 0], [0.5, 0.5, 0]], atol=1e-9)


def test_a_crease_lies_where_the_models_cross():
    def kink(x):
        return np.abs(np.sin(2 * x[:, 0]) + x[:, 1] - 1.1)

    x, test = design(500, 2), random(20_000, 2)
    model = MEACD().fit(x, kink(x))
    assert model.n_elements_ == 2
    assert np.mean((model.predict(test) - kink(test)) ** 2) < 1e-12


def test_confidence_is_low_where_the_gate_is_wrong():
    x, test = design(300, 2), random(20_000, 2)
    model = MEACD().fit(x, wavy(x))
    misses, confidence = model.predict(test) - wavy(test), model.confidence(test)
    wrong = np.abs(misses) > 0.1
    assert wrong[confidence < 0.85].mean() > 20 * wrong[confidence > 0.85].mean()
    assert np.mean(confidence > 0.85) > 0.9
    assert 1 / 5 < model.loo_error_ / np.mean(misses**2) < 5


@pytest.mark.parametrize(("n", "seed"), [(50, 0), (70, 1), (100, 0)])
def test_a_kink_in_many_inputs_is_never_sure_but_wrong(n, seed):
    x, test = design(n, 6, seed), random(2000, 6)
    model, truth = MEACD().fit(x, np.abs(x.sum(1) - 3)), np.abs(test.sum(1) - 3)
    misses = (model.predict(test) - truth) / truth.std()
    assert np.mean((np.abs(misses) > 0.5) & (model.confidence(test) > 0.95)) < 0.05
    assert np.sqrt(np.mean(misses**2)) < 4 * model.error_


def test_a_coarse_grid_is_sure_only_on_its_levels():
    x = grid(12, 3)
    model = MEACD().fit(x, x[:, 0] + np.sin(4 * x[:, 1]))
    assert_array_equal(model.confidence([[0.4, 0.5], [0.4, 0.25]]) > 0.5, [True, False])


def test_an_exact_fit_is_not_sure_far_from_its_runs():
    x = design(100, 2)
    model = MEACD().fit(x, x[:, 0] - 2 * x[:, 1])
    assert model.confidence(random(1000, 2)).min() > 0.999
    assert model.confidence([[3, 3], [-5, 0.5], [100, -100]]).max() < 0.1


def test_confidence_falls_where_the_misfit_gathers():
    x = design(400, 2)
    noise = np.random.default_rng(0).normal(size=400) * np.where(x[:, 0] > 0.9, 0.3, 0.1)
    model = MEACD(n_elements=(1, 1)).fit(x, 4 * x[:, 1] + noise)
    test = random(2000, 2)
    confidence = model.confidence(test)
    assert confidence[test[:, 0] > 0.93].mean() < confidence[test[:, 0] < 0.8].mean() - 0.1


@pytest.mark.parametrize("seed", range(2))
def test_a_kink_that_is_fitted_exactly_has_a_small_error_(seed):
    X = sample(150, [(0, 1)] * 3, seed=seed)
    model = MEACD([(0, 1)] * 3).fit(X, np.maximum(X[:, 0] * X[:, 1] - 0.3, 0) + np.sin(X[:, 2]))
    assert model.error_ < 1e-4
