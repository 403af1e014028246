"""The next runs: the three designs of nested_gp.py, fed from a fitted network and a goal."""

from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np
from scipy.spatial.distance import cdist

from nested_gp import (
    FLOOR,
    SAME_POINT,
    Candidates,
    Covariance,
    Pick,
    Values,
    VarianceReduction,
    arguments,
    best_i_optimal,
    by_name,
    chained_i_optimal,
    clustering,
    linearise,
)
from uq_surrogates.answers.next_runs import EXPLORE_EVERY
from uq_surrogates.core.tables import Array, chunks
from uq_surrogates.models.kriging.emulator import MAX_RUNS, MAX_VECTOR
from uq_surrogates.models.network.fitted import Fitted
from uq_surrogates.models.network.goals import N_CANDIDATES, Goal
from uq_surrogates.models.network.nodes import Emulated
from uq_surrogates.models.network.wiring import final_codes

STRATEGIES = ("best", "chained", "clustering")
BLURRED = 0.02  # a predicted curve that is unsure by this share of its widest range may be unlike any true one


def true_to_life(node: Emulated, X: Array) -> Array:
    """A node's mean, with the nearest recorded curve in place of each blurred one.

    A smeared shock is no curve that the next code will ever meet, and a run on it would teach its emulator nonsense.
    """
    mean = node.mean(X)
    if mean.shape[1] > MAX_VECTOR:
        recorded = node.Y[:, node.columns]
        std = np.linalg.norm(node.narrowed(result=True).errors(X), axis=2)
        blurred = std.mean(axis=1) > BLURRED * np.ptp(recorded, axis=0).max()
        mean[blurred] = node.Y[cdist(mean[blurred][:, node.columns], recorded).argmin(axis=1)]
    return mean


class Plan:
    """The next runs by one strategy. `picks` and `batch` give rows of goal.X, and `arguments` says what to run."""

    def __init__(self, fitted: Fitted, goal: Goal, strategy: str) -> None:
        if strategy not in STRATEGIES:
            raise ValueError(f'strategy must be "best", "chained" or "clustering", not {strategy!r}')
        self.fitted = fitted
        self.strategy = strategy
        targets = [*goal.worth, *(final_codes(fitted.wiring) if strategy == "chained" else [])]
        self.network = fitted.network(targets)
        self.whole = fitted.network(targets, whole=True)
        self.costly = {name: fitted.emulated[name] for name in self.network.wiring if name in fitted.emulated}

        failing = [fitted.failing(code, goal.X) for code in targets]
        useless = np.any(failing, axis=0) if strategy == "chained" else np.all(failing, axis=0)
        if strategy == "clustering":  # it would take nothing but scouts
            useless |= goal.weights == 0
        self.goal = goal._replace(X=goal.X[~useless], weights=goal.weights[~useless])

    def batch(self, costs: Mapping[str, float], spent: float, budget: float) -> Iterator[Pick]:
        """The first picks, until the budget is used or the goal needs a refit."""
        counts = {name: len(np.unique(node.X, axis=0)) for name, node in self.costly.items()}
        costs = {name: costs[name] for name, count in counts.items() if count < MAX_RUNS}
        if self.strategy != "best" and sum(costs.values()) > budget:
            return
        most = {name: min(self.goal.growth * count, MAX_RUNS - count) for name, count in counts.items()}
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
        nodes = {name: node for name, node in self.costly.items() if name in costs}
        if not nodes or len(self.goal.X) == 0:
            return iter([])
        features = self._features()
        candidates = {}
        for name, node in nodes.items():
            units = node.view.units
            candidates[name] = Candidates(features[name][:N_CANDIDATES] / units, node.features(node.X) / units)
            candidates[name].gaps[self.fitted.failing(name, self.goal.X[:N_CANDIDATES])] = 0  # as if they had run
        if self.strategy == "clustering":
            return clustering(candidates)

        shares = self._shares()
        reductions = {}
        for name, node in nodes.items():
            terms = node.emulator.covariances(features[name], features[name][:N_CANDIDATES])
            reductions[name] = VarianceReduction(list(map(Covariance._make, terms)), shares[name], candidates[name])
        return self._with_scouts(reductions, costs, spent)

    def arguments(self, batch: list[Pick]) -> dict[str, Array]:
        """Each picked code's arguments, side by side."""
        picked = {}
        for name in self.costly:
            rows = [pick[name] for pick in batch if name in pick]
            if rows:
                picked[name] = arguments(self._values(self.goal.X[rows]), self.network.wiring[name])
        return picked

    def _values(self, X: Array) -> Values:
        """The predicted results on which codes would be run."""
        values = by_name(self.network.inputs, X)
        for name, sources in self.network.wiring.items():
            x = arguments(values, sources)
            apart = name in self.costly and self.strategy != "chained"
            values[name] = true_to_life(self.costly[name], x) if apart else self.whole.nodes[name].mean(x)
        return values

    def _features(self) -> dict[str, Array]:
        """What each emulator would see at every point."""
        parts: dict[str, list[Array]] = {name: [] for name in self.costly}
        for rows in chunks(len(self.goal.X), self.fitted.width(self.whole)):
            values = self._values(self.goal.X[rows])
            for name, node in self.costly.items():
                parts[name].append(node.features(arguments(values, self.network.wiring[name])))
        return {name: np.nan_to_num(np.concatenate(part)) for name, part in parts.items()}

    def _shares(self) -> dict[str, Array]:
        """What each error of each code adds to the goal at every point, (n, q)."""
        X = self.goal.X
        failing = {code: self.fitted.failing(code, X) for code in self.goal.worth}
        Q = self.fitted.count_errors(self.network)
        shares = np.full((len(X), Q), FLOOR)
        for rows in chunks(len(X), self.fitted.width(self.network) * (1 + Q)):
            linear = linearise(self.network, X[rows])
            for code, worth in self.goal.worth.items():
                scale = np.sqrt(worth(linear.means[code], linear.std(code)))
                added = np.sum((linear.effects[code] * scale[..., None]) ** 2, axis=1)
                shares[rows] += np.where(failing[code][rows, None], 0, added)
        shares *= self.goal.weights[:, None]
        return {name: shares[:, linear.own[name]] for name in self.costly}

    def _with_scouts(
        self, reductions: dict[str, VarianceReduction], costs: Mapping[str, float], spent: float
    ) -> Iterator[Pick]:
        """The I-optimal picks; but one part in EXPLORE_EVERY of the cost goes to the scout in the widest gap."""
        chained = self.strategy == "chained"
        optimal = chained_i_optimal(reductions) if chained else best_i_optimal(reductions, costs)
        scouts = self.goal.weights[:N_CANDIDATES] == 0
        while True:
            gaps = {name: reduction.candidates.gaps * scouts for name, reduction in reductions.items()}
            widest = max(gaps, key=lambda name: gaps[name].max())
            names = list(reductions) if chained else [widest]
            due = round(spent / sum(costs[name] for name in names)) % EXPLORE_EVERY == 0
            if due and gaps[widest].max() > SAME_POINT:
                pick = dict.fromkeys(names, int(gaps[widest].argmax()))
                for name, i in pick.items():
                    reductions[name].add(i)
            else:
                pick = next(optimal, {})
            if not pick:
                return
            yield pick
            spent += sum(costs[name] for name in pick)
