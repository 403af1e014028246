"""Moments, indices and probabilities of surfaces whose answers are known."""

import pickle

import numpy as np
import pytest
from scipy import special, stats

from uq_surrogates.answers.indices import sobol_indices
from uq_surrogates.answers.moments import moments
from uq_surrogates.answers.probability import probability
from uq_surrogates.core.inputs import read_inputs
from uq_surrogates.core.model import Belief, Model
from uq_surrogates.core.surface import Surface

NORMAL = stats.norm()


class Known(Model):
    def __init__(self, function, std, n_errors):
        self.function = function
        self.std = std
        self.n_errors = n_errors

    def mean(self, X):
        return 1.0 * self.function(X).reshape(len(X), -1)

    def belief(self, X):
        mean = self.mean(X)
        return Belief.normal(mean, np.full_like(mean, self.std))


def surface(function, inputs, std=0.0, n_errors=100):
    shape = function(np.ones((1, len(inputs)))).shape[1:]
    return Surface(Known(function, std, n_errors), read_inputs(inputs), shape, 0)


def holds(result, truth):
    low, high = result.confidence_interval()
    return (np.array(low) <= truth).all() and (truth <= np.array(high)).all()


@pytest.mark.parametrize(
    ("function", "sigma", "exact", "first"),
    [
        (np.prod, 1, (np.e, np.e**4 - np.e**2), 1 / (np.e + 1)),
        (np.sum, 1.5, (2 * np.exp(1.125), 2 * (np.exp(4.5) - np.exp(2.25))), 0.5),
    ],
)
def test_long_tails_are_integrated(function, sigma, exact, first):
    model = surface(lambda X: function(X, axis=1), [stats.lognorm(sigma)] * 2)
    np.testing.assert_allclose(moments(model), exact, rtol=1e-3)
    np.testing.assert_allclose(sobol_indices(model), [[first] * 2, [1 - first] * 2], atol=5e-3)


def test_the_indices_of_a_rare_event_lie_between_0_and_1():
    first, total = sobol_indices(surface(lambda X: X[:, 0] + X[:, 1] > 6, [NORMAL] * 3))
    np.testing.assert_allclose(total, [1, 1, 0], atol=0.06)
    assert (first >= 0).all() and (total <= 1).all()


def test_each_output_has_its_own_answers_in_its_own_units():
    model = surface(
        lambda X: np.c_[1e-150 * X[:, 0], 1e9 + X[:, 1], np.full(len(X), 0.1)], [(0, 1), stats.randint(0, 2)]
    )
    np.testing.assert_allclose(moments(model), [[5e-151, 1e9 + 0.5, 0.1], [1e-300 / 12, 0.25, 0]], rtol=1e-4)
    np.testing.assert_allclose(sobol_indices(model), [np.eye(2, 3)] * 2, atol=1e-3)
    np.testing.assert_allclose(probability(model, [9e-151, 1e9, 1], None).value, [0.1, 0.5, 0], atol=2e-3)


@pytest.mark.parametrize(
    ("margin", "inputs", "exact"),
    [
        (lambda X: 5.2 - X.sum(1) / np.sqrt(20), [NORMAL] * 20, special.ndtr(-5.2)),
        (lambda X: 12.5 - np.abs(X.prod(1)), [NORMAL] * 2, 8.035e-7),
        (lambda X: 5 - np.abs(X).max(1), [NORMAL] * 5, 10 * special.ndtr(-5)),
        (lambda X: 50 - (X**2).sum(1), [NORMAL] * 10, stats.chi2(10).sf(50)),
        (lambda X: X.sum(1) - 0.01, [(0, 1)] * 3, 1e-6 / 6),
        (lambda X: np.sign(5 - X[:, 0]), [NORMAL] * 4, special.ndtr(-5)),
    ],
    ids=["20 inputs", "four regions", "ten regions", "a shell", "a corner", "a cliff"],
)
def test_rare_events_are_found_in_all_their_regions(margin, inputs, exact):
    result = probability(surface(margin, inputs), None, 0)
    assert result.value == pytest.approx(exact, rel=0.05)
    low, high = result.confidence_interval(0.999)
    assert 0.8 * exact < low.value < exact < high.value < 1.2 * exact


def test_two_thresholds_give_the_range_between_them():
    model = surface(lambda X: X[:, 0], [(0, 1)])
    assert probability(model, 0.2, 0.5).value == pytest.approx(0.3, abs=1e-3)
    for above, below in (0.5, 0.2), (None, None), (np.nan, None), ([1, 2], None):
        with pytest.raises(ValueError, match="above"):
            probability(model, above, below)


def test_the_interval_of_a_probability_holds_a_shift_of_most_of_an_error_bar():
    low, high = probability(surface(lambda X: X[:, 0], [NORMAL], std=0.1), 3, None).confidence_interval()
    assert special.ndtr(-3.2) < low.value < special.ndtr(-3.08)
    assert special.ndtr(-2.92) < high.value < special.ndtr(-2.8)


def test_intervals_hold_a_biased_surrogate_and_close_in_with_its_error():
    widths = []
    for bias in 0.3, 0.01:
        model = surface(lambda X, bias=bias: X @ [1 + bias, 1] + bias, [NORMAL] * 2, std=1.5 * bias, n_errors=1)
        assert holds(moments(model), [0, 2])
        assert holds(sobol_indices(model), 0.5)
        widths.append(np.ptp(sobol_indices(model).confidence_interval(), axis=0).max())
    assert widths[1] < widths[0] / 10


def test_a_flat_surrogate_that_is_unsure_ranks_nothing():
    low, high = sobol_indices(surface(lambda X: np.ones(len(X)), [NORMAL] * 2, std=0.1)).confidence_interval()
    np.testing.assert_equal([low.total, high.total], [[0, 0], [1, 1]])


def test_results_pickle_with_their_intervals_and_refuse_a_level_in_percent():
    model = surface(lambda X: X.sum(1), [NORMAL] * 2, std=0.1)
    for result in moments(model), sobol_indices(model), probability(model, 1, None):
        np.testing.assert_equal(pickle.loads(pickle.dumps(result)).confidence_interval(), result.confidence_interval())
        with pytest.raises(ValueError, match="confidence_level"):
            result.confidence_interval(95)


def test_a_rare_mode_in_larger_units_than_another_is_not_lost():
    def margin(X):
        return np.minimum(1000 * (4.5 - X[:, :8].sum(1) / np.sqrt(8)), 4.7 - X[:, 8:].sum(1) / np.sqrt(8))

    result = probability(surface(margin, [NORMAL] * 16), None, 0)
    assert result.value == pytest.approx(special.ndtr([-4.5, -4.7]).sum(), rel=0.08)
