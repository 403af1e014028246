"""ME-ACD, as published."""

import heapq
import importlib
import itertools
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import spatial, stats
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


def __getattr__(name: str) -> Any:
    homes = {"MEACD": "uq_surrogates.piecewise.model"}
    if name not in homes:
        raise AttributeError(name)
    return getattr(importlib.import_module(homes[name]), name)
