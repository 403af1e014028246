"""The search for fronts, and for the elements that they should replace.

The search for elements cuts a steep front into strips, or takes it for a jump with strays inside, or misses it. So a
front is sought from the runs themselves: first in all of them, then in groups of elements, as beside a true jump.
"""

import logging
from collections.abc import Iterator

import numpy as np

from meacd import Array, Indices, Mask
from uq_surrogates.core.tables import by_chunks
from uq_surrogates.models.piecewise.front_guess import first_level, sample
from uq_surrogates.models.piecewise.fronts import COMPONENTS, Front, Level, fit_front
from uq_surrogates.models.piecewise.outputs import leading_components
from uq_surrogates.models.piecewise.partition import Element, Observations, Partition
from uq_surrogates.models.piecewise.spread import MAX_VARIANCE

logger = logging.getLogger("meacd")

MIN_RUNS = 8  # for each term of a plane: fewer cannot pay for a level and a profile
MIN_INSIDE = 2  # likewise, inside the front: with fewer the hard border stays
SAMPLE_RUNS = 2000  # on which a front is refined ...
SAMPLE_TERMS = 150  # ... with this many terms in its profile, before a last round with all of both
ROUNDS = 12  # at most
PROGRESS = 0.7  # a round should cut the error to this share ...
PATIENCE = 2  # ... and this many in a row that do not are the last
WITHIN_REACH = 3  # times its rival's error: a front with more is given up
PROBES = 4000  # points between the runs, at which the doubt about a front is measured
MIN_SHARE = 0.15  # of the error, for an element to be worth a front
HARMLESS = 1.1  # a front may replace two elements with this many times their error, since it saves their border
DECISIVE = 0.01  # one front with this share of the partition's error leaves no others worth seeking


def neighbour_pairs(data: Observations, rows: Mask) -> Indices:
    """Each of some runs with each of its neighbours among them, (2, p), as positions within `rows`."""
    near = data.near[rows]
    first, column = np.nonzero(rows[near])
    positions = np.cumsum(rows) - 1
    return np.array([first, positions[near[first, column]]])


def refine(x: Array, f: Array, level: Level, degree: int, tol: float) -> Front:
    """The best front of some rounds, each of which gives the level more terms and chooses the profile's anew."""
    max_terms = min(SAMPLE_TERMS, len(x) // 2)
    front = fit_front(x, f, level, degree, max_terms)
    best = front
    stalled = 0
    for _ in range(ROUNDS):
        if stalled == PATIENCE or best.error < tol:
            break
        front = fit_front(x, f, front.level.grown(front.root), degree, max_terms, front.profile)
        stalled = 0 if front.error < PROGRESS * best.error else stalled + 1
        best = min(best, front, key=lambda each: each.error)
    return best


def front_element(data: Observations, front: Front, rows: Mask) -> Element:
    """A front as an element. Each run's error includes the variance around it, where a stretch may lack runs."""
    x = data.x[rows]
    front = front.hedged(x, data.f[rows])
    pairs = neighbour_pairs(data, rows)
    first, second = pairs[:, sample(pairs.shape[1], PROBES)]
    along = np.random.default_rng(0).random((len(first), 1))
    probes = x[first] + along * (x[second] - x[first])
    variance = by_chunks(lambda points: front.posterior(points)[1], probes)
    around = np.bincount(first, np.minimum(variance, MAX_VARIANCE), len(x)) * len(x) / len(probes)
    return data.assess(front._replace(squares=np.minimum(front.squares, MAX_VARIANCE) + around), rows)


def find_front(data: Observations, rows: Mask, rival: float, level: Level | None = None) -> Element | None:
    """A front through some runs, if one comes near the mean squared error `rival`. It may start at a level."""
    x = data.x[rows]
    f = data.f[rows]
    n, d = x.shape
    pairs = neighbour_pairs(data, rows)
    if min(n, pairs.shape[1]) < MIN_RUNS * (d + 1):
        return None
    level = level or first_level(x, leading_components(f, COMPONENTS), data.degree, pairs)
    some = sample(n, SAMPLE_RUNS)
    front = refine(x[some], f[some], level, data.degree, data.tol)
    logger.info("a front through %d runs: leave-one-out error %.3g of the variance", n, front.error)
    if front.error > WITHIN_REACH * rival:
        return None
    if len(some) < n or front.error > data.tol:
        last = fit_front(x, f, front.level, data.degree, min(data.max_terms, n // 2), front.profile)
        if len(some) < n or last.error < front.error:
            front = last
    return front_element(data, front, rows) if front.inside(x).sum() >= MIN_INSIDE * (d + 1) else None


def replace(partition: Partition, group: list[int], element: Element) -> Partition:
    """The partition with one element, the last, in place of a group."""
    others = [e for e in range(len(partition)) if e not in group]
    renumbered = np.full(len(partition), len(others))
    renumbered[others] = np.arange(len(others))
    elements = [partition.elements[e] for e in others]
    return Partition(partition.data, [*elements, element], renumbered[partition.labels])


def groups(partition: Partition) -> Iterator[list[int]]:
    """Each front or badly fitted element with each of its neighbours, smoothest joint first, and then alone."""
    jumps = partition.jumps()
    contacts = partition.along_borders(np.ones_like(jumps))
    mean_jump = partition.along_borders(jumps) / np.maximum(contacts, 1)
    errors = partition.error @ partition.own
    bad = errors > max(MIN_SHARE * errors.sum(), len(jumps) * partition.data.tol)
    for e in np.argsort(-errors).tolist():
        if bad[e] or isinstance(partition.elements[e].model, Front):
            neighbours = np.flatnonzero(contacts[e])
            for other in neighbours[np.argsort(mean_jump[e, neighbours])].tolist():
                yield [e, other]
            yield [e]


def merge_one(partition: Partition, tried: set[bytes]) -> Partition | None:
    """The partition with a front in place of the first group not yet `tried` whose runs it predicts as well."""
    data = partition.data
    for group in groups(partition):
        rows = partition.own[:, group].any(1)
        if rows.tobytes() in tried:
            continue
        tried.add(rows.tobytes())
        risk = sum(data.risk(partition.elements[e], partition.own[:, e]) for e in group) / rows.sum()
        allowed = HARMLESS * risk + partition.negligible_error() if len(group) > 1 else PROGRESS * risk
        model = partition.elements[group[0]].model
        element = find_front(data, rows, allowed, model.level if isinstance(model, Front) else None)
        if element is not None and data.risk(element, rows) / rows.sum() < allowed:
            return replace(partition, group, element)
    return None


def find_fronts(found: Partition) -> list[Partition]:
    """The partition with fronts wherever they help, and one front through all the runs if that comes close.

    A front is held against the error of the local models alone: against the gate's too, a true jump could pass for one.
    """
    data = found.data
    if found.error.mean() <= data.tol:
        return [found]
    everywhere = np.ones(len(data.x), bool)
    element = find_front(data, everywhere, found.error.mean())
    single = [] if element is None else [replace(found, list(range(len(found))), element)]
    if single and single[0].risk() < DECISIVE * found.error.mean() + data.tol:
        return single

    tried = {everywhere.tobytes()}
    merged: Partition | None = found
    while merged is not None:
        found = merged
        merged = merge_one(found, tried)
    return [found, *(each for each in single if each.error.mean() < WITHIN_REACH * found.error.mean())]
