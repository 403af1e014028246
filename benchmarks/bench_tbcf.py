"""TBCF beside tensap, teneva and OpenTURNS' sparse chaos: python benchmarks/bench_tbcf.py

TBCF is given a tolerance and nothing else, and its runs include validation. tensap and teneva are given the degree,
rank and format that reach the tolerance on the test points in the fewest runs; the runs of that search are not counted.
OpenTURNS is given as many runs as TBCF took, and the basis that does best on the test points.
"""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from importlib.metadata import version
from typing import Any, NamedTuple

import numpy as np
import openturns as ot
import teneva
import tensap
from measure import import_seconds, measure, print_table
from scipy.stats import qmc

from tbcf import TBCF, Array

Function = Callable[[Array], Array]
DEGREES = 2, 3, 4, 5, 6, 7, 8, 10
MOST_RUNS = 25_000


# Functions on [-1, 1]^d, of which only griewank served in designing TBCF


def wing_weight(X: Array) -> Array:
    low = np.array([150, 220, 6, -10, 16, 0.5, 0.08, 2.5, 1700, 0.025])
    high = np.array([200, 300, 10, 10, 45, 1, 0.18, 6, 2500, 0.08])
    area, fuel, aspect, sweep, pressure, taper, thickness, load, gross, paint = (low + (high - low) * (X + 1) / 2).T
    cos = np.cos(np.radians(sweep))
    shape = (aspect / cos**2) ** 0.6 * taper**0.04 * (100 * thickness / cos) ** -0.3
    return 0.036 * area**0.758 * fuel**0.0035 * pressure**0.006 * shape * (load * gross) ** 0.49 + area * paint


def diffusion(X: Array) -> Array:
    """The flux through a rod whose conductivity is a sine series with random coefficients."""
    k, s = np.arange(1, X.shape[1] + 1), (np.arange(64) + 0.5) / 64
    return 1 / np.mean(1 / (1 + 0.5 * (X / k**2) @ np.sin(np.pi * np.outer(k, s))), axis=1)


def resistors(X: Array) -> Array:
    """Four banks in series, each of three resistors in parallel. Input k belongs to bank k mod 4."""
    return np.sum(1 / np.sum(1 / (3 + X.reshape(len(X), 3, 4)), axis=1), axis=1)


def griewank(X: Array) -> Array:
    return np.sum(X**2, axis=1) / 10 - np.prod(np.cos(2 * X / np.sqrt(np.arange(1, X.shape[1] + 1))), axis=1)


def toda(X: Array) -> Array:
    """The energy of a chain of exponential springs. Like griewank, it has rank 3."""
    return np.exp(np.diff(X, axis=1) / 4).sum(axis=1)


CASES = [(wing_weight, 10), (diffusion, 12), (resistors, 12), (toda, 100), (griewank, 100)]


# Each tool, as a function that fits and returns a predictor


def fit_tbcf(function: Function, d: int, tol: float, seed: int = 0) -> Function:
    return TBCF(function, [(-1, 1)] * d, seed=seed).fit(tol=tol).predict


def fit_tensap(function: Function, d: int, degree: int, rank: int, variant: str) -> Function:
    np.random.seed(0)  # noqa: NPY002, tensap draws from the global state
    legendre = tensap.UniformRandomVariable(-1, 1).orthonormal_polynomials()
    pca = tensap.FunctionalTensorPrincipalComponentAnalysis()
    pca.bases = tensap.FunctionalBases([tensap.PolynomialFunctionalBasis(legendre, range(degree + 1))] * d)
    pca.display, pca.tol, pca.max_rank = False, np.inf, rank
    black_box = tensap.UserDefinedFunction(function, d)
    black_box.evaluation_at_multiple_points = True
    if variant == "train":
        return pca.tt_approximation(black_box)[0]
    return pca.tree_based_approximation(black_box, getattr(tensap.DimensionTree, variant)(d))[0]


def fit_teneva(function: Function, d: int, degree: int, rank: int, variant: str) -> Function:
    def on_grid(indices: Any) -> Array:
        return function(teneva.ind_to_poi(indices, -1.0, 1.0, degree + 1, "cheb"))

    start = teneva.rand([degree + 1] * d, rank, seed=0)
    train = teneva.cross(on_grid, start, nswp=int(variant[0]), dr_min=0, dr_max=0, cache={})
    return partial(teneva.func_get, A=teneva.func_int(train), a=-1.0, b=1.0)


def fit_openturns(function: Function, d: int, n: int, q: float, size: int) -> Function:
    X = 2 * qmc.Halton(d, seed=0).random(n) - 1
    basis = ot.OrthogonalProductPolynomialFactory(
        [ot.LegendreFactory()] * d, ot.HyperbolicAnisotropicEnumerateFunction(d, q)
    )
    lars = ot.LeastSquaresStrategy(ot.LeastSquaresMetaModelSelectionFactory(ot.LARS(), ot.CorrectedLeaveOneOut()))
    law = ot.JointDistribution([ot.Uniform(-1, 1)] * d)
    algorithm = ot.FunctionalChaosAlgorithm(X, function(X)[:, None], law, ot.FixedStrategy(basis, size), lars)
    algorithm.run()
    model = algorithm.getResult().getMetaModel()
    return lambda X: np.asarray(model(X)).ravel()


# Measuring


class Result(NamedTuple):
    settings: tuple[Any, ...]
    runs: int
    error: float
    seconds: float
    megabytes: float
    predict: Function


def trial(fit: Callable[..., Function], function: Function, d: int, *settings: Any) -> Result:
    """One fit. A point that is asked for twice counts once."""
    batches = []

    def counted(X: Array) -> Array:
        batches.append(np.array(X))
        return function(X)

    predict, seconds, megabytes = measure(lambda: fit(counted, d, *settings))
    X = np.random.default_rng(1).uniform(-1, 1, (1000, d))
    error = float(np.sqrt(np.mean((predict(X) - function(X)) ** 2)) / function(X).std())
    return Result(settings, len({x.tobytes() for x in np.vstack(batches)}), error, seconds, megabytes, predict)


def tuned(fit: Callable[..., Function], function: Function, d: int, tol: float, variants: list[str]) -> Result:
    """The fit that meets tol in the fewest runs or, if none does, the most accurate."""
    results, fewest = [], MOST_RUNS
    for variant in variants:
        for degree in DEGREES if d < 50 else (3, 4, 6, 8):
            errors = [np.inf] * 3
            for rank in (1, 2, 3, 4, 5, 6, 8, 10, 13, 16) if d < 50 else (3,):
                try:
                    results.append(result := trial(fit, function, d, degree, rank, variant))
                except (ValueError, np.linalg.LinAlgError):  # a rank that the degree cannot bear
                    break
                if result.error <= tol:
                    fewest = min(fewest, result.runs)
                if result.runs >= fewest or result.error > 0.7 * errors[-3]:
                    break
                errors.append(result.error)
    return min(results, key=lambda result: (max(result.error, tol), result.runs))


def beside_peers() -> Iterator[list[Any]]:
    for function, d in CASES:
        for tol in 1e-3, 1e-5:
            ours = sorted((trial(fit_tbcf, function, d, tol, seed) for seed in range(5)), key=lambda r: r.runs)[2]
            results = {
                "TBCF, median of 5 seeds": ours._replace(settings=()),
                "tensap": tuned(fit_tensap, function, d, tol, ["linear", "balanced", "train"]),
                "teneva": tuned(fit_teneva, function, d, tol, ["1 sweep", "2 sweeps"]),
            }
            if ours.runs < 400:  # beyond that, LARS takes minutes
                bases = [(0.5, 600), (0.75, 600), (1.0, 600)]
                chaos = (trial(fit_openturns, function, d, ours.runs, *basis) for basis in bases)
                results["OpenTURNS"] = min(chaos, key=lambda result: result.error)
            X = np.random.default_rng(2).uniform(-1, 1, (10_000, d))
            for tool, result in results.items():
                settings, predicting = ", ".join(map(str, result.settings)), measure(partial(result.predict, X))
                yield [f"{function.__name__}, d = {d}", tol, tool, settings, *result[1:5], predicting.seconds]


def public_calls() -> Iterator[list[Any]]:
    for d in 10, 100, 1000:
        fit = measure(partial(TBCF(toda, [(-1, 1)] * d).fit, 1e-6))
        model, n = fit.result, min(10**6, 10**8 // d)
        X = np.random.default_rng(0).uniform(-1, 1, (n, d))
        yield [d, f"fit, {model.n_runs_} runs", *fit[1:]]
        yield [d, "constructor", *measure(partial(TBCF, toda, [(-1, 1)] * d))[1:]]
        yield [d, "predict, 1 point", *measure(partial(model.predict, X[:1]), 5)[1:]]
        yield [d, f"predict, {n:,} points", *measure(partial(model.predict, X))[1:]]
        yield [d, "moments", *measure(model.moments, 3)[1:]]
        yield [d, "sobol_indices", *measure(model.sobol_indices, 3)[1:]]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    ot.Log.Show(ot.Log.NONE)
    ot.TBB.Disable()
    print(", ".join(f"{name} {version(name)}" for name in ["numpy", "scipy", "tensap", "teneva", "openturns"]))
    header = ["function", "tol", "tool", "settings", "runs", "error", "fit, s", "fit, MB", "predict 10,000, s"]
    print_table("Runs, error, time and memory", header, beside_peers())
    print_table("Every public call, on toda", ["d", "call", "s", "MB"], public_calls())
    modules = ["tbcf", "tensap", "teneva", "openturns"]
    print_table("Import", ["module", "s"], ([module, import_seconds(module)] for module in modules))
