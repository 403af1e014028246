"""The calls that every estimator has, and the view of one under other laws."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from uq_surrogates.answers import calibration, indices, moments, optimum, probability, quantile
from uq_surrogates.answers.measurements import read_measurements
from uq_surrogates.answers.results import Result
from uq_surrogates.core.inputs import Inputs
from uq_surrogates.core.surface import Surface
from uq_surrogates.core.tables import Array, by_chunks
from uq_surrogates.design.goals import Question, accuracy_goal


class Posterior(NamedTuple):
    mean: Array
    std: Array


class NotFitted(ValueError, AttributeError):
    def __init__(self, message: str = "the model is not fitted: call fit first") -> None:
        super().__init__(message)


def refuse_code(code: Any) -> None:
    if code is not None:
        raise ValueError(f"code is {code!r}, but only a network has codes: leave it out")


class Estimator:
    """A subclass supplies `_surface`. In a network, `code` names the code whose result is meant."""

    _results: Any = None  # the `code` that stands for all final results

    def _surface(self, code: Any = None) -> Surface:
        """The fitted model under the inputs' laws."""
        raise NotImplementedError

    @property
    def error_(self) -> float:
        """The RMS error to expect on new runs, noise included, over the standard deviation; the RMS over outputs."""
        return self._surface(self._results).error

    def predict(self, X: ArrayLike, code: Any = None) -> Array:
        """The outputs at the points X, (n,) or (n, m) as the simulator gives them."""
        surface = self._surface(code)
        return surface.shaped(surface.mean(surface.read_points(X)))

    def posterior(self, X: ArrayLike, code: Any = None) -> Posterior:
        """The prediction, and the standard deviation of a new run about it, noise included."""
        surface = self._surface(code)
        model = surface.model

        def both(X: Array) -> Array:
            belief = model.belief(X)
            return np.stack([belief.mean, np.hypot(belief.rms(), model.margin * model.noise(X, belief.mean))], axis=1)

        return Posterior(*surface.shaped(by_chunks(both, surface.read_points(X), 4 * surface.width).swapaxes(0, 1)))

    def moments(self, code: Any = None) -> moments.MomentsResult:
        """The `mean` and the `variance` of a new run."""
        return moments.moments(self._surface(code).checked())

    def sobol_indices(self, groups: Any = None, code: Any = None) -> indices.SobolResult:
        """The `first`-order and the `total` index of each input, or of each of some groups: tuples of inputs."""
        return indices.sobol_indices(self._surface(code).checked(), groups)

    def probability(self, above: Any = None, below: Any = None, code: Any = None) -> probability.ProbabilityResult:
        """The probability that a new run is above one value, below one, or between both, as `.value`."""
        return probability.probability(self._surface(code).checked(), above, below)

    def quantile(self, q: float, code: Any = None) -> quantile.QuantileResult:
        """The `value` that a new run stays at or below with the probability q."""
        return quantile.quantile(self._surface(code).checked(), q)

    def calibrate(
        self, measured: Any, noise: Any = None, at: Any = None, code: Any = None
    ) -> calibration.CalibrationResult:
        """The posterior of the inputs, whose laws are the priors, given `measured` outputs, (m,). NaN is missing.

        `at` is a table of the inputs that were known, with a row for each row of `measured`. `noise` is a standard
        deviation: a number, or one per output or measurement. If it is not given it is inferred.
        """
        surface = self._surface(code)
        data = read_measurements(surface, measured, noise, at)
        surface = data.put_in(surface)
        result = calibration.calibrate(surface, data)
        if not calibration.rests_on_runs(result, surface):
            surface.checked()
        return result

    def minimize(
        self, over: Any = None, scatter: Any = None, risk: Any = None, quantile: Any = None, code: Any = None
    ) -> optimum.OptimumResult:
        """The design `x` of least cost, the first output. Any others are margins, negative for a failure.

        `over` lists the inputs to choose, by default all; the others stay random. `scatter` is {input: a law that is
        added to its chosen value}. `risk` is the most that each margin may fail. The cost is the mean, or a `quantile`.
        """
        result = optimum.minimize(self._surface(code), over, scatter, risk, quantile)
        self.under(result)._surface(code).checked()
        return result

    def under(self, laws: Any = None, correlation: Any = None, rows: Any = None) -> "View":
        """The same fit, now and later, under other laws.

        `laws` is {input: a law, a pair or a number}, or the result of `calibrate` or `minimize`. `correlation`, (d, d),
        is that of the inputs' normal scores. `rows` is a table of some inputs, which are drawn together.
        """
        view = self if not isinstance(laws, Result) else self.under(**laws.as_laws())
        return View(view, None if isinstance(laws, Result) else laws, correlation, rows)

    def _question(self, threshold: Any, goal: Any) -> Question:
        """What the next runs are for, from the arguments of `suggest`, `ask` or `enrich`."""
        if goal is None and threshold is None:
            return Question.about(self._surface(self._results), accuracy_goal)
        if goal is None:
            return probability.threshold_question(*self._read_threshold(threshold))
        question = goal.question if isinstance(goal, Result) else goal
        if threshold is not None or not isinstance(question, Question):
            raise ValueError("goal must be the result of an answer, such as model.probability(...), with no threshold")
        own = self._surface(question.code).inputs
        if (own.names, len(own.laws)) != (question.inputs.names, len(question.inputs.laws)):
            raise ValueError("goal is the result of a model with other inputs: ask this model for the answer")
        return question

    def _read_threshold(self, threshold: Any) -> tuple[Surface, Array]:
        surface = self._surface()
        return surface, surface.per_output(threshold, "threshold")


class View(Estimator):
    """An estimator under other laws. It has no runs or fit of its own."""

    def __init__(self, estimator: Estimator, laws: Any, correlation: Any, rows: Any) -> None:
        self._estimator = estimator
        self._results = estimator._results
        inputs = estimator._surface(self._results).inputs
        self._change: Callable[[Inputs], Inputs] = inputs.read_change(laws, correlation, rows)

    def _surface(self, code: Any = None) -> Surface:
        return self._changed(self._estimator._surface(code))

    def _changed(self, surface: Surface) -> Surface:
        return replace(surface, inputs=self._change(surface.inputs))

    def _read_threshold(self, threshold: Any) -> tuple[Surface, Array]:
        surface, levels = self._estimator._read_threshold(threshold)
        return self._changed(surface), levels

    def _design(self, call: str, *arguments: Any, threshold: Any, goal: Any, **options: Any) -> Any:
        return getattr(self._estimator, call)(*arguments, goal=self._question(threshold, goal), **options)

    def suggest(self, n: int, threshold: Any = None, avoid: Any = None, goal: Any = None) -> Array:
        """The estimator's own `suggest`, for these laws."""
        return self._design("suggest", n, threshold=threshold, goal=goal, avoid=avoid)

    def ask(self, n: int, strategy: str = "best", threshold: Any = None, goal: Any = None) -> Any:
        """A network's own `ask`, for these laws."""
        return self._design("ask", n, strategy, threshold=threshold, goal=goal)

    def enrich(self, budget: float, strategy: str = "best", threshold: Any = None, goal: Any = None) -> "View":
        """A network's own `enrich`, for these laws."""
        self._design("enrich", budget, strategy, threshold=threshold, goal=goal)
        return self

    def __repr__(self) -> str:
        return repr(self._estimator).removesuffix(" under other laws") + " under other laws"
