"""The estimators on problems from the literature, beside published figures. Defaults were chosen with these in view."""

import itertools
from typing import Any, NamedTuple

import numpy as np
from measure import SEEDS, Row, each, main, print_table, relative_rms
from problems import Array, Function
from scipy import stats

from nested_gp import GP
from uq_surrogates import Surrogate, sample

# Rumsey, Francom, Gibson and Morris, "All Emulators are Wrong, Many are Useful, Some are More Useful Than Others"

N_RUNS = 1000
N_TEST = 10_000


class Irregular(NamedTuple):
    function: Function  # on the unit cube
    d: int
    best: float  # the least mean squared error over the variance among 27 emulators, read from Figure SM5a to 20%


def in_box(x: Array, low: list[float], high: list[float]) -> Array:
    part = x[:, : len(low)]
    return np.where(((part > low) & (part < high)).all(axis=1), 1.0, 0.0)


def foursquare(x: Array) -> Array:
    a, b = x.T
    bump = np.exp(-30 * ((a - 0.75) ** 2 + (b - 0.75) ** 2))
    hinge = 8.16 * np.maximum(0.35 - a, 0) * np.maximum(0.35 - b, 0)
    steps = 0.33 * (a > 0.75) + (b > 0.25) * (0.36 * (a > 0.75) + 0.1 * (a > 0.85)) + 0.45 * (a > 0.5) * (b < 0.5)
    return bump + b - 1.375 * a + hinge + steps


def cube3(x: Array) -> Array:
    first = in_box(x, [0.2, 0.1, -1], [0.5, 0.6, 0.4])
    second = in_box(x, [0.3, 0.5, -1], [0.85, 0.9, 0.8])
    return first + second + in_box(x, [0.35, -1], [0.45, 0.75])


def squiggle(x: Array) -> Array:
    a, b = x.T
    return a * b * stats.norm.pdf(b, 0.5 + np.sin(2 * np.pi * a**2) / 4 - a / 10, 0.05)


def g_function(x: Array) -> Array:
    a = np.array([0, 0, 6.52, 6.52, 6.52, 6.52])
    return ((np.abs(4 * x - 2) + a) / (1 + a)).prod(1)


def ignition(x: Array) -> Array:
    r = np.linalg.norm(x, axis=1)
    return np.log10(r**5 * (1 + 2e5 * stats.norm.cdf(10 * np.sqrt(2) * (r - 2))))


EMULATED = {
    "foursquare": Irregular(foursquare, 2, 0.011),
    "squiggle": Irregular(squiggle, 2, 0.0031),
    "cube3": Irregular(cube3, 3, 0.062),
    "g-function": Irregular(g_function, 6, 0.004),
    "ignition": Irregular(ignition, 10, 0.0058),
}


def emulators() -> None:
    def row(name: str, case: Irregular) -> Row:
        x_test = np.random.default_rng(0).random((N_TEST, case.d))
        errors = []
        for seed in SEEDS:
            x = stats.qmc.LatinHypercube(case.d, rng=seed).random(N_RUNS)
            model = Surrogate().fit(x, case.function(x))
            errors.append(relative_rms(model.predict(x_test), case.function(x_test)) ** 2)
        return {"function": name, "d": case.d, "Surrogate": np.mean(errors), "best of 27 published": case.best}

    title = f"Mean squared error over the variance, from {N_RUNS:,} runs"
    print_table(title, itertools.starmap(row, each(EMULATED.items())))


# Reliability problems. Failure is an output below 0. The first four are from Echard, Gayton and Lemaire (2011), and the
# next two from TNO's repository. The last two, whose probabilities are exact, are ours and served in no tuning.


class LimitState(NamedTuple):
    function: Function
    inputs: list[Any]
    probability: float
    budget: int
    active_kriging: int | None = None  # the runs at which published active kriging stops


def gumbel(mean: float, std: float) -> Any:
    scale = std * np.sqrt(6) / np.pi
    return stats.gumbel_r(mean - np.euler_gamma * scale, scale)


def four_branch(k: float) -> Function:
    def margin(x: Array) -> Array:
        along = x.sum(1) / np.sqrt(2)
        across = x[:, 0] - x[:, 1]
        return np.minimum(3 + 0.1 * across**2 - np.abs(along), k / np.sqrt(2) - np.abs(across))

    return margin


def rastrigin(x: Array) -> Array:
    return 10 - (x**2 - 5 * np.cos(2 * np.pi * x)).sum(1)


def oscillator(x: Array) -> Array:
    m, c1, c2, r, force, t = x.T
    return 3 * r - np.abs(2 * force / (c1 + c2) * np.sin(np.sqrt((c1 + c2) / m) * t / 2))


def shaft(x: Array) -> Array:
    return x[:, 0] - 32 / (np.pi * x[:, 1] ** 3) * np.hypot(x[:, 2] * x[:, 3] / 4, x[:, 4])


def hyperbolas(x: Array) -> Array:
    return 12.5 - np.abs(x.prod(1))


def sphere(x: Array) -> Array:
    return 20 - (x**2).sum(1)


def fatigue(x: Array) -> Array:
    """A product of powers of log-normal factors, which is log-normal too."""
    return 4 - np.prod(x**POWERS, axis=1)


POWERS = 1 / np.arange(1, 11)
FATIGUE = [stats.lognorm(0.3)] * 10
NORMAL = [stats.norm()] * 2
OSCILLATOR = [stats.norm(*p) for p in [(1, 0.05), (1, 0.1), (0.1, 0.01), (0.5, 0.05), (1, 0.2), (1, 0.2)]]
SHAFT = [stats.uniform(70, 10), stats.norm(39, 0.1), gumbel(1500, 350), stats.norm(400, 0.1), stats.norm(25e4, 35e3)]
LIMIT_STATES = {
    "four-branch, k = 6": LimitState(four_branch(6), NORMAL, 4.46e-3, 36, 56),
    "four-branch, k = 7": LimitState(four_branch(7), NORMAL, 2.223e-3, 36, 47),
    "rastrigin": LimitState(rastrigin, NORMAL, 7.3e-2, 230, 455),
    "oscillator": LimitState(oscillator, OSCILLATOR, 2.856e-2, 20, 43),
    "shaft (RP14)": LimitState(shaft, SHAFT, 7.73e-4, 24),
    "hyperbolas (RP111)": LimitState(hyperbolas, NORMAL, 8.035e-7, 50),
    "sphere": LimitState(sphere, [stats.norm()] * 4, stats.chi2(4).sf(20), 50),
    "fatigue": LimitState(fatigue, FATIGUE, stats.lognorm(0.3 * np.linalg.norm(POWERS)).sf(4), 60),
}


def failure_probability(case: LimitState, n_start: int, seed: int) -> Any:
    """From n_start Sobol points, and then runs aimed at the threshold, in batches of 5% of those so far."""
    X = sample(n_start, case.inputs, seed=seed)
    model = GP(case.inputs).fit(X, case.function(X))
    while len(X) < case.budget:
        batch = min(1 + len(X) // 20, case.budget - len(X))
        X = np.vstack([X, model.suggest(batch, threshold=0)])
        model.fit(X, case.function(X))
    return model.probability(below=0)


def reliability() -> None:
    def row(name: str, case: LimitState) -> Row:
        def median_error(results: list[Any]) -> str:
            return f"{np.median([abs(result.value / case.probability - 1) for result in results]):.1%}"

        aimed = [failure_probability(case, 2 * len(case.inputs) + 4, seed) for seed in SEEDS]
        intervals = [result.confidence_interval() for result in aimed]
        held = sum(low.value <= case.probability <= high.value for low, high in intervals)
        widths = [(high.value - low.value) / case.probability for low, high in intervals]
        return {
            "problem": name,
            "d": len(case.inputs),
            "probability": case.probability,
            "runs": case.budget,
            "active kriging's runs": case.active_kriging or "",
            "error": median_error(aimed),
            "intervals that hold": f"{held} of {len(aimed)}",
            "their width": f"{np.median(widths):.0%}",
            "error without aiming": median_error([failure_probability(case, case.budget, seed) for seed in SEEDS]),
        }

    print_table(
        "Failure probabilities by GP: median relative error", itertools.starmap(row, each(LIMIT_STATES.items()))
    )


if __name__ == "__main__":
    main(__doc__, emulators, reliability)
