"""What an answer needs to get sharper: weighted points, and what the error at each costs."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from uq_surrogates.core.inputs import Inputs, quasi_uniform
from uq_surrogates.core.model import Belief
from uq_surrogates.core.surface import Surface
from uq_surrogates.core.tables import Array, Indices, varies

EXPLORE = 0.2  # the share of the runs that fill the widest gaps, in case the model is wrong about where it is wrong
TAIL = 1e-4  # the probability that is left out at each end of an input, as its far tail may be unphysical
SPREAD_POINTS = 256  # on which each output's standard deviation is found


class Goal(NamedTuple):
    """Runs are to lower the sum, over the points X and the outputs, of weight times cost.

    `cost(rows, belief)` is what the present error costs at some rows of X, (rows, m), given the belief there. A run is
    taken to remove the same share of that cost as of the error's variance. Runs are made at points of X. Those that
    explore are picked among the first few hundred, so X is in random order, or begins with points of no weight.
    """

    X: Array  # (n, d)
    weights: Array  # (n,)
    cost: Callable[[Indices, Belief], Array]
    explore: float = EXPLORE
    reach: float = 4.0  # a run tells nothing of points this many times as far from it as from any other run


class Question(NamedTuple):
    """What a result answers. It holds no fit, so it gives a goal after a refit too."""

    aim: Callable[[Surface, np.random.Generator], Goal]  # it must pickle
    inputs: Inputs
    code: Any

    @classmethod
    def about(cls, surface: Surface, aim: Callable[[Surface, np.random.Generator], Goal]) -> "Question":
        return cls(aim, surface.inputs, surface.code)

    def goal(self, surface: Surface, rng: np.random.Generator) -> Goal:
        """From the latest fit. Its points are moved into the ranges of the estimator's own inputs, if it has any."""
        goal = self.aim(replace(surface, inputs=self.inputs), rng)
        return goal if surface.inputs.assumed else goal._replace(X=surface.inputs.nearest(goal.X))


def accuracy_goal(surface: Surface, rng: np.random.Generator) -> Goal:
    """The squared error under the laws, over each output's variance.

    Errors are largest at the edges, where few points fall. So half the points follow the arcsine law, which crowds
    the edges, and importance weights undo the bias.
    """
    U = quasi_uniform(surface.model.n_points * (4 if surface.model.has_borders else 1), surface.d, rng)
    predicted = surface.mean(surface.inputs.ppf(U[:SPREAD_POINTS]))
    units = np.where(varies(predicted), predicted.std(axis=0), np.inf)
    U[len(U) // 2 :] = np.sin(np.pi / 2 * U[len(U) // 2 :]) ** 2
    U = TAIL + (1 - 2 * TAIL) * U
    arcsine = np.prod(1 / (np.pi * np.sqrt(U * (1 - U))), axis=1)
    return Goal(surface.inputs.ppf(U), 1 / (1 + arcsine), lambda rows, belief: (belief.rms() / units) ** 2)
