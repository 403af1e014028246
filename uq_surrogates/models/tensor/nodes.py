"""The nodes of a growing network, and the slides' algorithm applied again to those that have grown.

A node of rank r keeps r values of x_α, its *rows*, and its samples of x_{α^c}, its *columns*; both are held as whole
points. Its *grid*, the slides' P_α points, is the product of its children's rows. Nothing is ever taken from any of
them, so no run is wasted.
"""

import math
from dataclasses import dataclass

import numpy as np

import tbcf
from uq_surrogates.core.tables import Array, Mask
from uq_surrogates.models.tensor.marginals import Marginal
from uq_surrogates.models.tensor.simulator import MAX_NUMBERS, Run, cross
from uq_surrogates.models.tensor.trees import Tree, node_masks

RCOND = 1e-15  # singular values under this share of the largest are rounding
LARGEST_PROJECTOR = 1e30  # beyond which a deep tree of rank 1 would overflow
UNSTABLE = 10  # a leaf's projector with an entry this large amplifies errors, as it soon does under long tails
STEEPEST_FALL = 0.03  # from one polynomial coefficient to the next; a steeper one may be chance
VANISHED = 10  # a last coefficient this many times under its forecast marks a polynomial
SAFETY = 2  # on the forecast of the next coefficient


@dataclass(eq=False)
class Probe:
    """What is known of the function that a node lacks. probes.py fills it in."""

    sizes: tuple[int, ...] = ()  # of the node and its parent when it was probed
    gain: float = 0.0  # the error that one more function should remove
    column: Array | None = None  # the new column that this takes, if any
    weight: float = 1.0  # of that column
    suspect: Array | None = None  # a validation point that the node fails at, to be probed too
    blame: float = 0.0  # the node's own part in the error there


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
        self.rows = anchor[None]
        self.columns = anchor[None]
        self.column_weights = np.ones(1)  # how much an error in each column counts
        self.sizes: tuple[int, ...] = ()  # the numbers of grid points, columns and rows at the last update
        self.probe = Probe()

    @property
    def grid_size(self) -> int:
        return math.prod(len(child.rows) for child in self.children)

    def lay_grid(self) -> None:
        if self.grid_size * len(self.mask) > MAX_NUMBERS:
            raise ValueError(f"a node needs {self.grid_size} runs: use a tree with fewer children per node")
        self.grid = tbcf.product_grid([child.mask for child in self.children], [child.rows for child in self.children])

    def reduce(self) -> None:
        """Steps 3 and 4 of the slides' algorithm."""
        if self.children:
            self.factors = [child.projector for child in self.children]
        self.W = tbcf.kron_dot(self.factors, self.Z)
        self.U = tbcf.leading_singular_vectors(self.W, len(self.rows))
        self.projector = divide(self.U.T @ self.W, self.A).clip(-LARGEST_PROJECTOR, LARGEST_PROJECTOR)

    def residual(self) -> Array:
        """What the rows leave unexplained of Z, weighted. Between rounds, only several outputs leave any."""
        if self.Z.shape[1] == len(self.rows):
            return np.zeros_like(self.Z)
        return tbcf.importance(self.factors)[:, None] * (self.Z - divide(self.Z, self.A) @ self.A)


class Leaf(Node):
    """Its grid is its input's interpolation points, of which it starts with two."""

    polynomials: tbcf.Polynomials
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
        self.points = self.marginal.extend(self.points)

    def lay_grid(self) -> None:
        self.polynomials = self.marginal.polynomials(self.points)
        space = tbcf.leaf_space(self.mask, self.polynomials, self.points)
        self.grid = space.points
        self.factors = [tbcf.projector(V) for V in space.factors]
        self.stable = bool(np.abs(self.factors[0]).max() < UNSTABLE)

    def reduce(self) -> None:
        super().reduce()
        W = self.W.reshape(len(self.W), len(self.columns), -1) * self.column_weights[:, None]
        sizes = np.sqrt(np.sum(W**2, axis=(1, 2)) / len(self.columns)) + tbcf.TINY
        self.degree_gain = 0 if self.complete else SAFETY * next_coefficient(sizes.tolist())


def next_coefficient(c: list[float]) -> float:
    """The size of the first polynomial coefficient that is lacking, forecast from the sizes c of the others."""
    by_one = c[-1]
    by_two = 0.0  # in an odd or even function, every other coefficient is small
    if len(c) > 2:
        by_one *= min(max(c[-1] / c[-2], STEEPEST_FALL), 1)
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
    return np.asarray(np.linalg.lstsq(A.T, B.T, rcond=RCOND)[0]).T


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


def add_functions(run: Run, nodes: list[Node], level: float, max_rank: float) -> None:
    """Give each node the column that its probe wants, and as a row the grid point where it then errs the most.

    With several outputs, rows are added until the error is down to the level.
    """
    for node in nodes:
        if node.probe.column is not None:
            node.columns = np.vstack([node.columns, node.probe.column])
            node.column_weights = np.append(node.column_weights, node.probe.weight)
    tabulate(run, nodes)
    for node in nodes:
        node.probe.sizes = ()
        errors = node.residual()
        while len(node.rows) < min(max_rank, *errors.shape):
            worst = max(unused(node.grid, node.rows, node.mask), key=np.linalg.norm(errors, axis=1).item)
            node.rows = np.vstack([node.rows, node.grid[worst]])
            errors -= divide(errors, errors[[worst]]) @ errors[[worst]]
            if np.linalg.norm(errors) <= level * math.sqrt(len(errors)):
                break
