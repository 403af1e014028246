"""What MEACD and GP have in common: scikit-learn's habits, pickles, uncovered laws and suggested runs."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.spatial.distance import cdist, pdist
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score

from meacd import MEACD, sample
from nested_gp import GP

SQUARE = [(0, 1)] * 2
X = sample(40, SQUARE, seed=0)
both = pytest.mark.parametrize("Model", [MEACD, GP])


def smooth(X):
    return np.sin(3 * X[:, 0]) + X[:, 0] * X[:, 1]


@both
def test_it_is_a_scikit_learn_regressor(Model):
    assert cross_val_score(Model(SQUARE), X, smooth(X), cv=3).min() > 0.99
    fitted = Model(seed=3).fit(X, smooth(X))
    assert fitted.n_features_in_ == 2
    assert clone(fitted).seed == 3
    with pytest.raises(ValueError, match="not fitted"):
        clone(fitted).predict(X)


def test_nested_parameters_are_read_and_set():
    model = MEACD().set_params(classifier__C=5, classifier=LogisticRegression())
    assert model.get_params()["classifier__C"] == 5
    with pytest.raises(ValueError, match="seed__C"):
        model.set_params(seed__C=1)


@both
def test_a_pickle_holds_no_random_state_and_gives_the_same_answers(Model):
    inputs = {"a": stats.beta(2, 2), "b": stats.make_distribution(stats.uniform)()}
    model = Model(inputs).fit(pd.DataFrame(X[:, ::-1], columns=["b", "a"]), smooth(X))
    stored = pickle.dumps(model)
    assert b"numpy.random" not in stored
    assert pickle.loads(stored).moments() == model.moments()


@both
def test_a_refused_table_leaves_the_earlier_fit(Model):
    model = Model(SQUARE).fit(X, smooth(X))
    before = model.predict(X)
    with pytest.raises(ValueError, match="outside the support"):
        model.fit(100 * X, smooth(X))
    np.testing.assert_equal(model.predict(X), before)


@both
def test_answers_speak_up_where_there_are_no_runs(Model):
    with pytest.warns(UserWarning, match="inputs' laws lies where there are no runs"):
        Model([(0, 1), (0, 3)]).fit(X, smooth(X)).moments()
    diagonal = X @ [[1, 1], [0, 0.1]]
    with pytest.warns(UserWarning, match="bounding box"):
        Model().fit(diagonal, smooth(diagonal)).probability(above=1)
    with pytest.raises(ValueError, match=r"columns \[1\] of X never varied"):
        Model(SQUARE).fit(X * [1, 0], smooth(X * [1, 0])).sobol_indices()


@both
def test_suggestions_are_new_and_keep_away_from_failures(Model):
    ran = X.sum(axis=1) < 1.3
    new = Model(SQUARE).fit(X[ran], smooth(X[ran])).suggest(10, avoid=X[~ran])
    assert pdist(np.r_[X, new]).min() > 1e-3
    assert (cdist(new, X[ran]).min(axis=1) < cdist(new, X[~ran]).min(axis=1)).all()


@both
def test_whole_number_inputs_get_whole_numbers_until_none_are_left(Model):
    runs = np.array([[0], [2], [4], [6]])
    model = Model([stats.randint(0, 7)]).fit(runs, runs[:, 0] ** 2)
    assert sorted(model.suggest(3)[:, 0]) == [1, 3, 5]
    with pytest.raises(ValueError, match="only 3"):
        model.suggest(4)


def test_runs_aimed_at_a_threshold_find_a_region_that_the_first_ones_hide():
    def margin(X):
        return np.minimum(3 - X[:, 0], 8 * (3 + X[:, 1]))

    inputs = [stats.norm()] * 2
    runs = sample(8, inputs, seed=0)
    model = GP(inputs).fit(runs, margin(runs))
    while len(runs) < 36:
        runs = np.vstack([runs, model.suggest(2, threshold=0)])
        model.fit(runs, margin(runs))
    exact = 1 - stats.norm.cdf(3) ** 2
    result = model.probability(below=0)
    low, high = result.confidence_interval()
    assert result.value == pytest.approx(exact, rel=0.1)
    assert exact / 2 < low.value < exact < high.value < 2 * exact


@both
def test_a_y_that_was_sorted_apart_from_its_X_is_refused(Model):
    with pytest.raises(ValueError, match="another order"):
        Model().fit(pd.DataFrame(X), pd.Series(smooth(X)).sort_values())


@pytest.mark.parametrize(("Model", "n"), [(MEACD, 50), (GP, 15)])
def test_the_tail_of_an_exponential_counts_in_the_interval_of_its_variance(Model, n):
    """MEACD takes it for the foot of a front, which levels off, and GP's bend goes on straight."""
    inputs = [stats.norm()] * 3
    rates = np.array([0.7, 0.4, 0.2])
    runs = sample(n, inputs, seed=n)
    low, high = Model(inputs).fit(runs, np.exp(runs @ rates)).moments().confidence_interval()
    assert low.variance < np.exp(rates @ rates) * np.expm1(rates @ rates) < high.variance
