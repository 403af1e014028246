"""What a leaf needs of its input's law: where to run it, and its orthonormal polynomials."""

import math
from collections.abc import Sequence

import numpy as np

import tbcf
from uq_surrogates.core.laws import REACH, SCORES, Discrete, Law
from uq_surrogates.core.tables import Array

MAX_DEGREE = 100
TAIL_EXCESS = math.log(1000)  # how much more a polynomial must weigh beyond reach for the tails to dominate it
END_SCORE = 2.7  # of a corner. Nearer in, singular corners pass; further out, they are resolved beyond need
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


class Marginal:
    """One input. Only the values *within reach*, 5.5σ, are ever run. `label` names it in a refusal."""

    def __init__(self, law: Law, label: str) -> None:
        self.law = law
        self.values, self.masses = quadrature(law)
        lowest, low, self.median, high, highest = self.from_scores(np.array([-REACH, -1, 0, 1, REACH]))
        self.reached = (lowest <= self.values) & (self.values <= highest)
        self.spread = high - low or highest - lowest or 1.0  # 2σ, unless a discrete law sits mostly on one value
        self.max_degree = min(MAX_DEGREE, int(self.reached.sum()) - 1)
        self.resolution = SAME_VALUE * self.spread
        if not law.discrete and len(np.unique(self.values)) < 2 * MAX_DEGREE:
            raise ValueError(f"{label} is too narrow for its offset: subtract the offset from it")
        if not law.discrete and self.tails_dominate(np.full(2, self.median)):  # even for a parabola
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

    def tails_dominate(self, points: Array) -> bool:
        """Whether the polynomial that vanishes at the points weighs far more beyond reach than within it."""
        size = tbcf.leja_criterion(self.values, self.masses, points)
        return bool(size.max() > size[self.reached].max() + TAIL_EXCESS)

    def extend(self, points: Array) -> Array:
        """The points and the next Leja point. Unlike Gauss points, they stay as the degree rises."""
        return tbcf.add_leja_point(self.values[self.reached], self.masses[self.reached], points)

    def polynomials(self, points: Array) -> tbcf.Polynomials:
        """Those that the points determine. Dominant tails are left out, or guesses there would swamp the variance."""
        masses = self.masses * self.reached if self.tails_dominate(points[:-1]) else self.masses
        return tbcf.orthonormal_polynomials(self.values, masses, len(points) - 1)

    def plausibility(self, x: Array) -> Array:
        """1 for a value in the bulk of the law, less in a tail, and 0 for one that the law never takes."""
        cumulative = np.append(0, np.cumsum(self.masses)) / self.masses.sum()
        below = np.searchsorted(self.values, x - NEIGHBOURHOOD * self.spread, side="left")
        above = np.searchsorted(self.values, x + NEIGHBOURHOOD * self.spread, side="right")
        low, high = self.law.support
        possible = np.isin(x, self.values) if self.law.discrete else (low <= x) & (x <= high)
        return possible * np.minimum((cumulative[above] - cumulative[below]) / THIN, 1)


def from_scores(marginals: Sequence[Marginal], Z: Array) -> Array:
    """The (n, d) points that have these normal scores."""
    return np.column_stack([marginal.from_scores(z) for marginal, z in zip(marginals, Z.T, strict=True)])
