"""The first design, and what later runs aim at: accuracy everywhere, or the side of a threshold."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from nested_gp import FLOOR
from uq_surrogates.answers.next_runs import around_threshold, doubt
from uq_surrogates.answers.surface import Outlook
from uq_surrogates.core.inputs import quasi_uniform
from uq_surrogates.core.tables import Array, by_chunks
from uq_surrogates.models.network.fitted import Fitted
from uq_surrogates.models.network.wiring import final_codes

Worth = Callable[[Array, Array], Array]  # of a result's variance, from its mean and standard deviation, (n, m)

N_CANDIDATES = 512  # points to choose a batch from; the variance is integrated over twice as many
LLOYD_STEPS = 12  # of the first design, after which it seldom improves
POINTS_PER_CELL = 8  # at least, in the cloud that stands for the cube in those steps
TAIL = 1e-4  # the probability that a cloud leaves out at each end of an input, as its far tail may be unphysical
GROWTH = 0.25  # refitting more often gains nothing

THRESHOLD_GROWTH = 0.1  # each run near a threshold moves the place where the next is needed
THRESHOLD_POINTS = 2**14  # among which those in doubt about a threshold are sought
N_SCOUTS = 128  # a quarter of the candidates


def space_filling(n: int, d: int, rng: np.random.Generator) -> Array:
    """A Latin hypercube in [0, 1]^d with a small minimax criterion.

    Points move to the centres of their cells, as in k-means, and then back to the n levels of each input. The best
    design on the way is kept.
    """
    cloud = quasi_uniform(2 ** int(np.log2(max(POINTS_PER_CELL * n, 2 * N_CANDIDATES))), d, rng)
    levels = (np.arange(n)[:, None] + rng.uniform(0.25, 0.75, (n, d))) / n  # uneven, or symmetric codes would repeat
    centres = cloud[:n]
    tried = []
    for _ in range(LLOYD_STEPS):
        design = np.take_along_axis(levels, centres.argsort(axis=0).argsort(axis=0), axis=0)
        distances, cells = KDTree(design).query(cloud)
        tried.append((distances.max(), design))
        centres = design.copy()
        np.add.at(centres, cells, cloud)
        centres /= 1 + np.bincount(cells, minlength=n)[:, None]
    return min(tried, key=lambda pair: pair[0])[1]


class Goal(NamedTuple):
    """What a design is to lower: the sum over the points X, and over some codes' columns, of worth * variance.

    The first N_CANDIDATES points are the candidates. Those of no weight are *scouts*: places at which to look for
    what the model does not suspect.
    """

    X: Array  # (n, d)
    weights: Array  # (n,): a point's weight in an integral under the laws
    worth: dict[str, Worth]  # by code
    growth: float  # the share by which a code's runs may grow before the goal needs a refit


def inverse(values: Array) -> Array:
    """1 / values, and 0 in place of 1 / 0."""
    return 1 / np.where(values > 0, values, np.inf)


def accuracy_goal(fitted: Fitted, rng: np.random.Generator) -> Goal:
    """The variance of every final code, relative to that of its predictions.

    Errors are largest at the edges, where few points fall. So half the points follow the arcsine law, which crowds
    the edges, and importance weights undo the bias.
    """
    U = quasi_uniform(2 * N_CANDIDATES, len(fitted.names), rng)
    edgy = slice(N_CANDIDATES // 2, 3 * N_CANDIDATES // 2)  # half of the candidates, and half of the rest
    U[edgy] = np.sin(np.pi / 2 * U[edgy]) ** 2
    U = TAIL + (1 - 2 * TAIL) * U
    arcsine = np.prod(1 / (np.pi * np.sqrt(U * (1 - U))), axis=1)

    def worth(code: str) -> Worth:
        spread = fitted.spread(code)
        return lambda mean, std: inverse(spread) ** 2 / len(spread)

    worths = {code: worth(code) for code in final_codes(fitted.wiring)}
    return Goal(fitted.inputs.ppf(U), 1 / (1 + arcsine), worths, GROWTH)


def threshold_goal(fitted: Fitted, thresholds: Mapping[str, Array], rng: np.random.Generator) -> Goal:
    """The standard deviation of some codes, times the chance that it puts a point on the wrong side of a threshold.

    Few points add to that, so the cloud is picked from a larger one by priority sampling: a point's chance to stay is
    in proportion to what it adds, and its weight is divided by that chance.
    """

    def worth(code: str) -> Worth:
        spread = fitted.spread(code)
        units = np.where(spread > 0, spread, 1)
        return lambda mean, std: doubt(Outlook.normal(mean, std), thresholds[code]) * inverse(std) / units

    worths = {code: worth(code) for code in thresholds}
    clouds = [around_threshold(fitted.surface(code), thresholds[code], THRESHOLD_POINTS, rng) for code in thresholds]
    X, weights = map(np.concatenate, zip(*clouds, strict=True))

    def adds(rows: Array) -> Array:
        total = np.zeros(len(rows))
        for code in thresholds:
            mean, std = fitted.linear(code, rows)
            total += np.sum(worths[code](mean, std) * std**2, axis=1) * ~fitted.failing(code, rows)
        return np.nan_to_num(total)

    added = weights * (by_chunks(adds, X, sum(map(len, thresholds.values()))) + FLOOR)
    priorities = added / (1 - rng.random(len(X)))
    kept = np.argsort(-priorities)[: 2 * N_CANDIDATES]
    kept_weights = weights[kept] * np.maximum(priorities[kept[-1]] / added[kept], 1)

    scouts = rng.permutation(len(X))[:N_SCOUTS]
    return Goal(X[np.r_[scouts, kept]], np.r_[np.zeros(len(scouts)), kept_weights], worths, THRESHOLD_GROWTH)
