"""Where the runs lie, beside where the inputs' laws put their weight."""

import numpy as np
from scipy.spatial import KDTree

from uq_surrogates.core.inputs import Inputs, quasi_uniform
from uq_surrogates.core.tables import Array, Mask, varies

N_POINTS = 2048  # that stand for the laws
MAX_RUNS = 2000  # that stand for a larger table
MARGIN = 0.1  # of the runs' range along an axis, by which a point may lie beyond them
HOLE = 2.5  # a point this many times farther from the runs than is usual lies in a hole
UNCOVERED = 0.1  # the share of the laws that may lie off the runs, beyond what so few runs always leave
LUCK = 4  # n random runs can leave a share of this / n more than an even design does
LONG_GAP = 2  # times the mean gap between an input's values: a longer one marks a tail, and counts as only this long
FEW_LEFT = 0.2  # if the runs cover less of their box, they lie near a curve or a surface
NEIGHBOURS = 4  # over which the density of the runs is measured


def off_the_runs(X: Array, points: Array, usual: Array) -> Mask:
    """The points that lie beyond the runs X, along an input or a principal axis, or in a hole between them.

    `usual` is a design of as many runs that has no hole.
    """
    columns = varies(X)
    centre = X.mean(axis=0)
    units = np.ptp(X, axis=0)[columns]
    x, points, usual = ((table - centre)[:, columns] / units for table in (X, points, usual))
    axes = np.hstack([np.eye(len(units)), np.linalg.eigh(x.T @ x)[1]])
    low = (x @ axes).min(axis=0)
    high = (x @ axes).max(axis=0)
    margin = (MARGIN + 2 / len(x)) * (high - low)  # n runs leave a share 2 / n outside their range
    beyond = ((points @ axes < low - margin) | (points @ axes > high + margin)).any(axis=1)

    runs = KDTree(x)
    spacing = np.quantile(runs.query(x, 2)[0][:, 1], 0.9)
    usual_distance = np.quantile(KDTree(usual).query(points)[0], 0.99)
    return beyond | (runs.query(points)[0] > HOLE * max(spacing, usual_distance))


def thinned(X: Array, rng: np.random.Generator) -> Array:
    return X if len(X) <= MAX_RUNS else X[rng.choice(len(X), MAX_RUNS, replace=False)]


def uncovered_share(X: Array, inputs: Inputs, seed: int) -> float:
    """The share of the laws that lies off the runs X; 0 if runs drawn from the laws would leave about as much."""
    rng = np.random.default_rng(seed)
    X = thinned(X, rng)
    points = inputs.draw(N_POINTS, rng)
    usual = inputs.draw(len(X), rng)
    share = off_the_runs(X, points, usual).mean()
    if share <= UNCOVERED:
        return 0.0
    by_chance = 2 * off_the_runs(usual, points, usual).mean() + LUCK / len(X)
    return float(share) if share > min(UNCOVERED + by_chance, 1 - UNCOVERED) else 0.0


def new_points(X: Array, inputs: Inputs | None, seed: int, n: int = N_POINTS) -> Array:
    """At most n points over which to average a model's error, for `error_`. X holds the distinct runs.

    They follow the laws. Without laws they spread evenly over the region of the runs, however the runs crowd within
    it, and thin out where the runs do at its edge.
    """
    rng = np.random.default_rng(seed)
    if inputs is not None:
        return inputs.draw(n, rng)
    X = thinned(X, rng)
    U = np.vstack([quasi_uniform(size, X.shape[1], rng) for size in (n, len(X))])
    points, usual = np.split(np.column_stack(list(map(spread_over, X.T, U.T))), [n])
    points = points[~off_the_runs(X, points, usual)]
    if len(points) >= FEW_LEFT * n:
        return points
    x = X[:, varies(X)] / np.ptp(X, axis=0)[varies(X)]
    near = KDTree(x).query(x, min(NEIGHBOURS + 1, len(x)))[1][:, 1:]
    return ((X[:, None] + X[near]) / 2).reshape(-1, X.shape[1])[rng.integers(near.size, size=n)]


def spread_over(column: Array, u: Array) -> Array:
    """The quantiles at u of a law that is uniform between the column's values, but thinner in its long gaps."""
    values = np.unique(column)
    if len(values) == 1:
        return np.full_like(u, values[0])
    gaps = np.diff(values)
    mass = np.r_[0, np.cumsum(np.minimum(gaps, LONG_GAP * gaps.mean()))]
    return np.interp(u * mass[-1], mass, values)


def shares(X: Array, points: Array) -> Array:
    """A weight for each run, (n,), summing to 1, such that a mean over the runs estimates the mean over the points.

    It is the ratio of their densities: the number of points in the ball that holds a run's nearest few others.
    """
    columns = varies(X)
    units = X.std(axis=0)[columns]
    x = X[:, columns] / units
    radius = KDTree(x).query(x, [min(NEIGHBOURS + 1, len(x))])[0][:, 0]
    counts = KDTree(points[:, columns] / units).query_ball_point(x, radius, return_length=True)
    return counts / counts.sum() if counts.any() else np.full(len(x), 1 / len(x))
