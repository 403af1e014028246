"""What the estimators that fit a table of runs, MEACD and GP, have in common."""

import inspect
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from uq_surrogates.answers import next_runs, probability, statistics
from uq_surrogates.answers.surface import Outlook, Surface
from uq_surrogates.core.inputs import GivenInputs, Inputs, box_around, portable, read_inputs
from uq_surrogates.core.repeats import Table, merge_repeats
from uq_surrogates.core.tables import (
    Array,
    by_chunks,
    check_same_order,
    column_names,
    read_count,
    read_numbers,
    read_outputs,
    read_points,
    read_seed,
    varies,
    warn_if_constant,
)

MIN_POINTS = 3
LARGEST = 1e100  # a number whose square and cube still fit a float
MAX_SUGGESTIONS = 10_000


class Estimator:
    """A subclass keeps its constructor's arguments under their own names, and supplies the three methods below."""

    MAX_INPUTS: int
    N_CANDIDATES = 2**8  # that `suggest` looks at; among more, a smooth model's worst error lies far out in a tail

    inputs: GivenInputs | None
    seed: int | None
    error_: float

    def _fit(self, table: Table, inputs: Inputs | None, seed: int) -> None:
        """Fit to the distinct runs, and set `error_`. Change nothing before the last thing that can fail."""
        raise NotImplementedError

    def _mean(self, X: Array) -> Array:
        """The prediction, (n, m), at one chunk of points in physical units."""
        raise NotImplementedError

    def _outlook(self, X: Array) -> Outlook:
        raise NotImplementedError

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Fit to the points X, (n, d), and their outputs y, (n,) or (n, m). Runs at the same point are averaged."""
        inputs = None if self.inputs is None else read_inputs(self.inputs)
        seed = read_seed(self.seed)
        check_same_order(X, y)
        names = (inputs and inputs.names) or column_names(X)
        X = read_points(X, inputs and len(inputs.laws), names)
        y = read_outputs(y, X)
        if X.shape[1] > self.MAX_INPUTS:
            raise ValueError(f"X has {X.shape[1]} columns, but at most {self.MAX_INPUTS} inputs are supported")
        if len(X) < MIN_POINTS:
            raise ValueError(f"X has {len(X)} rows: give at least {MIN_POINTS} distinct points")
        if max(np.abs(X).max(), np.abs(y).max()) > LARGEST:
            raise ValueError(f"X or y exceeds {LARGEST:g}: remove the runs that failed, or change the units")
        if inputs:
            inputs._replace(names=names).check_support(X)
        table = merge_repeats(X, y.reshape(len(y), -1))
        distinct = len(table.X) if varies(X).any() else 1
        if distinct < MIN_POINTS:
            raise ValueError(f"X has {distinct} distinct rows: give at least {MIN_POINTS} distinct points")

        self._fit(table, inputs, seed)
        self._inputs = inputs or box_around(table.X)
        self._assumed = inputs is None
        self._seed = seed
        self._names = names
        self._X = table.X
        self._shape = y.shape[1:]
        self.n_features_in_ = X.shape[1]
        warn_if_constant(y)
        return self

    def predict(self, X: ArrayLike) -> Array:
        """The outputs at the points X, (n,) or (n, m) as y was."""
        X = self._read(X)
        return by_chunks(self._mean, X, self._surface().width).reshape(len(X), *self._shape)

    def moments(self) -> statistics.MomentsResult:
        """The mean and the variance under the inputs' laws. The result has a `confidence_interval`."""
        return statistics.moments(self._checked_surface())

    def sobol_indices(self) -> statistics.SobolResult:
        """The first-order and the total indices, (d,) or (d, m). The result has a `confidence_interval`."""
        return statistics.sobol_indices(self._checked_surface())

    def probability(self, above: Any = None, below: Any = None) -> probability.ProbabilityResult:
        """The probability that the output is above one value, below one, or between both, as `.value`."""
        return probability.probability(self._checked_surface(), above, below)

    def suggest(self, n: int, threshold: Any = None, avoid: ArrayLike | None = None) -> Array:
        """The n points to run next, (n, d): where they remove the most error, or the most doubt about a threshold.

        `avoid` holds points that failed or are still running. No suggestion is nearer to those than to a run.
        """
        surface = self._surface()
        n = read_count(n, "n", most=MAX_SUGGESTIONS)
        avoid = read_points([] if avoid is None else avoid, surface.d, self._names, "avoid")
        level = None if threshold is None else surface.read_level(threshold, "threshold")
        return next_runs.suggest(surface, self._X, avoid, n, level, self.N_CANDIDATES)

    def _check_fitted(self) -> None:
        if not hasattr(self, "n_features_in_"):
            raise ValueError("the model is not fitted: call fit first")

    def _read(self, X: ArrayLike) -> Array:
        """The user's points, for a fitted model."""
        self._check_fitted()
        return read_points(X, self.n_features_in_, self._names)

    def _surface(self) -> Surface:
        self._check_fitted()
        return Surface(self._inputs, self._mean, self._outlook, self._shape, len(self._X), self._seed)

    def _checked_surface(self) -> Surface:
        """The surface, if the runs can speak for its laws."""
        surface = self._surface()
        unknown = ~varies(self._X) & varies(surface.inputs.ppf(np.array([[0.01], [0.99]]).repeat(surface.d, axis=1)))
        if unknown.any():
            columns = np.flatnonzero(unknown).tolist()
            raise ValueError(f"columns {columns} of X never varied, so their effect is unknown: add runs from suggest")
        return surface.resting_on(self._X, self._assumed)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"inputs": None if self.inputs is None else portable(self.inputs)}

    # What scikit-learn asks of a regressor

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        params = {name: getattr(self, name) for name in inspect.signature(type(self)).parameters}
        for name, value in list(params.items()):
            if deep and hasattr(value, "get_params"):
                params |= {f"{name}__{key}": inner for key, inner in value.get_params().items()}
        return params

    def set_params(self, **params: Any) -> Self:
        known = self.get_params(deep=False)
        for key in sorted(params):  # a setting comes before those nested in it
            name, _, inner = key.partition("__")
            if name not in known or (inner and not hasattr(getattr(self, name), "set_params")):
                raise ValueError(f"{type(self).__name__} has no setting {key!r}: it has {list(self.get_params())}")
            if inner:
                getattr(self, name).set_params(**{inner: params[key]})
            else:
                setattr(self, name, params[key])
        return self

    def score(self, X: ArrayLike, y: ArrayLike) -> float:
        """R², averaged over the outputs. A constant output scores 1 if it is predicted, and 0 if not."""
        predicted = self.predict(X)
        y = read_numbers(y, "y")
        if len(y) != len(predicted) or not 0 < y.size == predicted.size:
            raise ValueError(f"y has shape {y.shape}, but the predictions have {predicted.shape}")
        predicted = predicted.reshape(y.shape)
        unexplained = np.mean((predicted - y) ** 2, axis=0) / np.where(varies(y), y.var(axis=0), 1)
        return float(np.mean(np.where(varies(y), 1 - unexplained, np.isclose(predicted, y, 1e-12, 0).all(axis=0))))

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import RegressorTags, Tags, TargetTags

        return Tags("regressor", TargetTags(required=True, multi_output=True), regressor_tags=RegressorTags())
