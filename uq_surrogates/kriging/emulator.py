"""One code."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist

from uq_surrogates.kriging.process import (
    EPS,
    MAX_LEVELS,
    MAX_VECTOR,
    MIN_RUNS,
    N_SCORES,
    TINY,
    Array,
    Process,
    embed,
    fit_process,
    matern52,
)


def principal_axes(curves: Array) -> Array:
    """The few orthonormal directions, (m, q), in which the curves differ most."""
    _, sizes, axes = np.linalg.svd(curves - curves.mean(axis=0), full_matrices=False)
    return axes[: np.clip(np.sum(sizes > 1e-3 * sizes[0]), 1, N_SCORES)].T


def in_units(values: Array, units: Array) -> Array:
    """values / units, and 0 in a constant column, whose unit is 0."""
    return values / np.where(units > 0, units, np.inf)


def column_units(values: Array) -> Array:
    """The range of each column. A curve's columns share the widest range, so that its flat tails stay flat."""
    spans = np.ptp(values, axis=0)
    spans[spans <= 4 * EPS * np.abs(values).max(axis=0)] = 0  # constant but for rounding
    if len(spans) <= MAX_VECTOR:
        return spans
    # Quantities in different units may be laid end to end: the range jumps there, and the columns are unrelated.
    shapes = in_units(values - values.mean(axis=0), spans)
    shapes /= np.linalg.norm(shapes, axis=0) + TINY
    unrelated = np.abs(np.sum(shapes[:, 1:] * shapes[:, :-1], axis=0)) < 0.99
    jumps = np.maximum(spans[1:], spans[:-1]) > 10 * np.minimum(spans[1:], spans[:-1])
    pieces = np.split(spans, 1 + np.flatnonzero(jumps & unrelated))
    return np.concatenate([np.full(len(piece), piece.max()) for piece in pieces])


class Gaps:
    """The error between the levels of an input that takes only a few values, as on a grid.

    Each run there has neighbours at its own level, so neither the likelihood nor cross-validation sees that
    error. A process along this input alone, with a run per level, does.
    """

    def __init__(self, process: Process, x: Array, column: int, levels: Array) -> None:
        self.column, self.levels, self.along = column, levels, None
        if len(levels) < MIN_RUNS:
            self.size = process.predict(x)[0].std(axis=0)
            return
        rows = x[:: 1 + len(x) // 8]
        lines = np.tile(rows, (len(levels), 1))  # through a few of the runs, at every level
        lines[:, column] = np.repeat(levels, len(rows))
        profiles = process.predict(lines)[0].reshape(len(levels), -1)
        if len(levels) > 5:
            self.along = fit_process(levels[:, None], profiles - profiles.min(axis=0), seed=0)
        else:  # too few to choose hyperparameters by: take a length of 1/e of the range, and no bends or noise
            self.along = Process(levels[:, None], profiles, matern52, np.array([-1, 0, -np.inf, 0]))
        self.size = np.sqrt(np.mean(self.along.sigma.reshape(len(rows), -1) ** 2, axis=0))

    def std(self, x: Array) -> Array:
        """The standard deviation, (n, m), to add in quadrature to that of the process."""
        u = x[:, [self.column]]
        distance = np.abs(u - self.levels).min(axis=1, keepdims=True)
        if self.along is not None:
            spread = self.along.spread(self.along.correlate(embed(u, self.along.theta)[0])[0])
        else:  # away from one or two levels, the output may vary as much as it does elsewhere
            spread = np.minimum(4 * distance, 1) if len(self.levels) == 2 else np.ones_like(u)
        return self.size * spread * (distance > 1e-12)  # at a level, nothing is added


def find_gaps(process: Process, x: Array) -> list[Gaps]:
    """Gaps for each input whose few levels are shared, on average, by two or more distinct points."""
    most = min(MAX_LEVELS, max(len(np.unique(x, axis=0)) // 2, 2))
    levels = [np.unique(column) for column in x.round(13).T]  # values that differ by rounding are one level
    return [Gaps(process, x, column, values) for column, values in enumerate(levels) if len(values) <= most]


class Node:
    """The surrogate of one code, in physical units: a process per output, or one for a whole curve."""

    def __init__(self, X: Array, Y: Array, x_spans: Array, seed: int | None) -> None:
        """X is (n, d) and Y is (n, m). x_spans are the units of X; an input that never varied takes its own size."""
        sizes = np.abs(X).max(axis=0)
        self.x_low, self.x_unit = X.min(axis=0), np.where(x_spans > 4 * EPS * sizes, x_spans, sizes + (sizes == 0))
        self.y_low, self.y_unit = Y.min(axis=0), column_units(Y)
        y = in_units(Y - self.y_low, self.y_unit)
        blocks = np.hsplit(y, y.shape[1]) if y.shape[1] <= MAX_VECTOR else [y]
        x = self.scale(X)
        self.processes = [fit_process(x, block, seed) for block in blocks]
        self.gaps = [find_gaps(process, x) for process in self.processes]

    def scale(self, X: Array) -> Array:
        return (np.asfortranarray(X) - self.x_low) / self.x_unit  # long columns are quicker to sweep than short rows

    def predict(self, X: Array, with_std: bool = False, with_jacobian: bool = False) -> tuple[Array, Any, Any]:
        """As Process.predict, for all the outputs."""
        x = self.scale(X)
        means, stds, jacobians = zip(*(p.predict(x, with_std, with_jacobian) for p in self.processes), strict=True)
        for std, gaps in zip(stds, self.gaps, strict=True):
            for gap in gaps if with_std else ():
                np.hypot(std, gap.std(x), out=std)
        return (
            self.y_low + self.y_unit * np.hstack(means),
            self.y_unit * np.hstack(stds) if with_std else None,
            self.y_unit[:, None] * np.hstack(jacobians) / self.x_unit if with_jacobian else None,
        )

    def __repr__(self) -> str:
        kernels = "/".join(sorted({process.kernel.__name__ for process in self.processes}))
        return f"{len(self.processes[0].z)} runs, {kernels} kernel"


def in_chunks(
    work: Callable[[Array], tuple[Array, ...]], X: Array, width: int, shape: tuple[int, ...], draws: int = 1
) -> list[Array]:
    """work(X) as arrays (n, *shape), a few rows at a time. Each row of X becomes `draws` rows of that width."""
    rows = max(2**17 // width, 256) // draws  # a megabyte stays in cache, but BLAS needs some rows to gain speed
    results: list[Array] = []
    for start in range(0, max(len(X), 1), rows):
        parts = work(X[start : start + rows])
        results = results or [np.empty((len(X), *shape)) for _ in parts]
        for result, part in zip(results, parts, strict=True):
            result[start : start + rows] = part.reshape(-1, *shape)
    return results


class Emulator:
    """The surrogate of one code, in physical units. X is (n, d) and Y is (n, m); rows may repeat.

    `x_units`, (d,), are the natural sizes of the inputs, by default their ranges. `start` is an earlier Emulator of
    the same code, to refit quickly from.
    """

    def __init__(
        self, X: Array, Y: Array, x_units: Array | None = None, seed: int | None = 0, start: "Emulator | None" = None
    ) -> None:
        self._node = Node(X, Y, np.ptp(X, axis=0) if x_units is None else x_units, seed)
        self.tree: Any = 0
        for column in range(1, X.shape[1]):
            self.tree = (self.tree, column)
        order = [np.lexsort([*X.T, block.sum(axis=1)]) for block in np.hsplit(Y, len(self._node.processes))]
        residuals = [p.alpha / np.sum(np.linalg.inv(p.L) ** 2, axis=0)[:, None] for p in self._node.processes]
        self.left_out = self._node.y_unit * np.hstack([r[o.argsort()] for r, o in zip(residuals, order, strict=True)])

    def mean(self, X: Array) -> Array:
        """The predicted outputs, (n, m)."""
        return self._node.predict(X)[0]

    def jacobian(self, X: Array) -> Array:
        """The derivatives of the mean, (n, m, d)."""
        return self._node.predict(X, with_jacobian=True)[2]

    def posterior(self, X: Array) -> tuple[Array, Array]:
        """The mean and the standard deviation of a new run about it, both (n, m)."""
        return self._node.predict(X, with_std=True)[:2]

    def errors(self, X: Array) -> Array:
        """One standard deviation of each of q independent errors, (n, m, q)."""
        std = self.posterior(X)[1]
        return std[:, :, None] * np.eye(std.shape[1])

    def covariances(self, A: Array, B: Array) -> list[tuple[slice, Array, Array, float]]:
        """Per kernel: the errors that share it, their covariance (a, b), their variance (a,) and their noise."""
        terms = []
        for i, process in enumerate(self._node.processes):
            za, zb = (embed(self._node.scale(X), process.theta)[0] for X in (A, B))
            (va, ta), (vb, tb) = (process.explain(process.correlate(z)[0]) for z in (za, zb))
            covariance = process.kernel(cdist(za, zb, "sqeuclidean"))[0] - va @ vb.T + np.outer(ta, tb)
            variance = np.maximum(1 - np.sum(va**2, axis=1) + ta**2, 0)
            terms.append((slice(i, i + process.alpha.shape[1]), covariance, variance, process.nugget))
        return terms
