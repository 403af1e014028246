"""The probability that a new run passes a threshold, its interval, and the runs that sharpen it."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from uq_surrogates.answers.events import Cloud, Margins, draw_cloud, find_event
from uq_surrogates.answers.integrals import N_REPLICATES, STUDENT
from uq_surrogates.answers.results import Result
from uq_surrogates.core.inputs import quasi_uniform
from uq_surrogates.core.laws import REACH
from uq_surrogates.core.model import Belief
from uq_surrogates.core.surface import Surface
from uq_surrogates.core.tables import TINY, Array, Indices, chunks
from uq_surrogates.design.goals import EXPLORE, Goal, Question

COUNT_POINTS = 2**15  # on which the predictions are counted
DOUBT_POINTS = 2**13  # on which the error bars are, at several times the cost
SIDE_POINTS = 512  # that tell which side of a threshold is the rare one
GRAIN = 1e-3  # of a probability: a sampling error that the scatter of even points may not show
UNRESOLVED = 1e-10  # a probability that the points could miss altogether
IRRELEVANT = 0.01  # the far tails that hold this share of an event's probability cannot change it, and get no runs
LOCAL = 0.7  # a goal's reach: a threshold is placed by runs near it, whatever a smooth kernel believes
UNSEEN = 4.0  # with k runs as far out as an event, this / (k + 2)² of it may lie in regions that none has shown


class Probability(NamedTuple):
    value: Any


class ProbabilityResult(Result):
    """`value` is the probability under the surrogate, which estimates that under the simulator. One per output."""

    title = "Probability"

    def __init__(self, surface: Surface, value: Array, standard_errors: Array, question: Question) -> None:
        self.value = surface.shaped(value)
        self.standard_errors = surface.shaped(standard_errors)  # downwards and upwards
        self.labels = {"value": [surface.labels]}
        self.question = question

    def _ends(self, z: float) -> tuple[Probability, Probability]:
        down, up = z * self.standard_errors + UNRESOLVED
        return Probability(np.maximum(self.value - down, 0)), Probability(np.minimum(self.value + up, 1))


@dataclass
class Event:
    """above < y < below, in the thresholds that the model's runs are to be held against, each (m,)."""

    surface: Surface
    above: Array
    below: Array

    def holds(self, y: Array) -> Array:
        return (self.above < y) & (y < self.below)

    def margins(self, rare: Array) -> Margins:
        """Negative where the event happens or, for the outputs in which it is not `rare`, where it does not."""

        def margins(Z: Array) -> Array:
            y = self.surface.runs(Z)
            return np.where(rare, 1, -1) * np.maximum(self.above - y, y - self.below)

        return margins

    def search(self, rng: np.random.Generator) -> tuple[Array, Array]:
        """Whether it is less likely than not, (m,), and centres for a cloud on that rarer side."""
        d = self.surface.n_scores
        rare = self.holds(self.surface.runs(special.ndtri(quasi_uniform(SIDE_POINTS, d, rng)))).mean(axis=0) < 0.5
        return rare, find_event(self.margins(rare), d, rng)

    def belief(self, Z: Array, known: Belief | None = None) -> Belief:
        """About the runs that have these scores, with the doubt about the way to the thresholds."""
        belief = self.surface.belief_about_runs(Z, known)
        further = self.surface.model.tail_error(self.surface.points(Z), belief.mean, np.array([self.above, self.below]))
        return belief._replace(stds=np.hypot(belief.stds, further))

    def miscounted(self, belief: Belief, weights: Array) -> Array:
        """The probability that is expected to be wrongly counted in, and wrongly left out, (2, m).

        The two mostly cancel, and each end of an interval takes one of them as a standard error.
        """
        chance = belief.chance(self.above, self.below)
        inside = self.holds(belief.mean)
        return weights @ np.array([inside * (1 - chance), ~inside * chance])

    def standard_errors(self, cloud: Cloud, rare: Array) -> tuple[Array, Array]:
        """The miscounts (2, m), and the probability (m,) on the rare side that may lie where no run has looked.

        A second way to fail shows only in runs that go as far out as the first.
        """
        surface = self.surface
        miscounted = np.zeros((2, surface.m))
        unseen = np.zeros(surface.m)
        for rows in chunks(len(cloud.Z), 4 * surface.width):
            belief = self.belief(cloud.Z[rows])
            miscounted += self.miscounted(belief, cloud.weights[rows])
            unseen += (cloud.weights[rows] * unseen_share(surface, cloud.Z[rows])) @ (self.holds(belief.mean) == rare)
        return miscounted, unseen


def unseen_share(surface: Surface, Z: Array) -> Array:
    return UNSEEN / (surface.model.runs_beyond(surface.points(Z)) + 2) ** 2


def read_event(surface: Surface, above: Any, below: Any) -> tuple[Array, Array]:
    if above is None and below is None:
        raise ValueError("give a threshold: above=, below=, or both for the range between them")
    lowest = np.full(surface.m, -np.inf) if above is None else surface.per_output(above, "above")
    highest = np.full(surface.m, np.inf) if below is None else surface.per_output(below, "below")
    if (lowest >= highest).any():
        raise ValueError(
            f"no output is both above={above} and below={below}: for the chance of leaving a range, add two calls"
        )
    return lowest, highest


def probability(surface: Surface, above: Any, below: Any) -> ProbabilityResult:
    """P(above < y < below), by importance sampling. Either end may be None, and may be one number per output."""
    above, below = read_event(surface, above, below)
    event = Event(surface, *surface.model.event(above, below))
    rng = np.random.default_rng(surface.seed)
    rare, centres = event.search(rng)

    counts = np.zeros((N_REPLICATES, surface.m))
    for count in counts:
        Z, weights = draw_cloud(COUNT_POINTS // N_REPLICATES, centres, rng)
        for rows in chunks(len(Z), surface.width):
            count += weights[rows] @ (event.holds(surface.runs(Z[rows])) == rare)
    value = np.where(rare, counts.mean(axis=0), 1 - counts.mean(axis=0))
    sampling = STUDENT * counts.std(axis=0, ddof=1) / np.sqrt(N_REPLICATES) + GRAIN * counts.mean(axis=0)

    miscounted, unseen = event.standard_errors(draw_cloud(DOUBT_POINTS, centres, rng), rare)
    errors = miscounted + sampling + unseen * np.array([~rare, rare])
    question = Question.about(surface, functools.partial(event_goal, above=above, below=below))
    return ProbabilityResult(surface, value.clip(0, 1), errors, question)


def threshold_question(surface: Surface, threshold: Array) -> Question:
    """On which side of a threshold, (m,), the outputs fall."""
    return Question.about(surface, functools.partial(event_goal, above=np.full(surface.m, -np.inf), below=threshold))


def event_goal(surface: Surface, rng: np.random.Generator, above: Array, below: Array) -> Goal:
    """An error costs the square of its chance to miscount a point, over the event's probability.

    The more of the interval is due to regions that no run has shown, the more runs go in search of them.
    """
    event = Event(surface, *surface.model.event(above, below))
    rare, centres = event.search(rng)
    Z, weights = cloud = draw_cloud(DOUBT_POINTS, centres, rng)
    miscounted, unseen = event.standard_errors(cloud, rare)
    miscounted = miscounted.sum(axis=0)
    chances = weights @ (event.margins(rare)(Z) < 0)
    chances = np.where(chances > 0, chances, miscounted) + UNRESOLVED

    inwards = np.argsort(-np.linalg.norm(Z, axis=1))
    relevant = inwards[np.cumsum(weights[inwards]) >= IRRELEVANT * chances.min()]
    kept = rng.permutation(relevant[(np.abs(Z[relevant]) <= REACH).all(axis=1)])

    def cost(rows: Indices, belief: Belief) -> Array:
        belief = event.belief(Z[kept[rows]], belief)
        chance = belief.chance(event.above, event.below)
        return np.where(event.holds(belief.mean), 1 - chance, chance) ** 2 / chances

    explore = np.sum(unseen / chances) / (np.sum((unseen + miscounted) / chances) + TINY)
    return Goal(surface.points(Z[kept]), weights[kept], cost, max(EXPLORE, explore), LOCAL)
