"""NestedGP."""

import copy
import graphlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import islice
from numbers import Real
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats
from scipy.spatial.distance import cdist

from nested_gp import Code
from uq_surrogates.kriging.emulator import Node, column_units, in_chunks, in_units, principal_axes
from uq_surrogates.kriging.process import (
    MAX_RUNS,
    MAX_VECTOR,
    MIN_RUNS,
    N_CANDIDATES,
    TINY,
    Arguments,
    Array,
    Posterior,
    _check_size,
    _columns,
    _merge,
    _read_count,
    _read_inputs,
    _read_numbers,
    _read_points,
    _row_keys,
    logger,
)
from uq_surrogates.network.formulas import (
    Candidates,
    VarianceReduction,
    best_i_optimal,
    chained_i_optimal,
    clustering,
    compose,
    draw_cloud,
    features,
    linearise,
    monte_carlo,
    space_filling,
)

# The model


class Runs(NamedTuple):
    arguments: Arguments
    values: Array


NO_RUNS = Runs((), np.empty(0))


class NestedGP:
    """A surrogate of a loop-free network of codes, made of a Gaussian process per code.

    `inputs` maps names to frozen continuous scipy.stats distributions or (low, high) pairs. `codes` may come in
    any order; the output is that of the code that no other reads. The fit depends only on the runs and the seed.

    runs_ holds every finished run as {code: (arguments, values)}, cost_ their cost, and failed_ the arguments
    that gave NaN or inf, as {code: arguments}. A pickle leaves the functions out: to run codes after loading
    one, set `model.codes = codes`.
    """

    def __init__(self, inputs: Mapping[str, Any], codes: Sequence[Code], seed: int | None = 0) -> None:
        names, self._laws = _read_inputs(inputs)
        if names is None:
            raise ValueError("inputs must be a dict, since the codes refer to the inputs by name")
        if seed is not None and not (isinstance(seed, int | np.integer) and seed >= 0):
            raise ValueError(f"seed must be None or an integer, zero or more, not {seed!r}")
        self._names, self._wiring, self.seed = names, _read_wiring(names, codes), seed
        self.codes = codes
        self._output = list(self._wiring)[-1]
        self._shapes: dict[str, tuple[int, ...]] = dict.fromkeys(names, ())  # of one run's value, by name
        self._curves: dict[str, tuple[Array, Array]] = {}  # scores = (curve - centre) @ projection
        self._fitted_to: dict[str, list[int]] = {}  # how many runs a node and the curves that it reads had then
        self.nodes_: dict[str, Node] = {}
        self.runs_: dict[str, Runs] = {}
        self.failed_: dict[str, Arguments] = {}

    @property
    def codes(self) -> Sequence[Code]:
        """The codes. New ones may change the functions and costs, but not what each code reads."""
        return self._codes

    @codes.setter
    def codes(self, codes: Sequence[Code]) -> None:
        if _read_wiring(self._names, codes) != self._wiring:
            raise ValueError(f"codes must keep the wiring of the runs, {self._wiring}: build a new model for another")
        self._codes = [Code(*code) for code in codes]

    @property
    def _costs(self) -> dict[str, float]:
        return {code.name: float(code.cost) for code in self.codes}

    @property
    def cost_(self) -> float:
        return float(sum(cost * self._count(name) for name, cost in self._costs.items()))

    def sample(self, n: int) -> Array:
        """A space-filling design, (n, d), in physical units."""
        n = _read_count(n, MAX_RUNS)
        return self._physical(space_filling(n, len(self._names), np.random.default_rng(self.seed)))

    def fit(self, X: ArrayLike, outputs: Mapping[str, ArrayLike] | None = None) -> Self:
        """Run every code at X, or take their recorded `outputs`, and fit to these and all earlier runs.

        A row at which a code gives NaN or inf goes no further. The others are finished and stored before a
        ValueError reports it, and the model can be used as it is.
        """
        X = _read_points(X, len(self._names), self._names)
        if (distinct := len(np.unique(X, axis=0))) < MIN_RUNS and not self.runs_:
            raise ValueError(f"X has {distinct} distinct rows: give at least {MIN_RUNS}")
        _report(self._run_network(X) if outputs is None else self._record(self._split(X, outputs)))
        self._refit()
        return self

    def predict(self, X: ArrayLike) -> Array:
        """The mean of Y_nest^lin, (n,) or (n, m) as the last code returns."""
        return self._evaluate(lambda values: (compose(self.nodes_, self._wiring, values),), X)[0]

    def posterior(self, X: ArrayLike, method: str = "linear") -> Posterior:
        """The output's mean and standard deviation: "linear" is Y_nest^lin, "monte_carlo" samples Y_nest."""

        def linear(values: dict[str, Array]) -> Posterior:
            effects = np.dstack(list(linearise(self.nodes_, self._wiring, values).values()))
            return Posterior(values[self._output], np.hypot.reduce(np.abs(effects), axis=2))

        if method == "linear":
            return Posterior(*self._evaluate(linear, X))
        if method != "monte_carlo":
            raise ValueError(f'method must be "linear" or "monte_carlo", not {method!r}')
        self._refit()
        columns = sum(len(node.processes) for node in self.nodes_.values())
        draws = stats.qmc.MultivariateNormalQMC(np.zeros(columns), seed=self.seed).random(64)
        draws = np.vstack([draws, -draws])  # mirrored, so that linear effects leave the mean alone
        return Posterior(*self._evaluate(lambda v: monte_carlo(self.nodes_, self._wiring, v, draws), X, len(draws)))

    def ask(self, n: int, strategy: str = "best") -> dict[str, Arguments]:
        """The next runs, as {code: arguments}: n in all for "best", n of each code for the other strategies.

        Where a code reads another, its argument is the other's predicted output. Nothing changes until tell.
        """
        n = _read_count(n, N_CANDIDATES)
        cloud, picks = self._plan(strategy, list(self._wiring))
        return self._arguments(cloud, list(islice(picks, n)))

    def tell(self, runs: Mapping[str, tuple[Sequence[ArrayLike], ArrayLike]]) -> Self:
        """Add runs, given as {code: (arguments, values)}, and refit once every code has three.

        Values that are NaN or inf go to failed_ and raise a ValueError, after all other runs are stored.
        """
        if not isinstance(runs, Mapping):
            raise ValueError(f"runs must be a dict, {{code: (arguments, values)}}, not a {type(runs).__name__}")
        _report(self._record(runs))
        if not self._starved():
            self._refit()
        return self

    def enrich(self, budget: float, strategy: str = "best") -> Self:
        """Run the codes where they help most, at a further cost of at most `budget`.

        "best" picks a code and a point at a time, "chained" a point for the whole network, and "clustering" each
        code's widest gap. Picks are run in batches, each ending in a refit once a code's runs grow by a quarter.
        """
        if not isinstance(budget, Real) or not 0 <= float(budget) < np.inf:
            raise ValueError(f"budget must be a finite cost, zero or more, not {budget!r}")
        self._refit()
        limit, whole = self.cost_ + budget * (1 + 1e-12), sum(self._costs.values())
        if budget > sum(cost * (MAX_RUNS - self._count(name)) for name, cost in self._costs.items()):
            raise ValueError(f"budget={budget} buys more than the {MAX_RUNS} runs that each code can hold: lower it")

        def can_run(name: str, planned: Counter[str]) -> bool:
            spent = self.cost_ + sum(self._costs[code] * count for code, count in planned.items())
            price = self._costs[name] if strategy == "best" else whole
            return spent + price <= limit and self._count(name) + planned[name] < MAX_RUNS

        while True:
            batch, planned, before = [], Counter[str](), self.cost_
            cloud, picks = self._plan(strategy, [name for name in self._wiring if can_run(name, planned)])
            for pick in picks:
                if not all(can_run(name, planned) for name in pick):
                    break
                batch.append(pick)
                planned.update(pick.keys())
                if any(count >= self._count(name) / 4 for name, count in planned.items()):
                    break
            if strategy == "chained":
                rows = [next(iter(pick.values())) for pick in batch]
                _report(self._run_network(np.column_stack([cloud[name][rows] for name in self._names])))
            else:
                for name, arguments in self._arguments(cloud, batch).items():
                    _report(self._run(name, arguments))
            if self.cost_ == before:
                return self
            self._refit()
            logger.info("ran %s: cost %g of %g", dict(planned), self.cost_, limit)

    def __repr__(self) -> str:
        runs = ", ".join(f"{name}: {self._count(name)} runs" for name in self._wiring)
        return f"NestedGP({len(self._names)} inputs; {runs}; cost {self.cost_:g})"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_codes": [code._replace(function=None) for code in self.codes]}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(self.__getstate__(), memo), _codes=list(self.codes))
        return twin

    # From runs to predictions

    def _refit(self) -> None:
        """Bring up to date each node whose runs have changed, or the scores of a curve that it reads."""
        if starved := self._starved():
            retry = ", or empty failed_ to try its points again" if self.failed_ else ""
            raise ValueError(
                f"the model is not fitted: each code needs runs at {MIN_RUNS} different arguments, but these have "
                f"fewer: {starved}. Call fit or tell with points at which their arguments differ{retry}"
            )
        for name, sources in self._wiring.items():
            counts = [self._count(code) for code in (name, *sources) if code == name or code in self._curves]
            if self._fitted_to.get(name) == counts:
                continue
            arguments, values = self.runs_[name]
            if name != self._output and _columns(values).shape[1] > MAX_VECTOR:
                units = column_units(values)
                axes = principal_axes(in_units(values, units))
                self._curves[name] = values.mean(axis=0), in_units(axes, units[:, None])
            spans = []
            for source, argument in zip(sources, arguments, strict=True):
                span = np.ptp(self._reduce(source, argument), axis=0)  # a curve's minor scores should stay minor
                spans.append(np.full_like(span, span.max()) if source in self._curves else span)
            X = self._features(name, arguments)
            _check_size(f"code {name!r}", *X.shape)
            self.nodes_[name] = Node(X, self._reduce(name, values), np.concatenate(spans), self.seed)
            self._fitted_to[name] = counts

    def _reduce(self, name: str, value: Array) -> Array:
        """A value as the nodes see it: (n, m), with scores in place of a curve that another code reads."""
        if name not in self._curves:
            return _columns(value)
        centre, projection = self._curves[name]
        return (value - centre) @ projection

    def _features(self, name: str, arguments: Arguments) -> Array:
        return np.hstack([self._reduce(*pair) for pair in zip(self._wiring[name], arguments, strict=True)])

    def _by_name(self, X: Array) -> dict[str, Array]:
        return {name: X[:, [j]] for j, name in enumerate(self._names)}

    def _evaluate(self, work: Callable[..., tuple[Array, ...]], X: ArrayLike, draws: int = 1) -> list[Array]:
        self._refit()
        X, shape = _read_points(X, len(self._names), self._names), self._shapes[self._output]
        width = max(map(self._count, self._wiring)) + 4 * sum(shape)  # the kernel, and a few copies of the output
        return in_chunks(lambda rows: work(self._by_name(rows)), X, width, shape, draws)

    # Choosing runs

    def _physical(self, u: Array) -> Array:
        return np.column_stack([law.ppf(column) for law, column in zip(self._laws, u.T, strict=True)])

    def _plan(self, strategy: str, names: list[str]) -> tuple[dict[str, Array], Iterator[dict[str, int]]]:
        """The value of every name over a fresh cloud, and the rows at which to run the named codes, best first."""
        if strategy not in ("best", "chained", "clustering"):
            raise ValueError(f'strategy must be "best", "chained" or "clustering", not {strategy!r}')
        self._refit()
        entropy = None if self.seed is None else [self.seed, sum(map(self._count, self._wiring))]
        u, weights = draw_cloud(len(self._names), np.random.default_rng(entropy))
        values = self._by_name(self._physical(u))
        effects = linearise(self.nodes_, self._wiring, values)
        cloud = {name: self._expand(name, values, strategy) for name in values}

        def locate(name: str, arguments: Arguments) -> Array:
            return self.nodes_[name].scale(self._features(name, arguments))

        x = {name: locate(name, tuple(cloud[source] for source in sources)) for name, sources in self._wiring.items()}
        ran = {name: locate(name, runs.arguments) for name, runs in self.runs_.items()}
        viable = np.ones(len(u), dtype=bool)  # a point nearer to a failure than to a finished run is given up
        for name, arguments in self.failed_.items():
            viable &= cdist(x[name], locate(name, arguments)).min(axis=1) >= cdist(x[name], ran[name]).min(axis=1)
        cloud = {name: value[viable] for name, value in cloud.items()}
        count = viable[:N_CANDIDATES].sum()  # the candidates are the first rows of the cloud
        candidates = {name: Candidates(x[name][viable][:count], ran[name]) for name in names if count}
        if strategy == "clustering":
            return cloud, clustering(candidates)

        # Each process's share of the variance at each point. A final vector has a process per output.
        units, reductions = self.nodes_[self._output].y_unit, {}
        for name in candidates:
            shares, node = in_units(effects[name], units[:, None]) ** 2, self.nodes_[name]
            shares = shares[:, :, 0] if name == self._output and len(node.processes) > 1 else shares.sum(axis=1)
            shares = (shares + TINY) * weights[:, None]  # with nothing to learn, still spread the runs out
            reductions[name] = VarianceReduction(node, x[name][viable], shares[viable], candidates[name])
        return cloud, best_i_optimal(reductions, self._costs) if strategy == "best" else chained_i_optimal(reductions)

    def _expand(self, name: str, values: dict[str, Array], strategy: str) -> Array:
        """A predicted value in the form that codes take: for a curve, all its samples in place of its scores."""
        if name not in self._curves:
            return values[name].reshape(-1, *self._shapes[name])
        arguments, recorded = self.runs_[name]
        node = Node(self._features(name, arguments), recorded, self.nodes_[name].x_unit, self.seed)
        curves, std, _ = node.predict(features(values, self._wiring[name]), with_std=True)
        if strategy != "chained":  # a smeared shock would teach the next code's GP nonsense, so pass on a real one
            blurred = np.mean(in_units(std, node.y_unit), axis=1) > 0.02  # unsure of it by 2% of its range
            curves[blurred] = recorded[cdist(values[name][blurred], self._reduce(name, recorded)).argmin(axis=1)]
        return curves

    def _arguments(self, cloud: dict[str, Array], picks: list[dict[str, int]]) -> dict[str, Arguments]:
        rows = {name: [pick[name] for pick in picks if name in pick] for name in self._wiring}
        return {name: tuple(cloud[source][rows[name]] for source in self._wiring[name]) for name in rows if rows[name]}

    # Running codes and keeping their runs

    def _count(self, name: str) -> int:
        return len(self.runs_.get(name, NO_RUNS).values)

    def _starved(self) -> dict[str, int]:
        return {name: self._count(name) for name in self._wiring if self._count(name) < MIN_RUNS}

    def _functions(self) -> dict[str, Callable[..., ArrayLike]]:
        functions = {code.name: code.function for code in self.codes if code.function is not None}
        if absent := [name for name in self._wiring if name not in functions]:
            raise ValueError(f"the codes {absent} have no function: set model.codes, or use outputs, ask and tell")
        return functions

    def _run_network(self, X: Array) -> list[str]:
        """Run each code on the true outputs of those before it. Rows at which one has failed go no further."""
        values, failures = dict(zip(self._names, X.T, strict=True)), []
        for name, sources in self._wiring.items():
            arguments = tuple(values[source] for source in sources)
            failures += self._run(name, arguments)
            known, outputs = self.runs_.get(name, NO_RUNS)
            index = {key: i for i, key in enumerate(_row_keys(known))}
            rows = np.array([index.get(key, -1) for key in _row_keys(arguments)], dtype=int)
            values = {source: value[rows >= 0] for source, value in values.items()} | {name: outputs[rows[rows >= 0]]}
        return failures

    def _run(self, name: str, arguments: Arguments) -> list[str]:
        """Call a code at the rows that it has not seen, and record the runs."""
        seen = {*_row_keys(self.failed_.get(name, ())), *_row_keys(self.runs_.get(name, NO_RUNS).arguments)}
        new = list({key: i for i, key in enumerate(_row_keys(arguments)) if key not in seen}.values())
        if not new:
            return []
        _check_size(f"code {name!r}", self._count(name) + len(new), 1)
        call, function = tuple(argument[new] for argument in arguments), self._functions()[name]
        try:
            output = function(*(argument.copy() for argument in call))
        except Exception as error:
            raise RuntimeError(f"code {name!r} raised {error!r} at {self._describe(name, call)}") from error
        except BaseException as interrupt:
            interrupt.add_note(f"code {name!r} was interrupted at {self._describe(name, call)}")
            raise
        return self._record({name: (call, output)})

    def _split(self, X: Array, outputs: Mapping[str, ArrayLike]) -> dict[str, Runs]:
        """Recorded runs of the whole network as runs of each code, at the rows where its arguments are finite."""
        if missing := [name for name in self._wiring if name not in outputs]:
            raise ValueError(f"outputs lacks the codes {missing}: give a dict with an array for every code")
        values, runs = dict(zip(self._names, X.T, strict=True)), {}
        for name, sources in self._wiring.items():
            values[name] = _read_output(name, outputs[name], len(X))
            ran = np.isfinite(np.column_stack([values[source] for source in sources])).all(axis=1)
            runs[name] = Runs(tuple(values[source][ran] for source in sources), values[name][ran])
        return runs

    def _record(self, runs: Mapping[str, Any]) -> list[str]:
        """Check all the runs, then store those that are new. Returns a line for each code that gave NaN or inf."""
        shapes, finished, failed, failures = dict(self._shapes), dict(self.runs_), dict(self.failed_), []
        for name, pair in runs.items():
            if name not in self._wiring:
                raise ValueError(f"{name!r} is not a code: the codes are {list(self._wiring)}")
            arguments, values = _read_runs(name, self._wiring[name], pair, shapes)
            good = np.isfinite(_columns(values)).all(axis=1)
            if good.any():
                old = (*finished[name].arguments, finished[name].values) if name in finished else None
                *merged, outputs = _merge(old, tuple(array[good] for array in (*arguments, values)))
                _check_size(f"code {name!r}", len(outputs), 1)
                finished[name] = Runs(tuple(merged), outputs)
            if not good.all():
                bad = tuple(argument[~good] for argument in arguments)
                failed[name] = _merge(failed.get(name), bad)
                failures.append(f"code {name!r} gave NaN or inf in {len(bad[0])} runs: {self._describe(name, bad)}")
            if name in failed:  # a point that has since given a value is no longer a failure
                done, points = set(_row_keys(finished.get(name, NO_RUNS).arguments)), failed.pop(name)
                if rows := [i for i, key in enumerate(_row_keys(points)) if key not in done]:
                    failed[name] = tuple(argument[rows] for argument in points)
        self._shapes, self.runs_, self.failed_ = shapes, finished, failed
        return failures

    def _describe(self, name: str, arguments: Arguments) -> str:
        texts = (np.array2string(argument, threshold=50, floatmode="unique") for argument in arguments)
        return ", ".join(f"{source}={text}" for source, text in zip(self._wiring[name], texts, strict=True))


def _report(failures: list[str]) -> None:
    if failures:
        raise ValueError(f"{'; '.join(failures)}. The other runs are kept; carry on, and these will be avoided")


# Reading the user's arguments


def _read_wiring(names: list[str], codes: Sequence[Code]) -> dict[str, tuple[str, ...]]:
    """The names that each code reads, upstream codes first and the output last."""
    if not isinstance(codes, Collection) or not all(isinstance(c, tuple | list) and len(c) in (3, 4) for c in codes):
        raise ValueError(f"codes must be a list of Code(name, function, inputs, cost), not {codes!r}")
    codes = [Code(*code) for code in codes]
    for name, function, sources, cost in codes:
        if not (function is None or callable(function)):
            raise ValueError(f"code {name!r} has the function {function!r}: give a callable or None")
        if not isinstance(sources, Collection) or isinstance(sources, set | frozenset):
            raise ValueError(f"code {name!r} reads {sources!r}: give a tuple of names, in the order of its arguments")
        if not isinstance(cost, Real) or not 0 < float(cost) < np.inf:
            raise ValueError(f"code {name!r} has cost {cost!r}: give a positive, finite number")
    known = Counter([*names, *(code.name for code in codes)])
    if duplicates := [name for name, count in known.items() if count > 1]:
        raise ValueError(f"duplicate names {duplicates}: give each input and code its own")
    wiring = {code.name: (code.inputs,) if isinstance(code.inputs, str) else tuple(code.inputs) for code in codes}
    for name, sources in wiring.items():
        if unknown := [source for source in sources if source not in known]:
            raise ValueError(f"code {name!r} reads unknown names {unknown}: choose among {list(known)}")
        _check_size(f"code {name!r}", 0, len(sources))
    try:
        order = list(graphlib.TopologicalSorter(dict(sorted(wiring.items()))).static_order())
    except graphlib.CycleError as error:
        raise ValueError(f"the codes form a loop, {' -> '.join(error.args[1])}: wrap it in one code") from None
    if len(ends := [name for name in wiring if all(name not in sources for sources in wiring.values())]) != 1:
        raise ValueError(f"exactly one code, the output, must be read by no other, but these are: {ends}")
    return {name: wiring[name] for name in order if name in wiring}


def _read_runs(name: str, sources: tuple[str, ...], pair: Any, shapes: dict[str, tuple[int, ...]]) -> Runs:
    """One code's (arguments, values) as arrays that agree with `shapes`, to which new shapes are added."""
    if not (isinstance(pair, Sequence) and len(pair) == 2 and isinstance(pair[0], Sequence)) or len(pair[0]) != len(
        sources
    ):
        raise ValueError(f"runs of code {name!r} must be (arguments, values), with a tuple of arrays for {sources}")
    arguments = tuple(
        _read_numbers(a, f"argument {s!r} of code {name!r}") for s, a in zip(sources, pair[0], strict=True)
    )
    n = len(arguments[0])
    values = _read_output(name, pair[1], n)
    for source, array in zip((*sources, name), (*arguments, values), strict=True):
        if len(array) == n and array.ndim < 3 and not np.isfinite(array).any() and 0 not in array.shape[1:]:
            continue  # no runs, or only failures, tell nothing of the shape
        expected = (n, *shapes.setdefault(source, array.shape[1:2]))
        if array.shape != expected or 0 in expected[1:]:
            raise ValueError(f"in {n} runs of code {name!r}, {source!r} has shape {array.shape}, not {expected}")
    return Runs(arguments, values)


def _read_output(name: str, output: Any, n: int) -> Array:
    """What a code gave in n runs, as floats. Unlike arguments, it may hold NaN or inf."""
    try:
        if np.iscomplexobj(output):
            raise TypeError("it is complex")
        values: Array = np.atleast_1d(np.ma.asarray(output, dtype=float).filled(np.nan))
    except (TypeError, ValueError) as error:
        raise ValueError(f"code {name!r} must give a rectangular array of real numbers: {error}") from None
    if len(values) != n or values.ndim > 2:
        raise ValueError(f"code {name!r} gave shape {values.shape}, not ({n},) or ({n}, m): give a row per run")
    return values
