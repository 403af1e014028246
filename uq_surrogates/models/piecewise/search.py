"""The search for elements, in place of the paper's Algorithm 4.

Split the worst element by the paper's clustering, move each run to the model that predicts it, merge the elements
that need no border, and keep the result if it predicts better.
"""

import itertools
import logging
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.cluster import hierarchy

from meacd import Array, Indices, Range, gradients, partitions, ward
from uq_surrogates.models.piecewise.expansion import FIRST_TERMS, expand
from uq_surrogates.models.piecewise.outputs import leading_components
from uq_surrogates.models.piecewise.partition import (
    STRAY,
    Observations,
    Partition,
    nearest_others,
    neighborhoods,
    some_rows,
)

logger = logging.getLogger("meacd")

SAMPLE_RUNS = 2000  # a larger table is searched on a sample of this size, and then again with its worst misfits
FINAL_TERMS = 500  # of a final polynomial
SEARCH_TERMS = 120  # the most while searching: enough to tell a jump from a slope
CLUSTERED = 3  # of many outputs, the principal components that are clustered
FIRST_PIECES = 8  # of the first cut, so that most pieces lie on one side of every jump
RUNS_PER_SLOPE = 6  # a piece has this many runs, on average, for each term of a plane
ELEMENT_RUNS = 3  # at least
SPLIT_GAIN = 0.97  # a split must cut the error to this share
MOVES = 3  # rounds of moving runs, before each attempt to merge
WORST = 0.1  # of an element's largest error: the few runs above this may be an element
STEEP = 0.8  # the quantile at which slopes are clipped: those taken across a jump are huge
RESOLUTION = 1e-6  # features are rounded to this, so that the units of the data cannot break ties


class Settings(NamedTuple):
    """MEACD's settings after checking, under the names that `fit_meacd` gives them."""

    n_elements: Range
    degree: Range
    n_neighbors: Range | None
    n_connect: int | None
    tol: float
    seed: int


def features(data: Observations, n_neighbors: Range | None) -> tuple[Array, Array]:
    """The leading principal components of f, and their gradients in the active inputs by Algorithm 3."""
    x = data.x[:, data.active]
    N, d = x.shape
    f = leading_components(data.f, CLUSTERED)
    least, most = np.minimum(n_neighbors or (3 * d, 3 * d), N - 1)
    neighbors = nearest_others(np.c_[x, f], np.arange(N), most)
    return f, gradients(x, f, neighbors, (least, most))


def split(partition: Partition, e: int, pieces: int, f: Array, slopes: Array) -> Partition:
    """Cut element e by connected Ward clustering in (f, ∇f), with both brought to a size of 1."""
    data = partition.data
    rows = np.flatnonzero(partition.labels == e)
    f = f[rows] / (np.linalg.norm(f[rows].std(0)) + RESOLUTION)
    slopes = slopes[rows] - np.median(slopes[rows], axis=0)
    size = np.linalg.norm(slopes, axis=1, keepdims=True)
    slopes /= np.maximum(size, np.quantile(size, STEEP)) + RESOLUTION
    graph = neighborhoods(data.x[rows][:, data.active], np.arange(len(rows)), data.near.shape[1])
    merges = ward(np.rint(np.c_[f, slopes] / RESOLUTION), graph)

    leaves = rows[hierarchy.leaves_list(merges)]
    spans = next(itertools.islice(partitions(merges), pieces - 1, None))
    return carve(partition, e, [leaves[start:stop] for start, stop in spans[1:]])


def carve(partition: Partition, e: int, pieces: list[Indices]) -> Partition:
    """Make new elements of some of the runs of element e."""
    data = partition.data
    labels = partition.labels.copy()
    elements = partition.elements.copy()
    for rows in pieces:
        labels[rows] = len(elements)
        elements.append(data.element(labels == len(elements)))
    elements[e] = data.element(labels == e)
    return Partition(data, elements, labels)


def move_points(partition: Partition) -> Partition:
    """Give each run to its likeliest element and refit. An element that is left with too few is dropped."""
    data = partition.data
    for _ in range(MOVES):
        odds = partition.odds()
        chosen = odds.argmax(1) == np.arange(len(partition))[:, None]
        rows = chosen & (partition.log_density > STRAY).T
        alive = np.flatnonzero(rows.sum(1) >= ELEMENT_RUNS)
        if len(alive):
            elements = [data.element(rows[e], partition.elements[e].model) for e in alive]
            partition = Partition(data, elements, odds[:, alive].argmax(1))
    return partition


def mergers(partition: Partition) -> Iterator[Partition]:
    """Each way to join two elements that touch, smoothest joint first."""
    for pair in partition.joints():
        smaller, larger = sorted((partition.elements[e] for e in pair), key=lambda element: element.rows.sum())
        yield partition.joined(pair, partition.data.element(smaller.rows | larger.rows, larger.model))


def merge_elements(partition: Partition, most: int, loss: float = 1) -> Partition:
    """Merge while that multiplies the error by at most `loss` or raises the score, or there are too many elements."""
    while len(partition) > 1:
        allowed = loss * partition.error.mean() + partition.negligible_error()
        for merged in mergers(partition):
            if merged.error.mean() < allowed or merged.score() > partition.score():
                break
        else:
            if len(partition) <= most:
                break
            merged = min(mergers(partition), key=lambda each: each.error.mean())
        partition = merged
    return partition


def cuts(partition: Partition, e: int, f: Array, slopes: Array) -> Iterator[Partition]:
    """Ways to split element e, the likeliest to succeed first."""
    planes = partition.own[:, e].sum() / (partition.data.active.sum() + 1)  # how many its runs could fix
    pieces = int(np.clip(planes / RUNS_PER_SLOPE, 2, FIRST_PIECES)) if len(partition) == 1 else 2
    yield split(partition, e, pieces, f, slopes)
    yield split(partition, e, 2, 0 * f, slopes)  # at a kink, the values only mislead
    error = partition.error * partition.own[:, e]
    worst = np.flatnonzero(error > WORST * error.max())
    if len(worst) >= ELEMENT_RUNS and partition.is_uneven() and len(worst) < planes:
        yield carve(partition, e, [worst])  # a small element, which may not even show in the active inputs


def improve(partition: Partition, e: int, f: Array, slopes: Array, most: int) -> Partition | None:
    """The first cut of element e that predicts better once its pieces have settled."""
    for cut in cuts(partition, e, f, slopes):
        trial = cut
        for _ in range(2):  # runs move more freely once the pieces have merged
            trial = merge_elements(move_points(trial), most)
        logger.info("%d elements: leave-one-out error %.3g of the variance", len(trial), trial.error.mean())
        if trial.score() > partition.score() and trial.error.mean() < SPLIT_GAIN * partition.error.mean():
            return trial
    return None


def search_partition(data: Observations, settings: Settings) -> Partition:
    """Split the element with the most error, while that pays."""
    least, most = settings.n_elements
    best = data.whole()
    f, slopes = features(data, settings.n_neighbors)
    while best.error.mean() > best.negligible_error():
        errors = best.error @ best.own * (best.own.sum(0) >= 2 * ELEMENT_RUNS)
        better = improve(best, int(errors.argmax()), f, slopes, most) if errors.any() else None
        if better is None:
            break
        best = better
    while len(best) < least:
        best = split(best, int(best.own.sum(0).argmax()), 2, f, slopes)
    return best


def search_rows(data: Observations, rows: Indices, settings: Settings) -> Partition:
    """Search for a partition of some rows with short expansions, then let it label the other rows."""
    N, d = data.x.shape
    x = data.x[rows]
    near = data.near if len(x) == N else neighborhoods(x[:, data.active], np.arange(len(x)), data.near.shape[1])
    max_terms = min(FIRST_TERMS * d, SEARCH_TERMS)
    few = Observations(x, data.f[rows], near, data.degree, data.tol, max_terms, data.active)
    found = search_partition(few, settings)
    elements = [data.assess(each.model, np.isin(np.arange(N), rows[each.rows])) for each in found.elements]
    labels = np.zeros(N, np.intp)
    labels[rows] = found.labels  # these rows are everyone's neighbours, so they can vote on the rest
    labels = Partition(data, elements, labels).odds().argmax(1)
    labels[rows] = found.labels
    return Partition(data, elements, labels)


def polish(partition: Partition) -> Partition:
    """Refit each element to all its runs with all its terms: with its strays or without, whichever predicts better."""
    data = partition.data
    elements = []
    for element, own in zip(partition.elements, partition.own.T, strict=True):
        explained = own & (element.log_density > STRAY)
        choices = [data.element(rows, element.model) for rows in (explained, own) if rows.any()]
        risks = [choice.error[own].sum() for choice in choices]
        elements.append(choices[np.argmin(risks)])
    return Partition(data, elements, partition.labels)


def observe(x: Array, f: Array, settings: Settings) -> Partition:
    """One polynomial for all the runs. It says which inputs matter, and only in those are neighbours sought."""
    model = expand(x, f, settings.degree[1], FINAL_TERMS)
    active = model.active
    rows = some_rows(len(x), SAMPLE_RUNS, settings.seed)
    near = neighborhoods(x[:, active], rows, settings.n_connect or 2 * active.sum() + 4)
    return Observations(x, f, near, settings.degree[1], settings.tol, FINAL_TERMS, active).whole(model)


def find_elements(whole: Partition, settings: Settings) -> Partition:
    """The best partition that the search finds, which may be the one polynomial that it starts from."""
    data = whole.data
    if settings.n_elements[0] == 1 and whole.is_resolved():
        return whole
    rows = some_rows(len(data.x), SAMPLE_RUNS, settings.seed)
    found = search_rows(data, rows, settings)
    if len(rows) < len(data.x):
        misfits = np.argsort(found.errors.min(1))[-len(rows) // 4 :]  # where a small element shows
        found = search_rows(data, np.union1d(rows, misfits), settings)
    return polish(found) if len(found) > 1 else whole
