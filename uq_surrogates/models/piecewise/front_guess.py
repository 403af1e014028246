"""A first level for a front, from the runs alone.

Gauss-Newton finds a front only from a level that already runs roughly along it. So several guesses are made, each is
given a few steps under a small profile, and the best is kept. All start wide, to feel runs that are far from them.
"""

import math
from collections.abc import Iterator

import numpy as np
from scipy import linalg

from meacd import Array, Indices, multi_indices
from uq_surrogates.models.piecewise.expansion import Basis, Expansion, dot, expand, levels
from uq_surrogates.models.piecewise.fronts import Design, Level, inner, slide, solve

LEVEL_TERMS = 70  # at most: a cubic in 5 inputs, or a quadric in 10
SPREAD = 2  # the standard deviation of a first level over the runs
SCALE = 2  # the prior standard deviation of its linear terms, over its largest coefficient ...
FALL = 0.5  # ... and the fall of that with each further degree
TREND_TERMS = 5  # per input: the small profile's terms without s
PROFILE_DEGREE = 6  # its degree in s ...
TILTED = 2  # ... and the degree up to which its terms in s vary with x, as a ridge's height may
PENALTY = 0.01  # on its constant, doubling with each degree
RUNS = 150  # per input, on which the guesses are tried
STEPS = 20
RIDGE = 1e-9  # keeps the small problems here positive definite


def sample(n: int, size: int) -> Indices:
    """At most `size` of n rows, in order, and always the same."""
    return np.sort(np.random.default_rng(0).permutation(n)[:size])


def level_terms(trend: Expansion, degree: int, most: Indices) -> Basis:
    """Terms up to a total degree, the constant first: the linear ones, and others in the inputs that matter most."""
    d = trend.basis.k.shape[1]
    importance = (trend.coefficients**2).sum(1) @ (trend.basis.k > 0)
    count = max(n for n in range(1, d + 1) if math.comb(n + degree, n) <= LEVEL_TERMS)
    inputs = np.eye(d, dtype=np.intp)[np.argsort(-importance, kind="stable")[:count]]
    k = np.vstack([multi_indices(1, d), multi_indices(degree, count) @ inputs])
    return trend.basis._replace(k=np.unique(k[(k <= most).all(1)], axis=0))


def small_profile(trend: Basis) -> Basis:
    """The trend's terms, and a few in s."""
    linear = multi_indices(1, trend.k.shape[1])
    in_x = [trend.k, *[linear] * TILTED, *[linear[:1]] * (PROFILE_DEGREE - TILTED)]
    in_s = np.repeat(np.arange(len(in_x)), [len(k) for k in in_x])
    return Basis(np.r_[trend.centre, 0], np.r_[trend.radius, 1], np.c_[np.vstack(in_x), in_s])


def least_squares(B: Array, values: Array) -> Array:
    return solve(inner(B, B) + RIDGE * len(B) * np.eye(B.shape[1]), inner(B, values))


def surface_between(B: Array, pairs: Indices, weights: Array) -> Array:
    """The values (n, 1) of the polynomial that is nearest to 0 within the weightiest pairs (2, p) of the n runs.

    Its size is fixed by its change across those pairs, as in G. Taubin's fit of implicit curves (1991).
    """
    top = np.argsort(weights, kind="stable")[-len(B) :]
    weights = weights[top, None] + RIDGE**3
    weights /= weights.sum()
    first, second = B[pairs[:, top], 1:]
    middle = (first + second) / 2
    mean = (weights * middle).sum(0)  # the constant term takes this out
    size = inner(weights * (middle - mean), middle - mean)
    change = inner(weights * (first - second), first - second)
    coefficients = linalg.eigh(change, size + RIDGE * np.eye(len(size)))[1][:, -1:]
    return dot(B[:, 1:] - mean, coefficients)


def shapes(B: dict[int, Array], f: Array, pairs: Indices) -> Iterator[tuple[int, Array]]:
    """Guesses at φ, each with its degree, from the design matrices B of degrees 1 to 3 and pairs of neighbours."""
    first, second = (f - dot(B[1], least_squares(B[1], f)))[pairs]
    steps = (first - second) ** 2
    for degree in 1, 2, 3:  # through the steepest steps
        yield degree, surface_between(B[degree], pairs, steps.sum(1))
    yield 3, surface_between(B[3], pairs, (first**2).sum(1) * (second**2).sum(1))  # along the crest of a ridge
    steepest = np.argmax((steps**2).sum(0))
    for degree in 1, 3:  # the contour of a smoothed output on which those steps lie: the best guess in many inputs
        smooth = dot(B[degree], least_squares(B[degree], f[:, [steepest]]))
        contour = np.average(smooth[pairs, 0].mean(0), weights=steps[:, steepest] ** 2 + RIDGE**3)
        yield degree, smooth - contour


def first_level(x: Array, f: Array, degree: int, pairs: Indices) -> Level:
    """The best guess for the runs x (n, d) and f (n, q), with neighbours `pairs` (2, p) and a most degree in x."""
    n, d = x.shape
    rows = sample(n, RUNS * (d + 1))
    trend = expand(x[rows], f[rows], degree, min(TREND_TERMS * (d + 1), n // 4))
    profile = small_profile(trend.basis)
    penalty = PENALTY * 2.0 ** profile.k.sum(1)
    most = levels(x).max(0)
    bases = {order: level_terms(trend, order, most) for order in (1, 2, 3)}
    B = {order: basis(x) for order, basis in bases.items()}
    trials = []
    for order, values in shapes(B, f, pairs):
        order = max(order, 2)  # even a plane must be free to bend
        basis = bases[order]
        w = least_squares(B[order], SPREAD * values / (values.std() + RIDGE))[:, 0]
        scale = SCALE * max(np.abs(w).max(), 1) * FALL ** np.maximum(basis.k.sum(1) - 1, 0)
        level = Level(basis, w, scale, most)
        fit = slide(Design(x[rows], profile, basis), f[rows], level, penalty, STEPS)
        trials.append((fit.noise, level._replace(w=fit.w)))
    return min(trials, key=lambda trial: trial[0])[1]
