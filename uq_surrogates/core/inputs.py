"""The independent inputs of a study, and Sobol points that follow them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

import meacd
from uq_surrogates.core.laws import Law, Uniform, between, exact_ppf, read_law
from uq_surrogates.core.tables import Array, name_rows, read_count, varies

GivenInputs = Sequence[Any] | Mapping[str, Any]

MAX_SAMPLE = 2**28  # numbers: 2 GB
EXACT_ROWS = 2048  # of a sample take SciPy's own quantiles; further rows take the table's, in case those are slow
SHIFT = 1e-3  # the paper's ε: where a coordinate of 0 goes, which would be -inf for a normal input
STORED_DIGITS = 1e-6  # the relative rounding by which a stored run may lie outside its input's support


class Inputs(NamedTuple):
    """The maps between points X in physical units, their normal scores Z and their probabilities U, all (n, d)."""

    names: list[Any] | None
    laws: list[Law]

    def _map(self, method: str, points: Array) -> Array:
        columns = zip(self.laws, points.T, strict=True)
        return np.column_stack([getattr(law, method)(column) for law, column in columns])

    def from_scores(self, Z: Array) -> Array:
        return self._map("from_scores", Z)

    def to_scores(self, X: Array) -> Array:
        return self._map("to_scores", X)

    def ppf(self, U: Array) -> Array:
        return self._map("ppf", U)

    def cdf(self, X: Array) -> Array:
        return self._map("cdf", X)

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
    names, laws = read_inputs(inputs)
    plain = [law.support if isinstance(law, Uniform) else law for law in laws]
    return dict(zip(names, plain, strict=True)) if names else plain


def box_around(X: Array, names: list[Any] | None = None) -> Inputs:
    """Uniform inputs on the bounding box of the points."""
    lows = X.min(axis=0)
    highs = np.where(varies(X), X.max(axis=0), lows)
    return Inputs(names, list(map(between, lows.tolist(), highs.tolist())))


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
