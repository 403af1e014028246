"""The surrogate of one code in physical units, whatever the number of its outputs."""

import logging
from functools import cached_property
from typing import NamedTuple

import numpy as np

from uq_surrogates.kriging.fit import Fit, rms, sketch
from uq_surrogates.kriging.gaps import Gaps, find_gaps
from uq_surrogates.kriging.kernels import Nested, Tree
from uq_surrogates.kriging.process import TINY, Sample
from uq_surrogates.kriging.search import find_tree
from uq_surrogates.repeats import Table, merge_repeats
from uq_surrogates.tables import Array, Indices, chunks, varies

logger = logging.getLogger(__name__)

MIN_RUNS = 3
MAX_RUNS = 2000  # a fit takes time n³ and memory n²
MAX_FEATURES = 100  # inputs
MAX_VECTOR = 16  # up to this many outputs have a kernel each
MAX_KERNELS = 4  # that more outputs share
ALIKE = 1.5  # errors within this factor give no reason for another kernel
MAX_ERRORS = 16  # independent errors per kernel
NEGLIGIBLE = 1e-3  # the share of a column's error that is not worth another independent error
LOG_RUNS = 500  # a fit to as many takes seconds


class Posterior(NamedTuple):
    mean: Array
    std: Array


class Part(NamedTuple):
    """The outputs that share a kernel."""

    columns: Indices
    fit: Fit
    gaps: list[Gaps]


class Emulator:
    """Gaussian processes fitted to the runs X, (n, d), and their outputs Y, (n, m). Rows may repeat.

    `x_units`, (d,), are the natural sizes of the inputs, by default their ranges. `start` is an earlier Emulator of the
    same code, to refit quickly from. `left_out`, (n, m), holds honest out-of-sample residuals at the runs, and
    `caution`, (m,), the factor by which the standard deviations exceed the RMS error to expect.
    """

    def __init__(
        self, X: Array, Y: Array, x_units: Array | None = None, seed: int = 0, start: "Emulator | None" = None
    ) -> None:
        table = merge_repeats(X, Y)
        self._fit(table, x_units, seed, start)
        self.left_out = Y - table.Y[table.inverse] + self.left_out[table.inverse]

    @classmethod
    def of_table(cls, table: Table, seed: int) -> "Emulator":
        """From runs that are already merged. `left_out` then has a row per distinct point."""
        emulator = cls.__new__(cls)
        emulator._fit(table, None, seed, None)
        return emulator

    def _fit(self, table: Table, x_units: Array | None, seed: int, start: "Emulator | None") -> None:
        self.seed = seed
        self.x_low = table.X.min(axis=0)
        spans = np.maximum(np.ptp(table.X, axis=0) * varies(table.X), 0 if x_units is None else x_units)
        self.x_unit = np.where(spans > 0, spans, own_size(table.X))
        deviations = np.sqrt(table.scatter / table.counts[:, None])
        self.constant = ~varies(np.vstack([table.Y, table.Y + deviations]))
        self.y_low = table.Y.min(axis=0)
        self.y_unit = np.where(self.constant, own_size(table.Y), np.ptp(table.Y, axis=0) + deviations.max(axis=0))
        y = (table.Y - self.y_low) / self.y_unit * ~self.constant
        self.sample = Sample(
            self.scale(table.X), y, table.counts, (deviations / self.y_unit) ** 2 * table.counts[:, None]
        )

        n, m = y.shape
        if start is not None and (m <= MAX_VECTOR or start.is_recent(n, self.constant)):
            fits = [(columns, Fit(self.sample.outputs(columns), seed, fit.choice)) for columns, fit, _ in start.parts]
        elif m <= MAX_VECTOR:
            fits = [(columns, Fit(self.sample.outputs(columns), seed)) for columns in np.arange(m)[:, None]]
        else:
            fits = share_kernels(self.sample, self.constant, seed)
        self.parts = [Part(columns, fit, find_gaps(fit.process, self.sample.x)) for columns, fit in fits]
        self.left_out = np.empty((n, m))
        self.caution = np.empty(m)
        for columns, fit in fits:
            self.left_out[:, columns] = fit.left_out * self.y_unit[columns]
            self.caution[columns] = fit.caution

        # By Laplace's rule, after n equal runs the next differs with chance 1 / (n + 2); by how much, nothing tells.
        # But a constant column of a curve that varies, such as its initial value, is taken for one.
        if m <= MAX_VECTOR or self.constant.all():
            for columns, fit in fits:
                fit.sigma[self.constant[columns]] = 1 / np.sqrt(n + 2)

    def is_recent(self, n: int, constant: Array) -> bool:
        return all(fit.choice.is_recent(n) for _, fit, _ in self.parts) and (constant == self.constant).all()

    def scale(self, X: Array) -> Array:
        return (X - self.x_low) / self.x_unit

    def chunks(self, X: Array) -> list[slice]:
        return list(chunks(len(X), 4 * len(self.sample.x)))

    def mean(self, X: Array) -> Array:
        """The predicted outputs, (n, m)."""
        x = self.scale(X)
        y = np.empty((len(X), len(self.y_low)))
        for rows in self.chunks(X):
            for columns, fit, _ in self.parts:
                y[rows, columns] = fit.process.mean(x[rows])
        return self.y_low + self.y_unit * y

    def jacobian(self, X: Array) -> Array:
        """The derivatives of the mean, (n, m, d)."""
        slopes = np.empty((len(X), len(self.y_low), len(self.x_low)))
        for columns, fit, _ in self.parts:
            slopes[:, columns] = fit.process.jacobian(self.scale(X))
        return self.y_unit[:, None] * slopes / self.x_unit

    def posterior(self, X: Array) -> Posterior:
        """The mean and the standard deviation of a new run about it, both (n, m)."""
        x = self.scale(X)
        y, spread = np.empty((2, len(X), len(self.y_low)))
        for rows in self.chunks(X):
            for columns, fit, gaps in self.parts:
                y[rows, columns], std = fit.posterior(x[rows])
                for gap in gaps:
                    std = np.hypot(std, gap.std(x[rows]))
                spread[rows, columns] = std
        return Posterior(self.y_low + self.y_unit * y, self.y_unit * spread)

    def expected_error(self, X: Array) -> float:
        """The RMS error to expect at these points, over the standard deviation there; the RMS of all outputs'."""
        mean, std = self.posterior(X)
        squares = np.mean((std / self.caution / self.y_unit) ** 2, axis=0)
        variances = np.var((mean - self.y_low) / self.y_unit, axis=0) + squares
        counted = ~self.constant | self.constant.all()
        return float(np.sqrt(np.mean(squares[counted] / variances[counted])))

    def errors(self, X: Array) -> Array:
        """One standard deviation of each of q independent errors, (n, m, q), so that sums of outputs come out right."""
        return self.posterior(X).std[:, :, None] * self._mixing[0]

    def covariances(self, A: Array, B: Array) -> list[tuple[slice, Array, Array, float]]:
        """For each kernel: which of the q errors it describes, and in one unit, three things about any of them.

        These are its covariance between A and B, (a, b), its variance at A, (a,), and the noise that both leave out.
        """
        terms = []
        for which, (_, fit, _) in zip(self._mixing[1], self.parts, strict=True):
            covariance, variance = fit.process.covariance(self.scale(A), self.scale(B))
            terms.append((which, covariance, variance, fit.process.factor.noise + fit.process.factor.jitter))
        return terms

    @cached_property
    def _mixing(self) -> tuple[Array, list[slice]]:
        """How much of each independent error an output has, (m, q) with rows of length 1, and each kernel's errors.

        The outputs' errors are correlated as their leave-one-out misses are. Each kernel in turn adds the principal
        directions of its misses that the earlier kernels leave: a Cholesky factorisation by blocks.
        """
        n, m = self.sample.y.shape
        misses = np.empty((n, m))
        for columns, fit, _ in self.parts:
            misses[:, columns] = fit.misses / (np.linalg.norm(fit.misses, axis=0) + TINY)
        blocks = []
        which = []
        for columns, _, _ in self.parts:
            directions, sizes, _ = np.linalg.svd(misses[:, columns], full_matrices=False)
            directions = directions[:, :MAX_ERRORS] * (sizes[:MAX_ERRORS] > NEGLIGIBLE)
            block = misses.T @ directions
            misses -= directions @ block.T
            block[columns, 0] += np.sqrt(TINY)  # an output with no misses still has an error
            first = which[-1].stop if which else 0
            which.append(slice(first, first + block.shape[1]))
            blocks.append(block)
        mixing = np.hstack(blocks)
        return mixing / np.linalg.norm(mixing, axis=1, keepdims=True), which

    @cached_property
    def tree(self) -> Nested:
        """The inputs as nested pairs, joined in the order of their interactions in the hardest output."""
        if len(self.x_low) == 1:
            return 0
        columns, fit, _ = max(self.parts, key=lambda part: rms(part.fit.left_out))
        model = fit.process.model
        if isinstance(model.kernel, Tree):
            return model.kernel.nested
        return find_tree(model, sketch(self.sample.outputs(columns)), self.seed).nested

    def __repr__(self) -> str:
        kernels = sorted({type(fit.process.model.kernel).__name__.lower() for _, fit, _ in self.parts})
        return f"{len(self.sample.x)} runs, {' and '.join(kernels)} kernel"


def own_size(values: Array) -> Array:
    """The unit of a column that never varied."""
    sizes = np.abs(values).max(axis=0)
    return np.where(sizes > 0, sizes, 1)


def share_kernels(sample: Sample, constant: Array, seed: int) -> list[tuple[Indices, Fit]]:
    """A few kernels for many outputs.

    The outputs that are predicted worst decide a shared kernel. So they keep it, and the others get one of their own.
    """
    fits = []
    columns = np.arange(len(constant))
    while True:
        fit = Fit(sample.outputs(columns), seed)
        errors = rms(fit.left_out, axis=0)
        worst = constant[columns]
        if not worst.all():
            worst = worst | (errors * ALIKE >= np.sqrt(errors.max() * np.median(errors[~worst])))
        if worst.all() or len(fits) + 1 == MAX_KERNELS:
            return [*fits, (columns, fit)]
        fits.append((columns[worst], Fit(sample.outputs(columns[worst]), seed, fit.choice)))
        columns = columns[~worst]
