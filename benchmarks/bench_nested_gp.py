"""nested_gp beside dgpsi's linked GP and scikit-learn's GP: python benchmarks/bench_nested_gp.py [section ...]

The sections are one_shot, sequential, speed and calls. Errors are RMSE over the output's standard deviation.
The networks are made up for this benchmark.
"""

import copy
import itertools
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import dgpsi
import numpy as np
from measure import import_seconds, measure, print_table
from scipy import stats
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler

from nested_gp import GP, Array, Code, NestedGP

SEEDS = range(3)
DEPTHS = np.linspace(0, 1, 120)


class Network(NamedTuple):
    inputs: dict[str, Any]
    codes: list[Code]  # upstream first

    def design(self, n: int, seed: int) -> Array:
        u = stats.qmc.LatinHypercube(len(self.inputs), seed=seed).random(n)
        return np.column_stack([law.ppf(column) for law, column in zip(self.inputs.values(), u.T, strict=True)])

    def run(self, X: Array) -> dict[str, Array]:
        values = dict(zip(self.inputs, X.T, strict=True))
        for code in self.codes:
            values[code.name] = call(code, [values[name] for name in code.inputs])
        return values

    def score(self, posterior: Callable[[Array], Any]) -> tuple[float, float]:
        """The error, and the coverage of the 95% intervals, on 500 fresh points."""
        X = self.design(500, 999)
        y, (mean, std) = self.run(X)[self.codes[-1].name], posterior(X)
        return np.sqrt(np.mean((mean - y) ** 2)) / y.std(), np.mean(np.abs(mean - y) <= 1.96 * std)


def call(code: Code, arguments: list[Array]) -> Array:
    assert code.function is not None
    return np.asarray(code.function(*arguments))


def between(low: float, high: float) -> Any:
    return stats.uniform(low, high - low)


def polar(angle: Array, aspect: Array) -> Array:
    lift = 2 * np.pi * np.sin(angle) / (1 + 2 / aspect) / (1 + (angle / 0.3) ** 6)
    return np.column_stack([lift, 0.02 + lift**2 / (2.5 * aspect)])


def temperature(diffusivity: Array, flux: Array) -> Array:
    reach = 2 * np.sqrt(diffusivity)[:, None]
    return flux[:, None] * np.exp(-DEPTHS / reach) * np.cos(DEPTHS / reach)


NETWORKS = {
    "waves": Network(  # two branches share a code
        {"a": between(-1, 1), "b": between(0, 2)},
        [
            Code("phase", lambda a, b: a * np.exp(-0.5 * b) + 0.4 * np.cos(2 * b), ("a", "b"), 2),
            Code("crest", lambda phase: np.cos(4 * phase + 1), ("phase",)),
            Code("swell", lambda phase: np.arctan(2 * phase), ("phase",)),
            Code("height", lambda crest, swell: np.sin(crest + 2 * swell) + crest**2, ("crest", "swell")),
        ],
    ),
    "glider": Network(  # a vector in the middle
        {"angle": between(0.05, 0.3), "aspect": between(6, 20), "height": between(0, 8e3), "mass": stats.norm(400, 30)},
        [
            Code("polar", polar, ("angle", "aspect"), 5),
            Code("density", lambda height: 1.225 * (1 - 2.26e-5 * height) ** 4.26, ("height",)),
            Code(
                "sink", lambda c, rho, m: c[:, 1] * np.sqrt(1.6 * m / rho / c[:, 0] ** 3), ("polar", "density", "mass")
            ),
        ],
    ),
    "slab": Network(  # a curve in the middle
        {"diffusivity": between(0.002, 0.03), "flux": between(1, 3), "softening": between(0.1, 0.6)},
        [
            Code("profile", temperature, ("diffusivity", "flux"), 4),
            Code("bow", lambda T, s: np.mean(T * np.exp(-s[:, None] * T) * (1 - DEPTHS), 1), ("profile", "softening")),
        ],
    ),
    "valve": Network(  # a kink
        {"supply": between(1, 5), "opening": between(0.2, 1), "load": between(0.5, 2)},
        [
            Code("flow", lambda p, x: x * np.sqrt(np.minimum(p, 3.5)), ("supply", "opening")),
            Code("torque", lambda q, load: q**2 * load / (1 + q * load), ("flow", "load"), 3),
            Code("wear", lambda torque: torque + 0.2 * np.sin(5 * torque), ("torque",)),
        ],
    ),
}


# The peers


class LinkedGP:
    """dgpsi's linked GP of a network. Each quantity is standardised, and a curve is reduced to six PCA scores."""

    def __init__(self, network: Network, X: Array, setting: tuple[str, float, str]) -> None:
        self.network, self.setting, values = network, setting, network.run(X)
        self.scaling = {}
        for name, value in values.items():
            value = value.reshape(len(X), -1)
            axes = np.linalg.svd(value - value.mean(0))[2][:6].T if value.shape[1] > 6 else np.eye(value.shape[1])
            self.scaling[name] = value.mean(0), axes, (value @ axes).std(0)
        self.runs = {code.name: [values[name] for name in (*code.inputs, code.name)] for code in network.codes}
        self.first = [code for code in network.codes if set(code.inputs) <= set(network.inputs)]
        self.later = [code for code in network.codes if code not in self.first]
        self.gps = {code.name: self.train(code) for code in network.codes}

    def encode(self, name: str, value: Array) -> Array:
        centre, axes, size = self.scaling[name]
        return (value.reshape(len(value), -1) - centre) @ axes / size

    def decode(self, name: str, scores: Array) -> Array:
        centre, axes, size = self.scaling[name]
        value = centre + scores * size @ axes.T
        return value[:, 0] if len(centre) == 1 else value

    def features(self, code: Code, arguments: list[Array]) -> Array:
        return np.hstack([self.encode(*pair) for pair in zip(code.inputs, arguments, strict=True)])

    def train(self, code: Code) -> list[Any]:
        (*arguments, values), (name, nugget, prior) = self.runs[code.name], self.setting
        x, gps = self.features(code, arguments), []
        external = np.concatenate([np.full(len(self.scaling[s][2]), s in self.network.inputs) for s in code.inputs])
        wires = {"input_dim": np.flatnonzero(~external), "connect": np.flatnonzero(external)}
        for y in self.encode(code.name, values).T:
            options = wires if code in self.later and external.any() else {}
            kernel = dgpsi.kernel(np.ones(x.shape[1]), 1.0, nugget, name, prior, scale_est=True, **options)
            gps.append(dgpsi.gp(x, y[:, None], kernel))
            gps[-1].train()
        return gps

    def link(self) -> Any:
        """The first layer holds the codes that read only inputs; each other code has a layer to itself."""
        layers, columns = [self.first, *([code] for code in self.later)], list(self.network.inputs)
        owners = [[code.name for code in layer for _ in self.gps[code.name]] for layer in layers]

        def wires(code: Code, depth: int) -> Any:
            if depth == 0:
                return np.array([columns.index(name) for name in code.inputs])
            found = [np.flatnonzero(np.isin(names, code.inputs)) for names in owners[:depth]]
            return [indices if len(indices) else None for indices in found]

        return dgpsi.lgp(
            [
                [dgpsi.container(gp.export(), wires(code, depth)) for code in layer for gp in self.gps[code.name]]
                for depth, layer in enumerate(layers)
            ]
        )

    def posterior(self, X: Array, linked: Any = None) -> tuple[Array, Array]:
        x = {name: self.encode(name, column) for name, column in zip(self.network.inputs, X.T, strict=True)}
        external = [[x[name] for name in code.inputs if name in x] for code in self.later]
        layers = [
            [np.hstack(own) if own else None] * len(self.gps[code.name])
            for code, own in zip(self.later, external, strict=True)
        ]
        (mean,), (variance,) = (linked or self.link()).predict([np.hstack(list(x.values())), *layers])
        output = self.network.codes[-1].name
        return self.decode(output, mean), np.sqrt(np.abs(variance[:, 0])) * self.scaling[output][2]

    def enrich(self, steps: int, method: str) -> "LinkedGP":
        """dgpsi's own criterion adds a run to each code, among candidates that the codes upstream reach."""
        for step in range(steps):
            values = dict(zip(self.network.inputs, self.network.design(300, 100 + step).T, strict=True))
            for code in self.network.codes:
                x, gps = self.features(code, [values[name] for name in code.inputs]), self.gps[code.name]
                values[code.name] = self.decode(code.name, np.hstack([gp.predict(x)[0] for gp in gps]))
                best = np.argmax(sum(gp.metric(x, method, score_only=True) for gp in gps))
                new = [values[name][[best]] for name in code.inputs]
                pairs = zip(self.runs[code.name], [*new, call(code, new)], strict=True)
                self.runs[code.name] = [np.concatenate(pair) for pair in pairs]
                self.gps[code.name] = self.train(code)
        return self


DEFAULT = "sexp", 1e-6, "ga"
SETTINGS = list(itertools.product(["sexp", "matern2.5"], [1e-6, 1e-8, 1e-10], ["ga", "ref"]))


def scikit_learn(X: Array, y: Array) -> Callable[[Array], Any]:
    kernel = kernels.ConstantKernel() * kernels.Matern(np.full(X.shape[1], 0.3), (0.01, 1e4), nu=2.5)
    gp = GaussianProcessRegressor(kernel, alpha=1e-10, normalize_y=True, n_restarts_optimizer=2, random_state=0)
    model = make_pipeline(MinMaxScaler(), gp)
    return partial(model.fit(X, y).predict, return_std=True)


# The comparisons


def trial(network: Network, n: int, build: Callable[[Array], Callable[[Array], Any]]) -> tuple[float, float, float]:
    """The median error, mean coverage and median seconds to build, over the designs."""
    rows = []
    for seed in SEEDS:
        try:
            cost = measure(partial(build, network.design(n, seed)))
        except np.linalg.LinAlgError:  # dgpsi, with a small nugget
            return np.inf, 0, 0
        rows.append((*network.score(cost.result), cost.seconds))
    error, coverage, seconds = np.transpose(rows)
    return float(np.median(np.nan_to_num(error, nan=np.inf))), coverage.mean(), float(np.median(seconds))


def cell(result: tuple[float, float, float]) -> str:
    return "{:.1e}, {:.0%}, {:.2f} s".format(*result)


def linked(network: Network, setting: Any, steps: int, method: str, X: Array) -> Callable[[Array], Any]:
    return LinkedGP(network, X, setting).enrich(steps, method).posterior


def nested(network: Network, steps: int, strategy: str, X: Array) -> Callable[[Array], Any]:
    return NestedGP(*network).fit(X).enrich(steps * sum(code.cost for code in network.codes), strategy).posterior


@cache
def tune(name: str, n: int) -> dict[Any, tuple[float, float, float]]:
    """dgpsi's results by setting, the least test error first."""
    network = NETWORKS[name]
    results = {setting: trial(network, n, partial(linked, network, setting, 0, "")) for setting in SETTINGS}
    return dict(sorted(results.items(), key=lambda item: item[1]))


def one_shot() -> None:
    def row(name: str, n: int) -> list[Any]:
        network = NETWORKS[name]
        peer, output = tune(name, n), network.codes[-1].name
        results = [
            trial(network, n, partial(nested, network, 0, "best")),
            min(peer.values()),
            peer[DEFAULT],
            trial(network, n, lambda X: GP().fit(X, network.run(X)[output]).posterior),
            trial(network, n, lambda X: scikit_learn(X, network.run(X)[output])),
        ]
        return [name, n, *map(cell, results)]

    header = ["network", "runs", "NestedGP", "dgpsi, tuned", "dgpsi, default", "GP", "scikit-learn"]
    print_table("One design: error, coverage, fit time", header, (row(name, n) for name in NETWORKS for n in (20, 60)))


def sequential() -> None:
    def row(name: str) -> list[Any]:
        network = NETWORKS[name]
        settings = [DEFAULT, next(iter(tune(name, 20)))]
        ours = [trial(network, 12, partial(nested, network, 18, s)) for s in ("best", "chained", "clustering")]
        theirs = [
            min(trial(network, 12, partial(linked, network, s, 18, m)) for s in settings) for m in ("ALM", "MICE")
        ]
        return [name, *map(cell, ours + theirs)]

    header = ["network", "best", "chained", "clustering", "dgpsi, ALM", "dgpsi, MICE"]
    print_table("From 12 runs to the cost of 30: error, coverage, time", header, map(row, NETWORKS))


def usage(work: Callable[[], Any], repeats: int = 1) -> str:
    _, seconds, megabytes = measure(work, repeats)
    return f"{seconds:.2g} s, {megabytes:.0f} MB" if seconds < 10 else f"{seconds:.0f} s, {megabytes:.0f} MB"


def speed() -> None:
    def row(name: str, n: int) -> list[Any]:
        network = NETWORKS[name]
        X, points = network.design(n, 0), network.design(2000, 1)
        ours, theirs = NestedGP(*network).fit(X), LinkedGP(network, X, DEFAULT)
        fits = usage(lambda: NestedGP(*network).fit(X)), usage(lambda: LinkedGP(network, X, DEFAULT))
        mine = partial(ours.posterior, points)
        peer = partial(theirs.posterior, points, theirs.link())
        times = measure(mine, 3).seconds, measure(peer, 3 if n < 100 else 1).seconds
        return [name, n, *fits, *(f"{1e3 * seconds:.0f} ms" for seconds in times), times[1] / times[0]]

    header = ["network", "runs", "fit", "dgpsi's fit", "posterior", "dgpsi's posterior", "times faster"]
    print_table("Fit, and error bars at 2,000 points", header, (row(name, n) for name in NETWORKS for n in (30, 300)))


def calls() -> None:
    network = NETWORKS["glider"]
    many = network.design(1_000_000, 1)

    def column(n: int) -> Iterator[tuple[str, str]]:
        X = network.design(n, 0)
        model, y = NestedGP(*network).fit(X), network.run(X)["sink"]
        arguments, blind = model.ask(1, "chained")["sink"], GP().fit(X, y)
        run = {"sink": (arguments, call(network.codes[-1], list(arguments)))}
        yield "sample(n)", usage(lambda: model.sample(n))
        yield "fit", usage(lambda: NestedGP(*network).fit(X))
        yield "predict, 1 point", usage(lambda: model.predict(many[:1]), 20)
        yield "posterior, 1 point", usage(lambda: model.posterior(many[:1]), 20)
        yield "predict, 1,000,000 points", usage(lambda: model.predict(many))
        yield "posterior, 1,000,000 points", usage(lambda: model.posterior(many))
        yield "Monte Carlo posterior, 1,000 points", usage(lambda: model.posterior(many[:1000], "monte_carlo"))
        yield "ask(n / 3)", usage(lambda: model.ask(n // 3))
        yield "tell, 1 run", usage(lambda: copy.deepcopy(model).tell(run))
        yield "enrich, to twice the cost", usage(lambda: copy.deepcopy(model).enrich(model.cost_))
        yield "GP.fit", usage(lambda: GP().fit(X, y))
        yield "GP.posterior, 1,000,000 points", usage(lambda: blind.posterior(many))

    rows = ([label, usual, large] for (label, usual), (_, large) in zip(column(30), column(300), strict=True))
    imports = ([f"import {module}", f"{import_seconds(module):.2f} s", ""] for module in ("nested_gp", "dgpsi"))
    print_table("Every call, on the glider", ["call", "n = 30", "n = 300"], itertools.chain(rows, imports))


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # the peers' optimisers complain freely
    for kernel_name in "sexp", "matern2.5":  # so that no timing includes dgpsi's compilation
        for example in NETWORKS.values():
            linked(example, (kernel_name, 1e-6, "ga"), 1, "MICE", example.design(12, 0))(example.design(2, 1))
    for section in one_shot, sequential, speed, calls:
        if section.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            section()
