"""Laws in every form that SciPy offers, and samples from them."""

import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import stats

from meacd import sample
from uq_surrogates.core.inputs import portable, read_inputs
from uq_surrogates.core.laws import exact_ppf, read_law

U = (np.arange(2000) + 0.5) / 2000
CONTINUOUS = {
    "normal": stats.norm(1e6, 2),
    "uniform": stats.uniform(2, 3),
    "poles at both ends": stats.beta(0.3, 0.3),
    "long tail": stats.lognorm(1.5),
    "heavy tails": stats.t(3),
    "six decades": stats.loguniform(1e-6, 1),
    "an empty bin": stats.rv_histogram(([1, 0, 2], [0.0, 1, 2, 3]), density=True),
    "newer": stats.Normal(mu=1, sigma=2),
    "newer, made": stats.make_distribution(stats.gamma)(a=2),
    "newer, truncated": stats.truncate(stats.Normal(), -1, 1),
    "newer, mixed": stats.Mixture([stats.Normal(), stats.Normal(mu=5)]),
}
DISCRETE = {
    "counts": stats.randint(2, 6),
    "unbounded": stats.poisson(3),
    "rarely 1": stats.bernoulli(0.001),
    "a catalogue": stats.rv_discrete(values=([0.5, 2, 7.5], [0.2, 0, 0.8])),
}


@pytest.mark.parametrize("given", CONTINUOUS.values(), ids=CONTINUOUS)
def test_a_table_has_the_quantiles_of_its_law(given):
    law = pickle.loads(pickle.dumps(read_law(given, "x")))
    exact = exact_ppf(given)(U)
    assert not law.discrete
    assert np.abs(law.ppf(U) - exact).mean() < 3e-5 * exact.std()
    assert np.abs(law.cdf(exact) - U).mean() < 1e-5


@pytest.mark.parametrize("given", DISCRETE.values(), ids=DISCRETE)
def test_a_discrete_law_keeps_its_values_and_masses(given):
    law = read_law(given, "x")
    np.testing.assert_allclose(law.masses, given.pmf(law.values), atol=1e-10)
    np.testing.assert_equal(law.ppf(U), given.ppf(U))
    np.testing.assert_equal(law.from_scores(law.to_scores(law.values)), law.values)


@pytest.mark.parametrize("given", [(2, 1), (0, np.inf), stats.norm, stats.norm(0, -1), stats.norm([0, 1]), "a", 3])
def test_what_is_no_law_is_named(given):
    with pytest.raises(ValueError, match=r"inputs\['b'\]"):
        read_inputs({"a": (0, 1), "b": given})


def test_portable_inputs_hold_no_random_state_and_mean_the_same():
    inputs = {"a": (0, 1), "b": CONTINUOUS["newer, made"], "c": stats.norm(), "d": stats.poisson(3)}
    stored = pickle.dumps(portable(inputs))
    assert b"random" not in stored
    np.testing.assert_allclose(sample(50, pickle.loads(stored), seed=0), sample(50, inputs, seed=0), atol=1e-6)


def test_reading_laws_in_threads_leaves_the_warning_filters_alone():
    before = list(warnings.filters)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda shape: read_inputs([stats.gamma(shape)]), range(1, 17)))
    assert warnings.filters == before


@pytest.mark.parametrize("seed", [None, 3])
def test_a_sample_is_stratified_finite_and_extends_a_shorter_one(seed):
    inputs = [stats.norm(), (0, 4096), stats.randint(0, 4)]
    X = sample(4096, inputs, seed=seed)
    assert np.isfinite(X).all()
    assert len(np.unique(X[1:, 1].astype(int))) == 4095
    np.testing.assert_allclose(np.bincount(X[:, 2].astype(int)), 1024, atol=1)
    np.testing.assert_equal(sample(100, inputs, seed=seed), X[:100])


def test_a_law_whose_far_tail_raises_is_read():
    class Fragile(stats.rv_continuous):
        def _cdf(self, x):
            return stats.norm.cdf(x)

        def _ppf(self, u):
            if (u < 1e-15).any():
                raise ValueError("no bracket")
            return stats.norm.ppf(u)

    np.testing.assert_allclose(read_law(Fragile()(), "x").ppf(U), stats.norm.ppf(U), atol=1e-9)
