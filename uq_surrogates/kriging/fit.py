"""Fitting one process to its runs, with error bars as wide as cross-validation finds that they must be."""

from typing import NamedTuple

import numpy as np
from scipy import special
from scipy.spatial.distance import cdist

from uq_surrogates.kriging.bends import unbend
from uq_surrogates.kriging.optimiser import Estimate, log_diagonal, optimise
from uq_surrogates.kriging.process import Process, Sample
from uq_surrogates.kriging.search import choose, radial_start, residuals_of_y, with_faint_noise
from uq_surrogates.tables import Array, Indices

SEARCH_RUNS = 120  # the search sees at least these,
SEARCH_RUNS_PER_INPUT = 15  # and these,
SEARCH_SHARE = 0.3  # and this share of all
REGROWTH = 1.5  # a refit searches afresh once the runs have grown by this factor
N_SKETCH = 8  # columns that stand for a wider output in the likelihood

CROWD_DROP = 0.2  # the runs' spacing falls by this factor as their number doubles; evenly spread, by 0.5 at most
CROWD_SHARE = 0.25  # fewer runs than this in crowds do no harm
MIN_SPREAD = 10  # runs, and one more per input, that never count as crowded
TELLING = 0.7  # crowded runs whose misses are this large beside the others' have something to say

# Hyperparameters that have seen every run make leave-one-out errors too small, the more so the more they have learnt.
OPTIMISM = 1.5  # the log of that factor per unit of complexity per run, as measured on test functions
DOUBT = 0.5  # as much again for the error bars, since the factor itself is uncertain
MAX_COMPLEXITY = 1.5  # per run; more comes from finding an exact formula
LEVEL = 0.975  # of the interval that Student's law widens
REACH = 2  # standard deviations at which a bent interval is measured


class Choice(NamedTuple):
    """What a search found, for a refit to start from."""

    estimate: Estimate
    n_runs: int  # at the time of the search

    def is_recent(self, n: int) -> bool:
        return n < REGROWTH * self.n_runs


def farthest_first(x: Array) -> tuple[Indices, int]:
    """An order in which each run is the farthest from those before it, and how many of them come before the crowds.

    A *crowd* is what an optimiser leaves: runs far closer together than the rest.
    """
    n, d = x.shape
    distances = cdist(x, x)
    order = [int(distances.sum(axis=0).argmax())]
    gaps = distances[order[0]].copy()
    spacings = [np.inf]
    for _ in range(n - 1):
        gaps[order[-1]] = -1
        order.append(int(gaps.argmax()))
        spacings.append(gaps[order[-1]])
        np.minimum(gaps, distances[order[-1]], out=gaps)
    for k in range(MIN_SPREAD + d, int((1 - CROWD_SHARE) * n)):
        if spacings[k] < CROWD_DROP * spacings[k // 2]:
            return np.array(order), k
    return np.array(order), n


def sketch(sample: Sample) -> Sample:
    """A few columns with nearly the same likelihood as all: the principal components, the lesser added to the greater."""
    m = sample.y.shape[1]
    if m <= N_SKETCH:
        return sample
    shapes, sizes, _ = np.linalg.svd(sample.y - sample.y.mean(axis=0), full_matrices=False)
    into = np.arange(len(sizes))[:, None] % N_SKETCH == np.arange(N_SKETCH)
    return sample._replace(y=shapes * sizes @ into, scatter=sample.scatter.sum(axis=1, keepdims=True))


def rms(values: Array, axis: int | None = None) -> Array:
    return np.sqrt(np.mean(values**2, axis=axis))


def scale_of_misses(process: Process, rows: slice) -> Array:
    """The sigma, (m,), that these runs' leave-one-out errors call for."""
    residuals, spread = process.left_out()
    return rms((residuals / spread)[rows], axis=0)


def decide(sample: Sample, seed: int, start: Choice | None) -> Choice:
    """The model of runs that stand farthest first."""
    n, d = sample.x.shape
    if not sample.y.any() and not sample.scatter.any():
        return Choice(radial_start(d, log_diagonal(sample.x) - 1), 0)
    if start is not None and start.is_recent(n):
        return start._replace(estimate=optimise(sample, with_faint_noise(sample, start.estimate)))
    n_search = max(SEARCH_RUNS, SEARCH_RUNS_PER_INPUT * d, int(SEARCH_SHARE * n))
    if n < REGROWTH * n_search:
        n_search = n
    return Choice(choose(sample, n_search, seed), n)


class Fit:
    """A process with calibrated error bars, for outputs that share a kernel.

    `left_out`, (n, m), holds honest out-of-sample residuals of y, and `misses` the same over their predicted spread.
    `caution` is the factor by which the standard deviation exceeds the RMS error to expect.
    """

    def __init__(self, sample: Sample, seed: int, start: Choice | None = None) -> None:
        order, n_spread = farthest_first(sample.x)
        sample = sample.take(order)
        few = sketch(sample)

        # The runs of a crowd predict each other down to rounding. The likelihood would take that for a tiny variance,
        # and shorten the lengths to suit. So they help to choose the model only if they show noise or finer features.
        self.choice = decide(few.take(slice(n_spread)), seed, start)
        if n_spread < len(order):
            process = Process(self.choice.estimate.model, few)
            crowd = np.linalg.norm(scale_of_misses(process, slice(n_spread, None)))
            if crowd > TELLING * np.linalg.norm(scale_of_misses(process, slice(n_spread))):
                n_spread = len(order)
                self.choice = decide(few, seed, start)

        model = self.choice.estimate.model
        self.process = Process(model, sample)
        residuals, spread = self.process.left_out()
        complexity = min(self.choice.estimate.complexity / n_spread, MAX_COMPLEXITY)
        optimism = np.exp(OPTIMISM * complexity)
        likeliest = self.process.sigma * np.sqrt((len(order) - 1) / (n_spread - 1))
        # The few largest errors decide the scale, so the interval is Student's, with about √n degrees of freedom.
        self.caution = np.exp(DOUBT * complexity) * special.stdtrit(1 + np.sqrt(n_spread), LEVEL) / special.ndtri(LEVEL)
        self.sigma = self.caution * optimism * np.maximum(rms((residuals / spread)[:n_spread], axis=0), likeliest)
        back = np.argsort(order)
        self.left_out = optimism * residuals_of_y(model, sample.y, residuals)[back]
        self.misses = (residuals / spread)[back]

    def posterior(self, x: Array) -> tuple[Array, Array]:
        """The mean and the standard deviation of a new run, (a, m). A bent interval counts by its longer side."""
        g = self.process.to_runs(x)
        y_bend = self.process.model.y_bend
        f = self.process.latent(g)
        mean = unbend(f, y_bend).value
        std = self.sigma * np.sqrt(self.process.variance(g) + self.process.factor.noise)[:, None]
        if y_bend != 0:
            std = np.abs(unbend(f + np.copysign(REACH * std, y_bend), y_bend).value - mean) / REACH
        return mean, std
