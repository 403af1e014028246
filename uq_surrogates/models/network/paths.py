"""The errors of the codes, carried through a network.

A derivative says nothing across a jump. So where the belief about a code is a mixture, each part of it goes downstream
on a *path* of its own, and along each path the errors are linearised as in nested_gp.py.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from nested_gp import Values
from uq_surrogates.core.model import Belief
from uq_surrogates.core.tables import TINY, Array, Indices
from uq_surrogates.models.network.curves import ranges
from uq_surrogates.models.network.nodes import Emulated, Node

LEAST_WEIGHT = 1e-4  # of a path
MAX_PARTS = 3  # of one code's mixture


class Paths(NamedTuple):
    """Along each of p paths, a result is values[name] + effects[name] ξ, for Q independent standard normal errors ξ.

    The paths of a point stand together.
    """

    points: Indices  # (p,)
    weights: Array  # (p,), summing to 1 over a point's paths
    values: Values  # (p, m)
    effects: Values  # (p, m, Q)
    departures: Values  # (p,): how far a costly code's part lies from its prediction, squared and relative

    def forked(self, rows: Indices, chances: Array) -> "Paths":
        arrays = ({name: array[rows] for name, array in each.items()} for each in self[2:])
        return Paths(self.points[rows], self.weights[rows] * chances, *arrays)


def by_point(points: Indices, values: Array) -> Array:
    """From the paths' values, (p, ...), to (k, n, ...), with zeros where a point has fewer than k paths."""
    slots = np.arange(len(points)) - np.searchsorted(points, points)
    table = np.zeros((slots.max(initial=0) + 1, points.max(initial=-1) + 1, *values.shape[1:]))
    table[slots, points] = values
    return table


def own_errors(nodes: Mapping[str, Emulated]) -> dict[str, slice]:
    """Where the errors of each costly code lie in ξ."""
    edges = np.cumsum([0] + [node.emulator.mixing.shape[1] for node in nodes.values()]).tolist()
    return dict(zip(nodes, map(slice, edges, edges[1:]), strict=True))


def likely_parts(belief: Belief, weights: Array) -> tuple[Indices, Array, Array, Array]:
    """The parts worth a path, at points of these weights: each one's point, its chance, its means and its stds.

    Outputs that have weights of their own go together, each with its likeliest part, then with its second, and so on.
    """
    each = np.broadcast_to(belief.weights, belief.means.shape)
    order = np.argsort(-each, axis=0, kind="stable")[:MAX_PARTS]
    each = np.take_along_axis(each, order, 0)
    chances = each.max(axis=2)
    order = np.where(2 * each >= chances[:, :, None], order, order[0])
    chances[0] = each[0].min(axis=1) + TINY
    chances[1:] *= chances[1:] * weights > LEAST_WEIGHT
    chances /= chances.sum(axis=0)
    points, parts = np.nonzero(chances.T)
    means, stds = (np.take_along_axis(array, order, 0)[parts, points] for array in (belief.means, belief.stds))
    return points, chances[parts, points], means, stds


def follow(nodes: Mapping[str, Node], own: Mapping[str, slice], inputs: Values) -> Paths:
    """The paths from n points through the nodes, which are listed upstream first."""
    n = len(next(iter(inputs.values())))
    Q = max((errors.stop for errors in own.values()), default=0)
    paths = Paths(np.arange(n), np.ones(n), dict(inputs), {name: np.zeros((n, 1, Q)) for name in inputs}, {})
    for name, node in nodes.items():
        X = node.read(paths.values)
        paths.effects[name] = node.effects(X, paths.effects)
        if not isinstance(node, Emulated):
            paths.values[name] = node.mean(X)
            continue
        belief = node.belief(X)
        rows, chances, means, stds = likely_parts(belief, paths.weights)
        if len(rows) > len(X):
            paths = paths.forked(rows, chances)
        paths.values[name] = means
        paths.effects[name][:, :, own[name]] = stds[:, :, None] * node.emulator.mixing
        departures = (means - belief.mean[rows]) / ranges(node.emulator.table.Y)
        paths.departures[name] = np.sum(departures**2, axis=1) + TINY
    return paths
