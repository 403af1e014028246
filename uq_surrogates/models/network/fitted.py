"""A network whose nodes are fitted: a model of the results of some of its codes, side by side."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy import special
from scipy.spatial import KDTree

from nested_gp import Values, by_name
from uq_surrogates.core.coverage import uncovered_share
from uq_surrogates.core.dependence import Rows
from uq_surrogates.core.inputs import Inputs, quasi_uniform
from uq_surrogates.core.model import Belief, Model
from uq_surrogates.core.tables import TINY, Array, Mask, by_chunks, chunks, finite_rows, own_size, varies
from uq_surrogates.models.network.nodes import Emulated, Node
from uq_surrogates.models.network.paths import by_point, follow, own_errors

N_SURVEY = 512  # points that follow the laws, on which each result's shape and spread are found
N_DRAWS = 64  # of the noise or of the errors, and as many mirrored, so that linear effects leave the mean alone
UNKNOWN = 2.0  # the error bar where a code fails, in standard deviations of the result: wider than its whole spread
MOST_ERROR = 10  # times a formula's range: a larger error only says that the result is not known
FAINT = 0.02  # of a result's standard deviation: noise that is small enough to linearise

Rule = Callable[[Node, Array], Array]  # from a node and what it reads to its outputs


class Errors(NamedTuple):
    """Along each of k paths from n points."""

    weights: Array  # (k, n)
    offsets: Array  # (k, n, m): of the results from the prediction
    effects: Array  # (k, n, m, ...)
    departures: Array  # (k, n, c): of each costly code from its own prediction


def mirrored_scores(d: int, seed: int) -> Array:
    """Quasi-random normal scores, (2 N_DRAWS, d), with the mean 0 and the variance 1."""
    Z = special.ndtri(quasi_uniform(N_DRAWS, d + 1, np.random.default_rng(seed)))[:, :d]
    return np.vstack([Z, -Z]) / np.sqrt(np.mean(Z**2, axis=0))


def walk(nodes: Mapping[str, Node], values: Values, rule: Rule = lambda node, X: node.mean(X)) -> Values:
    """The values of the inputs, and the outputs of every node."""
    for name, node in nodes.items():
        values[name] = rule(node, node.read(values))
    return values


class Fitted(Model):
    """`nodes` are those that the `targets` need, upstream first. `survey` holds points that follow the `inputs`.

    The answers reach so far into the tails that they meet a negative value of almost any normal input. So where a
    formula has no value, the model takes that at the nearest point of the survey, and counts it as unknown.
    """

    def __init__(
        self, inputs: Inputs, nodes: Mapping[str, Node], targets: Sequence[str], survey: Array, seed: int
    ) -> None:
        self.inputs = inputs
        self.nodes = nodes
        self.targets = targets
        self.seed = seed
        self.costly = {name: node for name, node in nodes.items() if isinstance(node, Emulated)}
        self.formulas = nodes.keys() - self.costly.keys()
        self.own = own_errors(self.costly)
        self.Q = max((errors.stop for errors in self.own.values()), default=0)
        self.random = [name for name, node in self.costly.items() if node.n_noises]
        self.widths = [int(np.prod(nodes[name].shape)) for name in targets]
        self.m = sum(self.widths)
        self.width = len(inputs.laws) + self.m + sum(node.m for node in nodes.values())  # numbers at one point
        self.n_noises = len(self.random)
        self.n_errors = min((node.emulator.n_errors for node in self.costly.values()), default=1)
        self.has_borders = any(node.emulator.has_borders for node in self.costly.values())

        values = self.walk(survey)
        results = self.joined(values)
        self.survey = survey[finite_rows(results)]
        self.surveyed = results[finite_rows(results)]
        # A mean does not pass through a curved code, so loud noise upstream of one is averaged over.
        self.loud = [name for name in self.random if self._is_loud(name, values)]

    def _is_loud(self, name: str, values: Values) -> bool:
        node = self.costly[name]
        X = node.read(values)
        rows = finite_rows(X)
        if not rows.any() or not any(name in other.sources for other in self.nodes.values()):
            return False
        mean = values[name][rows]
        return bool(np.any(node.noise(X[rows], mean).mean(axis=0) > FAINT * mean.std(axis=0)))

    def walk(self, X: Array, *rule: Rule) -> Values:
        return walk(self.nodes, by_name(self.inputs.labels, X), *rule)

    def joined(self, values: Values) -> Array:
        """The whole results of the targets, (n, m), from the nodes' outputs."""
        lifts = ((self.nodes[name].lift, values[name]) for name in self.targets)
        return np.hstack([lift(value) if lift else value for lift, value in lifts])

    def composed(self, X: Array) -> Array:
        """The results with each code replaced by its mean, and NaN where a formula has no value."""
        return by_chunks(lambda X: self.joined(self.walk(X)), X, self.width)

    def _filled(self, X: Array, results: Array) -> Array:
        lacking = ~finite_rows(results)
        if lacking.any():
            if len(self.survey) == 0:
                names = ", ".join(map(repr, self.targets))
                raise ValueError(f"a known formula gives {names} no value anywhere under the inputs' laws: mend it")
            nearest = KDTree(self.locate(self.survey)).query(self.locate(X[lacking]))[1]
            results[lacking] = np.where(np.isnan(results[lacking]), self.surveyed[nearest], results[lacking])
        return results

    def _runs(self, X: Array, Z: Array, in_full: bool = False) -> Array:
        """Unless `in_full`, noise that is not loud is taken to be normal, which keeps its mean and its variance."""

        def run(node: Node, X: Array) -> Array:
            z = Z[:, [self.random.index(node.name)]] if node.n_noises else Z
            return node.run(X, z) if in_full or node.name in self.loud else Model.run(node, X, z)

        return self.joined(self.walk(X, run))

    def _over(self, X: Array, Z: Array, runs: Callable[[Array, Array], Array]) -> Array:
        """The mean and the standard deviation, (2, n, m), of runs at each point with each row of scores Z."""

        def moments(X: Array) -> Array:
            values = runs(X.repeat(len(Z), axis=0), np.tile(Z, (len(X), 1))).reshape(len(X), len(Z), self.m)
            masked = np.ma.masked_invalid(values)  # a draw may leave a formula's domain
            return np.ma.stack([masked.mean(axis=1), masked.std(axis=1)], axis=1).filled(np.nan)

        return by_chunks(moments, X, 16 * len(Z) * self.width).swapaxes(0, 1)

    @functools.cached_property
    def _noise_scores(self) -> Array:
        if self.loud:
            return mirrored_scores(self.n_noises, self.seed)
        return np.sqrt(self.n_noises) * np.vstack([np.eye(self.n_noises), -np.eye(self.n_noises)])

    def prediction(self, X: Array) -> Array:
        """The mean of a new run, and NaN where a formula has no value."""
        return self._over(X, self._noise_scores, self._runs)[0] if self.loud else self.composed(X)

    def mean(self, X: Array) -> Array:
        return self._filled(X, self.prediction(X))

    def run(self, X: Array, Z: Array) -> Array:
        return self._filled(X, self._runs(X, Z, in_full=True))

    def noise(self, X: Array, mean: Array) -> Array:
        if not self.random:
            return np.zeros_like(mean)
        return np.nan_to_num(self._over(X, self._noise_scores, self._runs)[1])

    def monte_carlo(self, X: Array) -> Array:
        """ŷ and the standard deviation of Y_nest, (2, n, m). Every point gets the same quasi-random draws."""
        own, Q = self.own, self.Q

        def realisations(X: Array, Z: Array) -> Array:
            def realise(node: Node, X: Array) -> Array:
                if not isinstance(node, Emulated):
                    return node.mean(X)
                for_part, for_noise = np.hsplit(
                    Z[:, Q:].reshape(len(Z), 2, len(own))[:, :, list(own).index(node.name)], 2
                )
                belief = node.belief(X)
                part = np.sum(belief.weights.cumsum(axis=0)[:-1] < special.ndtr(for_part), axis=0)[None]
                mean, std = (np.take_along_axis(each, part, 0)[0] for each in (belief.means, belief.stds))
                noise = node.run(X, for_noise) - belief.mean if node.n_noises else 0
                return mean + std * (Z[:, own[node.name]] @ node.emulator.mixing.T) + noise

            return self.joined(self.walk(X, realise))

        mean, std = self._over(X, mirrored_scores(Q + 2 * len(own), self.seed), realisations)
        return np.array([mean, np.hypot(std, self._unknown(X))])

    def _errors(self, X: Array, composed: Array, summary: Callable[[Array], Array]) -> Errors:
        """Those of the composed means at X, with a summary of the effects of the Q errors in place of them all."""
        pieces = []
        for rows in chunks(len(X), self.width * (1 + self.Q)):
            with np.errstate(over="ignore", invalid="ignore"):  # a steep formula may overflow on an unlikely path
                paths = follow(self.nodes, self.own, by_name(self.inputs.labels, X[rows]))
                points = rows.start + paths.points
                offsets = np.nan_to_num(self.joined(paths.values) - composed[points])
                lifts = ((self.nodes[name].lift, paths.effects[name]) for name in self.targets)
                effects = np.nan_to_num(np.hstack([lift.linear(each) if lift else each for lift, each in lifts]))
            most = self._most_error(composed[points])
            effects = summary(effects.clip(-most[..., None], most[..., None]))
            departures = np.reshape(list(paths.departures.values()), (len(self.costly), len(points))).T
            pieces.append((points, paths.weights, offsets.clip(-most, most), effects, departures))
        points, *arrays = map(np.concatenate, zip(*pieces, strict=True))
        return Errors(*(by_point(points, array) for array in arrays))

    def _most_error(self, results: Array) -> Array:
        """A secant across a steep formula, such as an exponential, could be of any size."""
        is_formula = np.repeat([name not in self.costly for name in self.targets], self.widths)
        size = np.ptp(self.surveyed, axis=0) + np.abs(results - self.surveyed[0])
        return np.where(is_formula & varies(self.surveyed), MOST_ERROR * size, np.inf)

    def belief(self, X: Array) -> Belief:
        composed = self._filled(X, self.composed(X))
        errors = self._errors(X, composed, lambda effects: np.hypot.reduce(effects, axis=2, initial=0))
        belief = Belief(composed, errors.weights[..., None], composed + errors.offsets, errors.effects)
        belief = belief._replace(stds=np.hypot(belief.stds, self._unknown(X)))
        return belief.moved_to(self.mean(X)) if self.loud else belief

    def errors(self, X: Array) -> Array:
        weights, offsets, effects, _ = self._errors(X, self._filled(X, self.composed(X)), lambda effects: effects)
        weights = weights[..., None]
        linear = np.sum(weights[..., None] * effects, axis=0)
        errors = np.dstack([linear, *np.sqrt(weights) * offsets, self._unknown(X) + TINY])
        return errors / np.hypot.reduce(errors, axis=2, keepdims=True) * self.belief(X).rms()[..., None]

    def variances(self, X: Array) -> Array:
        """What each of the c costly codes adds to the squared error of each result, (n, m, c), over its size."""
        codes = np.reshape([np.isin(range(self.Q), range(self.Q)[own]) for own in self.own.values()], (-1, self.Q or 1))
        units = own_size(self.surveyed)
        composed = self._filled(X, self.composed(X))
        errors = self._errors(X, composed, lambda effects: (effects / units[:, None]) ** 2 @ codes.T[: self.Q])
        causes = errors.departures / (errors.departures.sum(axis=2, keepdims=True) + TINY)
        squares = errors.effects + (errors.offsets / units)[..., None] ** 2 * causes[:, :, None]
        return np.sum(errors.weights[..., None, None] * squares, axis=0) + TINY

    @functools.cached_property
    def margin(self) -> Array:  # type: ignore[override]
        """The codes' own, each as far as its error counts."""
        if not self.costly:
            return np.ones(self.m)
        variances = self.variances(self.survey).sum(axis=0)
        margins = np.array([np.mean(node.emulator.margin) for node in self.costly.values()])
        return np.sqrt(variances.sum(axis=1) / (variances @ margins**-2.0))

    def failing(self, X: Array) -> Mask:
        """Where a result, (n, m), is expected to be missing, since a code that it needs fails or has no value."""

        def missing(X: Array) -> Mask:
            values = self.walk(X, lambda node, X: np.where(node.fails(X)[:, None], np.nan, node.mean(X)))
            return np.isnan(self.joined(values))

        if not self.formulas and not any(node.failures for node in self.costly.values()):
            return np.zeros((len(X), self.m), bool)
        return by_chunks(missing, X, self.width)

    def _unknown(self, X: Array) -> Array:
        return self.failing(X) * UNKNOWN * self.surveyed.std(axis=0)

    def error_points(self, inputs: Inputs, seed: int) -> Array:
        X = super().error_points(inputs, seed)
        known = ~self.failing(X).any(axis=1)
        return X[known] if known.any() else X

    def event(self, above: Array, below: Array) -> tuple[Array, Array]:
        above, below = np.array([above, below])
        for node, columns in self._final_emulators():
            above[columns], below[columns] = node.emulator.event(above[columns], below[columns])
        return above, below

    def resting(self, values: Array) -> Array:
        values = values.copy()
        for node, columns in self._final_emulators():
            values[..., columns] = node.emulator.resting(values[..., columns])
        return values

    def _final_emulators(self) -> Iterator[tuple[Emulated, slice]]:
        """The costly codes among the targets that are emulated whole, with their columns."""
        for name, width, end in zip(self.targets, self.widths, np.cumsum(self.widths), strict=True):
            if name in self.costly and not self.costly[name].lift:
                yield self.costly[name], slice(end - width, end)

    def locate(self, X: Array) -> Array:
        return self.inputs.straighten(X)

    def arguments(self, X: Array, *rule: Rule) -> Values:
        """What each costly code reads at the points X."""
        parts = []
        for rows in chunks(len(X), self.width):
            values = self.walk(X[rows], *rule)
            parts.append({name: node.read(values) for name, node in self.costly.items()})
        return {name: np.concatenate([part[name] for part in parts]) for name in self.costly}

    def runs_beyond(self, X: Array) -> Array:
        counts = [self.costly[name].runs_beyond(each) for name, each in self.arguments(X).items()]
        return np.min([super().runs_beyond(X), *counts], axis=0)

    def objection(self, inputs: Inputs, seed: int) -> str | None:
        X = inputs.draw(N_SURVEY, np.random.default_rng(seed))
        if share := self.failing(X).any(axis=1).mean():
            any_failed = any(node.failures for node in self.costly.values())
            where = "codes fail: see failed_" if any_failed else "a known formula has no value"
            return f"{share:.1%} of the laws lies where {where}"
        for name, points in self.arguments(X).items():
            emulator = self.costly[name].emulator
            met = emulator.inputs._replace(tables=(Rows(list(range(points.shape[1])), points),))
            if share := uncovered_share(emulator.table.X, met, seed):
                return f"{share:.1%} of the laws lies where code {name!r} has no runs: add some with enrich"
        return None
