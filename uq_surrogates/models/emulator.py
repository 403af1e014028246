"""The model of one simulator: a regression on its runs, and what those runs show that no regression allows for."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np
from scipy import special
from scipy.spatial import KDTree

from uq_surrogates.core.atoms import Atoms
from uq_surrogates.core.coverage import among_runs, uncovered_share, unlike_a_box
from uq_surrogates.core.inputs import Inputs
from uq_surrogates.core.laws import Discrete
from uq_surrogates.core.model import FLAT, MAX_VECTOR, Belief, Kernel, Model, Regression
from uq_surrogates.core.repeats import Table
from uq_surrogates.core.tables import TINY, Array, Mask, by_chunks, own_size, varies
from uq_surrogates.core.transforms import Fitter, in_best_scale
from uq_surrogates.models.grids import find_grids
from uq_surrogates.models.noise import Noise
from uq_surrogates.models.outliers import find_outliers

EXPLAINED = 4  # standard deviations, within which a suspected outlier is none, or
LONG_TAIL = 2.5  # times as many of the noise's, whose law may have a long tail,
FORESEEN = 0.1  # and the share of its predicted distance from the median by which it may be missed besides
MAX_ERRORS = 32  # independent errors among the outputs
ATOM_DRAWS = 15  # for each run, that show where noise puts an atom
AS_FAR = 0.8  # a run at this share of a point's distance from the centre counts as far out as it
SPIKY = 8  # times the median miss,
LEAST_SPIKE = 0.005  # and this share of the range: a miss that stands out
TAIL_RUNS = 4  # the most extreme, which are too few to show how an output goes on
TAIL_DOUBT = 13  # times the relative left-out error: the share of the way beyond them that is in doubt,
MOST_TAIL_DOUBT = 3.5  # up to this
ERRATIC = 0.2  # of the outputs' spread: an error between a grid's values that leaves them unknown


class Emulator(Model):
    """`regression` was fitted to the rows of the table that are `kept`. `inputs` are the laws of its columns."""

    def __init__(self, regression: Regression, table: Table, kept: Mask, inputs: Inputs) -> None:
        self.regression = regression
        self.table = table
        self.inputs = inputs
        self.m = regression.m
        self.margin = regression.margin
        self.has_borders = regression.has_borders
        self.n_errors = len(table.X)
        self.outliers = ~kept
        self.left_out = np.empty_like(table.Y)
        self.left_out[kept] = regression.left_out
        if not kept.all():
            self.left_out[~kept] = table.Y[~kept] - by_chunks(regression.mean, table.X[~kept], self.m)
        self._noise = Noise(regression, table.take(kept))
        self.n_noises = int(self._noise.is_random.any())
        self._grids = find_grids(regression, table.X)
        self.varied = varies(table.runs)

    def mean(self, X: Array) -> Array:
        return self.regression.mean(X)

    def swapped_means(self, A: Array, B: Array, groups: Sequence[Mask]) -> Iterator[Array]:
        return self.regression.swapped_means(A, B, groups)

    def kernels(self, A: Array, B: Array) -> list[Kernel]:
        return self.regression.kernels(A, B)

    def noise(self, X: Array, mean: Array) -> Array:
        return self._noise.size(X, mean)

    def run(self, X: Array, Z: Array) -> Array:
        mean = self.mean(X)
        return mean + self._noise.draw(X, mean, Z[:, 0]) if self.n_noises else mean

    def belief(self, X: Array) -> Belief:
        belief = self.regression.belief(X)
        doubts = [grid.std(X) for grid in self._grids]
        doubts.append(self._noise.doubt(X, belief.mean))
        belief = belief._replace(stds=functools.reduce(np.hypot, doubts, belief.stds))
        if self.outliers.any():
            belief = self._with_outliers(belief, X)
        # By Laplace's rule, after n equal runs the next differs with chance 1 / (n + 2); by how much, nothing tells.
        # But in a curve that varies, a constant column, such as the initial value, is taken at its word.
        if not self.varied.all() and (self.m <= MAX_VECTOR or not self.varied.any()):
            unlike = Belief.normal(belief.mean, np.broadcast_to(own_size(self.table.Y), belief.mean.shape))
            belief = belief.mixed_with(unlike, np.tile(~self.varied / (len(self.table.X) + 2), (len(X), 1)))
        return belief

    @functools.cached_property
    def _tails(self) -> tuple[Array, Array, float]:
        """Where the outputs thin out, (2, m); the doubt per unit beyond that, (m,); and the usual gap between runs."""
        Y = np.sort(self.table.Y[~self.outliers], axis=0)
        last = min(TAIL_RUNS, len(Y) // 3 + 1)
        units = np.ptp(Y, axis=0) + TINY
        variance = np.var((Y - Y[0]) / units, axis=0) + TINY
        error = np.sqrt(np.mean(np.clip(self.left_out, -units, units) ** 2 / (units**2 + TINY), axis=0) / variance)
        runs = self._trees[0]
        spacing = np.median(runs.query(runs.data[:: 1 + runs.n // 256], [2], eps=1)[0])
        return Y[[last - 1, -last]], np.minimum(TAIL_DOUBT * error, MOST_TAIL_DOUBT), spacing + TINY

    def tail_error(self, X: Array, mean: Array, thresholds: Array) -> Array:
        """A share of the way beyond the edge of the runs: the greater, the less the regression has understood them."""
        edges, doubt, spacing = self._tails
        ends = np.where(np.isfinite(thresholds), thresholds, edges[0])
        towards = np.clip(mean, np.minimum(ends.min(axis=0), edges[0]), np.maximum(ends.max(axis=0), edges[1]))
        std = doubt * np.abs(towards - np.clip(mean, *edges))
        rows = np.flatnonzero(std.any(axis=1))
        if len(rows):
            std[rows] *= np.minimum(self._trees[0].query(self.locate(X[rows]), eps=1)[0] / spacing, 1)[:, None]
        return std

    def _with_outliers(self, belief: Belief, X: Array) -> Belief:
        """An outlier may be real. The odds that a point is like it fall with the square of the runs that are nearer."""
        points = self.locate(X)
        to_run = self._trees[0].query(points)[0]
        to_outlier, nearest = self._trees[1].query(points)
        log_odds = 2 * varies(self.table.X).sum() * np.log((to_run + TINY) / (to_outlier + TINY))
        misses = self.left_out[self.outliers]
        like_it = Belief.normal(belief.mean + misses[nearest], np.hypot(misses[nearest] / 2, misses.std(axis=0)))
        return belief.mixed_with(like_it, special.expit(log_odds)[:, None])

    @functools.cached_property
    def _trees(self) -> list[KDTree]:
        return [KDTree(self.locate(self.table.X)[rows]) for rows in (~self.outliers, self.outliers)]

    @functools.cached_property
    def mixing(self) -> Array:
        """How much of each of q independent errors an output has, (m, q), as its left-out errors show."""
        misses = self.left_out[~self.outliers]
        misses = misses / (np.abs(misses).mean(axis=0) + TINY)
        misses /= np.sqrt(np.abs(misses).mean(axis=1, keepdims=True)) + TINY  # so that no one run decides
        _, sizes, axes = np.linalg.svd(misses, full_matrices=False)
        mixing = (axes.T * sizes)[:, :MAX_ERRORS]
        mixing[~mixing.any(axis=1), 0] = 1
        return mixing / np.linalg.norm(mixing, axis=1, keepdims=True)

    def errors(self, X: Array) -> Array:
        return self.belief(X).rms()[:, :, None] * self.mixing

    @functools.cached_property
    def atoms(self) -> Atoms:
        points = self.table.points
        predicted = (self.table.Y - self.left_out)[points]
        n = ATOM_DRAWS if self.n_noises and self.m <= MAX_VECTOR else 1
        scores = special.ndtri((np.arange(n)[:, None] + np.random.default_rng(0).random(len(points))) / n)
        noises = [self._noise.draw(self.table.X[points], predicted, z) for z in scores]
        return Atoms(self.table.runs, predicted + np.array(noises), self._noise.is_random)

    def locate(self, X: Array) -> Array:
        return self.inputs.straighten(X)

    @functools.cached_property
    def _radii(self) -> Array:
        return np.sort(np.linalg.norm(self.locate(self.table.X), axis=1))

    def runs_beyond(self, X: Array) -> Array:
        """They count half if a few runs are missed by far more than the rest: those may have touched another regime."""
        misses = np.abs(self.left_out)
        is_spiky = np.any(
            misses.max(axis=0) > SPIKY * np.median(misses, axis=0) + LEAST_SPIKE * np.ptp(self.table.Y, axis=0)
        )
        nearer = np.searchsorted(self._radii, AS_FAR * np.linalg.norm(self.locate(X), axis=1))
        return (len(self._radii) - nearer) / (1 + is_spiky)

    def error_points(self, inputs: Inputs, seed: int) -> Array:
        if inputs.assumed and inputs is self.inputs:
            return among_runs(self.table.X, self.n_points, seed)
        return super().error_points(inputs, seed)

    def objection(self, inputs: Inputs, seed: int) -> str | None:
        X = self.table.X
        usual = inputs.from_scores(np.array([[-2.3], [2.3]]).repeat(X.shape[1], axis=1))
        unknown = ~varies(X) & ~np.isclose(usual, X[0], atol=0).all(axis=0)
        if unknown.any():
            columns = np.flatnonzero(unknown).tolist()
            raise ValueError(f"columns {columns} of X never varied, so their effect is unknown: add runs from suggest")
        boxed = [inputs.assumed and law is own for law, own in zip(inputs.laws, self.inputs.laws, strict=True)]
        if any(boxed) and (shape := unlike_a_box(X[:, boxed])):
            return f"uniform laws on the runs' bounding box stand in for `inputs`, but the runs {shape}: give `inputs`"
        if share := uncovered_share(X, inputs, seed):
            laws = "the runs' bounding box, which stands in for `inputs`," if any(boxed) else "the inputs' laws"
            remedy = "give `inputs` that the runs cover" if any(boxed) else "add runs from `sample` or `suggest`"
            return f"{share:.0%} of {laws} lies where there are no runs: {remedy}"
        for grid in self._grids:
            law = inputs.laws[grid.column]
            if isinstance(law, Discrete) and (grid.size > ERRATIC * grid.spread).any():
                unrun = (grid.distance(law.values) > 0) & (law.masses > 1 / len(X))
                if unrun.any():
                    name = inputs.labels[grid.column]
                    return f"input {name} acts erratically, and was never run at {law.values[unrun]}: add runs there"
        return None

    def __repr__(self) -> str:
        return repr(self.regression)


def fit_emulator(fit: Fitter, table: Table, inputs: Inputs, least_kept: int = 0, try_logs: bool = True) -> Emulator:
    """Leave out the outliers, and fit the other runs in the scale that suits them.

    A suspect comes back if that fit explains it after all, as it does the largest runs of an output over decades.
    """
    fit = functools.partial(in_best_scale, fit) if try_logs else fit
    outliers = find_outliers(table.X, table.Y, least_kept)
    regression = fit(table.take(~outliers))
    if outliers.any():
        X = table.X[outliers]
        belief = regression.belief(X)
        reach = EXPLAINED * np.hypot(belief.rms(), LONG_TAIL * regression.noise(X, belief.mean))
        reach += FORESEEN * np.abs(belief.mean - np.median(table.Y, axis=0)) + FLAT * np.abs(belief.mean)
        explained = (np.abs(table.Y[outliers] - belief.mean) <= reach).all(axis=1)
        if explained.any():
            outliers[outliers] = ~explained
            regression = fit(table.take(~outliers))
    return Emulator(regression, table, ~outliers, inputs)
