"""How unlikely each term of a polynomial is, before its coefficient has been seen.

The term of degrees k has the ridge penalty λ, the noise over its coefficient's prior variance:

    log λ = a + b log(Σ k_i) + c (inputs in k - 1) + Σ_i r_i k_i + Σ_{i ≤ j, both in k} w_ij

The weights (a, b, c, r, w) are the *decay*, held in one vector. r_i is large where the output is smooth in input i,
w_ii where it does not depend on it, and w_ij where inputs i and j do not interact. Only a may be negative, so no term
is likelier than its factors.
"""

import functools
import math
from collections.abc import Callable

import numpy as np
from scipy import optimize
from scipy.linalg import blas

from meacd import Array, Indices

SHARED = 3  # the weights a, b and c come first
START = (-4, 0, 2, 1.5)  # a, b, c and r_i of a rather smooth fit, from which the likelihood does not fall into noise
LEAST_RATE = 0.5  # slower, and the polynomial would swing between the runs
MAX_LOG_PENALTY = 60  # far beyond what silences a term, and far from overflow
PRECISION = 0.15  # of the prior of b and c about 0, and of the r_i, w_ii and w_ij about the mean of their own kind
STOP = {"gtol": 1, "ftol": 2e-5}  # a change of 1 in a deviance is within its own scatter

pairs = functools.cache(np.triu_indices)  # the (i, j) of the weights w


def traits(k: Indices) -> Array:
    """What the decay weighs in each of the terms k (M, d): log λ = traits(k) @ decay."""
    used = k > 0
    i, j = pairs(k.shape[1])
    total = np.log(np.maximum(k.sum(1), 1))
    coupling = np.maximum(used.sum(1) - 1, 0)
    return np.column_stack([np.ones(len(k)), total, coupling, k, used[:, i] & used[:, j]])


def penalties(k: Indices, decay: Array) -> Array:
    """The λ of each term."""
    return np.exp(np.minimum((traits(k) * decay).sum(1), MAX_LOG_PENALTY))


def plain_decay(rates: Array) -> Array:
    """The decay with these r_i and no other weights."""
    return np.r_[np.zeros(SHARED), rates, np.zeros(math.comb(len(rates) + 1, 2))]


def first_decay(d: int) -> Array:
    return np.r_[START[:SHARED], plain_decay(np.full(d, START[-1]))[SHARED:]]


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
    w[pairs(d)] = decay[SHARED + d :]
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
    i, j = pairs(d)
    kind = np.r_[np.full(SHARED, -1), np.zeros(d, int), np.where(i == j, 1, 2)]
    T = traits(k)
    free = T.any(0) | (kind < 1)
    T = np.asfortranarray(T[:, free])
    member = kind[:, None] == np.arange(kind.max() + 1)
    members = member[free] * 1.0
    averages = members / np.maximum(members.sum(0), 1)

    def objective(decay: Array) -> tuple[float, Array]:
        value, slope = deviance(np.exp(np.minimum(blas.dgemv(1, T, decay), MAX_LOG_PENALTY)))
        offset = decay - members @ (decay @ averages)
        offset[0] = 0  # any a is as likely
        return value + PRECISION * offset @ offset, blas.dgemv(1, T, slope, trans=1) + 2 * PRECISION * offset

    # With no upper bounds L-BFGS-B takes a short first step. A long one can land where every term is silent.
    least = np.where(kind[free] == 0, LEAST_RATE, 0)
    least[0] = -MAX_LOG_PENALTY
    bounds = optimize.Bounds(least)
    found = optimize.minimize(objective, start[free], jac=True, method="L-BFGS-B", bounds=bounds, options=STOP).x
    decay = member @ (found @ averages)
    decay[free] = found
    return decay
