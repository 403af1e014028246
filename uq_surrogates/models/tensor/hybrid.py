"""The surrogate that a fit ends in: the network or, where that stops short, a Gaussian process on the same runs."""

import functools
import logging
import math
from typing import Any, Self

import numpy as np
from scipy.spatial.distance import cdist

from uq_surrogates.core.atoms import Atoms
from uq_surrogates.core.coverage import N_POINTS, uncovered_share
from uq_surrogates.core.inputs import Inputs
from uq_surrogates.core.model import Belief, Model
from uq_surrogates.core.repeats import average
from uq_surrogates.core.tables import TINY, Array, Indices, by_chunks, chunks, varies
from uq_surrogates.core.transforms import in_best_scale
from uq_surrogates.models.emulator import Emulator
from uq_surrogates.models.kriging.regression import MAX_FEATURES, Kriging
from uq_surrogates.models.tensor.network import Network
from uq_surrogates.models.tensor.simulator import Simulator
from uq_surrogates.models.tensor.validation import Validation, relative_squares

logger = logging.getLogger("tbcf")

MAX_RUNS = 500  # that a Gaussian process is fitted to, which takes seconds
BEST_CONCEIVABLE = 1e-6  # the least error that it reaches, given its kernel's conditioning
STEEPER = 1.5  # the error is of higher order than the change before it, so grows faster into a tail


class Interpolant(Model):
    """What both surrogates share. Its error may be all of one sign, so none is taken to cancel in an integral."""

    validated = math.nan  # the error under the model's own laws, as measured

    def __init__(self, network: Network, simulator: Simulator) -> None:
        self.network = network
        self.inputs = simulator.inputs
        self.X = simulator.runs.X
        self.Y = simulator.outputs()
        self.m = self.Y.shape[1]

    def usual_points(self) -> Array:
        """Points that follow the model's own laws; fewer if there are many outputs."""
        return self.inputs.draw(N_POINTS, np.random.default_rng(0))[next(chunks(N_POINTS, self.m))]

    def error(self, inputs: Inputs, seed: int) -> float:
        return self.validated if inputs is self.inputs else super().error(inputs, seed)

    @functools.cached_property
    def atoms(self) -> Atoms:
        return Atoms(self.Y, by_chunks(self.mean, self.X, self.m)[None])

    def objection(self, inputs: Inputs, seed: int) -> str | None:
        """The runs lie on a few lines, but were chosen to serve the whole of the model's own laws."""
        if inputs is self.inputs:
            return None
        share = uncovered_share(self.usual_points(), inputs, seed)
        return f"{share:.0%} of these laws lies where there are no runs: fit a TBCF under them" if share else None


class Composed(Interpolant):
    """A network with error bars. Until it is validated, they span its runs' outputs.

    Validation gives their size but not their shape. An error is greatest where the leaves' leverage is, in the tails,
    and where the network has changed since a rougher one, as near a kink:
    std² = rms² ((1 + leverage^STEEPER) / 2 + |change / usual change|^(2 STEEPER)).
    """

    def __init__(self, network: Network, simulator: Simulator) -> None:
        super().__init__(network, simulator)
        self.span = self.rms = np.ptp(self.Y, axis=0)  # (m,), in the outputs' units
        self.rougher = network
        self.usual_change: Any = 1  # the RMS of the change

    def validate(self, rougher: Network, validation: Validation, tol: float) -> Self:
        """A network that misses tol may err mostly along a kink, which few validation points are near.

        The change lies there too, and its true size takes no runs. So the error is raised by as much as those points
        understate the change.
        """
        spread = validation.spread()
        predicted = self.mean(validation.X)
        squares = validation.squared_errors(predicted).sum(axis=0)
        X = self.usual_points()
        change = relative_squares(self.mean(X) - rougher.mean(X), spread).mean(axis=0)
        if squares.mean() > tol**2:
            seen = validation.squared_errors(validation.y + predicted - rougher.mean(validation.X)).sum(axis=0)
            squares *= np.maximum((change + squares) / (seen + squares + TINY), 1)
        self.validated = math.sqrt(squares.mean())
        if not varies(validation.y).any():  # by Laplace's rule, the next run differs with chance 1 / (n + 2)
            squares += 1 / (len(validation.y) + 2)
        self.rougher = rougher
        self.usual_change = spread * np.sqrt(np.maximum(change, squares))
        self.rms = spread * np.sqrt(squares)
        return self

    def mean(self, X: Array) -> Array:
        return self.network.mean(X)

    def belief(self, X: Array) -> Belief:
        """At worst, as where a leaf has stopped, the output may be anywhere from the runs' to the prediction."""
        mean = self.mean(X)
        change = np.abs(mean - self.rougher.mean(X)) / (self.usual_change + TINY)
        leverage = self.network.leverage(X)
        std = (self.rms + TINY) * np.hypot(np.sqrt((1 + leverage**STEEPER) / 2), change**STEEPER)
        return Belief.normal(mean, np.minimum(std, self.span + self.rms + np.abs(mean - self.Y[0])))

    def exact_moments(self, inputs: Inputs) -> tuple[Array, Array] | None:
        return self.network.moments() if inputs is self.inputs else None

    def exact_indices(self, inputs: Inputs) -> tuple[Array, Array] | None:
        return self.network.sobol_indices() if inputs is self.inputs else None


class Kriged(Interpolant):
    """A Gaussian process, beside the network that chose its runs.

    The validation points are the best of its runs, so it is fitted to them too, and measured with each left out. They
    are few and have helped to choose its kernel, so its own forecast of its error counts for as much.
    """

    def __init__(self, network: Network, validation: Validation, seed: int) -> None:
        super().__init__(network, validation.simulator)
        rows = spread_out(validation)
        logger.info("fitting a Gaussian process to %d runs", len(rows))
        table, points = average(self.X[rows], self.Y[rows])
        regression = in_best_scale(functools.partial(Kriging, seed=seed), table)
        self.emulator = Emulator(regression, table, np.ones(len(table.X), bool), self.inputs)
        self.n_noises = self.emulator.n_noises
        self.margin = regression.margin

        validation.audit(self.mean, all_runs=True)
        predicted = self.mean(validation.X)
        fitted = np.isin(validation.rows, rows)
        left_out = regression.left_out[points[np.searchsorted(rows, validation.rows[fitted])]]
        predicted[fitted] = validation.y[fitted] - left_out
        measured = validation.squared_errors(predicted).sum(axis=0)
        X = self.usual_points()
        belief = regression.belief(X)
        std = np.hypot(belief.rms(), self.margin * regression.noise(X, belief.mean))
        claimed = relative_squares(std, validation.spread()).mean(axis=0) * varies(validation.y)
        squares = (measured + claimed / self.margin**2) / 2
        self.validated = math.sqrt(squares.mean())
        # Its error bars are stretched to fit. As in a network, a constant output beside others is taken at its word.
        self.stretch = np.sqrt(np.maximum(squares / np.where(claimed > 0, claimed, np.inf), 1)) * varies(validation.y)

    def mean(self, X: Array) -> Array:
        return self.emulator.mean(X)

    def noise(self, X: Array, mean: Array) -> Array:
        return self.emulator.noise(X, mean)

    def belief(self, X: Array) -> Belief:
        belief = self.emulator.belief(X)
        return belief._replace(stds=self.stretch * belief.stds)


def spread_out(validation: Validation) -> Indices:
    """At most MAX_RUNS rows of the ledger: validation points, then each time the likely run farthest from the rest."""
    U = validation.simulator.inputs.cdf(validation.simulator.runs.X)
    masses = validation.run_masses()
    chosen = np.unique(validation.rows[: MAX_RUNS // 2]).tolist()
    gaps = by_chunks(lambda part: cdist(part, U[chosen], "sqeuclidean").min(axis=1), U, len(chosen))
    while len(chosen) < MAX_RUNS and (masses * gaps).any():
        chosen.append(np.argmax(masses * gaps))
        gaps = np.minimum(gaps, cdist(U, U[chosen[-1:]], "sqeuclidean")[:, 0])
    return np.sort(chosen)


def best_surrogate(
    networks: list[Network], rougher: Network, validation: Validation, tol: float, seed: int
) -> Interpolant:
    """The network that validates best or, if that misses tol and a Gaussian process does better, the process."""
    for network in networks:
        validation.audit(network.mean, all_runs=True)
    network = min(networks, key=lambda network: validation.error(network.mean))
    processes = []
    if validation.error(network.mean) > max(tol, BEST_CONCEIVABLE) and validation.d <= MAX_FEATURES:
        validation.add_many()  # the network's runs lie on a few lines, and a process needs some between them
        processes.append(Kriged(network, validation, seed))
    unaided = Composed(network, validation.simulator).validate(rougher, validation, tol)
    return min([unaided, *processes], key=lambda surrogate: surrogate.validated)
