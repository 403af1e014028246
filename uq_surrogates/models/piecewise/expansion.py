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
from scipy import spatial
from scipy.linalg import blas, lapack

from meacd import Array, Indices, Mask, ols_press, products
from uq_surrogates.core.tables import ranks
from uq_surrogates.models.piecewise.decay import admit, first_decay, likeliest_decay, likeliest_terms, penalties

FEW_VALUES = 500  # coordinates, below which a loop over the terms costs more than multiplying by ones
MIN_RADIUS = 0.01  # of a box, so that an input that barely varies in an element is not magnified
JITTER = 1e-13  # the least penalty per run, which keeps the normal equations positive definite
SMALL = 1e-9  # likewise for the small problems of borders and first guesses, whose numbers are near 1
LEAST_NOISE = 1e-24  # keeps the logarithm of an exact fit's noise finite
EXACT_ERROR = 1e-18  # a mean squared error that is only rounding
ACTIVE = 10  # times the variance that one term explains by chance
FIRST_TERMS = 30  # of the first fit; in many inputs it has three for each, which tell those that matter
TERMS_PER_RUN = 3  # the penalty lets a polynomial have more terms than runs; beyond this they add nothing
PROMISE = 0.05  # new terms are tried if their prior variances sum to this share of the noise
SCREEN_DEGREE = 3  # in each input, of the terms that are matched against the residual
SCREEN_TERMS = 5  # the most that one screening adds
AUDIBLE = 0.04  # a penalty per run under which the runs, not the prior, set a coefficient
REWEIGHTINGS = 4  # rounds of MacKay's update of each term's own penalty ...
SHRINKAGE = 0.3  # ... under a Cauchy prior, whose squared scale is this share of the normal prior's variance
CLEAR_GAP = 1e6  # between the variances of a polynomial's true terms and those of rounding


def dot(A: Array, B: Array) -> Array:
    """A @ B, by SciPy's BLAS."""
    return blas.dgemm(1, A, B) if len(A) else np.empty((0, B.shape[1]))


def inner(A: Array, B: Array) -> Array:
    """A.T @ B."""
    return blas.dgemm(1, A, B, trans_a=1)


def solve(gram: Array, right: Array) -> Array:
    """Solve a positive definite system."""
    return lapack.dposv(gram, right, lower=1)[1]


def inverse_root(precision: Array) -> Array:
    """The lower triangular matrix for which root.T @ root is the inverse."""
    return lapack.dtrtri(lapack.dpotrf(precision, lower=1)[0], lower=1)[0]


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
        if x.size < FEW_VALUES:
            return P[self.k, np.arange(x.shape[1])].prod(1).T
        return products(P, self.k)


class Expansion(NamedTuple):
    """A polynomial with normal coefficients, of covariance noise * root.T @ root, fitted to n runs of m outputs."""

    basis: Basis
    coefficients: Array  # (M, m)
    root: Array  # (M, M), lower triangular
    noise: float  # the variance that the terms leave unexplained, summed over the outputs
    decay: Array  # see decay.py
    penalty: Array  # (M,): the λ of each term
    squares: Array  # (n,): each run's squared leave-one-out residual, summed over the outputs
    slack: Array  # (n,): one minus each run's leverage
    bounds: tuple[Array, Array]  # the least and the greatest value of each output

    @property
    def significant(self) -> Mask:
        """The constant, and the terms that are not lost in the error."""
        size = (self.coefficients**2).sum(1)
        standard_error = self.noise / len(self.squares)
        return (size > standard_error / 10 + 10 * EXACT_ERROR) | ~self.basis.k.any(1)

    @property
    def degree(self) -> int:
        return int(self.basis.k[self.significant].max())

    @property
    def variances(self) -> Array:
        """Each term's mean square over the box, (M,)."""
        return (self.coefficients**2).sum(1) / (2 * self.basis.k + 1).prod(1)

    @property
    def active(self) -> Mask:
        """The inputs whose terms explain more than chance would; all of them if none does."""
        active = self.variances @ (self.basis.k > 0) > ACTIVE * self.squares.mean() / len(self.squares) + EXACT_ERROR
        return active | ~active.any()

    def posterior(self, x: Array) -> tuple[Array, Array]:
        """The mean (n, m), and its variance summed over the outputs (n,), which grows fast away from the runs."""
        A = self.basis(x)
        return dot(A, self.coefficients), self.noise * leverage(A, self.root)

    def __call__(self, x: Array) -> Array:
        """The mean (n, m). It leaves the box and the range of the runs only as far as it is sure to.

        There it is safe + step * step² / (step² + 4 variance), where `safe` is the value clipped to both.
        """
        terms = self.significant
        basis = self.basis.only(terms)
        c = self.coefficients[terms]
        f = dot(basis(x), c)
        x = np.asfortranarray(x)  # what is done column by column is then several times faster
        boxed = np.clip(x, basis.centre - basis.radius, basis.centre + basis.radius)
        overshoot = (f - np.clip(f, *self.bounds)) ** 2
        rows = np.flatnonzero((boxed != x).any(1) | (overshoot > EXACT_ERROR).any(1))
        if not len(rows):
            return f
        safe = np.clip(dot(basis(boxed[rows]), c), *self.bounds)
        step = f[rows] - safe
        size = np.clip((step**2).sum(1), EXACT_ERROR**2, 1)  # capped, so that no huge step is trusted
        variance = self.noise * (dot(basis(x[rows]), self.root[:, terms].T) ** 2).sum(1)
        f[rows] = safe + step * (size / (size + 4 * variance))[:, None]
        return f


def leverage(A: Array, root: Array) -> Array:
    """The diagonal of A (root.T @ root) A.T."""
    Z = blas.dtrmm(1, root, A, side=1, lower=1, trans_a=1)
    return np.einsum("ij,ij->i", Z, Z)


def ridge(basis: Basis, x: Array, f: Array, decay: Array) -> Expansion:
    """Least squares with the penalty Σ λ_j c_j², under the decay that makes f likeliest. The constant is free."""
    N = len(x)
    A = basis(x)
    gram = blas.dsyrk(1, A, trans=1, lower=1)
    moment = inner(A, f)

    def fit(lam: Array) -> tuple[Array, Array, float]:
        penalty = np.append(0, lam + JITTER * N)
        factor = lapack.dpotrf(gram + np.diag(penalty), lower=1)[0]
        c = lapack.dpotrs(factor, moment, lower=1)[0]
        misfit = ((f - dot(A, c)) ** 2).sum() + penalty @ (c**2).sum(1)
        return lapack.dtrtri(factor, lower=1)[0], c, misfit / max(N - 1, 1) + LEAST_NOISE

    def deviance(lam: Array) -> tuple[float, Array]:
        """-2 log of the likelihood with the coefficients integrated out, and its gradient in log λ."""
        root, c, noise = fit(lam)
        value = (N - 1) * math.log(noise) - 2 * np.log(root.diagonal()).sum() - np.log(lam).sum()
        expected_square = (c**2).sum(1) / noise + np.einsum("ij,ij->j", root, root)
        return value, lam * expected_square[1:] - 1

    if len(basis.k) > 1:
        decay = likeliest_decay(deviance, basis.k[1:], decay)
    lam = penalties(basis.k[1:], decay)
    root, c, noise = fit(lam)
    slack = np.maximum(1 - leverage(A, root), JITTER)
    squares = ((f - dot(A, c)) ** 2).sum(1) / slack**2  # eq. 12 holds for ridge regression too
    return Expansion(basis, c, root, noise, decay, np.append(0, lam), squares, slack, (f.min(0), f.max(0)))


def missing_terms(fit: Expansion, x: Array, f: Array) -> Indices:
    """The few terms in one or two inputs that match the residual far better than chance allows.

    The decay cannot lead to them: a product of two inputs need not show in the effect of either.
    """
    d = x.shape[1]
    residual = f - dot(fit.basis(x), fit.coefficients)
    residual = residual[:, [np.argmax((residual**2).sum(0))]]
    factors = np.vstack([np.zeros(d, np.intp), *(n * np.eye(d, dtype=np.intp) for n in range(1, SCREEN_DEGREE + 1))])
    Z = fit.basis._replace(k=factors)(x)
    by_chance = inner(Z**2, Z**2) * (residual**2).mean() + LEAST_NOISE
    score = inner(Z * residual, Z) ** 2 / by_chance  # χ² of each product of two factors
    score = np.triu(score * (factors @ factors.T == 0), 1)
    a, b = np.unravel_index(np.argsort(-score, axis=None)[:SCREEN_TERMS], score.shape)
    clear = score[a, b] > 2 * math.log(score.size)  # the largest that is to be expected by chance
    return factors[a[clear]] + factors[b[clear]]


def most_degrees(x: Array) -> Indices:
    """The highest degree that the runs can show in each input: a grid with four levels fixes a cubic at most."""
    return ranks(x).max(0)


def is_among(k: Indices, others: Indices) -> Mask:
    return spatial.distance.cdist(k, others).min(1) == 0


def trimmed(fit: Expansion, x: Array, f: Array) -> Expansion | None:
    """The fit without its idle terms and its penalty, if f is exactly a polynomial: only then does it hold far away."""
    sizes = np.sort(np.append(fit.variances[1:], fit.noise)) + LEAST_NOISE
    gaps = sizes[1:] / sizes[:-1]
    if gaps.max(initial=0) < CLEAR_GAP or fit.noise > 1 / CLEAR_GAP:
        return None
    terms = (fit.variances > sizes[gaps.argmax()]) | ~fit.basis.k.any(1)
    basis = fit.basis.only(terms)
    c, press = ols_press(basis(x), f)
    if press > EXACT_ERROR:
        return None
    certain = np.zeros((len(c), len(c)))
    squares = np.full(len(x), press)
    return Expansion(basis, c, certain, LEAST_NOISE, fit.decay, fit.penalty[terms], squares, fit.slack, fit.bounds)


def sparser(fit: Expansion, x: Array, f: Array) -> Expansion:
    """The fit with its coefficients under a heavy-tailed prior, which shrinks the small ones more and the large less.

    Its errors stay those of the normal prior: with a penalty tuned for each term, left-out residuals would flatter.
    """
    A = fit.basis(x)
    gram = inner(A, A)
    moment = inner(A, f)
    penalty = fit.penalty
    for _ in range(REWEIGHTINGS):
        root = inverse_root(gram + np.diag(penalty + JITTER * len(x)))
        c = inner(root, dot(root, moment))
        freedom = 1 - penalty * (root**2).sum(0)
        penalty = fit.penalty * (1 + freedom) / (SHRINKAGE + fit.penalty * (c**2).sum(1) / fit.noise)
    return fit._replace(coefficients=c)


def expand(x: Array, f: Array, degree: int | Indices, max_terms: int, like: Expansion | None = None) -> Expansion:
    """Fit f (n, m) at x (n, d), choose up to twice as many terms by the decay found, and repeat while that pays.

    `degree` is the most for every input, or for each. `like` is a fit to similar runs, to start from.
    """
    N, d = x.shape
    degrees = np.minimum(degree, most_degrees(x))
    most = min(max_terms, TERMS_PER_RUN * N) if np.ptp(f, axis=0).max() ** 2 > LEAST_NOISE else 1
    decay = like.decay if like else first_decay(d)

    def terms(M: int, extra: Indices) -> Basis:
        k = likeliest_terms(decay, degrees, min(M, most))
        extra = extra[(extra <= degrees).all(1) & ~is_among(extra, k)]
        return Basis.around(x, np.vstack([k, extra]) if most > 1 else k)

    inherited = like.basis.k if like else np.empty((0, d), np.intp)  # an exact fit's decay does not tell its terms
    best = ridge(terms(max(FIRST_TERMS, SCREEN_DEGREE * d + 1), inherited), x, f, decay)
    while best.squares.mean() > EXACT_ERROR:
        missing = missing_terms(best, x, f)
        missing = missing[~is_among(missing, best.basis.k)]
        decay = admit(best.decay, missing, AUDIBLE * N) if len(missing) else best.decay
        basis = terms(2 * len(best.basis.k), missing)
        new = basis.k[~is_among(basis.k, best.basis.k)]
        if (1 / penalties(new, decay)).sum() < PROMISE:
            break
        fit = ridge(basis, x, f, decay)
        if fit.squares.mean() >= best.squares.mean():
            break
        best = fit
    return trimmed(best, x, f) or sparser(best, x, f)
