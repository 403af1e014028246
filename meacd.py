"""ME-ACD: a piecewise polynomial surrogate for outputs that jump, kink or have steep fronts.

N. Vauchel, É. Garnier and T. Gomez, "A multi-element non-intrusive Polynomial Chaos method using agglomerative
clustering based on the derivatives to study irregular and discontinuous Quantities of Interest", Journal of
Computational Physics 473 (2023) 111763. Sections, equations and symbols below are the paper's: p is a point in
physical units, x the same point in the unit cube, and B or f the output, in N runs of d inputs. Section 3.1 places
a run in three spaces: X = (x), F = (x, f) and D = (f, ∇f). Several outputs at once are our only addition.

The method clusters the runs by their values and slopes, fits a polynomial to each cluster (an element), and trains a
classifier to say which element a new point lies in. `fit_meacd`, at the end, does it all. For eq. 35 at t = 1000:

>>> import numpy as np
>>> from scipy import stats
>>> from meacd import fit_meacd, sobol_design
>>> laws = [stats.uniform(-0.5, 1.5), stats.uniform(1, 1)]  # on [-0.5, 1] and [1, 2]
>>> p = sobol_design(256, laws)  # or any table of runs, shape (N, d)
>>> B = p[:, 1] * np.tanh(1000 * p[:, 0] * p[:, 1])
>>> model = fit_meacd(p, B, laws, n_connect=10)
>>> model.predict([[-0.3, 1.5], [0.6, 1.2]], theta=0.85).round(2).tolist()  # NaN if under 85% sure of the element
[-1.5, 1.2]
"""

import copy
import heapq
import importlib.util
import itertools
import logging
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.cluster import hierarchy
from scipy.spatial.distance import cdist

Array = NDArray[np.floating]
Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]
Range = tuple[int, int]
Laws = Sequence[Any]  # one frozen scipy.stats distribution per input, or None for an input that needs no mapping

logger = logging.getLogger(__name__)

MAX_ENTRIES = 2**28  # of the design matrix, or of Ward's table of distances: 2 GB


def finite_matrix(values: ArrayLike, name: str) -> Array:
    """The values as a matrix of floats, or an error that says what is wrong with them."""
    matrix = np.asarray(values, dtype=float)
    if matrix.ndim != 2:
        raise ValueError(f"{name} has shape {matrix.shape}: give a matrix with one row per point")
    bad = np.flatnonzero(~np.isfinite(matrix).all(axis=1))
    if len(bad):
        raise ValueError(f"{name} has NaN or inf in rows {bad[:10].tolist()}: mend or remove them")
    return matrix


def check_range(name: str, pair: Range, lowest: int, N: int) -> None:
    if not lowest <= pair[0] <= min(pair[1], N):
        raise ValueError(f"{name} is {pair}: give (least, most) in that order, with the least from {lowest} to {N}")


# Step 1: sampling (section 3.2)

# The table "new-joe-kuo-6.21201" for dimensions 2 to 40, (c) 2008 Frances Y. Kuo and Stephen Joe: see NOTICE.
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
BITS = 32  # binary digits of a coordinate
EPSILON = 1e-3  # the paper's shift off the cube's faces, where a normal input would be infinite


def direction_numbers(d: int) -> NDArray[np.int64]:
    """Sobol's direction numbers v_k = m_k / 2^k in d dimensions, as BITS-bit integers, shape (d, BITS).

    With the polynomial's coefficients a_1 ... a_s:  m_k = m_{k-s} xor 2 a_1 m_{k-1} xor ... xor 2^s a_s m_{k-s}.
    """
    if not 1 <= d <= len(JOE_KUO) + 1:
        raise ValueError(f"d is {d}, but the direction numbers cover 1 to {len(JOE_KUO) + 1} dimensions")
    table = [[1] * BITS]  # the first dimension is van der Corput's sequence
    for entry in JOE_KUO[: d - 1]:
        polynomial, *m = map(int, entry.split(","))
        s = len(m)
        for k in range(s, BITS):
            m.append(m[k - s])
            for j in range(1, s + 1):
                a_j = (polynomial >> (s - j)) & 1
                m[k] ^= 2**j * a_j * m[k - j]
        table.append(m)
    return np.array(table, dtype=np.int64) << np.arange(BITS - 1, -1, -1)


def sobol_digits(n: int, v: NDArray[np.int64]) -> NDArray[np.int64]:
    """The first n points that the direction numbers v (d, BITS) generate, as BITS-bit integers, shape (n, d)."""
    if not 0 <= n * len(v) <= MAX_ENTRIES:
        raise ValueError(f"n is {n}: ask for 0 to {MAX_ENTRIES // len(v)} points")
    points = np.zeros((1, len(v)), dtype=np.int64)
    for v_k in v.T:  # in Gray-code order, the next 2^k points are the first 2^k backwards, xor v_k
        missing = max(n - len(points), 0)
        points = np.vstack([points, points[::-1][:missing] ^ v_k])
        if len(points) >= n:
            break
    return points[:n]


def sobol(n: int, d: int) -> Array:
    """The first n Sobol points of [0, 1)^d, shape (n, d)."""
    return sobol_digits(n, direction_numbers(d)) / 2**BITS


def to_unit_cube(p: ArrayLike, laws: Laws) -> Array:
    """Eq. 3: x_m = C_m(p_m), with C_m the cumulative distribution of input m. Shape (n, d)."""
    p = finite_matrix(p, "p")
    if p.shape[1] != len(laws):
        raise ValueError(f"p has shape {p.shape}, but there are {len(laws)} inputs: give one column for each")
    x = p.copy()
    for m, law in enumerate(laws):
        if law is not None:
            low, high = law.support()
            if np.any((p[:, m] < low) | (p[:, m] > high)):
                raise ValueError(f"column {m} of p leaves its law's range, {low:g} to {high:g}: check the laws' order")
            x[:, m] = law.cdf(p[:, m])
    return x


def from_unit_cube(x: Array, laws: Laws) -> Array:
    """The inverse of eq. 3. Shape (n, d)."""
    return np.column_stack([law.ppf(x[:, m]) for m, law in enumerate(laws)])


def sobol_design(N: int, laws: Laws) -> Array:
    """Step 1: the N points p at which to run the simulator, shape (N, d)."""
    x = sobol(N, len(laws))
    x[x == 0] = EPSILON  # no Sobol coordinate is 1
    return from_unit_cube(x, laws)


# Step 2: the global design matrix (section 3.3), and least squares (section 2.3)

RANK_CUTOFF = 1e-13  # singular values under this share of the largest are rounding errors
LEAST_SLACK = 1e-10  # a diagonal term h of the hat matrix this close to 1 is 1, but for rounding


def n_terms(degree: int, d: int) -> int:
    """Eq. 5: the number M of monomials in d inputs up to a total degree."""
    return math.comb(degree + d, d)


def multi_indices(degree: int, d: int) -> Indices:
    """The exponents k of those monomials, by increasing degree, shape (M, d)."""
    # A monomial is a product of `degree` factors, each drawn from (1, x_1, ..., x_d).
    monomials = itertools.combinations_with_replacement(range(d + 1), degree)
    counts = [np.bincount(np.array(factors, dtype=int), minlength=d + 1) for factors in monomials]
    return np.array(counts)[:, 1:]


def products(D: Array, k: Indices) -> Array:
    """Eq. 25: A[i, j] = Π_m D[k[j, m], m, i], shape (N, M), from the table D (degree + 1, d, N) with D[0] = 1."""
    columns = np.ones((len(k), D.shape[2]))
    for j, m in np.argwhere(k).tolist():
        columns[j] *= D[k[j, m], m]
    return columns.T


def design_matrix(x: ArrayLike, degree: int) -> Array:
    """Algorithm 2: every monomial up to a total degree at the points x (N, d), shape (N, M)."""
    x = finite_matrix(x, "x")
    N, d = x.shape
    M = n_terms(degree, d)
    if N * M > MAX_ENTRIES:
        raise ValueError(f"degree {degree} in {d} inputs makes a {N} x {M} design matrix, too large: lower the degree")
    D = np.ones((degree + 1, d, N))
    for power in range(1, degree + 1):
        D[power] = D[power - 1] * x.T
    return products(D, multi_indices(degree, d))


def ols_press(A: ArrayLike, b: ArrayLike) -> tuple[Array, Any]:
    """Algorithm 1: the coefficients that minimise |A C - b|, and their leave-one-out error δ, called PRESS.

    A is (N, M), and b is (N,) or (N, outputs). Leading axes on both stack separate problems.
    δ is infinite if some point has h = 1, because the others cannot predict it. It is averaged over the outputs.
    """
    A = np.asarray_chkfinite(A, dtype=float)
    b = np.asarray_chkfinite(b, dtype=float)
    if A.ndim < 2 or b.shape[: A.ndim - 1] != A.shape[:-1] or b.ndim > A.ndim:
        raise ValueError(f"A has shape {A.shape} and b {b.shape}: give (N, M), and (N,) or (N, outputs)")
    B = b[..., None] if b.ndim < A.ndim else b
    U, sigma, Vt = np.linalg.svd(A, full_matrices=False)  # eq. 13
    kept = sigma > RANK_CUTOFF * sigma[..., :1]
    sigma_plus = np.divide(1, sigma, out=np.zeros_like(sigma), where=kept)
    U *= kept[..., None, :]  # U_r of eq. 15
    UtB = U.swapaxes(-1, -2) @ B
    C = Vt.swapaxes(-1, -2) @ (sigma_plus[..., None] * UtB)  # eqs. 10 and 14
    h = np.einsum("...ij,...ij->...i", U, U)  # eq. 16
    Y = U @ UtB  # the fitted values, A C
    left_out = (Y - B) / np.maximum(1 - h, LEAST_SLACK)[..., None]
    delta = np.mean(left_out**2, axis=(-2, -1))  # eq. 12
    delta = np.where(h.max(axis=-1) < 1 - LEAST_SLACK, delta, np.inf)
    return (C[..., 0] if b.ndim < A.ndim else C), delta[()]


# Step 3: derivatives (section 3.4). The search for neighbours is written out; the method resumes at `gradients`.

LEAF_SIZE = 128  # below this many points, comparing all pairs is quicker than halving again


class Box(NamedTuple):
    """A node of a KD-tree: its points' rows, the two corners that bound them, and its halves (none for a leaf)."""

    rows: Indices
    low: Array
    high: Array
    halves: list["Box"]


def kd_tree(points: Array, rows: Indices) -> Box:
    """Halve the rows along their widest axis, again and again. The paper's ball tree finds the same neighbours."""
    low = points[rows].min(axis=0)
    high = points[rows].max(axis=0)
    if len(rows) <= LEAF_SIZE:
        return Box(rows, low, high, [])
    order = np.argsort(points[rows, np.argmax(high - low)], kind="stable")
    return Box(rows, low, high, [kd_tree(points, half) for half in np.array_split(rows[order], 2)])


def nearest_neighbors(points: ArrayLike, k: int) -> Indices:
    """The rows of each point's k nearest others, nearest first, shape (N, k)."""
    points = finite_matrix(points, "points")
    N = len(points)
    if not 1 <= k < N:
        raise ValueError(f"{N} points can have 1 to {N - 1} neighbours each, not {k}: add runs or ask for fewer")
    neighbors = np.zeros((N, k), dtype=np.intp)  # the best so far
    distances = np.full((N, k), np.inf)

    def look_in(box: Box, rows: Indices) -> None:
        """Let the given rows take any nearer neighbours that the box holds."""
        gap = np.linalg.norm(points[rows] - points[rows].clip(box.low, box.high), axis=1)
        rows = rows[gap < distances[rows, -1]]  # for the others, the whole box is too far
        if len(rows) == 0:
            return
        for half in box.halves:
            look_in(half, rows)
        if not box.halves:
            new = cdist(points[rows], points[box.rows])
            new[rows[:, None] == box.rows] = np.inf  # a point is not its own neighbour
            candidates = np.hstack([neighbors[rows], np.broadcast_to(box.rows, new.shape)])
            lengths = np.hstack([distances[rows], new])
            nearest = np.argsort(lengths, axis=1)[:, :k]
            neighbors[rows] = np.take_along_axis(candidates, nearest, axis=1)
            distances[rows] = np.take_along_axis(lengths, nearest, axis=1)

    def look_within(box: Box) -> None:
        """Each point looks in its own half first, which leaves little of the other half within reach."""
        if not box.halves:
            look_in(box, box.rows)
        for own, other in itertools.permutations(box.halves, 2):
            look_within(own)
            look_in(other, own.rows)

    look_within(kd_tree(points, np.arange(N)))
    return neighbors


def gradients(x: Array, f: Array, neighbors: Indices, n_neighbors: Range) -> Array:
    """Algorithm 3: the derivatives of f, (N,) or (N, outputs), at the points x (N, d). Shape (N, d * outputs).

    `neighbors` is the paper's J, (N, k_max). Each point takes the k in `n_neighbors` that gives the least PRESS.
    """
    k_min, k_max = n_neighbors
    A = x[:, None] - x[neighbors]  # eq. 27, stacked for all the points
    F = f[:, None] - f[neighbors]
    fits = [ols_press(A[:, :k], F[:, :k]) for k in range(k_min, k_max + 1)]
    C, delta = zip(*fits, strict=True)
    best = np.argmin(delta, axis=0)  # k_opt - k_min
    D = np.array(C)[best, np.arange(len(x))]
    return D.reshape(len(x), -1)


# Step 4: the partition and the local models (section 3.5)


def ward(points: Array, neighbors: Indices | None = None) -> Array:
    """Ward's clustering: merge the two clusters that add least to the sum of squares, until one is left.

    Given each point's neighbours, only clusters that touch can merge. Returns a SciPy linkage matrix, (N - 1, 4):
    row i holds the two clusters that form cluster N + i, their distance, and the new size.
    """
    if neighbors is not None:
        return connected_ward(points, neighbors)
    if math.comb(len(points), 2) > MAX_ENTRIES:
        raise ValueError(f"{len(points)} points are too many to compare in pairs: give n_connect, such as 10")
    return hierarchy.linkage(points, "ward")


def connected_ward(points: Array, neighbors: Indices) -> Array:
    """Ward under a connectivity diagram, which SciPy lacks. Each cluster offers its cheapest merge to a heap."""
    centre = points.tolist()
    size = [1] * len(points)
    touching = {a: set(row) for a, row in enumerate(neighbors.tolist())}  # of the clusters not yet merged
    for a, row in enumerate(neighbors.tolist()):
        for b in row:
            touching[b].add(a)
    offers: list[tuple[float, int, int, int]] = []

    def distance(a: int, b: int) -> float:
        """The root of twice what merging adds to the sum of squares."""
        return math.dist(centre[a], centre[b]) * math.sqrt(2 * size[a] * size[b] / (size[a] + size[b]))

    def offer(a: int) -> None:
        # Among equal distances take the closest index, or a plateau's clusters would all pick one partner: slow.
        if touching[a]:
            cheapest = min((distance(a, b), abs(a - b), a, b) for b in touching[a])
            heapq.heappush(offers, cheapest)

    for a in touching:
        offer(a)
    merges = []
    while len(touching) > 1:
        if not offers:  # the diagram is in several pieces, which the paper does not foresee: let them all touch
            for a in touching:
                touching[a] = touching.keys() - {a}
                offer(a)
        height, _, a, b = heapq.heappop(offers)
        if a in touching and b in touching:
            new = len(size)
            size.append(size[a] + size[b])
            share = size[b] / size[new]
            centre.append([u + share * (v - u) for u, v in zip(centre[a], centre[b], strict=True)])
            touching[new] = (touching.pop(a) | touching.pop(b)) - {a, b}
            for other in touching[new]:
                touching[other] -= {a, b}
                touching[other].add(new)
            merges.append((a, b, height, size[new]))
            offer(new)
        elif a in touching:  # b has merged since a made its offer
            offer(a)
    return np.array(merges)


def partitions(merges: Array) -> Iterator[list[Range]]:
    """Figure 3: the partitions into 1, 2, 3 ... elements, by undoing the last merges.

    An element (start, stop) holds the rows `hierarchy.leaves_list(merges)[start:stop]`.
    """
    N = len(merges) + 1
    size = np.r_[np.ones(N), merges[:, 3]].astype(int)
    root = 2 * N - 2
    elements = {root: (0, N)}
    yield list(elements.values())
    for cluster in range(root, N - 1, -1):
        start, stop = elements.pop(cluster)
        a, b = merges[cluster - N, :2].astype(int)
        elements[a] = (start, start + size[a])
        elements[b] = (start + size[a], stop)
        yield list(elements.values())


class LocalModel(NamedTuple):
    """One element's polynomial (eq. 6), with coefficients (M,) or (M, outputs), and its PRESS."""

    degree: int
    coefficients: Array
    press: float

    def __call__(self, x: Array) -> Array:
        return design_matrix(x, self.degree) @ self.coefficients


def usable_degrees(N: int, d: int, degree: Range) -> list[int]:
    """n_min, and the degrees up to n_max that have fewer terms than points: the others have an infinite PRESS."""
    n_min, n_max = degree
    return [n for n in range(n_min, n_max + 1) if n == n_min or n_terms(n, d) < N]


def local_model(A: Array, b: Array, d: int, degree: Range) -> LocalModel:
    """Eq. 29: the degree with the least PRESS, from one element's rows of the design matrix and of the outputs."""
    models = []
    for n in usable_degrees(len(b), d, degree):
        coefficients, press = ols_press(A[:, : n_terms(n, d)], b)
        models.append(LocalModel(n, coefficients, float(press)))
    return min(models, key=lambda model: model.press)


def select_partition(
    A: Array, B: Array, merges: Array, d: int, n_elements: Range, degree: Range, tol: float
) -> tuple[Indices, list[LocalModel]]:
    """Algorithm 4: the labels (N,) and the local models of the partition whose worst element has the least PRESS."""
    order = hierarchy.leaves_list(merges)
    done: dict[Range, LocalModel] = {}
    delta_opt = np.inf
    for partition in itertools.islice(partitions(merges), n_elements[0] - 1, n_elements[1]):
        for start, stop in partition:
            if (start, stop) not in done:
                I = order[start:stop]
                done[start, stop] = local_model(A[I], B[I], d, degree)
        delta_p = max(done[element].press for element in partition)  # eq. 30
        logger.info("%d elements: the worst has PRESS %.3g", len(partition), delta_p)
        if delta_p <= delta_opt:
            delta_opt = delta_p
            best = partition
        if delta_p <= tol:  # the early stop
            break
    labels = np.empty(len(B), dtype=np.intp)
    for e, (start, stop) in enumerate(best):
        if stop - start < n_terms(degree[0], d):
            raise ValueError(f"an element has {stop - start} runs, too few for degree {degree[0]}: lower that degree")
        labels[order[start:stop]] = e
    return labels, [done[element] for element in best]


# Step 5: the classifier (section 3.6), with the paper's settings

HIDDEN_LAYERS = (50, 50)
LEARNING_RATES = tuple(k * 10.0**-m for m in range(1, 8) for k in (1, 2, 5))  # section 4
BETA_1 = 0.9
BETA_2 = 0.999
BATCH_SIZE = 200
N_EPOCHS = 200
# What the paper leaves open is as in scikit-learn, which its authors used.
ADAM_EPSILON = 1e-8
MIN_GAIN = 1e-4  # training has converged when the loss gains less than this ...
PATIENCE = 10  # ... in more than this many epochs in a row


class MLP:
    """A multi-layer perceptron: layers of ReLUs, then a softmax. The last row of each matrix W is its bias."""

    def __init__(self, d: int, n_classes: int, rng: np.random.Generator) -> None:
        self.weights = []
        for n_in, n_out in itertools.pairwise([d, *HIDDEN_LAYERS, n_classes]):
            bound = math.sqrt(6 / (n_in + n_out))  # Glorot's initialisation
            self.weights.append(rng.uniform(-bound, bound, (n_in + 1, n_out)))

    def forward(self, x: Array) -> tuple[list[Array], Array]:
        """What enters each layer, and the logarithms of the probabilities, (n, n_classes)."""
        entering = [x]
        for W in self.weights[:-1]:
            entering.append(np.maximum(entering[-1] @ W[:-1] + W[-1], 0))
        W = self.weights[-1]
        z = entering[-1] @ W[:-1] + W[-1]
        return entering, z - np.logaddexp.reduce(z, axis=1, keepdims=True)

    def backward(self, x: Array, one_hot: Array) -> tuple[float, list[Array]]:
        """Backpropagation: the mean cross-entropy, and its gradient with respect to each W."""
        entering, log_p = self.forward(x)
        loss = -float(np.vdot(one_hot, log_p)) / len(x)
        error = (np.exp(log_p) - one_hot) / len(x)  # the loss's derivative with respect to a layer's z
        gradient: list[Array] = []
        for W, a in zip(reversed(self.weights), reversed(entering), strict=True):
            gradient.insert(0, np.vstack([a.T @ error, error.sum(axis=0)]))
            error = (error @ W[:-1].T) * (a > 0)
        return loss, gradient

    def predict_proba(self, x: Array) -> Array:
        """The probability of each class at the points x (n, d), shape (n, n_classes)."""
        return np.exp(self.forward(x)[1])


def train_mlp(x: Array, labels: Indices, rate: float, seed: int) -> MLP:
    """Minimise the cross-entropy with Adam, which steps by m / √v: running means of the gradient and its square."""
    rng = np.random.default_rng(seed)
    one_hot = np.eye(labels.max() + 1)[labels]
    network = MLP(x.shape[1], one_hot.shape[1], rng)
    first_moments = [np.zeros_like(W) for W in network.weights]
    second_moments = [np.zeros_like(W) for W in network.weights]
    best_loss = np.inf
    stalled = 0
    t = 0
    for _ in range(N_EPOCHS):
        loss = 0.0
        for batch in np.split(rng.permutation(len(x)), range(BATCH_SIZE, len(x), BATCH_SIZE)):
            batch_loss, gradient = network.backward(x[batch], one_hot[batch])
            loss += batch_loss * len(batch) / len(x)
            t += 1
            for W, g, m, v in zip(network.weights, gradient, first_moments, second_moments, strict=True):
                m += (1 - BETA_1) * (g - m)
                v += (1 - BETA_2) * (g**2 - v)
                W -= rate / (1 - BETA_1**t) * m / (np.sqrt(v / (1 - BETA_2**t)) + ADAM_EPSILON)
        stalled = 0 if loss < best_loss - MIN_GAIN else stalled + 1
        best_loss = min(best_loss, loss)
        if stalled > PATIENCE:
            break
    return network


def select_mlp(x: Array, labels: Indices, seed: int, rates: Sequence[float] = LEARNING_RATES) -> MLP:
    """One network for each learning rate: the first that classifies the most training points rightly."""
    best_accuracy = -np.inf
    for rate in rates:
        network = train_mlp(x, labels, rate, seed)
        accuracy = np.mean(network.predict_proba(x).argmax(axis=1) == labels)
        logger.info("learning rate %g: accuracy %.4f", rate, accuracy)
        if accuracy > best_accuracy:
            best_accuracy = accuracy
            best = network
        if accuracy == 1:
            break
    return best


# The whole method (section 3.7)


class PiecewiseModel(NamedTuple):
    """Eq. 19: one polynomial for each element, and a classifier in place of the indicator functions."""

    laws: Laws
    labels: Indices  # (N,): the element of each run
    models: list[LocalModel]
    classifier: Any  # None where there is one element

    def probabilities(self, p: ArrayLike) -> Array:
        """The probability that each of the points p (n, d) lies in each element, shape (n, N_E)."""
        x = to_unit_cube(p, self.laws)
        return np.ones((len(x), 1)) if self.classifier is None else self.classifier.predict_proba(x)

    def predict(self, p: ArrayLike, theta: float = 0.0) -> Array:
        """The output at the points p, (n,) or (n, outputs); NaN where no element has a probability of θ or more."""
        if not 0 <= theta <= 1:
            raise ValueError(f"theta is {theta}: give a probability, from 0 to 1")
        x = to_unit_cube(p, self.laws)
        probabilities = self.probabilities(p)
        element = probabilities.argmax(axis=1)
        f = np.empty((len(x), *self.models[0].coefficients.shape[1:]))
        for e, model in enumerate(self.models):
            f[element == e] = model(x[element == e])
        f[probabilities.max(axis=1) < theta] = np.nan  # the indecision zone of section 3.6
        return f


def fit_meacd(
    p: ArrayLike,
    B: ArrayLike,
    laws: Laws | None = None,
    *,
    n_elements: Range = (1, 10),
    degree: Range = (0, 10),
    n_neighbors: Range | None = None,
    n_connect: int | None = None,
    tol: float = 1e-5,
    classifier: Any = None,
    seed: int = 0,
) -> PiecewiseModel:
    """Steps 2 to 5, on the runs at the points p (N, d) with the outputs B, (N,) or (N, outputs).

    As in the paper, B is not rescaled: bring its spread to about 1, or Step 3 overlooks the jumps.

    laws : the inputs' distributions. None if p is already in the unit cube.
    n_elements, degree, n_neighbors : the least and the most N_E, n and k. By default k is 3d to 5d, as in section 4.
    n_connect : k_connect. In the connectivity diagram, a run touches that many nearest in X. None: all touch.
    tol : δ_min, the PRESS, in B's unit squared, at which the search for a partition stops early.
    classifier : anything with `fit` and `predict_proba`. A copy of it replaces the MLP, which `seed` fixes.
    """
    p = finite_matrix(p, "p")
    B = np.asarray(B, dtype=float)
    N, d = p.shape
    if B.shape[:1] != (N,) or B.ndim > 2:
        raise ValueError(f"p has shape {p.shape} and B {B.shape}: give one row of each per run")
    f = finite_matrix(np.column_stack([B]), "B")  # one column per output
    laws = [None] * d if laws is None else laws
    x = to_unit_cube(p, laws)
    if not np.all((x >= 0) & (x <= 1)):
        raise ValueError("p is outside the unit cube: give laws, such as scipy.stats.uniform(low, high - low)")
    n_neighbors = n_neighbors or (3 * d, 5 * d)
    check_range("n_elements", n_elements, 1, N)
    check_range("degree", degree, 0, N)
    check_range("n_neighbors", n_neighbors, 1, N)

    # Step 2.
    A = design_matrix(x, max(usable_degrees(N, d, degree)))
    # Step 3. Neighbours are sought in the space F, where a jump keeps its two sides apart.
    J = nearest_neighbors(np.c_[x, f], n_neighbors[1])
    derivatives = gradients(x, f, J, n_neighbors)
    # Step 4. The diagram is drawn in the space X, and the clusters are formed in the space D.
    diagram = nearest_neighbors(x, n_connect) if n_connect else None
    merges = ward(np.c_[f, derivatives], diagram)
    labels, models = select_partition(A, B, merges, d, n_elements, degree, tol)
    # Step 5.
    if len(models) == 1:
        classifier = None
    elif classifier is None:
        classifier = select_mlp(x, labels, seed)
    else:
        classifier = copy.deepcopy(classifier)
        classifier.fit(x, labels)
    return PiecewiseModel(laws, labels, models, classifier)


if TYPE_CHECKING:
    from uq_surrogates.core.inputs import sample as sample
    from uq_surrogates.models.piecewise.model import MEACD as MEACD


def __getattr__(name: str) -> Any:
    """Hand out `MEACD`, the estimator that needs no settings, and `sample`, from the package built on this file."""
    homes = {"MEACD": "uq_surrogates.models.piecewise.model", "sample": "uq_surrogates.core.inputs"}
    if name not in homes:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if importlib.util.find_spec("uq_surrogates") is None:
        raise ImportError(f"{name} needs the uq_surrogates folder: copy it beside this file, or install the project")
    return getattr(importlib.import_module(homes[name]), name)
