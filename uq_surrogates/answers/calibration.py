"""The posterior of a simulator's parameters given measurements, and the runs that sharpen it."""

import functools
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from uq_surrogates.answers.likelihood import Likelihood
from uq_surrogates.answers.measurements import Measurements
from uq_surrogates.answers.results import Result, new_axes
from uq_surrogates.answers.tempering import temper
from uq_surrogates.core.dependence import Rows
from uq_surrogates.core.model import Belief
from uq_surrogates.core.surface import Surface
from uq_surrogates.core.tables import Array, Indices
from uq_surrogates.design.goals import Goal, Question

N_PARTICLES = 1024
COPIES = 4  # of the particles, in the samples
EVIDENCE = 10  # the Bayes factor that calls for a model error
NEARLY_WHOLE = 0.9  # a fraction of the likelihood that is not worth sampling again for
GOAL_POWER = 0.5  # of the likelihood where runs go, so that they surround the posterior, and try doubtful modes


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
        self.columns = free = [j for j in range(surface.d) if j not in data.known]
        self.names = [surface.inputs.names[j] if surface.inputs.names else j for j in free]
        self.labels = {"value": [[surface.inputs.labels[j] for j in free]]}
        self.samples = surface.points(Z)[:, free]
        self.value = self._quantile(0.5)
        self.error = likelihood.squared_error(Z[:N_PARTICLES]) ** 0.5
        self.question = Question.about(surface, functools.partial(calibration_goal, data=data))

        noise, model_error, _ = likelihood.typical_sizes(Z)
        squares = likelihood.predict(likelihood.points(Z[:N_PARTICLES]))[0] ** 2
        excess = (squares[(squares / noise**2).sum(axis=1).argmin()] - noise**2) * (model_error > 0)

        def rms(squares: Array) -> Any:
            """In physical units: over all the measurements or, with `at`, over those of each output."""
            members = data.outputs == np.arange(surface.m)[:, None] if data.known else np.ones((1, len(squares)))
            means = members @ (squares * likelihood.units**2) / np.maximum(members.sum(axis=1), 1)
            return np.sqrt(means.clip(0)).reshape(surface.shape if data.known else ())[()]

        self.noise = rms(noise**2) if data.noise is None else data.given_noise
        self.model_error = rms(excess)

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
            panel.tick_params("x", labelrotation=45)
            panel.label_outer()
        return grid


def draw(likelihood: Likelihood, power: float, n: int, rng: np.random.Generator) -> Array:
    return temper(lambda Z, rising: power * likelihood(Z, rising), likelihood.n_scores, n, COPIES, rng)


def posterior(likelihood: Likelihood, power: float, n: int, rng: np.random.Generator) -> Array:
    """Scores from the posterior, after giving the likelihood the model errors that the best fit calls for."""
    if likelihood.out_of_reach:  # the best fit would only be where the surrogate knows least
        likelihood.wrong = list(range(len(likelihood.members)))
        return draw(likelihood, power, n, rng)
    Z = draw(likelihood, power, n, rng)
    best = Z[likelihood(Z[:n]).argmax()]
    needed = np.log(EVIDENCE) / likelihood.fraction(Z[:n])
    likelihood.wrong = [g for g in range(len(likelihood.members)) if likelihood.evidence(g, best, rng) > needed]
    return draw(likelihood, power, n, rng) if likelihood.wrong else Z


def calibrate(surface: Surface, data: Measurements) -> CalibrationResult:
    rng = np.random.default_rng(surface.seed)
    likelihood = Likelihood(surface, data, rng)
    Z = posterior(likelihood, 1, N_PARTICLES, rng)
    if (fraction := likelihood.fraction(Z[:N_PARTICLES])) < NEARLY_WHOLE:
        Z = draw(likelihood, fraction, N_PARTICLES, rng)
    return CalibrationResult(likelihood, Z)


def rests_on_runs(result: CalibrationResult, surface: Surface) -> bool:
    """Whether the priors were given, and the runs cover the posterior. Aimed runs need not cover the priors."""
    inputs = surface.inputs.changed({}, table=Rows(result.columns, result.samples))
    return not surface.inputs.assumed and surface.model.objection(inputs, surface.seed) is None


def calibration_goal(surface: Surface, rng: np.random.Generator, data: Measurements) -> Goal:
    """An error costs its square over the noise's, at the settings and under a wider posterior."""
    likelihood = Likelihood(surface, data, rng)
    Z = posterior(likelihood, GOAL_POWER, N_PARTICLES // COPIES, rng)
    precisions = np.zeros((len(data.settings), surface.m))
    precisions[data.rows, data.outputs] = (likelihood.typical_sizes(Z)[0] * likelihood.units) ** -2
    X = likelihood.points(Z)
    draws, settings = np.divmod(rng.permutation(X[:, :, 0].size)[: COPIES * N_PARTICLES], X.shape[1])

    def cost(rows: Indices, belief: Belief) -> Array:
        return np.log1p(belief.rms() ** 2 * precisions[settings[rows]])

    return Goal(X[draws, settings], np.ones(len(draws)), cost)
