"""Gaussian process regression for networks of nested codes, with designs that pick the next run.

G. Perrin, "Goal-oriented designs for statistical learning in high dimension", Séminaire Phimeca,
Institut Henri Poincaré, 6 June 2019: the part "GPR for nested code networks". The slides credit the
I-optimal designs to Marque-Pucheu, Perrin and Garnier (2018).

    import numpy as np
    from nested_gp import Code, NestedGP

    codes = [
        Code("load", lambda x: np.sin(3 * x), ("x",), cost=5.0),
        Code("stress", lambda load, size: np.exp(load) / size, ("load", "size")),
    ]
    model = NestedGP({"x": (0, 2), "size": (1, 3)}, codes)
    model.fit(model.sample(10)).enrich(budget=60)  # 10 runs of each code, then those worth most
    mean, std = model.posterior([[0.5, 2.0]])

    Slides               Here
    x                    X, with a column per name in `inputs`
    y_i, tau_i           Code.function, Code.cost
    (x_i, y_j)           a code's `arguments`; `features` once each curve is reduced to a few scores
    Y_i, given its runs  Node: a Process per output
    mu_i, eps_i          Process.predict: the mean, and the standard deviation of the error
    Y_nest               monte_carlo
    Y_nest^lin           linearise
    C^mM                 minimax
    x'                   the `cloud`, a weighted sample of the inputs
    V(. | X) - V(. | X and x), integrated over x'    VarianceReduction.gains

The slides take the regression of a single code as known. It comes first here, since the rest builds on it.
"""

import copy
import graphlib
import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import islice
from numbers import Real
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import stats
from scipy.linalg import blas, lapack
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

Array = NDArray[np.float64]
Inputs = Sequence[Any] | Mapping[str, Any]
Kernel = Callable[[Array], tuple[Array, Array]]
Arguments = tuple[Array, ...]  # one array per name that a code reads

logger = logging.getLogger(__name__)

MIN_RUNS, MAX_RUNS = 3, 2000  # per code: a fit takes time n³ and memory n²
MAX_FEATURES = 100  # inputs of one process
MAX_VECTOR = 16  # an output with more columns is a curve
MAX_LEVELS = 16  # an input with more distinct values leaves no gaps worth a process of their own
N_SCORES = 8  # the most principal components that stand for a curve
N_CANDIDATES = 512  # points to choose a batch from; the variance is integrated over twice as many
EPS, TINY = np.finfo(float).eps, 1e-100  # TINY keeps a constant output from dividing by zero


class Posterior(NamedTuple):
    mean: Array
    std: Array


# One Gaussian process
#
# bend(y) = f(bend(x) / lengths) + noise, with x and y scaled to [0, 1] and f a stationary process of unknown
# mean and variance sigma². The hyperparameters are theta = (d log lengths, d bends of x, log noise, bend of y).
# A kernel maps squared distances r² to the correlations k and their slopes -2 dk/d(r²). It may overwrite r².


def gaussian(r2: Array) -> tuple[Array, Array]:
    k = np.minimum(r2, 200, out=r2)  # subnormal numbers would slow every product down
    np.exp(np.multiply(k, -0.5, out=k), out=k)
    return k, k


def matern52(r2: Array) -> tuple[Array, Array]:
    """k = (1 + √5 r + 5 r² / 3) exp(-√5 r). Working in place spares large temporaries."""
    r2 = np.minimum(r2, 2000, out=r2)
    slopes = np.sqrt(r2)
    slopes *= -np.sqrt(5)
    decay = np.exp(slopes)
    np.subtract(1, slopes, out=slopes)
    slopes *= decay
    decay *= r2
    decay *= 5 / 3
    return np.add(decay, slopes, out=r2), np.multiply(slopes, 5 / 3, out=slopes)


def bend(u: Array, a: Any) -> tuple[Array, Array]:
    """log(1 + (exp(a) - 1) u) / a, and its slope.

    It maps [0, 1] onto itself, is the identity at a = 0, and otherwise a shifted logarithm, which makes sums of
    the products and powers that physics is full of. Short of its pole it goes on as a straight line.
    """
    a = _nonzero(a)
    c = np.expm1(a)
    t = np.maximum(c * u, 0.3 * np.minimum(1, 1 + c) - 1)  # 1 + t stops at 0.3 of its least value on [0, 1]
    return (np.log1p(t) + (c * u - t) / (1 + t)) / a, c / a / (1 + t)


def unbend(v: Array, a: Any) -> tuple[Array, Array]:
    """The inverse of bend, and its slope. Far from [0, 1] it goes on as a straight line."""
    a, near = _nonzero(a), np.clip(v, -0.5, 1.5)
    c, rise = np.expm1(a), np.expm1(a * near)
    slope = a / c * (1 + rise)
    return rise / c + slope * (v - near), slope


def _nonzero(a: Any) -> Array:
    """The formulas of a bend are 0/0 at a = 0, so a bend too slight to matter stands in for none."""
    return np.where(np.abs(a) < 1e-7, 1e-7, a)


def embed(x: Array, theta: Array) -> tuple[Array, Array]:
    """The points z between which the kernel takes distances, and dz/dx."""
    (z, slope), lengths = bend(x, theta[x.shape[1] : -2]), np.exp(theta[: x.shape[1]])
    return z / lengths, slope / lengths


def cholesky(K: Array, noise: float) -> tuple[Array, float]:
    """L such that L Lᵀ = K + nugget I, and the nugget: the noise, plus as little as rounding errors need."""
    jitter = EPS * len(K)
    while True:
        shifted = K.copy()
        shifted.flat[:: len(K) + 1] += noise + jitter
        L, failed = lapack.dpotrf(shifted.T, lower=True, overwrite_a=True)
        if not failed:
            return L, noise + jitter
        jitter *= 10


def solve(L: Array, B: Array, transposed: bool = False) -> Array:
    """L⁻¹ B or L⁻ᵀ B. Multiplying by an inverse instead would drown the variance of a smooth code in rounding."""
    return blas.dtrsm(1.0, L, B, lower=True, trans_a=transposed)


class Process:
    """Ordinary kriging at fixed hyperparameters. The m columns of y, (n, m), share the kernel.

    With K = L Lᵀ the correlations of the runs, `ones` is L⁻¹ 1, `level` the estimated mean of f, and `alpha`
    K⁻¹ (f - level).
    """

    def __init__(self, x: Array, y: Array, kernel: Kernel, theta: Array) -> None:
        self.kernel, self.theta, self.z = kernel, theta, np.ascontiguousarray(embed(x, theta)[0])
        self.L, self.nugget = cholesky(self.correlate(self.z)[0], np.exp(theta[-2]))
        self.ones, white = solve(self.L, np.ones((len(x), 1)))[:, 0], solve(self.L, bend(y, theta[-1])[0])
        self.level = self.ones @ white / (self.ones @ self.ones)
        residuals = white - np.outer(self.ones, self.level)
        self.alpha = solve(self.L, residuals, transposed=True)
        self.sigma = np.sqrt(np.sum(residuals**2, axis=0) / (len(x) - 1))

    def correlate(self, z: Array) -> tuple[Array, Array]:
        """The kernel between z and the runs. cdist is quickest on whole rows, and BLAS on whole columns."""
        return self.kernel(cdist(self.z, np.ascontiguousarray(z), "sqeuclidean").T)

    def explain(self, k: Array) -> tuple[Array, Array]:
        """v and t such that the covariance, given the runs, is sigma² (kernel - v vᵀ + t tᵀ)."""
        v = blas.dtrsm(1.0, self.L, k, side=1, lower=True, trans_a=True)  # k L⁻ᵀ
        return v, (1 - v @ self.ones) / np.linalg.norm(self.ones)

    def spread(self, k: Array) -> Array:
        """The standard deviation of f + noise, over sigma, as a column."""
        v, t = self.explain(k)
        return np.sqrt(np.maximum(1 - np.einsum("ij,ij->i", v, v) + t**2, 0) + self.nugget)[:, None]

    def predict(self, x: Array, with_std: bool = False, with_jacobian: bool = False) -> tuple[Array, Any, Any]:
        """The mean (n, m), the standard deviation (n, m) and the mean's Jacobian (n, m, d), or None if not asked."""
        z, dz_dx = embed(x, self.theta)
        k, slopes = self.correlate(z)
        f = self.level + k @ self.alpha
        mean, dy_df = unbend(f, self.theta[-1])
        std = jacobian = None
        if with_std:  # bending makes the interval of two standard deviations lopsided: take its longer side
            reach = np.copysign(2 * self.sigma * self.spread(k), self.theta[-1])
            std = np.abs(unbend(f + reach, self.theta[-1])[0] - mean) / 2
        if with_jacobian:
            pull = slopes @ (self.alpha[:, :, None] * self.z[:, None]).reshape(len(self.z), -1)
            df_dz = pull.reshape(*f.shape, z.shape[1]) - (slopes @ self.alpha)[:, :, None] * z[:, None]
            jacobian = dy_df[:, :, None] * df_dz * dz_dx[:, None]
        return mean, std, jacobian


def restricted_likelihood(x: Array, y: Array, kernel: Kernel, theta: Array) -> tuple[float, Array, Array]:
    """Minus the log likelihood, with mean and variance eliminated; its gradient; and an estimate of its Hessian.

    With P the inverse of K on contrasts and s = fᵀ P f, the first is ((n - 1) log s + log|K| + log 1ᵀK⁻¹1) / 2,
    plus the log Jacobian of the bend of y. The last is the average information, which needs only the vectors
    dK P f, and so adds little to the cost of the gradient.
    """
    (n, d), noise, a = x.shape, np.exp(theta[-2]), _nonzero(theta)
    (z, dz_dx), (f, df_dy) = embed(x, theta), bend(y, a[-1])
    K, slopes = kernel(cdist(z, z, "sqeuclidean"))
    L, _ = cholesky(K, noise)
    ones = solve(L, np.ones((n, 1)))
    size = np.linalg.norm(ones)

    def contrast(B: Array) -> Array:  # C B, where P = Cᵀ C
        white = solve(L, B)
        return white - ones * (ones.T @ white / size**2)

    residuals = contrast(f)
    s = np.vdot(residuals, residuals) + TINY
    loss = (n - 1) * (np.log(s) / 2 - np.log(df_dy).mean()) + np.log(L.diagonal()).sum() + np.log(size)

    # A length or a bend moves a column of z by dz, and so K[i, j] by -slopes[i, j] (z[i] - z[j]) (dz[i] - dz[j]).
    # Multiplying that out turns every sum over pairs into a matrix product.
    dz_da, df_da = -x * dz_dx / np.expm1(-a[d:-2]) - z / a[d:-2], -y * df_dy / np.expm1(-a[-1]) - f / a[-1]
    z, dz = np.hstack([z, z]), np.hstack([-z, dz_da])
    alpha, u = solve(L, residuals, transposed=True).T[:, :, None], solve(L, ones / size, transposed=True)
    dK_alpha = z * (slopes @ (dz * alpha) - dz * (slopes @ alpha)) + dz * (slopes @ (z * alpha))
    dK_alpha -= slopes @ (z * dz * alpha)
    P = blas.dsyr(-1.0, u[:, 0], lower=True, a=lapack.dpotri(L, lower=True)[0], overwrite_a=True)  # its lower half
    W = P.T * slopes
    traces = (dz * (W @ z + W.T @ z)).sum(axis=0) - (W.sum(axis=0) + W.sum(axis=1)) @ (z * dz)
    d_log_jacobian = (f + a[-1] * df_da).mean() + 1 / a[-1] + 1 / np.expm1(-a[-1])

    # Per hyperparameter, a vector whose product with the residuals is -ds.
    changes = np.concatenate([dK_alpha, noise * alpha, -2 * df_da.T[:, :, None]], axis=2)
    changes, direction = np.vstack([contrast(c) for c in changes]) / np.sqrt(s), residuals.T.ravel() / np.sqrt(s)
    along = direction @ changes
    gradient = np.append(traces, [noise * P.trace() / 2, (n - 1) * d_log_jacobian]) - (n - 1) / 2 * along
    changes -= direction[:, None] * along
    return loss, gradient, (n - 1) / 2 * (changes.T @ changes)


class Estimate(NamedTuple):
    kernel: Kernel
    theta: Array
    bent: bool  # whether the bends may move
    loss: float = np.inf


def add_prior(x: Array, y: Array, kernel: Kernel, bent: bool) -> Callable[[Array], tuple[float, Array, Array]]:
    """restricted_likelihood with a weak prior, as a function of the hyperparameters that may move.

    The prior is Student's t, whose heavy tails let an input that does nothing drop out. It expects lengths near
    the size of the data and slight bends, and leans towards no noise.
    """
    n, d = x.shape
    counts = [d, d, 1, 1]  # log lengths, bends of x, log noise, bend of y
    centre, width = np.repeat([log_diagonal(x) + 0.5, 0, 0, 0], counts), np.repeat([1.7, 0.7, np.inf, 1.5], counts)
    # An output with a tenth of its runs at one extreme is clipped, and a bend would put its pole on that plateau.
    clipped = max(np.sum(y == 0), np.sum(y == 1)) > 1 + n / 10
    free = np.repeat([True, bent, True, bent and y.shape[1] == 1 and not clipped], counts) & y.any()

    def objective(theta: Array) -> tuple[float, Array, Array]:
        loss, gradient, hessian = restricted_likelihood(x, y, kernel, theta)
        tails, noise = 1 + ((theta - centre) / width) ** 2 / 4, np.exp(theta[-2])
        precision = 1 / (width**2 * tails)
        loss += 2 * np.log(tails).sum() + 0.1 * np.log(noise + EPS * n)  # the lean ends where rounding takes over
        gradient += precision * (theta - centre)
        gradient[-2] += 0.1 * noise / (noise + EPS * n)
        # A hyperparameter that may not move has no gradient; 0.01 keeps the Hessian invertible.
        return loss, gradient * free, hessian * free * free[:, None] + np.diag(precision + 0.01)

    return objective


def log_diagonal(x: Array) -> float:
    """The log of the diagonal of the runs' bounding box, the natural size of a length."""
    return np.log(max(np.sum(np.ptp(x, axis=0) ** 2), 1)) / 2


def optimise(x: Array, y: Array, estimate: Estimate) -> Estimate:
    """The most probable hyperparameters near the given ones, by about ten Levenberg-Marquardt steps."""
    n, d = x.shape
    stride = np.repeat([1, 4.5, 1], [2 * d, 1, 1])  # the log noise has much further to go than the others
    low, high = np.repeat([[-8, -8, -40, -8], [20, 8, 3, 8]], [d, d, 1, 1], axis=1)  # wide bounds against overflow
    objective, theta = add_prior(x, y, estimate.kernel, estimate.bent), estimate.theta
    loss, gradient, hessian = objective(theta)
    damping, curvature = 1.0, hessian
    for iteration in range(50):
        step = -np.linalg.solve(curvature + np.diag(damping / stride**2), gradient)
        step /= max(1, np.abs(step / stride).max() / 1.5)  # a stride and a half at most
        step = np.clip(theta + step, low, high) - theta
        promised = -gradient @ step - step @ curvature @ step / 2
        if iteration > 0 and promised < 0.004 * n:  # worth about 0.4% of the error
            break
        trial = objective(theta + step)
        achieved, change = loss - trial[0], trial[1] - gradient
        if achieved > 0:
            theta, (loss, gradient, hessian) = theta + step, trial
        if achieved > 0.7 * promised:
            damping /= 4
        elif achieved < 0.25 * promised:
            damping = 4 * damping + 0.3
        curvature, push = hessian, hessian @ step
        if change @ step > 1e-6:  # one BFGS update puts in the curvature just seen
            curvature = hessian + np.outer(change, change) / (change @ step) - np.outer(push, push) / (push @ step)
    return estimate._replace(theta=theta, loss=loss)


def select(x: Array, y: Array, rng: np.random.Generator) -> Estimate:
    """The most probable kernel and hyperparameters. Bends are kept only if the runs clearly call for them."""
    n, d = x.shape

    def start(kernel: Kernel, log_length: float) -> Estimate:
        log_noise = -9  # a standard deviation of 1% of f's
        return Estimate(kernel, np.r_[np.full(d, log_length), np.zeros(d), log_noise, 0], bent=False)

    # Bends must earn this much log likelihood. With few runs to spare, the 2d + 2 hyperparameters can fit anything.
    price = 3 * max(1, (2 * d + 2) / max(n - 2 * d - 3, 1))

    def best(*estimates: Estimate) -> Estimate:
        return min(estimates, key=lambda estimate: estimate.loss + price * estimate.bent)

    some = np.sort(rng.permutation(n)[: max(100, 10 * d, n // 4)])  # enough runs to get close, at little cost
    straight = best(*(optimise(x[some], y[some], start(k, log_diagonal(x) - 1)) for k in (gaussian, matern52)))
    bent = optimise(x[some], y[some], straight._replace(bent=True))
    rival = optimise(x[some], y[some], bent._replace(kernel=matern52 if bent.kernel is gaussian else gaussian))
    if len(some) == n:
        chosen = best(straight, bent, rival)
    else:  # with more runs a kernel may catch up, but not from far behind
        close = [each for each in (bent, rival) if each.loss <= best(bent, rival).loss + 0.1 * len(some)]
        chosen = best(*(optimise(x, y, estimate) for estimate in close))
    if chosen.theta[-2] > np.log(1e-3):  # what looks like noise may be ripples a few runs wide
        chosen = best(chosen, optimise(x, y, start(gaussian, -0.3 - np.log(n) / d)))
    return chosen


def thin(y: Array) -> Array:
    """At most 32 evenly spaced columns of a curve, enough to choose hyperparameters by."""
    varying = y[:, y.any(axis=0)] if y.any() else y
    return varying[:, :: 1 + varying.shape[1] // 32]


def cross_validate(x: Array, y: Array, estimate: Estimate) -> Array:
    """Each column's error in five-fold cross-validation, as a multiple of the error predicted for all columns."""
    n, ratios = len(x), []
    for fold in range(min(5, n)):
        out = np.arange(n) % 5 == fold
        theta = optimise(x[~out], thin(y[~out]), estimate).theta  # or they would remember the runs left out
        process = Process(x[~out], y[~out], estimate.kernel, theta)
        k, _ = process.correlate(embed(x[out], theta)[0])
        errors = process.level + k @ process.alpha - bend(y[out], theta[-1])[0]
        ratios.append(errors / (process.spread(k) * np.linalg.norm(process.sigma) + TINY))
    return np.sqrt(np.mean(np.vstack(ratios) ** 2, axis=0))


def fit_process(x: Array, y: Array, seed: int | None) -> Process:
    """A process for one output or one curve, with error bars as wide as cross-validation finds they must be."""
    order = np.lexsort([*x.T, y.sum(axis=1)])  # so that every fold spans the outputs, whatever order the runs came in
    x, y = x[order], y[order]
    estimate = select(x, thin(y), np.random.default_rng(seed))
    process, ratios = Process(x, y, estimate.kernel, estimate.theta), cross_validate(x, y, estimate)
    size = np.linalg.norm(ratios) + TINY
    widening = np.clip(size, 1, 10)  # capped, since a fold whose y is constant predicts no error at all
    # The few largest errors decide the ratios, so the interval is Student's, with about √n degrees of freedom.
    widening *= stats.t.ppf(0.975, 1 + np.sqrt(len(x))) / 1.96
    process.sigma = widening * np.linalg.norm(process.sigma) * ratios / size
    return process


def principal_axes(curves: Array) -> Array:
    """The few orthonormal directions, (m, q), in which the curves differ most."""
    _, sizes, axes = np.linalg.svd(curves - curves.mean(axis=0), full_matrices=False)
    return axes[: np.clip(np.sum(sizes > 1e-3 * sizes[0]), 1, N_SCORES)].T


def in_units(values: Array, units: Array) -> Array:
    """values / units, and 0 in a constant column, whose unit is 0."""
    return values / np.where(units > 0, units, np.inf)


def column_units(values: Array) -> Array:
    """The range of each column. A curve's columns share the widest range, so that its flat tails stay flat."""
    spans = np.ptp(values, axis=0)
    spans[spans <= 4 * EPS * np.abs(values).max(axis=0)] = 0  # constant but for rounding
    if len(spans) <= MAX_VECTOR:
        return spans
    # Quantities in different units may be laid end to end: the range jumps there, and the columns are unrelated.
    shapes = in_units(values - values.mean(axis=0), spans)
    shapes /= np.linalg.norm(shapes, axis=0) + TINY
    unrelated = np.abs(np.sum(shapes[:, 1:] * shapes[:, :-1], axis=0)) < 0.99
    jumps = np.maximum(spans[1:], spans[:-1]) > 10 * np.minimum(spans[1:], spans[:-1])
    pieces = np.split(spans, 1 + np.flatnonzero(jumps & unrelated))
    return np.concatenate([np.full(len(piece), piece.max()) for piece in pieces])


class Gaps:
    """The error between the levels of an input that takes only a few values, as on a grid.

    Each run there has neighbours at its own level, so neither the likelihood nor cross-validation sees that
    error. A process along this input alone, with a run per level, does.
    """

    def __init__(self, process: Process, x: Array, column: int, levels: Array) -> None:
        self.column, self.levels, self.along = column, levels, None
        if len(levels) < MIN_RUNS:
            self.size = process.predict(x)[0].std(axis=0)
            return
        rows = x[:: 1 + len(x) // 8]
        lines = np.tile(rows, (len(levels), 1))  # through a few of the runs, at every level
        lines[:, column] = np.repeat(levels, len(rows))
        profiles = process.predict(lines)[0].reshape(len(levels), -1)
        if len(levels) > 5:
            self.along = fit_process(levels[:, None], profiles - profiles.min(axis=0), seed=0)
        else:  # too few to choose hyperparameters by: take a length of 1/e of the range, and no bends or noise
            self.along = Process(levels[:, None], profiles, matern52, np.array([-1, 0, -np.inf, 0]))
        self.size = np.sqrt(np.mean(self.along.sigma.reshape(len(rows), -1) ** 2, axis=0))

    def std(self, x: Array) -> Array:
        """The standard deviation, (n, m), to add in quadrature to that of the process."""
        u = x[:, [self.column]]
        distance = np.abs(u - self.levels).min(axis=1, keepdims=True)
        if self.along is not None:
            spread = self.along.spread(self.along.correlate(embed(u, self.along.theta)[0])[0])
        else:  # away from one or two levels, the output may vary as much as it does elsewhere
            spread = np.minimum(4 * distance, 1) if len(self.levels) == 2 else np.ones_like(u)
        return self.size * spread * (distance > 1e-12)  # at a level, nothing is added


def find_gaps(process: Process, x: Array) -> list[Gaps]:
    """Gaps for each input whose few levels are shared, on average, by two or more distinct points."""
    most = min(MAX_LEVELS, max(len(np.unique(x, axis=0)) // 2, 2))
    levels = [np.unique(column) for column in x.round(13).T]  # values that differ by rounding are one level
    return [Gaps(process, x, column, values) for column, values in enumerate(levels) if len(values) <= most]


class Node:
    """The surrogate of one code, in physical units: a process per output, or one for a whole curve."""

    def __init__(self, X: Array, Y: Array, x_spans: Array, seed: int | None) -> None:
        """X is (n, d) and Y is (n, m). x_spans are the units of X; an input that never varied takes its own size."""
        sizes = np.abs(X).max(axis=0)
        self.x_low, self.x_unit = X.min(axis=0), np.where(x_spans > 4 * EPS * sizes, x_spans, sizes + (sizes == 0))
        self.y_low, self.y_unit = Y.min(axis=0), column_units(Y)
        y = in_units(Y - self.y_low, self.y_unit)
        blocks = np.hsplit(y, y.shape[1]) if y.shape[1] <= MAX_VECTOR else [y]
        x = self.scale(X)
        self.processes = [fit_process(x, block, seed) for block in blocks]
        self.gaps = [find_gaps(process, x) for process in self.processes]

    def scale(self, X: Array) -> Array:
        return (np.asfortranarray(X) - self.x_low) / self.x_unit  # long columns are quicker to sweep than short rows

    def predict(self, X: Array, with_std: bool = False, with_jacobian: bool = False) -> tuple[Array, Any, Any]:
        """As Process.predict, for all the outputs."""
        x = self.scale(X)
        means, stds, jacobians = zip(*(p.predict(x, with_std, with_jacobian) for p in self.processes), strict=True)
        for std, gaps in zip(stds, self.gaps, strict=True):
            for gap in gaps if with_std else ():
                np.hypot(std, gap.std(x), out=std)
        return (
            self.y_low + self.y_unit * np.hstack(means),
            self.y_unit * np.hstack(stds) if with_std else None,
            self.y_unit[:, None] * np.hstack(jacobians) / self.x_unit if with_jacobian else None,
        )

    def __repr__(self) -> str:
        kernels = "/".join(sorted({process.kernel.__name__ for process in self.processes}))
        return f"{len(self.processes[0].z)} runs, {kernels} kernel"


def in_chunks(
    work: Callable[[Array], tuple[Array, ...]], X: Array, width: int, shape: tuple[int, ...], draws: int = 1
) -> list[Array]:
    """work(X) as arrays (n, *shape), a few rows at a time. Each row of X becomes `draws` rows of that width."""
    rows = max(2**17 // width, 256) // draws  # a megabyte stays in cache, but BLAS needs some rows to gain speed
    results: list[Array] = []
    for start in range(0, max(len(X), 1), rows):
        parts = work(X[start : start + rows])
        results = results or [np.empty((len(X), *shape)) for _ in parts]
        for result, part in zip(results, parts, strict=True):
            result[start : start + rows] = part.reshape(-1, *shape)
    return results


class GP:
    """Gaussian process regression with nothing to tune: the slides' blind-box baseline.

    The kernel, a length per input, the noise and the width of the error bars all come from the data.
    The seed picks the runs on which the search for them begins.
    """

    def __init__(self, seed: int | None = 0) -> None:
        self.seed = seed

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """X is (n, d) or (n,); y is (n,) or (n, m). Takes time n³ and memory n²."""
        names = list(X.columns) if hasattr(X, "columns") else None
        X, y = _read_numbers(X, "X"), _read_numbers(y, "y")
        X = _read_points(X, X.shape[1] if X.ndim > 1 else 1, None)
        if len(y) != len(X) or y.ndim > 2 or 0 in y.shape[1:]:
            raise ValueError(f"y has shape {y.shape}, not ({len(X)},) or ({len(X)}, m): give a row per row of X")
        _check_size("X", *X.shape)
        if (distinct := len(np.unique(X, axis=0))) < MIN_RUNS:
            raise ValueError(f"X has {distinct} distinct rows: give at least {MIN_RUNS}")
        X, y = _merge(None, (X, y))  # an exact repeat adds nothing
        self.node_ = Node(X, _columns(y), np.ptp(X, axis=0), self.seed)
        self._names, self._shape = names, y.shape[1:]
        return self

    def predict(self, X: ArrayLike) -> Array:
        """The mean, (n,) or (n, m) as y was."""
        return self._evaluate(X, with_std=False)[0]

    def posterior(self, X: ArrayLike) -> Posterior:
        """The mean, and the standard deviation of a new run about it, noise included."""
        return Posterior(*self._evaluate(X, with_std=True))

    def _evaluate(self, X: ArrayLike, with_std: bool) -> list[Array]:
        if not hasattr(self, "node_"):
            raise ValueError("the model is not fitted: call fit first")
        X = _read_points(X, len(self.node_.x_low), self._names)
        width = len(self.node_.processes[0].z) + len(self.node_.y_low)
        return in_chunks(lambda rows: self.node_.predict(rows, with_std)[: 1 + with_std], X, width, self._shape)

    def __repr__(self) -> str:
        return f"GP({self.node_})" if hasattr(self, "node_") else f"GP(seed={self.seed})"


# GP approximation of the code network
#
# `nodes` and `wiring` map each code's name to its Node and to the names that it reads, upstream codes first.
# `values` maps names to arrays (n, m), in which a curve that another code reads is held as its scores.

Wiring = Mapping[str, tuple[str, ...]]


class Code(NamedTuple):
    """A code of the network. `function` takes one array per name in `inputs` and returns (n,) or (n, m).

    It may be None for a code that is run elsewhere. `cost` is that of one run, in any unit.
    """

    name: str
    function: Callable[..., ArrayLike] | None
    inputs: Sequence[str]
    cost: float = 1.0


def features(values: Mapping[str, Array], names: Sequence[str]) -> Array:
    return np.hstack([values[name] for name in names])


def compose(nodes: Mapping[str, Node], wiring: Wiring, values: dict[str, Array]) -> Array:
    """The final output, with each code replaced by its mean."""
    for name, node in nodes.items():
        values[name] = node.predict(features(values, wiring[name]))[0]
    return values[name]


def monte_carlo(nodes: Mapping[str, Node], wiring: Wiring, values: dict[str, Array], draws: Array) -> Posterior:
    """The mean and standard deviation of Y_nest, from M standard normal draws per intermediate column.

    A prediction calls each code at one point only, so a realisation of a process is just a normal variable.
    The last code needs no draws: its variance adds to that of its mean.
    """
    *upstream, last = nodes
    M, n = len(draws), len(next(iter(values.values())))
    values, columns = {name: np.repeat(value, M, axis=0) for name, value in values.items()}, iter(draws.T)
    for name in upstream:
        mean, std, _ = nodes[name].predict(features(values, wiring[name]), with_std=True)
        values[name] = mean + std * np.tile(np.column_stack(list(islice(columns, mean.shape[1]))), (n, 1))
    mean, std, _ = nodes[last].predict(features(values, wiring[last]), with_std=True)
    mean, std = mean.reshape(n, M, mean.shape[1]), std.reshape(n, M, mean.shape[1])
    centre = mean.mean(axis=1)
    return Posterior(centre, np.hypot.reduce(np.hypot(mean - centre[:, None], std), axis=1) / np.sqrt(M))


def linearise(nodes: Mapping[str, Node], wiring: Wiring, values: dict[str, Array]) -> dict[str, Array]:
    """Y_nest^lin. Adds the means to `values`, and returns the effect of each code's errors on the output.

    An effect is (n, outputs, errors): one standard deviation of each independent error, times the output's
    derivative. A backward sweep sums derivatives over all paths, so errors that two branches share can cancel.
    """
    stds, jacobians = {}, {}
    for name, node in nodes.items():
        nested = any(source in nodes for source in wiring[name])
        values[name], stds[name], jacobians[name] = node.predict(features(values, wiring[name]), True, nested)
    last = name
    effects, derivatives = {last: stds[last][:, :, None]}, dict[str, Array]()
    for name in reversed(list(nodes)):
        if name != last:
            effects[name] = derivatives[name] * stds[name][:, None]
        if jacobians[name] is not None:
            through = jacobians[name] if name == last else derivatives[name] @ jacobians[name]
            edges = np.cumsum([values[source].shape[1] for source in wiring[name]])
            for source, part in zip(wiring[name], np.split(through, edges[:-1], axis=2), strict=True):
                derivatives[source] = derivatives.get(source, 0) + part
    return effects


# Space-filling designs and local enrichment


def minimax(design: Array, cloud: Array) -> float:
    """C^mM: the farthest that a point of the cloud lies from the design."""
    return float(KDTree(design).query(cloud)[0].max())


def space_filling(n: int, d: int, rng: np.random.Generator) -> Array:
    """A Latin hypercube in [0, 1]^d with a small minimax criterion.

    Each code sees only some of the inputs, so every input keeps n levels. Points move to the centres of
    their cells, as in k-means, and then back to the levels; the best design on the way is kept.
    """
    cloud = stats.qmc.Sobol(d, seed=rng).random_base2(max(10, int(np.log2(8 * n))))
    levels = (np.arange(n)[:, None] + rng.uniform(0.25, 0.75, (n, d))) / n  # uneven, or symmetric codes would repeat
    design, designs = cloud[:n], []
    for _ in range(12):
        designs.append(np.take_along_axis(levels, design.argsort(axis=0).argsort(axis=0), axis=0))
        cells = KDTree(designs[-1]).query(cloud)[1]
        design = designs[-1].copy()
        np.add.at(design, cells, cloud)
        design /= 1 + np.bincount(cells, minlength=n)[:, None]
    return min(designs, key=lambda design: minimax(design, cloud))


class Candidates:
    """The points at which one code could be run next, and how far each lies from the points already tried."""

    def __init__(self, points: Array, tried: Array) -> None:
        self.points, self.gaps = points, cdist(points, tried).min(axis=1)

    def new(self) -> NDArray[np.bool_]:
        """Which points differ from all those tried by more than rounding."""
        return self.gaps > 1e-9

    def add(self, i: int) -> None:
        self.gaps = np.minimum(self.gaps, np.linalg.norm(self.points - self.points[i], axis=1))


def clustering(candidates: Mapping[str, Candidates]) -> Iterator[dict[str, int]]:
    """For every code, the candidate farthest from its runs, again and again: k-centre clustering."""
    while picks := {name: int(c.gaps.argmax()) for name, c in candidates.items() if c.new().any()}:
        yield picks
        for name, i in picks.items():
            candidates[name].add(i)


# Global enrichment


class VarianceReduction:
    """How much of the integrated variance of Y_nest^lin one more run of a code would remove.

    A run at x takes the share cov(x', x)² / (var(x') var(x)) of an error's variance at x', whatever value it
    returns. So no code is called, and a batch is chosen by conditioning on one run after another.
    """

    def __init__(self, node: Node, x: Array, shares: Array, candidates: Candidates) -> None:
        """x is the cloud, candidates first; shares (n, processes) is what each point adds to the integral."""
        self.candidates, self.terms, c = candidates, [], len(candidates.points)
        for process, share in zip(node.processes, shares.T, strict=True):
            z = embed(x, process.theta)[0]
            k, _ = process.correlate(z)
            v, t = process.explain(k)
            covariance = process.kernel(cdist(z, z[:c], "sqeuclidean"))[0] - v @ v[:c].T + np.outer(t, t[:c])
            self.terms.append((covariance, share / process.spread(k)[:, 0] ** 2, process.nugget))
        self._score()

    def add(self, i: int) -> None:
        """Condition on a run at candidate i."""
        self.candidates.add(i)
        for covariance, _, nugget in self.terms:
            covariance -= np.outer(covariance[:, i], covariance[i] / (abs(covariance[i, i]) + nugget))
        self._score()

    def _score(self) -> None:
        gains = sum(weight @ cov**2 / (np.abs(cov.diagonal()) + nugget) for cov, weight, nugget in self.terms)
        self.gains = gains * self.candidates.new()


def chained_i_optimal(reductions: Mapping[str, VarianceReduction]) -> Iterator[dict[str, int]]:
    """The point at which running every code removes the most variance, again and again."""
    while (gains := np.sum([reduction.gains for reduction in reductions.values()], axis=0)).any():
        i = int(gains.argmax())
        yield {name: i for name, reduction in reductions.items() if reduction.candidates.new()[i]}
        for reduction in reductions.values():
            reduction.add(i)


def best_i_optimal(reductions: Mapping[str, VarianceReduction], costs: Mapping[str, float]) -> Iterator[dict[str, int]]:
    """The code and point that remove the most variance per unit of cost, again and again."""
    while any(reduction.gains.any() for reduction in reductions.values()):
        name = max(reductions, key=lambda name: reductions[name].gains.max() / costs[name])
        i = int(reductions[name].gains.argmax())
        yield {name: i}
        reductions[name].add(i)


def draw_cloud(d: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """Points in [0, 1]^d and their weights in an integral.

    Errors are largest at the edges, where few points fall. So half the points follow the arcsine law, which
    crowds the edges, and importance weights undo the bias.
    """
    u = stats.qmc.Sobol(d, seed=rng).random(2 * N_CANDIDATES)
    edgy = slice(N_CANDIDATES // 2, 3 * N_CANDIDATES // 2)  # half of the candidates, and half of the rest
    u[edgy] = np.sin(np.pi / 2 * u[edgy]) ** 2
    u = 1e-4 + (1 - 2e-4) * u  # stay out of the far tails of unbounded inputs
    return u, 1 / (1 + np.prod(1 / (np.pi * np.sqrt(u * (1 - u))), axis=1))


# The model


class Runs(NamedTuple):
    arguments: Arguments
    values: Array


NO_RUNS = Runs((), np.empty(0))


class NestedGP:
    """A surrogate of a loop-free network of codes, made of a Gaussian process per code.

    `inputs` maps names to frozen continuous scipy.stats distributions or (low, high) pairs. `codes` may come in
    any order; the output is that of the code that no other reads. The fit depends only on the runs and the seed.

    runs_ holds every finished run as {code: (arguments, values)}, cost_ their cost, and failed_ the arguments
    that gave NaN or inf, as {code: arguments}. A pickle leaves the functions out: to run codes after loading
    one, set `model.codes = codes`.
    """

    def __init__(self, inputs: Mapping[str, Any], codes: Sequence[Code], seed: int | None = 0) -> None:
        names, self._laws = _read_inputs(inputs)
        if names is None:
            raise ValueError("inputs must be a dict, since the codes refer to the inputs by name")
        if seed is not None and not (isinstance(seed, int | np.integer) and seed >= 0):
            raise ValueError(f"seed must be None or an integer, zero or more, not {seed!r}")
        self._names, self._wiring, self.seed = names, _read_wiring(names, codes), seed
        self.codes = codes
        self._output = list(self._wiring)[-1]
        self._shapes: dict[str, tuple[int, ...]] = dict.fromkeys(names, ())  # of one run's value, by name
        self._curves: dict[str, tuple[Array, Array]] = {}  # scores = (curve - centre) @ projection
        self._fitted_to: dict[str, list[int]] = {}  # how many runs a node and the curves that it reads had then
        self.nodes_: dict[str, Node] = {}
        self.runs_: dict[str, Runs] = {}
        self.failed_: dict[str, Arguments] = {}

    @property
    def codes(self) -> Sequence[Code]:
        """The codes. New ones may change the functions and costs, but not what each code reads."""
        return self._codes

    @codes.setter
    def codes(self, codes: Sequence[Code]) -> None:
        if _read_wiring(self._names, codes) != self._wiring:
            raise ValueError(f"codes must keep the wiring of the runs, {self._wiring}: build a new model for another")
        self._codes = [Code(*code) for code in codes]

    @property
    def _costs(self) -> dict[str, float]:
        return {code.name: float(code.cost) for code in self.codes}

    @property
    def cost_(self) -> float:
        return float(sum(cost * self._count(name) for name, cost in self._costs.items()))

    def sample(self, n: int) -> Array:
        """A space-filling design, (n, d), in physical units."""
        n = _read_count(n, MAX_RUNS)
        return self._physical(space_filling(n, len(self._names), np.random.default_rng(self.seed)))

    def fit(self, X: ArrayLike, outputs: Mapping[str, ArrayLike] | None = None) -> Self:
        """Run every code at X, or take their recorded `outputs`, and fit to these and all earlier runs.

        A row at which a code gives NaN or inf goes no further. The others are finished and stored before a
        ValueError reports it, and the model can be used as it is.
        """
        X = _read_points(X, len(self._names), self._names)
        if (distinct := len(np.unique(X, axis=0))) < MIN_RUNS and not self.runs_:
            raise ValueError(f"X has {distinct} distinct rows: give at least {MIN_RUNS}")
        _report(self._run_network(X) if outputs is None else self._record(self._split(X, outputs)))
        self._refit()
        return self

    def predict(self, X: ArrayLike) -> Array:
        """The mean of Y_nest^lin, (n,) or (n, m) as the last code returns."""
        return self._evaluate(lambda values: (compose(self.nodes_, self._wiring, values),), X)[0]

    def posterior(self, X: ArrayLike, method: str = "linear") -> Posterior:
        """The output's mean and standard deviation: "linear" is Y_nest^lin, "monte_carlo" samples Y_nest."""

        def linear(values: dict[str, Array]) -> Posterior:
            effects = np.dstack(list(linearise(self.nodes_, self._wiring, values).values()))
            return Posterior(values[self._output], np.hypot.reduce(np.abs(effects), axis=2))

        if method == "linear":
            return Posterior(*self._evaluate(linear, X))
        if method != "monte_carlo":
            raise ValueError(f'method must be "linear" or "monte_carlo", not {method!r}')
        self._refit()
        columns = sum(len(node.processes) for node in self.nodes_.values())
        draws = stats.qmc.MultivariateNormalQMC(np.zeros(columns), seed=self.seed).random(64)
        draws = np.vstack([draws, -draws])  # mirrored, so that linear effects leave the mean alone
        return Posterior(*self._evaluate(lambda v: monte_carlo(self.nodes_, self._wiring, v, draws), X, len(draws)))

    def ask(self, n: int, strategy: str = "best") -> dict[str, Arguments]:
        """The next runs, as {code: arguments}: n in all for "best", n of each code for the other strategies.

        Where a code reads another, its argument is the other's predicted output. Nothing changes until tell.
        """
        n = _read_count(n, N_CANDIDATES)
        cloud, picks = self._plan(strategy, list(self._wiring))
        return self._arguments(cloud, list(islice(picks, n)))

    def tell(self, runs: Mapping[str, tuple[Sequence[ArrayLike], ArrayLike]]) -> Self:
        """Add runs, given as {code: (arguments, values)}, and refit once every code has three.

        Values that are NaN or inf go to failed_ and raise a ValueError, after all other runs are stored.
        """
        if not isinstance(runs, Mapping):
            raise ValueError(f"runs must be a dict, {{code: (arguments, values)}}, not a {type(runs).__name__}")
        _report(self._record(runs))
        if not self._starved():
            self._refit()
        return self

    def enrich(self, budget: float, strategy: str = "best") -> Self:
        """Run the codes where they help most, at a further cost of at most `budget`.

        "best" picks a code and a point at a time, "chained" a point for the whole network, and "clustering" each
        code's widest gap. Picks are run in batches, each ending in a refit once a code's runs grow by a quarter.
        """
        if not isinstance(budget, Real) or not 0 <= float(budget) < np.inf:
            raise ValueError(f"budget must be a finite cost, zero or more, not {budget!r}")
        self._refit()
        limit, whole = self.cost_ + budget * (1 + 1e-12), sum(self._costs.values())
        if budget > sum(cost * (MAX_RUNS - self._count(name)) for name, cost in self._costs.items()):
            raise ValueError(f"budget={budget} buys more than the {MAX_RUNS} runs that each code can hold: lower it")

        def can_run(name: str, planned: Counter[str]) -> bool:
            spent = self.cost_ + sum(self._costs[code] * count for code, count in planned.items())
            price = self._costs[name] if strategy == "best" else whole
            return spent + price <= limit and self._count(name) + planned[name] < MAX_RUNS

        while True:
            batch, planned, before = [], Counter[str](), self.cost_
            cloud, picks = self._plan(strategy, [name for name in self._wiring if can_run(name, planned)])
            for pick in picks:
                if not all(can_run(name, planned) for name in pick):
                    break
                batch.append(pick)
                planned.update(pick.keys())
                if any(count >= self._count(name) / 4 for name, count in planned.items()):
                    break
            if strategy == "chained":
                rows = [next(iter(pick.values())) for pick in batch]
                _report(self._run_network(np.column_stack([cloud[name][rows] for name in self._names])))
            else:
                for name, arguments in self._arguments(cloud, batch).items():
                    _report(self._run(name, arguments))
            if self.cost_ == before:
                return self
            self._refit()
            logger.info("ran %s: cost %g of %g", dict(planned), self.cost_, limit)

    def __repr__(self) -> str:
        runs = ", ".join(f"{name}: {self._count(name)} runs" for name in self._wiring)
        return f"NestedGP({len(self._names)} inputs; {runs}; cost {self.cost_:g})"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_codes": [code._replace(function=None) for code in self.codes]}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(self.__getstate__(), memo), _codes=list(self.codes))
        return twin

    # From runs to predictions

    def _refit(self) -> None:
        """Bring up to date each node whose runs have changed, or the scores of a curve that it reads."""
        if starved := self._starved():
            retry = ", or empty failed_ to try its points again" if self.failed_ else ""
            raise ValueError(
                f"the model is not fitted: each code needs runs at {MIN_RUNS} different arguments, but these have "
                f"fewer: {starved}. Call fit or tell with points at which their arguments differ{retry}"
            )
        for name, sources in self._wiring.items():
            counts = [self._count(code) for code in (name, *sources) if code == name or code in self._curves]
            if self._fitted_to.get(name) == counts:
                continue
            arguments, values = self.runs_[name]
            if name != self._output and _columns(values).shape[1] > MAX_VECTOR:
                units = column_units(values)
                axes = principal_axes(in_units(values, units))
                self._curves[name] = values.mean(axis=0), in_units(axes, units[:, None])
            spans = []
            for source, argument in zip(sources, arguments, strict=True):
                span = np.ptp(self._reduce(source, argument), axis=0)  # a curve's minor scores should stay minor
                spans.append(np.full_like(span, span.max()) if source in self._curves else span)
            X = self._features(name, arguments)
            _check_size(f"code {name!r}", *X.shape)
            self.nodes_[name] = Node(X, self._reduce(name, values), np.concatenate(spans), self.seed)
            self._fitted_to[name] = counts

    def _reduce(self, name: str, value: Array) -> Array:
        """A value as the nodes see it: (n, m), with scores in place of a curve that another code reads."""
        if name not in self._curves:
            return _columns(value)
        centre, projection = self._curves[name]
        return (value - centre) @ projection

    def _features(self, name: str, arguments: Arguments) -> Array:
        return np.hstack([self._reduce(*pair) for pair in zip(self._wiring[name], arguments, strict=True)])

    def _by_name(self, X: Array) -> dict[str, Array]:
        return {name: X[:, [j]] for j, name in enumerate(self._names)}

    def _evaluate(self, work: Callable[..., tuple[Array, ...]], X: ArrayLike, draws: int = 1) -> list[Array]:
        self._refit()
        X, shape = _read_points(X, len(self._names), self._names), self._shapes[self._output]
        width = max(map(self._count, self._wiring)) + 4 * sum(shape)  # the kernel, and a few copies of the output
        return in_chunks(lambda rows: work(self._by_name(rows)), X, width, shape, draws)

    # Choosing runs

    def _physical(self, u: Array) -> Array:
        return np.column_stack([law.ppf(column) for law, column in zip(self._laws, u.T, strict=True)])

    def _plan(self, strategy: str, names: list[str]) -> tuple[dict[str, Array], Iterator[dict[str, int]]]:
        """The value of every name over a fresh cloud, and the rows at which to run the named codes, best first."""
        if strategy not in ("best", "chained", "clustering"):
            raise ValueError(f'strategy must be "best", "chained" or "clustering", not {strategy!r}')
        self._refit()
        entropy = None if self.seed is None else [self.seed, sum(map(self._count, self._wiring))]
        u, weights = draw_cloud(len(self._names), np.random.default_rng(entropy))
        values = self._by_name(self._physical(u))
        effects = linearise(self.nodes_, self._wiring, values)
        cloud = {name: self._expand(name, values, strategy) for name in values}

        def locate(name: str, arguments: Arguments) -> Array:
            return self.nodes_[name].scale(self._features(name, arguments))

        x = {name: locate(name, tuple(cloud[source] for source in sources)) for name, sources in self._wiring.items()}
        ran = {name: locate(name, runs.arguments) for name, runs in self.runs_.items()}
        viable = np.ones(len(u), dtype=bool)  # a point nearer to a failure than to a finished run is given up
        for name, arguments in self.failed_.items():
            viable &= cdist(x[name], locate(name, arguments)).min(axis=1) >= cdist(x[name], ran[name]).min(axis=1)
        cloud = {name: value[viable] for name, value in cloud.items()}
        count = viable[:N_CANDIDATES].sum()  # the candidates are the first rows of the cloud
        candidates = {name: Candidates(x[name][viable][:count], ran[name]) for name in names if count}
        if strategy == "clustering":
            return cloud, clustering(candidates)

        # Each process's share of the variance at each point. A final vector has a process per output.
        units, reductions = self.nodes_[self._output].y_unit, {}
        for name in candidates:
            shares, node = in_units(effects[name], units[:, None]) ** 2, self.nodes_[name]
            shares = shares[:, :, 0] if name == self._output and len(node.processes) > 1 else shares.sum(axis=1)
            shares = (shares + TINY) * weights[:, None]  # with nothing to learn, still spread the runs out
            reductions[name] = VarianceReduction(node, x[name][viable], shares[viable], candidates[name])
        return cloud, best_i_optimal(reductions, self._costs) if strategy == "best" else chained_i_optimal(reductions)

    def _expand(self, name: str, values: dict[str, Array], strategy: str) -> Array:
        """A predicted value in the form that codes take: for a curve, all its samples in place of its scores."""
        if name not in self._curves:
            return values[name].reshape(-1, *self._shapes[name])
        arguments, recorded = self.runs_[name]
        node = Node(self._features(name, arguments), recorded, self.nodes_[name].x_unit, self.seed)
        curves, std, _ = node.predict(features(values, self._wiring[name]), with_std=True)
        if strategy != "chained":  # a smeared shock would teach the next code's GP nonsense, so pass on a real one
            blurred = np.mean(in_units(std, node.y_unit), axis=1) > 0.02  # unsure of it by 2% of its range
            curves[blurred] = recorded[cdist(values[name][blurred], self._reduce(name, recorded)).argmin(axis=1)]
        return curves

    def _arguments(self, cloud: dict[str, Array], picks: list[dict[str, int]]) -> dict[str, Arguments]:
        rows = {name: [pick[name] for pick in picks if name in pick] for name in self._wiring}
        return {name: tuple(cloud[source][rows[name]] for source in self._wiring[name]) for name in rows if rows[name]}

    # Running codes and keeping their runs

    def _count(self, name: str) -> int:
        return len(self.runs_.get(name, NO_RUNS).values)

    def _starved(self) -> dict[str, int]:
        return {name: self._count(name) for name in self._wiring if self._count(name) < MIN_RUNS}

    def _functions(self) -> dict[str, Callable[..., ArrayLike]]:
        functions = {code.name: code.function for code in self.codes if code.function is not None}
        if absent := [name for name in self._wiring if name not in functions]:
            raise ValueError(f"the codes {absent} have no function: set model.codes, or use outputs, ask and tell")
        return functions

    def _run_network(self, X: Array) -> list[str]:
        """Run each code on the true outputs of those before it. Rows at which one has failed go no further."""
        values, failures = dict(zip(self._names, X.T, strict=True)), []
        for name, sources in self._wiring.items():
            arguments = tuple(values[source] for source in sources)
            failures += self._run(name, arguments)
            known, outputs = self.runs_.get(name, NO_RUNS)
            index = {key: i for i, key in enumerate(_row_keys(known))}
            rows = np.array([index.get(key, -1) for key in _row_keys(arguments)], dtype=int)
            values = {source: value[rows >= 0] for source, value in values.items()} | {name: outputs[rows[rows >= 0]]}
        return failures

    def _run(self, name: str, arguments: Arguments) -> list[str]:
        """Call a code at the rows that it has not seen, and record the runs."""
        seen = {*_row_keys(self.failed_.get(name, ())), *_row_keys(self.runs_.get(name, NO_RUNS).arguments)}
        new = list({key: i for i, key in enumerate(_row_keys(arguments)) if key not in seen}.values())
        if not new:
            return []
        _check_size(f"code {name!r}", self._count(name) + len(new), 1)
        call, function = tuple(argument[new] for argument in arguments), self._functions()[name]
        try:
            output = function(*(argument.copy() for argument in call))
        except Exception as error:
            raise RuntimeError(f"code {name!r} raised {error!r} at {self._describe(name, call)}") from error
        except BaseException as interrupt:
            interrupt.add_note(f"code {name!r} was interrupted at {self._describe(name, call)}")
            raise
        return self._record({name: (call, output)})

    def _split(self, X: Array, outputs: Mapping[str, ArrayLike]) -> dict[str, Runs]:
        """Recorded runs of the whole network as runs of each code, at the rows where its arguments are finite."""
        if missing := [name for name in self._wiring if name not in outputs]:
            raise ValueError(f"outputs lacks the codes {missing}: give a dict with an array for every code")
        values, runs = dict(zip(self._names, X.T, strict=True)), {}
        for name, sources in self._wiring.items():
            values[name] = _read_output(name, outputs[name], len(X))
            ran = np.isfinite(np.column_stack([values[source] for source in sources])).all(axis=1)
            runs[name] = Runs(tuple(values[source][ran] for source in sources), values[name][ran])
        return runs

    def _record(self, runs: Mapping[str, Any]) -> list[str]:
        """Check all the runs, then store those that are new. Returns a line for each code that gave NaN or inf."""
        shapes, finished, failed, failures = dict(self._shapes), dict(self.runs_), dict(self.failed_), []
        for name, pair in runs.items():
            if name not in self._wiring:
                raise ValueError(f"{name!r} is not a code: the codes are {list(self._wiring)}")
            arguments, values = _read_runs(name, self._wiring[name], pair, shapes)
            good = np.isfinite(_columns(values)).all(axis=1)
            if good.any():
                old = (*finished[name].arguments, finished[name].values) if name in finished else None
                *merged, outputs = _merge(old, tuple(array[good] for array in (*arguments, values)))
                _check_size(f"code {name!r}", len(outputs), 1)
                finished[name] = Runs(tuple(merged), outputs)
            if not good.all():
                bad = tuple(argument[~good] for argument in arguments)
                failed[name] = _merge(failed.get(name), bad)
                failures.append(f"code {name!r} gave NaN or inf in {len(bad[0])} runs: {self._describe(name, bad)}")
            if name in failed:  # a point that has since given a value is no longer a failure
                done, points = set(_row_keys(finished.get(name, NO_RUNS).arguments)), failed.pop(name)
                if rows := [i for i, key in enumerate(_row_keys(points)) if key not in done]:
                    failed[name] = tuple(argument[rows] for argument in points)
        self._shapes, self.runs_, self.failed_ = shapes, finished, failed
        return failures

    def _describe(self, name: str, arguments: Arguments) -> str:
        texts = (np.array2string(argument, threshold=50, floatmode="unique") for argument in arguments)
        return ", ".join(f"{source}={text}" for source, text in zip(self._wiring[name], texts, strict=True))


def _report(failures: list[str]) -> None:
    if failures:
        raise ValueError(f"{'; '.join(failures)}. The other runs are kept; carry on, and these will be avoided")


def _columns(array: Array) -> Array:
    return array[:, None] if array.ndim == 1 else array


def _row_keys(arrays: Arguments) -> list[bytes]:
    return [row.tobytes() for row in np.column_stack(arrays) + 0.0] if arrays else []  # adding 0 turns -0 into 0


def _merge(old: Arguments | None, new: Arguments) -> Arguments:
    """The old rows and then the new, each only once."""
    arrays = tuple(map(np.concatenate, zip(old, new, strict=True))) if old else new
    rows = list({key: i for i, key in enumerate(_row_keys(arrays))}.values())
    return tuple(array[rows] for array in arrays)


# Reading the user's arguments


def _read_wiring(names: list[str], codes: Sequence[Code]) -> dict[str, tuple[str, ...]]:
    """The names that each code reads, upstream codes first and the output last."""
    if not isinstance(codes, Collection) or not all(isinstance(c, tuple | list) and len(c) in (3, 4) for c in codes):
        raise ValueError(f"codes must be a list of Code(name, function, inputs, cost), not {codes!r}")
    codes = [Code(*code) for code in codes]
    for name, function, sources, cost in codes:
        if not (function is None or callable(function)):
            raise ValueError(f"code {name!r} has the function {function!r}: give a callable or None")
        if not isinstance(sources, Collection) or isinstance(sources, set | frozenset):
            raise ValueError(f"code {name!r} reads {sources!r}: give a tuple of names, in the order of its arguments")
        if not isinstance(cost, Real) or not 0 < float(cost) < np.inf:
            raise ValueError(f"code {name!r} has cost {cost!r}: give a positive, finite number")
    known = Counter([*names, *(code.name for code in codes)])
    if duplicates := [name for name, count in known.items() if count > 1]:
        raise ValueError(f"duplicate names {duplicates}: give each input and code its own")
    wiring = {code.name: (code.inputs,) if isinstance(code.inputs, str) else tuple(code.inputs) for code in codes}
    for name, sources in wiring.items():
        if unknown := [source for source in sources if source not in known]:
            raise ValueError(f"code {name!r} reads unknown names {unknown}: choose among {list(known)}")
        _check_size(f"code {name!r}", 0, len(sources))
    try:
        order = list(graphlib.TopologicalSorter(dict(sorted(wiring.items()))).static_order())
    except graphlib.CycleError as error:
        raise ValueError(f"the codes form a loop, {' -> '.join(error.args[1])}: wrap it in one code") from None
    if len(ends := [name for name in wiring if all(name not in sources for sources in wiring.values())]) != 1:
        raise ValueError(f"exactly one code, the output, must be read by no other, but these are: {ends}")
    return {name: wiring[name] for name in order if name in wiring}


def _read_runs(name: str, sources: tuple[str, ...], pair: Any, shapes: dict[str, tuple[int, ...]]) -> Runs:
    """One code's (arguments, values) as arrays that agree with `shapes`, to which new shapes are added."""
    if not (isinstance(pair, Sequence) and len(pair) == 2 and isinstance(pair[0], Sequence)) or len(pair[0]) != len(
        sources
    ):
        raise ValueError(f"runs of code {name!r} must be (arguments, values), with a tuple of arrays for {sources}")
    arguments = tuple(
        _read_numbers(a, f"argument {s!r} of code {name!r}") for s, a in zip(sources, pair[0], strict=True)
    )
    n = len(arguments[0])
    values = _read_output(name, pair[1], n)
    for source, array in zip((*sources, name), (*arguments, values), strict=True):
        if len(array) == n and array.ndim < 3 and not np.isfinite(array).any() and 0 not in array.shape[1:]:
            continue  # no runs, or only failures, tell nothing of the shape
        expected = (n, *shapes.setdefault(source, array.shape[1:2]))
        if array.shape != expected or 0 in expected[1:]:
            raise ValueError(f"in {n} runs of code {name!r}, {source!r} has shape {array.shape}, not {expected}")
    return Runs(arguments, values)


def _read_output(name: str, output: Any, n: int) -> Array:
    """What a code gave in n runs, as floats. Unlike arguments, it may hold NaN or inf."""
    try:
        if np.iscomplexobj(output):
            raise TypeError("it is complex")
        values: Array = np.atleast_1d(np.ma.asarray(output, dtype=float).filled(np.nan))
    except (TypeError, ValueError) as error:
        raise ValueError(f"code {name!r} must give a rectangular array of real numbers: {error}") from None
    if len(values) != n or values.ndim > 2:
        raise ValueError(f"code {name!r} gave shape {values.shape}, not ({n},) or ({n}, m): give a row per run")
    return values


def _read_count(n: int, most: int) -> int:
    if not isinstance(n, int | np.integer) or not 1 <= n <= most:
        raise ValueError(f"n must be an integer from 1 to {most}, not {n!r}")
    return int(n)


def _check_size(label: str, n: int, d: int) -> None:
    if n > MAX_RUNS:
        raise ValueError(f"{label} has {n} runs, but an exact GP holds at most {MAX_RUNS}: use a subset")
    if not 1 <= d <= MAX_FEATURES:
        raise ValueError(f"{label} has {d} inputs, but a GP takes from 1 to {MAX_FEATURES}: reduce them first")


def _read_inputs(inputs: Inputs) -> tuple[list[str] | None, list[Any]]:
    """The inputs' names (None for a list) and their frozen distributions."""
    names = list(inputs) if isinstance(inputs, Mapping) else None
    if not np.iterable(inputs) or len(inputs) == 0:
        raise ValueError(f"inputs must be a list or a dict with one entry per input, not {inputs!r}")
    laws = []
    for name, law in inputs.items() if isinstance(inputs, Mapping) else enumerate(inputs):
        if np.shape(law) == (2,):
            low, high = _read_numbers(law, f"inputs[{name!r}]")
            if low >= high:
                raise ValueError(f"inputs[{name!r}] is a reversed or empty range, {law}: give (low, high)")
            law = stats.uniform(low, high - low)
        median = law.median() if isinstance(getattr(law, "dist", None), stats.rv_continuous) else np.nan
        if np.ndim(median) or not np.isfinite(median):
            raise ValueError(
                f"inputs[{name!r}] must be a (low, high) pair or a frozen continuous distribution "
                "with valid scalar parameters, such as scipy.stats.norm(0, 1)"
            )
        laws.append(law)
    return names, laws


def _read_numbers(values: ArrayLike, label: str) -> Array:
    """An array of finite floats, or an error that names the rows at fault."""
    try:
        array = np.atleast_1d(np.asarray(values))
        if array.dtype.kind == "c":
            raise TypeError("it is complex")
        array = array.astype(float, copy=False)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{label} must be a rectangular array of real numbers: {error}") from None
    if (bad := ~np.isfinite(array) | np.ma.getmask(values)).any():
        rows = np.unique(np.nonzero(bad)[0])
        raise ValueError(f"{label} has NaN or inf in {len(rows)} rows, {rows[:10].tolist()}: mend or remove them")
    return array


def _read_points(X: Any, d: int, names: list[str] | None) -> Array:
    """X as an (n, d) array, with a DataFrame's columns taken by name."""
    if names and hasattr(X, "columns"):
        if missing := [name for name in names if name not in X.columns]:
            raise ValueError(f"X lacks the columns {missing}: it has {list(X.columns)}")
        X = X[names]
    X = _read_numbers(X, "X")
    if X.ndim == 1 and d == 1:
        return X[:, None]
    if X.ndim != 2 or X.shape[1] != d:
        hint = "is it transposed?" if X.ndim == 2 and len(X) == d else "give one row per point"
        raise ValueError(f"X has shape {X.shape}, not (n, {d}): {hint}")
    return X
