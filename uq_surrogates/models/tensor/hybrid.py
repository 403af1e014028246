"""The surrogate that a fit ends in: the network or, where that stops short, a Gaussian process on the same runs."""

import functools
import logging
import math
from dataclasses import dataclass

import numpy as np
from scipy.spatial.distance import cdist

from uq_surrogates.core.atoms import Atoms
from uq_surrogates.core.coverage import uncovered_share
from uq_surrogates.core.inputs import Inputs
from uq_surrogates.core.model import Belief, Model
from uq_surrogates.core.repeats import average
from uq_surrogates.core.tables import TINY, Array, Indices, by_chunks, varies
from uq_surrogates.core.transforms import in_best_scale
from uq_surrogates.models.emulator import Emulator
from uq_surrogates.models.kriging.regression import MAX_FEATURES, Kriging
from uq_surrogates.models.tensor.marginals import from_scores
from uq_surrogates.models.tensor.network import Network
from uq_surrogates.models.tensor.validation import Validation, relative_squares

logger = logging.getLogger("tbcf")

MAX_RUNS = 500  # that a Gaussian process is fitted to, which takes seconds
BEST_CONCEIVABLE = 1e-6  # the least error that it reaches, given its kernel's conditioning
STEEPER = 1.5  # the error is of higher order than the change before it, so grows faster into a tail
N_POINTS = 2048  # over which an error bar is averaged,
MAX_OUTPUTS = 2**21  # or fewer, so that they have at most this many outputs in all


class Interpolant(Model):
    """What both surrogates share. Its error may be all of one sign, so none is taken to cancel in an integral."""

    network: Network  # that chose the runs
    validated: float  # the error under the model's own laws, as measured
    inputs: Inputs  # those laws
    runs: tuple[Array, Array]

    def error(self, inputs: Inputs, seed: int) -> float:
        return self.validated if inputs is self.inputs else super().error(inputs, seed)

    @functools.cached_property
    def atoms(self) -> Atoms:
        X, Y = self.runs
        return Atoms(Y, by_chunks(self.mean, X, self.m)[None])

    def objection(self, inputs: Inputs, seed: int) -> str | None:
        """The runs lie on a few lines, but were chosen to serve the whole of the model's own laws."""
        if inputs is self.inputs:
            return None
        share = uncovered_share(self.inputs.draw(N_POINTS, np.random.default_rng(seed)), inputs, seed)
        return f"{share:.0%} of these laws lies where there are no runs: fit a TBCF under them" if share else None


@dataclass(eq=False)
class Composed(Interpolant):
    """A network with error bars.

    Validation gives their size but not their shape. That comes from the change since a rougher network, which like
    the error is greatest in the tails and near a kink: std² = rms² (1 + |change / usual change|^(2 STEEPER)).
    """

    network: Network
    validated: float
    rms: Array  # (m,): each output's error, in its units
    rougher: Network
    usual_change: Array  # (m,): the RMS of the change

    def mean(self, X: Array) -> Array:
        return self.network.mean(X)

    def belief(self, X: Array) -> Belief:
        mean = self.mean(X)
        change = np.abs(mean - self.rougher.mean(X)) / (self.usual_change + TINY)
        return Belief.normal(mean, self.rms * np.hypot(1, change**STEEPER))

    def exact_moments(self, inputs: Inputs) -> tuple[Array, Array] | None:
        return self.network.moments() if inputs is self.inputs else None

    def exact_indices(self, inputs: Inputs) -> tuple[Array, Array] | None:
        return self.network.sobol_indices() if inputs is self.inputs else None


@dataclass(eq=False)
class Kriged(Interpolant):
    """A Gaussian process, beside the network that chose its runs."""

    network: Network
    validated: float
    emulator: Emulator
    stretch: Array  # (m,): by how much validation found the process's own error bars too narrow

    def __post_init__(self) -> None:
        self.n_noises = self.emulator.n_noises
        self.margin = self.emulator.margin

    def mean(self, X: Array) -> Array:
        return self.emulator.mean(X)

    def noise(self, X: Array, mean: Array) -> Array:
        return self.emulator.noise(X, mean)

    def belief(self, X: Array) -> Belief:
        belief = self.emulator.belief(X)
        return belief._replace(stds=self.stretch * belief.stds)


def unvalidated(network: Network, y: Array) -> Composed:
    """Nothing has measured this network, so its error bars are the whole range of its runs' outputs y, (n, m)."""
    return Composed(network, math.nan, np.ptp(y, axis=0), network, np.ones(y.shape[1]))


def usual_points(validation: Validation) -> Array:
    n = min(N_POINTS, MAX_OUTPUTS // validation.y.shape[1] + 1)
    scores = np.random.default_rng(0).standard_normal((n, validation.d))
    return from_scores(validation.marginals, scores)


def composed(network: Network, rougher: Network, validation: Validation, tol: float) -> Composed:
    """A network that misses tol may err mostly along a kink, which few validation points are near.

    The change lies there too, and its true size takes no runs. So the error is raised by as much as those points
    understate the change.
    """
    spread = validation.spread()
    predicted = network.mean(validation.X)
    squares = validation.squared_errors(predicted).sum(axis=0)
    X = usual_points(validation)
    change = relative_squares(network.mean(X) - rougher.mean(X), spread).mean(axis=0)
    if squares.mean() > tol**2:
        seen = validation.squared_errors(validation.y + predicted - rougher.mean(validation.X)).sum(axis=0)
        squares *= np.maximum((change + squares) / (seen + squares + TINY), 1)
    usual_change = spread * np.sqrt(np.maximum(change, squares))
    rms = spread * np.sqrt(squares)
    if not varies(validation.y).any():  # by Laplace's rule, after n equal runs the next differs with chance 1 / (n + 2)
        rms = spread / math.sqrt(len(validation.y) + 2)
        usual_change = spread
    return Composed(network, math.sqrt(squares.mean()), rms, rougher, usual_change)


def spread_out(validation: Validation) -> Indices:
    """At most MAX_RUNS rows of the ledger: validation points, then each time the likely run farthest from the rest."""
    X = validation.simulator.runs.X
    U = np.column_stack([marginal.law.cdf(x) for marginal, x in zip(validation.marginals, X.T, strict=True)])
    masses = validation.run_masses()
    chosen = np.unique(validation.rows[: MAX_RUNS // 2]).tolist()
    gaps = by_chunks(lambda part: cdist(part, U[chosen], "sqeuclidean").min(axis=1), U, len(chosen))
    while len(chosen) < MAX_RUNS and (masses * gaps).any():
        chosen.append(np.argmax(masses * gaps))
        gaps = np.minimum(gaps, cdist(U, U[chosen[-1:]], "sqeuclidean")[:, 0])
    return np.sort(chosen)


def kriged(network: Network, validation: Validation, seed: int) -> Kriged:
    """The validation points are the best of its runs, so it is fitted to them too, and measured with each left out.

    They are few and have helped to choose its kernel, so its own forecast of its error counts for as much.
    """
    simulator = validation.simulator
    rows = spread_out(validation)
    logger.info("fitting a Gaussian process to %d runs", len(rows))
    table, points = average(simulator.runs.X[rows], simulator.outputs(rows))
    inputs = Inputs(None, [marginal.law for marginal in validation.marginals])
    regression = in_best_scale(functools.partial(Kriging, seed=seed), table)
    emulator = Emulator(regression, table, np.ones(len(table.X), bool), inputs)
    validation.audit(emulator.mean, all_runs=True)
    predicted = emulator.mean(validation.X)
    fitted = np.isin(validation.rows, rows)
    predicted[fitted] = validation.y[fitted] - emulator.left_out[points[np.searchsorted(rows, validation.rows[fitted])]]
    measured = validation.squared_errors(predicted).sum(axis=0)
    X = usual_points(validation)
    belief = regression.belief(X)
    std = np.hypot(belief.rms(), regression.margin * regression.noise(X, belief.mean))
    claimed = relative_squares(std, validation.spread()).mean(axis=0) * varies(validation.y)
    squares = (measured + claimed / emulator.margin**2) / 2
    stretch = np.sqrt(np.maximum(squares / np.where(claimed > 0, claimed, np.inf), 1))
    return Kriged(network, math.sqrt(squares.mean()), emulator, stretch)


def best_surrogate(
    networks: list[Network], rougher: Network, validation: Validation, tol: float, seed: int
) -> Composed | Kriged:
    """The network that validates best or, if that misses tol and a Gaussian process does better, the process."""
    for network in networks:
        validation.audit(network.mean, all_runs=True)
    network = min(networks, key=lambda network: validation.error(network.mean))
    if validation.error(network.mean) <= max(tol, BEST_CONCEIVABLE) or validation.d > MAX_FEATURES:
        return composed(network, rougher, validation, tol)
    validation.add_many()  # the network's runs lie on a few lines, and a process needs some between them
    process = kriged(network, validation, seed)
    unaided = composed(network, rougher, validation, tol)
    return process if process.validated < unaided.validated else unaided
