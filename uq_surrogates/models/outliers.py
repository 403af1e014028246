"""Runs that stand alone, far from what all the others say: a solver that diverged, or -9999 for a failure.

Least squares would bend every polynomial towards them, and they would set the scale of y, so they are taken out
before anything else. Runs that are odd together, in one region, are an element or a peak, and stay.
"""

import math

import numpy as np
from scipy import special
from scipy.spatial import KDTree

from meacd import Array, Indices, Mask
from uq_surrogates.core.tables import by_chunks, varies
from uq_surrogates.models.piecewise.borders import fit_border
from uq_surrogates.models.piecewise.expansion import expand
from uq_surrogates.models.piecewise.outputs import FEW, leading_components, standardise

TERMS = 60  # of the polynomial that runs are held against
DEGREE = 10  # and its most degree in each input
NEIGHBOURS = 6
SUSPECT = 4  # times the median miss, overall and among its neighbours, for a run to be tried
GUILTY = 8  # times the miss that is to be expected there, for it to be an outlier
LEAST_MISS = 1e-3  # of the standard deviation of y: a smaller one does no harm
MAX_SHARE = 0.2  # of the runs
MIN_RUNS = 8  # that must be left, to judge the others by
ROUNDS = 5  # a large outlier hides the smaller ones until it is gone
MIN_REGION = 3  # runs: fewer cannot show that they lie together


def nearest(x: Array, rows: Indices, among: Mask) -> Indices:
    """The runs of `among` that lie nearest to each of some rows, which may be among them."""
    return np.flatnonzero(among)[KDTree(x[among]).query(x[rows], NEIGHBOURS + 1)[1]]


def lone_misses(x: Array, Y: Array, most: int) -> Indices:
    """At most so many rows that a polynomial misses by far more than their neighbours, if fitted without them."""
    N, d = x.shape
    f = leading_components(standardise(Y)[0], FEW)
    model = expand(x, f, DEGREE, TERMS + d)
    misses = np.sqrt(model.squares * model.slack)  # in units that are alike for every run
    suspects = np.argsort(-misses, kind="stable")[:most]
    suspects = suspects[misses[suspects] > max(SUSPECT * np.median(misses), LEAST_MISS)]
    around = np.median(misses[nearest(x, suspects, np.ones(N, bool))], axis=1)
    suspects = suspects[misses[suspects] > SUSPECT * around]
    if not len(suspects):
        return suspects

    others = ~np.isin(np.arange(N), suspects)
    model = expand(x[others], f[others], DEGREE, TERMS + d, model)
    squares = np.zeros(N)
    squares[others] = model.squares
    variance = by_chunks(lambda points: model.posterior(points)[1], x[suspects])
    expected = np.maximum(squares[nearest(x, suspects, others)].mean(1), variance + model.noise)
    missed = ((by_chunks(model.__call__, x[suspects]) - f[suspects]) ** 2).sum(1)
    return suspects[missed > GUILTY**2 * expected]


def lie_together(x: Array, rows: Indices) -> bool:
    """Whether a border around these runs is likelier than that they fell at random."""
    if len(rows) < MIN_REGION:
        return False
    at_random = special.betaln(len(rows) + 1, len(x) - len(rows) + 1)
    return fit_border(x, np.isin(np.arange(len(x)), rows)).evidence > at_random


def find_outliers(X: Array, Y: Array, least_kept: int) -> Mask:
    """Which of the runs, X (N, d) and Y (N, m), are outliers."""
    x = (X - X.min(0))[:, varies(X)] / np.ptp(X, axis=0)[varies(X)]
    outliers = np.zeros(len(x), bool)
    least_kept = max(least_kept, MIN_RUNS, math.ceil((1 - MAX_SHARE) * len(x)))
    for _ in range(ROUNDS):
        kept = np.flatnonzero(~outliers)
        if len(kept) <= least_kept:
            break
        lone = lone_misses(x[kept], Y[kept], len(kept) - least_kept)
        if not len(lone) or lie_together(x[kept], lone):
            break
        outliers[kept[lone]] = True
    # Runs that depart from a constant are all that the output does, as in a random pass or fail.
    return outliers & (outliers.sum() < MIN_REGION or varies(Y[~outliers]).any())
