"""The fit."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from meacd import Array, Indices, Mask, Range, nearest_neighbors, select_mlp, ward
from uq_surrogates.piecewise.expansion import Expansion
from uq_surrogates.piecewise.gate import Gate, fit_gate
from uq_surrogates.piecewise.raw import gradients, select_partition
from uq_surrogates.piecewise.search import Observations, Partition, neighborhoods, overlap, search_rows

# The two methods, each from end to end


class Settings(NamedTuple):
    n_elements: Range
    degree: Range
    n_neighbors: Range
    n_connect: int | None
    tol: float
    classifier: Any
    seed: int


class MethodFit(NamedTuple):
    """The piecewise model of eq. 19, from either method."""

    labels: Indices
    strays: Mask
    models: Sequence[Any]
    classifier: Any  # None for one element
    loo_error: float
    margin: float | None = None  # how close a robust prediction must be to count as right

    def element(self, x: Array) -> Indices:
        return self.classifier.predict(x) if isinstance(self.classifier, Gate) else self.proba(x).argmax(1)

    def proba(self, x: Array) -> Array:
        return self.classifier.predict_proba(x) if self.classifier is not None and len(x) else np.ones((len(x), 1))

    def __call__(self, x: Array) -> Array:
        element, f = self.element(x), np.empty((len(x), self.models[0].coefficients.shape[1]))
        for e, model in enumerate(self.models):
            if len(rows := np.flatnonzero(element == e)):
                f[rows] = model(x[rows])
        return f

    def outlook(self, x: Array) -> Array:
        """The confidence and the expected squared error, (n, 2): each element's view, weighted by its probability."""
        proba = self.proba(x)
        if self.margin is None:
            return np.c_[proba.max(1), 1 - proba.max(1)]
        f, outlook = self(x), np.zeros((len(x), 2))
        for model, p in zip(self.models, proba.T, strict=False):
            rows = np.flatnonzero(p > 1e-4)
            mean, variance = model.posterior(x[rows])
            gap, std = np.linalg.norm(mean - f[rows], axis=1), np.sqrt(variance + model.noise)
            close = special.ndtr((self.margin - gap) / std) - special.ndtr((-self.margin - gap) / std)
            outlook[rows] += p[rows, None] * np.c_[close, np.minimum(gap**2 + variance, 4)]  # 4: a jump of 2 std
        return outlook


def fit_paper(x: Array, f: Array, settings: Settings) -> MethodFit:
    """Section 3.7."""
    D = np.c_[f, gradients(x, f, settings.n_neighbors)]
    merges = ward(D, nearest_neighbors(x, settings.n_connect) if settings.n_connect else None)
    labels, models = select_partition(x, f, merges, settings.n_elements, settings.degree, settings.tol)
    wanted = len(models) > 1 and settings.classifier is None
    classifier = select_mlp(x, labels, settings.seed) if wanted else None
    return MethodFit(labels, np.zeros(len(x), bool), models, classifier, max(model.press for model in models))


def fit_robust(x: Array, f: Array, settings: Settings) -> MethodFit:
    """One polynomial, unless a partition predicts better, with its gate's mistakes counted."""
    (N, d), n_elements, n_neighbors = x.shape, settings.n_elements, settings.n_neighbors
    rows = np.sort(np.random.default_rng(settings.seed).permutation(N)[:2000])  # the search needs no more
    near = neighborhoods(x, rows, settings.n_connect or 2 * d + 4)
    data = Observations(x, f, near, settings.degree[1], settings.tol, max_terms=500)

    def result(partition: Partition, gate: Gate | None, error: float) -> MethodFit:
        models, rows = zip(*((element.model, element.rows) for element in partition.elements), strict=True)
        margin = np.clip(3 * math.sqrt(partition.typical_error()), 0.05, 0.5)
        return MethodFit(partition.labels, ~np.any(rows, axis=0), models, gate, error, margin)

    found = single = Partition.whole(data)
    if n_elements[0] > 1 or (n_elements[1] > 1 and single.error.mean() > settings.tol):
        found = search_rows(data, rows, n_elements, n_neighbors)
        if len(rows) < N:  # a small element that the sample missed shows in the worst misfits
            found = search_rows(data, np.union1d(rows, np.argsort(found.errors.min(1))[-500:]), n_elements, n_neighbors)
    if len(found) > 1:
        found = overlap(found)
        gate, errors = fit_gate(found)
        error = errors.mean()
        price = 1.1 if found.smoothness().min() < 0 else 3  # cutting up a smooth function flatters its error most
        misrouting = 0.8 * (error - found.error.mean())  # discounted: a point left out leaves a gap in the border
        if n_elements[0] > 1 or price * found.risk() + misrouting < single.risk():
            return result(found, gate, error)
    return result(single, None, single.error.mean())


class Fit(NamedTuple):
    """The piecewise model of eq. 19, in the scaled units x and f."""

    labels: Indices  # (N,): the element of each run
    strays: Mask  # (N,): the runs that joined no element's fit
    errors: Array  # (N,): each run's squared error when it is left out, summed over the outputs
    models: Sequence[Expansion]
    gate: Any  # a Gate, or a user's fitted classifier; None for one element
    margin: float  # how close a prediction must be to count as right

    def _old(self) -> MethodFit:
        return MethodFit(self.labels, self.strays, self.models, self.gate, 0, self.margin)

    def __call__(self, x: Array) -> Array:
        """The prediction, (n, m)."""
        return self._old()(x)

    def element(self, x: Array) -> Indices:
        """The element that each point lies in, (n,)."""
        return self._old().element(x)

    def confidence(self, x: Array) -> Array:
        """The probability that each prediction is within the margin of the truth, (n,)."""
        return np.minimum(self._old().outlook(x)[:, 0], 1)

    def outlook(self, x: Array) -> tuple[Array, Array, Array]:
        """The belief about f as a mixture of k normals: weights (k, n), means (k, n, m) and stds (k, n, m)."""
        means = np.array([model(x) for model in self.models])
        variances = np.array([model.posterior(x)[1] for model in self.models]) / means.shape[2]
        stds = np.broadcast_to(np.sqrt(np.minimum(variances, 4))[:, :, None], means.shape)
        return self._old().proba(x).T, means, stds


def assemble(whole: Partition, found: Partition, least: int, fronts: bool = True) -> Fit:
    """One polynomial, unless a partition predicts better, with its gate's mistakes counted."""

    def result(partition: Partition, gate: Gate | None, errors: Array) -> Fit:
        models = [element.model for element in partition.elements]
        strays = ~np.any([element.rows for element in partition.elements], axis=0)
        margin = np.clip(3 * math.sqrt(partition.typical_error()), 0.05, 0.5)
        return Fit(partition.labels, strays, errors, models, gate, margin)

    if len(found) > 1:
        gate, errors = fit_gate(found)
        price = 1.1 if found.smoothness().min() < 0 else 3
        misrouting = 0.8 * (errors.mean() - found.error.mean())
        if least > 1 or price * found.risk() + misrouting < whole.risk():
            return result(found, gate, errors)
    return result(whole, None, whole.error)
