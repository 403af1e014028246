"""The search for fronts, and for the elements that they should replace.

The search for elements cuts a steep front into strips, or takes it for a jump with strays inside, or misses it. So a
front is sought from the runs themselves: first in all of them, then in groups of elements, as beside a true jump.
"""

import logging
from collections.abc import Iterator

import numpy as np

from meacd import Array, Indices, Mask
from uq_surrogates.core.tables import by_chunks
from uq_surrogates.models.piecewise.expansion import most_degrees
from uq_surrogates.models.piecewise.front_guess import first_phase
from uq_surrogates.models.piecewise.fronts import Front, Phase, fit_front
from uq_surrogates.models.piecewise.outputs import leading_components
from uq_surrogates.models.piecewise.partition import Element, Observations, Partition, some_rows
from uq_surrogates.models.piecewise.search import SAMPLE_RUNS, SEARCH_TERMS
from uq_surrogates.models.piecewise.spread import MAX_VARIANCE

logger = logging.getLogger("meacd")

FRONT_RUNS = 8  # for each term of a plane: fewer cannot pay for a phase and a profile
RUNS_INSIDE = 2  # likewise, inside the front: with fewer the hard border stays
PROGRESS = 0.7  # a round should cut the error to this share ...
STALLED_ROUNDS = 2  # ... and this many in a row that do not are the last
OUTCLASSED = 3  # times its rival's error: a front with more is given up


def neighbour_pairs(data: Observations, rows: Mask) -> Indices:
    """Each of some runs with each of its neighbours among them, (2, p), as positions within `rows`."""
    near = data.near[rows]
    first, column = np.nonzero(rows[near])
    positions = np.cumsum(rows) - 1
    return np.array([first, positions[near[first, column]]])


def refine(x: Array, f: Array, phase: Phase, degree: int, tol: float) -> Front:
    """The best front of some rounds, each of which gives the phase more terms and chooses the profile's anew."""
    max_terms = min(SEARCH_TERMS, len(x))
    front = fit_front(x, f, phase, degree, max_terms)
    best = front
    stalled = 0
    while stalled < STALLED_ROUNDS and best.error > tol:
        front = fit_front(x, f, front.grown(most_degrees(x)), degree, max_terms, front.profile)
        stalled = 0 if front.error < PROGRESS * best.error else stalled + 1
        best = min(best, front, key=lambda each: each.error)
    return best


def front_element(data: Observations, front: Front, rows: Mask) -> Element:
    """A front as an element. Each run's error includes the variance around it, where a stretch may lack runs."""
    x = data.x[rows]
    front = front.with_full_doubt(x, most_degrees(x))
    pairs = neighbour_pairs(data, rows)
    first, second = pairs[:, some_rows(pairs.shape[1], 2 * SAMPLE_RUNS)]
    along = np.random.default_rng(0).random((len(first), 1))
    probes = x[first] + along * (x[second] - x[first])
    variance = by_chunks(lambda points: front.posterior(points)[1], probes)
    around = np.bincount(first, np.minimum(variance, MAX_VARIANCE), len(x)) * len(x) / len(probes)
    return data.assess(front._replace(squares=np.minimum(front.squares, MAX_VARIANCE) + around), rows)


def find_front(data: Observations, rows: Mask, rival: float, phase: Phase | None = None) -> Element | None:
    """A front through some runs, if one comes near the mean squared error `rival`. It may start at a phase."""
    x = data.x[rows]
    f = data.f[rows]
    n, d = x.shape
    pairs = neighbour_pairs(data, rows)
    if min(n, pairs.shape[1]) < FRONT_RUNS * (d + 1):
        return None
    phase = phase or first_phase(x, leading_components(f, 1), data.degree, pairs)
    some = some_rows(n, SAMPLE_RUNS)
    front = refine(x[some], f[some], phase, data.degree, data.tol)
    logger.info("a front through %d runs: leave-one-out error %.3g of the variance", n, front.error)
    if front.error > OUTCLASSED * rival:
        return None
    if len(some) < n or front.error > data.tol:
        last = fit_front(x, f, front.phase, data.degree, min(data.max_terms, n), front.profile)
        if len(some) < n or last.error < front.error:
            front = last
    return front_element(data, front, rows) if front.inside(x).sum() >= RUNS_INSIDE * (d + 1) else None


def groups(partition: Partition) -> Iterator[list[int]]:
    """Each front, and the worst element unless it is only noisy: with each of its neighbours, and then alone."""
    seeds = [e for e, element in enumerate(partition.elements) if isinstance(element.model, Front)]
    if partition.is_uneven():
        seeds.append(int((partition.error @ partition.own).argmax()))
    for e in seeds:
        yield from ([e, sum(pair) - e] for pair in partition.joints() if e in pair)
        yield [e]


def merge_one(partition: Partition, tried: set[bytes]) -> Partition | None:
    """The partition with a front in place of the first group not yet `tried` whose runs it predicts as well."""
    data = partition.data
    for group in groups(partition):
        rows = partition.own[:, group].any(1)
        if rows.tobytes() in tried:
            continue
        tried.add(rows.tobytes())
        allowed = partition.error[rows].mean() + partition.negligible_error() * (len(group) - 1)
        model = partition.elements[group[0]].model
        element = find_front(data, rows, allowed, model.phase if isinstance(model, Front) else None)
        if element is not None and element.error[rows].mean() < allowed:
            return partition.joined(group, element)
    return None


def find_fronts(found: Partition) -> list[Partition]:
    """The partition with fronts wherever they help, and one front through all the runs if that comes close.

    A front is held against the error of the local models alone: against the gate's too, a true jump could pass for one.
    """
    data = found.data
    if found.is_resolved():
        return [found]
    everywhere = np.ones(len(data.x), bool)
    element = find_front(data, everywhere, found.error.mean())
    single = []
    if element is not None and element.error.mean() < OUTCLASSED * found.error.mean():
        single = [found.joined(list(range(len(found))), element)]
        if OUTCLASSED * element.error.mean() < found.error.mean():
            return single
    tried = {everywhere.tobytes()}
    while merged := merge_one(found, tried):
        found = merged
    return [*single, found]
