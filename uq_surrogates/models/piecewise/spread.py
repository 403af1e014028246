"""How far the truth may lie from a model's mean, beyond what the model itself admits.

A regression's own variance assumes that its terms are the right ones and that its misfit is alike everywhere. Four
things that it cannot see are added here: a misfit that gathers in one place, whatever lies far from all the runs, the
last terms that a grid can fix, which also hold all that it cannot, and a front that is still rising where the runs end.
"""

import numpy as np
from scipy.spatial import KDTree

from meacd import Array
from uq_surrogates.models.piecewise.expansion import dot, most_degrees
from uq_surrogates.models.piecewise.fronts import Front, Model

MISFIT_RUNS = 4  # the nearest, whose left-out errors stand for the misfit at a point
SLOPPY = 1  # neighbours may be found within 1 + SLOPPY times the true distance: much faster in many inputs
DISTANT = 1.5  # times the widest gap from a run to the next: no new point like the runs lies further from them
MAX_VARIANCE = 4  # of f, whose own is 1: beyond this a model only says that it does not know
STILL_TO_COME = 2  # times what a front has already risen past the runs' values: the most that it may yet rise
SWINGS = 5  # the degree from which a polynomial through all of a grid's levels may swing between them
NOISE_SCATTER = 2  # times its variance, which noise alone gives a few runs by chance


class Spread:
    """Made from the runs x (N, d), f (N, m) and their left-out errors (N,). Variances are summed over the outputs."""

    def __init__(self, x: Array, f: Array, errors: Array) -> None:
        self.bounds = (f.min(0), f.max(0))
        self.tree = KDTree(x)
        self.last_degrees = np.maximum(most_degrees(x) - 1, SWINGS)  # two, since a symmetry may silence one
        self.errors = np.minimum(errors, MAX_VARIANCE)
        self.reach = DISTANT * self.tree.query(x, [2], eps=SLOPPY)[0].max()

    def near(self, x: Array) -> tuple[Array, Array]:
        """The misfit at the runs around each point, and the variance that its distance from them adds."""
        distance, nearest = self.tree.query(x, range(1, min(MISFIT_RUNS, self.tree.n) + 1), eps=SLOPPY)
        beyond = np.maximum(distance[:, 0] - self.reach, 0)
        return self.errors[nearest].mean(1), beyond**2  # as if f could drift by one standard deviation per box

    def belief(self, model: Model, x: Array, misfit: Array, distant: Array) -> tuple[Array, Array]:
        """A model's prediction (n, m), and the variance (n,) of its error, given what `near` says of the points."""
        prediction = model(x)
        mean, variance = model.posterior(x)
        variance += ((mean - prediction) ** 2).sum(1)  # beyond the runs a prediction is held back, perhaps wrongly
        variance += np.maximum(misfit - NOISE_SCATTER * model.noise, 0) + distant
        if not isinstance(model, Front) and (model.basis.k >= self.last_degrees).any():
            last = np.flatnonzero((model.basis.k >= self.last_degrees).any(1))
            variance += (dot(model.basis.only(last)(x), model.coefficients[last]) ** 2).sum(1)
        variance = np.minimum(variance, MAX_VARIANCE)
        if isinstance(model, Front):  # an exponential is the foot of a front, and its tail can pass any bound
            overshoot = np.linalg.norm(mean - np.clip(mean, *self.bounds), axis=1)
            variance += np.minimum(model.unfinished(x), STILL_TO_COME * overshoot) ** 2
        return prediction, variance
