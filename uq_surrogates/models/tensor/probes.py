"""Finding which nodes lack a function.

A node's columns are taken from its siblings' rows and its parent's columns, not at random. Neighbours then share their
runs, and one new run, a *probe*, tells whether a node lacks a function. Where the network errs though no probe says
so, the error at one validation point is traced to the nodes that cause it.
"""

import math
from collections.abc import Iterator

import numpy as np

import tbcf
from uq_surrogates.core.tables import Array, Mask
from uq_surrogates.models.tensor.nodes import SAFETY, Leaf, Node, divide, unused
from uq_surrogates.models.tensor.simulator import Run, cross

DEPTHS = 3  # of the search for a new column: the siblings' rows, their grids, then their children's grids
MOST_RAISE = 1e4  # times what a probe found, that a node's own error may count for, so that zero stays zero


def choices(nodes: list[Node], depth: int) -> list[tuple[Mask, Array]]:
    """Values of the nodes' inputs, as the factors of a product grid: their rows at depth 0, their grids at 1, ..."""
    if depth == 0:
        return [(node.mask, node.rows) for node in nodes]
    return [factor for node in nodes for factor in choices(node.children, depth - 1) or [(node.mask, node.grid)]]


def new_column(node: Node) -> Array | None:
    """A column to probe: the worst point, or the newest of those that share most runs with the parent."""
    worst_point = node.probe.worst_point
    if worst_point is not None and unused(worst_point[None], node.columns, ~node.mask):
        return worst_point
    siblings = [child for child in node.parent.children if child is not node]
    for depth in range(DEPTHS):
        # Of any M + 1 columns one is new, so only that many are listed, from the end of the product grid.
        columns = node.parent.columns
        for mask, points in reversed(choices(siblings, depth)):
            n = math.ceil((len(node.columns) + 1) / len(columns))
            columns = tbcf.product_grid([mask, ~mask], [points[-n:], columns])
        fresh = unused(columns, node.columns, ~node.mask)
        if fresh:
            return columns[fresh[-1]]
    return None


def stale(nodes: list[Node]) -> Iterator[Node]:
    """Each node that has grown since its last probe, or whose parent has. That probe is cleared."""
    for node in (child for parent in nodes for child in parent.children):
        grid_size, n_columns, rank = node.sizes
        if isinstance(node, Leaf):
            grid_size = min(grid_size, rank + 1)  # a new degree needs no new probe
        sizes = (grid_size, n_columns, rank, *node.parent.sizes[:2])
        if node.probe.sizes != sizes:
            node.probe.sizes = sizes
            node.probe.column = None
            yield node


def probe(run: Run, nodes: list[Node], rng: np.random.Generator) -> None:
    """Set the gain of each stale node from its error at a new row and a new column, in one batch of runs."""
    trials = []
    blocks = []
    for node in stale(nodes):
        node.probe.gain = float(np.linalg.norm(node.residual())) / math.sqrt(len(node.grid) * len(node.columns))
        fresh = unused(node.grid, node.rows, node.mask)
        column = new_column(node) if fresh else None
        if column is not None:
            row = fresh[rng.integers(len(fresh))] if isinstance(node, Leaf) else fresh[-1]
            trials.append((node, row, column))
            blocks.append(cross(node.mask, np.vstack([node.rows, node.grid[row]]), np.vstack([node.columns, column])))
    for (node, row, column), block in zip(trials, run(blocks), strict=True):
        interpolated = divide(block[-1, :-1].reshape(1, -1), node.A) @ block[:-1, -1]
        gain = tbcf.importance(node.factors)[row] * np.linalg.norm(block[-1, -1] - interpolated)
        if node.children and column is node.probe.worst_point:  # over many inputs, a grid spans little of x_α
            gain = np.clip(SAFETY * node.probe.own_error, gain, MOST_RAISE * gain)
        if gain > SAFETY * node.probe.gain:  # the columns at hand cost nothing
            node.probe.gain = gain
            node.probe.column = column


def trace_error(run: Run, nodes: list[Node], x: Array, threshold: float) -> None:
    """Share the error at x among the nodes. Those whose subtree errs by over the threshold will be probed at x."""
    *below_root, root = nodes
    values: dict[Node, Array] = {}  # (r, 1): each node's functions at x
    for node in below_root:
        factors = [node.basis(x[node.mask])] if isinstance(node, Leaf) else [values[child] for child in node.children]
        values[node] = node.U.T @ tbcf.products(factors)
    errors: dict[Node, Array] = dict.fromkeys(nodes, np.zeros(1))  # if only the inputs under a node were approximated

    def measure(group: list[Node]) -> None:
        y, *blocks = run([x[None], *(cross(node.mask, node.rows, x[None])[:, 0] for node in group)])
        for node, block in zip(group, blocks, strict=True):
            errors[node] = y - values[node].T @ node.projector @ block

    def own_error(node: Node) -> float:
        return float(np.linalg.norm(errors[node] - sum(errors[child] for child in node.children)))

    # Each row costs a run, so a leaf is measured only if its parent has an error that the inner nodes leave open.
    measure([node for node in below_root if node.children])
    measure([leaf for leaf in nodes[: len(x)] if leaf.parent is root or own_error(leaf.parent) > threshold])
    for node in below_root:
        node.probe.own_error = own_error(node)
        node.probe.worst_point = None
        if np.linalg.norm(errors[node]) > threshold:
            node.probe.worst_point = x
            node.probe.sizes = ()
