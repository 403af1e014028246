"""The robust method from end to end: find one partition, and fit each group of outputs on it."""

import copy
from typing import Any

import numpy as np

from meacd import Array, Indices
from uq_surrogates.core.inputs import Inputs
from uq_surrogates.core.model import Belief, Regression
from uq_surrogates.core.repeats import Table
from uq_surrogates.models.piecewise.fit import Fit, best_fit
from uq_surrogates.models.piecewise.gate import fit_gate
from uq_surrogates.models.piecewise.outputs import FEW, group_outputs, leading_components, standardise
from uq_surrogates.models.piecewise.partition import Partition
from uq_surrogates.models.piecewise.search import Settings, find_elements, observe
from uq_surrogates.models.piecewise.units import Units, robust_units

QUIET = 0.003  # of an output's variance: outputs whose median squared error is below this count alike in the search
OWN_GAIN = 0.5  # an output leaves the shared partition only to cut its squared error to this share


def fit_elements(whole: Partition, settings: Settings) -> Fit:
    """The finished model. Where the settings fix the number of elements, or exclude one, it has no rivals."""
    least, most = settings.n_elements
    found = whole if most == 1 else find_elements(whole, settings)
    return Fit(found, *fit_gate(found)) if least > 1 or most == 1 else best_fit(whole, found)


def fit_group(whole: Partition, shared: Fit, settings: Settings, alone: bool) -> Fit:
    """One group on the shared partition or on one element; if it is an output `alone`, perhaps on its own partition."""
    fit = shared.refit(whole)
    if settings.n_elements[0] > 1:
        return fit
    if whole.error.mean() < fit.error:
        fit = Fit(whole, *fit_gate(whole))
    if not alone or fit.error <= settings.tol:
        return fit
    own = fit_elements(whole, settings)
    return own if own.error < OWN_GAIN * fit.error else fit


def mix_of(wholes: list[Partition], sizes: Array, settings: Settings) -> Partition:
    """One polynomial for all the groups. A group counts the less, the noisier it is, so that it drowns no jump."""
    noises = [np.median(whole.error) for whole in wholes] * (sizes / sizes.max()) ** 2
    weights = sizes / (noises + QUIET)
    mix = leading_components(np.hstack([w * whole.data.f for w, whole in zip(weights, wholes, strict=True)]), FEW)
    return observe(wholes[0].data.x, mix / np.linalg.norm(mix.std(0)), settings)


class Piecewise(Regression):
    """The robust model of a table, in one choice of units for the inputs.

    `shared` is the fit of all the outputs together, which holds the partition. `parts` has one for each group of
    outputs: on that partition, on one element or on its own. A part takes its group's standard deviation for 1.
    """

    def __init__(self, table: Table, units: Units, settings: Settings) -> None:
        x = units(table.X)
        self.units = units
        self.outputs = group_outputs(table.Y)
        blocks = [self.outputs.f[:, group] for group in self.outputs.groups]
        self.sizes = np.array([np.linalg.norm(block.std(0)) or 1 for block in blocks])
        wholes = [observe(x, block / size, settings) for block, size in zip(blocks, self.sizes, strict=True)]
        if len(wholes) == 1:
            self.shared = fit_elements(wholes[0], settings)
            self.parts = [self.shared]
        else:
            self.shared = fit_elements(mix_of(wholes, self.sizes, settings), settings)
            alone = self.outputs.alone
            self.parts = [fit_group(whole, self.shared, settings, g < alone) for g, whole in enumerate(wholes)]
        self.m = table.Y.shape[1]
        self.has_borders = any(len(part.models) > 1 for part in self.parts)
        self.labels = self.shared.labels
        self.unfitted = ~self.shared.rows.any(0)  # the runs that joined no polynomial's fit
        self.left_out = self._mixed([part.left_out for part in self.parts])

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
    """The model in the units in which one polynomial does best."""
    choices = list(robust_units(table.X, None if inputs.assumed else inputs))
    if len(choices) > 1:
        f = leading_components(standardise(table.Y)[0], FEW)
        errors = [observe(units(table.X), f, settings).error.mean() for units in choices]
        choices = choices[int(errors[1] + settings.tol < errors[0]) :]
    fit = Piecewise(table, choices[0], settings)
    if classifier is not None and len(fit.shared.models) > 1:
        fit.use_classifier(classifier, table.X)
    return fit
