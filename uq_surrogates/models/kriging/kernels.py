"""Kernels: how alike the outputs are at two points.

A kernel k is held as its *variogram* g = 1 - k, which is all that kriging with an unknown mean needs. A smooth code has
long lengths and k near 1, so g keeps digits that k would lose.

Points z are inputs already divided by their lengths, and come as columns: za is (d, a) and zb is (d, b). A kernel works
on all a × b pairs at once, in a few times d a b numbers, so callers pass it one tile of pairs at a time.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import expit

from uq_surrogates.core.tables import Array, Indices

Nested = int | tuple["Nested", "Nested"]


def profile(r2: Array, roughness: Any) -> Array:
    """The variogram at squared distances r², which it overwrites.

        g = 1 - exp(-φ),   φ = (1 + ρ) r² / (1 + √(1 + ρ² r²))

    The *roughness* ρ leads from the Gaussian kernel, exp(-r² / 2) at ρ = 0, to the exponential, exp(-r) at ρ = ∞.
    Between them lies the normal inverse Gaussian kernel, whose tip is rounded over a distance 1 / ρ.
    """
    tip = 1 / roughness
    root = r2 + tip**2
    np.sqrt(root, out=root)
    root += tip
    r2 *= -(1 + tip)
    r2 /= root
    np.expm1(r2, out=r2)
    return np.negative(r2, out=r2)


def profile_slopes(r2: Array, roughness: Any) -> tuple[Array, Array, Array]:
    """g, 2 dg/d(r²) and dg/d(log ρ). Working in place, on r² too, keeps the arrays in the cache."""
    root = r2 * roughness**2
    root += 1
    np.sqrt(root, out=root)
    log_k = np.multiply(r2, -(1 + roughness), out=r2)
    log_k /= 1 + root
    g = np.expm1(log_k)
    k = g + 1
    by_distance = np.divide(1 + roughness, root, out=root)
    by_distance *= k
    k -= by_distance
    k *= log_k
    k *= 1 / (1 + roughness)
    return np.negative(g, out=g), by_distance, k


class Slopes(NamedTuple):
    """A variogram and its derivatives, on a tile of pairs."""

    g: Array  # (a, b)
    by_point: Array  # (d, a, b): with respect to the coordinates of za
    by_setting: Array  # (p, a, b): with respect to the kernel's own settings


class Radial:
    """One profile of the Euclidean distance. Its only setting is the log roughness."""

    def variogram(self, za: Array, zb: Array, settings: Array) -> Array:
        return profile(cdist(za.T, zb.T, "sqeuclidean"), np.exp(settings[0]))

    def slopes(self, za: Array, zb: Array, settings: Array) -> Slopes:
        steps = za[:, :, None] - zb[:, None]
        g, by_distance, by_roughness = profile_slopes(np.einsum("dab,dab->ab", steps, steps), np.exp(settings[0]))
        steps *= by_distance
        return Slopes(g, steps, by_roughness[None])


class Ridge(Radial):
    """A radial kernel with one more coordinate, b · z, for an output that varies most along an oblique direction.

    Its settings are the log roughness and the asinh of b, which thus grows as readily as the lengths do.
    """

    def extended(self, z: Array, settings: Array) -> Array:
        return np.vstack([z, np.einsum("d,da", np.sinh(settings[1:]), z)])

    def variogram(self, za: Array, zb: Array, settings: Array) -> Array:
        return super().variogram(self.extended(za, settings), self.extended(zb, settings), settings)

    def slopes(self, za: Array, zb: Array, settings: Array) -> Slopes:
        g, by_point, by_roughness = super().slopes(self.extended(za, settings), self.extended(zb, settings), settings)
        tilts = settings[1:, None, None]
        by_tilt = (za[:, :, None] - zb[:, None]) * np.cosh(tilts) * by_point[-1]
        return Slopes(g, by_point[:-1] + np.sinh(tilts) * by_point[-1], np.vstack([by_roughness, by_tilt]))


class Tree:
    """A profile for each input, joined two at a time up a binary tree.

        k = (1 - w) (p k_left + (1 - p) k_right) + w k_left k_right

    The *coupling* w is 0 where the output is a sum of the two sides, and 1 for the usual product kernel. The *balance*
    p shares out the variance of the sum. The settings are d log roughnesses, then the logits of d - 1 couplings and of
    d - 1 balances; a balance's is counted from the ratio of the sides' numbers of inputs.

    Nodes are numbered as in SciPy's linkage: the inputs are 0 to d - 1, and row i of `merges` makes node d + i.
    """

    def __init__(self, merges: Indices) -> None:
        self.merges = merges.tolist()
        pairs: list[Nested] = list(range(len(merges) + 1))
        below = [frozenset([leaf]) for leaf in range(len(pairs))]
        for left, right in self.merges:
            pairs.append((pairs[left], pairs[right]))
            below.append(below[left] | below[right])
        self.root = len(pairs) - 1
        self.nested = pairs[-1]
        self.groups = set(below)
        self.even = np.log([len(below[left]) / len(below[right]) for left, right in self.merges])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tree) and self.groups == other.groups

    def unpack(self, settings: Array) -> tuple[Array, Array, Array, Array]:
        """w, 1 - w, p and 1 - p, none of which loses digits near 0."""
        couplings, balances = settings[len(self.merges) + 1 :].reshape(2, -1)
        balances = balances + self.even
        return expit(couplings), expit(-couplings), expit(balances), expit(-balances)

    def join(self, leaves: dict[int, Array], settings: Array, others: dict[int, Array] | None = None) -> dict[int, Any]:
        """The variograms of these leaves and of the nodes above them. Any other node's is in `others`, or else 0."""
        w, not_w, p, not_p = self.unpack(settings)
        nodes: dict[int, Any] = (others or {}) | leaves
        changed = set(leaves)
        for i, (left, right) in enumerate(self.merges):
            if left in changed or right in changed:
                g = nodes.get(right, 0.0) * -w[i]
                g += w[i] + not_w[i] * p[i]
                g *= nodes.get(left, 0.0)
                g += nodes.get(right, 0.0) * (w[i] + not_w[i] * not_p[i])
                nodes[len(self.merges) + 1 + i] = g
                changed.add(len(self.merges) + 1 + i)
        return nodes

    def variogram(self, za: Array, zb: Array, settings: Array) -> Array:
        used = np.flatnonzero(za.any(axis=1) | zb.any(axis=1))  # an infinite length makes z and the leaf 0
        steps = za[used, :, None] - zb[used, None]
        leaves = profile(np.square(steps, out=steps), np.exp(settings[used, None, None]))
        return self.join(dict(zip(used.tolist(), leaves, strict=True)), settings).get(self.root, 0)

    def slopes(self, za: Array, zb: Array, settings: Array) -> Slopes:
        """One sweep up the tree for the values, and one down for the derivative of the root by each node."""
        d = len(za)
        steps = za[:, :, None] - zb[:, None]
        leaves, by_distance, by_roughness = profile_slopes(steps**2, np.exp(settings[:d, None, None]))
        nodes = self.join(dict(enumerate(leaves)), settings)

        w, not_w, p, not_p = self.unpack(settings)
        u = w + not_w * p
        v = w + not_w * not_p
        by_node = np.empty((2 * d - 1, *leaves.shape[1:]))
        by_setting = np.empty((3 * d - 2, *leaves.shape[1:]))
        by_node[-1] = 1
        for i, (left, right) in reversed(list(enumerate(self.merges))):
            outer = by_node[d + i]
            np.multiply(outer, u[i] - w[i] * nodes[right], out=by_node[left])
            np.multiply(outer, v[i] - w[i] * nodes[left], out=by_node[right])
            by_coupling = nodes[left] * (not_p[i] - nodes[right]) + p[i] * nodes[right]
            np.multiply(outer * (w[i] * not_w[i]), by_coupling, out=by_setting[d + i])
            np.multiply(outer * (not_w[i] * p[i] * not_p[i]), nodes[left] - nodes[right], out=by_setting[2 * d - 1 + i])
        np.multiply(by_node[:d], by_roughness, out=by_setting[:d])
        steps *= by_distance
        steps *= by_node[:d]
        return Slopes(nodes[self.root], steps, by_setting)
