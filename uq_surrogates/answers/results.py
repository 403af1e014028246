"""What all results share: an interval, a table that prints, and the question that they answer."""

from collections.abc import Mapping
from itertools import product
from numbers import Real
from typing import Any

import numpy as np
from scipy import special

from uq_surrogates.design.goals import Question

LINES_SHOWN = 24  # of one estimate: of more, the first and the last half
DIGITS = (2, 9)  # the least and the most in which two ends are compared


class Result:
    """A subclass has its estimates as attributes, and supplies `_ends`."""

    question: Question
    title: str
    labels: Mapping[str, list[list[str]]]  # for each estimate, the names along each of its axes

    def _ends(self, z: float) -> tuple[Any, Any]:
        """The interval that reaches as far as z standard deviations of a normal law, as two named tuples."""
        raise NotImplementedError

    def confidence_interval(self, confidence_level: float = 0.95) -> tuple[Any, Any]:
        """The low and the high end for the simulator's own answer, each with the result's estimates as fields."""
        if not isinstance(confidence_level, Real) or not 0 < confidence_level < 1:
            raise ValueError(f"confidence_level must lie between 0 and 1, such as 0.95, not {confidence_level!r}")
        return self._ends(float(special.ndtri((1 + confidence_level) / 2)))

    def as_laws(self) -> dict[str, Any]:
        """The arguments of `under` that this result stands for."""
        raise ValueError("laws must be a dict by input, or the result of calibrate or minimize")

    def _notes(self) -> list[str]:
        """The lines below the table."""
        return []

    def __repr__(self) -> str:
        low, high = self.confidence_interval()
        rows = [(self.title, "estimate", "95% from", "to")]
        for field in low._fields:
            names = [" ".join([field] * (field != "value") + list(parts)) for parts in product(*self.labels[field])]
            columns = (np.ravel(getattr(source, field)) for source in (self, low, high))
            part = [(name.strip(), *in_digits(*numbers)) for name, *numbers in zip(names, *columns, strict=True)]
            if len(part) > LINES_SHOWN:
                part[LINES_SHOWN // 2 : -LINES_SHOWN // 2] = [("...", "", "", "")]
            rows += part
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]) for name, *cells in rows]
        return "\n".join(lines + self._notes())


def in_digits(value: float, low: float, high: float) -> tuple[str, str, str]:
    """The three numbers, with one digit more than it takes to tell the ends apart."""
    digits = next((n + 1 for n in range(*DIGITS) if f"{low:.{n}g}" != f"{high:.{n}g}"), 2 * DIGITS[0])
    whole = int(np.log10(np.clip(abs(value), 1, 1e5))) + 1  # so that thousands need no exponent
    first, second, third = (f"{number:.{max(digits, whole)}g}" for number in (value, low, high))
    return first, second, third


def new_axes(axes: Any, height: float = 4) -> Any:
    """The matplotlib axes that were given, or those of a new figure."""
    import matplotlib.pyplot as plt

    return plt.subplots(figsize=(6, height), layout="constrained")[1] if axes is None else axes
