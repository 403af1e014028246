"""Tables as users hold them, read into arrays of finite floats or refused with the rows at fault."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]  # of floats
Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]

TINY = 1e-300  # keeps a division or a logarithm finite
UNSTEADY = 1e-3  # values closer than this share of their column's widest gap, and a tenth of it of the range, are one
ROWS_SHOWN = 10  # in a message
CHUNK_ROWS = 16_384  # enough to hide Python's overhead
CHUNK_NUMBERS = 2**20  # 8 MB, so that wide rows make short chunks


def name_rows(bad: Mask) -> str:
    """The rows that hold a True, in words."""
    rows = np.unique(np.nonzero(bad)[0])
    return f"{len(rows)} rows, {rows[:ROWS_SHOWN].tolist()}"


def read_numbers(values: Any, label: str, missing: bool = False) -> Array:
    """An array of finite floats, or NaN if some may be `missing`. `label` names the argument in a refusal."""
    try:
        if isinstance(values, list | tuple) and any(isinstance(row, np.ma.MaskedArray) for row in values):
            values = np.ma.asarray(values)
        array = np.atleast_1d(np.asarray(values))
        kinds = {array.dtype.kind}
        if array.dtype == object:
            kinds = {np.dtype(cls).kind for cls in set(map(type, array.flat))}
        if kinds & {"m", "M"}:
            raise TypeError("it holds times, whose unit is ambiguous: convert them, for instance to seconds")
        if "c" in kinds:
            raise TypeError("it is complex")
        array = array.astype(float, copy=False)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{label} must be a rectangular array of real numbers, with no text, times or blanks: {error}"
        ) from None
    if np.ma.is_masked(values):
        array = np.where(np.ma.getmask(values), np.nan, array)
    bad = np.isinf(array) if missing else ~np.isfinite(array)
    if bad.any():
        raise ValueError(f"{label} has {'' if missing else 'NaN or '}inf in {name_rows(bad)}: mend or remove them")
    return array


def row_names(row: Any) -> list[Any] | None:
    """The labels of a dict, a Series or a named tuple. None if it has none but its positions."""
    labels = list(row.keys() if hasattr(row, "keys") else getattr(row, "_fields", []))
    return None if labels == list(range(len(labels))) else labels


def column_names(X: Any) -> list[Any] | None:
    """The names in a DataFrame, a dict of columns, a record array or a list of labelled rows; else None."""
    if hasattr(X, "columns"):
        return list(X.column_names if hasattr(type(X), "column_names") else X.columns)  # Arrow's columns are arrays
    if isinstance(X, Mapping):
        return list(X)
    if isinstance(X, np.ndarray) and X.dtype.names:
        return list(X.dtype.names)
    if isinstance(X, list | tuple) and X:
        return row_names(X[0])
    return None


def check_names(names: Sequence[Any], found: Sequence[Any], label: str) -> None:
    """Refuse a table in which a name is missing, or stands twice."""
    counts = Counter(found)
    missing = [name for name in names if counts[name] == 0]
    if missing:
        raise ValueError(f"{label} lacks the columns {missing}: it has {list(found)}")
    repeated = [name for name, count in counts.items() if count > 1 and name in names]
    if repeated:
        raise ValueError(f"{label} has several columns named {repeated}: give each its own name")


def pick_from_row(row: Any, names: Sequence[Any], label: str) -> Any:
    """A row's values in the order of the names, if it is labelled."""
    found = row_names(row)
    if found is None:
        return row
    check_names(names, found, label)
    return [row[name] if hasattr(row, "keys") else getattr(row, name) for name in names]


def pick_columns(X: Any, names: Sequence[Any], label: str, missing: bool = False) -> Any:
    """The named columns of X, in that order. What has no names is returned as it is."""
    if isinstance(X, list | tuple):
        plain = set(map(type, X)) <= {list, tuple, np.ndarray, float, int}
        return X if plain else [pick_from_row(row, names, label) for row in X]
    found = column_names(X)
    if found is None:
        return X
    check_names(names, found, label)
    for name in names[1:] if isinstance(X, Mapping) else []:
        check_row_labels(X[names[0]], X[name], f"the columns {names[0]!r} and {name!r} of {label}")
    columns = [read_numbers(X[name], f"column {name!r} of {label}", missing) for name in names]
    if len({column.shape for column in columns}) > 1:
        raise ValueError(f"the columns of {label} differ in shape: {[column.shape for column in columns]}")
    return np.column_stack(columns)


def read_points(X: Any, d: int | None = None, names: Sequence[Any] | None = None, label: str = "X") -> Array:
    """X as an (n, d) array. Columns are taken by name where both sides have names. d=None takes any width."""
    names = names or column_names(X)
    X = read_numbers(pick_columns(X, names, label) if names else X, label)
    if d is None:
        d = max(X.shape[1], 1) if X.ndim > 1 else 1
    if X.ndim == 1 and (d == 1 or X.size == 0):
        return X.reshape(-1, d)
    if X.ndim != 2 or X.shape[1] != d:
        hint = "is it transposed?" if X.ndim == 2 and len(X) == d else "give one row per point"
        raise ValueError(f"{label} has shape {X.shape}, not (n, {d}): {hint}")
    return X


def read_outputs(y: Any, X: Array, label: str = "y", names: Sequence[Any] | None = None) -> Array:
    """The outputs at the points X, as an (n,) or (n, m) array, by name where both sides have names."""
    y = read_numbers(pick_columns(y, names, label) if names else y, label)
    if y.ndim > 2 or len(y) != len(X) or 0 in y.shape[1:]:
        transposed = len(y) in X.shape[1:] or len(X) in y.shape[1:]
        hint = "is one transposed?" if transposed else "give a row of each per run"
        raise ValueError(f"X has shape {X.shape} and {label} {y.shape}, not (n, d) and (n,) or (n, m): {hint}")
    return y


def check_row_labels(X: Any, y: Any, label: str = "X and y") -> None:
    """Refuse two pandas tables whose row labels disagree. An index that was reset pairs by position."""
    X = next(iter(X.values()), None) if isinstance(X, Mapping) else X
    if not (hasattr(X, "iloc") and hasattr(y, "iloc")) or len(X) != len(y) or X.index.equals(y.index):
        return
    if set(X.index) == set(y.index):
        raise ValueError(f"{label} have the same row labels in another order: align them, as in y.loc[X.index]")
    if list(range(len(X))) not in (list(X.index), list(y.index)):
        rows = name_rows(np.asarray(X.index, object) != np.asarray(y.index, object))
        raise ValueError(f"{label} have different row labels in {rows}: keep the same rows of both, or reset an index")


def read_count(n: Any, label: str, least: int = 0, most: float = np.inf) -> int:
    if not isinstance(n, int | np.integer) or not least <= n <= most:
        limits = f"from {least} to {most}" if most < np.inf else f"of {least} or more"
        raise ValueError(f"{label} must be an integer {limits}, not {n!r}")
    return int(n)


def read_seed(seed: Any) -> int:
    """A whole number. None draws a fresh one."""
    if seed is None:
        return int(np.random.default_rng().integers(2**32))
    return read_count(seed, "seed")


def finite_rows(values: Array) -> Mask:
    return np.asarray(np.isfinite(values).all(axis=tuple(range(1, values.ndim))))


def varies(table: Array) -> Mask:
    """The columns whose values differ by more than rounding."""
    return np.ptp(table, axis=0) > 4 * np.spacing(np.abs(table).max(axis=0))


def ranks(table: Array) -> Indices:
    """Each entry's rank among its column's distinct values. Those of a grid may be a little unsteady."""
    order = np.argsort(table, axis=0)
    gaps = np.diff(np.take_along_axis(table, order, 0), axis=0)
    least = np.minimum(UNSTEADY * gaps.max(axis=0, initial=0), UNSTEADY / 10 * np.ptp(table, axis=0))
    distinct = gaps > least + 4 * np.spacing(np.abs(table).max(axis=0))
    ranks = np.zeros_like(order)
    np.put_along_axis(ranks, order[1:], distinct.cumsum(axis=0), 0)
    return ranks


def own_size(table: Array) -> Array:
    """The unit of a column that never varied."""
    sizes = np.abs(table).max(axis=0)
    return np.where(sizes > 0, sizes, 1)


def warn_if_constant(y: Array) -> None:
    """Say what is ambiguous about runs that are all equal. It is called by a model's `fit`."""
    if not varies(y).any():
        warnings.warn(
            f"all {len(y)} runs gave the same value, so the model is constant: "
            "the simulator may be too, or may differ in cases too rare for that many runs to meet",
            stacklevel=3,
        )


def chunks(n: int, width: int = 1) -> Iterator[slice]:
    """Slices that cover n rows, each of which takes `width` numbers to work on. There is always one."""
    size = min(CHUNK_ROWS, 1 + CHUNK_NUMBERS // width)
    for start in range(0, max(n, 1), size):
        yield slice(start, start + size)


def by_chunks(function: Callable[[Array], NDArray[Any]], X: Array, width: int = 1) -> NDArray[Any]:
    """function(X), a few rows at a time, so that only the result grows with len(X)."""
    for rows in chunks(len(X), width):
        part = function(X[rows])
        if rows.start == 0:
            result = np.empty((len(X), *part.shape[1:]), part.dtype)
        result[rows] = part
    return result
