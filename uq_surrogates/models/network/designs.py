"""The first design, and the next runs: the three designs of nested_gp.py, for any goal."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from scipy.spatial import KDTree

from nested_gp import Pick, Values, clustering
from uq_surrogates.core.inputs import quasi_uniform
from uq_surrogates.core.surface import Surface
from uq_surrogates.core.tables import TINY, Array, chunks, finite_rows
from uq_surrogates.design.goals import Question, accuracy_goal
from uq_surrogates.design.loop import N_CANDIDATES, N_EXPLORING, Site, picks, thin
from uq_surrogates.models.kriging.regression import MAX_RUNS
from uq_surrogates.models.network.curves import ranges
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
        self.growth = GROWTH if question.aim is accuracy_goal and not network.has_borders else AIMED_GROWTH

        model: Any = surface.model
        goal = question.goal(surface, rng)
        known = ~model.failing(goal.X)  # no run can lower the error elsewhere
        self.cloud = thin(goal._replace(cost=lambda rows, belief: goal.cost(rows, belief) * known[rows]), surface, rng)
        variances = model.variances(self.cloud.X)
        shares = np.einsum("nm,nmc->cn", self.cloud.costs, variances / variances.sum(axis=2, keepdims=True))
        self.shares = dict(zip(model.costly, shares, strict=True))  # of the cost at each point, by code

    def batch(self, costs: Mapping[str, float], spent: float, budget: float) -> Iterator[Pick]:
        """The first picks, until the budget is used or the goal needs a refit."""
        counts = {name: len(node.emulator.table.X) for name, node in self.network.costly.items()}
        costs = {name: costs[name] for name, count in counts.items() if count < MAX_RUNS}
        if self.strategy != "best" and sum(costs.values()) > budget:
            return
        most = {name: min(self.growth * count, MAX_RUNS - count) for name, count in counts.items()}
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
        parts = [{name: node.read(values) for name, node in self.network.costly.items()} for values in self._values()]
        names = [name for name in self.network.costly if name in costs]
        sites = {name: self._site(name, np.concatenate([part[name] for part in parts])) for name in names}
        if self.strategy != "clustering":
            return picks(sites, costs, spent, self.cloud.explore, self.strategy == "chained") if sites else iter([])
        for site in sites.values():
            site.candidates.gaps = site.gaps * (np.arange(len(site.gaps)) >= N_EXPLORING)
        return clustering({name: site.candidates for name, site in sites.items()})

    def arguments(self, batch: list[Pick]) -> dict[str, Array]:
        """Each picked code's arguments, side by side."""
        nodes = self.network.nodes
        picked: dict[str, list[Array]] = {}
        for rows, values in zip(self._chunks(), self._values(), strict=True):
            for name, row in (each for pick in batch for each in pick.items() if rows.start <= each[1] < rows.stop):
                given = [(nodes.get(source), values[source][row - rows.start]) for source in nodes[name].sources]
                whole = [node.lift(value) if node and node.lift else value for node, value in given]
                picked.setdefault(name, []).append(np.concatenate(whole))
        return {name: np.array(picked[name]) for name in nodes if name in picked}

    def _chunks(self) -> Iterator[slice]:
        return chunks(len(self.cloud.X), self.network.width)

    def _values(self) -> Iterator[Values]:
        """The results on which codes would be run, at one chunk of the cloud after another."""
        return (self.network.walk(self.cloud.X[rows], lambda node, X: node.plausible(X)) for rows in self._chunks())

    def _site(self, name: str, X: Array) -> Site:
        """For a code that would read X at the cloud's points. Its outputs share its cost as they share its error."""
        node = self.network.costly[name]
        emulator = node.emulator
        useless = self.network.failing(self.cloud.X).any(axis=1) if self.strategy == "chained" else node.fails(X)
        X = np.where((useless | ~finite_rows(X))[:, None], emulator.table.X[0], X)  # as if they had been run
        errors = (emulator.belief(X).rms() / ranges(emulator.table.Y)) ** 2 + TINY
        costs = errors / errors.sum(axis=1, keepdims=True) * np.reshape(self.shares.get(name, 0), (-1, 1))
        points = node.locate(X)
        avoid = node.failures.data if node.failures else points[:0]
        return Site(emulator, X, costs, points, node.locate(emulator.table.X), avoid, points[:0], self.cloud.reach)
