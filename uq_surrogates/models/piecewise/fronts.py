"""A steep but continuous front, as a polynomial with one more input.

    f(x) = g(x, s),    s = (2 / π) arctan φ(x)

The *level* φ is a polynomial that is 0 in the middle of the front and ±1 at its flanks, so it holds the front's place
and width. The *profile* g is an ordinary expansion in d + 1 inputs. It may be any shape in s: a lopsided step, a ridge
or a rounded kink. The arctangent has slow tails, so that tails which fall as a power are smooth in s too.

For a given level the profile is linear least squares, which leaves Gauss-Newton only the level's few coefficients
(variable projection, with Kaufman's Jacobian). All the linear algebra is SciPy's, as in `expansion`.
"""

import math
from typing import NamedTuple, Self

import numpy as np
from numpy.polynomial import legendre
from scipy.linalg import blas, lapack

from meacd import Array, Indices, Mask
from uq_surrogates.models.piecewise.expansion import JITTER, LEAST_NOISE, Basis, Expansion, dot, expand, leverage
from uq_surrogates.models.piecewise.outputs import leading_components

PROFILE_DEGREE = 24  # in s: a step with exponential tails needs about this many
COMPONENTS = 6  # of many outputs, the principal components that place the front
LEVEL_TERMS = 100  # at most
SIGNIFICANT = 3  # standard deviations from zero, for a term of the level to stay and to bring in others
OWN_SCALE = 1.5  # a term's prior standard deviation, over its size in the last fit
NEW_SCALE = 0.15  # that of a new term, over the size of the term one degree below
FIRST_DAMPING = 1e-3  # Marquardt's
STEPS = 12  # at most, under one profile
RETRIES = 6  # of a step, each with ten times the damping
MIN_GAIN = 0.02  # the steps end with one that cuts the misfit by less than this share
INSIDE = 0.02  # a run is inside a front where the profile has this share of its greatest steepness ...
SWEEP = 200  # ... which is sought at this many values of s
MIN_SLACK = 1e-6  # one minus a leverage, below which it is rounding


def inner(A: Array, B: Array) -> Array:
    """A.T @ B."""
    return blas.dgemm(1, A, B, trans_a=1)


def solve(gram: Array, right: Array) -> Array:
    """Solve a positive definite system, given its lower triangle."""
    return lapack.dposv(gram, right, lower=1)[1]


def inverse_root(precision: Array) -> Array:
    """The lower triangular matrix for which root.T @ root is the inverse."""
    return lapack.dtrtri(lapack.dpotrf(precision, lower=1)[0], lower=1)[0]


def squash(phi: Array) -> Array:
    """The profile's extra input s, from -1 to 1."""
    return np.arctan(phi) * (2 / np.pi)


class Level(NamedTuple):
    """The polynomial φ, of P terms."""

    basis: Basis
    w: Array  # (P,): the coefficients
    scale: Array  # (P,): their prior standard deviations
    most: Indices  # (d,): the highest degree that the runs can show in each input

    def __call__(self, x: Array) -> Array:
        return np.einsum("ij,j->i", self.basis(x), self.w)  # no BLAS: predictions use NumPy's, and fits SciPy's

    def extend(self, x: Array) -> Array:
        """The profile's inputs (x, s), shape (n, d + 1)."""
        return np.c_[x, squash(self(x))]

    def grown(self, root: Array, least: float = SIGNIFICANT) -> Self:
        """The linear terms, those at least so many standard deviations from 0, and those one degree above these.

        The coefficients' covariance is root.T @ root. Each term's prior is set by its own size, or its parents'.
        """
        k = self.basis.k
        d = k.shape[1]
        variance = (root**2).sum(0)
        size = np.sqrt(self.w**2 + variance)
        linear = k.sum(1) <= 1
        parents = self.w**2 >= least**2 * variance
        kept = linear | parents
        children = (k[parents, None] + np.eye(d, dtype=np.intp)).reshape(-1, d)
        terms, which = np.unique(np.vstack([k[kept], children]), axis=0, return_inverse=True)
        which = which.ravel()

        own_scale = np.where(linear, size.max(), OWN_SCALE * size)
        scale = np.zeros(len(terms))
        np.maximum.at(scale, which, np.r_[own_scale[kept], np.repeat(NEW_SCALE * size[parents], d)])
        w = np.zeros(len(terms))
        w[which[: kept.sum()]] = self.w[kept]
        order = np.lexsort([-scale, w == 0])
        chosen = order[(terms[order] <= self.most).all(1)][:LEVEL_TERMS]
        return self._replace(basis=self.basis._replace(k=terms[chosen]), w=w[chosen], scale=scale[chosen])


class Design:
    """The terms of a profile and of a level at n fixed points, ready for any coefficients w of the level."""

    def __init__(self, x: Array, profile: Basis, level: Basis) -> None:
        self.profile = profile
        self.in_x = Basis(profile.centre[:-1], profile.radius[:-1], profile.k[:, :-1])(x)
        self.in_s = profile.k[:, -1]  # each term's degree in s
        self.degree = max(self.in_s.max(), 1)
        self.B = level(x)

    def phi(self, w: Array) -> Array:
        return dot(self.B, w[:, None])[:, 0]

    def legendre(self, phi: Array) -> Array:
        """The Legendre polynomials of s, (n, degree + 1)."""
        return legendre.legvander((squash(phi) - self.profile.centre[-1]) / self.profile.radius[-1], self.degree)

    def matrix(self, w: Array) -> Array:
        """The profile's design matrix A, (n, M)."""
        return self.in_x * self.legendre(self.phi(w))[:, self.in_s]

    def slopes(self, phi: Array, c: Array) -> Array:
        """The derivative in φ, (n, q), of the profile with the coefficients c (M, q)."""
        derivatives = dot(self.legendre(phi)[:, :-1], legendre.legder(np.eye(self.degree + 1)))
        chain = (2 / np.pi) / (1 + phi**2) / self.profile.radius[-1]
        return chain[:, None] * dot(self.in_x * derivatives[:, self.in_s], c)

    def jacobians(self, w: Array, c: Array) -> list[Array]:
        """For each column of c, the derivative of A @ c in w, (n, P)."""
        return [slope[:, None] * self.B for slope in self.slopes(self.phi(w), c).T]


class Projection:
    """The ridge fit of a profile to f (n, q), under a level with the coefficients w."""

    def __init__(self, design: Design, f: Array, penalty: Array, w: Array) -> None:
        self.penalty = penalty + JITTER * len(f)
        self.design = design
        self.w = w
        self.A = design.matrix(w)
        self.gram = blas.dsyrk(1, self.A, trans=1, lower=1) + np.diag(self.penalty)
        self.c = solve(self.gram, inner(self.A, f))
        self.residual = f - dot(self.A, self.c)
        misfit = (self.residual**2).sum() + (self.penalty[:, None] * self.c**2).sum()
        self.noise = misfit / len(f) + LEAST_NOISE

    def linearise(self, scale: Array, heard: Mask | None = None) -> tuple[Array, Array, list[Array]]:
        """The posterior precision of w (P, P), the slope of its log (P,), and how c falls as w rises, (M, P) each.

        With `heard`, only those runs tell anything about w.
        """
        J = self.design.jacobians(self.w, self.c)
        if heard is not None:
            J = [each * heard[:, None] for each in J]
        coupling = [solve(self.gram, inner(self.A, each)) for each in J]
        # What is left of a move of the level when the profile has undone what it can, and the penalty on undoing it
        left = np.vstack([each - dot(self.A, undone) for each, undone in zip(J, coupling, strict=True)])
        gram = inner(left, left) + sum(inner(undone, self.penalty[:, None] * undone) for undone in coupling)
        precision = (gram + np.diag(JITTER * gram.diagonal())) / self.noise + np.diag(scale**-2.0)
        pull = inner(np.vstack(J), self.residual.T.reshape(-1, 1))[:, 0]
        return precision, pull / self.noise - self.w / scale**2, coupling

    def cost(self, scale: Array) -> float:
        """-2 log of the posterior density of w, per run, with the likeliest noise."""
        return math.log(self.noise) + ((self.w / scale) ** 2).sum() / len(self.A)


def slide(design: Design, f: Array, level: Level, penalty: Array, steps: int) -> Projection:
    """The fit after some steps of Levenberg-Marquardt on the level's coefficients."""
    best = Projection(design, f, penalty, level.w)
    damping = FIRST_DAMPING
    for _ in range(steps):
        precision, slope, _ = best.linearise(level.scale)
        for _ in range(RETRIES):
            step = solve(precision + damping * np.diag(precision.diagonal()), slope)
            trial = Projection(design, f, penalty, best.w + step)
            gain = best.cost(level.scale) - trial.cost(level.scale)
            if gain > 0:
                best = trial
                damping /= 10
                break
            damping = max(10 * damping, FIRST_DAMPING**2)
        if gain < MIN_GAIN:
            break
    return best


class Front(NamedTuple):
    """A level and a profile, fitted to n runs. It stands wherever an `Expansion` does."""

    level: Level
    profile: Expansion
    c: Array  # (M, q): the profile's coefficients for the principal components
    coupling: list[Array]  # for each of these, (M, P): how they fall as the level's coefficients rise
    root: Array  # (P, P): the level's covariance is root.T @ root
    slack: Array  # (n,): one minus each run's leverage on the profile and the level together
    squares: Array  # (n,): each run's squared residual when it is left out of both

    @property
    def noise(self) -> float:
        return self.profile.noise

    @property
    def error(self) -> float:
        return self.squares.mean()

    @property
    def degree(self) -> int:
        """The profile's, in x."""
        return int(self.profile.basis.k[self.profile.significant, :-1].max())

    def __call__(self, x: Array) -> Array:
        return self.profile(self.level.extend(x))

    def posterior(self, x: Array) -> tuple[Array, Array]:
        """The mean (n, m), and its variance summed over the outputs (n,), with the doubt about the level."""
        mean, variance = self.profile.posterior(self.level.extend(x))
        return mean, variance + self.level_variance(x)

    def level_variance(self, x: Array) -> Array:
        """The variance of the mean that is due to the level, after the profile has made up for what it can."""
        design = Design(x, self.profile.basis, self.level.basis)
        A = design.matrix(self.level.w)
        pairs = zip(design.jacobians(self.level.w, self.c), self.coupling, strict=True)
        return np.sum([leverage(J - dot(A, coupling), self.root) for J, coupling in pairs], axis=0)

    def steepness(self, x: Array, phi: Array) -> Array:
        """The size of the profile's derivative in φ, (n,), at any pairs of x and φ."""
        slopes = Design(x, self.profile.basis, self.level.basis).slopes(phi, self.c)
        return np.linalg.norm(slopes, axis=1)

    def unfinished(self, x: Array) -> Array:
        """How far, (n,), the output would go on rising past the last run's level if it did not flatten as s does."""
        box = self.profile.basis
        ends = np.tan(np.pi / 2 * (box.centre[-1] + box.radius[-1] * np.array([-1, 1])).clip(-1, 1))
        phi = self.level(x)
        last = np.clip(phi, *ends)
        rise = np.abs(phi - last)
        past = np.flatnonzero(rise)
        if len(past):
            rise[past] *= self.steepness(x[past], last[past])
        return rise

    def inside(self, x: Array) -> Mask:
        """Which runs lie inside the front. Its steepest part may well lie between them."""
        phi = self.level(x)
        at_runs = self.steepness(x, phi)
        sweep = np.tan(np.linspace(math.atan(phi.min()), math.atan(phi.max()), SWEEP))
        peak = self.steepness(np.tile(x[at_runs.argmax()], (SWEEP, 1)), sweep).max()
        return at_runs > INSIDE * peak

    def hedged(self, x: Array, f: Array) -> Self:
        """The same front through its runs x and f, with the doubt about its level that the fit itself hides.

        The level may lack terms, so those of the next degree count as unknown. And only the runs inside place it:
        the others seem to, but only through ripples in the profile's tails.
        """
        level = self.level.grown(self.root, least=0)
        design = Design(x, self.profile.basis, level.basis)
        fit = Projection(design, leading_components(f, COMPONENTS), self.profile.penalty, level.w)
        precision, _, coupling = fit.linearise(level.scale, self.inside(x))
        return self._replace(level=level, coupling=coupling, root=inverse_root(precision))


Model = Expansion | Front  # of an element


def fit_front(x: Array, f: Array, level: Level, degree: int, max_terms: int, like: Expansion | None = None) -> Front:
    """Choose a profile for the runs x (n, d) and f (n, m) under a level, then slide the level under that profile."""
    degrees = np.r_[np.full(x.shape[1], degree), PROFILE_DEGREE]
    profile = expand(level.extend(x), f, degrees, max_terms, like)
    design = Design(x, profile.basis, level.basis)
    leading = slide(design, leading_components(f, COMPONENTS), level, profile.penalty, STEPS)
    level = level._replace(w=leading.w)
    precision, _, coupling = leading.linearise(level.scale)

    # The left-out residuals below hold only at the joint optimum, so the profile is not chosen again after the slide.
    fit = Projection(design, f, profile.penalty, level.w)
    profile = profile._replace(coefficients=fit.c, root=inverse_root(fit.gram), noise=fit.noise)
    front = Front(level, profile, leading.c, coupling, inverse_root(precision), np.empty(0), np.empty(0))
    slack = np.maximum(1 - leverage(fit.A, profile.root) - front.level_variance(x) / leading.noise, MIN_SLACK)
    return front._replace(slack=slack, squares=(fit.residual**2).sum(1) / slack**2)
