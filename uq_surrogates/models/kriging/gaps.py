"""The error between the levels of an input that takes only a few values, as on a grid.

Each run there has neighbours at its own level, so neither the likelihood nor cross-validation sees that error. A
process along this input alone, with a run per level, does.
"""

import numpy as np

from uq_surrogates.core.tables import Array
from uq_surrogates.models.kriging.fit import Fit, rms
from uq_surrogates.models.kriging.kernels import Radial
from uq_surrogates.models.kriging.process import Model, Process, Sample

MAX_LEVELS = 16  # an input with more distinct values leaves no gaps worth a process of their own
MIN_LEVELS_TO_FIT = 6  # fewer cannot choose hyperparameters, and take these:
FIXED = Model(Radial(), np.array([-1, 0, 0.7, -40, 0]), 1)  # a length of 1/e of the range, a little rough, no noise
N_LINES = 8  # along the input, each through a run
DIGITS = 12  # values that agree to as many are one level
UNKNOWN_FROM = 0.25  # this far from two levels, the output may vary as much as it does elsewhere


class Gaps:
    """The gaps of one input. `size`, (m,), is the scale of their error in each output."""

    def __init__(self, process: Process, x: Array, column: int, levels: Array) -> None:
        self.column = column
        self.levels = levels
        self.along = None
        if len(levels) == 2:
            self.size = process.mean(x).std(axis=0)
            return
        rows = x[:: 1 + len(x) // N_LINES]
        lines = np.tile(rows, (len(levels), 1))
        lines[:, column] = np.repeat(levels, len(rows))
        profiles = process.mean(lines).reshape(len(levels), -1)
        sample = Sample(levels[:, None], profiles - profiles.min(axis=0), np.ones(len(levels), int), 0 * profiles)
        if len(levels) < MIN_LEVELS_TO_FIT:
            self.along = Process(FIXED, sample)
            sigma = self.along.sigma
        else:
            fit = Fit(sample, seed=0)
            self.along = fit.process
            sigma = fit.sigma
        self.size = rms(sigma.reshape(len(rows), -1), axis=0)

    def std(self, x: Array) -> Array:
        """The RMS error, (a, m), to add in quadrature to that of the process."""
        u = x[:, [self.column]]
        distance = np.abs(u - self.levels).min(axis=1)
        if self.along is not None:
            spread = np.sqrt(self.along.variance(self.along.to_runs(u)) + self.along.factor.noise)
        else:
            spread = np.minimum(distance / UNKNOWN_FROM, 1)
        return np.outer(spread * (distance > 10.0**-DIGITS), self.size)


def find_gaps(process: Process, x: Array) -> list[Gaps]:
    """Gaps for each input whose few levels are shared, on average, by two or more points."""
    most = min(MAX_LEVELS, max(len(x) // 2, 2))
    levels = [np.unique(column) for column in x.round(DIGITS).T]
    return [Gaps(process, x, column, values) for column, values in enumerate(levels) if len(values) <= most]
