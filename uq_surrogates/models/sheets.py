"""A Gaussian process in place of an element's polynomial, where the output runs away just before a jump.

A few runs on such a pole make a polynomial swing all over its element. A Gaussian process keeps the trouble local.
"""

import numpy as np

from uq_surrogates.core.model import Belief, Regression
from uq_surrogates.core.repeats import Table
from uq_surrogates.core.tables import Array
from uq_surrogates.models.kriging.regression import Kriging
from uq_surrogates.models.piecewise.robust import Piecewise

SHEET_RUNS = (10, 300)  # of an element: fewer tell too little, and more take too long
GOOD_SHEET = 1e-3  # of the output's range: a median miss that is not worth a process
SHEET_GAIN = 2  # times less median miss, for which the process is taken
SURE_ROUTE = 0.99  # a left-out run that is less sure to reach its own element keeps the border's error


class Sheets(Regression):
    """The elements and borders of a piecewise model of one output, with `processes` for some of the elements."""

    m = 1
    has_borders = True

    def __init__(self, piecewise: Piecewise, processes: dict[int, Kriging]) -> None:
        self.piecewise = piecewise
        self.processes = processes
        self.left_out = piecewise.left_out.copy()
        for e, process in processes.items():
            own = piecewise.labels == e
            sure = piecewise.shared.routing[own, e, None] > SURE_ROUTE
            self.left_out[own] = np.where(sure, process.left_out, self.left_out[own])

    def mean(self, X: Array) -> Array:
        mean = self.piecewise.mean(X)
        element = self.piecewise.element(X)
        for e, process in self.processes.items():
            mean[element == e] = process.mean(X[element == e])
        return mean

    def belief(self, X: Array) -> Belief:
        _, weights, means, stds = self.piecewise.belief(X)
        for e, process in self.processes.items():
            rows = weights[e, :, 0] > 0
            belief = process.belief(X[rows])
            means[e, rows] = belief.mean
            stds[e, rows] = belief.rms()
        return Belief(self.mean(X), weights, means, stds)

    def noise(self, X: Array, mean: Array) -> Array:
        noise = self.piecewise.noise(X, mean)
        element = self.piecewise.element(X)
        for e, process in self.processes.items():
            noise[element == e] = process.noise(X[element == e], mean[element == e])
        return noise

    def __repr__(self) -> str:
        return f"MEACD with {len(self.piecewise.degrees)} elements, {len(self.processes)} of them a GP"


def with_processes(piecewise: Piecewise, table: Table, seed: int) -> Regression:
    """The same model, with a process for each element that it suits far better."""
    processes = {}
    for e in range(len(piecewise.degrees)) if piecewise.has_borders and piecewise.m == 1 else ():
        own = piecewise.labels == e
        if SHEET_RUNS[0] <= own.sum() <= SHEET_RUNS[1]:
            miss = np.median(np.abs(piecewise.left_out[own]))
            if miss > GOOD_SHEET * np.ptp(table.Y):
                process = Kriging(table.take(own), seed)
                if SHEET_GAIN * np.median(np.abs(process.left_out)) < miss:
                    processes[e] = process
    return Sheets(piecewise, processes) if processes else piecewise
