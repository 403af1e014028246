"""The one loop that turns any goal into runs, of one simulator or of the codes of a network.

It is the I-optimal design of nested_gp.py: each run removes the most of the goal's cost, given those before it.
"""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from nested_gp import FLOOR, SAME_POINT, Candidates, Pick, VarianceReduction, best_i_optimal, chained_i_optimal
from uq_surrogates.core.model import Kernel, Model
from uq_surrogates.core.surface import Surface
from uq_surrogates.core.tables import Array, Indices, by_chunks
from uq_surrogates.design.goals import Goal, Question

N_CANDIDATES = 512  # points to choose a batch from; the cost is summed over twice as many
N_EXPLORING = 128  # of the candidates, whatever their cost, for the runs that explore
BATCH = 128  # runs that are picked from one set of candidates
AT_BORDERS = 0.3  # the most reach where there are borders: a run beside one says little of its place
GOLDEN = (np.sqrt(5) - 1) / 2  # its multiples spread any share of exploring runs evenly among the others


class Cloud(NamedTuple):
    """The few points that stand for a goal. The first N_CANDIDATES are the candidates, of which the first explore."""

    X: Array  # (n, d)
    costs: Array  # (n, m): of the error in each output, weight included
    explore: float
    reach: float


def thin(goal: Goal, surface: Surface, rng: np.random.Generator) -> Cloud:
    """By priority sampling: a point's chance to stay is in proportion to its cost, which is divided by that chance."""

    def costs(rows: Indices) -> Array:
        return np.nan_to_num(goal.weights[rows, None] * goal.cost(rows, surface.model.belief(goal.X[rows])))

    every = np.arange(len(goal.X))
    totals = by_chunks(lambda rows: costs(rows).sum(axis=1), every, 4 * surface.width) + FLOOR
    priorities = totals / (1 - rng.random(len(every)))
    kept = np.argsort(-priorities)[: 2 * N_CANDIDATES]
    boost = np.maximum(priorities[kept[-1]] / totals[kept], 1) if len(kept) < len(every) else np.ones(len(kept))
    kept_costs = boost[:, None] * by_chunks(costs, kept, 4 * surface.width)
    exploring = np.resize(every, N_EXPLORING)
    return Cloud(goal.X[np.r_[exploring, kept]], np.pad(kept_costs, [(N_EXPLORING, 0), (0, 0)]), *goal[3:])


class Site(VarianceReduction):
    """One simulator, and the gain of running it at each candidate.

    `X`, (n, f), is what its model sees at the cloud's points, and `costs`, (n, m), what the error of each output
    costs there. `points` are the same points where distances are measured, and so are its `runs`, the points to
    `avoid`, and those `pending`, which have been picked already. `reach` is the goal's.
    """

    def __init__(
        self,
        model: Model,
        X: Array,
        costs: Array,
        points: Array,
        runs: Array,
        avoid: Array,
        pending: Array,
        reach: float,
    ) -> None:
        to_run = KDTree(runs).query(points)[0] + SAME_POINT
        tried = np.vstack([runs, avoid, pending])
        gaps = KDTree(tried).query(points)[0] + SAME_POINT
        # From next to 0, for a point no nearer to a run than to one to avoid, to 1 for one twice as near
        viable = np.clip(KDTree(avoid).query(points)[0] / to_run - 1, np.sqrt(FLOOR), 1)
        self.viable = viable[:N_CANDIDATES]
        costs = (costs + FLOOR) * (viable * (gaps / to_run) ** 2)[:, None]

        apart = cdist(points, points[:N_CANDIDATES], "sqeuclidean") / np.outer(gaps, gaps[:N_CANDIDATES])
        kernels = model.kernels(X, X[:N_CANDIDATES])
        kernels = [each._replace(covariance=each.covariance * np.exp(-apart / (2 * reach**2))) for each in kernels]
        others = np.setdiff1d(range(model.m), [column for kernel in kernels for column in kernel.columns])
        if len(others):
            length = min(reach, AT_BORDERS if model.has_borders else 1)
            kernels.append(Kernel(others, np.exp(-apart / (2 * length**2)), np.ones(len(X)), SAME_POINT))
        self.candidates = Candidates(points[:N_CANDIDATES], tried)
        self.parts = [VarianceReduction(costs[:, k.columns].sum(axis=1), *k[1:], self.candidates) for k in kernels]
        self.gains = self.integrate()

    def integrate(self) -> Array:
        return self.viable * sum(part.gains for part in self.parts)

    def add(self, i: int) -> None:
        for part in self.parts:
            part.add(i)
        self.gains = self.integrate()

    @property
    def gaps(self) -> Array:
        """The worth of each candidate to a run that explores."""
        return self.candidates.gaps * self.candidates.new() * self.viable


def picks(
    sites: Mapping[str, Site], costs: Mapping[str, float], spent: float, explore: float, chained: bool = False
) -> Iterator[Pick]:
    """The next runs, as rows of the cloud, after runs that have cost `spent`. A share of the cost explores.

    Each pick runs one simulator or, if `chained`, all of them at one point.
    """
    while True:
        widest = max(sites, key=lambda name: sites[name].gaps[:N_EXPLORING].max())
        names = list(sites) if chained else [widest]
        gaps = sites[widest].gaps[:N_EXPLORING]
        if round(spent / sum(costs[name] for name in names)) * GOLDEN % 1 < explore and gaps.max() > SAME_POINT:
            pick = dict.fromkeys(names, int(gaps.argmax()))
        else:
            pick = next(chained_i_optimal(sites) if chained else best_i_optimal(sites, costs), {})
        if not pick:
            return
        yield pick
        for name, i in pick.items():
            sites[name].add(i)
            spent += costs[name]


def suggest(surface: Surface, question: Question, runs: Array, avoid: Array, n: int) -> Array:
    """n new points, (n, d), for a simulator that has been run at `runs`."""
    rng = np.random.default_rng([surface.seed, len(runs), len(avoid)])
    locate = surface.model.locate
    chosen = np.empty((0, surface.d))
    while len(chosen) < n:
        cloud = thin(question.goal(surface, rng), surface, rng)
        site = Site(
            surface.model,
            cloud.X,
            cloud.costs,
            locate(cloud.X),
            locate(runs),
            locate(avoid),
            locate(chosen),
            cloud.reach,
        )
        batch = picks({"": site}, {"": 1}, len(runs) + len(avoid) + len(chosen), cloud.explore)
        rows = [pick[""] for pick in islice(batch, min(n - len(chosen), BATCH))]
        if not rows:
            raise ValueError(f"n is {n}, but the inputs leave only {len(chosen)} likely points that have not been run")
        chosen = np.vstack([chosen, cloud.X[rows]])
    return chosen
