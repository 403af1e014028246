"""ME-ACD: piecewise polynomial chaos for outputs that jump, kink or bifurcate.

N. Vauchel, É. Garnier and T. Gomez, "A multi-element non-intrusive Polynomial Chaos method using agglomerative
clustering based on the derivatives to study irregular and discontinuous Quantities of Interest",
Journal of Computational Physics 473 (2023) 111763. Numbers of sections, equations and algorithms are the paper's.

    import numpy as np
    from meacd import MEACD, sample

    inputs = {"load": (0, 1), "speed": (1, 2)}
    X = sample(500, inputs, seed=0)
    y = np.where(X[:, 0] * X[:, 1] > 0.7, np.sin(X[:, 1]), -X[:, 0])  # the simulator
    model = MEACD(inputs).fit(X, y)  # or method="paper"
    model.predict([[0.2, 1.5]]), model.confidence([[0.2, 1.5]])
    model.moments(), model.sobol_indices()
    model.suggest(20)  # where to run the simulator next

    Paper                    Here
    p, x                     X in physical units, x in the unit cube
    f, B                     y in physical units, f of shape (N, outputs)
    N, d, M                  the numbers of observations, inputs and polynomial terms
    n_min, n_max             degree
    k_min, k_max             n_neighbors
    k_connect                n_connect
    N_Emin, N_Emax           n_elements
    δ, δ_min                 press, tol
    θ                        theta

The file holds the five published steps, then the robust method that builds on them, then the class that users call.
"""

import copy
import functools
import heapq
import itertools
import logging
import math
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import linalg, optimize, sparse, spatial, special, stats
from scipy.cluster import hierarchy

Array = NDArray[np.floating]
Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]
Range = tuple[int, int]
Inputs = Sequence[Any] | Mapping[str, Any]

logger = logging.getLogger(__name__)

MAX_ENTRIES = 2**28  # of a design matrix: 2 GB, and its SVD takes three times as much again
FAR = 10_000  # ranges of the data, beyond which powers of x could overflow


# Step 1: sampling (section 3.2)

# The Joe-Kuo table "new-joe-kuo-6.21201" for dimensions 2 to 40, (c) 2008 Frances Y. Kuo and Stephen Joe, BSD licence.
# An entry is a primitive polynomial, its coefficients read as a binary number, then the initial numbers m_1 ... m_s.
JOE_KUO = """
3,1 7,1,3 11,1,3,1 13,1,1,1 19,1,1,3,3 25,1,3,5,13 37,1,1,5,5,17 41,1,1,5,5,5 47,1,1,7,11,19 55,1,1,5,1,1
59,1,1,1,3,11 61,1,3,5,5,31 67,1,3,3,9,7,49 91,1,1,1,15,21,21 97,1,3,1,13,27,49 103,1,1,1,15,7,5 109,1,3,1,15,13,25
115,1,1,5,5,19,61 131,1,3,7,11,23,15,103 137,1,3,7,13,13,15,69 143,1,1,3,13,7,35,63 145,1,3,5,9,1,25,53
157,1,3,1,13,9,35,107 167,1,3,1,5,27,61,31 171,1,1,5,11,19,41,61 185,1,3,5,3,3,13,69 191,1,1,7,13,1,19,1
193,1,3,7,5,13,19,59 203,1,1,3,9,25,29,41 211,1,3,5,13,23,1,55 213,1,3,7,3,13,59,17 229,1,3,1,3,5,53,69
239,1,1,5,5,23,33,13 241,1,1,7,7,1,61,123 247,1,1,7,9,13,61,49 253,1,3,3,5,3,55,33 285,1,3,1,15,31,13,49,245
299,1,3,5,15,31,59,63,97 301,1,3,1,11,11,11,77,249
""".split()  # noqa: SIM905
BITS = 32


def direction_numbers(entry: str) -> list[int]:
    """One dimension's direction numbers m_k / 2^k, as BITS-bit integers, by Sobol's recurrence.

    With the polynomial's coefficients a_1 ... a_s:  m_k = m_{k-s} xor 2 a_1 m_{k-1} xor ... xor 2^s a_s m_{k-s}.
    """
    polynomial, *m = map(int, entry.split(","))
    s = len(m)
    for k in range(s, BITS):
        m.append(m[k - s])
        for j in range(1, s + 1):
            m[k] ^= ((polynomial >> (s - j)) & 1) * (m[k - j] << j)
    return [m[k] << (BITS - 1 - k) for k in range(BITS)]


def sobol(n: int, d: int, seed: int | None = None) -> Array:
    """The first n Sobol points of [0, 1)^d, shape (n, d). A seed scrambles their digits."""
    if _read_count(d, "d", least=1) > len(JOE_KUO) + 1:
        raise ValueError(f"d is {d}, but the direction numbers cover 1 to {len(JOE_KUO) + 1} dimensions")
    n = _read_count(n, "n", most=MAX_ENTRIES // d)
    digits = 1 << np.arange(BITS - 1, -1, -1)
    v = np.array([digits, *map(direction_numbers, JOE_KUO[: d - 1])])
    points = np.zeros((1, d), np.int64)
    if seed is not None:  # Matoušek's scrambling: a random unit triangular matrix mixes the digits, then a shift
        rng = np.random.default_rng(_read_count(seed, "seed"))
        mix = np.triu(rng.integers(2, size=(d, BITS, BITS)), 1) + np.eye(BITS, dtype=int)
        v = (v[..., None] // digits % 2) @ mix % 2 @ digits
        points = rng.integers(2**BITS, size=(1, d))
    for k in range(max(n - 1, 0).bit_length()):  # Gray-code order: the next 2^k points mirror the first 2^k
        points = np.vstack([points, points[::-1] ^ v[:, k]])
    return points[:n] / 2**BITS


def sample(n: int, inputs: Inputs, seed: int | None = None) -> Array:
    """n Sobol points that follow the inputs' distributions, shape (n, d), in physical units."""
    _, laws = _read_inputs(inputs)
    x = sobol(n, len(laws), seed)
    x[x == 0] = 1e-3  # the shift ε, which keeps a normal input finite
    return from_unit_cube(x, laws)


def to_unit_cube(p: Array, laws: list[Any]) -> Array:
    """Eq. 3."""
    return np.column_stack([law.cdf(column) for law, column in zip(laws, p.T, strict=True)])


def from_unit_cube(x: Array, laws: list[Any]) -> Array:
    """The inverse of eq. 3."""
    return np.column_stack([law.ppf(column) for law, column in zip(laws, x.T, strict=True)])


# Step 2: the design matrix and least squares (sections 3.3 and 2.3)


def n_terms(degree: int, d: int) -> int:
    """Eq. 5."""
    return math.comb(degree + d, d)


def multi_indices(degree: int, d: int) -> Indices:
    """The exponents k of all monomials up to a total degree, lowest degrees first, shape (M, d)."""
    factors = itertools.combinations_with_replacement(range(d + 1), degree)  # factor 0 is the number 1
    return np.array([[product.count(m) for m in range(1, d + 1)] for product in factors])


def products(D: Array, k: Indices) -> Array:
    """Eq. 25: A[i, j] is the product over m of D[k[j, m], m, i]."""
    A = np.ones((len(k), D.shape[2]))
    for j, m in np.argwhere(k).tolist():
        A[j] *= D[k[j, m], m]
    return A.T


def design_matrix(x: ArrayLike, degree: int) -> Array:
    """Algorithm 2: every monomial up to a total degree at the points x (N, d), shape (N, M)."""
    x, degree = _read_points(x), _read_count(degree, "degree")
    N, d = x.shape
    _check_size(N, degree, d)
    D = np.cumprod([np.ones((d, N)), *[x.T] * degree], axis=0)
    return products(D, multi_indices(degree, d))


def ols_press(A: ArrayLike, b: ArrayLike) -> tuple[Array, Any]:
    """Algorithm 1: the least-squares coefficients of least norm, and their leave-one-out error (eq. 12).

    A is (N, M) and b is (N,) or (N, outputs); leading axes stack separate problems.
    The error is infinite if some point has leverage 1, because the others cannot predict it.
    """
    A, b = _read_numbers(A, "A"), _read_numbers(b, "b")
    if A.ndim < 2 or A.size == 0 or b.shape[: A.ndim - 1] != A.shape[:-1] or b.ndim > A.ndim:
        raise ValueError(f"A has shape {A.shape} and b {b.shape}: give (N, M), and (N,) or (N, outputs)")
    B = b.reshape(*A.shape[:-1], -1)
    U, sigma, Vt = np.linalg.svd(A, full_matrices=False)
    kept = sigma > 1e-13 * sigma[..., :1]  # the rank r̂
    U *= kept[..., None, :]  # U_r of eq. 15
    projection = U.swapaxes(-1, -2) @ B
    C = Vt.swapaxes(-1, -2) @ (projection / np.where(kept, sigma, 1)[..., None])  # eqs. 10 and 14
    slack = 1 - np.einsum("...ij,...ij->...i", U, U)  # 1 - h, eq. 16
    left_out = (B - U @ projection) / np.maximum(slack, 1e-10)[..., None]
    press = np.where(slack.min(-1) > 1e-10, (left_out**2).mean((-2, -1)), np.inf)
    return (C if b.ndim == A.ndim else C[..., 0]), press[()]


# Step 3: derivatives (section 3.4)


def kd_tree(points: Array, depth: int) -> tuple[list[Indices], Array, Array]:
    """Halve the points `depth` times along their widest axis: each node's rows and its box's two corners.

    Node i has the children 2i + 1 and 2i + 2. Halving by rank keeps the tree balanced however many points tie.
    The paper uses a ball tree, which finds the same neighbours.
    """
    nodes = [np.arange(len(points))]
    for i in range(2**depth - 1):
        block = points[nodes[i]]
        nodes += np.array_split(nodes[i][np.argsort(block[:, np.ptp(block, axis=0).argmax()], kind="stable")], 2)
    return nodes, np.array([points[rows].min(0) for rows in nodes]), np.array([points[rows].max(0) for rows in nodes])


def nearest_neighbors(points: ArrayLike, k: int) -> Indices:
    """The rows of each point's k nearest others, nearest first, shape (n, k). A whole leaf is answered at once."""
    points, k = _read_points(points), _read_count(k, "k", least=1)
    if len(points) <= k:
        raise ValueError(f"{k} neighbours need at least {k + 1} points, not {len(points)}")
    depth = max(int(math.log2(len(points) / max(k + 1, 48))), 0)
    nodes, low, high = kd_tree(points, depth)

    def distances(rows: Indices, among: Indices) -> Array:
        return spatial.distance.cdist(points[rows], points[among], "sqeuclidean")

    neighbors = np.empty((len(points), k), np.intp)
    for leaf in range(2**depth - 1, len(nodes)):
        rows, query = nodes[leaf], points[nodes[leaf]].T[:, :, None]
        home = nodes[max((leaf + 1) // 16 - 1, 0)]  # the ancestor four levels up, whose points bound the distances
        radius = np.partition(distances(rows, home), k)[:, [k]]
        within = np.array([0])
        for _ in range(depth):  # descend into the boxes that could hold a nearer point
            within = np.concatenate([2 * within + 1, 2 * within + 2])
            gap = np.maximum(low[within].T[:, None] - query, query - high[within].T[:, None]).clip(0)
            within = within[((gap**2).sum(0) < radius).any(0)]
        among = np.concatenate([home, *(nodes[i] for i in within)])
        among = np.unique(among[(distances(rows, among) <= radius).any(0)])
        distance = np.where(rows[:, None] == among, np.inf, distances(rows, among))
        found = np.argpartition(distance, k - 1)[:, :k]
        order = np.argsort(np.take_along_axis(distance, found, 1))
        neighbors[rows] = among[np.take_along_axis(found, order, 1)]
    return neighbors


def gradients(x: Array, f: Array, n_neighbors: Range) -> Array:
    """Algorithm 3: the derivatives of f (N, outputs) at the points x (N, d), shape (N, d * outputs)."""
    k_min, k_max = n_neighbors
    J = nearest_neighbors(np.c_[x, f], k_max)
    D = []
    for rows in _chunks(len(x), 1024):
        A, F = x[rows, None] - x[J[rows]], f[rows, None] - f[J[rows]]  # eq. 27, for each point
        C, delta = zip(*(ols_press(A[:, :k], F[:, :k]) for k in range(k_min, k_max + 1)), strict=True)
        D.append(np.array(C)[np.argmin(delta, axis=0), np.arange(len(A))])
    return np.concatenate(D).reshape(len(x), -1)


# Step 4: the partition and the local models (section 3.5)


def ward(points: Array, neighbors: Indices | None = None) -> Array:
    """Ward's merges in order, as a SciPy linkage matrix. Given neighbours, only clusters that touch can merge."""
    if neighbors is not None:
        return connected_ward(points, neighbors)
    return hierarchy.linkage(points, "ward") if len(points) <= 10_000 else chain_ward(points)  # SciPy holds N² / 2


def chain_ward(points: Array) -> Array:
    """Ward in memory O(N): follow a chain of nearest clusters until two are each other's nearest, and merge them."""
    N = len(points)
    centre, size, height, chain = points.copy(), np.ones(N), np.zeros(N), [0]
    found: list[tuple[int, int, float, float]] = []
    while len(found) < N - 1:
        a = chain[-1]
        cost = spatial.distance.cdist(centre[[a]], centre, "sqeuclidean")[0] * size * size[a] / (size + size[a])
        cost[a] = np.inf
        if len(chain) == 1 or cost.min() < cost[b := chain[-2]]:
            chain.append(int(cost.argmin()))
            continue
        size[b], height[b] = size[a] + size[b], max(math.sqrt(2 * cost[b]), height[a], height[b])
        centre[b] += (centre[a] - centre[b]) * size[a] / size[b]
        centre[a], chain = np.inf, chain[:-2] or [b]  # b now stands for both
        found.append((a, b, height[b], size[b]))
    node, merges = list(range(N)), []
    for new, (a, b, *rest) in enumerate(sorted(found, key=lambda merge: merge[2]), N):
        merges.append((node[a], node[b], *rest))
        node[b] = new
    return np.array(merges)


def connected_ward(points: Array, neighbors: Indices) -> Array:
    """Ward under a connectivity graph: each cluster offers its cheapest merge, and a heap picks the cheapest offer."""
    N = len(points)
    centre, size = np.vstack([points, points[1:]]), np.ones(2 * N - 1)
    touching = {a: set(row) for a, row in enumerate(neighbors.tolist())}
    for a, row in enumerate(neighbors.tolist()):
        for b in row:
            touching[b].add(a)
    offers: list[tuple[float, int, int]] = []

    def offer(a: int) -> None:
        """Queue the merge of a that adds least to the sum of squares."""
        if touching[a]:
            b = np.fromiter(touching[a], np.intp)
            cost = ((centre[b] - centre[a]) ** 2).sum(1) * size[a] * size[b] / (size[a] + size[b])
            tied = b[cost == cost.min()]  # take the nearest in age, or on a plateau all would court one cluster
            heapq.heappush(offers, (float(cost.min()), a, int(tied[np.abs(tied - a).argmin()])))

    for a in range(N):
        offer(a)
    merges: list[tuple[int, int, float, float]] = []
    while len(touching) > 1:
        if not offers:  # the graph is in pieces: let them all touch
            for a in touching:
                touching[a] = touching.keys() - {a}
                offer(a)
        cost, a, b = heapq.heappop(offers)
        if a in touching and b in touching:
            new = N + len(merges)
            size[new] = size[a] + size[b]
            centre[new] = centre[a] + (centre[b] - centre[a]) * size[b] / size[new]
            touching[new] = (touching.pop(a) | touching.pop(b)) - {a, b}
            for other in touching[new]:
                touching[other] -= {a, b}
                touching[other].add(new)
            merges.append((a, b, math.sqrt(2 * cost), size[new]))
            offer(new)
        elif a in touching:  # its partner has merged meanwhile
            offer(a)
    return np.array(merges)


def partitions(merges: Array) -> Iterator[list[Range]]:
    """Figure 3: 1, 2, 3 ... elements, by undoing the last merges. An element is a span of the tree's leaves."""
    N = len(merges) + 1
    size = np.r_[np.ones(N), merges[:, 3]].astype(int)
    spans = {2 * N - 2: (0, N)}
    yield list(spans.values())
    for node in range(2 * N - 2, N - 1, -1):
        (start, stop), (a, b) = spans.pop(node), merges[node - N, :2].astype(int)
        spans |= {a: (start, start + size[a]), b: (start + size[a], stop)}
        yield list(spans.values())


class LocalModel(NamedTuple):
    """One element's polynomial in monomials (eq. 19), and its PRESS error."""

    degree: int
    coefficients: Array
    press: float

    def __call__(self, x: Array) -> Array:
        return design_matrix(x, self.degree) @ self.coefficients


def usable_degrees(N: int, d: int, degree: Range) -> list[int]:
    """PRESS is undefined unless there are more points than terms."""
    return [degree[0], *itertools.takewhile(lambda n: n_terms(n, d) < N, range(degree[0] + 1, degree[1] + 1))]


def local_model(A: Array, b: Array, d: int, degree: Range) -> LocalModel:
    """Eq. 29: the degree with the least PRESS."""
    degrees = usable_degrees(len(b), d, degree)
    return min((LocalModel(n, *ols_press(A[:, : n_terms(n, d)], b)) for n in degrees), key=lambda model: model.press)


def select_partition(
    x: Array, f: Array, merges: Array, n_elements: Range, degree: Range, tol: float
) -> tuple[Indices, list[LocalModel]]:
    """Algorithm 4: the labels and local models of the partition whose worst element has the least PRESS."""
    order = hierarchy.leaves_list(merges)  # in this order an element's rows of A are a view, not a copy
    A, B = design_matrix(x[order], usable_degrees(len(x), x.shape[1], degree)[-1]), f[order]
    done: dict[Range, LocalModel] = {}
    delta_opt = np.inf
    for partition in itertools.islice(partitions(merges), n_elements[0] - 1, n_elements[1]):
        for start, stop in set(partition) - set(done):
            done[start, stop] = local_model(A[start:stop], B[start:stop], x.shape[1], degree)
        delta = max(done[element].press for element in partition)  # eq. 30
        logger.info("%d elements: the worst has PRESS %.3g", len(partition), delta)
        if delta <= delta_opt:
            delta_opt, best = delta, partition
        if delta <= tol:
            break
    labels = np.empty(len(x), np.intp)
    for e, (start, stop) in enumerate(best):
        labels[order[start:stop]] = e
    return labels, [done[element] for element in best]


# Step 5: the classifier (section 3.6)

LEARNING_RATES = tuple(k * 10.0**-m for m in range(1, 8) for k in (1, 2, 5))


class MLP:
    """Two hidden layers of 50 ReLUs and a softmax. `layers` holds views (W, b) of the one vector `weights`."""

    def __init__(self, d: int, n_classes: int, rng: np.random.Generator) -> None:
        self.shapes = list(itertools.pairwise([d, 50, 50, n_classes]))
        glorot = [rng.uniform(-1, 1, (m + 1) * n) * math.sqrt(6 / (m + n)) for m, n in self.shapes]
        self.weights = np.concatenate(glorot)
        blocks = np.split(self.weights, np.cumsum([len(block) for block in glorot[:-1]]))
        self.layers = [(w[:-n].reshape(m, n), w[-n:]) for w, (m, n) in zip(blocks, self.shapes, strict=True)]

    def forward(self, x: Array) -> list[Array]:
        """What enters each layer, and last the log-probabilities."""
        a = [x]
        for W, b in self.layers[:-1]:
            a.append(np.maximum(a[-1] @ W + b, 0))
        W, b = self.layers[-1]
        z = a[-1] @ W + b
        return [*a, z - np.logaddexp.reduce(z, axis=1, keepdims=True)]

    def backward(self, x: Array, one_hot: Array) -> tuple[float, Array]:
        """The mean cross-entropy and its gradient with respect to `weights`."""
        *a, log_p = self.forward(x)
        error, gradient = (np.exp(log_p) - one_hot) / len(x), []
        for (W, _), entering in zip(self.layers[::-1], a[::-1], strict=True):
            gradient += [error.sum(0), (entering.T @ error).ravel()]
            error = error @ W.T * (entering > 0)
        return -float(np.vdot(one_hot, log_p)) / len(x), np.concatenate(gradient[::-1])

    def predict_proba(self, x: Array) -> Array:
        return _by_chunks(lambda x: np.exp(self.forward(x)[-1]), x)


def train_mlp(x: Array, labels: Indices, rate: float, seed: int) -> MLP:
    """Adam on batches of 200, for 200 epochs or until more than ten in a row gain under 1e-4 (scikit-learn's rule)."""
    rng, one_hot = np.random.default_rng(seed), np.eye(labels.max() + 1)[labels]
    network = MLP(x.shape[1], one_hot.shape[1], rng)
    m, v = np.zeros((2, len(network.weights)))
    t, least, stalled = 0, np.inf, 0
    for _ in range(200):
        total = 0.0
        for batch in np.split(rng.permutation(len(x)), range(200, len(x), 200)):
            loss, g = network.backward(x[batch], one_hot[batch])
            t, total = t + 1, total + loss * len(batch) / len(x)
            m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
            network.weights -= rate / (1 - 0.9**t) * m / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)
        least, stalled = min(least, total), 0 if total < least - 1e-4 else stalled + 1
        if stalled > 10:
            break
    return network


def select_mlp(x: Array, labels: Indices, seed: int, rates: Sequence[float] = LEARNING_RATES) -> MLP:
    """The first network of the sweep over learning rates that classifies the most training points."""
    best_accuracy = -1.0
    for rate in rates:
        network = train_mlp(x, labels, rate, seed)
        accuracy = np.mean(network.predict_proba(x).argmax(1) == labels)
        logger.info("learning rate %g: accuracy %.4f", rate, accuracy)
        if accuracy > best_accuracy:
            best_accuracy, best = accuracy, network
        if accuracy == 1:
            break
    return best


# The published method ends here. The robust one reuses Step 3 and Ward's clustering, and replaces the rest:
#
#   expand            fits a polynomial by Bayesian least squares, which also says how sure each prediction is.
#   search_partition  splits, moves points and merges. A point that no element explains is a *stray*.
#   overlap           refits each element with more terms, and with points from over its border where they help.
#   fit_gate          fits a border, of one or more polynomial *faces*, for the *duel* of each pair of elements.
#                     Elements that join smoothly form a *sheet*; at a kink the border is a *crease*.
#   fit_robust        keeps all this only if it beats one polynomial.
#
# x is scaled to the data's bounding box and f to a total variance of 1. The thresholds are empirical.


# Robust Step 2: polynomials that learn how fast their coefficients decay


class Basis(NamedTuple):
    """Products of Legendre polynomials on a box, of degrees k (M, d). Calling it gives the design matrix."""

    centre: Array
    radius: Array
    k: Indices

    @classmethod
    def around(cls, x: Array, k: Indices) -> Self:
        low, high = x.min(0), x.max(0)
        return cls((low + high) / 2, np.maximum((high - low) / 2, 0.01), k)

    def only(self, terms: Mask | Indices) -> Self:
        return self._replace(k=self.k[terms])

    def __call__(self, x: Array) -> Array:
        D = np.ones((max(self.k.max() + 1, 2), *x.T.shape))
        D[1] = (x.T - self.centre[:, None]) / self.radius[:, None]
        for n in range(2, len(D)):
            D[n] = (2 - 1 / n) * D[1] * D[n - 1] - (1 - 1 / n) * D[n - 2]
        return products(D, self.k)


class Expansion(NamedTuple):
    """A polynomial whose coefficients are Gaussian, with covariance noise * root.T @ root."""

    basis: Basis
    coefficients: Array  # (M, outputs)
    root: Array
    noise: float
    decay: Array  # a weight for each of `traits`: [all terms, each of the d inputs, total degree, coupling]
    squares: Array  # the squared leave-one-out residual of each training point
    slack: Array  # 1 - h of each training point
    bounds: tuple[Array, Array]  # of the training values

    @property
    def significant(self) -> Mask:
        """The terms that are not lost in the error."""
        size = (self.coefficients**2).sum(1)
        return (size > 0.1 * self.noise / len(self.squares) + 1e-17) | (np.arange(len(size)) == 0)

    @property
    def degree(self) -> int:
        return int(self.basis.k[self.significant].max())

    def posterior(self, x: Array) -> tuple[Array, Array]:
        """The mean (n, outputs) and its variance (n,), which grows fast away from the data."""
        A = self.basis(x)
        Z = A @ self.root.T
        return A @ self.coefficients, self.noise * np.einsum("ij,ij->i", Z, Z)

    def __call__(self, x: Array) -> Array:
        """The mean. It leaves the box and the range of the training data only as far as it is sure to.

        There it is safe + step * step² / (step² + 4 variance), where `safe` is the value clipped to both.
        """
        terms = self.significant
        basis, c = self.basis.only(terms), self.coefficients[terms]
        f = basis(x) @ c
        boxed = np.clip(x, basis.centre - basis.radius, basis.centre + basis.radius)
        rows = np.flatnonzero((boxed != x).any(1) | (np.abs(f - np.clip(f, *self.bounds)) > 1e-9).any(1))
        safe = np.clip(basis(boxed[rows]) @ c, *self.bounds)
        step2 = np.minimum(((f[rows] - safe) ** 2).sum(1), 1) + 1e-30  # capped, so that no huge step is trusted
        variance = self.noise * ((basis(x[rows]) @ self.root[:, terms].T) ** 2).sum(1)
        f[rows] = safe + (f[rows] - safe) * (step2 / (step2 + 4 * variance))[:, None]
        return f


def traits(k: Indices) -> Array:
    """What can make a term unlikely: its degree in each input, its total degree, and how many inputs it couples."""
    return np.column_stack([np.ones(len(k)), k, np.log(np.maximum(k.sum(1), 1)), np.maximum((k > 0).sum(1) - 1, 0)])


def likeliest_terms(decay: Array, degrees: Indices, M: int) -> Indices:
    """The M least penalised terms within each input's degree, the constant first."""
    d = len(degrees)
    k = np.zeros((1, d), np.intp)
    for unit, degree in zip(np.eye(d, dtype=np.intp), degrees, strict=True):
        k = (k[:, None] + np.outer(np.arange(degree + 1), unit)).reshape(-1, d)
        k = k[np.argsort(traits(k) @ (decay + 1e-3), kind="stable")[:M]]
    return k


def ridge(basis: Basis, x: Array, f: Array, decay: Array) -> Expansion:
    """Least squares with the penalty Σ λ_j c_j², where log λ = traits @ decay and the decay makes f likeliest."""
    (N, d), A, T = x.shape, basis(x), traits(basis.k)
    gram, moment, jitter = A.T @ A, A.T @ f, 1e-13 * N
    prior = 1e-3 * np.eye(d + 3) + np.diag([0, *[0.3] * d, 0.1, 0.1])  # of the decay: weak, and inputs are alike
    prior[1:-2, 1:-2] -= 0.3 / d

    def solve(decay: Array) -> tuple[Array, Array, Array, float]:
        lam = np.r_[0, np.exp(np.minimum(T[1:] @ decay, 60))]  # the constant is free
        root = linalg.lapack.dtrtri(linalg.lapack.dpotrf(gram + np.diag(lam + jitter), lower=1)[0], lower=1)[0]
        c = root.T @ (root @ moment)
        misfit = ((f - A @ c) ** 2).sum() + ((lam[1:] + jitter) @ c[1:] ** 2).sum()
        return lam[1:], root, c, misfit / max(N - 1, 1) + 1e-24

    def deviance(decay: Array) -> tuple[float, Array]:
        """-2 log of the likelihood with the coefficients integrated out, and its gradient."""
        lam, root, c, noise = solve(decay)
        value = (N - 1) * math.log(noise) - 2 * np.log(root.diagonal()).sum() - np.log(lam).sum()
        slope = lam * ((c**2).sum(1) / noise + (root**2).sum(0))[1:] - 1
        return value + decay @ prior @ decay, slope @ T[1:] + 2 * prior @ decay

    bounds = [(-50, 32), *[(0.5, 30)] * d, (0, 30), (0, 30)]
    decay = optimize.fmin_l_bfgs_b(deviance, decay, bounds=bounds, pgtol=1, factr=1e11)[0]
    _, root, c, noise = solve(decay)
    slack = np.maximum(1 - ((A @ root.T) ** 2).sum(1), 1e-12)
    squares = ((f - A @ c) ** 2).sum(1) / slack**2  # eq. 12 holds for ridge regression too
    return Expansion(basis, c, root, noise, decay, squares, slack, (f.min(0), f.max(0)))


def levels(x: Array) -> Indices:
    """Each coordinate's rank among its column's distinct values. Those of a grid may be a little unsteady."""
    order = np.argsort(x, axis=0)
    gaps = np.diff(np.take_along_axis(x, order, 0), axis=0)
    distinct, ranks = gaps > np.minimum(1e-3 * gaps.max(0, initial=0), 1e-4) + 1e-12, np.zeros_like(order)
    np.put_along_axis(ranks, order[1:], distinct.cumsum(0), 0)
    return ranks


def expand(x: Array, f: Array, degree: int, max_terms: int, like: Expansion | None) -> Expansion:
    """Fit, choose up to twice as many terms by the decay found, and repeat while that pays. Start from `like`."""
    N, d = x.shape
    degrees = np.minimum(degree, levels(x).max(0))  # a grid with four levels fixes a cubic at most
    most = min(max_terms, 3 * N) if np.ptp(f, axis=0).max() > 1e-12 else 1
    decay = like.decay if like else np.r_[-8, np.full(d, 2), 0, 0]
    k = likeliest_terms(decay, degrees, min(10 * d + 10, most))
    if like and most > 1:  # keep its terms: the decay of an exact fit does not tell which they were
        k = np.unique(np.vstack([k, like.basis.k[(like.basis.k <= degrees).all(1)]]), axis=0)
    best = ridge(Basis.around(x, k), x, f, decay)
    while best.squares.mean() > 1e-18:
        k = likeliest_terms(best.decay, degrees, min(2 * len(best.coefficients), most))
        new = spatial.distance.cdist(k, best.basis.k).min(1) > 0
        if not (traits(k[new]) @ best.decay < math.log(N / 10)).any():  # the penalty would silence every new term
            break
        fit = ridge(best.basis._replace(k=k), x, f, best.decay)
        if fit.squares.mean() > 0.95 * best.squares.mean():
            return min(best, fit, key=lambda each: each.squares.mean())
        best = fit
    return best


# Robust Step 4: split an element with Ward, move points to the model that predicts them, merge what needs no border

STRAY = -8.0  # the log-density of an observation that no model explains, as on a thin front; it joins no fit


def neighborhoods(x: Array, among: Indices, k: int) -> Indices:
    """Each point's k nearest others among some rows, by rank, and scaled so that on a grid they lie all around."""
    ranks, k = levels(x), min(k, len(among) - 1)
    count, cells = ranks.max(0) + 1, 1.0
    for _ in count:  # solve for the cells per axis: as many in all as points, but along none more than its levels
        cells *= (len(among) / np.minimum(count, cells).prod()) ** (1 / max((count > cells).sum(), 1))
    points, near = ranks * np.minimum(cells / count, 1), np.empty((len(x), k), np.intp)
    near[among] = nearest_neighbors(points[among], k)
    others = np.setdiff1d(np.arange(len(x)), among)
    near[others] = spatial.KDTree(points[among]).query(points[others], range(1, k + 1))[1]
    return among[near]


class Element(NamedTuple):
    """A local model, the rows that it was fitted to, and how well it predicts each observation when left out."""

    model: Expansion
    rows: Mask
    error: Array
    log_density: Array


class Observations:
    """The data and the settings that every step of the search needs. It remembers the elements that it has fitted."""

    def __init__(self, x: Array, f: Array, near: Indices, degree: int, tol: float, max_terms: int) -> None:
        self.x, self.f, self.near, self.degree, self.tol, self.max_terms = x, f, near, degree, tol, max_terms
        self.fitted: dict[bytes, Element] = {}

    @functools.cached_property
    def steps(self) -> Array:
        """The squared change in f from each point to each of its neighbours."""
        return np.column_stack([((self.f[column] - self.f) ** 2).sum(1) for column in self.near.T])

    def element(self, rows: Mask, like: Expansion | None = None) -> Element:
        if (key := rows.tobytes()) not in self.fitted:
            model = expand(self.x[rows], self.f[rows], self.degree, self.max_terms, like)
            self.fitted[key] = self.assess(model, rows)
        return self.fitted[key]

    def assess(self, model: Expansion, rows: Mask) -> Element:
        error, variance = np.empty((2, len(rows)))
        for chunk in _chunks(len(rows)):
            mean, variance[chunk] = model.posterior(self.x[chunk])
            error[chunk] = ((mean - self.f[chunk]) ** 2).sum(1)
        error[rows], variance[rows] = model.squares, model.noise * (1 / model.slack - 1)
        variance += model.noise + self.tol / 10
        return Element(model, rows, error, np.maximum(-(error / variance + np.log(variance)) / 2, STRAY))

    def risk(self, element: Element, own: Mask) -> float:
        """The summed error on some rows, plus a little of the variance between them, which on a grid no row shows."""
        halfway = (self.x[own] + self.x[self.near[own, -1]]) / 2
        return element.error[own].sum() + 0.1 * _by_chunks(lambda x: element.model.posterior(x)[1], halfway).sum()


class Partition:
    """Elements and a label for each observation. Its tables are (N, elements)."""

    def __init__(self, data: Observations, elements: list[Element], labels: Indices) -> None:
        self.data, self.elements, self.labels = data, elements, labels
        self.own = labels[:, None] == np.arange(len(elements))
        self.votes = np.eye(len(elements))[labels[data.near]].sum(1)  # how many neighbours each element holds
        self.errors = np.column_stack([element.error for element in elements])
        self.log_density = np.column_stack([element.log_density for element in elements])
        self.log_prior = np.log((self.votes + 0.05) / (self.votes + 0.05).sum(1, keepdims=True))
        self.error = self.errors[self.own]

    @classmethod
    def whole(cls, data: Observations) -> Self:
        return cls(data, [data.element(np.ones(len(data.x), bool))], np.zeros(len(data.x), np.intp))

    def __len__(self) -> int:
        return len(self.elements)

    def score(self) -> float:
        """How well each label and value follows from the others. Sorting noise by its sign loses on the labels."""
        return (self.log_density + self.log_prior)[self.own].sum() - 10 * len(self)

    def odds(self) -> Array:
        """The log-odds of each label. A stray goes to the model that comes closest."""
        stray = self.log_density.max(1, keepdims=True) == STRAY  # the floor that `assess` sets
        return self.log_prior + np.where(stray, -np.log(self.errors + self.data.tol), self.log_density)

    def risk(self) -> float:
        return sum(map(self.data.risk, self.elements, self.own.T)) / len(self.labels)

    def typical_error(self) -> float:
        return np.minimum(self.error, np.quantile(self.error, 0.98)).mean()

    def misses(self) -> Array:
        """For each point and neighbour, the squared error of the neighbour's model at the point."""
        return np.take_along_axis(self.errors, self.labels[self.data.near], 1)

    def jumps(self) -> Array:
        """The part of each step in f that the neighbour's model does not foresee."""
        return np.minimum(self.misses(), self.data.steps)

    def along_borders(self, values: Array) -> Array:
        """Sum a value for each point and neighbour over each pair of elements: a symmetric (E, E) table."""
        pair, E = self.labels[:, None] * len(self) + self.labels[self.data.near], len(self)
        table = np.bincount(pair.ravel(), values.ravel(), E * E).reshape(E, E) * (1 - np.eye(E))
        return table + table.T

    def smoothness(self) -> Array:
        """(E, E): positive where two models mostly predict each other's points far better than f steps between them."""
        return self.along_borders(np.where(self.misses() < 0.02 * self.data.steps, 1, -1))

    def negligible_error(self) -> float:
        """The tolerance, or more where there are jumps: their place is never exactly known, which costs far more."""
        jumps = self.jumps()
        return self.data.tol + 1.5e-5 * self.along_borders(jumps).sum() / jumps.size


def split(partition: Partition, e: int, pieces: int, f: Array, slopes: Array) -> Partition:
    """Cut element e by connected Ward clustering in (f, ∇f), with both brought to a size of 1."""
    data, rows = partition.data, np.flatnonzero(partition.labels == e)
    f, slopes = f[rows] / (np.linalg.norm(f[rows].std(0)) + 1e-6), slopes[rows] - np.median(slopes[rows], axis=0)
    size = np.linalg.norm(slopes, axis=1, keepdims=True)
    slopes /= np.maximum(size, np.quantile(size, 0.8)) + 1e-6  # slopes taken across a jump are huge
    merges = ward(np.c_[f, slopes].round(6), neighborhoods(data.x[rows], np.arange(len(rows)), data.near.shape[1]))
    rows, labels = rows[hierarchy.leaves_list(merges)], partition.labels.copy()
    spans = next(itertools.islice(partitions(merges), pieces - 1, None))
    for new, (start, stop) in enumerate(spans[1:], len(partition)):
        labels[rows[start:stop]] = new
    elements = [*partition.elements, *(data.element(labels == new) for new in range(len(partition), labels.max() + 1))]
    elements[e] = data.element(labels == e)
    return Partition(data, elements, labels)


def move_points(partition: Partition, rounds: int) -> Partition:
    """Give each observation to its likeliest element and refit. An element left with under three is dropped."""
    data = partition.data
    for _ in range(rounds):
        odds = partition.odds()
        rows = (partition.log_density > STRAY).T & (odds.argmax(1) == np.arange(len(partition))[:, None])
        if len(alive := np.flatnonzero(rows.sum(1) >= 3)):
            elements = [data.element(rows[e], partition.elements[e].model) for e in alive]
            partition = Partition(data, elements, odds[:, alive].argmax(1))
    return partition


def mergers(partition: Partition) -> Iterator[tuple[Partition, bool]]:
    """Each way to join two elements that touch, smoothest joint first, and whether it predicts as well as they do."""
    data, elements, labels = partition.data, partition.elements, partition.labels
    jumps = partition.jumps()
    contacts = partition.along_borders(np.ones_like(jumps))
    mean_jump = partition.along_borders(jumps) / np.maximum(contacts, 1)
    pairs = np.argwhere(np.tril(contacts if contacts.any() else contacts + 1, -1)).tolist()
    allowance = len(labels) * (partition.negligible_error() + 0.02 * partition.typical_error())
    for a, b in sorted(pairs, key=lambda pair: mean_jump[*pair]):
        larger = max(elements[a], elements[b], key=lambda element: element.rows.sum())
        union = data.element(elements[a].rows | elements[b].rows, larger.model)
        rest = [union if e == b else element for e, element in enumerate(elements) if e != a]
        merged = Partition(data, rest, np.where(labels == a, b, labels - (labels > a)))
        harm = (merged.error - partition.error)[union.rows].sum()
        yield merged, harm < allowance or merged.score() > partition.score()


def merge_elements(partition: Partition, most: int) -> Partition:
    """Merge while that does no harm, and beyond that while there are too many elements."""
    while len(partition) > 1:
        if simpler := next((merged for merged, harmless in mergers(partition) if harmless), None):
            partition = simpler
        elif len(partition) > most:
            partition = min((merged for merged, _ in mergers(partition)), key=lambda merged: merged.error.mean())
        else:
            break
    return partition


def search_partition(data: Observations, n_elements: Range, n_neighbors: Range) -> Partition:
    """Replaces Algorithm 4: split the element with the most error and let the pieces settle, while that pays."""
    N, d = data.x.shape
    best = Partition.whole(data)
    f = data.f @ np.linalg.svd(data.f, full_matrices=False)[2][:3].T  # of many outputs, three principal components
    slopes = gradients(data.x, f, (min(n_neighbors[0], N - 1), min(n_neighbors[1], N - 1)))
    failed: list[int] = []
    while len(failed) < 2 and best.error.mean() > best.negligible_error():
        size, share = best.own.sum(0), best.error @ best.own / best.error.sum()
        share[size < 6] = share[failed] = 0
        if share[e := int(share.argmax())] < 0.15:
            break
        pieces = int(np.clip(size[e] // (6 * (d + 1)), 2, 8 if len(best) == 1 else 2))
        trial = move_points(split(best, e, pieces, f, slopes), 3)
        trial = move_points(merge_elements(trial, n_elements[1]), 2)
        logger.info("%d elements: leave-one-out error %.3g of the variance", len(trial), trial.error.mean())
        if trial.score() > best.score() and trial.error.mean() < 0.9 * best.error.mean():
            best, failed = trial, []
        else:
            failed.append(e)
    while len(best) < n_elements[0]:
        best = split(best, int(best.own.sum(0).argmax()), 2, f, slopes)
    return best


def search_rows(data: Observations, rows: Indices, n_elements: Range, n_neighbors: Range) -> Partition:
    """Search for a partition of some rows with short expansions, then let it label the other rows."""
    N, d = data.x.shape
    x, f = data.x[rows], data.f[rows]
    near = data.near if len(x) == N else neighborhoods(x, np.arange(len(x)), data.near.shape[1])
    few = Observations(x, f, near, data.degree, data.tol, max_terms=min(30 * d, 120))
    found = search_partition(few, n_elements, n_neighbors)
    elements = [data.assess(each.model, np.isin(np.arange(N), rows[each.rows])) for each in found.elements]
    labels = np.zeros(N, np.intp)
    labels[rows] = found.labels  # these rows are everyone's neighbours, so they can vote on the rest
    labels = Partition(data, elements, labels).odds().argmax(1)
    labels[rows] = found.labels
    return Partition(data, elements, labels)


def overlap(partition: Partition) -> Partition:
    """Refit each element, with the neighbours over its border if they help it to predict its own points."""
    data, elements = partition.data, []
    for element, own, votes in zip(partition.elements, partition.own.T, partition.votes.T, strict=True):
        explained, wide = element.log_density > STRAY, own | (votes > 0)
        choices = [data.element(rows, element.model) for rows in (own & explained, own, wide) if rows.any()]
        elements.append(choices[np.argmin([data.risk(choice, own) for choice in choices])])
    return Partition(data, elements, partition.labels)


# Robust Step 5: polynomial borders, by expectation propagation (T. Minka's Bayes point machine, 2001)

MISLABELLED = 1e-4  # the chance that a label is plain wrong
MAX_FACE_TERMS = 130


class Border(NamedTuple):
    """The edge of the region where each of some polynomials, its faces, is positive. Several faces make corners."""

    basis: Basis
    scale: Array  # (faces, M): the prior standard deviation of each coefficient, 0 for an unused one
    mean: Array  # (faces, M)
    root: Array  # (faces, M, M): a face's covariance is root.T @ root
    strength: Array  # (faces,): the squared length of a face's mean, in standard deviations
    blur: float  # the noise on a face's value
    left_out: Array  # the probability of each training point's label, given the others
    evidence: float  # the log-probability of all the labels
    side: bool = True  # the label within the region

    def faces(self, x: Array) -> Array:
        return self.mean @ self.basis(x).T

    def __call__(self, x: Array) -> Mask:
        return (self.faces(x).min(0) > 0) == self.side

    def probability(self, x: Array) -> Array:
        """The chance of a true label. The spread is widened by half, for the doubt about which terms are right."""
        Z = self.root @ self.basis(x).T
        m = self.faces(x)
        variance = (Z**2).sum(1) - m**2 / self.strength[:, None]  # to scale a face up or down does not move it
        inside = special.ndtr(m / np.sqrt(1.5**2 * np.maximum(variance, 0) + self.blur**2)).prod(0)
        return inside if self.side else 1 - inside


def label_likelihood(m: Array, s: Array, inside: Mask) -> tuple[Array, Array, Array]:
    """Each label's probability if the faces' values are N(m, s²); the slope in m of its log; minus the curvature."""
    z = m / s
    each = np.maximum(special.ndtr(z), 1e-30)
    within = each.prod(0)
    p = np.where(inside, within, 1 - within)
    density = np.exp(-(z**2) / 2) / (math.sqrt(2 * math.pi) * s)
    slope = np.where(inside, 1, -1) * within / each * density / (p + MISLABELLED)
    return p, slope, np.maximum(slope * (slope + z / s), 0)


def propagate(basis: Basis, scale: Array, x: Array, inside: Mask, face: Indices) -> Border:
    """The posterior of a border, sharpened while the evidence allows. `face` guesses which excludes each point.

    Each label acts on each face as a Gaussian observation of its value, with precision tau and mean nu / tau.
    Each round resets these, so that the posterior has the moments that the label's true likelihood would give it.
    """
    design = basis(x).T
    tau = (inside | (face == np.arange(len(scale))[:, None])) * 1.0  # (faces, points)
    nu, live, A = np.where(inside, tau, -tau), np.arange(len(x)), design
    bonus = math.lgamma(len(scale) + 1)  # the faces could come in any order
    kept: list[Border] = []
    for blur in np.geomspace(0.3, 1e-4, 24):
        L = np.linalg.cholesky(np.eye(len(A)) + (A * tau[:, None]) @ A.T * scale[:, None] * scale[:, :, None])
        root = np.linalg.inv(L) * scale[:, None]
        Z = root @ A
        u = Z @ nu[:, :, None]
        mean, v = (u * root).sum(1), np.einsum("kji,kji->ki", Z, Z)
        slack = np.maximum(1 - tau * v, 1e-9)
        m, v = (mean @ A - v * nu) / slack, v / slack  # each face's value at each point, with that point left out
        p = (((mean @ design).min(0) > 0) == inside) * 1.0
        p[live], slope, curvature = label_likelihood(m, np.sqrt(v + blur**2), inside[live])

        # The evidence is the left-out log-likelihood, less a price for the freedom that the fit used: `occam` is
        # the rest of the normalising constant. It cannot be positive once the rounds have settled.
        sites = np.log1p(tau * v) + (tau * m**2 - 2 * nu * m - nu**2 * v) / (1 + tau * v)
        occam = (sites.sum() + (u**2).sum()) / 2 - np.log(L.diagonal(0, 1, 2)).sum() + bonus
        evidence = np.log((p + MISLABELLED) / (1 + MISLABELLED)).sum() + min(occam, 0) - np.count_nonzero(scale) / 2
        if not kept or evidence > kept[-1].evidence - 0.5:
            kept.append(Border(basis, scale, mean, root, (u**2).sum((1, 2)) + 1e-30, blur, p, evidence))
        elif evidence < kept[-1].evidence - 10 and blur < 0.03:
            break

        target = curvature / np.maximum(1 - curvature * v, 1e-9)
        tau, nu = 0.3 * tau + 0.7 * target, 0.3 * nu + 0.7 * (slope + target * (m + slope * v))
        matters = (np.abs((m / np.sqrt(v + blur**2)).min(0)) < 6) | (p[live] < 0.5) | ((tau * v).max(0) > 1e-3)
        live, A, tau, nu = live[matters], A[:, matters], tau[:, matters], nu[:, matters]
    return kept[-1]


def prune(border: Border, x: Array, inside: Mask) -> Border:
    """Drop the faces that others make needless, then the terms that could well be zero."""
    while True:
        faces = border.faces(x)
        excludes, kept = faces[:, ~inside] < 0, np.ones(len(faces), bool)
        for j in np.argsort(excludes.sum(1)):
            kept[j] = False
            kept[j] = not kept.any() or (excludes[j] & ~excludes[kept].any(0)).sum() >= 2
        terms = (border.mean**2 > 2 * (border.root**2).sum(1)) | ~border.basis.k.any(1)
        scale = border.scale * terms if kept.all() else border.scale[kept]
        if np.array_equal(scale, border.scale):
            return border
        used = np.flatnonzero(scale.any(0))
        simpler = propagate(border.basis.only(used), scale[:, used], x, inside, faces[kept].argmin(0))
        if kept.all() and simpler.evidence < border.evidence:
            return border
        border = simpler


def raise_degree(x: Array, inside: Mask, face: Indices, max_degree: int) -> Border:
    """The border with the most evidence, trying degrees until two in a row bring no more."""
    borders: list[Border] = []
    inputs = np.eye(x.shape[1], dtype=np.intp)
    for degree in range(1, max_degree + 1):
        k = multi_indices(degree, len(inputs)) @ inputs
        scale = np.tile(0.6 ** k.sum(1), (face.max() + 1, 1))
        borders.append(prune(propagate(Basis.around(x, k), scale, x, inside, face), x, inside))
        best = borders[i := int(np.argmax([border.evidence for border in borders]))]
        misses, face = len(borders) - 1 - i, best.faces(x).argmin(0)
        if n_terms(degree + 1, len(inputs)) > MAX_FACE_TERMS:  # go on with the inputs that matter
            inputs = inputs[inputs @ best.basis.k.any(0) > 0]
        perfect = np.array_equal(best(x), inside) and (degree == 1 or misses)
        if perfect or misses == 2 or not 1 < n_terms(degree + 1, len(inputs)) <= MAX_FACE_TERMS:
            break
    return best


def fit_border(x: Array, labels: Mask) -> Border:
    """One smooth face or, if a plane will not do, a region with corners around either label."""
    borders = [raise_degree(x, labels, np.zeros(len(x), np.intp), 10)]
    plane = borders[0].basis.k.sum(1).max() <= 1 and np.array_equal(borders[0](x), labels)
    if not plane and borders[0].evidence < -12:  # two faces cost more evidence than that
        basis = Basis.around(x, multi_indices(1, x.shape[1]))
        upright = np.tile(np.c_[np.ones(x.shape[1]), 0.6 * np.eye(x.shape[1])], (2, 1))  # one input for each face
        for side in True, False:  # start from the label's bounding box, and keep its faces upright or free them
            inside = labels == side
            face = np.c_[x - x[inside].max(0), x[inside].min(0) - x].argmax(1)
            box = prune(propagate(basis, upright, x, inside, face), x, inside)
            borders += [border._replace(side=side) for border in (box, raise_degree(x, inside, face, 2))]
    return max(borders, key=lambda border: border.evidence)


class Crease(NamedTuple):
    """A border where f is continuous but kinks. Close to the fitted border, it is where the two models meet."""

    border: Border
    width: float  # of that band, in the values of the faces
    models: tuple[Expansion, Expansion]
    direction: Array  # (outputs,): in which the first model exceeds the second on its own side

    def sharpen(self, x: Array, verdict: NDArray[Any]) -> NDArray[Any]:
        band = np.flatnonzero(np.abs(self.border.faces(x).min(0)) <= self.width)
        verdict[band] = (self.models[0](x[band]) - self.models[1](x[band])) @ self.direction > 0
        return verdict

    def __call__(self, x: Array) -> Mask:
        return self.sharpen(x, self.border(x))

    def probability(self, x: Array) -> Array:
        return self.sharpen(x, self.border.probability(x))


def as_crease(border: Border, x: Array, labels: Mask, models: tuple[Expansion, Expansion]) -> Crease | None:
    """The crease, if the models' difference sorts the tenth of the points that lie nearest to the border."""
    distance = np.abs(border.faces(x).min(0))
    band = np.argsort(distance)[: max(len(x) // 10, 12)]
    if labels[band].all() or not labels[band].any():
        return None
    gaps = np.where(labels[band], 1, -1)[:, None] * (models[0](x[band]) - models[1](x[band]))
    return Crease(border, distance[band[-1]], models, gaps.mean(0)) if (gaps @ gaps.mean(0) > 0).all() else None


class Gate(NamedTuple):
    """A classifier made of a border for each pair of elements (a, b), a > b, true on the side of a."""

    n_elements: int
    borders: dict[tuple[int, int], Border | Crease]

    def predict(self, x: Array) -> Indices:
        """The element that wins all its duels or, where none does, the likeliest."""
        lost = np.zeros((self.n_elements, len(x)), bool)
        for (a, b), border in self.borders.items():
            wins = border(x)
            lost[a] |= ~wins
            lost[b] |= wins
        winner = lost.argmin(0)
        if len(rows := np.flatnonzero(lost.all(0))):
            winner[rows] = self.predict_proba(x[rows]).argmax(1)
        return winner

    def predict_proba(self, x: Array) -> Array:
        return tournament({pair: border.probability(x) for pair, border in self.borders.items()}, self.n_elements)


def tournament(duels: dict[tuple[int, int], Array], n_elements: int) -> Array:
    """From the chance that a beats b, the chance that each element wins all its duels, given that one does."""
    odds = np.ones((len(duels[1, 0]), n_elements))
    for (a, b), p in duels.items():
        odds[:, a] *= p + 1e-12
        odds[:, b] *= 1 - p + 1e-12
    return odds / odds.sum(1, keepdims=True)


def sheets(partition: Partition) -> Indices:
    """Number the elements so that those which join smoothly share a number."""
    return sparse.csgraph.connected_components(partition.smoothness() > 0)[1]


def fit_gate(partition: Partition) -> tuple[Gate, float]:
    """The gate, and the leave-one-out error of the gate and the local models together.

    A border learns only from points where the choice matters, and a jump is learnt once, between whole sheets.
    """
    x, sheet, E = partition.data.x, sheets(partition), len(partition)
    bearable = partition.error + 20 * partition.typical_error() + partition.data.tol
    suits = partition.own | ((partition.votes > 0) & (partition.errors < bearable[:, None]))

    @functools.cache
    def duel(A: tuple[int, ...], B: tuple[int, ...]) -> tuple[Border, Array]:
        """The border between two groups of elements, and the chance that each left-out point is on A's side."""
        if A < B:
            border, p = duel(B, A)
            return border._replace(side=not border.side), 1 - p
        for table in suits, partition.own:  # the second serves where one group suits all the other's points
            for_A, for_B = table[:, A].any(1), table[:, B].any(1)
            if (for_A & ~for_B).any() and (for_B & ~for_A).any():
                break
        rows = for_A != for_B
        border = fit_border(x[rows], for_A[rows])
        p = _by_chunks(border.probability, x)
        p[rows] = np.where(for_A[rows], border.left_out, 1 - border.left_out)
        return border, p

    borders: dict[tuple[int, int], Border | Crease] = {}
    left_out = {}
    for b, a in itertools.combinations(range(E), 2):
        groups = [(e,) if sheet[a] == sheet[b] else tuple(np.flatnonzero(sheet == sheet[e])) for e in (a, b)]
        border, p = duel(*groups)
        rows, models = suits[:, a] != suits[:, b], (partition.elements[a].model, partition.elements[b].model)
        crease = as_crease(border, x[rows], suits[rows, a], models)
        borders[a, b], left_out[a, b] = (crease, crease.sharpen(x, p.copy())) if crease else (border, p)
    weights = tournament(left_out, E) ** 3  # a soft form of taking the likeliest element
    errors = np.minimum(partition.errors, (np.ptp(partition.data.f, axis=0) ** 2).sum())
    return Gate(E, borders), np.average(errors, axis=1, weights=weights).mean()


# The two methods, each from end to end


class Settings(NamedTuple):
    n_elements: Range
    degree: Range
    n_neighbors: Range
    n_connect: int | None
    tol: float
    classifier: Any
    seed: int


class Fit(NamedTuple):
    """The piecewise model of eq. 19, from either method."""

    labels: Indices
    strays: Mask
    models: Sequence[Any]
    classifier: Any  # None for one element
    loo_error: float
    margin: float | None = None  # how close a robust prediction must be to count as right

    def element(self, x: Array) -> Indices:
        return self.classifier.predict(x) if isinstance(self.classifier, Gate) else self.proba(x).argmax(1)

    def proba(self, x: Array) -> Array:
        return self.classifier.predict_proba(x) if self.classifier is not None and len(x) else np.ones((len(x), 1))

    def __call__(self, x: Array) -> Array:
        element, f = self.element(x), np.empty((len(x), self.models[0].coefficients.shape[1]))
        for e, model in enumerate(self.models):
            if len(rows := np.flatnonzero(element == e)):
                f[rows] = model(x[rows])
        return f

    def outlook(self, x: Array) -> Array:
        """The confidence and the expected squared error, (n, 2): each element's view, weighted by its probability."""
        proba = self.proba(x)
        if self.margin is None:
            return np.c_[proba.max(1), 1 - proba.max(1)]
        f, outlook = self(x), np.zeros((len(x), 2))
        for model, p in zip(self.models, proba.T, strict=False):
            rows = np.flatnonzero(p > 1e-4)
            mean, variance = model.posterior(x[rows])
            gap, std = np.linalg.norm(mean - f[rows], axis=1), np.sqrt(variance + model.noise)
            close = special.ndtr((self.margin - gap) / std) - special.ndtr((-self.margin - gap) / std)
            outlook[rows] += p[rows, None] * np.c_[close, np.minimum(gap**2 + variance, 4)]  # 4: a jump of 2 std
        return outlook


def fit_paper(x: Array, f: Array, settings: Settings) -> Fit:
    """Section 3.7."""
    D = np.c_[f, gradients(x, f, settings.n_neighbors)]
    merges = ward(D, nearest_neighbors(x, settings.n_connect) if settings.n_connect else None)
    labels, models = select_partition(x, f, merges, settings.n_elements, settings.degree, settings.tol)
    wanted = len(models) > 1 and settings.classifier is None
    classifier = select_mlp(x, labels, settings.seed) if wanted else None
    return Fit(labels, np.zeros(len(x), bool), models, classifier, max(model.press for model in models))


def fit_robust(x: Array, f: Array, settings: Settings) -> Fit:
    """One polynomial, unless a partition predicts better, with its gate's mistakes counted."""
    (N, d), n_elements, n_neighbors = x.shape, settings.n_elements, settings.n_neighbors
    rows = np.sort(np.random.default_rng(settings.seed).permutation(N)[:2000])  # the search needs no more
    near = neighborhoods(x, rows, settings.n_connect or 2 * d + 4)
    data = Observations(x, f, near, settings.degree[1], settings.tol, max_terms=500)

    def result(partition: Partition, gate: Gate | None, error: float) -> Fit:
        models, rows = zip(*((element.model, element.rows) for element in partition.elements), strict=True)
        margin = np.clip(3 * math.sqrt(partition.typical_error()), 0.05, 0.5)
        return Fit(partition.labels, ~np.any(rows, axis=0), models, gate, error, margin)

    found = single = Partition.whole(data)
    if n_elements[0] > 1 or (n_elements[1] > 1 and single.error.mean() > settings.tol):
        found = search_rows(data, rows, n_elements, n_neighbors)
        if len(rows) < N:  # a small element that the sample missed shows in the worst misfits
            found = search_rows(data, np.union1d(rows, np.argsort(found.errors.min(1))[-500:]), n_elements, n_neighbors)
    if len(found) > 1:
        found = overlap(found)
        gate, error = fit_gate(found)
        price = 1.1 if found.smoothness().min() < 0 else 3  # cutting up a smooth function flatters its error most
        misrouting = 0.8 * (error - found.error.mean())  # discounted: a point left out leaves a gap in the border
        if n_elements[0] > 1 or price * found.risk() + misrouting < single.risk():
            return result(found, gate, error)
    return result(single, None, single.error.mean())


# The model


class Moments(NamedTuple):
    mean: Any
    variance: Any


class SobolIndices(NamedTuple):
    first: Array  # (d,), or (d, m) for m outputs
    total: Array


class MEACD:
    """A piecewise polynomial surrogate, fitted to any table of runs.

    Parameters
    ----------
    inputs : list or dict of frozen distributions or (low, high) pairs, at most 40. None: uniform on the data's box.
    method : "robust", or "paper" for the five steps as published.
    n_elements : the least and the most elements.
    degree : the least and the most total degree. "robust" takes the most for each input, and finds its own least.
    n_neighbors : the least and the most neighbours for a gradient. None: (3d, 5d), or 3d for "robust".
    n_connect : the neighbours in the connectivity graph. None: no graph, or 2d + 4 for "robust".
    tol : the early stop. For "paper" a PRESS (None: 1e-5); for "robust" a share of the variance (None: 1e-8).
    classifier : anything with fit and predict_proba, in place of the method's own. A copy is fitted.
    seed : for everything random.

    Attributes
    ----------
    n_elements_, degrees_ : the number of elements, and the degree of each.
    labels_, strays_ : the element of each training row, and the rows that no element's fit could use.
    loo_error_ : the mean squared leave-one-out error in the units of y², with the mistakes of the method's own
        classifier. For "paper" it is eq. 30: the worst element's PRESS, with none.
    """

    def __init__(
        self,
        inputs: Inputs | None = None,
        method: str = "robust",
        n_elements: Range = (1, 10),
        degree: Range = (0, 10),
        n_neighbors: Range | None = None,
        n_connect: int | None = None,
        tol: float | None = None,
        classifier: Any = None,
        seed: int = 0,
    ) -> None:
        self.inputs, self.method, self.n_elements, self.degree = inputs, method, n_elements, degree
        self.n_neighbors, self.n_connect, self.tol = n_neighbors, n_connect, tol
        self.classifier, self.seed = classifier, seed

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Fit to the points X (n, d) and their outputs y, (n,) or (n, m). Runs at the same point are averaged."""
        names, laws = (None, None) if self.inputs is None else _read_inputs(self.inputs)
        names = names or list(getattr(X, "columns", [])) or None
        X, y = _read_runs(X, y, laws, names)
        X, Y, inverse = merge_repeats(X, y.reshape(len(y), -1))
        paper, fits = self.method == "paper", []
        settings = self._settings(len(X) if _varies(X).any() else 1, max(int(_varies(X).sum()), 1))
        for units in choices_of_units(X, Y, laws, paper):
            x, f = units.to_x(X), (Y - units.offset) / units.scale
            fits.append(((fit_paper if paper else fit_robust)(x, f, settings), units))
            if fits[-1][0].loo_error <= settings.tol:
                break
        fit, units = min(fits, key=lambda pair: pair[0].loo_error)
        if self.classifier is not None and len(fit.models) > 1:
            fit = fit._replace(classifier=copy.deepcopy(self.classifier))
            fit.classifier.fit(units.to_x(X), fit.labels)
        self._fit, self._units, self._names, self._X, self._shape = fit, units, names, X, y.shape[1:]
        self.n_elements_, self.degrees_ = len(fit.models), [model.degree for model in fit.models]
        self.labels_, self.strays_ = fit.labels[inverse], np.flatnonzero(fit.strays[inverse])
        self.loo_error_ = float(fit.loo_error * (1 if paper else Y.var(0).mean()))
        logger.info("%r; rows that fit no element: %s", self, self.strays_)
        return self

    def predict(self, X: ArrayLike, theta: float = 0.0) -> Array:
        """Eq. 19 at the points X, shape (n,) or (n, m); NaN where the confidence is below theta."""
        if not isinstance(theta, numbers.Real) or not 0 <= float(theta) <= 1:
            raise ValueError(f"theta must be a number from 0 to 1, not {theta!r}")
        x, _ = self._read(X)
        y = _by_chunks(self._fit, x) * self._units.scale + self._units.offset
        if theta:
            y[self.confidence(X) < float(theta)] = np.nan
        return y.reshape(len(x), *self._shape)

    def element(self, X: ArrayLike) -> Indices:
        """The element that each point lies in."""
        x, _ = self._read(X)
        return _by_chunks(self._fit.element, x)

    def confidence(self, X: ArrayLike) -> Array:
        """The probability that each prediction is right.

        For "paper", that its element is. For "robust", that it is within three times the local models' usual error,
        kept between 0.05 and 0.5 standard deviations of y; so it also falls outside the data.
        """
        x, X = self._read(X)
        return np.minimum(_by_chunks(self._fit.outlook, x)[:, 0], 1) * self._units.reaches(X)

    def moments(self) -> Moments:
        """The surrogate's mean and variance under independent `inputs`, from 131,072 Sobol points."""
        (nodes,) = self._nodes(17, 1)
        means, variances = np.swapaxes([(f.mean(0), f.var(0)) for f in (self._fit(x) for x in nodes)], 0, 1)
        mean, variance = means.mean(0) * self._units.scale, (variances.mean(0) + means.var(0)) * self._units.scale**2
        return Moments((mean + self._units.offset).reshape(self._shape)[()], variance.reshape(self._shape)[()])

    def sobol_indices(self) -> SobolIndices:
        """First-order and total indices, by Saltelli's and Jansen's estimators on 65,536 Sobol points."""
        nodes = self._nodes(16, 2)
        first, total = indices = np.zeros((2, self._X.shape[1], len(self._units.scale)))
        variance = np.zeros(len(self._units.scale))
        for A, B in zip(*nodes, strict=True):
            a, b = self._fit(A), self._fit(B)
            variance += (a.var(0) + b.var(0)) / 2
            for m, column in zip(np.flatnonzero(self._units.varies), np.eye(A.shape[1], dtype=bool), strict=True):
                change = self._fit(np.where(column, B, A)) - a
                first[m] += np.mean((b - b.mean(0)) * change, axis=0)
                total[m] += np.mean(change**2, axis=0) / 2
        indices /= np.where(variance > 1e-24 * (a**2).max(0) + 1e-300, variance, np.inf)
        return SobolIndices(*indices.reshape(2, -1, *self._shape))

    def suggest(self, n: int) -> Array:
        """The n points to run next, shape (n, d): where the expected error is large, and far from other runs.

        Every fifth run just fills the largest gap, in case the model is wrong about where it is wrong.
        """
        n = _read_count(n, "n", most=10_000)
        pool = self._spread(16, 1)[0]
        expected = _by_chunks(self._fit.outlook, self._units.to_x(pool).clip(-FAR, FAR))[:, 1] + 1e-30
        shortlist = np.union1d(np.argsort(expected)[-2048 - n :], np.arange(2048 + n))
        pool, expected = pool[shortlist], expected[shortlist]
        u = self._units.to_cube(pool)
        gap, chosen = spatial.KDTree(self._units.to_cube(self._X)).query(u)[0], []
        for run in range(len(self._X), len(self._X) + n):
            chosen.append(np.argmax(gap if run % 5 == 0 else expected * gap))
            gap = np.minimum(gap, np.linalg.norm(u - u[chosen[-1]], axis=1))
        return pool[chosen]

    def __repr__(self) -> str:
        if not hasattr(self, "labels_"):
            return f"MEACD(method={self.method!r}, not fitted)"
        return (
            f"MEACD(method={self.method!r}, {len(self.labels_)} runs, {self.n_elements_} elements, "
            f"degrees {self.degrees_}, leave-one-out error {self.loo_error_:.3g})"
        )

    # What scikit-learn asks of a regressor

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("inputs", "method", *Settings._fields)}

    def set_params(self, **params: Any) -> Self:
        if unknown := params.keys() - self.get_params().keys():
            raise ValueError(f"MEACD has no settings {sorted(unknown)}: it has {list(self.get_params())}")
        vars(self).update(params)
        return self

    def score(self, X: ArrayLike, y: ArrayLike) -> float:
        """R², averaged over the outputs."""
        predicted, y = self.predict(X), _read_numbers(y, "y")
        if len(y) != len(predicted) or not 0 < y.size == predicted.size:
            raise ValueError(f"y has shape {y.shape}, but the predictions have {predicted.shape}")
        error, varies = np.mean((predicted.reshape(y.shape) - y) ** 2, axis=0), np.ptp(y, axis=0) > 0
        return float(np.mean(np.where(varies, 1 - error / np.where(varies, y.var(0), 1), error <= 1e-24 * y[0] ** 2)))

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import RegressorTags, Tags, TargetTags

        return Tags("regressor", TargetTags(required=True, multi_output=True), regressor_tags=RegressorTags())

    # Insides

    def _settings(self, N: int, d: int) -> Settings:
        if self.method not in ("robust", "paper"):
            raise ValueError(f'method must be "robust" or "paper", not {self.method!r}')
        paper = self.method == "paper"
        tol = (1e-5 if paper else 1e-8) if self.tol is None else self.tol
        if not isinstance(tol, numbers.Real) or not 0 <= float(tol) < np.inf:
            raise ValueError(f"tol must be a number from 0 up, not {tol!r}")
        if self.classifier is not None and not hasattr(self.classifier, "predict_proba"):
            raise ValueError(f"classifier must have fit and predict_proba, but it is {self.classifier!r}")
        n_neighbors = (3 * d, 5 * d if paper else 3 * d) if self.n_neighbors is None else self.n_neighbors
        settings = Settings(
            _read_range(self.n_elements, "n_elements", least=1),
            _read_range(self.degree, "degree", least=0),
            _read_range(n_neighbors, "n_neighbors", least=1),
            None if self.n_connect is None else _read_count(self.n_connect, "n_connect", least=1),
            float(tol) if paper else max(float(tol), 1e-20),
            self.classifier,
            _read_count(self.seed, "seed"),
        )
        neighbors = max(settings.n_neighbors[1], settings.n_connect or 0) if paper else 2
        if (needed := max(neighbors + 1, settings.n_elements[0])) > N:
            raise ValueError(f"X has {N} distinct rows, but these settings need at least {needed} points")
        if paper:
            _check_size(N, usable_degrees(N, d, settings.degree)[-1], d)  # before the minutes that Step 3 can take
        return settings

    def _check_fitted(self) -> None:
        if not hasattr(self, "labels_"):
            raise ValueError("the model is not fitted: call fit first")

    def _read(self, X: ArrayLike) -> tuple[Array, Array]:
        """The user's points as x and as X."""
        self._check_fitted()
        x = self._units.to_x(X := _read_points(X, self._X.shape[1], self._names))
        if np.abs(x).max(initial=0) > FAR:
            rows = np.flatnonzero(np.abs(x).max(1) > FAR)[:10].tolist()
            raise ValueError(f"X is over {FAR} times the data's range away in rows {rows}: are the units the same?")
        return x, X

    def _spread(self, log2_n: int, copies: int) -> list[Array]:
        """Independent sets of points that follow the inputs, new for each number of runs. Two need 80 dimensions."""
        self._check_fitted()
        engine = stats.qmc.Sobol(copies * self._X.shape[1], seed=np.random.default_rng([self.seed, len(self._X)]))
        return [self._units.from_cube(u) for u in np.hsplit(engine.random_base2(log2_n) + 2**-31, copies)]

    def _nodes(self, log2_n: int, copies: int) -> list[list[Array]]:
        """Such sets as x, for integration, in blocks of 8,192."""
        sets = self._spread(log2_n, copies)
        if self._units.laws and not self._units.varies.all():
            fixed = np.flatnonzero(~self._units.varies).tolist()
            raise ValueError(f"columns {fixed} of X never varied, so their effect is unknown: add runs from suggest")
        return [np.split(self._units.to_x(X).clip(-FAR, FAR), len(X) // 8192) for X in sets]


def merge_repeats(X: Array, Y: Array) -> tuple[Array, Array, Indices]:
    """The distinct points in sorted order, their mean outputs, and where each row went. Twins would fool PRESS."""
    X, first, inverse, count = np.unique(X, axis=0, return_index=True, return_inverse=True, return_counts=True)
    inverse, excess = inverse.ravel(), np.zeros((len(X), Y.shape[1]))
    np.add.at(excess, inverse, Y - Y[first[inverse]])
    return X, Y[first] + excess / count[:, None], inverse


class Units(NamedTuple):
    """The maps from the user's X and y to a method's x and f. Constant columns of X are left out."""

    laws: list[Any] | None
    warp: Callable[[Array, Any], Array] | None  # applied to X before it is scaled
    box: Array  # (2, d): the least and the greatest X
    warped_box: Array
    offset: Array
    scale: Array

    @property
    def varies(self) -> Mask:
        return _varies(self.box)

    def to_x(self, X: Array) -> Array:
        low, high = self.warped_box[:, self.varies]
        return ((self.warp(X, self.laws) if self.warp else X)[:, self.varies] - low) / (high - low)

    def to_cube(self, X: Array) -> Array:
        return to_unit_cube(X, self.laws) if self.laws else self.to_x(X)

    def from_cube(self, u: Array) -> Array:
        return from_unit_cube(u, self.laws) if self.laws else self.box[0] + u * np.ptp(self.box, axis=0)

    def reaches(self, X: Array) -> Any:
        """False where x cannot tell X from other points: off a constant column, or beyond a warped support."""
        low, high = np.where(self.varies, [[-np.inf], [np.inf]], self.box)
        if self.warp and self.laws:
            least, most = np.transpose([law.support() for law in self.laws])
            low, high = np.maximum(low, least), np.minimum(high, most)
        return np.isclose(X, np.clip(X, low, high), rtol=1e-7, atol=0).all(1)


def straighten(X: Array, laws: list[Any]) -> Array:
    """Make bounded inputs uniform and unbounded ones normal. For log-uniform and log-normal ones, a logarithm."""
    u, bounded = to_unit_cube(X, laws), [np.isfinite(law.support()).all() for law in laws]
    return np.where(bounded, u, special.ndtri(u.clip(1e-15, 1 - 1e-15)))


def choices_of_units(X: Array, Y: Array, laws: list[Any] | None, paper: bool) -> Iterator[Units]:
    """The paper's eq. 3. Or linear maps, under which a polynomial stays one, and a second choice for skewed inputs."""
    box = np.array([X.min(0), X.max(0)])
    linear = Units(laws, None, box, box, np.zeros(Y.shape[1]), np.ones(Y.shape[1]))
    if paper:
        yield linear._replace(warp=to_unit_cube, warped_box=np.indices(box.shape)[0]) if laws else linear
        return
    x, varies, offset = linear.to_x(X), _varies(Y), Y[0] + (Y - Y[0]).mean(0)
    spread = np.where(varies, np.ptp(Y, axis=0), np.abs(Y[0]) + 1)
    scale = spread * np.where(varies, ((Y - offset) / spread).std(0), 1)
    if varies.sum() > 1:  # an output that neighbours cannot predict is noise, and must not drown the others
        f = (Y - offset) / scale
        near = neighborhoods(x, np.arange(0, len(x), len(x) // 2000 + 1), 1)[:, 0]
        signal = (f * f[near]).mean(0) > 3 / math.sqrt(len(x))
        varies = signal if signal.any() else varies
        scale = scale * np.where(varies, 1, 1e4) * math.sqrt(varies.sum())
    yield (linear := linear._replace(offset=offset, scale=scale))
    if laws and _varies(warped_box := straighten(box, laws))[linear.varies].all():
        warped = linear._replace(warp=straighten, warped_box=warped_box)
        if np.abs(warped.to_x(X) - x).max() > 0.1:
            yield warped


# Reading the user's arguments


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


def _read_points(X: Any, d: int | None = None, names: list[str] | None = None) -> Array:
    """X as an (n, d) array, with a DataFrame's columns taken by name."""
    if names and hasattr(X, "columns"):
        if missing := [name for name in names if name not in X.columns]:
            raise ValueError(f"X lacks the columns {missing}: it has {list(X.columns)}")
        X = X[names]
    X = _read_numbers(X, "X")
    d = d or (X.shape[1] if X.ndim > 1 else 0) or 1
    if X.ndim == 1 and d == 1:
        return X[:, None]
    if X.ndim != 2 or X.shape[1] != d:
        hint = "is it transposed?" if X.ndim == 2 and len(X) == d else "give one row per point"
        raise ValueError(f"X has shape {X.shape}, not (n, {d}): {hint}")
    return X


def _read_count(n: Any, label: str, least: int = 0, most: float = np.inf) -> int:
    if not isinstance(n, int | np.integer) or not least <= n <= most:
        limits = f"from {least} to {most}" if most < np.inf else f"of {least} or more"
        raise ValueError(f"{label} must be an integer {limits}, not {n!r}")
    return int(n)


def _varies(table: Array) -> Mask:
    """The columns that differ by more than rounding."""
    return np.ptp(table, axis=0) > 4 * np.spacing(np.abs(table).max(0))


def _by_chunks(function: Callable[[Array], NDArray[Any]], x: Array) -> NDArray[Any]:
    return np.concatenate([function(x[rows]) for rows in _chunks(len(x))])


def _chunks(n: int, size: int = 16384) -> list[slice]:
    return [slice(start, start + size) for start in range(0, max(n, 1), size)]


def _read_runs(X: Any, y: ArrayLike, laws: list[Any] | None, names: list[str] | None) -> tuple[Array, Array]:
    X, y = _read_points(X, len(laws) if laws else None, names), _read_numbers(y, "y")
    if y.size == 0:
        raise ValueError("y is empty: give at least 3 runs")
    if y.ndim > 2 or len(y) != len(X):
        hint = "is one transposed?" if len(y) in X.shape[1:] or len(X) in y.shape[1:] else "give a row of each per run"
        raise ValueError(f"X has shape {X.shape} and y {y.shape}, not (n, d) and (n,) or (n, m): {hint}")
    if max(np.abs(X).max(), np.abs(y).max()) > 1e100:
        raise ValueError("X or y exceeds 1e100: remove the runs that failed, or change the units")
    if X.shape[1] > 40:
        raise ValueError(f"X has {X.shape[1]} columns, but at most 40 inputs are supported")
    for m, law in enumerate(laws or []):
        (low, high), rounding = law.support(), min(1e-7 * np.abs(X[:, m]).max(), 1e-3 * np.ptp(X[:, m]))
        if len(rows := np.flatnonzero((X[:, m] < low - rounding) | (X[:, m] > high + rounding))):
            raise ValueError(
                f"X is outside the support [{low:g}, {high:g}] of input {names[m] if names else m!r} "
                f"in {len(rows)} rows, {rows[:10].tolist()}: widen the input or remove them"
            )
    return X, y


def _read_range(pair: Any, label: str, least: int) -> Range:
    if np.shape(pair) != (2,) or _read_count(pair[0], label, least) > _read_count(pair[1], label, least):
        raise ValueError(f"{label} is {pair!r}, reversed or not a pair: give (least, most), such as (2, 2)")
    return int(pair[0]), int(pair[1])


def _check_size(N: int, degree: int, d: int) -> None:
    if N * (M := n_terms(degree, d)) > MAX_ENTRIES:
        raise ValueError(f"degree {degree} in {d} inputs makes a {N} x {M} design matrix, too large: lower the degree")
