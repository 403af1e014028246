"""Inputs that are drawn together, as the rows of a table, and the checks on a correlation matrix."""

import math
from typing import Any

import numpy as np
from scipy import special

from uq_surrogates.core.tables import Array, column_names, pick_columns, read_numbers

MATRIX_ROUNDING = 1e-8  # by which a correlation matrix may be off


class Rows:
    """The table `values`, (n, k), of the inputs at the positions `columns`. Every row is as likely as any other.

    The rows are sorted into slabs by the first column, each slab into smaller ones by the second, and so on. Each score
    picks a slab within the last. So near scores give near rows, which Sobol points and the search for rare events need.
    """

    def __init__(self, columns: list[int], values: Array) -> None:
        n, k = values.shape
        self.columns = columns
        slabs = math.floor(n ** (1 / k)) + 1  # into which each is cut
        self.sizes = [1]  # of a slab, before each score
        while self.sizes[0] < n:
            self.sizes.insert(0, slabs * self.sizes[0])
        values = values[np.lexsort(values.T)]
        for j, size in enumerate(self.sizes[:-1]):
            values = values[np.lexsort([values[:, j], np.arange(n) // size])]
        self.values = values

    def from_scores(self, Z: Array) -> Array:
        first = np.zeros(len(Z), int)  # row of the slab
        for u, size, inner in zip(special.ndtr(Z).T, self.sizes, self.sizes[1:], strict=False):
            count = np.minimum(size, len(self.values) - first)
            first += np.minimum(u * count, count - 1).astype(int) // inner * inner
        return self.values[first]

    def without(self, columns: Any) -> list["Rows"]:
        """The table of the other columns, if there are any."""
        kept = [j for j, column in enumerate(self.columns) if column not in columns]
        return [Rows([self.columns[j] for j in kept], self.values[:, kept])] if kept else []


def read_correlation(given: Any, d: int, names: list[Any] | None) -> Array:
    """A (d, d) correlation matrix. A DataFrame is read by name."""
    if names and hasattr(given, "loc") and column_names(given) != list(range(d)):
        given = pick_columns(given.reindex(names) if set(names) <= set(given.index) else given, names, "correlation")
    matrix = read_numbers(given, "correlation")
    if matrix.shape != (d, d):
        raise ValueError(f"correlation has shape {matrix.shape}: give a row and a column for each of the {d} inputs")
    if np.abs(matrix - matrix.T).max() > MATRIX_ROUNDING or np.abs(matrix.diagonal() - 1).max() > MATRIX_ROUNDING:
        raise ValueError("correlation must be symmetric, with ones on its diagonal")
    if np.linalg.eigvalsh(matrix)[0] < -MATRIX_ROUNDING / 2:
        raise ValueError("correlation has a negative eigenvalue, so no inputs can have it: weaken some of its entries")
    return np.where(np.abs(matrix) > MATRIX_ROUNDING, matrix, 0)
