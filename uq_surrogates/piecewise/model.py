"""MEACD."""

import copy
import math
import numbers
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import spatial, special, stats

from meacd import Array, Indices, Mask, Range, from_unit_cube, logger, to_unit_cube, usable_degrees
from uq_surrogates.piecewise.fit import Settings, fit_paper, fit_robust
from uq_surrogates.piecewise.raw import (
    FAR,
    Inputs,
    _by_chunks,
    _check_size,
    _read_count,
    _read_inputs,
    _read_numbers,
    _read_points,
    _read_range,
    _read_runs,
    _varies,
)
from uq_surrogates.piecewise.search import neighborhoods

# The model


class Moments(NamedTuple):
    mean: Any
    variance: Any


class SobolIndices(NamedTuple):
    first: Array  # (d,), or (d, m) for m outputs
    total: Array


class MEACD:
    """A piecewise polynomial surrogate, fitted to any table of runs.

    Parameters
    ----------
    inputs : list or dict of frozen distributions or (low, high) pairs, at most 40. None: uniform on the data's box.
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
    labels_, strays_ : the element of each training row, and the rows that no element's fit could use.
    loo_error_ : the mean squared leave-one-out error in the units of y², with the mistakes of the method's own
        classifier. For "paper" it is eq. 30: the worst element's PRESS, with none.
    """

    def __init__(
        self,
        inputs: Inputs | None = None,
        method: str = "robust",
        n_elements: Range = (1, 10),
        degree: Range = (0, 10),
        n_neighbors: Range | None = None,
        n_connect: int | None = None,
        tol: float | None = None,
        classifier: Any = None,
        seed: int = 0,
    ) -> None:
        self.inputs, self.method, self.n_elements, self.degree = inputs, method, n_elements, degree
        self.n_neighbors, self.n_connect, self.tol = n_neighbors, n_connect, tol
        self.classifier, self.seed = classifier, seed

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Fit to the points X (n, d) and their outputs y, (n,) or (n, m). Runs at the same point are averaged."""
        names, laws = (None, None) if self.inputs is None else _read_inputs(self.inputs)
        names = names or list(getattr(X, "columns", [])) or None
        X, y = _read_runs(X, y, laws, names)
        X, Y, inverse = merge_repeats(X, y.reshape(len(y), -1))
        paper, fits = self.method == "paper", []
        settings = self._settings(len(X) if _varies(X).any() else 1, max(int(_varies(X).sum()), 1))
        for units in choices_of_units(X, Y, laws, paper):
            x, f = units.to_x(X), (Y - units.offset) / units.scale
            fits.append(((fit_paper if paper else fit_robust)(x, f, settings), units))
            if fits[-1][0].loo_error <= settings.tol:
                break
        fit, units = min(fits, key=lambda pair: pair[0].loo_error)
        if self.classifier is not None and len(fit.models) > 1:
            fit = fit._replace(classifier=copy.deepcopy(self.classifier))
            fit.classifier.fit(units.to_x(X), fit.labels)
        self._fit, self._units, self._names, self._X, self._shape = fit, units, names, X, y.shape[1:]
        self.n_elements_, self.degrees_ = len(fit.models), [model.degree for model in fit.models]
        self.labels_, self.strays_ = fit.labels[inverse], np.flatnonzero(fit.strays[inverse])
        self.loo_error_ = float(fit.loo_error * (1 if paper else Y.var(0).mean()))
        logger.info("%r; rows that fit no element: %s", self, self.strays_)
        return self

    def predict(self, X: ArrayLike, theta: float = 0.0) -> Array:
        """Eq. 19 at the points X, shape (n,) or (n, m); NaN where the confidence is below theta."""
        if not isinstance(theta, numbers.Real) or not 0 <= float(theta) <= 1:
            raise ValueError(f"theta must be a number from 0 to 1, not {theta!r}")
        x, _ = self._read(X)
        y = _by_chunks(self._fit, x) * self._units.scale + self._units.offset
        if theta:
            y[self.confidence(X) < float(theta)] = np.nan
        return y.reshape(len(x), *self._shape)

    def element(self, X: ArrayLike) -> Indices:
        """The element that each point lies in."""
        x, _ = self._read(X)
        return _by_chunks(self._fit.element, x)

    def confidence(self, X: ArrayLike) -> Array:
        """The probability that each prediction is right.

        For "paper", that its element is. For "robust", that it is within three times the local models' usual error,
        kept between 0.05 and 0.5 standard deviations of y; so it also falls outside the data.
        """
        x, X = self._read(X)
        return np.minimum(_by_chunks(self._fit.outlook, x)[:, 0], 1) * self._units.reaches(X)

    def moments(self) -> Moments:
        """The surrogate's mean and variance under independent `inputs`, from 131,072 Sobol points."""
        (nodes,) = self._nodes(17, 1)
        means, variances = np.swapaxes([(f.mean(0), f.var(0)) for f in (self._fit(x) for x in nodes)], 0, 1)
        mean, variance = means.mean(0) * self._units.scale, (variances.mean(0) + means.var(0)) * self._units.scale**2
        return Moments((mean + self._units.offset).reshape(self._shape)[()], variance.reshape(self._shape)[()])

    def sobol_indices(self) -> SobolIndices:
        """First-order and total indices, by Saltelli's and Jansen's estimators on 65,536 Sobol points."""
        nodes = self._nodes(16, 2)
        first, total = indices = np.zeros((2, self._X.shape[1], len(self._units.scale)))
        variance = np.zeros(len(self._units.scale))
        for A, B in zip(*nodes, strict=True):
            a, b = self._fit(A), self._fit(B)
            variance += (a.var(0) + b.var(0)) / 2
            for m, column in zip(np.flatnonzero(self._units.varies), np.eye(A.shape[1], dtype=bool), strict=True):
                change = self._fit(np.where(column, B, A)) - a
                first[m] += np.mean((b - b.mean(0)) * change, axis=0)
                total[m] += np.mean(change**2, axis=0) / 2
        indices /= np.where(variance > 1e-24 * (a**2).max(0) + 1e-300, variance, np.inf)
        return SobolIndices(*indices.reshape(2, -1, *self._shape))

    def suggest(self, n: int) -> Array:
        """The n points to run next, shape (n, d): where the expected error is large, and far from other runs.

        Every fifth run just fills the largest gap, in case the model is wrong about where it is wrong.
        """
        n = _read_count(n, "n", most=10_000)
        pool = self._spread(16, 1)[0]
        expected = _by_chunks(self._fit.outlook, self._units.to_x(pool).clip(-FAR, FAR))[:, 1] + 1e-30
        shortlist = np.union1d(np.argsort(expected)[-2048 - n :], np.arange(2048 + n))
        pool, expected = pool[shortlist], expected[shortlist]
        u = self._units.to_cube(pool)
        gap, chosen = spatial.KDTree(self._units.to_cube(self._X)).query(u)[0], []
        for run in range(len(self._X), len(self._X) + n):
            chosen.append(np.argmax(gap if run % 5 == 0 else expected * gap))
            gap = np.minimum(gap, np.linalg.norm(u - u[chosen[-1]], axis=1))
        return pool[chosen]

    def __repr__(self) -> str:
        if not hasattr(self, "labels_"):
            return f"MEACD(method={self.method!r}, not fitted)"
        return (
            f"MEACD(method={self.method!r}, {len(self.labels_)} runs, {self.n_elements_} elements, "
            f"degrees {self.degrees_}, leave-one-out error {self.loo_error_:.3g})"
        )

    # What scikit-learn asks of a regressor

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("inputs", "method", *Settings._fields)}

    def set_params(self, **params: Any) -> Self:
        if unknown := params.keys() - self.get_params().keys():
            raise ValueError(f"MEACD has no settings {sorted(unknown)}: it has {list(self.get_params())}")
        vars(self).update(params)
        return self

    def score(self, X: ArrayLike, y: ArrayLike) -> float:
        """R², averaged over the outputs."""
        predicted, y = self.predict(X), _read_numbers(y, "y")
        if len(y) != len(predicted) or not 0 < y.size == predicted.size:
            raise ValueError(f"y has shape {y.shape}, but the predictions have {predicted.shape}")
        error, varies = np.mean((predicted.reshape(y.shape) - y) ** 2, axis=0), np.ptp(y, axis=0) > 0
        return float(np.mean(np.where(varies, 1 - error / np.where(varies, y.var(0), 1), error <= 1e-24 * y[0] ** 2)))

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import RegressorTags, Tags, TargetTags

        return Tags("regressor", TargetTags(required=True, multi_output=True), regressor_tags=RegressorTags())

    # Insides

    def _settings(self, N: int, d: int) -> Settings:
        if self.method not in ("robust", "paper"):
            raise ValueError(f'method must be "robust" or "paper", not {self.method!r}')
        paper = self.method == "paper"
        tol = (1e-5 if paper else 1e-8) if self.tol is None else self.tol
        if not isinstance(tol, numbers.Real) or not 0 <= float(tol) < np.inf:
            raise ValueError(f"tol must be a number from 0 up, not {tol!r}")
        if self.classifier is not None and not hasattr(self.classifier, "predict_proba"):
            raise ValueError(f"classifier must have fit and predict_proba, but it is {self.classifier!r}")
        n_neighbors = (3 * d, 5 * d if paper else 3 * d) if self.n_neighbors is None else self.n_neighbors
        settings = Settings(
            _read_range(self.n_elements, "n_elements", least=1),
            _read_range(self.degree, "degree", least=0),
            _read_range(n_neighbors, "n_neighbors", least=1),
            None if self.n_connect is None else _read_count(self.n_connect, "n_connect", least=1),
            float(tol) if paper else max(float(tol), 1e-20),
            self.classifier,
            _read_count(self.seed, "seed"),
        )
        neighbors = max(settings.n_neighbors[1], settings.n_connect or 0) if paper else 2
        if (needed := max(neighbors + 1, settings.n_elements[0])) > N:
            raise ValueError(f"X has {N} distinct rows, but these settings need at least {needed} points")
        if paper:
            _check_size(N, usable_degrees(N, d, settings.degree)[-1], d)  # before the minutes that Step 3 can take
        return settings

    def _check_fitted(self) -> None:
        if not hasattr(self, "labels_"):
            raise ValueError("the model is not fitted: call fit first")

    def _read(self, X: ArrayLike) -> tuple[Array, Array]:
        """The user's points as x and as X."""
        self._check_fitted()
        x = self._units.to_x(X := _read_points(X, self._X.shape[1], self._names))
        if np.abs(x).max(initial=0) > FAR:
            rows = np.flatnonzero(np.abs(x).max(1) > FAR)[:10].tolist()
            raise ValueError(f"X is over {FAR} times the data's range away in rows {rows}: are the units the same?")
        return x, X

    def _spread(self, log2_n: int, copies: int) -> list[Array]:
        """Independent sets of points that follow the inputs, new for each number of runs. Two need 80 dimensions."""
        self._check_fitted()
        engine = stats.qmc.Sobol(copies * self._X.shape[1], seed=np.random.default_rng([self.seed, len(self._X)]))
        return [self._units.from_cube(u) for u in np.hsplit(engine.random_base2(log2_n) + 2**-31, copies)]

    def _nodes(self, log2_n: int, copies: int) -> list[list[Array]]:
        """Such sets as x, for integration, in blocks of 8,192."""
        sets = self._spread(log2_n, copies)
        if self._units.laws and not self._units.varies.all():
            fixed = np.flatnonzero(~self._units.varies).tolist()
            raise ValueError(f"columns {fixed} of X never varied, so their effect is unknown: add runs from suggest")
        return [np.split(self._units.to_x(X).clip(-FAR, FAR), len(X) // 8192) for X in sets]


def merge_repeats(X: Array, Y: Array) -> tuple[Array, Array, Indices]:
    """The distinct points in sorted order, their mean outputs, and where each row went. Twins would fool PRESS."""
    X, first, inverse, count = np.unique(X, axis=0, return_index=True, return_inverse=True, return_counts=True)
    inverse, excess = inverse.ravel(), np.zeros((len(X), Y.shape[1]))
    np.add.at(excess, inverse, Y - Y[first[inverse]])
    return X, Y[first] + excess / count[:, None], inverse


class Units(NamedTuple):
    """The maps from the user's X and y to a method's x and f. Constant columns of X are left out."""

    laws: list[Any] | None
    warp: Callable[[Array, Any], Array] | None  # applied to X before it is scaled
    box: Array  # (2, d): the least and the greatest X
    warped_box: Array
    offset: Array
    scale: Array

    @property
    def varies(self) -> Mask:
        return _varies(self.box)

    def to_x(self, X: Array) -> Array:
        low, high = self.warped_box[:, self.varies]
        return ((self.warp(X, self.laws) if self.warp else X)[:, self.varies] - low) / (high - low)

    def to_cube(self, X: Array) -> Array:
        return to_unit_cube(X, self.laws) if self.laws else self.to_x(X)

    def from_cube(self, u: Array) -> Array:
        return from_unit_cube(u, self.laws) if self.laws else self.box[0] + u * np.ptp(self.box, axis=0)

    def reaches(self, X: Array) -> Any:
        """False where x cannot tell X from other points: off a constant column, or beyond a warped support."""
        low, high = np.where(self.varies, [[-np.inf], [np.inf]], self.box)
        if self.warp and self.laws:
            least, most = np.transpose([law.support() for law in self.laws])
            low, high = np.maximum(low, least), np.minimum(high, most)
        return np.isclose(X, np.clip(X, low, high), rtol=1e-7, atol=0).all(1)


def straighten(X: Array, laws: list[Any]) -> Array:
    """Make bounded inputs uniform and unbounded ones normal. For log-uniform and log-normal ones, a logarithm."""
    u, bounded = to_unit_cube(X, laws), [np.isfinite(law.support()).all() for law in laws]
    return np.where(bounded, u, special.ndtri(u.clip(1e-15, 1 - 1e-15)))


def choices_of_units(X: Array, Y: Array, laws: list[Any] | None, paper: bool) -> Iterator[Units]:
    """The paper's eq. 3. Or linear maps, under which a polynomial stays one, and a second choice for skewed inputs."""
    box = np.array([X.min(0), X.max(0)])
    linear = Units(laws, None, box, box, np.zeros(Y.shape[1]), np.ones(Y.shape[1]))
    if paper:
        yield linear._replace(warp=to_unit_cube, warped_box=np.indices(box.shape)[0]) if laws else linear
        return
    x, varies, offset = linear.to_x(X), _varies(Y), Y[0] + (Y - Y[0]).mean(0)
    spread = np.where(varies, np.ptp(Y, axis=0), np.abs(Y[0]) + 1)
    scale = spread * np.where(varies, ((Y - offset) / spread).std(0), 1)
    if varies.sum() > 1:  # an output that neighbours cannot predict is noise, and must not drown the others
        f = (Y - offset) / scale
        near = neighborhoods(x, np.arange(0, len(x), len(x) // 2000 + 1), 1)[:, 0]
        signal = (f * f[near]).mean(0) > 3 / math.sqrt(len(x))
        varies = signal if signal.any() else varies
        scale = scale * np.where(varies, 1, 1e4) * math.sqrt(varies.sum())
    yield (linear := linear._replace(offset=offset, scale=scale))
    if laws and _varies(warped_box := straighten(box, laws))[linear.varies].all():
        warped = linear._replace(warp=straighten, warped_box=warped_box)
        if np.abs(warped.to_x(X) - x).max() > 0.1:
            yield warped
