"""NestedGP and GP beside dgpsi and scikit-learn. Errors are RMS, over the standard deviation."""

import itertools
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import dgpsi
import numpy as np
from linked_gp import LinkedGP, Setting
from measure import SEEDS, Row, each, main, measure, print_table, relative_rms
from problems import NETWORKS, Array, Network
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler

from nested_gp import GP, NestedGP

Posterior = Callable[[Array], Any]  # points -> (mean, standard deviation)

N_TEST = 500
N_START = 12  # the runs of the whole network before a sequential design ...
N_STEPS = 18  # ... and the cost that it may add, in such runs
SETTINGS = [Setting(*trio) for trio in itertools.product(["sexp", "matern2.5"], [1e-6, 1e-8, 1e-10], ["ga", "ref"])]


class Result(NamedTuple):
    error: float
    coverage: float  # of the 95% intervals
    seconds: float

    def __str__(self) -> str:
        return f"{self.error:.1e}, {self.coverage:.0%}, {self.seconds:.2f} s"


# The contenders. Each takes a network and a design, and returns a Posterior.


def nested(network: Network, X: Array, strategy: str | None = None) -> Posterior:
    model = NestedGP(*network).fit(X)
    if strategy:
        model.enrich(N_STEPS * sum(code.cost for code in network.codes), strategy)
    return model.posterior


def linked(network: Network, X: Array, setting: Setting, method: str | None = None) -> Posterior:
    model = LinkedGP(network, X, setting)
    if method:
        model.enrich(N_STEPS, method)
    return model.posterior


def blind_box(network: Network, X: Array) -> Posterior:
    return GP().fit(X, network.output(X)).posterior


def scikit_learn(network: Network, X: Array) -> Posterior:
    kernel = kernels.ConstantKernel() * kernels.Matern(np.full(X.shape[1], 0.3), (0.01, 1e4), nu=2.5)
    gp = GaussianProcessRegressor(kernel, alpha=1e-10, normalize_y=True, n_restarts_optimizer=2, random_state=0)
    return partial(make_pipeline(MinMaxScaler(), gp).fit(X, network.output(X)).predict, return_std=True)


def trial(name: str, n: int, contender: Callable[..., Posterior], *settings: Any) -> Result:
    """The median error, the mean coverage and the median time to build, over the designs."""
    network = NETWORKS[name]
    X_test = network.design(N_TEST, 999)
    y = network.output(X_test)
    results = []
    for seed in SEEDS:
        try:
            fit = measure(contender, network, network.design(n, seed), *settings)
        except np.linalg.LinAlgError:  # dgpsi, with a small nugget
            return Result(np.inf, 0, 0)
        mean, std = fit.result(X_test)
        results.append(Result(relative_rms(mean, y), np.mean(np.abs(mean - y) <= 1.96 * std), fit.seconds))
    errors, coverages, seconds = np.transpose(results)
    return Result(np.median(np.nan_to_num(errors, nan=np.inf)), coverages.mean(), np.median(seconds))


@cache
def tuned(name: str, n: int) -> Setting:
    """The setting with which dgpsi has the least error on the test points."""
    return min(each(SETTINGS), key=lambda setting: trial(name, n, linked, setting))


@cache
def warm_up() -> None:
    """Run dgpsi once, so that no timing includes its compilation."""
    dgpsi.set_thread(1)
    for kernel, network in itertools.product(each(["sexp", "matern2.5"]), NETWORKS.values()):
        LinkedGP(network, network.design(N_START, 0), Setting(kernel)).enrich(1, "MICE").posterior(network.design(2, 1))


def one_shot() -> None:
    def row(name: str, n: int) -> Row:
        return {
            "network": name,
            "runs": n,
            "NestedGP": trial(name, n, nested),
            "dgpsi, tuned": trial(name, n, linked, tuned(name, n)),
            "dgpsi, default": trial(name, n, linked, Setting()),
            "GP": trial(name, n, blind_box),
            "scikit-learn": trial(name, n, scikit_learn),
        }

    warm_up()
    cases = each(itertools.product(NETWORKS, (20, 60)))
    print_table("One design: error, coverage, fit time", itertools.starmap(row, cases))


def sequential() -> None:
    def row(name: str) -> Row:
        row: Row = {"network": name}
        for strategy in "best", "chained", "clustering":
            row[strategy] = trial(name, N_START, nested, strategy)
        for method in "ALM", "MICE":
            settings = {Setting(), tuned(name, 20)}
            row[f"dgpsi, {method}"] = min(trial(name, N_START, linked, setting, method) for setting in settings)
        return row

    warm_up()
    title = f"From {N_START} runs to the cost of {N_START + N_STEPS}: error, coverage, time"
    print_table(title, map(row, each(NETWORKS)))


def speed() -> None:
    def row(name: str, n: int) -> Row:
        network = NETWORKS[name]
        points = network.design(1000, 1)
        ours = measure(nested, network, network.design(n, 0))
        theirs = measure(linked, network, network.design(n, 0), Setting())
        return {
            "network": name,
            "runs": n,
            "fit": ours,
            "dgpsi's fit": theirs,
            "posterior": measure(ours.result, points),
            "dgpsi's posterior": measure(theirs.result, points),
        }

    warm_up()
    cases = each(itertools.product(["glider", "slab"], (30, 300)))
    print_table("Fit, and error bars at 1,000 points", itertools.starmap(row, cases))


if __name__ == "__main__":
    main(__doc__, one_shot, sequential, speed)
