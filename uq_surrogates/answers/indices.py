"""Sobol indices of the mean response, for single inputs or groups, by Saltelli's and Jansen's estimators."""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from uq_surrogates.answers.integrals import NEGLIGIBLE, integrate, run_pilot, widen
from uq_surrogates.answers.results import Result, new_axes
from uq_surrogates.core.inputs import Inputs
from uq_surrogates.core.model import FLAT
from uq_surrogates.core.surface import Surface
from uq_surrogates.core.tables import Array, Mask
from uq_surrogates.design.goals import Question, accuracy_goal

INDEX_POINTS = 8192  # the most of each sequence,
INDEX_CALLS = 2**16  # and the most predictions, of which a point takes two more than there are indices
FINE_INDEX = 2e-3  # a sampling error that is small enough


class SobolIndices(NamedTuple):
    first: Array  # (g,) for g inputs or groups, or (g, m) for m outputs
    total: Array


class SobolResult(Result, SobolIndices):
    """It unpacks as (first, total)."""

    title = "Sobol indices"
    standard_error: Array  # (2, g) or (2, g, m)

    def _ends(self, z: float) -> tuple[SobolIndices, SobolIndices]:
        low, high = (np.clip(np.array(self) + side * z * self.standard_error, 0, 1) for side in (-1, 1))
        return SobolIndices(*low), SobolIndices(*high)

    def plot(self, axes: Any = None, output: Any = None) -> Any:
        """Bars with 95% intervals, the greatest on top: of one `output`, or the mean over all. Returns the axes."""
        names, outputs = self.labels["total"]
        shown = [output in (None, j) or str(output) == label for j, label in enumerate(outputs)]
        if not any(shown):
            raise ValueError(f"output is {output!r}: give a position, or one of {outputs}")
        numbers = np.reshape([self, *self.confidence_interval()], (3, 2, len(names), -1))
        value, low, high = numbers[..., shown].mean(axis=3)
        places = np.argsort(np.argsort(value[1]))
        axes = new_axes(axes, 1.5 + 0.45 * len(names))
        for row, label, offset in (1, "total", 0.2), (0, "first order", -0.2):
            reach = np.abs([value[row] - low[row], high[row] - value[row]])
            axes.barh(places + offset, value[row], 0.4, xerr=reach, capsize=2, label=label)
        axes.set(yticks=places, yticklabels=names, xlabel="share of the variance", xlim=(0, None))
        axes.set_title(outputs[shown.index(True)] if sum(shown) == 1 else f"mean over {len(outputs)} outputs")
        axes.legend(loc="lower right")
        return axes


def read_groups(inputs: Inputs, given: Any) -> Mask:
    """The inputs of each group, (g, d). No group may part inputs that depend on each other."""
    d = len(inputs.laws)
    groups = np.eye(d, dtype=bool)
    if given is not None:
        if isinstance(given, str) or not isinstance(given, Collection) or len(given) == 0:
            raise ValueError(f"groups must be a list of tuples of inputs, not {given!r}")
        members = [group if isinstance(group, tuple | list | set | range | np.ndarray) else [group] for group in given]
        groups = np.array([np.isin(range(d), [inputs.position(key, "groups") for key in keys]) for keys in members])
    if not groups.any(axis=1).all():
        raise ValueError("groups holds an empty group: give each at least one input")
    blocks = inputs.blocks
    if any(set(blocks[group]) & set(blocks[~group]) for group in groups):
        keys = inputs.names or range(d)
        whole = [tuple(keys[j] for j in np.flatnonzero(blocks == block).tolist()) for block in np.unique(blocks)]
        raise ValueError(f"inputs that depend on each other have an index only as a group: give groups={whole}")
    return groups


def sobol_indices(surface: Surface, given_groups: Any = None) -> SobolResult:
    groups = read_groups(surface.inputs, given_groups)
    g, d = groups.shape
    model = surface.model
    pilot = run_pilot(surface)

    def sums(U: Array) -> Array:
        """From two independent points A and B, and A with each group in turn taken from B: (3, g + 1, m).

        The rows hold the first-order variances and the mean, the total variances and the mean square, and the count.
        """
        Z, log_weights = widen(U, np.tile(pilot.widths, 2))
        A, B = (surface.inputs.from_scores(half) for half in np.hsplit(Z, 2))
        weight_A = np.exp(log_weights[:, :d].sum(axis=1))
        weight_B = np.exp(log_weights[:, d:].sum(axis=1))
        a, b = ((model.mean(X) - pilot.centre) / pilot.units for X in (A, B))
        total = np.empty((2, g + 1, surface.m))
        for j, swapped in enumerate(model.swapped_means(A, B, list(groups))):
            change = (swapped - pilot.centre) / pilot.units - a
            total[0, j] = (weight_A * weight_B) @ (b * change)
            total[1, j] = (weight_A * np.exp(log_weights[:, d:][:, groups[j]].sum(axis=1))) @ change**2 / 2
        total[:, g] = (weight_A @ np.array([a, a**2]) + weight_B @ np.array([b, b**2])) / 2
        return np.concatenate([total, np.full((1, g + 1, surface.m), len(U))])

    def estimate(total: Array) -> Array:
        averages = total[:2] / total[2]
        variance = averages[1, g] - averages[0, g] ** 2
        return averages[:, :g] / np.where(variance > FLAT**2, variance, np.inf)

    # An index S is the squared cosine of the angle between the surrogate and a subspace. The error turns it by a small
    # angle, which moves S by 2 √(S (1 - S)) times as much; and the error's own variance may go to any input.
    angle = np.maximum(pilot.mean_error, pilot.product_error)
    sampling = np.zeros(1)
    exact = model.exact_indices(surface.inputs) if given_groups is None else None
    if exact is None:
        most = min(INDEX_POINTS, INDEX_CALLS // (g + 2))
        indices, sampling = integrate(sums, estimate, 2 * d, most, np.maximum(NEGLIGIBLE * angle, FINE_INDEX), surface)
        exact = (np.clip(indices[0], 0, indices[1].clip(0, 1)), indices[1].clip(0, 1))
    S = np.clip(exact, 0, 1)
    error = 2 * np.sqrt(S * (1 - S)) * angle + pilot.squared_error
    if groups.any(axis=0).all():  # a surrogate that is flat, but not surely so, ranks nothing
        error[:, :, (S[1] == 0).all(axis=0) & (pilot.squared_error > FLAT**2)] = np.inf
    error[:, ~(groups & np.less(*surface.inputs.support)).any(axis=1)] = 0  # of inputs that are fixed
    result = SobolResult(*map(surface.shaped, exact))
    result.standard_error = surface.shaped(np.hypot(error, sampling))
    names = [", ".join(np.array(surface.inputs.labels)[group]) for group in groups]
    result.labels = {field: [names, surface.labels] for field in SobolIndices._fields}
    result.question = Question.about(surface, accuracy_goal)
    return result
