"""Local polynomials."""

import math
from typing import NamedTuple, Self

import numpy as np
from scipy import linalg, optimize, spatial

from meacd import Array, Indices, Mask, products

# Robust Step 2: polynomials that learn how fast their coefficients decay


class Basis(NamedTuple):
    """Products of Legendre polynomials on a box, of degrees k (M, d). Calling it gives the design matrix."""

    centre: Array
    radius: Array
    k: Indices

    @classmethod
    def around(cls, x: Array, k: Indices) -> Self:
        low, high = x.min(0), x.max(0)
        return cls((low + high) / 2, np.maximum((high - low) / 2, 0.01), k)

    def only(self, terms: Mask | Indices) -> Self:
        return self._replace(k=self.k[terms])

    def __call__(self, x: Array) -> Array:
        D = np.ones((max(self.k.max() + 1, 2), *x.T.shape))
        D[1] = (x.T - self.centre[:, None]) / self.radius[:, None]
        for n in range(2, len(D)):
            D[n] = (2 - 1 / n) * D[1] * D[n - 1] - (1 - 1 / n) * D[n - 2]
        return products(D, self.k)


class Expansion(NamedTuple):
    """A polynomial whose coefficients are Gaussian, with covariance noise * root.T @ root."""

    basis: Basis
    coefficients: Array  # (M, outputs)
    root: Array
    noise: float
    decay: Array  # a weight for each of `traits`: [all terms, each of the d inputs, total degree, coupling]
    squares: Array  # the squared leave-one-out residual of each training point
    slack: Array  # 1 - h of each training point
    bounds: tuple[Array, Array]  # of the training values

    @property
    def significant(self) -> Mask:
        """The terms that are not lost in the error."""
        size = (self.coefficients**2).sum(1)
        return (size > 0.1 * self.noise / len(self.squares) + 1e-17) | (np.arange(len(size)) == 0)

    @property
    def degree(self) -> int:
        return int(self.basis.k[self.significant].max())

    def posterior(self, x: Array) -> tuple[Array, Array]:
        """The mean (n, outputs) and its variance (n,), which grows fast away from the data."""
        A = self.basis(x)
        Z = A @ self.root.T
        return A @ self.coefficients, self.noise * np.einsum("ij,ij->i", Z, Z)

    def __call__(self, x: Array) -> Array:
        """The mean. It leaves the box and the range of the training data only as far as it is sure to.

        There it is safe + step * step² / (step² + 4 variance), where `safe` is the value clipped to both.
        """
        terms = self.significant
        basis, c = self.basis.only(terms), self.coefficients[terms]
        f = basis(x) @ c
        boxed = np.clip(x, basis.centre - basis.radius, basis.centre + basis.radius)
        rows = np.flatnonzero((boxed != x).any(1) | (np.abs(f - np.clip(f, *self.bounds)) > 1e-9).any(1))
        safe = np.clip(basis(boxed[rows]) @ c, *self.bounds)
        step2 = np.minimum(((f[rows] - safe) ** 2).sum(1), 1) + 1e-30  # capped, so that no huge step is trusted
        variance = self.noise * ((basis(x[rows]) @ self.root[:, terms].T) ** 2).sum(1)
        f[rows] = safe + (f[rows] - safe) * (step2 / (step2 + 4 * variance))[:, None]
        return f


def traits(k: Indices) -> Array:
    """What can make a term unlikely: its degree in each input, its total degree, and how many inputs it couples."""
    return np.column_stack([np.ones(len(k)), k, np.log(np.maximum(k.sum(1), 1)), np.maximum((k > 0).sum(1) - 1, 0)])


def likeliest_terms(decay: Array, degrees: Indices, M: int) -> Indices:
    """The M least penalised terms within each input's degree, the constant first."""
    d = len(degrees)
    k = np.zeros((1, d), np.intp)
    for unit, degree in zip(np.eye(d, dtype=np.intp), degrees, strict=True):
        k = (k[:, None] + np.outer(np.arange(degree + 1), unit)).reshape(-1, d)
        k = k[np.argsort(traits(k) @ (decay + 1e-3), kind="stable")[:M]]
    return k


def ridge(basis: Basis, x: Array, f: Array, decay: Array) -> Expansion:
    """Least squares with the penalty Σ λ_j c_j², where log λ = traits @ decay and the decay makes f likeliest."""
    (N, d), A, T = x.shape, basis(x), traits(basis.k)
    gram, moment, jitter = A.T @ A, A.T @ f, 1e-13 * N
    prior = 1e-3 * np.eye(d + 3) + np.diag([0, *[0.3] * d, 0.1, 0.1])  # of the decay: weak, and inputs are alike
    prior[1:-2, 1:-2] -= 0.3 / d

    def solve(decay: Array) -> tuple[Array, Array, Array, float]:
        lam = np.r_[0, np.exp(np.minimum(T[1:] @ decay, 60))]  # the constant is free
        root = linalg.lapack.dtrtri(linalg.lapack.dpotrf(gram + np.diag(lam + jitter), lower=1)[0], lower=1)[0]
        c = root.T @ (root @ moment)
        misfit = ((f - A @ c) ** 2).sum() + ((lam[1:] + jitter) @ c[1:] ** 2).sum()
        return lam[1:], root, c, misfit / max(N - 1, 1) + 1e-24

    def deviance(decay: Array) -> tuple[float, Array]:
        """-2 log of the likelihood with the coefficients integrated out, and its gradient."""
        lam, root, c, noise = solve(decay)
        value = (N - 1) * math.log(noise) - 2 * np.log(root.diagonal()).sum() - np.log(lam).sum()
        slope = lam * ((c**2).sum(1) / noise + (root**2).sum(0))[1:] - 1
        return value + decay @ prior @ decay, slope @ T[1:] + 2 * prior @ decay

    bounds = [(-50, 32), *[(0.5, 30)] * d, (0, 30), (0, 30)]
    decay = optimize.fmin_l_bfgs_b(deviance, decay, bounds=bounds, pgtol=1, factr=1e11)[0]
    _, root, c, noise = solve(decay)
    slack = np.maximum(1 - ((A @ root.T) ** 2).sum(1), 1e-12)
    squares = ((f - A @ c) ** 2).sum(1) / slack**2  # eq. 12 holds for ridge regression too
    return Expansion(basis, c, root, noise, decay, squares, slack, (f.min(0), f.max(0)))


def levels(x: Array) -> Indices:
    """Each coordinate's rank among its column's distinct values. Those of a grid may be a little unsteady."""
    order = np.argsort(x, axis=0)
    gaps = np.diff(np.take_along_axis(x, order, 0), axis=0)
    distinct, ranks = gaps > np.minimum(1e-3 * gaps.max(0, initial=0), 1e-4) + 1e-12, np.zeros_like(order)
    np.put_along_axis(ranks, order[1:], distinct.cumsum(0), 0)
    return ranks


def expand(x: Array, f: Array, degree: int, max_terms: int, like: Expansion | None) -> Expansion:
    """Fit, choose up to twice as many terms by the decay found, and repeat while that pays. Start from `like`."""
    N, d = x.shape
    degrees = np.minimum(degree, levels(x).max(0))  # a grid with four levels fixes a cubic at most
    most = min(max_terms, 3 * N) if np.ptp(f, axis=0).max() > 1e-12 else 1
    decay = like.decay if like else np.r_[-8, np.full(d, 2), 0, 0]
    k = likeliest_terms(decay, degrees, min(10 * d + 10, most))
    if like and most > 1:  # keep its terms: the decay of an exact fit does not tell which they were
        k = np.unique(np.vstack([k, like.basis.k[(like.basis.k <= degrees).all(1)]]), axis=0)
    best = ridge(Basis.around(x, k), x, f, decay)
    while best.squares.mean() > 1e-18:
        k = likeliest_terms(best.decay, degrees, min(2 * len(best.coefficients), most))
        new = spatial.distance.cdist(k, best.basis.k).min(1) > 0
        if not (traits(k[new]) @ best.decay < math.log(N / 10)).any():  # the penalty would silence every new term
            break
        fit = ridge(best.basis._replace(k=k), x, f, best.decay)
        if fit.squares.mean() > 0.95 * best.squares.mean():
            return min(best, fit, key=lambda each: each.squares.mean())
        best = fit
    return best
