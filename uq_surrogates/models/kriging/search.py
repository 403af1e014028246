"""The choice of a model: a radial kernel, one with a ridge or one on a tree, with or without bends.

Each candidate starts from a simpler one. The likelihood also has optima that put ripples, or an effect with no trend,
down to noise, so a poor fit is tried again from short lengths.
"""

import logging
from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import linkage
from scipy.spatial.distance import squareform

from uq_surrogates.models.kriging.bends import bend
from uq_surrogates.models.kriging.kernels import Radial, Ridge, Tree
from uq_surrogates.models.kriging.optimiser import Y_BEND, Estimate, log_diagonal, optimise
from uq_surrogates.models.kriging.process import EPS, FLOOR, Parameters, Process, Sample, rms

logger = logging.getLogger(__name__)

SEARCH_RUNS = 100, 600  # the least and the most runs that the search sees. In between, it sees
SEARCH_RUNS_PER_INPUT = 12  # these, or
SEARCH_SHARE = 0.3  # this share of all
REGROWTH = 1.5  # the factor by which the runs may grow before a choice is in doubt

MUCH_NOISE = -2  # the log noise of the first start: it can fall from there, but would not rise from near 0
LITTLE_NOISE = -6  # that of the starts from short lengths
FAINT_NOISE = 0.1  # of the least variance that the other runs leave to a run
WEAK_COUPLING = -4  # a logit: 2% product
SKEW_GAIN = 0.05  # in log likelihood per run, which a bend would gain if the runs were independent
N_PROBES = 32  # pairs of runs at which interactions are measured

# Leave-one-out errors, over the standard deviation:
POOR_FIT = 0.02  # may hide what short lengths would show
NO_SKILL = 0.9  # bends that predict no better have only cornered one extreme run, and swing wildly around it

COMPLEXITY_WEIGHT = 0.6  # in the evidence; at Laplace's 1, errors on few runs were 8% larger
ERROR_MARGIN = 1.2  # times the simpler model's leave-one-out error, which is itself uncertain
CLEAR_LEAD = 0.3  # per run, or in the log of the error: more runs or steps will not undo it
IDLE = 0.3  # of the error: effects this small add under 5% to it


class Candidate(NamedTuple):
    estimate: Estimate
    error: float  # leave-one-out, over the standard deviation
    score: float  # minus the log evidence, per run

    def lead_over(self, simpler: "Candidate") -> float:
        """The lesser of the leads in evidence and in error.

        The evidence alone prefers a model that predicts most runs to ten digits and misses the rest. The error alone
        prefers many hyperparameters, which can fake it.
        """
        allowed = min(ERROR_MARGIN * simpler.error, NO_SKILL if self.estimate.bent else np.inf)
        return min(simpler.score - self.score, np.log(allowed / self.error))


def better(simpler: Candidate, rival: Candidate) -> Candidate:
    return rival if rival.lead_over(simpler) > 0 else simpler


def left_out_error(model: Parameters, sample: Sample) -> float:
    """The RMS leave-one-out error of y, over its standard deviation."""
    return np.sqrt((np.mean(Process(model, sample).left_out ** 2) + FLOOR) / (sample.y.var(axis=0).mean() + FLOOR))


def trial(sample: Sample, start: Estimate) -> Candidate:
    n = len(sample.x)
    estimate = optimise(sample, start)
    error = left_out_error(estimate.model, sample)
    if n > REGROWTH * SEARCH_RUNS[0]:
        logger.info("%s kernel on %d runs: leave-one-out error %.2g", type(start.model.kernel).__name__, n, error)
    return Candidate(estimate, error, (estimate.loss + COMPLEXITY_WEIGHT * estimate.complexity) / n)


def radial_start(d: int, log_length: float, log_noise: float = LITTLE_NOISE) -> Estimate:
    theta = np.r_[np.full(d, log_length), np.zeros(d + 1), log_noise, 0]
    return Estimate(Parameters(Radial(), theta, d), bent=False)


def tree_start(estimate: Estimate, sample: Sample, seed: int) -> Estimate:
    """The same lengths, bends, roughnesses and noise, on the tree that the estimate's mean suggests.

    Inputs i and j interact as far as moving either one changes the slope along the other, relative to both slopes.
    Those that interact most are joined first, by average linkage, and each coupling starts from its interaction. From a
    stronger one, the search would weaken the product by lengthening the lengths, and stall on the plateau there.
    """
    n, d = sample.x.shape
    model = estimate.model
    process = Process(model, sample)
    here, there = process.z[:, np.random.default_rng(seed).integers(n, size=(2, N_PROBES))].swapaxes(0, 1)
    slopes = process.gradient(here)
    changes = [rms(process.gradient(np.where(moved[:, None], there, here)) - slopes, (1, 2)) for moved in np.eye(d)]
    relative = changes / (rms(slopes, (1, 2)) + FLOOR)
    interactions = squareform(relative * relative.T, checks=False)
    links = linkage(interactions.max() - interactions, "average")
    couplings = np.log(np.clip(interactions.max() - links[:, 2], np.sqrt(EPS), np.exp(WEAK_COUPLING))) - WEAK_COUPLING
    roughnesses = model.settings[:d] if isinstance(model.kernel, Tree) else np.full(d, model.settings[0])
    theta = np.r_[model.theta[: 2 * d], roughnesses, couplings, np.zeros(d - 1), model.theta[-2:]]
    return Estimate(Parameters(Tree(links[:, :2].astype(int)), theta, d), estimate.bent)


def ridge_start(estimate: Estimate, sample: Sample) -> Estimate:
    """A radial model with longer lengths, except along the direction in which its mean varies most."""
    _, theta, d = estimate.model
    process = Process(estimate.model, sample)
    direction = np.linalg.svd(process.gradient(process.z).reshape(d, -1), full_matrices=False)[0][:, 0]
    theta = np.r_[theta[:d] + 1, theta[d:-2], np.arcsinh(np.e * direction), theta[-2:]]
    return Estimate(Parameters(Ridge(), theta, d), estimate.bent)


def additive_start(sample: Sample, model: Parameters) -> Estimate:
    """Nearly a sum on the model's tree, at the best of a few short lengths."""
    n, d = sample.x.shape
    others = np.r_[np.zeros(2 * d), np.full(d - 1, WEAK_COUPLING), np.zeros(d - 1), LITTLE_NOISE, 0]
    log_lengths = -np.arange(1, 1 + np.log(1 + n / d))  # down to what n / d runs resolve
    models = [model._replace(theta=np.append(np.full(d, each), others)) for each in log_lengths]
    return Estimate(min(models, key=lambda model: left_out_error(model, sample)), bent=False)


def with_faint_noise(sample: Sample, estimate: Estimate) -> Estimate:
    """A start for other runs than the estimate's own. A noise that has fallen to 0 has no gradient to come back by."""
    model = estimate.model
    process = Process(model, sample)
    theta = model.theta.copy()
    theta[-2] = max(theta[-2], np.log(FAINT_NOISE * process.spread.min() ** 2 / process.factor.scale))
    return Estimate(model._replace(theta=theta), estimate.bent)


def search_bends(sample: Sample, straight: Candidate) -> Candidate:
    """The best with bends. A skewed output also starts from the bend that makes it most nearly normal."""
    bent = trial(sample, straight.estimate._replace(bent=True))
    found = bent.estimate.model.y_bend
    if found == 0 or not sample.y.any():  # it may not move
        return bent
    amounts = np.arange(-Y_BEND.limit / 2, Y_BEND.limit / 2 + 1)
    values, slopes = bend(sample.y, amounts)  # (n, amounts)
    gains = np.log(slopes).mean(axis=0) - np.log(values.std(axis=0) / sample.y.std())
    normal = amounts[gains.argmax()]
    if gains.max() < SKEW_GAIN or abs(normal - found) < 3 / 2:
        return bent
    model = straight.estimate.model
    theta = np.r_[model.theta[:-2], LITTLE_NOISE, normal]
    return better(bent, trial(sample, Estimate(model._replace(theta=theta), bent=True)))


def search_trees(sample: Sample, radial: Candidate, seed: int) -> Candidate:
    """The best model on a tree, beginning with the interactions that a radial one shows."""
    tree = trial(sample, tree_start(radial.estimate, sample, seed))
    if tree.error > POOR_FIT:
        tree = better(tree, trial(sample, additive_start(sample, tree.estimate.model)))
    if tree.score < radial.score:  # a better mean shows the interactions better
        start = tree_start(tree.estimate, sample, seed)
        if start.model.kernel != tree.estimate.model.kernel:
            tree = better(tree, trial(sample, start))
    if not tree.estimate.bent:
        tree = better(tree, trial(sample, tree.estimate._replace(bent=True)))
    return tree


def search(sample: Sample, seed: int) -> list[Candidate]:
    """The best radial model, with a ridge or without, and the best on a tree, unless one is far behind."""
    d = sample.x.shape[1]
    straight = trial(sample, radial_start(d, log_diagonal(sample.x) - 1, MUCH_NOISE))
    bent = search_bends(sample, straight)
    radial = better(straight, bent)
    if d == 1:
        return [radial]
    # Slight bends may only stand in for the structure that a radial kernel lacks, so the tree starts without them.
    tree = search_trees(sample, bent if bent.lead_over(straight) > CLEAR_LEAD else straight, seed)
    if tree.lead_over(radial) > CLEAR_LEAD:
        return [tree]
    radial = better(radial, trial(sample, ridge_start(radial.estimate, sample)))
    if radial.lead_over(tree) > CLEAR_LEAD:
        return [radial]
    return [radial, tree]


def without_idle_inputs(model: Parameters, sample: Sample) -> Parameters:
    """Infinite lengths for the inputs whose effects together are lost in the error, so that a tree predicts quicker."""
    n, d = sample.x.shape
    if n < SEARCH_RUNS[0] or isinstance(model.kernel, Radial):  # few runs show too little of what an input does
        return model
    process = Process(model, sample)
    effects = (rms(process.gradient(process.z[:, :: 1 + n // N_PROBES]), (1, 2)) * process.z.std(axis=1)) ** 2
    order = np.argsort(effects)[: d - 1]
    theta = model.theta.copy()
    theta[order[np.cumsum(effects[order]) < (IDLE * rms(process.residuals)) ** 2]] = np.inf
    pruned = model._replace(theta=theta)
    return pruned if rms(Process(pruned, sample).left_out) < np.hypot(1, IDLE) * rms(process.left_out) else model


def choose(sample: Sample, seed: int) -> Estimate:
    """The best model of the sample. The search sees only its first runs, and the winners are then fitted to all."""
    n, d = sample.x.shape
    n_search = int(np.clip(max(SEARCH_RUNS_PER_INPUT * d, SEARCH_SHARE * n), *SEARCH_RUNS))
    if n < REGROWTH * n_search:
        candidates = search(sample, seed)
    else:
        winners = search(sample.take(slice(n_search)), seed)
        candidates = [trial(sample, with_faint_noise(sample, each.estimate)) for each in winners]
    chosen = better(candidates[0], candidates[-1])
    log_spacing = -np.log(n) / d
    if chosen.error > POOR_FIT and log_spacing < -1:  # else the first start was about as short
        chosen = better(trial(sample, radial_start(d, log_spacing)), chosen)
    return chosen.estimate
