"""The gate: the classifier that sends each point to its element, made of one border for each pair of elements.

Where f is continuous but kinks, the labels place a border only to within the gap between two runs, while the two
elements' models cross exactly on it. Such a border is a *crease*.
"""

import itertools
from typing import NamedTuple

import numpy as np
from scipy import special

from meacd import Array, Indices, Mask
from uq_surrogates.core.tables import by_chunks
from uq_surrogates.models.piecewise.borders import Border, fit_border
from uq_surrogates.models.piecewise.fronts import Model
from uq_surrogates.models.piecewise.partition import Partition

BEARABLE = 20  # typical errors: a run suits a neighbouring element whose model misses it by no more
BAND_RUNS = 12  # of a border, the nearest, which a crease must sort rightly
NEVER = 1e-12  # the least chance of being on either side of a border
DECISIVE = 3  # the power of the left-out probabilities that stands for taking the likeliest element


class Crease(NamedTuple):
    """A border that, within a band around its faces, lies where two models cross."""

    border: Border
    width: float  # of the band, in the values of the faces
    models: tuple[Model, Model]
    direction: Array  # (m,), of length 1: in which the first model exceeds the second on its own side

    def in_band(self, x: Array) -> Mask:
        return np.abs(self.border.faces(x).min(0)) <= self.width

    def __call__(self, x: Array) -> Mask:
        value = self.border.faces(x).min(0)
        verdict = (value > 0) == self.border.side
        band = np.flatnonzero(np.abs(value) <= self.width)
        verdict[band] = (self.models[0](x[band]) - self.models[1](x[band])) @ self.direction > 0
        return verdict

    def probability(self, x: Array) -> Array:
        """The models' word counts within the band, and beyond it wherever it bears the border out."""
        chance = self.border.probability(x)
        in_band = self.in_band(x)
        rows = np.flatnonzero(in_band | (np.minimum(chance, 1 - chance) > NEVER))
        by_models = self.crossing(x[rows])
        surer = (by_models - chance[rows]) * (chance[rows] - 0.5) > 0
        chance[rows] = np.where(in_band[rows] | surer, by_models, chance[rows])
        return chance

    def crossing(self, x: Array) -> Array:
        """The chance that the first model exceeds the second, given the doubt about both."""
        first, second = self.models
        variance = first.posterior(x)[1] + second.posterior(x)[1] + first.noise + second.noise
        return special.ndtr((first(x) - second(x)) @ self.direction / np.sqrt(variance))


def as_crease(border: Border, x: Array, labels: Mask, models: tuple[Model, Model]) -> Crease | None:
    """The crease, if the models' difference sorts the runs nearest to the border. It reaches as far as that lasts."""
    distance = np.abs(border.faces(x).min(0))
    order = np.argsort(distance)
    nearest = order[:BAND_RUNS]
    if labels[nearest].all() or not labels[nearest].any():
        return None
    gaps = np.where(labels, 1, -1)[:, None] * by_chunks(lambda points: models[0](points) - models[1](points), x)
    direction = gaps[nearest].mean(0)
    right = np.logical_and.accumulate(gaps[order] @ direction > 0).sum()
    if right < len(nearest):
        return None
    return Crease(border, distance[order[right - 1]], models, direction / np.linalg.norm(direction))


class Gate(NamedTuple):
    """A border for each pair of elements (a, b), a > b, which is true on the side of a."""

    n_elements: int
    borders: dict[tuple[int, int], Border | Crease]

    def predict(self, x: Array) -> Indices:
        """The element that has the point on its side of all its borders or, where none does, the likeliest."""
        lost = np.zeros((self.n_elements, len(x)), bool)
        for (a, b), border in self.borders.items():
            wins = border(x)
            lost[a] |= ~wins
            lost[b] |= wins
        winner = lost.argmin(0)
        undecided = lost.all(0)
        if undecided.any():
            winner[undecided] = self.predict_proba(x[undecided]).argmax(1)
        return winner

    def predict_proba(self, x: Array) -> Array:
        """The probability of each element, (n, E)."""
        chances = {pair: border.probability(x) for pair, border in self.borders.items()}
        return couple(chances, len(x), self.n_elements)


def couple(chances: dict[tuple[int, int], Array], n: int, n_elements: int) -> Array:
    """From the chance that each border (a, b) gives a point to a, the chance that all of an element's borders do."""
    odds = np.ones((n, n_elements))
    for (a, b), chance in chances.items():
        odds[:, a] *= chance + NEVER
        odds[:, b] *= 1 - chance + NEVER
    return odds / odds.sum(1, keepdims=True)


def fit_pair(partition: Partition, suits: Mask, a: int, b: int) -> tuple[Border | Crease, Array]:
    """The border between two elements, and the chance that each run, when it is left out, falls to the first."""
    x = partition.data.x
    rows = suits[:, a] != suits[:, b]
    if len(np.unique(suits[rows, a])) < 2:  # one element suits all the other's runs
        suits = partition.own
        rows = suits[:, a] != suits[:, b]
    labels = suits[rows, a]
    border = fit_border(x[rows], labels)
    chance = by_chunks(border.probability, x)
    chance[rows] = np.where(labels, border.left_out, 1 - border.left_out)

    crease = as_crease(border, x[rows], labels, (partition.elements[a].model, partition.elements[b].model))
    if crease is None:
        return border, chance
    band = crease.in_band(x)
    chance[band] = crease.crossing(x[band])
    return crease, chance


def fit_gate(partition: Partition) -> tuple[Gate, Array]:
    """The gate, and its *routing* (N, E): the share of each run that goes to each element when the run is left out.

    A border learns only from the runs for which the choice matters: those that suit just one of its two elements.
    """
    bearable = partition.error + BEARABLE * partition.typical_error() + partition.data.tol
    suits = partition.own | ((partition.votes > 0) & (partition.errors < bearable[:, None]))
    borders = {}
    left_out = {}
    for b, a in itertools.combinations(range(len(partition)), 2):
        borders[a, b], left_out[a, b] = fit_pair(partition, suits, a, b)
    routing = couple(left_out, *suits.shape) ** DECISIVE
    return Gate(len(partition), borders), routing / routing.sum(1, keepdims=True)
