"""The noise of a random simulator: how its size varies with the inputs, and its law, from the left-out runs."""

import numpy as np
from scipy import special, stats

from uq_surrogates.core.model import Regression
from uq_surrogates.core.repeats import Table
from uq_surrogates.core.tables import TINY, Array, by_chunks

DOMINANT = 0.4  # of the left-out variance: less noise is more likely a misfit, and counts as the model's error
INAUDIBLE = 1e-3  # likewise of the standard deviation
MISTAKEN = 8  # the share of the noise's variance that may still be a misfit is this / n, for n runs
SHAPE_RUNS = 30  # that tell how the noise varies, and its law
RUNS_SEEN = 5000  # that are looked at
MAX_TERMS = 4  # in the size of the noise
LEAST_SIZE = 0.1  # of the usual size
BY_CHANCE = 0.01  # what plain normal noise would show less often than this is taken to be real
END_RUNS = 5  # the most extreme, whose slope continues the law beyond them


class Noise:
    """A regression's own noise, times a sparse quadratic in the inputs and the prediction, times a fitted law."""

    def __init__(self, regression: Regression, table: Table) -> None:
        self.regression = regression
        some = np.random.default_rng(0).permutation(len(table.points))[:RUNS_SEEN]
        X = table.X[table.points[some]]
        residuals = regression.left_out[table.points[some]] + table.deviations[some]
        mean = by_chunks(regression.mean, X, regression.m)
        own = regression.noise(X, mean)
        self.unit = np.abs(residuals).max(axis=0) + TINY
        variance = np.mean((own / self.unit) ** 2, axis=0)
        # A regression on the means of replicates may not see their scatter.
        scatter = np.sum((table.deviations / self.unit) ** 2, axis=0) / max(len(table.points) - len(table.X), 1)
        self.unseen = self.unit * np.sqrt(np.maximum(scatter - variance, 0))
        share = np.maximum(variance, scatter) / (np.mean((residuals / self.unit) ** 2, axis=0) + TINY)
        audible = np.sqrt(variance) * self.unit > INAUDIBLE * table.Y.std(axis=0)
        self.is_random = ((share > DOMINANT) & audible) | (scatter > 0)
        self.random = np.flatnonzero(self.is_random & (len(X) >= SHAPE_RUNS))  # those with a fitted size and law
        self.doubted = np.where(self.is_random, np.sqrt(min(MISTAKEN / len(table.points), 1)), regression.margin)
        low, high = table.runs.min(axis=0), table.runs.max(axis=0)
        self.flips = (high - low) * (self.is_random & ((table.runs == low) | (table.runs == high)).all(axis=0))
        self.laws: dict[int, tuple[Array, Array]] = {}  # scores and quantiles, for each output that is not normal
        if len(self.random):
            self.box = np.c_[X, mean].min(axis=0), np.ptp(np.c_[X, mean], axis=0) + TINY
            self._fit(X, mean, (residuals / (np.hypot(own, self.unseen) + TINY))[:, self.random])

    def _terms(self, X: Array, mean: Array) -> tuple[Array, Array]:
        """Of the inputs, (n, 2 d), and of each random output's own prediction, (2, n, r)."""
        u = 2 * np.clip((np.c_[X, mean] - self.box[0]) / self.box[1], 0, 1) - 1
        x, f = u[:, : X.shape[1]], u[:, X.shape[1] + self.random]
        return np.c_[x, x**2], np.array([f, f**2])

    def _fit(self, X: Array, mean: Array, ratios: Array) -> None:
        """Regress the residuals' sizes on one term after another, as long as the best beats chance."""
        shared, own = self._terms(X, mean)
        self.coefficients = np.zeros((1 + shared.shape[1] + len(own), len(self.random)))
        for i, (j, ratio) in enumerate(zip(self.random.tolist(), ratios.T, strict=True)):
            A = np.c_[np.ones(len(X)), shared, own[:, :, i].T]
            centred = A - A.mean(axis=0)
            used = [0]
            while True:
                c = np.linalg.lstsq(A[:, used], np.abs(ratio) / np.abs(ratio).mean(), rcond=None)[0]
                rest = np.abs(ratio) / np.abs(ratio).mean() - A[:, used] @ c
                chi2 = (rest @ centred) ** 2 / (rest**2 @ centred**2 + TINY)
                if len(used) > MAX_TERMS or stats.chi2.sf(chi2.max(), 1) * len(chi2) > BY_CHANCE:
                    break
                used.append(int(chi2.argmax()))
            size = np.maximum(A[:, used] @ c, LEAST_SIZE)
            self.coefficients[used, i] = c / np.sqrt(np.mean(size**2))
            if stats.jarque_bera(ratio / size).pvalue < BY_CHANCE:
                self.laws[j] = empirical_law(ratio / size)

    def doubt(self, X: Array, mean: Array) -> Array:
        """The part of the regression's noise, (n, m), that may be its own error."""
        return self.doubted * self.regression.noise(X, mean)

    def size(self, X: Array, mean: Array) -> Array:
        """The standard deviation, (n, m)."""
        if not self.is_random.any():
            return np.zeros_like(mean)
        size = self.is_random * np.hypot(self.regression.noise(X, mean), self.unseen)
        if len(self.random):
            shared, own = self._terms(X, mean)
            c = self.coefficients
            size[:, self.random] *= np.maximum(c[0] + shared @ c[1:-2] + (own * c[-2:, None]).sum(axis=0), LEAST_SIZE)
        return size

    def draw(self, X: Array, mean: Array, z: Array) -> Array:
        """The noise, (n, m), that has the normal scores z, (n,)."""
        size = self.size(X, mean)
        noise = size * z[:, None]
        for j, law in self.laws.items():
            noise[:, j] = size[:, j] * np.interp(z, *law)
        # For a pass or fail, uniform noise makes the chance of lying nearer to one outcome just what the mean says.
        return np.where(self.flips > 0, self.flips * (special.ndtr(z)[:, None] - 0.5), noise)


def empirical_law(values: Array) -> tuple[Array, Array]:
    """The normal scores and the quantiles of the standardised values, continued by straight lines."""
    quantiles = np.sort(values - values.mean()) / values.std()
    scores = special.ndtri((np.arange(len(values)) + 0.5) / len(values))
    far = 10 * scores[[0, -1]]
    ends, inner = [0, -1], [END_RUNS, -1 - END_RUNS]
    slopes = (quantiles[ends] - quantiles[inner]) / (scores[ends] - scores[inner])
    low, high = quantiles[ends] + slopes * (far - scores[ends])
    return np.r_[far[0], scores, far[1]], np.r_[low, quantiles, high]
