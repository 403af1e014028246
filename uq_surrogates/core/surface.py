"""A fitted model under some laws of its inputs: what every answer is a function of."""

import functools
import math
import warnings
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from uq_surrogates.core.inputs import Inputs
from uq_surrogates.core.model import Belief, Model
from uq_surrogates.core.tables import Array, by_chunks, pick_from_row, read_numbers, read_points, row_names

NOISE_ERROR = 3  # n runs tell the size and the law of the noise to a relative variance of this / n


@dataclass
class Surface:
    """A *score* is a standard normal number. A new run takes one for each input, and then those of its noise."""

    model: Model
    inputs: Inputs
    shape: tuple[int, ...]  # of one prediction as the user sees it: () or (m,)
    seed: int
    names: list[Any] | None = None  # of the outputs
    code: Any = None  # whose result this is, in a network
    is_guess: bool = False  # whether the laws lie where the runs cannot speak for them

    @property
    def d(self) -> int:
        return len(self.inputs.laws)

    @property
    def m(self) -> int:
        return math.prod(self.shape)

    @property
    def n_scores(self) -> int:
        return self.d + self.model.n_noises

    @property
    def width(self) -> int:
        """About how many numbers it takes to predict at one point."""
        return self.d + 4 * self.m

    @property
    def labels(self) -> list[str]:
        """The outputs' names, for a table."""
        return list(map(str, self.names or range(self.m))) if self.shape else [""]

    @functools.cached_property
    def error(self) -> float:
        return self.model.error(self.inputs, self.seed)

    @functools.cached_property
    def _objection(self) -> str | None:
        return self.model.objection(self.inputs, self.seed)

    def checked(self) -> Self:
        """The same surface, after a warning if the runs cannot speak for its laws. An estimator's answers call it."""
        if self._objection is None:
            return self
        warnings.warn(f"this is a guess, since {self._objection}", stacklevel=3)
        return replace(self, is_guess=True)

    def mean(self, X: Array) -> Array:
        """The prediction, (n, m), at any number of points."""
        return by_chunks(self.model.mean, X, self.width)

    def points(self, Z: Array) -> Array:
        """The inputs of the runs that have the scores Z, (n, n_scores)."""
        return self.inputs.from_scores(Z[:, : self.d])

    def runs(self, Z: Array) -> Array:
        """The outputs of those runs, (n, m)."""
        return by_chunks(lambda Z: self.model.run(self.points(Z), Z[:, self.d :]), Z, self.width)

    def belief_about_runs(self, Z: Array, known: Belief | None = None) -> Belief:
        """The belief about those outputs, for one chunk. `known` is that about their mean response, if at hand."""
        belief = known or self.model.belief(self.points(Z))
        if not self.model.n_noises:
            return belief
        runs = self.runs(Z)
        of_noise = (runs - belief.mean) * np.sqrt(NOISE_ERROR / self.model.n_errors)
        return belief.moved_to(runs)._replace(stds=np.hypot(belief.stds, of_noise))

    def shaped(self, values: Array) -> Any:
        """Values (..., m) without the last axis, if the user's outputs have none."""
        return values.reshape(values.shape[:-1] + self.shape)[()]

    def read_points(self, X: Any, label: str = "X") -> Array:
        return read_points(X, self.d, self.inputs.names, label)

    def per_output(self, given: Any, label: str) -> Array:
        """One number for each output, from one for all or from a row, which is read by name if it has names."""
        if row_names(given) and not self.names:
            raise ValueError(f"{label} has names, but the outputs have none: give a list, or fit to a named table")
        values = read_numbers(pick_from_row(given, self.names, label) if self.names else given, label)
        if values.shape not in ((1,), (self.m,)):
            raise ValueError(f"{label} has shape {values.shape}: give one number, or one for each of {self.m} outputs")
        return np.broadcast_to(values, self.m)
