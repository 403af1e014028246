"""The posterior of a simulator's parameters given measurements, and the runs that sharpen it."""

import functools
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from uq_surrogates.answers.likelihood import Likelihood
from uq_surrogates.answers.measurements import Measurements
from uq_surrogates.answers.results import Result, new_axes
from uq_surrogates.answers.tempering import temper
from uq_surrogates.core.model import Belief
from uq_surrogates.core.surface import Surface
from uq_surrogates.core.tables import Array, Indices
from uq_surrogates.design.goals import Goal, Question

COPIES = 4  # of the particles, in the samples
GOAL_POWER = 0.5  # of the likelihood where runs go, so that they surround the posterior
GOAL_POINTS = 4096


class Parameters(NamedTuple):
    value: Array


class CalibrationResult(Result):
    """`samples`, (n, k), are draws of the inputs `names` from the posterior, and `value` holds their medians.

    `noise` is the measurements' standard deviation, and `model_error` the RMS of what the simulator cannot reproduce.
    `error` is how far the surrogate's error could move the posterior, in its standard deviations.
    """

    title = "Calibration"

    def __init__(self, likelihood: Likelihood, Z: Array) -> None:
        surface, data = likelihood.surface, likelihood.data
        free = [j for j in range(surface.d) if j not in data.known]
        self.names = [surface.inputs.names[j] if surface.inputs.names else j for j in free]
        self.labels = {"value": [[surface.inputs.labels[j] for j in free]]}
        self.samples = surface.points(Z)[:, free]
        self.value = self._quantile(0.5)
        self.error = float(np.sqrt(likelihood.blur(Z[:: 2 * COPIES]).mean()))
        self.question = Question.about(surface, functools.partial(calibration_goal, data=data))

        def physical(sizes: Array) -> Any:
            squares = (np.median(sizes, axis=0)[likelihood.groups] * likelihood.units) ** 2
            if not data.known:
                return np.sqrt(squares.mean())
            counts = np.bincount(data.outputs, minlength=surface.m)
            return surface.shaped(np.sqrt(np.bincount(data.outputs, squares, surface.m) / np.maximum(counts, 1)))

        noise, model_error, _ = likelihood.sizes(Z)
        self.noise = physical(noise) if data.noise is None else data.given_noise
        self.model_error = physical(model_error)

    def _quantile(self, q: float) -> Array:
        return np.quantile(self.samples, q, axis=0, method="inverted_cdf")

    def _ends(self, z: float) -> tuple[Parameters, Parameters]:
        return Parameters(self._quantile(special.ndtr(-z))), Parameters(self._quantile(special.ndtr(z)))

    def as_laws(self) -> dict[str, Any]:
        return {"rows": dict(zip(self.names, self.samples.T, strict=True))}

    def _notes(self) -> list[str]:
        short = functools.partial(np.array2string, threshold=6, formatter={"float": "{:.3g}".format})
        return [f"{name} = {short(np.asarray(getattr(self, name)))}" for name in ("noise", "model_error", "error")]

    def plot(self, axes: Any = None) -> Any:
        """Each input's histogram, with its median and 95% interval, and each pair's samples. Returns (k, k) axes."""
        (labels,) = self.labels["value"]
        k = len(labels)
        frame = new_axes(axes, min(2 + 1.3 * k, 6))
        grid = frame.get_subplotspec().subgridspec(k, k).subplots(sharex="col", squeeze=False)
        frame.remove()
        low, high = self.confidence_interval()
        for (i, j), panel in np.ndenumerate(grid):
            if i == j:
                panel.hist(self.samples[:, j], 40)
                panel.axvspan(low.value[j], high.value[j], alpha=0.15)
                panel.axvline(self.value[j], color="black")
            elif i > j:
                panel.plot(*self.samples[:, [j, i]].T, ".", markersize=1, alpha=0.3)
            panel.set(xlabel=labels[j], ylabel=labels[i], visible=i >= j)
            panel.yaxis.set_visible(i > j == 0)
            panel.label_outer()
        return grid


def posterior(
    surface: Surface, data: Measurements, power: float, copies: int, rng: np.random.Generator
) -> tuple[Likelihood, Array]:
    """Scores from the posterior without a model error, or with one if the best fit among those calls for it."""
    likelihood = Likelihood(surface, data, rng)
    Z = temper(likelihood, likelihood.n_scores, power, copies, rng)
    best = Z[likelihood(Z[-256:]).argmax() - 256]
    likelihood.wrong = [g for g in range(len(likelihood.members)) if likelihood.calls_for_error(g, best, rng)]
    if likelihood.wrong:
        Z = temper(likelihood, likelihood.n_scores, power, copies, rng)
    return likelihood, Z


def calibrate(surface: Surface, data: Measurements) -> CalibrationResult:
    return CalibrationResult(*posterior(surface, data, 1, COPIES, np.random.default_rng(surface.seed)))


def calibration_goal(surface: Surface, rng: np.random.Generator, data: Measurements) -> Goal:
    """An error costs its square over the noise's, at the settings and under a wider posterior."""
    likelihood, Z = posterior(surface, data, GOAL_POWER, 1, rng)
    precisions = np.zeros((len(data.settings), surface.m))
    noise = np.median(likelihood.sizes(Z)[0], axis=0)[likelihood.groups] * likelihood.units
    precisions[data.rows, data.outputs] = noise**-2.0
    X = likelihood.points(Z)
    draws, settings = np.divmod(rng.permutation(X[:, :, 0].size)[:GOAL_POINTS], X.shape[1])

    def cost(rows: Indices, belief: Belief) -> Array:
        return np.log1p(belief.rms() ** 2 * precisions[settings[rows]])

    return Goal(X[draws, settings], np.ones(len(draws)), cost)
