"""GP, the estimator for a table of runs of a smooth code."""

from numpy.typing import ArrayLike

from uq_surrogates.answers.surface import Outlook
from uq_surrogates.core.coverage import new_points
from uq_surrogates.core.estimator import Estimator
from uq_surrogates.core.inputs import GivenInputs, Inputs
from uq_surrogates.core.repeats import Table
from uq_surrogates.core.tables import Array
from uq_surrogates.models.kriging.emulator import MAX_FEATURES, MAX_RUNS, Emulator, Posterior
from uq_surrogates.models.kriging.kernels import Nested

N_POINTS = 1024  # over which `error_` is averaged


class GP(Estimator):
    """Gaussian process regression with nothing to tune.

    The kernel and its tree, a length and a roughness per input, the noise and the width of the error bars all come from
    the runs. A fit takes time n³ and memory n².

    `inputs` are the inputs' laws, over which `error_` and the statistics are taken. `seed` fixes the points at which
    they, and the interactions between inputs, are measured.

    After `fit`, `error_` is the RMS error to expect on new points, noise included, over the standard deviation.
    """

    MAX_INPUTS = MAX_FEATURES

    def __init__(self, inputs: GivenInputs | None = None, seed: int | None = 0) -> None:
        self.inputs = inputs
        self.seed = seed

    def _fit(self, table: Table, inputs: Inputs | None, seed: int) -> None:
        if len(table.X) > MAX_RUNS:
            raise ValueError(f"X has {len(table.X)} runs, but an exact GP holds at most {MAX_RUNS}: use a subset")
        emulator = Emulator.of_table(table, seed)
        self.error_ = emulator.expected_error(new_points(table.X, inputs, seed, N_POINTS))
        self._emulator = emulator

    def _mean(self, X: Array) -> Array:
        return self._emulator.mean(X)

    def _outlook(self, X: Array) -> Outlook:
        return Outlook.normal(*self._emulator.posterior(X))

    def posterior(self, X: ArrayLike) -> Posterior:
        """The mean, and the standard deviation of a new run about it, noise included. Both are shaped as y was."""
        X = self._read(X)
        mean, std = self._emulator.posterior(X)
        return Posterior(mean.reshape(len(X), *self._shape), std.reshape(len(X), *self._shape))

    @property
    def tree_(self) -> Nested:
        """The columns of X as nested pairs, those that interact most innermost: the form that `TBCF.fit` takes."""
        if not hasattr(self, "_emulator"):
            raise AttributeError("tree_ is found by fit: call it first")
        return self._emulator.tree

    def __repr__(self) -> str:
        return f"GP({self._emulator})" if hasattr(self, "_emulator") else f"GP(seed={self.seed})"
