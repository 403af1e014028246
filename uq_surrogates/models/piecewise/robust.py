"""The robust method from end to end: take out the outliers, find one partition, and fit each group of outputs on it."""

import copy
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import special

from meacd import Array, Indices, Mask
from uq_surrogates.answers.surface import Outlook
from uq_surrogates.core.coverage import new_points
from uq_surrogates.core.inputs import Inputs
from uq_surrogates.core.repeats import Table
from uq_surrogates.models.piecewise.error import expected_error
from uq_surrogates.models.piecewise.fit import Fit, assemble, refit
from uq_surrogates.models.piecewise.outliers import LEAST_MISS, find_outliers, lone_strays
from uq_surrogates.models.piecewise.outputs import FEW, Outputs, group_outputs, leading_components
from uq_surrogates.models.piecewise.partition import Partition
from uq_surrogates.models.piecewise.search import Settings, find_elements, observe
from uq_surrogates.models.piecewise.units import Units, robust_units

QUIET = 0.003  # of an output's variance: outputs whose median squared error is below this count alike in the search
OWN_GAIN = 0.5  # an output leaves the shared partition only to cut its squared error to this share
ERROR_POINTS = (2**11, 2**15)  # over which the error is averaged: the more if ...
CROWDED = 0.25  # ... the fewer give under this share of the left-out error


class RobustFit(NamedTuple):
    """The model of N runs, on x and in the user's units of y."""

    shared: Fit  # of all the outputs together: it holds the partition
    parts: list[Fit]  # for each group of outputs, on that partition, on one element or on its own
    sizes: Array  # the standard deviation of each group, which its part takes for 1
    outputs: Outputs
    labels: Indices  # (N,)
    strays: Mask  # (N,)
    misses: Array  # (outliers, m): the prediction less y at each
    loo_error: float  # in the units of y²

    @property
    def astray(self) -> float:
        """The share of the runs that were outliers."""
        return len(self.misses) / len(self.labels)

    @property
    def degrees(self) -> list[int]:
        """The highest in each shared element, over the groups of outputs that use it."""
        fits = [part for part in self.parts if part.gate is self.shared.gate] or [self.shared]
        return np.max([[model.degree for model in fit.models] for fit in fits], axis=0).tolist()

    def components(self, x: Array) -> Array:
        """The prediction of f, (n, q)."""
        return np.hstack([size * part(x) for part, size in zip(self.parts, self.sizes, strict=True)])

    def __call__(self, x: Array) -> Array:
        return self.outputs.offset + np.dot(self.components(x), self.outputs.mixing)

    def element(self, x: Array) -> Indices:
        return self.shared.element(x)

    def mixture(self, x: Array) -> tuple[Array, Array, Array]:
        """The belief about f: weights (k, n), means and stds (k, n, q), with a part for each shared element.

        For a group on a partition of its own, one normal law stands for its whole mixture.
        """
        weights = np.ones((1, len(x)))
        beliefs = []
        for part in self.parts:
            belief = Outlook(*part.outlook(x))
            if part.gate is self.shared.gate:
                weights = belief.weights
            else:
                belief = Outlook.normal(belief.likeliest(), np.sqrt(belief.average(belief.errors(np.ones(1)) ** 2)))
            beliefs.append(belief)
        means = []
        stds = []
        for belief, size in zip(beliefs, self.sizes, strict=True):
            shape = (*weights.shape, belief.means.shape[2])
            means.append(np.broadcast_to(size * belief.means, shape))
            stds.append(np.broadcast_to(size * belief.stds, shape))
        return weights, np.dstack(means), np.dstack(stds)

    def outlook(self, x: Array) -> tuple[Array, Array, Array]:
        """The same about y. A last part stands for a surprise, if there were outliers or if all runs were equal."""
        weights, means, stds = self.mixture(x)
        means = self.outputs.offset + means @ self.outputs.mixing
        stds = np.sqrt(stds**2 @ self.outputs.mixing**2)
        if self.astray:  # a new run goes astray as often and as far
            chance = self.astray
            shift = -self.misses.mean(0)
            spread = self.misses.std(0)
        elif not self.outputs.scale.any():  # Laplace's rule of succession, and for want of a scale the value itself
            chance = 1 / (len(self.labels) + 2)
            shift = 0
            spread = np.where(self.outputs.offset == 0, 1, np.abs(self.outputs.offset))
        else:
            return weights, means, stds
        weights = np.vstack([(1 - chance) * weights, np.full(len(x), chance)])
        means = np.vstack([means, self(x)[None] + shift])
        stds = np.vstack([stds, np.broadcast_to(spread, stds[:1].shape)])
        return weights, means, stds

    def confidence(self, x: Array) -> Array:
        """The probability that each prediction is within the margin of a new run, (n,)."""
        weights, means, stds = self.mixture(x)
        margin = np.linalg.norm(self.sizes * [part.margin for part in self.parts])
        gaps = np.linalg.norm(means - self.components(x), axis=2)
        spread = np.linalg.norm(stds, axis=2)
        close = special.ndtr((margin - gaps) / spread) - special.ndtr((-margin - gaps) / spread)
        return np.minimum((weights * close).sum(0), 1 - self.astray)

    def with_gate(self, classifier: Any) -> Self:
        parts = [part._replace(gate=classifier) if part.gate is self.shared.gate else part for part in self.parts]
        return self._replace(shared=self.shared._replace(gate=classifier), parts=parts)


def best_fit(whole: Partition, found: Partition, settings: Settings) -> Fit:
    """The finished model. Plain polynomial chaos, of one element at most, has no front either."""
    least, most = settings.n_elements
    return assemble(whole, found, least, fronts=most > 1)


def fit_group(whole: Partition, shared: Fit, settings: Settings, alone: bool) -> Fit:
    """One group on the shared partition or on one element; if it is an output `alone`, perhaps on its own partition."""
    fit = refit(shared, whole)
    if settings.n_elements[0] > 1:
        return fit
    fit = min(fit, assemble(whole, whole, 1, fronts=False), key=lambda each: each.errors.mean())
    if not alone or fit.errors.mean() <= settings.tol:
        return fit
    own = best_fit(whole, find_elements(whole, settings), settings)
    return own if own.errors.mean() < OWN_GAIN * fit.errors.mean() else fit


class Search:
    """One polynomial for each group of outputs, one for their mix, and the partition that the mix shows.

    In the mix a group counts the less, the noisier it is, so that it cannot drown the jumps of the others.
    """

    def __init__(self, x: Array, Y: Array, settings: Settings) -> None:
        self.outputs = group_outputs(Y)
        blocks = [self.outputs.f[:, group] for group in self.outputs.groups]
        self.sizes = np.array([np.linalg.norm(block.std(0)) or 1 for block in blocks])
        self.wholes = [observe(x, block / size, settings) for block, size in zip(blocks, self.sizes, strict=True)]
        self.mixed = self.wholes[0]
        if len(blocks) > 1:
            noises = [np.median(whole.error) for whole in self.wholes] * (self.sizes / self.sizes.max()) ** 2
            weighted = np.hstack([block / (noise + QUIET) for block, noise in zip(blocks, noises, strict=True)])
            mix = leading_components(weighted, FEW)
            self.mixed = observe(x, mix / np.linalg.norm(mix.std(0)), settings)
        self.found = find_elements(self.mixed, settings)


def fit_on(x: Array, Y: Array, settings: Settings) -> RobustFit:
    """The model in one choice of units."""
    kept = ~find_outliers(x, Y, settings.degree[1], settings.n_elements[0])
    search = Search(x[kept], Y[kept], settings)
    lone = lone_strays(search.found)
    if lone.any():
        kept[np.flatnonzero(kept)[lone]] = False
        search = Search(x[kept], Y[kept], settings)
    outputs = search.outputs
    shared = best_fit(search.mixed, search.found, settings)
    parts = [shared]
    if len(search.wholes) > 1:
        parts = [fit_group(whole, shared, settings, g < outputs.alone) for g, whole in enumerate(search.wholes)]

    labels = np.empty(len(x), np.intp)
    labels[kept] = shared.labels
    labels[~kept] = shared.element(x[~kept])
    strays = ~kept
    strays[kept] = shared.strays
    errors = search.sizes**2 @ [part.errors for part in parts]
    fit = RobustFit(shared, parts, search.sizes, outputs, labels, strays, np.empty((0, Y.shape[1])), 0)

    misses = fit(x[~kept]) - Y[~kept]
    variance = (outputs.scale**2).mean()
    explained = (misses**2 <= max(np.median(errors), LEAST_MISS**2) * outputs.scale**2).all(1)  # by the full model
    strays[~kept] = ~explained
    loo_error = (errors.sum() * variance + (misses**2).mean(1).sum()) / len(x)
    return fit._replace(misses=misses[~explained], loo_error=float(loo_error))


def error_of(fit: RobustFit, units: Units, table: Table, inputs: Inputs | None, seed: int) -> float:
    """`error_`. If it is far below the left-out error, runs crowd the borders, whose thin bands take more points."""
    for n in ERROR_POINTS:
        error = expected_error(fit.outlook, units(new_points(table.X, inputs, seed, n)), table, fit.outputs.scale)
        if len(fit.shared.models) == 1 or error**2 > CROWDED * fit.shared.errors.mean():
            break
    return error


def fit_robust(
    table: Table, inputs: Inputs | None, settings: Settings, classifier: Any
) -> tuple[RobustFit, Units, float]:
    """The model in the units that suit it best, those units, and its `error_`."""
    trials = []
    for units in robust_units(table.X, inputs):
        fit = fit_on(units(table.X), table.Y, settings)
        trials.append((fit, units))
        if fit.loo_error <= settings.tol * (fit.outputs.scale**2).mean():
            break
    fit, units = min(trials, key=lambda trial: trial[0].loo_error)
    error = error_of(fit, units, table, inputs, settings.seed)
    if classifier is not None and len(fit.shared.models) > 1:
        classifier = copy.deepcopy(classifier)
        classifier.fit(units(table.X), fit.labels)
        fit = fit.with_gate(classifier)
    return fit, units, error
