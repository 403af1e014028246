"""What stands for each code in the formulas of nested_gp.py: an emulator, or a known formula itself."""

import copy
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from nested_gp import Code, GaussianProcess
from uq_surrogates.answers.surface import TINY
from uq_surrogates.core.repeats import average
from uq_surrogates.core.runs import Shape, exact_keys
from uq_surrogates.core.tables import Array, Indices, finite_rows
from uq_surrogates.models.kriging.emulator import MAX_FEATURES, MAX_VECTOR, MIN_RUNS, Emulator, own_size
from uq_surrogates.models.network.curves import WIDE, Affine, View, ranges, skeleton
from uq_surrogates.models.network.logbook import evaluate, split

STEP = 1.9599  # standard deviations by which a formula's arguments are moved: the reach of a 95% interval


class FewRuns(GaussianProcess):
    """The emulator of a code that has met only one or two arguments, such as the answers of a yes/no code.

    They can tell neither a length nor a variance. So the length is their distance, and away from them the result may
    change by its whole size.
    """

    def __init__(self, X: Array, Y: Array, units: Array) -> None:
        table = average(X, Y)
        self.units = units
        super().__init__(table.X, table.Y)
        self.root = np.maximum(np.ptp(Y, axis=0), own_size(Y))[:, None]
        self.scatter = np.sqrt(table.scatter.sum(axis=0) / len(Y))
        self.left_out = Y - table.Y[::-1][table.inverse]

    def condition(self, log_lengths: Array) -> float:
        self.ranges = self.units
        return super().condition(np.zeros_like(log_lengths))

    def jacobian(self, X: Array) -> Array:
        return self.derivative(X, np.eye(X.shape[1]))

    def errors(self, X: Array) -> Array:
        return np.hypot(super().errors(X), self.scatter[:, None])


class Emulated:
    """A costly code, fitted to its runs X, (n, d), and Y, (n, m). `shapes` are those of its arguments.

    With a `start`, an earlier fit of the same code, the fit is quick but *provisional*: it depends on that start.
    """

    columns: Indices  # those of Y that are emulated
    lift: Affine | None  # from them to all, if they are a skeleton
    view: View
    emulator: Emulator | FewRuns

    def __init__(
        self, name: str, X: Array, Y: Array, shapes: Sequence[Shape], seed: int, start: "Emulated | None" = None
    ) -> None:
        self.name = name
        self.X = X
        self.Y = Y
        self.shapes = shapes
        self.provisional = start is not None
        self.columns, self.lift = skeleton(Y) if Y.shape[1] > WIDE else (np.arange(Y.shape[1]), None)
        self.cautious = True
        self.recorded: dict[bytes, int] = {}  # the runs that are taken at their word, as rows of Y

        # One unit for a whole curve keeps its flat tails flat, but drowns a part of it that is in smaller units.
        reads_a_curve = any(shape > (MAX_VECTOR,) for shape in shapes)
        choices = [start.view.own_units] if start else {False, reads_a_curve}
        views = [View.of(X, shapes, own_units) for own_units in choices]
        emulators = [self._fit(view, seed, start) for view in views]
        misses = [np.sum((emulator.left_out / ranges(Y)[self.columns]) ** 2) for emulator in emulators]
        self.view = views[np.argmin(misses)]
        self.emulator = emulators[np.argmin(misses)]
        self.features = self.view.joined()
        self.n_errors = self.emulator.errors(self.features(X[:1])).shape[2]

    def _fit(self, view: View, seed: int, start: "Emulated | None") -> Emulator | FewRuns:
        d = len(view.units)
        if d > MAX_FEATURES:
            raise ValueError(f"code {self.name!r} reads {d} numbers, but an emulator takes at most {MAX_FEATURES}")
        points, inverse = np.unique(self.X, axis=0, return_inverse=True)
        features = view.joined()(points)[inverse.ravel()]  # replicates stay equal to the last digit
        Y = self.Y[:, self.columns]
        if len(np.unique(features, axis=0)) < MIN_RUNS:
            return FewRuns(features, Y, view.units)
        alike = start and len(start.view.units) == d and np.array_equal(start.columns, self.columns)
        earlier = start.emulator if start and alike else None
        return Emulator(features, Y, view.units, seed, earlier if isinstance(earlier, Emulator) else None)

    def mean(self, X: Array) -> Array:
        mean = self._where_finite(self.emulator.mean, X)
        rows = self._recorded_rows(X)
        mean[rows >= 0] = self.Y[np.ix_(rows[rows >= 0], self.columns)]
        return self.lift(mean) if self.lift else mean

    def derivative(self, X: Array, directions: Array) -> Array:
        return self._lifted(self._where_finite(self.emulator.jacobian, X) @ (self.features.matrix.T @ directions))

    def errors(self, X: Array) -> Array:
        errors = self._where_finite(self._errors, X)
        errors[self._recorded_rows(X) >= 0] = 0
        return self._lifted(errors)

    def trust_runs(self) -> None:
        """Give each run's own result at its arguments, with no error, unless replicates have shown noise.

        Under discrete inputs the arguments recur, and an emulator may take an erratic dependence on them for noise.
        """
        if not average(self.X, self.Y).scatter.any():
            self.recorded = {key: row for row, key in enumerate(exact_keys(self.X))}

    def frank(self) -> "Emulated":
        """The same node with errors of the size to expect, without the margin that makes intervals hold."""
        node = copy.copy(self)
        node.cautious = False
        return node

    def narrowed(self, result: bool, lifts: Sequence[Affine | None] | None = None) -> "Emulated":
        """The same node, giving only its skeleton if `result`, and reading the skeletons that have these `lifts`."""
        node = copy.copy(self)
        if result:
            node.lift = None
        if lifts and any(lifts):
            node.features = self.view.after(lifts).joined()
        return node

    def _recorded_rows(self, X: Array) -> Indices:
        """The trusted run at each point, or -1."""
        if not self.recorded:
            return np.full(len(X), -1)
        return np.array([self.recorded.get(key, -1) for key in exact_keys(X)], dtype=np.intp)

    def _errors(self, features: Array) -> Array:
        errors = self.emulator.errors(features)
        if self.cautious or isinstance(self.emulator, FewRuns):
            return errors
        expected = self.emulator.posterior(features, cautious=False).std
        return errors * (expected / (np.linalg.norm(errors, axis=2) + TINY))[:, :, None]

    def _lifted(self, changes: Array) -> Array:
        return self.lift.matrix.T @ changes if self.lift else changes

    def _where_finite(self, method: Callable[[Array], Array], X: Array) -> Array:
        """The method's result, and NaN in the rows for which a formula upstream has given no value."""
        features = self.features(X)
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
