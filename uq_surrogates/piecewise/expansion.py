"""An element's polynomial: Legendre terms under a ridge penalty that is learnt from the runs.

The paper picks one total degree by PRESS. Here each coefficient has a normal prior whose variance falls with the
term's degrees, and how fast it falls, the *decay*, is fitted by maximum likelihood. The decay then says which
terms to add.

Every large product and factorisation goes through SciPy's BLAS, which its optimiser uses too: a loop that also
woke NumPy's threads would be several times slower.
"""

import math
from typing import NamedTuple, Self

import numpy as np
from scipy import optimize, spatial
from scipy.linalg import blas, lapack

from meacd import Array, Indices, Mask, products

MIN_RADIUS = 0.01  # of a box, so that an input that barely varies in an element is not magnified
JITTER = 1e-13  # the least penalty per run, which keeps the normal equations positive definite
MAX_LOG_PENALTY = 60  # far beyond what silences a term, and far from overflow
EXACT = 1e-18  # a mean squared error that is only rounding
WORTHWHILE = 0.95  # more terms must cut the error to this share


class Basis(NamedTuple):
    """Products of Legendre polynomials on a box. Calling it at x (n, d) gives the design matrix (n, M)."""

    centre: Array
    radius: Array
    k: Indices  # (M, d): each term's degree in each input

    @classmethod
    def around(cls, x: Array, k: Indices) -> Self:
        """The terms k on the bounding box of x."""
        low = x.min(0)
        high = x.max(0)
        return cls((low + high) / 2, np.maximum((high - low) / 2, MIN_RADIUS), k)

    def only(self, terms: Mask | Indices) -> Self:
        return self._replace(k=self.k[terms])

    def __call__(self, x: Array) -> Array:
        P = np.ones((max(self.k.max() + 1, 2), *x.T.shape))
        P[1] = (x.T - self.centre[:, None]) / self.radius[:, None]
        for n in range(2, len(P)):  # Bonnet's recursion
            P[n] = (2 - 1 / n) * P[1] * P[n - 1] - (1 - 1 / n) * P[n - 2]
        return products(P, self.k)


class Expansion(NamedTuple):
    """A polynomial with normal coefficients, of covariance noise * root.T @ root, fitted to n runs of m outputs."""

    basis: Basis
    coefficients: Array  # (M, m)
    root: Array  # (M, M), lower triangular
    noise: float  # the variance that the terms leave unexplained, summed over the outputs
    decay: Array  # a weight for each of `traits`
    penalty: Array  # (M,): the λ of each term
    squares: Array  # (n,): each run's squared leave-one-out residual, summed over the outputs
    slack: Array  # (n,): one minus each run's leverage
    bounds: tuple[Array, Array]  # the least and the greatest value of each output

    @property
    def significant(self) -> Mask:
        """The constant, and the terms that are not lost in the error."""
        size = (self.coefficients**2).sum(1)
        standard_error = self.noise / len(self.squares)
        return (size > standard_error / 10 + 10 * EXACT) | ~self.basis.k.any(1)

    @property
    def degree(self) -> int:
        return int(self.basis.k[self.significant].max())

    def posterior(self, x: Array) -> tuple[Array, Array]:
        """The mean (n, m), and its variance summed over the outputs (n,), which grows fast away from the runs."""
        A = self.basis(x)
        return blas.dgemm(1, A, self.coefficients), self.noise * leverage(A, self.root)

    def __call__(self, x: Array) -> Array:
        """The mean (n, m). It leaves the box and the range of the runs only as far as it is sure to.

        There it is safe + step * step² / (step² + 4 variance), where `safe` is the value clipped to both.
        """
        terms = self.significant
        basis = self.basis.only(terms)
        c = self.coefficients[terms]
        f = basis(x) @ c
        boxed = np.clip(x, basis.centre - basis.radius, basis.centre + basis.radius)
        overshoot = (f - np.clip(f, *self.bounds)) ** 2
        rows = np.flatnonzero((boxed != x).any(1) | (overshoot > EXACT).any(1))
        safe = np.clip(basis(boxed[rows]) @ c, *self.bounds)
        step = f[rows] - safe
        size = np.clip((step**2).sum(1), EXACT**2, 1)  # capped, so that no huge step is trusted
        variance = self.noise * ((basis(x[rows]) @ self.root[:, terms].T) ** 2).sum(1)
        f[rows] = safe + step * (size / (size + 4 * variance))[:, None]
        return f


def leverage(A: Array, root: Array) -> Array:
    """The diagonal of A (root.T @ root) A.T."""
    Z = blas.dtrmm(1, root, A, side=1, lower=1, trans_a=1)
    return np.einsum("ij,ij->i", Z, Z)


def traits(k: Indices) -> Array:
    """What can make a term unlikely, (M, d + 3): being one, each degree, the total degree, and coupling inputs."""
    total = np.log(np.maximum(k.sum(1), 1))
    coupling = np.maximum((k > 0).sum(1) - 1, 0)
    return np.column_stack([np.ones(len(k)), k, total, coupling])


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
    N, d = x.shape
    A = basis(x)
    T = traits(basis.k)[1:]
    gram = blas.dsyrk(1, A, trans=1, lower=1)
    moment = blas.dgemm(1, A, f, trans_a=1)
    prior = 1e-3 * np.eye(d + 3) + np.diag([0, *[0.3] * d, 0.1, 0.1])  # of the decay: weak, and inputs are alike
    prior[1:-2, 1:-2] -= 0.3 / d

    def solve(decay: Array) -> tuple[Array, Array, Array, float]:
        penalty = np.zeros(len(gram))  # the constant is free
        penalty[1:] = np.exp(np.minimum(T @ decay, MAX_LOG_PENALTY))
        factor = lapack.dpotrf(gram + np.diag(penalty + JITTER * N), lower=1)[0]
        c = lapack.dpotrs(factor, moment, lower=1)[0]
        misfit = ((f - blas.dgemm(1, A, c)) ** 2).sum() + ((penalty[1:] + JITTER * N) @ c[1:] ** 2).sum()
        return penalty, lapack.dtrtri(factor, lower=1)[0], c, misfit / max(N - 1, 1) + 1e-24

    def deviance(decay: Array) -> tuple[float, Array]:
        """-2 log of the likelihood with the coefficients integrated out, and its gradient."""
        penalty, root, c, noise = solve(decay)
        value = (N - 1) * math.log(noise) - 2 * np.log(root.diagonal()).sum() - np.log(penalty[1:]).sum()
        slope = penalty * ((c**2).sum(1) / noise + (root**2).sum(0)) - 1
        return value + decay @ prior @ decay, slope[1:] @ T + 2 * prior @ decay

    bounds = [(-50, 32), *[(0.5, 30)] * d, (0, 30), (0, 30)]
    options = {"gtol": 1, "ftol": 2.2e-5}
    decay = optimize.minimize(deviance, decay, jac=True, method="L-BFGS-B", bounds=bounds, options=options).x
    penalty, root, c, noise = solve(decay)
    slack = np.maximum(1 - leverage(A, root), 1e-12)
    squares = ((f - blas.dgemm(1, A, c)) ** 2).sum(1) / slack**2  # eq. 12 holds for ridge regression too
    return Expansion(basis, c, root, noise, decay, penalty, squares, slack, (f.min(0), f.max(0)))


def levels(x: Array) -> Indices:
    """Each coordinate's rank among its column's distinct values. Those of a grid may be a little unsteady."""
    order = np.argsort(x, axis=0)
    gaps = np.diff(np.take_along_axis(x, order, 0), axis=0)
    distinct = gaps > np.minimum(1e-3 * gaps.max(0, initial=0), 1e-4) + 1e-12
    ranks = np.zeros_like(order)
    np.put_along_axis(ranks, order[1:], distinct.cumsum(0), 0)
    return ranks


def expand(x: Array, f: Array, degree: int | Indices, max_terms: int, like: Expansion | None = None) -> Expansion:
    """Fit f (n, m) at x (n, d), choose up to twice as many terms by the decay found, and repeat while that pays.

    `degree` is the most for every input, or for each. `like` is a fit to similar runs, to start from.
    """
    N, d = x.shape
    degrees = np.minimum(degree, levels(x).max(0))  # a grid with four levels fixes a cubic at most
    most = min(max_terms, 3 * N) if np.ptp(f, axis=0).max() > 1e-12 else 1
    decay = like.decay if like else np.r_[-8, np.full(d, 2), 0, 0]
    k = likeliest_terms(decay, degrees, min(10 * d + 10, most))
    if like and most > 1:  # keep its terms: the decay of an exact fit does not tell which they were
        k = np.unique(np.vstack([k, like.basis.k[(like.basis.k <= degrees).all(1)]]), axis=0)
    best = ridge(Basis.around(x, k), x, f, decay)
    while best.squares.mean() > EXACT:
        k = likeliest_terms(best.decay, degrees, min(2 * len(best.coefficients), most))
        new = spatial.distance.cdist(k, best.basis.k).min(1) > 0
        if not (traits(k[new]) @ best.decay < math.log(N / 10)).any():  # the penalty would silence every new term
            break
        fit = ridge(best.basis._replace(k=k), x, f, best.decay)
        if fit.squares.mean() > WORTHWHILE * best.squares.mean():
            return min(best, fit, key=lambda each: each.squares.mean())
        best = fit
    return best
