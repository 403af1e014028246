"""What stands for a code in a network. It *reads* its arguments into points X, (n, f), and is a model of those."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Self

import numpy as np
from scipy.spatial.distance import cdist

from nested_gp import Code, Values
from uq_surrogates.core.model import Model
from uq_surrogates.core.runs import Shape
from uq_surrogates.core.tables import Array, Mask, by_chunks, finite_rows
from uq_surrogates.models.network.curves import Affine, ranges
from uq_surrogates.models.network.logbook import evaluate, split

STEP = 1.9599  # standard deviations by which a secant moves the arguments: the reach of a 95% interval


class Node(Model):
    name: str
    sources: Sequence[str]  # the names that the code reads,
    maps: Sequence[Affine | None]  # and what is applied to each first
    shape: Shape  # of one result, as the code returns it
    lift: Affine | None = None  # from the node's outputs to the code's result, if they are only a skeleton of it

    def fails(self, X: Array) -> Mask:
        """Where the code is expected to give no result."""
        raise NotImplementedError

    def read(self, values: Values, apply: Callable[[Affine, Array], Array] = Affine.__call__) -> Array:
        pairs = zip(self.maps, self.sources, strict=True)
        return np.hstack([apply(first, values[name]) if first else values[name] for first, name in pairs])

    def reading(self, lifts: Mapping[str, Affine]) -> Self:
        """The same node, reading skeletons in place of the curves that have these lifts."""
        node = copy.copy(self)
        pairs = zip(self.sources, self.maps, strict=True)
        node.maps = [lifts[name].then(last) if name in lifts else last for name, last in pairs]
        return node

    def effects(self, X: Array, mean: Array, upstream: Values) -> Array:
        """What one standard deviation of each of Q errors does to the outputs, (n, m, Q), from what it does upstream.

        It takes the steeper of two secants. A tangent would call max(y, 0) certain for any y below 0, and says nothing
        of a jump. Secants see both wherever the error can reach them, and give the tangent where there are none.
        """
        directions = self.read(upstream, Affine.linear)
        moved = directions.any(axis=(0, 2))
        if not moved.any():
            return np.zeros((*mean.shape, directions.shape[2]))
        # Errors that outnumber the arguments are turned into as many as those, and back afterwards.
        turn, fewer = np.linalg.qr(directions[:, moved].mT)
        steps = np.zeros((*fewer.shape[:2], X.shape[1]))
        steps[:, :, moved] = STEP * fewer
        ends = (X[:, None] + np.array([steps, -steps])).reshape(-1, X.shape[1])
        ahead, behind = by_chunks(self.mean, ends, self.m).reshape(2, len(X), -1, self.m) - mean[:, None]
        return (turn @ np.where(np.abs(ahead) > np.abs(behind), ahead, -behind)).mT / STEP


class Formula(Node):
    """A known formula, which has no error of its own. It is first called on `values`, which follow the laws.

    The answers reach so far into the tails that they meet a negative value of almost any normal input. So where the
    formula has no value, it takes that at the nearest of those first points.
    """

    def __init__(self, code: Code, shapes: Mapping[str, Shape], lifts: Mapping[str, Affine], values: Values) -> None:
        self.code = code
        self.name, _, self.sources, _ = code
        self.shapes = [shapes[name] for name in code.inputs]
        self.maps = [lifts.get(name) for name in code.inputs]
        X = self.read(values)
        results = evaluate(code, split(X, self.shapes), shapes.get(code.name))
        self.shape = results.shape[1:]
        self.m = results[0].size
        self.usual = X[finite_rows(results)]
        if len(self.usual) == 0:
            raise ValueError(f"a known formula gives {code.name!r} no value anywhere under the inputs' laws: mend it")

    def _evaluate(self, X: Array) -> Array:
        return evaluate(self.code, split(X, self.shapes), self.shape).reshape(len(X), self.m)

    def fails(self, X: Array) -> Mask:
        return ~finite_rows(self._evaluate(X))

    def mean(self, X: Array) -> Array:
        values = self._evaluate(X)
        lacking = ~finite_rows(values)
        if lacking.any():
            units = ranges(self.usual)
            values[lacking] = self._evaluate(self.usual[cdist(X[lacking] / units, self.usual / units).argmin(axis=1)])
        return values
