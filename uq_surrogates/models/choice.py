"""Surrogate: a Gaussian process or a piecewise polynomial, whichever suits each output."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np
from scipy.spatial import KDTree

from uq_surrogates.core.inputs import Inputs
from uq_surrogates.core.model import Belief, Kernel, Regression
from uq_surrogates.core.repeats import Table
from uq_surrogates.core.tables import TINY, Array, Mask
from uq_surrogates.models.emulator import Emulator, fit_emulator
from uq_surrogates.models.kriging.regression import MAX_FEATURES, MAX_RUNS, Kriging
from uq_surrogates.models.piecewise.model import MEACD
from uq_surrogates.models.piecewise.robust import fit_robust
from uq_surrogates.models.regressor import Regressor
from uq_surrogates.models.sheets import with_processes

RESOLVED = 1e-5  # of an output's range: a Gaussian process that misses no run by more needs no rival
LEVEL = 1.2  # two errors are level if their ratio is under this,
LEVEL_ERRORS = 1.5  # and their difference under this many standard errors
CROWDED = 2.5  # runs that are this many times closer together than the sparsest tenth were aimed there


class Blend(Regression):
    """Two regressions of one table. Each output takes the share `weights`, (m,), of the second."""

    def __init__(self, first: Regression, second: Regression, weights: Array) -> None:
        self.first = first
        self.second = second
        self.weights = weights
        self.m = first.m
        self.margin = self._mixed(first.margin, second.margin)
        self.left_out = self._mixed(first.left_out, second.left_out)
        self.has_borders = second.has_borders

    def _mixed(self, first: Array, second: Array) -> Array:
        return (1 - self.weights) * first + self.weights * second

    def mean(self, X: Array) -> Array:
        return self._mixed(self.first.mean(X), self.second.mean(X))

    def swapped_means(self, A: Array, B: Array, groups: Sequence[Mask]) -> Iterator[Array]:
        return map(self._mixed, self.first.swapped_means(A, B, groups), self.second.swapped_means(A, B, groups))

    def belief(self, X: Array) -> Belief:
        first, second = self.first.belief(X), self.second.belief(X)
        return first.mixed_with(second, self.weights)._replace(mean=self._mixed(first.mean, second.mean))

    def noise(self, X: Array, mean: Array) -> Array:
        return self._mixed(self.first.noise(X, mean), self.second.noise(X, mean))

    def kernels(self, A: Array, B: Array) -> list[Kernel]:
        kernels = self.first.kernels(A, B)
        return [kernel._replace(columns=kernel.columns[self.weights[kernel.columns] < 1]) for kernel in kernels]

    def __repr__(self) -> str:
        shares = {0: "GP", 0.5: "the mean of GP and MEACD", 1: "MEACD"}
        used = {name: np.flatnonzero(self.weights == share) for share, name in shares.items() if share in self.weights}
        if len(used) == 1:
            return next(iter(used))
        return ", ".join(f"{name} for outputs {np.array2string(at, threshold=12)}" for name, at in used.items())


def crowded(U: Array) -> Mask:
    """Which runs, in the unit cube, lie in a crowd. Under a third of them may do so by chance, and count as none."""
    gaps = KDTree(U).query(U, [min(max(U.shape[1] + 2, 6), len(U))])[0][:, 0]
    crowd = CROWDED * gaps < np.quantile(gaps, 0.9)
    return crowd & (3 * crowd.sum() > len(U))


def piecewise_weights(smooth: Regression, piecewise: Regression, crowd: Mask) -> Array:
    """1 for each output whose left-out runs the second predicts better, else 0; but a half where the two are level.

    Both the squares and the sizes of the misses count, since a few runs at a jump would decide the squares. Across a
    jump a mean would blend the two sides, so there is none. A crowd of runs shows where accuracy is wanted, so its
    misses count twice, however small they are.
    """
    misses = np.abs([smooth.left_out, piecewise.left_out])
    misses = misses / (misses.max(axis=(0, 1)) + TINY) + RESOLVED
    errors = np.sqrt(np.sqrt(np.mean(misses**2, axis=1)) * misses.mean(axis=1))
    if crowd.any():
        errors *= np.median(misses[:, crowd], axis=1) ** 2
    gains = misses[0] ** 2 - misses[1] ** 2
    by_chance = np.abs(gains.mean(axis=0)) < LEVEL_ERRORS * gains.std(axis=0) / np.sqrt(len(gains))
    level = by_chance & (errors.max(axis=0) < LEVEL * errors.min(axis=0)) & (not piecewise.has_borders)
    return np.where(level, 0.5, errors[1] < errors[0])


def fit_either(
    table: Table, inputs: Inputs, seed: int, smooth: Kriging | None = None, keep_sharp: bool = False
) -> Regression:
    """Kriging, unless it is given, and the piecewise polynomial, as far as each takes the table. The better is kept.

    To `keep_sharp` a jump, all runs count as a crowd does: a blend has less squared error, but is never true.
    """
    n, d = table.X.shape
    if n > MAX_RUNS:
        return fit_robust(table, inputs, MEACD(seed=seed)._settings(table))
    smooth = smooth or Kriging(table, seed)
    if d > MEACD.MAX_INPUTS or (np.abs(smooth.left_out) <= RESOLVED * np.ptp(table.Y, axis=0)).all():
        return smooth
    piecewise = with_processes(fit_robust(table, inputs, MEACD(seed=seed)._settings(table)), table, seed)
    crowd = crowded(inputs.cdf(table.X)) | (keep_sharp and piecewise.has_borders)
    weights = piecewise_weights(smooth, piecewise, crowd)
    if not weights.any():
        return smooth
    return piecewise if weights.min() == 1 else Blend(smooth, piecewise, weights)


class Surrogate(Regressor):
    """The estimator for any table of runs, smooth or not. It fits `GP` and `MEACD`, and chooses output by output.

    `inputs` is a list, or a dict by name, of scipy.stats laws or (low, high) pairs; without it, the answers take the
    inputs to be uniform on the runs' bounding box. `seed` fixes everything random.
    """

    MAX_INPUTS = MAX_FEATURES

    def _fit(self, table: Table, inputs: Inputs, seed: int) -> Emulator:
        n, d = table.X.shape
        if n > MAX_RUNS and d > MEACD.MAX_INPUTS:
            raise ValueError(f"X has {n} runs of {d} inputs: give at most {MAX_RUNS}, or {MEACD.MAX_INPUTS} inputs")
        return fit_emulator(functools.partial(fit_either, inputs=inputs, seed=seed), table, inputs)
