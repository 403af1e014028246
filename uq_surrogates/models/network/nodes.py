"""What stands for each code in a network: an emulator of its runs, or a known formula itself.

A node *reads* its arguments into points X, (n, f), of which it is a model. Where they have no value, it gives NaN.
"""

import copy
import functools
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from nested_gp import Code, Values
from uq_surrogates.core.coverage import among_runs
from uq_surrogates.core.dependence import Rows
from uq_surrogates.core.inputs import Inputs
from uq_surrogates.core.laws import SCORES, Law
from uq_surrogates.core.model import MAX_VECTOR, Belief, Model, Regression
from uq_surrogates.core.repeats import MIN_POINTS, Table, merge_repeats
from uq_surrogates.core.runs import Shape, exact_keys
from uq_surrogates.core.tables import Array, Indices, Mask, by_chunks, finite_rows, own_size, varies
from uq_surrogates.models.choice import fit_either
from uq_surrogates.models.emulator import Emulator, fit_emulator
from uq_surrogates.models.kriging.regression import MAX_FEATURES, Kriging
from uq_surrogates.models.network.curves import WIDE, Affine, ranges, scores, skeleton
from uq_surrogates.models.network.logbook import evaluate, split

STEP = 1.9599  # standard deviations by which a secant moves the arguments: the reach of a 95% interval
BLURRED = 0.02  # a prediction that is unsure by this share of the results' range may be unlike any true one,
BEYOND = 0.5  # and so may one that lies this share of the range beyond them


class Node(Model):
    """`maps` holds, for each name that the code reads, the map that is applied to it first, if any."""

    name: str
    sources: Sequence[str]
    maps: Sequence[Affine | None]
    shape: Shape  # of one result, as the code returns it
    lift: Affine | None = None  # from the node's outputs to the code's result, if they are only a skeleton of it

    def read(self, values: Values) -> Array:
        pairs = zip(self.sources, self.maps, strict=True)
        return np.hstack([first(values[source]) if first else values[source] for source, first in pairs])

    def reading(self, nodes: Mapping[str, "Node"]) -> Self:
        """The same node, reading the outputs of these others in place of whole results."""
        node = copy.copy(self)
        lifts = [nodes[source].lift if source in nodes else None for source in self.sources]
        node.maps = [lift.then(last) if lift else last for lift, last in zip(lifts, self.maps, strict=True)]
        return node

    def effects(self, X: Array, upstream: Values) -> Array:
        """What one standard deviation of each of q errors does to the outputs, (n, m, q), from what it does upstream.

        It takes the steeper of two secants. A tangent would call max(y, 0) certain for any y below 0, and says nothing
        of a jump. Secants see both wherever the error can reach them, and give the tangent where there are none.
        """
        pairs = zip(self.sources, self.maps, strict=True)
        directions = np.hstack([first.linear(upstream[name]) if first else upstream[name] for name, first in pairs])
        directions = np.nan_to_num(directions)
        moved = directions.any(axis=(0, 2))
        used = directions.any(axis=(0, 1))
        effects = np.zeros((len(X), self.m, len(used)))
        if not used.any():
            return effects
        # Errors that outnumber the arguments are turned into as many as those, and back afterwards.
        turn, fewer = np.linalg.qr(directions[:, moved][:, :, used].mT)
        steps = np.zeros((*fewer.shape[:2], X.shape[1]))
        steps[:, :, moved] = STEP * fewer
        ends = (X[:, None] + np.array([steps, -steps])).reshape(-1, X.shape[1])
        changes = by_chunks(self.mean, ends, X.shape[1] + self.m).reshape(2, *steps.shape[:2], self.m)
        ahead, behind = np.nan_to_num(changes - self.mean(X)[:, None])
        effects[:, :, used] = (turn @ np.where(np.abs(ahead) > np.abs(behind), ahead, -behind)).mT / STEP
        return effects

    def fails(self, X: Array) -> Mask:
        return np.zeros(len(X), bool)

    def plausible(self, X: Array) -> Array:
        return self.mean(X)


class Formula(Node):
    """A known formula, which has no error of its own. `shapes` are those of its arguments."""

    def __init__(self, code: Code, shapes: Sequence[Shape]) -> None:
        self.code = code
        self.name = code.name
        self.sources = code.inputs
        self.shapes = shapes
        self.maps = [None] * len(shapes)

    def find_shape(self, X: Array, known: Shape | None) -> None:
        self.shape = evaluate(self.code, split(X, self.shapes), known).shape[1:]
        self.m = self.shape[0] if self.shape else 1

    def mean(self, X: Array) -> Array:
        return evaluate(self.code, split(X, self.shapes), self.shape).reshape(len(X), self.m)


class Nearest(Regression):
    """The regression of a code that has met only one or two arguments, such as the answers of a yes/no code.

    They can tell neither a length nor a variance. So away from them, the result may change by its whole size.
    """

    def __init__(self, table: Table, units: Array) -> None:
        self.table = table
        self.units = units
        self.m = table.Y.shape[1]
        self.left_out = table.Y - table.Y[::-1]

    def mean(self, X: Array) -> Array:
        return self.belief(X).mean

    def belief(self, X: Array) -> Belief:
        distances = cdist(X / self.units, self.table.X / self.units)
        size = np.maximum(np.ptp(self.table.Y, axis=0), own_size(self.table.Y))
        return Belief.normal(self.table.Y[distances.argmin(axis=1)], np.outer(distances.min(axis=1).clip(0, 1), size))


class Emulated(Node):
    """A costly code, fitted to its runs: the `arguments`, each (N, d_i), and the results Y, (N,) or (N, m).

    `laws` are those of the network's inputs. With a `start`, an earlier fit of the same code, the fit is quick but
    *provisional*: it depends on that start.
    """

    def __init__(
        self, code: Code, arguments: Values, Y: Array, laws: Mapping[str, Law], seed: int, start: "Emulated | None"
    ) -> None:
        self.name = code.name
        self.sources = code.inputs
        self.shape = Y.shape[1:]
        self.provisional = start is not None
        self.results = Y.reshape(len(Y), -1)
        self.columns = np.arange(self.results.shape[1])
        if len(self.columns) > WIDE:
            self.columns, self.lift = skeleton(self.results)
        self.m = len(self.columns)
        self.exact: dict[bytes, int] = {}  # the runs that are taken at their word, as rows of the table
        self.failures: KDTree | None = None

        # One unit for a whole curve keeps its flat tails flat, but drowns a part of it that is in smaller units.
        reads_a_curve = any(argument.shape[1] > MAX_VECTOR for argument in arguments.values())
        choices = [start.own_units] if start else {False, reads_a_curve}
        trials = [copy.copy(self)._fit(arguments, own_units, laws, seed, start) for own_units in choices]
        units = ranges(self.results[:, self.columns])
        vars(self).update(vars(min(trials, key=lambda trial: np.sum((trial.emulator.left_out / units) ** 2))))

    def _fit(
        self, arguments: Values, own_units: bool, laws: Mapping[str, Law], seed: int, start: "Emulated | None"
    ) -> Self:
        self.own_units = own_units
        self.maps = [scores(arguments[source], own_units) for source in self.sources]
        _, first, same = np.unique(np.hstack(list(arguments.values())), True, True, axis=0)
        X = self.read(arguments)[first][same.ravel()]  # replicates stay equal to the last digit
        if X.shape[1] > MAX_FEATURES:
            raise ValueError(f"code {self.name!r} reads {X.shape[1]} numbers: an emulator takes at most {MAX_FEATURES}")
        table = merge_repeats(X, self.results[:, self.columns])[0]
        inputs, units = self._laws_of(table.X, arguments, laws, seed)
        alike = start and start.emulator.table.X.shape[1] == X.shape[1] and np.array_equal(start.columns, self.columns)
        self.krigings: list[Kriging] = []  # in the order of their fits, for those of a quick refit to start from
        starts = iter(start.krigings if start and alike else [])

        def fit(table: Table) -> Regression:
            self.krigings.append(Kriging(table, seed, units, next(starts, None)))
            return fit_either(table, inputs, seed, self.krigings[-1])

        self.emulator: Emulator
        if len(table.X) < MIN_POINTS or not varies(table.X).any():
            self.emulator = Emulator(Nearest(table, units), table, np.ones(len(table.X), bool), inputs)
        else:
            self.emulator = fit_emulator(fit, table, inputs)
        self.n_noises = self.emulator.n_noises
        return self

    def _laws_of(self, X: Array, arguments: Values, laws: Mapping[str, Law], seed: int) -> tuple[Inputs, Array]:
        """Laws for the columns of the runs X, and each one's natural size.

        A result of another code is spread as it is in the runs, together with the other arguments.
        """
        units = np.where(varies(X), np.ptp(X, axis=0), own_size(X))
        columns: list[Law] = []
        for source, first in zip(self.sources, self.maps, strict=True):
            own = len(columns) + np.arange((first.matrix if first else arguments[source]).shape[1])
            if first:
                units[own] = units[own].max()  # a curve's minor scores stay minor
            spread = np.outer(units[own], SCORES / np.sqrt(12)) + X[:, own].mean(axis=0)[:, None]
            columns += [laws.get(source) or Law(SCORES, values, (-np.inf, np.inf)) for values in spread]
        if laws.keys() >= set(self.sources) or not varies(X).any():
            return Inputs(None, columns), units
        return Inputs(None, columns, tables=(Rows(list(range(len(units))), among_runs(X, self.n_points, seed)),)), units

    def trust_runs(self) -> None:
        """Give each run's own result at its arguments, with no error, unless replicates have shown noise.

        Under discrete inputs the arguments recur, and an emulator may take an erratic dependence on them for noise.
        """
        if not self.emulator.table.deviations.any():
            self.exact = {key: row for row, key in enumerate(exact_keys(self.emulator.table.X))}
            self.n_noises = 0

    def mean(self, X: Array) -> Array:
        return self._settled(X, self.emulator.mean(self._filled(X)), may_rest=not self.n_noises)

    def run(self, X: Array, Z: Array) -> Array:
        return self._settled(X, self.emulator.run(self._filled(X), Z)) if self.n_noises else self.mean(X)

    def noise(self, X: Array, mean: Array) -> Array:
        return self.emulator.noise(self._filled(X), np.nan_to_num(mean))

    def runs_beyond(self, X: Array) -> Array:
        return self.emulator.runs_beyond(self._filled(X))

    def belief(self, X: Array) -> Belief:
        mean, weights, means, stds = self.emulator.belief(self._filled(X))
        settled = functools.partial(self._settled, X, may_rest=not self.n_noises)
        return Belief(settled(mean), weights, settled(means), stds * (self._exact_rows(X) < 0)[:, None])

    def plausible(self, X: Array) -> Array:
        """The prediction, or the nearest recorded result where it may be unlike any true one.

        A blend of two branches, a smeared shock or a wild extrapolation is nothing that the next code will ever meet.
        """
        belief = self.belief(X)
        recorded = self.results[:, self.columns]
        units = ranges(recorded) if self.m <= MAX_VECTOR else self.m * np.ptp(recorded, axis=0).max() or np.inf
        beyond = np.abs(belief.mean - belief.mean.clip(recorded.min(axis=0), recorded.max(axis=0)))
        unlike = np.sum(np.maximum(belief.rms() / BLURRED, beyond / BEYOND) / units, axis=1) > 1
        values = self.run(X, np.random.default_rng(len(self.results)).standard_normal((len(X), 1)))
        values[unlike] = recorded[cdist(values[unlike] / units, recorded / units).argmin(axis=1)]
        return values

    def locate(self, X: Array) -> Array:
        return self.emulator.locate(self._filled(X))

    def fails(self, X: Array) -> Mask:
        """Whether the nearest point that was tried has failed."""
        if self.failures is None:
            return super().fails(X)
        points = self.locate(X)
        return self.failures.query(points)[0] < KDTree(self.locate(self.emulator.table.X)).query(points)[0]

    def _filled(self, X: Array) -> Array:
        return np.where(np.isfinite(X), X, self.emulator.table.X[0])

    def _exact_rows(self, X: Array) -> Indices:
        """The trusted run at each point, or -1."""
        if not self.exact:
            return np.full(len(X), -1)
        return np.array([self.exact.get(key, -1) for key in exact_keys(X)], dtype=np.intp)

    def _settled(self, X: Array, values: Array, may_rest: bool = True) -> Array:
        """The emulator's values at X, (..., n, m), put on the atoms and on the trusted runs that they stand for."""
        if may_rest and self.m <= MAX_VECTOR:
            values = self.emulator.resting(values)
        rows = self._exact_rows(X)
        values = np.where(rows[:, None] < 0, values, self.emulator.table.Y[rows])
        return np.where(finite_rows(X)[:, None], values, np.nan)
