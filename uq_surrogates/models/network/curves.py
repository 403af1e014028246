"""A few numbers that stand for a *curve*, a result of more than MAX_VECTOR columns.

A code that reads a curve sees its *scores*, the coordinates along the few directions in which the curves that it was
run on differ most. A code that returns a very wide one is emulated on a *skeleton*, some columns from which the others
follow in every run.
"""

from typing import NamedTuple

import numpy as np
from scipy import linalg

from uq_surrogates.core.model import MAX_VECTOR
from uq_surrogates.core.tables import Array, Indices, varies

MAX_SCORES = 8  # more lengths to learn than this cost more than the detail is worth
LEAST_SCORE = 1e-3  # of the first score's size: the effect of smaller ones passes for noise
WIDE = 128  # columns, from which a skeleton saves time
EVEN_COLUMNS = 32  # evenly spaced, so that a skeleton is typical of the curve and not only of its oddest parts
RANK_TOLERANCE = 1e-9  # of a column's range: below any emulator's error


class Affine(NamedTuple):
    """The map X -> offset + X matrix."""

    offset: Array
    matrix: Array

    def __call__(self, X: Array) -> Array:
        return self.offset + X @ self.matrix

    def linear(self, changes: Array) -> Array:
        """What it makes of k changes to each point, (n, d, k)."""
        return self.matrix.T @ changes

    def then(self, last: "Affine | None") -> "Affine":
        return Affine(last(self.offset), self.matrix @ last.matrix) if last else self


def ranges(table: Array) -> Array:
    """Each column's range; infinite for a constant one, so that dividing by it leaves the column out."""
    return np.where(varies(table), np.ptp(table, axis=0), np.inf)


def scores(curves: Array, own_units: bool) -> Affine | None:
    """The map to the principal components, if these are curves. The columns count in one unit, or each in its range."""
    if curves.shape[1] <= MAX_VECTOR:
        return None
    centre = curves.mean(axis=0)
    units = ranges(curves) if own_units else np.where(varies(curves), 1.0, np.inf)
    _, sizes, axes = np.linalg.svd((curves - centre) / units, full_matrices=False)
    axes = axes[: np.clip(np.sum(sizes > LEAST_SCORE * sizes[0]), 1, MAX_SCORES)]
    matrix = (axes * np.copysign(1, axes.sum(axis=1, keepdims=True)) / units).T  # the SVD's signs are arbitrary
    return Affine(-centre @ matrix, matrix)


def skeleton(Y: Array) -> tuple[Indices, Affine]:
    """Some columns of Y, (n, m), found by a pivoted QR factorisation, and the map from them to all."""
    centre = Y.mean(axis=0)
    units = ranges(Y)
    scaled = (Y - centre) / units
    R, pivots = linalg.qr(scaled, mode="r", pivoting=True)
    rank = np.sum(np.abs(R.diagonal()) > RANK_TOLERANCE)
    columns = np.union1d(pivots[:rank], np.linspace(0, Y.shape[1] - 1, EVEN_COLUMNS, dtype=int))
    matrix = np.linalg.lstsq(scaled[:, columns], Y - centre, rcond=RANK_TOLERANCE)[0] / units[columns, None]
    return columns, Affine(centre - centre[columns] @ matrix, matrix)
