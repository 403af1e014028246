"""Where to run the codes: the first design, and the clouds on which the designs of nested_gp.py choose the next."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree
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
from uq_surrogates.answers.next_runs import EXPLORE_EVERY, around_threshold, doubt
from uq_surrogates.answers.surface import Outlook
from uq_surrogates.inputs import quasi_uniform
from uq_surrogates.kriging.emulator import MAX_VECTOR
from uq_surrogates.network.curves import ranges
from uq_surrogates.network.fitted import Fitted
from uq_surrogates.network.nodes import Emulated
from uq_surrogates.network.wiring import final_codes
from uq_surrogates.tables import Array, by_chunks, chunks

STRATEGIES = ("best", "chained", "clustering")
N_CANDIDATES = 512  # points to choose a batch from; the variance is integrated over twice as many
LLOYD_STEPS = 12  # of the first design, after which it seldom improves
POINTS_PER_CELL = 8  # at least, in the cloud that stands for the cube in those steps
TAIL = 1e-4  # the probability that a cloud leaves out at each end of an input, as its far tail may be unphysical
BLURRED = 0.02  # a predicted curve that is unsure by this share of its range may be unlike any true one
THRESHOLD_POINTS = 2**14  # among which those in doubt about a threshold are sought
MISTRUST = 0.1  # the chance given to error bars being too narrow, so that runs also look for other failure regions
N_SCOUTS = 128
SCOUTING_REACH = 1.0  # in normal scores, beyond the points in doubt: what lies farther out is too rare to matter
WIDER = 3.0  # by this factor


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
    worth: dict[str, Callable[[Array, Array], Array]]  # by code, from its mean and standard deviation, (n, m)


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

    def worth(code: str) -> Callable[[Array, Array], Array]:
        spread = fitted.spread(code)
        return lambda mean, std: inverse(spread) ** 2 / len(spread)

    return Goal(fitted.inputs.ppf(U), 1 / (1 + arcsine), {code: worth(code) for code in final_codes(fitted.wiring)})


def threshold_goal(fitted: Fitted, thresholds: Mapping[str, Array], rng: np.random.Generator) -> Goal:
    """The standard deviation of some codes, times the chance that it puts a point on the wrong side of a threshold.

    Few points add to that, so the cloud is picked from a larger one by priority sampling: a point's chance to stay is
    in proportion to what it adds, and its weight is divided by that chance.
    """

    def worth(code: str) -> Callable[[Array, Array], Array]:
        scale = inverse(fitted.spread(code))
        return lambda mean, std: doubt(wary(mean, std), thresholds[code]) * inverse(std) * np.where(scale, scale, 1)

    worths = {code: worth(code) for code in thresholds}
    clouds = [
        around_threshold(fitted.surface(code), level, THRESHOLD_POINTS, rng) for code, level in thresholds.items()
    ]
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

    radii = np.linalg.norm(fitted.inputs.to_scores(X), axis=1)
    scouts = np.flatnonzero(radii < np.average(radii, weights=added) + SCOUTING_REACH)
    scouts = rng.permutation(scouts)[:N_SCOUTS]
    return Goal(X[np.r_[scouts, kept]], np.r_[np.zeros(len(scouts)), kept_weights], worths)


def wary(mean: Array, std: Array) -> Outlook:
    """The belief that the error bars are most likely right, but may be far too narrow."""
    weights = np.outer([1 - MISTRUST, MISTRUST], np.ones(len(mean)))
    return Outlook(weights, np.array([mean, mean]), np.array([std, WIDER * std]))


def true_to_life(node: Emulated, X: Array) -> Array:
    """A node's mean, with the nearest recorded curve in place of each blurred one.

    A smeared shock is no curve that the next code will ever meet, and a run on it would teach its emulator nonsense.
    """
    mean = node.mean(X)
    if mean.shape[1] > MAX_VECTOR:
        recorded = node.Y[:, node.columns]
        units = ranges(recorded)
        std = np.linalg.norm(node.narrowed(result=True).errors(X), axis=2)
        blurred = np.mean(std / units, axis=1) > BLURRED
        mean[blurred] = node.Y[cdist(mean[blurred][:, node.columns] / units, recorded / units).argmin(axis=1)]
    return mean


class Plan:
    """The next runs by one strategy. `picks` gives them best first, as rows of X; `arguments` says what to run."""

    def __init__(self, fitted: Fitted, goal: Goal, strategy: str) -> None:
        self.fitted = fitted
        self.strategy = strategy
        targets = [*goal.worth, *(final_codes(fitted.wiring) if strategy == "chained" else [])]
        self.network = fitted.network(targets)
        self.whole = fitted.network(targets, whole=True)
        self.costly = {name: fitted.emulated[name] for name in self.network.wiring if name in fitted.emulated}

        viable = ~np.any([fitted.failing(code, goal.X) for code in goal.worth], axis=0)
        if strategy == "clustering":  # it would take nothing but scouts
            viable &= goal.weights > 0
        self.goal = Goal(goal.X[viable], goal.weights[viable], goal.worth)
        self.X = self.goal.X
        self.n_candidates = min(N_CANDIDATES, len(self.X))

    def values(self, X: Array) -> Values:
        """The predicted results on which codes would be run."""
        values = by_name(self.network.inputs, X)
        for name, sources in self.network.wiring.items():
            x = arguments(values, sources)
            apart = name in self.costly and self.strategy != "chained"
            values[name] = true_to_life(self.costly[name], x) if apart else self.whole.nodes[name].mean(x)
        return values

    def arguments(self, batch: list[Pick]) -> dict[str, Array]:
        """Each picked code's arguments, side by side."""
        rows = {name: [pick[name] for pick in batch if name in pick] for name in self.costly}
        wiring = self.network.wiring
        return {name: arguments(self.values(self.X[rows[name]]), wiring[name]) for name in rows if rows[name]}

    def features(self) -> dict[str, Array]:
        """What each emulator would see at every point."""
        parts: dict[str, list[Array]] = {name: [] for name in self.costly}
        for rows in chunks(len(self.X), self.fitted.width(self.whole)):
            values = self.values(self.X[rows])
            for name, node in self.costly.items():
                parts[name].append(node.features(arguments(values, self.network.wiring[name])))
        return {name: np.nan_to_num(np.concatenate(part)) for name, part in parts.items()}

    def shares(self) -> dict[str, Array]:
        """What each error of each code adds to the goal at every point, (n, q)."""
        parts = []
        Q = self.fitted.count_errors(self.network)
        for rows in chunks(len(self.X), self.fitted.width(self.network) * (1 + Q)):
            linear = linearise(self.network, self.X[rows])
            parts.append(np.zeros((len(self.X[rows]), Q)))
            for code, worth in self.goal.worth.items():
                effects = linear.effects[code] * np.sqrt(worth(linear.means[code], linear.std(code)))[..., None]
                parts[-1] += np.sum(effects**2, axis=1)
        shares = (np.concatenate(parts) + FLOOR) * self.goal.weights[:, None]
        return {name: shares[:, linear.own[name]] for name in self.costly}

    def picks(self, costs: Mapping[str, float], spent: float) -> Iterator[Pick]:
        """The runs of the codes that are named in `costs`, after runs that have cost `spent`."""
        nodes = {name: node for name, node in self.costly.items() if name in costs}
        if not nodes or self.n_candidates == 0:
            return iter([])
        features = self.features()
        candidates = {}
        for name, node in nodes.items():
            units = node.view.units
            candidates[name] = Candidates(features[name][: self.n_candidates] / units, node.features(node.X) / units)
        if self.strategy == "clustering":
            return clustering(candidates)

        shares = self.shares()
        reductions = {}
        for name, node in nodes.items():
            terms = node.emulator.covariances(features[name], features[name][: self.n_candidates])
            reductions[name] = VarianceReduction(list(map(Covariance._make, terms)), shares[name], candidates[name])
        picks = chained_i_optimal(reductions) if self.strategy == "chained" else best_i_optimal(reductions, costs)
        return self._with_scouts(picks, reductions, costs, spent)

    def _with_scouts(
        self,
        picks: Iterator[Pick],
        reductions: Mapping[str, VarianceReduction],
        costs: Mapping[str, float],
        spent: float,
    ) -> Iterator[Pick]:
        """The picks, with one part in EXPLORE_EVERY of the cost going to the scout in the widest gap of any code."""
        scouts = self.goal.weights[: self.n_candidates] == 0
        while True:
            gaps = {name: reduction.candidates.gaps * scouts for name, reduction in reductions.items()}
            widest = max(gaps, key=lambda name: gaps[name].max())
            names = list(reductions) if self.strategy == "chained" else [widest]
            due = round(spent / sum(costs[name] for name in names)) % EXPLORE_EVERY == 0
            if due and gaps[widest].max() > SAME_POINT:
                pick = dict.fromkeys(names, int(gaps[widest].argmax()))
                for name, i in pick.items():
                    reductions[name].add(i)
            else:
                pick = next(picks, {})
            if not pick:
                return
            yield pick
            spent += sum(costs[name] for name in pick)
