"""The first design, and the next runs: the three designs of nested_gp.py, for any goal."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from scipy.spatial import KDTree

from nested_gp import Pick, clustering
from uq_surrogates.core.inputs import quasi_uniform
from uq_surrogates.core.surface import Surface
from uq_surrogates.core.tables import TINY, Array
from uq_surrogates.design.goals import Question, accuracy_goal
from uq_surrogates.design.loop import N_CANDIDATES, N_EXPLORING, Site, picks, thin
from uq_surrogates.models.kriging.regression import MAX_RUNS
from uq_surrogates.models.network.curves import ranges
from uq_surrogates.models.network.emulated import Emulated
from uq_surrogates.models.network.fitted import Fitted

STRATEGIES = ("best", "chained", "clustering")
LLOYD_STEPS = 12  # of the first design, after which it seldom improves
POINTS_PER_CELL = 8  # at least, in the cloud that stands for the cube in those steps
GROWTH = 0.25  # the share by which a code's runs may grow between refits: more often gains nothing,
AIMED_GROWTH = 0.1  # unless each run moves the place where the next is needed, as near a threshold or a jump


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


class Plan:
    """The next runs of a network's codes, for a question about a surface, which needs those codes or only some.

    `picks` and `batch` give rows of the cloud, and `arguments` says what to run.
    """

    def __init__(
        self, question: Question, surface: Surface, network: Fitted, strategy: str, rng: np.random.Generator
    ) -> None:
        if strategy not in STRATEGIES:
            raise ValueError(f'strategy must be "best", "chained" or "clustering", not {strategy!r}')
        self.network = network
        self.strategy = strategy
        self.is_aimed = question.aim is not accuracy_goal or network.has_borders

        model: Any = surface.model
        goal = question.goal(surface, rng)
        known = ~model.failing(goal.X, model.fragile)  # no run can lower the error elsewhere
        self.cloud = thin(goal._replace(cost=lambda rows, belief: goal.cost(rows, belief) * known[rows]), surface, rng)
        if not self.is_aimed:  # a smooth network's variance leads to its gaps by itself
            self.cloud = self.cloud._replace(explore=0)
        variances = model.variances(self.cloud.X)
        shares = np.einsum("nm,nmc->cn", self.cloud.costs, variances / variances.sum(axis=2, keepdims=True))
        self.shares = dict(zip(model.costly, shares, strict=True))  # of the cost at each point, by code
        self.values = network.walk(self.cloud.X, Emulated.plausible)
        self.useless = network.fails(self.values, network.fragile)
        if strategy == "chained":
            self.useless = dict.fromkeys(self.useless, np.max(list(self.useless.values()), axis=0))

    def batch(self, costs: Mapping[str, float], spent: float, budget: float) -> Iterator[Pick]:
        """The first picks, until the budget is used or the goal needs a refit."""
        counts = {name: len(node.emulator.table.X) for name, node in self.network.costly.items()}
        costs = {name: costs[name] for name, count in counts.items() if count < MAX_RUNS}
        if self.strategy != "best" and sum(costs.values()) > budget:
            return
        growth = AIMED_GROWTH if self.is_aimed else GROWTH
        most = {name: min(growth * count, MAX_RUNS - count) for name, count in counts.items()}
        planned = Counter[str]()
        for pick in self.picks({name: cost for name, cost in costs.items() if cost <= budget}, spent):
            budget -= sum(costs[name] for name in pick)
            if budget < 0:
                return
            yield pick
            planned.update(pick.keys())
            if any(planned[name] >= most[name] for name in pick):
                return

    def picks(self, costs: Mapping[str, float], spent: float) -> Iterator[Pick]:
        """The runs, best first, of the codes that are named in `costs`, after runs that have cost `spent`."""
        sites = {name: self._site(name) for name in self.network.costly if name in costs}
        if self.strategy != "clustering":
            return picks(sites, costs, spent, self.cloud.explore, self.strategy == "chained") if sites else iter([])
        for site in sites.values():
            site.candidates.gaps = site.gaps
            site.candidates.gaps[:N_EXPLORING] *= not self.is_aimed  # or it would take nothing but those
        return clustering({name: site.candidates for name, site in sites.items()})

    def arguments(self, batch: list[Pick]) -> dict[str, Array]:
        """Each picked code's arguments, side by side."""
        lifts = self.network.lifts
        picked = {}
        for name, node in self.network.costly.items():
            if rows := [pick[name] for pick in batch if name in pick]:
                given = ((lifts.get(source), self.values[source][rows]) for source in node.sources)
                picked[name] = np.hstack([lift(values) if lift else values for lift, values in given])
        return picked

    def _site(self, name: str) -> Site:
        """A code's outputs share its cost as they share its error."""
        node = self.network.costly[name]
        emulator = node.emulator
        X = node.read(self.values)
        X[self.useless[name]] = emulator.table.X[0]  # as if they had been run
        errors = (emulator.belief(X).rms() / ranges(node.results)) ** 2 + TINY
        costs = errors / errors.sum(axis=1, keepdims=True) * np.reshape(self.shares.get(name, 0), (-1, 1))
        points = emulator.locate(X)
        avoid = node.failures.data if node.failures else points[:0]
        reach = self.cloud.reach if self.is_aimed else np.inf  # else the kernels hold as they are, as in the slides
        return Site(emulator, X, costs, points, node.located_runs.data, avoid, points[:0], reach)
