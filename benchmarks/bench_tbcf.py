"""TBCF beside its peers and GP. Errors are RMS errors over the standard deviation."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import openturns as ot
import teneva
import tensap
from measure import SEEDS, Row, each, main, measure, print_table, relative_rms
from problems import Array, Function, diffusion, griewank, resistors, toda, wing_weight

from meacd import sample
from nested_gp import GP
from tbcf import TBCF

N_TEST = 1000
MOST_LARS_RUNS = 400  # beyond that, OpenTURNS takes minutes
LARS_TERMS = 600
RUNS_PER_INPUT = 5, 10, 20, 40, 80


class Case(NamedTuple):
    """A task, and the settings with which each peer meets the tolerance in the fewest runs, or else comes nearest.

    They were searched for on the test points, among degrees 2 to 10, ranks 1 to 16 and each peer's variants. At 100
    inputs the search took the true rank, 3, and the degrees 3, 4, 6 and 8.
    """

    function: Function
    d: int
    tol: float
    tensap: tuple[int, int, str]  # degree, rank, and a linear tree, a balanced one or a train
    teneva: tuple[int, int, int]  # degree, rank, and one sweep or two


CASES = [
    Case(wing_weight, 10, 1e-3, (4, 2, "linear"), (4, 2, 1)),
    Case(wing_weight, 10, 1e-5, (7, 2, "linear"), (7, 2, 1)),
    Case(diffusion, 12, 1e-3, (4, 5, "linear"), (4, 5, 1)),
    Case(diffusion, 12, 1e-5, (8, 16, "train"), (7, 16, 1)),
    Case(resistors, 12, 1e-3, (4, 10, "train"), (4, 8, 1)),
    Case(resistors, 12, 1e-5, (6, 13, "train"), (6, 13, 1)),
    Case(toda, 100, 1e-5, (6, 3, "linear"), (4, 3, 1)),
    Case(griewank, 100, 1e-5, (6, 3, "linear"), (6, 3, 2)),
]


def random_points(n: int, d: int) -> Array:
    return np.random.default_rng(1).uniform(-1, 1, (n, d))


def error(predict: Callable[[Array], Any], function: Function, d: int) -> float:
    X = random_points(N_TEST, d)
    return relative_rms(predict(X), function(X))


# The contenders. Each takes a function on [-1, 1]^d and its own settings, and returns a function that predicts.


def fit_tbcf(function: Function, d: int, tol: float, seed: int) -> Any:
    return TBCF(function, [(-1, 1)] * d, seed=seed).fit(tol=tol).predict


def fit_tensap(function: Function, d: int, degree: int, rank: int, variant: str) -> Any:
    np.random.seed(0)  # noqa: NPY002, tensap draws from the global state
    legendre = tensap.UniformRandomVariable(-1, 1).orthonormal_polynomials()
    pca = tensap.FunctionalTensorPrincipalComponentAnalysis()
    pca.bases = tensap.FunctionalBases([tensap.PolynomialFunctionalBasis(legendre, range(degree + 1))] * d)
    pca.display = False
    pca.tol = np.inf
    pca.max_rank = rank
    black_box = tensap.UserDefinedFunction(function, d)
    black_box.evaluation_at_multiple_points = True
    if variant == "train":
        return pca.tt_approximation(black_box)[0]
    return pca.tree_based_approximation(black_box, getattr(tensap.DimensionTree, variant)(d))[0]


def fit_teneva(function: Function, d: int, degree: int, rank: int, sweeps: int) -> Any:
    def on_grid(indices: Any) -> Array:
        return function(teneva.ind_to_poi(indices, -1.0, 1.0, degree + 1, "cheb"))

    start = teneva.rand([degree + 1] * d, rank, seed=0)
    train = teneva.cross(on_grid, start, nswp=sweeps, dr_min=0, dr_max=0, cache={})
    return partial(teneva.func_get, A=teneva.func_int(train), a=-1.0, b=1.0)


def fit_openturns(function: Function, d: int, n: int, q_norm: float) -> Any:
    X = sample(n, [(-1, 1)] * d, seed=0)
    order = ot.HyperbolicAnisotropicEnumerateFunction(d, q_norm)
    basis = ot.FixedStrategy(ot.OrthogonalProductPolynomialFactory([ot.LegendreFactory()] * d, order), LARS_TERMS)
    lars = ot.LeastSquaresStrategy(ot.LeastSquaresMetaModelSelectionFactory(ot.LARS(), ot.CorrectedLeaveOneOut()))
    law = ot.JointDistribution([ot.Uniform(-1, 1)] * d)
    algorithm = ot.FunctionalChaosAlgorithm(X, function(X)[:, None], law, basis, lars)
    algorithm.run()
    return algorithm.getResult().getMetaModel()


def trial(contender: Callable[..., Any], case: Case, *settings: Any) -> Row:
    """One fit. A point that is asked for twice counts once."""
    batches = []

    def recorded(X: Array) -> Array:
        batches.append(np.array(X))
        return case.function(X)

    fit = measure(contender, recorded, case.d, *settings)
    return {
        "runs": len(np.unique(np.vstack(batches), axis=0)),
        "error": error(fit.result, case.function, case.d),
        "fit": str(fit),
        "predict 10,000": str(measure(fit.result, random_points(10_000, case.d))),
    }


def peers() -> None:
    def rows() -> Iterator[Row]:
        for case in each(CASES):
            ours = sorted((trial(fit_tbcf, case, case.tol, seed) for seed in SEEDS), key=lambda row: row["runs"])
            results = {"TBCF": ours[len(ours) // 2]}
            results["tensap"] = trial(fit_tensap, case, *case.tensap)
            results["teneva"] = trial(fit_teneva, case, *case.teneva)
            n = results["TBCF"]["runs"]
            if n <= MOST_LARS_RUNS:
                chaos = [trial(fit_openturns, case, n, q_norm) for q_norm in each([0.5, 0.75, 1.0])]
                results["OpenTURNS"] = min(chaos, key=lambda row: row["error"])
            for tool, result in results.items():
                yield {"function": f"{case.function.__name__}, d = {case.d}", "tol": case.tol, "tool": tool} | result

    ot.Log.Show(ot.Log.NONE)
    ot.TBB.Disable()
    print_table("Runs, error, time and memory", rows())


def crossover() -> None:
    """GP on a Sobol design and TBCF on its own runs, at equal budgets."""

    def row(function: Function, d: int) -> Row:
        box = [(-1, 1)] * d
        row: Row = {"function": f"{function.__name__}, d = {d}"}
        ahead_from = None
        for per_input in each(RUNS_PER_INPUT):
            X = sample(per_input * d, box, seed=0)
            gp = error(GP(box).fit(X, function(X)).predict, function, d)
            tensor = error(TBCF(function, box).fit(tol=0, budget=len(X)).predict, function, d)
            row[f"{per_input} per input"] = f"{gp:.1e} / {tensor:.1e}"
            ahead_from = (ahead_from or per_input) if tensor < gp else None
        return row | {"TBCF is ahead from": ahead_from or "none of these"}

    cases = [(wing_weight, 10), (diffusion, 8), (resistors, 12), (toda, 8), (griewank, 6)]
    print_table("Error of GP / error of TBCF, by runs per input", itertools.starmap(row, each(cases)))


if __name__ == "__main__":
    main(__doc__, peers, crossover)
