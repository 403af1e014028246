"""A table of runs, and the runs that stand in it more than once.

A *replicate* is another run at the same point, and says something about the noise. A *copy* is the same run stored
again, perhaps with fewer digits, and says nothing. Left in, either would predict its twin and so fool cross-validation.
"""

from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from uq_surrogates.core.tables import TINY, Array, Indices, Mask, varies

MIN_POINTS = 3  # of a table that is fitted
MAX_COPIES = 4  # versions of one run, each with other digits
COPY_DISTANCE = 5e-3  # of a column's range: what rounding to three digits can move a run
COPY_ISOLATION = 10  # copies lie this many times nearer to each other than to any other run


class Table(NamedTuple):
    """N distinct points in sorted order, so that nothing depends on the order of the user's rows, and their R runs."""

    X: Array  # (N, d)
    Y: Array  # (N, m): the mean over each point's runs
    points: Indices  # (R,): the point of each run
    deviations: Array  # (R, m): each run less the mean at its point

    @property
    def runs(self) -> Array:
        """Their outputs, (R, m)."""
        return self.Y[self.points] + self.deviations

    @property
    def counts(self) -> Indices:
        """The number of runs at each point."""
        return np.bincount(self.points)

    @property
    def scatter(self) -> Array:
        """The sum of the squared deviations at each point, (N, m)."""
        scatter = np.zeros_like(self.Y)
        np.add.at(scatter, self.points, self.deviations**2)
        return scatter

    def take(self, kept: Mask) -> "Table":
        """Some of the points, with their runs."""
        runs = kept[self.points]
        return Table(self.X[kept], self.Y[kept], (np.cumsum(kept) - 1)[self.points[runs]], self.deviations[runs])

    def with_runs(self, runs: Array) -> "Table":
        """The same points, with other outputs for the runs, (R, m)."""
        return average(self.X[self.points], runs)[0]


def average(X: Array, Y: Array) -> tuple[Table, Indices]:
    """Merge the rows whose points are exactly equal. Also returns the point that each row went to.

    If no repeat differs from its twin, they are all copies.
    """
    distinct, first, points, counts = np.unique(X, True, True, True, axis=0)
    points = points.ravel()
    excess = np.zeros_like(Y[first])  # summed about a run of each point, so that equal values average exactly
    np.add.at(excess, points, Y - Y[first[points]])
    means = Y[first] + excess / counts[:, None]
    deviations = Y - means[points]
    runs = np.lexsort([deviations[:, 0], points]) if deviations.any() else first
    return Table(distinct, means, points[runs], deviations[runs]), points


def merge_repeats(X: Array, Y: Array) -> tuple[Table, Indices]:
    """Average replicates, and drop copies. X is (n, d) and Y is (n, m). Also returns each row's point."""
    table, points = average(X, Y)
    original = originals(table.X, table.Y)
    return table.take(original == np.arange(len(original))), np.unique(original, return_inverse=True)[1][points]


def is_rounding(short: Array, long: Array) -> Mask:
    """Where a number is another, written with fewer decimal digits or in single precision, or is equal to it."""
    size = np.abs(short) + TINY
    with np.errstate(over="ignore"):
        last_digit = np.where(short == short.astype(np.float32), np.spacing(size.astype(np.float32)), 0).astype(float)
    for digits in range(np.finfo(float).precision):
        unit = np.maximum(10 ** (np.floor(np.log10(size)) - digits), TINY)
        whole = np.abs(size - unit * np.rint(size / unit)) <= 4 * np.spacing(size)
        last_digit = np.maximum(last_digit, whole * unit)
    return (np.abs(short - long) <= last_digit / 2 + 4 * np.spacing(size)) | (short == 0)


def originals(X: Array, Y: Array) -> Indices:
    """For each of some distinct points, the row that it is a rounded copy of, or else its own."""
    original = np.arange(len(X))
    columns = varies(X)
    if len(X) <= MAX_COPIES or not columns.any():
        return original
    x = X[:, columns] / np.ptp(X[:, columns], axis=0)
    reach = COPY_DISTANCE * COPY_ISOLATION
    distances, near = KDTree(x).query(x, MAX_COPIES + 1, p=np.inf, distance_upper_bound=reach)
    isolated = distances[:, 1:-1] * COPY_ISOLATION < np.minimum(distances[:, 2:], reach)
    copies, nth = np.nonzero(np.cumsum(isolated[:, ::-1], axis=1)[:, ::-1])  # every neighbour within an isolated group
    sources = near[copies, nth + 1]
    runs = np.hstack([X, Y])
    close = np.abs(runs[copies] - runs[sources]) <= COPY_DISTANCE * np.ptp(runs, axis=0)
    found = (close & is_rounding(runs[copies], runs[sources])).all(axis=1)
    for copy, source in zip(copies[found], sources[found], strict=True):
        if original[copy] == copy:
            original[original == copy] = original[source]
    return original
