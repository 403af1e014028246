"""Finding which nodes lack a function.

A node's columns are taken from its siblings' rows and its parent's columns, not at random. Neighbours then share their
runs, and one new run, a *probe*, tells whether a node lacks a function. Where the network errs though no probe says
so, a search shares the error at one validation point among the nodes, as their *blame*.
"""

import math
from functools import reduce
from typing import NamedTuple

import numpy as np

import tbcf
from uq_surrogates.core.tables import Array, Mask
from uq_surrogates.models.tensor.nodes import Leaf, Node, divide, unused
from uq_surrogates.models.tensor.simulator import Run, cross

DEPTHS = 3  # of the search for a new column: the siblings' rows, their grids, then their children's grids
NEW_COLUMN_GAIN = 2  # times what the columns at hand would gain, which cost nothing, for a new one to be taken
BLAME_GAIN = 3  # a probe at the suspect counts for this many times the node's blame,
MOST_RAISE = 1e4  # but for no more than this many times what it found, so that zero stays zero


class Choices(NamedTuple):
    """Values of a group of inputs, and the projector that says how much each counts."""

    mask: Mask
    points: Array
    projector: Array


def choices(node: Node, depth: int) -> list[Choices]:
    """Values of x_α, as the factors of a product grid: the node's rows at depth 0, its grid at depth 1, and so on."""
    if depth == 0:
        return [Choices(node.mask, node.rows, node.projector)]
    if isinstance(node, Leaf):
        return [Choices(node.mask, node.grid, node.factors[0])]
    return choices_of(node.children, depth - 1)


def choices_of(nodes: list[Node], depth: int) -> list[Choices]:
    return [factor for node in nodes for factor in choices(node, depth)]


def new_column(node: Node, parent: Node) -> tuple[Array, float] | None:
    """A column to probe, and its weight: the suspect, or the newest of those that share most runs with the parent."""
    suspect = node.probe.suspect
    if suspect is not None and unused(suspect[None], node.columns, ~node.mask):
        return suspect, 1.0
    siblings = [child for child in parent.children if child is not node]
    for depth in range(DEPTHS):
        # Of any M + 1 columns one is new, so only that many are listed, from the end of the product grid.
        masks = [~parent.mask]
        ends = [parent.columns]
        weights: list[Array] = [parent.column_weights]
        n = math.ceil((len(node.columns) + 1) / len(parent.columns))
        for factor in reversed(choices_of(siblings, depth)):
            masks.insert(0, factor.mask)
            ends.insert(0, factor.points[-n:])
            weights.insert(0, tbcf.importance([factor.projector])[-n:])
            n = math.ceil(n / len(factor.points))
        columns = tbcf.product_grid(masks, ends)
        fresh = unused(columns, node.columns, ~node.mask)
        if fresh:
            return columns[fresh[-1]], min(float(reduce(np.outer, weights).flat[fresh[-1]]), 1)
    return None


def stale(nodes: list[Node]) -> list[tuple[Node, Node]]:
    """Each node, with its parent, of which either has grown since the node's last probe. That probe is cleared."""
    pairs = []
    for parent in nodes:
        for node in parent.children:
            grid_size, n_columns, rank = node.sizes
            if isinstance(node, Leaf):
                grid_size = min(grid_size, rank + 1)  # a new degree needs no new probe
            sizes = (grid_size, n_columns, rank, *parent.sizes[:2])
            if node.probe.sizes != sizes:
                node.probe.sizes = sizes
                node.probe.column = None
                pairs.append((node, parent))
    return pairs


def probe(run: Run, nodes: list[Node], rng: np.random.Generator) -> None:
    """Set the gain of each stale node from its error at a new row and a new column, in one batch of runs."""
    trials = []
    blocks = []
    for node, parent in stale(nodes):
        node.probe.gain = float(np.linalg.norm(node.residual())) / math.sqrt(len(node.grid) * len(node.columns))
        fresh = unused(node.grid, node.rows, node.mask)
        found = new_column(node, parent) if fresh else None
        if found:
            row = fresh[rng.integers(len(fresh))] if isinstance(node, Leaf) else fresh[-1]
            trials.append((node, row, *found))
            blocks.append(cross(node.mask, np.vstack([node.rows, node.grid[row]]), np.vstack([node.columns, found[0]])))
    for (node, row, column, weight), block in zip(trials, run(blocks), strict=True):
        interpolated = divide(block[-1, :-1].reshape(1, -1), node.A) @ block[:-1, -1]
        gain = tbcf.importance(node.factors)[row] * weight * np.linalg.norm(block[-1, -1] - interpolated)
        if node.children and column is node.probe.suspect:  # over many inputs, a grid spans little of x_α
            gain = np.clip(BLAME_GAIN * node.probe.blame, gain, MOST_RAISE * gain)
        if gain > NEW_COLUMN_GAIN * node.probe.gain:
            node.probe.gain = gain
            node.probe.column = column
            node.probe.weight = weight


def assign_blame(run: Run, nodes: list[Node], x: Array, level: float) -> None:
    """Share the error at x among the nodes, and make x the suspect of those whose subtree errs by over the level."""
    *below_root, root = nodes
    values: dict[Node, Array] = {}  # (r, 1): each node's functions at x
    for node in below_root:
        if isinstance(node, Leaf):
            values[node] = node.U.T @ node.polynomials(x[node.mask])
        else:
            values[node] = node.U.T @ tbcf.products([values[child] for child in node.children])
    errors: dict[Node, Array] = dict.fromkeys(nodes, np.zeros(1))  # if only the inputs under a node were approximated

    def measure(group: list[Node]) -> None:
        y, *blocks = run([x[None], *(cross(node.mask, node.rows, x[None])[:, 0] for node in group)])
        for node, block in zip(group, blocks, strict=True):
            errors[node] = y - values[node].T @ node.projector @ block

    def own_part(node: Node) -> float:
        return float(np.linalg.norm(errors[node] - sum(errors[child] for child in node.children)))

    # Each row costs a run, so a leaf is measured only if its parent has an error that the inner nodes leave open.
    measure([node for node in below_root if node.children])
    parents = [node for node in nodes if node is root or own_part(node) > level]
    measure([child for parent in parents for child in parent.children if isinstance(child, Leaf)])
    for node in below_root:
        node.probe.blame = own_part(node)
        node.probe.suspect = None
        if np.linalg.norm(errors[node]) > level:
            node.probe.suspect = x
            node.probe.sizes = ()


def pass_blame_up(nodes: list[Node], enlarged: list[Node]) -> None:
    """Blame the parent of each inner node that took its suspect as a column, which spares a search for each ancestor.

    While the child lacked a function, the parent could not show that it lacks it too.
    """
    blames = {}
    for node in enlarged:
        if node.children and node.probe.column is not None and node.probe.column is node.probe.suspect:
            blames[node] = node.probe.blame
    for parent in nodes:
        for child in parent.children:
            parent.probe.blame = max(parent.probe.blame, blames.get(child, 0))
