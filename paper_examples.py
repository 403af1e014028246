"""Recompute the tables and figures of the two documents.

    python paper_examples.py                 all three methods, at reduced sizes
    python paper_examples.py meacd --full    one method, at the published sizes
    python paper_examples.py genz            Table 5 of the ME-ACD paper (N = 50,000)

Tables are printed, and figures are written to ./figures.
"""

import argparse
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

Array = NDArray[np.floating]


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    table = [list(header), *([f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    tqdm.write("\n".join(["", title, *("  ".join(map(str.rjust, row, widths)) for row in table)]))


def save(figure: Any, path: Path) -> None:
    figure.savefig(path, dpi=110)
    plt.close(figure)
    tqdm.write(f"wrote {path}")


# ME-ACD


class Study(NamedTuple):
    function: Callable[[Array], Array]
    settings: dict[str, Any]
    region: Callable[[Array], Array] | None = None  # the true element, where there is one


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
    return np.where(x[:, 0] >= 0.5, 1.0, -1.0) * (0.5 * x[:, 1] - 0.25)


def bifurcation(t: float) -> Callable[[Array], Array]:
    """Eq. 35."""
    return lambda x: (1 + x[:, 1]) * np.tanh(0.5 * (3 * x[:, 0] - 1) * (1 + x[:, 1]) * t)


def genz(x: Array) -> Array:
    """Eq. 37."""
    return np.where((x > 0.5).any(1), 0.0, np.exp(x.sum(1)))


JUMPS = {f.__name__: Study(f, {"degree": (0, 0)}, f) for f in (hyperplane, hypersphere, multiple)}  # Table 1
PARTIAL = {"partial": Study(partial, {}, lambda x: 1.0 * (x[:, 0] >= 0.5))}  # Table 2
BIFURCATIONS = {f"bif-{t}": Study(bifurcation(t), {"n_connect": 10}) for t in (1, 10, 1000)}  # Table 3


class ShortSweep:
    """The paper's classifier with 3 of its 21 learning rates."""

    def fit(self, x: Array, labels: Any) -> None:
        self.network = meacd.select_mlp(x, labels, seed=0, rates=(0.1, 0.01, 0.02))

    def predict_proba(self, x: Array) -> Array:
        return self.network.predict_proba(x)


def fit_published(study: Study, x: Array, full: bool) -> meacd.MEACD:
    model = meacd.MEACD([(0, 1)] * x.shape[1], "paper", classifier=None if full else ShortSweep(), **study.settings)
    return model.fit(x, study.function(x))


def plain_chaos(x: Array, y: Array, max_degree: int, x_test: Array) -> tuple[int, Array]:
    """The degree of the best single polynomial, and its predictions."""
    model = meacd.local_model(meacd.design_matrix(x, max_degree), y, x.shape[1], (0, max_degree))
    return model.degree, np.concatenate([model(part) for part in np.array_split(x_test, 20)])


def errors(model: meacd.MEACD, x: Array, y: Array) -> list[float]:
    """E, E_θ and V_θ at θ = 0.85."""
    squares, kept = (model.predict(x) - y) ** 2, model.confidence(x) >= 0.85
    return [squares.mean(), squares[kept].mean() if kept.any() else np.nan, kept.mean()]


def accuracy(model: meacd.MEACD, x: Array, truth: Array) -> float:
    """F: the share of points whose element lies mostly in their true region."""
    return stats.contingency.crosstab(model.element(x), truth).count.max(1).sum() / len(x)


def convergence(name: str, study: Study, axes: Any, full: bool) -> None:
    """One row of Figures 6 to 9, 11 and 12."""
    sizes = [*range(100, 2001, 100)] if full else [100, 250, 500, 1000, 2000]
    x_test = np.random.default_rng(0).random((100_000 if full else 30_000, 2))
    y_test = study.function(x_test)
    rows: list[Any] = []
    for n in tqdm(sizes, desc=name, leave=False):
        x = meacd.sample(n, [(0, 1)] * 2)
        y, published = study.function(x), fit_published(study, x, full)
        degree, chaos = plain_chaos(x, y, 20, x_test)
        F = accuracy(published, x_test, study.region(x_test)) if study.region else np.nan
        ours = errors(meacd.MEACD([(0, 1)] * 2).fit(x, y), x_test, y_test)
        row = [np.mean((chaos - y_test) ** 2), *errors(published, x_test, y_test), F, *ours]
        rows.append([n, degree, published.n_elements_, *row])
    header = ["N", "PC degree", "elements", "PC E", "E", "E_θ", "V_θ", "F", "default E", "default E_θ", "default V_θ"]
    reported = " (the paper: V_θ about 0.9, F about 0.99)" if name in JUMPS else ""
    print_table(f"{name}, with {21 if full else 3} learning rates{reported}", header, rows)
    N, degrees, _, chaos_E, E, E_theta, V, F_all, our_E, our_E_theta, our_V = np.transpose(rows)
    axes[0].loglog(N, np.c_[E, our_E, chaos_E], "o-", label=["as published", "default", "plain chaos"])
    axes[1].loglog(N, np.maximum(np.c_[E_theta, our_E_theta], 1e-16), "o-")
    axes[2].semilogx(N, np.c_[V, our_V], "o-", label=["V_θ, as published", "V_θ, default"])
    if study.region:
        axes[2].semilogx(N, F_all, "x--", color="C0", label="F, as published")
    axes[3].semilogx(N, degrees, "o-", color="C2")
    for ax, label in zip(axes, ["E", "E_θ (at least 1e-16)", "share", "degree of plain chaos"], strict=True):
        ax.set(xlabel="N", ylabel=label, title=name)
    axes[0].legend()
    axes[2].legend()


def one_dimension(folder: Path, full: bool) -> None:
    """Figures 1, 4 and 10."""
    step, tanh = (lambda x: np.where(x[:, 0] < 0.5, -1.0, 1.0)), (lambda x: 10 * np.tanh(10 * (x[:, 0] - 0.5)))
    figure, axes = plt.subplots(2, 4, figsize=(15, 6.5), layout="constrained")
    x, (nodes, weights) = np.linspace(0, 1, 2000)[:, None], np.polynomial.legendre.leggauss(1000)
    chaos = np.polynomial.Legendre.fit(nodes, np.sign(nodes), 150, w=np.sqrt(weights))  # monomials cannot reach 150
    few = np.linspace(0, 1, 50)[:, None]
    pieces = fit_published(Study(step, {}), few, full).predict(x)
    for ax, y, title in (axes[0, 0], chaos(2 * x - 1), "1a: degree 150"), (axes[1, 0], pieces, "1b: two elements"):
        ax.plot(x, y, x, step(x), "k--")
        ax.set(xlabel="x", title=f"Figure {title}")
    for row, function in zip(axes, (step, tanh), strict=True):
        f, labels = function(few), fit_published(Study(function, {}), few, full).labels_
        row[1].scatter(few, f, c=labels, cmap="tab10", vmax=10)
        row[1].set(xlabel="x", ylabel="f", title="Figure 4: the space F")
        row[2].scatter(f, meacd.gradients(few, f[:, None], (3, 5)), c=labels, cmap="tab10", vmax=10)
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
    designs = {"Monte Carlo": meacd.from_unit_cube(np.random.default_rng(0).random((500, 2)), laws)}
    figure, axes = plt.subplots(2, 2, figsize=(8, 7), layout="constrained")
    for (left, right), (name, p) in zip(axes, (designs | {"Sobol": meacd.sample(500, laws)}).items(), strict=True):
        left.plot(*meacd.to_unit_cube(p, laws).T, ".")
        left.set(xlabel="x1", ylabel="x2", title=f"Figure 2: {name} in X")
        right.plot(*p.T, ".")
        right.set(xlabel="p1", ylabel="p2", title=f"Figure 2: {name} in P")
    save(figure, folder / "meacd_sampling.png")


def partitions(folder: Path, full: bool) -> None:
    """Figure 5."""
    figure, axes = plt.subplots(1, 3, figsize=(12, 4), layout="constrained")
    x = meacd.sample(1000, [(0, 1)] * 2)
    for ax, (name, study) in zip(axes, JUMPS.items(), strict=True):
        ax.scatter(*x.T, c=fit_published(study, x, full).labels_, s=10, cmap="tab10", vmax=10)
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
        "One polynomial": plain_chaos(X, simulator(X), 20, pixels)[1],
        "ME-ACD": meacd.MEACD().fit(X, simulator(X)).predict(pixels),
    }
    figure, axes = plt.subplots(1, 3, figsize=(8, 2.9), layout="constrained")
    for ax, (title, y) in zip(axes, images.items(), strict=True):
        ax.imshow(y.reshape(300, 300), origin="lower", extent=(0, 1, 0, 1), vmin=-1, vmax=3)
        ax.set(title=title, xticks=[], yticks=[])
    axes[0].plot(*X.T, "w.", markersize=2)
    save(figure, folder / "meacd_overview.png")


def meacd_examples(folder: Path, full: bool) -> None:
    overview(folder)
    one_dimension(folder, full)
    sampling(folder)
    partitions(folder, full)
    for title, studies in {"jumps": JUMPS, "partial": PARTIAL, "bifurcations": BIFURCATIONS}.items():
        figure, axes = plt.subplots(len(studies), 4, figsize=(16, 3.2 * len(studies)), layout="constrained")
        for row, (name, study) in zip(np.atleast_2d(axes), studies.items(), strict=True):
            convergence(name, study, row, full)
        save(figure, folder / f"meacd_{title}.png")


def genz_table() -> None:
    """Table 5, with the settings of Table 4."""
    x, x_test = meacd.sample(50_000, [(0, 1)] * 5), np.random.default_rng(0).random((100_000, 5))
    y_test, study = genz(x_test), Study(genz, {"n_elements": (1, 5), "n_neighbors": (15, 25), "n_connect": 30})
    with tqdm(total=3, desc="Genz: default, as published, plain chaos", leave=False) as progress:
        ours = errors(meacd.MEACD([(0, 1)] * 5).fit(x, genz(x)), x_test, y_test)
        progress.update()
        published = errors(fit_published(study, x, full=True), x_test, y_test)
        progress.update()
        degree, chaos = plain_chaos(x, genz(x), 10, x_test)
    rows = [
        ["plain chaos, the paper (degree 9)", 0.15415751, "", ""],
        [f"plain chaos, here (degree {degree})", np.mean((chaos - y_test) ** 2), "", ""],
        ["boosted trees, the paper", 0.01737417, "", ""],
        ["ME-ACD, the paper", 0.02062906, 0.00182077, 0.99651],
        ["ME-ACD as published, here", *published],
        ["ME-ACD default, here", *ours],
    ]
    print_table("Table 5: Genz function, d = 5, N = 50,000", ["", "E", "E_θ", "V_θ"], rows)


# Nested GP. The slides give no formulas for their two examples, so these codes are stand-ins of our own.

THREE_CODES = [
    nested_gp.Code("y1", lambda x: np.sin(3.5 * x) + 0.6 * x, ("x",)),
    nested_gp.Code("y2", lambda y1: np.cos(3 * y1) + 1 / (1 + 4 * y1**2), ("y1",)),
    nested_gp.Code("y3", lambda y2: np.sin(2.8 * y2) * np.exp(-0.3 * y2) + 0.2 * y2, ("y2",)),
]
BLAST_TIMES = np.linspace(0, 4e-3, 100)  # s
CHARGE = {"charge_radius": (0.04, 0.06), "dilatation": (0.7, 1.3), "magnitude": (0.8, 1.2), "attenuation": (1, 2)}
TANK = {"radius": (0.8, 1.2), "thickness": (0.02, 0.04), "shell_modulus": (180e9, 220e9), "tap_modulus": (70e9, 130e9)}


def detonation(charge_radius: Array, dilatation: Array, magnitude: Array, attenuation: Array) -> Array:
    """A Friedlander wave (Pa) with a finite rise time, (n, 100)."""
    size = charge_radius / 0.05
    phase = BLAST_TIMES / (1e-3 * dilatation * size)[:, None]
    shape = (1 - np.exp(-phase / 0.08)) * (1 - phase) * np.exp(-attenuation[:, None] * phase)
    return (4e6 * magnitude * size**2)[:, None] * shape


def tank(pressure: Array, radius: Array, thickness: Array, shell_modulus: Array, tap_modulus: Array) -> Array:
    """The peak stress (MPa) in a spherical shell with a breathing mode and a slower tap mode, by Duhamel's integral."""
    density, poisson, damping = 7800, 0.3, 0.05
    breathing = np.sqrt(2 * shell_modulus / (density * (1 - poisson))) / radius
    times, root = np.linspace(0, BLAST_TIMES[-1], 793), np.sqrt(1 - damping**2)
    load = np.array([np.interp(times, BLAST_TIMES, history) for history in pressure])
    response = np.zeros_like(load)
    for weight, frequency in (0.8, breathing), (0.2, 0.6 * breathing * np.sqrt(tap_modulus / shell_modulus)):
        decay = np.exp(frequency[:, None] * (1j * root - damping) * times)
        integral = cumulative_trapezoid(load / decay, times, initial=0)
        response += weight * frequency[:, None] / root * (decay * integral).imag
    return 1e-6 * radius / (2 * thickness) * np.abs(response).max(axis=1)


def random_points(inputs: dict[str, Any], n: int) -> Array:
    low, high = np.transpose(list(inputs.values()))
    return np.random.default_rng(0).uniform(low, high, (n, len(inputs)))


def run_network(inputs: dict[str, Any], codes: list[Any], X: Array) -> dict[str, Array]:
    values = dict(zip(inputs, X.T, strict=True))
    for code in codes:
        values[code.name] = code.function(*(values[name] for name in code.inputs))
    return values


def compare_designs(title: str, inputs: dict[str, Any], codes: list[Any], sizes: Sequence[int], seeds: int) -> Any:
    """Error against cost for the blind box and the three strategies, and how Best shares its runs.

    A size is a cost, counted in runs of the whole network. Returns a figure whose first axes are left free.
    """
    output, whole = codes[-1].name, sum(code.cost for code in codes)
    X_test = random_points(inputs, 1000)
    y_test = run_network(inputs, codes, X_test)[output]
    labels = ["Blind-box", "Clustering-based", "Chained I-optimal", "Best I-optimal"]
    errors, counts = np.empty((seeds, len(sizes), 4)), np.empty((seeds, len(sizes), len(codes)))
    with tqdm(total=seeds * len(sizes), desc=title, leave=False) as progress:
        for seed in range(seeds):
            models = {name: nested_gp.NestedGP(inputs, codes, seed) for name in ("clustering", "chained", "best")}
            for i, size in enumerate(sizes):
                X = models["best"].sample(size)
                for strategy, model in models.items():
                    if i == 0:
                        model.fit(X)
                    else:
                        model.enrich(size * whole - model.cost_, strategy)
                blind = nested_gp.GP().fit(X, run_network(inputs, codes, X)[output])
                predictions = np.array([blind.predict(X_test), *(model.predict(X_test) for model in models.values())])
                errors[seed, i] = np.sqrt(np.mean((predictions - y_test) ** 2, axis=1)) / y_test.std()
                counts[seed, i] = [len(models["best"].runs_[code.name].values) for code in codes]
                progress.update()
    costs, error, count = whole * np.array(sizes), np.median(errors, axis=0), counts.mean(axis=0)
    header = ["cost", *labels, *(f"Best's runs of {code.name}" for code in codes)]
    print_table(f"{title}: RMSE over standard deviation", header, np.column_stack([costs, error, count]).tolist())
    figure, (_, middle, right) = plt.subplots(1, 3, figsize=(13, 3.8), layout="constrained")
    middle.semilogy(costs, error, "o-", label=labels)
    middle.set(xlabel="cost", ylabel="RMSE over standard deviation", title="Error against cost")
    right.plot(costs, count, "o-", label=[f"{code.name} (cost {code.cost:g})" for code in codes])
    right.set(xlabel="cost", ylabel="runs", title="How Best I-optimal shares its runs")
    middle.legend()
    right.legend()
    return figure


def nested_gp_examples(folder: Path, full: bool) -> None:
    """The slides' analytical and industrial examples, on stand-in codes."""
    seeds = 5 if full else 1
    figure = compare_designs("Three codes", {"x": (-1, 1)}, THREE_CODES, range(8, 29, 4), seeds)
    x = np.linspace(-1, 1, 400)
    values = run_network({"x": (-1, 1)}, THREE_CODES, x[:, None])
    for code in THREE_CODES:
        figure.axes[0].plot(x, values[code.name], label=code.name)
    figure.axes[0].set(xlabel="x", title="y = y3(y2(y1(x))), stand-in codes")
    figure.axes[0].legend()
    save(figure, folder / "nested_gp_three_codes.png")

    codes = [
        nested_gp.Code("pressure", detonation, tuple(CHARGE), cost=10),
        nested_gp.Code("stress", tank, ("pressure", *TANK), cost=1),
    ]
    figure = compare_designs("Blast and tank", CHARGE | TANK, codes, [20, 30, 40, 60] if full else [20, 30, 40], seeds)
    figure.axes[0].plot(1e3 * BLAST_TIMES, 1e-6 * detonation(*random_points(CHARGE, 8).T).T)
    figure.axes[0].set(xlabel="time (ms)", ylabel="pressure (MPa)", title="Outputs of the stand-in detonation code")
    save(figure, folder / "nested_gp_blast.png")


# Tree-based composed functions

BOREHOLE_INPUTS = [stats.norm(0.1, 0.0161812), stats.norm(7.71, 1.0056)] + [
    stats.uniform(low, high - low)
    for low, high in [(63070, 115600), (990, 1110), (63.1, 116), (700, 820), (1120, 1680), (9855, 12045)]
]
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


def borehole_table(folder: Path, n_seeds: int) -> None:
    """The slides' table beside ours, and error against runs. Errors are relative to the norm of y, as there."""
    rng = np.random.default_rng(0)
    X = np.column_stack([law.rvs(10_000, random_state=rng) for law in BOREHOLE_INPUTS])
    y = borehole(X)

    def fits(**settings: Any) -> Array:
        """The runs and the error for each seed, (2, n_seeds)."""
        models = [tbcf.TBCF(borehole, BOREHOLE_INPUTS, seed=seed).fit(**settings) for seed in range(n_seeds)]
        return np.array([(m.n_runs_, np.linalg.norm(m.predict(X) - y) / np.linalg.norm(y)) for m in models]).T

    tree = (((((((0, 1), 2), 3), 4), 5), 6), 7)
    fixed = [fits(tree=tree, rank=rank, degree=10) for rank in tqdm(range(1, 8), "borehole, ranks")]
    grown = [fits(tol=10.0**-k) for k in tqdm(range(1, 9), "borehole, tolerances")]
    band = "{:.1e} to {:.1e}".format
    rows = (
        [rank, runs, band(low, high), int(counts.max()), band(*np.quantile(errors, [0.05, 0.95]))]
        for rank, ((runs, low, high), (counts, errors)) in enumerate(zip(BOREHOLE_SLIDES, fixed, strict=True), 1)
    )
    header = ["rank", "slides: runs", "slides: 90% band", "here: runs", "here: 90% band"]
    print_table(f"Borehole, linear tree of degree 10, {n_seeds} seeds", header, rows)

    figure, axes = plt.subplots(figsize=(6, 4), layout="constrained")
    axes.fill_between(*np.transpose(BOREHOLE_SLIDES), color="0.7", label="the slides' 90% band")
    axes.loglog(*np.hstack(fixed), ".", label="given tree, rank and degree")
    axes.loglog(*np.hstack(grown), ".", label="given only a tolerance")
    axes.set(xlabel="runs, validation included", ylabel="‖y − ŷ‖ / ‖y‖", title="Borehole: one dot per fit")
    axes.legend(loc="upper right", fontsize="small")
    save(figure, folder / "tbcf_borehole.png")


def designs_figure(folder: Path) -> None:
    """A space-filling design beside the points that TBCF asks for."""
    model = tbcf.TBCF(lambda X: np.exp(X.prod(axis=1)), [(-1, 1)] * 2, seed=1).fit(tree=(0, 1), rank=3, degree=10)
    filling = 2 * stats.qmc.Halton(2, seed=0).random(model.n_runs_) - 1
    figure, panels = plt.subplots(1, 2, figsize=(7, 3.7), layout="constrained")
    for axes, X, title in zip(panels, [filling, model.runs_[0]], ["Space-filling", "Goal-oriented"], strict=True):
        axes.plot(*X.T, "o", markersize=4)
        axes.set(title=f"{title}, {len(X)} runs", xlabel="$x_1$", ylabel="$x_2$", xlim=(-1, 1), ylim=(-1, 1))
    save(figure, folder / "tbcf_designs.png")


def tbcf_examples(folder: Path, full: bool) -> None:
    borehole_table(folder, 100 if full else 7)
    designs_figure(folder)


def main() -> None:
    examples = {"meacd": meacd_examples, "nested_gp": nested_gp_examples, "tbcf": tbcf_examples}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("method", nargs="?", choices=[*examples, "genz"], help="default: all three methods")
    parser.add_argument("--full", action="store_true", help="the published sizes, all learning rates, more seeds")
    parser.add_argument("--folder", type=Path, default=Path("figures"), help="where the figures go")
    options = parser.parse_args()
    if options.method == "genz":
        return genz_table()
    options.folder.mkdir(parents=True, exist_ok=True)
    for name in [options.method] if options.method else examples:
        examples[name](options.folder, options.full)


if __name__ == "__main__":
    main()
