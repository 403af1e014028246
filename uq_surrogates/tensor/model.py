"""TBCF."""

import math
import statistics
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import reduce
from itertools import chain, combinations, takewhile
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import linalg, stats

from uq_surrogates.tensor.old import (
    MAX_DEGREE,
    MAX_NUMBERS,
    SCORES,
    TINY,
    Array,
    Inputs,
    Mask,
    Moments,
    Network,
    Polynomials,
    Run,
    SobolIndices,
    Tree,
    add_leja_point,
    cross,
    evaluate,
    from_scores,
    kron_dot,
    leaf_space,
    leaves_to_root,
    logger,
    node_masks,
    plan,
    principal_subspace,
    product_grid,
    quantiles,
    tails_dominate,
    weights,
)

# Moments and Sobol indices, by contracting the tree


def with_constants(network: Network) -> list[Array]:
    """The same function's cores, such that every node's functions are orthonormal and the first of them is 1."""
    cores, changes = [], list[Array]()
    for children, core in zip(network.tree, network.cores, strict=True):
        if math.prod(len(changes[child]) for child in children) > MAX_NUMBERS / 10:
            raise ValueError("a node is too wide for moments and indices: use a tree with fewer children per node")
        W = kron_dot([changes[child] for child in children], core) if children else core
        Q, R = np.linalg.qr(W[1:])
        cores.append(linalg.block_diag(1.0, Q))
        changes.append(np.vstack([W[:1], R]))
    return [*cores[:-1], W]


def partial_variances(tree: Tree, cores: list[Array]) -> Array:
    """Each input's first-order and total variance, (2, d), for one output's cores from `with_constants`.

    At each node, y = Σ_k u_k(x_α) v_k(x_{α^c}). Going down, a node is handed the mean of v as a first column, beside
    a matrix S such that S Sᵀ is the mean of v vᵀ.
    """
    above = {len(tree) - 1: np.ones((1, 2))}
    variances = np.empty((2, tree.count(())))
    for node, children in reversed(list(enumerate(tree))):
        E = cores[node] @ above.pop(node)
        if not children:
            variances[:, node] = np.sum(E[1:, 0] ** 2), np.sum(E[1:, 1:] ** 2)
        for axis, child in enumerate(children):
            # The siblings' functions join v. They are orthonormal, and only their first has a mean.
            F = np.moveaxis(E.reshape(*(cores[c].shape[1] for c in children), -1), axis, 0)
            mean, S = F.reshape(len(F), -1)[:, 0], F[..., 1:].reshape(len(F), -1)
            above[child] = np.column_stack([mean, np.linalg.qr(S.T).R.T])
    return variances


# Beyond the slides: ranks and degrees from the function
#
# A node keeps r values of x_α, its rows, and its samples of x_{α^c}, its columns. Rows come from the grid of the
# children's rows, as above. When columns come likewise from the siblings' rows and the parent's columns, neighbours
# share their runs, and a single new run, a probe, tells whether a node lacks a function. Where the network errs
# though no probe says so, a search shares the error at one validation point among the nodes, as their blame.
#
# From here on, the round factors are margins found by experiment, not part of the mathematics.


@dataclass(eq=False)
class Node:
    """A node that grows: `add_functions` appends to its rows and columns, and nothing is ever taken from them."""

    mask: Mask
    rows: Array  # (r, d)
    columns: Array  # (M, d)
    column_weights: Array  # (M,)
    children: list["Node"] = field(default_factory=list)
    law: Array = field(init=False)  # at a leaf: the quantiles,
    points: Array = field(init=False)  # and the interpolation points

    # Derived by `update`
    sizes: tuple[int, ...] = ()  # the numbers of grid points, columns and rows at the time
    grid: Array = field(init=False)
    polynomials: Polynomials = field(init=False)
    factors: list[Array] = field(init=False)  # their Kronecker product takes values on the grid to coefficients
    A: Array = field(init=False)  # y on the rows and the columns
    Z: Array = field(init=False)  # y on the grid and the columns
    W: Array = field(init=False)
    U: Array = field(init=False)
    projector: Array = field(init=False)  # from values on the rows to coefficients on U
    degree_gain: float = 0.0  # at a leaf: the error that one more degree should remove,
    stable: bool = True  # and whether it can bear one, which under long tails it soon cannot

    # Found by `probe` and `assign_blame`
    probed: tuple[int, ...] = ()  # the sizes of the node and its parent at the time
    gain: float = 0.0  # the error that one more function should remove
    wanted: tuple[Array, float] | None = None  # the column that this takes, if any, and its weight
    suspect: Array | None = None  # a validation point that the node fails at, to be probed too
    blame: float = 0.0  # the node's own part in the error there


def plant(tree: Tree, leaves: list[Node], anchor: Array) -> list[Node]:
    """The leaves and the nodes above them, each of which starts with the anchor as its one row and column."""
    nodes = leaves.copy()
    for children, mask in zip(tree[len(leaves) :], node_masks(tree)[len(leaves) :], strict=True):
        nodes.append(Node(mask, anchor[None], anchor[None], np.ones(1), [nodes[child] for child in children]))
    return nodes


def candidates(node: Node, depth: int) -> list[tuple[Mask, Array, Array]]:
    """Values of x_α: at depth 0 the node's rows, at depth 1 its grid, at depth 2 its children's grids combined.

    They may be too many to list, so they come as the factors of a product grid: (mask, points, projector).
    """
    if depth == 0:
        return [(node.mask, node.rows, node.projector)]
    if not node.children:
        return [(node.mask, node.grid, node.factors[0])]
    return [factor for child in node.children for factor in candidates(child, depth - 1)]


def unused(points: Array, used: Array, mask: Mask) -> list[int]:
    """The indices of the points that differ, within the mask, from all the used ones."""
    seen = {point.tobytes() for point in used[:, mask]}
    return [k for k, point in enumerate(points[:, mask]) if point.tobytes() not in seen]


def divide(B: Array, A: Array) -> Array:
    """B A⁻¹, by least squares, for A square or wide. On such small matrices, `lstsq` is mostly overhead."""
    solution: Array = linalg.lapack.dgelss(A.T, B.T, cond=1e-15)[1]
    return solution[: len(A)].T


def tabulate(run: Run, nodes: list[Node]) -> None:
    """Set A and Z, making the runs that they lack in one batch."""
    blocks = run([cross(node.mask, np.concatenate([node.rows, node.grid]), node.columns) for node in nodes])
    for node, block in zip(nodes, blocks, strict=True):
        table = block.reshape(len(block), -1)
        node.A, node.Z = table[: len(node.rows)], table[len(node.rows) :]


def residual(node: Node) -> Array:
    """What the node's rows leave unexplained of Z, weighted. Between rounds, only several outputs leave any."""
    if node.Z.shape[1] == len(node.rows):
        return np.zeros_like(node.Z)
    return weights(node.factors)[:, None] * (node.Z - divide(node.Z, node.A) @ node.A)


def next_coefficient(leaf: Node) -> float:
    """Twice, for safety, the first polynomial coefficient that a leaf lacks, extrapolated from its last ones."""
    W = leaf.W.reshape(len(leaf.W), len(leaf.columns), -1) * leaf.column_weights[:, None]
    c = (np.sqrt(np.sum(W**2, axis=(1, 2)) / len(leaf.columns)) + TINY).tolist()
    by_one = c[-1] * min(max(c[-1] / c[-2], 0.03), 1) if len(c) > 2 else c[-1]  # a steeper fall may be chance
    by_two = c[-2] * min(c[-2] / c[-4], 1) if len(c) > 3 else 0  # in an odd or even function, every other one is small
    return 2 * max(by_one, min(by_two, 10 * c[-1]))  # but a last one that vanishes marks a polynomial


def update(run: Run, nodes: list[Node]) -> None:
    """Find again, from the leaves to the root, the principal subspaces that the last additions have changed."""
    grown = []
    for node in nodes:
        size = math.prod(len(child.rows) for child in node.children) if node.children else len(node.points)
        if node.sizes != (sizes := (size, len(node.columns), len(node.rows))):
            node.sizes = sizes
            grown.append(node)
            if node.children:
                node.grid = product_grid([(child.mask, child.rows) for child in node.children])
            else:
                node.grid = node.points[:, None] * node.mask
                node.polynomials, projector = leaf_space(node.law, node.points)
                node.factors, node.stable = [projector], bool(np.abs(projector).max() < 10)
    tabulate(run, grown)
    changed = set(grown)
    for node in nodes:
        if node in changed or changed.intersection(node.children):
            changed.add(node)
            node.factors = [child.projector for child in node.children] or node.factors
            node.W = kron_dot(node.factors, node.Z)
            node.U = principal_subspace(node.W, len(node.rows))
            node.projector = divide(node.U.T @ node.W, node.A).clip(-1e30, 1e30)  # a deep tree of rank 1 can overflow
            if not node.children:
                node.degree_gain = next_coefficient(node)


def new_column(node: Node, parent: Node) -> tuple[Array, float] | None:
    """A column to probe, and its weight: the suspect, or the newest of those that share most runs with the parent."""
    if node.suspect is not None and unused(node.suspect[None], node.columns, ~node.mask):
        return node.suspect, 1.0
    for depth in range(3):
        factors = [factor for child in parent.children if child is not node for factor in candidates(child, depth)]
        # Of any M + 1 columns one is new, so only that many are listed, from the end of the product grid.
        ends, n = [(~parent.mask, parent.columns)], math.ceil((len(node.columns) + 1) / len(parent.columns))
        for mask, points, _ in reversed(factors):
            ends.insert(0, (mask, points[-n:]))
            n = math.ceil(n / len(points))
        if fresh := unused(columns := product_grid(ends), node.columns, ~node.mask):
            parts = [weights([P])[-len(points) :] for (*_, P), (_, points) in zip(factors, ends, strict=False)]
            return columns[fresh[-1]], min(float(reduce(np.outer, [*parts, parent.column_weights]).flat[fresh[-1]]), 1)
    return None


def probe(run: Run, nodes: list[Node], rng: np.random.Generator) -> None:
    """Set the gain of each node that has grown, or whose parent has, from its error at a new row and a new column."""
    trials, blocks = [], []
    for parent in nodes:
        for node in parent.children:
            size = node.sizes[0] if node.children else len(node.points) > len(node.rows)  # not at every new degree
            if node.probed == (sizes := (size, *node.sizes[1:], *parent.sizes[:2])):
                continue
            node.probed, node.wanted = sizes, None
            node.gain = np.linalg.norm(residual(node)) / math.sqrt(len(node.grid) * len(node.columns))
            if (fresh := unused(node.grid, node.rows, node.mask)) and (column := new_column(node, parent)):
                k = fresh[-1] if node.children else fresh[rng.integers(len(fresh))]
                trials.append((node, weights(node.factors)[k], column))
                rows, columns = np.vstack([node.rows, node.grid[k]]), np.vstack([node.columns, column[0]])
                blocks.append(cross(node.mask, rows, columns))
    for (node, weight, column), block in zip(trials, run(blocks), strict=True):
        interpolated = divide(block[-1, :-1].reshape(1, -1), node.A) @ block[:-1, -1]
        gain = weight * column[1] * np.linalg.norm(block[-1, -1] - interpolated)
        if node.children and column[0] is node.suspect:  # over many inputs, a grid spans little of x_α
            gain = np.clip(3 * node.blame, gain, 1e4 * gain)  # so the probe may fall far short, but zero means zero
        if gain > 2 * node.gain:  # or else the columns at hand will do, and they cost nothing
            node.gain, node.wanted = gain, column


def add_functions(run: Run, nodes: list[Node], level: float, max_rank: float) -> None:
    """Give each node the column that it wants, and as a row the grid point where it then errs the most.

    With several outputs, rows are added until the error is down to the level.
    """
    for node in nodes:
        if node.wanted:
            node.columns = np.vstack([node.columns, node.wanted[0]])
            node.column_weights = np.append(node.column_weights, node.wanted[1])
    tabulate(run, nodes)
    for node in nodes:
        errors, node.probed = residual(node), ()
        while len(node.rows) < min(max_rank, *errors.shape):
            k = max(unused(node.grid, node.rows, node.mask), key=np.linalg.norm(errors, axis=1).item)
            node.rows = np.vstack([node.rows, node.grid[k]])
            errors -= divide(errors, errors[[k]]) @ errors[[k]]
            if np.linalg.norm(errors) <= level * math.sqrt(len(errors)):
                break


def assign_blame(run: Run, nodes: list[Node], x: Array, level: float) -> None:
    """Share the error at x among the nodes, and make x the suspect of those whose subtree errs by over the level."""
    values = dict[Node, Array]()  # of each node's functions, at x
    for node in nodes[:-1]:
        factors = [values[child] for child in node.children] or [node.polynomials(x[node.mask])]
        values[node] = reduce(np.outer, factors).ravel() @ node.U
    errors: dict[Node, Array] = dict.fromkeys(nodes, np.zeros(1))  # if only the inputs under a node were approximated

    def measure(group: list[Node]) -> None:
        y, *blocks = run([x[None], *(cross(node.mask, node.rows, x[None])[:, 0] for node in group)])
        for node, block in zip(group, blocks, strict=True):
            errors[node] = y - values[node] @ node.projector @ block

    def own_part(node: Node) -> float:
        return float(np.linalg.norm(errors[node] - sum(errors[child] for child in node.children)))

    # Each row costs a run, so a leaf is measured only if its parent has an error that the inner nodes leave open.
    measure([node for node in nodes[:-1] if node.children])
    parents = [node for node in nodes if node is nodes[-1] or own_part(node) > level]
    measure([child for parent in parents for child in parent.children if not child.children])
    for node in nodes[:-1]:
        node.blame = own_part(node)
        node.suspect, node.probed = (x, ()) if np.linalg.norm(errors[node]) > level else (None, node.probed)


def pass_blame_up(nodes: list[Node], enlarged: list[Node]) -> None:
    """Blame the parent of each inner node that took its suspect as a column, which spares a search for each ancestor.

    While the child lacked a function, the parent could not show that it lacks it too.
    """
    blames = {node: node.blame for node in enlarged if node.children and node.wanted and node.wanted[0] is node.suspect}
    for parent in nodes:
        parent.blame = max([parent.blame, *(blames[child] for child in parent.children if child in blames)])


# Beyond the slides: the tree from the function


def linear_tree(d: int) -> Tree:
    """(((0, 1), 2), ...): the tree behind the slides' table, and the first to be tried."""
    tree: Tree = [()] * d + [(0, 1)[:d]]
    return tree + [(d + leaf - 2, leaf) for leaf in range(2, d)]


def interactions(run: Run, anchor: Array, moved: Array) -> Array:
    """The mixed differences of y, (d, d, m), as the inputs move in pairs from the anchor."""
    d, alone = len(anchor), np.eye(len(anchor), dtype=bool)
    i, j = np.triu_indices(d, 1)
    y0, y1, y2 = run([anchor[None], np.where(alone, moved, anchor), np.where(alone[i] | alone[j], moved, anchor)])
    H = np.zeros((d, d, y0.shape[1]))
    H[i, j] = H[j, i] = y2 - y1[i] - y1[j] + y0
    return H


def cut_size(H: Array, mask: Mask) -> float:
    """A smooth count of the independent interactions above 1 between a group of inputs and the rest."""
    return float(np.log1p(np.linalg.svd(H[mask][:, ~mask].reshape(mask.sum(), -1), compute_uv=False)).sum())


def find_tree(H: Array) -> Tree:
    """Merge, again and again, the two groups of inputs whose union interacts the least with the rest."""
    tree: Tree = [()] * len(H)
    groups = dict(enumerate(np.eye(len(H), dtype=bool)))
    sizes = {(a, b): cut_size(H, groups[a] | groups[b]) for a, b in combinations(groups, 2)}
    while sizes:
        a, b = min(sizes, key=sizes.__getitem__)
        union = groups.pop(a) | groups.pop(b)
        sizes = {pair: size for pair, size in sizes.items() if a not in pair and b not in pair}
        sizes |= {(len(tree), other): cut_size(H, union | mask) for other, mask in groups.items()}
        groups[len(tree)] = union
        tree.append((a, b))
    return tree


# Beyond the slides: from a tolerance and a budget to a model


class Validation:
    """Random points that the fit does not use. As errors hide in the tails, they are drawn wide and weighted back."""

    def __init__(self, simulator: "Simulator", laws: list[Array], rng: np.random.Generator) -> None:
        self.simulator, self.laws, self.rng = simulator, laws, rng
        self.X: Array = np.empty((0, len(laws)))
        self.y: Array = np.empty(0)
        self.weights: Array = np.empty(0)
        self.taken: list[int] = []  # the points that have since been handed over to the fit

    def top_up(self, n: float) -> None:
        """Bring the number of points up to n."""
        if n >= len(self.X) + 1:
            z = self.rng.standard_normal((int(n) - len(self.X), len(self.laws)))
            width = 1 + 0.6 / math.sqrt(len(self.laws))  # such that the weights are about as uneven at any d
            X = np.vstack([self.X, from_scores(self.laws, width * z)])
            self.X, self.y = X, self.simulator([X])[0]
            self.weights = np.append(self.weights, np.exp((1 - width**2) * np.sum(z**2 - 1, axis=1) / 2))

    def renew(self) -> None:
        """Keep the points a small share of the runs and of the budget, but take many before believing y constant."""
        simulator, n_fresh = self.simulator, len(self.X) - len(self.taken)
        wanted = max(20, len(simulator.used) ** (2 / 3) / 2)
        wanted = min(wanted, simulator.budget / 5, n_fresh + simulator.left / 2)
        if n_fresh < max(4, 0.8 * wanted):  # several at a time, to keep batches large
            self.top_up(len(self.taken) + max(4, wanted))
        while (self.y == self.y[0]).all() and len(self.X) < min(200, simulator.left / 2):
            self.top_up(2 * len(self.X))

    def take(self, priorities: Array) -> Array:
        """Hand over to the fit the point of highest priority that it has not had yet."""
        self.taken.append(max(sorted(set(range(len(self.X))) - set(self.taken)), key=priorities.item))
        return self.X[self.taken[-1]]

    def spread(self) -> Array:
        """The unit of each output's error: its standard deviation, or its size if it is constant to rounding."""
        size = np.where(self.y.any(axis=0), np.abs(self.y).max(axis=0), 1)
        y, shares = self.y / size, self.weights / self.weights.sum()
        std = np.sqrt(shares @ (y - shares @ y) ** 2 * len(y) / (len(y) - 1))
        return size * np.where(std > 1e-14, std, 1)

    def errors(self, network: Network) -> Array:
        """Each point's part in the relative RMS error, which is their norm.

        A point that was taken can only add to it: dropping the worst points, mended or not, would flatter the fit.
        """
        relative = ((evaluate(network, self.X) - self.y) / self.spread()).clip(-1e100, 1e100)
        return np.sqrt(self.weights / np.delete(self.weights, self.taken).sum() * np.mean(relative**2, axis=1))

    def confirm(self) -> None:
        """Double the points, as far as the budget allows: they favour a network that they chose among many."""
        self.top_up(len(self.X) + min(len(self.X), self.simulator.budget - len(self.simulator.runs.index)))


class Growth:
    """The nodes of a growing network, and the steps that `grow` takes with them."""

    def __init__(
        self, simulator: "Simulator", laws: list[Array], tree: Tree | None, max_rank: float, max_degree: int, seed: int
    ) -> None:
        self.simulator, self.max_rank, self.max_degree = simulator, max_rank, max_degree
        self.tree, self.tree_is_final = tree or linear_tree(len(laws)), tree is not None or len(laws) < 4
        self.rng, other = np.random.default_rng(seed).spawn(2)
        self.validation = Validation(simulator, laws, other)
        self.validation.renew()
        self.units = self.validation.spread() * math.sqrt(self.validation.y.shape[1])
        sizes = np.linalg.norm(self.validation.y / self.units, axis=1)
        self.rounding = 1e-15 * sizes.max()  # no gain below this is real
        # Every node starts from one point: near the centre, but not at it, where odd functions vanish.
        self.anchor = from_scores(laws, self.rng.uniform(-0.25, 0.25, (1, len(laws))))[0]
        if np.linalg.norm(self.run([self.anchor[None]])[0]) < 0.3 * np.median(sizes):  # too small to divide by
            self.anchor = self.validation.take(sizes)
        self.leaves = []
        for mask, x in zip(np.eye(len(laws), dtype=bool), laws, strict=True):
            leaf = Node(mask, self.anchor[None], self.anchor[None], np.ones(1))
            leaf.law, leaf.points = x, add_leja_point(x, self.anchor[mask])
            self.leaves.append(leaf)
        self.nodes = plant(self.tree, self.leaves, self.anchor)

    def run(self, blocks: list[Array]) -> list[Array]:
        """The outputs, in units such that the norm of an error is relative."""
        return [y / self.units for y in self.simulator(blocks)]

    def network(self) -> Network:
        """The network as it now stands, in the function's units."""
        update(self.run, self.nodes)
        cores = [node.U for node in self.nodes[:-1]] + [self.nodes[-1].W * self.units]
        return Network(self.tree, [leaf.polynomials for leaf in self.leaves], cores)

    def change_tree(self, tol: float) -> bool:
        """Look for a better tree, once, when the d²/2 runs that it takes are few beside what the ranks are costing."""
        d, simulator = len(self.leaves), self.simulator
        rank = max(len(node.rows) for node in self.nodes[d:])
        cost_of_ranks = d * rank**3
        if self.tree_is_final or d * d / 2 > min(cost_of_ranks / 3, len(simulator.used) / 2, simulator.left / 4):
            return False
        self.tree_is_final = True
        H = interactions(self.run, self.anchor, np.array([leaf.points[1] for leaf in self.leaves]))
        H /= max(tol, 1e-12, self.rounding)
        found = find_tree(H)
        old, new = (sum(cut_size(H, mask) for mask in node_masks(tree)[d:]) for tree in (self.tree, found))
        if new >= 0.8 * old:  # not worth building the inner nodes again
            return False
        self.tree, self.nodes = found, plant(found, self.leaves, self.anchor)
        for leaf in self.leaves:
            leaf.probed = ()
        return True

    def gains(self, failure: Array | None = None, level: float = 0.0) -> Array:
        """What one more function would gain at each node, followed by what one more degree would at each leaf.

        Given a point where the network fails, the nodes whose error there is above the level are probed at it too.
        """
        if failure is not None:
            assign_blame(self.run, self.nodes, failure, level)
        probe(self.run, self.nodes, self.rng)
        gains = [node.gain * (len(node.rows) < len(node.grid)) for node in self.nodes]
        allowed = [len(node.rows) < self.max_rank for node in self.nodes]
        for leaf in self.leaves:
            # A leaf's blame that is far above what its probe finds is not for lack of rank, but of degree.
            unexplained = leaf.blame / 3 if failure is not None and leaf.blame > 30 * leaf.gain else 0
            gains.append(max(leaf.degree_gain, unexplained))
            allowed.append(leaf.stable and len(leaf.points) <= self.max_degree)
        # A gain that a limit forbids stays in the error, so one far smaller would not be noticed.
        floor = max(self.rounding, np.where(allowed, 0, gains).max() / 10)
        return np.where(allowed & (np.array(gains) > floor), gains, 0)

    def affordable(self, wanted: Iterable[int]) -> list[int]:
        """The first of these indices into the gains that cost half the runs left together, or else one that fits."""
        nodes, left = self.nodes, self.simulator.left
        parents = {child: parent for parent in nodes for child in parent.children}
        sizes = {node: len(node.grid) for node in nodes}  # as they will be: each child's new row multiplies them
        chosen, spent = list[int](), 0
        for k in wanted:
            node = nodes[k % len(nodes)]
            cost = len(node.grid) if k < len(nodes) else len(node.columns)
            if parent := parents.get(node) if k < len(nodes) else None:
                added = sizes[parent] // len(node.rows)
                cost += added * len(parent.columns)
            if cost > left:
                continue
            if (spent := spent + cost) > left / 2 and chosen:
                break
            chosen.append(k)
            if parent:
                sizes[parent] += added
        return chosen

    def enlarge(self, gains: Array, target: float) -> None:
        """Take the largest gains. Those far below them can wait, and those that together are under the target stay."""
        nodes, order = self.nodes, np.argsort(gains, kind="stable")
        needed = order[(np.cumsum(gains[order] ** 2) >= target**2) & (gains[order] > gains.max() / 30)]
        if not (chosen := self.affordable(needed[::-1])):
            raise BudgetSpent
        enlarged = [nodes[k] for k in chosen if k < len(nodes)]
        add_functions(self.run, enlarged, gains[chosen[-1]], self.max_rank)
        pass_blame_up(nodes, enlarged)
        for leaf in (self.leaves[k - len(nodes)] for k in chosen if k >= len(nodes)):
            leaf.points = add_leja_point(leaf.law, leaf.points)
        update(self.run, nodes)


def stalled(history: list[tuple[int, float]], goal: float, d: int, budget: float) -> bool:
    """Whether to give up, given the runs and the least error after each round."""
    n_runs, error = history[-1]
    if met := list(takewhile(lambda entry: entry[1] <= goal, reversed(history))):
        return n_runs > 1.5 * met[-1][0]  # the goal has long been met, and the probes are chasing noise below it
    before = [e for n, e in history if n <= n_runs / 8]
    pace = 5 if budget == math.inf else 1.5  # eight times the runs gain far more than 5 on a smooth function
    return n_runs > 1000 + 200 * d and bool(before) and error > before[-1] / pace


def grow(growth: Growth, tol: float) -> tuple[Network, str | None]:
    """The best network and, unless it passed, what kept it from growing further.

    Probes foresee the error, but miss what lies off their grids; validation misses what is rare. So both must pass,
    with a margin: the gains' norm must be under the target, and the validation error under the goal.
    """
    simulator, validation, d, n_nodes = growth.simulator, growth.validation, len(growth.leaves), len(growth.nodes)
    constant: list[Array] = [*np.ones((n_nodes - 1, 1, 1)), np.mean(validation.y, axis=0, keepdims=True)]
    best = Network(growth.tree, [Polynomials(np.empty(0), np.empty(0))] * d, constant)
    target, goal = 0.5 * tol / math.sqrt(max(1, d / 8)), 0.6 * tol  # many small errors add up to more than their norm
    best_error, idle_rounds, history, start = 1.0, 0, [], 0
    with suppress(BudgetSpent):
        while idle_rounds < 5:
            # Measure the network, and keep it if it is the best so far.
            network, n_runs = growth.network(), len(simulator.used)
            validation.renew()
            errors = validation.errors(network)
            error = math.hypot(*errors)
            if error <= best_error or error <= (best_error := math.hypot(*validation.errors(best))):
                best, best_error = network, error
            history.append((n_runs - start, best_error))
            logger.info("%d runs, error %.2g", n_runs, best_error)
            if stalled(history, goal, d, simulator.budget):
                return best, "it falls too slowly, as it does with noise, a jump or a kink"
            if error > 30 * tol and growth.change_tree(tol):
                history, start = [], len(simulator.used)  # the new tree's pace is judged on its own runs
                continue

            # Find what it lacks. A search from the worst validation point costs up to a run for every row of every
            # node: the larger that share of the runs, the further the probes must fall short of the error to call it.
            gains = growth.gains()
            foreseen, search_share = math.hypot(*gains), sum(len(node.rows) for node in growth.nodes) / n_runs
            if foreseen <= target and error <= goal:
                return network, None
            if foreseen <= target and error < 3 * foreseen:  # the probes are nearly right: only ask more of them
                target = foreseen / 2
            elif foreseen <= target or foreseen * (2 + 400 * search_share) < min(error, 1):  # they miss something
                level = max(2 * target / math.sqrt(n_nodes), 0.1 * min(error, 1) / n_nodes)
                gains = growth.gains(validation.take(errors), level)

            # Add it, in as many steps as it takes for a new measurement to be worth its time: 3% more runs.
            target, idle_rounds = (target, 0) if math.hypot(*gains) > target else (target / 2, idle_rounds + 1)
            while not idle_rounds and math.hypot(*gains) > target:
                growth.enlarge(gains, target)
                if len(simulator.used) - n_runs > 0.03 * min(n_runs, simulator.left):
                    break
                gains = growth.gains()
        return best, "nothing more helps, as happens with a limit on rank or degree, rounding errors or a jump"
    return best, f"the budget of {simulator.budget} runs allows no better"


# The simulator's runs


class BudgetSpent(Exception):
    """The next batch would exceed the budget."""


class Runs:
    """Every finished run, found by its point. Points that agree to nine digits of each input's spread are one."""

    def __init__(self, laws: list[Array]) -> None:
        low, self.centre, high = np.array([np.interp([-1, 0, 1], SCORES, x) for x in laws]).T
        self.step = (high - low) * 1e-9
        self.salt = np.random.default_rng(0).integers(2**63, size=len(laws))
        self.index: dict[int, int] = {}
        self.X: list[Array] = [np.empty((0, len(laws)))]
        self.y: Array = np.empty(0)

    def keys(self, X: Array) -> list[int]:
        """A 64-bit hash of each rounded point: its dot product with the salt, which wraps around."""
        return (np.rint((X - self.centre) / self.step).clip(-1e18, 1e18).astype(np.int64) @ self.salt).tolist()

    def add(self, X: Array, y: Array) -> None:
        """Record the runs that are new."""
        new = {key: k for k, key in enumerate(self.keys(X)) if key not in self.index}
        rows, n = list(new.values()), len(self.index)
        X_all, y_all = [*self.X, X[rows]], np.concatenate([self.y, y[rows]]) if n else y[rows]
        self.X, self.y, self.index = X_all, y_all, self.index | dict(zip(new, range(n, n + len(new)), strict=True))


def as_outputs(result: Any) -> Array:
    """A function's result, with NaN for what is not a number or a full row, so that one failure spoils no other run."""
    with suppress(TypeError, ValueError):
        y: Any = np.ma.asarray(result)
        return np.asarray(y if y.dtype.kind == "c" else y.astype(float).filled(np.nan))
    if not isinstance(result, list | tuple) and (result := np.asarray(result)).ndim == 0:
        return np.array(np.nan)
    rows = [as_outputs(row) for row in result]
    shape = statistics.mode([row.shape for row in rows if np.isfinite(row).any()] or [()])
    return np.array([row if row.shape == shape else np.full(shape, np.nan) for row in rows])


class Simulator:
    """The function for the length of one fit: a Run that asks only for new points, and stays within the budget."""

    def __init__(self, function: Callable[[Array], ArrayLike] | None, runs: Runs, budget: float) -> None:
        self.function, self.runs, self.budget = function, runs, budget
        self.used: set[int] = set()  # the fit steers by these, not by all the runs, so a resumed fit retraces its steps

    @property
    def left(self) -> float:
        """The runs that growth may still plan for. A few are kept back to measure the final error."""
        return 0.97 * self.budget - len(self.used)

    def __call__(self, blocks: list[Array]) -> list[Array]:
        if not blocks:
            return []
        flat = [block.reshape(-1, block.shape[-1]) for block in blocks]
        keys = [key for X in flat for key in self.runs.keys(X)]
        if new := {key: x for key, x in zip(keys, chain(*flat), strict=True) if key not in self.runs.index}:
            if len(self.runs.index) + len(new) > self.budget:
                raise BudgetSpent
            self.call(np.array(list(new.values())))
        self.used.update(keys)
        y: Array = self.runs.y.reshape(len(self.runs.y), -1)[[self.runs.index[key] for key in keys]]
        parts = np.split(y, np.cumsum([len(X) for X in flat])[:-1])
        return [part.reshape(*block.shape[:-1], y.shape[1]) for part, block in zip(parts, blocks, strict=True)]

    def call(self, X: Array) -> None:
        """Run the function, and record what succeeded before reporting what did not."""
        if self.function is None:
            raise ValueError("more runs are needed, but the model has no function: set model.function")
        y = as_outputs(self.function(X.copy()))
        shape = (len(X), *(self.runs.y.shape[1:] if self.runs.index else y.shape[1:2]))
        if y.shape == (len(X),) and np.isnan(y).all():  # every point failed, so nothing shows m
            y = np.full(shape, np.nan)
        if not 0 < y.size == math.prod(shape) or (len(X) > 1 and len(y) != len(X)) or y.dtype.kind == "c":
            raise ValueError(
                f"the function's result for {len(X)} points reads as {y.dtype} of shape {y.shape}: "
                "it must return real numbers, of shape (n,) or (n, m), with the same m in every run"
            )
        values = y.reshape(shape)
        finite = np.isfinite(values).reshape(len(X), -1).all(axis=1)
        self.runs.add(X[finite], values[finite])
        if not finite.all():
            raise ValueError(
                f"the function returned NaN or inf at {np.sum(~finite)} of {len(X)} points (or no full row of "
                f"numbers), such as {X[~finite][0].tolist()}. The finite runs are kept: mend the function or inputs, "
                "and fit again"
            )


# The model


class TBCF:
    """A surrogate of function, which maps (n, d) points to (n,) or (n, m) outputs.

    inputs is a list, or a dict by name, of independent frozen scipy.stats distributions or (low, high) pairs.
    runs is an earlier model's `runs_`, which are not made again. The same seed asks for the same points.
    """

    def __init__(
        self,
        function: Callable[[Array], ArrayLike] | None,
        inputs: Inputs,
        runs: tuple[ArrayLike, ArrayLike] | None = None,
        seed: int | None = 0,
    ) -> None:
        if function is not None and not callable(function):
            raise ValueError(f"function must be callable, not a {type(function).__name__}")
        if seed is not None and not (isinstance(seed, int | np.integer) and seed >= 0):
            raise ValueError(f"seed must be None or an integer, zero or more, not {seed!r}")
        self.function = function
        self.seed = int(np.random.default_rng().integers(2**32)) if seed is None else seed  # the same in every fit
        self._names, laws = _read_inputs(inputs)
        self._laws = [quantiles(law) for law in laws]
        for name, x in zip(self._names or range(len(laws)), self._laws, strict=True):
            if len(np.unique(x)) < 2 * MAX_DEGREE:
                raise ValueError(f"inputs[{name!r}] is too narrow for its offset: subtract the offset from it")
            if tails_dominate(x, x[SCORES == 0].repeat(2)):  # even for a parabola
                raise ValueError(
                    f"the tails of inputs[{name!r}] are too heavy for polynomials: truncate it, or "
                    "give a tamer variable, such as its logarithm, and transform that inside the function"
                )
        self._runs = Runs(self._laws)
        self._network: Network | None = None
        if runs is not None:
            self._runs.add(*_read_runs(runs, len(laws), self._names))

    def fit(
        self,
        tol: float = 1e-6,
        budget: int | None = None,
        tree: Any = None,
        rank: int | None = None,
        degree: int | None = None,
    ) -> Self:
        """Run the function until the RMS error is under tol standard deviations, or warn and say why it is not.

        budget bounds `n_runs_`, earlier runs included. tree is nested tuples of inputs, such as ((0, (1, 2)), (3, 4)).
        With tree, rank and degree all given, the method is the slides', and `error_` is NaN as nothing validates it.
        Otherwise rank and degree are upper limits, and what is None is found from the function.
        """
        _check_settings(tol, budget, rank, degree)
        laws, d = self._laws, len(self._laws)
        nodes = None if tree is None else _read_tree(tree, d, self._names)
        simulator = Simulator(self.function, self._runs, budget or math.inf)
        # The least network takes d + 1 runs, and validation four more, or a fifth of the budget.
        needed = plan(nodes, rank, degree)[1] if nodes and rank and degree else max(d + 5, math.ceil(1.25 * (d + 1)))
        if needed > simulator.budget:
            raise ValueError(f"budget={budget} is too small: the least that these settings take is {needed} runs")
        if nodes and d * max(needed, min(rank or 2, 2) ** max(map(len, nodes))) > MAX_NUMBERS:
            raise ValueError("these settings take too many runs to hold: try a lower rank, or fewer children per node")
        try:
            if nodes and rank and degree:
                self._network, self.error_ = leaves_to_root(simulator, laws, nodes, rank, degree, self.seed), math.nan
                return self
            growth = Growth(simulator, laws, nodes, rank or math.inf, degree or MAX_DEGREE, self.seed)
        except BudgetSpent:
            raise ValueError(f"budget={budget} is too small: it includes {self.n_runs_} earlier runs") from None
        network, obstacle = grow(growth, tol)
        networks = [network]
        if obstacle:
            growth.validation.confirm()
            if self._network and not (nodes or rank or degree):  # a refit may be stopped before it has caught up
                networks.append(self._network)
        errors = [math.hypot(*growth.validation.errors(network)) for network in networks]
        self._network, self.error_ = networks[np.argmin(errors)], min(errors)
        if self.error_ > tol:
            warnings.warn(f"the error is {self.error_:.2g}, above tol={tol:.2g}: {obstacle}", stacklevel=2)
        return self

    def predict(self, X: ArrayLike) -> Array:
        """The outputs at X, (n,) or (n, m) like the function's."""
        return self._shaped(evaluate(self._fitted(), _read_points(X, len(self._laws), self._names)))

    def moments(self) -> Moments:
        """The model's exact mean and variance."""
        root = with_constants(self._fitted())[-1]
        return Moments(self._shaped(root[0]), self._shaped(np.sum(root[1:] ** 2, axis=0)))

    def sobol_indices(self) -> SobolIndices:
        """The model's exact first-order and total indices; zero for a constant output."""
        network = self._fitted()
        *cores, root = with_constants(network)
        root = root / (np.abs(root).max(axis=0) + TINY)
        partial = np.stack([partial_variances(network.tree, [*cores, column[:, None]]) for column in root.T], axis=-1)
        variance = np.sum(root[1:] ** 2, axis=0)
        return SobolIndices(*self._shaped(partial / np.where(variance > 1e-28, variance, np.inf)))

    @property
    def runs_(self) -> tuple[Array, Array]:
        """Every finished run, as (X, y), even after a fit that failed."""
        return np.concatenate(self._runs.X), self._runs.y.copy()

    @property
    def n_runs_(self) -> int:
        return len(self._runs.index)

    @property
    def tree_(self) -> Any:
        """The tree as nested tuples of the inputs' positions, which `fit` accepts."""
        nested: list[Any] = []
        for node, children in enumerate(self._fitted().tree):
            nested.append(tuple(nested[child] for child in children) or node)
        return nested[-1]

    @property
    def ranks_(self) -> dict[tuple[int, ...], int]:
        """The rank of every node but the root, by the positions of the inputs under it."""
        tree, _, cores = self._fitted()
        groups = (tuple(np.flatnonzero(mask).tolist()) for mask in node_masks(tree))
        return {group: core.shape[1] for group, core in zip(groups, cores[:-1], strict=False)}

    @property
    def degrees_(self) -> list[int]:
        """Each input's polynomial degree."""
        return [len(polynomials.a) for polynomials in self._fitted().polynomials]

    def __repr__(self) -> str:
        summary = f"{len(self._laws)} inputs, {self.n_runs_} runs"
        if self._network is None:
            return f"TBCF({summary}, not fitted)"
        rank, degree = max(self.ranks_.values()), max(self.degrees_)
        return f"TBCF({summary}, ranks up to {rank}, degrees up to {degree}, error {self.error_:.2g})"

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the model and its runs, but not the function, which often cannot be pickled."""
        return self.__dict__ | {"function": None}

    def _fitted(self) -> Network:
        if self._network is None:
            raise ValueError("the model is not fitted: call fit first")
        return self._network

    def _shaped(self, values: Array) -> Any:
        """Without the last axis, that of the outputs, if the function's result has none."""
        return values if self._runs.y.ndim == 2 else values[..., 0][()]


# Reading the user's arguments


def _check_settings(tol: float, budget: int | None, rank: int | None, degree: int | None) -> None:
    if not isinstance(tol, Real) or not 0 <= tol < math.inf:
        raise ValueError(f"tol must be a number, 0 or more, not {tol!r}")
    for name, value in {"budget": budget, "rank": rank, "degree": degree}.items():
        if value is not None and not (isinstance(value, Integral) and value >= 1):
            raise ValueError(f"{name} must be a positive integer or None, not {value!r}")
    if degree and degree > MAX_DEGREE:
        raise ValueError(f"degree must be at most {MAX_DEGREE}, not {degree}")


def _read_tree(nested: Any, d: int, names: list[str] | None) -> Tree:
    """Nested tuples of positions or names as a Tree, without recursion, since a tree may be as deep as d."""
    groups, leaves = [nested if isinstance(nested, tuple | list) else (nested,)], []
    parents: list[list[int]] = []  # from the root down, with the k-th group written ~k
    for group in groups:
        parents.append([])
        for child in group:
            if isinstance(child, tuple | list) and child:
                parents[-1].append(~len(groups))
                groups.append(child)
                continue
            leaf = names.index(child) if names and isinstance(child, str) and child in names else child
            if not isinstance(leaf, Integral) or leaf not in range(d):
                raise ValueError(f"tree holds {child!r}: its leaves must be inputs, by name or from 0 to {d - 1}")
            parents[-1].append(int(leaf))
            leaves.append(int(leaf))
    if ((counts := np.bincount(leaves, minlength=d)) != 1).any():
        missing, repeated = np.flatnonzero(counts == 0).tolist(), np.flatnonzero(counts > 1).tolist()
        raise ValueError(f"tree must hold each input once: it lacks {missing} and repeats {repeated}")
    return [()] * d + [tuple(child % (d + len(groups)) for child in children) for children in reversed(parents)]


def _read_runs(runs: Any, d: int, names: list[str] | None) -> tuple[Array, Array]:
    if not isinstance(runs, tuple | list) or len(runs) != 2:
        raise ValueError("runs must be a pair (X, y), such as an earlier model's runs_")
    X, y = _read_points(runs[0], d, names), _read_numbers(runs[1], "y of runs")
    if y.ndim > 2 or len(y) != len(X):
        raise ValueError(f"runs has {len(X)} points, but y of shape {y.shape}: give one row of y per point")
    return X, y


def _read_inputs(inputs: Inputs) -> tuple[list[str] | None, list[Any]]:
    """The inputs' names (None for a list) and their frozen distributions."""
    names = list(inputs) if isinstance(inputs, Mapping) else None
    if not np.iterable(inputs) or len(inputs) == 0:
        raise ValueError(f"inputs must be a list or a dict with one entry per input, not {inputs!r}")
    laws = []
    for name, law in inputs.items() if isinstance(inputs, Mapping) else enumerate(inputs):
        if np.shape(law) == (2,):
            low, high = _read_numbers(law, f"inputs[{name!r}]")
            if low >= high:
                raise ValueError(f"inputs[{name!r}] is a reversed or empty range, {law}: give (low, high)")
            law = stats.uniform(low, high - low)
        median = law.median() if isinstance(getattr(law, "dist", None), stats.rv_continuous) else np.nan
        if np.ndim(median) or not np.isfinite(median):
            raise ValueError(
                f"inputs[{name!r}] must be a (low, high) pair or a frozen continuous distribution "
                "with valid scalar parameters, such as scipy.stats.norm(0, 1)"
            )
        laws.append(law)
    return names, laws


def _read_numbers(values: ArrayLike, label: str) -> Array:
    """An array of finite floats, or an error that names the rows at fault."""
    try:
        array = np.atleast_1d(np.asarray(values))
        if array.dtype.kind == "c":
            raise TypeError("it is complex")
        array = array.astype(float, copy=False)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{label} must be a rectangular array of real numbers: {error}") from None
    if (bad := ~np.isfinite(array) | np.ma.getmask(values)).any():
        rows = np.unique(np.nonzero(bad)[0])
        raise ValueError(f"{label} has NaN or inf in {len(rows)} rows, {rows[:10].tolist()}: mend or remove them")
    return array


def _read_points(X: Any, d: int, names: list[str] | None) -> Array:
    """X as an (n, d) array, with a DataFrame's columns taken by name."""
    if names and hasattr(X, "columns"):
        if missing := [name for name in names if name not in X.columns]:
            raise ValueError(f"X lacks the columns {missing}: it has {list(X.columns)}")
        X = X[names]
    X = _read_numbers(X, "X")
    if X.ndim == 1 and d == 1:
        return X[:, None]
    if X.ndim != 2 or X.shape[1] != d:
        hint = "is it transposed?" if X.ndim == 2 and len(X) == d else "give one row per point"
        raise ValueError(f"X has shape {X.shape}, not (n, {d}): {hint}")
    return X
