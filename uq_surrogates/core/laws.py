"""One input's law, from whichever form SciPy gave it, as a table of quantiles.

A table is quick even where SciPy finds each quantile by a root search, and it pickles as plain arrays. It is indexed
by the *normal score* z, the standard normal value of the same probability, which keeps both far tails apart from 0
and 1.
"""

import contextlib
import copy
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special, stats
from scipy.interpolate import PchipInterpolator

from uq_surrogates.core.tables import Array, read_numbers

SCORES = np.linspace(-12, 12, 24 * 64 + 1)  # on these, the trapezoid rule converges geometrically
REACH = 5.5  # the farthest score at which to run a simulator: beyond lie unphysical values, such as a negative radius
TRUSTED_TAIL = 0.5  # beyond reach, a quantile is kept if its probability comes back within this relative error
TAIL_STRETCHES = 4  # a tail is asked for in parts, so that a slow law is not asked far beyond its failure
UNEVEN = 1.5  # a step of the table this many times its neighbour holds a break, such as a histogram's empty bin
REFINEMENT = 64  # the parts into which such a step is cut
MAX_VALUES = 2**16  # of a discrete law; one with more is held at evenly spaced values


class Law:
    """A continuous law, interpolated between its quantiles to about 1e-7 of its spread where its density is smooth."""

    discrete = False

    def __init__(self, scores: Array, values: Array, support: tuple[float, float]) -> None:
        self.scores = scores
        self.values = values
        self.support = support

    @property
    def quantiles(self) -> Array:
        """The quantiles at SCORES, as SciPy gave them."""
        return np.interp(SCORES, self.scores, self.values)

    @functools.cached_property
    def _splines(self) -> tuple[PchipInterpolator, PchipInterpolator]:
        rising = np.diff(self.values) > np.finfo(float).tiny ** 0.25  # the inverse divides by a step's cube
        distinct = np.flatnonzero(np.r_[rising, False] | np.r_[False, rising])
        distinct = distinct[np.unique(self.values[distinct], return_index=True)[1]]
        with np.errstate(all="ignore"):
            forward = PchipInterpolator(self.scores, self.values)
            return forward, PchipInterpolator(self.values[distinct], self.scores[distinct])

    def from_scores(self, z: Array) -> Array:
        return np.clip(self._splines[0](np.clip(z, SCORES[0], SCORES[-1])), *self.support)

    def to_scores(self, x: Array) -> Array:
        """The inverse of from_scores. It is finite, also beyond the support."""
        inverse = self._splines[1]
        return inverse(np.clip(x, inverse.x[0], inverse.x[-1]))

    def ppf(self, u: Array) -> Array:
        return self.from_scores(special.ndtri(u))

    def cdf(self, x: Array) -> Array:
        return special.ndtr(self.to_scores(x))

    def nearest(self, x: Array) -> Array:
        return np.clip(x, *self.support)

    def shifted(self, by: float) -> "Law":
        law = copy.copy(self)
        law.support = (self.support[0] + by, self.support[1] + by)
        if hasattr(self, "values"):
            law.values = self.values + by
        return law

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_splines"}

    def __repr__(self) -> str:
        return f"<{type(self).__name__} on [{self.support[0]:g}, {self.support[1]:g}]>"


class Uniform(Law):
    """A range, which needs no table."""

    def __init__(self, low: float, high: float) -> None:
        self.support = (low, high)

    @property
    def quantiles(self) -> Array:
        return self.from_scores(SCORES)

    def from_scores(self, z: Array) -> Array:
        return self.ppf(special.ndtr(z))

    def to_scores(self, x: Array) -> Array:
        return np.clip(special.ndtri(self.cdf(x)), SCORES[0], SCORES[-1])

    def ppf(self, u: Array) -> Array:
        low, high = self.support
        return np.minimum(low + u * (high - low), high)

    def cdf(self, x: Array) -> Array:
        low, high = self.support
        return np.clip((x - low) / (high - low), 0, 1)


class Discrete(Law):
    """A law on some `values`, which have the probabilities `masses`. `scores` are the borders between them.

    cdf and to_scores put a value at the middle of its probability, and join the values by straight lines.
    """

    discrete = True

    @property
    def masses(self) -> Array:
        below = np.r_[-np.inf, self.scores]
        above = np.r_[self.scores, np.inf]
        lower_tail = special.ndtr(above) - special.ndtr(below)
        upper_tail = special.ndtr(-below) - special.ndtr(-above)
        return np.where(below < 0, lower_tail, upper_tail)

    @property
    def quantiles(self) -> Array:
        return self.from_scores(SCORES)

    def from_scores(self, z: Array) -> Array:
        return self.values[np.searchsorted(self.scores, z)]

    def to_scores(self, x: Array) -> Array:
        return np.clip(special.ndtri(self.cdf(x)), SCORES[0], SCORES[-1])

    def nearest(self, x: Array) -> Array:
        return self.values[np.searchsorted((self.values[1:] + self.values[:-1]) / 2, x)]

    def cdf(self, x: Array) -> Array:
        masses = self.masses
        return np.interp(x, self.values, np.minimum(np.cumsum(masses) - masses / 2, 1))


def between(low: float, high: float) -> Law:
    """The uniform law on a range, which may be a single value."""
    if low < high:
        return Uniform(low, high)
    return Discrete(np.empty(0), np.array([low]), (low, high))


def read_law(given: Any, label: str) -> Law:
    """A Law from a (low, high) pair or a scipy.stats law: frozen or of the newer kind, continuous or discrete."""
    if isinstance(given, Law):
        return given
    if np.shape(given) == (2,):
        low, high = read_numbers(given, label)
        if low >= high:
            raise ValueError(f"{label} is a reversed or empty range, {given}: give (low, high)")
        return Uniform(float(low), float(high))
    try:
        family = getattr(stats, getattr(given, "name", ""), None) is given  # such as stats.norm, with no parameters
        median = np.nan if family else exact_ppf(given)(0.5)
    except (AttributeError, TypeError):
        median = np.nan
    if np.ndim(median) or not np.isfinite(median):
        raise ValueError(
            f"{label} must be a (low, high) pair, or a frozen distribution with valid scalar parameters, "
            "such as scipy.stats.norm(0, 1)"
        )
    law = tabulate(given)
    if not law.discrete and law.quantiles[0] == law.quantiles[-1]:
        raise ValueError(f"{label} is too narrow for its offset: subtract the offset from it")
    return law


def exact_ppf(given: Any) -> Callable[[Any], Any]:
    return given.icdf if hasattr(given, "icdf") else given.ppf


def exact_quantiles(given: Any, z: Array) -> Array:
    """SciPy's quantiles at some rising scores, each from its nearer tail."""
    isf = given.iccdf if hasattr(given, "iccdf") else given.isf
    return np.r_[exact_ppf(given)(special.ndtr(z[z < 0])), isf(special.ndtr(-z[z >= 0]))]


def exact_scores(given: Any, x: Array) -> Array:
    """SciPy's scores of some values, each from its nearer tail."""
    sf = given.ccdf if hasattr(given, "ccdf") else given.sf
    below = given.cdf(x)
    return np.where(below < 0.5, special.ndtri(below), -special.ndtri(sf(x)))


def tail_quantiles(given: Any, z: Array) -> Array:
    """The quantiles at scores that lead outwards, and NaN from where SciPy fails to resolve them."""
    x = np.full(len(z), np.nan)
    with contextlib.suppress(ValueError, RuntimeError):  # from a root search that finds no bracket
        for stretch in np.array_split(np.arange(len(z)), TAIL_STRETCHES):
            found = exact_quantiles(given, z[stretch])
            round_trip = special.ndtr(-np.abs(exact_scores(given, found))) / special.ndtr(-np.abs(z[stretch]))
            x[stretch] = np.where(np.abs(round_trip - 1) < TRUSTED_TAIL, found, np.nan)
            if np.isnan(x[stretch]).any():
                break
    return x


def is_discrete(given: Any) -> bool:
    """A discrete law has no density or, if it is of the newer kind, an infinite one at each of its values."""
    return not hasattr(given, "pdf") or bool(np.isinf(given.pdf(exact_ppf(given)(np.array([0.25, 0.75])))).all())


@functools.lru_cache(maxsize=128)  # a slow law is tabulated once, not in every fit
def tabulate(given: Any) -> Law:
    low, high = map(float, given.support())
    with np.errstate(all="ignore"):
        if is_discrete(given):
            return tabulate_discrete(given, (low, high))
        within_reach = np.abs(SCORES) <= REACH
        x = np.full(len(SCORES), np.nan)
        x[within_reach] = exact_quantiles(given, SCORES[within_reach])
        even = Uniform(low, high)
        if np.isfinite(high - low) and np.allclose(
            x[within_reach], even.quantiles[within_reach], 0, 1e-12 * (high - low)
        ):
            return even
        for tail in np.flatnonzero(SCORES < -REACH)[::-1], np.flatnonzero(SCORES > REACH):
            x[tail] = tail_quantiles(given, SCORES[tail])
    resolved = np.isfinite(x)
    x = np.interp(SCORES, SCORES[resolved], x[resolved])  # the last quantile that SciPy resolves is repeated

    steps = np.diff(x)
    uneven = 1 + np.flatnonzero((steps[1:-1] > UNEVEN * np.minimum(steps[:-2], steps[2:])) & within_reach[1:-2])
    extra = np.linspace(SCORES[uneven], SCORES[uneven + 1], REFINEMENT + 1)[1:-1].T.ravel()
    scores = np.r_[SCORES, extra]
    values = np.r_[x, exact_quantiles(given, extra)]
    order = np.argsort(scores)
    return Law(scores[order], np.maximum.accumulate(values[order]), (low, high))


def tabulate_discrete(given: Any, support: tuple[float, float]) -> Discrete:
    family = getattr(given, "dist", given)
    if hasattr(family, "xk"):  # rv_discrete(values=...), whose values need not be whole
        masses = family.pk[family.pk > 0]
        return weighted(given.ppf(np.cumsum(masses) - masses / 2), masses, support)
    first, last = exact_ppf(given)(special.ndtr([-REACH - 1, REACH + 1]))
    values = np.arange(first, last + 0.5, np.ceil((last - first + 1) / MAX_VALUES))
    shift = 0.5 * (first % 1 != 0)  # so that rounding cannot put a value that is not whole below itself
    borders, kept = np.unique(exact_scores(given, values + shift), return_index=True)
    kept = kept[borders > -np.inf]  # values of no probability are left out
    return Discrete(borders[borders > -np.inf][:-1], values[kept].astype(float), support)


def weighted(values: Array, masses: Array, support: tuple[float, float]) -> Discrete:
    """The law of some rising values, whose probabilities are in proportion to the masses."""
    return Discrete(special.ndtri(np.cumsum(masses)[:-1] / masses.sum()), values.astype(float), support)
