"""GP."""

from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from uq_surrogates.kriging.emulator import Node, in_chunks
from uq_surrogates.kriging.process import (
    MIN_RUNS,
    Array,
    Posterior,
    _check_size,
    _columns,
    _merge,
    _read_numbers,
    _read_points,
)


class GP:
    """Gaussian process regression with nothing to tune: the slides' blind-box baseline.

    The kernel, a length per input, the noise and the width of the error bars all come from the data.
    The seed picks the runs on which the search for them begins.
    """

    def __init__(self, seed: int | None = 0) -> None:
        self.seed = seed

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """X is (n, d) or (n,); y is (n,) or (n, m). Takes time n³ and memory n²."""
        names = list(X.columns) if hasattr(X, "columns") else None
        X, y = _read_numbers(X, "X"), _read_numbers(y, "y")
        X = _read_points(X, X.shape[1] if X.ndim > 1 else 1, None)
        if len(y) != len(X) or y.ndim > 2 or 0 in y.shape[1:]:
            raise ValueError(f"y has shape {y.shape}, not ({len(X)},) or ({len(X)}, m): give a row per row of X")
        _check_size("X", *X.shape)
        if (distinct := len(np.unique(X, axis=0))) < MIN_RUNS:
            raise ValueError(f"X has {distinct} distinct rows: give at least {MIN_RUNS}")
        X, y = _merge(None, (X, y))  # an exact repeat adds nothing
        self.node_ = Node(X, _columns(y), np.ptp(X, axis=0), self.seed)
        self._names, self._shape = names, y.shape[1:]
        return self

    def predict(self, X: ArrayLike) -> Array:
        """The mean, (n,) or (n, m) as y was."""
        return self._evaluate(X, with_std=False)[0]

    def posterior(self, X: ArrayLike) -> Posterior:
        """The mean, and the standard deviation of a new run about it, noise included."""
        return Posterior(*self._evaluate(X, with_std=True))

    def _evaluate(self, X: ArrayLike, with_std: bool) -> list[Array]:
        if not hasattr(self, "node_"):
            raise ValueError("the model is not fitted: call fit first")
        X = _read_points(X, len(self.node_.x_low), self._names)
        width = len(self.node_.processes[0].z) + len(self.node_.y_low)
        return in_chunks(lambda rows: self.node_.predict(rows, with_std)[: 1 + with_std], X, width, self._shape)

    def __repr__(self) -> str:
        return f"GP({self.node_})" if hasattr(self, "node_") else f"GP(seed={self.seed})"
