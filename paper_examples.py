"""Recompute the tables and figures of the two documents, from the references.

    python paper_examples.py                 all but Table 5, at reduced sizes, in about a minute
    python paper_examples.py meacd --full    one part, at the published sizes
    python paper_examples.py genz            Table 5 of the ME-ACD paper: N = 50,000, which needs several GB

Tables are printed, and figures are written to ./figures. The paper's boosted trees need scikit-learn.
Results named after `MEACD`, `GP` or `TBCF` come from the estimators, and are in neither document.
"""

import argparse
import copy
import importlib.util
import itertools
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import numpy as np
from numpy.typing import NDArray
from scipy import stats
from scipy.integrate import cumulative_trapezoid
from tqdm import tqdm

import meacd
import nested_gp
import tbcf
from nested_gp import Bounds, Code

Array = NDArray[Any]
Function = Callable[[Array], Array]
FLOOR = 1e-12  # smaller errors are drawn at this level, or one exact fit would flatten all the curves


class Effort(NamedTuple):
    """The sizes that `--full` changes."""

    sizes: Sequence[int]  # N in ME-ACD's convergence studies
    n_test: int
    mlp_rates: Sequence[float]
    tree_rates: Sequence[float]
    tree_depths: Sequence[int]
    n_trees: int
    seeds: int  # of the networks' designs, and of the hybrid's
    borehole_seeds: int


QUICK = Effort((100, 250, 500, 1000, 2000), 20_000, (0.1, 0.01, 0.02), (0.1,), (5,), 100, 1, 7)
# Of the paper's rates for boosting, those under 0.01 are left out: 500 trees are too few for them to converge.
FULL = Effort(range(100, 2001, 100), 100_000, meacd.LEARNING_RATES, meacd.LEARNING_RATES[:6], (2, 3, 4, 5), 500, 5, 100)


def print_table(title: str, rows: Sequence[dict[str, Any]]) -> None:
    """One line for each row, under the first row's keys."""
    table = [list(rows[0])]
    for row in rows:
        cells = [row.get(key, "") for key in rows[0]]
        table.append([f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in cells])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.rjust, cells, widths)) for cells in table]
    tqdm.write("\n".join(["", title, *lines]))


def plot_table(ax: Any, rows: Sequence[dict[str, Any]], x: str, keys: Iterable[str], **settings: Any) -> None:
    """One curve against the column x for each of the keys that the rows have."""
    for key in keys:
        if key in rows[0]:
            ax.plot([row[x] for row in rows], [max(row[key], FLOOR) for row in rows], "o-", label=key)
    ax.set(xlabel=x, **settings)
    ax.legend(fontsize="small")


def save(figure: Any, path: Path) -> None:
    figure.savefig(path, dpi=110)
    plt.close(figure)
    tqdm.write(f"wrote {path}")


def uniform_points(bounds: Iterable[tuple[float, float]], n: int, seed: int = 0) -> Array:
    low, high = np.transpose(list(bounds))
    return np.random.default_rng(seed).uniform(low, high, (n, len(low)))


def relative_rms(predicted: Array, y: Array) -> float:
    return float(np.sqrt(np.mean((predicted.reshape(y.shape) - y) ** 2)) / y.std())


# ME-ACD

THETA = 0.85  # section 4
N_VALIDATION = 10_000  # points on which the boosted trees' settings are chosen; the paper takes 100,000


def step(x: Array) -> Array:
    """Eq. 7."""
    return np.where(x[:, 0] < 0.5, -1.0, 1.0)


def front(x: Array) -> Array:
    """Eq. 28."""
    return 10 * np.tanh(10 * (x[:, 0] - 0.5))


def hyperplane(x: Array) -> Array:
    """Eq. 31."""
    return np.where(x[:, 0] + 0.3 * x[:, 1] > 0.5, 1.0, -1.0)


def hypersphere(x: Array) -> Array:
    """Eq. 32."""
    return np.where(((x - 0.5) ** 2).sum(1) < 0.25**2, 1.0, -1.0)


def multiple(x: Array) -> Array:
    """Eq. 33."""
    regions = [(x**2).sum(1) < 0.25**2, x[:, 0] < 0.5 - 0.3 * x[:, 1], ((x - 1) ** 2).sum(1) > 0.3**2]
    return np.select(regions, [3.0, 2.0, 1.0], 0.0)


def partial(x: Array) -> Array:
    """Eq. 34."""
    return step(x) * (0.5 * x[:, 1] - 0.25)


def bifurcation(t: float) -> Function:
    """Eq. 35."""
    return lambda x: (1 + x[:, 1]) * np.tanh(0.5 * (3 * x[:, 0] - 1) * (1 + x[:, 1]) * t)


def genz(x: Array) -> Array:
    """Eq. 37."""
    return np.where((x > 0.5).any(1), 0.0, np.exp(x.sum(1)))


class Study(NamedTuple):
    function: Function
    settings: dict[str, Any]  # where the paper's table differs from the defaults of fit_meacd
    region: Function | None = None  # the true element, where there is one
    chaos_degree: int = 20


JUMPS = {f.__name__: Study(f, {"degree": (0, 0)}, f) for f in (hyperplane, hypersphere, multiple)}  # Table 1
PARTIAL = {"partial": Study(partial, {}, step)}  # Table 2
BIFURCATIONS = {f"bif-{t}": Study(bifurcation(t), {"n_connect": 10}) for t in (1, 10, 1000)}  # Table 3
GENZ = Study(genz, {"n_elements": (1, 5), "n_neighbors": (15, 25), "n_connect": 30}, chaos_degree=10)  # Table 4


class Sweep:
    """The paper's classifier, over the given learning rates."""

    def __init__(self, rates: Sequence[float]) -> None:
        self.rates = rates

    def fit(self, x: Array, labels: Any) -> None:
        self.predict_proba = meacd.select_mlp(x, labels, 0, self.rates).predict_proba


def published(study: Study, x: Array, effort: Effort) -> meacd.PiecewiseModel:
    return meacd.fit_meacd(x, study.function(x), classifier=Sweep(effort.mlp_rates), **study.settings)


def plain_chaos(x: Array, y: Array, max_degree: int) -> meacd.LocalModel:
    """PC: the best single polynomial."""
    return meacd.local_model(meacd.design_matrix(x, max_degree), y, x.shape[1], (0, max_degree))


def boosted_trees(function: Function, x: Array, effort: Effort) -> Function:
    """GBT: the learning rate, depth and number of trees that do best on a validation set (section 4)."""
    from sklearn.ensemble import GradientBoostingRegressor

    x_validation = uniform_points([(0, 1)] * x.shape[1], N_VALIDATION, seed=1)
    y_validation = function(x_validation)
    best_score = -np.inf
    for rate, depth in itertools.product(effort.tree_rates, effort.tree_depths):
        model = GradientBoostingRegressor(learning_rate=rate, max_depth=depth, warm_start=True, random_state=0)
        for n_trees in range(100, effort.n_trees + 1, 100):
            model.set_params(n_estimators=n_trees).fit(x, function(x))
            score = model.score(x_validation, y_validation)
            if score > best_score:
                best_score = score
                best = copy.deepcopy(model)
    return best.predict


def compare_methods(study: Study, N: int, d: int, effort: Effort) -> dict[str, Any]:
    """Section 4's figures for one design: the mean squared error E, and E_θ on the share V_θ of the points kept."""
    x = meacd.sobol_design(N, [stats.uniform()] * d)
    x_test = uniform_points([(0, 1)] * d, effort.n_test)
    y = study.function(x)

    def squares(predict: Function) -> Array:
        predicted = np.concatenate([predict(part) for part in np.array_split(x_test, 20)])
        return (predicted - study.function(x_test)) ** 2

    chaos = plain_chaos(x, y, study.chaos_degree)
    row = {"N": N, "PC degree": chaos.degree, "PC": squares(chaos.__call__).mean()}
    if importlib.util.find_spec("sklearn"):
        row["GBT"] = squares(boosted_trees(study.function, x, effort)).mean()
    model = published(study, x, effort)
    probabilities = model.probabilities(x_test)
    kept = probabilities.max(axis=1) >= THETA
    errors = squares(model.predict)
    row["ME-ACD"] = errors.mean()
    row["elements"] = len(model.models)
    row["E_θ"] = errors[kept].mean() if kept.any() else np.nan
    row["V_θ"] = kept.mean()
    if study.region:  # F: the share of points whose element lies mostly in their true region
        counts = stats.contingency.crosstab(probabilities.argmax(axis=1), study.region(x_test)).count
        row["F"] = counts.max(axis=1).sum() / len(x_test)
    row["MEACD()"] = squares(meacd.MEACD().fit(x, y).predict).mean()
    return row


def convergence(studies: dict[str, Study], path: Path, effort: Effort) -> None:
    """Figures 6 to 9, 11 and 12."""
    figure, panels = plt.subplots(len(studies), 4, figsize=(16, 3.2 * len(studies)), layout="constrained")
    for axes, (name, study) in zip(np.atleast_2d(panels), studies.items(), strict=True):
        rows = [compare_methods(study, N, 2, effort) for N in tqdm(effort.sizes, name, leave=False)]
        reported = " (the paper: V_θ about 0.9, F about 0.99)" if name in JUMPS else ""
        print_table(f"{name}: mean squared errors, with {len(effort.mlp_rates)} learning rates{reported}", rows)
        plot_table(axes[0], rows, "N", ["ME-ACD", "PC", "MEACD()", "GBT"], yscale="log", ylabel="E", title=name)
        plot_table(axes[1], rows, "N", ["E_θ"], yscale="log")
        plot_table(axes[2], rows, "N", ["V_θ", "F"])
        plot_table(axes[3], rows, "N", ["PC degree"])
    save(figure, path)


def one_dimension(folder: Path, effort: Effort) -> None:
    """Figures 1, 4 and 10."""
    figure, axes = plt.subplots(2, 4, figsize=(15, 6.5), layout="constrained")
    x = np.linspace(0, 1, 2000)[:, None]
    runs = np.linspace(0, 1, 50)[:, None]
    nodes, weights = np.polynomial.legendre.leggauss(1000)
    chaos = np.polynomial.Legendre.fit(nodes, np.sign(nodes), 150, w=np.sqrt(weights))  # monomials cannot reach 150
    pieces = published(Study(step, {}), runs, effort)
    for ax, y, title in (axes[0, 0], chaos(2 * x - 1), "1a: degree 150"), (axes[1, 0], pieces.predict(x), "1b: ME-ACD"):
        ax.plot(x, y, x, step(x), "k--")
        ax.set(xlabel="x", title=f"Figure {title}")
    for row, function in zip(axes, (step, front), strict=True):
        f = function(runs)
        slopes = meacd.gradients(runs, f, meacd.nearest_neighbors(np.c_[runs, f], 5), (3, 5))
        colours = [f"C{label}" for label in published(Study(function, {}), runs, effort).labels]
        row[1].scatter(runs, f, c=colours)
        row[1].set(xlabel="x", ylabel="f", title="Figure 4: the space F")
        row[2].scatter(f, slopes, c=colours)
        row[2].set(xlabel="f", ylabel="df/dx", title="Figure 4: the space D")
    for name, study in BIFURCATIONS.items():
        axes[0, 3].plot(x, study.function(np.c_[x, np.ones_like(x)]), label=name)
    axes[0, 3].set(xlabel="x1", title="Figure 10: x2 = 1")
    axes[0, 3].legend()
    axes[1, 3].remove()
    save(figure, folder / "meacd_one_dimension.png")


def sampling(folder: Path) -> None:
    """Figure 2."""
    laws = [stats.uniform(1, 0.5), stats.norm(10, 5)]
    monte_carlo = meacd.from_unit_cube(uniform_points([(0, 1)] * 2, 500), laws)
    designs = {"Monte Carlo": monte_carlo, "Sobol": meacd.sobol_design(500, laws)}
    figure, axes = plt.subplots(2, 2, figsize=(8, 7), layout="constrained")
    for (left, right), (name, p) in zip(axes, designs.items(), strict=True):
        left.plot(*meacd.to_unit_cube(p, laws).T, ".")
        left.set(xlabel="x1", ylabel="x2", title=f"Figure 2: {name} in X")
        right.plot(*p.T, ".")
        right.set(xlabel="p1", ylabel="p2", title=f"Figure 2: {name} in P")
    save(figure, folder / "meacd_sampling.png")


def partitions(folder: Path, effort: Effort) -> None:
    """Figure 5."""
    figure, axes = plt.subplots(1, 3, figsize=(12, 4), layout="constrained")
    x = meacd.sobol_design(1000, [stats.uniform()] * 2)
    for ax, (name, study) in zip(axes, JUMPS.items(), strict=True):
        ax.scatter(*x.T, c=[f"C{label}" for label in published(study, x, effort).labels], s=10)
        ax.set(xlabel="x1", ylabel="x2", title=f"Figure 5: {name}")
    save(figure, folder / "meacd_partitions.png")


def overview(folder: Path) -> None:
    """The README's picture."""

    def simulator(X: Array) -> Array:
        return np.where(X[:, 1] > 0.5 + 0.2 * np.sin(6 * X[:, 0]), 2 + X[:, 0] * X[:, 1], np.cos(3 * X[:, 0]))

    X = meacd.sample(300, [(0, 1)] * 2, seed=0)
    pixels = np.dstack(np.meshgrid(*[np.linspace(0, 1, 300)] * 2)).reshape(-1, 2)
    images = {
        "The simulator, and 300 runs": simulator(pixels),
        "One polynomial": plain_chaos(X, simulator(X), 20)(pixels),
        "ME-ACD": meacd.MEACD().fit(X, simulator(X)).predict(pixels),
    }
    figure, axes = plt.subplots(1, 3, figsize=(8, 3.1), layout="constrained")
    for ax, (title, y) in zip(axes, images.items(), strict=True):
        ax.imshow(y.reshape(300, 300), origin="lower", extent=(0, 1, 0, 1), vmin=-1, vmax=3)
        ax.set(title=title, xticks=[], yticks=[])
    axes[0].plot(*X.T, "w.", markersize=2)
    save(figure, folder / "meacd_overview.png")


def meacd_examples(folder: Path, effort: Effort) -> None:
    overview(folder)
    one_dimension(folder, effort)
    sampling(folder)
    partitions(folder, effort)
    for title, studies in {"jumps": JUMPS, "partial": PARTIAL, "bifurcations": BIFURCATIONS}.items():
        convergence(studies, folder / f"meacd_{title}.png", effort)


def genz_table() -> None:
    """Table 5. At this size the boosted trees are tried at one rate and depth only."""
    here = compare_methods(GENZ, 50_000, 5, FULL._replace(tree_rates=(0.2,), tree_depths=(5,)))
    paper = {"PC degree": 9, "PC": 0.154158, "GBT": 0.017374, "ME-ACD": 0.020629, "E_θ": 0.001821, "V_θ": 0.99651}
    print_table("Table 5: Genz function, d = 5", [{"": "here"} | here, {"": "the paper"} | paper])


# Nested GP. The slides give no formulas for their two examples, so these codes are stand-ins of our own.

THREE_CODES = [
    Code("y1", lambda x: np.sin(3.5 * x) + 0.6 * x, ("x",)),
    Code("y2", lambda y1: np.cos(3 * y1) + 1 / (1 + 4 * y1**2), ("y1",)),
    Code("y3", lambda y2: np.sin(2.8 * y2) * np.exp(-0.3 * y2) + 0.2 * y2, ("y2",)),
]
BLAST_TIMES = np.linspace(0, 4e-3, 100)  # s
CHARGE = {"charge_radius": (0.04, 0.06), "dilatation": (0.7, 1.3), "magnitude": (0.8, 1.2), "attenuation": (1, 2)}
TANK = {"radius": (0.8, 1.2), "thickness": (0.02, 0.04), "shell_modulus": (180e9, 220e9), "tap_modulus": (70e9, 130e9)}
STEEL_DENSITY = 7800  # kg/m³
POISSON_RATIO = 0.3
DAMPING = 0.05  # of critical
DESIGNS = {"Clustering-based": "clustering", "Chained I-optimal": "chained", "Best I-optimal": "best"}


def detonation(charge_radius: Array, dilatation: Array, magnitude: Array, attenuation: Array) -> Array:
    """A Friedlander wave (Pa) with a finite rise time, (n, 100)."""
    size = charge_radius / 0.05
    phase = BLAST_TIMES / (1e-3 * dilatation * size)[:, None]
    shape = (1 - np.exp(-phase / 0.08)) * (1 - phase) * np.exp(-attenuation[:, None] * phase)
    return (4e6 * magnitude * size**2)[:, None] * shape


def tank(pressure: Array, radius: Array, thickness: Array, shell_modulus: Array, tap_modulus: Array) -> Array:
    """The peak stress (MPa) in a spherical shell with a breathing mode and a slower tap mode, by Duhamel's integral."""
    breathing = np.sqrt(2 * shell_modulus / (STEEL_DENSITY * (1 - POISSON_RATIO))) / radius
    tap = 0.6 * breathing * np.sqrt(tap_modulus / shell_modulus)
    times = np.linspace(0, BLAST_TIMES[-1], 793)  # eight steps between two samples
    load = np.array([np.interp(times, BLAST_TIMES, history) for history in pressure])
    root = np.sqrt(1 - DAMPING**2)
    response = np.zeros_like(load)
    for weight, frequency in (0.8, breathing), (0.2, tap):
        decay = np.exp(frequency[:, None] * (1j * root - DAMPING) * times)
        integral = cumulative_trapezoid(load / decay, times, initial=0)
        response += weight * frequency[:, None] / root * (decay * integral).imag
    return 1e-6 * radius / (2 * thickness) * np.abs(response).max(axis=1)


def compare_designs(title: str, bounds: Bounds, codes: list[Code], sizes: Sequence[int], seeds: int) -> Any:
    """Error against cost for the blind box and the three designs, and how Best shares its runs among the codes.

    A size is a cost, counted in runs of the whole network. Returns a figure whose first axes are left free.
    """
    whole = sum(code.cost for code in codes)

    def simulate(*columns: Array) -> Array:
        return nested_gp.run_network(codes, nested_gp.by_name(list(bounds), np.transpose(columns)))[codes[-1].name]

    def history(strategy: str, seed: int) -> list[nested_gp.Network]:
        """The network as it stood at each size."""
        seen: dict[float, nested_gp.Network] = {}
        budget = whole * (sizes[-1] - sizes[0])
        nested_gp.fit_nested_gp(bounds, codes, sizes[0], budget, strategy, seed, watch=seen.__setitem__)
        return [seen[max(cost for cost in seen if cost <= whole * size)] for size in sizes]

    def error(network: nested_gp.Network) -> float:
        y_hat = [nested_gp.predict(network, part, M=20)[0] for part in np.array_split(X_test, 10)]
        return relative_rms(np.concatenate(y_hat), y_test)

    X_test = uniform_points(bounds.values(), 300)
    y_test = simulate(*X_test.T)
    blind = [Code("y", simulate, list(bounds))]
    histories = {}
    for label, strategy in tqdm(DESIGNS.items(), title, leave=False):
        histories[label] = [history(strategy, seed) for seed in range(seeds)]
    rows = []
    for i, size in enumerate(sizes):
        boxes = [nested_gp.fit_nested_gp(bounds, blind, size, seed=seed) for seed in range(seeds)]
        row = {"cost": whole * size, "Blind-box": np.median([error(box) for box in boxes])}
        for label in DESIGNS:
            row[label] = np.median([error(networks[i]) for networks in histories[label]])
        for code in codes:
            gps: list[Any] = [networks[i].nodes[code.name] for networks in histories["Best I-optimal"]]
            row[code.name] = np.mean([len(gp.X) for gp in gps])
        rows.append(row)
    print_table(f"{title}: RMS error over standard deviation, and Best's runs of each code", rows)
    figure, axes = plt.subplots(1, 3, figsize=(13, 3.8), layout="constrained")
    plot_table(axes[1], rows, "cost", ["Blind-box", *DESIGNS], yscale="log", title="RMS error over standard deviation")
    plot_table(axes[2], rows, "cost", [code.name for code in codes], title="Runs of each code under Best I-optimal")
    return figure


def nested_gp_examples(folder: Path, effort: Effort) -> None:
    """The slides' analytical and industrial examples."""
    figure = compare_designs("Three codes", {"x": (-1, 1)}, THREE_CODES, range(8, 29, 4), effort.seeds)
    values = nested_gp.run_network(THREE_CODES, {"x": np.linspace(-1, 1, 400)[:, None]})
    for code in THREE_CODES:
        figure.axes[0].plot(values["x"], values[code.name], label=code.name)
    figure.axes[0].set(xlabel="x", title="y = y3(y2(y1(x))), stand-in codes")
    figure.axes[0].legend()
    save(figure, folder / "nested_gp_three_codes.png")

    codes = [Code("pressure", detonation, tuple(CHARGE), cost=10), Code("stress", tank, ("pressure", *TANK), cost=1)]
    sizes = [20, 30, 40, 60] if effort is FULL else [20, 30, 40]
    figure = compare_designs("Blast and tank", CHARGE | TANK, codes, sizes, effort.seeds)
    figure.axes[0].plot(1e3 * BLAST_TIMES, 1e-6 * detonation(*uniform_points(CHARGE.values(), 8).T).T)
    figure.axes[0].set(xlabel="time (ms)", ylabel="pressure (MPa)", title="Outputs of the stand-in detonation code")
    save(figure, folder / "nested_gp_blast.png")


# Tree-based composed functions

BOREHOLE_RANGES = [(63070, 115600), (990, 1110), (63.1, 116), (700, 820), (1120, 1680), (9855, 12045)]
BOREHOLE_LAWS = [stats.norm(0.1, 0.0161812), stats.norm(7.71, 1.0056)]
BOREHOLE_LAWS += [stats.uniform(low, high - low) for low, high in BOREHOLE_RANGES]
LINEAR_TREE = (((((((0, 1), 2), 3), 4), 5), 6), 7)
BOREHOLE_SLIDES = [  # runs, and the 90% band of the error, for ranks 1 to 7
    (88, 2.4e-2, 2.7e-2),
    (308, 1.4e-3, 1.4e-2),
    (660, 1.8e-5, 4.9e-5),
    (1144, 2.9e-6, 3.5e-6),
    (1760, 5.2e-7, 6.1e-7),
    (2508, 9.0e-8, 1.3e-7),
    (3388, 5.7e-8, 9.2e-8),
]


def borehole(X: Array) -> Array:
    x1, x2, x3, x4, x5, x6, x7, x8 = X.T
    log_ratio = x2 - np.log(x1)
    return 2 * np.pi * x3 * (x4 - x6) / (log_ratio * (1 + 2 * x7 * x3 / (log_ratio * x1**2 * x8) + x3 / x5))


def recorded_tbcf(y: Function, *settings: Any, **options: Any) -> tuple[Function, Array]:
    """The reference's ŷ, and every point at which it ran y."""
    batches = []

    def recorded(X: Array) -> Array:
        batches.append(X)
        return y(X)

    return tbcf.fit_tbcf(recorded, *settings, **options), np.vstack(batches)


def tbcf_examples(folder: Path, effort: Effort) -> None:
    """The slides' borehole table, whose errors are relative to the norm of y, and their two designs."""
    X_test = meacd.from_unit_cube(uniform_points([(0, 1)] * 8, 10_000), BOREHOLE_LAWS)
    y_test = borehole(X_test)

    def error(y_hat: Function) -> float:
        return float(np.linalg.norm(y_hat(X_test) - y_test) / np.linalg.norm(y_test))

    figure, ax = plt.subplots(figsize=(6, 4), layout="constrained")
    ax.fill_between(*np.transpose(BOREHOLE_SLIDES), color="0.7", label="the slides' 90% band")
    band = "{:.1e} to {:.1e}".format
    rows = []
    for rank, (runs, low, high) in enumerate(tqdm(BOREHOLE_SLIDES, "borehole", leave=False), 1):
        ranks = {tuple(range(k)): rank for k in range(1, 8)}  # only the first leaf is reduced, and the inner nodes
        errors = []
        for seed in range(effort.borehole_seeds):
            y_hat, X = recorded_tbcf(borehole, BOREHOLE_LAWS, LINEAR_TREE, ranks, 10, seed=seed)
            errors.append(error(y_hat))
        ax.loglog([len(X)] * len(errors), errors, "C0.", label="given tree, rank and degree" if rank == 1 else None)
        row = {"rank": rank, "slides: runs": runs, "slides: 90% band": band(low, high)}
        rows.append(row | {"here: runs": len(X), "here: 90% band": band(*np.quantile(errors, [0.05, 0.95]))})
    print_table(f"Borehole, linear tree of degree 10, {effort.borehole_seeds} seeds", rows)
    grown = [tbcf.TBCF(borehole, BOREHOLE_LAWS).fit(tol=10.0**-k) for k in range(1, 9)]
    ax.loglog([m.n_runs_ for m in grown], [error(m.predict) for m in grown], "C1o", label="TBCF, given a tolerance")
    ax.set(xlabel="runs, validation included", ylabel="‖y − ŷ‖ / ‖y‖", title="Borehole: one dot per fit")
    ax.legend(loc="upper right", fontsize="small")
    save(figure, folder / "tbcf_borehole.png")

    _, asked = recorded_tbcf(lambda X: np.exp(X.prod(axis=1)), [stats.uniform(-1, 2)] * 2, (0, 1), 3, 10, seed=1)
    designs = {"Space-filling": 2 * meacd.sobol(len(asked), 2) - 1, "Goal-oriented": asked}
    figure, axes = plt.subplots(1, 2, figsize=(7, 3.7), layout="constrained")
    for ax, (title, X) in zip(axes, designs.items(), strict=True):
        ax.plot(*X.T, "o", markersize=4)
        ax.set(title=f"{title}, {len(X)} runs", xlabel="x1", ylabel="x2", xlim=(-1.05, 1.05), ylim=(-1.05, 1.05))
    save(figure, folder / "tbcf_designs.png")


# The hybrid that the slides leave open: a Gaussian process on a tree


def three_pairs(X: Array) -> Array:
    """A sum of functions of the inputs (0, 3), (1, 5) and (2, 4), on [-1, 1]."""
    return np.sin(2 * X[:, 0] * X[:, 3] + X[:, 0]) + np.exp(-((X[:, 1] - X[:, 5]) ** 2)) + np.log(3 + X[:, 2] * X[:, 4])


def draw_tree(ax: Any, node: Any, leaves: list[int]) -> tuple[float, float]:
    """Draw a node above its sons, with its leaves after those drawn so far. Returns its place."""
    if not isinstance(node, tuple):
        leaves.append(node)
        ax.text(len(leaves), -0.1, f"$x_{{{node}}}$", ha="center", va="top")
        return len(leaves), 0
    sons = np.array([draw_tree(ax, son, leaves) for son in node])
    x = sons[:, 0].mean()
    height = sons[:, 1].max() + 1
    for son_x, son_height in sons:
        ax.plot([son_x, son_x, x], [son_height, height, height], "k")
    return x, height


def hybrid_examples(folder: Path, effort: Effort) -> None:
    """Error against runs for `GP`, `TBCF` and the reference's plain GP, and the tree that `GP` found."""
    box = [(-1.0, 1.0)] * 6
    X_test = uniform_points(box, 2000)
    rows = []
    for n in tqdm([60, 120, 240, 480], "hybrid", leave=False):
        errors = []
        for seed in range(effort.seeds):
            X = meacd.sample(n, box, seed=seed)
            gp = nested_gp.GP().fit(X, three_pairs(X))
            plain = nested_gp.GaussianProcess(X, three_pairs(X)[:, None])
            tensor = tbcf.TBCF(three_pairs, box, seed=seed).fit(tol=0, budget=n)
            predictions = [plain.mean(X_test), gp.predict(X_test), tensor.predict(X_test)]
            errors.append([relative_rms(predicted, three_pairs(X_test)) for predicted in predictions])
        rows.append({"runs": n} | dict(zip(["plain GP", "GP", "TBCF"], np.median(errors, axis=0), strict=True)))
    print_table(f"Three hidden pairs: RMS error over standard deviation. GP's tree is {gp.tree_}", rows)
    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.6), layout="constrained")
    plot_table(left, rows, "runs", ["plain GP", "GP", "TBCF"], yscale="log", title="RMS error over standard deviation")
    draw_tree(right, gp.tree_, [])
    right.set(title="GP's tree; the true pairs are 0-3, 1-5, 2-4", xticks=[], yticks=[], frame_on=False)
    save(figure, folder / "hybrid.png")


def main() -> None:
    parts = {"meacd": meacd_examples, "nested_gp": nested_gp_examples, "tbcf": tbcf_examples, "hybrid": hybrid_examples}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("method", nargs="?", choices=[*parts, "genz"], help="default: all but genz")
    parser.add_argument("--full", action="store_true", help="the published sizes, all learning rates, more seeds")
    parser.add_argument("--folder", type=Path, default=Path("figures"), help="where the figures go")
    options = parser.parse_args()
    if options.method == "genz":
        return genz_table()
    options.folder.mkdir(parents=True, exist_ok=True)
    for name in [options.method] if options.method else parts:
        parts[name](options.folder, FULL if options.full else QUICK)


if __name__ == "__main__":
    main()
