"""A network whose nodes are fitted: a model of the results of some of its codes, side by side."""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
from scipy import special

from nested_gp import Code, Values, by_name
from uq_surrogates.core.atoms import Atoms
from uq_surrogates.core.coverage import uncovered_share
from uq_surrogates.core.dependence import Rows
from uq_surrogates.core.inputs import Inputs, quasi_uniform
from uq_surrogates.core.model import Belief, Model
from uq_surrogates.core.runs import Shape
from uq_surrogates.core.tables import TINY, Array, Mask, by_chunks, chunks, own_size
from uq_surrogates.models.network.curves import Affine
from uq_surrogates.models.network.emulated import Emulated
from uq_surrogates.models.network.nodes import Formula, Node
from uq_surrogates.models.network.paths import Beliefs, by_point, follow

N_SURVEY = 512  # points that follow the laws, on which each result's shape and spread are found
N_DRAWS = 64  # of the Monte Carlo method, and as many mirrored, so that linear effects leave the mean alone
NOISE_DRAWS = 16  # likewise of loud noise
UNKNOWN = 2.0  # the error bar where a code fails, in standard deviations of the result: wider than its whole spread
STEEP_FORMULA = 30  # a result is steep if its range is this many times its median deviation

Rule = Callable[[Any, Array], Array]  # from a costly code's node and what it reads to its outputs


def mirrored_scores(n: int, d: int, seed: int) -> Array:
    """Quasi-random normal scores, (2 n, d), with the mean 0 and the variance 1."""
    Z = special.ndtri(quasi_uniform(n, d, np.random.default_rng(seed)))
    return np.vstack([Z, -Z]) / np.sqrt(np.mean(Z**2, axis=0))


class Fitted(Model):
    """`codes` are those that the `targets` need, upstream first. `shapes` are those of the values that are known."""

    def __init__(
        self,
        inputs: Inputs,
        codes: Sequence[Code],
        emulated: Mapping[str, Emulated],
        shapes: dict[str, Shape],
        targets: Sequence[str],
        seed: int,
    ) -> None:
        self.inputs = inputs
        self.names = inputs.names or []
        self.targets = targets
        self.seed = seed
        self.costly = {code.name: emulated[code.name] for code in codes if code.cost}
        self.lifts = {name: node.lift for name, node in self.costly.items() if node.lift}
        self.costly = {name: node.reading(self.lifts) for name, node in self.costly.items()}
        self.survey = inputs.draw(N_SURVEY, np.random.default_rng(seed))
        values = by_name(self.names, self.survey)
        self.nodes: dict[str, Node] = {}
        self.width = 0  # about how many numbers a walk holds at one point
        for code in codes:
            node = self.nodes[code.name] = self.costly.get(code.name) or Formula(code, shapes, self.lifts, values)
            X = node.read(values)
            shapes[code.name] = node.shape
            values[code.name] = node.mean(X)
            self.width += X.shape[1] + node.m

        self.surveyed = self.joined(values)
        self.m = self.surveyed.shape[1]
        self.width += self.m
        self.target_of = np.repeat(targets, [np.prod(shapes[name], dtype=int) for name in targets])  # each output
        self.formulas = self.nodes.keys() - self.costly.keys()
        self.fragile = self.formulas | {name for name, node in self.costly.items() if node.failures}
        emulators = [node.emulator for node in self.costly.values()]
        self.owners = np.repeat(np.arange(len(emulators)), [emulator.mixing.shape[1] for emulator in emulators])
        self.n_errors = min((emulator.n_errors for emulator in emulators), default=1)
        self.has_borders = any(emulator.has_borders for emulator in emulators)
        self.random = [name for name, node in self.costly.items() if node.n_noises]
        self.n_noises = len(self.random)
        # A mean does not pass through a curved code, so loud noise upstream of one is averaged over.
        self.loud = {name for code in codes for name in code.inputs if name in self.random and emulated[name].is_loud}

    @property
    def n_points(self) -> int:
        """Fewer than for one simulator, as a network takes longer to predict, and `enrich` asks in every round."""
        return min(super().n_points, 8 * N_SURVEY)

    # Predictions and new runs

    def walk(self, X: Array, rule: Rule = Emulated.mean) -> Values:
        """The values of the inputs, and the outputs of every node."""
        values = by_name(self.names, X)
        for name, node in self.nodes.items():
            values[name] = rule(node, node.read(values)) if name in self.costly else node.mean(node.read(values))
        return values

    def joined(self, values: Values, apply: Callable[[Affine, Array], Array] = Affine.__call__) -> Array:
        """The whole results of the targets, side by side, from the nodes' outputs."""
        lifts = self.lifts
        return np.hstack([apply(lifts[name], values[name]) if name in lifts else values[name] for name in self.targets])

    def composed(self, X: Array) -> Array:
        """The results, with each code replaced by its mean."""
        return by_chunks(lambda X: self.joined(self.walk(X)), X, self.width)

    def mean(self, X: Array) -> Array:
        return self._over_noise(X)[0] if self.loud else self.composed(X)

    def noise(self, X: Array, mean: Array) -> Array:
        return self._over_noise(X)[1] if self.random else np.zeros_like(mean)

    def run(self, X: Array, Z: Array, normal: Collection[str] = ()) -> Array:
        """The noise of some codes may be taken for `normal`, which keeps its mean and its variance."""

        def run(node: Emulated, X: Array) -> Array:
            z = Z[:, [name == node.name for name in self.random]]
            return Model.run(node, X, z) if node.name in normal else node.run(X, z)

        return self.joined(self.walk(X, run))

    def _over(self, X: Array, Z: Array, runs: Callable[[Array, Array], Array]) -> Array:
        """The mean and the standard deviation, (2, n, m), of the runs at each point with each row of scores Z."""

        def moments(X: Array) -> Array:
            values = runs(X.repeat(len(Z), axis=0), np.tile(Z, (len(X), 1))).reshape(len(X), len(Z), self.m)
            return np.stack([values.mean(axis=1), values.std(axis=1)], axis=1)

        return by_chunks(moments, X, len(Z) * max(self.width, N_DRAWS)).swapaxes(0, 1)

    def _over_noise(self, X: Array) -> Array:
        axes = np.sqrt(self.n_noises) * np.eye(self.n_noises)
        Z = mirrored_scores(NOISE_DRAWS, self.n_noises, self.seed) if self.loud else np.vstack([axes, -axes])
        return self._over(X, Z, functools.partial(self.run, normal=self.costly.keys() - self.loud))

    def monte_carlo(self, X: Array) -> Array:
        """ŷ and the standard deviation of Y_nest, (2, n, m). Every point gets the same quasi-random draws."""

        def realisations(X: Array, Z: Array) -> Array:
            columns = iter(Z.T)

            def realise(node: Emulated, X: Array) -> Array:
                belief = node.belief(X)
                mixing = node.emulator.mixing
                for_part, for_noise, *for_errors = islice(columns, 2 + mixing.shape[1])
                part = np.sum(belief.weights.cumsum(axis=0)[:-1] < special.ndtr(for_part)[:, None], axis=0)
                mean, std = (np.take_along_axis(each, part[None], 0)[0] for each in (belief.means, belief.stds))
                return mean + std * (mixing @ for_errors).T + node.run(X, for_noise[:, None]) - belief.mean

            return self.joined(self.walk(X, realise))

        Z = mirrored_scores(N_DRAWS, len(self.owners) + 2 * len(self.costly) + 1, self.seed)
        mean, std = self._over(X, Z, realisations)
        return np.array([mean, np.hypot(std, self._unknown(X))])

    # Errors

    def _most_error(self, results: Array) -> Array:
        """A secant across a steep formula could be of any size. Its whole range already says that nothing is known."""
        middle = np.median(self.surveyed, axis=0)
        usual = np.median(np.abs(self.surveyed - middle), axis=0)
        whole = np.ptp(self.surveyed, axis=0)
        is_steep = np.isin(self.target_of, list(self.formulas)) & (usual > 0) & (whole > STEEP_FORMULA * usual)
        return np.where(is_steep, whole + np.abs(results - middle), np.inf)

    def _errors(self, X: Array, composed: Array, summary: Callable[[Array], Array], belief_of: Beliefs) -> list[Array]:
        """By point and path, (k, n, ...): weights, offsets from the composed means, summarised effects, departures."""
        most = self._most_error(composed)
        pieces = []
        for rows in chunks(len(X), self.width * (1 + len(self.owners))):
            paths = follow(self.nodes, self.owners, by_name(self.names, X[rows]), belief_of)
            points = rows.start + paths.points
            limit = most[points]
            offsets = np.clip(self.joined(paths.values) - composed[points], -limit, limit)
            effects = np.clip(self.joined(paths.effects, Affine.linear), -limit[..., None], limit[..., None])
            pieces.append((points, paths.weights[:, None], offsets, summary(effects), paths.departures))
        points, *arrays = map(np.concatenate, zip(*pieces, strict=True))
        return [by_point(points, array) for array in arrays]

    def _belief(self, X: Array, belief_of: Beliefs) -> Belief:
        composed = self.composed(X)
        total = functools.partial(np.hypot.reduce, axis=2, initial=0)
        weights, offsets, stds, _ = self._errors(X, composed, total, belief_of)
        return Belief(composed, weights, composed + offsets, stds)

    def belief(self, X: Array) -> Belief:
        belief = self._belief(X, Emulated.belief)
        belief = belief._replace(stds=np.hypot(belief.stds, self._unknown(X)))
        return belief.moved_to(self.mean(X)) if self.loud else belief

    def tail_error(self, X: Array, mean: Array, thresholds: Array) -> Array:
        """That of every code, in either tail, wherever the result has set out towards a threshold."""

        def tails(node: Emulated, X: Array) -> Belief:
            mean = node.mean(X)
            ends = np.vstack([mean.min(axis=0), mean.max(axis=0)])
            return Belief.normal(mean, node.emulator.tail_error(X, mean, ends) * (not node.exact))

        middle = np.median(self.surveyed, axis=0)
        sides = np.where(np.isfinite(thresholds), np.sign(thresholds - middle), np.nan)
        return self._belief(X, tails).rms() * (np.sign(mean - middle) == sides[:, None]).any(axis=0)

    def errors(self, X: Array) -> Array:
        weights, offsets, effects, _ = self._errors(X, self.composed(X), np.asarray, Emulated.belief)
        linear = np.sum(weights[..., None] * effects, axis=0)
        errors = np.dstack([linear, np.sum(np.sqrt(weights) * offsets, axis=0), self._unknown(X) + TINY])
        return errors / np.hypot.reduce(errors, axis=2, keepdims=True) * self.belief(X).rms()[..., None]

    def variances(self, X: Array) -> Array:
        """What each of the c costly codes adds to the squared error of each result, (n, m, c), over its size."""
        owned = self.owners[:, None] == np.arange(len(self.costly))
        units = own_size(self.surveyed)[:, None]
        weights, offsets, linear, departures = self._errors(
            X, self.composed(X), lambda effects: (effects / units) ** 2 @ owned, Emulated.belief
        )
        causes = departures / (departures.sum(axis=2, keepdims=True) + TINY)
        squares = linear + (offsets[..., None] / units) ** 2 * causes[:, :, None]
        return np.sum(weights[..., None] * squares, axis=0) + TINY

    @functools.cached_property
    def margin(self) -> Array:  # type: ignore[override]
        """The codes' own, each as far as its error counts."""
        variances = self.variances(self.survey[: N_SURVEY // 4]).sum(axis=0)
        margins = np.array([np.mean(node.emulator.margin) for node in self.costly.values()])
        return np.sqrt((variances.sum(axis=1) + TINY) / (variances @ margins**-2.0 + TINY))

    def fails(self, values: Values, among: Collection[str]) -> dict[str, Mask]:
        """Where each code of a walk is expected to give no result, because one of these does not."""
        fails = {name: np.zeros(len(value), bool) for name, value in values.items()}
        for name, node in self.nodes.items():
            own = node.fails(node.read(values)) if name in among else fails[name]
            fails[name] = np.any([own, *(fails[source] for source in node.sources)], axis=0)
        return fails

    def failing(self, X: Array, among: Collection[str]) -> Mask:
        """The same for each output, (n, m)."""

        def failing(X: Array) -> Mask:
            fails = self.fails(self.walk(X), among)
            return np.column_stack([fails[name] for name in self.target_of])

        return by_chunks(failing, X, self.width) if among else np.zeros((len(X), self.m), bool)

    def _unknown(self, X: Array) -> Array:
        return self.failing(X, self.fragile) * UNKNOWN * self.surveyed.std(axis=0)

    def error_points(self, inputs: Inputs, seed: int) -> Array:
        X = inputs.draw(super().n_points, np.random.default_rng(seed))
        known = ~self.failing(X, self.fragile).any(axis=1)
        return X[known] if known.any() else X

    # What else the answers ask

    @functools.cached_property
    def atoms(self) -> Atoms:
        """A formula rests on its values exactly, so a threshold on one moves only by a hair."""
        return Atoms(self.surveyed, self.surveyed[None])

    def event(self, above: Array, below: Array) -> tuple[Array, Array]:
        low, high = super().event(above, below)
        for emulator, columns in self._own_emulators():
            low[columns], high[columns] = emulator.event(above[columns], below[columns])
        return low, high

    def resting(self, values: Array) -> Array:
        values = values.copy()
        for emulator, columns in self._own_emulators():
            values[..., columns] = emulator.resting(values[..., columns])
        return values

    def _own_emulators(self) -> Iterator[tuple[Model, Mask]]:
        """Those of the targets that are emulated whole, with their columns."""
        for name in self.costly.keys() & set(self.targets) - self.lifts.keys():
            yield self.costly[name].emulator, self.target_of == name

    def locate(self, X: Array) -> Array:
        return self.inputs.straighten(X)

    def runs_beyond(self, X: Array) -> Array:
        def fewest(X: Array) -> Array:
            values = self.walk(X)
            counts = [node.emulator.runs_beyond(node.read(values)) for node in self.costly.values()]
            return np.min([Model.runs_beyond(self, X), *counts], axis=0)

        return by_chunks(fewest, X, self.width)

    def objection(self, inputs: Inputs, seed: int) -> str | None:
        X = inputs.draw(N_SURVEY, np.random.default_rng(seed))
        if share := self.failing(X, self.fragile).any(axis=1).mean():
            where = "codes fail: see failed_" if self.fragile - self.formulas else "a known formula has no value"
            return f"{share:.1%} of the laws lies where {where}"
        values = self.walk(X)
        for name, node in self.costly.items():
            points = node.read(values)
            met = node.emulator.inputs._replace(tables=(Rows(list(range(points.shape[1])), points),))
            if share := uncovered_share(node.emulator.table.X, met, seed):
                return f"{share:.1%} of the laws lies where code {name!r} has no runs: add some with enrich"
        return None
