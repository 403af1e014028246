"""Runs that stand more than once in a table.

A *replicate* is another run at the same point, and says something about the noise. A *copy* is the same run stored
again, perhaps with fewer digits, and says nothing. Left in, either would predict its twin and so fool cross-validation.
"""

from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from uq_surrogates.core.tables import Array, Indices, varies

MAX_COPIES = 4  # versions of one run, each with other digits
COPY_DISTANCE = 5e-3  # of an input's range: what rounding to three digits can move a point
COPY_ISOLATION = 10  # copies lie this many times nearer to each other than to any other run
COPY_MISMATCH = 1e-2  # of an output's standard deviation: likewise three digits


class Table(NamedTuple):
    """Distinct points in sorted order, so that nothing depends on the order of the user's rows."""

    X: Array  # (n, d)
    Y: Array  # (n, m): the mean over each point's runs
    counts: Indices  # (n,): those runs' number; all 1 if no repeat differs from its twin, as they are then copies
    scatter: Array  # (n, m): the sum of their squared deviations from that mean
    inverse: Indices  # the point that each of the user's rows went to


def merge_repeats(X: Array, Y: Array) -> Table:
    """Average replicates, and drop copies. X is (n, d) and Y is (n, m)."""
    table = average(X, Y)
    original = originals(table.X, table.Y)[table.inverse]
    copies = original != table.inverse
    if not copies.any():
        return table
    table = average(X[~copies], Y[~copies])
    return table._replace(inverse=np.unique(original, return_inverse=True)[1])


def average(X: Array, Y: Array) -> Table:
    """Merge the rows whose points are exactly equal."""
    points, first, inverse, counts = np.unique(X, True, True, True, axis=0)
    inverse = inverse.ravel()
    excess = np.zeros_like(Y[first])  # summed about a run of each point, so that equal values average exactly
    np.add.at(excess, inverse, Y - Y[first[inverse]])
    means = Y[first] + excess / counts[:, None]
    scatter = np.zeros_like(means)
    np.add.at(scatter, inverse, (Y - means[inverse]) ** 2)
    return Table(points, means, counts if scatter.any() else np.ones_like(counts), scatter, inverse)


def originals(X: Array, Y: Array) -> Indices:
    """For each of some distinct points, the row that it is a rounded copy of, or else its own."""
    original = np.arange(len(X))
    columns = varies(X)
    if len(X) <= MAX_COPIES or not columns.any():
        return original
    x = X[:, columns] / np.ptp(X[:, columns], axis=0)
    reach = COPY_DISTANCE * COPY_ISOLATION
    distances, near = KDTree(x).query(x, MAX_COPIES + 1, p=np.inf, distance_upper_bound=reach)
    isolated = distances[:, :-1] * COPY_ISOLATION < np.minimum(distances[:, 1:], reach)
    isolated[:, 0] = False  # the point itself
    allowed = COPY_MISMATCH * Y.std(axis=0)
    for row, last in np.argwhere(isolated):
        group = np.sort(near[row, : last + 1])
        if (np.ptp(Y[group], axis=0) <= allowed).all():
            original[group] = max(original[group], key=lambda other: digits(X[other]) + digits(Y[other, :1]))
    while (original != original[original]).any():
        original = original[original]
    return original


def digits(values: Array) -> int:
    """How many characters it takes to write the values down, in single precision where that holds them."""
    with np.errstate(over="ignore"):
        singles = values.astype(np.float32)
    shortest = singles if (singles == values).all() else values
    return sum(len(np.format_float_scientific(value)) for value in shortest)
