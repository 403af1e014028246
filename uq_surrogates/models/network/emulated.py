"""The node of a costly code: an emulator of its runs, chosen as `Surrogate` chooses."""

import functools
from collections.abc import Mapping

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from nested_gp import Code, Values
from uq_surrogates.core.coverage import among_runs
from uq_surrogates.core.inputs import Inputs
from uq_surrogates.core.laws import SCORES, Law
from uq_surrogates.core.model import MAX_VECTOR, Belief, Regression
from uq_surrogates.core.repeats import MIN_POINTS, Table, merge_repeats
from uq_surrogates.core.runs import exact_keys
from uq_surrogates.core.tables import TINY, Array, Indices, Mask, own_size, varies
from uq_surrogates.models.choice import fit_either
from uq_surrogates.models.emulator import Emulator, fit_emulator
from uq_surrogates.models.kriging.regression import MAX_FEATURES, Kriging
from uq_surrogates.models.network.curves import WIDE, ranges, scores, skeleton
from uq_surrogates.models.network.nodes import Node

BLURRED = 0.02  # a prediction that is unsure by this share of the results' range may be unlike any true one,
BEYOND = 0.5  # and so may one that lies this share of the range beyond them
GOOD = 1e-3  # of a result's standard deviation: a Gaussian process with less left-out error needs no rival,
FAIR = 0.05  # nor, in a quick refit, one with less than this, unless a border is known
CLEAR_GAIN = 1.5  # times less error, for which a rival with no border is taken, as it is on a steep front
FAINT = 0.02  # of a result's standard deviation: noise that is small enough to linearise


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
        stds = np.outer(distances.min(axis=1).clip(0, 1), own_size(self.table.Y))
        return Belief.normal(self.table.Y[distances.argmin(axis=1)], stds)


def relative_error(regression: Regression, Y: Array) -> Array:
    """The RMS left-out error of each output, over its standard deviation."""
    units = ranges(Y)
    return np.sqrt(np.mean((regression.left_out / units) ** 2, axis=0) / (np.var(Y / units, axis=0) + TINY))


class Emulated(Node):
    """Fitted to the runs of a code: its `arguments`, each (N, d_i), and its results Y, (N,) or (N, m).

    `laws` are those of the network's inputs. With a `start`, an earlier fit of the same code, the fit is quick but
    *provisional*: it depends on that start.
    """

    failures: KDTree | None = None  # of the located arguments at which it has failed

    def __init__(
        self, code: Code, arguments: Values, Y: Array, laws: Mapping[str, Law], seed: int, start: "Emulated | None"
    ) -> None:
        self.name, _, self.sources, _ = code
        self.shape = Y.shape[1:]
        self.provisional = start is not None
        self.results = Y.reshape(len(Y), -1)
        if Y[0].size > WIDE:
            columns, self.lift = skeleton(Y)
            self.results = Y[:, columns]
        self.m = self.results.shape[1]
        self.exact: dict[bytes, int] = {}  # the runs that are taken at their word, as rows of the table

        self.krigings: list[Kriging] = []  # all that were tried, in order, for a quick refit to start from
        starts = iter(start.krigings if start and start.m == self.m else [])
        self.own_units: bool = start.own_units if start else False
        if not start and any(argument.shape[1] > MAX_VECTOR for argument in arguments.values()):
            # One unit for a whole curve keeps its flat tails flat, but drowns a part of it that is in smaller units.
            tables = [self._table(arguments, own_units, laws) for own_units in (False, True)]
            if min(len(table.X) for table, *_ in tables) >= MIN_POINTS:
                trials = [Kriging(table, seed, units) for table, units, _ in tables]
                self.own_units = bool(np.argmin([relative_error(trial, self.results).sum() for trial in trials]))
                starts = iter([trials[self.own_units]])
        table, units, inputs = self._table(arguments, self.own_units, laws)
        enough = FAIR if start and not start.emulator.has_borders else GOOD

        def fit(table: Table) -> Regression:
            """A smooth code keeps its Gaussian process, whose errors guide the designs better than a polynomial's."""
            smooth = Kriging(table, seed, units, next(starts, None))
            self.krigings.append(smooth)
            if relative_error(smooth, table.Y).max() <= enough:
                return smooth
            either = fit_either(table, inputs, seed, smooth, keep_sharp=True)
            wins = CLEAR_GAIN * relative_error(either, table.Y).sum() < relative_error(smooth, table.Y).sum()
            if wins and not either.has_borders:  # runs on the edges, once left out, flatter a polynomial
                between = among_runs(table.X, smooth.n_points, seed)
                wins = np.nansum(either.relative_squares(between)) < np.nansum(smooth.relative_squares(between))
            return either if either.has_borders or wins else smooth

        self.emulator: Emulator
        if len(table.X) >= MIN_POINTS and varies(table.X).any():
            # Where a curve is about to cross zero its sizes lie far apart too, but a logarithm only costs time there.
            crosses_zero = self.m > MAX_VECTOR and table.Y.min() < 0 < table.Y.max()
            self.emulator = fit_emulator(fit, table, inputs, try_logs=not crosses_zero)
        else:
            self.emulator = Emulator(Nearest(table, units), table, np.ones(len(table.X), bool), inputs)
        self.n_noises = self.emulator.n_noises
        self.is_loud = np.any(self.noise(table.X, table.Y).mean(axis=0) > FAINT * self.results.std(axis=0))

    def _table(self, arguments: Values, own_units: bool, laws: Mapping[str, Law]) -> tuple[Table, Array, Inputs]:
        """Read any curves in these units. Returns the runs, and the natural size and the law of each of their columns.

        A result of another code is taken to be normal, so that distances in it are plain, also beyond the runs.
        """
        self.maps = [scores(arguments[name], own_units) for name in self.sources]
        _, first, same = np.unique(np.hstack(list(arguments.values())), True, True, axis=0)
        X = self.read(arguments)[first][same.ravel()]  # replicates stay equal to the last digit
        d = X.shape[1]
        if d > MAX_FEATURES:
            raise ValueError(f"code {self.name!r} reads {d} numbers, but an emulator takes at most {MAX_FEATURES}")
        units = np.where(varies(X), np.ptp(X, axis=0), own_size(X))
        columns: list[Law] = []
        for name, to_scores in zip(self.sources, self.maps, strict=True):
            own = len(columns) + np.arange((to_scores.matrix if to_scores else arguments[name]).shape[1])
            if to_scores:
                units[own] = units[own].max()  # a curve's minor scores stay minor
            quantiles = X[:, own].mean(axis=0) + np.outer(SCORES / np.sqrt(12), units[own])
            columns += [laws.get(name) or Law(SCORES, values, (-np.inf, np.inf)) for values in quantiles.T]
        return merge_repeats(X, self.results)[0], units, Inputs(None, columns)

    def trust_runs(self) -> None:
        """Give each run's own result at its arguments, with no error, unless replicates have shown noise.

        Under discrete inputs the arguments recur, and an emulator may take an erratic dependence on them for noise.
        """
        if not self.emulator.table.deviations.any():
            self.exact = {key: row for row, key in enumerate(exact_keys(self.emulator.table.X))}
            self.n_noises = 0

    def mean(self, X: Array) -> Array:
        return self._settled(X, self.emulator.mean(X))

    def noise(self, X: Array, mean: Array) -> Array:
        return self.emulator.noise(X, mean)

    def run(self, X: Array, Z: Array) -> Array:
        return self.emulator.resting(self.emulator.run(X, Z)) if self.n_noises else self.mean(X)

    def belief(self, X: Array) -> Belief:
        mean, weights, means, stds = self.emulator.belief(X)
        stds = stds * (self._exact_rows(X) < 0)[:, None]
        return Belief(self._settled(X, mean), weights, self._settled(X, means), stds)

    def plausible(self, X: Array) -> Array:
        """Results to run the next codes on: the prediction, or the nearest recorded one if it may be unlike any.

        A blend of two branches, a smeared shock or a wild extrapolation is nothing that those codes will ever meet.
        """
        recorded = self.results
        values = self.run(X, np.random.default_rng(len(recorded)).standard_normal((len(X), 1)))
        is_curve = self.m > MAX_VECTOR
        units = ranges(recorded.ravel() if is_curve else recorded)
        distances = cdist(values / units, recorded / units, "chebyshev")
        beyond = np.abs(values - values.clip(recorded.min(axis=0), recorded.max(axis=0)))
        doubt = np.maximum(self.belief(X).rms() / BLURRED, beyond / BEYOND) / units
        is_apart = distances.min(axis=1) > 1 / len(recorded)  # by more than is usual between results
        unlike = doubt.mean(axis=1) > 1 if is_curve else (doubt.max(axis=1) > 1) & is_apart
        return np.where(unlike[:, None], recorded[distances.argmin(axis=1)], values)

    @functools.cached_property
    def located_runs(self) -> KDTree:
        return KDTree(self.emulator.locate(self.emulator.table.X))

    def fails(self, X: Array) -> Mask:
        """Whether the nearest point that was tried has failed."""
        if self.failures is None:
            return np.zeros(len(X), bool)
        points = self.emulator.locate(X)
        return self.failures.query(points)[0] < self.located_runs.query(points)[0]

    def _exact_rows(self, X: Array) -> Indices:
        """The trusted run at each point, or -1."""
        return np.array([self.exact.get(key, -1) for key in exact_keys(X)] if self.exact else [-1], dtype=np.intp)

    def _settled(self, X: Array, values: Array) -> Array:
        """The mean response at X, (..., n, m), put on the atoms and on the trusted runs that it stands for."""
        if self.m <= MAX_VECTOR and not self.n_noises:
            values = self.emulator.resting(values)
        rows = self._exact_rows(X)
        return np.where(rows[:, None] < 0, values, self.emulator.table.Y[rows])
