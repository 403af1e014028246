"""The likelihood of measurements, given a surrogate's outputs.

    measured = prediction + the surrogate's error + a random simulator's noise + model error + noise

Every term is normal, with a covariance that is diagonal but for a few columns, so a point costs time M * RANK² for M
measurements. The unknown sizes of the terms have normal scores too, which follow those of the inputs.
"""

import copy
from typing import NamedTuple

import numpy as np
from scipy import linalg, special
from scipy.spatial.distance import cdist

from nested_gp import matern52
from uq_surrogates.answers.measurements import Measurements
from uq_surrogates.core.inputs import quasi_uniform
from uq_surrogates.core.model import MAX_VECTOR
from uq_surrogates.core.surface import Surface
from uq_surrogates.core.tables import TINY, Array, by_chunks, own_size

RANK = 12  # columns of each term
PRIOR_POINTS = 32  # on which correlations and the misfit's size are found
ERROR_DOUBT = 0.7  # the standard deviation of the logarithm of the factor by which error bars are off
NOISE_RANGE = (1e-6, 10.0)  # of an inferred noise, over the misfit under the priors. Model error has the same top.
LEAST_SHARE = 1e-12  # of a variance, that rounding leaves
NO_FIT = 1e30  # a misfit that stands for a prediction that is not finite
INDEPENDENT = 5  # about how many measurements the surrogate's errors count for, at most
EVIDENCE_POINTS = 1024
OUT_OF_REACH = 10  # times an output's spread under the priors: a measurement further off shows a model error at once


class Term(NamedTuple):
    """The covariance diag(variance) + columns columnsᵀ, at each of n points."""

    variance: Array  # (n, M)
    columns: Array  # (n, M, q)

    def times(self, std: Array) -> "Term":
        return Term(self.variance * std**2, self.columns * std[:, :, None])


def leading_modes(matrix: Array) -> tuple[Array, Array]:
    """The largest eigenvalues, rising, and the vectors of all but the first, which stands for those left out."""
    sizes, modes = linalg.eigh(matrix, subset_by_index=[max(len(matrix) - RANK - 1, 0), len(matrix) - 1])
    return np.maximum(sizes, LEAST_SHARE * sizes[-1]), modes[:, 1:]


def low_rank(correlation: Array) -> Term:
    sizes, modes = leading_modes(correlation)
    columns = modes * np.sqrt(sizes[1:] - sizes[0])
    return Term(np.maximum(1 - np.sum(columns**2, axis=1), LEAST_SHARE), columns)


def normalised(covariance: Array) -> Array:
    std = np.sqrt(np.abs(covariance.diagonal())) + TINY**0.5
    return np.where(np.eye(len(std)), 1, covariance / std / std[:, None]).clip(-1, 1)


def smooth_along(places: Array) -> Array:
    """Matérn's correlation between some points, (n, k), over the length of their range."""
    places = places / (np.ptp(places, axis=0) + TINY)
    return matern52(cdist(places, places))


def woodbury(residuals: Array, terms: list[Term]) -> Array:
    """The log determinant of all terms but the last, what the last adds, and the squared distance: (n, 3)."""
    others = sum(term.variance for term in terms[:-1])
    variance = others + terms[-1].variance
    white = np.concatenate([*(term.columns for term in terms), residuals[:, :, None]], axis=2)
    white *= variance[:, :, None] ** -0.5
    gram = white.swapaxes(1, 2) @ white
    diagonal = np.einsum("nii->ni", gram)
    diagonal += 1 + LEAST_SHARE * diagonal
    pivots = np.linalg.cholesky(gram).diagonal(0, 1, 2) ** 2
    before, added = np.hsplit(np.log(pivots[:, :-1]), [sum(term.columns.shape[2] for term in terms[:-1])])
    return np.c_[np.log(others).sum(1) + before.sum(1), np.log(variance / others).sum(1) + added.sum(1), pivots[:, -1]]


class Likelihood:
    """It works in units of the noise if that is given, and else of the misfit under the priors.

    A *group* of measurements shares the size of an inferred noise, and of a model error if it is one of the `wrong`.
    The scores are those of the inputs, of the error bars' factor, of each inferred noise, and two for each model error.
    """

    def __init__(self, surface: Surface, data: Measurements, rng: np.random.Generator) -> None:
        self.surface = surface
        self.data = data
        by_output = bool(data.known) and surface.m <= MAX_VECTOR
        self.groups = np.unique(data.outputs * by_output, return_inverse=True)[1]
        self.members = self.groups == np.unique(self.groups)[:, None]  # (g, M)
        self.wrong: list[int] = []
        self.n_noises = len(self.members) * (data.noise is None)

        X = self.points(special.ndtri(quasi_uniform(PRIOR_POINTS, surface.d, rng)))
        self.units = 1.0 if data.noise is None else data.noise
        residuals, errors, _ = self.predict(X)
        reach = residuals.std(axis=0) + np.median(errors, axis=0) + (data.noise is not None)
        reach = (self.members * reach).max(axis=1)  # by group: no input may move the first value of a history
        self.out_of_reach = bool(np.any(np.abs(residuals).min(axis=0) > OUT_OF_REACH * reach[self.groups]))
        misfits = residuals**2 @ self.members.T / self.members.sum(axis=1)
        self.misfits = own_size(np.sqrt(np.median(misfits, axis=0, keepdims=True)))
        if data.noise is None:
            self.units = self.misfits[self.groups]
            self.misfits = np.ones(len(self.members))

        outputs = self._between_outputs(X[:, 0])[np.ix_(data.outputs, data.outputs)]
        self.error = low_rank(outputs * self._between_settings(X)[np.ix_(data.rows, data.rows)])
        self.scatter = low_rank(outputs * (data.rows == data.rows[:, None])) if surface.model.n_noises else None
        places = np.c_[data.settings[data.rows], data.outputs]
        self.modes = [leading_modes(smooth_along(places[member])) for member in self.members]

    @property
    def n_scores(self) -> int:
        return self.surface.d + 1 + self.n_noises + 2 * len(self.wrong)

    def points(self, Z: Array) -> Array:
        """The inputs at every setting, (n, r, d)."""
        X = np.repeat(self.surface.points(Z)[:, None], len(self.data.settings), axis=1)
        X[:, :, self.data.known] = self.data.settings
        return X

    def _between_outputs(self, X: Array) -> Array:
        """The errors' correlation, shrunk by Ledoit and Wolf's rule, since it comes from few runs."""
        errors = np.nan_to_num(self.surface.model.errors(X))
        errors = np.hstack(errors / (np.abs(errors).sum(axis=2, keepdims=True) + TINY))
        excess = normalised(errors @ errors.T) - np.eye(len(errors))
        by_chance = (excess.size - len(excess)) / max(self.surface.model.n_errors, 2)
        return np.eye(len(errors)) + excess * max(1 - by_chance / (np.sum(excess**2) + LEAST_SHARE), 0)

    def _between_settings(self, X: Array) -> Array:
        kernels = [kernel for x in X if len(x) > 1 for kernel in self.surface.model.kernels(x, x)]
        return np.mean([smooth_along(self.data.settings), *(normalised(each.covariance) for each in kernels)], axis=0)

    def predict(self, X: Array) -> Array:
        """The residuals, the surrogate's error and the simulator's noise, (3, n, M)."""
        model, data = self.surface.model, self.data
        flat = X.reshape(-1, self.surface.d)
        belief = model.belief(flat)
        noise = model.noise(flat, belief.mean) if model.n_noises else np.zeros_like(belief.mean)
        table = np.reshape([belief.mean, belief.rms(), noise], (3, len(X), -1, model.m))[:, :, data.rows, data.outputs]
        table[0] -= data.values
        table /= self.units
        return np.where((np.abs(table) < NO_FIT).all(axis=0), table, np.reshape([NO_FIT, 0, 0], (3, 1, 1)))

    def sizes(self, Z: Array) -> tuple[Array, Array, Array]:
        """Each group's noise, its model error, and the eigenvalue above which that has a flat spectrum: (n, g)."""
        U = special.ndtr(Z[:, self.surface.d + 1 :])
        low, high = NOISE_RANGE
        noise, error, knee = np.ones((3, len(Z), len(self.members)))
        noise[:, : self.n_noises] = low * (high / low) ** U[:, : self.n_noises]
        shares = np.zeros_like(error)  # half of the prior has no model error
        shares[:, self.wrong] = np.maximum(2 * U[:, self.n_noises :: 2] - 1, 0)
        knee[:, self.wrong] = LEAST_SHARE ** U[:, self.n_noises + 1 :: 2]
        least = noise / np.sqrt(self.members.sum(axis=1))
        return noise, least * ((1 + high * self.misfits / least) ** shares - 1), knee

    def typical_sizes(self, Z: Array) -> Array:
        """Their medians, for each measurement: (3, M)."""
        return np.median(self.sizes(Z), axis=1)[:, self.groups]

    def _terms(self, Z: Array, error: Array, scatter: Array) -> list[Term]:
        """The surrogate's error comes last."""
        noise, model_error, knee = self.sizes(Z)
        terms = [Term(noise[:, self.groups] ** 2, np.empty((*error.shape, 0)))]
        if self.scatter:
            terms.append(self.scatter.times(scatter))
        for g in self.wrong:  # a shorter length gives Matérn's process much the same modes, and a flatter spectrum
            sizes, modes = self.modes[g]
            spectrum = sizes / (sizes + sizes[-1] * knee[:, [g]])
            rest = spectrum[:, :1] * (self.n_noises == 0)  # an inferred noise stands for all that is rough
            excess = spectrum[:, 1:] - spectrum[:, :1]
            columns = np.zeros((*error.shape, modes.shape[1]))
            columns[:, self.members[g]] = modes * np.sqrt(np.abs(excess))[:, None]
            std = np.sqrt(rest + excess.sum(axis=1, keepdims=True) / len(modes)) + TINY
            terms.append(Term(rest * self.members[g], columns).times(model_error[:, [g]] / std))
        return [*terms, self.error.times(error * np.exp(ERROR_DOUBT * Z[:, [self.surface.d]]))]

    def _parts(self, Z: Array, power: float, predicted: Array | None = None) -> Array:
        def parts(Z: Array) -> Array:
            table = self.predict(self.points(Z)) if predicted is None else predicted.repeat(len(Z), axis=1)
            return woodbury(table[0], self._terms(Z, np.sqrt(power) * table[1], table[2]))

        return by_chunks(parts, Z, 4 * RANK * (len(self.groups) + RANK))

    def __call__(self, Z: Array, power: float = 1, predicted: Array | None = None) -> Array:
        """The log of the mean, over the surrogate's error, of the simulator's likelihood to a power.

        A power of the mean would favour the regions of most doubt until late, and then lose narrow modes.
        """
        return self._parts(Z, power, predicted) @ [power, 1, power] / -2

    def squared_error(self, Z: Array) -> float:
        """The surrogate's over the other terms, summed over directions as log(1 + ratio), and averaged over Z."""
        return float(self._parts(Z, 1)[:, 1].clip(0).mean())

    def fraction(self, Z: Array) -> float:
        """The power of the likelihood that can be trusted around Z.

        A simulator's outputs are not independent draws of a process. Where the surrogate's errors outweigh the noise,
        they would pass for many measurements, and a 95% interval would hold half the time.
        """
        return 1 / (1 + min(self.squared_error(Z), len(self.groups)) / INDEPENDENT)

    def evidence(self, g: int, z: Array, rng: np.random.Generator) -> float:
        """The log of the Bayes factor for a model error in a group, given the inputs that have the scores z."""
        d = self.surface.d
        Z = np.tile(np.r_[z, 0, 0], (EVIDENCE_POINTS, 1))
        redrawn = [-2, -1, d] + [d + 1 + g] * bool(self.n_noises)
        Z[:, redrawn] = special.ndtri(quasi_uniform(len(Z), len(redrawn), rng))
        predicted = self.predict(self.points(Z[:1]))
        rival = copy.copy(self)
        rival.wrong = [g]
        return special.logsumexp(rival(Z, 1, predicted)) - special.logsumexp(self(Z[:, :-2], 1, predicted))
