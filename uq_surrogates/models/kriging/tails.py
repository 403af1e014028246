"""Inputs with heavy tails, or spread over many decades, whose runs leave most of their range empty.

    asinh((u - centre) / width)

is linear near the centre and logarithmic far from it. A bend cannot do as much: it has one side, and starts from none.
"""

import numpy as np

from uq_surrogates.core.tables import Array

Tails = dict[int, tuple[float, float]]  # the centre and the width, for some columns of x

WIDTHS = np.logspace(0, -14, 29)  # as shares of the range
HEAVY = 0.3  # a gain in log likelihood per run: about that of an exponential law
MIN_VALUES = 10  # fewer show no tail


def compress(x: Array, tails: Tails) -> Array:
    """x with these columns through their asinh, each of which still spans [0, 1] afterwards."""
    x = x.copy()
    for column, (centre, width) in tails.items():
        low, high = np.arcsinh([-centre / width, (1 - centre) / width])
        x[:, column] = (np.arcsinh((x[:, column] - centre) / width) - low) / (high - low)
    return x


def find_tails(x: Array) -> Tails:
    """For each column that is far from normal, the asinh about an end or the median that brings it nearest."""
    tails = {}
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
        if gains.max() > HEAVY:
            tails[column] = float(centres[centre]), float(WIDTHS[width])
    return tails
