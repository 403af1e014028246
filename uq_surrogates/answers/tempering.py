"""Draws from a standard normal prior times a likelihood, by tempered sequential Monte Carlo.

The likelihood's power rises from 0 in stages. At each, the particles are resampled and then moved by Metropolis steps
that leave a normal mixture, fitted to them, unchanged. So they follow a curved ridge, and jump between modes.
"""

from collections.abc import Callable

import numpy as np
from scipy import special

from uq_surrogates.core.inputs import quasi_uniform
from uq_surrogates.core.tables import TINY, Array

Tempered = Callable[[Array, float], Array]  # from scores (n, d) and a power to log likelihoods (n,)

MOST_RISE = 4  # times the power
SURVIVING = 0.5  # the effective share of the particles that a rise of the power leaves
N_PARTS = 8  # of the mixture, in few dimensions
EM_STEPS = 10
MAX_STEPS = 30  # of Metropolis, to renew the particles once


class Mixture:
    """Normal laws, fitted to the points Z, (n, d), by expectation and maximisation."""

    def __init__(self, Z: Array, rng: np.random.Generator) -> None:
        n, d = Z.shape
        k = 2 + min(n // (N_PARTS * d**2), N_PARTS)  # too many parts would overfit, and the particles would huddle
        self.means = rng.choice(Z, k, replace=False)
        self.shares = np.full(k, 1 / k)
        self._shape(np.tile(np.cov(Z.T).reshape(d, d) / k, (k, 1, 1)))
        for _ in range(EM_STEPS):
            members = self.density(Z)[1] + TINY
            counts = members.sum(axis=1)
            self.shares = (counts + d) / (n + k * d)
            self.means = members @ Z / counts[:, None]
            offsets = Z - self.means[:, None]
            scatter = offsets.swapaxes(1, 2) * members[:, None] @ offsets
            self._shape((scatter + d / n * scatter.sum(axis=0)) / (counts + d)[:, None, None])

    def _shape(self, covariances: Array) -> None:
        self.roots = np.linalg.cholesky(covariances + 1e-14 * np.eye(self.means.shape[1]))
        self.whiteners = np.linalg.inv(self.roots)

    def density(self, Z: Array) -> tuple[Array, Array]:
        """Its logarithm, (n,), and each part's share of it, (k, n)."""
        white = self.whiteners @ (Z.T - self.means[:, :, None])
        heights = np.log(self.shares) + np.log(self.whiteners.diagonal(0, 1, 2)).sum(axis=1)
        logs = heights[:, None] - np.sum(white**2, axis=1) / 2
        parts = np.exp(logs - logs.max(axis=0))
        return logs.max(axis=0) + np.log(parts.sum(axis=0)), parts / parts.sum(axis=0)

    def propose(self, Z: Array, steps: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        """A Crank-Nicolson step within each point's part, or a fresh draw if the step is 1; the log density's rise."""
        before, members = self.density(Z)
        chances = np.where(steps < 1, members, self.shares[:, None])
        part = (chances.cumsum(axis=0)[:-1] < rng.random(len(Z))).sum(axis=0)
        shake = np.einsum("nij,nj->ni", self.roots[part], rng.standard_normal(Z.shape))
        new = self.means[part] + np.sqrt(1 - steps**2)[:, None] * (Z - self.means[part]) + steps[:, None] * shake
        return new, self.density(new)[0] - before


def raise_power(likelihood: Tempered, Z: Array, L: Array, power: float) -> tuple[float, Array]:
    """The next power, as far as enough particles survive it, and the log likelihoods there."""
    rise = min(1 - power, MOST_RISE * power or 1)
    while True:
        new_L = likelihood(Z, power + rise)
        share = 1.0
        while (weights := special.softmax(share * (new_L - L))) @ weights > 1 / (SURVIVING * len(Z)):
            share *= 0.8
        if share >= 0.8:
            return power + rise, new_L
        rise *= share


def temper(likelihood: Tempered, d: int, n: int, copies: int, rng: np.random.Generator) -> Array:
    """Some copies of n particles, (copies * n, d), under the posterior."""
    Z = special.ndtri(quasi_uniform(n, d, rng))
    L = np.zeros(n)
    power, step = 0.0, 1.0
    draws: list[Array] = []
    while len(draws) < copies:
        if power < 1:
            power, new_L = raise_power(likelihood, Z, L, power)
            rows = np.searchsorted(special.softmax(new_L - L).cumsum()[:-1], (np.arange(n) + rng.random()) / n)
            Z, L = Z[rows], new_L[rows]
        mixture = Mixture(Z, rng)
        moved = 0.0
        for _ in range(MAX_STEPS):
            steps = rng.choice([step, 1], n)
            new, bias = mixture.propose(Z, steps, rng)
            new_L = likelihood(new, power)
            taken = new_L - L + np.sum(Z**2 - new**2, axis=1) / 2 - bias > -rng.exponential(size=n)
            Z[taken], L[taken] = new[taken], new_L[taken]
            step = min(step * np.exp(2 * taken[steps == step].mean() - 1), 1)
            moved += np.mean(taken * steps**2)
            if moved > 1:  # as far as by one fresh draw each
                break
        if power >= 1:
            draws.append(Z.copy())
    return np.vstack(draws)
