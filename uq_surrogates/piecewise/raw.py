"""Release 0.1's readers and call forms, for the files of this folder that still use them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import stats

import meacd
from meacd import MAX_ENTRIES, Array, Mask, Range, n_terms

Inputs = Sequence[Any] | Mapping[str, Any]
FAR = 10_000


def gradients(x: Array, f: Array, n_neighbors: Range) -> Array:
    return meacd.gradients(x, f, meacd.nearest_neighbors(np.c_[x, f], n_neighbors[1]), n_neighbors)


def select_partition(x: Array, f: Array, merges: Array, n_elements: Range, degree: Range, tol: float) -> Any:
    A = meacd.design_matrix(x, max(meacd.usable_degrees(*x.shape, degree)))
    return meacd.select_partition(A, f, merges, x.shape[1], n_elements, degree, tol)


def _read_inputs(inputs: Inputs) -> tuple[list[str] | None, list[Any]]:
    """The inputs' names (None for a list) and their frozen distributions."""
    names = list(inputs) if isinstance(inputs, Mapping) else None
    if not np.iterable(inputs) or len(inputs) == 0:
        raise ValueError(f"inputs must be a list or a dict with one entry per input, not {inputs!r}")
    laws = []
    for name, law in inputs.items() if isinstance(inputs, Mapping) else enumerate(inputs):
        if np.shape(law) == (2,):
            low, high = _read_numbers(law, f"inputs[{name!r}]")
            if low >= high:
                raise ValueError(f"inputs[{name!r}] is a reversed or empty range, {law}: give (low, high)")
            law = stats.uniform(low, high - low)
        median = law.median() if isinstance(getattr(law, "dist", None), stats.rv_continuous) else np.nan
        if np.ndim(median) or not np.isfinite(median):
            raise ValueError(
                f"inputs[{name!r}] must be a (low, high) pair or a frozen continuous distribution "
                "with valid scalar parameters, such as scipy.stats.norm(0, 1)"
            )
        laws.append(law)
    return names, laws


def _read_numbers(values: ArrayLike, label: str) -> Array:
    """An array of finite floats, or an error that names the rows at fault."""
    try:
        array = np.atleast_1d(np.asarray(values))
        if array.dtype.kind == "c":
            raise TypeError("it is complex")
        array = array.astype(float, copy=False)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{label} must be a rectangular array of real numbers: {error}") from None
    if (bad := ~np.isfinite(array) | np.ma.getmask(values)).any():
        rows = np.unique(np.nonzero(bad)[0])
        raise ValueError(f"{label} has NaN or inf in {len(rows)} rows, {rows[:10].tolist()}: mend or remove them")
    return array


def _read_points(X: Any, d: int | None = None, names: list[str] | None = None) -> Array:
    """X as an (n, d) array, with a DataFrame's columns taken by name."""
    if names and hasattr(X, "columns"):
        if missing := [name for name in names if name not in X.columns]:
            raise ValueError(f"X lacks the columns {missing}: it has {list(X.columns)}")
        X = X[names]
    X = _read_numbers(X, "X")
    d = d or (X.shape[1] if X.ndim > 1 else 0) or 1
    if X.ndim == 1 and d == 1:
        return X[:, None]
    if X.ndim != 2 or X.shape[1] != d:
        hint = "is it transposed?" if X.ndim == 2 and len(X) == d else "give one row per point"
        raise ValueError(f"X has shape {X.shape}, not (n, {d}): {hint}")
    return X


def _read_count(n: Any, label: str, least: int = 0, most: float = np.inf) -> int:
    if not isinstance(n, int | np.integer) or not least <= n <= most:
        limits = f"from {least} to {most}" if most < np.inf else f"of {least} or more"
        raise ValueError(f"{label} must be an integer {limits}, not {n!r}")
    return int(n)


def _varies(table: Array) -> Mask:
    """The columns that differ by more than rounding."""
    return np.ptp(table, axis=0) > 4 * np.spacing(np.abs(table).max(0))


def _by_chunks(function: Callable[[Array], NDArray[Any]], x: Array) -> NDArray[Any]:
    return np.concatenate([function(x[rows]) for rows in _chunks(len(x))])


def _chunks(n: int, size: int = 16384) -> list[slice]:
    return [slice(start, start + size) for start in range(0, max(n, 1), size)]


def _read_runs(X: Any, y: ArrayLike, laws: list[Any] | None, names: list[str] | None) -> tuple[Array, Array]:
    X, y = _read_points(X, len(laws) if laws else None, names), _read_numbers(y, "y")
    if y.size == 0:
        raise ValueError("y is empty: give at least 3 runs")
    if y.ndim > 2 or len(y) != len(X):
        hint = "is one transposed?" if len(y) in X.shape[1:] or len(X) in y.shape[1:] else "give a row of each per run"
        raise ValueError(f"X has shape {X.shape} and y {y.shape}, not (n, d) and (n,) or (n, m): {hint}")
    if max(np.abs(X).max(), np.abs(y).max()) > 1e100:
        raise ValueError("X or y exceeds 1e100: remove the runs that failed, or change the units")
    if X.shape[1] > 40:
        raise ValueError(f"X has {X.shape[1]} columns, but at most 40 inputs are supported")
    for m, law in enumerate(laws or []):
        (low, high), rounding = law.support(), min(1e-7 * np.abs(X[:, m]).max(), 1e-3 * np.ptp(X[:, m]))
        if len(rows := np.flatnonzero((X[:, m] < low - rounding) | (X[:, m] > high + rounding))):
            raise ValueError(
                f"X is outside the support [{low:g}, {high:g}] of input {names[m] if names else m!r} "
                f"in {len(rows)} rows, {rows[:10].tolist()}: widen the input or remove them"
            )
    return X, y


def _read_range(pair: Any, label: str, least: int) -> Range:
    if np.shape(pair) != (2,) or _read_count(pair[0], label, least) > _read_count(pair[1], label, least):
        raise ValueError(f"{label} is {pair!r}, reversed or not a pair: give (least, most), such as (2, 2)")
    return int(pair[0]), int(pair[1])


def _check_size(N: int, degree: int, d: int) -> None:
    if N * (M := n_terms(degree, d)) > MAX_ENTRIES:
        raise ValueError(f"degree {degree} in {d} inputs makes a {N} x {M} design matrix, too large: lower the degree")
