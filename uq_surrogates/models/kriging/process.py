"""One Gaussian process, at given hyperparameters.

    bend(y) = f(bend(x) / lengths) + noise

x and y are scaled to [0, 1], and f is a stationary process whose mean and variance are unknown. Every product of large
matrices here and in the likelihood goes through SciPy's BLAS: a loop that also used NumPy's would set two pools of
threads against each other.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import blas, lapack

from uq_surrogates.core.tables import Array, Indices, Mask
from uq_surrogates.models.kriging.bends import Bent, bend, nonzero, unbend
from uq_surrogates.models.kriging.kernels import Radial, Tree
from uq_surrogates.models.kriging.leaves import Leaves

EPS = np.finfo(float).eps
FLOOR = 1e-100  # keeps a constant output from dividing by zero
TILE = 2**15  # pairs times inputs that a kernel gets at once: its arrays then stay in the cache
MIN_TILE = 2**11  # pairs, which hide Python's overhead when inputs are many
MANY_ROWS = 64  # points, and runs, from which a tree's leaves are quicker by their series
OVERSHOOT = 0.25  # how far y may pass the runs, in their ranges, times the relative error of the bend's exponential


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


class Parameters(NamedTuple):
    """A kernel and the hyperparameters theta: d log lengths, d bends of x, the kernel's settings, log noise, bend of y.

    The noise is a variance, as a share of the variogram's mean over the runs, which is about the variance of f there.
    """

    kernel: Radial | Tree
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

    def embed(self, x: Array) -> Array:
        """The points z that the kernel sees, as columns (d, n)."""
        return bend(np.ascontiguousarray(x.T), self.x_bends[:, None]).value / np.exp(self.log_lengths)[:, None]

    def variogram(self, za: Array, zb: Array) -> Array:
        """Between two sets of embedded points, (a, b)."""
        g = np.empty((za.shape[1], zb.shape[1]))
        for rows in strips(*g.shape, self.d if isinstance(self.kernel, Tree) else 1):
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


def rms(values: Array, axis: Any = None) -> Array:
    return np.sqrt(np.mean(values**2, axis=axis))


def product(A: Array, B: Array) -> Array:
    """A @ B."""
    return blas.dgemm(1.0, B.T, A.T).T


class Factor:
    """The covariance K of the runs about their average, as its Cholesky factor L.

    With Γ the variogram between the runs, less each run's nugget on its diagonal, and `means` its row means,
    K = means_i + means_j - mean(Γ) - Γ. That K is singular along the constant, so `scale`, the mean of the variogram,
    is added to every entry. The *nugget* is the noise of a run's mean, plus the `jitter` that rounding needs.
    """

    def __init__(self, model: Parameters, z: Array, counts: Indices) -> None:
        n = len(counts)
        gamma = np.empty((n, n))
        for rows, columns in lower_tiles(n, model.d):
            gamma[rows, columns] = model.kernel.variogram(z[:, rows], z[:, columns], model.settings)
            gamma[columns, rows] = gamma[rows, columns].T
        row_means = gamma.mean(axis=1)
        self.scale = row_means.mean() + FLOOR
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

    def root_of_precision(self) -> Array:
        """W such that P = Wᵀ W. LAPACK's dpotri would wake its threads even for a few runs."""
        inverse = lapack.dtrtri(self.L, lower=True)[0]
        inverse -= inverse.mean(axis=1, keepdims=True)
        return inverse


class Process:
    """Ordinary kriging. For each output, f's mean is `level` - g(x, runs) `alpha`, and its variogram `sigma`² g.

    Left out, a run's f is missed by `residuals`, (n, m), whose standard deviation over sigma is `spread`, (n, 1), and
    its y by `left_out`.
    """

    def __init__(self, model: Parameters, sample: Sample) -> None:
        self.model = model
        self.z = model.embed(sample.x)
        self.factor = Factor(model, self.z, sample.counts)
        f = bend(sample.y, model.y_bend).value
        white = self.factor.whiten(f)
        self.alpha = np.ascontiguousarray(self.factor.weigh(white))
        self.level = f.mean(axis=0) + product(self.factor.means[None], self.alpha)[0]
        squares = np.sum(white**2, axis=0) + sample.scatter.sum(axis=0) / self.factor.noise
        self.sigma = np.sqrt(squares / (sample.counts.sum() - 1))
        self.spread = 1 / np.linalg.norm(self.factor.root_of_precision(), axis=0)[:, None]
        self.residuals = self.alpha * self.spread**2

        # The bend's exponential magnifies whatever f overshoots by, as it does beside a jump. So f may pass the runs
        # only as far as its left-out errors show that exponential to be right.
        steepness = abs(nonzero(model.y_bend))
        self.overshoot = np.log1p(OVERSHOOT / (steepness * rms(self.residuals) + EPS)) / steepness
        self.left_out = sample.y - self.output(f - self.residuals).value

    def trusted(self, f: Array) -> Array:
        return f.clip(-self.overshoot, 1 + self.overshoot)

    def output(self, f: Array) -> Bent:
        """The mean of a new run's y where the mean of f is given, and its slope. Noise moves it to the steep side."""
        a = self.model.y_bend
        return unbend(self.trusted(f + a * self.sigma**2 * self.factor.noise / 2), a)

    @functools.cached_property
    def _leaves(self) -> Leaves:
        return Leaves(self.z, np.exp(self.model.settings), self.factor.nugget.min() / len(self.alpha))

    def _leaves_at(self, x: Array) -> Iterator[tuple[slice, dict[int, Array]]]:
        return self._leaves(self.model.embed(x), strips(len(x), len(self.alpha), 2))

    def to_runs(self, x: Array) -> Array:
        """The variogram between the points x and the runs, (a, n)."""
        kernel = self.model.kernel
        if isinstance(kernel, Radial) or min(len(x), len(self.alpha)) < MANY_ROWS:
            return self.model.variogram(self.model.embed(x), self.z)
        g = np.empty((len(x), len(self.alpha)))
        for rows, leaves in self._leaves_at(x):
            g[rows] = kernel.join(leaves, self.model.settings)[kernel.root]
        return g

    def latent(self, g: Array) -> Array:
        """The mean of f, (a, m), given to_runs(x)."""
        return self.level - product(g, self.alpha)

    def explain(self, g: Array) -> tuple[Array, Array]:
        """v (n, a) and t (a,) such that f's covariance, given the runs, is sigma² (t + t' - g(x, x') - vᵀ v').

        v takes the place of g.
        """
        g -= self.factor.means
        t = g.mean(axis=1)
        g -= t[:, None]
        return blas.dtrsm(1.0, self.factor.L, g.T, lower=True, overwrite_b=True), t + self.factor.means.mean() / 2

    def variance(self, v: Array, t: Array) -> Array:
        """The variance of f over sigma², (a,), without the noise."""
        return np.maximum(2 * t - np.einsum("na,na->a", v, v), 0) + self.factor.jitter

    def covariance(self, xa: Array, xb: Array) -> tuple[Array, Array, float]:
        """Over sigma²: the covariance of f, (a, b); its variance at xa, (a,); and the nugget of a run."""
        va, ta = self.explain(self.to_runs(xa))
        vb, tb = self.explain(self.to_runs(xb))
        between = self.model.variogram(self.model.embed(xa), self.model.embed(xb))
        nugget = self.factor.noise + self.factor.jitter
        return ta[:, None] + tb - between - product(va.T, vb), self.variance(va, ta), nugget

    def mean(self, x: Array) -> Array:
        """The predicted y, (a, m)."""
        return self.output(self.latent(self.to_runs(x))).value

    def swapped_means(self, xa: Array, xb: Array, groups: Sequence[Mask]) -> Array:
        """The means at xa with each group of inputs from xb, (groups, a, m). A tree redoes only the nodes above it."""
        kernel = self.model.kernel
        if isinstance(kernel, Radial):
            return np.array([self.mean(np.where(group, xb, xa)) for group in groups])
        f = np.empty((len(groups), len(xa), len(self.level)))
        for (rows, leaves), (_, others) in zip(self._leaves_at(xa), self._leaves_at(xb), strict=True):
            nodes = kernel.join(leaves, self.model.settings)
            for i, group in enumerate(groups):
                swapped = {leaf: g for leaf, g in others.items() if group[leaf]}
                f[i, rows] = self.latent(kernel.join(swapped, self.model.settings, nodes)[kernel.root])
        return self.output(f).value

    def gradient(self, z: Array) -> Array:
        """The derivatives of f's mean by the embedded points z, (d, a, m)."""
        n, m = self.alpha.shape
        gradient = np.empty((*z.shape, m))
        for rows in strips(z.shape[1], n, len(z)):
            by_point = self.model.kernel.slopes(z[:, rows], self.z, self.model.settings).by_point
            gradient[:, rows] = -product(by_point.reshape(-1, n), self.alpha).reshape(len(z), -1, m)
        return gradient
