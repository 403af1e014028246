"""Where the runs lie, beside where the inputs' laws put their weight."""

import numpy as np
from scipy import stats
from scipy.spatial import KDTree

from uq_surrogates.core.inputs import Inputs, quasi_uniform
from uq_surrogates.core.tables import Array, Mask, varies

N_POINTS = 2048  # that stand for the laws
THINNED_RUNS = 2000  # that stand for a larger table
MARGIN = 0.1  # of the runs' range along an axis, by which a point may lie beyond them
RUNS_PER_AXIS = 5  # among fewer, some principal axis is narrow by chance
HOLE = 2.5  # a point this many times farther from the runs than is usual lies in a hole
UNCOVERED = 0.1  # the share of the laws that may lie off the runs, beyond what so few runs always leave
LUCK = 2  # n random runs can leave a share of this / n more than an even design does
LONG_GAP = 2  # times the mean gap between an input's values: a longer one marks a tail, and counts as only this long
FEW_LEFT = 0.2  # if the runs cover less of their box, they lie near a curve or a surface
NEAR_RUNS = 4  # towards which points are then placed
UNLIKE_A_BOX = 1e-3  # runs that uniform laws would give less often than this contradict them,
NOTICEABLE = 0.25  # if a correlation, or a like measure of their shape, is also above this


def off_the_runs(X: Array, points: Array, usual: Array) -> Mask:
    """The points that lie beyond the runs X, along an input or a principal axis, or in a hole between them.

    `usual` is a design of as many runs that has no hole.
    """
    columns = varies(X)
    centre = X.mean(axis=0)
    units = np.ptp(X, axis=0)[columns]
    x, points, usual = ((table - centre)[:, columns] / units for table in (X, points, usual))
    axes = np.eye(len(units))
    if len(x) >= RUNS_PER_AXIS * len(units):
        axes = np.hstack([axes, np.linalg.eigh(x.T @ x)[1]])
    low = (x @ axes).min(axis=0)
    high = (x @ axes).max(axis=0)
    margin = (MARGIN + 2 / len(x)) * (high - low)  # n runs leave a share 2 / n outside their range
    beyond = ((points @ axes < low - margin) | (points @ axes > high + margin)).any(axis=1)

    runs = KDTree(x)
    spacing = np.quantile(runs.query(x, 2)[0][:, 1], 0.9)
    usual_distance = np.quantile(KDTree(usual).query(points)[0], 0.99)
    return beyond | (runs.query(points)[0] > HOLE * max(spacing, usual_distance))


def thinned(X: Array, rng: np.random.Generator) -> Array:
    return X if len(X) <= THINNED_RUNS else X[rng.choice(len(X), THINNED_RUNS, replace=False)]


def uncovered_share(X: Array, inputs: Inputs, seed: int) -> float:
    """The share of the laws that lies off the runs X; 0 if runs drawn from the laws would leave about as much."""
    rng = np.random.default_rng(seed)
    X = thinned(X, rng)
    points = inputs.draw(N_POINTS, rng)
    usual = inputs.from_scores(rng.standard_normal(X.shape))
    share = off_the_runs(X, points, usual).mean() if varies(X).any() else 0
    if share <= UNCOVERED:
        return 0.0
    by_chance = LUCK / len(X) + (2 * off_the_runs(usual, points, usual).mean() if varies(usual).any() else 0)
    return float(share) if share > min(UNCOVERED + by_chance, 1 - UNCOVERED) else 0.0


def unlike_a_box(X: Array) -> str | None:
    """How the runs contradict independent uniform laws on their bounding box, if they do."""
    X = X[:, varies(X)]
    n, d = X.shape
    if any(len(np.unique(column)) == 2 for column in X.T):
        return "take only two values in a column, which may be a switch"
    u = 2 * (X - X.min(axis=0)) / np.ptp(X, axis=0) - 1
    effects = {  # under uniform laws, each is normal with the variance 1 / n
        "lean to one side": np.sqrt(3) * u.mean(axis=0),
        "thin out towards the edges": np.minimum(np.sqrt(5) * (3 * u**2 - 1).mean(axis=0) / 2, 0),
        "are correlated": np.atleast_2d(np.corrcoef(u.T))[np.triu_indices(d, 1)],
    }
    for shape, sizes in effects.items():
        if np.abs(sizes).max(initial=0) > NOTICEABLE:
            together = stats.chi2.sf(n * sizes @ sizes, len(sizes))
            alone = len(sizes) * stats.chi2.sf(n * np.max(sizes**2), 1)
            if min(together, alone) < UNLIKE_A_BOX:
                return shape
    return None


def among_runs(X: Array, n: int, seed: int) -> Array:
    """At most n points that spread evenly over the region of the distinct runs X, and thin out where they do.

    They stand for laws that were not given, in `error_`.
    """
    rng = np.random.default_rng(seed)
    X = thinned(X, rng)
    U = np.vstack([quasi_uniform(size, X.shape[1], rng) for size in (n, len(X))])
    points, usual = np.split(np.column_stack(list(map(spread_over, X.T, U.T))), [n])
    points = points[~off_the_runs(X, points, usual)]
    if len(points) >= FEW_LEFT * n:
        return points
    x = X[:, varies(X)] / np.ptp(X, axis=0)[varies(X)]
    near = KDTree(x).query(x, min(NEAR_RUNS + 1, len(x)))[1][:, 1:]
    return ((X[:, None] + X[near]) / 2).reshape(-1, X.shape[1])[rng.integers(near.size, size=n)]


def spread_over(column: Array, u: Array) -> Array:
    """The quantiles at u of a law that is uniform between the column's values, but thinner in its long gaps."""
    values = np.unique(column)
    if len(values) == 1:
        return np.full_like(u, values[0])
    gaps = np.diff(values)
    mass = np.r_[0, np.cumsum(np.minimum(gaps, LONG_GAP * gaps.mean()))]
    return np.interp(u * mass[-1], mass, values)
