"""MEACD, the estimator: its settings, its choice of units, and what it reports."""

import logging
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from meacd import Array, Indices, Range
from uq_surrogates.answers.surface import Outlook
from uq_surrogates.core.estimator import Estimator
from uq_surrogates.core.inputs import GivenInputs, Inputs
from uq_surrogates.core.repeats import Table
from uq_surrogates.core.tables import by_chunks, name_rows, read_count, varies
from uq_surrogates.models.piecewise.paper import fit_paper
from uq_surrogates.models.piecewise.robust import fit_robust
from uq_surrogates.models.piecewise.search import Settings
from uq_surrogates.models.piecewise.units import FAR

logger = logging.getLogger("meacd")

PAPER_TOL = 1e-5  # the paper's δ_min
ROBUST_TOL = 1e-8  # of the variance: four digits
LEAST_TOL = 1e-20  # likewise: below this is rounding


class MEACD(Estimator):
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
    N_CANDIDATES = 2**16  # the doubt about a border lies in a thin band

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

    def predict(self, X: ArrayLike, theta: float = 0.0) -> Array:
        """Eq. 19 at the points X, (n,) or (n, m) as y was; NaN where the confidence is below theta."""
        if not isinstance(theta, Real) or not 0 <= float(theta) <= 1:
            raise ValueError(f"theta must be a number from 0 to 1, not {theta!r}")
        y = super().predict(X)
        if theta:
            y[self.confidence(X) < theta] = np.nan
        return y

    def element(self, X: ArrayLike) -> Indices:
        """The element that each point lies in."""
        X = self._read(X)
        return by_chunks(self._model.element, self._units(X))

    def confidence(self, X: ArrayLike) -> Array:
        """The probability that each prediction is right.

        For "paper", that its element is. For "robust", that it is within three times the local models' usual error,
        kept between 0.05 and 0.5 standard deviations of y; so it also falls away from the runs.
        """
        X = self._read(X)
        return by_chunks(self._model.confidence, self._units(X), self._surface().width) * self._units.reaches(X)

    def __repr__(self) -> str:
        if not hasattr(self, "labels_"):
            return f"MEACD(method={self.method!r}, not fitted)"
        return (
            f"MEACD(method={self.method!r}, {len(self.labels_)} runs, {self.n_elements_} elements, "
            f"degrees {self.degrees_}, error {self.error_:.3g})"
        )

    def _fit(self, table: Table, inputs: Inputs | None, seed: int) -> None:
        settings = self._settings(len(table.X), int(varies(table.X).sum()), seed)
        fit = fit_paper if self.method == "paper" else fit_robust
        model, units, error = fit(table, inputs, settings, self.classifier)
        self.error_ = error
        self.loo_error_ = model.loo_error
        self._model = model
        self._units = units
        self.degrees_ = model.degrees
        self.n_elements_ = len(model.degrees)
        self.labels_ = model.labels[table.inverse]
        self.strays_ = np.flatnonzero(model.strays[table.inverse])
        logger.info("%r; rows that fit no element: %s", self, self.strays_)

    def _mean(self, X: Array) -> Array:
        return self._model(self._units(X))

    def _outlook(self, X: Array) -> Outlook:
        return Outlook(*self._model.outlook(self._units(X)))

    def _read(self, X: ArrayLike) -> Array:
        X = super()._read(X)
        far = np.abs(self._units(X)) >= FAR
        if far.any():
            raise ValueError(f"X is {FAR} times the runs' range away in {name_rows(far)}: are the units the same?")
        return X

    def _settings(self, N: int, d: int, seed: int) -> Settings:
        """The checked settings, with their defaults for N distinct runs of d inputs that vary."""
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
            float(tol) if paper else max(float(tol), LEAST_TOL),
            seed,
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
