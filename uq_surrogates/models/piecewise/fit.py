"""The finished piecewise model: the choice among its rival forms, its predictions, and its belief about their error."""

from typing import Any

import numpy as np

from meacd import Array, Indices
from uq_surrogates.core.model import Belief
from uq_surrogates.core.tables import by_chunks
from uq_surrogates.models.piecewise.expansion import LEAST_NOISE
from uq_surrogates.models.piecewise.front_search import find_fronts, front_element
from uq_surrogates.models.piecewise.fronts import Front, fit_front
from uq_surrogates.models.piecewise.gate import Gate, fit_gate
from uq_surrogates.models.piecewise.partition import Partition
from uq_surrogates.models.piecewise.search import merge_elements
from uq_surrogates.models.piecewise.spread import Spread

SIGNIFICANT_GAIN = 2  # standard errors
PARTED = 0.8  # the least share of the left-out runs, and of each element's own, that a real border sends rightly
SORTING_GAIN = 1.3  # the factor on the error that a border may gain merely by following the noise
UNLIKELY = 1e-6  # an element with less probability is left out of the belief


class Fit:
    """The piecewise model of eq. 19 for N runs, E elements and m outputs, in the scaled units x and f.

    `gate` is a Gate or a user's fitted classifier. `routing` (N, E) is where it sends each run when that is left out.
    """

    def __init__(self, partition: Partition, gate: Any, routing: Array) -> None:
        data = partition.data
        self.models = [element.model for element in partition.elements]
        self.rows = np.array([element.rows for element in partition.elements])  # (E, N): each model's runs
        self.labels = partition.labels
        self.gate = gate
        self.routing = routing
        self.spread = Spread(data.x, data.f, partition.error)
        errors = routed_errors(partition, routing)
        self.error = errors.mean()
        residuals = data.f - by_chunks(self.__call__, data.x, data.f.shape[1]) + LEAST_NOISE
        squares = residuals**2
        self.left_out = residuals * np.sqrt(errors / squares.sum(1))[:, None]  # (N, m): of the models and the gate
        self.shares = squares.sum(0) / squares.sum()  # (m,): of a variance, for each output

    def element(self, x: Array) -> Indices:
        """The element that each point lies in, (n,)."""
        return self.gate.predict(x) if isinstance(self.gate, Gate) else self.weights(x).argmax(0)

    def weights(self, x: Array) -> Array:
        """The probability of each element, (E, n)."""
        return self.gate.predict_proba(x).T if len(x) else np.empty((len(self.models), 0))

    def __call__(self, x: Array) -> Array:
        """The prediction, (n, m)."""
        if len(self.models) == 1:
            return self.models[0](x)
        element = self.element(x)
        f = np.empty((len(x), len(self.spread.bounds[0])))
        for e, model in enumerate(self.models):
            rows = np.flatnonzero(element == e)
            if len(rows):
                f[rows] = model(x[rows])
        return f

    def noise(self, x: Array) -> Array:
        """The variance of a new run about the prediction, (n, m)."""
        return np.outer([model.noise for model in self.models], self.shares)[self.element(x)]

    def belief(self, x: Array) -> Belief:
        """It has a normal law for each element."""
        weights = self.weights(x)
        weights = np.where(weights > UNLIKELY, weights, 0)[:, :, None]
        means = np.zeros((len(weights), len(x), len(self.shares)))
        variances = np.zeros(weights.shape)
        misfit, distant = self.spread.near(x)
        for e, model in enumerate(self.models):
            rows = np.flatnonzero(weights[e])
            if len(rows):
                means[e, rows], variances[e, rows, 0] = self.spread.belief(model, x[rows], misfit[rows], distant[rows])
        mean = means[0] if len(means) == 1 else self(x)
        return Belief(mean, weights / weights.sum(0), means, np.sqrt(variances * self.shares))

    def refit(self, whole: Partition) -> "Fit":
        """The same elements and gate, with models for other outputs: those that `whole` was fitted to."""
        data = whole.data
        elements = []
        for model, rows in zip(self.models, self.rows, strict=True):
            if isinstance(model, Front):
                front = fit_front(data.x[rows], data.f[rows], model.phase, data.degree, len(model.c))
                elements.append(front_element(data, front, rows))
            else:
                elements.append(data.element(rows))
        return Fit(Partition(data, elements, self.labels), self.gate, self.routing)


def routed_errors(partition: Partition, routing: Array) -> Array:
    """Each run's left-out error under a routing. Beyond its own runs a model is held back, as in a prediction."""
    data = partition.data
    errors = np.minimum(partition.errors, (np.ptp(data.f, axis=0) ** 2).sum())
    for e, element in enumerate(partition.elements):
        rows = ~element.rows & (routing[:, e] > UNLIKELY)
        if rows.any():
            errors[rows, e] = ((by_chunks(element.model.__call__, data.x[rows]) - data.f[rows]) ** 2).sum(1)
    return (routing * errors).sum(1)


def as_routed(partition: Partition, sent: Indices) -> Partition:
    """The runs as a gate sends them, not as their values sort them, and merged again."""
    kept, labels = np.unique(sent, return_inverse=True)
    elements = [partition.data.element(sent == e) for e in kept]
    return merge_elements(Partition(partition.data, elements, labels), len(kept), SORTING_GAIN)


def best_fit(whole: Partition, found: Partition) -> Fit:
    """Of one polynomial, the partition that was found, and fronts, whichever predicts best.

    A gate's mistakes count against its partition. Those that it makes only when a run is left out count half, since
    that leaves a gap in the border. But where they are many, the search has sorted noise by its size: then all count,
    and the partition that the gate sees becomes a rival.
    """
    best = (whole, *fit_gate(whole))
    least_error = whole.error.mean()
    rivals = find_fronts(found)
    for rival in rivals:
        if rival.error.mean() >= least_error:  # no gate can save it
            continue
        gate, routing = fit_gate(rival)
        sent = by_chunks(gate.predict, rival.data.x)
        known = np.eye(len(rival))[sent]
        worst_recall = np.min((known * rival.own).sum(0) / np.maximum(rival.own.sum(0), 1))
        parted = min(worst_recall, routing[rival.own].mean()) > PARTED
        errors = routed_errors(rival, (routing + known) / 2 if parted else routing)
        if not parted and len(rivals) < 3:  # or this could go on
            rivals.append(as_routed(rival, sent))
        # A search flatters its result: the gain must beat chance, unless real borders part far better models.
        by_chance = SIGNIFICANT_GAIN * np.std(whole.error - errors) / np.sqrt(len(errors))
        error = max(errors.mean(), rival.error.mean()) + min(by_chance, rival.error.mean() if parted else np.inf)
        if error < least_error:
            least_error = error
            best = (rival, gate, routing)
    return Fit(*best)
