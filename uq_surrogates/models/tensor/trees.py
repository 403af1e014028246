"""Dimension trees: reading one, walking it, and finding one from the function.

A tree may be as deep as it has inputs, so it is held flat and nothing here recurses.
"""

from collections.abc import Callable
from itertools import combinations
from numbers import Integral
from typing import Any

import numpy as np

from uq_surrogates.core.tables import Array, Mask

Tree = list[tuple[int, ...]]  # each node's children. The d leaves come first, and parents after their children.


def read_leaf(given: Any, d: int, names: list[Any] | None) -> int:
    position = names.index(given) if names and isinstance(given, str) and given in names else given
    if not isinstance(position, Integral) or position not in range(d):
        raise ValueError(f"tree holds {given!r}: its leaves must be inputs, by name or from 0 to {d - 1}")
    return int(position)


def read_tree(nested: Any, d: int, names: list[Any] | None) -> Tree:
    """From nested tuples of positions or names."""
    groups = [nested if isinstance(nested, tuple | list) else (nested,)]
    parents: list[list[int]] = []  # from the root down. The k-th group is written -1 - k: its place from the end.
    leaves = []
    for group in groups:
        parents.append([])
        for child in group:
            if isinstance(child, tuple | list) and child:
                parents[-1].append(-1 - len(groups))
                groups.append(child)
            else:
                leaves.append(read_leaf(child, d, names))
                parents[-1].append(leaves[-1])
    counts = np.bincount(leaves, minlength=d)
    if (counts != 1).any():
        missing = np.flatnonzero(counts == 0).tolist()
        repeated = np.flatnonzero(counts > 1).tolist()
        raise ValueError(f"tree must hold each input once: it lacks {missing} and repeats {repeated}")
    tree: Tree = [()] * d
    for children in reversed(parents):
        tree.append(tuple(child % (d + len(groups)) for child in children))
    return tree


def as_nested(tree: Tree) -> Any:
    """The inverse of read_tree."""
    nested: list[Any] = []
    for node, children in enumerate(tree):
        nested.append(tuple(nested[child] for child in children) or node)
    return nested[-1]


def linear_tree(d: int) -> Tree:
    """(((0, 1), 2), ...): the tree behind the slides' table, and the first to be tried."""
    tree: Tree = [()] * d + [(0, 1)[:d]]
    for leaf in range(2, d):
        tree.append((len(tree) - 1, leaf))
    return tree


def node_masks(tree: Tree) -> list[Mask]:
    """Which inputs lie under each node."""
    masks = list(np.eye(tree.count(()), dtype=bool))
    for children in tree[len(masks) :]:
        masks.append(np.any([masks[child] for child in children], axis=0))
    return masks


def by_height(tree: Tree) -> list[list[int]]:
    """The nodes by their height above the leaves."""
    heights: list[int] = []
    for children in tree:
        heights.append(1 + max((heights[child] for child in children), default=-1))
    return [np.flatnonzero(np.equal(heights, height)).tolist() for height in range(heights[-1] + 1)]


# The slides' open question: a tree from the data


def interactions(run: Callable[[list[Array]], list[Array]], anchor: Array, moved: Array) -> Array:
    """The mixed differences of y, (d, d, m), as the inputs move in pairs from the anchor to `moved`: d²/2 runs."""
    d = len(anchor)
    alone = np.eye(d, dtype=bool)
    i, j = np.triu_indices(d, 1)
    y0, y1, y2 = run([anchor[None], np.where(alone, moved, anchor), np.where(alone[i] | alone[j], moved, anchor)])
    H = np.zeros((d, d, y0.shape[1]))
    H[i, j] = H[j, i] = y2 - y1[i] - y1[j] + y0
    return H


def cut_size(H: Array, mask: Mask) -> float:
    """A smooth count of the independent interactions above 1 between a group of inputs and the rest."""
    across = H[mask][:, ~mask].reshape(mask.sum(), -1)
    return float(np.log1p(np.linalg.svd(across, compute_uv=False)).sum())


def tree_size(H: Array, tree: Tree) -> float:
    """The sum of the inner nodes' cut sizes: a guess at how high their ranks will be."""
    return sum(cut_size(H, mask) for mask in node_masks(tree)[len(H) :])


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
