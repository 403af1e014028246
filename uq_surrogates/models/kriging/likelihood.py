"""The restricted likelihood of a process's hyperparameters, with its first and second derivatives."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import blas

from uq_surrogates.core.tables import Array
from uq_surrogates.models.kriging.bends import SLIGHTEST, bend, by_amount, nonzero
from uq_surrogates.models.kriging.process import FLOOR, Factor, Parameters, Sample, lower_tiles, product


class Loss(NamedTuple):
    value: float
    gradient: Array
    hessian: Array
    smoothing: float  # the degrees of freedom, of n, that the noise takes from the mean


def sweep(model: Parameters, z: Array, moves: Array, P: Array, vectors: Array) -> tuple[Array, Array]:
    """tr(P dG), (p,), and dG `vectors`, (p, n, k), for each derivative dG of the variogram between the points z.

    The derivatives are along `moves` of the points, (kinds, d, n), one input at a time, and then by the kernel's
    settings. P is the lower half of a symmetric matrix. No dG is ever held whole, so many take no more memory than one.
    """
    d, n = z.shape
    p = len(moves) * d + len(model.settings)
    traces = np.zeros(p)
    products = np.zeros((p, n, vectors.shape[1]))
    for rows, columns in lower_tiles(n, d):
        slopes = model.kernel.slopes(z[:, rows], z[:, columns], model.settings)
        by_move = moves[:, :, rows, None] - moves[:, :, None, columns]
        by_move *= slopes.by_point
        by_move = by_move.reshape(-1, *slopes.g.shape)
        weights = 2 * P[rows, columns].ravel()
        for which, dG in (slice(len(by_move)), by_move), (slice(len(by_move), p), slopes.by_setting):
            traces[which] += blas.dgemv(1.0, dG.reshape(len(dG), -1).T, weights, trans=True)
            products[which, rows] += dG @ vectors[columns]  # too small to wake NumPy's threads
            if rows != columns:
                products[which, columns] += dG.transpose(0, 2, 1) @ vectors[rows]
    return traces, products


def restricted_likelihood(model: Parameters, sample: Sample) -> Loss:
    """Minus the log likelihood of N runs at n points, with f's mean and variance eliminated.

        loss = ((N - 1) log q + log|K| + (N - n) log noise) / 2 - Σ log bend'(y),   q = fᵀ P f + scatter / noise

    The Hessian is the average information, which needs only the vectors dK P f, as the gradient does.
    """
    n = len(sample.x)
    freedom = sample.counts.sum() - 1
    repeats = freedom + 1 - n
    z = model.embed(sample.x)
    factor = Factor(model, z, sample.counts)
    f, df_dy = bend(sample.y, model.y_bend)
    white = factor.whiten(f)
    residuals = np.append(white, np.sqrt(sample.scatter.sum() / factor.noise))
    q = np.sum(residuals**2) + FLOOR
    log_determinant = 2 * np.log(factor.L.diagonal()).sum() - np.log(n * factor.scale) + repeats * np.log(factor.noise)
    value = freedom * (np.log(q) / 2 - np.log(df_dy).mean()) + log_determinant / 2

    # For each hyperparameter: the derivative of the log determinant, and the `pushes` dK P f. K moves against the
    # variogram, and its nugget grows with the variogram's mean. The bend of y moves f instead.
    alpha = factor.weigh(white)
    P = blas.dsyrk(1.0, factor.root_of_precision(), trans=True, lower=True)
    dz_da = by_amount(sample.x, model.x_bends).T / np.exp(model.log_lengths)[:, None]
    traces, products = sweep(model, z, np.stack([-z, dz_da]), P, np.column_stack([alpha, np.ones(n)]))
    growth = products[:, :, -1].mean(axis=1) / (n * factor.scale)  # of the log scale, and so of the log nugget
    noise = factor.noise / sample.counts
    by_kernel = growth * (P.diagonal() @ factor.nugget + repeats) - traces
    by_determinant = np.append(by_kernel, [P.diagonal() @ noise + repeats, 0])
    df_da = by_amount(sample.y, model.y_bend)
    pushes = growth[:, None, None] * (factor.nugget[:, None] * alpha) - products[:, :, :-1]
    pushes = np.concatenate([pushes, [noise[:, None] * alpha, -2 * df_da]])

    # Whitened, those become `changes`, whose products with the residuals are the derivatives of -q.
    changes = factor.whiten(pushes.transpose(1, 2, 0).reshape(n, -1)).reshape(-1, len(pushes))
    changes = np.vstack([changes, residuals[-1] * np.append(growth, [1, 0])]) / np.sqrt(q)
    direction = residuals / np.sqrt(q)
    along = product(direction[None], changes)[0]
    gradient = (by_determinant - freedom * along) / 2
    a = nonzero(model.y_bend, SLIGHTEST)  # log bend'(y) = log((exp(a) - 1) / a) - a f
    gradient[-1] += freedom * (np.mean(f + a * df_da) + 1 / a + 1 / np.expm1(-a))
    changes -= direction[:, None] * along
    return Loss(value, gradient, freedom / 2 * product(changes.T, changes), P.diagonal() @ noise)
