"""How unlikely each term of a polynomial is, before its coefficient has been seen.

The term of degrees k has the ridge penalty λ, the noise over its coefficient's prior variance:

    log λ = a + b log(Σ k_i) + c (inputs in k - 1) + Σ_i r_i k_i + Σ_{i ≤ j, both in k} w_ij

The weights (a, b, c, r, w) are the *decay*, held in one vector. r_i is large where the output is smooth in input i,
w_ii where it does not depend on it, and w_ij where inputs i and j do not interact. Only a may be negative, so no term
is likelier than its factors.
"""

import math
from collections.abc import Callable

import numpy as np
from scipy import optimize
from scipy.linalg import blas

from meacd import Array, Indices

SHARED = 3  # the weights a, b and c come first
START = (-4, 0, 2)  # for them: a rather smooth fit, from which the likelihood does not fall into interpolating noise
START_RATE = 1.5
LEAST_LEVEL = -60  # of a: far below rounding
LEAST_RATE = 0.5  # slower, and the polynomial would swing between the runs
MAX_LOG_PENALTY = 60  # far beyond what silences a term, and far from overflow
# The prior precisions of a, b and c about 0, and of the r_i, w_ii and w_ij about the mean of their own kind
SHARED_PRECISION = (1e-3, 0.1, 0.1)
KIND_PRECISION = (0.3, 0.05, 0.3)
STOP = {"gtol": 1, "ftol": 2e-5}  # a change of 1 in a deviance is within its own scatter


def traits(k: Indices) -> Array:
    """What the decay weighs in each of the terms k (M, d): log λ = traits(k) @ decay."""
    used = k > 0
    i, j = np.triu_indices(k.shape[1])
    total = np.log(np.maximum(k.sum(1), 1))
    coupling = np.maximum(used.sum(1) - 1, 0)
    return np.column_stack([np.ones(len(k)), total, coupling, k, used[:, i] & used[:, j]])


def penalties(k: Indices, decay: Array) -> Array:
    """The λ of each term."""
    return np.exp(np.minimum((traits(k) * decay).sum(1), MAX_LOG_PENALTY))


def plain_decay(rates: Array, shared: tuple[int, int, int] = (0, 0, 0)) -> Array:
    """The decay with these r_i and (a, b, c), and no w."""
    return np.r_[shared, rates, np.zeros(math.comb(len(rates) + 1, 2))]


def first_decay(d: int) -> Array:
    return plain_decay(np.full(d, START_RATE), START)


def admit(decay: Array, k: Indices, penalty: float) -> Array:
    """The decay with the inputs of the terms k, and their pairs, made likely, so that one has at most this penalty."""
    first_w = SHARED + k.shape[1]
    decay = decay.copy()
    decay[first_w:][traits(k)[:, first_w:].any(0)] = 0
    decay[0] -= max(np.log(penalties(k, decay).min() / penalty), 0)
    return decay


def likeliest_terms(decay: Array, degrees: Indices, M: int) -> Indices:
    """The M least penalised terms within each input's degree, the constant first. They are built input by input."""
    d = len(degrees)
    _, b, c = decay[:SHARED]
    r = decay[SHARED : SHARED + d]
    w = np.zeros((d, d))
    w[np.triu_indices(d)] = decay[SHARED + d :]
    k = np.zeros((1, d), np.intp)
    cost = np.zeros((1, 1))
    for i in range(d):
        n = np.arange(degrees[i] + 1)
        total = k.sum(1, keepdims=True)
        entry = w[i, i] + ((k > 0) * w[:, i]).sum(1, keepdims=True) + c * (total > 0)
        growth = b * np.log(np.maximum(total + n, 1) / np.maximum(total, 1))
        costs = (cost + (n > 0) * entry + n * r[i] + growth).ravel()
        best = np.argsort(costs, kind="stable")[:M]
        cost = costs[best, None]
        k = k[best // len(n)]
        k[:, i] = best % len(n)
    return k


def likeliest_decay(deviance: Callable[[Array], tuple[float, Array]], k: Indices, start: Array) -> Array:
    """The decay that is likeliest for the terms k, under a prior by which weights of one kind are alike.

    `deviance` takes their λ, and gives -2 log of the likelihood and its gradient in log λ. A weight that no term
    shows, such as that of an untried pair, gets the mean of its kind.
    """
    d = k.shape[1]
    i, j = np.triu_indices(d)
    kind = np.r_[np.full(SHARED, -1), np.zeros(d, int), np.where(i == j, 1, 2)]
    T = traits(k)
    free = T.any(0) | (kind < 1)
    T = np.asfortranarray(T[:, free])
    member = kind[:, None] == np.arange(len(KIND_PRECISION))
    members = member[free] * 1.0
    averages = members / np.maximum(members.sum(0), 1)
    precision = np.r_[SHARED_PRECISION, np.take(KIND_PRECISION, kind[free][SHARED:])]

    def objective(decay: Array) -> tuple[float, Array]:
        value, slope = deviance(np.exp(np.minimum(blas.dgemv(1, T, decay), MAX_LOG_PENALTY)))
        offset = decay - members @ (decay @ averages)
        return value + precision @ offset**2, blas.dgemv(1, T, slope, trans=1) + 2 * precision * offset

    # With no upper bounds L-BFGS-B takes a short first step. A long one can land where every term is silent.
    least = np.where(kind[free] == 0, LEAST_RATE, 0)
    least[0] = LEAST_LEVEL
    bounds = optimize.Bounds(least)
    found = optimize.minimize(objective, start[free], jac=True, method="L-BFGS-B", bounds=bounds, options=STOP).x
    decay = member @ (found @ averages)
    decay[free] = found
    return decay
