"""Where a code is likely to fail, from the arguments at which it has."""

import numpy as np
from scipy.spatial import KDTree

from uq_surrogates.core.tables import Array, Mask
from uq_surrogates.models.network.nodes import Emulated

LIKELY = 0.3  # a chance of failure that is too high: under a half, since false confidence costs more than false doubt


class FailureRegion:
    """The arguments at which a code is expected to fail, given its finished runs and its failures, (k, d).

    A point belongs to it if the nearest one tried has failed, or if an emulator of the outcome, 1 for a failure and 0
    for a result, finds that likely. The first heeds a lone failure; the second learns which arguments matter.
    """

    def __init__(self, node: Emulated, failures: Array, seed: int) -> None:
        tried = np.vstack([node.X, failures])
        self.failed = np.arange(len(tried)) >= len(node.X)
        self.outcome = Emulated(node.name, tried, self.failed[:, None].astype(float), node.shapes, seed)
        self.tried = KDTree(self.locate(tried))

    def locate(self, X: Array) -> Array:
        return np.nan_to_num(self.outcome.features(X)) / self.outcome.view.units

    def holds(self, X: Array) -> Mask:
        nearest = self.tried.query(self.locate(X))[1]
        return self.failed[nearest] | (self.outcome.mean(X)[:, 0] > LIKELY)
