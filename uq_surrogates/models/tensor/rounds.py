"""From a tolerance and a budget to a network: rounds of measuring it, finding what it lacks, and adding that.

Probes foresee the error, but miss what lies off their grids; validation misses what is rare. So both must pass: the
norm of the gains must be under the *target*, and the validation error under the *goal*.
"""

import logging
import math
from itertools import takewhile
from typing import NamedTuple

from uq_surrogates.core.tables import Array
from uq_surrogates.models.tensor.growth import EXACT, FAR, Growth
from uq_surrogates.models.tensor.network import Network
from uq_surrogates.models.tensor.nodes import SAFETY
from uq_surrogates.models.tensor.simulator import BudgetSpent

logger = logging.getLogger("tbcf")

# These margins were found by experiment, and are no part of the mathematics.
GOAL = 0.75  # of the tolerance, as the validation error is itself uncertain
TARGET = 0.5  # of the tolerance
TRACE_PRICE = 400  # times a trace's share of the runs so far: the factor by which the probes must miss the error
ROUND_SHARE = 0.03  # more runs, after which a new measurement is worth its time
IDLE_ROUNDS = 5  # in a row that find nothing to add
DEGREES_PER_DIGIT = 5  # of the tolerance: a smooth function needs fewer
ROUGHER = 3  # times the best network's error, for an earlier one to show where that error lies

PATIENCE = 200  # runs for each input, and for five more, before the pace is judged
PACE_SPAN = 8  # the factor in runs over which it is judged
PACE = 5  # the least fall of the error over that span; a smooth function's is far greater
PACE_IN_BUDGET = 1.5  # the same where the user has set aside the runs
OVERTIME = 2  # the factor in runs for which the probes may chase noise once the goal is met


class Record(NamedTuple):
    network: Network
    error: float


class Progress(NamedTuple):
    """After one round."""

    n_runs: int  # that growth has made since the present anchor and tree
    error: float  # the least so far


class Rounds:
    """The state of one fit between its rounds."""

    def __init__(self, growth: Growth, tol: float) -> None:
        self.growth = growth
        self.validation = growth.validation
        self.simulator = growth.simulator
        self.tol = tol
        self.goal = GOAL * tol
        self.target = TARGET * tol
        self.constant = Network.constant(growth.tree, self.validation.centre())
        self.records = [Record(self.constant, 1.0)]  # the best networks in their time, from the last clearly rougher
        self.history: list[Progress] = []
        self.start = 0  # the runs that growth made before the present anchor and tree
        self.audited = 0  # the runs at the last audit

    @property
    def best(self) -> Record:
        return self.records[-1]

    @property
    def n_runs(self) -> int:
        return len(self.simulator.used)

    def run(self) -> str | None:
        """Grow the network until it passes. If it cannot, say why, and validate the best one further."""
        try:
            obstacle = self.grow()
        except BudgetSpent:
            obstacle = f"the budget of {self.simulator.budget} runs allows no better"
        if obstacle:
            self.confirm()
        return obstacle

    def grow(self) -> str | None:
        idle_rounds = 0
        while idle_rounds < IDLE_ROUNDS:
            # Measure the network.
            network = self.growth.network()
            n_runs = self.n_runs
            squares = self.measure(network)
            error = math.sqrt(squares.sum())
            self.history.append(Progress(n_runs - self.start - len(self.validation.X), self.best.error))
            if self.stalled():
                return "it falls too slowly, as it does with noise, a jump or a kink"
            if self.growth.start_again() or (error > FAR * self.tol and self.growth.change_tree(self.tol)):
                self.history.clear()
                self.start = self.n_runs - len(self.validation.X)
                continue

            # Doubt a success. A simulator that seems a polynomial is often one only until it yields.
            gains = self.growth.gains()
            if error <= EXACT * self.growth.rounding and self.validation.add_many():
                continue
            if math.hypot(*gains) <= self.target and error <= self.goal:
                if (self.seems_rough() and self.validation.add_many()) or not self.withstands_audit(network):
                    continue
                self.record(network, error)
                return None
            if self.chasing_noise():
                if self.confirm() <= self.tol:
                    return None
                self.history.clear()
                continue

            # Find what it lacks, and add that.
            gains = self.look_closer(gains, squares, n_runs)
            if math.hypot(*gains) > self.target:
                self.enlarge(gains, n_runs)
                idle_rounds = 0
            else:
                self.target /= 2
                idle_rounds += 1
        return "nothing more helps, as happens with a limit on rank or degree, rounding errors or a jump"

    def measure(self, network: Network) -> Array:
        """Each validation point's part in the squared error. The network is kept if it is the best so far."""
        validation = self.validation
        validation.renew()
        if self.n_runs >= 2 * self.audited:
            self.audited = self.n_runs
            validation.audit(self.constant.mean)  # finds a peak that the spread leaves out
            validation.audit(network.mean)
        squares = validation.squared_errors(network.mean(validation.X)).mean(axis=1)
        error = math.sqrt(squares.sum())
        if error > self.best.error:  # which may date from fewer points
            self.measure_best()
        if error <= self.best.error:
            self.record(network, error)
        logger.info("%d runs, error %.2g", self.n_runs, self.best.error)
        return squares

    def measure_best(self) -> None:
        self.records[-1] = Record(self.best.network, self.validation.error(self.best.network.mean))

    def confirm(self) -> float:
        """The best network's error, after more points and an audit."""
        while not self.withstands_audit(self.best.network):
            logger.info("a run contradicts the network")
        self.validation.confirm()
        self.measure_best()
        return self.best.error

    def record(self, network: Network, error: float) -> None:
        self.records.append(Record(network, error))
        while self.records[1].error > ROUGHER * error:
            del self.records[0]

    def withstands_audit(self, network: Network) -> bool:
        """Whether no run contradicts the network. This fit's own runs come first, so that it can be retraced."""
        validation = self.validation
        return not (validation.audit(network.mean) or validation.audit(network.mean, all_runs=True))

    def seems_rough(self) -> bool:
        """Whether an input has needed so high a degree that the error may lie in a narrow band, as along a kink."""
        degree = max(len(leaf.points) for leaf in self.growth.leaves) - 1
        return bool(10 ** (-degree / DEGREES_PER_DIGIT) <= self.tol)

    def chasing_noise(self) -> bool:
        """Whether the goal has long been met, though the gains are still above the target."""
        met = takewhile(lambda entry: entry.error <= self.goal, reversed(self.history))
        return any(OVERTIME * entry.n_runs < self.history[-1].n_runs for entry in met)

    def stalled(self) -> bool:
        """Whether the error is above the goal, and falls too slowly to go on."""
        n_runs, error = self.history[-1]
        before = [entry.error for entry in self.history if entry.n_runs <= n_runs / PACE_SPAN]
        pace = PACE if self.simulator.budget == math.inf else PACE_IN_BUDGET
        patience = PATIENCE * (len(self.growth.leaves) + 5)
        return bool(n_runs > patience and before and error > max(self.goal, before[-1] / pace))

    def look_closer(self, gains: Array, squares: Array, n_runs: int) -> Array:
        """The gains, after tracing the error at the worst validation point, if the probes miss something."""
        nodes = self.growth.nodes
        error = min(math.sqrt(squares.sum()), 1)
        foreseen = math.hypot(*gains)
        share = sum(len(node.rows) for node in nodes) / n_runs  # a trace takes up to a run for every row
        if foreseen > self.target and foreseen * (SAFETY + TRACE_PRICE * share) >= error:
            return gains
        threshold = max(SAFETY * self.target / math.sqrt(len(nodes)), error / len(nodes) / FAR)
        return self.growth.gains(self.validation.take(squares), threshold)

    def enlarge(self, gains: Array, start: int) -> None:
        """Take steps until the round has had its share of runs."""
        while math.hypot(*gains) > self.target:
            self.growth.enlarge(gains, self.target)
            if self.n_runs - start > ROUND_SHARE * min(start, self.simulator.left):
                return
            gains = self.growth.gains()
