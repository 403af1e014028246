"""minimize beside egobox where nothing is random, and beside plain Sobol runs where something is.

The problems are model-written, and took no part in the tuning. Every design is judged by brute force on the simulator.
"""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

import egobox
import numpy as np
from measure import SEEDS, Cost, Row, each, main, measure, print_table
from problems import Array, Function
from scipy import optimize, stats

from uq_surrogates import Surrogate, sample

JUDGE_POINTS = 2**18
ROUNDS = 6  # of aimed runs, where something is random


class Problem(NamedTuple):
    """The simulator gives the cost and then the margins. Its inputs are the design, and then the random ones."""

    simulator: Function
    ranges: list[tuple[float, float]]
    runs: int
    laws: tuple[Any, ...] = ()
    risk: float | None = None
    scatter: float = 0  # the standard deviation of every chosen input

    @property
    def inputs(self) -> list[Any]:
        return [*self.ranges, *self.laws]

    def start(self, seed: int) -> Array:
        return sample(2 * len(self.inputs) + 2, self.inputs, seed=seed)

    def judge(self, n: int = JUDGE_POINTS) -> Callable[[Array], Array]:
        """The simulator's outputs at a design, on n fixed points."""
        k = len(self.ranges)
        if self.risk is None:
            return lambda x: self.simulator(x[None])
        W = sample(n, [stats.norm()] * k + list(self.laws), seed=99)
        W[:, :k] *= self.scatter
        return lambda x: self.simulator(W + np.pad(x, (0, len(self.laws))))

    def least_cost(self) -> float:
        """By SLSQP on the simulator, from the best of many designs that differential evolution tries."""

        def values(judge: Callable[[Array], Array]) -> tuple[Callable[[Array], float], optimize.NonlinearConstraint]:
            def slacks(u: Array) -> Array:
                return np.r_[1, np.quantile(judge(low + u * (high - low))[:, 1:], self.risk or 0, axis=0)]

            return lambda u: judge(low + u * (high - low))[:, 0].mean(), optimize.NonlinearConstraint(slacks, 0, np.inf)

        low, high = np.transpose(self.ranges)
        cube = [(0, 1)] * len(low)
        cost, safe = values(self.judge(2**11))
        rough = optimize.differential_evolution(cost, cube, constraints=safe, tol=0.003, polish=False, rng=0)
        cost, safe = values(self.judge())
        fine = optimize.minimize(
            lambda u: cost(u) / rough.fun, rough.x, method="SLSQP", bounds=cube, constraints=safe, options={"eps": 1e-5}
        )
        return float(cost(fine.x))


def ripples(X: Array) -> Array:
    """Several optima, and no margin."""
    a, b = X.T
    return np.c_[3 + np.sin(5 * a) * np.cos(4 * b + 1) + (a - 1.2) ** 2 / 2 + (b - 0.6) ** 2 / 2]


def islands(X: Array) -> Array:
    """The safe designs lie in separate patches."""
    a, b = X.T
    return np.c_[1 + a + b / 2, np.sin(4 * a - 2) * np.sin(5 * b - 2) - 0.6 + a / 5]


def tank(X: Array) -> Array:
    """The steel of a tank that holds a volume and a pressure, and does not sag."""
    radius, length, wall, cap = X.T
    steel = 2 * np.pi * radius * (length * wall + 2.6 * radius * cap) + 0.05 * length
    volume = np.pi * radius**2 * (length + 4 * radius / 3)
    return np.c_[steel, volume / 12 - 1, wall - 0.012 * radius - 4e-4 * length**2, cap - 0.009 * radius]


def valley(X: Array) -> Array:
    """A curved valley in five inputs, cut by a sphere."""
    cost = 1 + np.sum(4 * (X[:, 1:] - X[:, :-1] ** 2) ** 2 + (1 - X[:, :-1]) ** 2, axis=1)
    return np.c_[cost, 2.5 - np.sum(X**2, axis=1)]


def shaft(X: Array) -> Array:
    """A hollow shaft's section, and its margins in stress and in twist."""
    radius, bore, torque, moment, strength = X.T
    polar = np.pi * radius**4 * (1 - bore**4) / 2
    stress = radius * np.sqrt(4 * moment**2 + 3 * torque**2) / polar
    return np.c_[radius**2 * (1 - bore**2) + 6 * radius, strength - stress, 8 - torque / polar]


def absorber(X: Array) -> Array:
    """A vibration absorber's mass, and the margin of the main mass's amplitude under a force of random frequency."""
    mass, tuning, damping, f = X.T
    own = tuning**2 - f**2 + 2j * damping * tuning * f
    amplitude = np.abs(own / ((1 - f**2 + 0.04j * f) * own - mass * f**2 * (own + f**2)))
    return np.c_[mass + damping / 5, 5 - amplitude]


def channel(X: Array) -> Array:
    """A channel's digging, and its freeboard, which drops as the flow spills into a narrow culvert."""
    width, depth, flow, roughness = X.T
    level = (flow * roughness / (0.03 * width)) ** 0.6
    return np.c_[width * depth + 2 * depth**2, depth - level - 0.5 * (flow > 3 * width)]


def shaken_islands(X: Array) -> Array:
    return islands(X)


FIXED = [
    Problem(ripples, [(0, 2)] * 2, 24),
    Problem(islands, [(0, 2)] * 2, 24),
    Problem(tank, [(0.5, 2), (1, 8), (0.005, 0.06), (0.005, 0.04)], 22),
    Problem(valley, [(-1, 1.5)] * 5, 40),
]
SHAFT_LAWS = stats.gumbel_r(6e5, 6e4), stats.lognorm(0.2, scale=4e5), stats.norm(300, 20)
RANDOM = [
    Problem(shaft, [(12, 30), (0, 0.9)], 36, SHAFT_LAWS, 1e-3),
    Problem(absorber, [(0.02, 0.3), (0.7, 1.1), (0.05, 0.4)], 46, (stats.norm(1, 0.08),), 0.02),
    Problem(channel, [(2, 10), (1, 4)], 46, (stats.gumbel_r(8, 1.5), stats.lognorm(0.1, scale=0.025)), 0.01),
    Problem(shaken_islands, [(0, 2)] * 2, 36, (), 0.01, 0.03),
]


def ours(problem: Problem, X: Array, batch: int) -> Any:
    """The result after aimed runs that follow those at X. The first result serves as the goal throughout."""
    k = len(problem.ranges)
    scatter = dict.fromkeys(range(k), stats.norm(0, problem.scatter)) if problem.scatter else None
    goal = None
    while True:
        model = Surrogate(problem.inputs).fit(X, problem.simulator(X))
        if len(X) == problem.runs:
            return model.minimize(range(k), scatter, problem.risk)
        goal = goal or model.minimize(range(k), scatter, problem.risk)
        X = np.vstack([X, model.suggest(min(batch, problem.runs - len(X)), goal=goal)])


def egor(problem: Problem, X: Array, seed: int) -> Array:
    """egobox's defaults, from the same first runs, one run at a time. The best of its runs that is safe."""
    signs = np.r_[1, -np.ones(problem.simulator(X).shape[1] - 1)]
    optimiser = egobox.Egor(np.array(problem.ranges, float), n_cstr=len(signs) - 1, x_doe=X)
    found = optimiser.minimize(lambda X: signs * problem.simulator(X), max_iters=problem.runs - len(X), seed=seed)
    return np.asarray(found.result.x_opt)


def excesses(problem: Problem, least: float, designs: list[Array]) -> str:
    """Each design's cost over the least. A star marks one that fails, or whose risk is over 1.1 times the bound."""
    cells = []
    for y in map(problem.judge(), designs):
        risk = np.mean(y[:, 1:] < (0 if problem.risk else -1e-4), axis=0).max(initial=0)  # egobox's own tolerance
        cells.append(f"{y[:, 0].mean() / least - 1:.2%}" + r"\*" * int(risk > 1.1 * (problem.risk or 0)))
    return ", ".join(cells)


def columns(name: str, problem: Problem, least: float, studies: list[Cost]) -> Row:
    row = {name: excesses(problem, least, [getattr(study.result, "x", study.result) for study in studies])}
    if problem.risk:
        return row | {f"{name}: success": f"{sum(study.result.success for study in studies)} of {len(studies)}"}
    return row | {f"{name}: seconds": f"{np.median([study.seconds for study in studies]):.0f}"}


def heading(problem: Problem) -> Row:
    return {"problem": problem.simulator.__name__, "inputs": len(problem.inputs), "runs": problem.runs}


def fixed() -> None:
    def row(problem: Problem) -> Row:
        least = problem.least_cost()
        own = [measure(ours, problem, problem.start(seed), 2) for seed in SEEDS]
        peer = [measure(egor, problem, problem.start(seed), seed) for seed in SEEDS]
        return heading(problem) | columns("minimize", problem, least, own) | columns("egobox", problem, least, peer)

    print_table("Nothing random: the cost over the least, seed by seed", map(row, each(FIXED)))


def random() -> None:
    def row(problem: Problem) -> Row:
        least = problem.least_cost()
        batch = (problem.runs - len(problem.start(0))) // ROUNDS
        aimed = [measure(ours, problem, problem.start(seed), batch) for seed in SEEDS]
        plain = [measure(ours, problem, sample(problem.runs, problem.inputs, seed=seed), 0) for seed in SEEDS]
        cells = columns("aimed", problem, least, aimed) | columns("Sobol", problem, least, plain)
        return heading(problem) | {"risk": problem.risk} | cells

    print_table("Random inputs or scatter: the mean cost over the least, seed by seed", map(row, each(RANDOM)))


if __name__ == "__main__":
    os.environ["RAYON_NUM_THREADS"] = "1"  # egobox's own threads
    main(__doc__, fixed, random)
