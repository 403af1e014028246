"""What a leaf needs of its input's law: where to run it, and its orthonormal polynomials."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

import tbcf
from uq_surrogates.core.laws import REACH, SCORES, Discrete, Law
from uq_surrogates.core.tables import Array

MAX_DEGREE = 100
TAIL_EXCESS = math.log(1000)  # how much more a polynomial must weigh beyond reach for the tails to dominate it
END_SCORE = 2.7  # of a corner. Nearer in, singular corners pass; further out, they are resolved beyond need
SKEWED = 2  # times as far above its median as below: a law for which a logarithm is worth trying
SAME_VALUE = 1e-9  # of an input's spread: values this close are one, so that runs survive a text file
NEIGHBOURHOOD = 1 / 8  # of an input's spread, to each side of a value: a quarter of σ for a normal law
THIN = 0.002  # the probability of that neighbourhood under which a value is in a tail: past 3σ for a normal law


def has_breaks(law: Law) -> bool:
    """Whether the law's table was refined somewhere, as it is at the edges of a histogram's bins."""
    return len(getattr(law, "scores", ())) > len(SCORES)


def quadrature(law: Law) -> tuple[Array, Array]:
    """Rising values and their masses, up to a factor, whose weighted sums are the law's integrals."""
    if isinstance(law, Discrete):
        return law.values, law.masses + tbcf.TINY
    if not has_breaks(law):
        return law.quantiles, np.exp(-(SCORES**2) / 2)
    steps = np.diff(law.scores)[:, None]
    gauss_points = (1 + np.array([-1, 1]) / math.sqrt(3)) / 2
    scores = law.scores[:-1, None] + steps * gauss_points
    return law.from_scores(scores.ravel()), (steps * np.exp(-(scores**2) / 2)).ravel()


def variable(x: Array, origin: float | None) -> Array:
    """What a leaf's polynomials are in: x itself or, given an origin, log(x - origin)."""
    return x if origin is None else np.log(np.maximum(x - origin, tbcf.TINY))


class Basis(NamedTuple):
    """A leaf's orthonormal functions. They are constant beyond the bounds."""

    polynomials: tbcf.Polynomials
    origin: float | None = None
    bounds: tuple[float, float] = (-math.inf, math.inf)

    def __call__(self, x: Array) -> Array:
        return self.polynomials(variable(x.clip(*self.bounds), self.origin))

    def leverage(self, x: Array) -> Array:
        """Their mean square, which averages 1 and grows in the tails as an error does. Beyond the bounds it is inf."""
        return np.where(x == x.clip(*self.bounds), np.mean(self(x) ** 2, axis=0), np.inf)


class Marginal:
    """One input. Only the values *within reach*, 5.5σ, are ever run. `label` names it in a refusal.

    A law with a lower end and a long upper tail has a second origin, about which its logarithm is nearly symmetric.
    """

    def __init__(self, law: Law, label: str) -> None:
        self.law = law
        self.values, self.masses = quadrature(law)
        lowest, low, self.median, high, highest = self.from_scores(np.array([-REACH, -1, 0, 1, REACH]))
        self.reached = (lowest <= self.values) & (self.values <= highest)
        self.spread = high - low or highest - lowest or 1.0  # 2σ, unless a discrete law sits mostly on one value
        self.max_degree = min(MAX_DEGREE, int(self.reached.sum()) - 1)
        self.reach = (lowest, highest)
        self.origins: list[float | None] = [None]
        below = self.median - lowest
        above = highest - self.median
        if above > SKEWED * below > 0 and law.support[0] > -math.inf and not law.discrete:
            self.origins.append(min(self.median - below / (1 - below / above), law.support[0]))
        self.resolution = SAME_VALUE * self.spread
        if not law.discrete and len(np.unique(self.values)) < 2 * MAX_DEGREE:
            raise ValueError(f"{label} is too narrow for its offset: subtract the offset from it")
        if not law.discrete and self.tails_dominate(np.full(2, self.median), None):  # even for a parabola
            raise ValueError(
                f"the tails of {label} are too heavy for polynomials: truncate it, or "
                "give a tamer variable, such as its logarithm, and transform that inside the function"
            )

    def from_scores(self, z: Array) -> Array:
        """The values, within reach, that have about these normal scores. Saved runs depend on the exact rule."""
        z = np.clip(z, -REACH, REACH)
        if self.law.discrete or has_breaks(self.law):
            return self.law.from_scores(z)
        return np.interp(z, SCORES, self.values)

    def ends(self) -> Array:
        """A low and a high value. A discrete law's are not its median, however rare the others are, as a fault is."""
        low, high = self.from_scores(np.array([-END_SCORE, END_SCORE]))
        values = self.values[self.reached]
        below = values[values < self.median].max(initial=values[0])
        above = values[values > self.median].min(initial=values[-1])
        return np.array([min(low, below), max(high, above)])

    def tails_dominate(self, points: Array, origin: float | None) -> bool:
        """Whether the polynomial that vanishes at the points weighs far more beyond reach than within it."""
        size = self._leja_criterion(points, origin)
        return bool(size.max() > size[self.reached].max() + TAIL_EXCESS)

    def _leja_criterion(self, points: Array, origin: float | None) -> Array:
        return tbcf.leja_criterion(variable(self.values, origin), self.masses, variable(points, origin))

    def extend(self, points: Array, origin: float | None = None) -> Array:
        """The points and the next Leja point. Unlike Gauss points, they stay as the degree rises."""
        size = self._leja_criterion(points, origin)[self.reached]
        return np.append(points, self.values[self.reached][size.argmax()])

    def basis(self, points: Array, origin: float | None = None) -> Basis:
        """The one that the points determine. It stops at dominant tails, or guesses there would swamp every answer."""
        bounds = self.reach if self.tails_dominate(points[:-1], origin) else (-math.inf, math.inf)
        t = variable(self.values.clip(*bounds), origin)
        return Basis(tbcf.orthonormal_polynomials(t, self.masses, len(points) - 1), origin, bounds)

    def plausibility(self, x: Array) -> Array:
        """1 for a value in the bulk of the law, less in a tail, and 0 for one that the law never takes."""
        step = NEIGHBOURHOOD * self.spread
        low, high = self.law.support
        possible = np.isin(x, self.values) if self.law.discrete else (low <= x) & (x <= high)
        return possible * np.minimum((self.law.cdf(x + step) - self.law.cdf(x - step)) / THIN, 1)


def from_scores(marginals: Sequence[Marginal], Z: Array) -> Array:
    """The (n, d) points that have these normal scores."""
    return np.column_stack([marginal.from_scores(z) for marginal, z in zip(marginals, Z.T, strict=True)])
