"""Weighted points that follow the inputs' laws, but crowd where a rare event happens.

They are drawn in normal scores, from a mixture of normal laws. Some of its parts are centred on the origin and reach
far in every direction; the others are centred on the event's separate regions, found by the cross-entropy method.
"""

from typing import NamedTuple

import numpy as np
from scipy import special
from scipy.cluster.vq import vq
from scipy.spatial.distance import cdist

from uq_surrogates.answers.surface import Surface
from uq_surrogates.core.inputs import quasi_uniform
from uq_surrogates.core.tables import Array, by_chunks

WIDENINGS = np.array([0, 1.8, 3.6])  # the parts at the origin have a standard deviation of 1 + this / √d
SEARCH_POINTS = 4096  # in each round of the search
MAX_ROUNDS = 10  # a round gains a factor of ten or more in rarity
ELITE = 0.1  # the share of a round's points, those nearest to the event, on which the next is centred
N_CENTRES = 8  # for one output's event
LLOYD_STEPS = 4  # of k-means: the centres need only be near their regions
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
    Z = means[part] + widths[part, None] * special.ndtri(quasi_uniform(len(part), d, rng))

    def log_density(Z: Array) -> Array:
        exponents = -cdist(Z, means, "sqeuclidean") / (2 * widths**2) - d * np.log(widths)
        return special.logsumexp(exponents, axis=1, b=counts)

    return Cloud(Z, np.exp(-(Z**2).sum(axis=1) / 2 - by_chunks(log_density, Z, len(means))))


def centres_of(Z: Array, weights: Array) -> Array:
    """Up to N_CENTRES centres of the weighted points: k-means, from a start that misses no distant region."""
    weights = weights**TEMPER + np.finfo(float).tiny
    centres = Z[[weights.argmax()]]
    for _ in range(N_CENTRES - 1):
        centres = np.vstack([centres, Z[np.argmax(weights * vq(Z, centres)[1] ** 2)]])
    for _ in range(LLOYD_STEPS):
        members = (vq(Z, centres)[0] == np.arange(len(centres))[:, None]) * weights
        members = members[members.any(axis=1)]
        centres = members @ Z / members.sum(axis=1, keepdims=True)
    return centres


def margins(surface: Surface, Z: Array, above: Array, below: Array) -> Array:
    """How far the predictions, (n, m), lie outside the event above < y < below: negative within it."""

    def margin(Z: Array) -> Array:
        f = surface.mean(surface.inputs.from_scores(Z))
        return np.maximum(above - f, f - below)

    return by_chunks(margin, Z, surface.width)


def find_event(surface: Surface, above: Array, below: Array, rng: np.random.Generator) -> Array:
    """Centres, (k, d), for the regions in which the outputs lie between above and below, each (m,)."""
    none = np.empty((0, surface.d))
    first = draw_cloud(SEARCH_POINTS, none, rng)
    first_margins = margins(surface, first.Z, above, below)
    chances = first.weights @ (first_margins < 0)
    rare = np.argsort(chances, kind="stable")[: np.sum(chances < COMMON)]
    found = [none]
    for output in rare[:: 1 + (len(rare) - 1) // MAX_SEARCHES] if len(rare) else rare:
        cloud, margin = first, first_margins[:, output]
        for round in range(MAX_ROUNDS):
            level = max(np.quantile(margin, ELITE), 0)
            elite = margin < level if (margin < level).any() else margin <= level  # a plateau shows no way down
            centres = centres_of(cloud.Z[elite], cloud.weights[elite])
            if level == 0 and round > 0:
                break
            cloud = draw_cloud(SEARCH_POINTS, centres, rng)
            margin = margins(surface, cloud.Z, above, below)[:, output]
        found.append(centres)
    return np.vstack(found)
