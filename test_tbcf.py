"""A tour of tbcf.py, in the order of the slides. It needs only that file, NumPy, SciPy and pytest."""

import doctest
import itertools
import math
from functools import reduce

import numpy as np
import pytest
from scipy import special, stats

import tbcf
from tbcf import fit_tbcf

UNIT = stats.uniform(-1, 2)
SLIDES_TREE = ((0, (1, 2)), (3, 4))


def draw(laws, n=2000):
    rng = np.random.default_rng(1)
    return np.column_stack([law.rvs(n, random_state=rng) for law in laws])


def error(y_hat, y, laws):
    """‖y - ŷ‖ / ‖y‖."""
    x = draw(laws)
    return np.linalg.norm(y_hat(x) - y(x)) / np.linalg.norm(y(x))


def recorded(y):
    """y, and the list of the batches that it is called on."""
    batches = []
    return (lambda x: batches.append(x) or y(x)), batches


def legendre(k, x):
    return special.eval_legendre(k, x) * math.sqrt(2 * k + 1)


def leja_points(law, n):
    points = np.empty(0)
    for _ in range(n):
        points = tbcf.add_leja_point(*tbcf.quadrature(law), points)
    return points


def leaf(i, d, degree, n_points=None, law=UNIT):
    polynomials = tbcf.orthonormal_polynomials(*tbcf.quadrature(law), degree)
    return tbcf.leaf_space(np.arange(d) == i, polynomials, leja_points(law, n_points or degree + 1))


def test_the_example_in_the_docstring():
    results = doctest.testmod(tbcf)
    assert results.attempted > 0 and results.failed == 0


# "For each leaf i of the tree, we introduce an approximation space Ĥ_i (Legendre polynomials for instance)."


def test_a_uniform_input_has_legendre_polynomials():
    x = draw([UNIT] * 2, 20)
    np.testing.assert_allclose(leaf(1, 2, degree=10).basis(x), [legendre(k, x[:, 1]) for k in range(11)], atol=1e-4)


def test_a_normal_input_has_hermite_polynomials():
    z = np.linspace(-2, 2, 9)
    hermite = [special.eval_hermitenorm(k, z) / math.sqrt(math.factorial(k)) for k in range(4)]
    np.testing.assert_allclose(leaf(0, 1, 3, law=stats.norm(5, 2)).basis(5 + 2 * z[:, None]), hermite, atol=1e-3)


def test_any_law_has_orthonormal_polynomials():
    law = stats.beta(2, 5)
    x = np.linspace(0, 1, 20_001)
    values = leaf(0, 1, 3, law=law).basis(x[:, None])
    np.testing.assert_allclose(values * law.pdf(x) @ values.T * x[1], np.eye(4), atol=1e-3)


@pytest.mark.parametrize("law", [UNIT, stats.norm(), stats.gamma(3)])
def test_well_chosen_points_do_not_amplify_errors(law):
    (V,) = leaf(0, 1, degree=20, law=law).factors
    assert np.linalg.norm(tbcf.projector(V), 2) < 1


# "For each intermediary node α, we introduce the approximation space Ĥ_α = ⊗ U_β."


def test_a_node_has_every_product_of_its_sons_functions():
    space = tbcf.tensor_product([leaf(3, 4, degree=1), leaf(0, 4, degree=2), leaf(1, 4, degree=1)])
    x = draw([UNIT] * 4, 10)
    degrees = itertools.product(range(2), range(3), range(2))
    expected = [legendre(i, x[:, 3]) * legendre(j, x[:, 0]) * legendre(k, x[:, 1]) for i, j, k in degrees]
    np.testing.assert_allclose(space.basis(x), expected, atol=1e-5)
    np.testing.assert_array_equal(space.alpha, [True, True, False, True])
    np.testing.assert_allclose(space.basis(space.points).T, reduce(np.kron, space.factors), atol=1e-12)


# "The LS coefficients of the projection ... using P_α (well-chosen) evaluations of y."


def test_least_squares_on_a_product_grid_is_least_squares():
    space = tbcf.tensor_product([leaf(0, 2, 2, n_points=5), leaf(1, 2, 3, n_points=6, law=stats.norm())])
    Z = np.random.default_rng(0).normal(size=(30, 2))
    V = space.basis(space.points).T
    norms = np.linalg.norm(V, axis=1, keepdims=True)
    np.testing.assert_allclose(tbcf.least_squares(space, Z), np.linalg.lstsq(V / norms, Z / norms, rcond=None)[0])


def test_each_well_chosen_point_adds_the_most_volume():
    V = np.random.default_rng(0).normal(size=(30, 3))
    chosen = tbcf.well_chosen(V, 6)
    for n in range(6):
        others = [k for k in range(30) if k not in chosen[:n]]
        volumes = [np.linalg.svd(V[[*chosen[:n], k]], compute_uv=False).prod() for k in others]
        assert chosen[n] == others[np.argmax(volumes)]


def test_a_subspace_keeps_points_in_the_bulk_of_the_law():
    space = leaf(0, 1, degree=10, law=stats.norm())
    assert np.abs(tbcf.subspace(space, np.eye(11)[:, :3]).points).max() < 3 < np.abs(space.points).max()


# "z(x_α, x_{α^c}) = Σ √λ_i u_i^α(x_α) u_i^{α^c}(x_{α^c})", and the algorithm that finds the u_i^α.


def known_svd(x):
    """√λ is 3, 1 and 0.1, and the u_i of x_0 are the Legendre polynomials of degree 2, 5 and 1."""
    u, v = x.T
    return 3 * legendre(2, u) + legendre(5, u) * legendre(1, v) + 0.1 * legendre(1, u) * legendre(2, v)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_the_algorithm_finds_the_leading_singular_functions(rank):
    U = tbcf.principal_subspace(known_svd, leaf(0, 2, degree=6), draw([UNIT] * 2), rank)
    np.testing.assert_allclose(np.abs(U), np.eye(7)[:, [2, 5, 1][:rank]], atol=0.03)


def test_a_principal_subspace_is_spanned_by_the_combinations_in_U():
    space = leaf(0, 2, degree=6)
    U = np.linalg.qr(np.random.default_rng(0).normal(size=(7, 2))).Q
    reduced = tbcf.subspace(space, U)
    x = draw([UNIT] * 2, 10)
    np.testing.assert_allclose(reduced.basis(x), U.T @ space.basis(x))
    np.testing.assert_allclose(reduced.factors[0], reduced.basis(reduced.points).T)


# "Goal-oriented designs": a leaf's runs lie on M_α lines, through random values of the other inputs.


def test_a_leaf_is_run_on_lines_through_random_points():
    law = stats.norm(10, 2)
    y, batches = recorded(lambda x: np.exp(x[:, 0] * x[:, 1] / 10))
    fit_tbcf(y, [UNIT, law], (0, 1), rank={(0,): 200}, degree=4)
    lines = batches[0].reshape(5, 200, 2)
    assert (lines[:, :, 0] == leja_points(UNIT, 5)[:, None]).all()
    assert (lines[:, :, 1] == lines[0, :, 1]).all()
    assert stats.kstest(lines[0, :, 1], law.cdf).pvalue > 0.01


def test_the_seed_decides_the_samples():
    errors = [error(fit_tbcf(known_svd, [UNIT] * 2, (0, 1), 1, 5, seed=s), known_svd, [UNIT] * 2) for s in (0, 0, 1)]
    assert errors[0] == errors[1] != errors[2]


# "Leaves to root active learning strategy", and ŷ = Π y.


def rank_two(x):
    return np.prod(1 + x + x**3, axis=1) + np.prod(2 - x**2, axis=1)


@pytest.mark.parametrize("tree", [SLIDES_TREE, ((((0, 1), 2), 3), 4), (0, 1, 2, 3, 4), ((4, 0, 2), (3, 1))])
@pytest.mark.parametrize("extra_points", [0, 2])
def test_a_function_of_low_rank_is_recovered_on_any_tree(tree, extra_points):
    laws = [UNIT, stats.norm(), stats.beta(2, 3), UNIT, stats.gamma(4, scale=0.2)]
    assert error(fit_tbcf(rank_two, laws, tree, 2, 3, extra_points), rank_two, laws) < 1e-10
    assert error(fit_tbcf(rank_two, laws, tree, 1, 3, extra_points), rank_two, laws) > 1e-3


def test_sons_come_before_their_father_and_each_costs_P_times_M_runs():
    y, batches = recorded(rank_two)
    fit_tbcf(y, [UNIT] * 5, SLIDES_TREE, rank=2, degree=3, extra_points=1)
    at_leaf, at_node, at_root = 5 * 2, 3 * 3 * 2, 3 * 3
    assert list(map(len, batches)) == [*[at_leaf] * 3, at_node, at_node, at_leaf, at_leaf, at_node, at_root]


def test_a_leaf_takes_a_distinct_value_for_each_polynomial_and_each_extra_point():
    y, batches = recorded(lambda x: x[:, 0] ** 2)
    five_values = [stats.randint(0, 5)]
    fit_tbcf(y, five_values, (0,), {}, degree=2, extra_points=2)
    assert sorted(batches[0][:, 0]) == [0, 1, 2, 3, 4]
    with pytest.raises(ValueError, match="too few distinct values"):
        fit_tbcf(y, five_values, (0,), {}, degree=2, extra_points=3)


def test_the_tree_decides_the_rank_that_is_needed():
    def y(x):
        return np.exp(x[:, 0] * x[:, 2]) * np.exp(x[:, 1] * x[:, 3])

    assert error(fit_tbcf(y, [UNIT] * 4, ((2, 0), (1, 3)), {(0, 2): 1, (1, 3): 1}, 8), y, [UNIT] * 4) < 1e-6
    assert error(fit_tbcf(y, [UNIT] * 4, ((1, 0), (2, 3)), {(0, 1): 1}, 8), y, [UNIT] * 4) > 0.1


def test_y_may_be_a_vector():
    def y(x):
        return np.column_stack([x.sum(axis=1), x.prod(axis=1)])

    assert error(fit_tbcf(y, [UNIT] * 5, SLIDES_TREE, rank=3, degree=2), y, [UNIT] * 5) < 1e-10


def test_extra_samples_make_up_for_one_at_which_y_vanishes():
    def y(x):
        return np.maximum(x[:, 0], 0) ** 3 * np.exp(x[:, 1])

    def worst_error(extra_samples):
        fits = [fit_tbcf(y, [UNIT] * 2, (0, 1), 1, 10, extra_samples=extra_samples, seed=seed) for seed in range(6)]
        return max(error(y_hat, y, [UNIT] * 2) for y_hat in fits)

    assert worst_error(9) < 0.01 < 0.1 < worst_error(0)


def test_extra_points_average_noise_away():
    rng = np.random.default_rng(0)

    def noisy(x):
        return x[:, 0] + 0.01 * rng.normal(size=len(x))

    def median_error(extra_points):
        fits = [fit_tbcf(noisy, [UNIT], (0,), {}, 3, extra_points) for _ in range(9)]
        return np.median([error(y_hat, lambda x: x[:, 0], [UNIT]) for y_hat in fits])

    assert median_error(40) < median_error(0) / 2


# "Analytical example": the borehole table


def borehole(x):
    x1, x2, x3, x4, x5, x6, x7, x8 = x.T
    log_ratio = x2 - np.log(x1)
    return 2 * np.pi * x3 * (x4 - x6) / (log_ratio * (1 + 2 * x7 * x3 / (log_ratio * x1**2 * x8) + x3 / x5))


RANGES = [(63070, 115600), (990, 1110), (63.1, 116), (700, 820), (1120, 1680), (9855, 12045)]
BOREHOLE = [stats.norm(0.1, 0.0161812), stats.norm(7.71, 1.0056), *(stats.uniform(a, b - a) for a, b in RANGES)]
TABLE = [(88, 2.7e-2), (308, 1.4e-2), (660, 4.9e-5), (1144, 3.5e-6), (1760, 6.1e-7), (2508, 1.3e-7), (3388, 9.2e-8)]


@pytest.mark.parametrize("rank", range(1, 8))
def test_the_borehole_table(rank):
    """Its counts, 66 r² + 22 r, are those of a linear tree in which only the first leaf is reduced."""
    n_runs, top_of_band = TABLE[rank - 1]
    tree = (((((((0, 1), 2), 3), 4), 5), 6), 7)
    ranks = {tuple(range(k)): rank for k in range(1, 8)}
    errors = []
    for seed in range(7):
        y, batches = recorded(borehole)
        errors.append(error(fit_tbcf(y, BOREHOLE, tree, ranks, degree=10, seed=seed), borehole, BOREHOLE))
        assert sum(map(len, batches)) == n_runs
    assert np.median(errors) < 1.1 * top_of_band


# Mistakes


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tree": (0, 0)}, "tree must"),
        ({"rank": 0}, "rank must"),
        ({"rank": {0: 1}}, r"among \[\(0,\), \(1,\)\]"),
        ({"laws": [UNIT, stats.randint(0, 3)], "degree": 3}, "too few distinct values"),
        ({"y": np.sum}, "y must"),
        ({"y": lambda x: x[:, 0] * np.nan}, "finite"),
    ],
)
def test_a_mistake_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        fit_tbcf(**{"y": rank_two, "laws": [UNIT] * 2, "tree": (0, 1), "rank": 1, "degree": 1} | change)


def test_points_of_the_wrong_shape_are_refused():
    with pytest.raises(ValueError, match=r"shape \(n, 2\)"):
        fit_tbcf(rank_two, [UNIT] * 2, (0, 1), 1, 1)(np.zeros((2, 3)))
