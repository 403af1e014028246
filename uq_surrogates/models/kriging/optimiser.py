"""The most probable hyperparameters near given ones: a weak prior, and Newton-like steps on the posterior."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from uq_surrogates.core.tables import Array, Mask
from uq_surrogates.models.kriging.kernels import Ridge, Tree
from uq_surrogates.models.kriging.likelihood import Loss, restricted_likelihood
from uq_surrogates.models.kriging.process import EPS, Parameters, Sample, product


class Prior(NamedTuple):
    """Student's t for a hyperparameter. Its heavy tails let an input that does nothing drop out."""

    centre: float
    width: float
    stride: float  # a long step
    limit: float  # the most that it may lie from the centre, against overflow


# The widths were set on test functions, whose errors hang on them only loosely.
LOG_LENGTH = Prior(0.5, 1.7, 1, 16)  # counted from the log diagonal of the runs' box
X_BEND = Prior(0, 0.6, 1, 4.5)  # a stronger one would isolate single runs
LOG_ROUGHNESS = Prior(0, 2, 1.5, 12)
TILT = Prior(0, 1.5, 1, 16)  # of a ridge, towards one input
COUPLING = Prior(0, 3, 2, 30)  # wide, since exact sums and products are common
BALANCE = Prior(0, 2, 2, 30)
LOG_NOISE = Prior(-17, 1e3, 4.5, 23)  # flat, but for the lean
Y_BEND = Prior(0, 1, 1, 20)
FREEDOM = 4  # of Student's t
NOISE_LEAN = 0.03  # loss per unit of log noise: no noise at all is about three times as likely as much of it
PLATEAU = 0.1  # an output with this share of its runs at one extreme is clipped, and a bend would put its pole there
BEND_PRICE = 2  # in complexity, times the number of bends over the runs to spare

NEWTON_STEPS = 50  # at most
MIN_GAIN = 0.002  # in loss per degree of freedom of the mean, which is worth about 0.2% of the error
MAX_STRIDES = 2.5  # in one step
LEAST_CURVATURE = 0.01  # keeps the Hessian invertible where nothing is known


class Estimate(NamedTuple):
    model: Parameters
    bent: bool  # whether the bends may move
    loss: float = np.inf  # minus the log of the likelihood times the prior
    complexity: float = 0  # the log of the ratio of prior to posterior volume: Occam's factor, by Laplace's method


def log_diagonal(x: Array) -> float:
    """The log of the diagonal of the runs' bounding box, the natural size of a length."""
    return np.log(max(np.sum(np.ptp(x, axis=0) ** 2), 1)) / 2


def free_hyperparameters(sample: Sample, estimate: Estimate) -> Mask:
    """Those that may move. The bend of y does only for a single output, with no plateau and no averaged runs."""
    n, d = sample.x.shape
    clipped = max(np.sum(sample.y == 0), np.sum(sample.y == 1)) > 1 + PLATEAU * n
    free = np.ones(len(estimate.model.theta), bool)
    free[d : 2 * d] = estimate.bent
    free[-1] = estimate.bent and sample.y.shape[1] == 1 and not clipped and not sample.scatter.any()
    return free


class Objective:
    """The restricted likelihood times the prior, as a function of the hyperparameters that may move."""

    def __init__(self, sample: Sample, estimate: Estimate) -> None:
        self.sample = sample
        self.model = estimate.model
        self.free = free_hyperparameters(sample, estimate)
        d = self.model.d
        self.n_tilts = d * isinstance(self.model.kernel, Ridge)
        settings = [LOG_ROUGHNESS] + [TILT] * self.n_tilts
        if isinstance(self.model.kernel, Tree):
            settings = [LOG_ROUGHNESS] * d + [COUPLING] * (d - 1) + [BALANCE] * (d - 1)
        priors = np.array([*[LOG_LENGTH] * d, *[X_BEND] * d, *settings, LOG_NOISE, Y_BEND])
        self.centre, self.width, self.stride, self.limit = priors.T
        self.centre[:d] += log_diagonal(sample.x)

    def __call__(self, theta: Array) -> Loss:
        value, gradient, hessian, smoothing = restricted_likelihood(self.model._replace(theta=theta), self.sample)
        tails = 1 + ((theta - self.centre) / self.width) ** 2 / FREEDOM
        precision = 1 / (self.width**2 * tails)
        value += FREEDOM / 2 * np.log(tails).sum()
        gradient += precision * (theta - self.centre)

        noise = np.exp(theta[-2])
        nugget = noise + EPS * len(self.sample.x)  # the lean ends where rounding takes over
        value += NOISE_LEAN * np.log(nugget)
        gradient[-2] += NOISE_LEAN * noise / nugget
        hessian *= self.free * self.free[:, None]
        return Loss(value, gradient * self.free, hessian + np.diag(precision + LEAST_CURVATURE), smoothing)

    def bounded(self, theta: Array) -> Array:
        return np.clip(theta, self.centre - self.limit, self.centre + self.limit)

    def complexity(self, hessian: Array) -> float:
        """See Estimate. The noise is left out, as every model has it."""
        widths = self.width * self.free
        widths[-2] = 0
        sharpness = lapack.dsyevd(hessian * widths * widths[:, None], compute_v=False)[0]
        n, d = self.sample.x.shape
        # The curvature at one optimum does not show that it is the best of several, that a ridge can be turned to pass
        # between the runs, or that bends can fit a handful of runs in many ways.
        unseen = 1 + self.n_tilts + BEND_PRICE * self.free[d] * (2 * d + 2) / max(n - 2 * d - 3, 1)
        return np.log(np.maximum(sharpness, 1)).sum() / 2 + unseen


def with_secant(hessian: Array, step: Array, change: Array) -> Array:
    """One BFGS update, which puts in the change of the gradient that a step has just shown."""
    push = product(hessian, step[:, None])[:, 0]
    if change @ step <= np.sqrt(EPS):
        return hessian
    return hessian + np.outer(change, change) / (change @ step) - np.outer(push, push) / (push @ step)


def damped_step(objective: Objective, theta: Array, gradient: Array, curvature: Array, damping: float) -> Array:
    """Newton's step, damped further if it would exceed a stride. What presses against a bound stays there."""
    moving = objective.bounded(theta - np.sign(gradient)) != theta
    curvature = curvature * moving * moving[:, None]
    while True:
        step = -lapack.dgesv(curvature + np.diag(damping / objective.stride**2), gradient * moving)[2]
        if not np.any(np.abs(step) > MAX_STRIDES * objective.stride):
            return objective.bounded(theta + step) - theta
        damping = 2 * damping + LEAST_CURVATURE


def optimise(sample: Sample, estimate: Estimate) -> Estimate:
    """Levenberg-Marquardt steps on the average information.

    The loss of a smooth code has narrow curved valleys, and rounding noise. SciPy's optimisers stop early there, or
    take nearly twice as many evaluations.
    """
    objective = Objective(sample, estimate)
    theta = estimate.model.theta.copy()
    theta[-1] *= objective.free[-1]  # a bend of y found on fewer runs may no longer be allowed
    loss = objective(theta)
    curvature = loss.hessian
    damping = 1.0
    gain = np.inf
    for _ in range(NEWTON_STEPS):
        step = damped_step(objective, theta, loss.gradient, curvature, damping)
        promised = -loss.gradient @ step - np.einsum("i,ij,j", step, curvature, step) / 2
        freedom = len(sample.x) - loss.smoothing
        if max(promised, gain / 2) < MIN_GAIN * freedom:  # a step that gained much is followed up
            break
        trial = objective(theta + step)
        gain = loss.value - trial.value
        change = trial.gradient - loss.gradient
        if gain > 0:
            theta = theta + step
            loss = trial
        if gain > 3 / 4 * promised:  # Fletcher's rule
            damping /= 4
        elif gain < promised / 4:
            damping = max(4 * damping, 1 / 4)
        curvature = with_secant(loss.hessian, step, change)
    return Estimate(estimate.model._replace(theta=theta), estimate.bent, loss.value, objective.complexity(loss.hessian))
