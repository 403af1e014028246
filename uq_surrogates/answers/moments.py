"""The mean and the variance of a new run."""

from typing import Any, NamedTuple

import numpy as np

from uq_surrogates.answers.integrals import NEGLIGIBLE, integrate, run_pilot, widen
from uq_surrogates.answers.results import Result
from uq_surrogates.core.surface import Surface
from uq_surrogates.core.tables import Array
from uq_surrogates.design.goals import Question, accuracy_goal

MOMENT_POINTS = 16_384  # the most of each sequence
FINE_MOMENT = 3e-4  # of the standard deviation and of the variance: a sampling error that is small enough


class Moments(NamedTuple):
    mean: Any
    variance: Any


class MomentsResult(Result, Moments):
    """It unpacks as (mean, variance)."""

    title = "Moments"
    standard_error: Moments

    def _ends(self, z: float) -> tuple[Moments, Moments]:
        reach = z * np.array(self.standard_error)
        low = Moments(self.mean - reach[0], np.maximum(self.variance - reach[1], 0))
        return low, Moments(self.mean + reach[0], self.variance + reach[1])


def moments(surface: Surface) -> MomentsResult:
    model = surface.model
    pilot = run_pilot(surface)

    def sums(U: Array) -> Array:
        Z, log_weights = widen(U, pilot.widths)
        X = surface.inputs.from_scores(Z)
        mean = model.mean(X)
        f = (mean - pilot.centre) / pilot.units
        noise = model.noise(X, mean) / pilot.units
        return np.exp(log_weights.sum(axis=1)) @ np.array([np.ones_like(f), f, f**2 + noise**2])

    def estimate(total: Array) -> Array:
        mean, square = total[1:] / total[0]
        return np.array([mean, np.maximum(square - mean**2, 0)])

    # Var(g + e) - Var(g) = 2 E[(g - E g) e] + Var(e). The noise's variance is known as well as n runs can tell it.
    of_noise = pilot.noise * np.sqrt(4 / model.n_errors)
    error = np.array([pilot.mean_error, np.hypot(2 * pilot.product_error + pilot.squared_error, of_noise)])
    scale = np.array([pilot.units, pilot.units**2])
    exact = model.exact_moments(surface.inputs)
    if exact is None:
        enough = np.maximum(NEGLIGIBLE * error, FINE_MOMENT)
        values, sampling = integrate(sums, estimate, surface.d, MOMENT_POINTS, enough, surface)
        exact = (pilot.centre + values[0] * scale[0], values[1] * scale[1])
        error = np.hypot(error, sampling)
    result = MomentsResult(*map(surface.shaped, exact))
    result.standard_error = Moments(*surface.shaped(error * scale))
    result.labels = {field: [surface.labels] for field in Moments._fields}
    result.question = Question.about(surface, accuracy_goal)
    return result
