"""A fitted composed function as plain arrays: its values, and its exact moments and Sobol indices."""

import math
from typing import NamedTuple

import numpy as np
from scipy import linalg

import tbcf
from uq_surrogates.core.tables import Array, by_chunks
from uq_surrogates.models.tensor.marginals import Basis
from uq_surrogates.models.tensor.trees import Tree

MAX_CORE = 10**7  # rows of a node's core, once the constant has joined each child's functions
FLAT = 1e-14  # an output that varies by less than this share of its size is constant but for rounding
HUGE = 1e30  # stands for infinity, where a result must still be squared or multiplied
CACHE_WIDTH = 256  # chunks are no longer than for a node of this many products, so that those stay in cache


class Network(NamedTuple):
    """A node's functions are its core's combinations of the products of its children's; the root's are the outputs."""

    tree: Tree
    bases: list[Basis]
    cores: list[Array]  # (Q, rank) for each node: Q is degree + 1 at a leaf, else the product of the children's ranks

    @classmethod
    def constant(cls, tree: Tree, value: Array) -> "Network":
        """The network that gives the (m,) value everywhere."""
        degree_zero = Basis(tbcf.Polynomials(np.empty(0), np.empty(0)))
        return cls(tree, [degree_zero] * tree.count(()), [*np.ones((len(tree) - 1, 1, 1)), value[None]])

    def mean(self, X: Array) -> Array:
        """The outputs, (n, m)."""
        return by_chunks(self._contract, X, max(CACHE_WIDTH, *map(len, self.cores)))

    def _contract(self, X: Array) -> Array:
        d = len(self.bases)
        x = np.ascontiguousarray(X.T)
        waiting: dict[int, Array] = {}  # the (rank, n) values of the inner nodes whose parent is yet to come

        def values(node: int) -> Array:
            return self.cores[node].T @ self.bases[node](x[node]) if node < d else waiting.pop(node)

        for node in range(d, len(self.tree)):
            waiting[node] = self.cores[node].T @ tbcf.products([values(child) for child in self.tree[node]])
        return values(len(self.tree) - 1).T

    def leverage(self, X: Array) -> Array:
        """The mean over the leaves of their leverage, (n, 1)."""
        return np.mean(list(map(Basis.leverage, self.bases, X.T)), axis=0)[:, None]

    def moments(self) -> tuple[Array, Array]:
        """The mean and the variance, each (m,)."""
        root = with_constants(self)[-1]
        return root[0], np.sum(root[1:] ** 2, axis=0)

    def sobol_indices(self) -> tuple[Array, Array]:
        """The first-order and the total indices, each (d, m). They are zero for a constant output."""
        *cores, root = with_constants(self)
        root = root / (np.abs(root).max(axis=0) + tbcf.TINY)
        partial = [partial_variances(self.tree, [*cores, column[:, None]]) for column in root.T]
        variance = np.sum(root[1:] ** 2, axis=0)
        first, total = np.stack(partial, axis=-1) / np.where(variance > FLAT**2, variance, np.inf)
        return first, total


def with_constants(network: Network) -> list[Array]:
    """The same function's cores, such that every node's functions are orthonormal and the first of them is 1."""
    cores = []
    changes: list[Array] = []  # each node's old functions, in terms of its new ones
    for children, core in zip(network.tree, network.cores, strict=True):
        if math.prod(len(changes[child]) for child in children) > MAX_CORE:
            raise ValueError("a node is too wide for moments and indices: use a tree with fewer children per node")
        W = tbcf.kron_dot([changes[child] for child in children], core) if children else core
        Q, R = np.linalg.qr(W[1:])
        cores.append(linalg.block_diag(1.0, Q))
        changes.append(np.vstack([W[:1], R]))
    return [*cores[:-1], W]


def partial_variances(tree: Tree, cores: list[Array]) -> Array:
    """Each input's first-order and total variance, (2, d), for one output's cores from `with_constants`.

    At each node, y = Σ_k u_k(x_α) v_k(x_{α^c}). Going down, a node is handed the mean of v as a first column, beside
    a matrix S such that S Sᵀ is the mean of v vᵀ.
    """
    handed = {len(tree) - 1: np.ones((1, 2))}
    variances = np.empty((2, tree.count(())))
    for node, children in reversed(list(enumerate(tree))):
        E = cores[node] @ handed.pop(node)
        if not children:
            variances[0, node] = np.sum(E[1:, 0] ** 2)
            variances[1, node] = np.sum(E[1:, 1:] ** 2)
        ranks = [cores[child].shape[1] for child in children]
        for axis, child in enumerate(children):
            # The siblings' functions join v. They are orthonormal, and only their first has a mean.
            F = np.moveaxis(E.reshape(*ranks, -1), axis, 0)
            mean = F.reshape(len(F), -1)[:, 0]
            S = F[..., 1:].reshape(len(F), -1)
            handed[child] = np.column_stack([mean, np.linalg.qr(S.T).R.T])
    return variances
