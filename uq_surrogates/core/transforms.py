"""The units in which a regression is fitted: an output as it is, or its logarithm."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from uq_surrogates.core.model import Belief, Kernel, Regression
from uq_surrogates.core.repeats import Table
from uq_surrogates.core.tables import TINY, Array, Mask

Fitter = Callable[[Table], Regression]

DECADES = 30  # an output of one sign whose sizes differ by this factor is tried through its logarithm too
SMALL_ERROR = 1e-3  # unless its smallest tenth is already predicted within this share of its own size
MOST_LOG_ERROR = 1.5  # a larger one only says that the size is not known
MOST_LOG_RISE = 50  # a prediction's logarithm passes the largest run's by at most this, and at most the runs' range


def over_decades(Y: Array) -> Mask:
    """The columns that have one sign, and sizes far apart."""
    one_sign = (Y > 0).all(axis=0) | (Y < 0).all(axis=0)
    return one_sign & (np.abs(Y).max(axis=0) > DECADES * np.abs(Y).min(axis=0))


def logarithm(Y: Array, columns: Mask) -> Array:
    return np.where(columns, np.log(np.abs(Y) + TINY), Y)


class Logarithmic(Regression):
    """A regression that sees log |y| in some columns."""

    def __init__(self, fit: Fitter, table: Table, columns: Mask) -> None:
        self.columns = columns
        self.signs = np.sign(table.Y[0])
        logs = table.with_runs(logarithm(table.runs, columns))
        self.inner = fit(logs)
        self.ceiling = logs.Y.max(axis=0) + np.minimum(np.ptp(logs.Y, axis=0), MOST_LOG_RISE)
        self.m = self.inner.m
        self.margin = self.inner.margin
        self.has_borders = self.inner.has_borders
        self.left_out = table.Y - self._physical(table.X, logs.Y - self.inner.left_out)

    @property
    def unwrapped(self) -> Regression:
        return self.inner

    def _physical(self, X: Array, logs: Array, mean: Array | None = None) -> Array:
        """The mean of a new run whose logarithm has the mean `logs`, (..., n, m)."""
        noise = np.minimum(self.inner.noise(X, logs if mean is None else mean), MOST_LOG_ERROR)
        sizes = np.exp(self.columns * np.minimum(logs + noise**2 / 2, self.ceiling))
        return np.where(self.columns, self.signs * sizes, logs)

    def mean(self, X: Array) -> Array:
        return self._physical(X, self.inner.mean(X))

    def swapped_means(self, A: Array, B: Array, groups: Sequence[Mask]) -> Iterator[Array]:
        for group, logs in zip(groups, self.inner.swapped_means(A, B, groups), strict=True):
            yield self._physical(np.where(group, B, A), logs)

    def belief(self, X: Array) -> Belief:
        """Each part is as wide as the longer side of its 95% interval."""
        mean, weights, means, stds = self.inner.belief(X)
        means = self._physical(X, means, mean)
        stds = np.where(self.columns, np.abs(means) * np.expm1(2 * np.minimum(stds, MOST_LOG_ERROR)) / 2, stds)
        return Belief(self._physical(X, mean), weights, means, stds)

    def noise(self, X: Array, mean: Array) -> Array:
        noise = self.inner.noise(X, logarithm(mean, self.columns))
        return np.where(self.columns, np.abs(mean) * np.sqrt(np.expm1(np.minimum(noise, MOST_LOG_ERROR) ** 2)), noise)

    def kernels(self, A: Array, B: Array) -> list[Kernel]:
        return self.inner.kernels(A, B)

    def __repr__(self) -> str:
        return f"{self.inner!r} of the logarithm"


def in_best_scale(fit: Fitter, table: Table) -> Regression:
    """Each output as it is or through its logarithm, whichever predicts the left-out runs better."""
    plain = fit(table)
    smallest = np.argsort(np.abs(table.Y), axis=0)[: 1 + len(table.Y) // 10]
    missed = np.take_along_axis(np.abs(plain.left_out) > SMALL_ERROR * np.abs(table.Y), smallest, 0)
    columns = over_decades(table.runs) & (missed.mean(axis=0) >= 1 / 2)
    if not columns.any():
        return plain
    logarithmic = Logarithmic(fit, table, columns)
    gains = np.abs(logarithmic.left_out).mean(axis=0) < np.abs(plain.left_out).mean(axis=0)
    gains &= np.sqrt(np.mean(np.where(columns, logarithmic.inner.left_out, 0) ** 2, axis=0)) < MOST_LOG_ERROR
    if not (columns & gains).any():
        return plain
    return logarithmic if gains[columns].all() else Logarithmic(fit, table, columns & gains)
