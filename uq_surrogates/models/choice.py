"""Surrogate: a Gaussian process or a piecewise polynomial, whichever suits each output."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np

from uq_surrogates.core.inputs import Inputs
from uq_surrogates.core.model import Belief, Kernel, Regression
from uq_surrogates.core.repeats import Table
from uq_surrogates.core.tables import TINY, Array, Mask
from uq_surrogates.models.emulator import Emulator, fit_emulator
from uq_surrogates.models.kriging.regression import MAX_FEATURES, MAX_RUNS, Kriging
from uq_surrogates.models.piecewise.model import MEACD
from uq_surrogates.models.piecewise.robust import fit_robust
from uq_surrogates.models.regressor import Regressor

RESOLVED = 1e-5  # of the standard deviation: a Gaussian process with less error needs no rival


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

    @property
    def strays(self) -> Mask:
        return self.second.strays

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


def risks(regression: Regression, table: Table, inputs: Inputs, seed: int) -> Array:
    """The log of each output's error, by the regression's own belief and by its left-out runs in equal parts."""
    expected = np.nan_to_num(regression.relative_squares(inputs.draw(2**10, np.random.default_rng(seed))))
    left_out = np.mean((regression.left_out / (table.Y.std(axis=0) + TINY)) ** 2, axis=0)
    return np.log(np.maximum([expected, left_out], RESOLVED**2)).mean(axis=0) / 2


def fit_either(table: Table, inputs: Inputs, seed: int, smooth: Kriging | None = None) -> Regression:
    """Kriging, unless it is given, and the piecewise polynomial, as far as each takes the table. The better is kept."""
    n, d = table.X.shape
    if n > MAX_RUNS:
        return fit_robust(table, inputs, MEACD(seed=seed)._settings(table))
    smooth = smooth or Kriging(table, seed)
    smooth_risks = risks(smooth, table, inputs, seed)
    if d > MEACD.MAX_INPUTS or smooth_risks.max() <= np.log(1.01 * RESOLVED):
        return smooth
    piecewise = fit_robust(table, inputs, MEACD(seed=seed)._settings(table))
    weights = 1.0 * (risks(piecewise, table, inputs, seed) < smooth_risks)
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
