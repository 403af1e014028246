"""The finished piecewise model: the choice among its rival forms, its predictions, and its belief about their error."""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from meacd import Array, Indices, Mask
from uq_surrogates.piecewise.front_search import find_fronts, front_element
from uq_surrogates.piecewise.fronts import Front, Model, fit_front
from uq_surrogates.piecewise.gate import Gate, fit_gate
from uq_surrogates.piecewise.partition import Partition
from uq_surrogates.piecewise.spread import Spread
from uq_surrogates.tables import by_chunks

# A model that was chosen from many flatters its own error, which is therefore multiplied by a price.
JUMP_PRICE = 1.1  # for a partition with a jump
SMOOTH_PRICE = 3  # for one that only cuts up a smooth function, where the search has the most choice
FRONT_PRICE = 1.1
MISROUTING = 0.8  # the share of the gate's left-out mistakes that counts: a run left out leaves a gap in the border
MARGIN = 3  # typical errors, within which a prediction counts as right ...
MARGIN_LIMITS = (0.05, 0.5)  # ... but kept between these many standard deviations of f
UNLIKELY = 1e-6  # an element with less probability is left out of the outlook
LEAST_VARIANCE = 1e-30


class Fit(NamedTuple):
    """The piecewise model of eq. 19 for N runs, E elements and m outputs, in the scaled units x and f."""

    models: list[Model]
    gate: Any  # a Gate, or a user's fitted classifier
    labels: Indices  # (N,): the element of each run
    rows: Mask  # (E, N): the runs that each model was fitted to
    routing: Array  # (N, E): where the gate sends each run when it is left out
    errors: Array  # (N,): each run's squared error when it is left out of its model and of the gate
    spread: Spread
    shares: Array  # (E, m): each output's share of a model's error
    margin: float  # how close a prediction must be to count as right

    @property
    def strays(self) -> Mask:
        """The runs that joined no element's fit."""
        return ~self.rows.any(0)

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

    def mixture(self, x: Array) -> tuple[Array, Array, Array]:
        """Each element's probability (E, n), mean (E, n, m), and variance summed over the outputs (E, n)."""
        weights = self.weights(x)
        weights = np.where(weights > UNLIKELY, weights, 0)
        means = np.zeros((*weights.shape, self.shares.shape[1]))
        variances = np.full(weights.shape, LEAST_VARIANCE)
        misfit, distant = self.spread.near(x)
        for e, model in enumerate(self.models):
            rows = np.flatnonzero(weights[e])
            if len(rows):
                means[e, rows] = model(x[rows])
                variances[e, rows] += self.spread.variance(model, x[rows], misfit[rows], distant[rows])
        return weights / weights.sum(0), means, variances

    def outlook(self, x: Array) -> tuple[Array, Array, Array]:
        """The belief about a new run, a mixture of E normal laws: weights (E, n), means and stds (E, n, m)."""
        weights, means, variances = self.mixture(x)
        return weights, means, np.sqrt(variances[:, :, None] * self.shares[:, None])

    def confidence(self, x: Array) -> Array:
        """The probability that each prediction is within the margin of a new run, (n,)."""
        weights, means, variances = self.mixture(x)
        gaps = np.linalg.norm(means - self(x), axis=2)
        stds = np.sqrt(variances)
        close = special.ndtr((self.margin - gaps) / stds) - special.ndtr((-self.margin - gaps) / stds)
        return np.minimum((weights * close).sum(0), 1)


def routed_errors(partition: Partition, routing: Array) -> Array:
    """Each run's left-out error under a routing. A model that strays from its element stays in the range of f."""
    widest = (np.ptp(partition.data.f, axis=0) ** 2).sum()
    return (routing * np.minimum(partition.errors, widest)).sum(1)


def output_shares(model: Model, x: Array, f: Array) -> Array:
    """Each output's share of a model's squared residuals at its own runs, (m,)."""
    squares = ((by_chunks(model, x, f.shape[1]) - f) ** 2).mean(0) + LEAST_VARIANCE
    return squares / squares.sum()


def finish(partition: Partition, gate: Any, routing: Array) -> Fit:
    data = partition.data
    models = [element.model for element in partition.elements]
    rows = np.array([element.rows for element in partition.elements])
    shares = np.array([output_shares(model, data.x[own], data.f[own]) for model, own in zip(models, rows, strict=True)])
    margin = float(np.clip(MARGIN * math.sqrt(partition.typical_error()), *MARGIN_LIMITS))
    errors = routed_errors(partition, routing)
    return Fit(models, gate, partition.labels, rows, routing, errors, Spread(data.x, partition.error), shares, margin)


def price(partition: Partition) -> float:
    if len(partition) > 1:
        return JUMP_PRICE if partition.smoothness().min() < 0 else SMOOTH_PRICE
    return FRONT_PRICE if isinstance(partition.elements[0].model, Front) else 1


def priced_risk(partition: Partition, rows: Mask) -> float:
    """The mean risk of the local models on some runs, times the price of having chosen them."""
    risks = map(partition.data.risk, partition.elements, partition.own.T & rows)
    return price(partition) * sum(risks) / rows.sum()


def assemble(whole: Partition, found: Partition, least: int, fronts: bool = True) -> Fit:
    """Of one polynomial, the partition that was found, and fronts, whichever predicts best.

    `least` is the least number of elements. The gate's mistakes count against a partition.
    """
    clean = whole.elements[0].rows  # an outlier would hide every difference
    rivals = [found] if least > 1 else [whole, *(find_fronts(found, clean) if fronts else [found])]
    best = None
    least_risk = math.inf
    for rival in sorted(rivals, key=len):
        risk = priced_risk(rival, clean)
        if risk >= least_risk:
            continue
        gate, routing = fit_gate(rival)
        risk += MISROUTING * max((routed_errors(rival, routing) - rival.error)[clean].mean(), 0)
        if risk < least_risk:
            least_risk = risk
            best = (rival, gate, routing)
    assert best is not None
    return finish(*best)


def refit(fit: Fit, whole: Partition) -> Fit:
    """The same elements, gate and levels, with polynomials for other outputs: those that `whole` was fitted to."""
    data = whole.data
    elements = []
    for model, rows in zip(fit.models, fit.rows, strict=True):
        if isinstance(model, Front):
            front = fit_front(data.x[rows], data.f[rows], model.level, data.degree, len(model.c), None, steps=0)
            elements.append(front_element(data, front, rows))
        else:
            elements.append(data.element(rows))
    return finish(Partition(data, elements, fit.labels), fit.gate, fit.routing)
