"""Inputs with heavy tails, or spread over many decades, whose runs leave most of their range empty.

    squeeze(u) = asinh((u - centre) / width)

is linear near the centre and logarithmic far from it. A bend cannot do as much: it has one side, and starts from none.
"""

from typing import NamedTuple

import numpy as np

from uq_surrogates.core.tables import Array, Indices
from uq_surrogates.models.kriging.bends import Bent

WIDTHS = np.logspace(0, -14, 29)  # as shares of the range
MIN_GAIN = 0.3  # in log likelihood per run: about what an exponential law gains
MIN_VALUES = 10  # fewer show no tail


class Squeeze(NamedTuple):
    """Of some columns of x, each of which still spans [0, 1] afterwards."""

    columns: Indices
    centres: Array
    widths: Array

    def __call__(self, x: Array) -> Bent:
        offsets = x[:, self.columns] - self.centres
        low = np.arcsinh(-self.centres / self.widths)
        span = np.arcsinh((1 - self.centres) / self.widths) - low
        squeezed = Bent(x.copy(), np.ones_like(x))
        squeezed.value[:, self.columns] = (np.arcsinh(offsets / self.widths) - low) / span
        squeezed.slope[:, self.columns] = 1 / (np.hypot(offsets, self.widths) * span)
        return squeezed


NO_SQUEEZE = Squeeze(np.empty(0, int), np.empty(0), np.empty(0))


def find_squeeze(x: Array) -> Squeeze:
    """For each column that is far from normal, the squeeze about an end or the median that brings it nearest."""
    found = []
    for column, values in enumerate(map(np.unique, x.T)):
        if len(values) < MIN_VALUES:
            continue
        centres = np.array([values[0], np.median(values), values[-1]])
        offsets = (values - centres[:, None])[:, None]  # (centres, 1, values)
        widths = WIDTHS[:, None]
        log_slopes = -np.log(np.hypot(offsets, widths)).mean(axis=2)
        gains = log_slopes - np.log(np.arcsinh(offsets / widths).std(axis=2) / values.std())
        gains[np.sum(np.abs(offsets) <= widths, axis=2) < 2] = 0  # one value at the centre would gain without end
        centre, width = np.unravel_index(gains.argmax(), gains.shape)
        if gains.max() > MIN_GAIN:
            found.append((column, centres[centre], WIDTHS[width]))
    return Squeeze(*map(np.array, zip(*found, strict=True))) if found else NO_SQUEEZE
