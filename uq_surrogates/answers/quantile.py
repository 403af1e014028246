"""Quantiles of a new run. The interval holds every threshold whose own probability's interval holds q."""

import functools
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from uq_surrogates.answers.events import SEARCH_POINTS, Cloud, draw_cloud, find_event
from uq_surrogates.answers.probability import COUNT_POINTS, DOUBT_POINTS, UNRESOLVED, Event, event_goal, unseen_share
from uq_surrogates.answers.results import Result
from uq_surrogates.core.surface import Surface
from uq_surrogates.core.tables import TINY, Array
from uq_surrogates.design.goals import Goal, Question

CLOUD_NUMBERS = 2**23  # points times outputs: with very many outputs there are fewer points
LADDER = np.r_[0, np.geomspace(1e-4, 100, 31)]  # the thresholds that are tried to each side, in standard deviations


class Quantile(NamedTuple):
    value: Any


class QuantileResult(Result):
    """`value` is the surrogate's quantile, which estimates the simulator's. One per output."""

    def __init__(self, surface: Surface, q: float, ladders: Array, scores: Array) -> None:
        self.title = f"Quantile {q:g}"
        self.value = surface.shaped(ladders[0, 0])
        self.labels = {"value": [surface.labels]}
        self.question = Question.about(surface, functools.partial(quantile_goal, q=q))
        self._ladders = ladders  # (2, thresholds, m): leading down and up from the value
        self._scores = scores  # likewise: by how many standard errors the probability of each misses q

    def _ends(self, z: float) -> tuple[Quantile, Quantile]:
        sides = zip(self._scores, self._ladders, strict=True)
        ends = [[np.interp(z, *pair) for pair in zip(scores.T, ladder.T, strict=True)] for scores, ladder in sides]
        low, high = (Quantile(np.reshape(end, np.shape(self.value))[()]) for end in ends)
        return low, high


def weighted_quantile(y: Array, weights: Array, q: float) -> Array:
    """That of each column of y, counted from the nearer end, where a cloud's weights are the more exact."""
    order = np.argsort(y if q <= 0.5 else -y, axis=0)
    row = np.minimum((np.cumsum(weights[order], axis=0) < min(q, 1 - q)).sum(axis=0), len(y) - 1)
    columns = np.arange(y.shape[1])
    return y[order[row, columns], columns]


def locate(surface: Surface, q: float, rng: np.random.Generator) -> tuple[Array, Array, Cloud, Array]:
    """The quantile (m,); centres for a cloud beyond it; such a cloud, and its runs."""
    most = max(CLOUD_NUMBERS // surface.m, SEARCH_POINTS // 4)
    centres = np.empty((0, surface.n_scores))
    for n in SEARCH_POINTS, SEARCH_POINTS, COUNT_POINTS:
        cloud = draw_cloud(min(n, most), centres, rng)
        y = surface.runs(cloud.Z)
        value = weighted_quantile(y, cloud.weights, q)
        if n < COUNT_POINTS:
            beyond = Event(surface, np.full(surface.m, -np.inf), value).margins(np.full(surface.m, q <= 0.5))
            centres = find_event(beyond, surface.n_scores, rng)
    return value, centres, cloud, y


def quantile(surface: Surface, q: float) -> QuantileResult:
    if not isinstance(q, Real) or not UNRESOLVED < q < 1 - UNRESOLVED:
        raise ValueError(f"q must be one probability between {UNRESOLVED:g} and 1 - {UNRESOLVED:g}, not {q!r}")
    rng = np.random.default_rng(surface.seed)
    value, centres, (_, weights), y = locate(surface, q, rng)
    cloud = draw_cloud(min(DOUBT_POINTS, len(y) // 4), centres, rng)
    belief = Event(surface, value, value).belief(cloud.Z)
    unseen = cloud.weights * unseen_share(surface, cloud.Z)

    spread = np.sqrt(weights @ (y - value) ** 2) + cloud.weights @ belief.rms()
    ladders = value + np.array([-1, 1])[:, None, None] * LADDER[:, None] * spread
    scores = np.zeros_like(ladders)
    rare = min(q, 1 - q)
    endless = np.full(surface.m, np.inf)
    for side, rung in np.ndindex(2, len(LADDER)):
        outwards = side == (q > 0.5)  # where the tail is too light for q, unless it is undercounted
        threshold = ladders[side, rung]
        event = Event(surface, threshold, endless) if q > 0.5 else Event(surface, -endless, threshold)
        inside = event.holds(y)
        error = event.miscounted(belief, cloud.weights)[int(outwards)] + np.sqrt(weights**2 @ inside * (1 - rare))
        error += outwards * unseen @ event.holds(belief.mean)
        scores[side, rung] = (rung > 0) * np.abs(weights @ inside - rare) / (error + TINY)
    ladders = surface.model.resting(ladders)
    return QuantileResult(surface, q, ladders, np.maximum.accumulate(scores, axis=1))


def quantile_goal(surface: Surface, rng: np.random.Generator, q: float) -> Goal:
    return event_goal(surface, rng, np.full(surface.m, -np.inf), locate(surface, q, rng)[0])
