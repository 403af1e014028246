"""The surrogate of one code in physical units, whatever the number of its outputs."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from uq_surrogates.core.repeats import Table, merge_repeats
from uq_surrogates.core.tables import CHUNK_NUMBERS, Array, chunks, varies
from uq_surrogates.models.kriging.kernels import Nested
from uq_surrogates.models.kriging.parts import MAX_VECTOR, Part, fit_parts, mix_errors
from uq_surrogates.models.kriging.process import Sample

MIN_RUNS = 3
MAX_RUNS = 2000  # a fit takes time n³ and memory n²
MAX_FEATURES = 100  # inputs
SAME = 1e-12  # values this close differ only by rounding
WORK_ARRAYS = 8  # about as many arrays, of a number per point and run, should stay in the cache together
MIN_ROWS = 256  # for BLAS to gain speed


class Posterior(NamedTuple):
    mean: Array
    std: Array


def own_size(values: Array) -> Array:
    """The unit of a column that never varied."""
    sizes = np.abs(values).max(axis=0)
    return np.where(sizes > 0, sizes, 1)


def renumbered(tree: Nested, columns: list[int]) -> Nested:
    return columns[tree] if isinstance(tree, int) else (renumbered(tree[0], columns), renumbered(tree[1], columns))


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
        self.left_out: Array = Y - table.Y[table.inverse] + self.left_out[table.inverse]

    @classmethod
    def of_table(cls, table: Table, seed: int) -> "Emulator":
        """From runs that are already merged. `left_out` then has a row per distinct point."""
        emulator = cls.__new__(cls)
        emulator._fit(table, None, seed, None)
        return emulator

    def _fit(self, table: Table, x_units: Array | None, seed: int, start: "Emulator | None") -> None:
        self.seed = seed
        self.n_runs, m = table.Y.shape
        self.varied = varies(table.X)  # the processes see only these inputs
        self.x_low = table.X.min(axis=0)
        self.x_unit = np.maximum(np.ptp(table.X, axis=0), 0 if x_units is None else x_units)[self.varied]
        deviation = np.sqrt(table.scatter.max(axis=0))  # replicates may vary where their means do not
        self.constant = ~varies(np.vstack([table.Y, table.Y + deviation]))
        self.y_low = table.Y.min(axis=0)
        self.y_unit = np.where(self.constant, own_size(table.Y), np.ptp(table.Y, axis=0) + deviation)

        y = (table.Y - self.y_low) / self.y_unit * ~self.constant
        self.y_spread = y.std(axis=0)
        scatter = table.scatter / self.y_unit / self.y_unit * ~self.constant
        sample = Sample(self.scale(table.X), y, table.counts, scatter)
        same_inputs = start is not None and np.array_equal(start.varied, self.varied)
        self.parts: list[Part] = fit_parts(sample, seed, start.parts if start and same_inputs else None)
        self.left_out = np.empty_like(y)
        self.caution = np.empty(m)
        for part in self.parts:
            self.left_out[:, part.columns] = part.fit.left_out * self.y_unit[part.columns]
            self.caution[part.columns] = part.fit.caution
            # By Laplace's rule, after n equal runs the next differs with chance 1 / (n + 2); by how much, nothing
            # tells. But in a curve that varies, a constant column, such as the initial value, is taken at its word.
            if m <= MAX_VECTOR or self.constant.all():
                part.fit.sigma[self.constant[part.columns]] = 1 / np.sqrt(self.n_runs + 2)

    def scale(self, X: Array) -> Array:
        return (X - self.x_low)[:, self.varied] / self.x_unit

    def _pieces(self, X: Array) -> Iterator[tuple[slice, Part, Array]]:
        """Each part, with a few rows of X at a time, scaled."""
        for rows in chunks(len(X), min(WORK_ARRAYS * self.n_runs, CHUNK_NUMBERS // MIN_ROWS)):
            for part in self.parts:
                yield rows, part, self.scale(X[rows])

    def mean(self, X: Array) -> Array:
        """The predicted outputs, (n, m)."""
        y = np.empty((len(X), len(self.y_low)))
        for rows, part, x in self._pieces(X):
            y[rows, part.columns] = part.mean(x)
        return self.y_low + self.y_unit * y

    def jacobian(self, X: Array) -> Array:
        """The derivatives of the mean, (n, m, d)."""
        slopes = np.zeros((len(X), len(self.y_low), len(self.x_low)))
        for rows, part, x in self._pieces(X):
            slopes[rows, part.columns[:, None], self.varied] = part.jacobian(x) / self.x_unit
        return self.y_unit[:, None] * slopes

    def posterior(self, X: Array, cautious: bool = True) -> Posterior:
        """The mean and the standard deviation of a new run about it, both (n, m); if not cautious, its RMS error."""
        y, std = np.empty((2, len(X), len(self.y_low)))
        for rows, part, x in self._pieces(X):
            y[rows, part.columns], std[rows, part.columns] = part.posterior(x, cautious)
        # Away from the value of an input that never varied, the outputs may vary as much as they do elsewhere.
        unknown = ~np.isclose(X[:, ~self.varied], self.x_low[~self.varied], rtol=SAME, atol=0).all(axis=1)
        std[unknown] = np.hypot(std[unknown], self.y_spread)
        return Posterior(self.y_low + self.y_unit * y, self.y_unit * std)

    def expected_error(self, X: Array) -> float:
        """The RMS error to expect at these points, over the standard deviation there; the RMS of all outputs'."""
        mean, error = self.posterior(X, cautious=False)
        squares = np.mean((error / self.y_unit) ** 2, axis=0)
        variances = np.var((mean - self.y_low) / self.y_unit, axis=0) + squares
        counted = ~self.constant | self.constant.all()
        return float(np.sqrt(np.mean(squares[counted] / variances[counted])))

    @cached_property
    def _mixing(self) -> tuple[Array, list[slice]]:
        return mix_errors(self.parts)

    def errors(self, X: Array) -> Array:
        """One standard deviation of each of q independent errors, (n, m, q), so that sums of outputs come out right."""
        return self.posterior(X).std[:, :, None] * self._mixing[0]

    def covariances(self, A: Array, B: Array) -> list[tuple[slice, Array, Array, float]]:
        """For each kernel: which of the q errors it describes and, in one unit, three things about any of them.

        These are its covariance between A and B, (a, b), its variance at A, (a,), and the noise that both leave out.
        """
        pairs = zip(self._mixing[1], self.parts, strict=True)
        return [(which, *part.covariance(self.scale(A), self.scale(B))) for which, part in pairs]

    @cached_property
    def tree(self) -> Nested:
        """The inputs as nested pairs, joined in the order of their interactions in the hardest output."""
        hardest = max(self.parts, key=lambda part: part.error)
        tree = renumbered(hardest.tree(self.seed), np.flatnonzero(self.varied).tolist())
        for column in np.flatnonzero(~self.varied).tolist():
            tree = tree, column
        return tree

    def __repr__(self) -> str:
        kernels = sorted({type(part.fit.process.model.kernel).__name__.lower() for part in self.parts})
        return f"{self.n_runs} runs, {' and '.join(kernels)} kernel"
