"""The mathematics under GP: kernels, one process, and the likelihood's derivatives."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from uq_surrogates.models.kriging.bends import bend, unbend
from uq_surrogates.models.kriging.fit import farthest_first, sketch
from uq_surrogates.models.kriging.kernels import Radial, Ridge, Tree, profile
from uq_surrogates.models.kriging.likelihood import restricted_likelihood
from uq_surrogates.models.kriging.process import Parameters, Process, Sample

TREE = Tree(np.array([[0, 2], [1, 3]]))  # (1, (0, 2))
KERNELS = [(Radial(), 1), (Ridge(), 4), (TREE, 7)]  # and their numbers of settings


def random_sample(n, m=1, replicates=False):
    rng = np.random.default_rng(0)
    counts = 1 + replicates * rng.integers(3, size=n)
    return Sample(rng.random((n, 3)), rng.random((n, m)), counts, rng.random((n, m)) * (counts[:, None] - 1))


def random_model(kernel, n_settings, bent=True):
    theta = np.random.default_rng(1).normal(size=8 + n_settings)
    theta[-2] = -3
    theta[[3, 4, 5, -1]] *= bent
    return Parameters(kernel, theta, 3)


def test_roughness_leads_from_the_gaussian_kernel_to_the_exponential():
    r = np.linspace(0, 3, 10)
    assert_allclose(1 - profile(r**2, 1e-9), np.exp(-(r**2) / 2), atol=1e-8)
    assert_allclose(1 - profile(r**2, 1e9), np.exp(-r), atol=1e-8)


def test_a_tree_joins_its_leaves_by_sums_and_products():
    za, zb = np.random.default_rng(0).random((2, 3, 5))
    k0, k1, k2 = np.exp(-((za[:, :, None] - zb[:, None]) ** 2) / 2)
    settings = np.array([-30, -30, -30, 40, -40, 0, 0])  # smooth leaves; a product, then a sum
    assert_allclose(1 - TREE.variogram(za, zb, settings), k1 / 3 + 2 * k0 * k2 / 3)
    assert TREE.nested == (1, (0, 2))


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_process_solves_the_equations_of_ordinary_kriging(kernel):
    sample = random_sample(20, m=2, replicates=True)
    model = random_model(*kernel)._replace(theta=np.append(random_model(*kernel).theta[:-1], 0))
    process = Process(model, sample)
    x = np.random.default_rng(2).random((7, 3))
    z = model.embed(np.vstack([sample.x, x]))
    k = 1 - model.variogram(z, z)
    system = np.ones((21, 21))
    system[:20, :20] = k[:20, :20] + np.diag(process.factor.noise / sample.counts)
    system[20, 20] = 0
    targets = np.vstack([k[:20, 20:], np.ones(7)])
    weights = np.linalg.solve(system, targets)
    expected = k[20:, 20:] - targets.T @ weights

    assert_allclose(process.mean(x), weights[:20].T @ sample.y, atol=1e-10)
    covariance, variance, _ = process.covariance(x, x[:3])
    assert_allclose(covariance, expected[:, :3], atol=1e-10)
    assert_allclose(variance, expected.diagonal(), atol=1e-10)
    inverse = np.linalg.inv(system)[:20, :20]
    assert_allclose(process.left_out, inverse @ sample.y / inverse.diagonal()[:, None], atol=1e-6)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(
    ("n", "m", "replicates", "bent"), [(20, 1, False, False), (20, 3, True, True), (130, 1, False, True)]
)
def test_the_likelihoods_gradient_matches_finite_differences(kernel, n, m, replicates, bent):
    sample = random_sample(n, m, replicates)  # 130 runs take several tiles
    model = random_model(*kernel, bent)

    def loss(theta):
        return restricted_likelihood(model._replace(theta=theta), sample).value

    _, gradient, hessian, _ = restricted_likelihood(model, sample)
    steps = 1e-5 * np.eye(len(gradient))
    assert_allclose(gradient, [(loss(model.theta + h) - loss(model.theta - h)) / 2e-5 for h in steps], atol=1e-5)
    assert np.linalg.eigvalsh(hessian).min() > 0


@pytest.mark.parametrize("kernel", KERNELS)
def test_the_means_gradient_matches_finite_differences(kernel):
    process = Process(random_model(*kernel), random_sample(20, m=2))
    z = np.random.default_rng(2).random((3, 30))

    def latent(z):
        return process.latent(process.model.variogram(z, process.z))

    steps = [latent(z + h[:, None]) - latent(z - h[:, None]) for h in 1e-6 * np.eye(3)]
    assert_allclose(process.gradient(z), np.array(steps) / 2e-6, atol=1e-5)


def smooth_rough_and_idle_leaves():
    """A process without noise, and points within its runs and far beyond."""
    theta = np.r_[0.5, 0, np.inf, 0.3, 0, 0, -1, 6, 0, 1, -1, 0, 0, -40, 0.5]
    return Process(Parameters(TREE, theta, 3), random_sample(70)), 2 * np.random.default_rng(2).random((600, 3)) - 0.5


def test_the_series_of_the_leaves_are_short_and_exact_to_rounding():
    process, x = smooth_rough_and_idle_leaves()
    assert_allclose(process.to_runs(x), process.model.variogram(process.model.embed(x), process.z), rtol=0, atol=1e-14)
    smooth, rough = process._leaves.series.values()
    assert 8 < len(smooth) < 24
    assert len(rough) == 0


def test_swapped_means_are_the_means_at_the_swapped_points():
    process, x = smooth_rough_and_idle_leaves()
    groups = np.array([[1, 0, 0], [0, 1, 0], [0, 0, 1], [1, 1, 0]], bool)
    expected = [process.mean(np.where(group, x[::-1], x)) for group in groups]
    assert_allclose(process.swapped_means(x, x[::-1], groups), expected, atol=1e-6)


@pytest.mark.parametrize("a", [-6, 0, 0.3, 6])
def test_unbend_undoes_bend(a):
    u = np.linspace(0, 1, 11)
    assert_allclose(unbend(bend(u, a).value, a).value, u, atol=1e-12)


def test_a_crowd_comes_last_and_is_counted_apart():
    rng = np.random.default_rng(0)
    x = np.vstack([rng.random((30, 2)), 0.4 + 1e-4 * rng.random((70, 2))])
    order, n_spread = farthest_first(x)
    assert sorted(order) == list(range(100))
    assert 25 <= n_spread <= 31
    assert np.sum(order[:n_spread] >= 30) == 1
    assert farthest_first(rng.random((100, 2)))[1] == 100


def test_a_sketch_has_the_likelihood_of_a_table_of_low_rank():
    few = random_sample(20, m=3)
    wide = few._replace(y=few.y @ np.random.default_rng(3).random((3, 50)) / 3, scatter=np.zeros((20, 50)))
    model = random_model(Radial(), 1, bent=False)
    assert restricted_likelihood(model, sketch(wide)).value == pytest.approx(restricted_likelihood(model, wide).value)
