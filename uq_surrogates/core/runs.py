"""Calling a simulator, and keeping every run."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from uq_surrogates.core.tables import Array, Indices, finite_rows

Shape = tuple[int, ...]  # of one run's result: () or (m,)
Keys = Callable[[Array], Sequence[Hashable]]


def exact_keys(X: Array) -> list[bytes]:
    return [row.tobytes() for row in X + 0.0]  # adding 0 turns -0 into 0


def real_numbers(result: Any) -> Array | None:
    """The result as floats, with NaN for complex and masked entries. None if it is not an array of numbers."""
    try:
        array: Any = np.ma.asarray(result)
        if array.dtype.kind in "mM":
            return None
        array = array.astype(complex if array.dtype.kind in "cO" else float).filled(np.nan)
    except (TypeError, ValueError, OverflowError):
        return None
    return np.where(array.imag == 0, array.real, np.nan)


def read_results(result: Any, n: int, shape: Shape | None, label: str) -> Array:
    """What a simulator gave for n points, as (n,) or (n, m) floats, with NaN in each row that failed.

    A row fails if it is not real, or has another length than `shape`: that of earlier runs or, if None, of most rows.
    """
    values = real_numbers(result)
    if values is None:
        rows = result if isinstance(result, list | tuple) else np.atleast_1d(np.asarray(result, dtype=object))
        values = stack_rows([real_numbers(row) for row in rows], shape)
    if n == 1 and values.shape[:1] != (1,):  # a batch of one may come back squeezed
        values = values[None]
    if values.shape[:1] == (n,) and not np.isfinite(values).any():  # failures tell nothing of the shape
        return np.full((n, *(shape or ())), np.nan)
    expected = (n, *(values.shape[1:2] if shape is None else shape))
    if values.shape[:1] != (n,) or values.size != np.prod(expected) or 0 in expected[1:]:
        raise ValueError(
            f"{label} gave shape {values.shape} for {n} points: it must return real numbers, a row per run, "
            f"of shape ({n},) or ({n}, m), with the same m in every run"
        )
    return values.reshape(expected)


def stack_rows(rows: list[Array | None], shape: Shape | None) -> Array:
    """The rows that have the right size, and NaN in place of the others."""
    if shape is None:
        shapes = Counter(row.shape for row in rows if row is not None and np.isfinite(row).any())
        shape = max(shapes, key=lambda each: (shapes[each], each), default=())
    stack = np.full((len(rows), *shape), np.nan)
    for i, row in enumerate(rows):
        if row is not None and row.size == np.prod(shape):
            stack[i] = row.reshape(shape)
    return stack


class Ledger(NamedTuple):
    """The runs at one moment. It is replaced whole, so that an interrupt never leaves half an entry."""

    X: list[Array]  # in batches
    y: Array
    rows: dict[Hashable, int]  # the first run at each point


class Runs:
    """Every finished run of one simulator, whose points have d numbers.

    `label` names the simulator in messages. `keys` says which points are the same; it must pickle.
    """

    def __init__(self, d: int, label: str = "the function", keys: Keys = exact_keys) -> None:
        self.label = label
        self.keys = keys
        self._ledger = Ledger([np.empty((0, d))], np.empty(0), {})
        self._unread: list[tuple[Array, Any]] = []  # a batch that has returned, but is not in the ledger yet

    def __len__(self) -> int:
        return len(self.y)

    @property
    def X(self) -> Array:
        """The points, (n, d), in the order of their runs: a new array."""
        return np.concatenate(self._current().X)

    @property
    def y(self) -> Array:
        """Their results, (n,) or (n, m) as the simulator gave them."""
        return self._current().y

    @property
    def shape(self) -> Shape | None:
        """That of one result, or None before the first."""
        return self.y.shape[1:] if len(self) else None

    def find(self, X: Array) -> Indices:
        """The row of a run at each point, or -1 where there is none."""
        index = self._current().rows
        return np.array([index.get(key, -1) for key in self.keys(X)], dtype=np.intp)

    def missing(self, X: Array) -> Array:
        """The points that have no run, each once."""
        index = self._current().rows
        rows = {key: i for i, key in enumerate(self.keys(X)) if key not in index}
        return X[list(rows.values())]

    def call(self, function: Callable[[Array], Any], X: Array) -> Array:
        """Run the function at the points that have no run, in one batch. Returns the points that failed."""
        X = self.missing(X)
        if len(X) == 0:
            return X
        # No line of Python, and so no Ctrl-C, can come between the function's return and this list.
        self._unread.extend(zip([X], map(function, [X.copy()]), strict=False))
        return self._read_unread()

    def add(self, X: Array, results: Any) -> Array:
        """Record runs made elsewhere. Returns the points that failed.

        Replicates all count, but a batch that is added a second time adds nothing.
        """
        self._read_unread()
        return self._record(X, results)

    def __getstate__(self) -> dict[str, Any]:
        self._read_unread()
        return vars(self)

    def _current(self) -> Ledger:
        if self._unread:
            self._read_unread()
        return self._ledger

    def _read_unread(self) -> Array:
        """Record the batch that an interrupt may have left. Returns the points in it that failed."""
        if not self._unread:
            return self._ledger.X[0]
        X, results = self._unread[0]
        if isinstance(results, Iterator):  # such as a pool's map: what it yields is kept as it comes
            finished: list[Any] = []
            try:
                finished.extend(results)
            finally:
                self._unread[0] = (X, finished + [None] * (len(X) - len(finished)))
            return self._read_unread()
        try:
            failed = self._record(X, results)
        except ValueError:
            self._unread.clear()
            raise
        self._unread.clear()
        return failed

    def _record(self, X: Array, results: Any) -> Array:
        batches, y, index = self._ledger
        values = read_results(results, len(X), y.shape[1:] if len(y) else None, self.label)
        finished = finite_rows(values)
        points, values = self._without_recorded(X[finished], values[finished])
        if len(points):
            added = dict(zip(self.keys(points), range(len(y), len(y) + len(points)), strict=True))
            self._ledger = Ledger([*batches, points], np.concatenate([y, values]) if len(y) else values, added | index)
        return X[~finished]

    def _without_recorded(self, X: Array, values: Array) -> tuple[Array, Array]:
        """Leave out each run as many times as the ledger has it already.

        A random simulator of few outcomes, such as pass or fail, repeats a run by chance. So a batch of its runs is
        new, unless it is long enough to be the whole table again.
        """
        batches, y, index = self._ledger
        keys = self.keys(X)
        if not any(key in index for key in keys):
            return X, values
        recorded = Counter(zip(self.keys(np.concatenate(batches)), exact_keys(y), strict=True))
        is_random = len(recorded) > len(index)
        few_outcomes = len(set(exact_keys(y))) < len(recorded)
        if is_random and few_outcomes and len(X) < len(y):
            return X, values
        new = []
        for run in zip(keys, exact_keys(values), strict=True):
            recorded[run] -= 1
            new.append(recorded[run] < 0)
        return X[new], values[new]
