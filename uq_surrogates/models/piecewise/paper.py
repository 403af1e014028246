"""The published method, `meacd.fit_meacd`, behind the interface of the robust one."""

import math
from typing import Any, NamedTuple

import numpy as np

from meacd import Array, Indices, Mask, PiecewiseModel, fit_meacd
from uq_surrogates.core.coverage import new_points, shares
from uq_surrogates.core.inputs import Inputs
from uq_surrogates.core.repeats import Table
from uq_surrogates.core.tables import varies
from uq_surrogates.models.piecewise.error import unseen_noise
from uq_surrogates.models.piecewise.partition import nearest_others
from uq_surrogates.models.piecewise.search import Settings
from uq_surrogates.models.piecewise.units import Units, paper_units


class PaperFit(NamedTuple):
    """Eq. 19 on the unit cube, in the user's units of y."""

    model: PiecewiseModel
    variances: Array  # (elements, m): each element's PRESS, output by output

    @property
    def loo_error(self) -> float:
        """Eq. 30."""
        return max(local.press for local in self.model.models)

    @property
    def labels(self) -> Indices:
        return self.model.labels

    @property
    def strays(self) -> Mask:
        return np.zeros(len(self.labels), bool)

    @property
    def degrees(self) -> list[int]:
        return [local.degree for local in self.model.models]

    def __call__(self, x: Array) -> Array:
        return self.model.predict(x)

    def element(self, x: Array) -> Indices:
        return self.model.probabilities(x).argmax(1)

    def confidence(self, x: Array) -> Array:
        return self.model.probabilities(x).max(1)

    def outlook(self, x: Array) -> tuple[Array, Array, Array]:
        means = np.array([local(x) for local in self.model.models])
        return self.model.probabilities(x).T, means, np.broadcast_to(np.sqrt(self.variances)[:, None], means.shape)


def fit_paper(
    table: Table, inputs: Inputs | None, settings: Settings, classifier: Any
) -> tuple[PaperFit, Units, float]:
    """Section 3.7, its units, and its `error_`.

    PRESS leaves out the classifier's mistakes. To count them, a run whose nearest neighbour lies in another element
    is predicted by that element.
    """
    units = paper_units(table.X, inputs)
    x = units(table.X)
    Y = table.Y
    model = fit_meacd(x, Y, classifier=classifier, **settings._asdict())
    routed = model.labels[nearest_others(x, np.arange(len(x)), 1)[:, 0]]
    widest = np.ptp(Y, axis=0) ** 2
    variances = np.empty((len(model.models), Y.shape[1]))
    errors = np.empty_like(Y)
    for e, local in enumerate(model.models):
        own = model.labels == e
        squares = (local(x) - Y) ** 2
        residual = squares[own].mean(0) + np.finfo(float).tiny
        variances[e] = np.minimum(local.press * (residual / residual.mean()), widest)
        errors[routed == e] = np.where(own[:, None], variances[e], np.minimum(squares, widest))[routed == e]
    weights = shares(table.X, new_points(table.X, inputs, settings.seed))
    error = (weights @ errors + unseen_noise(table))[varies(Y)] / (Y.var(0) + unseen_noise(table))[varies(Y)]
    return PaperFit(model, variances), units, math.sqrt(error.sum() / max(len(error), 1))
