"""dgpsi's linked GP, wired to one of the benchmark's networks."""

from typing import Any, NamedTuple, Self

import dgpsi
import numpy as np
from problems import Array, Network, call

from nested_gp import Code

N_SCORES = 6  # the principal components that stand for a curve
N_CANDIDATES = 300  # for each next run


class Setting(NamedTuple):
    """The defaults are dgpsi's."""

    kernel: str = "sexp"
    nugget: float = 1e-6
    prior: str = "ga"


class Scaling:
    """The map from a quantity to standardised columns: itself, or its principal scores if it is a curve."""

    def __init__(self, values: Array) -> None:
        values = np.c_[values]
        self.centre = values.mean(axis=0)
        self.axes = np.eye(values.shape[1])
        if values.shape[1] > N_SCORES:
            self.axes = np.linalg.svd(values - self.centre).Vh[:N_SCORES].T
        self.size = (values @ self.axes).std(axis=0)

    def encode(self, values: Array) -> Array:
        return (np.c_[values] - self.centre) @ self.axes / self.size

    def decode(self, scores: Array) -> Array:
        values = self.centre + (scores * self.size) @ self.axes.T
        return values[:, 0] if len(self.centre) == 1 else values


class LinkedGP:
    """One GP for each column of each code. The first layer holds the codes that read only inputs; the others follow."""

    def __init__(self, network: Network, X: Array, setting: Setting) -> None:
        self.network = network
        self.setting = setting
        values = network.run(X)
        self.scaling = {name: Scaling(value) for name, value in values.items()}
        self.first = [code for code in network.codes if set(code.inputs) <= set(network.inputs)]
        self.later = [code for code in network.codes if code not in self.first]
        self.x = {code.name: self.features(code, values) for code in network.codes}
        self.y = {code.name: self.scaling[code.name].encode(values[code.name]) for code in network.codes}
        self.gps = {code.name: self.train(code) for code in network.codes}
        self.linked = self.link()

    def features(self, code: Code, values: dict[str, Array]) -> Array:
        return np.hstack([self.scaling[name].encode(values[name]) for name in code.inputs])

    def train(self, code: Code) -> list[Any]:
        widths = [len(self.scaling[name].size) for name in code.inputs]
        external = np.repeat([name in self.network.inputs for name in code.inputs], widths)
        wires = {}
        if code in self.later and external.any():
            wires = {"input_dim": np.flatnonzero(~external), "connect": np.flatnonzero(external)}
        name, nugget, prior = self.setting
        gps = []
        for y in self.y[code.name].T:
            kernel = dgpsi.kernel(np.ones(len(external)), 1.0, nugget, name, prior, scale_est=True, **wires)
            gps.append(dgpsi.gp(self.x[code.name], y[:, None], kernel))
            gps[-1].train()
        return gps

    def link(self) -> Any:
        layers = []
        owners: list[list[str]] = []  # for each layer so far, the code behind each of its GPs
        for codes in [self.first, *([code] for code in self.later)]:
            layer = []
            for code in codes:
                if owners:
                    found = [np.flatnonzero(np.isin(names, code.inputs)) for names in owners]
                    wires: Any = [indices if len(indices) else None for indices in found]
                else:
                    wires = np.array([list(self.network.inputs).index(name) for name in code.inputs])
                layer += [dgpsi.container(gp.export(), wires) for gp in self.gps[code.name]]
            layers.append(layer)
            owners.append([code.name for code in codes for _ in self.gps[code.name]])
        return dgpsi.lgp(layers)

    def posterior(self, X: Array) -> tuple[Array, Array]:
        x = {name: self.scaling[name].encode(column) for name, column in zip(self.network.inputs, X.T, strict=True)}
        external: list[Any] = [np.hstack(list(x.values()))]
        for code in self.later:
            own = [x[name] for name in code.inputs if name in x]
            external.append([np.hstack(own) if own else None] * len(self.gps[code.name]))
        (mean,), (variance,) = self.linked.predict(external)
        output = self.scaling[self.network.codes[-1].name]
        return output.decode(mean), np.sqrt(np.abs(variance[:, 0])) * output.size

    def enrich(self, steps: int, method: str) -> Self:
        """At each step dgpsi's own criterion adds a run to each code, among points that the codes upstream reach."""
        for step in range(steps):
            values = dict(zip(self.network.inputs, self.network.design(N_CANDIDATES, 100 + step).T, strict=True))
            for code in self.network.codes:
                x = self.features(code, values)
                gps = self.gps[code.name]
                scaling = self.scaling[code.name]
                values[code.name] = scaling.decode(np.hstack([gp.predict(x)[0] for gp in gps]))
                best = np.argmax(sum(gp.metric(x, method, score_only=True) for gp in gps))
                result = call(code, [values[name][[best]] for name in code.inputs])
                self.x[code.name] = np.vstack([self.x[code.name], x[best]])
                self.y[code.name] = np.vstack([self.y[code.name], scaling.encode(result)])
                self.gps[code.name] = self.train(code)
        self.linked = self.link()
        return self
