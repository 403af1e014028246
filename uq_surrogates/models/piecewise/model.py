"""MEACD, the estimator: its settings, its choice of units, and what it reports."""

import functools
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from meacd import Array, Indices, Range
from uq_surrogates.core.inputs import GivenInputs, Inputs
from uq_surrogates.core.repeats import Table
from uq_surrogates.core.tables import TINY, by_chunks, name_rows, read_count, varies
from uq_surrogates.models.emulator import Emulator, fit_emulator
from uq_surrogates.models.piecewise.expansion import EXACT_ERROR
from uq_surrogates.models.piecewise.paper import Published
from uq_surrogates.models.piecewise.partition import TYPICAL
from uq_surrogates.models.piecewise.robust import fit_robust
from uq_surrogates.models.piecewise.search import Settings
from uq_surrogates.models.piecewise.units import FAR_AWAY
from uq_surrogates.models.regressor import Regressor

CLOSE = 3  # typical errors, within which a prediction counts as right,
CLOSE_LIMITS = (0.05, 0.5)  # but kept between these many standard deviations of y
PAPER_TOL = 1e-5  # the paper's δ_min
ROBUST_TOL = 1e-8  # of the variance: four digits


class MEACD(Regressor):
    """A piecewise polynomial surrogate, fitted to any table of runs.

    Parameters
    ----------
    inputs : list or dict of scipy.stats laws or (low, high) pairs, at most 40. None: uniform on the runs' box.
    method : "robust", or "paper" for the five steps as published.
    n_elements : the least and the most elements.
    degree : the least and the most total degree. "robust" takes the most for each input, and finds its own least.
    n_neighbors : the least and the most neighbours for a gradient. None: (3d, 5d), or 3d for "robust".
    n_connect : the neighbours in the connectivity graph. None: no graph, or 2d + 4 for "robust".
    tol : the early stop. For "paper" a PRESS (None: 1e-5); for "robust" a share of the variance (None: 1e-8).
    classifier : anything with fit and predict_proba, in place of the method's own. A copy is fitted.
    seed : for everything random.

    Attributes
    ----------
    n_elements_, degrees_ : the number of elements, and the degree of each.
    labels_, strays_ : the element of each row of the table, and the rows that no element's fit could use.
    error_ : the RMS error to expect on new points under the inputs' laws, over the standard deviation of y.
    loo_error_ : the mean squared leave-one-out error at the runs, in the units of y², with the mistakes of the
        method's own classifier. For "paper" it is eq. 30: the worst element's PRESS, with none.
    """

    MAX_INPUTS = 40

    def __init__(
        self,
        inputs: GivenInputs | None = None,
        method: str = "robust",
        n_elements: Range = (1, 10),
        degree: Range = (0, 10),
        n_neighbors: Range | None = None,
        n_connect: int | None = None,
        tol: float | None = None,
        classifier: Any = None,
        seed: int | None = 0,
    ) -> None:
        self.inputs = inputs
        self.method = method
        self.n_elements = n_elements
        self.degree = degree
        self.n_neighbors = n_neighbors
        self.n_connect = n_connect
        self.tol = tol
        self.classifier = classifier
        self.seed = seed

    def predict(self, X: ArrayLike, theta: float = 0.0) -> Array:  # type: ignore[override]
        """Eq. 19 at the points X, (n,) or (n, m) as y was; NaN where the confidence is below theta."""
        if not isinstance(theta, Real) or not 0 <= float(theta) <= 1:
            raise ValueError(f"theta must be a number from 0 to 1, not {theta!r}")
        y = super().predict(self._read(X))
        if theta:
            y[self.confidence(X) < theta] = np.nan
        return y

    def element(self, X: ArrayLike) -> Indices:
        """The element that each point lies in."""
        return by_chunks(self._model.element, self._read(X))

    def confidence(self, X: ArrayLike) -> Array:
        """The probability that each prediction is right.

        For "paper", that its element is. For "robust", that it is within three times the local models' usual error,
        kept between 0.05 and 0.5 standard deviations of y; so it also falls away from the runs.
        """
        X = self._read(X)
        emulator = self._emulator
        Y = emulator.table.Y
        units = np.where(varies(Y), Y[~emulator.outliers].std(0) + TINY, np.inf) * np.sqrt(max(varies(Y).sum(), 1))
        squares = np.sum((emulator.left_out[~emulator.outliers] / units) ** 2, axis=1)
        close = np.clip(CLOSE * np.sqrt(np.minimum(squares, np.quantile(squares, TYPICAL)).mean()), *CLOSE_LIMITS)

        def confidence(X: Array) -> Array:
            if isinstance(self._model, Published):
                return self._model.belief(X).weights.max(axis=(0, 2))
            belief = emulator.belief(X)
            gaps = np.linalg.norm((belief.means - belief.mean) / units, axis=2)
            spread = np.linalg.norm(np.hypot(belief.stds, emulator.noise(X, belief.mean)) / units, axis=2) + TINY
            within = special.ndtr((close - gaps) / spread) - special.ndtr((-close - gaps) / spread)
            return (belief.weights.mean(2) * within).sum(0)

        return by_chunks(confidence, X, 4 * self._surface().width) * self._model.units.reaches(X)

    @property
    def _model(self) -> Any:
        return self._emulator.regression.unwrapped

    @property
    def degrees_(self) -> list[int]:
        return self._model.degrees

    @property
    def n_elements_(self) -> int:
        return len(self.degrees_)

    @property
    def labels_(self) -> Indices:
        labels = by_chunks(self._model.element, self._emulator.table.X)
        labels[~self._emulator.outliers] = self._model.labels
        return labels[self._points]

    @property
    def strays_(self) -> Indices:
        strays = self._emulator.outliers.copy()
        strays[~strays] = self._model.unfitted
        return np.flatnonzero(strays[self._points])

    @property
    def loo_error_(self) -> float:
        if isinstance(self._model, Published):
            return max(local.press for local in self._model.model.models)
        emulator = self._emulator
        variances = emulator.table.Y[~emulator.outliers].var(0)
        squares = np.mean(emulator.left_out**2, axis=0)
        relative = squares[variances > 0] / variances[variances > 0]
        return float(relative.mean() * variances.mean() if len(relative) else squares.mean())

    def _fit(self, table: Table, inputs: Inputs, seed: int) -> Emulator:
        settings = self._settings(table)._replace(seed=seed)
        if self.method == "paper":
            published = Published(table, inputs, settings, self.classifier)
            return Emulator(published, table, np.ones(len(table.X), bool), inputs)
        fit = functools.partial(fit_robust, inputs=inputs, settings=settings, classifier=self.classifier)
        return fit_emulator(fit, table, inputs, least_kept=settings.n_elements[0])

    def _read(self, X: ArrayLike) -> Array:
        X = self._surface().read_points(X)
        far = np.abs(self._model.units(X)) >= FAR_AWAY
        if far.any():
            raise ValueError(f"X is {FAR_AWAY} times the runs' range away in {name_rows(far)}: are the units the same?")
        return X

    def _settings(self, table: Table) -> Settings:
        """The checked settings, with their defaults for this table."""
        N = len(table.X)
        d = int(varies(table.X).sum())
        if self.method not in ("robust", "paper"):
            raise ValueError(f'method must be "robust" or "paper", not {self.method!r}')
        paper = self.method == "paper"
        tol = (PAPER_TOL if paper else ROBUST_TOL) if self.tol is None else self.tol
        if not isinstance(tol, Real) or not 0 <= float(tol) < np.inf:
            raise ValueError(f"tol must be a number from 0 up, not {tol!r}")
        if self.classifier is not None and not hasattr(self.classifier, "predict_proba"):
            raise ValueError(f"classifier must have fit and predict_proba, but it is {self.classifier!r}")
        settings = Settings(
            read_range(self.n_elements, "n_elements", least=1),
            read_range(self.degree, "degree", least=0),
            None if self.n_neighbors is None else read_range(self.n_neighbors, "n_neighbors", least=1),
            None if self.n_connect is None else read_count(self.n_connect, "n_connect", least=1),
            float(tol) if paper else max(float(tol), EXACT_ERROR),
            self.seed or 0,
        )
        neighbors = max(*settings.n_neighbors or [5 * d], settings.n_connect or 0) if paper else 0
        needed = max(neighbors + 1, settings.n_elements[0])
        if needed > N:
            raise ValueError(f"X has {N} distinct rows, but these settings need at least {needed} points")
        return settings


def read_range(pair: Any, label: str, least: int) -> Range:
    if np.shape(pair) != (2,) or read_count(pair[0], label, least) > read_count(pair[1], label, least):
        raise ValueError(f"{label} is {pair!r}, reversed or not a pair: give (least, most), such as (2, 2)")
    return int(pair[0]), int(pair[1])
