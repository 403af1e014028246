"""What every fitted model offers: a prediction, a belief about the true output, and the noise of a new run.

Points X are (n, d) and outputs (n, m), both in physical units. Callers pass one chunk of points at a time.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import special

from uq_surrogates.core.atoms import Atoms
from uq_surrogates.core.inputs import Inputs
from uq_surrogates.core.tables import TINY, Array, Indices, Mask, chunks

MISTRUST = 0.1  # the chance that error bars are too narrow, as they are where a feature has not been seen,
WIDER = 3.0  # and the factor by which they then are
MAX_VECTOR = 16  # outputs: more are a curve
FLAT = 1e-12  # of an output's size: a standard deviation that is only rounding


class Belief(NamedTuple):
    """A prediction, and where the true mean response may lie: a mixture of k normal laws. Noise is left out."""

    mean: Array  # (n, m): the prediction. At a jump it takes one side, and is not the mixture's mean.
    weights: Array  # (k, n, m) or (k, n, 1), summing to 1 over k
    means: Array  # (k, n, m)
    stds: Array  # (k, n, m)

    @classmethod
    def normal(cls, mean: Array, std: Array) -> Self:
        return cls(mean, np.ones((1, len(mean), 1)), mean[None], std[None])

    def average(self, values: Array) -> Array:
        """The mean over the mixture, (n, m), of values (k, n, m)."""
        return (self.weights * values).sum(axis=0)

    def errors(self) -> Array:
        """The RMS error of the prediction, (k, n, m), if each part of the mixture is the true one."""
        return np.hypot(self.means - self.mean, self.stds)

    def rms(self) -> Array:
        """The RMS error of the prediction, (n, m)."""
        return np.hypot.reduce(np.sqrt(self.weights) * self.errors(), axis=0)

    def moved_to(self, mean: Array) -> Self:
        """The same errors about another prediction."""
        return self._replace(mean=mean, means=self.means + (mean - self.mean))

    def mixed_with(self, other: "Belief", chance: Any) -> Self:
        """The same prediction, with a chance, at most (n, m), that the other belief is the true one."""
        weights = [(1 - chance) * self.weights, chance * other.weights]
        width = max(part.shape[2] for part in weights)
        return self._replace(
            weights=np.concatenate([np.broadcast_to(part, (*part.shape[:2], width)) for part in weights]),
            means=np.concatenate([self.means, other.means]),
            stds=np.concatenate([self.stds, other.stds]),
        )

    def chance(self, above: Any, below: Any) -> Array:
        """The probability that above < y < below, (n, m), allowing for error bars that are too narrow."""

        def within(stds: Array) -> Array:
            with np.errstate(over="ignore"):
                under_top = special.ndtr((below - self.means) / stds) if np.isfinite(below).any() else 1
                under_foot = special.ndtr((above - self.means) / stds) if np.isfinite(above).any() else 0
            return np.asarray(under_top - under_foot)

        stds = self.stds + TINY
        return self.average((1 - MISTRUST) * within(stds) + MISTRUST * within(WIDER * stds)).clip(0, 1)


class Kernel(NamedTuple):
    """How the errors of some outputs are correlated between two sets of points, A and B. All is in one unit."""

    columns: Indices
    covariance: Array  # (a, b)
    variance: Array  # (a,), at A
    noise: float  # the variance that a run cannot remove


class Model:
    """A subclass sets `m`, and supplies `mean` and `belief`. It overrides the rest where it knows better."""

    m: int  # outputs
    margin: Any = 1.0  # (m,): the factor by which the belief is wider than the error to expect, so that intervals hold
    n_errors: float = 1  # about how many independent parts the error has: the runs of a regression, 1 if of one sign
    n_noises = 0  # the normal scores that `run` takes: 0 if a new run is the mean
    varied: Any = True  # (m,): the outputs whose runs were not all equal
    has_borders = False  # whether the error gathers in thin bands, which only many points meet

    def mean(self, X: Array) -> Array:
        """The prediction: the mean of a new run."""
        raise NotImplementedError

    def belief(self, X: Array) -> Belief:
        raise NotImplementedError

    def noise(self, X: Array, mean: Array) -> Array:
        """The standard deviation of a new run about the mean response, given the prediction at X."""
        return np.zeros_like(mean)

    def run(self, X: Array, Z: Array) -> Array:
        """New runs, whose noise has the normal scores Z, (n, n_noises)."""
        mean = self.mean(X)
        return mean + self.noise(X, mean) * Z if self.n_noises else mean

    def errors(self, X: Array) -> Array:
        """One standard deviation of each of q independent errors, (n, m, q): they give the outputs' correlation."""
        return self.belief(X).rms()[:, :, None] * np.eye(self.m)

    def kernels(self, A: Array, B: Array) -> list[Kernel]:
        """The errors' correlation between points, for the outputs of which it is known."""
        return []

    def swapped_means(self, A: Array, B: Array, groups: Sequence[Mask]) -> Iterator[Array]:
        """The predictions at A, with each group of inputs in turn taken from B."""
        return (self.mean(np.where(group, B, A)) for group in groups)

    def exact_moments(self, inputs: Inputs) -> tuple[Array, Array] | None:
        """The prediction's mean and variance, each (m,), if they take no sampling under these laws."""
        return None

    def exact_indices(self, inputs: Inputs) -> tuple[Array, Array] | None:
        """Likewise its first-order and total Sobol indices, each (d, m)."""
        return None

    @functools.cached_property
    def atoms(self) -> Atoms | None:
        """The values that the outputs rest on, if the model does not give them exactly."""
        return None

    def event(self, above: Array, below: Array) -> tuple[Array, Array]:
        """The thresholds, each (m,), between which `run` lies where the simulator lies strictly between these."""
        return self.atoms.event(above, below) if self.atoms else (above, below)

    def resting(self, values: Array) -> Array:
        """Some values of `run`, (..., m), with each that stands for an atom put on it."""
        return self.atoms.resting(values) if self.atoms else values

    def locate(self, X: Array) -> Array:
        """The points, in units in which distances between runs are measured."""
        raise NotImplementedError

    def tail_error(self, X: Array, mean: Array, thresholds: Array) -> Array:
        """The further error, (n, m), of outputs on their way to some thresholds, (k, m), that few runs have reached.

        A new regime may set in there. The belief leaves this out, as it cannot move an output towards the other tail.
        """
        return np.zeros_like(mean)

    def runs_beyond(self, X: Array) -> Array:
        """How many runs lie at least as far from the centre of the inputs as each point, (n,)."""
        return np.full(len(X), np.inf)

    def objection(self, inputs: Inputs, seed: int) -> str | None:
        """Why the runs cannot speak for these laws, and what to do about it, if so."""
        return None

    def error(self, inputs: Inputs, seed: int) -> float:
        """`error_` under these laws."""
        squares = self.relative_squares(self.error_points(inputs, seed))
        counted = np.isfinite(squares) & (self.varied | ~np.any(self.varied))  # constant outputs count only if all are
        return float(np.sqrt(squares[counted].mean())) if counted.any() else 0.0

    def error_points(self, inputs: Inputs, seed: int) -> Array:
        return inputs.draw(self.n_points, np.random.default_rng(seed))

    @property
    def n_points(self) -> int:
        """How many points it takes to find where the error lies."""
        return 2**14 if self.has_borders else 2**10

    def relative_squares(self, X: Array) -> Array:
        """The squared error to expect of new runs at X, over their variance, (m,); NaN if surely constant."""
        sums = np.zeros((4, self.m))
        for rows in chunks(len(X), 16 * self.m):
            belief = self.belief(X[rows])
            if rows.start == 0:
                centre = belief.mean[0]
                units = np.abs(belief.mean).max(axis=0) + belief.rms().max(axis=0) + TINY
            noise = (self.noise(X[rows], belief.mean) / units) ** 2
            doubt = belief.average((belief.stds / units / self.margin) ** 2) + noise
            spread = (belief.means - centre) / units
            error = belief.average(((belief.means - belief.mean) / units) ** 2) + doubt
            sums += np.sum([error, belief.average(spread), belief.average(spread**2), doubt], axis=1)
        error, mean, square, doubt = sums / len(X)
        variance = np.maximum(square - mean**2, 0) + doubt
        return error / np.where(variance > FLAT**2, variance, np.nan)


class Regression(Model):
    """A model that was fitted to a table of N distinct runs."""

    n_noises = 1
    left_out: Array  # (N, m): each run less its prediction from the others

    @property
    def unwrapped(self) -> Any:
        """The regression inside any transform."""
        return self
