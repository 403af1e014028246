"""Measuring a model's error, such that a rare regime does not pass unseen.

Random points estimate the error, but a few dozen of them miss what happens in 2% of cases. Such regimes mostly begin
where some inputs are extreme, so a few more runs are made in the corners. Then every run, of whatever kind, is
compared with the model. The one that contradicts it most, a *counterexample*, joins the random points with a small
fixed weight. From then on it counts in the error, and growth can mend it like any other.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
from scipy import linalg, special

from uq_surrogates.core.inputs import quasi_uniform
from uq_surrogates.core.tables import Array, Indices, Mask, chunks
from uq_surrogates.models.tensor.marginals import Marginal, from_scores
from uq_surrogates.models.tensor.network import FLAT, HUGE
from uq_surrogates.models.tensor.simulator import Simulator

Predict = Callable[[Array], Array]  # (n, d) points -> (n, m) outputs

WIDENING = 0.6  # errors hide in the tails, so scores are drawn 1 + this / √d wide: weights are as uneven at any d
FEWEST_POINTS = 4  # under the tightest budget
USUAL_POINTS = 20  # until half the runs to the power 2/3 are more
BUDGET_SHARE = 1 / 5  # the most that the random points take; the corners take half as much
RENEW_AT = 0.8  # of the points wanted, so that they come in batches
MANY_POINTS = 128  # meet what happens in 3% of cases at least 98 times in 100

RUN_MASS = 1e-4  # the probability that a run stands for: it shows only if it errs by 100 times the RMS
CORNER_PAIRS = 16  # of opposite corners, with many inputs; any three then meet in a given way 99 times in 100
TWELVE_RUNS = (1, 1, -1, 1, 1, 1, -1, -1, -1, 1, -1)  # the row whose cyclic shifts make a design for 11 inputs


def corner_design(d: int, rng: np.random.Generator) -> Mask:
    """Which inputs are high, (n, d), in 8 to 32 corners among which any three inputs meet in all eight ways.

    They are Plackett and Burman's design of 12 runs, or else a Hadamard matrix and its opposite.
    """
    if 4 < d <= len(TWELVE_RUNS):
        signs = np.vstack([linalg.circulant(TWELVE_RUNS), -np.ones(len(TWELVE_RUNS))])[:, :d]
    else:
        half = linalg.hadamard(4 if d <= 4 else CORNER_PAIRS)[:, :d]
        if d > CORNER_PAIRS:
            half = rng.choice([-1, 1], (CORNER_PAIRS, d))
        signs = np.hstack([half, -half]).reshape(-1, d)
    return signs * rng.choice([-1, 1], d) > 0


class Validation:
    """The points X, with their outputs y, on which errors are measured. Errors are relative to `spread`."""

    def __init__(self, simulator: Simulator, marginals: Sequence[Marginal], rng: np.random.Generator) -> None:
        self.simulator = simulator
        self.marginals = marginals
        self.d = len(marginals)
        self.width = 1 + WIDENING / math.sqrt(self.d)
        self.rng = rng
        self.X: Array = np.empty((0, self.d))
        self.rows: Indices = np.empty(0, np.intp)  # of the points, in the ledger
        self.weights: Array = np.empty(0)  # a random point's importance weight, or a counterexample's mass
        self.random = np.empty(0, bool)
        self.fresh = np.empty(0, bool)  # not yet handed over to the fit
        self.masses: Array = np.empty(0)  # of each run in the ledger, if it became a counterexample

    @property
    def y(self) -> Array:
        return self.simulator.outputs(self.rows)

    def _append(self, X: Array, rows: Indices, weights: Array, random: bool) -> None:
        self.X = np.vstack([self.X, X])
        self.rows = np.append(self.rows, rows)
        self.weights = np.append(self.weights, weights)
        self.random = np.append(self.random, np.full(len(X), random))
        self.fresh = np.append(self.fresh, np.full(len(X), True))

    # Random points

    def _add_random(self, z: Array, width: float, optional: bool = False) -> None:
        """The points whose scores are `width` times the standard normal z, (n, d), weighted back to the laws."""
        X = from_scores(self.marginals, width * z)
        weights = np.exp(np.sum(math.log(width) + (1 - width**2) * z**2 / 2, axis=1))
        n = self.simulator.affordable(X) if optional else len(X)
        self._append(X[:n], self.simulator.require(X[:n]), weights[:n], random=True)

    def _add_even(self, n: int, width: float) -> None:
        """Up to n more, as the budget allows. They are Sobol points, which leave fewer holes."""
        self._add_random(special.ndtri(quasi_uniform(n, self.d, self.rng)), width, optional=True)

    def renew(self) -> None:
        """Keep the fresh points a small share of the runs and the budget, but take many before believing y constant."""
        simulator = self.simulator
        n_fresh = int(np.sum(self.random & self.fresh))
        wanted = max(USUAL_POINTS, len(simulator.used) ** (2 / 3) / 2)
        wanted = min(wanted, BUDGET_SHARE * simulator.budget, n_fresh + simulator.left / 2)
        if n_fresh < max(FEWEST_POINTS, RENEW_AT * wanted):
            n = int(max(FEWEST_POINTS, wanted)) - n_fresh
            self._add_random(self.rng.standard_normal((n, self.d)), self.width)
        while (self.y == self.y[0]).all() and len(self.X) < min(MANY_POINTS, simulator.left / 2):
            self._add_random(self.rng.standard_normal(self.X.shape), self.width)

    def add_many(self) -> bool:
        """Bring the random points up to MANY_POINTS, as far as the budget allows. Says whether any were added."""
        before = self.random.sum()
        n = min(MANY_POINTS - before, self.simulator.left)
        if n >= 1:
            self._add_even(int(n), width=1)  # the corners and the first points look after the tails
        return bool(self.random.sum() > before)

    def confirm(self) -> None:
        """Double the random points, as far as the budget allows: they favour a network that they chose among many."""
        self._add_even(int(self.random.sum()), self.width)

    def take(self, priorities: Array) -> Array:
        """Hand over to the fit the fresh point of highest priority."""
        chosen = np.argmax(np.where(self.fresh, priorities, -1))
        self.fresh[chosen] = False
        return self.X[chosen]

    # Corners and counterexamples

    def run_corners(self) -> None:
        """Run the corners, if the budget leaves room beside the least network."""
        ends = np.array([marginal.ends() for marginal in self.marginals])
        X = np.where(corner_design(self.d, self.rng.spawn(1)[0]), ends[:, 1], ends[:, 0])
        n = min(BUDGET_SHARE * self.simulator.budget, self.simulator.left - self.d - 1, 2 * len(X)) / 2
        self.simulator.attempt(X[: max(int(n), 0)])

    def run_masses(self) -> Array:
        """The probability that each run in the ledger stands for: RUN_MASS, or less in the tails."""
        new = self.simulator.runs.X[len(self.masses) :]
        plausible = [marginal.plausibility(x) for marginal, x in zip(self.marginals, new.T, strict=True)]
        self.masses = np.append(self.masses, RUN_MASS * np.prod(plausible, axis=0))
        return self.masses

    def audit(self, predict: Predict, all_runs: bool = False) -> bool:
        """Make a counterexample of a run that alone outweighs the model's error so far, and say whether there was one.

        Only this fit's own runs are looked at, unless `all_runs`.
        """
        simulator = self.simulator
        rows = np.arange(len(simulator.runs)) if all_runs else np.array(sorted(simulator.used | simulator.tried))
        rows = np.setdiff1d(rows, self.rows)
        X = simulator.runs.X[rows]
        masses = self.run_masses()[rows]
        spread = self.spread()
        squares = np.empty(len(rows))
        for part in chunks(len(rows), len(spread)):
            squares[part] = relative_squares(predict(X[part]) - simulator.outputs(rows[part]), spread).mean(axis=1)
        parts = masses * squares
        if parts.max(initial=0) <= max(self.error(predict), FLAT) ** 2:
            return False
        worst = [parts.argmax()]
        self._append(X[worst], rows[worst], masses[worst], random=False)
        return True

    # Errors

    def _shares(self, counted: Array) -> Array:
        """The probability that each point stands for, if the counted random points share the whole law."""
        return np.where(self.random, self.weights / self.weights[self.random & counted].sum(), self.weights)

    def centre(self) -> Array:
        """Each output's mean, (m,)."""
        y = self.y
        return y[0] + self._shares(self.random) @ (y - y[0])

    def spread(self) -> Array:
        """Each output's standard deviation, or its size if it is constant to rounding."""
        y = self.y
        n = self.random.sum()
        size = np.where(y.any(axis=0), np.abs(y).max(axis=0), 1)
        std = np.sqrt(self._shares(self.random) @ ((y - self.centre()) / size) ** 2 * n / (n - 1))
        return size * np.where(std > FLAT, std, 1)

    def squared_errors(self, predicted: Array) -> Array:
        """Each point's part, (n, m), in each output's mean squared error, from the predictions at X.

        A point that was taken can only add to it: dropping the worst points, mended or not, would flatter the fit.
        """
        return self._shares(self.fresh)[:, None] * relative_squares(predicted - self.y, self.spread())

    def error(self, predict: Predict) -> float:
        """The relative RMS error; for several outputs, the RMS of theirs."""
        return math.sqrt(self.squared_errors(predict(self.X)).mean(axis=1).sum())


def relative_squares(misses: Array, spread: Array) -> Array:
    return np.minimum(np.abs(misses) / spread, HUGE) ** 2
