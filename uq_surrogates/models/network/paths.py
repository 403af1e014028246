"""The errors of the codes, carried through a network.

A derivative says nothing across a jump. So where the belief about a code is a mixture, each part of it goes downstream
on a *path* of its own, and along each path the errors are linearised as in nested_gp.py.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from nested_gp import Values
from uq_surrogates.core.model import Belief
from uq_surrogates.core.tables import TINY, Array, Indices
from uq_surrogates.models.network.curves import ranges
from uq_surrogates.models.network.emulated import Emulated
from uq_surrogates.models.network.nodes import Node

LEAST_WEIGHT = 1e-4  # of a path
MAX_PARTS = 3  # of one code's mixture

Beliefs = Callable[[Emulated, Array], Belief]


class Paths(NamedTuple):
    """Along each of p paths, a result is values[name] + effects[name] ξ, for Q independent standard normal errors ξ."""

    points: Indices  # (p,), in rising order
    weights: Array  # (p,), summing to 1 over a point's paths
    values: Values  # (p, m)
    effects: Values  # (p, m, Q)
    departures: Array  # (p, c): how far each costly code's part lies from its prediction, squared and relative


def by_point(points: Indices, values: Array) -> Array:
    """From the paths' values, (p, ...), to (k, n, ...), with zeros where a point has fewer than k paths."""
    slots = np.arange(len(points)) - np.searchsorted(points, points)
    table = np.zeros((slots.max(initial=0) + 1, points.max(initial=-1) + 1, *values.shape[1:]))
    table[slots, points] = values
    return table


def likely_parts(belief: Belief, weights: Array) -> tuple[Indices, Array, Array, Array]:
    """The parts worth a path, at points of these weights: each one's point, its chance, its means and its stds.

    Outputs that have weights of their own go together, each with its likeliest part, then with its second, and so on.
    """
    order = np.argsort(-belief.weights, axis=0, kind="stable")[:MAX_PARTS]
    each = np.take_along_axis(belief.weights, order, 0)
    chances = each.max(axis=2)
    order = np.where(2 * each >= chances[:, :, None], order, order[0])
    chances[1:] *= chances[1:] * weights > LEAST_WEIGHT
    chances /= chances.sum(axis=0)
    points, parts = np.nonzero(chances.T)
    means, stds = (np.take_along_axis(array, order, 0)[parts, points] for array in (belief.means, belief.stds))
    return points, chances[parts, points], means, stds


def follow(nodes: Mapping[str, Node], owners: Indices, values: Values, belief_of: Beliefs) -> Paths:
    """The paths through the nodes, from the inputs' values. `owners`, (Q,), numbers the costly code of each error."""
    n = len(next(iter(values.values())))
    points, weights, departures = np.arange(n), np.ones(n), np.empty((n, 0))
    effects = {name: np.zeros((n, 1, len(owners))) for name in values}
    for name, node in nodes.items():
        X = node.read(values)
        belief = belief_of(node, X) if isinstance(node, Emulated) else None
        values[name] = belief.mean if belief else node.mean(X)
        effects[name] = node.effects(X, values[name], effects)
        if belief and isinstance(node, Emulated):
            rows, chances, means, stds = likely_parts(belief, weights)
            points, weights = points[rows], weights[rows] * chances
            values, effects = ({name: array[rows] for name, array in each.items()} for each in (values, effects))
            effects[name][:, :, owners == departures.shape[1]] = stds[:, :, None] * node.emulator.mixing
            departure = np.sum(((means - values[name]) / ranges(node.results)) ** 2, axis=1)
            departures = np.column_stack([departures[rows], departure + TINY])
            values[name] = means
    return Paths(points, weights, values, effects, departures)
