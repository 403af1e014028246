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
from uq_surrogates.coverage import uncovered_share
from uq_surrogates.inputs import Inputs, quasi_uniform
from uq_surrogates.network.failures import FailureRegion
from uq_surrogates.network.logbook import Logbook, evaluate, finite_rows, split
from uq_surrogates.network.nodes import Emulated, Formula
from uq_surrogates.network.wiring import final_codes, leading_to
from uq_surrogates.runs import Shape
from uq_surrogates.tables import Array, Mask, by_chunks, varies

N_SURVEY = 512  # points that follow the laws, on which each result's shape, spread and mean error are found
UNKNOWN = 2.0  # the error bar where a code fails, in standard deviations of the result: wider than its whole spread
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
            return np.stack([realisations[code].mean(axis=1), realisations[code].std(axis=1)], axis=1)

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

    def posterior(self, code: str, X: Array, method: str = "linear") -> tuple[Array, Array]:
        """As `linear` or `monte_carlo`; but where a code is expected to fail, any usual value is as likely."""
        mean, std = self.linear(code, X) if method == "linear" else self.monte_carlo(code, X)
        if self.regions:
            failing = self.failing(code, X)
            std[failing] = np.hypot(std[failing], UNKNOWN * self.spread(code))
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

    def surface(self, code: str) -> Surface:
        """A code's result as the answers see it. Its error has no more independent parts than the least-run code's."""
        runs = [len(self.emulated[name].X) for name in leading_to(self.wiring, [code]) if name in self.emulated]

        def outlook(X: Array) -> Outlook:
            return Outlook.normal(*self.posterior(code, X))

        mean = functools.partial(self.mean, code)
        return Surface(self.inputs, mean, outlook, self.shape(code), min(runs, default=1), self.seed)

    def checked_surface(self, code: str) -> Surface:
        """The surface, after a warning if the runs cannot speak for all of its laws."""
        surface = self.surface(code)

        def mean(X: Array) -> Array:
            values = surface.mean(X)
            if not np.isfinite(values).all():
                point = dict(zip(self.names, X[~finite_rows(values)][0].tolist(), strict=True))
                raise ValueError(f"a known formula gives {code!r} no value at {point}: make it finite everywhere")
            return values

        failing = self.failing(code, self.survey).mean() if self.regions else 0
        costly = [name for name in leading_to(self.wiring, [code]) if name in self.emulated]
        uncovered = max(map(self._uncovered_share, costly), default=0)
        if not failing and not uncovered:
            return surface._replace(mean=mean)
        where = "codes fail: see failed_" if failing else "there are no runs: add some with enrich"
        warnings.warn(f"this is a guess, since {failing or uncovered:.1%} of the laws lies where {where}", stacklevel=3)
        return surface._replace(mean=mean, n_errors=1)

    def _uncovered_share(self, name: str) -> float:
        """The share of the laws that lies off a costly code's runs, in the network's inputs that it reads itself."""
        node = self.emulated[name]
        columns = dict(zip(self.wiring[name], split(node.X, node.shapes), strict=True))
        laws = {source: law for source, law in zip(self.names, self.inputs.laws, strict=True) if source in columns}
        if not laws:
            return 0
        X = np.unique(np.column_stack([columns[source] for source in laws]), axis=0)
        return uncovered_share(X, Inputs(list(laws), list(laws.values())), self.seed) if varies(X).any() else 0
