"""The probability that an output passes a threshold, with an interval for the surrogate and the sampling."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from uq_surrogates.answers.events import draw_cloud, find_event, margins
from uq_surrogates.answers.surface import Surface, normal_quantile
from uq_surrogates.core.tables import Array, chunks

N_POINTS = 2**16  # on which the predictions are counted
DOUBT_POINTS = 2**13  # on which the error bars are, at several times the cost
UNRESOLVED = 1e-10  # a probability that the points could miss altogether


class Probability(NamedTuple):
    value: Any


@dataclass(frozen=True)
class ProbabilityResult:
    """The probability under the surrogate, which estimates that under the simulator. One per output."""

    value: Any
    standard_error: Any = field(repr=False)  # of the sampling alone
    miscounted: Array = field(repr=False)  # the probability expected to be wrongly counted in, and wrongly left out

    def confidence_interval(self, confidence_level: float = 0.95) -> tuple[Probability, Probability]:
        """The low and the high end for the simulator's probability.

        The miscounts on the two sides mostly cancel. Each end takes those of one side as a standard error.
        """
        down, up = normal_quantile(confidence_level) * (self.miscounted + self.standard_error) + UNRESOLVED
        return Probability(np.maximum(self.value - down, 0)), Probability(np.minimum(self.value + up, 1))


def read_event(surface: Surface, above: Any, below: Any) -> tuple[Array, Array]:
    if above is None and below is None:
        raise ValueError("give a threshold: above=, below=, or both for the range between them")
    lowest = np.full(surface.m, -np.inf) if above is None else surface.read_level(above, "above")
    highest = np.full(surface.m, np.inf) if below is None else surface.read_level(below, "below")
    if (lowest >= highest).any():
        raise ValueError(
            f"no output is both above={above} and below={below}: for the chance of leaving a range, add two calls"
        )
    return lowest, highest


def probability(surface: Surface, above: Any, below: Any) -> ProbabilityResult:
    """P(above < y < below), by importance sampling. Either end may be None, and may be one number per output."""
    above, below = read_event(surface, above, below)
    rng = np.random.default_rng(surface.seed)
    centres = find_event(surface, above, below, rng)

    Z, weights = draw_cloud(N_POINTS, centres, rng)
    weights /= weights.sum()
    value, squares = np.zeros((2, surface.m))
    for rows in chunks(len(Z), surface.width):
        inside = margins(surface, Z[rows], above, below) < 0
        value += weights[rows] @ inside
        squares += weights[rows] ** 2 @ inside
    variance = squares * (1 - value) ** 2 + (weights @ weights - squares) * value**2

    Z, weights = draw_cloud(DOUBT_POINTS, centres, rng)
    miscounted = np.zeros((2, surface.m))
    for rows in chunks(len(Z), 4 * surface.width):
        chance = surface.outlook(surface.inputs.from_scores(Z[rows])).chance(above, below).clip(0, 1)
        inside = margins(surface, Z[rows], above, below) < 0
        miscounted += weights[rows] @ np.array([inside * (1 - chance), ~inside * chance])
    return ProbabilityResult(*map(surface.shaped, (value.clip(0, 1), np.sqrt(variance.clip(0)), miscounted)))
