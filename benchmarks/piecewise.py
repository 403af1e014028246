"""Twelve irregular functions on the unit cube, none of which was used to choose ME-ACD's defaults."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.floating]


class Case(NamedTuple):
    function: Callable[[Array], Array]
    d: int
    n: int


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
    radius, angle = np.hypot(*(x - 0.5).T), np.arctan2(*(x - 0.5).T)
    return np.exp(x[:, 0] / 2) - 1.2 * (radius < 0.3 + 0.07 * np.cos(3 * angle + 0.4))


def deadband(x: Array) -> Array:
    signal = np.sinh(2 * x[:, 0] - 1) + 0.7 * x[:, 1] ** 2 - 0.2
    return np.sign(signal) * np.maximum(np.abs(signal) - 0.25, 0) * (2 - x[:, 1])


def front(x: Array) -> Array:
    return np.arctan(70 * (x[:, 0] + 0.4 * np.sin(2 * x[:, 1]) - 0.75)) + x[:, 1] ** 2


def buckling(x: Array) -> Array:
    load, critical = 2 * x[:, 0], 0.6 + x[:, 1] ** 2 + 0.3 * x[:, 2]
    return np.where(load < critical, 0.2 * load / (1 + x[:, 2]), 0.8 + np.log1p(load * x[:, 1]))


def worst_mode(x: Array) -> Array:
    return np.max(
        [1 / (0.8 + x[:, 0] + x[:, 1] / 2), np.sin(x[:, 0] + x[:, 2]), 0.3 + x[:, 1] * np.sqrt(0.2 + x[:, 2])], 0
    )


def wedge(x: Array) -> Array:
    inside = (x[:, 0] + 0.6 * x[:, 1] > 0.6) & (x[:, 2] - 0.5 * x[:, 3] + 0.2 * x[:, 0] < 0.5)
    return np.where(inside, 2 + np.sin(x[:, 1] + x[:, 3]), x[:, 0] * x[:, 2])


def smooth(x: Array) -> Array:
    return np.sqrt(1 + x[:, 0] + 2 * x[:, 1] * x[:, 4]) * np.exp(x[:, 2] / 2) + np.sin(2 * x[:, 3] - x[:, 0])


def slip(x: Array) -> Array:
    demand, grip = x[:, 0] * (1 + x[:, 1]) + x[:, 2] / 2, (0.6 + x[:, 3] / 2) * np.exp((x[:, 4] - x[:, 5]) / 3)
    return np.minimum(demand, grip) + np.cos(x[:, 6] + x[:, 0]) / 3


def regime(x: Array) -> Array:
    return np.exp(-x.mean(1)) + x[:, 3] / 2 + (x[:, 0] * (1 + x[:, 4]) + x[:, 8] > 1.3) * (1 + x[:, 6] / 2)


CASES = {
    case.function.__name__: case
    for case in (
        Case(shock, 1, 100),
        Case(lens, 2, 500),
        Case(sectors, 2, 500),
        Case(petals, 2, 500),
        Case(deadband, 2, 500),
        Case(front, 2, 500),
        Case(buckling, 3, 500),
        Case(worst_mode, 3, 500),
        Case(wedge, 4, 800),
        Case(smooth, 5, 400),
        Case(slip, 7, 800),
        Case(regime, 10, 800),
    )
}
