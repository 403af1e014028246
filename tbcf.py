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
    ...     return np.sin(x.sum(axis=1))
    >>> y_hat = fit_tbcf(y, [stats.uniform(-1, 2)] * 5, tree=((0, (1, 2)), (3, 4)), rank=2, degree=10)
    >>> x = np.full((1, 5), 0.3)
    >>> bool(abs(y_hat(x) - y(x))[0] < 1e-8)
    True

This file needs only NumPy and SciPy. `TBCF`, which finds the tree, ranks and degrees itself, also needs the package.
"""

import importlib.util
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, special

Array = NDArray[np.floating[Any]]
Mask = NDArray[np.bool_]
Function = Callable[[Array], Array]

TINY = 1e-300  # added where a zero would be divided by, or have its logarithm taken
SCORES = np.linspace(-5.5, 5.5, 705)  # a law is cut at 5.5σ: further out, simulators meet radii below zero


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
        p[1:] = (x - self.a[:, None]) / self.b[:, None]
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
        following = (x - a[k]) * current - b[k - 1] * previous
        b[k] = linalg.norm(following, check_finite=False)
        previous, current = current, following / b[k]
    return Polynomials(a, b)


def leja_criterion(x: Array, mass: Array, points: Array) -> Array:
    """At each x, log(mass × Π_p (x - points[p])²). It is greatest where the points see the least of a polynomial."""
    distances = np.abs(x - points[:, None]) + TINY
    return np.log(mass) + 2 * np.log(distances).sum(axis=0)


def add_leja_point(x: Array, mass: Array, points: Array) -> Array:
    """The points and one more: our reading of "well-chosen" at a leaf."""
    return np.append(points, x[np.argmax(leja_criterion(x, mass, points))])


def leaf_space(alpha: Mask, polynomials: Polynomials, points: Array) -> Space:
    """Ĥ_i: polynomials of the one input in α, to be fitted at the given (P,) values of it."""
    return Space(alpha, lambda x: polynomials(x[:, alpha].ravel()), np.outer(points, alpha), [polynomials(points).T])


# The intermediary nodes' spaces Ĥ_α = ⊗ U_β, over the sons β of α


def cross(alpha: Mask, rows: Array, columns: Array) -> Array:
    """The points (x_α, x_{α^c}) that join each row's x_α to each column's x_{α^c}: (rows, columns, d)."""
    return np.where(alpha, rows[:, None], columns)


def product_grid(masks: Sequence[Mask], points: Sequence[Array]) -> Array:
    """Every combination of one point from each group of inputs, in the order of the Kronecker product."""
    grid = points[-1]
    for mask, rows in zip(masks[-2::-1], points[-2::-1], strict=True):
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
        Z = (matrix @ Z.reshape(matrix.shape[1], -1)).T
    return Z.reshape(width, -1).T


def projector(V: Array) -> Array:
    """The (Q, P) matrix that takes values z to the coefficients c that minimise Σ_p ((V c - z)_p / ‖V_p‖)².

    Dividing by the norm of V's row keeps a point in a tail, where the functions are large, from ruling the fit.
    """
    norms = np.linalg.norm(V, axis=1) + TINY
    return np.linalg.pinv(V / norms[:, None]) / norms


def least_squares(space: Space, Z: Array) -> Array:
    """The (Q, M) coefficients of M functions, from their (P, M) values. On a product grid the problem factors."""
    return kron_dot([projector(V) for V in space.factors], Z)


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
    """The slides' "(simplified) algorithm": the (Q, r) coefficients of Û_α on the space's basis, from P × M runs."""
    # 1. The M samples, chosen at random, give the values of x_{α^c}.
    # 2. The space gives the orthonormal basis v_1 ... v_Q, and P well-chosen values of x_α.
    x = cross(space.alpha, space.points, samples).reshape(-1, len(space.alpha))
    # 3. Ŵ gathers the least-squares coefficients of each x_α ↦ z(x_α, x_{α^c}^(m)).
    Z = run(y, x).reshape(len(space.points), -1)  # each component of a vector y has its own columns
    W = least_squares(space, Z)
    # 4. With Ŵ = U S Vᵀ, Û_α is spanned by the functions Σ_q U[q, k] v_q, for k = 1 ... r.
    return leading_singular_vectors(W, rank)


def importance(projectors: Sequence[Array]) -> Array:
    """How much an error at each point of a product grid counts in the L² error: about 1, and less in the tails."""
    squares = [np.sum(matrix**2, axis=0) + TINY for matrix in projectors]
    shares = [square * (len(square) / square.sum()) for square in squares]
    return np.sqrt(reduce(np.multiply.outer, shares)).ravel()


def well_chosen(V: Array, n_points: int) -> list[int]:
    """n_points >= r of the rows of V, (P, r), each of which adds the most to the determinant of VᵀV on them."""
    pivots = linalg.qr(V.T, mode="r", pivoting=True)[1]
    chosen: list[int] = pivots[: V.shape[1]].tolist()
    while len(chosen) < min(n_points, len(V)):
        leverage = np.linalg.norm(V @ np.linalg.pinv(V[chosen]), axis=1)
        leverage[chosen] = -1
        chosen.append(int(np.argmax(leverage)))
    return chosen


def subspace(space: Space, U: Array, extra_points: int = 0) -> Space:
    """Û_α as a space in its turn. Its r functions need only r of the P points, and the extra ones."""
    V = kron_dot(space.factors, U)
    weights = importance([projector(factor) for factor in space.factors])
    chosen = well_chosen(weights[:, None] * V, U.shape[1] + extra_points)
    return Space(space.alpha, lambda x: U.T @ space.basis(x), space.points[chosen], [V[chosen]])


# "Leaves to root active learning strategy"


def inputs_under(node: Any) -> list[int]:
    """The inputs in a node of a tree, which is an input's number or a tuple of nodes."""
    if not isinstance(node, tuple | list):
        return [node]
    return sorted(i for son in node for i in inputs_under(son))


def fit_tbcf(
    y: Function,
    laws: Sequence[Any],
    tree: Any,
    rank: int | Mapping[tuple[int, ...], int],
    degree: int,
    extra_points: int = 0,
    seed: int = 0,
) -> Function:
    """The whole method: ŷ, which like y takes (n, d) points to (n,) or (n, d_y) values.

    laws are the d independent frozen SciPy laws, and tree is nested tuples of inputs, such as ((0, (1, 2)), (3, 4)).
    rank is r_α for all nodes, or by node, as in {(0,): 2, (1, 2): 3}; a node that is left out keeps its whole Ĥ_α.
    Each space has extra_points more points than functions; with none, least squares interpolates.
    A node that is reduced costs P_α M_α runs, with M_α = r_α, and the root costs P_D.
    """
    d = len(laws)
    if not isinstance(tree, tuple | list) or inputs_under(tree) != list(range(d)):
        raise ValueError(f"tree must be nested tuples that hold each input from 0 to {d - 1} once, not {tree!r}")
    ranks = list(rank.values()) if isinstance(rank, Mapping) else [rank]
    if min(ranks, default=1) < 1 or degree < 0 or extra_points < 0:
        raise ValueError("a rank must be 1 or more, and degree and extra_points 0 or more")
    scores = np.random.default_rng(seed).standard_normal((max(ranks, default=0), d))
    samples = np.column_stack([law.ppf(special.ndtr(scores[:, i])) for i, law in enumerate(laws)])  # for all nodes

    def approximation_space(node: Any) -> Space:
        """Ĥ_α."""
        if isinstance(node, tuple | list):
            return tensor_product([principal_space(son) for son in node])
        x, mass = quadrature(laws[node])
        points = np.empty(0)
        for _ in range(degree + 1 + extra_points):
            points = add_leja_point(x, mass, points)
        return leaf_space(np.arange(d) == node, orthonormal_polynomials(x, mass, degree), points)

    def principal_space(node: Any) -> Space:
        """Û_α."""
        space = approximation_space(node)
        r = rank.get(tuple(inputs_under(node))) if isinstance(rank, Mapping) else rank
        if r is None:
            return space
        return subspace(space, principal_subspace(y, space, samples[:r], r), extra_points)

    # ŷ = Π y, the projection on U_D = ⊗ U_β over the sons of the root.
    root = approximation_space(tree)
    values = run(y, root.points)
    coefficients = least_squares(root, values.reshape(len(values), -1)).reshape(-1, *values.shape[1:])

    def y_hat(x: Array) -> Array:
        x = np.asarray(x, dtype=float)
        if x.ndim != 2 or x.shape[1] != d or not np.isfinite(x).all():
            raise ValueError(f"x must be finite and of shape (n, {d}); its shape is {x.shape}")
        return root.basis(x).T @ coefficients

    return y_hat


if TYPE_CHECKING:
    from uq_surrogates.tensor.model import TBCF as TBCF


def __getattr__(name: str) -> Any:
    """Hand out the estimator that is built on this file."""
    if name != "TBCF":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if importlib.util.find_spec("uq_surrogates") is None:
        raise ImportError("TBCF needs the uq_surrogates folder: copy it beside this file, or install uq-surrogates")
    return importlib.import_module("uq_surrogates.tensor.model").TBCF
