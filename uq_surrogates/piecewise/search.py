"""The search for elements."""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np
from scipy import spatial
from scipy.cluster import hierarchy

from meacd import Array, Indices, Mask, Range, logger, nearest_neighbors, partitions, ward
from uq_surrogates.piecewise.expansion import Expansion, expand, levels
from uq_surrogates.piecewise.raw import _by_chunks, _chunks, gradients

# Robust Step 4: split an element with Ward, move points to the model that predicts them, merge what needs no border

STRAY = -8.0  # the log-density of an observation that no model explains, as on a thin front; it joins no fit


def neighborhoods(x: Array, among: Indices, k: int) -> Indices:
    """Each point's k nearest others among some rows, by rank, and scaled so that on a grid they lie all around."""
    ranks, k = levels(x), min(k, len(among) - 1)
    count, cells = ranks.max(0) + 1, 1.0
    for _ in count:  # solve for the cells per axis: as many in all as points, but along none more than its levels
        cells *= (len(among) / np.minimum(count, cells).prod()) ** (1 / max((count > cells).sum(), 1))
    points, near = ranks * np.minimum(cells / count, 1), np.empty((len(x), k), np.intp)
    near[among] = nearest_neighbors(points[among], k)
    others = np.setdiff1d(np.arange(len(x)), among)
    near[others] = spatial.KDTree(points[among]).query(points[others], range(1, k + 1))[1]
    return among[near]


class Element(NamedTuple):
    """A local model, the rows that it was fitted to, and how well it predicts each observation when left out."""

    model: Expansion
    rows: Mask
    error: Array
    log_density: Array


class Observations:
    """The data and the settings that every step of the search needs. It remembers the elements that it has fitted."""

    def __init__(self, x: Array, f: Array, near: Indices, degree: int, tol: float, max_terms: int) -> None:
        self.x, self.f, self.near, self.degree, self.tol, self.max_terms = x, f, near, degree, tol, max_terms
        self.fitted: dict[bytes, Element] = {}

    @functools.cached_property
    def steps(self) -> Array:
        """The squared change in f from each point to each of its neighbours."""
        return np.column_stack([((self.f[column] - self.f) ** 2).sum(1) for column in self.near.T])

    def element(self, rows: Mask, like: Expansion | None = None) -> Element:
        if (key := rows.tobytes()) not in self.fitted:
            model = expand(self.x[rows], self.f[rows], self.degree, self.max_terms, like)
            self.fitted[key] = self.assess(model, rows)
        return self.fitted[key]

    def assess(self, model: Expansion, rows: Mask) -> Element:
        error, variance = np.empty((2, len(rows)))
        for chunk in _chunks(len(rows)):
            mean, variance[chunk] = model.posterior(self.x[chunk])
            error[chunk] = ((mean - self.f[chunk]) ** 2).sum(1)
        error[rows], variance[rows] = model.squares, model.noise * (1 / model.slack - 1)
        variance += model.noise + self.tol / 10
        return Element(model, rows, error, np.maximum(-(error / variance + np.log(variance)) / 2, STRAY))

    def risk(self, element: Element, own: Mask) -> float:
        """The summed error on some rows, plus a little of the variance between them, which on a grid no row shows."""
        halfway = (self.x[own] + self.x[self.near[own, -1]]) / 2
        return element.error[own].sum() + 0.1 * _by_chunks(lambda x: element.model.posterior(x)[1], halfway).sum()


class Partition:
    """Elements and a label for each observation. Its tables are (N, elements)."""

    def __init__(self, data: Observations, elements: list[Element], labels: Indices) -> None:
        self.data, self.elements, self.labels = data, elements, labels
        self.own = labels[:, None] == np.arange(len(elements))
        self.votes = np.eye(len(elements))[labels[data.near]].sum(1)  # how many neighbours each element holds
        self.errors = np.column_stack([element.error for element in elements])
        self.log_density = np.column_stack([element.log_density for element in elements])
        self.log_prior = np.log((self.votes + 0.05) / (self.votes + 0.05).sum(1, keepdims=True))
        self.error = self.errors[self.own]

    @classmethod
    def whole(cls, data: Observations) -> Self:
        return cls(data, [data.element(np.ones(len(data.x), bool))], np.zeros(len(data.x), np.intp))

    def __len__(self) -> int:
        return len(self.elements)

    def score(self) -> float:
        """How well each label and value follows from the others. Sorting noise by its sign loses on the labels."""
        return (self.log_density + self.log_prior)[self.own].sum() - 10 * len(self)

    def odds(self) -> Array:
        """The log-odds of each label. A stray goes to the model that comes closest."""
        stray = self.log_density.max(1, keepdims=True) == STRAY  # the floor that `assess` sets
        return self.log_prior + np.where(stray, -np.log(self.errors + self.data.tol), self.log_density)

    def risk(self) -> float:
        return sum(map(self.data.risk, self.elements, self.own.T)) / len(self.labels)

    def typical_error(self) -> float:
        return np.minimum(self.error, np.quantile(self.error, 0.98)).mean()

    def misses(self) -> Array:
        """For each point and neighbour, the squared error of the neighbour's model at the point."""
        return np.take_along_axis(self.errors, self.labels[self.data.near], 1)

    def jumps(self) -> Array:
        """The part of each step in f that the neighbour's model does not foresee."""
        return np.minimum(self.misses(), self.data.steps)

    def along_borders(self, values: Array) -> Array:
        """Sum a value for each point and neighbour over each pair of elements: a symmetric (E, E) table."""
        pair, E = self.labels[:, None] * len(self) + self.labels[self.data.near], len(self)
        table = np.bincount(pair.ravel(), values.ravel(), E * E).reshape(E, E) * (1 - np.eye(E))
        return table + table.T

    def smoothness(self) -> Array:
        """(E, E): positive where two models mostly predict each other's points far better than f steps between them."""
        return self.along_borders(np.where(self.misses() < 0.02 * self.data.steps, 1, -1))

    def negligible_error(self) -> float:
        """The tolerance, or more where there are jumps: their place is never exactly known, which costs far more."""
        jumps = self.jumps()
        return self.data.tol + 1.5e-5 * self.along_borders(jumps).sum() / jumps.size


def split(partition: Partition, e: int, pieces: int, f: Array, slopes: Array) -> Partition:
    """Cut element e by connected Ward clustering in (f, ∇f), with both brought to a size of 1."""
    data, rows = partition.data, np.flatnonzero(partition.labels == e)
    f, slopes = f[rows] / (np.linalg.norm(f[rows].std(0)) + 1e-6), slopes[rows] - np.median(slopes[rows], axis=0)
    size = np.linalg.norm(slopes, axis=1, keepdims=True)
    slopes /= np.maximum(size, np.quantile(size, 0.8)) + 1e-6  # slopes taken across a jump are huge
    merges = ward(np.c_[f, slopes].round(6), neighborhoods(data.x[rows], np.arange(len(rows)), data.near.shape[1]))
    rows, labels = rows[hierarchy.leaves_list(merges)], partition.labels.copy()
    spans = next(itertools.islice(partitions(merges), pieces - 1, None))
    for new, (start, stop) in enumerate(spans[1:], len(partition)):
        labels[rows[start:stop]] = new
    elements = [*partition.elements, *(data.element(labels == new) for new in range(len(partition), labels.max() + 1))]
    elements[e] = data.element(labels == e)
    return Partition(data, elements, labels)


def move_points(partition: Partition, rounds: int) -> Partition:
    """Give each observation to its likeliest element and refit. An element left with under three is dropped."""
    data = partition.data
    for _ in range(rounds):
        odds = partition.odds()
        rows = (partition.log_density > STRAY).T & (odds.argmax(1) == np.arange(len(partition))[:, None])
        if len(alive := np.flatnonzero(rows.sum(1) >= 3)):
            elements = [data.element(rows[e], partition.elements[e].model) for e in alive]
            partition = Partition(data, elements, odds[:, alive].argmax(1))
    return partition


def mergers(partition: Partition) -> Iterator[tuple[Partition, bool]]:
    """Each way to join two elements that touch, smoothest joint first, and whether it predicts as well as they do."""
    data, elements, labels = partition.data, partition.elements, partition.labels
    jumps = partition.jumps()
    contacts = partition.along_borders(np.ones_like(jumps))
    mean_jump = partition.along_borders(jumps) / np.maximum(contacts, 1)
    pairs = np.argwhere(np.tril(contacts if contacts.any() else contacts + 1, -1)).tolist()
    allowance = len(labels) * (partition.negligible_error() + 0.02 * partition.typical_error())
    for a, b in sorted(pairs, key=lambda pair: mean_jump[*pair]):
        larger = max(elements[a], elements[b], key=lambda element: element.rows.sum())
        union = data.element(elements[a].rows | elements[b].rows, larger.model)
        rest = [union if e == b else element for e, element in enumerate(elements) if e != a]
        merged = Partition(data, rest, np.where(labels == a, b, labels - (labels > a)))
        harm = (merged.error - partition.error)[union.rows].sum()
        yield merged, harm < allowance or merged.score() > partition.score()


def merge_elements(partition: Partition, most: int) -> Partition:
    """Merge while that does no harm, and beyond that while there are too many elements."""
    while len(partition) > 1:
        if simpler := next((merged for merged, harmless in mergers(partition) if harmless), None):
            partition = simpler
        elif len(partition) > most:
            partition = min((merged for merged, _ in mergers(partition)), key=lambda merged: merged.error.mean())
        else:
            break
    return partition


def search_partition(data: Observations, n_elements: Range, n_neighbors: Range) -> Partition:
    """Replaces Algorithm 4: split the element with the most error and let the pieces settle, while that pays."""
    N, d = data.x.shape
    best = Partition.whole(data)
    f = data.f @ np.linalg.svd(data.f, full_matrices=False)[2][:3].T  # of many outputs, three principal components
    slopes = gradients(data.x, f, (min(n_neighbors[0], N - 1), min(n_neighbors[1], N - 1)))
    failed: list[int] = []
    while len(failed) < 2 and best.error.mean() > best.negligible_error():
        size, share = best.own.sum(0), best.error @ best.own / best.error.sum()
        share[size < 6] = share[failed] = 0
        if share[e := int(share.argmax())] < 0.15:
            break
        pieces = int(np.clip(size[e] // (6 * (d + 1)), 2, 8 if len(best) == 1 else 2))
        trial = move_points(split(best, e, pieces, f, slopes), 3)
        trial = move_points(merge_elements(trial, n_elements[1]), 2)
        logger.info("%d elements: leave-one-out error %.3g of the variance", len(trial), trial.error.mean())
        if trial.score() > best.score() and trial.error.mean() < 0.9 * best.error.mean():
            best, failed = trial, []
        else:
            failed.append(e)
    while len(best) < n_elements[0]:
        best = split(best, int(best.own.sum(0).argmax()), 2, f, slopes)
    return best


def search_rows(data: Observations, rows: Indices, n_elements: Range, n_neighbors: Range) -> Partition:
    """Search for a partition of some rows with short expansions, then let it label the other rows."""
    N, d = data.x.shape
    x, f = data.x[rows], data.f[rows]
    near = data.near if len(x) == N else neighborhoods(x, np.arange(len(x)), data.near.shape[1])
    few = Observations(x, f, near, data.degree, data.tol, max_terms=min(30 * d, 120))
    found = search_partition(few, n_elements, n_neighbors)
    elements = [data.assess(each.model, np.isin(np.arange(N), rows[each.rows])) for each in found.elements]
    labels = np.zeros(N, np.intp)
    labels[rows] = found.labels  # these rows are everyone's neighbours, so they can vote on the rest
    labels = Partition(data, elements, labels).odds().argmax(1)
    labels[rows] = found.labels
    return Partition(data, elements, labels)


def overlap(partition: Partition) -> Partition:
    """Refit each element, with the neighbours over its border if they help it to predict its own points."""
    data, elements = partition.data, []
    for element, own, votes in zip(partition.elements, partition.own.T, partition.votes.T, strict=True):
        explained, wide = element.log_density > STRAY, own | (votes > 0)
        choices = [data.element(rows, element.model) for rows in (own & explained, own, wide) if rows.any()]
        elements.append(choices[np.argmin([data.risk(choice, own) for choice in choices])])
    return Partition(data, elements, partition.labels)
