"""Borders."""

import math
from typing import NamedTuple

import numpy as np
from scipy import special

from meacd import Array, Indices, Mask, multi_indices, n_terms
from uq_surrogates.piecewise.expansion import Basis

# Robust Step 5: polynomial borders, by expectation propagation (T. Minka's Bayes point machine, 2001)

MISLABELLED = 1e-4  # the chance that a label is plain wrong
MAX_FACE_TERMS = 130


class Border(NamedTuple):
    """The edge of the region where each of some polynomials, its faces, is positive. Several faces make corners."""

    basis: Basis
    scale: Array  # (faces, M): the prior standard deviation of each coefficient, 0 for an unused one
    mean: Array  # (faces, M)
    root: Array  # (faces, M, M): a face's covariance is root.T @ root
    strength: Array  # (faces,): the squared length of a face's mean, in standard deviations
    blur: float  # the noise on a face's value
    left_out: Array  # the probability of each training point's label, given the others
    evidence: float  # the log-probability of all the labels
    side: bool = True  # the label within the region

    def faces(self, x: Array) -> Array:
        return self.mean @ self.basis(x).T

    def __call__(self, x: Array) -> Mask:
        return (self.faces(x).min(0) > 0) == self.side

    def probability(self, x: Array) -> Array:
        """The chance of a true label. The spread is widened by half, for the doubt about which terms are right."""
        Z = self.root @ self.basis(x).T
        m = self.faces(x)
        variance = (Z**2).sum(1) - m**2 / self.strength[:, None]  # to scale a face up or down does not move it
        inside = special.ndtr(m / np.sqrt(1.5**2 * np.maximum(variance, 0) + self.blur**2)).prod(0)
        return inside if self.side else 1 - inside


def label_likelihood(m: Array, s: Array, inside: Mask) -> tuple[Array, Array, Array]:
    """Each label's probability if the faces' values are N(m, s²); the slope in m of its log; minus the curvature."""
    z = m / s
    each = np.maximum(special.ndtr(z), 1e-30)
    within = each.prod(0)
    p = np.where(inside, within, 1 - within)
    density = np.exp(-(z**2) / 2) / (math.sqrt(2 * math.pi) * s)
    slope = np.where(inside, 1, -1) * within / each * density / (p + MISLABELLED)
    return p, slope, np.maximum(slope * (slope + z / s), 0)


def propagate(basis: Basis, scale: Array, x: Array, inside: Mask, face: Indices) -> Border:
    """The posterior of a border, sharpened while the evidence allows. `face` guesses which excludes each point.

    Each label acts on each face as a Gaussian observation of its value, with precision tau and mean nu / tau.
    Each round resets these, so that the posterior has the moments that the label's true likelihood would give it.
    """
    design = basis(x).T
    tau = (inside | (face == np.arange(len(scale))[:, None])) * 1.0  # (faces, points)
    nu, live, A = np.where(inside, tau, -tau), np.arange(len(x)), design
    bonus = math.lgamma(len(scale) + 1)  # the faces could come in any order
    kept: list[Border] = []
    for blur in np.geomspace(0.3, 1e-4, 24):
        L = np.linalg.cholesky(np.eye(len(A)) + (A * tau[:, None]) @ A.T * scale[:, None] * scale[:, :, None])
        root = np.linalg.inv(L) * scale[:, None]
        Z = root @ A
        u = Z @ nu[:, :, None]
        mean, v = (u * root).sum(1), np.einsum("kji,kji->ki", Z, Z)
        slack = np.maximum(1 - tau * v, 1e-9)
        m, v = (mean @ A - v * nu) / slack, v / slack  # each face's value at each point, with that point left out
        p = (((mean @ design).min(0) > 0) == inside) * 1.0
        p[live], slope, curvature = label_likelihood(m, np.sqrt(v + blur**2), inside[live])

        # The evidence is the left-out log-likelihood, less a price for the freedom that the fit used: `occam` is
        # the rest of the normalising constant. It cannot be positive once the rounds have settled.
        sites = np.log1p(tau * v) + (tau * m**2 - 2 * nu * m - nu**2 * v) / (1 + tau * v)
        occam = (sites.sum() + (u**2).sum()) / 2 - np.log(L.diagonal(0, 1, 2)).sum() + bonus
        evidence = np.log((p + MISLABELLED) / (1 + MISLABELLED)).sum() + min(occam, 0) - np.count_nonzero(scale) / 2
        if not kept or evidence > kept[-1].evidence - 0.5:
            kept.append(Border(basis, scale, mean, root, (u**2).sum((1, 2)) + 1e-30, blur, p, evidence))
        elif evidence < kept[-1].evidence - 10 and blur < 0.03:
            break

        target = curvature / np.maximum(1 - curvature * v, 1e-9)
        tau, nu = 0.3 * tau + 0.7 * target, 0.3 * nu + 0.7 * (slope + target * (m + slope * v))
        matters = (np.abs((m / np.sqrt(v + blur**2)).min(0)) < 6) | (p[live] < 0.5) | ((tau * v).max(0) > 1e-3)
        live, A, tau, nu = live[matters], A[:, matters], tau[:, matters], nu[:, matters]
    return kept[-1]


def prune(border: Border, x: Array, inside: Mask) -> Border:
    """Drop the faces that others make needless, then the terms that could well be zero."""
    while True:
        faces = border.faces(x)
        excludes, kept = faces[:, ~inside] < 0, np.ones(len(faces), bool)
        for j in np.argsort(excludes.sum(1)):
            kept[j] = False
            kept[j] = not kept.any() or (excludes[j] & ~excludes[kept].any(0)).sum() >= 2
        terms = (border.mean**2 > 2 * (border.root**2).sum(1)) | ~border.basis.k.any(1)
        scale = border.scale * terms if kept.all() else border.scale[kept]
        if np.array_equal(scale, border.scale):
            return border
        used = np.flatnonzero(scale.any(0))
        simpler = propagate(border.basis.only(used), scale[:, used], x, inside, faces[kept].argmin(0))
        if kept.all() and simpler.evidence < border.evidence:
            return border
        border = simpler


def raise_degree(x: Array, inside: Mask, face: Indices, max_degree: int) -> Border:
    """The border with the most evidence, trying degrees until two in a row bring no more."""
    borders: list[Border] = []
    inputs = np.eye(x.shape[1], dtype=np.intp)
    for degree in range(1, max_degree + 1):
        k = multi_indices(degree, len(inputs)) @ inputs
        scale = np.tile(0.6 ** k.sum(1), (face.max() + 1, 1))
        borders.append(prune(propagate(Basis.around(x, k), scale, x, inside, face), x, inside))
        best = borders[i := int(np.argmax([border.evidence for border in borders]))]
        misses, face = len(borders) - 1 - i, best.faces(x).argmin(0)
        if n_terms(degree + 1, len(inputs)) > MAX_FACE_TERMS:  # go on with the inputs that matter
            inputs = inputs[inputs @ best.basis.k.any(0) > 0]
        perfect = np.array_equal(best(x), inside) and (degree == 1 or misses)
        if perfect or misses == 2 or not 1 < n_terms(degree + 1, len(inputs)) <= MAX_FACE_TERMS:
            break
    return best


def fit_border(x: Array, labels: Mask) -> Border:
    """One smooth face or, if a plane will not do, a region with corners around either label."""
    borders = [raise_degree(x, labels, np.zeros(len(x), np.intp), 10)]
    plane = borders[0].basis.k.sum(1).max() <= 1 and np.array_equal(borders[0](x), labels)
    if not plane and borders[0].evidence < -12:  # two faces cost more evidence than that
        basis = Basis.around(x, multi_indices(1, x.shape[1]))
        upright = np.tile(np.c_[np.ones(x.shape[1]), 0.6 * np.eye(x.shape[1])], (2, 1))  # one input for each face
        for side in True, False:  # start from the label's bounding box, and keep its faces upright or free them
            inside = labels == side
            face = np.c_[x - x[inside].max(0), x[inside].min(0) - x].argmax(1)
            box = prune(propagate(basis, upright, x, inside, face), x, inside)
            borders += [border._replace(side=side) for border in (box, raise_degree(x, inside, face, 2))]
    return max(borders, key=lambda border: border.evidence)
