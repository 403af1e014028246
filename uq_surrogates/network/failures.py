"""Where a code is likely to fail, from the arguments at which it has."""

import numpy as np
from scipy.spatial import KDTree

from uq_surrogates.network.nodes import Emulated
from uq_surrogates.tables import Array, Mask


class FailureRegion:
    """The arguments that lie nearer to one of a code's failures, (k, d), than to any of its finished runs."""

    def __init__(self, node: Emulated, failures: Array) -> None:
        self.view = node.view
        self.n_finished = len(node.X)
        self.tried = KDTree(self.view(np.vstack([node.X, failures])) / self.view.units)

    def holds(self, X: Array) -> Mask:
        return self.tried.query(np.nan_to_num(self.view(X)) / self.view.units)[1] >= self.n_finished
