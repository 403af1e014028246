"""The fit."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from meacd import Array, Indices, Mask, Range, gradients, nearest_neighbors, select_mlp, select_partition, ward
from uq_surrogates.piecewise.gate import Gate, fit_gate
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


class Fit(NamedTuple):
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


def fit_paper(x: Array, f: Array, settings: Settings) -> Fit:
    """Section 3.7."""
    D = np.c_[f, gradients(x, f, settings.n_neighbors)]
    merges = ward(D, nearest_neighbors(x, settings.n_connect) if settings.n_connect else None)
    labels, models = select_partition(x, f, merges, settings.n_elements, settings.degree, settings.tol)
    wanted = len(models) > 1 and settings.classifier is None
    classifier = select_mlp(x, labels, settings.seed) if wanted else None
    return Fit(labels, np.zeros(len(x), bool), models, classifier, max(model.press for model in models))


def fit_robust(x: Array, f: Array, settings: Settings) -> Fit:
    """One polynomial, unless a partition predicts better, with its gate's mistakes counted."""
    (N, d), n_elements, n_neighbors = x.shape, settings.n_elements, settings.n_neighbors
    rows = np.sort(np.random.default_rng(settings.seed).permutation(N)[:2000])  # the search needs no more
    near = neighborhoods(x, rows, settings.n_connect or 2 * d + 4)
    data = Observations(x, f, near, settings.degree[1], settings.tol, max_terms=500)

    def result(partition: Partition, gate: Gate | None, error: float) -> Fit:
        models, rows = zip(*((element.model, element.rows) for element in partition.elements), strict=True)
        margin = np.clip(3 * math.sqrt(partition.typical_error()), 0.05, 0.5)
        return Fit(partition.labels, ~np.any(rows, axis=0), models, gate, error, margin)

    found = single = Partition.whole(data)
    if n_elements[0] > 1 or (n_elements[1] > 1 and single.error.mean() > settings.tol):
        found = search_rows(data, rows, n_elements, n_neighbors)
        if len(rows) < N:  # a small element that the sample missed shows in the worst misfits
            found = search_rows(data, np.union1d(rows, np.argsort(found.errors.min(1))[-500:]), n_elements, n_neighbors)
    if len(found) > 1:
        found = overlap(found)
        gate, error = fit_gate(found)
        price = 1.1 if found.smoothness().min() < 0 else 3  # cutting up a smooth function flatters its error most
        misrouting = 0.8 * (error - found.error.mean())  # discounted: a point left out leaves a gap in the border
        if n_elements[0] > 1 or price * found.risk() + misrouting < single.risk():
            return result(found, gate, error)
    return result(single, None, single.error.mean())
