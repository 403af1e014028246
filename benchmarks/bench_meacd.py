"""MEACD beside its peers, on large samples. Errors are mean squared errors over the variance."""

import itertools
import os
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import egobox
import numpy as np
from lightgbm import LGBMRegressor
from measure import MANY, SEEDS, Row, each, main, measure, print_table, relative_rms
from problems import IRREGULAR, Array, Case
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

from meacd import MEACD, fit_meacd, sample

N_TEST = 10_000
N_TUNING = 5_000  # further runs, on which the peers' settings are chosen


def runs(case: Case, seed: int) -> tuple[Array, Array]:
    x = sample(case.n, [(0, 1)] * case.d, seed=seed)
    return x, case.function(x)


def random_points(n: int, d: int, seed: int = 0) -> Array:
    return np.random.default_rng(seed).random((n, d))


def error(model: Any, case: Case, n: int = N_TEST, seed: int = 0) -> float:
    x = random_points(n, case.d, seed)
    return relative_rms(model.predict(x), case.function(x)) ** 2


def best_of(models: list[Any], case: Case) -> Any:
    return min(models, key=lambda model: error(model, case, N_TUNING, seed=1))


# The contenders. Each takes a case and its runs, and returns something that predicts.


def default(case: Case, x: Array, y: Array) -> Any:
    return MEACD().fit(x, y)


def published(case: Case, x: Array, y: Array) -> Any:
    return fit_meacd(x, y, n_connect=5 * max(case.d, 2))


def lightgbm(case: Case, x: Array, y: Array) -> Any:
    models = []
    for leaves, least, linear in itertools.product((6, 31), (2, 10), (False, True)):
        settings: Row = {"num_leaves": leaves, "min_child_samples": least, "linear_tree": linear}
        models.append(LGBMRegressor(n_estimators=300, verbose=-1, n_jobs=1, **settings).fit(x, y))
    return best_of(models, case)


def gaussian_process(case: Case, x: Array, y: Array) -> Any:
    """The likelier of two starts: from one alone it can explain everything as noise."""
    kernel = kernels.ConstantKernel() * kernels.Matern(np.full(case.d, 0.3), (1e-2, 1e3), nu=2.5)
    starts = [kernel + kernels.WhiteKernel(noise, (1e-10, 1)) for noise in (1e-6, 0.1)]
    models = [GaussianProcessRegressor(start, normalize_y=True).fit(x, y) for start in starts]
    return max(models, key=lambda model: model.log_marginal_likelihood_value_)


def gp_experts(case: Case, x: Array, y: Array) -> Any:
    """egobox's hard mixture of Matérn 5/2 experts."""
    settings: Row = {"corr_spec": egobox.CorrelationSpec.MATERN52, "theta_bounds": [[1e-2, 1e2]] * case.d}
    models = []
    for n_clusters in 2, 3, 4:
        models.append(egobox.Gpx.builder(n_clusters=n_clusters, theta_n_start=1, seed=0, **settings).fit(x, y))
    return best_of(models, case)


CONTENDERS: dict[str, Callable[[Case, Array, Array], Any]] = {
    "MEACD": default,
    "as published": published,
    "LightGBM": lightgbm,
    "scikit-learn GP": gaussian_process,
    "egobox experts": gp_experts,
}


def peers() -> None:
    costs = defaultdict(list)

    def row(case: Case) -> Row:
        row: Row = {"function": case.function.__name__, "d": case.d, "N": case.n}
        for name, contender in CONTENDERS.items():
            fits = [measure(contender, case, *runs(case, seed)) for seed in SEEDS]
            row[name] = np.median([error(fit.result, case) for fit in fits])
            if contender is default:
                row["its error_²"] = np.median([fit.result.error_**2 for fit in fits])
            predict = measure(fits[0].result.predict, random_points(N_TEST, case.d))
            costs[name].append([fits[0].seconds, fits[0].megabytes, 1000 * predict.seconds, predict.megabytes])
        return row

    print_table("Mean squared error over the variance", map(row, each(IRREGULAR)))
    header = ["", "fit, s", "fit, MB", f"predict {N_TEST:,}, ms", "predict, MB"]
    rows = [dict(zip(header, [name, *np.median(cost, axis=0)], strict=True)) for name, cost in costs.items()]
    print_table("Median cost", rows)


def large() -> None:
    """The paper's Genz function, and elements that fill 0.2% of nine dimensions."""

    def genz(x: Array) -> Array:
        return np.where(x.max(axis=1) > 0.5, 0, np.exp(x.sum(axis=1)))

    def cap(x: Array) -> Array:
        return np.sin(2 * x[:, 0]) * x[:, 1] + 2 * (x.sum(axis=1) > 6.93)

    def row(case: Case) -> Row:
        fit = measure(default, case, *runs(case, 0))
        return {
            "function": case.function.__name__,
            "d": case.d,
            "N": case.n,
            "elements": fit.result.n_elements_,
            "error": error(fit.result, case, MANY),
            "LightGBM's error": error(lightgbm(case, *runs(case, 0)), case, MANY),
            "fit": fit,
        }

    cases = [Case(cap, 9, 5000), Case(genz, 9, 5000), Case(genz, 5, 50_000)]
    print_table("Large samples and small elements", map(row, each(cases)))


if __name__ == "__main__":
    os.environ["RAYON_NUM_THREADS"] = "1"  # egobox's own threads
    main(__doc__, peers, large)
