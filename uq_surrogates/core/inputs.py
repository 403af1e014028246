"""The joint law of a study's inputs, and Sobol points that follow it."""

import functools
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
from scipy import special, stats
from scipy.sparse.csgraph import connected_components

import meacd
from uq_surrogates.core.dependence import MATRIX_ROUNDING, Rows, read_correlation
from uq_surrogates.core.laws import Law, Uniform, between, exact_ppf, read_law, weighted
from uq_surrogates.core.tables import (
    Array,
    Indices,
    column_names,
    name_rows,
    read_count,
    read_numbers,
    read_points,
    varies,
)

GivenInputs = Sequence[Any] | Mapping[str, Any]

MAX_SAMPLE = 2**28  # numbers: 2 GB
EXACT_ROWS = 2048  # of a sample take SciPy's own quantiles; further rows take the table's, in case those are slow
SHIFT = 1e-3  # the paper's ε: where a coordinate of 0 goes, which would be -inf for a normal input
STORED_DIGITS = 1e-6  # the relative rounding by which a stored run may lie outside its input's support


class Inputs(NamedTuple):
    """The maps to points X, (n, d), in physical units, from independent normal scores Z or probabilities U.

    The maps back take each input alone, and so undo no dependence.
    """

    names: list[Any] | None
    laws: list[Law]  # of each input alone
    correlation: Array | None = None  # (d, d), of the inputs' normal scores
    tables: tuple[Rows, ...] = ()  # of the inputs that are drawn together
    assumed: bool = False  # whether the runs' bounding box stands in for laws that were not given

    @property
    def labels(self) -> list[str]:
        return [str(name) for name in self.names] if self.names else [f"x{j}" for j in range(len(self.laws))]

    @property
    def blocks(self) -> Indices:
        """A number for each input, which those that depend on each other share."""
        linked = np.eye(len(self.laws), dtype=bool) if self.correlation is None else self.correlation != 0
        for table in self.tables:
            linked[np.ix_(table.columns, table.columns)] = True
        return connected_components(linked)[1]

    @property
    def support(self) -> Array:
        """The least and the greatest value of each input, (2, d)."""
        return np.transpose([law.support for law in self.laws])

    def position(self, key: Any, label: str) -> int:
        """That of an input, given its name or its position. `label` names the argument in a refusal."""
        if self.names and key in self.names:
            return self.names.index(key)
        if not isinstance(key, Integral) or key not in range(len(self.laws)):
            known = f"{self.names}, or their positions" if self.names else f"0 to {len(self.laws) - 1}"
            raise ValueError(f"{label} holds {key!r}, which is no input: the inputs are {known}")
        return int(key)

    def _map(self, method: str, points: Array) -> Array:
        columns = zip(self.laws, points.T, strict=True)
        return np.column_stack([getattr(law, method)(column) for law, column in columns])

    def from_scores(self, Z: Array) -> Array:
        if self.correlation is not None:
            Z = Z @ np.linalg.cholesky(self.correlation + MATRIX_ROUNDING * np.eye(len(self.laws))).T
        X = self._map("from_scores", Z)
        for table in self.tables:
            X[:, table.columns] = table.from_scores(Z[:, table.columns])
        return X

    def to_scores(self, X: Array) -> Array:
        return self._map("to_scores", X)

    def ppf(self, U: Array) -> Array:
        independent = self.correlation is None and not self.tables
        return self._map("ppf", U) if independent else self.from_scores(special.ndtri(U))

    def cdf(self, X: Array) -> Array:
        return self._map("cdf", X)

    def straighten(self, X: Array) -> Array:
        """Bounded inputs made uniform and others normal, with mean 0 and variance 1: where distances are measured."""
        bounded = np.isfinite(self.support).all(axis=0)
        return np.where(bounded, np.sqrt(12) * (self.cdf(X) - 0.5), self.to_scores(X))

    def nearest(self, X: Array) -> Array:
        """The points, with each value moved to the nearest that its input can take."""
        return self._map("nearest", X)

    def read_change(self, laws: Any, correlation: Any, rows: Any) -> Callable[["Inputs"], "Inputs"]:
        """The arguments of `under`, checked, as a function from old inputs to new."""
        if not hasattr(laws, "items") and laws is not None:
            raise ValueError(f"laws must be a dict by input, or the result of calibrate or minimize, not {laws!r}")
        new = {}
        for key, given in [] if laws is None else laws.items():
            label = f"laws[{key!r}]"
            fixed = isinstance(given, Real) or getattr(given, "shape", None) == ()
            law = between(*read_numbers([given] * 2, label)) if fixed else read_law(given, label)
            new[self.position(key, "laws")] = law
        matrix = None if correlation is None else read_correlation(correlation, len(self.laws), self.names)
        table = None if rows is None else self.read_rows(rows, "rows")
        return functools.partial(Inputs.changed, laws=new, correlation=matrix, table=table and Rows(*table))

    def read_rows(self, rows: Any, label: str) -> tuple[list[int], Array]:
        """The positions of the inputs in a table, which has names or else holds them all, and its values."""
        names = column_names(rows)
        columns = [self.position(name, label) for name in names or range(len(self.laws))]
        values = read_points(rows, len(columns), names, label)
        if len(values) == 0 or len(set(columns)) < len(columns):
            raise ValueError(f"{label} has {len(values)} rows of the inputs {columns}: give some, of each input once")
        return columns, values

    def changed(self, laws: Mapping[int, Law], correlation: Array | None = None, table: Rows | None = None) -> "Inputs":
        """With other laws for the inputs at some positions, another correlation, or a table. The later law holds."""
        laws = dict(laws)
        replaced = set(laws)
        if correlation is None:
            correlation = self.correlation
        else:
            replaced |= set(np.flatnonzero((correlation != 0).sum(axis=0) > 1))
        if table:
            for column, values in zip(table.columns, table.values.T, strict=True):
                laws[column] = weighted(*np.unique(values, return_counts=True), (values.min(), values.max()))
        all_laws = [laws.get(j, law) for j, law in enumerate(self.laws)]
        if correlation is not None:
            free = np.array([np.less(*law.support) for law in all_laws])
            free[table.columns if table else []] = False
            correlation = np.where(np.outer(free, free), correlation, np.eye(len(free)))
        tables = [rest for old in self.tables for rest in old.without(replaced | set(laws))]
        assumed = self.assumed and len(laws) < len(all_laws)
        return Inputs(self.names, all_laws, correlation, (*tables, table) if table else tuple(tables), assumed)

    def draw(self, n: int, rng: np.random.Generator) -> Array:
        """n scrambled Sobol points that follow the laws."""
        return self.ppf(quasi_uniform(n, len(self.laws), rng))

    def check_support(self, X: Array) -> None:
        """Refuse runs at values that an input cannot take: they are a sign of other units, or of swapped columns."""
        for j, (law, column) in enumerate(zip(self.laws, X.T, strict=True)):
            low, high = law.support
            rounding = min(STORED_DIGITS * np.abs(column).max(), SHIFT * np.ptp(column))
            outside = (column < low - rounding) | (column > high + rounding)
            if outside.any():
                raise ValueError(
                    f"X is outside the support [{low:g}, {high:g}] of input {self.names[j] if self.names else j!r} "
                    f"in {name_rows(outside)}: widen the input or remove them"
                )


def read_inputs(inputs: GivenInputs) -> Inputs:
    """From a list, or a dict by name, of scipy.stats laws or (low, high) pairs."""
    if not np.iterable(inputs) or len(inputs) == 0:
        raise ValueError(f"inputs must be a list or a dict with one entry per input, not {inputs!r}")
    if isinstance(inputs, Mapping):
        return Inputs(list(inputs), [read_law(law, f"inputs[{name!r}]") for name, law in inputs.items()])
    return Inputs(None, [read_law(law, f"inputs[{j}]") for j, law in enumerate(inputs)])


def portable(inputs: GivenInputs) -> GivenInputs:
    """The same inputs, fit for a pickle: SciPy's laws hold a random state, and some do not pickle at all."""
    names, laws, *_ = read_inputs(inputs)
    plain = [law.support if isinstance(law, Uniform) else law for law in laws]
    return dict(zip(names, plain, strict=True)) if names else plain


def box_around(X: Array, names: list[Any] | None = None) -> Inputs:
    """Uniform inputs on the bounding box of the points."""
    lows = X.min(axis=0)
    highs = np.where(varies(X), X.max(axis=0), lows)
    return Inputs(names, list(map(between, lows.tolist(), highs.tolist())), assumed=True)


def quasi_uniform(n: int, d: int, rng: np.random.Generator) -> Array:
    """n scrambled Sobol points strictly inside the unit cube, for any d."""
    engine = stats.qmc.Sobol(d, rng=rng)
    return engine.random_base2(max(n - 1, 0).bit_length())[:n] + 0.5 ** (engine.bits + 1)


def scrambled_sobol(n: int, d: int, seed: int) -> Array:
    """Matoušek's scrambling: a random unit triangular matrix mixes each coordinate's digits, and a shift follows."""
    rng = np.random.default_rng(seed)
    places = 1 << np.arange(meacd.BITS - 1, -1, -1)
    mixer = np.triu(rng.integers(2, size=(d, meacd.BITS, meacd.BITS)), 1) + np.eye(meacd.BITS, dtype=int)
    digits = meacd.direction_numbers(d)[..., None] // places % 2
    directions = digits @ mixer % 2 @ places
    shift = rng.integers(2**meacd.BITS, size=(1, d))
    return (meacd.sobol_digits(n, directions) ^ shift) / 2**meacd.BITS


def sample(n: int, inputs: GivenInputs, seed: int | None = None) -> Array:
    """n Sobol points that follow the inputs' laws, (n, d), in physical units. A seed scrambles them.

    A longer sample begins with the shorter one of the same seed.
    """
    read = read_inputs(inputs)
    d = len(read.laws)
    n = read_count(n, "n", most=MAX_SAMPLE // d)
    U = meacd.sobol(n, d) if seed is None else scrambled_sobol(n, d, read_count(seed, "seed"))
    U[U == 0] = SHIFT
    X = read.ppf(U)
    for j, given in enumerate(inputs.values() if isinstance(inputs, Mapping) else inputs):
        if hasattr(given, "support"):
            X[:EXACT_ROWS, j] = exact_ppf(given)(U[:EXACT_ROWS, j])
    return X
