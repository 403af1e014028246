"""The leaves of a tree kernel between many points and the runs.

Against a fixed run, a leaf is a function of one variable. Where it is smooth, a short Chebyshev series gives it to
rounding, so that one product of matrices replaces a square root and an exponential for every pair.
"""

from collections.abc import Iterator

import numpy as np
from numpy.polynomial import chebyshev
from scipy.fft import dct
from scipy.linalg import blas

from uq_surrogates.core.tables import Array
from uq_surrogates.models.kriging.kernels import profile

N_NODES = 64  # a longer series would take as long as the profile
SPAN = 1.3  # times the range of the runs, over which the series hold


class Leaves:
    """Of the runs z, (d, n), to within `tolerance` or rounding. An input whose length is infinite has none."""

    def __init__(self, z: Array, roughnesses: Array, tolerance: float) -> None:
        self.z = z
        self.roughnesses = roughnesses
        self.centres = (z.max(axis=1) + z.min(axis=1))[:, None] / 2
        self.radii = np.where(z.any(axis=1), SPAN * np.ptp(z, axis=1) / 2, 1)[:, None]
        nodes = self.centres - self.radii * chebyshev.chebpts1(N_NODES)
        self.series = {}  # (terms, n), with no terms for a rough leaf
        for leaf in np.flatnonzero(z.any(axis=1)).tolist():
            values = self.exact(leaf, nodes[leaf])
            series = dct(values, axis=0) / N_NODES
            series[0] /= 2
            felt = np.abs(series).max(axis=1) > tolerance + np.spacing(values.max())
            self.series[leaf] = series[: 0 if felt[-2:].any() else 1 + felt.nonzero()[0].max(initial=0)]

    def exact(self, leaf: int, at: Array) -> Array:
        return profile((at[:, None] - self.z[leaf]) ** 2, self.roughnesses[leaf])

    def __call__(self, z: Array, strips: Iterator[slice]) -> Iterator[tuple[slice, dict[int, Array]]]:
        """Each strip of the points z, (d, a), with the leaves there, each (rows, n)."""
        t = (z - self.centres) / self.radii
        basis = chebyshev.chebvander(t.clip(-1, 1), max(map(len, self.series.values())))
        beyond = np.abs(t) > 1
        for rows in strips:
            any_beyond = beyond[:, rows].any(axis=1)
            leaves = {}
            for leaf, series in self.series.items():
                if not len(series):
                    leaves[leaf] = self.exact(leaf, z[leaf, rows])
                    continue
                leaves[leaf] = blas.dgemm(1.0, series.T, basis[leaf, rows, : len(series)].T).T
                if any_beyond[leaf]:
                    leaves[leaf][beyond[leaf, rows]] = self.exact(leaf, z[leaf, rows][beyond[leaf, rows]])
            yield rows, leaves
