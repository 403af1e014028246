"""Integrals under the inputs' laws by randomised quasi-Monte Carlo, and the surrogate's share in their error."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import special, stats

from uq_surrogates.core.inputs import quasi_uniform
from uq_surrogates.core.surface import Surface
from uq_surrogates.core.tables import TINY, Array, chunks

PILOT_POINTS = 2048  # that find the scale of the output, the tails that matter and the surrogate's error
PILOT_NUMBERS = 2**22  # 32 MB: with thousands of outputs the pilot has fewer points
PILOT_WIDTH = 2.5  # half of the first pilot is widened by 1 + this / √d, to meet rare events
ORDINARY_TILT = 1.5  # the mean squared score, weighted by the output's variance, up to which an input is not widened
N_REPLICATES = 8  # independent Sobol sequences, whose scatter gives the sampling error
STUDENT = 1.2  # their t quantile over the normal one
FIRST_POINTS = 256  # of each sequence
NEGLIGIBLE = 0.2  # sampling stops once its error is this share of the surrogate's
CANCELLATION = 3.0  # n independent errors add up to at most this / √n of their RMS: measured, to hold 95% or more
TABLE_ERROR = 1e-7  # of the standard deviation: the accuracy of the laws' tables


class Pilot(NamedTuple):
    """A first look at the surrogate g and its error e. The arrays are (m,), and the last four are in `units`."""

    widths: Array  # (d,): the standard deviations with which to draw the inputs' normal scores
    centre: Array
    units: Array  # the standard deviation of g, or its size if it is constant
    mean_error: Array  # the standard error of E[e]
    product_error: Array  # that of E[(g - centre) e]
    squared_error: Array  # E[e²]
    noise: Array  # the variance of a run about the mean response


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
        f = surface.mean(X)
        centre, std = weighted_moments(f, weights)
        tilt = weights * (((f - centre) / np.where(std > 0, std, np.inf)) ** 2).sum(axis=1)
        widths = np.sqrt(1 + np.maximum(tilt @ Z**2 / (tilt.sum() + TINY) - ORDINARY_TILT, 0))

    units = np.where(std > 0, std, np.where(centre != 0, np.abs(centre), 1))
    sums = np.zeros((4, surface.m))
    noise = np.zeros(surface.m)
    for rows in chunks(n, 4 * surface.width):
        belief = surface.model.belief(X[rows])
        errors = belief.errors() / units
        size = belief.average(errors)
        square = belief.average(errors**2)
        noise += weights[rows] @ (surface.model.noise(X[rows], belief.mean) / units) ** 2
        deviation = np.abs(f[rows] - centre) / units
        sums += weights[rows] @ np.array([size, square, deviation * size, deviation**2 * square])
    # At worst the errors all have one sign. If they have n independent parts, those mostly cancel.
    cancelled = CANCELLATION * np.sqrt(sums[[1, 3]] / (1 if surface.is_guess else surface.model.n_errors))
    mean_error, product_error = np.minimum(sums[[0, 2]], cancelled) + TABLE_ERROR * (std > 0)
    return Pilot(widths, centre, units, mean_error, product_error, sums[1], noise)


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
