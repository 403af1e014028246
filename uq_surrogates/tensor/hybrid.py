"""The surrogate that a fit ends in: the network or, where that stops short, a Gaussian process on the same runs."""

import logging
import math
from typing import NamedTuple

import numpy as np

from uq_surrogates.answers.surface import Outlook
from uq_surrogates.kriging.emulator import Emulator
from uq_surrogates.tables import Array, Indices, by_chunks
from uq_surrogates.tensor.marginals import from_scores
from uq_surrogates.tensor.network import Network
from uq_surrogates.tensor.validation import WITNESS_MASS, Validation, relative_squares

logger = logging.getLogger("tbcf")

MAX_INPUTS = 100  # of a Gaussian process
MAX_RUNS = 500  # that it is fitted to, which takes seconds
BEST_CONCEIVABLE = 1e-6  # the least error that it reaches, given its kernel's conditioning
N_POINTS = 512  # over which an error bar is averaged


class Composed(NamedTuple):
    """A network with error bars.

    Validation gives their size but not their shape. That comes from the change since a rougher network, which like
    the error is greatest in the tails and near a kink: std² = rms² + (ratio × change)², the two equal on average.
    """

    network: Network
    error: float
    rms: Array  # (m,): each output's error, in its units
    rougher: Network
    ratio: Array  # (m,)

    def mean(self, X: Array) -> Array:
        return self.network.mean(X)

    def outlook(self, X: Array) -> Outlook:
        mean = self.mean(X)
        return Outlook.normal(mean, np.hypot(self.rms, self.ratio * (mean - self.rougher.mean(X))))


class Kriged(NamedTuple):
    """A Gaussian process, beside the network that chose its runs."""

    network: Network
    error: float
    emulator: Emulator
    stretch: Array  # (m,): by how much validation found the process's own error bars too narrow

    def mean(self, X: Array) -> Array:
        return by_chunks(self.emulator.mean, X, max(MAX_RUNS, len(self.stretch)))

    def outlook(self, X: Array) -> Outlook:
        mean, std = self.emulator.posterior(X)
        return Outlook.normal(mean, self.stretch * std)


def unvalidated(network: Network, y: Array) -> Composed:
    """Nothing has measured this network, so its error bars are the whole range of its runs' outputs y, (n, m)."""
    return Composed(network, math.nan, np.ptp(y, axis=0), network, np.zeros(y.shape[1]))


def usual_points(validation: Validation) -> Array:
    scores = np.random.default_rng(0).standard_normal((N_POINTS, len(validation.marginals)))
    return from_scores(validation.marginals, scores)


def composed(network: Network, rougher: Network, validation: Validation) -> Composed:
    spread = validation.spread()
    squares = validation.squared_errors(network.mean(validation.X)).sum(axis=0)
    X = usual_points(validation)
    change = relative_squares(network.mean(X) - rougher.mean(X), spread).mean(axis=0)
    ratio = np.sqrt(squares / np.where(change > 0, np.maximum(change, squares), 1))
    return Composed(network, math.sqrt(squares.mean()), spread * np.sqrt(squares), rougher, ratio)


def spread_out(validation: Validation) -> Indices:
    """At most MAX_RUNS rows of the ledger: validation points, then each time the likely run farthest from the rest."""
    X = validation.simulator.runs.X
    plausible = validation.run_masses() / WITNESS_MASS
    U = np.column_stack([marginal.law.cdf(x) for marginal, x in zip(validation.marginals, X.T, strict=True)])
    first = validation.rows[: MAX_RUNS // 2]
    gaps = np.full(len(X), np.inf)
    chosen = []
    for k in range(MAX_RUNS + len(first)):
        row = first[k] if k < len(first) else np.argmax(plausible * gaps)
        if k >= len(first) and (len(set(chosen)) == MAX_RUNS or plausible[row] * gaps[row] == 0):
            break
        chosen.append(row)
        gaps = np.minimum(gaps, np.sum((U - U[row]) ** 2, axis=1))
    return np.unique(chosen)


def kriged(network: Network, validation: Validation, seed: int) -> Kriged:
    """Validation points are the best of its runs, so it is fitted to them too, and measured with each left out."""
    simulator = validation.simulator
    rows = spread_out(validation)
    logger.info("fitting a Gaussian process to %d runs", len(rows))
    emulator = Emulator(simulator.runs.X[rows], simulator.outputs(rows), seed=seed)
    validation.audit(lambda X: by_chunks(emulator.mean, X, MAX_RUNS), all_runs=True)
    predicted = emulator.mean(validation.X)
    fitted = np.isin(validation.rows, rows)
    predicted[fitted] = validation.y[fitted] - emulator.left_out[np.searchsorted(rows, validation.rows[fitted])]
    measured = validation.squared_errors(predicted).sum(axis=0)
    claimed = relative_squares(emulator.posterior(usual_points(validation))[1], validation.spread()).mean(axis=0)
    stretch = np.sqrt(np.maximum(measured / np.where(claimed > 0, claimed, np.inf), 1))
    return Kriged(network, math.sqrt(measured.mean()), emulator, stretch)


def best_surrogate(
    networks: list[Network], rougher: Network, validation: Validation, tol: float, seed: int
) -> Composed | Kriged:
    """The network that validates best or, if that misses tol and a Gaussian process does better, the process."""
    for network in networks:
        validation.audit(network.mean, all_runs=True)
    network = min(networks, key=lambda network: validation.error(network.mean))
    if validation.error(network.mean) <= max(tol, BEST_CONCEIVABLE) or len(validation.marginals) > MAX_INPUTS:
        return composed(network, rougher, validation)
    process = kriged(network, validation, seed)
    return min(composed(network, rougher, validation), process, key=lambda surrogate: surrogate.error)
