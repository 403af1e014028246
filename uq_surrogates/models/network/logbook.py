"""The runs and the failures of every code in a network.

Users see a code's arguments as a tuple with an array per name that it reads, each (n,) or (n, m). Everywhere else
they lie side by side in one array X, (n, d).
"""

import contextlib
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from nested_gp import Code, Values
from uq_surrogates.core.laws import Law
from uq_surrogates.core.repeats import MIN_POINTS
from uq_surrogates.core.runs import Runs, Shape, exact_keys, read_results
from uq_surrogates.core.tables import Array, finite_rows, read_numbers
from uq_surrogates.models.kriging.regression import MAX_RUNS
from uq_surrogates.models.network.wiring import Wiring, leading_to, read_target

Arguments = tuple[Array, ...]

SAME_DIGITS = 1e-5  # the relative rounding that a text file, or another way to find a quantile, leaves in a point
NUMBERS_SHOWN = 50  # of an argument, in a message


class CodeRuns(NamedTuple):
    arguments: Arguments
    values: Array


def split(X: Array, shapes: Sequence[Shape]) -> Arguments:
    """From arguments side by side to a tuple."""
    edges = np.cumsum([math.prod(shape) for shape in shapes])
    return tuple(part.reshape(len(X), *shape) for part, shape in zip(np.hsplit(X, edges[:-1]), shapes, strict=True))


def describe(sources: Sequence[str], arguments: Arguments) -> str:
    texts = [np.array2string(argument, threshold=NUMBERS_SHOWN, floatmode="unique") for argument in arguments]
    return ", ".join(f"{source}={text}" for source, text in zip(sources, texts, strict=True))


def call(code: Code, arguments: Arguments) -> Any:
    """The code's result on copies of the arguments. Whatever stops it names the code and the arguments."""
    if code.function is None:
        remedy = ", or use outputs, ask and tell" if code.cost else ", since a known formula is called, not emulated"
        raise ValueError(f"the codes {[code.name]} have no function: set model.codes{remedy}")
    try:
        return code.function(*(argument.copy() for argument in arguments))
    except Exception as error:
        raise RuntimeError(f"code {code.name!r} raised {error!r} at {describe(code.inputs, arguments)}") from error
    except BaseException as interrupt:
        interrupt.add_note(f"code {code.name!r} was interrupted at {describe(code.inputs, arguments)}")
        raise


def evaluate(formula: Code, arguments: Arguments, shape: Shape | None) -> Array:
    """A known formula's result, with NaN where it or an argument has no value. It is free, so nothing is kept."""
    given = finite_rows(np.column_stack(arguments))
    if not given.any():
        return np.full((len(given), *(shape or ())), np.nan)
    with np.errstate(all="ignore"):
        result = call(formula, tuple(argument[given] for argument in arguments))
    known = read_results(result, given.sum(), shape, f"code {formula.name!r}")
    values = np.full((len(given), *known.shape[1:]), np.nan)
    values[given] = np.where(np.isfinite(known), known, np.nan)
    return values


class Logbook:
    """A ledger of runs for each code, and the arguments at which each has failed, which users may clear."""

    def __init__(self, laws: Mapping[str, Law], wiring: Wiring) -> None:
        self.inputs = list(laws)
        self.wiring = wiring
        self.ledgers: dict[str, Runs] = {}
        self.failed: dict[str, Arguments] = {}
        self._unreported: dict[str, list[Array]] = {}
        self._argument_shapes: dict[str, Shape] = dict.fromkeys(laws, ())
        self._many_valued = {name for name, law in laws.items() if not law.discrete or len(law.values) >= MIN_POINTS}

    @property
    def shapes(self) -> dict[str, Shape]:
        """The shape of one value, for every name that has had one."""
        results = {name: ledger.y.shape[1:] for name, ledger in self.ledgers.items() if len(ledger)}
        return results | self._argument_shapes

    @property
    def runs(self) -> dict[str, CodeRuns]:
        ran = {name: self.ledgers[name] for name in self.wiring if self.count(name)}
        return {name: CodeRuns(self.split(name, ledger.X), ledger.y.copy()) for name, ledger in ran.items()}

    def count(self, name: str) -> int:
        return len(self.ledgers.get(name, ()))

    def count_failed(self, name: str) -> int:
        return len(self.failed[name][0]) if name in self.failed else 0

    def count_distinct(self, name: str) -> int:
        return len(set(exact_keys(self.ledgers[name].X))) if self.count(name) else 0

    def starved(self, costly: Collection[str]) -> dict[str, int]:
        """Those of the costly codes that have too few distinct runs for a fit, with their number.

        One is enough for a code that reads no input of many values: it may never meet more than a yes and a no.
        """
        least = {name: MIN_POINTS if self._many_valued.intersection(self.wiring[name]) else 1 for name in costly}
        return {name: self.count_distinct(name) for name in costly if self.count_distinct(name) < least[name]}

    def by_source(self, name: str, arguments: Arguments) -> Values:
        """A code's arguments by name, each (n, m)."""
        return {source: each.reshape(len(each), -1) for source, each in zip(self.wiring[name], arguments, strict=True)}

    def split(self, name: str, X: Array) -> Arguments:
        shapes = self.shapes
        return split(X, [shapes[source] for source in self.wiring[name]])

    def tried(self, name: str) -> Array:
        """The rows at which the code has finished or failed; of shape (0, 0) if there are none."""
        batches = [self.ledgers[name].X] if self.count(name) else []
        if name in self.failed:
            batches.append(np.column_stack(self.failed[name]))
        return np.vstack(batches) if batches else np.empty((0, 0))

    def untried(self, name: str, X: Array) -> Array:
        """The other rows of X, each once."""
        tried = set(exact_keys(self.tried(name)))
        rows = {key: i for i, key in enumerate(exact_keys(X)) if key not in tried}
        return X[list(rows.values())]

    def run(self, code: Code, arguments: Arguments) -> Array:
        """Call a code where it has not been tried. Returns its result at every row, NaN where there is none."""
        X = np.column_stack(arguments)
        given = finite_rows(X)
        if not given.any():
            return np.full(len(X), np.nan)
        self._argument_shapes = self._shapes_with(code.name, arguments)
        ledger = self._ledger(code.name, X)
        new = self.untried(code.name, X[given])
        self._check_room(code.name, new)
        self._note_failures(code.name, ledger.call(lambda X: call(code, self.split(code.name, X)), new))

        rows = ledger.find(X)
        values = np.full((len(X), *ledger.y.shape[1:]), np.nan)
        values[rows >= 0] = ledger.y[rows[rows >= 0]]
        return values

    def run_network(self, codes: Mapping[str, Code], X: Array) -> None:
        """Run each code on the true results of those before it. A row at which one fails goes no further that way."""
        self._walk(codes, X, lambda code, arguments: self.run(code, self._as_tried(code.name, arguments)))

    def add_table(self, codes: Mapping[str, Code], X: Array, outputs: Mapping[str, Any]) -> None:
        """Record runs of the whole network that were made elsewhere. Known formulas may be left out."""
        absent = [name for name in self.wiring if codes[name].cost and name not in outputs]
        if absent:
            raise ValueError(f"outputs lacks the codes {absent}: give a dict with an array for every code")
        runs = {}

        def look_up(code: Code, arguments: Arguments) -> Array:
            values = read_results(outputs[code.name], len(X), self.shapes.get(code.name), f"code {code.name!r}")
            given = finite_rows(np.column_stack(arguments))
            runs[code.name] = (tuple(argument[given] for argument in arguments), values[given])
            return values

        self._walk(codes, X, look_up)
        self.add(runs)

    def add(self, runs: Any) -> None:
        """Record {code: (arguments, values)}. All is checked before anything is kept."""
        if not isinstance(runs, Mapping):
            raise ValueError(f"runs must be a dict, {{code: (arguments, values)}}, not a {type(runs).__name__}")
        shapes = self.shapes
        checked = []
        for name, pair in runs.items():
            arguments = self._read_arguments(read_target(self.wiring, name), pair)
            if len(arguments[0]) == 0 and np.size(pair[1]) == 0:
                continue
            shapes = self._shapes_with(name, arguments, shapes)
            X = np.column_stack(arguments)
            values = read_results(pair[1], len(X), shapes.get(name), f"code {name!r}")
            if finite_rows(values).any():
                shapes[name] = values.shape[1:]
            self._check_room(name, X[finite_rows(values)])
            checked.append((name, X, values))

        self._argument_shapes = shapes
        for name, X, values in checked:
            self._note_failures(name, self._ledger(name, X).add(X, values))

    @contextlib.contextmanager
    def reporting_failures(self) -> Iterator[None]:
        """Let some work finish, then raise one error for all the runs that failed in it."""
        self._unreported = {}
        yield
        lines = []
        for name, batches in self._unreported.items():
            X = np.concatenate(batches)
            where = describe(self.wiring[name], self.split(name, X))
            lines.append(f"code {name!r} gave NaN or inf in {len(X)} runs (or no full row of real numbers): {where}")
        if lines:
            raise ValueError(f"{'; '.join(lines)}. The other runs are kept; carry on, and these will be avoided")

    def _walk(self, codes: Mapping[str, Code], X: Array, result: Callable[[Code, Arguments], Array]) -> None:
        """Visit the codes in order, with `result` for the costly ones, and the formulas that those read."""
        costly = [name for name in self.wiring if codes[name].cost]
        values = dict(zip(self.inputs, X.T, strict=True))
        for name, sources in leading_to(self.wiring, costly).items():
            arguments = tuple(values[source] for source in sources)
            code = codes[name]
            values[name] = result(code, arguments) if code.cost else evaluate(code, arguments, self.shapes.get(name))

    def _as_tried(self, name: str, arguments: Arguments) -> Arguments:
        """The arguments, in which a row that differs from a tried one only in its last digits becomes that one."""
        X = np.column_stack(arguments)
        tried = self.tried(name)
        if tried.shape[1:] != X.shape[1:]:
            return arguments
        units = np.ptp(tried, axis=0)
        scale = np.where(units > 0, units, np.inf)
        nearest = tried[cdist(X / scale, tried / scale, "chebyshev").argmin(axis=1)]
        same = np.abs(X - nearest) <= SAME_DIGITS * np.minimum(np.abs(nearest), units)
        return self.split(name, np.where(same.all(axis=1, keepdims=True), nearest, X))

    def _ledger(self, name: str, X: Array) -> Runs:
        return self.ledgers.setdefault(name, Runs(X.shape[1], f"code {name!r}"))

    def _read_arguments(self, name: str, pair: Any) -> Arguments:
        sources = self.wiring[name]
        paired = isinstance(pair, Sequence) and len(pair) == 2
        if not (paired and isinstance(pair[0], Sequence) and len(pair[0]) == len(sources)):
            raise ValueError(f"runs of code {name!r} must be (arguments, values), with a tuple of arrays for {sources}")
        labels = [f"argument {source!r} of code {name!r}" for source in sources]
        return tuple(map(read_numbers, pair[0], labels))

    def _shapes_with(self, name: str, arguments: Arguments, shapes: dict[str, Shape] | None = None) -> dict[str, Shape]:
        """The known shapes and those of the arguments, which must agree."""
        shapes = dict(shapes or self.shapes)
        n = len(arguments[0])
        for source, argument in zip(self.wiring[name], arguments, strict=True):
            expected = (n, *shapes.setdefault(source, argument.shape[1:2]))
            if argument.shape != expected or 0 in expected[1:]:
                raise ValueError(f"in {n} runs of code {name!r}, {source!r} has shape {argument.shape}, not {expected}")
        return shapes

    def _check_room(self, name: str, X: Array) -> None:
        new = self.ledgers[name].missing(X) if name in self.ledgers else np.unique(X, axis=0)
        total = self.count_distinct(name) + len(new)
        if total > MAX_RUNS:
            raise ValueError(f"code {name!r} would have {total} runs, but holds at most {MAX_RUNS}: use a subset")

    def _note_failures(self, name: str, X: Array) -> None:
        """Add these failures. A point that has also given a value is reported, but not avoided."""
        if len(X):
            self._unreported.setdefault(name, []).append(X)
        if name in self.failed:
            X = np.vstack([np.column_stack(self.failed[name]), X])
        X = self.ledgers[name].missing(X)
        if len(X):
            self.failed[name] = self.split(name, X)
        else:
            self.failed.pop(name, None)
