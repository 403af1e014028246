"""The finished piecewise model: the choice among its rival forms, its predictions, and its belief about their error."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from meacd import Array, Indices, Mask
from uq_surrogates.core.tables import by_chunks
from uq_surrogates.models.piecewise.front_search import find_fronts, front_element
from uq_surrogates.models.piecewise.fronts import Front, Model, fit_front
from uq_surrogates.models.piecewise.gate import Gate, fit_gate
from uq_surrogates.models.piecewise.partition import Partition
from uq_surrogates.models.piecewise.spread import Spread

# A model that was chosen from many flatters its own error, which is therefore multiplied by a price:
JUMP_PRICE = 1.1  # for a partition with a jump
SMOOTH_PRICE = 3  # for one that only cuts up a smooth function, where the search has the most choice
FRONT_PRICE = 1.1  # for one front, whose level's terms were picked by the same runs
MISROUTING = 0.5  # the share of the gate's left-out mistakes that counts: a run left out leaves a gap in the border
UNLIKELY = 1e-6  # an element with less probability is left out of the outlook
LEAST_VARIANCE = 1e-30  # keeps ratios finite where a model is exact


class Fit(NamedTuple):
    """The piecewise model of eq. 19 for N runs, E elements and m outputs, in the scaled units x and f."""

    models: Sequence[Model]
    gate: Any  # a Gate, or a user's fitted classifier
    labels: Indices  # (N,): the element of each run
    rows: Mask  # (E, N): the runs that each model was fitted to
    routing: Array  # (N, E): where the gate sends each run when it is left out
    errors: Array  # (N,): each run's squared error when it is left out of its model and of the gate
    spread: Spread
    shares: Array  # (E, m): each output's share of a model's error
    left_out: Array  # (N, m): residuals of that size, in the direction of those of the element it is sent to

    @property
    def strays(self) -> Mask:
        """The runs that joined no element's fit."""
        return self.rows.sum(0) == 0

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
        f = np.empty((len(x), self.shares.shape[1]))
        for e, model in enumerate(self.models):
            rows = np.flatnonzero(element == e)
            if len(rows):
                f[rows] = model(x[rows])
        return f

    def noise(self, x: Array) -> Array:
        """The variance of a new run about the prediction, (n, m)."""
        element = self.element(x) if len(self.models) > 1 else np.zeros(len(x), np.intp)
        return (np.array([[model.noise] for model in self.models]) * self.shares)[element]

    def outlook(self, x: Array) -> tuple[Array, Array, Array]:
        """The belief about the mean response, a mixture of E normal laws: weights (E, n), means and stds (E, n, m)."""
        weights = self.weights(x)
        weights = np.where(weights > UNLIKELY, weights, 0)
        means = np.zeros((*weights.shape, self.shares.shape[1]))
        variances = np.zeros(weights.shape)
        misfit, distant = self.spread.near(x)
        for e, model in enumerate(self.models):
            rows = np.flatnonzero(weights[e])
            if len(rows):
                means[e, rows], variances[e, rows] = self.spread.belief(model, x[rows], misfit[rows], distant[rows])
        return weights / weights.sum(0), means, np.sqrt(variances[:, :, None] * self.shares[:, None] + LEAST_VARIANCE)


def routed_errors(partition: Partition, routing: Array) -> Array:
    """Each run's left-out error under a routing. Beyond its own runs a model is held back, as in a prediction."""
    data = partition.data
    errors = np.minimum(partition.errors, (np.ptp(data.f, axis=0) ** 2).sum())
    for e, element in enumerate(partition.elements):
        rows = ~element.rows & (routing[:, e] > UNLIKELY)
        if rows.any():
            errors[rows, e] = ((by_chunks(element.model.__call__, data.x[rows]) - data.f[rows]) ** 2).sum(1)
    return (routing * errors).sum(1)


def output_shares(model: Model, x: Array, f: Array) -> Array:
    """Each output's share of a model's squared residuals at its own runs, (m,)."""
    squares = ((by_chunks(model.__call__, x, f.shape[1]) - f) ** 2).mean(0) + LEAST_VARIANCE
    return squares / squares.sum()


def finish(partition: Partition, gate: Any, routing: Array) -> Fit:
    """The model of a partition and its gate, with what its outlook needs."""
    data = partition.data
    models = [element.model for element in partition.elements]
    rows = np.array([element.rows for element in partition.elements])
    shares = np.array([output_shares(model, data.x[own], data.f[own]) for model, own in zip(models, rows, strict=True)])
    errors = routed_errors(partition, routing)
    residuals = np.empty_like(data.f)
    for e, model in enumerate(models):
        sent = routing.argmax(1) == e
        residuals[sent] = data.f[sent] - by_chunks(model.__call__, data.x[sent], data.f.shape[1])
    left_out = residuals * np.sqrt(errors / ((residuals**2).sum(1) + LEAST_VARIANCE**2))[:, None]
    return Fit(
        models, gate, partition.labels, rows, routing, errors, Spread(data.x, data.f, partition.error), shares, left_out
    )


def price(partition: Partition) -> float:
    """The factor on a partition's error, for having been chosen from many."""
    if len(partition) > 1:
        return JUMP_PRICE if partition.smoothness().min() < 0 else SMOOTH_PRICE
    return FRONT_PRICE if isinstance(partition.elements[0].model, Front) else 1


def assemble(whole: Partition, found: Partition, least: int, fronts: bool = True) -> Fit:
    """Of one polynomial, the partition that was found, and fronts, whichever predicts best.

    The gate's mistakes count against a partition. `least` is the least number of elements.
    """
    if least > 1:
        return finish(found, *fit_gate(found))
    best = (whole, *fit_gate(whole))
    least_risk = whole.risk()
    for rival in sorted(find_fronts(found) if fronts else [found], key=len):
        risk = price(rival) * rival.risk()
        if risk < least_risk:  # or else no gate can save it
            gate, routing = fit_gate(rival)
            risk += MISROUTING * max(routed_errors(rival, routing).mean() - rival.error.mean(), 0)
            if risk < least_risk:
                least_risk = risk
                best = (rival, gate, routing)
    return finish(*best)


def refit(fit: Fit, whole: Partition) -> Fit:
    """The same elements and gate, with models for other outputs: those that `whole` was fitted to."""
    data = whole.data
    elements = []
    for model, rows in zip(fit.models, fit.rows, strict=True):
        if isinstance(model, Front):
            front = fit_front(data.x[rows], data.f[rows], model.level, data.degree, len(model.c))
            elements.append(front_element(data, front, rows))
        else:
            elements.append(data.element(rows))
    return finish(Partition(data, elements, fit.labels), fit.gate, fit.routing)
