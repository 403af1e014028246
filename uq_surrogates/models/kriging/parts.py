"""A code's outputs, parted among kernels. Everything here is scaled to [0, 1]."""

import numpy as np

from uq_surrogates.core.model import MAX_VECTOR
from uq_surrogates.core.tables import Array, Indices
from uq_surrogates.models.kriging.fit import Choice, Fit, rms, sketch
from uq_surrogates.models.kriging.kernels import Nested, Tree
from uq_surrogates.models.kriging.process import TINY, Sample
from uq_surrogates.models.kriging.search import tree_start
from uq_surrogates.models.kriging.tails import NO_SQUEEZE, Squeeze, find_squeeze

WORTH_A_KERNEL = 1.5  # times less error
RESOLVED = 1e-5  # of an output's range: an error that is not worth another kernel
NEGLIGIBLE = 1e-3  # the share of an output's error by which it must differ from the others'


class Part:
    """The outputs, by their `columns`, that share a kernel."""

    def __init__(self, sample: Sample, columns: Indices, squeeze: Squeeze, seed: int, start: Choice | None) -> None:
        self.columns = columns
        self.squeeze = squeeze
        self.sample = sample.outputs(columns)._replace(x=squeeze(sample.x).value)
        self.fit = Fit(self.sample, seed, start)

    @property
    def error(self) -> float:
        return float(rms(self.fit.left_out))

    def mean(self, x: Array) -> Array:
        return self.fit.process.mean(self.squeeze(x).value)

    def posterior(self, x: Array) -> tuple[Array, Array]:
        return self.fit.posterior(self.squeeze(x).value)

    def covariance(self, xa: Array, xb: Array) -> tuple[Array, Array, float]:
        """Between xa and xb, (a, b); the variance at xa, (a,); and the nugget of a run, all in one unit."""
        process = self.fit.process
        covariance, variance = process.covariance(self.squeeze(xa).value, self.squeeze(xb).value)
        return covariance, variance, process.factor.noise + process.factor.jitter

    def tree(self, seed: int) -> Nested:
        """The kernel's own, or the one that a radial kernel's mean suggests."""
        estimate = self.fit.choice.estimate
        if estimate.model.d > 1 and not isinstance(estimate.model.kernel, Tree):
            estimate = tree_start(estimate, sketch(self.sample), seed)
        return getattr(estimate.model.kernel, "nested", 0)


def fit_part(sample: Sample, columns: Indices, seed: int, start: Part | None = None) -> Part:
    """With heavy-tailed inputs as they are or squeezed, whichever predicts better."""
    if start is not None and start.fit.choice.is_recent(len(sample.x)):
        return Part(sample, columns, start.squeeze, seed, start.fit.choice)
    plain = Part(sample, columns, NO_SQUEEZE, seed, None)
    squeeze = find_squeeze(sample.x)
    if squeeze is NO_SQUEEZE:
        return plain
    squeezed = Part(sample, columns, squeeze, seed, None)
    return squeezed if squeezed.error < plain.error else plain


def unit_misses(part: Part) -> Array:
    return part.fit.misses / (np.linalg.norm(part.fit.misses, axis=0) + TINY)


def split(sample: Sample, part: Part, seed: int) -> list[Part]:
    """The outputs that miss as most do and the others, each with a kernel, if either group gains by it. Else none."""
    errors = rms(part.fit.left_out, axis=0)
    misses = unit_misses(part)
    typical = np.abs(np.linalg.svd(misses, full_matrices=False)[2][0]).argmax()
    likeness = np.abs(misses[:, typical] @ misses)
    varying = errors > 0
    if errors.max() < RESOLVED or np.ptp(likeness[varying]) < NEGLIGIBLE:
        return []
    usual = likeness > (likeness.max() + likeness[varying].min()) / 2
    halves = [fit_part(sample, part.columns[group], seed) for group in (usual, ~usual)]
    after = np.empty_like(errors)
    after[usual], after[~usual] = (rms(half.fit.left_out, axis=0) for half in halves)
    gains = np.log((errors + RESOLVED) / (after + RESOLVED))
    return halves if max(gains[usual].mean(), gains[~usual & varying].mean()) > np.log(WORTH_A_KERNEL) else []


def fit_parts(sample: Sample, seed: int, start: list[Part] | None) -> list[Part]:
    """A kernel for each of a few outputs. Many begin with one, and are split as long as that pays.

    `start` holds the parts of an earlier fit.
    """
    n, m = sample.y.shape
    if start and (m <= MAX_VECTOR or any(part.fit.choice.is_recent(n) for part in start)):
        return [fit_part(sample, part.columns, seed, part) for part in start]
    if m <= MAX_VECTOR:
        return [fit_part(sample, np.array([column]), seed) for column in range(m)]
    parts: list[Part] = []
    waiting = [fit_part(sample, np.arange(m), seed)]
    while waiting and len(parts) + len(waiting) < MAX_VECTOR:
        part = waiting.pop(0)
        halves = split(sample, part, seed)
        waiting += halves
        if not halves:
            parts.append(part)
    return parts + waiting
