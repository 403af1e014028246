"""Fitting one process to its runs, with error bars as wide as its leave-one-out errors call for."""

from typing import NamedTuple

import numpy as np
from scipy import special
from scipy.spatial.distance import cdist

from uq_surrogates.core.tables import Array, Indices
from uq_surrogates.models.kriging.bends import bend
from uq_surrogates.models.kriging.kernels import Nested, Tree
from uq_surrogates.models.kriging.optimiser import Estimate, optimise
from uq_surrogates.models.kriging.process import FLOOR, Process, Sample, product, rms, strips
from uq_surrogates.models.kriging.search import (
    REGROWTH,
    choose,
    radial_start,
    tree_start,
    with_faint_noise,
    without_idle_inputs,
)

N_SKETCH = 8  # columns that stand for a wider output in the likelihood

CROWD_DROP = 0.2  # the runs' spacing falls by this factor as their number doubles; evenly spread, by 0.5 at most
NO_NOISE = 1e-8  # of the variance
CROWD_SHARE = 0.25  # fewer runs than this in crowds do no harm
MIN_SPREAD = 10  # runs, and one more per input, that never count as crowded
INFORMATIVE = 0.7  # crowded runs whose misses are this large beside the others' have something to say

# Hyperparameters that have seen every run make leave-one-out errors too small, the more so the more they have learnt.
OPTIMISM = 1.5  # the log of that factor per unit of complexity per run, as measured on test functions
NOISE_RELIEF = 2 / 3  # of that log, for errors that are all noise: each hyperparameter then fits only one run's
DOUBT = 0.4  # is added to OPTIMISM for the error bars, since the factor itself is uncertain
MAX_COMPLEXITY = 1.1  # per run; more comes from finding an exact formula
MATCHED = 0.975  # the quantile at which Student's law is matched
N_NEARBY = 2  # neighbours of a run, as far as which misses count as nearby
NOISE_SCATTER = 2  # times the usual variance, which noise alone gives a few runs by chance
LOCAL_SHARE = 0.85  # of a variance is set by the misses nearby; the rest allows for trouble that no run has met


class Choice(NamedTuple):
    """What a search found, for a refit to start from."""

    estimate: Estimate
    n_runs: int  # at the time of the search

    def is_recent(self, n: int) -> bool:
        return n < REGROWTH * self.n_runs


def farthest_first(x: Array) -> tuple[Indices, int]:
    """An order in which each run is the farthest from those before it, and how many runs come before the crowds.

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
    """A few columns with about the likelihood of all: the principal components, the lesser added to the greater."""
    if sample.y.shape[1] <= N_SKETCH:
        return sample
    shapes, sizes, _ = np.linalg.svd(sample.y - sample.y.mean(axis=0), full_matrices=False)
    into = np.arange(len(sizes))[:, None] % N_SKETCH == np.arange(N_SKETCH)
    return sample._replace(y=shapes * sizes @ into, scatter=sample.scatter.sum(axis=1, keepdims=True))


def decide(sample: Sample, seed: int, start: Choice | None) -> Choice:
    """The model of runs that stand farthest first."""
    n, d = sample.x.shape
    if not sample.y.any() and not sample.scatter.any():
        return Choice(radial_start(d, -np.log(n) / d - 1), n_runs=0)  # doubt returns between equal runs
    if start is not None and start.is_recent(n):
        return start._replace(estimate=optimise(sample, with_faint_noise(sample, start.estimate)))
    return Choice(choose(sample, seed), n)


def decide_among_crowds(sample: Sample, n_spread: int, seed: int, start: Choice | None) -> tuple[Choice, int]:
    """The model, and how many of the first runs it rests on.

    The runs of a crowd predict each other down to rounding. The likelihood would take that for a tiny variance, and
    shorten the lengths to suit. So they help to choose the model only if they show noise or finer features, or
    refute a noise that the others suggest.
    """
    choice = decide(sample.take(slice(n_spread)), seed, start)
    if n_spread < len(sample.x):
        process = Process(choice.estimate.model, sample)
        misses = process.residuals / process.spread
        if rms(misses[n_spread:]) > INFORMATIVE * rms(misses[:n_spread]) or choice.estimate.model.noise > NO_NOISE:
            return decide(sample, seed, start), len(sample.x)
    return choice, n_spread


class Fit:
    """A process with calibrated error bars, for outputs that share a kernel.

    A run's *miss* is its leave-one-out residual over the spread predicted for it. `misses` and `left_out`, the honest
    residuals of y, are (n, m). `sigma`, (m,), scales the process's spread to the RMS error to expect, and error bars
    are `margin` times as wide.
    """

    def __init__(self, sample: Sample, seed: int, start: Choice | None = None) -> None:
        order, n_spread = farthest_first(sample.x)
        sample = sample.take(order)
        self.sketch = sketch(sample)
        self.choice, n = decide_among_crowds(self.sketch, n_spread, seed, start)
        self.process = Process(without_idle_inputs(self.choice.estimate.model, self.sketch), sample)
        misses = self.process.residuals / self.process.spread

        complexity = min(self.choice.estimate.complexity / n, MAX_COMPLEXITY)
        optimism = np.exp(OPTIMISM * complexity)
        likeliest = self.process.sigma * np.sqrt((len(order) - 1) / (n - 1))  # to which a crowd adds nothing
        self.sigma = optimism * np.maximum(rms(misses[:n], axis=0), likeliest)
        # The few largest errors decide the scale, so the interval is Student's, with about √n degrees of freedom.
        self.margin = np.exp(DOUBT * complexity) * special.stdtrit(1 + np.sqrt(n), MATCHED) / special.ndtri(MATCHED)
        given_order = np.argsort(order)
        noise_share = np.mean(self.process.factor.noise / sample.counts / self.process.spread[:, 0] ** 2)
        self.left_out = optimism ** (1 - NOISE_RELIEF * noise_share) * self.process.left_out[given_order]
        self.misses = misses[given_order]

        # For local_variance: each run's squared miss beside the mean, and the variogram at which "nearby" ends.
        squares = misses[:n] ** 2 + FLOOR
        self._local = np.column_stack([np.ones(n), 1 - LOCAL_SHARE + LOCAL_SHARE * squares / squares.mean(axis=0)])
        z = self.process.z[:, :n]
        nearest = np.sort(self.process.model.variogram(z, z))[:, : 1 + N_NEARBY]
        self._nearby = max(np.median(nearest[:, -1]), self.process.factor.nugget.min(), FLOOR)

    def local_variance(self, g: Array) -> Array:
        """How the variance at some points compares with the usual, (a, m), given their variogram to the runs.

        It is a mean of the runs' squared misses, in which only those nearby count for much.
        """
        sums = np.empty((len(g), self._local.shape[1]))
        for rows in strips(len(g), len(self._local), 1):
            distances = g[rows, : len(self._local)] + self._nearby
            sums[rows] = product(self._nearby / (distances * distances * distances), self._local)
        return sums[:, 1:] / sums[:, :1]

    def noise(self, y: Array) -> Array:
        """The standard deviation of a new run about the prediction y, (a, m)."""
        return self.process.sigma * np.sqrt(self.process.factor.noise) / bend(y, self.process.model.y_bend).slope

    def posterior(self, x: Array) -> tuple[Array, Array]:
        """The mean, (a, m), and its error bar. Misses nearby that the noise cannot account for count in it."""
        g = self.process.to_runs(x)
        f = self.process.latent(g)
        local = self.local_variance(g)
        misfit = self.process.factor.noise * np.maximum(local - NOISE_SCATTER, 0)
        error = self.sigma * np.sqrt(self.process.variance(*self.process.explain(g))[:, None] * local + misfit)
        error = self.margin * np.hypot(error, f - self.process.trusted(f))
        mean = self.process.output(f).value
        if self.process.model.y_bend:  # the longer side of two standard deviations, straight where f is not trusted
            end = self.process.trusted(f) + np.copysign(2 * error, self.process.model.y_bend)
            value, slope = self.process.output(end)
            return mean, (np.abs(value - mean) + slope * np.abs(end - self.process.trusted(end))) / 2
        return mean, error

    def tree(self, seed: int) -> Nested:
        """The kernel's own, or the one that a radial kernel's mean suggests."""
        estimate = self.choice.estimate
        if estimate.model.d > 1 and not isinstance(estimate.model.kernel, Tree):
            estimate = tree_start(estimate, self.sketch, seed)
        return getattr(estimate.model.kernel, "nested", 0)
