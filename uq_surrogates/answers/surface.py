"""What the answers ask of a fitted model."""

import math
import warnings
from collections.abc import Callable
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from uq_surrogates.core.coverage import uncovered_share
from uq_surrogates.core.inputs import Inputs
from uq_surrogates.core.tables import Array, read_numbers

TINY = 1e-300
MISTRUST = 0.1  # the chance given to the error bars being too narrow, as they are where a feature has not been seen
WIDER = 3.0  # by this factor


class Outlook(NamedTuple):
    """A model's belief about the true output at n points: a mixture of k normal laws, in physical units."""

    weights: Array  # (k, n), summing to 1 over k
    means: Array  # (k, n, m)
    stds: Array  # (k, n, m)

    @classmethod
    def normal(cls, mean: Array, std: Array) -> "Outlook":
        """From one mean and standard deviation, each (n, m)."""
        return cls(np.ones((1, len(mean))), mean[None], std[None])

    def average(self, values: Array) -> Array:
        """The mean over the mixture, (n, m), of values (k, n, m)."""
        return np.einsum("kn,knm->nm", self.weights, values)

    def likeliest(self) -> Array:
        """The mean of the heaviest part of the mixture, (n, m)."""
        return self.means[self.weights.argmax(axis=0), np.arange(self.weights.shape[1])]

    def errors(self, units: Array) -> Array:
        """The RMS error of the likeliest mean, (k, n, m), if each part of the mixture is the true one."""
        return np.hypot(self.means - self.likeliest(), self.stds) / units

    def chance(self, above: Any, below: Any) -> Array:
        """The probability that above < y < below, (n, m), allowing for error bars that are too narrow."""

        def within(stds: Array) -> Array:
            with np.errstate(over="ignore"):
                return special.ndtr((below - self.means) / stds) - special.ndtr((above - self.means) / stds)

        trusting = within(self.stds + TINY)
        return self.average(trusting + MISTRUST * (within(WIDER * self.stds + TINY) - trusting))


class Surface(NamedTuple):
    """A fitted model under the laws of its inputs. Both functions take at most one chunk of points, (n, d)."""

    inputs: Inputs
    mean: Callable[[Array], Array]  # the prediction, (n, m)
    outlook: Callable[[Array], Outlook]
    shape: tuple[int, ...]  # of one prediction as the user sees it: () or (m,)
    n_errors: float  # about how many independent parts its error has: the runs of a regression, 1 if of one sign
    seed: int

    @property
    def d(self) -> int:
        return len(self.inputs.laws)

    @property
    def m(self) -> int:
        return math.prod(self.shape)

    @property
    def width(self) -> int:
        """About how many numbers it takes to work on one point."""
        return self.d + 4 * self.m

    def shaped(self, values: Array) -> Any:
        """Values (..., m) without the last axis, if the user's outputs have none."""
        return values.reshape(values.shape[:-1] + self.shape)[()]

    def read_level(self, level: Any, label: str) -> Array:
        """A threshold as one value per output."""
        levels = read_numbers(level, label)
        if levels.shape not in ((1,), (self.m,)):
            raise ValueError(f"{label} has shape {levels.shape}: give one number, or one for each of {self.m} outputs")
        return np.broadcast_to(levels, self.m)

    def resting_on(self, X: Array, assumed: bool) -> "Surface":
        """The same surface, after a warning if its laws, which may be assumed ones, lie away from the runs X."""
        share = uncovered_share(X, self.inputs, self.seed)
        if share == 0:
            return self
        laws = "the runs' bounding box, which stands in for `inputs`," if assumed else "the inputs' laws"
        remedy = "give independent `inputs` that the runs cover" if assumed else "add runs from `sample` or `suggest`"
        warnings.warn(f"{share:.0%} of {laws} lies where there are no runs, so this is a guess: {remedy}", stacklevel=4)
        return self._replace(n_errors=1)


def normal_quantile(confidence_level: float) -> float:
    """How many standard deviations an interval of this level reaches to each side."""
    if not isinstance(confidence_level, Real) or not 0 < confidence_level < 1:
        raise ValueError(f"confidence_level must lie between 0 and 1, such as 0.95, not {confidence_level!r}")
    return float(special.ndtri((1 + confidence_level) / 2))
