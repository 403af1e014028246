"""The robust method, from the runs to a model in the user's units of y."""

import math
from typing import Any, NamedTuple

import numpy as np

from meacd import Array, Indices
from uq_surrogates.piecewise.fit import Fit, assemble
from uq_surrogates.piecewise.search import Settings, find_elements
from uq_surrogates.tables import varies


class RobustFit(NamedTuple):
    fit: Fit
    offset: Array
    scale: Array

    @property
    def labels(self) -> Indices:
        return self.fit.labels

    @property
    def strays(self) -> Array:
        return self.fit.strays

    @property
    def errors(self) -> Array:
        return self.fit.errors

    @property
    def degrees(self) -> list[int]:
        return [local.degree for local in self.fit.models]

    def __call__(self, x: Array) -> Array:
        return self.fit(x) * self.scale + self.offset

    def element(self, x: Array) -> Indices:
        return self.fit.element(x)

    def confidence(self, x: Array) -> Array:
        return self.fit.confidence(x)

    def outlook(self, x: Array) -> tuple[Array, Array, Array]:
        weights, means, stds = self.fit.outlook(x)
        return weights, means * self.scale + self.offset, stds * self.scale


def fit_robust(x: Array, Y: Array, settings: Settings, classifier: Any) -> RobustFit:
    offset = Y[0] + (Y - Y[0]).mean(0)
    spread = np.where(varies(Y), np.ptp(Y, axis=0), np.abs(Y[0]) + 1)
    scale = spread * np.where(varies(Y), ((Y - offset) / spread).std(0), 1) * math.sqrt(max(varies(Y).sum(), 1))
    whole, found = find_elements(x, (Y - offset) / scale, settings)
    fit = assemble(whole, found, settings.n_elements[0], fronts=settings.n_elements[1] > 1)
    if classifier is not None and len(fit.models) > 1:
        classifier.fit(x, fit.labels)
        fit = fit._replace(gate=classifier)
    return RobustFit(fit, offset, scale * varies(Y))
