"""NestedGP, the surrogate of a network of codes."""

import copy
import logging
from collections.abc import Mapping, Sequence
from itertools import islice
from numbers import Real
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from nested_gp import Code
from uq_surrogates.answers import probability, statistics
from uq_surrogates.core.inputs import read_inputs
from uq_surrogates.core.tables import Array, read_count, read_points, read_seed
from uq_surrogates.models.kriging.emulator import MAX_RUNS, MIN_RUNS, Posterior
from uq_surrogates.models.network import designs, goals
from uq_surrogates.models.network.fitted import Fitted
from uq_surrogates.models.network.logbook import Arguments, CodeRuns, Logbook
from uq_surrogates.models.network.nodes import Emulated
from uq_surrogates.models.network.wiring import leading_to, read_codes, read_target, wire

logger = logging.getLogger(__name__)

COST_ROUNDING = 1e-12  # of a budget: costs such as 0.1 do not add up exactly


class NestedGP:
    """A surrogate of a loop-free network of codes, made of a Gaussian process per costly code.

    `inputs` maps names to scipy.stats laws or (low, high) pairs. `codes` may come in any order. One of cost 0 is a
    known formula, which is called and never emulated. A *final* code is one that no other reads. Methods that take
    `code` give that code's result; by default that of the final one, if there is only one.

    The fit depends only on the runs and the seed. A pickle leaves the functions out: set `codes` to bring them back.
    """

    def __init__(self, inputs: Mapping[str, Any], codes: Sequence[Code], seed: int | None = 0) -> None:
        self._inputs = read_inputs(inputs)
        if self._inputs.names is None:
            raise ValueError("inputs must be a dict, since the codes refer to the inputs by name")
        self._names = self._inputs.names
        self._codes = read_codes(self._names, codes)
        self._wiring = wire(self._codes)
        self._logbook = Logbook(dict(zip(self._names, self._inputs.laws, strict=True)), self._wiring)
        self._emulated: dict[str, Emulated] = {}
        self._latest: tuple[object, Fitted] | None = None  # the last fit, and the state that it was made in
        self.seed = read_seed(seed)

    @property
    def codes(self) -> Sequence[Code]:
        """The codes. New ones may change the functions and costs, but not what each code reads."""
        return list(self._codes.values())

    @codes.setter
    def codes(self, codes: Sequence[Code]) -> None:
        named = read_codes(self._names, codes)
        if wire(named) != self._wiring:
            raise ValueError(f"codes must keep the wiring of the runs, {self._wiring}: build a new model for another")
        self._codes = named
        self._latest = None

    @property
    def runs_(self) -> dict[str, CodeRuns]:
        """Every finished run, as {code: (arguments, values)}, with an array in `arguments` per name that it reads."""
        return self._logbook.runs

    @property
    def failed_(self) -> dict[str, Arguments]:
        """The arguments that gave no result, as {code: arguments}. Clear it to let them be tried again."""
        return self._logbook.failed

    @property
    def cost_(self) -> float:
        """The cost of the finished runs."""
        return float(sum(cost * self._logbook.count(name) for name, cost in self._costs().items()))

    @property
    def error_(self) -> float:
        """The RMS error to expect on new points, over the standard deviation; the RMS over all final results."""
        return self._fitted().error

    # Runs

    def sample(self, n: int) -> Array:
        """A space-filling design, (n, d), in physical units."""
        n = read_count(n, "n", least=1, most=MAX_RUNS)
        return self._inputs.ppf(goals.space_filling(n, len(self._names), np.random.default_rng(self.seed)))

    def fit(self, X: ArrayLike, outputs: Mapping[str, ArrayLike] | None = None) -> Self:
        """Run every code at X, or take their recorded `outputs`, and fit to these and all earlier runs.

        A row at which a code fails goes no further. The others are finished and stored before a ValueError reports
        it, and the model can be used as it is.
        """
        X = read_points(X, len(self._names), self._names)
        distinct = len(np.unique(X, axis=0))
        if distinct < MIN_RUNS and not self.runs_:
            raise ValueError(f"X has {distinct} distinct rows: give at least {MIN_RUNS}")
        with self._logbook.reporting_failures():
            if outputs is None:
                self._logbook.run_network(self._codes, X)
            else:
                self._logbook.add_table(self._codes, X, outputs)
        self._fitted()
        return self

    def ask(self, n: int, strategy: str = "best", threshold: Any = None) -> dict[str, Arguments]:
        """The next runs, as {code: arguments}: n in all for "best", n of each code for the other strategies.

        Where a code reads another, its argument is the other's predicted result. Nothing changes until `tell`.
        """
        n = read_count(n, "n", least=1, most=goals.N_CANDIDATES)
        plan = self._plan(self._fitted(), strategy, threshold)
        batch = list(islice(plan.picks(self._costs(), self._spent()), n))
        untried = {name: self._logbook.untried(name, X) for name, X in plan.arguments(batch).items()}
        return {name: self._logbook.split(name, X) for name, X in untried.items() if len(X)}

    def tell(self, runs: Mapping[str, tuple[Sequence[ArrayLike], ArrayLike]]) -> Self:
        """Add runs, given as {code: (arguments, values)}, and refit once every code has some.

        Failed runs go to `failed_` and raise a ValueError, after all the others are stored.
        """
        with self._logbook.reporting_failures():
            self._logbook.add(runs)
        if not self._logbook.starved(self._costs()):
            self._fitted()
        return self

    def enrich(self, budget: float, strategy: str = "best", threshold: Any = None) -> Self:
        """Run the codes where they help most, at a further cost of at most `budget`, failed runs included.

        "best" picks a code and a point at a time, "chained" a point for the whole network, and "clustering" each
        code's widest gap. With a `threshold`, a level or {code: level}, they aim at the side of it that results fall
        on. Failures are avoided from then on, and reported in one ValueError at the end.
        """
        if not isinstance(budget, Real) or not 0 <= float(budget) < np.inf:
            raise ValueError(f"budget must be a finite cost, zero or more, not {budget!r}")
        self._fitted()
        costs = self._costs()
        if costs and budget > sum(cost * self._logbook.room(name) for name, cost in costs.items()):
            raise ValueError(f"budget={budget} buys more than the {MAX_RUNS} runs that each code can hold: lower it")
        limit = self._spent() + budget * (1 + COST_ROUNDING)
        with self._logbook.reporting_failures():
            while True:
                left = limit - self._spent()
                logger.info("%g of the budget is left: %r", left, self)
                self._run_batch(self._plan(self._fitted(quickly=True), strategy, threshold), left)
                if not min(costs.values(), default=0) <= limit - self._spent() < left:
                    break  # no run fits what is left, or none was worth making
            self._fitted()
        return self

    # Predictions and answers

    def predict(self, X: ArrayLike, code: str | None = None) -> Array:
        """The result with each code replaced by its mean, (n,) or (n, m) as the code returns it."""
        code = read_target(self._wiring, code)
        fitted = self._fitted()
        mean = fitted.mean(code, read_points(X, len(self._names), self._names))
        return mean.reshape(len(mean), *fitted.shape(code))

    def posterior(self, X: ArrayLike, method: str = "linear", code: str | None = None) -> Posterior:
        """The mean and the standard deviation: "linear" is Y_nest^lin, and "monte_carlo" samples Y_nest."""
        if method not in ("linear", "monte_carlo"):
            raise ValueError(f'method must be "linear" or "monte_carlo", not {method!r}')
        code = read_target(self._wiring, code)
        fitted = self._fitted()
        both = fitted.posterior(code, read_points(X, len(self._names), self._names), method)
        return Posterior(*(part.reshape(len(part), *fitted.shape(code)) for part in both))

    def moments(self, code: str | None = None) -> statistics.MomentsResult:
        """The mean and the variance under the inputs' laws. The result has a `confidence_interval`."""
        return statistics.moments(self._fitted().checked_surface(read_target(self._wiring, code)))

    def sobol_indices(self, code: str | None = None) -> statistics.SobolResult:
        """The first-order and the total indices, (d,) or (d, m). The result has a `confidence_interval`."""
        return statistics.sobol_indices(self._fitted().checked_surface(read_target(self._wiring, code)))

    def probability(
        self, above: Any = None, below: Any = None, code: str | None = None
    ) -> probability.ProbabilityResult:
        """The probability that the result is above one value, below one, or between both, as `.value`."""
        return probability.probability(self._fitted().checked_surface(read_target(self._wiring, code)), above, below)

    def __repr__(self) -> str:
        costs = self._costs()
        runs = [f"{name}: {self._logbook.count(name)} runs" if name in costs else name for name in self._wiring]
        return f"NestedGP({len(self._names)} inputs; {', '.join(runs)}; cost {self.cost_:g})"

    def __getstate__(self) -> dict[str, Any]:
        codes = {name: code._replace(function=None) for name, code in self._codes.items()}
        return vars(self) | {"_codes": codes, "_latest": None}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(self.__getstate__(), memo), _codes=self._codes)
        return twin

    def _costs(self) -> dict[str, float]:
        """Those of the costly codes."""
        return {name: self._codes[name].cost for name in self._wiring if self._codes[name].cost}

    def _is_discrete(self, code: str) -> bool:
        """Whether all the inputs that a code depends on are discrete."""
        read = set().union(*leading_to(self._wiring, [code]).values())
        return all(law.discrete for name, law in zip(self._names, self._inputs.laws, strict=True) if name in read)

    def _spent(self) -> float:
        return self.cost_ + sum(cost * self._logbook.count_failed(name) for name, cost in self._costs().items())

    def _fitted(self, quickly: bool = False) -> Fitted:
        """The network, with each code that has new runs refitted.

        A quick refit starts from the last one, and so depends on it. It serves only to choose runs by.
        """
        book = self._logbook
        state = (quickly, [(book.count(name), book.count_failed(name)) for name in self._wiring])
        if self._latest and self._latest[0] == state:
            return self._latest[1]
        starved = book.starved(self._costs())
        if starved:
            retry = ", or empty failed_ to try its points again" if self.failed_ else ""
            raise ValueError(
                f"the model is not fitted: each code needs runs at {MIN_RUNS} different arguments, but these have "
                f"fewer: {starved}. Call fit or tell with points at which their arguments differ{retry}"
            )
        for name in self._costs():
            node = self._emulated.get(name)
            if node is None or len(node.X) < book.count(name) or (node.provisional and not quickly):
                node = Emulated(name, *book.table(name), self.seed, node if quickly else None)
                if self._is_discrete(name):
                    node.trust_runs()
                self._emulated[name] = node
        emulated = {name: self._emulated[name] for name in self._costs()}
        self._latest = (state, Fitted(self._inputs, self._codes, book, emulated, self.seed))
        return self._latest[1]

    def _plan(self, fitted: Fitted, strategy: str, threshold: Any) -> designs.Plan:
        """The next runs, among candidates that are new each time."""
        tried = sum(self._logbook.count(name) + self._logbook.count_failed(name) for name in self._wiring)
        rng = np.random.default_rng([self.seed, tried])
        if threshold is None:
            return designs.Plan(fitted, goals.accuracy_goal(fitted, rng), strategy)
        if not isinstance(threshold, Mapping):
            threshold = {read_target(self._wiring, None, "threshold={{{!r}: level}}"): threshold}
        if not threshold:
            raise ValueError("threshold is empty: give a level, or {code: level}")
        levels = {
            code: fitted.surface(read_target(self._wiring, code)).read_level(level, "threshold")
            for code, level in threshold.items()
        }
        return designs.Plan(fitted, goals.threshold_goal(fitted, levels, rng), strategy)

    def _run_batch(self, plan: designs.Plan, budget: float) -> None:
        book = self._logbook
        batch = list(plan.batch(self._costs(), self._spent(), budget))
        if plan.strategy == "chained":
            book.run_network(self._codes, plan.goal.X[[min(pick.values()) for pick in batch]])
        else:
            for name, X in plan.arguments(batch).items():
                book.run(self._codes[name], book.split(name, X))
