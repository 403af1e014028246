"""One Gaussian process, at given hyperparameters.

    bend(y) = f(bend(x) / lengths) + noise

x and y are scaled to [0, 1], and f is a stationary process whose mean and variance are unknown. Every product of large
matrices here and in the likelihood goes through SciPy's BLAS: a loop that also used NumPy's would set two pools of
threads against each other.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.linalg import blas, lapack

from uq_surrogates.core.tables import Array, Indices, Mask
from uq_surrogates.models.kriging.bends import bend, unbend
from uq_surrogates.models.kriging.kernels import Kernel

EPS = np.finfo(float).eps
TINY = 1e-100  # keeps a constant output from dividing by zero
TILE = 2**15  # pairs times inputs that a kernel gets at once: its arrays then stay in the cache
PLAIN_TILES = 4  # a kernel that needs no derivatives has fewer arrays, and takes this many tiles at once
MIN_TILE = 2**11  # pairs, which hide Python's overhead when inputs are many


class Sample(NamedTuple):
    """The runs that one process is fitted to, scaled to [0, 1]. Its m outputs share the kernel."""

    x: Array  # (n, d): distinct points
    y: Array  # (n, m): the mean over each point's runs
    counts: Indices  # (n,): the number of those runs
    scatter: Array  # (n, m): the sum of their squared deviations from the mean

    def take(self, rows: Indices | Mask | slice) -> "Sample":
        return Sample(self.x[rows], self.y[rows], self.counts[rows], self.scatter[rows])

    def outputs(self, columns: Indices) -> "Sample":
        return self._replace(y=self.y[:, columns], scatter=self.scatter[:, columns])


class Model(NamedTuple):
    """A kernel and the hyperparameters theta: d log lengths, d bends of x, the kernel's settings, log noise, bend of y.

    The noise is a variance, as a share of the variogram's mean over the runs, which is about the variance of f there.
    """

    kernel: Kernel
    theta: Array
    d: int

    @property
    def log_lengths(self) -> Array:
        return self.theta[: self.d]

    @property
    def x_bends(self) -> Array:
        return self.theta[self.d : 2 * self.d]

    @property
    def settings(self) -> Array:
        return self.theta[2 * self.d : -2]

    @property
    def noise(self) -> float:
        return np.exp(self.theta[-2])

    @property
    def y_bend(self) -> float:
        return self.theta[-1]

    def embed(self, x: Array) -> tuple[Array, Array]:
        """The points z that the kernel sees, as columns (d, n), and dz/dx."""
        value, slope = bend(np.ascontiguousarray(x.T), self.x_bends[:, None])
        lengths = np.exp(self.log_lengths)[:, None]
        return value / lengths, slope / lengths

    def variogram(self, za: Array, zb: Array) -> Array:
        """Between two sets of embedded points, (a, b)."""
        g = np.empty((za.shape[1], zb.shape[1]))
        for rows in strips(*g.shape, max(np.isfinite(self.log_lengths).sum() // PLAIN_TILES, 1)):
            g[rows] = self.kernel.variogram(za[:, rows], zb, self.settings)
        return g


def strips(a: int, b: int, d: int) -> Iterator[slice]:
    """The rows of an a × b matrix, a tile's worth at a time."""
    size = 1 + max(TILE // d, MIN_TILE) // max(b, 1)
    return (slice(start, start + size) for start in range(0, a, size))


def lower_tiles(n: int, d: int) -> Iterator[tuple[slice, slice]]:
    """The rows and columns of square tiles that cover the lower half of an n × n matrix."""
    count = 1 + int(n / math.sqrt(max(TILE // d, MIN_TILE)))
    blocks = [slice(n * i // count, n * (i + 1) // count) for i in range(count)]
    return ((rows, columns) for i, rows in enumerate(blocks) for columns in blocks[: i + 1])


def product(A: Array, B: Array) -> Array:
    """A @ B."""
    return blas.dgemm(1.0, B.T, A.T).T


class Factor:
    """The covariance K of the runs about their average, as its Cholesky factor L.

    With Γ the variogram between the runs, less each run's nugget on its diagonal, and `means` its row means,
    K = means_i + means_j - mean(Γ) - Γ. That K is singular along the constant, so `scale`, the mean of the variogram,
    is added to every entry. The *nugget* is the noise of a run's mean, plus the `jitter` that rounding needs.
    """

    def __init__(self, model: Model, z: Array, counts: Indices) -> None:
        n = len(counts)
        gamma = np.empty((n, n))
        for rows, columns in lower_tiles(n, model.d):
            gamma[rows, columns] = model.kernel.variogram(z[:, rows], z[:, columns], model.settings)
            gamma[columns, rows] = gamma[rows, columns].T
        row_means = gamma.mean(axis=1)
        self.scale = row_means.mean() + TINY
        self.noise = model.noise * self.scale
        self.jitter = EPS * n * self.scale
        while True:
            self.nugget = self.noise / counts + self.jitter
            self.means = row_means - self.nugget / n
            K = self.means[:, None] - gamma
            K += self.means + (self.scale - self.means.mean())
            K.flat[:: n + 1] += self.nugget
            self.L, failed = lapack.dpotrf(K.T, lower=True, overwrite_a=True)
            if not failed:
                return
            self.jitter *= 10

    def whiten(self, B: Array) -> Array:
        """L⁻¹ (B - its column means). An inverse in place of L would drown a smooth code's variance in rounding."""
        return blas.dtrsm(1.0, self.L, B - B.mean(axis=0), lower=True, overwrite_b=True)

    def weigh(self, white: Array) -> Array:
        """P B from whiten(B), where P is the inverse of K on vectors that sum to 0."""
        weights = blas.dtrsm(1.0, self.L, white, lower=True, trans_a=True)
        return weights - weights.mean(axis=0)

    def precision(self) -> Array:
        """The lower half of P, with zeros above. LAPACK's dpotri would wake its threads even for a few runs."""
        inverse = lapack.dtrtri(self.L, lower=True)[0]
        inverse -= inverse.mean(axis=1, keepdims=True)
        return blas.dsyrk(1.0, inverse, trans=True, lower=True)


class Process:
    """Ordinary kriging. For each output, f's mean is `level` - g(x, runs) `alpha`, and its variogram `sigma`² g."""

    def __init__(self, model: Model, sample: Sample) -> None:
        self.model = model
        self.z = model.embed(sample.x)[0]
        self.factor = Factor(model, self.z, sample.counts)
        f = bend(sample.y, model.y_bend).value
        white = self.factor.whiten(f)
        self.alpha = np.ascontiguousarray(self.factor.weigh(white))
        self.level = f.mean(axis=0) + product(self.factor.means[None], self.alpha)[0]
        squares = np.sum(white**2, axis=0) + sample.scatter.sum(axis=0) / self.factor.noise
        self.sigma = np.sqrt(squares / (sample.counts.sum() - 1))

    def left_out(self) -> tuple[Array, Array]:
        """Each run's f less what the others predict, (n, m), and the standard deviation of that over sigma, (n, 1)."""
        precision = self.factor.precision().diagonal()[:, None]
        return self.alpha / precision, 1 / np.sqrt(precision)

    def to_runs(self, x: Array) -> Array:
        """The variogram between the points x and the runs, (a, n)."""
        return self.model.variogram(self.model.embed(x)[0], self.z)

    def latent(self, g: Array) -> Array:
        """The mean of f, (a, m), given to_runs(x)."""
        return self.level - product(g, self.alpha)

    def explain(self, g: Array) -> tuple[Array, Array]:
        """v (n, a) and t (a,) such that f's covariance, given the runs, is sigma² (t + t' - g(x, x') - vᵀ v')."""
        return self.factor.whiten((g - self.factor.means).T), g.mean(axis=1) - self.factor.means.mean() / 2

    def variance(self, g: Array) -> Array:
        """The variance of f over sigma², (a,), without the noise."""
        v, t = self.explain(g)
        return np.maximum(2 * t - np.einsum("na,na->a", v, v), 0) + self.factor.jitter

    def covariance(self, xa: Array, xb: Array) -> tuple[Array, Array]:
        """The covariance of f over sigma², (a, b), without the noise, and the variance at xa."""
        g = self.to_runs(xa)
        va, ta = self.explain(g)
        vb, tb = self.explain(self.to_runs(xb))
        between = self.model.variogram(self.model.embed(xa)[0], self.model.embed(xb)[0])
        return ta[:, None] + tb - between - product(va.T, vb), self.variance(g)

    def mean(self, x: Array) -> Array:
        """The predicted y, (a, m)."""
        return unbend(self.latent(self.to_runs(x)), self.model.y_bend).value

    def jacobian(self, x: Array) -> Array:
        """The derivatives of the mean, (a, m, d)."""
        z, dz_dx = self.model.embed(x)
        n, m = self.alpha.shape
        jacobian = np.empty((len(x), m, len(z)))
        for rows in strips(len(x), n, len(z)):
            g, by_point, _ = self.model.kernel.slopes(z[:, rows], self.z, self.model.settings)
            df_dz = -product(by_point.reshape(-1, n), self.alpha).reshape(len(z), -1, m)
            dy_df = unbend(self.latent(g), self.model.y_bend).slope
            jacobian[rows] = (dy_df * df_dz * dz_dx[:, rows, None]).transpose(1, 2, 0)
        return jacobian
