"""Gaussian process regression for nested code networks: a minimal reference.

It follows "GPR for nested code networks" in G. Perrin, Goal-oriented designs for statistical learning in high
dimension (Séminaire Phimeca, 2019). Sections bear the slides' titles; "Remarks" is moved up, since the global
designs need it.

A simulator is a loop-free network of codes whose results can be seen. Each code is replaced by a Gaussian process,
their errors are carried to the final output, and the next runs go where they help most.

>>> import numpy as np
>>> from nested_gp import Code, fit_nested_gp, predict
>>> y1 = Code("y1", lambda x: np.sin(3 * x), ("x",), cost=2)
>>> y2 = Code("y2", lambda y1: np.cos(4 * y1), ("y1",))
>>> network = fit_nested_gp({"x": (-1, 1)}, [y1, y2], n_start=8, budget=30, strategy="best")
>>> y_hat, std = predict(network, [[0.3]])  # cos(4 sin(0.9)) = -1.000
>>> y_hat.round(2).tolist()
[[-1.0]]

𝒳 is the runs so far; μ_i + ε_i is code i's GP given 𝒳, as mean plus error; Y_nest is their composition.
Shapes: n points, d numbers read by a code, m numbers in its result (1 for a scalar), q independent errors.
What goes beyond the slides is marked "Ours".
"""

import importlib.util
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import linalg, optimize, stats
from scipy.spatial.distance import cdist

Array = NDArray[np.float64]
Values = dict[str, Array]  # an array (n, m) for each input and each code, by name
Bounds = Mapping[str, tuple[float, float]]  # the box 𝕏: (low, high) for each input, by name
Pick = dict[str, int]  # the codes to run next, each with the index of its candidate point

NUGGET = 1e-10  # added to the correlations' diagonal, so that rounding cannot break their Cholesky factor
LOG_LENGTHS = (-4.0, 4.0)  # bounds on a correlation length: from 2% to 55 times the range of the runs
LOG_STEP = 1e-4  # of the likelihood's finite differences: well above its rounding errors
N_HYPERCUBES = 50  # a space-filling design is the best of this many
N_CLOUD = 512  # points that stand for 𝕏, in integrals and as candidates for the next run
FLOOR = 1e-100  # Ours: under every variance, so that runs still spread out while all the results are equal
SAME_POINT = 1e-9  # points closer than this, in units of the runs' range, differ only by rounding


# Existence of a code structure


class Code(NamedTuple):
    """A code y_i. `inputs` names what it reads: inputs of the network, or other codes.

    `function` takes one array per name, in that order and with a row per run, and returns (n,) or (n, m). `cost` is
    τ_i, the cost of one run in any unit.
    """

    name: str
    function: Callable[..., ArrayLike] | None  # Ours: None, for a code of NestedGP that runs elsewhere
    inputs: Sequence[str]
    cost: float = 1.0


def check_structure(inputs: Sequence[str], codes: Sequence[Code]) -> None:
    """Each code reads only what comes before it, so there is no loop, and only the last is read by no other."""
    known = list(inputs)
    for code in codes:
        if code.name in known or not set(code.inputs) <= set(known) or not code.cost > 0:
            raise ValueError(f"code {code.name!r} needs a new name, a positive cost and a tuple of inputs in {known}")
        if code is not codes[-1] and not any(code.name in other.inputs for other in codes):
            raise ValueError(f"no code reads {code.name!r}: only the output, listed last, may go unread")
        known.append(code.name)


def arguments(values: Values, names: Sequence[str]) -> Array:
    """What a code reads, side by side: (n, d)."""
    return np.concatenate([values[name] for name in names], axis=1)


def run_code(code: Code, values: Values) -> Array:
    """Call a code, which gets scalars as (n,) and vectors as (n, m). Returns (n, m)."""
    if code.function is None:
        raise ValueError(f"code {code.name!r} has no function")
    copies = [values[name].copy() for name in code.inputs]  # a code may change its arguments
    given = [copy[:, 0] if copy.shape[1] == 1 else copy for copy in copies]
    result = np.asarray(code.function(*given), dtype=float)
    n = len(given[0])
    if result.shape[:1] != (n,) or result.ndim > 2 or not np.isfinite(result).all():
        raise ValueError(f"code {code.name!r} must return finite numbers, ({n},) or ({n}, m), not {result!r}")
    return result.reshape(n, -1)


def by_name(inputs: Sequence[str], X: ArrayLike) -> Values:
    """The columns of X, (n, number of inputs), under the names of the inputs."""
    X = np.asarray(X, dtype=float)
    if X.ndim != 2 or X.shape[1] != len(inputs) or not np.isfinite(X).all():
        raise ValueError(f"X must be finite and of shape (n, {len(inputs)}); its shape is {X.shape}")
    return {name: X[:, [j]] for j, name in enumerate(inputs)}


def run_network(codes: Sequence[Code], inputs: Values) -> Values:
    """Run every code on the true results of those before it."""
    values = dict(inputs)
    for code in codes:
        values[code.name] = run_code(code, values)
    return values


# GP approximation of the code network


def matern52(r: Array) -> Array:
    """The Matérn 5/2 correlation at the distance r."""
    s = np.sqrt(5) * r
    return (1 + s + s**2 / 3) * np.exp(-s)


class GaussianProcess:
    """A textbook GP, conditioned on the runs X, (N, d), and Y, (N, m). The slides leave its form open.

    The prior has the mean of the runs, and the covariance Σ k(x, x'): Σ, (m, m), between the columns of Y, and
    Matérn's k between points. k's lengths maximise the columns' likelihood, and Σ does given k. With K = k(X, X) and
    k* = k(x, X),

        μ(x) = mean + k* K⁻¹ (Y - mean),        cov(ε(x), ε(x')) = Σ (k(x, x') - k* K⁻¹ k*'ᵀ).

    Ours: `widths` parts the columns of X into groups that share a correlation length, such as the samples of a curve.
    A fit takes time N³ and memory N².
    """

    def __init__(self, X: Array, Y: Array, widths: Sequence[int] | None = None) -> None:
        self.X = X
        self.Y = Y
        self.widths = widths or [1] * X.shape[1]
        ranges = np.ptp(X, axis=0)
        self.ranges = np.where(ranges > 0, ranges, 1)
        self.level = Y.mean(axis=0)

        # The likelihood has several maxima, so climb from the best of a few equal lengths.
        starts = [np.full(len(self.widths), log_length) for log_length in np.linspace(*LOG_LENGTHS, 9)]
        start = min(starts, key=self.condition)
        bounds = [LOG_LENGTHS] * len(start)
        best = optimize.minimize(self.condition, start, method="L-BFGS-B", bounds=bounds, options={"eps": LOG_STEP})
        self.condition(best.x)  # the optimiser's last try need not be its best

        # Σ = whiteᵀ white / N = root rootᵀ. Columns that move together share one error.
        R = linalg.qr(self.white, mode="economic")[1]
        self.root = R.T / np.sqrt(len(X))
        self.alpha = linalg.solve_triangular(self.L.T, self.white)  # K⁻¹ (Y - mean)

    def condition(self, log_lengths: Array) -> float:
        """Take these lengths. Returns minus the log likelihood of a column, on average and up to a constant."""
        self.lengths = self.ranges * np.repeat(np.exp(log_lengths), self.widths)
        N = len(self.X)
        self.L = linalg.cholesky(self.correlation(self.X, self.X) + NUGGET * np.eye(N), lower=True)
        self.white = linalg.solve_triangular(self.L, self.Y - self.level, lower=True)  # the runs, decorrelated
        variances = np.mean(self.white**2, axis=0)[np.ptp(self.Y, axis=0) > 0]  # a constant column tells nothing
        log_variance = np.log(variances).sum() / max(len(variances), 1)
        return float(N / 2 * log_variance + np.log(self.L.diagonal()).sum())

    def correlation(self, A: Array, B: Array) -> Array:
        """k(A, B), before any run."""
        return matern52(cdist(A / self.lengths, B / self.lengths))

    def explained(self, X: Array) -> Array:
        """v = L⁻¹ k*ᵀ, (N, n), where K = L Lᵀ. The runs take vᵀ v away from the correlations."""
        return linalg.solve_triangular(self.L, self.correlation(self.X, X), lower=True)

    def variance(self, X: Array) -> Array:
        """The share of the prior variance that the runs leave, (n,)."""
        return np.maximum(1 - np.sum(self.explained(X) ** 2, axis=0), 0)

    def mean(self, X: Array) -> Array:
        """μ, (n, m)."""
        return self.level + self.correlation(X, self.X) @ self.alpha

    def derivative(self, X: Array, directions: Array) -> Array:
        """∂μ/∂x, (n, m, d), times k directions at each point, (n, d, k). Returns (n, m, k)."""
        offsets = (X[:, None] - self.X) / self.lengths  # (n, N, d)
        s = np.sqrt(5) * np.linalg.norm(offsets, axis=2, keepdims=True)
        dk_dx = -5 / 3 * (1 + s) * np.exp(-s) * offsets / self.lengths
        return self.alpha.T @ (dk_dx @ directions)

    def errors(self, X: Array) -> Array:
        """E, (n, m, q), such that ε(x) = E ξ, with ξ a vector of q independent standard normal variables."""
        return np.sqrt(self.variance(X) + NUGGET)[:, None, None] * self.root

    def covariance(self, A: Array, B: Array) -> Array:
        """k(A, B) given the runs."""
        return self.correlation(A, B) - self.explained(A).T @ self.explained(B)


class Network(NamedTuple):
    """Y_nest | 𝒳: the network with each code replaced by its GP, or node. Both dicts list upstream codes first."""

    inputs: Sequence[str]
    wiring: Mapping[str, Sequence[str]]  # the names that each code reads
    nodes: Mapping[str, GaussianProcess]

    @property
    def output(self) -> str:
        """The last code."""
        return list(self.wiring)[-1]


def realise(network: Network, X: ArrayLike, M: int, draw: Callable[[tuple[int, int]], Array]) -> Values:
    """M realisations Y_nest(ω) of every code's result at X, each as (n, M, m).

    `draw((M, q))` gives standard normal numbers. A prediction calls each code at one point only, so all that it
    needs of a realisation of ε_i is a normal vector.
    """
    values = {name: np.repeat(column, M, axis=0) for name, column in by_name(network.inputs, X).items()}
    for name, sources in network.wiring.items():
        x = arguments(values, sources)
        errors = network.nodes[name].errors(x)
        xi = np.tile(draw((M, errors.shape[2])), (len(x) // M, 1))
        values[name] = network.nodes[name].mean(x) + np.einsum("nmq,nq->nm", errors, xi)
    return {name: value.reshape(-1, M, value.shape[1]) for name, value in values.items()}


def predict(network: Network, X: ArrayLike, M: int = 100, seed: int = 0) -> tuple[Array, Array]:
    """ŷ, the mean of M realisations of Y_nest, and their standard deviation. Both are (n, m)."""
    realisations = realise(network, X, M, np.random.default_rng(seed).standard_normal)[network.output]
    return realisations.mean(axis=1), realisations.std(axis=1)


def minimax(design: Array, cloud: Array) -> float:
    """C^mM = max_x min_n ‖x - x^(n)‖, with x ranging over a cloud of points that stands for the whole space."""
    return float(cdist(cloud, design).min(axis=1).max())


def space_filling(n: int, d: int, rng: np.random.Generator) -> Array:
    """The Latin hypercube of least C^mM among several, (n, d) in the unit cube.

    A Latin hypercube keeps n levels in every projection, which serves codes that read only some of the inputs.
    """
    cloud = stats.qmc.Sobol(d, rng=rng).random(N_CLOUD)
    designs = [stats.qmc.LatinHypercube(d, rng=rng).random(n) for _ in range(N_HYPERCUBES)]
    return min(designs, key=lambda design: minimax(design, cloud))


# Code networks add errors (local enrichment)


def compose(network: Network, X: ArrayLike) -> Values:
    """Every code's result at X, with each code replaced by μ_i: the points that the codes are likely to meet."""
    values = by_name(network.inputs, X)
    for name, sources in network.wiring.items():
        values[name] = network.nodes[name].mean(arguments(values, sources))
    return values


class Candidates:
    """The points at which one code could run next, and their gaps: the distances to its nearest run.

    Points and runs come normalised, each column divided by its range.
    """

    def __init__(self, points: Array, runs: Array) -> None:
        self.points = points
        self.gaps = cdist(points, runs).min(axis=1)

    def new(self) -> NDArray[np.bool_]:
        """Which points have not been run."""
        return self.gaps > SAME_POINT

    def add(self, i: int) -> None:
        """Count point i as run."""
        self.gaps = np.minimum(self.gaps, np.linalg.norm(self.points - self.points[i], axis=1))


def clustering(candidates: Mapping[str, Candidates]) -> Iterator[Pick]:
    """For every code, the candidate in its widest gap, again and again.

    The slides leave the clustering method open. This one, greedy k-centre, aims at C^mM: the widest gap.
    """
    while any(points.new().any() for points in candidates.values()):
        pick = {name: int(points.gaps.argmax()) for name, points in candidates.items() if points.new().any()}
        yield pick
        for name, i in pick.items():
            candidates[name].add(i)


# Remarks on the optimization problem: the variance that the next two designs need


class Linearised(NamedTuple):
    """Y_nest^lin = means[name] + effects[name] ξ, for any code. ξ holds the Q independent errors of all the codes."""

    means: Values  # (n, m)
    effects: Values  # (n, m, Q)
    own: dict[str, slice]  # where each code's own errors lie in ξ

    def std(self, name: str) -> Array:
        """The square root of 𝕍(Y_nest^lin), (n, m)."""
        return np.linalg.norm(self.effects[name], axis=2)


def linearise(network: Network, X: ArrayLike) -> Linearised:
    """The Taylor expansion (μ_{i+1} + ε_{i+1})(x, μ_i + ε_i) ≈ μ_{i+1} + ∂μ_{i+1}/∂y_i ε_i + ε_{i+1}, code by code.

    The slides write it for a chain. Ours: an error that reaches a code along several paths is summed over them
    before it is squared, so it may cancel.
    """
    means = compose(network, X)
    errors = {name: network.nodes[name].errors(arguments(means, sources)) for name, sources in network.wiring.items()}
    own = {}
    Q = 0
    for name, error in errors.items():
        own[name] = slice(Q, Q + error.shape[2])
        Q += error.shape[2]

    effects = {name: np.zeros((*mean.shape, Q)) for name, mean in means.items()}
    for name, sources in network.wiring.items():
        if any(source in network.wiring for source in sources):
            effects[name] += network.nodes[name].derivative(arguments(means, sources), arguments(effects, sources))
        effects[name][:, :, own[name]] += errors[name]
    return Linearised(means, effects, own)


class VarianceReduction:
    """gains[i] = ∫ 𝕍(Y_nest^lin(x') | 𝒳) - 𝕍(Y_nest^lin(x') | 𝒳 ∪ x_i) dx', for a run of one code at candidate i.

    Whatever it returns, a run at x takes away the fraction cov(x', x)² / (var(x') var(x)) of the variance of that
    code's errors at x'. So no code is called. Ours: a batch is chosen by conditioning on one run after another.

    We hold the μ_i fixed, and take the integral as a sum over a cloud of n points, whose first c are the candidates.
    `shares`, (n,), is what the code's errors add to the sum. Up to a factor, they have the `covariance`, (n, c),
    between cloud and candidates, the `variance`, (n,), and a `noise` that no run removes.
    """

    def __init__(self, shares: Array, covariance: Array, variance: Array, noise: float, candidates: Candidates) -> None:
        self.weights = shares / (variance + noise)
        self.covariance = covariance
        self.noise = noise
        self.candidates = candidates
        self.gains = self.integrate()

    def integrate(self) -> Array:
        """The gain of each candidate, (c,); none for a point that has been run."""
        variance = np.abs(self.covariance.diagonal()) + self.noise
        return self.weights @ self.covariance**2 / variance * self.candidates.new()

    def add(self, i: int) -> None:
        """Condition on a run at candidate i."""
        self.candidates.add(i)
        covariance = self.covariance
        covariance -= np.outer(covariance[:, i], covariance[i] / (abs(covariance[i, i]) + self.noise))
        self.gains = self.integrate()


# Code networks compensate errors (global enrichment)


def chained_i_optimal(reductions: Mapping[str, VarianceReduction]) -> Iterator[Pick]:
    """The point x at which running all the codes leaves the least integrated variance, again and again.

    Not knowing the true results at x, we count on each code being run at the μ_j(x).
    """
    while any(reduction.gains.any() for reduction in reductions.values()):
        gains = np.sum([reduction.gains for reduction in reductions.values()], axis=0)
        i = int(gains.argmax())
        yield dict.fromkeys(reductions, i)
        for reduction in reductions.values():
            reduction.add(i)


def best_i_optimal(reductions: Mapping[str, VarianceReduction], costs: Mapping[str, float]) -> Iterator[Pick]:
    """The code and the point that remove the most integrated variance per unit of cost τ_i, again and again."""
    while any(reduction.gains.any() for reduction in reductions.values()):
        name = max(reductions, key=lambda name: reductions[name].gains.max() / costs[name])
        i = int(reductions[name].gains.argmax())
        yield {name: i}
        reductions[name].add(i)


# The whole method


def design(network: Network, costs: Mapping[str, float], cloud: Array, strategy: str) -> Iterator[Pick]:
    """The next runs, best first, as rows of the cloud."""
    linear = linearise(network, cloud)
    variances = np.sum(linear.effects[network.output] ** 2, axis=1) + FLOOR  # (n, Q). Ours: a vector's variances add
    candidates = {}
    reductions = {}
    for name, gp in network.nodes.items():
        x = arguments(linear.means, network.wiring[name])
        shares = variances[:, linear.own[name]].sum(axis=1)
        candidates[name] = Candidates(x / gp.ranges, gp.X / gp.ranges)
        reductions[name] = VarianceReduction(shares, gp.covariance(x, x), gp.variance(x), NUGGET, candidates[name])
    if strategy == "clustering":
        return clustering(candidates)
    if strategy == "chained":
        return chained_i_optimal(reductions)
    return best_i_optimal(reductions, costs)


def run_pick(
    network: Network, codes: Sequence[Code], cloud: Array, pick: Pick, strategy: str
) -> dict[str, tuple[Array, Array]]:
    """Each picked code's arguments and result. Chained codes read true results; codes run apart read the μ_j."""
    if strategy == "chained":
        values = run_network(codes, by_name(network.inputs, cloud[[pick[network.output]]]))
        return {code.name: (arguments(values, code.inputs), values[code.name]) for code in codes}
    runs = {}
    for code in codes:
        if code.name in pick:
            values = compose(network, cloud[[pick[code.name]]])
            runs[code.name] = arguments(values, code.inputs), run_code(code, values)
    return runs


def fit_nested_gp(
    bounds: Bounds,
    codes: Sequence[Code],
    n_start: int,
    budget: float = 0,
    strategy: str = "best",
    seed: int = 0,
    watch: Callable[[float, Network], object] = lambda cost, network: None,
) -> Network:
    """Run the network at n_start space-filling points, then enrich it at a further cost of at most `budget`.

    The inputs are uniform between their `bounds`. `codes` lists upstream codes first, and the output last.
    `strategy` is "clustering", "chained" or "best". After each fit, `watch` gets the cost so far and the network.
    """
    if strategy not in ("clustering", "chained", "best"):
        raise ValueError(f'strategy must be "clustering", "chained" or "best", not {strategy!r}')
    if n_start < 2:
        raise ValueError(f"n_start must be 2 or more, not {n_start}")
    inputs = list(bounds)
    check_structure(inputs, codes)
    rng = np.random.default_rng(seed)
    low, high = np.transpose(list(bounds.values()))
    wiring = {code.name: code.inputs for code in codes}
    costs = {code.name: code.cost for code in codes}

    values = run_network(codes, by_name(inputs, low + (high - low) * space_filling(n_start, len(inputs), rng)))
    gps = {}
    for name, sources in wiring.items():
        widths = [values[source].shape[1] for source in sources]
        gps[name] = GaussianProcess(arguments(values, sources), values[name], widths)

    spent = 0.0
    while True:
        network = Network(inputs, wiring, dict(gps))
        watch(n_start * sum(costs.values()) + spent, network)
        cloud = low + (high - low) * stats.qmc.Sobol(len(inputs), rng=rng).random(N_CLOUD)
        pick = next(design(network, costs, cloud, strategy), {})  # a batch of one; more picks make a larger one
        spent += sum(costs[name] for name in pick)
        if not pick or spent > budget:
            return network

        for name, (x, y) in run_pick(network, codes, cloud, pick, strategy).items():
            gp = gps[name]
            gps[name] = GaussianProcess(np.vstack([gp.X, x]), np.vstack([gp.Y, y]), gp.widths)


# Ours: the estimators that need no settings are built on this file, and handed out from the package on first use.

if TYPE_CHECKING:
    from uq_surrogates.models.kriging.gp import GP as GP
    from uq_surrogates.models.network.model import NestedGP as NestedGP


def __getattr__(name: str) -> Any:
    homes = {"GP": "uq_surrogates.models.kriging.gp", "NestedGP": "uq_surrogates.models.network.model"}
    if name not in homes:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if importlib.util.find_spec("uq_surrogates") is None:
        raise ImportError(f"{name} needs the uq_surrogates folder: copy it beside this file, or install the project")
    return getattr(importlib.import_module(homes[name]), name)
