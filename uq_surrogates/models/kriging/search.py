"""The choice of a model: a radial kernel or one on a tree, with or without bends.

The likelihood has many optima, so several starts are tried, most of them built on an earlier result.
"""

import logging
from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import linkage
from scipy.spatial.distance import squareform

from uq_surrogates.core.tables import Array
from uq_surrogates.models.kriging.bends import bend, unbend
from uq_surrogates.models.kriging.kernels import Radial, Tree
from uq_surrogates.models.kriging.optimiser import Estimate, log_diagonal, optimise
from uq_surrogates.models.kriging.process import TINY, Factor, Model, Process, Sample

logger = logging.getLogger(__name__)

# The search sees the largest of three numbers of runs, up to a limit, or all if they are not many more.
SEARCH_RUNS = 100
SEARCH_RUNS_PER_INPUT = 12
SEARCH_SHARE = 0.3
MAX_SEARCH_RUNS = 600
NOT_MANY_MORE = 1.5
LOG_RUNS = 300  # a trial on as many runs takes long enough to be reported

FIRST_LOG_LENGTH = -1  # from the log diagonal of the runs' box
FIRST_LOG_NOISE = -6  # a standard deviation of 5% of the output's
RIPPLE_LOG_LENGTH = -0.3  # from the log spacing of the runs
PLANE_LOG_LENGTH = 1.5  # from the log diagonal: nearly a plane,
PLANE_LOG_NOISE = -2  # with much noise, which a start with little would fit as wiggles
SMOOTH = -1  # the log roughness of those two starts
ADDITIVE_COUPLING = -4  # a logit: 2% product
FAINT_NOISE = 0.1  # of the least variance that the other runs leave to a run
SOME_NOISE = 0.05  # a noise of this share of the squared error calls for a second look,
SECOND_LOG_LENGTH = -0.5  # from lengths of at most this, counted from the log diagonal,
SECOND_LOG_NOISE = -5  # and this much less log noise
Y_BENDS = np.arange(-7.0, 8)  # among which the one that best evens out a skewed output is sought
OTHER_BEND = 1.5  # a start this far from the bend already found may end elsewhere
N_PROBES = 32  # pairs of runs at which interactions are measured

# Leave-one-out errors, over the standard deviation:
MAY_HIDE_RIPPLES = 0.01
MAY_HIDE_TERMS = 0.05
NO_SKILL = 0.9  # bends that predict no better have only cornered one extreme run, and swing wildly around it

COMPLEXITY_WEIGHT = 0.6  # in the evidence; at Laplace's 1, errors on few runs were 8% larger
TOLERATED = 1.2  # times the simpler model's leave-one-out error, which is itself uncertain
MIN_RUNS_TO_DROP = 100  # fewer predict quickly enough, and show too little of what an input does
IDLE = 0.3  # of the error: effects this small add under 5% to it
HARMLESS = 1.03  # times the error
CLEAR_LEAD = 0.3  # per run, or in the log of the error: more runs or steps will not undo it


class Candidate(NamedTuple):
    estimate: Estimate
    error: float  # leave-one-out, over the standard deviation
    score: float  # minus the log evidence, per run

    def lead_over(self, simpler: "Candidate") -> float:
        """The lesser of the leads in evidence and in error.

        The evidence alone prefers a model that predicts most runs to ten digits and misses the rest. The error alone
        prefers many hyperparameters, which can fake it.
        """
        allowed = min(TOLERATED * simpler.error, NO_SKILL if self.estimate.bent else np.inf)
        return min(simpler.score - self.score, np.log(allowed / self.error))


def better(simpler: Candidate, rival: Candidate) -> Candidate:
    return rival if rival.lead_over(simpler) > 0 else simpler


def residuals_of_y(model: Model, y: Array, residuals: Array) -> Array:
    """Residuals of f at the runs, as residuals of y."""
    return y - unbend(bend(y, model.y_bend).value - residuals, model.y_bend).value


def left_out_error(model: Model, sample: Sample) -> float:
    """The RMS leave-one-out error of y, over its standard deviation."""
    residuals = residuals_of_y(model, sample.y, Process(model, sample).left_out()[0])
    return np.sqrt((np.mean(residuals**2, axis=0).sum() + TINY) / (sample.y.var(axis=0).sum() + TINY))


def trial(sample: Sample, start: Estimate) -> Candidate:
    n = len(sample.x)
    estimate = optimise(sample, start)
    error = left_out_error(estimate.model, sample)
    if n >= LOG_RUNS:
        logger.info("%s kernel on %d runs: leave-one-out error %.2g", type(start.model.kernel).__name__, n, error)
    return Candidate(estimate, error, (estimate.loss + COMPLEXITY_WEIGHT * estimate.complexity) / n)


def radial_start(d: int, log_length: float, log_roughness: float = 0, log_noise: float = FIRST_LOG_NOISE) -> Estimate:
    theta = np.r_[np.full(d, log_length), np.zeros(d), log_roughness, log_noise, 0]
    return Estimate(Model(Radial(), theta, d), bent=False)


def tree_start(estimate: Estimate, tree: Tree) -> Estimate:
    """The same lengths, bends, roughnesses and noise on a tree, every node of which is half sum and half product."""
    _, theta, d = estimate.model
    roughnesses = np.broadcast_to(estimate.model.settings[:d], d)
    theta = np.r_[theta[: 2 * d], roughnesses, np.zeros(2 * d - 2), theta[-2:]]
    return Estimate(Model(tree, theta, d), estimate.bent)


def with_faint_noise(sample: Sample, estimate: Estimate) -> Estimate:
    """A start for other runs than the estimate's own. A noise that has fallen to 0 has no gradient to come back by."""
    model = estimate.model
    factor = Factor(model, model.embed(sample.x)[0], sample.counts)
    theta = model.theta.copy()
    theta[-2] = max(theta[-2], np.log(FAINT_NOISE / factor.precision().diagonal().max() / factor.scale))
    return Estimate(model._replace(theta=theta), estimate.bent)


def find_tree(model: Model, sample: Sample, seed: int) -> Tree:
    """Join first the inputs that interact most in the model's mean, by average linkage.

    Inputs i and j interact as far as moving either one changes the slope along the other, relative to both slopes.
    """
    n, d = sample.x.shape
    unbent = model._replace(theta=np.append(model.theta[:-1], 0))
    process = Process(unbent, sample._replace(y=bend(sample.y, model.y_bend).value))  # its mean is f, not y
    here, there = sample.x[np.random.default_rng(seed).integers(n, size=(2, N_PROBES))]
    slopes = process.jacobian(here)
    moved = np.where(np.eye(d, dtype=bool)[:, None], there, here)  # (d, probes, d): one input at a time
    changes = process.jacobian(moved.reshape(-1, d)).reshape(d, *slopes.shape) - slopes
    relative = np.sqrt(np.mean(changes**2, axis=(1, 2)) / (np.mean(slopes**2, axis=(0, 1)) + TINY))
    interactions = squareform(relative * relative.T, checks=False)
    return Tree(linkage(interactions.max() - interactions, "average")[:, :2].astype(int))


def additive_start(sample: Sample, tree: Tree) -> Estimate:
    """Nearly a sum, at the best of a few short lengths.

    It sees an input whose effect has no trend, which a radial kernel drops, and ripples, which it takes for noise.
    """
    n, d = sample.x.shape
    settings = np.r_[np.zeros(d), np.full(d - 1, ADDITIVE_COUPLING), np.zeros(d - 1)]
    log_lengths = -np.arange(1, 1 + np.log(1 + n / d))  # down to what n / d runs resolve
    thetas = [np.r_[np.full(d, each), np.zeros(d), settings, FIRST_LOG_NOISE, 0] for each in log_lengths]
    models = [Model(tree, theta, d) for theta in thetas]
    return Estimate(min(models, key=lambda model: left_out_error(model, sample)), bent=False)


def second_look(sample: Sample, found: Candidate) -> Candidate:
    """If the error is put down to noise, start again with the inputs that were dropped.

    The first steps drop an input whose effect has no trend, and a long length has no gradient to come back by.
    """
    model = found.estimate.model
    if model.noise < SOME_NOISE * found.error**2:
        return found
    theta = model.theta.copy()
    theta[: model.d] = np.minimum(model.log_lengths, log_diagonal(sample.x) + SECOND_LOG_LENGTH)
    theta[-2] += SECOND_LOG_NOISE
    return better(found, trial(sample, Estimate(model._replace(theta=theta), found.estimate.bent)))


def search_bends(sample: Sample, straight: Candidate) -> Candidate:
    """The best with bends. For a skewed output they also start from the bend that makes it most nearly normal."""
    bent = trial(sample, straight.estimate._replace(bent=True))
    if bent.estimate.model.y_bend == 0:  # it may not move
        return bent
    values, slopes = bend(sample.y, Y_BENDS)  # (n, bends)
    normal = Y_BENDS[np.argmax(np.log(slopes).mean(axis=0) - np.log(values.std(axis=0) + TINY))]
    if abs(normal - bent.estimate.model.y_bend) < OTHER_BEND:
        return bent
    model = straight.estimate.model
    start = Estimate(model._replace(theta=np.r_[model.theta[:-2], FIRST_LOG_NOISE, normal]), bent=True)
    return better(bent, trial(sample, start))


def search_trees(sample: Sample, source: Candidate, seed: int) -> Candidate:
    """The best model on a tree, beginning with the interactions that a radial one shows."""
    first = find_tree(source.estimate.model, sample, seed)
    tree = trial(sample, tree_start(source.estimate, first))
    if tree.error > MAY_HIDE_TERMS:
        tree = better(tree, trial(sample, additive_start(sample, first)))
    if tree.score < source.score:  # a better mean shows the interactions better
        second = find_tree(tree.estimate.model, sample, seed)
        if second.groups != first.groups:
            tree = better(tree, trial(sample, tree_start(tree.estimate, second)))
    if not tree.estimate.bent:
        tree = better(tree, trial(sample, tree.estimate._replace(bent=True)))
    return tree


def search(sample: Sample, seed: int) -> list[Candidate]:
    """The best radial model and the best on a tree, unless one is far behind. Each step starts from an earlier one."""
    d = sample.x.shape[1]
    straight = trial(sample, radial_start(d, log_diagonal(sample.x) + FIRST_LOG_LENGTH))
    if straight.error > MAY_HIDE_TERMS:
        plane = radial_start(d, log_diagonal(sample.x) + PLANE_LOG_LENGTH, SMOOTH, PLANE_LOG_NOISE)
        straight = better(trial(sample, plane), straight)
    bent = search_bends(sample, straight)
    radial = better(straight, bent)
    if d == 1:
        return [radial]
    # Slight bends may only stand in for the structure that a radial kernel lacks, so the tree starts without them.
    source = second_look(sample, bent if bent.lead_over(straight) > CLEAR_LEAD else straight)
    radial = better(radial, source)
    tree = search_trees(sample, source, seed)
    if tree.lead_over(radial) > CLEAR_LEAD:
        return [tree]
    if radial.lead_over(tree) > CLEAR_LEAD:
        return [radial]
    return [radial, tree]


def without_idle_inputs(model: Model, sample: Sample) -> Model:
    """Infinite lengths for the inputs whose effects together are lost in the error, so that a tree predicts quicker."""
    n, d = sample.x.shape
    if n < MIN_RUNS_TO_DROP or isinstance(model.kernel, Radial):
        return model
    error = left_out_error(model, sample)
    slopes = Process(model, sample).jacobian(sample.x[:: 1 + n // N_PROBES])
    effects = np.mean(slopes**2, axis=0).sum(axis=0) * sample.x.var(axis=0) / sample.y.var(axis=0).sum()
    order = np.argsort(effects)[: d - 1]
    theta = model.theta.copy()
    theta[order[np.cumsum(effects[order]) < (IDLE * error) ** 2]] = np.inf
    pruned = model._replace(theta=theta)
    return pruned if left_out_error(pruned, sample) < HARMLESS * error else model


def choose(sample: Sample, seed: int) -> Estimate:
    """The best model of the sample. The search sees only its first runs, and the winners are then fitted to all."""
    n, d = sample.x.shape
    n_search = max(SEARCH_RUNS, SEARCH_RUNS_PER_INPUT * d, int(SEARCH_SHARE * n))
    n_search = min(n_search, MAX_SEARCH_RUNS)
    if n < NOT_MANY_MORE * n_search:
        n_search = n
    candidates = search(sample.take(slice(n_search)), seed)
    if n_search < n:
        candidates = [trial(sample, with_faint_noise(sample, each.estimate)) for each in candidates]
    chosen = better(candidates[0], candidates[-1])
    if chosen.error > MAY_HIDE_RIPPLES:
        chosen = better(chosen, trial(sample, radial_start(d, RIPPLE_LOG_LENGTH - np.log(n) / d, SMOOTH)))
    return chosen.estimate
