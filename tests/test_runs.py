"""No run is lost, and none is made twice."""

import sys
from contextlib import suppress

import numpy as np
import pytest

from uq_surrogates.core.runs import Runs

X = np.arange(5.0)[:, None]


@pytest.mark.parametrize("row", [0, 3])
@pytest.mark.parametrize("failure", [np.nan, None, "diverged", -1.0, np.zeros(3), np.full(4, 1j), OSError(), [1, [2]]])
def test_one_bad_row_costs_no_other(failure, row):
    runs = Runs(1)
    failed = runs.call(lambda X: [failure if x == row else np.full(4, x) for x in X[:, 0]], X)
    np.testing.assert_equal(failed, [[row]])
    np.testing.assert_equal(runs.y, np.delete(X, row, axis=0).repeat(4, axis=1))


def test_the_real_values_of_a_complex_batch_are_kept():
    runs = Runs(1)
    np.testing.assert_equal(runs.call(lambda X: np.emath.sqrt(X[:, 0] - 1), X), [[0]])
    np.testing.assert_equal(runs.y, np.sqrt([0, 1, 2, 3]))


def test_a_point_is_run_once_whatever_the_function_does_to_it():
    seen = []

    def function(X):
        seen.extend(X[:, 0])
        X *= 2
        return X[:, 0]

    runs = Runs(1)
    runs.call(function, np.r_[X, -X[:1], X])
    runs.call(function, X + 1)
    assert seen == [0, 1, 2, 3, 4, 5]
    np.testing.assert_equal(runs.y[runs.find(X)], 2 * X[:, 0])


def test_replicates_count_but_a_batch_added_again_does_not():
    runs = Runs(1)
    for _ in range(2):
        runs.add(np.zeros((4, 1)), [0, 0, 0, 1])
    np.testing.assert_equal(runs.y, [0, 0, 0, 1])


def test_a_result_of_the_wrong_shape_is_named():
    with pytest.raises(ValueError, match=r"code 'a' gave shape \(2, 5\) for 5 points"):
        Runs(1, "code 'a'").call(lambda X: np.ones((2, 5)), X)


def test_what_a_pool_yielded_before_it_failed_is_kept():
    runs = Runs(1)
    with pytest.raises(ZeroDivisionError):
        runs.call(lambda X: (6 / (3 - x) for x in X[:, 0].tolist()), X)
    np.testing.assert_equal(runs.y, [2, 3, 6])


@pytest.mark.parametrize("lines", range(0, 45, 3))
def test_ctrl_c_at_any_line_after_the_return_loses_nothing(lines):
    left = None

    def function(X):
        nonlocal left
        left = lines
        return X[:, 0]

    def trace(frame, event, _):
        nonlocal left
        if left is not None and event == "line" and frame.f_globals["__name__"] == Runs.__module__:
            left -= 1
            if left < 0:
                raise KeyboardInterrupt
        return trace

    runs, before = Runs(1), sys.gettrace()
    with suppress(KeyboardInterrupt):
        sys.settrace(trace)
        runs.call(function, X)
    sys.settrace(before)
    np.testing.assert_equal((runs.X, runs.y), (X, X[:, 0]))


def test_replicates_of_pass_or_fail_count_when_told_one_at_a_time():
    runs = Runs(1)
    for i in range(100):
        runs.add(np.array([[i % 5.0]]), [i // 5 % 10 == 1])
    assert runs.y.mean() == pytest.approx(0.1)
    assert len(runs.add(runs.X, runs.y)) == 0
    assert len(runs) == 100
