"""How far the truth may lie from a model's mean, beyond what the model itself admits.

A regression's own variance assumes that its terms are the right ones and that its misfit is alike everywhere. Four
things that it cannot see are added here: a misfit that gathers in one place, the shape between the levels of a coarse
grid, whatever lies far from all the runs, and a front that is still rising where they end.
"""

import numpy as np
from scipy.spatial import KDTree

from meacd import Array, Indices
from uq_surrogates.models.piecewise.expansion import levels
from uq_surrogates.models.piecewise.fronts import Front, Model

NEIGHBOURS = 4  # whose left-out errors stand for the misfit at a point
SLOPPY = 1  # neighbours may be found within 1 + SLOPPY times the true distance: much faster in many inputs
REACH = 1.5  # times the widest gap from a run to the next: no new point like the runs lies further from them
MAX_VARIANCE = 4  # of f, whose own is 1: beyond this a model only says that it does not know
STILL_TO_COME = 2  # times what a front has already risen past the runs' values: the most that it may yet rise
TERM_VARIANCE = 0.15  # the variance of a Legendre term with a coefficient of 1, roughly
TINY = 1e-300
COARSE = 12  # levels: a finer grid hides only terms that no model has


class Spread:
    """Made from the runs x (N, d), f (N, m) and their left-out errors (N,). Variances are summed over the outputs."""

    def __init__(self, x: Array, f: Array, errors: Array) -> None:
        self.bounds = (f.min(0), f.max(0))
        self.tree = KDTree(x)
        self.errors = np.minimum(errors, MAX_VARIANCE)
        self.reach = REACH * self.tree.query(x, [2], eps=SLOPPY)[0].max()
        ranks = levels(x)
        self.grid = {}  # the levels of each input that has few
        for j in np.flatnonzero(ranks.max(0) < COARSE):
            self.grid[j] = np.bincount(ranks[:, j], x[:, j]) / np.bincount(ranks[:, j])

    def near(self, x: Array) -> tuple[Array, Array]:
        """The misfit at the runs around each point, and the variance that its distance from them adds."""
        distance, nearest = self.tree.query(x, range(1, min(NEIGHBOURS, self.tree.n) + 1), eps=SLOPPY)
        beyond = np.maximum(distance[:, 0] - self.reach, 0)
        return self.errors[nearest].mean(1), beyond**2  # as if f could drift by one standard deviation per box

    def hidden_term(self, k: Indices, coefficients: Array, x: Array) -> Array:
        """The variance of a polynomial's next term, which is zero on a grid's levels and largest halfway between them.

        Its size follows from the fall of the coefficients (M, m) of the last terms k (M, d) that the grid shows.
        """
        sizes = (coefficients**2).sum(1)
        variance = np.zeros(len(x))
        for j, values in self.grid.items():
            by_degree = np.bincount(k[:, j], sizes, len(values))[:0:-1]  # from the highest down to 1
            last = by_degree[:2].sum()  # in pairs, since a symmetry may silence every other degree
            fall = last / max(by_degree[2:4].sum(), last, TINY)
            rank = np.interp(x[:, j], values, np.arange(len(values)))
            variance += TERM_VARIANCE * last * fall * np.sin(np.pi * rank) ** 2
        return variance

    def hidden(self, model: Model, x: Array) -> Array:
        """The variance of what a grid hides from a model: of a front, both its shape and its place."""
        if not self.grid:
            return np.zeros(len(x))
        if not isinstance(model, Front):
            return self.hidden_term(model.basis.k, model.coefficients, x)
        shift = self.hidden_term(model.level.basis.k, model.level.w[:, None], x)
        nearest = model.level(x) / np.sqrt(1 + shift)  # a front that may be far from its place reaches further
        return self.hidden(model.profile, x) + np.minimum(shift, 1) * model.steepness(x, nearest) ** 2

    def belief(self, model: Model, x: Array, misfit: Array, distant: Array) -> tuple[Array, Array]:
        """A model's prediction (n, m), and the whole variance about it (n,), given what `near` says of the points."""
        prediction = model(x)
        mean, variance = model.posterior(x)
        variance += ((mean - prediction) ** 2).sum(1)  # beyond the runs a prediction is held back, perhaps wrongly
        variance += np.maximum(model.noise, misfit) + self.hidden(model, x) + distant
        variance = np.minimum(variance, MAX_VARIANCE)
        if isinstance(model, Front):  # an exponential is the foot of a front, and its tail can pass any bound
            overshoot = np.linalg.norm(mean - np.clip(mean, *self.bounds), axis=1)
            variance += np.minimum(model.unfinished(x), STILL_TO_COME * overshoot) ** 2
        return prediction, variance
