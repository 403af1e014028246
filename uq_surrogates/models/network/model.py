"""NestedGP, the surrogate of a network of codes."""

import copy
import logging
from collections.abc import Mapping, Sequence
from itertools import islice
from numbers import Real
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial import KDTree

from nested_gp import Code
from uq_surrogates.core.estimator import Estimator, NotFitted, Posterior
from uq_surrogates.core.inputs import read_inputs
from uq_surrogates.core.repeats import MIN_POINTS
from uq_surrogates.core.surface import Surface
from uq_surrogates.core.tables import Array, check_row_labels, read_count, read_points, read_seed
from uq_surrogates.design.goals import Question
from uq_surrogates.design.loop import N_CANDIDATES
from uq_surrogates.models.kriging.regression import MAX_RUNS
from uq_surrogates.models.network.designs import Plan, space_filling
from uq_surrogates.models.network.emulated import Emulated
from uq_surrogates.models.network.fitted import Fitted
from uq_surrogates.models.network.logbook import Arguments, CodeRuns, Logbook
from uq_surrogates.models.network.wiring import final_codes, leading_to, read_codes, read_target, wire

logger = logging.getLogger(__name__)

COST_ROUNDING = 1e-12  # of a budget: costs such as 0.1 do not add up exactly


class NestedGP(Estimator):
    """A surrogate of a loop-free network of codes, made of an emulator per costly code.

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
        self._results = tuple(final_codes(self._wiring))
        self._laws = dict(zip(self._names, self._inputs.laws, strict=True))
        self._logbook = Logbook(self._laws, self._wiring)
        self._emulated: dict[str, Emulated] = {}
        self._surfaces: dict[Any, Surface] = {}  # by `code`,
        self._state: object = None  # and the state that they were made in
        self._quickly = False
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
        self._state = None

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

    # Runs

    def sample(self, n: int) -> Array:
        """A space-filling design, (n, d), in physical units."""
        n = read_count(n, "n", least=1, most=MAX_RUNS)
        return self._inputs.ppf(space_filling(n, len(self._names), np.random.default_rng(self.seed)))

    def fit(self, X: ArrayLike, outputs: Mapping[str, ArrayLike] | None = None) -> Self:
        """Run every code at X, or take their recorded `outputs`, and fit to these and all earlier runs.

        A row at which a code fails goes no further. The others are finished and stored before a ValueError reports
        it, and the model can be used as it is.
        """
        for name in self._wiring:
            if outputs is not None and name in outputs:
                check_row_labels(X, outputs[name], f"X and outputs[{name!r}]")
        X = read_points(X, len(self._names), self._names)
        distinct = len(np.unique(X, axis=0))
        if distinct < MIN_POINTS and not self.runs_:
            raise ValueError(f"X has {distinct} distinct rows: give at least {MIN_POINTS}")
        with self._logbook.reporting_failures():
            if outputs is None:
                self._logbook.run_network(self._codes, X)
            else:
                self._logbook.add_table(self._codes, X, outputs)
        self._refit()
        return self

    def ask(self, n: int, strategy: str = "best", threshold: Any = None, goal: Any = None) -> dict[str, Arguments]:
        """The next runs, as {code: arguments}: n in all for "best", n of each code for the other strategies.

        Where a code reads another, its argument is the other's predicted result. Nothing changes until `tell`.
        """
        n = read_count(n, "n", least=1, most=N_CANDIDATES)
        plan = self._plan(self._question(threshold, goal), strategy)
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
            self._refit()
        return self

    def enrich(self, budget: float, strategy: str = "best", threshold: Any = None, goal: Any = None) -> Self:
        """Run the codes where they help most, at a further cost of at most `budget`, failed runs included.

        "best" picks a code and a point at a time, "chained" a point for the whole network, and "clustering" each
        code's widest gap. With a `goal`, the result of an answer, they sharpen that answer; with a `threshold`, a level
        or {code: level}, which side of it results are on. Failures are avoided, and raise one ValueError at the end.
        """
        if not isinstance(budget, Real) or not 0 <= float(budget) < np.inf:
            raise ValueError(f"budget must be a finite cost, zero or more, not {budget!r}")
        question = self._question(threshold, goal)
        costs = self._costs()
        room = sum(cost * (MAX_RUNS - self._logbook.count_distinct(name)) for name, cost in costs.items())
        if costs and budget > room:
            raise ValueError(f"budget={budget} buys more than the {MAX_RUNS} runs that each code can hold: lower it")
        limit = self._spent() + budget * (1 + COST_ROUNDING)
        with self._logbook.reporting_failures():
            self._quickly = True
            try:
                while True:
                    left = limit - self._spent()
                    logger.info("%g of the budget is left: %r", left, self)
                    self._run_batch(self._plan(question, strategy), left)
                    if not min(costs.values(), default=0) <= limit - self._spent() < left:
                        break  # no run fits what is left, or none was worth making
            finally:
                self._quickly = False
            self._refit()
        return self

    # Predictions

    def predict(self, X: ArrayLike, code: Any = None) -> Array:
        """The result, (n,) or (n, m) as the code returns it; NaN where a known formula has no value."""
        return self._where_defined(super().predict(X, code), X, code)

    def posterior(self, X: ArrayLike, method: str = "linear", code: Any = None) -> Posterior:  # type: ignore[override]
        """The mean and the standard deviation of a new run: "linear" is Y_nest^lin, "monte_carlo" samples Y_nest."""
        if method not in ("linear", "monte_carlo"):
            raise ValueError(f'method must be "linear" or "monte_carlo", not {method!r}')
        surface: Any = self._surface(code)
        if method == "linear":
            return Posterior(*self._where_defined(super().posterior(X, code), X, code))
        both = surface.shaped(surface.model.monte_carlo(surface.read_points(X)))
        return Posterior(*self._where_defined(both, X, code))

    def _where_defined(self, values: ArrayLike, X: ArrayLike, code: Any) -> Array:
        surface: Any = self._surface(code)
        lacking = surface.shaped(surface.model.failing(surface.read_points(X), surface.model.formulas))
        return np.where(lacking, np.nan, values)

    def __repr__(self) -> str:
        costs = self._costs()
        runs = [f"{name}: {self._logbook.count(name)} runs" if name in costs else name for name in self._wiring]
        return f"NestedGP({len(self._names)} inputs; {', '.join(runs)}; cost {self.cost_:g})"

    def __getstate__(self) -> dict[str, Any]:
        codes = {name: code._replace(function=None) for name, code in self._codes.items()}
        return vars(self) | {"_codes": codes, "_surfaces": {}, "_state": None}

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
        return all(law.discrete for name, law in self._laws.items() if name in read)

    def _spent(self) -> float:
        return self.cost_ + sum(cost * self._logbook.count_failed(name) for name, cost in self._costs().items())

    def _refit(self) -> None:
        """Refit each costly code that has new runs.

        Within `enrich` a refit is quick. It depends on the last one, and so serves only to pick runs.
        """
        book = self._logbook
        state = (self._quickly, [(book.count(name), book.count_failed(name)) for name in self._wiring])
        if state == self._state:
            return
        if starved := book.starved(self._costs()):
            retry = ", or empty failed_ to try its points again" if self.failed_ else ""
            raise NotFitted(
                f"the model is not fitted: each code needs runs at {MIN_POINTS} different arguments, but these have "
                f"fewer: {starved}. Call fit or tell with points at which their arguments differ{retry}"
            )
        runs = book.runs
        for name in self._costs():
            node = self._emulated.get(name)
            if node is None or len(node.results) < book.count(name) or (node.provisional and not self._quickly):
                arguments = book.by_source(name, runs[name].arguments)
                start = node if self._quickly else None
                node = Emulated(self._codes[name], arguments, runs[name].values, self._laws, self.seed, start)
                if self._is_discrete(name):
                    node.trust_runs()
                self._emulated[name] = node
            node.failures = None
            if name in book.failed:
                node.failures = KDTree(node.emulator.locate(node.read(book.by_source(name, book.failed[name]))))
        self._surfaces = {}
        self._state = state

    def _surface(self, code: Any = None) -> Surface:
        """`code` may be a tuple of codes, whose results then stand side by side."""
        several = isinstance(code, tuple | list) and len(code) > 0
        targets = tuple(read_target(self._wiring, name) for name in (code if several else [code]))
        if len(set(targets)) < len(targets):
            raise ValueError(f"code is {code!r}: name each code once")
        code = targets if several else targets[0]
        self._refit()
        if code not in self._surfaces:
            codes = [self._codes[name] for name in leading_to(self._wiring, targets)]
            shapes = self._logbook.shapes
            network = Fitted(self._inputs, codes, self._emulated, shapes, targets, self.seed)
            names = [f"{name}[{j[0]}]" if j else name for name in targets for j in np.ndindex(shapes[name])]
            shape = (network.m,) if several else shapes[code]
            self._surfaces[code] = Surface(network, self._inputs, shape, self.seed, names if several else None, code)
        return self._surfaces[code]

    def _read_threshold(self, threshold: Any) -> tuple[Surface, Array]:
        if not isinstance(threshold, Mapping):
            threshold = {read_target(self._wiring, None, "threshold={{{!r}: level}}"): threshold}
        if not threshold:
            raise ValueError("threshold is empty: give a level, or {code: level}")
        levels = [self._surface(code).per_output(level, "threshold") for code, level in threshold.items()]
        return self._surface(tuple(threshold)), np.concatenate(levels)

    def _plan(self, question: Question, strategy: str) -> Plan:
        """The next runs, among candidates that are new each time."""
        tried = sum(self._logbook.count(name) + self._logbook.count_failed(name) for name in self._wiring)
        surface = self._surface(question.code)
        scope: Any = self._surface(self._results) if strategy == "chained" else surface
        return Plan(question, surface, scope.model, strategy, np.random.default_rng([self.seed, tried]))

    def _run_batch(self, plan: Plan, budget: float) -> None:
        book = self._logbook
        batch = list(plan.batch(self._costs(), self._spent(), budget))
        if plan.strategy == "chained":
            book.run_network(self._codes, plan.cloud.X[[min(pick.values()) for pick in batch]])
        else:
            for name, X in plan.arguments(batch).items():
                book.run(self._codes[name], book.split(name, X))
