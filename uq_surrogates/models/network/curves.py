"""A few numbers that stand for a *curve*, a result of more than MAX_VECTOR columns.

A code that reads a curve sees its *scores*, the coordinates along the few directions in which the curves that it was
run on differ most. A code that returns a very wide one is emulated on a *skeleton*, some columns from which the others
follow in every run.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import linalg

from uq_surrogates.core.runs import Shape
from uq_surrogates.core.tables import Array, Indices, varies
from uq_surrogates.models.kriging.emulator import MAX_VECTOR, own_size
from uq_surrogates.models.network.logbook import split

MAX_SCORES = 8  # more lengths to learn than this cost more than the detail is worth
LEAST_SCORE = 1e-3  # of the first score's size: the effect of smaller ones passes for noise
WIDE = 128  # columns, from which a skeleton saves time
EVEN_COLUMNS = 32  # evenly spaced, so that a skeleton is typical of the curve and not only of its oddest parts
RANK_TOLERANCE = 1e-9  # of a column's range: below any emulator's error


class Affine(NamedTuple):
    """The map X -> offset + X matrix."""

    offset: Array
    matrix: Array

    @classmethod
    def identity(cls, d: int) -> "Affine":
        return cls(np.zeros(d), np.eye(d))

    def __call__(self, X: Array) -> Array:
        return self.offset + X @ self.matrix


def ranges(table: Array) -> Array:
    """Each column's range; infinite for a constant one, so that dividing by it leaves the column out."""
    return np.where(varies(table), np.ptp(table, axis=0), np.inf)


def scores(curves: Array, own_units: bool) -> Affine:
    """The map to the principal components. The columns count in one unit, or each in its own range."""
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


class View(NamedTuple):
    """What an emulator sees of a code's arguments: a map for each, and the unit of every feature that they give."""

    maps: Sequence[Affine]
    units: Array
    own_units: bool

    @classmethod
    def of(cls, X: Array, shapes: Sequence[Shape], own_units: bool) -> "View":
        """From the arguments of the runs, side by side, and their shapes."""
        maps = []
        units = []
        for argument in split(X, shapes):
            argument = argument.reshape(len(X), -1)
            is_curve = argument.shape[1] > MAX_VECTOR
            maps.append(scores(argument, own_units) if is_curve else Affine.identity(argument.shape[1]))
            features = maps[-1](argument)
            unit = np.where(varies(features), np.ptp(features, axis=0), own_size(features))
            units.append(np.full_like(unit, unit.max()) if is_curve else unit)  # minor scores stay minor
        return cls(maps, np.concatenate(units), own_units)

    def after(self, lifts: Sequence[Affine | None]) -> "View":
        """The same features, from arguments of which some come as skeletons, with these maps to the whole curves."""
        pairs = zip(lifts, self.maps, strict=True)
        maps = [Affine(last(lift.offset), lift.matrix @ last.matrix) if lift else last for lift, last in pairs]
        return self._replace(maps=maps)

    def joined(self) -> Affine:
        """One map for all the arguments side by side."""
        offsets, matrices = zip(*self.maps, strict=True)
        return Affine(np.concatenate(offsets), linalg.block_diag(*matrices))
