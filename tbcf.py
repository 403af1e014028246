"""Tree-based composed functions (TBCF): principal component analysis in high dimension.

The method of A. Nouy (Numerische Mathematik 141, 2019), in the order and symbols of part 4 of G. Perrin's slides,
"Goal-oriented designs for statistical learning in high dimension" (Séminaire Phimeca, 2019).

A dimension tree groups the d inputs. Each of its nodes α, a set of inputs, has an approximation space Ĥ_α of functions
of x_α: polynomials at a leaf, and products of the sons' functions above. From the leaves to the root, a few runs of y
reduce each Ĥ_α to the principal subspace U_α that y needs. The surrogate ŷ is the projection of y at the root.

    >>> import numpy as np
    >>> from scipy import stats
    >>> from tbcf import fit_tbcf
    >>> def y(x):
    ...     return np.sin(x.sum(axis=1))  # of rank 2: sin(a + b) is a sum of two products
    >>> y_hat = fit_tbcf(y, [stats.uniform(-1, 2)] * 5, tree=((0, (1, 2)), (3, 4)), rank=2, degree=10)
    >>> x = np.full((1, 5), 0.3)
    >>> bool(abs(y_hat(x) - y(x))[0] < 1e-8)
    True

What goes beyond the slides is marked "Ours". Nothing here estimates the error, so test ŷ on fresh runs. This file needs
only NumPy and SciPy; `TBCF`, which finds the tree, ranks and degrees and validates them, also needs the package.
"""

import importlib.util
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, special

Array = NDArray[np.float64]
Mask = NDArray[np.bool_]
Function = Callable[[Array], Array]

TINY = 1e-300  # added where a zero would be divided by, or have its logarithm taken
SCORES = np.linspace(-5.5, 5.5, 705)  # normal scores Φ⁻¹(F(x)), cut so that no run falls absurdly far into a tail


class Space(NamedTuple):
    """Q orthonormal functions v_q of x_α, and the P >= Q points from which a function is projected on them.

    A value of x_α is held as a whole point of d coordinates, of which only those in α count.
    """

    alpha: Mask  # (d,): which inputs are in α
    basis: Function  # (n, d) points -> (Q, n) values of the v_q
    points: Array  # (P, d)
    factors: list[Array]  # their Kronecker product is the (P, Q) matrix of the v_q at the points


# The leaves' spaces Ĥ_i: "Legendre polynomials for instance"


def quadrature(law: Any) -> tuple[Array, Array]:
    """Values x and their masses, which stand for a SciPy law: the trapezoid rule on its normal scores."""
    mass = np.exp(-(SCORES**2) / 2)
    return law.ppf(special.ndtr(SCORES)), mass / mass.sum()


class Polynomials(NamedTuple):
    """Orthonormal polynomials, by their recurrence b[k] p[k+1] = (x - a[k]) p[k] - b[k-1] p[k-1], from p[0] = 1."""

    a: Array
    b: Array

    def __call__(self, x: Array) -> Array:
        """Their (degree + 1, n) values at n values of the input."""
        p = np.ones((len(self.a) + 1, len(x)))
        p[1:] = (x - self.a[:, None]) / self.b[:, None]  # the multipliers of p[k], all at once for speed
        for k in range(1, len(self.a)):
            p[k + 1] *= p[k]
            p[k + 1] -= self.b[k - 1] / self.b[k] * p[k - 1]
        return p


def orthonormal_polynomials(x: Array, mass: Array, degree: int) -> Polynomials:
    """Stieltjes' procedure. It gives Legendre's polynomials for a uniform law, and Hermite's for a normal one."""
    a = np.zeros(degree)
    b = np.zeros(degree)
    previous = np.zeros(len(x))
    current = np.sqrt(mass / mass.sum())  # p[k] times √mass, so that a dot product is an integral
    for k in range(degree):
        a[k] = current @ (x * current)
        following = (x - a[k]) * current - b[k - 1] * previous  # previous is 0 at k = 0
        b[k] = linalg.norm(following, check_finite=False)
        previous, current = current, following / b[k]
    return Polynomials(a, b)


def leja_criterion(x: Array, mass: Array, points: Array) -> Array:
    """At each x, log(mass × Π_p (x - points[p])²): great where x is likely, and far from all the points."""
    distances = np.abs(x - points[:, None]) + TINY
    return np.log(mass) + 2 * np.log(distances).sum(axis=0)


def add_leja_point(x: Array, mass: Array, points: Array) -> Array:
    """The points and one more, by Leja's rule. Ours: the slides only ask for "well-chosen" points."""
    return np.append(points, x[np.argmax(leja_criterion(x, mass, points))])


def leaf_space(alpha: Mask, polynomials: Polynomials, points: Array) -> Space:
    """Ĥ_i: polynomials of the one input in α, to be fitted at the given (P,) values of it."""
    return Space(
        alpha=alpha,
        basis=lambda x: polynomials(x[:, alpha].ravel()),
        points=np.outer(points, alpha),
        factors=[polynomials(points).T],
    )


# The intermediary nodes' spaces Ĥ_α = ⊗ U_β, over the sons β of α


def cross(alpha: Mask, rows: Array, columns: Array) -> Array:
    """The points, (rows, columns, d), that join each row's x_α to each column's other inputs, x_{α^c}."""
    return np.where(alpha, rows[:, None], columns)


def product_grid(masks: Sequence[Mask], points: Sequence[Array]) -> Array:
    """Every combination of one point from each group of inputs, in the order of the Kronecker product."""
    grid = points[-1]
    for mask, rows in zip(reversed(masks[:-1]), reversed(points[:-1]), strict=True):
        grid = cross(mask, rows, grid).reshape(-1, len(mask))
    return grid


def products(values: Sequence[Array]) -> Array:
    """Every product of one function from each set: values (Q_1, n), (Q_2, n) ... give (Q_1 Q_2 ..., n)."""
    return reduce(lambda u, v: (u[:, None] * v).reshape(len(u) * len(v), -1), values)


def tensor_product(sons: Sequence[Space]) -> Space:
    """Ĥ_α. The inputs are independent, so the products of the sons' functions are orthonormal too."""
    masks = [son.alpha for son in sons]
    return Space(
        alpha=np.logical_or.reduce(masks),
        basis=lambda x: products([son.basis(x) for son in sons]),
        points=product_grid(masks, [son.points for son in sons]),
        factors=[factor for son in sons for factor in son.factors],
    )


# Projection by least squares


def kron_dot(matrices: Sequence[Array], Z: Array) -> Array:
    """The Kronecker product of the matrices, which is never formed, times the matrix Z."""
    width = Z.shape[1]
    for matrix in matrices:
        Z = Z.reshape(matrix.shape[1], -1)  # this factor's axis comes first
        Z = (matrix @ Z).T  # apply it, and send that axis to the back
    return Z.reshape(width, -1).T


def projector(B: Array) -> Array:
    """For a basis' values B, (P, Q): the matrix from values z to the c that minimises Σ_p ((B c - z)_p / ‖B_p‖)².

    Ours: the slides have no weights 1 / ‖B_p‖. They keep a point in a tail from ruling the fit, and cancel if P = Q.
    """
    norms = np.linalg.norm(B, axis=1) + TINY
    return np.linalg.pinv(B / norms[:, None]) / norms


def least_squares(space: Space, Z: Array) -> Array:
    """The (Q, M) coefficients of M functions, from their (P, M) values. On a product grid the problem factors."""
    return kron_dot([projector(B) for B in space.factors], Z)


def run(y: Function, x: Array) -> Array:
    """y at the (n, d) points x, checked: (n,), or (n, d_y) for a vector."""
    values = np.asarray(y(x.copy()), dtype=float)
    if values.ndim not in (1, 2) or len(values) != len(x) or not np.isfinite(values).all():
        raise ValueError(f"y must give {len(x)} finite values or rows for {len(x)} points, not {values!r}")
    return values


# "Practical identification of the principal subspaces"


def leading_singular_vectors(W: Array, rank: int) -> Array:
    """The first r columns of U, where W = U S Vᵀ."""
    return np.linalg.svd(W, full_matrices=False).U[:, :rank]


def principal_subspace(y: Function, space: Space, samples: Array, rank: int) -> Array:
    """The slides' "(simplified) algorithm": the (Q, r) coefficients of Û_α on the space's basis, from P × M runs.

    The space is their V_α, and z(x_α, x_{α^c}) is y with its inputs split in two.
    """
    # 1. The M samples, chosen at random, give the values of x_{α^c}.
    # 2. The space gives the orthonormal basis v_1 ... v_Q, and P well-chosen values of x_α.
    x = cross(space.alpha, space.points, samples).reshape(-1, len(space.alpha))
    # 3. Ŵ gathers the least-squares coefficients of each x_α ↦ z(x_α, x_{α^c}^(m)).
    Z = run(y, x).reshape(len(space.points), -1)  # Ours: each component of a vector y has its own columns
    W = least_squares(space, Z)
    # 4. With Ŵ = U S Vᵀ, Û_α is spanned by the functions Σ_q U[q, k] v_q, for k = 1 ... r.
    return leading_singular_vectors(W, rank)


# "Well-chosen" points above the leaves. Ours: the slides give neither this rule nor its weights


def importance(projectors: Sequence[Array]) -> Array:
    """How much an error at each point of a product grid counts in the L² error: about 1, and less in the tails."""
    squares = [np.sum(matrix**2, axis=0) + TINY for matrix in projectors]
    shares = [square * (len(square) / square.sum()) for square in squares]
    on_grid = reduce(np.multiply.outer, shares).ravel()  # a point's share is the product of its coordinates'
    return np.sqrt(on_grid)


def well_chosen(B: Array, n_points: int) -> list[int]:
    """n_points >= r of the rows of B, (P, r), each of which adds the most to the volume that they span."""
    pivots = linalg.qr(B.T, mode="r", pivoting=True)[1]
    chosen: list[int] = pivots[: B.shape[1]].tolist()
    while len(chosen) < min(n_points, len(B)):
        leverage = np.linalg.norm(B @ np.linalg.pinv(B[chosen]), axis=1)
        leverage[chosen] = -1
        chosen.append(int(np.argmax(leverage)))
    return chosen


def subspace(space: Space, U: Array, extra_points: int = 0) -> Space:
    """Û_α as a space in its turn. Its r functions need only r of the P points, and the extra ones."""
    B = kron_dot(space.factors, U)
    weights = importance([projector(factor) for factor in space.factors])  # Ours: they favour the likely points
    chosen = well_chosen(weights[:, None] * B, U.shape[1] + extra_points)
    return Space(space.alpha, lambda x: U.T @ space.basis(x), space.points[chosen], [B[chosen]])


# "Leaves to root active learning strategy"


def node_names(node: Any) -> list[tuple[int, ...]]:
    """The sorted inputs under each node of a tree, sons first. A node is an input's number, or a tuple of nodes."""
    if not isinstance(node, tuple | list):
        return [(node,)]
    names: list[tuple[int, ...]] = []
    inputs: list[int] = []
    for son in node:
        names += node_names(son)
        inputs += names[-1]
    return [*names, tuple(sorted(inputs))]


def fit_tbcf(
    y: Function,
    laws: Sequence[Any],
    tree: Any,
    rank: int | Mapping[tuple[int, ...], int],
    degree: int,
    extra_points: int = 0,
    extra_samples: int = 0,
    seed: int = 0,
) -> Function:
    """The whole method: ŷ, which like y takes (n, d) points to (n,) or (n, d_y) values.

    laws: the d independent frozen SciPy laws.
    tree: nested tuples of the inputs, numbered from 0, such as ((0, (1, 2)), (3, 4)).
    rank: r_α, the dimension of every U_α. Or a dict by each node's sorted inputs, such as (1, 2); a node that it leaves
        out keeps its whole Ĥ_α, which multiplies its father's runs.
    degree: that of the leaves' polynomials.
    extra_points: how many more points than functions a space has. With none, least squares interpolates.
    extra_samples: M_α - r_α. With none, as in the slides' table, one unlucky sample can spoil ŷ.
    """
    d = len(laws)
    *nodes, whole = node_names(tree)
    if not nodes or whole != tuple(range(d)):
        raise ValueError(f"tree must be nested tuples that hold each input from 0 to {d - 1} once, not {tree!r}")
    ranks = rank if isinstance(rank, Mapping) else dict.fromkeys(nodes, rank)
    if not set(ranks) <= set(nodes) or min(ranks.values(), default=1) < 1:
        raise ValueError(f"rank must be 1 or more, and a dict's keys must be among {nodes}")
    if min(degree, extra_points, extra_samples) < 0:
        raise ValueError("degree, extra_points and extra_samples must be 0 or more")
    # Ours: all nodes share one draw of samples.
    scores = np.random.default_rng(seed).standard_normal((max(ranks.values(), default=0) + extra_samples, d))
    samples = np.column_stack([law.ppf(special.ndtr(scores[:, i])) for i, law in enumerate(laws)])

    def approximation_space(node: Any) -> Space:
        """Ĥ_α."""
        if isinstance(node, tuple | list):
            return tensor_product([principal_space(son) for son in node])
        x, mass = quadrature(laws[node])
        if len(np.unique(x)) <= degree + extra_points:
            raise ValueError(f"laws[{node}] has too few distinct values for degree {degree}")
        points: Array = np.empty(0)
        for _ in range(degree + 1 + extra_points):
            points = add_leja_point(x, mass, points)
        return leaf_space(np.arange(d) == node, orthonormal_polynomials(x, mass, degree), points)

    def principal_space(node: Any) -> Space:
        """Û_α."""
        space = approximation_space(node)
        r = ranks.get(node_names(node)[-1])
        if r is None:
            return space
        U = principal_subspace(y, space, samples[: r + extra_samples], r)
        return subspace(space, U, extra_points)

    # ŷ = Π y, the projection on U_D = ⊗ U_β over the sons of the root.
    root = approximation_space(tree)
    values = run(y, root.points)
    coefficients = least_squares(root, values.reshape(len(values), -1))
    if values.ndim == 1:
        coefficients = coefficients[:, 0]

    def y_hat(x: Array) -> Array:
        x = np.asarray(x, dtype=float)
        if x.ndim != 2 or x.shape[1] != d or not np.isfinite(x).all():
            raise ValueError(f"x must be finite and of shape (n, {d}); its shape is {x.shape}")
        return root.basis(x).T @ coefficients

    return y_hat


if TYPE_CHECKING:
    from uq_surrogates.models.tensor.model import TBCF as TBCF


def __getattr__(name: str) -> Any:
    """Hand out the estimator that is built on this file."""
    if name != "TBCF":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if importlib.util.find_spec("uq_surrogates") is None:
        raise ImportError("TBCF needs the uq_surrogates folder: copy it beside this file, or install uq-surrogates")
    return importlib.import_module("uq_surrogates.models.tensor.model").TBCF
