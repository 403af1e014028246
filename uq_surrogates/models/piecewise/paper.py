"""The published method, `meacd.fit_meacd`, as a regression."""

from typing import Any

import numpy as np

from meacd import Array, Indices, fit_meacd
from uq_surrogates.core.inputs import Inputs
from uq_surrogates.core.model import Belief, Regression
from uq_surrogates.core.repeats import Table
from uq_surrogates.core.tables import TINY
from uq_surrogates.models.piecewise.partition import nearest_others
from uq_surrogates.models.piecewise.search import Settings
from uq_surrogates.models.piecewise.units import paper_units


class Published(Regression):
    """Section 3.7. An element's error is its PRESS, shared among the outputs.

    PRESS leaves out the classifier's mistakes. To count them in `left_out`, a run whose nearest neighbour lies in
    another element is predicted by that element.
    """

    def __init__(self, table: Table, inputs: Inputs, settings: Settings, classifier: Any) -> None:
        self.units = paper_units(table.X, None if inputs.assumed else inputs)
        x = self.units(table.X)
        Y = table.Y
        self.model = fit_meacd(x, Y, classifier=classifier, **settings._asdict())
        self.m = Y.shape[1]
        self.labels = self.model.labels
        self.unfitted = np.zeros(len(x), bool)
        self.degrees = [local.degree for local in self.model.models]
        self.has_borders = len(self.degrees) > 1
        self.stds = np.empty((len(self.degrees), 1, self.m))
        self.left_out = np.empty_like(Y)
        routed = self.labels[nearest_others(x, np.arange(len(x)), 1)[:, 0]]
        widest = np.ptp(Y, axis=0)
        for e, local in enumerate(self.model.models):
            residuals = np.clip(Y - local(x), -widest, widest)
            squares = np.mean(residuals[self.labels == e] ** 2, axis=0) + TINY
            self.stds[e] = np.minimum(np.sqrt(local.press * (squares / squares.mean())), widest)
            residuals[self.labels == e] *= self.stds[e] / np.sqrt(squares)
            self.left_out[routed == e] = residuals[routed == e]

    def mean(self, X: Array) -> Array:
        return self.model.predict(self.units(X))

    def element(self, X: Array) -> Indices:
        return self.model.probabilities(self.units(X)).argmax(1)

    def belief(self, X: Array) -> Belief:
        x = self.units(X)
        means = np.array([local(x) for local in self.model.models])
        weights = self.model.probabilities(x).T[:, :, None]
        return Belief(self.mean(X), weights, means, np.broadcast_to(self.stds, means.shape))

    def __repr__(self) -> str:
        return f"the paper's method with {len(self.degrees)} elements of degrees {self.degrees}"
