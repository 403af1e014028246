"""Gaussian processes in physical units, whatever the number of outputs."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from uq_surrogates.core.model import Belief, Kernel, Regression
from uq_surrogates.core.repeats import Table
from uq_surrogates.core.tables import Array, Mask, chunks, own_size, varies
from uq_surrogates.models.kriging.kernels import Nested
from uq_surrogates.models.kriging.parts import Part, fit_parts
from uq_surrogates.models.kriging.process import Sample
from uq_surrogates.models.kriging.tails import Tails, compress

MAX_RUNS = 2000  # a fit takes time n³ and memory n²
MAX_FEATURES = 100  # inputs


def renumbered(tree: Nested, columns: list[int]) -> Nested:
    return columns[tree] if isinstance(tree, int) else (renumbered(tree[0], columns), renumbered(tree[1], columns))


class Kriging(Regression):
    """Gaussian processes fitted to a table.

    `x_units`, (d,), are the natural sizes of the inputs, by default their ranges. `start` is an earlier fit of the same
    simulator, to refit quickly from.
    """

    def __init__(self, table: Table, seed: int, x_units: Array | None = None, start: "Kriging | None" = None) -> None:
        self.seed = seed
        self.n_runs, self.m = table.Y.shape
        self.used = varies(table.X)  # the processes see only these inputs
        self.x_low = table.X.min(axis=0)
        self.x_unit = np.maximum(np.ptp(table.X, axis=0), 0 if x_units is None else x_units)[self.used]
        deviation = np.sqrt(table.scatter.max(axis=0))  # replicates may vary where their means do not
        self.constant = ~varies(np.vstack([table.Y, table.Y + deviation]))
        self.y_low = table.Y.min(axis=0)
        self.y_unit = np.where(self.constant, own_size(table.Y), np.ptp(table.Y, axis=0) + deviation)

        y = (table.Y - self.y_low) / self.y_unit * ~self.constant
        scatter = table.scatter / self.y_unit / self.y_unit * ~self.constant
        sample = Sample(self.scale(table.X, {}), y, table.counts, scatter)
        same_inputs = start is not None and np.array_equal(start.used, self.used)
        self.parts: list[Part] = fit_parts(sample, seed, start.parts if start and same_inputs else None)
        self.left_out = np.empty_like(y)
        self.margin = np.empty(self.m)
        for part in self.parts:
            self.left_out[:, part.columns] = part.fit.left_out * self.y_unit[part.columns]
            self.margin[part.columns] = part.fit.margin

    def scale(self, X: Array, tails: Tails) -> Array:
        return compress((X - self.x_low)[:, self.used] / self.x_unit, tails)

    def _pieces(self, X: Array) -> Iterator[tuple[slice, Part, Array]]:
        """Each part, with a few rows of X at a time, scaled."""
        for part in self.parts:
            x = self.scale(X, part.tails)
            for rows in chunks(len(X), 4 * self.n_runs):
                yield rows, part, x[rows]

    def mean(self, X: Array) -> Array:
        y = np.empty((len(X), self.m))
        for rows, part, x in self._pieces(X):
            y[rows, part.columns] = part.fit.process.mean(x)
        return self.y_low + self.y_unit * y

    def swapped_means(self, A: Array, B: Array, groups: Sequence[Mask]) -> Iterator[Array]:
        y = np.empty((len(groups), len(A), self.m))
        groups = [group[self.used] for group in groups]
        for (rows, part, xa), (_, _, xb) in zip(self._pieces(A), self._pieces(B), strict=True):
            y[:, rows, part.columns] = part.fit.process.swapped_means(xa, xb, groups)
        return (self.y_low + self.y_unit * each for each in y)

    def belief(self, X: Array) -> Belief:
        y, std = np.empty((2, len(X), self.m))
        for rows, part, x in self._pieces(X):
            y[rows, part.columns], std[rows, part.columns] = part.fit.posterior(x)
        return Belief.normal(self.y_low + self.y_unit * y, self.y_unit * std)

    def noise(self, X: Array, mean: Array) -> Array:
        noise = np.empty_like(mean)
        y = (mean - self.y_low) / self.y_unit
        for part in self.parts:
            noise[:, part.columns] = part.fit.noise(y[:, part.columns])
        return self.y_unit * noise

    def kernels(self, A: Array, B: Array) -> list[Kernel]:
        return [
            Kernel(columns, *fit.process.covariance(self.scale(A, tails), self.scale(B, tails)))
            for columns, tails, fit in self.parts
        ]

    @cached_property
    def tree(self) -> Nested:
        """The inputs as nested pairs, joined in the order of their interactions in the hardest output."""
        hardest = max(self.parts, key=lambda part: part.error)
        tree = renumbered(hardest.fit.tree(self.seed), np.flatnonzero(self.used).tolist())
        for column in np.flatnonzero(~self.used).tolist():
            tree = tree, column
        return tree

    def __repr__(self) -> str:
        kernels = sorted({type(part.fit.process.model.kernel).__name__.lower() for part in self.parts})
        return f"GP with a {' and a '.join(kernels)} kernel"
