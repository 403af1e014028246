"""The nodes of a growing network, and the slides' algorithm applied again to those that have grown.

A node of rank r keeps r values of x_α, its *rows*, and its samples of x_{α^c}, its *columns*; both are held as whole
points. Its *grid*, the slides' P_α points, is the product of its children's rows. Nothing is ever taken from any of
them, so no run is wasted.
"""

import math
from dataclasses import dataclass
from operator import itemgetter

import numpy as np

import tbcf
from uq_surrogates.core.tables import Array, Mask
from uq_surrogates.models.tensor.marginals import Basis, Marginal
from uq_surrogates.models.tensor.network import HUGE
from uq_surrogates.models.tensor.simulator import Run, check_size, cross
from uq_surrogates.models.tensor.trees import Tree, node_masks

ROUNDING = 1e-15  # a singular value or a gain under this share of the outputs' size is not real
UNSTABLE = 10  # a leaf's projector with an entry this large amplifies errors, as it soon does under long tails
VANISHED = 10  # a last coefficient this many times under its forecast marks a polynomial
SAFETY = 2  # the factor within which a forecast of a gain is not trusted


@dataclass(eq=False)
class Probe:
    """What is known of the function that a node lacks. probes.py fills it in."""

    sizes: tuple[int, ...] = ()  # of the node and its parent when it was probed
    gain: float = 0.0  # the error that one more function should remove
    column: Array | None = None  # the new column that this takes, if any
    worst_point: Array | None = None  # a validation point at which the node errs, to be probed too
    own_error: float = 0.0  # the node's part in the error there


class Node:
    """It starts with one point, the anchor, as its row and its column. `update` derives the annotated arrays."""

    grid: Array  # (P, d)
    factors: list[Array]  # their Kronecker product takes values on the grid to coefficients
    A: Array  # (r, M m): y on the rows and the columns
    Z: Array  # (P, M m): y on the grid and the columns
    W: Array  # (P, M m): the slides' Ŵ
    U: Array  # (P, r)
    projector: Array  # (r, r): from values on the rows to coefficients on U

    def __init__(self, mask: Mask, anchor: Array, children: list["Node"]) -> None:
        self.mask = mask
        self.children = children
        self.parent = self  # the root is its own
        for child in children:
            child.parent = self
        self.rows = anchor[None]
        self.columns = anchor[None]
        self.sizes: tuple[int, ...] = ()  # the numbers of grid points, columns and rows at the last update
        self.probe = Probe()

    @property
    def grid_size(self) -> int:
        return math.prod(len(child.rows) for child in self.children)

    def lay_grid(self) -> None:
        check_size(self.grid_size * len(self.mask))
        self.grid = tbcf.product_grid([child.mask for child in self.children], [child.rows for child in self.children])

    def reduce(self) -> None:
        """Steps 3 and 4 of the slides' algorithm."""
        self.factors = [child.projector for child in self.children] or self.factors
        self.W = tbcf.kron_dot(self.factors, self.Z)
        self.U = tbcf.leading_singular_vectors(self.W, len(self.rows))
        self.projector = divide(self.U.T @ self.W, self.A).clip(-HUGE, HUGE)  # or a deep tree of rank 1 overflows

    def residual(self) -> Array:
        """What the rows leave unexplained of Z, weighted. Between rounds, only several outputs leave any."""
        if self.Z.shape[1] == len(self.rows):
            return np.zeros_like(self.Z)
        return tbcf.importance(self.factors)[:, None] * (self.Z - divide(self.Z, self.A) @ self.A)


class Leaf(Node):
    """Its grid is its input's interpolation points, of which it starts with two.

    Of the bases that its input offers, it takes the one whose coefficients fall fastest.
    """

    basis: Basis
    stable: bool  # whether it can bear one more degree
    degree_gain: float  # the error that one more degree should remove

    def __init__(self, mask: Mask, anchor: Array, marginal: Marginal) -> None:
        super().__init__(mask, anchor, [])
        self.marginal = marginal
        self.points = anchor[mask]
        if marginal.max_degree > 0:
            self.raise_degree()

    @property
    def grid_size(self) -> int:
        return len(self.points)

    @property
    def complete(self) -> bool:
        """Whether the points are all the values of a discrete input."""
        return self.marginal.law.discrete and len(self.points) == self.marginal.reached.sum()

    def raise_degree(self) -> None:
        self.points = self.marginal.extend(self.points, self.marginal.origins[-1])

    def lay_grid(self) -> None:
        self.grid = np.outer(self.points, self.mask)

    def reduce(self) -> None:
        options = []
        for origin in self.marginal.origins:
            basis = self.marginal.basis(self.points, origin)
            projector = tbcf.projector(basis(self.points).T)
            sizes = np.linalg.norm(projector @ self.Z, axis=1) / math.sqrt(len(self.columns)) + tbcf.TINY
            amplification = np.abs(projector).max()
            lacking = next_coefficient(sizes.tolist())
            options.append((lacking * amplification, lacking, basis, projector))
        _, lacking, self.basis, projector = min(options, key=itemgetter(0))
        self.degree_gain = 0 if self.complete else SAFETY * lacking
        self.stable = bool(amplification < UNSTABLE)  # of the last basis, for which the points are chosen
        self.factors = [projector]
        super().reduce()


def next_coefficient(c: list[float]) -> float:
    """The size of the first polynomial coefficient that is lacking, forecast from the sizes c of the others."""
    by_one = c[-1]
    by_two = 0.0  # in an odd or even function, every other coefficient is small
    if len(c) > 2:
        by_one *= min(c[-1] / c[-2], 1)
    if len(c) > 3:
        by_two = c[-2] * min(c[-2] / c[-4], 1)
    return max(by_one, min(by_two, VANISHED * c[-1]))


def plant(tree: Tree, leaves: list[Leaf], anchor: Array) -> list[Node]:
    """The leaves, and new nodes above them."""
    nodes: list[Node] = [*leaves]
    for children, mask in zip(tree[len(leaves) :], node_masks(tree)[len(leaves) :], strict=True):
        nodes.append(Node(mask, anchor, [nodes[child] for child in children]))
    return nodes


def unused(points: Array, used: Array, mask: Mask) -> list[int]:
    """The indices of the points that differ, within the mask, from all the used ones."""
    seen = {point.tobytes() for point in used[:, mask]}
    return [k for k, point in enumerate(points[:, mask]) if point.tobytes() not in seen]


def divide(B: Array, A: Array) -> Array:
    """B A⁻¹, by least squares, for A square or wide."""
    return np.linalg.lstsq(A.T, B.T, rcond=ROUNDING)[0].T


def tabulate(run: Run, nodes: list[Node]) -> None:
    """Set A and Z, making the runs that they lack in one batch."""
    blocks = run([cross(node.mask, np.concatenate([node.rows, node.grid]), node.columns) for node in nodes])
    for node, block in zip(nodes, blocks, strict=True):
        table = block.reshape(len(block), -1)
        node.A = table[: len(node.rows)]
        node.Z = table[len(node.rows) :]


def update(run: Run, nodes: list[Node]) -> None:
    """Find again, from the leaves to the root, the principal subspaces that the last additions have changed."""
    grown = []
    for node in nodes:
        sizes = (node.grid_size, len(node.columns), len(node.rows))
        if sizes != node.sizes:
            node.sizes = sizes
            node.lay_grid()
            grown.append(node)
    tabulate(run, grown)
    changed = set(grown)
    for node in nodes:
        if node in changed or changed.intersection(node.children):
            changed.add(node)
            node.reduce()


def pass_error_up(node: Node) -> None:
    """While a node lacked a function, its parent could not show that it lacks it too. This spares another trace."""
    node.parent.probe.own_error = max(node.parent.probe.own_error, node.probe.own_error)


def add_functions(run: Run, nodes: list[Node], enough: float, max_rank: float) -> None:
    """Give each node the column that its probe wants, and as a row the grid point where it then errs the most.

    With several outputs, rows are added until the error is small enough.
    """
    for node in nodes:
        if node.probe.column is not None:
            node.columns = np.vstack([node.columns, node.probe.column])
            if node.children and node.probe.column is node.probe.worst_point:
                pass_error_up(node)
    tabulate(run, nodes)
    for node in nodes:
        node.probe.sizes = ()
        errors = node.residual()
        while len(node.rows) < min(max_rank, *errors.shape):
            worst = max(unused(node.grid, node.rows, node.mask), key=np.linalg.norm(errors, axis=1).item)
            node.rows = np.vstack([node.rows, node.grid[worst]])
            errors -= divide(errors, errors[[worst]]) @ errors[[worst]]
            if np.linalg.norm(errors) <= enough * math.sqrt(len(errors)):
                break
