"""Propagation and designs for NestedGP."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

import numpy as np
from numpy.typing import NDArray
from scipy import stats
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from uq_surrogates.kriging.emulator import Node
from uq_surrogates.kriging.process import N_CANDIDATES, Array, Posterior, embed

# GP approximation of the code network
#
# `nodes` and `wiring` map each code's name to its Node and to the names that it reads, upstream codes first.
# `values` maps names to arrays (n, m), in which a curve that another code reads is held as its scores.

Wiring = Mapping[str, tuple[str, ...]]


def features(values: Mapping[str, Array], names: Sequence[str]) -> Array:
    return np.hstack([values[name] for name in names])


def compose(nodes: Mapping[str, Node], wiring: Wiring, values: dict[str, Array]) -> Array:
    """The final output, with each code replaced by its mean."""
    for name, node in nodes.items():
        values[name] = node.predict(features(values, wiring[name]))[0]
    return values[name]


def monte_carlo(nodes: Mapping[str, Node], wiring: Wiring, values: dict[str, Array], draws: Array) -> Posterior:
    """The mean and standard deviation of Y_nest, from M standard normal draws per intermediate column.

    A prediction calls each code at one point only, so a realisation of a process is just a normal variable.
    The last code needs no draws: its variance adds to that of its mean.
    """
    *upstream, last = nodes
    M, n = len(draws), len(next(iter(values.values())))
    values, columns = {name: np.repeat(value, M, axis=0) for name, value in values.items()}, iter(draws.T)
    for name in upstream:
        mean, std, _ = nodes[name].predict(features(values, wiring[name]), with_std=True)
        values[name] = mean + std * np.tile(np.column_stack(list(islice(columns, mean.shape[1]))), (n, 1))
    mean, std, _ = nodes[last].predict(features(values, wiring[last]), with_std=True)
    mean, std = mean.reshape(n, M, mean.shape[1]), std.reshape(n, M, mean.shape[1])
    centre = mean.mean(axis=1)
    return Posterior(centre, np.hypot.reduce(np.hypot(mean - centre[:, None], std), axis=1) / np.sqrt(M))


def linearise(nodes: Mapping[str, Node], wiring: Wiring, values: dict[str, Array]) -> dict[str, Array]:
    """Y_nest^lin. Adds the means to `values`, and returns the effect of each code's errors on the output.

    An effect is (n, outputs, errors): one standard deviation of each independent error, times the output's
    derivative. A backward sweep sums derivatives over all paths, so errors that two branches share can cancel.
    """
    stds, jacobians = {}, {}
    for name, node in nodes.items():
        nested = any(source in nodes for source in wiring[name])
        values[name], stds[name], jacobians[name] = node.predict(features(values, wiring[name]), True, nested)
    last = name
    effects, derivatives = {last: stds[last][:, :, None]}, dict[str, Array]()
    for name in reversed(list(nodes)):
        if name != last:
            effects[name] = derivatives[name] * stds[name][:, None]
        if jacobians[name] is not None:
            through = jacobians[name] if name == last else derivatives[name] @ jacobians[name]
            edges = np.cumsum([values[source].shape[1] for source in wiring[name]])
            for source, part in zip(wiring[name], np.split(through, edges[:-1], axis=2), strict=True):
                derivatives[source] = derivatives.get(source, 0) + part
    return effects


# Space-filling designs and local enrichment


def minimax(design: Array, cloud: Array) -> float:
    """C^mM: the farthest that a point of the cloud lies from the design."""
    return float(KDTree(design).query(cloud)[0].max())


def space_filling(n: int, d: int, rng: np.random.Generator) -> Array:
    """A Latin hypercube in [0, 1]^d with a small minimax criterion.

    Each code sees only some of the inputs, so every input keeps n levels. Points move to the centres of
    their cells, as in k-means, and then back to the levels; the best design on the way is kept.
    """
    cloud = stats.qmc.Sobol(d, seed=rng).random_base2(max(10, int(np.log2(8 * n))))
    levels = (np.arange(n)[:, None] + rng.uniform(0.25, 0.75, (n, d))) / n  # uneven, or symmetric codes would repeat
    design, designs = cloud[:n], []
    for _ in range(12):
        designs.append(np.take_along_axis(levels, design.argsort(axis=0).argsort(axis=0), axis=0))
        cells = KDTree(designs[-1]).query(cloud)[1]
        design = designs[-1].copy()
        np.add.at(design, cells, cloud)
        design /= 1 + np.bincount(cells, minlength=n)[:, None]
    return min(designs, key=lambda design: minimax(design, cloud))


class Candidates:
    """The points at which one code could be run next, and how far each lies from the points already tried."""

    def __init__(self, points: Array, tried: Array) -> None:
        self.points, self.gaps = points, cdist(points, tried).min(axis=1)

    def new(self) -> NDArray[np.bool_]:
        """Which points differ from all those tried by more than rounding."""
        return self.gaps > 1e-9

    def add(self, i: int) -> None:
        self.gaps = np.minimum(self.gaps, np.linalg.norm(self.points - self.points[i], axis=1))


def clustering(candidates: Mapping[str, Candidates]) -> Iterator[dict[str, int]]:
    """For every code, the candidate farthest from its runs, again and again: k-centre clustering."""
    while picks := {name: int(c.gaps.argmax()) for name, c in candidates.items() if c.new().any()}:
        yield picks
        for name, i in picks.items():
            candidates[name].add(i)


# Global enrichment


class VarianceReduction:
    """How much of the integrated variance of Y_nest^lin one more run of a code would remove.

    A run at x takes the share cov(x', x)² / (var(x') var(x)) of an error's variance at x', whatever value it
    returns. So no code is called, and a batch is chosen by conditioning on one run after another.
    """

    def __init__(self, node: Node, x: Array, shares: Array, candidates: Candidates) -> None:
        """x is the cloud, candidates first; shares (n, processes) is what each point adds to the integral."""
        self.candidates, self.terms, c = candidates, [], len(candidates.points)
        for process, share in zip(node.processes, shares.T, strict=True):
            z = embed(x, process.theta)[0]
            k, _ = process.correlate(z)
            v, t = process.explain(k)
            covariance = process.kernel(cdist(z, z[:c], "sqeuclidean"))[0] - v @ v[:c].T + np.outer(t, t[:c])
            self.terms.append((covariance, share / process.spread(k)[:, 0] ** 2, process.nugget))
        self._score()

    def add(self, i: int) -> None:
        """Condition on a run at candidate i."""
        self.candidates.add(i)
        for covariance, _, nugget in self.terms:
            covariance -= np.outer(covariance[:, i], covariance[i] / (abs(covariance[i, i]) + nugget))
        self._score()

    def _score(self) -> None:
        gains = sum(weight @ cov**2 / (np.abs(cov.diagonal()) + nugget) for cov, weight, nugget in self.terms)
        self.gains = gains * self.candidates.new()


def chained_i_optimal(reductions: Mapping[str, VarianceReduction]) -> Iterator[dict[str, int]]:
    """The point at which running every code removes the most variance, again and again."""
    while (gains := np.sum([reduction.gains for reduction in reductions.values()], axis=0)).any():
        i = int(gains.argmax())
        yield {name: i for name, reduction in reductions.items() if reduction.candidates.new()[i]}
        for reduction in reductions.values():
            reduction.add(i)


def best_i_optimal(reductions: Mapping[str, VarianceReduction], costs: Mapping[str, float]) -> Iterator[dict[str, int]]:
    """The code and point that remove the most variance per unit of cost, again and again."""
    while any(reduction.gains.any() for reduction in reductions.values()):
        name = max(reductions, key=lambda name: reductions[name].gains.max() / costs[name])
        i = int(reductions[name].gains.argmax())
        yield {name: i}
        reductions[name].add(i)


def draw_cloud(d: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """Points in [0, 1]^d and their weights in an integral.

    Errors are largest at the edges, where few points fall. So half the points follow the arcsine law, which
    crowds the edges, and importance weights undo the bias.
    """
    u = stats.qmc.Sobol(d, seed=rng).random(2 * N_CANDIDATES)
    edgy = slice(N_CANDIDATES // 2, 3 * N_CANDIDATES // 2)  # half of the candidates, and half of the rest
    u[edgy] = np.sin(np.pi / 2 * u[edgy]) ** 2
    u = 1e-4 + (1 - 2e-4) * u  # stay out of the far tails of unbounded inputs
    return u, 1 / (1 + np.prod(1 / (np.pi * np.sqrt(u * (1 - u))), axis=1))
