"""Bends: the shifted logarithms through which inputs and outputs pass before a kernel sees them.

    bend(u, a) = log(1 + (exp(a) - 1) u) / a

A bend maps [0, 1] onto itself, and is the identity at a = 0. It makes sums of the products and powers that physics is
full of.
"""

from typing import Any, NamedTuple

import numpy as np

from uq_surrogates.core.tables import Array

SLIGHTEST = 1e-7  # derivatives by a lose their digits nearer to 0 than this
MAX_TURN = 4  # outside [0, 1] a slope grows by at most this factor; from there on, the curve is a straight line


class Bent(NamedTuple):
    value: Array
    slope: Array


def nonzero(a: Any, least: float = 1e-30) -> Array:
    """The formulas are 0/0 at a = 0, so the least bend stands in for none."""
    return a + least * (abs(a) < least / 2)


def bend(u: Array, a: Any) -> Bent:
    """Short of its pole, the logarithm goes on as a straight line."""
    a = nonzero(a)
    c = np.expm1(a)
    t = np.maximum(c * u, np.minimum(1, 1 + c) / MAX_TURN - 1)
    return Bent((np.log1p(t) + (c * u - t) / (1 + t)) / a, c / a / (1 + t))


def by_amount(u: Array, a: Any) -> Array:
    """The derivative of bend(u, a) by a, for u in [0, 1]."""
    a = nonzero(a, SLIGHTEST)
    value, slope = bend(u, a)
    return -u * slope / np.expm1(-a) - value / a


def unbend(v: Array, a: Any) -> Bent:
    """The inverse of bend."""
    a = nonzero(a)
    c = np.expm1(a)
    rise = np.expm1(a * v)
    return Bent(rise / c, a / c * (1 + rise))
