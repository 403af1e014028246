"""The TBCF estimator."""

import math
import warnings
from collections.abc import Callable
from numbers import Real
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from uq_surrogates.core.estimator import Estimator, NotFitted, refuse_code
from uq_surrogates.core.inputs import GivenInputs, read_inputs
from uq_surrogates.core.runs import Runs
from uq_surrogates.core.surface import Surface
from uq_surrogates.core.tables import (
    Array,
    check_row_labels,
    read_count,
    read_outputs,
    read_points,
    read_seed,
    warn_if_constant,
)
from uq_surrogates.models.tensor import hybrid, trees
from uq_surrogates.models.tensor.fixed import fit_fixed, plan
from uq_surrogates.models.tensor.growth import Growth, Limits
from uq_surrogates.models.tensor.marginals import MAX_DEGREE, Marginal
from uq_surrogates.models.tensor.rounds import Rounds
from uq_surrogates.models.tensor.simulator import BudgetSpent, RoundedKeys, Simulator, check_size
from uq_surrogates.models.tensor.validation import BUDGET_SHARE, FEWEST_POINTS, Validation

Function = Callable[[Array], ArrayLike]


class Unpickled:
    """Holds a function, which often cannot be pickled: a pickle leaves it out, and a copy shares it."""

    def __init__(self, function: Function | None = None) -> None:
        self.function = function

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Unpickled, ()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


class TBCF(Estimator):
    """A surrogate of `function`, which maps (n, d) points to (n,) or (n, m) outputs.

    `inputs` is a list, or a dict by name, of independent scipy.stats laws or (low, high) pairs. `runs` is an earlier
    model's `runs_`, which are not made again. The same seed asks for the same points.
    """

    def __init__(
        self,
        function: Function | None,
        inputs: GivenInputs,
        runs: tuple[ArrayLike, ArrayLike] | None = None,
        seed: int | None = 0,
    ) -> None:
        self.function = function
        self.seed = read_seed(seed)
        self._inputs = read_inputs(inputs)
        names, laws, *_ = self._inputs
        labels = [f"inputs[{name!r}]" for name in names or range(len(laws))]
        self._marginals = list(map(Marginal, laws, labels))
        self._runs = Runs(len(laws), keys=RoundedKeys(self._marginals))
        self._surrogate: hybrid.Interpolant | None = None
        if runs is not None:
            self._add_runs(runs)

    def _add_runs(self, runs: tuple[ArrayLike, ArrayLike]) -> None:
        """Of several runs at one point, the first is kept."""
        if not isinstance(runs, tuple | list) or len(runs) != 2:
            raise ValueError("runs must be a pair (X, y), such as an earlier model's runs_")
        check_row_labels(*runs, "X and y of runs")
        X = read_points(runs[0], len(self._marginals), self._inputs.names, "X of runs")
        y = read_outputs(runs[1], X, "y of runs")
        first = np.sort(np.unique(np.array(self._runs.keys(X)), return_index=True)[1])
        if len(first):
            self._runs.add(X[first], y[first])

    @property
    def function(self) -> Function | None:
        """The simulator. A pickle does not hold it: set it again to go on fitting."""
        return self._function.function

    @function.setter
    def function(self, function: Function | None) -> None:
        if function is not None and not callable(function):
            raise ValueError(f"function must be callable, not a {type(function).__name__}")
        self._function = Unpickled(function)

    def fit(
        self,
        tol: float = 1e-6,
        budget: int | None = None,
        tree: Any = None,
        rank: int | None = None,
        degree: int | None = None,
    ) -> Self:
        """Run the function until the RMS error is under tol standard deviations, or warn and say why it is not.

        budget bounds `n_runs_`, earlier runs included; with tol=0 it alone decides. tree is nested tuples of inputs,
        such as ((0, (1, 2)), (3, 4)). With tree, rank and degree all given, the method is the slides', and `error_` is
        NaN as nothing validates it. Otherwise rank and degree are upper limits, and what is None is found.
        """
        if not isinstance(tol, Real) or not 0 <= tol < math.inf:
            raise ValueError(f"tol must be a number, 0 or more, not {tol!r}")
        limits = Limits(
            tree=None if tree is None else trees.read_tree(tree, len(self._marginals), self._inputs.names),
            rank=math.inf if rank is None else read_count(rank, "rank", 1),
            degree=math.inf if degree is None else read_count(degree, "degree", 1, MAX_DEGREE),
        )
        most_runs = math.inf if budget is None else read_count(budget, "budget", 1)
        simulator = Simulator(self.function, self._inputs, self._runs, most_runs)
        try:
            if limits.tree and rank and degree:
                self._fit_fixed(simulator, limits.tree, rank, degree)
                return self
            obstacle = self._grow(simulator, limits, tol)
        except BudgetSpent:
            raise ValueError(f"budget={budget} is too small: it includes {self.n_runs_} earlier runs") from None
        warn_if_constant(self._runs.y)
        if 0 < tol < self.error_:
            warnings.warn(f"the error is {self.error_:.2g}, above tol={tol:.2g}: {obstacle}", stacklevel=2)
        return self

    def _check_size(self, n_runs: int, budget: float, tree: trees.Tree | None, rank: float) -> None:
        """Refuse, before any run, settings that take more runs than the budget or than memory allows."""
        if n_runs > budget:
            raise ValueError(f"budget={budget} is too small: the least that these settings take is {n_runs} runs")
        least_grid = min(rank, 2) ** max(map(len, tree)) if tree else 1
        check_size(len(self._marginals) * max(n_runs, least_grid))

    def _fit_fixed(self, simulator: Simulator, tree: trees.Tree, rank: int, degree: int) -> None:
        _, n_runs = plan(self._marginals, tree, rank, degree)
        self._check_size(n_runs, simulator.budget, tree, rank)
        network = fit_fixed(simulator, self._marginals, tree, rank, degree, self.seed)
        self._surrogate = hybrid.Composed(network, simulator)

    def _grow(self, simulator: Simulator, limits: Limits, tol: float) -> str | None:
        """Returns what kept the network from passing, if anything."""
        least_network = len(self._marginals) + 1
        n_runs = max(least_network + FEWEST_POINTS, math.ceil(least_network / (1 - BUDGET_SHARE)))
        self._check_size(n_runs, simulator.budget, limits.tree, limits.rank)
        growth_rng, validation_rng = np.random.default_rng(self.seed).spawn(2)
        validation = Validation(simulator, self._marginals, validation_rng)
        validation.renew()
        validation.run_corners()
        rounds = Rounds(Growth(validation, limits, growth_rng), tol)
        obstacle = rounds.run()
        rougher = rounds.records[0].network
        networks = [rounds.best.network]
        if obstacle:
            networks += [rougher, rounds.constant]  # the last points may show the best to be wild
            if self._surrogate and limits == Limits(None, math.inf, math.inf):  # a refit may not have caught up
                networks.append(self._surrogate.network)
        limited = min(limits.rank, limits.degree) < math.inf  # the user asked for a network of that size
        self._surrogate = hybrid.best_surrogate(networks, rougher, validation, math.inf if limited else tol, self.seed)
        return obstacle

    @property
    def runs_(self) -> tuple[Array, Array]:
        """Every finished run, as (X, y), even after a fit that failed."""
        return self._runs.X, self._runs.y.copy()

    @property
    def n_runs_(self) -> int:
        return len(self._runs)

    @property
    def tree_(self) -> Any:
        """The network's tree, as nested tuples of the inputs' positions, which `fit` accepts."""
        return trees.as_nested(self._fitted().network.tree)

    @property
    def ranks_(self) -> dict[tuple[int, ...], int]:
        """The rank of every node of the network but the root, by the positions of the inputs under it."""
        tree, _, cores = self._fitted().network
        nodes = zip(trees.node_masks(tree), cores[:-1], strict=False)
        return {tuple(np.flatnonzero(mask).tolist()): core.shape[1] for mask, core in nodes}

    @property
    def degrees_(self) -> list[int]:
        """Each input's polynomial degree in the network."""
        return [len(basis.polynomials.a) for basis in self._fitted().network.bases]

    def __repr__(self) -> str:
        summary = f"{len(self._marginals)} inputs, {self.n_runs_} runs"
        if self._surrogate is None:
            return f"TBCF({summary}, not fitted)"
        kind = f"ranks up to {max(self.ranks_.values())}, degrees up to {max(self.degrees_)}"
        if isinstance(self._surrogate, hybrid.Kriged):
            kind = "a Gaussian process"
        return f"TBCF({summary}, {kind}, error {self.error_:.2g})"

    def _fitted(self) -> hybrid.Interpolant:
        if self._surrogate is None:
            raise NotFitted
        return self._surrogate

    def _surface(self, code: Any = None) -> Surface:
        refuse_code(code)
        return Surface(self._fitted(), self._inputs, self._runs.y.shape[1:], self.seed)
