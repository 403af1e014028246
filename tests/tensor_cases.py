"""Functions and helpers that the tests of TBCF share."""

import math
from functools import reduce

import numpy as np
from scipy import stats

UNIT = stats.uniform(-1, 2)
ISHIGAMI = [stats.uniform(-np.pi, 2 * np.pi)] * 3
BOREHOLE = [stats.norm(0.1, 0.0161812), stats.norm(7.71, 1.0056)] + [
    stats.uniform(low, high - low)
    for low, high in [(63070, 115600), (990, 1110), (63.1, 116), (700, 820), (1120, 1680), (9855, 12045)]
]


def ishigami(X):
    return np.sin(X[:, 0]) * (1 + 0.1 * X[:, 2] ** 4) + 7 * np.sin(X[:, 1]) ** 2


def borehole(X):
    x1, x2, x3, x4, x5, x6, x7, x8 = X.T
    log_ratio = x2 - np.log(x1)
    return 2 * np.pi * x3 * (x4 - x6) / (log_ratio * (1 + 2 * x7 * x3 / (log_ratio * x1**2 * x8) + x3 / x5))


def sine_of_sum(X):
    return np.sin(X.sum(axis=1))


def linear(d):
    return reduce(lambda left, leaf: (left, leaf), range(d))


def draw(laws, n=2000):
    rng = np.random.default_rng(1)
    return np.column_stack([law.rvs(n, random_state=rng) for law in laws])


def error(model, function, laws, n=2000):
    """The RMS error over the standard deviation, for the worst output."""
    X = draw(laws, n)
    y = function(X)
    return np.max(np.sqrt(np.mean((model.predict(X) - y) ** 2, axis=0)) / y.std(axis=0))


class Recorder:
    """A simulator that records its batches, and raises once when it has made `fail_after` runs."""

    def __init__(self, function, fail_after=math.inf, failure=OSError):
        self.function, self.fail_after, self.failure, self.batches = function, fail_after, failure, []

    @property
    def points(self):
        return [tuple(x) for batch in self.batches for x in batch]

    def __call__(self, X):
        if len(self.points) >= self.fail_after:
            self.fail_after = math.inf
            raise self.failure
        self.batches.append(X.copy())
        return self.function(X)
