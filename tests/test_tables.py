"""Tables as users hold them, with their repeated rows."""

import numpy as np
import pandas as pd
import pytest

from meacd import sample
from uq_surrogates.core.repeats import merge_repeats
from uq_surrogates.core.tables import read_numbers, read_points

FRAME = pd.DataFrame({"remark": ["ok", None], "b": [3, 4], "a": [1.0, 2.0]})
SECONDS = pd.Series(pd.to_timedelta([1, None], unit="s"))


@pytest.mark.parametrize(
    "X",
    [
        FRAME,
        FRAME.convert_dtypes(),
        FRAME.to_dict("list"),
        FRAME.to_dict("records"),
        FRAME.to_records(),
        [row for _, row in FRAME.iterrows()],
        list(FRAME.itertuples()),
        [[1, 3], FRAME.iloc[1]],
        [pd.Series([1, 3]), ("2", "4")],
    ],
)
def test_columns_are_read_by_name(X):
    np.testing.assert_equal(read_points(X, 2, ["a", "b"]), [[1, 3], [2, 4]])


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (FRAME.set_axis(["a", "b", "a"], axis=1), "several columns named"),
        (FRAME[["a"]], r"lacks the columns \['b'\]"),
        ([{"a": 1}], r"lacks the columns \['b'\]"),
        (FRAME.assign(a=SECONDS), "column 'a'.*times"),
        (FRAME.assign(a=pd.Timestamp("2020")), "column 'a'.*times"),
        (FRAME.assign(b=[1, np.nan]), r"column 'b'.* \[1\]"),
        (np.ones((2, 5)), "transposed"),
    ],
)
def test_an_ambiguous_table_is_refused(X, message):
    with pytest.raises(ValueError, match=message):
        read_points(X, 2, ["a", "b"])


@pytest.mark.parametrize(
    "y", [SECONDS, SECONDS.to_numpy(), [1.0, np.timedelta64(1, "ns")], [1j, 2], np.ma.array([1, 2], mask=[0, 1])]
)
def test_what_is_no_real_number_is_refused(y):
    with pytest.raises(ValueError, match=r"^y "):
        read_numbers(y, "y")


@pytest.mark.parametrize("store", [lambda a: a, lambda a: a.round(6), lambda a: a.round(4), np.float32])
@pytest.mark.parametrize("d", [1, 3, 12])
def test_runs_stored_twice_count_once_with_all_their_digits(store, d):
    X = np.pi * sample(60, [(0, 1)] * d, seed=0)
    Y = np.sin(X.sum(axis=1, keepdims=True))
    table, points = merge_repeats(np.r_[store(X), X], np.r_[store(Y), Y])
    np.testing.assert_equal(table, merge_repeats(X, Y)[0])
    np.testing.assert_equal(table.X[points], np.r_[X, X])


def test_replicates_all_count_even_with_equal_values():
    table, _ = merge_repeats(np.repeat([[0.0], [1.0]], 10, axis=0), (np.arange(20) == 0)[:, None] * 1.0)
    np.testing.assert_allclose(table.Y[:, 0], [0.1, 0])
    np.testing.assert_equal(table.counts, 10)
    np.testing.assert_allclose(table.scatter[:, 0], [0.9, 0])


def test_close_runs_are_not_copies_if_they_straddle_a_jump_or_crowd_by_design():
    x = np.r_[np.linspace(0, 1, 20), 0.5 - 1e-6, 0.5 + 1e-6][:, None]
    assert len(merge_repeats(x, (x > 0.5) * 1.0)[0].X) == 22
    x = np.geomspace(1e-9, 1, 3000)[:, None]
    assert len(merge_repeats(x, np.log(x))[0].X) == 3000
