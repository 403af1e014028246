"""A small network, and the measures that the tests of NestedGP share."""

import copy
import functools

import numpy as np

from nested_gp import Code, NestedGP

TIMES = np.linspace(0, 1, 40)
INPUTS = {"a": (0, 1), "b": (0, 1)}
CODES = [
    Code("source", lambda a, b: np.sin(3 * a + b * a) + b**2, ("a", "b"), cost=2.0),
    Code("branch", lambda source: np.cos(3 * source), ("source",)),
    Code("join", lambda source, branch: source * branch + np.exp(-source), ("source", "branch")),
]


def points(n, d=2, seed=0):
    return np.random.default_rng(seed).random((n, d))


def run(codes, X, names=INPUTS):
    values = dict(zip(names, X.T, strict=True))
    for code in codes:
        values[code.name] = code.function(*(values[name] for name in code.inputs))
    return values


def error(predicted, y):
    return np.sqrt(np.mean((predicted - y) ** 2)) / y.std()


def coverage(posterior, y):
    return np.mean(np.abs(posterior.mean - y) <= 1.96 * posterior.std)


def without_functions(codes):
    return [code._replace(function=None) for code in codes]


TEST = points(500, seed=99)
TRUTH = run(CODES, TEST)["join"]


@functools.cache
def first_model():
    model = NestedGP(INPUTS, CODES)
    return model.fit(model.sample(14))


def fresh_model():
    """The network fitted to 14 runs, which a test may change."""
    return copy.deepcopy(first_model())
