"""The defaults on a fixed corpus of model-written problems, and what each mechanism of the package gains on it.

    python benchmarks/corpus.py                    error, coverage and time, by estimator and family
    python benchmarks/corpus.py MEACD noisy -v     some estimators or families, problem by problem
    python benchmarks/corpus.py --off fronts       what changes without a mechanism
    python benchmarks/corpus.py --gains            the same for every mechanism

An error is the RMS error of the mean response over its standard deviation, and a family's is the geometric mean.
Coverage is the share of new runs within 1.96 standard deviations of the posterior mean. Times are CPU times.
"""

import argparse
import time
import warnings
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import problems
from measure import Row, print_table
from problems import IRREGULAR, NETWORKS, Array, Function, Network
from scipy import special, stats
from threadpoolctl import threadpool_limits

import nested_gp
from meacd import MEACD
from tbcf import TBCF
from uq_surrogates import Surrogate, sample

N_TEST = 4000
N_COVERED = 500  # of these, the points at which the intervals are tried
EXACT = 1e-4  # added to every error, so that digits which nobody needs count for nothing
TBCF_BUDGET = 2  # times a problem's runs


# The mechanisms


class Mechanism(NamedTuple):
    affects: str  # the estimators and the families that it can change
    target: str  # a name within uq_surrogates, where it is looked up ...
    stand_in: Any  # ... and what takes its place, to switch the mechanism off


def first(argument: Any, *_: Any, **__: Any) -> Any:
    return argument


def nothing(*_: Any, **__: Any) -> list[Any]:
    return []


MECHANISMS = {
    # models/piecewise
    "heavy-tailed prior": Mechanism("MEACD smooth", "models.piecewise.expansion.sparser", first),
    "missing terms": Mechanism("MEACD smooth", "models.piecewise.expansion.SCREEN_TERMS", 0),
    "exact polynomials": Mechanism("MEACD smooth", "models.piecewise.expansion.trimmed", nothing),
    "straightened inputs": Mechanism("MEACD smooth", "models.piecewise.units.LEAST_WARP", np.inf),
    "no search if smooth": Mechanism("MEACD smooth", "models.piecewise.partition.SMOOTH_ERROR", 0),
    "moving runs": Mechanism("MEACD irregular", "models.piecewise.search.move_points", first),
    "fronts": Mechanism("MEACD irregular", "models.piecewise.fit.find_fronts", lambda found: [found]),
    "fronts beside jumps": Mechanism("MEACD dense", "models.piecewise.front_search.groups", nothing),
    "doubt about a front": Mechanism("MEACD irregular", "models.piecewise.fronts.Front.with_full_doubt", first),
    "creases": Mechanism("MEACD irregular", "models.piecewise.gate.as_crease", lambda *_: None),
    "bending borders": Mechanism("MEACD dense", "models.piecewise.borders.FACE_DEGREE", 2),
    "cornered borders": Mechanism("MEACD dense", "models.piecewise.borders.cornered_borders", nothing),
    "runs that suit both": Mechanism("MEACD noisy", "models.piecewise.gate.BEARABLE", -np.inf),
    "sorted noise": Mechanism("MEACD noisy", "models.piecewise.fit.PARTED", -1),
    "own partitions": Mechanism("MEACD irregular", "models.piecewise.robust.OWN_GAIN", 0),
    # models/kriging
    "short lengths": Mechanism("GP", "models.kriging.search.POOR_FIT", np.inf),
    "skewed start": Mechanism("GP", "models.kriging.search.SKEW_GAIN", np.inf),
    "ridge": Mechanism("GP", "models.kriging.search.ridge_start", lambda estimate, _: estimate),
    "tree kernel": Mechanism("GP", "models.kriging.search.search_trees", lambda _, radial, __: radial),
    "idle inputs": Mechanism("GP", "models.kriging.search.IDLE", 0),
    "heavy tails": Mechanism("GP", "models.kriging.tails.HEAVY", np.inf),
    "overshoot limit": Mechanism("GP", "models.kriging.process.OVERSHOOT", 1e3),
    # models/tensor. The last five guard against a silent miss or serve many inputs, which the tests show better.
    "log basis": Mechanism("TBCF", "models.tensor.marginals.SKEWED", np.inf),
    "tree search": Mechanism("TBCF", "models.tensor.growth.TREE_SHARE", 0),
    "small anchor": Mechanism("TBCF", "models.tensor.growth.SMALL_ANCHOR", 0),
    "error trace": Mechanism("TBCF", "models.tensor.probes.trace_error", nothing),
    "process fallback": Mechanism("TBCF", "models.tensor.hybrid.MAX_FEATURES", 0),
    "leverage": Mechanism("TBCF", "models.tensor.network.Network.leverage", lambda *_: 1.0),
    "error passed up": Mechanism("TBCF", "models.tensor.nodes.pass_error_up", nothing),
    "restart at a peak": Mechanism("TBCF", "models.tensor.growth.Growth.start_again", nothing),
    "corners": Mechanism("TBCF", "models.tensor.validation.Validation.run_corners", nothing),
    "audit": Mechanism("TBCF", "models.tensor.validation.Validation.audit", nothing),
    "many points": Mechanism("TBCF", "models.tensor.validation.Validation.add_many", nothing),
    # models/network
    "network rival": Mechanism("NestedGP", "models.network.emulated.GOOD", np.inf),
    "paths": Mechanism("NestedGP", "models.network.paths.MAX_PARTS", 1),
    # for every regression
    "outliers": Mechanism("GP tables", "models.emulator.find_outliers", lambda X, *_: np.zeros(len(X), bool)),
    "logarithm": Mechanism("MEACD GP smooth", "core.transforms.DECADES", np.inf),
    "grids": Mechanism("GP tables", "models.emulator.find_grids", nothing),
    "processes as elements": Mechanism("Surrogate irregular", "models.choice.with_processes", first),
    "mean of level models": Mechanism("Surrogate noisy", "models.choice.LEVEL", 0),
}


# The problems

Generator = np.random.Generator
Table = tuple[Array, Array]


class Problem(NamedTuple):
    function: Function  # the mean response
    inputs: int | list[Any]  # laws, or so many inputs on (0, 1)
    n: int  # runs
    noise: Callable[[Array, Generator], Array] = first  # makes runs of mean responses
    spoil: Callable[[Array, Array], Table] = lambda X, y: (X, y)  # what then befalls the table
    design: Callable[[Array, Generator], Array] = first  # moves the points before they are run

    @property
    def laws(self) -> list[Any]:
        return [(0, 1)] * self.inputs if isinstance(self.inputs, int) else self.inputs

    def table(self, seed: int) -> Table:
        rng = np.random.default_rng(seed)
        X = self.design(sample(self.n, self.laws, seed=seed), rng)
        return self.spoil(X, self.noise(self.function(X), rng))


def noise(share: float) -> Callable[[Array, Generator], Array]:
    """Normal noise of this many standard deviations of the output."""
    return lambda y, rng: y + share * y.std(0) * rng.normal(size=y.shape)


def bad_runs(*values: float) -> Callable[[Array, Array], Table]:
    return lambda X, y: (X, np.r_[values, y[len(values) :]])


def grid(*counts: int) -> Callable[[Array, Generator], Array]:
    points = np.stack(np.meshgrid(*[np.linspace(0, 1, count) for count in counts]), -1)
    return lambda X, rng: points.reshape(-1, len(counts))


def crowd(X: Array, rng: Generator) -> Array:
    return np.r_[X, 0.4 + 1e-3 * rng.normal(size=X.shape)]


def hill(x: Array) -> Array:
    return np.sin(3 * x[:, 0]) + x[:, 1] ** 2 + x[:, 0] * x[:, -1]


def ishigami(x: Array) -> Array:
    """T. Ishigami and T. Homma (1990)."""
    a, b, c = np.pi * (2 * x.T - 1)
    return np.sin(a) * (1 + 0.1 * c**4) + 7 * np.sin(b) ** 2


def history(x: Array) -> Array:
    t = np.linspace(0.1, 3, 30)
    return np.exp(-x[:, :1] * t) * np.cos((1 + x[:, 1:2]) * t) + x[:, 2:] * t / 5


def bent(x: Array) -> Array:
    return x[:, 0] - 0.35 - 0.3 * x[:, 1] ** 2


def step(x: Array) -> Array:
    return x[:, 1] + 1.5 * (x[:, 0] + 0.4 * x[:, -1] > 0.7)


def ignition(x: Array) -> Array:
    return x[:, -1] + (2 + x[:, 1]) * special.expit(30 * (x[:, 0] * (1 + x[:, -1] / 2) + x[:, 1] / 3 - 0.8))


def ridge(x: Array) -> Array:
    return (0.5 + x[:, 1]) / (1 + (20 * bent(x)) ** 2)


def hinge(x: Array) -> Array:
    return np.maximum(x[:, 0] + x[:, 1] * x[:, -1] - 0.8, 0)


def front_and_jump(x: Array) -> Array:
    return np.where(x[:, 1] > 0.7 - 0.15 * x[:, 0], 3 - x[:, 0], np.tanh(30 * bent(x)))


def three_outputs(x: Array) -> Array:
    return np.c_[step(x), np.abs(bent(x)), hill(x)]


LOGNORMAL = [stats.lognorm(0.8)] * 3

SMOOTH = {
    "runge": Problem(lambda x: 1 / (1 + 9 * (2 * x[:, 0] - 1) ** 2), 1, 15),
    "hill, 12": Problem(hill, 2, 12),
    "hill, 30": Problem(hill, 3, 30),
    "ishigami": Problem(ishigami, 3, 100),
    "griewank": Problem(problems.griewank, [(-1, 1)] * 4, 60),
    "smooth": Problem(problems.smooth, 5, 100),
    "diffusion": Problem(problems.diffusion, [(-1, 1)] * 6, 40),
    "wing weight": Problem(problems.wing_weight, [(-1, 1)] * 10, 60),
    "resistors": Problem(problems.resistors, [(-1, 1)] * 12, 100),
    "idle inputs": Problem(lambda x: np.exp(x[:, 2] + x[:, 9]) + 8 * (x[:, 4] - 0.5) * (x[:, 13] - 0.5), 16, 80),
    "rate": Problem(lambda x: (1 + x[:, 1]) ** 2 * np.exp(-12 * (1 + x[:, 2] / 4) / (1 + x[:, 0])), 3, 40),
    "skewed product": Problem(lambda x: x[:, 0] * x[:, 1] + x[:, 2], LOGNORMAL, 40),
    "skewed logs": Problem(lambda x: np.log(x[:, 0]) * np.tanh(x[:, 1]) + np.sqrt(x[:, 2]), LOGNORMAL, 60),
    "history": Problem(history, 3, 40),
}
FEW_RUNS = {
    "runaway": Problem(lambda x: np.where(bent(x) > 0.3, 3 + x[:, 1], 0.02 / (0.32 - bent(x).clip(max=0.3))), 2, 100),
    "shock": Problem(problems.shock, 1, 40),
    "step, 30": Problem(step, 2, 30),
    "step, 80": Problem(step, 4, 80),
    "hinge": Problem(hinge, 3, 60),
    "ignition, 40": Problem(ignition, 2, 40),
    "ignition, 100": Problem(ignition, 3, 100),
    "ridge": Problem(ridge, 2, 100),
    "front": Problem(problems.front, 2, 80),
    "sectors": Problem(problems.sectors, 2, 100),
    "deadband": Problem(problems.deadband, 2, 100),
    "buckling": Problem(problems.buckling, 3, 100),
    "worst mode": Problem(problems.worst_mode, 3, 120),
    "slip": Problem(problems.slip, 7, 150),
    "three outputs": Problem(three_outputs, 2, 80),
    "faint step": Problem(lambda x: hill(x) + 0.03 * (bent(x) > 0), 2, 80),
    "faint kink": Problem(lambda x: hill(x) + 0.2 * np.abs(bent(x)), 3, 80),
}
DENSE = {case.function.__name__: Problem(*case) for case in IRREGULAR if case.function is not problems.smooth} | {
    "ridge": Problem(ridge, 2, 300),
    "ignition": Problem(ignition, 5, 300),
    "front and jump": Problem(front_and_jump, 2, 400),
    "ring": Problem(lambda x: x[:, 0] + np.tanh(25 * (np.hypot(x[:, 0] - 0.4, x[:, 1] - 0.55) - 0.3)), 2, 250),
    "two fronts": Problem(lambda x: np.tanh(25 * bent(x)) + np.tanh(30 * (x[:, 0] + x[:, 1] / 8 - 0.92)), 2, 300),
    "island": Problem(lambda x: x[:, 0] + (((x - 0.45) ** 2).sum(1) < 0.02), 3, 600),
    "saw": Problem(lambda x: (2.6 * x[:, 0] + x[:, 1]) % 1, 2, 400),
}
NOISY = {
    "hill": Problem(hill, 3, 60, noise(0.1)),
    "quadric": Problem(lambda x: x[:, 0] * x[:, 1] + (x[:, 2] - 0.3) ** 2 - x[:, 3] / 2, 6, 300, noise(0.3)),
    "ishigami": Problem(ishigami, 3, 300, noise(0.3)),
    "step, faint": Problem(step, 3, 150, noise(0.05)),
    "step": Problem(step, 2, 300, noise(0.3)),
    "sectors": Problem(problems.sectors, 2, 300, noise(0.2)),
    "ignition": Problem(ignition, 3, 300, noise(0.3)),
    "ridge": Problem(ridge, 2, 300, noise(0.2)),
    "hinge": Problem(hinge, 3, 200, noise(0.1)),
    "pass or fail": Problem(lambda x: 0.05 + 0.5 * x[:, 0] ** 2, 2, 300, lambda y, rng: rng.binomial(1, y)),
    "counts": Problem(lambda x: 0.2 + 2 * x[:, 0] * x[:, 1], 3, 200, lambda y, rng: rng.poisson(y)),
    "step and coin": Problem(
        lambda x: 3 * (x[:, 0] + x[:, 1] / 3 > 0.7), 2, 200, lambda y, rng: y + rng.binomial(1, 0.3, len(y)) - 0.3
    ),
    "skewed": Problem(lambda x: 1 + 3 * x[:, 0] + x[:, 1], 2, 200, lambda y, rng: rng.exponential(y)),
}
TABLES = {
    "one bad run": Problem(hill, 3, 60, spoil=bad_runs(20)),
    "failure codes": Problem(hill, 3, 100, spoil=bad_runs(*[-9999] * 6)),
    "bad run, step": Problem(step, 2, 150, spoil=bad_runs(6)),
    "slight bad run, step": Problem(step, 2, 150, spoil=lambda X, y: (X, np.r_[y[0] + 0.5, y[1:]])),
    "coarse grid": Problem(hill, 3, 1, design=grid(4, 4, 3)),
    "kink on a grid": Problem(hinge, 2, 1, design=grid(5, 5)),
    "step on a grid": Problem(step, 2, 1, design=grid(30, 5)),
    "front on a grid": Problem(ignition, 2, 1, design=grid(10, 10)),
    "replicates": Problem(hill, 2, 20, noise(0.2), design=lambda X, rng: np.repeat(X, 4, axis=0)),
    "rounded copies": Problem(hill, 3, 40, spoil=lambda X, y: (np.r_[X, X.round(6)], np.r_[y, y])),
    "two decimals": Problem(hill, 3, 60, spoil=lambda X, y: (X, y.round(2))),
    "crowd": Problem(hill, 2, 30, design=crowd),
    "inner runs": Problem(ishigami, 3, 100, design=lambda X, rng: 0.1 + 0.8 * X),
}
LATCH = Network(  # a jump in the middle
    {name: stats.uniform() for name in ("load", "gap", "arm")},
    [
        nested_gp.Code("travel", lambda load, gap: load**2 + gap / 3 + 2 * (load > 0.3 + gap**2 / 2), ("load", "gap")),
        nested_gp.Code("moment", lambda travel, arm: np.log1p(travel) * (1 + arm**2), ("travel", "arm")),
    ],
)
ALL_NETWORKS = NETWORKS | {"latch": LATCH}
FAMILIES: dict[str, dict[str, Any]] = {
    "smooth": SMOOTH,
    "irregular": FEW_RUNS,
    "dense": DENSE,  # irregular too, with hundreds of runs
    "noisy": NOISY,
    "tables": TABLES,
    "networks": {f"{name}, {n}": (network, n) for name, network in ALL_NETWORKS.items() for n in (20, 50)},
}


# The estimators. Each fit returns the model, new points, and there the mean response and a new run.

Fitted = tuple[Any, Array, Array, Array]


def with_truth(model: Any, problem: Problem) -> Fitted:
    X = sample(N_TEST, problem.laws, seed=999)
    y = problem.function(X)
    return model, X, y, problem.noise(y, np.random.default_rng(999))


def on_table(estimator: Any) -> Callable[[Problem, int], Fitted]:
    return lambda problem, seed: with_truth(estimator(problem.laws).fit(*problem.table(seed)), problem)


def fit_tbcf(problem: Problem, seed: int) -> Fitted:
    model = TBCF(problem.function, problem.laws, seed=seed)
    return with_truth(model.fit(tol=EXACT / 10, budget=TBCF_BUDGET * problem.n), problem)


def fit_network(problem: tuple[Network, int], seed: int) -> Fitted:
    network, n = problem
    X = network.design(N_COVERED, 999)
    y = network.output(X)
    return nested_gp.NestedGP(*network).fit(network.design(n, seed)), X, y, y


ESTIMATORS: dict[str, tuple[Callable[[Any, int], Fitted], str]] = {
    "Surrogate": (on_table(Surrogate), "smooth irregular noisy tables"),
    "MEACD": (on_table(MEACD), "smooth irregular dense noisy tables"),
    "GP": (on_table(nested_gp.GP), "smooth irregular noisy tables"),
    "TBCF": (fit_tbcf, "smooth"),
    "NestedGP": (fit_network, "networks"),
}


# The scores


class Trial(NamedTuple):
    estimator: str
    family: str
    problem: str
    seed: int


class Score(NamedTuple):
    error: float
    coverage: float
    seconds: float


def score(trial: Trial) -> Score:
    start = time.process_time()
    model, X, y, runs = ESTIMATORS[trial.estimator][0](FAMILIES[trial.family][trial.problem], trial.seed)
    seconds = time.process_time() - start
    error = np.sqrt(np.mean(np.mean((model.predict(X) - y) ** 2, axis=0) / y.var(axis=0)))
    mean, std = model.posterior(X[:N_COVERED])
    covered = np.abs(mean - runs[:N_COVERED]) <= 1.96 * std + 1e-9 * y.std(axis=0)
    return Score(error + EXACT, covered.mean(), seconds)


default_score = cache(score)


def trials(words: list[str], seeds: int) -> list[Trial]:
    """Those of the estimators and families that the words name. To name none of a kind is to name all."""
    estimators = set(words) & set(ESTIMATORS) or set(ESTIMATORS)
    families = set(words) & set(FAMILIES) or set(FAMILIES)
    return [
        Trial(estimator, family, problem, seed)
        for estimator, (_, suited) in ESTIMATORS.items()
        for family in suited.split()
        if estimator in estimators and family in families
        for problem in FAMILIES[family]
        for seed in range(seeds)
    ]


def grouped(chosen: list[Trial], depth: int) -> dict[tuple[Any, ...], list[Trial]]:
    """The trials by their first few fields."""
    groups: dict[tuple[Any, ...], list[Trial]] = {}
    for trial in chosen:
        groups.setdefault(trial[:depth], []).append(trial)
    return groups


def summary(scores: list[Score]) -> Score:
    errors, coverages, seconds = np.transpose(scores)
    return Score(stats.gmean(errors), coverages.mean(), seconds.sum())


def score_rows(chosen: list[Trial], depth: int) -> Iterator[Row]:
    for key, group in grouped(chosen, depth).items():
        error, coverage, seconds = summary([default_score(trial) for trial in group])
        labels = dict(zip(Trial._fields, key, strict=False))
        yield labels | {"error": error, "coverage": f"{coverage:.0%}", "seconds to fit": seconds}


def gain_rows(name: str, chosen: list[Trial], depth: int) -> Iterator[Row]:
    """What happens without a mechanism, to those of the chosen trials that it can affect."""
    mechanism = MECHANISMS[name]
    affected = trials(mechanism.affects.split(), 1 + max(trial.seed for trial in chosen))
    chosen = [trial for trial in chosen if trial in affected]
    with mock.patch(f"uq_surrogates.{mechanism.target}", mechanism.stand_in):
        without = {trial: score(trial) for trial in chosen}

    def compare(group: list[Trial]) -> tuple[Score, Score]:
        return summary([default_score(trial) for trial in group]), summary([without[trial] for trial in group])

    for key, group in grouped(chosen, depth).items():
        on, off = compare(group)
        pairs = {problem[-1]: compare(seeds) for problem, seeds in grouped(group, 3).items()}
        ratios = {problem: after.error / before.error for problem, (before, after) in pairs.items()}
        worst = max(ratios, key=ratios.__getitem__)
        yield {
            "without": name,
            "on": " ".join(key) if depth > 1 else f"{key[0]}: {', '.join(family for _, family in grouped(group, 2))}",
            "error, times": off.error / on.error,
            "at worst": f"{ratios[worst]:.3g} ({worst})",
            "coverage": f"{on.coverage:.0%} to {off.coverage:.0%}",
            "time, times": f"{off.seconds / on.seconds:.2f}",
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("words", nargs="*", help=f"any of {', '.join([*ESTIMATORS, *FAMILIES])}; default: all")
    parser.add_argument("--off", action="append", choices=MECHANISMS, metavar="NAME", help="a mechanism; may repeat")
    parser.add_argument("--gains", action="store_true", help="switch each mechanism off in turn")
    parser.add_argument("--seeds", type=int, default=1, help="the designs for each problem; default: 1")
    parser.add_argument("-v", "--verbose", action="store_true", help="a row for each problem")
    options = parser.parse_args()
    chosen = trials(options.words, options.seeds)
    if not chosen or not set(options.words) <= {*ESTIMATORS, *FAMILIES}:
        parser.error(f"name estimators and their families: { {name: each[1] for name, each in ESTIMATORS.items()} }")
    depth = 3 if options.verbose else 1 if options.gains else 2
    names = list(MECHANISMS) if options.gains else options.off
    warnings.simplefilter("ignore")
    with threadpool_limits(1):
        if names:
            print_table("Without each mechanism", (row for name in names for row in gain_rows(name, chosen, depth)))
        else:
            print_table("The defaults", score_rows(chosen, depth))


if __name__ == "__main__":
    main()
