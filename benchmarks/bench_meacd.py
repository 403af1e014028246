"""ME-ACD beside its peers, and with each departure from the paper switched off.

python benchmarks/bench_meacd.py [peers] [calls] [large] [departures]
"""

import itertools
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext, redirect_stdout, suppress
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
from lightgbm import LGBMRegressor
from measure import import_seconds, measure, print_table
from piecewise import CASES, Array, Case
from scipy import stats
from sklearn.cluster import ward_tree
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from sklearn.neighbors import NearestNeighbors
from sklearn.neural_network import MLPClassifier
from smt.applications import MOE

import meacd

SEEDS = range(3)
Predict = Callable[[Array], Any]


def data(case: Case, seed: int, n: int | None = None) -> tuple[Array, Array]:
    x = meacd.sobol(n or case.n, case.d, seed)
    return x, case.function(x)


def error(predict: Predict, case: Case, n: int = 20_000, seed: int = 0) -> float:
    """The mean squared error over the variance, on random points."""
    x = np.random.default_rng(seed).random((n, case.d))
    y = case.function(x)
    return float(np.mean((np.concatenate([predict(part) for part in np.array_split(x, 5)]) - y) ** 2) / y.var())


# The contenders. Each takes a case and its runs, and returns a function that predicts.


def default(case: Case, x: Array, y: Array) -> Predict:
    return meacd.MEACD().fit(x, y).predict


def published(case: Case, x: Array, y: Array, classifier: Any = None) -> Predict:
    degree = max(n for n in range(11) if meacd.n_terms(n, case.d) < len(x))
    model = meacd.MEACD(method="paper", degree=(0, degree), n_connect=5 * max(case.d, 2), classifier=classifier)
    return model.fit(x, y).predict


class Trained:
    """A classifier for MEACD, from a function that trains one."""

    def __init__(self, train: Callable[[Array, Any], Any]) -> None:
        self.train = train

    def fit(self, x: Array, labels: Any) -> None:
        self.network = self.train(x, labels)

    def predict_proba(self, x: Array) -> Array:
        return self.network.predict_proba(x)


def sweep(x: Array, labels: Any) -> MLPClassifier:
    networks = (MLPClassifier((50, 50), alpha=0, learning_rate_init=r, random_state=0) for r in meacd.LEARNING_RATES)
    return max((network.fit(x, labels) for network in networks), key=lambda network: network.score(x, labels))


def scikit_learn_build(case: Case, x: Array, y: Array) -> Predict:
    """As the paper's authors built it: neighbours, clustering and classifier from scikit-learn."""

    def neighbors(points: Array, k: int) -> Any:
        return NearestNeighbors(n_neighbors=k, algorithm="ball_tree").fit(points).kneighbors()[1]

    def ward(points: Array, near: Any) -> Array:
        graph = np.zeros((len(points), len(points)))
        np.put_along_axis(graph, near, 1, axis=1)
        children, *_, heights = ward_tree(points, connectivity=graph, return_distance=True)
        sizes = [1] * len(points)
        for a, b in children:
            sizes.append(sizes[a] + sizes[b])
        return np.c_[children, heights, sizes[len(points) :]]

    with patch.multiple(meacd, nearest_neighbors=neighbors, ward=ward):
        return published(case, x, y, Trained(sweep))


def lightgbm(case: Case, x: Array, y: Array) -> Predict:
    """The best of eight settings, judged on 10,000 runs that the others do not get."""
    fits = (
        LGBMRegressor(n_estimators=300, num_leaves=leaves, min_child_samples=least, linear_tree=linear, **QUIET)
        for leaves, least, linear in itertools.product((6, 31), (2, 10), (False, True))
    )
    return min((model.fit(x, y).predict for model in fits), key=lambda predict: error(predict, case, 10_000, seed=1))


def gaussian_process(case: Case, x: Array, y: Array) -> Predict:
    """The likelier of two starts: from one alone it can explain everything as noise."""
    kernel = kernels.ConstantKernel() * kernels.Matern(np.full(case.d, 0.3), (1e-2, 1e3), nu=2.5)
    starts = (kernel + kernels.WhiteKernel(noise, (1e-10, 1)) for noise in (1e-6, 0.1))
    fits = (GaussianProcessRegressor(start, normalize_y=True).fit(x, y) for start in starts)
    return max(fits, key=lambda model: model.log_marginal_likelihood_value_).predict


def mixture_of_experts(case: Case, x: Array, y: Array) -> Predict:
    """The best of 1 to 4 clusters, judged like LightGBM. Kriging experts would take minutes for each fit."""

    fits = []
    for clusters in 1, 2, 3, 4:
        model = MOE(n_clusters=clusters, smooth_recombination=False, allow=["LS", "QP", "RBF"])
        model.set_training_values(x, y[:, None])
        with redirect_stdout(None), suppress(IndexError, ValueError):  # it fails where a cluster is nearly empty
            model.train()
            fits.append(partial(lambda model, x: model.predict_values(x)[:, 0], model))
    return min(fits, key=lambda predict: error(predict, case, 2000, seed=1))


QUIET: dict[str, Any] = {"verbose": -1, "n_jobs": 1}
CONTENDERS = {
    "default": default,
    "as published": published,
    "scikit-learn build": scikit_learn_build,
    "LightGBM": lightgbm,
    "scikit-learn GP": gaussian_process,
    "SMT experts": mixture_of_experts,
}


def peers() -> None:
    costs: dict[str, list[list[float]]] = {name: [] for name in CONTENDERS}

    def rows() -> Iterator[list[Any]]:
        for title, case in CASES.items():
            row: list[Any] = [title, case.d, case.n]
            for name, contender in CONTENDERS.items():
                fits = [measure(partial(contender, case, *data(case, seed))) for seed in SEEDS]
                row.append(np.median([error(fit.result, case) for fit in fits]))
                if contender is default:
                    y_variance = data(case, 0)[1].var()
                    claimed = np.median([fit.result.__self__.loo_error_ for fit in fits]) / y_variance
                    row.append(claimed)
                predict = measure(partial(fits[0].result, np.random.default_rng(0).random((20_000, case.d))))
                costs[name].append([fits[0].seconds, fits[0].megabytes, 1e3 * predict.seconds, predict.megabytes])
            yield row

    print_table(
        "Mean squared error over the variance",
        ["function", "d", "N", "default", "its loo_error_", *list(CONTENDERS)[1:]],
        rows(),
    )
    header = ["", "fit, s", "fit, MB", "predict 20,000, ms", "predict, MB"]
    print_table("Median cost", header, ([name, *np.median(cost, axis=0)] for name, cost in costs.items()))


def calls() -> None:
    case, million = CASES["buckling"], np.random.default_rng(0).random((10**6, 3))

    def column(n: int, method: str) -> dict[str, str]:
        model = meacd.MEACD([(0, 1)] * 3, method)
        work: dict[str, Callable[[], Any]] = {
            "sample": partial(meacd.sample, n, [(0, 1)] * 3, 0),
            "fit": partial(model.fit, *data(case, 0, n)),
            "predict, 1 point": partial(model.predict, million[:1]),
            "predict, a million": partial(model.predict, million),
            "element, a million": partial(model.element, million),
            "confidence, a million": partial(model.confidence, million),
            "suggest(20)": partial(model.suggest, 20),
            "moments": model.moments,
            "sobol_indices": model.sobol_indices,
        }
        costs = {name: measure(call, 1 if name == "fit" else 3) for name, call in work.items()}
        return {name: f"{cost.seconds:.2g} s, {cost.megabytes:.0f} MB" for name, cost in costs.items()}

    columns = {f"{m}, N = {n}": column(n, m) for m in ("robust", "paper") for n in (1000, 10_000)}
    names = next(iter(columns.values()))
    print_table("Each call", ["", *columns], ([name, *(each[name] for each in columns.values())] for name in names))
    print(f"\nimport, s: {import_seconds('meacd'):.2f}")


def large() -> None:
    """The paper's Genz function, and elements that fill 0.2% of nine dimensions."""

    def genz(x: Array) -> Array:
        return np.where(x.max(1) > 0.5, 0, np.exp(x.sum(1)))

    def cap(x: Array) -> Array:
        return np.sin(2 * x[:, 0]) * x[:, 1] + 2 * (x.sum(1) > 6.93)

    def row(case: Case) -> list[Any]:
        fits = [measure(partial(contender, case, *data(case, 0))) for contender in (default, lightgbm)]
        errors = [error(fit.result, case, 500_000) for fit in fits]
        found = fits[0].result.__self__.n_elements_
        return [case.function.__name__, case.d, case.n, found, *errors, fits[0].seconds, fits[0].megabytes]

    cases = [Case(genz, 5, 50_000), *(Case(f, 9, n) for f in (genz, cap) for n in (2000, 5000, 20_000))]
    header = ["function", "d", "N", "elements", "error", "LightGBM's error", "fit, s", "fit, MB"]
    print_table("Large samples and small elements", header, map(row, cases))


def departures() -> None:
    """Errors with one idea switched off, over those with all on: on Sobol designs, on grids, and on hard cases."""

    def grid(*counts: int) -> Array:
        return np.array(list(itertools.product(*(np.linspace(0, 1, n) for n in counts))))

    def errors(switch: AbstractContextManager[Any], **settings: Any) -> Array:
        with switch:
            return np.array([error(meacd.MEACD(**settings).fit(x, c.function(x)).predict, c) for c, x in designs])

    designs = [(case, data(case, seed)[0]) for case in CASES.values() for seed in SEEDS[:2]]
    grids = {"lens": (60, 9), "sectors": (8, 70), "deadband": (6, 80), "buckling": (30, 4, 4), "worst_mode": (5, 5, 20)}
    designs += [(CASES[name], grid(*counts)) for name, counts in grids.items()]
    thin = Case(lambda x: (1 + x[:, 1]) * np.tanh(1000 * (x[:, 0] - x[:, 1] / 2 - 0.2)), 2, 1000)
    peak = Case(lambda x: x[:, 0] + np.exp(-150 * ((x - 0.4) ** 2).sum(1)), 2, 1000)
    small = Case(lambda x: np.sin(x.sum(1)) + x[:, 0] * x[:, 3] + 0.2 * (x[:, 1] - x[:, 2] ** 2 > 0.1), 5, 600)
    designs += [(case, data(case, seed)[0]) for case in (thin, peak, small) for seed in SEEDS]
    designs += [(CASES[name], 0.1 + 0.8 * data(CASES[name], 0)[0]) for name in ("front", "worst_mode", "smooth")]
    groups = {"Sobol designs": 2 * len(CASES), "grids": len(grids)}
    groups |= dict.fromkeys(["thin front", "peak", "small jump", "beyond the data"], 3)
    merge = meacd.merge_elements
    switches = {
        "learnt decay": patch.object(meacd.optimize, "fmin_l_bfgs_b", lambda f, decay, **_: [decay]),
        "cautious extrapolation": patch.object(meacd.Expansion, "__call__", lambda self, x: self.posterior(x)[0]),
        "grid levels": patch.object(meacd, "levels", lambda x: stats.rankdata(x, "min", axis=0).astype(int) - 1),
        "moving points": patch.object(meacd, "move_points", lambda partition, rounds: partition),
        "merging": patch.object(meacd, "merge_elements", lambda p, most: merge(p, most) if len(p) > most else p),
        "strays": patch.object(meacd, "STRAY", -1e300),
        "overlap and refit": patch.object(meacd, "overlap", lambda partition: partition),
        "sheets": patch.object(meacd, "sheets", lambda partition: np.arange(len(partition))),
        "corners": patch.object(meacd, "fit_border", lambda x, inside: meacd.raise_degree(x, inside, 0 * inside, 10)),
        "creases": patch.object(meacd, "as_crease", lambda *_: None),
        "pruning": patch.object(meacd, "prune", lambda border, x, inside: border),
    }
    base = errors(nullcontext())

    def row(name: str, switch: AbstractContextManager[Any], **settings: Any) -> list[Any]:
        ratio = np.maximum(errors(switch, **settings), 1e-10) / np.maximum(base, 1e-10)  # below that all are exact
        return [name, *map(stats.gmean, np.split(ratio, np.cumsum(list(groups.values()))[:-1]))]

    def rows() -> Iterator[list[Any]]:
        yield from itertools.starmap(row, switches.items())
        yield row("borders (for the MLP)", nullcontext(), classifier=Trained(partial(meacd.select_mlp, seed=0)))

    print_table("Error ratios", ["switched off", *groups], rows())


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    sections = {section.__name__: section for section in (peers, calls, large, departures)}
    for name in sys.argv[1:] or sections:
        sections[name]()
