"""What the estimators that fit a table of runs have in common: Surrogate, GP and MEACD."""

import inspect
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from uq_surrogates.answers.results import new_axes
from uq_surrogates.core.estimator import Estimator, NotFitted, refuse_code
from uq_surrogates.core.inputs import GivenInputs, Inputs, box_around, portable, read_inputs
from uq_surrogates.core.repeats import MIN_POINTS, Table, merge_repeats
from uq_surrogates.core.surface import Surface
from uq_surrogates.core.tables import (
    Array,
    Indices,
    check_row_labels,
    column_names,
    read_count,
    read_outputs,
    read_points,
    read_seed,
    varies,
    warn_if_constant,
)
from uq_surrogates.design.loop import suggest
from uq_surrogates.models.emulator import Emulator

LARGEST = 1e100  # a number whose square and cube still fit a float
MAX_SUGGESTIONS = 10_000


class Regressor(Estimator):
    """A subclass keeps its constructor's arguments under their own names, and supplies `_fit`."""

    MAX_INPUTS: int

    def __init__(self, inputs: GivenInputs | None = None, seed: int | None = 0) -> None:
        self.inputs = inputs
        self.seed = seed

    def _fit(self, table: Table, inputs: Inputs, seed: int) -> Emulator:
        raise NotImplementedError

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Fit to the points X, (n, d), and their outputs y, (n,) or (n, m). Runs at the same point are averaged."""
        inputs = None if self.inputs is None else read_inputs(self.inputs)
        seed = read_seed(self.seed)
        check_row_labels(X, y)
        names = (inputs and inputs.names) or column_names(X)
        outputs = column_names(y)
        X = read_points(X, inputs and len(inputs.laws), names)
        y = read_outputs(y, X, names=outputs)
        if X.shape[1] > self.MAX_INPUTS:
            raise ValueError(f"X has {X.shape[1]} columns, but at most {self.MAX_INPUTS} inputs are supported")
        if len(X) < MIN_POINTS:
            raise ValueError(f"X has {len(X)} rows: give at least {MIN_POINTS} distinct points")
        if max(np.abs(X).max(), np.abs(y).max()) > LARGEST:
            raise ValueError(f"X or y exceeds {LARGEST:g}: remove the runs that failed, or change the units")
        table, points = merge_repeats(X, y.reshape(len(y), -1))
        distinct = len(table.X) if varies(X).any() else 1
        if distinct < MIN_POINTS:
            raise ValueError(f"X has {distinct} distinct rows: give at least {MIN_POINTS} distinct points")
        inputs = (inputs or box_around(X))._replace(names=names)
        inputs.check_support(X)

        self._fitted = Surface(self._fit(table, inputs, seed), inputs, y.shape[1:], seed, outputs)
        self._points: Indices = points  # the distinct point of each row
        self.n_features_in_ = X.shape[1]
        warn_if_constant(y)
        return self

    def _surface(self, code: Any = None) -> Surface:
        if not hasattr(self, "_fitted"):
            raise NotFitted
        refuse_code(code)
        return self._fitted

    @property
    def _emulator(self) -> Any:
        return self._surface().model

    @property
    def outliers_(self) -> Indices:
        """The rows that were left out of the fit, since all the others miss them by far."""
        return np.flatnonzero(self._emulator.outliers[self._points])

    def suggest(self, n: int, threshold: Any = None, avoid: ArrayLike | None = None, goal: Any = None) -> Array:
        """The n points to run next, (n, d): where they remove the most error.

        With a `goal`, the result of an answer, they sharpen that answer; with a `threshold`, which side of it
        outputs are on. `avoid` holds points that failed or are still running. None is nearer to those than to a run.
        """
        surface = self._surface()
        n = read_count(n, "n", most=MAX_SUGGESTIONS)
        avoid = surface.read_points([] if avoid is None else avoid, "avoid")
        return suggest(surface, self._question(threshold, goal), self._emulator.table.X, avoid, n)

    def plot(self, axes: Any = None) -> Any:
        """Each run against its prediction from the others; several outputs in standard deviations. Returns the axes."""
        emulator = self._emulator
        runs = emulator.table.Y
        pairs = np.array([runs, runs - emulator.left_out])
        unit = ""
        if emulator.m > 1:
            pairs = (pairs - runs.mean(axis=0)) / np.where(varies(runs), runs.std(axis=0), 1)
            unit = ", in standard deviations"
        axes = new_axes(axes)
        axes.axline(np.full(2, pairs[0].mean()), slope=1, color="grey", linewidth=1)
        labels = self._surface().labels
        for j, label in enumerate(labels) if len(labels) <= 10 else [(slice(None), "")]:
            axes.plot(*pairs[:, :, j].reshape(2, -1), ".", label=label)
        if emulator.outliers.any():
            axes.plot(*pairs[:, emulator.outliers].reshape(2, -1), "kx", label="outlier")
        axes.set(xlabel=f"run{unit}", ylabel="prediction without that run", title=f"error_ = {self.error_:.2g}")
        if axes.get_legend_handles_labels()[0]:
            axes.legend()
        return axes

    def __repr__(self) -> str:
        if not hasattr(self, "_fitted"):
            return f"{type(self).__name__}(not fitted)"
        return f"{type(self).__name__}({len(self._points)} runs, {self._emulator!r}, error {self.error_:.2g})"

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "inputs" and value is not vars(self).get(name):  # the fit and the answers rested on the old ones
            for fitted in "_fitted", "n_features_in_":
                vars(self).pop(fitted, None)
        super().__setattr__(name, value)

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
        check_row_labels(X, y)
        predicted = self.predict(X)
        y = read_outputs(y, predicted, names=self._surface().names)
        if not 0 < y.size == predicted.size:
            raise ValueError(f"y has shape {y.shape}, but the predictions have {predicted.shape}")
        predicted = predicted.reshape(y.shape)
        unexplained = np.mean((predicted - y) ** 2, axis=0) / np.where(varies(y), y.var(axis=0), 1)
        return float(np.mean(np.where(varies(y), 1 - unexplained, np.isclose(predicted, y, 1e-12, 0).all(axis=0))))

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import RegressorTags, Tags, TargetTags

        return Tags("regressor", TargetTags(required=True, multi_output=True), regressor_tags=RegressorTags())

    def __sklearn_clone__(self) -> Self:
        """The laws are shared, not copied: SciPy's copy of a `Normal` forgets its mean and its standard deviation."""
        from sklearn.base import clone

        params = self.get_params(deep=False).items()
        return type(self)(**{name: value if name == "inputs" else clone(value, safe=False) for name, value in params})
