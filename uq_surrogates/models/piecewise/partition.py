"""Elements, and the tables that say how well each of them explains each run.

A *stray* is a run that no element explains, such as an outlier or a run inside a thin front. It joins no fit.
"""

from typing import NamedTuple

import numpy as np
from scipy import spatial

from meacd import Array, Indices, Mask
from uq_surrogates.core.tables import chunks, ranks
from uq_surrogates.models.piecewise.expansion import Expansion, expand
from uq_surrogates.models.piecewise.fronts import Model

STRAY = -8.0  # the log-density of a stray: four standard deviations of the whole output
SPARE_VOTE = 0.05  # for an element that holds none of a run's neighbours
ELEMENT_PRICE = 10  # in log-density: about what the terms of a border cost
TYPICAL = 0.98  # the quantile at which errors are clipped, to leave out those at a border
BORDER_DOUBT = 3e-5  # the share of the squared jumps below which a gain is lost in the doubt about their place
UNEVEN_ERRORS = 3  # the mean of squared errors over their median, which is 2.2 for normal noise
SMOOTH_ERROR = 1e-3  # a polynomial with less error than this ...
SMOOTH_SLACK = 0.3  # ... that leaves less than this share of the runs' freedom to noise needs no rival


def some_rows(n: int, size: int, seed: int = 0) -> Indices:
    """At most `size` of n rows, in order."""
    return np.sort(np.random.default_rng(seed).permutation(n)[:size])


def nearest_others(points: Array, among: Indices, k: int) -> Indices:
    """The k rows of `among` that lie nearest to each point, itself left out, nearest first: (n, k)."""
    found = among[spatial.KDTree(points[among]).query(points, range(1, k + 2))[1]]
    itself = found == np.arange(len(points))[:, None]
    return np.take_along_axis(found, np.argsort(itself, axis=1, kind="stable")[:, :k], 1)


def neighborhoods(x: Array, among: Indices, k: int) -> Indices:
    """Each run's k nearest others among some rows, by rank, and scaled so that on a grid they lie all around."""
    order = ranks(x)
    count = order.max(0) + 1
    cells = 1.0
    for _ in count:  # solve for the cells per axis: as many in all as runs, but along none more than its levels
        free_axes = max((count > cells).sum(), 1)
        cells *= (len(among) / np.minimum(count, cells).prod()) ** (1 / free_axes)
    return nearest_others(order * np.minimum(cells / count, 1), among, min(k, len(among) - 1))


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

    def element(self, rows: Mask, like: Model | None = None) -> Element:
        """The element whose polynomial is fitted to some rows. It starts from `like`, if that is a polynomial."""
        key = rows.tobytes()
        if key not in self.fitted:
            start = like if isinstance(like, Expansion) else None
            model = expand(self.x[rows], self.f[rows], self.degree, self.max_terms, start)
            self.fitted[key] = self.assess(model, rows)
        return self.fitted[key]

    def whole(self, model: Model | None = None) -> "Partition":
        """One element for all the runs. Its model may be given."""
        rows = np.ones(len(self.x), bool)
        if model:
            self.fitted[rows.tobytes()] = self.assess(model, rows)
        return Partition(self, [self.element(rows)], np.zeros(len(rows), np.intp))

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

    def __len__(self) -> int:
        return len(self.elements)

    def score(self) -> float:
        """How well each label and value follows from the others. Sorting noise by its sign loses on the labels."""
        return (self.log_density + self.log_prior)[self.own].sum() - ELEMENT_PRICE * len(self)

    def odds(self) -> Array:
        """The log-odds of each label. A stray goes to the model that comes closest."""
        stray = self.log_density.max(1, keepdims=True) == STRAY
        return self.log_prior + np.where(stray, -np.log(self.errors + self.data.tol), self.log_density)

    def is_resolved(self) -> bool:
        """Whether the error is within the tolerance, or is only that of too few runs of a smooth output.

        A polynomial passes through the runs of a smooth output. What a jump or a kink leaves, it takes for noise.
        """
        error = self.error.mean()
        slack = self.elements[0].model.slack.mean()
        return error <= self.data.tol or (len(self) == 1 and error < SMOOTH_ERROR and slack < SMOOTH_SLACK)

    def typical_error(self) -> float:
        return np.minimum(self.error, np.quantile(self.error, TYPICAL)).mean()

    def joints(self) -> list[list[int]]:
        """The pairs of elements, first those whose models best predict the runs just across their border.

        If any touch, those that do not are left out.
        """
        contacts = self.own.T @ self.votes
        misses = self.own.T @ (self.votes * np.log(self.errors + self.data.tol))
        contacts += contacts.T
        pairs = np.argwhere(np.tril(contacts, -1)).tolist() or np.argwhere(np.tri(len(self), k=-1)).tolist()
        return sorted(pairs, key=lambda pair: (misses + misses.T)[*pair] / max(contacts[*pair], 1))

    def negligible_error(self) -> float:
        """The tolerance, or more where there are jumps: their place is never exactly known, which costs far more."""
        theirs = self.labels[self.data.near]
        across = theirs != self.labels[:, None]
        jumps = np.take_along_axis(self.errors, theirs, 1)[across]
        return self.data.tol + (BORDER_DOUBT * across.mean() * np.median(jumps) if len(jumps) else 0)

    def is_uneven(self) -> bool:
        """Whether the errors gather in a few runs, as those of noise would not."""
        return self.error.mean() > UNEVEN_ERRORS * np.median(self.error) + self.data.tol

    def joined(self, group: list[int], element: Element) -> "Partition":
        """The partition with one element, the last, in place of a group."""
        others = [e for e in range(len(self)) if e not in group]
        renumbered = np.full(len(self), len(others))
        renumbered[others] = np.arange(len(others))
        return Partition(self.data, [*(self.elements[e] for e in others), element], renumbered[self.labels])
