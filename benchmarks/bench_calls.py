"""The time of every public call, with default threads, at a usual size and at ten times that."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from measure import MANY, Row, each, main, measure, print_table
from problems import NETWORKS, Function, between, buckling, toda, wing_weight

from nested_gp import NestedGP
from tbcf import TBCF
from uq_surrogates import Surrogate, sample


def on_table(function: Function, inputs: list[Any], n: int) -> tuple[Any, list[Any]]:
    X = sample(n, inputs, seed=0)
    return Surrogate(inputs).fit(X, function(X)), inputs


def on_network(n: int) -> tuple[Any, list[Any]]:
    network = NETWORKS["glider"]
    return NestedGP(*network).fit(network.design(n, 0)), list(network.inputs.values())


def on_function(d: int) -> tuple[Any, list[Any]]:
    inputs = [between(-1, 1)] * d
    return TBCF(toda, inputs).fit(tol=1e-6), inputs


FITS: dict[str, tuple[Callable[[int], tuple[Any, list[Any]]], int]] = {
    "smooth, {} runs": (functools.partial(on_table, wing_weight, [between(-1, 1)] * 10), 100),
    "jump, {} runs": (functools.partial(on_table, buckling, [between(0, 1)] * 3), 500),
    "network, {} runs": (on_network, 30),
    "TBCF, {} inputs": (on_function, 10),
}


def time_calls(fit: Callable[[int], tuple[Any, list[Any]]], size: int) -> dict[str, Any]:
    fitted = measure(fit, size)
    model, inputs = fitted.result
    X = np.column_stack([law.rvs(MANY, random_state=j) for j, law in enumerate(inputs)])
    y = model.predict(X[:10_000])
    rare = model.probability(above=np.quantile(y, 0.999))
    bounded = next(j for j, law in enumerate(inputs) if np.isfinite(law.support()).all())
    next_runs = getattr(model, "suggest", getattr(model, "ask", None))
    work = {
        "predict, 1 point": lambda: model.predict(X[:1]),
        f"predict, {MANY:,}": lambda: model.predict(X),
        "posterior, 10,000": lambda: model.posterior(X[:10_000]),
        "moments": model.moments,
        "sobol_indices": model.sobol_indices,
        "probability": lambda: model.probability(above=np.quantile(y, 0.999)),
        "quantile": lambda: model.quantile(0.999),
        "under, and moments": lambda: model.under(rows=X[:1000]).moments(),
        "calibrate": lambda: model.calibrate(y[:1], noise=0.1 * y.std()),
        "minimize": lambda: model.minimize([bounded], quantile=0.9),
    }
    if next_runs:
        work["10 next runs"] = lambda: next_runs(10)
        work["10 for a probability"] = lambda: next_runs(10, goal=rare)
    return {"fit": fitted} | {label: measure(call) for label, call in work.items()}


def calls() -> None:
    columns = {
        header.format(f"{size:,}"): time_calls(fit, size)
        for header, (fit, usual) in each(FITS.items())
        for size in each([usual, 10 * usual])
    }
    seconds = {
        header: {call: f"{cost.seconds:.2g}" for call, cost in costs.items()} for header, costs in columns.items()
    }
    labels = next(iter(columns.values()))
    rows: list[Row] = [
        {"call": call} | {header: seconds[header].get(call, "") for header in columns} for call in labels
    ]
    most = {header: f"{max(cost.megabytes for cost in costs.values()):.0f}" for header, costs in columns.items()}
    print_table("Seconds", [*rows, {"call": "most MB in a call"} | most])


if __name__ == "__main__":
    main(__doc__, calls)
