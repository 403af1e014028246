"""Several outputs, parted into groups that each get their own polynomials, noise and error bars.

A few outputs are each a group. Of a wide table, such as a history in time, every column that is unlike the others is
one, and the rest are rotated to their principal components, which are grouped by size. Nothing is dropped but rounding.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import linalg
from scipy.linalg import blas

from meacd import Array
from uq_surrogates.core.tables import varies

FEW = 12  # outputs, or principal components, that are worth a fit each
UNLIKE = 0.9  # the leverage on those components above which a column has one to itself
LEAST_COMPONENT = 1e-16  # of one output's variance: one with less is only rounding, and is dropped


class Outputs(NamedTuple):
    """Y (N, m) = offset + f @ mixing. The columns of f (N, q) have mean 0, and their variances sum to 1."""

    f: Array
    offset: Array  # (m,)
    scale: Array  # (m,): each output's standard deviation
    mixing: Array  # (q, m)
    groups: list[slice]  # of the columns of f
    alone: int  # how many of them, the first, are single outputs


def standardise(Y: Array) -> tuple[Array, Array, Array]:
    """The z, offset and scale in Y = offset + z * scale. Each column of z has variance 1, or is 0 with scale 0."""
    offset = Y[0] + (Y - Y[0]).mean(0)
    spread = np.where(varies(Y), np.ptp(Y, axis=0), np.inf)
    z = (Y - offset) / spread  # first, so that no square overflows
    std = np.where(varies(Y), z.std(0), 1)
    return z / std, offset, np.where(varies(Y), spread * std, 0)


def principal_axes(z: Array) -> Array:
    """Orthonormal rows that span those of z, the widest first."""
    _, sizes, axes = linalg.svd(z, full_matrices=False)
    return axes[: max(np.count_nonzero(sizes**2 > LEAST_COMPONENT * len(z)), 1)]


def leading_components(f: Array, most: int) -> Array:
    """f itself if it is narrow, or else its first principal components."""
    if f.shape[1] <= most:
        return f
    return blas.dgemm(1, f, principal_axes(f)[:most], trans_b=1)


def group_outputs(Y: Array) -> Outputs:
    z, offset, scale = standardise(Y)
    m = np.count_nonzero(scale)
    if m == 0:
        return Outputs(z[:, :1], offset, scale, scale[None], [slice(0, 1)], 1)
    alone = scale > 0
    if m > FEW:
        alone = (principal_axes(z)[:FEW] ** 2).sum(0) > UNLIKE
    columns = np.flatnonzero(alone)
    axes = (columns[:, None] == np.arange(len(scale))) * 1.0
    ends = list(range(len(axes) + 1))
    if len(columns) < m:
        rest = principal_axes(z * ~alone)
        ends += [len(axes) + min(2**n, len(rest)) for n in range((len(rest) - 1).bit_length() + 1)]  # 1, 1, 2, 4 ...
        axes = np.vstack([axes, rest])
    f = blas.dgemm(1 / math.sqrt(m), z, axes, trans_b=1)
    return Outputs(f, offset, scale, axes * scale * math.sqrt(m), list(map(slice, ends[:-1], ends[1:])), len(columns))
