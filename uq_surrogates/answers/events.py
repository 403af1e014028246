"""Weighted points that follow the laws, but crowd where a rare event happens.

They are drawn in normal scores, from a mixture of normal laws. Some of its parts are centred on the origin and reach
far in every direction; the others are centred on the event's separate regions, found by the cross-entropy method.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special
from scipy.spatial.distance import cdist

from uq_surrogates.core.inputs import quasi_uniform
from uq_surrogates.core.tables import TINY, Array, by_chunks

Margins = Callable[[Array], Array]  # from scores (n, d) to how far each output lies outside its event, (n, m)

WIDENINGS = np.array([0, 1.8, 3.6])  # the parts at the origin have a standard deviation of 1 + this / √d
SEARCH_POINTS = 4096  # in each round of the search, at most,
POINTS_PER_SCORE = 256  # and with few inputs
SPREADS = (2.5, 1.8, 1.3, 1, 1)  # of the scores in its first rounds: under wider laws, no region is rare
MAX_ROUNDS = 10  # a round gains a factor of ten or more in rarity
ELITE = 0.02  # the share of a round's points, those nearest to the event, on which the next is centred at least
N_CENTRES = 12  # for one output's event
CLUSTER_STEPS = 8  # of k-means: the centres need only be near their regions
SOFTNESS = 2  # the variance of a cluster: under it, the centres within one region run together
TEMPER = 0.5  # weights are raised to this power in clustering, so that a lesser region keeps a centre
COMMON = 0.05  # an event of this probability needs no search
MAX_SEARCHES = 8  # outputs whose events are searched for, spread from the rarest to the least rare


class Cloud(NamedTuple):
    Z: Array  # (n, d): normal scores
    weights: Array  # (n,): a weighted sum estimates a mean under the laws


def draw_cloud(n: int, centres: Array, rng: np.random.Generator) -> Cloud:
    """About n points: half around the centres (k, d) if there are any, and the rest around the origin."""
    k, d = centres.shape
    means = np.vstack([np.zeros((len(WIDENINGS), d)), centres])
    widths = np.r_[1 + WIDENINGS / np.sqrt(d), np.ones(k)]
    shares = np.r_[np.full(len(WIDENINGS), 1 / len(WIDENINGS)), np.full(k, 1 / max(k, 1))]
    counts = np.ceil(n * shares / shares.sum()).astype(int)
    part = np.repeat(np.arange(len(means)), counts)  # a stretch of a Sobol sequence is evenly spread too
    steps = special.ndtri(quasi_uniform(len(part), d, rng))
    # A reflection turns the first and most even coordinate towards the centre, along which the event changes most.
    mirrors = (means + np.copysign(np.linalg.norm(means, axis=1), means[:, 0])[:, None] * np.eye(1, d))[part]
    steps -= mirrors * (2 * np.sum(mirrors * steps, axis=1) / (np.sum(mirrors**2, axis=1) + TINY))[:, None]
    Z = means[part] + widths[part, None] * steps

    def log_density(Z: Array) -> Array:
        exponents = np.log(counts) - d * np.log(widths) - cdist(Z, means, "sqeuclidean") / (2 * widths**2)
        top = exponents.max(axis=1)
        return top + np.log(np.exp(exponents - top[:, None]).sum(axis=1))

    return Cloud(Z, np.exp(-(Z**2).sum(axis=1) / 2 - by_chunks(log_density, Z, len(means))))


def centres_of(Z: Array, weights: Array) -> Array:
    """Up to N_CENTRES centres of the weighted points: soft k-means, from a start that misses no distant region."""
    weights = weights**TEMPER + TINY
    centres = Z[[weights.argmax()]]
    distances = np.full(len(Z), np.inf)
    for _ in range(N_CENTRES - 1):
        distances = np.minimum(distances, cdist(Z, centres[-1:], "sqeuclidean")[:, 0])
        centres = np.vstack([centres, Z[np.argmax(weights * distances)]])
    for _ in range(CLUSTER_STEPS):
        distances = cdist(centres, Z, "sqeuclidean")
        members = np.exp((distances.min(axis=0) - distances) / (2 * SOFTNESS))
        members = members * (weights / members.sum(axis=0)) + TINY
        centres = members @ Z / members.sum(axis=1, keepdims=True)
    return centres[~np.tril(cdist(centres, centres) < 1, -1).any(axis=1)]


def find_event(margins: Margins, d: int, rng: np.random.Generator) -> Array:
    """Centres, (k, d), for the regions of the scores in which an output's margin is negative.

    The first rounds look under wider laws, where points fall in every region by themselves. Following the margin down
    from the centre would lose a region whose margin is in larger units than another's.
    """
    none = np.empty((0, d))
    n = min(POINTS_PER_SCORE * (d + 2), SEARCH_POINTS)
    first = draw_cloud(n, none, rng)
    chances = first.weights @ (margins(first.Z) < 0)
    rare = np.argsort(chances, kind="stable")[: np.sum(chances < COMMON)]
    found = [none]
    for output in rare[:: 1 + (len(rare) - 1) // MAX_SEARCHES] if len(rare) else rare:
        centres = none
        for round in range(MAX_ROUNDS):
            spread = SPREADS[min(round, len(SPREADS) - 1)]
            Z, weights = draw_cloud(n, centres / spread, rng)
            margin = margins(spread * Z)[:, output]
            level = max(np.quantile(margin, ELITE), 0)
            elite = margin < level if (margin < level).any() else margin <= level  # a plateau shows no way down
            centres = spread * centres_of(Z[elite], weights[elite])
            if level == 0 and round >= len(SPREADS) - 1:
                break
        found.append(centres)
    return np.vstack(found)
