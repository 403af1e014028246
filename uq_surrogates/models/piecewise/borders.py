"""The border between two labels, with the doubt about its place, in place of the paper's neural network.

A border encloses the region where some polynomials, its *faces*, are all positive. Their coefficients have a normal
prior, and expectation propagation gives the posterior (T. Minka's Bayes point machine, 2001). Planes, quadrics,
freely bending faces and regions with corners compete by their *evidence*, the log-probability of all the labels.

The rounds of a fit use NumPy's BLAS alone. Predictions use SciPy's, as the polynomials do.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import special

from meacd import Array, Indices, Mask, multi_indices
from uq_surrogates.models.piecewise.decay import likeliest_terms, plain_decay
from uq_surrogates.models.piecewise.expansion import SMALL, Basis, dot

MISLABELLED = 1e-4  # the chance that a label is plain wrong
FACE_TERMS = 130  # of a face: a round costs their square for every run
FACE_DEGREE = 12  # follows about three full waves
BLURS = np.geomspace(0.3, 1e-4, 20)  # the noise on a face's value in each round: sharp labels need a good start
HOPELESS = 10  # the fall in evidence that ends the rounds
DAMPING = 0.7  # the share of each update that is taken, since all the labels are updated at once
DECIDED = 6  # a run this many standard deviations on its own side of a border has no more to say ...
NO_LEVERAGE = 1e-3  # ... once its leverage is below this
FACE_DOUBT = 1.5  # of a face's standard deviation, for the doubt about which terms are right
FALL = 0.6  # of a coefficient's prior standard deviation with each degree
TERM_PRICE = 0.5  # in evidence, for each term of a face whose terms were picked by the labels
CORNER_PRICE = 12  # the least evidence that two faces cost


class Border(NamedTuple):
    """F faces of M terms, fitted to n labels. Calling it at x gives the label of each point."""

    basis: Basis
    scale: Array  # (F, M): the prior standard deviation of each coefficient, 0 for an unused one
    mean: Array  # (F, M)
    root: Array  # (F, M, M): a face's covariance is root.T @ root
    strength: Array  # (F,): the squared length of a face's mean, in standard deviations
    blur: float  # the noise on a face's value
    left_out: Array  # (n,): the probability of each label, given the others
    evidence: float
    side: bool = True  # the label within the region

    @property
    def inputs(self) -> Mask:
        """Those that some face depends on, (d,)."""
        return self.basis.k.sum(0) > 0

    def faces(self, x: Array) -> Array:
        """The value of each face, (F, n)."""
        return dot(self.basis(x), self.mean.T).T

    def __call__(self, x: Array) -> Mask:
        return (self.faces(x).min(0) > 0) == self.side

    def probability(self, x: Array) -> Array:
        """The chance of a true label at each point."""
        A = self.basis(x)
        value = dot(A, self.mean.T).T
        variance = np.array([(dot(A, root.T) ** 2).sum(1) for root in self.root])
        variance -= value**2 / self.strength[:, None]  # to scale a face up or down does not move it
        std = np.sqrt(FACE_DOUBT**2 * np.maximum(variance, 0) + self.blur**2)
        inside = special.ndtr(value / std).prod(0)
        return inside if self.side else 1 - inside


def label_likelihood(m: Array, s: Array, inside: Mask) -> tuple[Array, Array, Array]:
    """Each label's probability if the faces' values are N(m, s²); the slope in m of its log; minus the curvature."""
    z = m / s
    each = np.maximum(special.ndtr(z), SMALL**3)
    within = each.prod(0)
    p = np.where(inside, within, 1 - within)
    density = np.exp(-(z**2) / 2) / (math.sqrt(2 * math.pi) * s)
    slope = np.where(inside, 1, -1) * within / each * density / (p + MISLABELLED)
    return p, slope, np.maximum(slope * (slope + z / s), 0)


class Posterior:
    """The faces, if their values at the columns of A (M, n) were observed with precision tau and mean nu / tau."""

    def __init__(self, A: Array, scale: Array, tau: Array, nu: Array) -> None:
        gram = (A * tau[:, None]) @ A.T
        factor = np.linalg.cholesky(np.eye(len(A)) + scale[:, :, None] * gram * scale[:, None])
        inverse = np.linalg.inv(factor)
        self.root = inverse * scale[:, None]
        Z = self.root @ A
        u = Z @ nu[:, :, None]
        self.strength = (u**2).sum((1, 2)) + SMALL**3
        self.score = (u * inverse).sum(1)  # each coefficient over its prior standard deviation
        self.mean = self.score * scale
        self.freedom = 1 - (inverse**2).sum(1)  # the share of each coefficient that the labels determine

        # Each face's value at each run is N(m, v) when that run is left out.
        variance = np.einsum("fji,fji->fi", Z, Z)
        slack = np.maximum(1 - tau * variance, SMALL)
        m = self.m = (self.mean @ A - variance * nu) / slack
        v = self.v = variance / slack

        # What the evidence lacks of the left-out log-likelihood: a price for the freedom that the fit has used.
        sites = np.log1p(tau * v) + (tau * m**2 - 2 * nu * m - nu**2 * v) / (1 + tau * v)
        orders = math.lgamma(len(scale) + 1)  # the faces could come in any order
        occam = (sites.sum() + self.strength.sum()) / 2 - np.log(factor.diagonal(0, 1, 2)).sum() + orders
        self.occam = min(occam, 0)  # it is positive only before the rounds have settled

    def prior_step(self, traits: Array, theta: Array) -> Array:
        """A step of Fisher scoring towards the likeliest θ, which changes no scale that matters by more than e."""
        slope = (self.score**2 - self.freedom).sum(0) @ traits - theta
        information = 2 * (traits.T * (self.freedom**2).sum(0)) @ traits + np.eye(len(theta))
        step = np.linalg.solve(information, slope)
        matters = self.freedom.max(0) > NO_LEVERAGE
        return step / np.abs(traits[matters] @ step).max(initial=1)


def propagate(basis: Basis, scale: Array, x: Array, inside: Mask, face: Indices, traits: Array | None = None) -> Border:
    """The posterior of a border, sharpened while the evidence allows. `face` guesses which excludes each run.

    Each label acts on each face as a normal observation of its value. Each round resets these observations, so that
    the posterior has the moments that the label's true likelihood would give it. With traits (M, T), the prior is
    learnt too: its scale (F, M) is multiplied by exp(traits @ θ), where θ is standard normal.
    """
    design = basis(x).T
    live = np.arange(len(x))  # the runs that still have a say
    tau = 1.0 * (inside | (face == np.arange(len(scale))[:, None]))
    nu = np.where(inside, tau, -tau)
    traits = np.empty((len(design), 0)) if traits is None else traits
    theta = np.zeros(traits.shape[1])
    kept: list[Border] = []
    for count, blur in enumerate(BLURS):
        learnt = scale * np.exp(traits @ theta)
        fit = Posterior(design[:, live], learnt, tau, nu)
        std = np.sqrt(fit.v + blur**2)
        p = 1.0 * (((fit.mean @ design).min(0) > 0) == inside)
        p[live], slope, curvature = label_likelihood(fit.m, std, inside[live])
        evidence = np.log((p + MISLABELLED) / (1 + MISLABELLED)).sum() + fit.occam - theta @ theta / 2
        if not kept or evidence > kept[-1].evidence:
            kept.append(Border(basis, learnt, fit.mean, fit.root, fit.strength, blur, p, evidence))
        elif evidence < kept[-1].evidence - HOPELESS:
            break

        if len(theta) and count > 1:  # the first observations are only a guess
            theta = theta + DAMPING * fit.prior_step(traits, theta)
        precision = curvature / np.maximum(1 - curvature * fit.v, SMALL)
        tau += DAMPING * (precision - tau)
        nu += DAMPING * (slope + precision * (fit.m + slope * fit.v) - nu)
        undecided = np.abs((fit.m / std).min(0)) < DECIDED
        matters = undecided | (p[live] < 0.5) | ((tau * fit.v).max(0) > NO_LEVERAGE)
        live = live[matters]
        tau = tau[:, matters]
        nu = nu[:, matters]
    return kept[-1]


def needed_faces(border: Border, x: Array, inside: Mask) -> Mask:
    """The faces that exclude at least two runs which no other does; at least one face."""
    excludes = border.faces(x[~inside]) < 0
    needed = np.ones(len(excludes), bool)
    for face in np.argsort(excludes.sum(1)):
        needed[face] = False
        alone = excludes[face] & ~excludes[needed].any(0)
        needed[face] = alone.sum() >= 2 or not needed.any()
    return needed


def sparse_border(basis: Basis, scale: Array, x: Array, inside: Mask, face: Indices) -> Border:
    """A border without the faces that others make needless, nor the terms that could well be zero."""
    best = None
    while True:
        border = propagate(basis, scale, x, inside, face)
        border = border._replace(evidence=border.evidence - TERM_PRICE * np.count_nonzero(scale))
        if best and len(best.mean) == len(border.mean) and border.evidence < best.evidence:
            return best
        best = border
        needed = needed_faces(border, x, inside)
        significant = (border.mean**2 > 2 * (border.root**2).sum(1)) | ~basis.k.any(1)
        simpler = scale * significant if needed.all() else scale[needed]
        if np.array_equal(simpler, scale):
            return best
        used = np.flatnonzero(simpler.any(0))
        basis = basis.only(used)
        scale = simpler[:, used]
        face = border.faces(x)[needed].argmin(0)


def polynomial_border(k: Indices, x: Array, inside: Mask, face: Indices) -> Border:
    """A sparse border whose faces all start with the terms k."""
    scale = np.tile(FALL ** k.sum(1), (face.max() + 1, 1))
    return sparse_border(Basis.around(x, k), scale, x, inside, face)


def quadric_terms(used: Mask) -> Indices:
    """The terms of degree 2 at most. If they are too many, products of two inputs go, and of `used` ones last."""
    k = multi_indices(2, len(used))
    product = (k > 0).sum(1) > 1
    return k[np.argsort(product * (1 + k @ ~used), kind="stable")[:FACE_TERMS]]


def bending_border(used: Mask, x: Array, inside: Mask) -> Border:
    """One face of many terms, whose prior learns how far it bends, how finely, and along which inputs.

    No term is dropped: a slight bend is spread over many, none of which is significant alone.
    """
    d = len(used)
    k = likeliest_terms(plain_decay(np.where(used, 1, 2)), np.full(d, FACE_DEGREE), FACE_TERMS)
    k = np.unique(np.vstack([multi_indices(1, d), k[k.sum(1) <= FACE_DEGREE]]), axis=0)
    degree = k.sum(1, keepdims=True)
    # What a term may be, and the prior mean and standard deviation of its effect on the log of the term's scale.
    effects = [
        (degree >= 2, -1.0, 2.0),  # curved at all
        (degree >= 3, -0.5, 1.5),  # more than a quadric
        (np.maximum(degree - 2, 0), -0.4, 0.3),  # finer by each further degree
        (np.maximum((k > 0).sum(1, keepdims=True) - 1, 0), 0.0, 0.7),  # coupling each further input
        (k > 0, 0.0, 1.0),  # in a given input
        (np.maximum(k - 1, 0), 0.0, 0.5),  # finer in that input
    ]
    scale = np.exp(np.sum([mean * trait.sum(1) for trait, mean, _ in effects], axis=0))
    traits = np.hstack([std * trait for trait, _, std in effects])
    return propagate(Basis.around(x, k), scale[None], x, inside, np.zeros(len(x), np.intp), traits)


def cornered_borders(x: Array, inside: Mask) -> list[Border]:
    """Regions that start as the bounding box of the runs inside: with upright faces, or with tilted ones."""
    d = x.shape[1]
    face = np.c_[x - x[inside].max(0), x[inside].min(0) - x].argmax(1)
    linear = multi_indices(1, d)
    upright = np.tile(np.c_[np.ones(d), FALL * np.eye(d)], (2, 1))
    box = sparse_border(Basis.around(x, linear), upright, x, inside, face)
    return [box, polynomial_border(linear, x, inside, face)]


def fit_border(x: Array, labels: Mask) -> Border:
    """A plane, if one parts the labels (n,) of the runs x (n, d); otherwise the border with the most evidence."""
    one_face = np.zeros(len(x), np.intp)
    plane = polynomial_border(multi_indices(1, x.shape[1]), x, labels, one_face)
    if np.array_equal(plane(x), labels):
        return plane
    quadric = polynomial_border(quadric_terms(plane.inputs), x, labels, one_face)
    used = plane.inputs | quadric.inputs
    borders = [plane, quadric, bending_border(used, x, labels)]
    if max(border.evidence for border in borders) < -CORNER_PRICE:
        for side in True, False:
            borders += [border._replace(side=side) for border in cornered_borders(x, labels == side)]
    return max(borders, key=lambda border: border.evidence)
