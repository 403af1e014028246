"""`error_`: the error that a model expects of itself on new runs."""

import math
from collections.abc import Callable

import numpy as np

from meacd import Array
from uq_surrogates.answers.surface import Outlook
from uq_surrogates.core.repeats import Table
from uq_surrogates.core.tables import chunks, varies

MIXTURE_WIDTH = 16  # about how many numbers an outlook takes for each point and output
FLAT = 1e-6  # of an output's `scale` at the runs: the least standard deviation that it is taken to have


def unseen_noise(table: Table) -> Array:
    """The variance of one run, (m,), that the means of replicates do not show."""
    spare = (table.counts - 1).sum()
    return table.scatter.sum(0) / max(spare, 1) * (1 - 1 / table.counts).mean()


def expected_error(
    outlook: Callable[[Array], tuple[Array, Array, Array]], x: Array, table: Table, scale: Array
) -> float:
    """The RMS error at the points x over the standard deviation there, both by the model's own belief.

    Leave-one-out errors would not do: they rest on the few runs next to a jump, they rise as runs crowd there, and
    on a grid they are blind between its levels.
    """
    centre = np.median(table.Y, axis=0)
    sums = np.zeros((3, len(centre)))
    for rows in chunks(len(x), MIXTURE_WIDTH * len(centre)):
        belief = Outlook(*outlook(x[rows]))
        sums[0] += belief.average((belief.means - belief.likeliest()) ** 2 + belief.stds**2).sum(0)
        sums[1] += belief.average(belief.means - centre).sum(0)
        sums[2] += belief.average((belief.means - centre) ** 2 + belief.stds**2).sum(0)
    error, mean, square = sums / len(x)
    noise = unseen_noise(table)
    variance = np.maximum(square - mean**2, (FLAT * scale) ** 2) + noise
    counted = (varies(table.Y) | (noise > 0)) & (variance > 0)
    if not counted.any():  # whatever variation the runs have not met is all error
        return 1.0
    return math.sqrt(np.mean((error + noise)[counted] / variance[counted]))
