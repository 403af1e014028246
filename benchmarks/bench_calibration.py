"""calibrate beside PyVBMC and surmise, and its intervals on data drawn from the priors. The problems are model-written.

A distance is the largest, over the parameters, of the Wasserstein distance between a marginal and the exact one, over
the exact one's standard deviation.
"""

import contextlib
import io
import time
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from measure import QUICK, Row, each, main, print_table
from problems import Array, Function
from scipy import special, stats

from uq_surrogates import Surrogate, sample

SETTLED = 0.3  # the `error` at which a study stops,
MOST_RUNS = 100  # or else its runs
SURMISE_RUNS = 200  # besides as many as calibrate took
N_DRAWS = 3 if QUICK else 10  # of data, for each problem and case


class Problem(NamedTuple):
    simulator: Function
    box: list[tuple[float, float]]  # of the uniform priors
    truth: list[float]
    noise: float

    def measured(self, x: Any, rng: np.random.Generator) -> Array:
        return rng.normal(self.simulator(np.array([x]))[0], self.noise)

    def log_posterior(self, X: Array, measured: Array) -> Array:
        low, high = np.transpose(self.box)
        misfit = np.sum((self.simulator(X.clip(low, high)) - measured) ** 2, axis=1) / self.noise**2
        return np.where(((low <= X) & (high >= X)).all(axis=1), -misfit / 2, -np.inf)


def ringing(X: Array) -> Array:
    """A damped oscillator's answer to a step, at 30 times."""
    frequency, damping, gain = X.T[:, :, None]
    t = np.linspace(0.2, 6, 30)
    return gain * (1 - np.exp(-damping * t) * (np.cos(frequency * t) + damping / frequency * np.sin(frequency * t)))


def tablet(X: Array) -> Array:
    """A drug's level at 10 times. The logarithms of its two rates can be swapped, so there are two modes."""
    uptake, removal, dose = np.exp(X.T[:, :, None])
    t = np.geomspace(0.25, 12, 10)
    return dose * np.sqrt(uptake * removal) * t * np.exp(-removal * t) * special.exprel((removal - uptake) * t)


def growth(X: Array) -> Array:
    """Richards's growth curve at 20 times, which end before it levels off: a curved ridge, against a bound."""
    top, rate, middle, shape = X.T[:, :, None]
    return top * (1 + shape * np.exp(-rate * (np.linspace(0, 7, 20) - middle))) ** (-1 / shape)


PROBLEMS = [
    Problem(ringing, [(1, 3), (0.1, 1), (0.5, 2)], [2.2, 0.35, 1.3], 0.03),
    Problem(tablet, [(-2, 1), (-2, 1), (0, 2)], [0.3, -1.2, 1.1], 0.03),
    Problem(growth, [(5, 15), (0.4, 1.5), (3, 7), (0.3, 2)], [9, 0.9, 5, 0.8], 0.1),
]


def exact(problem: Problem, measured: Array, rng: np.random.Generator, n: int = 4000) -> Array:
    """Draws from the simulator's own posterior: resampled from the priors, then moved by differential evolution."""
    X = sample(2**19, problem.box, seed=0)
    X = rng.choice(X, n, p=special.softmax(problem.log_posterior(X, measured) / 4))
    L = problem.log_posterior(X, measured)
    for size in np.resize([1, 0.5, 0.2], 900):
        new = X + size * (rng.permutation(X) - rng.permutation(X))
        new_L = problem.log_posterior(new, measured)
        taken = new_L - L > -rng.exponential(size=n)
        X[taken], L[taken] = new[taken], new_L[taken]
    return X


def distance(samples: Array, truth: Array) -> float:
    return max(stats.wasserstein_distance(a, b) / b.std() for a, b in zip(samples.T, truth.T, strict=True))


def by_calibrate(problem: Problem, measured: Array) -> tuple[int, Array]:
    X = sample(2 * len(problem.box) + 4, problem.box, seed=0)
    while True:
        model = Surrogate(problem.box).fit(X, problem.simulator(X))
        result = model.calibrate(measured, problem.noise)
        if result.error < SETTLED or len(X) >= MOST_RUNS:
            return len(X), result.samples
        X = np.vstack([X, model.suggest(2 + len(X) // 8, goal=result)])


def by_pyvbmc(problem: Problem, measured: Array) -> tuple[int, Array]:
    """With its defaults, until it stops by itself."""
    from pyvbmc import VBMC

    def log_posterior(x: Array) -> float:
        return problem.log_posterior(np.atleast_2d(x), measured)[0]

    low, high = np.transpose(problem.box)[:, None]
    bounds = low, high, low + 0.1 * (high - low), high - 0.1 * (high - low)
    np.random.seed(0)  # noqa: NPY002
    posterior, results = VBMC(log_posterior, (low + high) / 2, *bounds, options={"display": "off"}).optimize()
    return results["func_count"], posterior.sample(4000)[0]


def by_surmise(problem: Problem, measured: Array, n: int) -> tuple[int, Array]:
    """Gaussian processes of the principal components, on n Sobol runs, sampled by parallel tempering."""
    import surmise

    rng = np.random.default_rng(0)
    surmise.set_RNG(rng)
    law = stats.uniform(np.min(problem.box, axis=1), np.ptp(problem.box, axis=1))
    prior = SimpleNamespace(
        lpdf=lambda X: law.logpdf(X).sum(axis=1, keepdims=True), rnd=lambda n: law.rvs((n, len(problem.box)), rng)
    )
    X = sample(n, problem.box, seed=0)
    outputs = np.arange(len(measured))[:, None]
    emulator = surmise.emulator(x=outputs, theta=X, f=problem.simulator(X).T, method="PCGPwM")
    sampler = {"sampler": "PTLMC", "nSamples": 4000, "theta0": None, "verbose": False}
    sampler |= {"nChains": 16, "samplesPerChain": 250, "nTemperatures": 16, "maxTemperature": 30}
    variances = np.full(len(measured), problem.noise**2)
    fitted = surmise.calibrator(outputs, measured, variances, prior, sampler, emulator, "directbayeswoodbury")
    return n, fitted.info["thetarnd"]


def compare(problem: Problem) -> Iterator[Row]:
    rng = np.random.default_rng(0)
    measured = problem.measured(problem.truth, rng)
    truth = exact(problem, measured, rng)

    def row(name: str, method: Callable[..., tuple[int, Array]], *args: int) -> Row:
        start = time.process_time()
        with contextlib.redirect_stdout(io.StringIO()):
            runs, samples = method(problem, measured, *args)
        figures = {"runs": runs, "distance": distance(samples, truth), "CPU s": time.process_time() - start}
        return {"problem": problem.simulator.__name__, "method": name} | figures

    yield (ours := row("calibrate", by_calibrate))
    yield row("PyVBMC", by_pyvbmc)
    for n in each([ours["runs"], SURMISE_RUNS]):
        yield row("surmise", by_surmise, n)


def peers() -> None:
    print_table("Runs, accuracy and time", (row for problem in each(PROBLEMS) for row in compare(problem)))


def coverage(problem: Problem, runs_per_input: int, is_noise_given: bool, bias: float) -> str:
    """The share of 95% intervals that hold, their median width over the prior's, and the share with a model error."""
    rng = np.random.default_rng(1)
    X = sample(runs_per_input * len(problem.box), problem.box, seed=0)
    model = Surrogate(problem.box).fit(X, problem.simulator(X))
    held, widths, wrong = [], [], []
    lows, highs = np.transpose(problem.box)
    for truth in rng.uniform(lows, highs, (N_DRAWS, len(problem.box))):
        measured = problem.measured(truth, rng)
        wave = np.sin(np.linspace(0, rng.uniform(5, 15), len(measured)) + rng.uniform(0, 2 * np.pi))
        result = model.calibrate(measured + bias * problem.noise * wave, problem.noise if is_noise_given else None)
        low, high = result.confidence_interval()
        held.append((low.value <= truth) & (truth <= high.value))
        widths.append((high.value - low.value) / np.ptp(problem.box, axis=1))
        wrong.append(result.model_error > 0)
    return f"{np.mean(held):.0%}, {np.median(widths):.2f}, {np.mean(wrong):.0%}"


def intervals() -> None:
    cases = {
        "4 runs per input": (4, True, 0),
        "20 runs per input": (20, True, 0),
        "the same, noise not given": (20, False, 0),
        "the same, off by a wave of 10 times the noise": (20, True, 10),
    }
    rows = (
        {"problem": problem.simulator.__name__} | {label: coverage(problem, *case) for label, case in cases.items()}
        for problem in each(PROBLEMS)
    )
    print_table("95% intervals that hold, their width over the prior's range, and results with a model error", rows)


if __name__ == "__main__":
    main(__doc__, peers, intervals)
