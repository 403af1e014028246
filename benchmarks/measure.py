"""The stopwatch, memory gauge and table printer that the benchmarks share. Linux only."""

import ctypes
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from threadpoolctl import threadpool_limits


class Cost(NamedTuple):
    result: Any
    seconds: float
    megabytes: float


def resident_megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def measure(work: Callable[[], Any], repeats: int = 1) -> Cost:
    """The result of a call, its least CPU time on one thread, and how far resident memory rose."""
    times = []
    with threadpool_limits(1):
        ctypes.CDLL(None).malloc_trim(0)  # or memory that earlier work freed would be reused unseen
        Path("/proc/self/clear_refs").write_text("5")  # resets this process's high-water mark
        before = resident_megabytes("VmRSS")
        for _ in range(repeats):
            start = time.process_time()
            result = work()
            times.append(time.process_time() - start)
    return Cost(result, min(times), max(resident_megabytes("VmHWM") - before, 0))


def import_seconds(module: str) -> float:
    """The least CPU time of importing a module in three fresh interpreters."""
    code = f"import time; start = time.process_time(); import {module}; print(time.process_time() - start)"
    return min(float(subprocess.check_output([sys.executable, "-c", code]).split()[-1]) for _ in range(3))


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Print a Markdown table, each row as soon as it is ready."""
    print(f"\n### {title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        cells = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in row)
        print(f"| {' | '.join(cells)} |", flush=True)
