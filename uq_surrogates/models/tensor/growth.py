"""A network that grows: what each step would gain, what it would cost, and the one change of tree."""

import math
from collections.abc import Iterable
from itertools import repeat
from typing import NamedTuple

import numpy as np

from uq_surrogates.core.tables import Array
from uq_surrogates.models.tensor import probes, trees
from uq_surrogates.models.tensor.marginals import from_scores
from uq_surrogates.models.tensor.network import Network
from uq_surrogates.models.tensor.nodes import ROUNDING, Leaf, add_functions, plant, update
from uq_surrogates.models.tensor.simulator import BudgetSpent
from uq_surrogates.models.tensor.validation import Validation

ANCHOR_SCORE = 0.25  # the anchor lies near the centre, but not at it, where odd functions vanish
SMALL_ANCHOR = 0.3  # of the usual size of y: at a smaller value the anchor is unfit to divide by
DWARFED = 1000  # times y at the anchor: a value that shows the anchor to lie on the foot of a peak
EXACT = 1000  # times the rounding of y: an error or an interaction this small is none
FAR = 30  # the factor by which one error or gain must exceed another to make it negligible
TREE_SHARE = 1 / 3  # that a search for a tree may take: of d rank³, of the runs made, and of those left


class Limits(NamedTuple):
    """What the user has fixed."""

    tree: trees.Tree | None
    rank: float
    degree: float


class Growth:
    """A *step* is one more function at a node, or one more degree at a leaf. Arrays of gains list them in that order.

    Every node starts from one point, the *anchor*. Outputs are held in `units` such that a norm is a relative error.
    """

    def __init__(self, validation: Validation, limits: Limits, rng: np.random.Generator) -> None:
        self.validation = validation
        self.simulator = validation.simulator
        self.limits = limits
        self.rng = rng
        marginals = validation.marginals
        d = len(marginals)
        self.tree = limits.tree or trees.linear_tree(d)
        self.tree_is_final = limits.tree is not None or d <= 3  # all trees of three inputs are alike
        self._set_units()
        anchor = from_scores(marginals, rng.uniform(-ANCHOR_SCORE, ANCHOR_SCORE, (1, d)))[0]
        if self._size_at(anchor) < SMALL_ANCHOR * np.median(self._sizes()):
            anchor = validation.take(self._sizes())
        self._start(anchor)

    def _sizes(self) -> Array:
        """The size of y at each validation point."""
        return np.linalg.norm(self.validation.y / self.units, axis=1)

    def _size_at(self, point: Array) -> float:
        return float(np.linalg.norm(self.run([point[None]])[0]))

    def _set_units(self) -> None:
        self.spread = self.validation.spread()
        self.units = self.spread * math.sqrt(len(self.spread))
        self.rounding = ROUNDING * self._sizes().max()

    def _start(self, anchor: Array) -> None:
        self.anchor = anchor
        masks = np.eye(len(anchor), dtype=bool)
        self.leaves = list(map(Leaf, masks, repeat(anchor), self.validation.marginals))
        self.nodes = plant(self.tree, self.leaves, anchor)

    def start_again(self) -> bool:
        """Start from the greatest value seen, if it shows that the first points missed a peak or a rare regime."""
        moved = np.abs(np.log(self.validation.spread()) - np.log(self.spread)).max()
        if moved < math.log(FAR):
            greatest = self._sizes()[self.validation.fresh].max()
            if greatest <= DWARFED * self._size_at(self.anchor):
                return False
        self._set_units()
        self._start(self.validation.take(self._sizes()))
        return True

    def run(self, blocks: list[Array]) -> list[Array]:
        return [y / self.units for y in self.simulator(blocks)]

    def network(self) -> Network:
        """The network as it now stands, in the function's units."""
        update(self.run, self.nodes)
        *below_root, root = self.nodes
        cores = [node.U for node in below_root] + [root.W * self.units]
        return Network(self.tree, [leaf.basis for leaf in self.leaves], cores)

    def change_tree(self, tol: float) -> bool:
        """Look for a better tree, once, when the d²/2 runs that it takes are few beside what the ranks are costing."""
        simulator = self.simulator
        d = len(self.leaves)
        rank = max(len(node.rows) for node in self.nodes[d:])
        allowed = TREE_SHARE * min(d * rank**3, len(simulator.used), simulator.left)
        if self.tree_is_final or d * d / 2 > allowed:
            return False
        self.tree_is_final = True
        second_points = np.array([leaf.points[:2][-1] for leaf in self.leaves])
        H = trees.interactions(self.run, self.anchor, second_points) / max(tol, EXACT * self.rounding)
        found = trees.find_tree(H)
        if trees.tree_size(H, found) >= trees.tree_size(H, self.tree):
            return False
        self.tree = found
        self.nodes = plant(found, self.leaves, self.anchor)
        for leaf in self.leaves:
            leaf.probe.sizes = ()
        return True

    def gains(self, worst_point: Array | None = None, threshold: float = 0.0) -> Array:
        """The error that each step should remove, or 0 if it is not to be taken.

        Given a point where the network errs, the nodes whose error there is above the threshold are probed at it too.
        """
        if worst_point is not None:
            probes.trace_error(self.run, self.nodes, worst_point, threshold)
        probes.probe(self.run, self.nodes, self.rng)
        gains = [node.probe.gain * (len(node.rows) < len(node.grid)) for node in self.nodes]
        allowed = [len(node.rows) < self.limits.rank for node in self.nodes]
        for leaf in self.leaves:
            lacks_degree = worst_point is not None and leaf.probe.own_error > FAR * leaf.probe.gain
            gains.append(0 if leaf.complete else max(leaf.degree_gain, lacks_degree * leaf.probe.own_error))
            allowed.append(leaf.stable and len(leaf.points) <= min(self.limits.degree, leaf.marginal.max_degree))
        floor = max(self.rounding, np.where(allowed, 0, gains).max() / FAR)  # a forbidden gain hides far lesser ones
        return np.where(allowed & (np.array(gains) > floor), gains, 0)

    def affordable(self, steps: Iterable[int]) -> list[int]:
        """The first of these steps that together cost half the runs left, or else one that fits."""
        nodes = self.nodes
        left = self.simulator.left
        sizes = {node: len(node.grid) for node in nodes}  # as they will be: each child's new row multiplies them
        chosen: list[int] = []
        spent = 0
        for step in steps:
            node = nodes[step % len(nodes)]
            parent = node.parent
            if step >= len(nodes):  # a new point, in every column
                added = 0
                cost = len(node.columns)
            else:  # a new column, and the points that the new row adds to the parent's grid
                added = 0 if parent is node else sizes[parent] // len(node.rows)
                cost = len(node.grid) + added * len(parent.columns)
            if cost > left:
                continue
            spent += cost
            if chosen and spent > left / 2:
                break
            chosen.append(step)
            sizes[parent] += added
        return chosen

    def enlarge(self, gains: Array, target: float) -> None:
        """Take the steps of largest gain. Those whose gains together are under the target are not needed."""
        n_nodes = len(self.nodes)
        order = np.argsort(gains, kind="stable")
        needed = (np.cumsum(gains[order] ** 2) >= target**2) & (gains[order] > gains.max() / FAR)
        steps = self.affordable(order[needed][::-1])
        if not steps:
            raise BudgetSpent
        enlarged = [self.nodes[step] for step in steps if step < n_nodes]
        add_functions(self.run, enlarged, gains[steps[-1]], self.limits.rank)
        for step in steps:
            if step >= n_nodes:
                self.leaves[step - n_nodes].raise_degree()
        update(self.run, self.nodes)
