"""The design of least cost whose risks are certified, and the runs that improve it.

On a small, fixed cloud of the random inputs, each risk's bound is a smooth constraint on a quantile of its margin. The
best design under those is checked on a large cloud, which corrects the constraints, until the two agree. A design is
held as u, the probabilities of its values under the chosen inputs' laws.
"""

import functools
from dataclasses import replace
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from uq_surrogates.answers.descent import PENALTY, Descent
from uq_surrogates.answers.events import Cloud, draw_cloud, find_event
from uq_surrogates.answers.integrals import N_REPLICATES, STUDENT
from uq_surrogates.answers.probability import DOUBT_POINTS, UNRESOLVED, Event, unseen_share
from uq_surrogates.answers.quantile import weighted_quantile
from uq_surrogates.answers.results import Result
from uq_surrogates.core.inputs import Inputs, quasi_uniform
from uq_surrogates.core.laws import REACH, Law, between, read_law
from uq_surrogates.core.model import Belief
from uq_surrogates.core.surface import Surface
from uq_surrogates.core.tables import Array, by_chunks, own_size, pick_from_row, read_numbers
from uq_surrogates.design.goals import EXPLORE, Goal, Question
from uq_surrogates.design.loop import N_EXPLORING

CERTAIN = float(special.ndtri(0.975))  # standard deviations: the certificate is the upper end of a 95% interval
SCREEN_POINTS = 32  # of the cloud on which many designs are screened,
CLOUD_POINTS = 192  # of the small cloud,
CHECK_POINTS = 2**14  # of the large one,
GOAL_POINTS = 2**11  # and of a goal
STEPS = (1e-5, 3e-3)  # of a finite difference at one point, and on a cloud, where it must pass over some jumps
SMOOTHING = 0.3  # a quantile on the small cloud is averaged over about this far to each side, in normal scores
LEAST_SPREAD = 0.01  # of a margin's usual size: the unit of its slack if it is not random
CUSHION = 0.005  # the slack that is aimed at, so that a near miss is still safe
AMPLE = 4  # a slack beyond which a margin's risk is too small to need points of its own
SETTLED = 3e-4  # of the cost's usual range: a gain that is not worth another check
MAX_CHECKS = 6
WORTH = 0.05  # of that range: an error in the cost that matters as much as an error of a risk by its whole bound
FAVOUR = 0.4  # the usual number of standard deviations by which a goal takes the errors in a design's favour
FOCUS = 1.5  # a design's weight in a goal falls as this power of its rank


class Demand(NamedTuple):
    """The arguments of `minimize`, checked."""

    over: list[int]
    scatter: dict[int, Law]  # of every chosen input; it may be 0
    bounds: Array  # (m - 1,): of the risks
    quantile: float | None


def read_demand(surface: Surface, over: Any, scatter: Any, risk: Any, quantile: Any) -> Demand:
    inputs = surface.inputs
    keys = range(surface.d) if over is None else [over] if isinstance(over, str) or not np.iterable(over) else over
    over = [inputs.position(key, "over") for key in keys]
    if not 0 < len(over) == len(set(over)):
        raise ValueError(f"over holds {keys!r}: name the inputs to choose, each once")
    if endless := [inputs.labels[j] for j in over if np.isinf(inputs.support[:, j]).any()]:
        raise ValueError(f"the inputs {endless} have no range to choose from: give them one, or leave them out of over")
    if scatter is not None and not hasattr(scatter, "items"):
        raise ValueError(f"scatter must be a dict of laws by input, not {scatter!r}")
    laws = dict.fromkeys(over, between(0, 0))
    for key, law in () if scatter is None else scatter.items():
        if (j := inputs.position(key, "scatter")) not in over:
            raise ValueError(f"scatter holds {key!r}, which is not chosen: add it to over, or give it a law in inputs")
        laws[j] = read_law(law, f"scatter[{key!r}]")
    if quantile is not None and not (isinstance(quantile, Real) and UNRESOLVED < float(quantile) < 1 - UNRESOLVED):
        raise ValueError(f"quantile must be one probability between 0 and 1, or None for the mean, not {quantile!r}")

    n_margins = surface.m - 1
    if risk is None and n_margins and np.less(*inputs.changed(laws).support).any():
        raise ValueError("risk is missing: give the most that each margin may fail, such as risk=0.01")
    risk = 0.5 if risk is None else risk
    bounds = read_numbers(pick_from_row(risk, surface.names[1:], "risk") if surface.names else risk, "risk")
    if bounds.shape not in ((1,), (n_margins,)) or (bounds < 10 * UNRESOLVED).any() or (bounds > 0.5).any():
        raise ValueError(f"risk must be one number from 1e-9 to 0.5, or one for each of {n_margins} margins: {risk!r}")
    return Demand(over, laws, np.resize(bounds, n_margins), None if quantile is None else float(quantile))


class Optimum(NamedTuple):
    value: float
    risks: Array


class Check(NamedTuple):
    """One design on the large cloud, which is made of independent replicates."""

    y: Array  # (n, m): the costs, and the margins
    errors: Array  # (n, m): one standard deviation, for the worse
    weights: Array  # (replicates, n / replicates): each row sums to 1
    quantile: float | None
    miscounted: Array  # (2, m): the standard errors that `probability` gives, downwards and upwards

    def estimates(self, z: float = 0) -> Array:
        """Each replicate's cost and risks, (replicates, m), if all errors are z standard deviations for the worse."""
        y = np.reshape(self.y + z * self.errors, (*self.weights.shape, -1))
        costs = y[..., :1]
        each = np.einsum("rn,rnm->rm", self.weights, np.dstack([costs, y[..., 1:] < 0]))
        if self.quantile:
            each[:, :1] = [weighted_quantile(*pair, self.quantile) for pair in zip(costs, self.weights, strict=True)]
        return each

    def end(self, z: float) -> Optimum:
        """Of the interval: the upper one if z is positive, and the estimate itself if it is 0.

        Around one design the errors may well have one sign. A risk's end is at least as far out as `probability`'s.
        """
        value = self.estimates().mean(axis=0)
        each = self.estimates(z)
        reach = np.maximum(np.abs(each.mean(axis=0) - value), abs(z) * self.miscounted[int(z > 0)])
        sampling = STUDENT * each.std(axis=0) / np.sqrt(N_REPLICATES - 1)
        end = value + np.sign(z) * np.hypot(reach, z * sampling)
        return Optimum(end[0], np.clip(end[1:] + np.sign(z) * UNRESOLVED, 0, 1))


class Trial(NamedTuple):
    miss: float  # the most by which a risk's upper end passes its bound, in normal scores
    cost: float  # as the search sees it
    u: Array
    check: Check


class Study:
    """A demand on one fit."""

    def __init__(self, surface: Surface, demand: Demand, rng: np.random.Generator) -> None:
        self.surface = surface
        self.model = surface.model
        self.demand = demand
        self.rng = rng
        self.chosen = Inputs(None, [surface.inputs.laws[j] for j in demand.over])
        self.others = surface.inputs.changed(demand.scatter)
        self.is_margin = np.arange(surface.m) > 0
        self.is_mean = ~self.is_margin & (demand.quantile is None)
        self.levels = np.r_[demand.quantile or 0.5, demand.bounds]  # of each output's quantile
        self.worse = np.where(self.is_margin, -1, 1)
        self.zeros = self.is_margin * self.model.event(np.full(surface.m, -np.inf), np.zeros(surface.m))[1]
        self.is_noisy = self.model.n_noises > 0 and not self.is_mean.all()
        random = np.r_[np.less(*self.others.support), np.full(self.model.n_noises, self.is_noisy)]
        self.axes = np.eye(surface.n_scores)[random]  # of the k scores that matter
        self.k = len(self.axes)
        self.centres = np.empty((0, self.k))
        self.offsets = np.zeros(surface.m)  # of the quantiles on the small cloud

    def scores(self, n: int) -> Cloud:
        """A cloud of about n points, or of one if nothing is random."""
        Z, weights = draw_cloud(n, self.centres, self.rng) if self.k else (np.empty((1, 0)), np.ones(1))
        return Cloud(Z @ self.axes, weights / weights.sum())

    def located(self, Z: Array) -> Array:
        """The inputs, less the design, and then the scores of the noise."""
        return np.c_[self.others.from_scores(Z[:, : self.surface.d]), Z[:, self.surface.d :]]

    def draw(self, n: int) -> None:
        """A new small cloud."""
        Z, self.weights = self.scores(n)
        self.W = self.located(Z)

    def placed(self, U: Array) -> Array:
        """What designs add to located points."""
        return self.chosen.ppf(U) @ np.eye(self.surface.n_scores)[self.demand.over]

    def laws(self, u: Array) -> dict[int, Law]:
        """Of the chosen inputs, at one design."""
        shifts = self.placed(u)[0]
        return {j: law.shifted(shifts[j]) for j, law in self.demand.scatter.items()}

    def belief(self, points: Array) -> Belief:
        """About new runs, with each margin measured from where it fails."""
        X, Z = np.hsplit(points, [self.surface.d])
        belief = self.model.belief(X)
        y = np.where(self.is_mean, belief.mean, self.model.run(X, Z)) if self.is_noisy else belief.mean
        return belief.moved_to(y - self.zeros)

    def outputs(self, points: Array) -> Array:
        """With their errors, `z` standard deviations for the worse."""

        def bound(points: Array) -> Array:
            belief = self.belief(points)
            return belief.mean + self.z * self.worse * belief.rms()

        return by_chunks(bound, points.reshape(-1, self.surface.n_scores), 4 * self.surface.width)

    def summary(self, U: Array) -> tuple[Array, Array]:
        """On the small cloud: the cost and each margin's quantile at its bound, (n, m), and their spreads."""
        weights = self.weights
        y = self.outputs(self.placed(U)[:, None] + self.W).reshape(len(U), len(weights), -1)
        order = np.argsort(y, axis=1)
        scores = special.ndtri(np.cumsum(weights[order], axis=1)[:, :-1].clip(0, 1)) - special.ndtri(self.levels)
        shares = np.diff(special.ndtr(scores / SMOOTHING), axis=1, prepend=0, append=1)
        means = weights @ y
        values = np.where(self.is_mean, means, np.sum(shares * np.take_along_axis(y, order, 1), axis=1))
        return values, weights @ np.abs(y - means[:, None])  # a variance may hang on one wild point

    def scaled(self, values: Array, spreads: Array) -> Array:
        """The cost, and the slacks: each margin's quantile in its own spread, like a reliability index."""
        slacks = (values + self.offsets) / np.hypot(spreads, LEAST_SPREAD * self.units) - CUSHION
        return np.where(self.is_margin, slacks, values / self.units)

    def descent(self) -> Descent:
        return Descent(lambda U: self.scaled(*self.summary(U)), self.chosen, STEPS[bool(self.k)])

    def search(self, z: Any) -> Descent:
        """From the most promising of many designs, which are screened on a very small cloud."""
        self.z = z
        self.draw(SCREEN_POINTS)
        U = quasi_uniform(DOUBT_POINTS // min(len(self.W), SCREEN_POINTS), len(self.demand.over), self.rng)
        values, spreads = self.summary(U)
        sizes = np.abs(values - ~self.is_margin * values.min(axis=0))
        self.units = np.where(np.median(sizes, axis=0) > 0, np.median(sizes, axis=0), own_size(sizes))
        self.draw(CLOUD_POINTS)
        descent = self.descent()
        descent.search(U, self.scaled(values, spreads), 1 + GOAL_POINTS // 4 // len(self.W), self.rng)
        return descent

    def centre(self, u: Array) -> None:
        """Crowd the clouds where that design fails, and beyond the quantile of its cost."""
        values, spreads = self.summary(u)
        matters = ~self.is_mean & (self.is_margin * values < AMPLE * spreads)[0]

        def margins(Z: Array) -> Array:
            y = self.outputs(self.placed(u) + self.located(Z @ self.axes)) - ~self.is_margin * values
            return np.where(self.levels > 0.5, -y, y)[:, matters]

        if self.k and matters.any():
            self.centres = find_event(margins, self.k, self.rng)
            self.draw(CLOUD_POINTS)

    def check(self, u: Array, Z: Array, weights: Array) -> Check:
        """The design on the large cloud. The offsets become those with which the small one agrees."""
        surface = replace(self.surface, inputs=self.surface.inputs.changed(self.laws(u)))
        never = np.full(surface.m, -np.inf)
        known = self.model.belief(surface.points(Z))
        belief = Event(surface, never, np.where(self.is_margin, self.zeros, np.inf)).belief(Z, known)
        y = np.where(self.is_mean, known.mean, belief.mean)
        errors = self.worse * belief.rms()
        shares = weights.ravel() / N_REPLICATES
        unseen = shares * unseen_share(surface, Z)

        def lowered(by: Array) -> Check:
            event = Event(surface, never, self.zeros + by)
            miscounted = event.miscounted(belief, shares) + np.outer([0, 1], unseen @ event.holds(belief.mean))
            return Check(y - event.below, errors, weights, self.demand.quantile, self.is_margin * miscounted)

        values, spreads = self.summary(u)
        reach = (np.abs(values) + AMPLE * (spreads + shares @ np.abs(errors)) + LEAST_SPREAD * self.units)[0]
        room = np.zeros(self.surface.m)  # by how much each margin could be lower, by bisection
        for step in 0.5 ** np.arange(13):
            room += step * reach * np.r_[0, np.sign(self.demand.bounds - lowered(room).end(CERTAIN).risks)]
        self.offsets = room - values[0]
        return lowered(0 * room)


class OptimumResult(Result):
    """`x` is the design, `value` its cost and `risks` its margins' chances to fail, under the surrogate.

    `success` says that the upper end of each risk's 95% interval is within its bound.
    """

    title = "Optimum"

    def __init__(self, study: Study, trial: Trial) -> None:
        surface, demand = study.surface, study.demand
        self.x = study.chosen.ppf(trial.u)[0]
        self.value, self.risks = trial.check.end(0)
        self.success = bool(trial.miss <= 0)
        self.labels = {"value": [["cost"]], "risks": [surface.labels[1:]]}
        self.question = Question.about(surface, functools.partial(optimum_goal, demand=demand, centres=study.centres))
        self._laws = study.laws(trial.u)
        self._check = trial.check

    def _ends(self, z: float) -> tuple[Optimum, Optimum]:
        return self._check.end(-z), self._check.end(z)

    def as_laws(self) -> dict[str, Any]:
        names = self.question.inputs.names
        return {"laws": {names[j] if names else j: law for j, law in self._laws.items()}}

    def _notes(self) -> list[str]:
        names = self.question.inputs.labels
        design = ", ".join(f"{names[j]} = {x:.6g}" for j, x in zip(self._laws, self.x, strict=True))
        return [f"design: {design}", f"success: {self.success}"]


def minimize(surface: Surface, over: Any, scatter: Any, risk: Any, quantile: Any) -> OptimumResult:
    demand = read_demand(surface, over, scatter, risk, quantile)
    study = Study(surface, demand, np.random.default_rng(surface.seed))
    u = study.search(CERTAIN).best[None]
    study.centre(u)
    Z, weights = zip(*(study.scores(CHECK_POINTS // N_REPLICATES) for _ in range(N_REPLICATES)), strict=True)

    trials: list[Trial] = []
    for _ in range(MAX_CHECKS):
        check = study.check(u, np.vstack(Z), np.array(weights))
        misses = special.ndtri(check.end(CERTAIN).risks.clip(max=1 - UNRESOLVED)) - special.ndtri(demand.bounds)
        descent = study.descent()
        trial = Trial(misses.max(initial=-np.inf), descent.visit(u)[0, 0], u, check)
        trials = sorted([trial, *trials], key=lambda each: (each.miss > 0, each.miss if each.miss > 0 else each.cost))
        best = trials[0]
        unsafe = next((each for each in trials if each.cost < best.cost), None)
        if unsafe and best.miss <= 0:  # at a jump the offsets overshoot, but a secant between the two does not
            share = (best.miss + CUSHION) / (best.miss - unsafe.miss)
            if share * (best.cost - unsafe.cost) > SETTLED:
                u = best.u + share * (unsafe.u - best.u)
                continue
        descent.refine()
        # An unsafe design misses by the cushion at least, so one that mends it gains about that much.
        enough = best.cost - SETTLED if trial.miss <= 0 else descent.merits[0] - PENALTY * CUSHION / 2
        if descent.merits.min() > enough:
            break
        u = descent.best[None]
    return OptimumResult(study, best)


def optimum_goal(surface: Surface, rng: np.random.Generator, demand: Demand, centres: Array) -> Goal:
    """The doubt about the designs that are best if the errors are in their favour, by a random amount.

    The designs that the search has tried are drawn by their rank, so that a batch has others to go on to.
    """
    study = Study(surface, demand, rng)
    if centres.shape[1] == study.k:
        study.centres = centres
    descent = study.search(-FAVOUR * rng.rayleigh())
    ranks = (rng.zipf(FOCUS, GOAL_POINTS) - 1) % len(descent.merits)
    designs = descent.tried[np.argsort(descent.merits)[ranks]]

    Z, weights = study.scores(GOAL_POINTS)
    rows = rng.permutation(GOAL_POINTS) % len(Z)
    weights = weights[rows] / weights[rows].sum()
    tails = np.minimum(study.levels, 1 - study.levels)
    farthest = min(CERTAIN - special.ndtri(tails.min()), REACH)  # that can change a risk
    points = study.placed(designs) + study.located(Z[rows].clip(-farthest, farthest))

    belief = study.belief(points)
    thresholds = ~study.is_margin * weighted_quantile(belief.mean, weights, study.levels[0])
    chance = belief.chance(-np.inf, thresholds)
    miscounts = np.where(belief.mean < thresholds, 1 - chance, chance) / tails
    costs = np.where(study.is_mean, belief.rms() / (WORTH * study.units), miscounts)
    costs /= 1 + weights @ costs

    X = np.vstack([surface.inputs.draw(N_EXPLORING, rng), points[:, : surface.d]])
    return Goal(X, np.pad(weights, (N_EXPLORING, 0)), lambda rows, belief: costs[rows - N_EXPLORING], EXPLORE / 2)
