"""Elements, and the tables that say how well each of them explains each run.

A *stray* is a run that no element explains, such as an outlier or a run inside a thin front. It joins no fit.
"""

import functools
from typing import NamedTuple, Self

import numpy as np
from scipy import spatial

from meacd import Array, Indices, Mask
from uq_surrogates.core.tables import chunks
from uq_surrogates.models.piecewise.expansion import Expansion, expand, levels
from uq_surrogates.models.piecewise.fronts import Model

STRAY = -8.0  # the log-density of a stray: four standard deviations of the whole output
PROBES = 16_384  # the most points between runs at which an element's variance is measured
UNSEEN_SHARE = 0.1  # how much the variance between runs adds to an element's risk
SPARE_VOTE = 0.05  # for an element that holds none of a run's neighbours
ELEMENT_PRICE = 10  # in log-density: about what the terms of a border cost
TYPICAL = 0.98  # the quantile at which errors are clipped, to leave out those at a border
SMOOTH = 0.02  # a border is smooth where models foresee all but this share of the squared steps across it
BORDER_DOUBT = 1.5e-5  # the share of the squared jumps below which a gain is lost in the doubt about their place


def nearest_others(points: Array, among: Indices, k: int) -> Indices:
    """The k rows of `among` that lie nearest to each point, itself left out, nearest first: (n, k)."""
    found = among[spatial.KDTree(points[among]).query(points, range(1, k + 2))[1]]
    itself = found == np.arange(len(points))[:, None]
    return np.take_along_axis(found, np.argsort(itself, axis=1, kind="stable")[:, :k], 1)


def neighborhoods(x: Array, among: Indices, k: int) -> Indices:
    """Each run's k nearest others among some rows, by rank, and scaled so that on a grid they lie all around."""
    ranks = levels(x)
    count = ranks.max(0) + 1
    cells = 1.0
    for _ in count:  # solve for the cells per axis: as many in all as runs, but along none more than its levels
        free_axes = max((count > cells).sum(), 1)
        cells *= (len(among) / np.minimum(count, cells).prod()) ** (1 / free_axes)
    return nearest_others(ranks * np.minimum(cells / count, 1), among, min(k, len(among) - 1))


class Element(NamedTuple):
    """A local model, and how well it predicts each of the N runs when that run is left out."""

    model: Model
    rows: Mask  # (N,): the runs that it was fitted to
    error: Array  # (N,): squared, and summed over the outputs
    log_density: Array  # (N,): never below STRAY


class Observations:
    """The runs, x (N, d) and f (N, m), and the settings that the search needs. It remembers the elements it fits."""

    def __init__(
        self, x: Array, f: Array, near: Indices, degree: int, tol: float, max_terms: int, active: Mask
    ) -> None:
        self.x = x
        self.f = f
        self.near = near  # (N, k): each run's neighbours
        self.degree = degree
        self.tol = tol
        self.max_terms = max_terms
        self.active = active  # (d,): the inputs in which those neighbours are near
        self.fitted: dict[bytes, Element] = {}

    @functools.cached_property
    def steps(self) -> Array:
        """The squared change in f from each run to each of its neighbours, (N, k)."""
        return np.column_stack([((self.f[column] - self.f) ** 2).sum(1) for column in self.near.T])

    def element(self, rows: Mask, like: Model | None = None) -> Element:
        """The element whose polynomial is fitted to some rows. It starts from `like`, if that is a polynomial."""
        key = rows.tobytes()
        if key not in self.fitted:
            start = like if isinstance(like, Expansion) else None
            model = expand(self.x[rows], self.f[rows], self.degree, self.max_terms, start)
            self.fitted[key] = self.assess(model, rows)
        return self.fitted[key]

    def assess(self, model: Model, rows: Mask) -> Element:
        """Try a model on every run: on its own rows by leaving each out, and on the others directly."""
        error = np.empty(len(rows))
        variance = np.empty(len(rows))
        error[rows] = model.squares
        variance[rows] = model.noise * (1 / model.slack - 1)
        others = np.flatnonzero(~rows)
        for part in chunks(len(others), self.f.shape[1]):
            chunk = others[part]
            mean, variance[chunk] = model.posterior(self.x[chunk])
            error[chunk] = ((mean - self.f[chunk]) ** 2).sum(1)
        variance += model.noise + self.tol / 10
        log_density = -(error / variance + np.log(variance)) / 2
        return Element(model, rows, error, np.maximum(log_density, STRAY))

    def risk(self, element: Element, own: Mask) -> float:
        """The summed error on some rows, plus a little of the variance between them, which on a grid no row shows."""
        halfway = (self.x[own] + self.x[self.near[own, -1]]) / 2
        variance = element.model.posterior(halfway[:: len(halfway) // PROBES + 1])[1]
        return element.error[own].sum() + UNSEEN_SHARE * len(halfway) * variance.sum() / max(len(variance), 1)


class Partition:
    """E elements, and a label for each of the N runs. Its tables are (N, E)."""

    def __init__(self, data: Observations, elements: list[Element], labels: Indices) -> None:
        self.data = data
        self.elements = elements
        self.labels = labels
        self.own = labels[:, None] == np.arange(len(elements))
        self.votes = self.own[data.near.T].sum(0)  # how many of each run's neighbours each element holds
        self.errors = np.column_stack([element.error for element in elements])
        self.log_density = np.column_stack([element.log_density for element in elements])
        self.log_prior = np.log((self.votes + SPARE_VOTE) / (data.near.shape[1] + SPARE_VOTE * len(elements)))
        self.error = self.errors[self.own]  # (N,): under each run's own element

    @classmethod
    def whole(cls, data: Observations) -> Self:
        """One element for all the runs."""
        N = len(data.x)
        return cls(data, [data.element(np.ones(N, bool))], np.zeros(N, np.intp))

    def __len__(self) -> int:
        return len(self.elements)

    def score(self) -> float:
        """How well each label and value follows from the others. Sorting noise by its sign loses on the labels."""
        return (self.log_density + self.log_prior)[self.own].sum() - ELEMENT_PRICE * len(self)

    def odds(self) -> Array:
        """The log-odds of each label. A stray goes to the model that comes closest."""
        stray = self.log_density.max(1, keepdims=True) == STRAY
        return self.log_prior + np.where(stray, -np.log(self.errors + self.data.tol), self.log_density)

    def risk(self) -> float:
        """The mean of `Observations.risk` per run."""
        return sum(map(self.data.risk, self.elements, self.own.T)) / len(self.labels)

    def typical_error(self) -> float:
        return np.minimum(self.error, np.quantile(self.error, TYPICAL)).mean()

    def misses(self) -> Array:
        """For each run and neighbour, the squared error of the neighbour's model at the run."""
        return np.take_along_axis(self.errors, self.labels[self.data.near], 1)

    def jumps(self) -> Array:
        """The part of each squared step in f that the neighbour's model does not foresee."""
        return np.minimum(self.misses(), self.data.steps)

    def along_borders(self, values: Array) -> Array:
        """Sum a value for each run and neighbour over each pair of elements: a symmetric (E, E) table."""
        E = len(self)
        pair = self.labels[:, None] * E + self.labels[self.data.near]
        table = np.bincount(pair.ravel(), values.ravel(), E * E).reshape(E, E) * (1 - np.eye(E))
        return table + table.T

    def smoothness(self) -> Array:
        """(E, E): positive where two models mostly predict each other's runs far better than f steps between them."""
        return self.along_borders(np.where(self.misses() < SMOOTH * self.data.steps, 1, -1))

    def negligible_error(self) -> float:
        """The tolerance, or more where there are jumps: their place is never exactly known, which costs far more."""
        jumps = self.jumps()
        return self.data.tol + BORDER_DOUBT * self.along_borders(jumps).sum() / jumps.size
