"""A code's outputs, parted among kernels. Everything here is scaled to [0, 1]."""

from typing import NamedTuple

import numpy as np

from uq_surrogates.core.model import MAX_VECTOR
from uq_surrogates.core.tables import Indices
from uq_surrogates.models.kriging.fit import Fit
from uq_surrogates.models.kriging.process import FLOOR, Sample, rms
from uq_surrogates.models.kriging.tails import Tails, compress, find_tails

WORTH_A_KERNEL = 1.5  # times less error
RESOLVED = 1e-5  # of an output's range: an error that is not worth another kernel
LEAST_DIFFERENCE = 1e-3  # the share of an output's error by which it must differ from the others'


class Part(NamedTuple):
    """The outputs, by their `columns`, that share a kernel."""

    columns: Indices
    tails: Tails
    fit: Fit

    @property
    def error(self) -> float:
        return float(rms(self.fit.left_out))


def fit_part(sample: Sample, columns: Indices, seed: int, start: Part | None = None) -> Part:
    """With heavy-tailed inputs as they are or compressed, whichever predicts better."""
    sample = sample.outputs(columns)
    if start is not None and start.fit.choice.is_recent(len(sample.x)):
        return start._replace(fit=Fit(sample._replace(x=compress(sample.x, start.tails)), seed, start.fit.choice))
    plain = Part(columns, {}, Fit(sample, seed))
    if tails := find_tails(sample.x):
        compressed = Part(columns, tails, Fit(sample._replace(x=compress(sample.x, tails)), seed))
        return compressed if compressed.error < plain.error else plain
    return plain


def split(sample: Sample, part: Part, seed: int) -> list[Part]:
    """The outputs that miss as most do and the others, each with a kernel, if either group gains by it. Else none."""
    errors = rms(part.fit.left_out, axis=0)
    misses = part.fit.misses / (np.linalg.norm(part.fit.misses, axis=0) + FLOOR)
    typical = np.abs(np.linalg.svd(misses, full_matrices=False)[2][0]).argmax()
    likeness = np.abs(misses[:, typical] @ misses)
    varying = errors > 0
    if errors.max() < RESOLVED or np.ptp(likeness[varying]) < LEAST_DIFFERENCE:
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
