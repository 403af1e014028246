"""A first phase for a front, from the runs alone.

Levenberg-Marquardt finds a front only from a phase that already runs roughly along it. So three guesses are made, each
is fitted under a small profile, and the best is kept. All start wide, to feel runs that are far from them.
"""

import numpy as np
from scipy import linalg

from meacd import Array, Indices, multi_indices
from uq_surrogates.models.piecewise.borders import quadric_terms
from uq_surrogates.models.piecewise.expansion import SMALL, Basis, dot, expand, inner, most_degrees, solve
from uq_surrogates.models.piecewise.fronts import LINEAR_SCALE, PHASE_TERMS, Phase, slide
from uq_surrogates.models.piecewise.partition import some_rows

SPREAD = 2  # the standard deviation of a first phase over the runs
GUESS_PLANES = 5  # the small profile has a plane for each of so many powers of s, and a trend of as many terms
GUESS_PENALTY = 0.01  # on its constant, doubling with each degree
GUESS_RUNS = 150  # per input, on which the guesses are tried


def small_profile(trend: Basis) -> Basis:
    """The trend's terms, and a few in s."""
    in_x = [trend.k, *[multi_indices(1, len(trend.centre))] * GUESS_PLANES]
    in_s = np.repeat(np.arange(len(in_x)), [len(k) for k in in_x])
    return Basis(np.r_[trend.centre, 0], np.r_[trend.radius, 1], np.c_[np.vstack(in_x), in_s])


def least_squares(B: Array, values: Array) -> Array:
    return solve(inner(B, B) + SMALL * len(B) * np.eye(B.shape[1]), inner(B, values))


def surface_between(B: Array, pairs: Indices, weights: Array) -> Array:
    """The values (n, 1) of the polynomial that is nearest to 0 within the weightiest pairs (2, p) of the n runs.

    Its size is fixed by its change across those pairs, as in G. Taubin's fit of implicit curves (1991).
    """
    top = np.argsort(weights, kind="stable")[-len(B) :]
    weights = weights[top, None] / weights[top].sum()
    first, second = B[pairs[:, top], 1:]
    middle = (first + second) / 2
    mean = (weights * middle).sum(0)  # the constant term takes this out
    size = inner(weights * (middle - mean), middle - mean)
    change = inner(weights * (first - second), first - second)
    coefficients = linalg.eigh(change, size + SMALL * np.eye(len(size)))[1][:, -1:]
    return dot(B[:, 1:] - mean, coefficients)


def first_phase(x: Array, f: Array, degree: int, pairs: Indices) -> Phase:
    """The best guess for the runs x (n, d) and f (n, 1), with neighbours `pairs` (2, p) and a most degree in x."""
    n, d = x.shape
    rows = some_rows(n, GUESS_RUNS * (d + 1))
    trend = expand(x[rows], f[rows], degree, min(GUESS_PLANES * (d + 1), n // 4))
    k = quadric_terms(trend.active)
    basis = Basis.around(x, k[(k <= most_degrees(x)).all(1)][:PHASE_TERMS])
    quadric = basis(x)
    plane = quadric[:, basis.k.sum(1) <= 1]
    first, second = (f - dot(plane, least_squares(plane, f)))[pairs, 0]
    steps = (first - second) ** 2 + SMALL**3
    smoothed = dot(quadric, least_squares(quadric, f))
    guesses = [
        surface_between(plane, pairs, steps),  # through the steepest steps
        surface_between(quadric, pairs, steps),
        smoothed - np.average(smoothed[pairs, 0].mean(0), weights=steps),  # the contour on which those lie
    ]
    profile = small_profile(trend.basis)
    penalty = GUESS_PENALTY * 2.0 ** profile.k.sum(1)
    trials = []
    for values in guesses:
        w = least_squares(quadric, SPREAD * values / (values.std() + SMALL))[:, 0]
        scale = max(np.abs(w).max(), 1) * np.where(basis.k.sum(1) > 1, 1, LINEAR_SCALE)
        trials.append(slide(x[rows], f[rows], profile, penalty, Phase(basis, w, scale)))
    return min(trials, key=lambda trial: trial[1])[0]
