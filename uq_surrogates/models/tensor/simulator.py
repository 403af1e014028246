"""The user's function for the length of one fit: a budget on top of the ledger of runs."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import tbcf
from uq_surrogates.core.inputs import Inputs
from uq_surrogates.core.runs import Runs
from uq_surrogates.core.tables import Array, Indices, Mask
from uq_surrogates.models.tensor.marginals import Marginal

logger = logging.getLogger("tbcf")

Run = Callable[[list[Array]], list[Array]]  # blocks of points (..., d) -> their outputs (..., m), in one batch

MAX_NUMBERS = 10**8  # the most coordinates, runs times d, in the points that one node asks for
GROWTH_SHARE = 0.97  # of the budget; the rest is kept back to measure the final error
LARGEST_KEY = 1e18  # fits a 64-bit integer


class BudgetSpent(Exception):
    """The next batch would exceed the budget."""


class RoundedKeys:
    """Names each point by a 64-bit hash of its coordinates, rounded to each input's resolution."""

    def __init__(self, marginals: Sequence[Marginal]) -> None:
        self.centre = np.array([marginal.median for marginal in marginals])
        self.step = np.array([marginal.resolution for marginal in marginals])
        self.salt = np.random.default_rng(0).integers(2**63, size=len(marginals))

    def __call__(self, X: Array) -> list[int]:
        steps = X - self.centre
        steps /= self.step
        np.rint(steps, out=steps).clip(-LARGEST_KEY, LARGEST_KEY, out=steps)
        return (steps.astype(np.int64) @ self.salt).tolist()  # the product wraps around


def check_size(n_numbers: float) -> None:
    if n_numbers > MAX_NUMBERS:
        raise ValueError("a node takes too many runs to hold: try a lower rank, or a tree with fewer children per node")


def cross(mask: Mask, rows: Array, columns: Array) -> Array:
    """The reference's cross, refused if it would not fit in memory."""
    check_size(rows.size * len(columns))
    return tbcf.cross(mask, rows, columns)


class Simulator:
    """A Run that calls the function only at new points, and stays within the budget.

    A fit steers by the runs that it has asked for, not by all in the ledger, so a resumed fit retraces its steps.
    """

    def __init__(self, function: Callable[[Array], Any] | None, inputs: Inputs, runs: Runs, budget: float) -> None:
        self.function = function
        self.inputs = inputs
        self.runs = runs
        self.budget = budget
        self.used: set[int] = set()  # the rows of the ledger that this fit needed,
        self.tried: set[int] = set()  # and those that it could have done without

    @property
    def left(self) -> float:
        """The runs that growth may still plan for."""
        return GROWTH_SHARE * self.budget - len(self.used) - len(self.tried)

    def outputs(self, rows: Indices | slice = slice(None)) -> Array:
        """The results, (n, m), in these rows of the ledger."""
        return self.runs.y.reshape(len(self.runs), -1)[rows]

    def __call__(self, blocks: list[Array]) -> list[Array]:
        if not blocks:
            return []
        flat = [block.reshape(-1, block.shape[-1]) for block in blocks]
        y = self.outputs(self.require(*flat))
        parts = np.split(y, np.cumsum([len(X) for X in flat])[:-1])
        return [part.reshape(*block.shape[:-1], y.shape[1]) for part, block in zip(parts, blocks, strict=True)]

    def require(self, *blocks: Array) -> Indices:
        """The ledger's row for each point of the (n, d) blocks, after making the runs that it lacks in one batch."""
        found = [self.runs.find(X) for X in blocks]
        rows = np.concatenate(found)
        if (rows < 0).any():
            lacking = np.concatenate([X[where < 0] for X, where in zip(blocks, found, strict=True)])
            new = self.runs.missing(lacking)
            if len(self.runs) + len(new) > self.budget:
                raise BudgetSpent
            if self.function is None:
                raise ValueError("more runs are needed, but the model has no function: set model.function")
            failed = self.runs.call(self.function, new)
            if len(failed):
                raise ValueError(
                    f"the function returned NaN or inf at {len(failed)} of {len(new)} points (or no full row of real "
                    f"numbers), such as {failed[0].tolist()}. The finite runs are kept: mend the function or inputs, "
                    "and fit again"
                )
            rows[rows < 0] = self.runs.find(lacking)
        self.used.update(rows.tolist())
        return rows

    def affordable(self, X: Array) -> int:
        """How many of the points, from the first on, are in the ledger or can still be run."""
        room = 0 if self.function is None else max(self.budget - len(self.runs), 0)
        return int(np.sum(np.cumsum(self.runs.find(X) < 0) <= room))

    def attempt(self, X: Array) -> None:
        """Make runs that the fit can do without: only as many as it can afford, and no matter if they fail."""
        X = X[: self.affordable(X)]
        if self.function is not None:
            for point in self.runs.call(self.function, X):
                logger.warning("the function failed at %s, so the model is not checked there", point.tolist())
        self.tried |= set(self.runs.find(X).tolist()) - self.used - {-1}
