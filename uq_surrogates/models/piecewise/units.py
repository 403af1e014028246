"""The map from the user's points X to the points x, in the unit cube, on which the polynomials are built."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from meacd import Array, Mask
from uq_surrogates.core.inputs import Inputs
from uq_surrogates.core.tables import varies

FAR_AWAY = 10_000  # ranges of the runs, beyond which powers of x could overflow
LEAST_WARP = 0.1  # a warp that moves no run by this share of the range is not worth a second fit
SAME = 1e-7  # the relative difference up to which a point is taken to lie on a bound


class Units(NamedTuple):
    """x = (warp(X) - low) / (high - low), in the columns of X that vary."""

    warp: Callable[[Inputs, Array], Array] | None
    inputs: Inputs | None
    box: Array  # (2, d): the least and the greatest run
    warped_box: Array  # (2, d): low and high

    def __call__(self, X: Array) -> Array:
        if self.warp and self.inputs:
            X = self.warp(self.inputs, X)
        columns = varies(self.box)
        low, high = self.warped_box[:, columns]
        return np.clip((X[:, columns] - low) / (high - low), -FAR_AWAY, FAR_AWAY)

    def reaches(self, X: Array) -> Mask:
        """False where x cannot tell X from other points: off a constant column, or beyond a warped support."""
        low, high = np.where(varies(self.box), [[-np.inf], [np.inf]], self.box)
        if self.warp and self.inputs:
            least, most = self.inputs.support
            low = np.maximum(low, least)
            high = np.minimum(high, most)
        return np.all(np.abs(X - np.clip(X, low, high)) <= SAME * np.abs(X), axis=1)


def paper_units(X: Array, inputs: Inputs | None) -> Units:
    """The paper's eq. 3, or without laws the runs' bounding box."""
    box = np.array([X.min(0), X.max(0)])
    if inputs is None:
        return Units(None, None, box, box)
    return Units(Inputs.cdf, inputs, box, np.indices(box.shape)[0])


def robust_units(X: Array, inputs: Inputs | None) -> Iterator[Units]:
    """A linear map, under which a polynomial stays one, and a second choice if some inputs are skewed."""
    linear = paper_units(X, None)
    yield linear
    if inputs is not None:
        straight = Units(Inputs.straighten, inputs, linear.box, inputs.straighten(linear.box))
        keeps_inputs = varies(straight.warped_box)[varies(X)].all()
        if keeps_inputs and np.abs(straight(X) - linear(X)).max() > LEAST_WARP:
            yield straight
