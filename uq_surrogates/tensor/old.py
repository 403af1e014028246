"""Tree-based composed functions, as published."""

import importlib
import logging
import math
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, special

Array = NDArray[np.floating[Any]]
Mask = NDArray[np.bool_]
Inputs = Sequence[Any] | Mapping[str, Any]
Tree = list[tuple[int, ...]]  # each node's children; the d leaves come first, and parents after their children
Run = Callable[[list[Array]], list[Array]]  # blocks of points (..., d) -> their outputs (..., m), in one batch

logger = logging.getLogger(__name__)

TINY = 1e-300  # added where a zero would be divided by, or have its logarithm taken
MAX_DEGREE = 100
MAX_NUMBERS = 10**8  # the most coordinates, runs times d, in the points that are asked for at once


class Moments(NamedTuple):
    mean: Any
    variance: Any


class SobolIndices(NamedTuple):
    first: Array  # (d,), or (d, m) for m outputs
    total: Array


# The leaves: orthonormal polynomials and well-chosen points

# Every law is held as its quantiles at these normal scores, where the trapezoid rule converges geometrically.
SCORES = np.linspace(-12, 12, 24 * 64 + 1)
MASS = np.exp(-(SCORES**2) / 2)  # the probability that each quantile stands for, up to a factor
REACH = np.abs(SCORES) <= 5.5  # further out, simulators meet unphysical values such as a negative radius


def quantiles(law: Any) -> Array:
    """The law's quantiles at SCORES. Where SciPy cannot resolve a far tail, the last value that it can is repeated."""
    lower, upper = special.ndtr(SCORES[SCORES < 0]), special.ndtr(-SCORES[SCORES >= 0])
    with warnings.catch_warnings(action="ignore"):
        low, high = law.ppf(lower), law.isf(upper)
        x, round_trip = np.append(low, high), np.append(law.cdf(low) / lower, law.sf(high) / upper)
    resolved = np.isfinite(x) & (REACH | (np.abs(round_trip - 1) < 0.5))
    return np.interp(SCORES, SCORES[resolved], x[resolved])


class Polynomials(NamedTuple):
    """Orthonormal polynomials, by their recurrence b[k] p[k+1] = (x - a[k]) p[k] - b[k-1] p[k-1], from p[0] = 1."""

    a: Array
    b: Array

    def __call__(self, x: Array) -> Array:
        """Their values, (degree + 1, n)."""
        p = np.ones((len(self.a) + 1, len(x)))
        np.divide(x - self.a[:, None], self.b[:, None], out=p[1:])
        for k in range(1, len(self.a)):
            p[k + 1] *= p[k]
            p[k + 1] -= self.b[k - 1] / self.b[k] * p[k - 1]
        return p


def orthonormal_polynomials(x: Array, mass: Array, degree: int) -> Polynomials:
    """Stieltjes' procedure for the law that puts the given mass at each x."""
    a, b = np.zeros(degree), np.zeros(degree)
    previous, p = np.zeros(len(x)), np.sqrt(mass / mass.sum())
    for k in range(degree):
        a[k] = p @ (x * p)
        following = (x - a[k]) * p - b[k - 1] * previous
        b[k] = linalg.blas.dnrm2(following)
        previous, p = p, following / b[k]
    return Polynomials(a, b)


def unseen(x: Array, points: Array) -> Array:
    """At each quantile x, the logarithm of its mass times the square of the polynomial that vanishes at the points."""
    return np.log(MASS) + 2 * np.log(np.abs(x - points[:, None]) + TINY).sum(axis=0)


def tails_dominate(x: Array, points: Array) -> bool:
    """Whether that polynomial weighs far more beyond reach, where nothing is ever run, than within it."""
    size = unseen(x, points)
    return size.max() > size[REACH].max() + math.log(1000)


def add_leja_point(x: Array, points: Array) -> Array:
    """The points and one more, where they see the least. Unlike Gauss points, these stay as the degree rises."""
    return np.append(points, x[REACH][np.argmax(unseen(x, points)[REACH])])


def leaf_space(x: Array, points: Array) -> tuple[Polynomials, Array]:
    """The polynomials that the points determine, and their projector: the matrix from values to coefficients."""
    mass = MASS * REACH if tails_dominate(x, points[:-1]) else MASS  # or guesses would swamp the variance
    polynomials = orthonormal_polynomials(x, mass, len(points) - 1)
    return polynomials, np.linalg.inv(polynomials(points).T)


# The composed function


class Network(NamedTuple):
    """A node's functions are its core's combinations of the products of its children's; the root's are the outputs."""

    tree: Tree
    polynomials: list[Polynomials]
    cores: list[Array]  # (Q, rank) for each node: Q is degree + 1 at a leaf, else the product of the children's ranks


def evaluate(network: Network, X: Array) -> Array:
    """The outputs, (n, m), in chunks such that a node's products, 2 MB at most, fit the processor's cache."""
    tree, polynomials, cores = network
    d, chunk = len(polynomials), min(4096, 1 + 2**18 // max(map(len, cores)))
    y = np.empty((len(X), cores[-1].shape[1]))
    for start in range(0, len(X), chunk):
        x, values = X[start : start + chunk].T, dict[int, Array]()
        for node in range(d, len(tree)):
            factors = [cores[c].T @ polynomials[c](x[c]) if c < d else values.pop(c) for c in tree[node]]
            values[node] = cores[node].T @ reduce(lambda u, v: (u[:, None] * v).reshape(-1, u.shape[1]), factors)
        y[start : start + chunk] = values[len(tree) - 1].T
    return y


def kron_dot(matrices: Iterable[Array], Z: Array) -> Array:
    """The Kronecker product of the matrices, which is never formed, times Z."""
    width = Z.shape[1]
    for matrix in matrices:
        Z = (matrix @ Z.reshape(matrix.shape[1], -1)).T
    return Z.reshape(width, -1).T


# Leaves to root, as in the slides
#
# A value of x_α is kept as a whole point of d coordinates, of which only those in the node's mask count. A node of
# rank r passes r such values to its parent, its rows, with the projector from values there to coefficients on U.


def node_masks(tree: Tree) -> list[Mask]:
    """Which inputs lie under each node."""
    masks = list(np.eye(tree.count(()), dtype=bool))
    for children in tree[len(masks) :]:
        masks.append(np.any([masks[child] for child in children], axis=0))
    return masks


def cross(mask: Mask, rows: Array, columns: Array) -> Array:
    """Every row's x_α with every column's x_{α^c}: (rows, columns, d)."""
    if rows.size * len(columns) > MAX_NUMBERS:
        raise ValueError(f"a node needs over {MAX_NUMBERS // len(mask)} runs: use a tree with fewer children per node")
    return np.where(mask, rows[:, None], columns)


def product_grid(factors: Sequence[tuple[Mask, Array]]) -> Array:
    """Every combination of one point from each (mask, points), in the order of the Kronecker product."""
    grid = factors[-1][1]
    for mask, points in reversed(factors[:-1]):
        grid = cross(mask, points, grid).reshape(-1, len(mask))
    return grid


def from_scores(laws: Sequence[Array], scores: Array) -> Array:
    """The (n, d) points that have these normal scores."""
    return np.column_stack([np.interp(z, SCORES[REACH], x[REACH]) for x, z in zip(laws, scores.T, strict=True)])


def principal_subspace(W: Array, rank: int) -> Array:
    """U, the leading left singular vectors of the coefficients W."""
    return np.linalg.svd(W, full_matrices=False)[0][:, :rank]


def weights(projectors: Iterable[Array]) -> Array:
    """How much an error at each point of a product grid counts in the RMS error: about 1, and less in the tails."""
    norms = (np.einsum("ij,ij->j", P, P) + TINY for P in projectors)  # of the Lagrange functions, squared
    return np.sqrt(reduce(np.multiply.outer, [len(norm) / norm.sum() * norm for norm in norms])).ravel()


def well_chosen(values: Array) -> NDArray[np.intp]:
    """As many rows of the values, (P, r), as there are functions: greedily, those that span the most volume."""
    return linalg.qr(values.T, mode="r", pivoting=True)[1][: values.shape[1]]


def plan(tree: Tree, rank: int, degree: int) -> tuple[list[int], int]:
    """Each node's rank, and the runs that they cost: P_α M_α for each node that is reduced, with M_α = rank.

    A leaf keeps all its polynomials, unless reducing it saves its parent more runs than it costs.
    """
    ranks, n_runs = [degree + 1] * tree.count(()), 0
    for node, children in enumerate(tree[len(ranks) :], len(ranks)):
        n_columns = 1 if node == len(tree) - 1 else rank
        for leaf in (child for child in children if not tree[child]):
            runs_per_function = math.prod(ranks[child] for child in children if child != leaf) * n_columns
            if (degree + 1 - rank) * runs_per_function > (degree + 1) * rank:
                ranks[leaf] = rank
                n_runs += (degree + 1) * rank
        size = math.prod(ranks[child] for child in children)
        ranks.append(min(size, rank))
        n_runs += size if node == len(tree) - 1 else size * rank * (size > rank)
    return ranks, n_runs


def levels(tree: Tree) -> list[list[int]]:
    """The nodes by height above the leaves. Those of one level can be run in one batch."""
    heights: list[int] = []
    for children in tree:
        heights.append(1 + max((heights[child] for child in children), default=-1))
    return [np.flatnonzero(np.equal(heights, height)).tolist() for height in range(heights[-1] + 1)]


def leaves_to_root(run: Run, laws: list[Array], tree: Tree, rank: int, degree: int, seed: int) -> Network:
    """Find each node's principal subspace in the product of its children's, then project y on the root's."""
    masks, ranks = node_masks(tree), plan(tree, rank, degree)[0]
    columns = from_scores(laws, np.random.default_rng(seed).standard_normal((min(rank, max(ranks)), len(laws))))
    polynomials, cores, rows, projectors = [], {}, {}, {}
    for leaf, x in enumerate(laws):  # Ĥ_i
        points = x[SCORES == 0]
        for _ in range(degree):
            points = add_leja_point(x, points)
        space, projector = leaf_space(x, points)
        polynomials.append(space)
        rows[leaf], projectors[leaf] = points[:, None] * masks[leaf], projector

    for level in levels(tree)[:-1]:
        parts = {node: tree[node] or (node,) for node in level}  # Ĥ_α = ⊗ U_β, but a leaf starts from its own Ĥ_i
        grids = {node: product_grid([(masks[part], rows[part]) for part in parts[node]]) for node in level}
        reduced = [node for node in level if ranks[node] < len(grids[node])]
        Z = dict(zip(reduced, run([cross(masks[node], grids[node], columns) for node in reduced]), strict=True))
        for node, grid in grids.items():
            factors = [projectors[part] for part in parts[node]]
            if node in Z:
                units = np.abs(Z[node]).max(axis=(0, 1)) + TINY  # so that every output counts
                W = kron_dot(factors, (Z[node] / units).reshape(len(grid), -1))
                U = principal_subspace(W, ranks[node])
            else:
                U = np.eye(len(grid))
            values = kron_dot([np.linalg.inv(factor) for factor in factors], U)  # of U's functions, on the grid
            chosen = well_chosen(weights(factors)[:, None] * values)
            cores[node], rows[node], projectors[node] = U, grid[chosen], np.linalg.inv(values[chosen])

    (y,) = run([product_grid([(masks[child], rows[child]) for child in tree[-1]])])  # ŷ = Π y
    root = kron_dot([projectors[child] for child in tree[-1]], y)
    return Network(tree, polynomials, [*(cores[node] for node in sorted(cores)), root])


def __getattr__(name: str) -> Any:
    homes = {"TBCF": "uq_surrogates.tensor.model"}
    if name not in homes:
        raise AttributeError(name)
    return getattr(importlib.import_module(homes[name]), name)
