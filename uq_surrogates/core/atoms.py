"""Outputs that rest on a value, an *atom*: damage that is mostly 0, a saturation, a count.

A model scatters about an atom, if only by rounding, so a threshold on it would count half of its probability on the
wrong side. The threshold is moved off the atom, just far enough for the model to sort the runs as the simulator did.
"""

from typing import Any

import numpy as np

from uq_surrogates.core.tables import Array, varies

MIN_TIES = 3  # runs of one value that make it an atom
CLEARANCE = 3  # RMS errors, by which a threshold should clear the model's values for an atom
LEAST_ERROR = 1e-9  # of an output's range
ON_STEP = 1e-6  # the rounding of a count, in its steps


class Atoms:
    """From the runs Y, (R, m), and k versions of the model's own for each, (k, R, m), made without seeing it.

    In an output that `is_random`, how many runs pass a threshold is chance, and says nothing of the model. If its
    values are evenly spaced, as a count's are, the threshold goes midway between two.
    """

    def __init__(self, Y: Array, predicted: Array, is_random: Any = False) -> None:
        self.clearance = CLEARANCE * np.sqrt(np.mean((predicted - Y) ** 2, axis=(0, 1)))
        self.clearance += LEAST_ERROR * np.ptp(Y, axis=0)
        Y = np.sort(Y, axis=0)
        tied = (Y[MIN_TIES - 1 :] == Y[: 1 - MIN_TIES]).any(axis=0) & varies(Y)
        self.columns = {j: (Y[:, j], np.sort(predicted[:, :, j], axis=None)) for j in np.flatnonzero(tied).tolist()}
        self.is_random = tied & is_random
        self.steps = {}  # between the values of each count
        for j in self.columns:
            gaps = np.diff(np.unique(Y[:, j]))
            if np.allclose(gaps / gaps.min(), np.rint(gaps / gaps.min()), rtol=0, atol=ON_STEP):
                self.steps[j] = gaps.min()

    def _cleared(self, j: int, thresholds: Array, sign: int) -> Array:
        """For the event sign * y > sign * threshold in output j: the threshold, off the atom that it leaves out."""
        y, predicted = (sign * values[::sign] for values in self.columns[j])
        t = sign * thresholds
        least = t
        if j in self.steps:
            count = (t - y[0]) / self.steps[j]
            if self.is_random[j]:
                return sign * (y[0] + self.steps[j] * (np.floor(count + ON_STEP) + 0.5))
            is_a_value = np.abs(count - np.rint(count)) <= ON_STEP  # however few runs have it
            least = t + is_a_value * min(self.clearance[j], self.steps[j] / 2)
        k = np.searchsorted(y, t, side="right")  # the runs that are left out
        last = y[k - 1]
        is_atom = (k > 0) & (k - np.searchsorted(y, last) >= MIN_TIES)
        y = np.append(y, np.inf)
        next_is_atom = np.searchsorted(y, y[k], side="right") - k >= MIN_TIES
        halfway = (last + np.where(next_is_atom, y[k], y[(k + len(y) - 1) // 2])) / 2
        rank = k * len(predicted) // (len(y) - 1)
        below = predicted[rank - 1]
        above = np.append(predicted, np.inf)[rank]
        clear = np.minimum(np.maximum(below, last) + self.clearance[j], np.maximum((below + above) / 2, last))
        clear = np.maximum(np.minimum(clear, halfway), last + LEAST_ERROR * np.ptp(y[:-1]))
        return sign * np.where(is_atom, np.maximum(t, clear), least)

    def event(self, above: Array, below: Array) -> tuple[Array, Array]:
        """See `Model.event`."""
        above, below = np.array([above, below])
        for j in self.columns:
            for thresholds, sign in (above, 1), (below, -1):
                if np.isfinite(thresholds[j]):
                    y = self.columns[j][0]
                    inside = y[sign * y > sign * thresholds[j]][::sign]  # the nearest may be an atom too
                    moved = sign * self._cleared(j, thresholds[j], sign)
                    limit = sign * self._cleared(j, inside[0], -sign) if len(inside) else np.inf
                    is_limited = len(inside) >= MIN_TIES and inside[0] == inside[MIN_TIES - 1]
                    thresholds[j] = sign * (min(moved, limit) if is_limited else moved)
        return above, below

    def resting(self, values: Array) -> Array:
        """See `Model.resting`."""
        values = values.copy()
        for j, (y, _) in self.columns.items():
            if j in self.steps and self.is_random[j]:
                values[..., j] = y[0] + self.steps[j] * np.rint((values[..., j] - y[0]) / self.steps[j])
                continue
            atoms = np.unique(y[MIN_TIES - 1 :][y[MIN_TIES - 1 :] == y[: 1 - MIN_TIES]])
            lows, highs = (self._cleared(j, atoms, sign) for sign in (-1, 1))
            nearest = np.abs(values[..., j, None] - atoms).argmin(axis=-1)
            on_it = (lows[nearest] <= values[..., j]) & (values[..., j] <= highs[nearest])
            values[..., j] = np.where(on_it, atoms[nearest], values[..., j])
        return values
