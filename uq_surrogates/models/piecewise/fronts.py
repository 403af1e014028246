"""A steep but continuous front, as a polynomial with one more input.

    f(x) = g(x, s),    s = (2 / π) arctan φ(x)

The *phase* φ is a polynomial that is 0 in the middle of the front and ±1 at its flanks, so it holds the front's place
and width. The *profile* g is an ordinary expansion in d + 1 inputs. It may be any shape in s: a lopsided step, a ridge
or a rounded kink. The arctangent has slow tails, so that tails which fall as a power are smooth in s too.

For a given phase the profile is linear least squares, which leaves Levenberg-Marquardt only the phase's few
coefficients (variable projection, with Kaufman's Jacobian). Of several outputs, the first principal component places
the front. All the linear algebra is SciPy's, as in `expansion`.
"""

import functools
import math
from typing import NamedTuple, Self

import numpy as np
from scipy import optimize, special

from meacd import Array, Indices, Mask
from uq_surrogates.models.piecewise.expansion import (
    JITTER,
    LEAST_NOISE,
    Basis,
    Expansion,
    dot,
    expand,
    inner,
    inverse_root,
    leverage,
    solve,
)
from uq_surrogates.models.piecewise.outputs import leading_components

PROFILE_DEGREE = 24  # in s: a step with exponential tails needs about this many
PHASE_TERMS = 70  # at most: a cubic in 5 inputs, or a quadric in 10
SIGNIFICANT = 3  # standard deviations from zero, for a term of the phase to stay and to bring in others
# The runs fix only the slope of a thin front's φ. Unless the prior leaves that to the linear terms, φ bends back, and
# makes a second front in a corner.
LINEAR_SCALE = 5  # their prior standard deviation, over the largest coefficient
OWN_SCALE = 1.5  # that of another term, over its size in the last fit
NEW_SCALE = 0.15  # that of a new term, over the size of the term one degree below
SLIDE = {"ftol": 0.002, "maxfev": 30, "factor": 0.1}  # MINPACK's least gain, most trials, and longest first step
INSIDE = 0.02  # of a front's height: a run whose value is this far from both sides lies inside


def squash(phi: Array) -> Array:
    """The profile's extra input s, from -1 to 1."""
    return np.arctan(phi) * (2 / np.pi)


class Phase(NamedTuple):
    """The polynomial φ, of P terms."""

    basis: Basis
    w: Array  # (P,): the coefficients
    scale: Array  # (P,): their prior standard deviations

    def __call__(self, x: Array) -> Array:
        return np.einsum("ij,j->i", self.basis(x), self.w)  # no BLAS: predictions use NumPy's, and fits SciPy's

    def extend(self, x: Array) -> Array:
        """The profile's inputs (x, s), shape (n, d + 1)."""
        return np.column_stack([x, squash(self(x))])


class Design:
    """The terms of a profile at n fixed points, ready for any values of φ."""

    def __init__(self, x: Array, profile: Basis) -> None:
        self.in_x = Basis(profile.centre[:-1], profile.radius[:-1], profile.k[:, :-1])(x)
        self.centre = profile.centre[-1]
        self.radius = profile.radius[-1]
        self.in_s = profile.k[:, -1]  # each term's degree in s

    def __call__(self, phi: Array) -> tuple[Array, Array]:
        """The design matrix (n, M), and its derivative in φ."""
        u = (squash(phi) - self.centre) / self.radius
        values, slopes = special.legendre_p_all(self.in_s.max(), u, diff_n=1)
        slopes *= (2 / np.pi) / (1 + phi**2) / self.radius
        return self.in_x * values[self.in_s].T, self.in_x * slopes[self.in_s].T


def slide(x: Array, f: Array, profile: Basis, penalty: Array, phase: Phase) -> tuple[Phase, float]:
    """The likeliest phase near the given one for f (n, 1), and the noise that the profile then leaves."""
    design = Design(x, profile)
    B = phase.basis(x)
    penalty = penalty[:, None] + JITTER * len(x)

    @functools.lru_cache(1)
    def project(*w: float) -> tuple[Array, Array, Array, Array, float]:
        A, slopes = design(dot(B, np.c_[list(w)])[:, 0])
        gram = inner(A, A) + np.diagflat(penalty)
        c = solve(gram, inner(A, f))
        misfit = np.vstack([dot(A, c) - f, np.sqrt(penalty) * c])
        return A, gram, dot(slopes, c), misfit, math.sqrt((misfit**2).sum() / len(x) + LEAST_NOISE)

    def residuals(w: Array) -> Array:
        *_, misfit, sigma = project(*w)
        return np.append(misfit, sigma * w / phase.scale)

    def jacobian(w: Array) -> Array:
        """What is left of a move of the phase when the profile has undone what it can."""
        A, gram, slope, _, sigma = project(*w)
        undone = solve(gram, inner(A, slope * B))
        return np.vstack([slope * B - dot(A, undone), -np.sqrt(penalty) * undone, np.diag(sigma / phase.scale)])

    w = optimize.leastsq(residuals, phase.w, Dfun=jacobian, full_output=True, **SLIDE)[0]
    return phase._replace(w=w), project(*w)[-1] ** 2


class Front(NamedTuple):
    """A phase and a profile, fitted to n runs. It stands wherever an `Expansion` does.

    For its errors it is taken as linear in all M + P coefficients, whose covariance is noise * root.T @ root.
    """

    phase: Phase
    profile: Expansion
    c: Array  # (M, 1): the profile of the first principal component ...
    sigma: float  # ... and the standard deviation of its noise
    root: Array = np.empty(0)
    slack: Array = np.empty(0)  # (n,): one minus each run's leverage
    squares: Array = np.empty(0)  # (n,): each run's squared residual when it is left out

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
        return self.profile(self.phase.extend(x))

    def tangents(self, x: Array) -> tuple[Array, Array]:
        """The derivatives in the coefficients of the profile, (n, M), and in those of the phase, (n, P)."""
        A, slopes = Design(x, self.profile.basis)(self.phase(x))
        return A, dot(slopes, self.c) * self.phase.basis(x)

    def posterior(self, x: Array) -> tuple[Array, Array]:
        """The mean (n, m), and its variance summed over the outputs (n,), with the doubt about the phase."""
        A, J = self.tangents(x)
        return dot(A, self.profile.coefficients), self.noise * leverage(np.hstack([A, J]), self.root)

    def placed_by(self, A: Array, J: Array) -> Self:
        """The same front, with the covariance that runs with these tangents leave."""
        Z = np.hstack([A, J])
        prior = np.r_[self.profile.penalty + JITTER * len(Z), (self.sigma / self.phase.scale) ** 2]
        return self._replace(root=inverse_root(inner(Z, Z) + np.diag(prior + JITTER * (Z**2).sum(0))))

    def unfinished(self, x: Array) -> Array:
        """How far, (n,), the output would go on rising past the last run's phase if it did not flatten as s does."""
        box = self.profile.basis
        ends = np.tan(np.pi / 2 * (box.centre[-1] + box.radius[-1] * np.array([-1, 1])).clip(-1, 1))
        phi = self.phase(x)
        last = np.clip(phi, *ends)
        slopes = dot(Design(x, box)(last)[1], self.profile.coefficients)
        return np.abs(phi - last) * np.linalg.norm(slopes, axis=1)

    def inside(self, x: Array) -> Mask:
        """Which runs lie inside the front: those whose values are unlike what either of its sides would give."""
        design = Design(x, self.profile.basis)
        phi = self.phase(x)
        A = design(phi)[0]
        gaps = [dot(A - design(np.full(len(x), side))[0], self.c)[:, 0] for side in (phi.min(), phi.max())]
        height = np.ptp(dot(A * (design.in_s > 0), self.c))
        return np.abs(gaps).min(0) > INSIDE * height

    def grown(self, most: Indices, least: float = SIGNIFICANT) -> Phase:
        """A phase of the linear terms, those at least so many standard deviations from 0, and those one degree above.

        Each term's prior is set by its own size, or its parents'. `most` is the highest degree in each input.
        """
        basis, w, _ = self.phase
        d = len(most)
        variance = self.sigma**2 * (self.root[:, -len(w) :] ** 2).sum(0)
        size = np.sqrt(w**2 + variance)
        linear = basis.k.sum(1) <= 1
        parents = w**2 >= least**2 * variance
        kept = linear | parents
        children = (basis.k[parents, None] + np.eye(d, dtype=np.intp)).reshape(-1, d)
        terms, which = np.unique(np.vstack([basis.k[kept], children]), axis=0, return_inverse=True)
        which = which.ravel()

        own_scale = np.where(linear, LINEAR_SCALE * size.max(), OWN_SCALE * size)
        scale = np.zeros(len(terms))
        np.maximum.at(scale, which, np.r_[own_scale[kept], np.repeat(NEW_SCALE * size[parents], d)])
        start = np.zeros(len(terms))
        start[which[: kept.sum()]] = w[kept]
        order = np.lexsort([-scale, start == 0])
        chosen = order[(terms[order] <= most).all(1)][:PHASE_TERMS]
        return Phase(basis._replace(k=terms[chosen]), start[chosen], scale[chosen])

    def with_full_doubt(self, x: Array, most: Indices) -> Self:
        """The same front through its runs x, with the doubt about its phase that the fit itself hides.

        The phase may lack terms, so those of the next degree count as unknown. And only the runs inside place it:
        the others seem to, but only through ripples in the profile's tails.
        """
        front = self._replace(phase=self.grown(most, least=0))
        A, J = front.tangents(x)
        return front.placed_by(A, J * self.inside(x)[:, None])


Model = Expansion | Front  # of an element


def fit_front(x: Array, f: Array, phase: Phase, degree: int, max_terms: int, like: Expansion | None = None) -> Front:
    """Choose a profile for the runs x (n, d) and f (n, m) under a phase, then slide the phase under that profile."""
    degrees = np.r_[np.full(x.shape[1], degree), PROFILE_DEGREE]
    profile = expand(phase.extend(x), f, degrees, max_terms, like)
    leading = leading_components(f, 1)
    phase, noise = slide(x, leading, profile.basis, profile.penalty, phase)

    # The left-out residuals below hold only at the joint optimum, so the profile is not chosen again after the slide.
    A = profile.basis(phase.extend(x))
    penalty = profile.penalty + JITTER * len(x)
    gram = inner(A, A) + np.diag(penalty)
    c = solve(gram, inner(A, np.hstack([leading, f])))
    squares = ((f - dot(A, c[:, 1:])) ** 2).sum(1)
    misfit = squares.sum() + penalty @ (c[:, 1:] ** 2).sum(1)
    profile = profile._replace(coefficients=c[:, 1:], root=inverse_root(gram), noise=misfit / len(x) + LEAST_NOISE)
    front = Front(phase, profile, c[:, :1], math.sqrt(noise))
    tangents = front.tangents(x)
    front = front.placed_by(*tangents)
    slack = np.maximum(1 - leverage(np.hstack(tangents), front.root), JITTER)
    return front._replace(slack=slack, squares=squares / slack**2)
