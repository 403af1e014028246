"""The classifier."""

import functools
import itertools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from meacd import Array, Indices, Mask
from uq_surrogates.piecewise.borders import Border, fit_border
from uq_surrogates.piecewise.expansion import Expansion
from uq_surrogates.piecewise.raw import _by_chunks
from uq_surrogates.piecewise.search import Partition


class Crease(NamedTuple):
    """A border where f is continuous but kinks. Close to the fitted border, it is where the two models meet."""

    border: Border
    width: float  # of that band, in the values of the faces
    models: tuple[Expansion, Expansion]
    direction: Array  # (outputs,): in which the first model exceeds the second on its own side

    def sharpen(self, x: Array, verdict: NDArray[Any]) -> NDArray[Any]:
        band = np.flatnonzero(np.abs(self.border.faces(x).min(0)) <= self.width)
        verdict[band] = (self.models[0](x[band]) - self.models[1](x[band])) @ self.direction > 0
        return verdict

    def __call__(self, x: Array) -> Mask:
        return self.sharpen(x, self.border(x))

    def probability(self, x: Array) -> Array:
        return self.sharpen(x, self.border.probability(x))


def as_crease(border: Border, x: Array, labels: Mask, models: tuple[Expansion, Expansion]) -> Crease | None:
    """The crease, if the models' difference sorts the tenth of the points that lie nearest to the border."""
    distance = np.abs(border.faces(x).min(0))
    band = np.argsort(distance)[: max(len(x) // 10, 12)]
    if labels[band].all() or not labels[band].any():
        return None
    gaps = np.where(labels[band], 1, -1)[:, None] * (models[0](x[band]) - models[1](x[band]))
    return Crease(border, distance[band[-1]], models, gaps.mean(0)) if (gaps @ gaps.mean(0) > 0).all() else None


class Gate(NamedTuple):
    """A classifier made of a border for each pair of elements (a, b), a > b, true on the side of a."""

    n_elements: int
    borders: dict[tuple[int, int], Border | Crease]

    def predict(self, x: Array) -> Indices:
        """The element that wins all its duels or, where none does, the likeliest."""
        lost = np.zeros((self.n_elements, len(x)), bool)
        for (a, b), border in self.borders.items():
            wins = border(x)
            lost[a] |= ~wins
            lost[b] |= wins
        winner = lost.argmin(0)
        if len(rows := np.flatnonzero(lost.all(0))):
            winner[rows] = self.predict_proba(x[rows]).argmax(1)
        return winner

    def predict_proba(self, x: Array) -> Array:
        return tournament({pair: border.probability(x) for pair, border in self.borders.items()}, self.n_elements)


def tournament(duels: dict[tuple[int, int], Array], n_elements: int) -> Array:
    """From the chance that a beats b, the chance that each element wins all its duels, given that one does."""
    odds = np.ones((len(duels[1, 0]), n_elements))
    for (a, b), p in duels.items():
        odds[:, a] *= p + 1e-12
        odds[:, b] *= 1 - p + 1e-12
    return odds / odds.sum(1, keepdims=True)


def sheets(partition: Partition) -> Indices:
    """Number the elements so that those which join smoothly share a number."""
    return sparse.csgraph.connected_components(partition.smoothness() > 0)[1]


def fit_gate(partition: Partition) -> tuple[Gate, Array]:
    """The gate, and the leave-one-out error of the gate and the local models together.

    A border learns only from points where the choice matters, and a jump is learnt once, between whole sheets.
    """
    x, sheet, E = partition.data.x, sheets(partition), len(partition)
    bearable = partition.error + 20 * partition.typical_error() + partition.data.tol
    suits = partition.own | ((partition.votes > 0) & (partition.errors < bearable[:, None]))

    @functools.cache
    def duel(A: tuple[int, ...], B: tuple[int, ...]) -> tuple[Border, Array]:
        """The border between two groups of elements, and the chance that each left-out point is on A's side."""
        if A < B:
            border, p = duel(B, A)
            return border._replace(side=not border.side), 1 - p
        for table in suits, partition.own:  # the second serves where one group suits all the other's points
            for_A, for_B = table[:, A].any(1), table[:, B].any(1)
            if (for_A & ~for_B).any() and (for_B & ~for_A).any():
                break
        rows = for_A != for_B
        border = fit_border(x[rows], for_A[rows])
        p = _by_chunks(border.probability, x)
        p[rows] = np.where(for_A[rows], border.left_out, 1 - border.left_out)
        return border, p

    borders: dict[tuple[int, int], Border | Crease] = {}
    left_out = {}
    for b, a in itertools.combinations(range(E), 2):
        groups = [(e,) if sheet[a] == sheet[b] else tuple(np.flatnonzero(sheet == sheet[e])) for e in (a, b)]
        border, p = duel(*groups)
        rows, models = suits[:, a] != suits[:, b], (partition.elements[a].model, partition.elements[b].model)
        crease = as_crease(border, x[rows], suits[rows, a], models)
        borders[a, b], left_out[a, b] = (crease, crease.sharpen(x, p.copy())) if crease else (border, p)
    weights = tournament(left_out, E) ** 3  # a soft form of taking the likeliest element
    errors = np.minimum(partition.errors, (np.ptp(partition.data.f, axis=0) ** 2).sum())
    return Gate(E, borders), np.average(errors, axis=1, weights=weights)
