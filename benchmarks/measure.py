"""The stopwatch, memory gauge, table printer and command line that the benchmarks share. Linux only."""

import argparse
import ctypes
import re
import sys
import time
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from threadpoolctl import threadpool_limits

Item = TypeVar("Item")
Row = dict[str, Any]

QUICK = "--quick" in sys.argv
SEEDS = range(1 if QUICK else 3)
# On one thread, CPU time is the time on a quiet machine's clock. Only the calls are timed with default threads.
CLOCK = time.perf_counter if "calls" in Path(sys.argv[0]).name else time.process_time
MANY = 100_000  # the points of a large prediction


def each(items: Iterable[Item]) -> list[Item]:
    """The items, or only the first in a quick run."""
    return list(items)[: 1 if QUICK else None]


def relative_rms(predicted: Any, y: Any) -> float:
    """The RMS error over the standard deviation."""
    return float(np.sqrt(np.mean((np.ravel(predicted) - y) ** 2)) / y.std())


class Cost(NamedTuple):
    result: Any
    seconds: float
    megabytes: float

    def __str__(self) -> str:
        duration = f"{self.seconds:.1f} s" if self.seconds >= 1 else f"{1000 * self.seconds:.3g} ms"
        return f"{duration}, {self.megabytes:.0f} MB"


def resident_megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def measure(work: Callable[..., Any], *args: Any, **kwargs: Any) -> Cost:
    """The result of one call, its time on the clock, and how far resident memory rose."""
    ctypes.CDLL(None).malloc_trim(0)  # or memory that earlier work freed would be reused unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's high-water mark
    before = resident_megabytes("VmRSS")
    start = CLOCK()
    result = work(*args, **kwargs)
    seconds = CLOCK() - start
    return Cost(result, seconds, max(resident_megabytes("VmHWM") - before, 0))


def print_table(title: str, rows: Iterable[Row]) -> None:
    """Print a Markdown table, each row as soon as it is ready."""
    for i, row in enumerate(rows):
        if i == 0:
            print(f"\n### {title}\n\n| {' | '.join(row)} |\n|{'---|' * len(row)}")
        cells = [f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in row.values()]
        print(f"| {' | '.join(cells)} |", flush=True)


def main(description: str | None, *parts: Callable[[], None]) -> None:
    """Run the parts that the command line names: `calls` with default threads, and the comparisons on one."""
    by_name = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser(description=description, allow_abbrev=False)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(by_name)}; default: all")
    parser.add_argument("--quick", action="store_true", help="one case, size and seed, to see that all is installed")
    names = parser.parse_args().parts or list(by_name)
    if not set(names) <= set(by_name):
        parser.error(f"the parts are {', '.join(by_name)}")
    warnings.simplefilter("ignore")  # the peers' optimisers complain freely
    for name in names:
        with threadpool_limits(None if name == "calls" else 1):
            cost = measure(by_name[name])
        print(f"\n{name} took {cost.seconds:.0f} s", file=sys.stderr)
