"""The slides' method, given tree, rank and degree: the reference's steps, with nodes of one height in a batch."""

import math
from collections.abc import Sequence

import numpy as np

import tbcf
from uq_surrogates.core.tables import Array
from uq_surrogates.models.tensor.marginals import Marginal, from_scores
from uq_surrogates.models.tensor.network import Network
from uq_surrogates.models.tensor.simulator import Run, cross
from uq_surrogates.models.tensor.trees import Tree, by_height


def plan(marginals: Sequence[Marginal], tree: Tree, rank: int, degree: int) -> tuple[list[int], int]:
    """Each node's rank, and the runs that they cost: P_α M_α for each node that is reduced, with M_α = rank.

    A leaf keeps all its polynomials, unless reducing it saves its parent more runs than it costs.
    """
    ranks = [min(degree, marginal.max_degree) + 1 for marginal in marginals]
    n_runs = 0
    for node in range(len(marginals), len(tree)):
        is_root = node == len(tree) - 1
        n_samples = 1 if is_root else rank
        for leaf in (child for child in tree[node] if not tree[child]):
            runs_per_function = n_samples * math.prod(ranks[child] for child in tree[node] if child != leaf)
            if (ranks[leaf] - rank) * runs_per_function > ranks[leaf] * rank:
                n_runs += ranks[leaf] * rank
                ranks[leaf] = rank
        size = math.prod(ranks[child] for child in tree[node])
        ranks.append(min(size, rank))
        if is_root or size > rank:
            n_runs += size * n_samples
    return ranks, n_runs


def fit_fixed(run: Run, marginals: Sequence[Marginal], tree: Tree, rank: int, degree: int, seed: int) -> Network:
    """Find each node's principal subspace in the product of its children's, then project y on the root's."""
    d = len(marginals)
    ranks, _ = plan(marginals, tree, rank, degree)
    samples = from_scores(marginals, np.random.default_rng(seed).standard_normal((min(rank, max(ranks)), d)))

    def balanced(X: Array) -> Array:
        """The outputs in units such that each counts alike."""
        (y,) = run([X])
        return y / (np.abs(y).max(axis=0) + tbcf.TINY)

    bases = []
    spaces = {}
    for leaf, marginal in enumerate(marginals):
        points = np.array([marginal.median])
        for _ in range(min(degree, marginal.max_degree)):
            points = marginal.extend(points)
        bases.append(marginal.basis(points))
        spaces[leaf] = tbcf.leaf_space(np.arange(d) == leaf, bases[leaf].polynomials, points)

    cores = {}
    for layer in by_height(tree)[:-1]:
        for node in layer:
            if tree[node]:
                spaces[node] = tbcf.tensor_product([spaces[child] for child in tree[node]])
        reduced = [node for node in layer if ranks[node] < len(spaces[node].points)]
        run([cross(spaces[node].alpha, spaces[node].points, samples) for node in reduced])  # found again below
        for node in layer:
            if node in reduced:
                cores[node] = tbcf.principal_subspace(balanced, spaces[node], samples, ranks[node])
                spaces[node] = tbcf.subspace(spaces[node], cores[node])
            else:
                cores[node] = np.eye(ranks[node])

    root = tbcf.tensor_product([spaces[child] for child in tree[-1]])
    (y,) = run([root.points])
    cores[len(tree) - 1] = tbcf.least_squares(root, y)
    return Network(tree, bases, [cores[node] for node in range(len(tree))])
