"""From a tolerance and a budget to a network: rounds of measuring it, finding what it lacks, and adding that.

Probes foresee the error, but miss what lies off their grids; validation misses what is rare. So both must pass: the
norm of the gains must be under the *target*, and the validation error under the *goal*.
"""

import logging
import math
from itertools import takewhile

import numpy as np

from uq_surrogates.tables import Array
from uq_surrogates.tensor.growth import Growth
from uq_surrogates.tensor.network import Network
from uq_surrogates.tensor.simulator import BudgetSpent

logger = logging.getLogger("tbcf")

# These margins were found by experiment, and are no part of the mathematics.
GOAL = 0.75  # of the tolerance, as the validation error is itself uncertain
TARGET = 0.5  # of the tolerance,
TARGET_INPUTS = 8  # and falling as 1 / √d beyond this many inputs: many small errors add up to more than their norm
FAR_FROM_TOL = 30  # times the tolerance: an error that warrants looking for a tree
NEARLY_RIGHT = 3  # the factor within which the probes foresee the error
SEARCH_SHORTFALL = 2  # the factor by which they must fall short of it to call a search for blame,
SEARCH_PRICE = 400  # plus this times the search's share of the runs so far
SUSPECT_SHARE = 0.1  # of the error, divided among the nodes: a node that errs by more is probed at the failure
ROUND_SHARE = 0.03  # more runs, after which a new measurement is worth its time
IDLE_ROUNDS = 5  # in a row that find nothing to add
EXACT = 1000  # times the rounding of y: an error this small means that the function seems a polynomial
AUDIT_EVERY = 2  # the factor by which the runs grow between audits
ROUGHER = 3  # times the best network's error, for an earlier one to show where that error lies

PATIENCE = (1000, 200)  # runs, and runs per input, before the pace is judged
PACE_SPAN = 8  # the factor in runs over which it is
PACE = 5  # the least fall of the error over that span; a smooth function's is far greater
PACE_IN_BUDGET = 1.5  # the same where the user has set aside the runs
OVERTIME = 1.5  # the factor in runs for which the probes may chase noise below the goal


class Rounds:
    """`run` leaves the best network in `best`, and says what kept it from passing, if anything."""

    def __init__(self, growth: Growth, tol: float) -> None:
        self.growth = growth
        self.validation = growth.validation
        self.simulator = growth.simulator
        self.tol = tol
        self.goal = GOAL * tol
        self.target = TARGET * tol / math.sqrt(max(1, len(growth.leaves) / TARGET_INPUTS))
        self.constant = Network.constant(growth.tree, self.validation.centre())
        self.records = [(1.0, self.constant)]  # the networks that were the best in their time, with their errors
        self.history: list[tuple[int, float]] = []  # after each round on this tree, its runs and the least error
        self.tree_start = 0  # the runs made before this tree
        self.audited = 0  # the runs at the last audit
        self.extremes_run = False

    @property
    def best(self) -> Network:
        return self.records[-1][1]

    @property
    def n_runs(self) -> int:
        return len(self.simulator.used)

    def run(self) -> str | None:
        try:
            return self._run()
        except BudgetSpent:
            return f"the budget of {self.simulator.budget} runs allows no better"

    def _run(self) -> str | None:
        idle_rounds = 0
        while idle_rounds < IDLE_ROUNDS:
            network = self.growth.network()
            start = self.n_runs
            squares = self.measure(network)
            error = math.sqrt(squares.sum())
            self.history.append((start - self.tree_start, self.records[-1][0]))
            if self.stalled():
                if self.records[-1][0] > self.goal or self.withstands_audit(self.best):
                    return "it falls too slowly, as it does with noise, a jump or a kink"
                self.history.clear()
                continue
            if self.growth.start_again() or (error > FAR_FROM_TOL * self.tol and self.growth.change_tree(self.tol)):
                self.history.clear()
                self.tree_start = self.n_runs
                continue

            gains = self.growth.gains()
            settled = math.hypot(*gains) <= self.target
            exact = error <= EXACT * self.growth.rounding
            if exact and self.validation.doubt_exactness():
                continue
            if (exact or (settled and error <= self.goal)) and not self.withstands_audit(network):
                continue
            if settled and error <= self.goal:
                self.record(error, network)
                return None
            gains = self.look_closer(gains, squares, start)
            if math.hypot(*gains) > self.target:
                self.enlarge(gains, start)
                idle_rounds = 0
            else:
                self.target /= 2
                idle_rounds += 1
        return "nothing more helps, as happens with a limit on rank or degree, rounding errors or a jump"

    def measure(self, network: Network) -> Array:
        """Each validation point's part in the squared error. The network is kept if it is the best so far."""
        validation = self.validation
        validation.renew()
        if self.n_runs >= AUDIT_EVERY * self.audited:
            self.audited = self.n_runs
            validation.audit(self.constant.mean)  # finds a peak that the spread leaves out
            validation.audit(network.mean)
        squares = validation.squared_errors(network.mean(validation.X)).mean(axis=1)
        error = math.sqrt(squares.sum())
        if error > self.records[-1][0]:  # which may date from fewer points
            self.records[-1] = (validation.error(self.best.mean), self.best)
        if error <= self.records[-1][0]:
            self.record(error, network)
        logger.info("%d runs, error %.2g", self.n_runs, self.records[-1][0])
        return squares

    def record(self, error: float, network: Network) -> None:
        """Make the network the best, and forget all before the last that is clearly rougher."""
        self.records.append((error, network))
        while len(self.records) > 2 and self.records[1][0] > ROUGHER * error:
            del self.records[0]

    def withstands_audit(self, network: Network) -> bool:
        """Whether no run contradicts a network that seems to pass. This fit's own runs come first, to be retraced."""
        validation = self.validation
        if not self.extremes_run:
            self.extremes_run = True
            validation.run_extremes(network.mean)
        return not (validation.audit(network.mean) or validation.audit(network.mean, all_runs=True))

    def stalled(self) -> bool:
        """Whether the error falls too slowly to go on, or has long been under the goal."""
        n_runs, error = self.history[-1]
        met = list(takewhile(lambda entry: entry[1] <= self.goal, reversed(self.history)))
        if met:
            return n_runs > OVERTIME * met[-1][0]
        before = [earlier for n, earlier in self.history if n <= n_runs / PACE_SPAN]
        pace = PACE if self.simulator.budget == math.inf else PACE_IN_BUDGET
        patience = np.dot(PATIENCE, [1, len(self.growth.leaves)])
        return bool(n_runs > patience and before and error > before[-1] / pace)

    def look_closer(self, gains: Array, squares: Array, n_runs: int) -> Array:
        """The gains, after a search from the worst validation point if the probes miss something."""
        nodes = self.growth.nodes
        error = math.sqrt(squares.sum())
        foreseen = math.hypot(*gains)
        if foreseen <= self.target and error < NEARLY_RIGHT * foreseen:
            self.target = foreseen / 2  # only ask more of them
            return gains
        error = min(error, 1)
        search_share = sum(len(node.rows) for node in nodes) / n_runs  # a search takes up to a run for every row
        if foreseen > self.target and foreseen * (SEARCH_SHORTFALL + SEARCH_PRICE * search_share) >= error:
            return gains
        level = max(2 * self.target / math.sqrt(len(nodes)), SUSPECT_SHARE * error / len(nodes))
        return self.growth.gains(self.validation.take(squares), level)

    def enlarge(self, gains: Array, start: int) -> None:
        """Take steps until the round has had its share of runs."""
        while math.hypot(*gains) > self.target:
            self.growth.enlarge(gains, self.target)
            if self.n_runs - start > ROUND_SHARE * min(start, self.simulator.left):
                return
            gains = self.growth.gains()
