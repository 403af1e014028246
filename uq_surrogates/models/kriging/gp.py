"""GP, the estimator for a table of runs of a smooth code."""

import functools

from uq_surrogates.core.inputs import Inputs
from uq_surrogates.core.repeats import Table
from uq_surrogates.models.emulator import Emulator, fit_emulator
from uq_surrogates.models.kriging.kernels import Nested
from uq_surrogates.models.kriging.regression import MAX_FEATURES, MAX_RUNS, Kriging
from uq_surrogates.models.regressor import Regressor


class GP(Regressor):
    """Gaussian process regression with nothing to tune.

    The kernel and its tree, a length and a roughness per input, the noise and the width of the error bars all come from
    the runs. A fit takes time n³ and memory n².

    `inputs` are the inputs' laws, under which `error_` and the answers are taken. `seed` fixes the points at which
    they, and the interactions between inputs, are measured.
    """

    MAX_INPUTS = MAX_FEATURES

    def _fit(self, table: Table, inputs: Inputs, seed: int) -> Emulator:
        if len(table.X) > MAX_RUNS:
            raise ValueError(f"X has {len(table.X)} runs, but an exact GP holds at most {MAX_RUNS}: use a subset")
        return fit_emulator(functools.partial(Kriging, seed=seed), table, inputs)

    @property
    def tree_(self) -> Nested:
        """The columns of X as nested pairs, those that interact most innermost: the form that `TBCF.fit` takes."""
        return self._emulator.regression.unwrapped.tree
