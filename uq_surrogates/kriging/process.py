"""One process."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import stats
from scipy.linalg import blas, lapack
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


def _columns(array: Array) -> Array:
    return array[:, None] if array.ndim == 1 else array


def _row_keys(arrays: Arguments) -> list[bytes]:
    return [row.tobytes() for row in np.column_stack(arrays) + 0.0] if arrays else []  # adding 0 turns -0 into 0


def _merge(old: Arguments | None, new: Arguments) -> Arguments:
    """The old rows and then the new, each only once."""
    arrays = tuple(map(np.concatenate, zip(old, new, strict=True))) if old else new
    rows = list({key: i for i, key in enumerate(_row_keys(arrays))}.values())
    return tuple(array[rows] for array in arrays)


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
