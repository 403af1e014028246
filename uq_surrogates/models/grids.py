"""The error between the values of an input that takes only a few, as on a grid.

Each run there has neighbours at its own value, so neither a likelihood nor cross-validation sees that error. But the
model's profiles along the input show it: differences of rising order fall only as far as the grid resolves them.
"""

import numpy as np

from uq_surrogates.core.model import Model
from uq_surrogates.core.tables import Array, by_chunks, own_size, ranks

GRID_VALUES = 16  # an input with more leaves no gaps worth the name
MAX_ORDER = 8  # of the differences
N_LINES = 16  # along the input, each through a run
ON_GRID = 1e-3  # of the spacing: a point this near to a value is on it


class Grid:
    """The values of one input. `size`, (m,), is the error midway between two, and `spread` the outputs' own."""

    def __init__(self, model: Model, X: Array, column: int, values: Array) -> None:
        self.column = column
        self.values = values
        self.spacing = np.diff(values).mean() if len(values) > 1 else 1e-9 * own_size(values[:, None])[0]
        through = X[:: 1 + len(X) // N_LINES]
        lines = np.tile(through, (len(values), 1))
        lines[:, column] = np.repeat(values, len(through))
        profiles = by_chunks(model.mean, lines, model.m).reshape(len(values), len(through), -1)
        self.spread = self.size = profiles.std(axis=(0, 1))  # two values show nothing of what lies between them
        differences = np.eye(len(values))  # each row takes one divided difference
        for order in range(1, min(max(len(values) - 1, 3), len(values), MAX_ORDER + 1)):
            differences = np.diff(differences, axis=0) * self.spacing / (values[order:] - values[:-order])[:, None]
            unit_rows = differences / np.linalg.norm(differences, axis=1, keepdims=True)
            if order > 1:
                sizes = np.sqrt(np.mean(np.tensordot(unit_rows, profiles, 1) ** 2, axis=0))
                self.size = np.minimum(self.size, np.median(sizes, axis=0))

    def distance(self, x: Array) -> Array:
        """From the nearest value, in spacings."""
        distance = np.abs(x[:, None] - self.values).min(axis=1) / self.spacing
        return distance * (distance > ON_GRID)

    def std(self, X: Array) -> Array:
        """The RMS error, (n, m), to add in quadrature to the model's own."""
        return np.outer(np.minimum(2 * self.distance(X[:, self.column]), 1), self.size)


def find_grids(model: Model, X: Array) -> list[Grid]:
    """One for each input whose few values are shared, on average, by two or more points."""
    grids = []
    for column, rank in enumerate(ranks(X).T):
        if rank.max() < min(GRID_VALUES, max(len(X) // 2, 2)):
            values = np.bincount(rank, X[:, column]) / np.bincount(rank)
            grids.append(Grid(model, X, column, values))
    return grids
