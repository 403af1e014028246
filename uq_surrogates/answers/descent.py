"""The least of a cost under constraints, on the unit cube, where many points cost little more than one."""

import contextlib
import functools
from collections.abc import Callable

import numpy as np
from scipy import optimize
from scipy.spatial.distance import cdist

from uq_surrogates.core.inputs import Inputs
from uq_surrogates.core.tables import Array

Measure = Callable[[Array], Array]  # from points (n, k) to a cost and then slacks, negative if violated; all of size 1

PENALTY = 100.0  # the cost of a unit of violation
TOLERANCE = 1e-5  # of the cost
EVALUATIONS = 8  # for each variable, after which SLSQP is taken to be lost in kinks
N_STARTS = 4
N_RANKED = 512  # the best points, among which starts are looked for
RADII = 0.5 ** np.arange(1, 10)  # of the moves that need no gradient


def merits(values: Array) -> Array:
    return values[:, 0] - PENALTY * values[:, 1:].min(axis=1, initial=0)


class Descent:
    """Keeps every point that it tries. The cube stands for the probabilities of `inputs`, which may be discrete."""

    def __init__(self, measure: Measure, inputs: Inputs, step: float) -> None:
        self.step = step  # of a finite difference
        self.measure = measure
        self.inputs = inputs
        self.free = np.array([not law.discrete for law in inputs.laws])
        self.tried = np.empty((0, len(self.free)))
        self.merits = np.empty(0)

    @property
    def best(self) -> Array:
        return self.tried[self.merits.argmin()]

    def visit(self, U: Array) -> Array:
        values = self.measure(U)
        self.tried = np.vstack([self.tried, U])
        self.merits = np.r_[self.merits, merits(values)]
        return values

    def slide(self, start: Array) -> None:
        """SLSQP in the continuous inputs. One more variable, the violation, keeps the constraints compatible."""
        axes = np.eye(len(start))[self.free]

        def point(v: tuple[float, ...]) -> Array:
            return np.clip(start * ~self.free + v[:-1] @ axes, 0, 1)

        @functools.cache
        def values(*v: float) -> Array:
            if values.cache_info().currsize > EVALUATIONS * len(v):
                raise StopIteration
            return self.visit(point(v)[None])[0]

        @functools.cache
        def slopes(*v: float) -> Array:
            steps = np.where(np.array(v[:-1]) > 0.5, -self.step, self.step)[:, None]
            return ((self.measure(point(v) + steps * axes) - values(*v)) / steps).T

        first = [*start[self.free], 0]
        first[-1] = -PENALTY * values(*first)[1:].min(initial=0)
        if not len(axes):
            return
        with contextlib.suppress(StopIteration):
            optimize.minimize(
                lambda v: values(*v)[0] + v[-1],
                first,
                method="SLSQP",
                jac=lambda v: np.r_[slopes(*v)[0], 1],
                bounds=[(0, 1)] * len(axes) + [(0, None)],
                constraints={
                    "type": "ineq",
                    "fun": lambda v: values(*v)[1:] + v[-1] / PENALTY,
                    "jac": lambda v: np.insert(slopes(*v)[1:], len(axes), 1 / PENALTY, axis=1),
                },
                options={"ftol": TOLERANCE},
            )

    def refine(self) -> None:
        """Compass search in the discrete inputs, if there are any. The continuous ones slide after each move."""
        axes = np.eye(len(self.free))[~self.free]
        seen = set()
        for radius in RADII:
            centre = None
            while centre is None or (centre != self.best).any():
                centre = self.best
                for move in np.vstack([0 * centre, radius * axes, -radius * axes]):
                    start = np.clip(centre + move, 0, 1)
                    levels = self.inputs.ppf(start[None])[0, ~self.free].tobytes()
                    if levels not in seen:
                        seen.add(levels)
                        self.slide(start)

    def search(self, U: Array, values: Array, n: int, rng: np.random.Generator) -> None:
        """From the best few of the points U that are better than all their neighbours, as some rough values tell.

        n random moves of each size follow, which a jump does not mislead.
        """
        U = U[np.argsort(merits(values), kind="stable")[:N_RANKED]]
        neighbours = np.argsort(cdist(U, U), axis=1)[:, : 2 * U.shape[1] + 4]
        for start in U[neighbours.min(axis=1) == np.arange(len(U))][:N_STARTS]:
            self.slide(start)
        for radius in RADII:
            self.visit(np.clip(self.best + radius * rng.uniform(-1, 1, (n, len(self.free))), 0, 1))
        self.refine()
