"""The parts of MEACD before its borders: polynomials, neighbours and groups of outputs."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from uq_surrogates.models.piecewise.decay import first_decay, likeliest_terms, penalties
from uq_surrogates.models.piecewise.expansion import Basis, expand
from uq_surrogates.models.piecewise.outputs import group_outputs
from uq_surrogates.models.piecewise.partition import nearest_others, neighborhoods


def random(*shape, seed=0):
    return np.random.default_rng(seed).random(shape)


def test_the_basis_is_numpys_legendre():
    x = np.linspace(2, 5, 30)[:, None]
    basis = Basis.around(x, np.arange(8)[:, None])
    assert_allclose(basis(x), np.polynomial.legendre.legvander(np.linspace(-1, 1, 30), 7), atol=1e-12)


def test_a_few_points_get_the_same_terms_as_many():
    x = random(400, 3)
    basis = Basis.around(x, likeliest_terms(first_decay(3), np.full(3, 5), 40))
    assert_allclose(basis(x[:5]), basis(x)[:5], atol=1e-14)


def test_the_likeliest_terms_are_those_of_a_full_listing():
    decay = 3 * random(len(first_decay(4)))
    every = np.array(list(itertools.product(range(4), range(6), range(2), range(6))))
    expected = every[np.argsort(penalties(every, decay))[:40]]
    assert_array_equal(likeliest_terms(decay, np.array([3, 5, 1, 5]), 40), expected)


def test_left_out_residuals_equal_explicit_refits():
    x = random(40, 2)
    f = np.sin(4 * x[:, :1]) + x[:, 1:] + 0.1 * random(40, 1, seed=1)
    model = expand(x, f, 5, 30)
    A = model.basis(x)
    for i in range(40):
        rest = np.delete(A, i, 0)
        c = np.linalg.solve(rest.T @ rest + np.diag(model.penalty), rest.T @ np.delete(f, i))
        assert model.squares[i] == pytest.approx((A[i] @ c - f[i, 0]) ** 2, rel=1e-4)


def test_idle_terms_of_a_noisy_polynomial_take_less_of_the_noise():
    test = random(2000, 3)
    errors = []
    for seed in range(6):
        x = random(300, 3, seed=seed)
        f = (2 * x[:, :1] - 1) ** 3 + x.prod(1, keepdims=True) + np.random.default_rng(seed).normal(0, 0.1, (300, 1))
        model = expand(x, f, 10, 500)
        A = model.basis(x)
        plain = np.linalg.solve(A.T @ A + np.diag(model.penalty), A.T @ f)
        predicted = model.basis(test) @ np.c_[model.coefficients, plain]
        errors.append(np.mean((predicted.T - (2 * test[:, 0] - 1) ** 3 - test.prod(1)) ** 2, axis=1))
    assert np.divide(*np.mean(errors, axis=0)) < 0.9


def test_a_product_with_no_main_effects_is_found_and_names_its_inputs():
    x = random(120, 25)
    model = expand(x, 12 * (x[:, [3]] - 0.5) * (x[:, [7]] - 0.5), 10, 500)
    assert model.squares.mean() < 1e-18
    assert_array_equal(np.flatnonzero(model.active), [3, 7])


def test_a_run_is_not_its_own_neighbour_even_beside_a_twin():
    points = np.array([[0.0], [0.0], [1.0], [3.0]])
    assert_array_equal(nearest_others(points, np.arange(4), 1)[[0, 1, 3], 0], [1, 0, 2])
    assert_array_equal(nearest_others(points, np.array([2, 3]), 1)[:, 0], [2, 2, 3, 2])


def test_on_a_long_grid_neighbours_lie_all_around():
    x = np.array(list(itertools.product(np.linspace(0, 1, 100), np.linspace(0, 1, 4))))
    near = neighborhoods(x, np.arange(400), 16)
    assert (np.ptp(x[near], axis=1) > 0).all()


@pytest.mark.parametrize("m", [1, 3, 40])
def test_groups_of_outputs_lose_nothing(m):
    x = random(60, 2)
    Y = np.c_[1e6 + np.sin(np.outer(x[:, 0], np.linspace(1, 3, m))), 1e-9 * x[:, 1], np.full(60, 7.0)]
    outputs = group_outputs(Y)
    assert_allclose((outputs.offset + outputs.f @ outputs.mixing - Y) / (Y.std(0) + 1e-99), 0, atol=1e-6)
    assert outputs.f.var(0).sum() == pytest.approx(1)
    assert outputs.groups[-1].stop == outputs.f.shape[1]
    assert outputs.alone == (1 if m == 40 else m + 1)
