"""A network whose nodes are fitted: its predictions, their errors, and what the answers ask of it."""

import functools
import math
import warnings
from collections.abc import Collection, Mapping
from itertools import islice

import numpy as np
from scipy import special

from nested_gp import Code, Network, Node, arguments, compose, linearise, realise
from uq_surrogates.answers.surface import Outlook, Surface
from uq_surrogates.core.coverage import uncovered_share
from uq_surrogates.core.inputs import Inputs, quasi_uniform
from uq_surrogates.core.runs import Shape
from uq_surrogates.core.tables import Array, Mask, by_chunks, finite_rows, varies
from uq_surrogates.models.network.failures import FailureRegion
from uq_surrogates.models.network.logbook import Logbook, evaluate, split
from uq_surrogates.models.network.nodes import Emulated, Formula
from uq_surrogates.models.network.wiring import final_codes, leading_to

N_SURVEY = 512  # points that follow the laws, on which each result's shape, spread and mean error are found
UNKNOWN = 2.0  # the error bar where a code fails, in standard deviations of the result: wider than its whole spread
INWARDS = np.linspace(0.95, 0, 20)  # the shares of its distance from the centre that a point without a value tries
N_DRAWS = 64  # of the Monte Carlo method, and as many mirrored, so that linear effects leave the mean alone


class Fitted:
    """The nodes of the costly codes, joined by the known formulas. Points X are (n, d), and results (n, m)."""

    def __init__(
        self, inputs: Inputs, codes: Mapping[str, Code], logbook: Logbook, emulated: Mapping[str, Emulated], seed: int
    ) -> None:
        self.inputs = inputs
        self.names = logbook.inputs
        self.wiring = logbook.wiring
        self.emulated = emulated
        self.seed = seed
        self.survey = inputs.draw(N_SURVEY, np.random.default_rng(seed))
        self.regions = {
            name: FailureRegion(emulated[name], np.column_stack(failures), seed)
            for name, failures in logbook.failed.items()
            if name in emulated
        }
        self._codes = codes
        self._shapes = logbook.shapes
        self._formulas: dict[str, Formula] = {}

    def network(self, targets: Collection[str], whole: bool = False) -> Network:
        """The part that these codes need. Unless `whole`, a curve that only emulators read stays a skeleton."""
        wiring = leading_to(self.wiring, targets)
        needed_whole = set(targets).union(*(wiring[name] for name in wiring if whole or name not in self.emulated))
        lifts = {name: node.lift for name, node in self.emulated.items() if name not in needed_whole}
        nodes: dict[str, Node] = {}
        for name, sources in wiring.items():
            if name in self.emulated:
                nodes[name] = self.emulated[name].narrowed(name in lifts, [lifts.get(source) for source in sources])
            else:
                nodes[name] = self._formula(name)
        return Network(self.names, wiring, nodes)

    def shape(self, name: str) -> Shape:
        """That of one value of an input or a code."""
        return self._shapes[name] if name in self.names or name in self.emulated else self._formula(name).shape

    def _formula(self, name: str) -> Formula:
        """A formula's node. It is made on first use, by a call that shows the shape of its result."""
        if name not in self._formulas:
            sources = self.wiring[name]
            shapes = [self.shape(source) for source in sources]
            X = arguments(compose(self.network(sources), self.survey), sources)
            shape = evaluate(self._codes[name], split(X, shapes), self._shapes.get(name)).shape[1:]
            self._formulas[name] = Formula(self._codes[name], shapes, shape)
        return self._formulas[name]

    def width(self, network: Network) -> int:
        """How many numbers the means of a network hold at one point."""
        width = len(self.names)
        for name, node in network.nodes.items():
            narrow = isinstance(node, Emulated) and node.lift is None
            width += len(self.emulated[name].columns) if narrow else math.prod(self.shape(name))
        return width

    def count_errors(self, network: Network) -> int:
        """Q, the number of independent errors in a network."""
        return sum(self.emulated[name].n_errors for name in network.wiring if name in self.emulated)

    def mean(self, code: str, X: Array) -> Array:
        """The composed means."""
        network = self.network([code])
        return by_chunks(lambda rows: compose(network, rows)[code], X, self.width(network))

    def spread(self, code: str) -> Array:
        """The standard deviation of a code's predictions under the laws, (m,)."""
        predicted = self.mean(code, self.survey)
        predicted = predicted[finite_rows(predicted)]
        if len(predicted) == 0:
            return np.zeros(predicted.shape[1])
        return np.where(varies(predicted), predicted.std(axis=0), 0)

    def linear(self, code: str, X: Array) -> Array:
        """The mean and the standard deviation of Y_nest^lin, (2, n, m)."""
        return self._linear(self.network([code]), code, X)

    def _linear(self, network: Network, code: str, X: Array) -> Array:
        def moments(rows: Array) -> Array:
            linear = linearise(network, rows)
            return np.stack([linear.means[code], linear.std(code)], axis=1)

        return by_chunks(moments, X, self.width(network) * (1 + self.count_errors(network))).swapaxes(0, 1)

    def monte_carlo(self, code: str, X: Array) -> Array:
        """ŷ and the standard deviation of Y_nest, (2, n, m). Every point gets the same quasi-random draws."""
        network = self.network([code])
        Q = self.count_errors(network)
        draws = special.ndtri(quasi_uniform(N_DRAWS, Q + 1, np.random.default_rng(self.seed)))
        draws = np.vstack([draws, -draws])
        draws /= draws.std(axis=0)

        def moments(rows: Array) -> Array:
            columns = iter(range(Q))
            realisations = realise(network, rows, len(draws), lambda shape: draws[:, list(islice(columns, shape[1]))])
            values = np.ma.masked_invalid(realisations[code])  # a draw may leave a formula's domain
            return np.ma.stack([values.mean(axis=1), values.std(axis=1)], axis=1).filled(np.nan)

        return by_chunks(moments, X, len(draws) * self.width(network) * (1 + Q)).swapaxes(0, 1)

    def failing(self, code: str, X: Array) -> Mask:
        """The points at which this code, or one that it needs, is expected to give no result."""
        network = self.network([code], whole=bool(self.regions))

        def fails(rows: Array) -> Mask:
            means = compose(network, rows)
            failing = ~finite_rows(means[code])
            for name in self.regions.keys() & network.wiring.keys():
                failing |= self.regions[name].holds(arguments(means, network.wiring[name]))
            return failing

        return by_chunks(fails, X, self.width(network))

    def posterior(
        self, code: str, X: Array, method: str = "linear", unknown: Mask | bool = False
    ) -> tuple[Array, Array]:
        """As `linear` or `monte_carlo`; but in the `unknown` rows, and where a code fails, any usual value will do."""
        mean, std = self.linear(code, X) if method == "linear" else self.monte_carlo(code, X)
        if self.regions:
            unknown = unknown | self.failing(code, X)
        if np.any(unknown):
            std[unknown] = np.hypot(std[unknown], UNKNOWN * self.spread(code))
        return mean, std

    @functools.cached_property
    def error(self) -> float:
        """The expected RMS error over the standard deviation, where the codes have a result; the RMS over columns."""
        squares: list[float] = []
        for code in final_codes(self.wiring):
            network = self.network([code])
            frank = {name: node.frank() for name, node in network.nodes.items() if isinstance(node, Emulated)}
            X = self.survey[~self.failing(code, self.survey)]
            std = self._linear(network._replace(nodes={**network.nodes, **frank}), code, X)[1]
            error = np.sqrt(np.mean(std**2, axis=0)) if len(X) else np.ones(std.shape[1])
            spread = self.spread(code)
            counted = spread > 0 if spread.any() else error > 0  # constant columns count only if all are
            squares.extend((error[counted] / np.hypot(spread, error)[counted]) ** 2)
        return float(np.sqrt(np.mean(squares or 0)))

    def with_value(self, code: str, X: Array) -> tuple[Array, Array]:
        """The points and their means; but one at which a formula has no value moves inwards until it has one.

        The answers reach so far into the tails that they meet a negative value of almost any normal input.
        """
        mean = self.mean(code, X)
        lacking = ~finite_rows(mean)
        if not lacking.any():
            return X, mean
        valid = self.inputs.to_scores(self.survey)[finite_rows(self.mean(code, self.survey))]
        if len(valid) == 0:
            raise ValueError(f"a known formula gives {code!r} no value anywhere under the inputs' laws: mend it")
        centre = valid[np.linalg.norm(valid, axis=1).argmin()]
        moved = X.copy()
        for share in INWARDS:
            moved[lacking] = self.inputs.from_scores(centre + share * (self.inputs.to_scores(X[lacking]) - centre))
            mean[lacking] = self.mean(code, moved[lacking])
            lacking = ~finite_rows(mean)
            if not lacking.any():
                break
        return moved, mean

    def surface(self, code: str) -> Surface:
        """A code's result as the answers see it. Its error has no more independent parts than the least-run code's."""
        runs = [len(self.emulated[name].X) for name in leading_to(self.wiring, [code]) if name in self.emulated]

        def mean(X: Array) -> Array:
            return self.with_value(code, X)[1]

        def outlook(X: Array) -> Outlook:
            moved, _ = self.with_value(code, X)
            return Outlook.normal(*self.posterior(code, moved, unknown=(moved != X).any(axis=1)))

        return Surface(self.inputs, mean, outlook, self.shape(code), min(runs, default=1), self.seed)

    def checked_surface(self, code: str) -> Surface:
        """The surface, after a warning if the runs cannot speak for all of its laws."""
        surface = self.surface(code)
        failing = self.failing(code, self.survey).mean()
        costly = [name for name in leading_to(self.wiring, [code]) if name in self.emulated]
        uncovered = max(map(self._uncovered_share, costly), default=0)
        if not failing and not uncovered:
            return surface
        where = "there are no runs: add some with enrich"
        if failing:
            where = "codes fail: see failed_" if self.regions else "a known formula has no value"
        warnings.warn(f"this is a guess, since {failing or uncovered:.1%} of the laws lies where {where}", stacklevel=3)
        return surface._replace(n_errors=1)

    def _uncovered_share(self, name: str) -> float:
        """The share of the laws that lies off a costly code's runs, in the network's inputs that it reads itself."""
        node = self.emulated[name]
        columns = dict(zip(self.wiring[name], split(node.X, node.shapes), strict=True))
        laws = {source: law for source, law in zip(self.names, self.inputs.laws, strict=True) if source in columns}
        if not laws:
            return 0
        X = np.unique(np.column_stack([columns[source] for source in laws]), axis=0)
        return uncovered_share(X, Inputs(list(laws), list(laws.values())), self.seed) if varies(X).any() else 0
