"""Where to run the simulator next."""

import numpy as np
from scipy import special
from scipy.spatial import KDTree

from uq_surrogates.answers.events import draw_cloud, find_event, margins
from uq_surrogates.answers.surface import TINY, Outlook, Surface
from uq_surrogates.core.inputs import quasi_uniform
from uq_surrogates.core.laws import REACH
from uq_surrogates.core.tables import Array, by_chunks

THRESHOLD_CANDIDATES = 2**13  # at least, since few of them lie near the threshold
SHORTLIST = 2048  # of the most promising candidates, and as many at random, from which the runs are picked
EXPLORE_EVERY = 5  # such a run fills the largest gap, in case the model is wrong about where it is wrong
SAME_POINT = 1e-9  # a candidate this near to a run is that run
SIDE_POINTS = 512  # that tell which side of a threshold is the rare one
IRRELEVANT = 0.01  # the far tails that hold this share of an event's probability cannot change it, and get no runs
TEMPER = 0.7  # the power of the inputs' density in a candidate's merit: under 1, as a run also informs its surroundings


def around_threshold(surface: Surface, threshold: Array, n: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """At most about n points, in random order, that crowd the rare side of the threshold (m,), and their weights."""
    Z = special.ndtri(quasi_uniform(SIDE_POINTS, surface.d, rng))
    mostly_above = np.median(margins(surface, Z, threshold, np.full(surface.m, np.inf)), axis=0) < 0
    above = np.where(mostly_above, -np.inf, threshold)
    below = np.where(mostly_above, threshold, np.inf)
    Z, weights = draw_cloud(n, find_event(surface, above, below, rng), rng)

    chances = weights @ (margins(surface, Z, above, below) < 0)
    rarest = chances[chances > 0].min() if chances.any() else 0
    inwards = np.argsort(-np.linalg.norm(Z, axis=1))
    relevant = inwards[np.cumsum(weights[inwards]) >= IRRELEVANT * rarest]
    kept = rng.permutation(relevant[(np.abs(Z[relevant]) <= REACH).all(axis=1)])
    return surface.inputs.from_scores(Z[kept]), weights[kept]


def doubt(outlook: Outlook, threshold: Array) -> Array:
    """The chance, (n, m), that an output lies on the other side of the threshold than is believed."""
    above = outlook.chance(threshold, np.inf)
    return np.minimum(above, 1 - above).clip(0)


def suggest(surface: Surface, X: Array, avoid: Array, n: int, threshold: Array | None, n_candidates: int) -> Array:
    """n new points, where the expected error is large and the runs X and the points to avoid are far.

    With a threshold, the error counts only as far as it could put the output on the wrong side.
    """
    rng = np.random.default_rng([surface.seed, len(X), len(avoid)])
    units = by_chunks(surface.mean, X[:SHORTLIST], surface.width).std(axis=0)
    units = np.where(units > 0, units, 1)

    def merit_of(points: Array) -> Array:
        outlook = surface.outlook(points)
        squared_error = outlook.average(outlook.errors(units) ** 2)
        if threshold is None:
            return squared_error.mean(axis=1)
        log_density = -np.sum(surface.inputs.to_scores(points) ** 2 - 1, axis=1) / 2
        return np.exp(TEMPER * log_density) * np.mean(doubt(outlook, threshold) * np.sqrt(squared_error), axis=1)

    size = max(n_candidates, 4 * n)
    if threshold is None:
        candidates = surface.inputs.draw(size, rng)
        locate = surface.inputs.cdf
    else:
        candidates = around_threshold(surface, threshold, max(size, THRESHOLD_CANDIDATES), rng)[0]
        locate = surface.inputs.to_scores  # in which a tail keeps its length
    merit = by_chunks(merit_of, candidates, 4 * surface.width) + TINY
    shortlist = np.union1d(np.argsort(merit)[-SHORTLIST - n :], np.arange(min(SHORTLIST + n, len(merit))))
    candidates = candidates[shortlist]
    return candidates[pick(locate(candidates), merit[shortlist], locate(X), locate(avoid), n)]


def pick(candidates: Array, merit: Array, runs: Array, avoid: Array, n: int) -> list[int]:
    """The rows of n candidates. Each is the best by its merit times its distance from all the points before it."""
    gap = KDTree(runs).query(candidates)[0]
    viable = np.ones(len(candidates))
    if len(avoid):  # from next to 0, for a point no nearer to a run than to one to avoid, to 1 for one twice as near
        to_avoid = KDTree(avoid).query(candidates)[0]
        viable = np.clip(to_avoid / (gap + SAME_POINT) - 1, TINY**0.5, 1)
        gap = np.minimum(gap, to_avoid)
    chosen: list[int] = []
    for run in range(len(runs) + len(avoid), len(runs) + len(avoid) + n):
        score = gap * viable * (1 if run % EXPLORE_EVERY == 0 else merit)
        best = int(np.argmax(np.where(gap > SAME_POINT, score, -1)))
        if gap[best] <= SAME_POINT:
            raise ValueError(f"n is {n}, but the inputs leave only {len(chosen)} likely points that have not been run")
        chosen.append(best)
        gap = np.minimum(gap, np.linalg.norm(candidates - candidates[best], axis=1))
    return chosen
