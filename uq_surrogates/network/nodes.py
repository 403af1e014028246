"""What stands for each code in the formulas of nested_gp.py: an emulator, or a known formula itself.

A *curve* is a result of more than MAX_VECTOR columns. An emulator that reads one sees only its *scores*, the
coordinates along the few directions in which the curves that it was run on differ most.
"""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg

from nested_gp import Code, GaussianProcess
from uq_surrogates.kriging.emulator import MAX_FEATURES, MIN_RUNS, Emulator
from uq_surrogates.network.logbook import evaluate, finite_rows, split
from uq_surrogates.runs import Shape
from uq_surrogates.tables import Array, varies

MAX_VECTOR = 16  # a result of up to this many columns is read as it is
MAX_SCORES = 8  # of a curve: more lengths to learn than this cost more than the detail is worth
LEAST_SCORE = 1e-3  # of the first score's size: the effect of smaller ones passes for noise
STEP = 2.0  # standard deviations by which a formula's arguments are moved: the reach of a 95% interval


def ranges(table: Array) -> Array:
    """Each column's range; infinite for a constant one, so that dividing by it leaves the column out."""
    return np.where(varies(table), np.ptp(table, axis=0), np.inf)


def principal_axes(curves: Array, own_units: bool) -> Array:
    """The matrix, (m, k), that takes curves to their scores. Their columns count in one unit, or each in its range."""
    units = ranges(curves) if own_units else np.where(varies(curves), 1.0, np.inf)
    _, sizes, axes = np.linalg.svd((curves - curves.mean(axis=0)) / units, full_matrices=False)
    axes = axes[: np.clip(np.sum(sizes > LEAST_SCORE * sizes[0]), 1, MAX_SCORES)]
    return (axes * np.copysign(1, axes.sum(axis=1, keepdims=True)) / units).T


class View:
    """The linear map from a code's arguments, (n, d), to the features that its emulator sees, and their units."""

    def __init__(self, X: Array, shapes: Sequence[Shape], own_units: bool) -> None:
        self.own_units = own_units
        blocks = []
        spans = []
        for argument in split(X, shapes):
            argument = argument.reshape(len(X), -1)
            curve = argument.shape[1] > MAX_VECTOR
            blocks.append(principal_axes(argument, own_units) if curve else np.eye(argument.shape[1]))
            span = np.ptp(argument @ blocks[-1], axis=0)
            spans.append(np.full_like(span, span.max()) if curve else span)  # minor scores stay minor
        self.matrix = linalg.block_diag(*blocks)
        self.spans = np.concatenate(spans)
        features = self(X)
        sizes = np.abs(features).max(axis=0)
        self.units = np.where(varies(features), self.spans, np.where(sizes > 0, sizes, 1))

    def __call__(self, X: Array) -> Array:
        return X @ self.matrix


class FewRuns(GaussianProcess):
    """The emulator of a code that has met only one or two arguments, such as the answers of a yes/no code.

    They cannot tell a length, so it is their distance. One run cannot tell a variance either: it is the result's size.
    """

    def __init__(self, X: Array, Y: Array, units: Array) -> None:
        points, inverse = np.unique(X, axis=0, return_inverse=True)
        self.units = units
        super().__init__(points, np.array([Y[inverse.ravel() == i].mean(axis=0) for i in range(len(points))]))
        self.left_out = Y - self.Y[::-1][inverse.ravel()]
        self.caution = np.ones(Y.shape[1])
        self.scatter = np.sqrt(np.mean((Y - self.mean(X)) ** 2, axis=0))
        self.root = (np.ptp(Y, axis=0) if len(points) > 1 else np.abs(Y).max(axis=0))[:, None]

    def condition(self, log_lengths: Array) -> float:
        self.ranges = self.units
        return super().condition(np.zeros_like(log_lengths))

    def jacobian(self, X: Array) -> Array:
        return self.derivative(X, np.eye(X.shape[1]))

    def errors(self, X: Array) -> Array:
        return np.hypot(super().errors(X), self.scatter[:, None])

    def posterior(self, X: Array) -> tuple[Array, Array]:
        return self.mean(X), self.errors(X)[:, :, 0]


class Emulated:
    """A costly code, fitted to its runs X, (n, d), and Y, (n, m). `shapes` are those of its arguments.

    With a `start`, an earlier fit of the same code, the fit is quick but depends on it.
    """

    view: View
    emulator: Any

    def __init__(
        self, name: str, X: Array, Y: Array, shapes: Sequence[Shape], seed: int, start: "Emulated | None" = None
    ) -> None:
        self.name = name
        self.shapes = shapes
        self.X = X
        self.Y = Y
        self.provisional = start is not None

        # One unit for a whole curve keeps its flat tails flat, but drowns a part of it that is in smaller units.
        reads_a_curve = any(shape > (MAX_VECTOR,) for shape in shapes)
        choices = [start.view.own_units] if start else [False, True][: 1 + reads_a_curve]
        views = [View(X, shapes, own_units) for own_units in choices]
        fits = [(view, self._fit(view, seed, start)) for view in views]
        self.view, self.emulator = min(fits, key=lambda fit: np.sum((fit[1].left_out / ranges(Y)) ** 2))
        self.caution = np.ones(Y.shape[1])
        self.n_errors = self.errors(X[:1]).shape[2]

    def _fit(self, view: View, seed: int, start: "Emulated | None") -> Any:
        if len(view.units) > MAX_FEATURES:
            raise ValueError(f"code {self.name!r} reads {len(view.units)} numbers: reduce them to {MAX_FEATURES}")
        points, inverse = np.unique(self.X, axis=0, return_inverse=True)
        features = view(points)[inverse.ravel()]  # replicates stay equal to the last digit
        if len(np.unique(features, axis=0)) < MIN_RUNS:
            return FewRuns(features, self.Y, view.units)
        earlier = start.emulator if start and len(start.view.units) == len(view.units) else None
        return Emulator(features, self.Y, view.spans, seed, earlier if isinstance(earlier, Emulator) else None)

    def mean(self, X: Array) -> Array:
        return self._where_finite(self.emulator.mean, X)

    def std(self, X: Array) -> Array:
        return self._where_finite(lambda features: self.emulator.posterior(features)[1], X)

    def derivative(self, X: Array, directions: Array) -> Array:
        return self._where_finite(self.emulator.jacobian, X) @ (self.view.matrix.T @ directions)

    def errors(self, X: Array) -> Array:
        return self._where_finite(self.emulator.errors, X) / self.caution[:, None]

    def frank(self) -> "Emulated":
        """The same node with errors of the size to expect, without the margin that makes intervals hold."""
        node = copy.copy(self)
        node.caution = self.emulator.caution
        return node

    def _where_finite(self, method: Any, X: Array) -> Array:
        """The method's result, and NaN in the rows for which a formula upstream has given no value."""
        features = self.view(X)
        lacking = ~finite_rows(features)
        features[lacking] = 0
        result = method(features)
        result[lacking] = np.nan
        return result


class Formula(NamedTuple):
    """A known formula, which has no error of its own. `shapes` are those of its arguments, `shape` of its result."""

    code: Code
    shapes: Sequence[Shape]
    shape: Shape

    def mean(self, X: Array) -> Array:
        values = evaluate(self.code, split(X, self.shapes), self.shape)
        return values if self.shape else values[:, None]

    def derivative(self, X: Array, directions: Array) -> Array:
        """The steeper of two secants, each as long as STEP directions.

        A direction is one standard deviation of an error. A tangent would call max(y, 0) certain for any y below 0;
        these secants see every kink that the error can reach, and give the tangent where there is none.
        """
        centre = self.mean(X)
        slopes = np.zeros((*centre.shape, directions.shape[2]))
        for k in np.flatnonzero(directions.any(axis=(0, 1))):
            step = STEP * directions[:, :, k]
            ahead = np.nan_to_num(self.mean(X + step) - centre)
            behind = np.nan_to_num(centre - self.mean(X - step))
            slopes[:, :, k] = np.where(np.abs(ahead) > np.abs(behind), ahead, behind) / STEP
        return slopes

    def errors(self, X: Array) -> Array:
        return np.zeros((len(X), *(self.shape or (1,)), 0))
