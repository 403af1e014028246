"""Random problems over sizes, outputs, laws and noise: no fit collapses, and none is sure of a wrong answer."""

import numpy as np
import pytest
from scipy import stats

from meacd import MEACD, sample
from nested_gp import GP

SHAPES = [np.square, np.exp, np.arctan, np.cos, np.abs, np.sign]
LAWS = [stats.uniform(-1, 2), stats.norm(0, 0.5), stats.beta(2, 5, -0.6, 2), stats.gumbel_r(-0.2, 0.3)]
N_PROBLEMS = 16
EXACT = 1e-3  # errors below this count as equal


def problem(seed):
    """Sums of terms of one or two inputs: (function, inputs, runs, noise over the standard deviation)."""
    rng = np.random.default_rng(seed)
    d = rng.choice([1, 2, 4, 7, 12])
    m = rng.choice([1, 1, 2])
    shapes = rng.choice(SHAPES, size=2 * m)
    directions = np.zeros((d, 2 * m))
    for column in directions.T:
        column[rng.integers(d, size=2)] = rng.uniform(0.5, 1.2, 2)

    def function(X):
        terms = [shape(t) for shape, t in zip(shapes, (X @ directions).T, strict=True)]
        return np.transpose(terms[:m]) + np.transpose(terms[m:])

    return function, [rng.choice(LAWS)] * d, int(rng.integers(30, 50) + 6 * d), rng.choice([0, 0, 0.05])


def relative_error(predicted, y):
    return np.sqrt(np.mean(np.mean((predicted - y) ** 2, axis=0) / y.var(axis=0)))


@pytest.mark.parametrize("Model", [MEACD, GP])
def test_random_problems(Model):
    claims, held = [], []
    for seed in range(N_PROBLEMS):
        function, inputs, n, noise = problem(seed)
        X, X_new = sample(n, inputs, seed=seed), sample(4096, inputs, seed=99)
        truth = function(X_new)
        rng = np.random.default_rng(seed)
        y, y_new = (f + noise * truth.std(axis=0) * rng.normal(size=f.shape) for f in (function(X), truth))
        model = Model(inputs).fit(X, y)
        error = relative_error(model.predict(X_new), y_new)
        plane = np.c_[np.ones(len(X_new)), X_new] @ np.linalg.lstsq(np.c_[np.ones(n), X], y, rcond=None)[0]
        assert error < 1.25 * relative_error(plane, y_new), seed
        claims.append((model.error_ + EXACT) / (error + EXACT))
        low, high = model.moments().confidence_interval()
        slack = EXACT * truth.std(axis=0)  # for the sampling of the truth
        held.extend((low.mean - slack < truth.mean(axis=0)) & (truth.mean(axis=0) < high.mean + slack))
    assert np.mean(np.abs(np.log(claims)) < np.log(4)) >= 0.85
    assert np.mean(held) >= 0.9
