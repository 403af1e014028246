"""Moments and Sobol indices by randomised quasi-Monte Carlo, with intervals for the surrogate and the sampling."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import special, stats

from uq_surrogates.answers.surface import TINY, Surface, normal_quantile
from uq_surrogates.core.inputs import quasi_uniform
from uq_surrogates.core.tables import Array, by_chunks, chunks

PILOT_POINTS = 2048  # that find the scale of the output, the tails that matter and the surrogate's error
PILOT_NUMBERS = 2**22  # 32 MB: with thousands of outputs the pilot has fewer points
PILOT_WIDTH = 2.5  # half of the first pilot is widened by 1 + this / √d, to meet rare events
ORDINARY_TILT = 1.5  # the mean squared score, weighted by the output's variance, up to which an input is not widened
N_REPLICATES = 8  # independent Sobol sequences, whose scatter gives the sampling error
STUDENT = 1.2  # their t quantile over the normal one
FIRST_POINTS = 256  # of each sequence
MOMENT_POINTS = 16_384  # the most of each sequence
INDEX_POINTS = 8192
INDEX_CALLS = 2**16  # and the most predictions, of which a point takes d + 2
NEGLIGIBLE = 0.2  # sampling stops once its error is this share of the surrogate's,
FINE_MOMENT = 3e-4  # or this share of the standard deviation and of the variance,
FINE_INDEX = 2e-3  # or this much in an index
CANCELLATION = 3.0  # n independent errors add up to at most this / √n of their RMS: measured, to hold 95% or more
FLAT = 1e-26  # of an output's squared size: a variance that is only rounding
ROUNDING = 1e-7  # of the standard deviation: the accuracy of the laws' tables


class Moments(NamedTuple):
    mean: Any
    variance: Any


class SobolIndices(NamedTuple):
    first: Array  # (d,), or (d, m) for m outputs
    total: Array


class MomentsResult(Moments):
    """The surrogate's mean and variance, which estimate the simulator's."""

    standard_error: Moments

    def confidence_interval(self, confidence_level: float = 0.95) -> tuple[Moments, Moments]:
        """The low and the high end for the simulator's moments."""
        reach = normal_quantile(confidence_level) * np.array(self.standard_error)
        low = Moments(self.mean - reach[0], np.maximum(self.variance - reach[1], 0))
        return low, Moments(self.mean + reach[0], self.variance + reach[1])


class SobolResult(SobolIndices):
    """The surrogate's first-order and total indices, which estimate the simulator's."""

    standard_error: Array  # (2, d) or (2, d, m)

    def confidence_interval(self, confidence_level: float = 0.95) -> tuple[SobolIndices, SobolIndices]:
        """The low and the high end for the simulator's indices."""
        reach = normal_quantile(confidence_level) * self.standard_error
        low = np.clip(np.array(self) - reach, 0, 1)
        high = np.clip(np.array(self) + reach, 0, 1)
        return SobolIndices(*low), SobolIndices(*high)


class Pilot(NamedTuple):
    """A first look at the surrogate g and its error e. The arrays are (m,), and the last three are in `units`."""

    widths: Array  # (d,): the standard deviations with which to draw the inputs' normal scores
    centre: Array
    units: Array  # the standard deviation of g, or its size if it is constant
    mean_error: Array  # the standard error of E[e]
    product_error: Array  # that of E[(g - centre) e]
    squared_error: Array  # E[e²]


def widen(U: Array, widths: Array) -> tuple[Array, Array]:
    """Normal scores with these standard deviations, and the log of each one's importance weight."""
    Z = special.ndtri(U) * widths
    return Z, np.log(widths) - Z**2 * (1 - 1 / widths**2) / 2


def weighted_moments(f: Array, weights: Array) -> tuple[Array, Array]:
    """The mean and the standard deviation of each column; the latter is 0 for one that varies only by rounding."""
    size = np.abs(f).max(axis=0) + TINY
    mean = f[0] + weights @ (f - f[0])
    std = np.sqrt(weights @ ((f - mean) / size) ** 2)
    return mean, size * np.where(std > 8 * np.finfo(float).eps, std, 0)


def run_pilot(surface: Surface) -> Pilot:
    """Widen each input as far as the variance lies in its tails (the cross-entropy method), then measure the error."""
    rng = np.random.default_rng(surface.seed)
    n = min(PILOT_POINTS, max(PILOT_NUMBERS // surface.m, FIRST_POINTS))
    widths = np.full(surface.d, 1 + PILOT_WIDTH / np.sqrt(surface.d))
    for _ in range(2):
        U = quasi_uniform(n, surface.d, rng)
        Z = special.ndtri(U) * np.where(np.arange(n)[:, None] < n // 2, 1, widths)
        log_ratio = (Z**2 * (1 - 1 / widths**2) / 2 - np.log(widths)).sum(axis=1)
        weights = special.softmax(-np.logaddexp(0, log_ratio))
        X = surface.inputs.from_scores(Z)
        f = by_chunks(surface.mean, X, surface.width)
        centre, std = weighted_moments(f, weights)
        tilt = weights * (((f - centre) / np.where(std > 0, std, np.inf)) ** 2).sum(axis=1)
        widths = np.sqrt(1 + np.maximum(tilt @ Z**2 / (tilt.sum() + TINY) - ORDINARY_TILT, 0))

    units = np.where(std > 0, std, np.where(centre != 0, np.abs(centre), 1))
    sums = np.zeros((4, surface.m))
    for rows in chunks(n, 4 * surface.width):
        outlook = surface.outlook(X[rows])
        errors = outlook.errors(units)
        size = outlook.average(errors)
        square = outlook.average(errors**2)
        deviation = np.abs(f[rows] - centre) / units
        sums += weights[rows] @ np.array([size, square, deviation * size, deviation**2 * square])
    # At worst the errors all have one sign. If they have n independent parts, those mostly cancel.
    cancelled = CANCELLATION * np.sqrt(sums[[1, 3]] / surface.n_errors)
    mean_error, product_error = np.minimum(sums[[0, 2]], cancelled) + ROUNDING * (std > 0)
    return Pilot(widths, centre, units, mean_error, product_error, sums[1])


def integrate(
    sums: Callable[[Array], Array],
    estimate: Callable[[Array], Array],
    d: int,
    most: int,
    enough: Array,
    surface: Surface,
) -> tuple[Array, Array]:
    """An estimate and its standard error, from Sobol points in d dimensions, doubled until that error is `enough`.

    `sums` adds up the integrands over some points, and `estimate` turns such sums into the result.
    """
    engines = [stats.qmc.Sobol(d, rng=rng) for rng in np.random.default_rng(surface.seed).spawn(N_REPLICATES)]
    totals: list[Any] = [0] * N_REPLICATES
    while True:
        n = engines[0].num_generated or FIRST_POINTS
        for i, engine in enumerate(engines):
            U = engine.random(n) + 0.5 ** (engine.bits + 1)
            totals[i] += sum(sums(U[rows]) for rows in chunks(n, surface.width))
        error = STUDENT * np.std([estimate(total) for total in totals], axis=0, ddof=1) / np.sqrt(N_REPLICATES)
        if 2 * engines[0].num_generated > most or (error <= enough).all():
            return estimate(np.sum(totals, axis=0)), error


def moments(surface: Surface, exact: tuple[Array, Array] | None = None) -> MomentsResult:
    """`exact` is the surrogate's mean and variance, each (m,), for a model that knows them."""
    pilot = run_pilot(surface)

    def sums(U: Array) -> Array:
        Z, log_weights = widen(U, pilot.widths)
        f = (surface.mean(surface.inputs.from_scores(Z)) - pilot.centre) / pilot.units
        return np.exp(log_weights.sum(axis=1)) @ np.array([np.ones_like(f), f, f**2])

    def estimate(total: Array) -> Array:
        mean, square = total[1:] / total[0]
        return np.array([mean, np.maximum(square - mean**2, 0)])

    # Var(g + e) - Var(g) = 2 E[(g - E g) e] + Var(e)
    error = np.array([pilot.mean_error, 2 * pilot.product_error + pilot.squared_error])
    scale = np.array([pilot.units, pilot.units**2])
    if exact is None:
        enough = np.maximum(NEGLIGIBLE * error, FINE_MOMENT)
        values, sampling = integrate(sums, estimate, surface.d, MOMENT_POINTS, enough, surface)
        exact = (pilot.centre + values[0] * scale[0], values[1] * scale[1])
        error = np.hypot(error, sampling)
    result = MomentsResult(*map(surface.shaped, exact))
    result.standard_error = Moments(*surface.shaped(error * scale))
    return result


def sobol_indices(surface: Surface, exact: tuple[Array, Array] | None = None) -> SobolResult:
    """By Saltelli's and Jansen's estimators. `exact` is the first and total indices, each (d, m), if they are known."""
    pilot = run_pilot(surface)
    d = surface.d

    def sums(U: Array) -> Array:
        """From two independent points A and B, and A with each input in turn taken from B: (3, d + 1, m).

        The rows hold the first-order variances and the mean, the total variances and the mean square, and the count.
        """
        Z, log_weights = widen(U, np.tile(pilot.widths, 2))
        A, B = (surface.inputs.from_scores(half) for half in np.hsplit(Z, 2))
        weight_A = np.exp(log_weights[:, :d].sum(axis=1))
        weight_B = np.exp(log_weights[:, d:].sum(axis=1))
        a, b = ((surface.mean(X) - pilot.centre) / pilot.units for X in (A, B))
        total = np.empty((2, d + 1, surface.m))
        for j in range(d):
            change = (surface.mean(np.where(np.arange(d) == j, B, A)) - pilot.centre) / pilot.units - a
            total[0, j] = (weight_A * weight_B) @ (b * change)
            total[1, j] = (weight_A * np.exp(log_weights[:, d + j])) @ change**2 / 2
        total[:, d] = (weight_A @ np.array([a, a**2]) + weight_B @ np.array([b, b**2])) / 2
        return np.concatenate([total, np.full((1, d + 1, surface.m), len(U))])

    def estimate(total: Array) -> Array:
        averages = total[:2] / total[2]
        variance = averages[1, d] - averages[0, d] ** 2
        return averages[:, :d] / np.where(variance > FLAT, variance, np.inf)

    # An index S is the squared cosine of the angle between g and a subspace. The error turns g by a small angle,
    # which moves S by 2 √(S (1 - S)) times as much; and its own variance may go to any input.
    angle = np.maximum(pilot.mean_error, pilot.product_error)
    sampling = np.zeros(1)
    if exact is None:
        most = min(INDEX_POINTS, INDEX_CALLS // (d + 2))
        indices, sampling = integrate(sums, estimate, 2 * d, most, np.maximum(NEGLIGIBLE * angle, FINE_INDEX), surface)
        exact = (np.clip(indices[0], 0, indices[1].clip(0, 1)), indices[1].clip(0, 1))
    S = np.clip(exact, 0, 1)
    error = 2 * np.sqrt(S * (1 - S)) * angle + pilot.squared_error
    error[:, :, (S[1] == 0).all(axis=0) & (pilot.squared_error > FLAT)] = np.inf  # flat, but not surely so
    result = SobolResult(*map(surface.shaped, exact))
    result.standard_error = surface.shaped(np.hypot(error, sampling))
    return result
