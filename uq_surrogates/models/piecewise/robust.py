"""The robust method from end to end: find one partition, and fit each group of outputs on it."""

import copy
from typing import Any

import numpy as np

from meacd import Array, Indices, Mask
from uq_surrogates.core.inputs import Inputs
from uq_surrogates.core.model import Belief, Regression
from uq_surrogates.core.repeats import Table
from uq_surrogates.core.tables import varies
from uq_surrogates.models.outliers import GUILTY, LEAST_MISS, NEIGHBOURS, lie_together
from uq_surrogates.models.piecewise.expansion import Expansion
from uq_surrogates.models.piecewise.fit import Fit, best_fit
from uq_surrogates.models.piecewise.gate import fit_gate
from uq_surrogates.models.piecewise.outputs import FEW, group_outputs, leading_components
from uq_surrogates.models.piecewise.partition import STRAY, Partition
from uq_surrogates.models.piecewise.search import Settings, find_elements, observe
from uq_surrogates.models.piecewise.units import Units, robust_units

QUIET = 0.003  # of an output's variance: outputs whose median squared error is below this count alike in the search
OWN_GAIN = 0.5  # an output leaves the shared partition only to cut its squared error to this share


def fit_elements(whole: Partition, settings: Settings) -> tuple[Fit, Partition]:
    """The finished model, and the partition that the search found. A fixed number of elements has no rivals."""
    least, most = settings.n_elements
    found = whole if most == 1 else find_elements(whole, settings)
    return Fit(found, *fit_gate(found)) if least > 1 or most == 1 else best_fit(whole, found), found


def fit_group(whole: Partition, shared: Fit, settings: Settings, alone: bool) -> Fit:
    """One group on the shared partition or on one element; if it is an output `alone`, perhaps on its own partition."""
    fit = shared.refit(whole)
    if settings.n_elements[0] > 1:
        return fit
    if whole.error.mean() < fit.error:
        fit = Fit(whole, *fit_gate(whole))
    if not alone or fit.error <= settings.tol:
        return fit
    own = fit_elements(whole, settings)[0]
    return own if own.error < OWN_GAIN * fit.error else fit


class Search:
    """One polynomial for each group of outputs, one for their mix, and the partition and the fit of that mix.

    In the mix a group counts the less, the noisier it is, so that it cannot drown the jumps of the others.
    """

    def __init__(self, x: Array, Y: Array, settings: Settings) -> None:
        self.outputs = group_outputs(Y)
        blocks = [self.outputs.f[:, group] for group in self.outputs.groups]
        self.sizes = np.array([np.linalg.norm(block.std(0)) or 1 for block in blocks])
        self.wholes = [observe(x, block / size, settings) for block, size in zip(blocks, self.sizes, strict=True)]
        mixed = self.wholes[0]
        if len(blocks) > 1:
            noises = [np.median(whole.error) for whole in self.wholes] * (self.sizes / self.sizes.max()) ** 2
            weighted = np.hstack([block / (noise + QUIET) for block, noise in zip(blocks, noises, strict=True)])
            mix = leading_components(weighted, FEW)
            mixed = observe(x, mix / np.linalg.norm(mix.std(0)), settings)
        self.fit, self.found = fit_elements(mixed, settings)


def lone_strays(found: Partition) -> Mask:
    """The outliers that a jump hid from one polynomial: strays inside an element that explains their neighbours."""
    near = found.data.near
    inside = (found.labels[near[:, :NEIGHBOURS]] == found.labels[:, None]).all(1)
    expected = np.maximum(found.error[near].max(1), found.typical_error())
    stray = (found.log_density == STRAY).all(1)
    lone = stray & inside & (found.error > np.maximum(GUILTY**2 * expected, LEAST_MISS**2))
    return lone & (len(found) > 1 and not lie_together(found.data.x, np.flatnonzero(lone)))


class Piecewise(Regression):
    """The robust model of a table, in one choice of units for the inputs.

    `shared` is the fit of all the outputs together, which holds the partition. `parts` has one for each group of
    outputs: on that partition, on one element or on its own. A part takes its group's standard deviation for 1.
    """

    def __init__(self, table: Table, units: Units, settings: Settings) -> None:
        x = units(table.X)
        search = Search(x, table.Y, settings)
        plain = len(search.fit.models) == 1 and isinstance(search.fit.models[0], Expansion)  # the search saw only noise
        kept = ~lone_strays(search.found) | plain
        if not kept.all():
            search = Search(x[kept], table.Y[kept], settings)
        self.units = units
        self.outputs = search.outputs
        self.sizes = search.sizes
        self.shared = search.fit
        self.parts = [self.shared]
        if len(search.wholes) > 1:
            wholes = enumerate(search.wholes)
            self.parts = [fit_group(whole, self.shared, settings, g < self.outputs.alone) for g, whole in wholes]
        self.m = table.Y.shape[1]
        self.has_borders = any(len(part.models) > 1 for part in self.parts)
        self.kept = kept

        self.labels = np.empty(len(x), np.intp)
        self.labels[kept] = self.shared.labels
        self.labels[~kept] = self.shared.element(x[~kept])
        self.unfitted = ~kept  # the runs that joined no polynomial's fit
        self.unfitted[kept] = ~self.shared.rows.any(0)
        self.left_out = np.empty_like(table.Y)
        self.left_out[kept] = self._mixed([part.left_out for part in self.parts])
        self.left_out[~kept] = table.Y[~kept] - self.mean(table.X[~kept])

    @property
    def strays(self) -> Mask:
        return ~self.kept

    @property
    def degrees(self) -> list[int]:
        """The highest in each shared element, over the groups of outputs that use it."""
        fits = [part for part in self.parts if part.gate is self.shared.gate] or [self.shared]
        return np.max([[model.degree for model in fit.models] for fit in fits], axis=0).tolist()

    def _mixed(self, groups: list[Array], power: int = 1) -> Array:
        """From each group's values (..., q) to the outputs' (..., m). Variances take the power 2."""
        f = np.concatenate([size**power * values for size, values in zip(self.sizes, groups, strict=True)], axis=-1)
        return np.dot(f, self.outputs.mixing**power)

    def element(self, X: Array) -> Indices:
        return self.shared.element(self.units(X))

    def mean(self, X: Array) -> Array:
        x = self.units(X)
        return self.outputs.offset + self._mixed([part(x) for part in self.parts])

    def noise(self, X: Array, mean: Array) -> Array:
        x = self.units(X)
        return np.sqrt(self._mixed([part.noise(x) for part in self.parts], 2))

    def belief(self, X: Array) -> Belief:
        """It has a part for each shared element. For a group on a partition of its own, one normal law stands in."""
        x = self.units(X)
        weights = np.ones((1, len(x), 1))
        beliefs = []
        for part in self.parts:
            belief = part.belief(x)
            if part.gate is self.shared.gate:
                weights = belief.weights
            beliefs.append(belief if part.gate is self.shared.gate else Belief.normal(belief.mean, belief.rms()))
        shapes = [(*weights.shape[:2], belief.mean.shape[1]) for belief in beliefs]
        means = [np.broadcast_to(belief.means, shape) for belief, shape in zip(beliefs, shapes, strict=True)]
        variances = [np.broadcast_to(belief.stds**2, shape) for belief, shape in zip(beliefs, shapes, strict=True)]
        offset = self.outputs.offset
        mean = offset + self._mixed([belief.mean for belief in beliefs])
        return Belief(mean, weights, offset + self._mixed(means), np.sqrt(self._mixed(variances, 2)))

    def use_classifier(self, classifier: Any, X: Array) -> None:
        """Put a copy of the user's classifier, fitted to the runs X, in place of the shared gate."""
        classifier = copy.deepcopy(classifier)
        classifier.fit(self.units(X), self.labels)
        gate = self.shared.gate
        for fit in self.shared, *self.parts:
            if fit.gate is gate:
                fit.gate = classifier

    def __repr__(self) -> str:
        return f"MEACD with {len(self.degrees)} elements of degrees {self.degrees}"


def fit_robust(table: Table, inputs: Inputs, settings: Settings, classifier: Any = None) -> Piecewise:
    """The model in the units that suit it best."""
    trials = []
    for units in robust_units(table.X, None if inputs.assumed else inputs):
        fit = Piecewise(table, units, settings)
        trials.append((np.mean((fit.left_out / np.where(varies(table.Y), table.Y.std(0), np.inf)) ** 2), fit))
        if trials[-1][0] <= settings.tol:
            break
    fit = min(trials, key=lambda trial: trial[0])[1]
    if classifier is not None and len(fit.shared.models) > 1:
        fit.use_classifier(classifier, table.X)
    return fit
