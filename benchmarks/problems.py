"""Irregular functions, smooth ones and networks of codes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from nested_gp import Code

Array = NDArray[Any]
Function = Callable[[Array], Array]


# Irregular functions on the unit cube


class Case(NamedTuple):
    function: Function
    d: int
    n: int  # runs


def shock(x: Array) -> Array:
    t = x[:, 0]
    return np.select([t < 0.28, t < 0.71], [np.cos(5 * t), 2 - t**2], np.exp(-2 * t))


def lens(x: Array) -> Array:
    inside = (np.hypot(x[:, 0] - 0.3, x[:, 1] - 0.45) < 0.42) & (np.hypot(x[:, 0] - 0.75, x[:, 1] - 0.6) < 0.45)
    return np.where(inside, 1.5 + x[:, 0] * x[:, 1], np.sin(2 * x[:, 0] - x[:, 1]) / 2)


def sectors(x: Array) -> Array:
    sector = np.floor(3 * (np.arctan2(x[:, 1] - 0.42, x[:, 0] - 0.57) / (2 * np.pi) + 0.5))
    return sector + np.cos((1 + sector) * x[:, 0]) * x[:, 1] / 2


def petals(x: Array) -> Array:
    radius = np.hypot(*(x - 0.5).T)
    angle = np.arctan2(*(x - 0.5).T)
    return np.exp(x[:, 0] / 2) - 1.2 * (radius < 0.3 + 0.07 * np.cos(3 * angle + 0.4))


def deadband(x: Array) -> Array:
    signal = np.sinh(2 * x[:, 0] - 1) + 0.7 * x[:, 1] ** 2 - 0.2
    return np.sign(signal) * np.maximum(np.abs(signal) - 0.25, 0) * (2 - x[:, 1])


def front(x: Array) -> Array:
    return np.arctan(70 * (x[:, 0] + 0.4 * np.sin(2 * x[:, 1]) - 0.75)) + x[:, 1] ** 2


def buckling(x: Array) -> Array:
    load = 2 * x[:, 0]
    critical = 0.6 + x[:, 1] ** 2 + 0.3 * x[:, 2]
    return np.where(load < critical, 0.2 * load / (1 + x[:, 2]), 0.8 + np.log1p(load * x[:, 1]))


def worst_mode(x: Array) -> Array:
    modes = [1 / (0.8 + x[:, 0] + x[:, 1] / 2), np.sin(x[:, 0] + x[:, 2]), 0.3 + x[:, 1] * np.sqrt(0.2 + x[:, 2])]
    return np.max(modes, axis=0)


def wedge(x: Array) -> Array:
    inside = (x[:, 0] + 0.6 * x[:, 1] > 0.6) & (x[:, 2] - 0.5 * x[:, 3] + 0.2 * x[:, 0] < 0.5)
    return np.where(inside, 2 + np.sin(x[:, 1] + x[:, 3]), x[:, 0] * x[:, 2])


def smooth(x: Array) -> Array:
    return np.sqrt(1 + x[:, 0] + 2 * x[:, 1] * x[:, 4]) * np.exp(x[:, 2] / 2) + np.sin(2 * x[:, 3] - x[:, 0])


def slip(x: Array) -> Array:
    demand = x[:, 0] * (1 + x[:, 1]) + x[:, 2] / 2
    grip = (0.6 + x[:, 3] / 2) * np.exp((x[:, 4] - x[:, 5]) / 3)
    return np.minimum(demand, grip) + np.cos(x[:, 6] + x[:, 0]) / 3


def regime(x: Array) -> Array:
    return np.exp(-x.mean(1)) + x[:, 3] / 2 + (x[:, 0] * (1 + x[:, 4]) + x[:, 8] > 1.3) * (1 + x[:, 6] / 2)


IRREGULAR = [
    Case(shock, 1, 100),
    *(Case(function, 2, 500) for function in (lens, sectors, petals, deadband, front)),
    *(Case(function, 3, 500) for function in (buckling, worst_mode)),
    Case(wedge, 4, 800),
    Case(smooth, 5, 400),
    Case(slip, 7, 800),
    Case(regime, 10, 800),
]


# Smooth functions on [-1, 1]^d


def wing_weight(X: Array) -> Array:
    low = np.array([150, 220, 6, -10, 16, 0.5, 0.08, 2.5, 1700, 0.025])
    high = np.array([200, 300, 10, 10, 45, 1, 0.18, 6, 2500, 0.08])
    area, fuel, aspect, sweep, pressure, taper, thickness, load, gross, paint = (low + (high - low) * (X + 1) / 2).T
    cos = np.cos(np.radians(sweep))
    shape = (aspect / cos**2) ** 0.6 * taper**0.04 * (100 * thickness / cos) ** -0.3
    return 0.036 * area**0.758 * fuel**0.0035 * pressure**0.006 * shape * (load * gross) ** 0.49 + area * paint


def diffusion(X: Array) -> Array:
    """The flux through a rod whose conductivity is a sine series with random coefficients."""
    k = np.arange(1, X.shape[1] + 1)
    s = (np.arange(64) + 0.5) / 64
    return 1 / np.mean(1 / (1 + 0.5 * (X / k**2) @ np.sin(np.pi * np.outer(k, s))), axis=1)


def resistors(X: Array) -> Array:
    """Four banks in series, each of three resistors in parallel. Input k belongs to bank k mod 4."""
    return np.sum(1 / np.sum(1 / (3 + X.reshape(len(X), 3, 4)), axis=1), axis=1)


def griewank(X: Array) -> Array:
    return np.sum(X**2, axis=1) / 10 - np.prod(np.cos(2 * X / np.sqrt(np.arange(1, X.shape[1] + 1))), axis=1)


def toda(X: Array) -> Array:
    """The energy of a chain of exponential springs. Like griewank, it has rank 3."""
    return np.exp(np.diff(X, axis=1) / 4).sum(axis=1)


# Networks of codes

DEPTHS = np.linspace(0, 1, 120)


class Network(NamedTuple):
    inputs: dict[str, Any]
    codes: list[Code]  # upstream first

    def design(self, n: int, seed: int) -> Array:
        u = stats.qmc.LatinHypercube(len(self.inputs), rng=seed).random(n)
        return np.column_stack([law.ppf(column) for law, column in zip(self.inputs.values(), u.T, strict=True)])

    def run(self, X: Array) -> dict[str, Array]:
        """Every input and every code's result, by name."""
        values = dict(zip(self.inputs, X.T, strict=True))
        for code in self.codes:
            values[code.name] = call(code, [values[name] for name in code.inputs])
        return values

    def output(self, X: Array) -> Array:
        return self.run(X)[self.codes[-1].name]


def call(code: Code, arguments: list[Array]) -> Array:
    assert code.function is not None
    return np.asarray(code.function(*arguments))


def between(low: float, high: float) -> Any:
    return stats.uniform(low, high - low)


def polar(angle: Array, aspect: Array) -> Array:
    lift = 2 * np.pi * np.sin(angle) / (1 + 2 / aspect) / (1 + (angle / 0.3) ** 6)
    return np.column_stack([lift, 0.02 + lift**2 / (2.5 * aspect)])


def sink(polar: Array, density: Array, mass: Array) -> Array:
    lift, drag = polar.T
    return drag * np.sqrt(1.6 * mass / density / lift**3)


def temperature(diffusivity: Array, flux: Array) -> Array:
    reach = 2 * np.sqrt(diffusivity)[:, None]
    return flux[:, None] * np.exp(-DEPTHS / reach) * np.cos(DEPTHS / reach)


NETWORKS = {
    "waves": Network(  # two branches share a code
        {"a": between(-1, 1), "b": between(0, 2)},
        [
            Code("phase", lambda a, b: a * np.exp(-0.5 * b) + 0.4 * np.cos(2 * b), ("a", "b"), 2),
            Code("crest", lambda phase: np.cos(4 * phase + 1), ("phase",)),
            Code("swell", lambda phase: np.arctan(2 * phase), ("phase",)),
            Code("height", lambda crest, swell: np.sin(crest + 2 * swell) + crest**2, ("crest", "swell")),
        ],
    ),
    "glider": Network(  # a vector in the middle
        {"angle": between(0.05, 0.3), "aspect": between(6, 20), "height": between(0, 8e3), "mass": stats.norm(400, 30)},
        [
            Code("polar", polar, ("angle", "aspect"), 5),
            Code("density", lambda height: 1.225 * (1 - 2.26e-5 * height) ** 4.26, ("height",)),
            Code("sink", sink, ("polar", "density", "mass")),
        ],
    ),
    "slab": Network(  # a curve in the middle
        {"diffusivity": between(0.002, 0.03), "flux": between(1, 3), "softening": between(0.1, 0.6)},
        [
            Code("profile", temperature, ("diffusivity", "flux"), 4),
            Code("bow", lambda T, s: np.mean(T * np.exp(-s[:, None] * T) * (1 - DEPTHS), 1), ("profile", "softening")),
        ],
    ),
    "valve": Network(  # a kink
        {"supply": between(1, 5), "opening": between(0.2, 1), "load": between(0.5, 2)},
        [
            Code("flow", lambda p, x: x * np.sqrt(np.minimum(p, 3.5)), ("supply", "opening")),
            Code("torque", lambda q, load: q**2 * load / (1 + q * load), ("flow", "load"), 3),
            Code("wear", lambda torque: torque + 0.2 * np.sin(5 * torque), ("torque",)),
        ],
    ),
}
