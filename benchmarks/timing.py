"""Timing of functions and processes, and the Markdown tables that the benchmarks print."""

import json
import os
import statistics
import subprocess
import sys
import time
import timeit
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parent.parent
DATA_DIRECTORY = Path(os.environ.get("AMGCN_DATA", "data"))
# A child's peak memory starts at its parent's size, so a minimal process spawns the measured one.
LAUNCHER = """import os, sys
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
print(usage.ru_maxrss)
sys.exit(status != 0)"""


class ProcessResult(NamedTuple):
    """The wall-clock time, peak resident memory and standard output of a process."""

    seconds: float
    peak_gigabytes: float
    output: str

    @property
    def json(self) -> Any:
        """The output, parsed as JSON."""
        return json.loads(self.output)


def run_python(*arguments: object, **environment: str) -> ProcessResult:
    """Run Python with `arguments` and additional `environment` variables. POSIX only.

    A new process ensures that no implementation inherits another's memory or caches.
    """
    command = [sys.executable, *map(str, arguments)]
    start = time.perf_counter()
    process = subprocess.run(
        [sys.executable, "-S", "-c", LAUNCHER, *command],
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"PYTHONPATH": str(ROOT)} | environment,
    )
    seconds = time.perf_counter() - start
    if process.returncode:
        raise SystemExit(f"{' '.join(command)} failed")
    *lines, max_rss = process.stdout.splitlines(keepends=True)
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return ProcessResult(seconds, int(max_rss) * bytes_per_unit / 1e9, "".join(lines))


def run_amgcn(*arguments: object, **environment: str) -> ProcessResult:
    """Run `main.py --json` with `arguments` and additional `environment` variables."""
    return run_python(ROOT / "main.py", *arguments, "--json", **environment)


def time_function(function: Callable[[], object], repeat_count: int = 3) -> float:
    """Return the median duration in seconds of `repeat_count` calls of `function`."""
    # timeit disables the garbage collector unless its setup enables it.
    return statistics.median(timeit.repeat(function, "gc.enable()", number=1, repeat=repeat_count))


def time_epochs(epochs: Iterator[object], epoch_count: int, warm_up_count: int = 3) -> float:
    """Return the median duration of `epoch_count` items of `epochs`, after `warm_up_count`."""
    for _ in range(warm_up_count):
        next(epochs)
    return time_function(lambda: next(epochs), epoch_count)


def print_header(title: str, *columns: str) -> None:
    """Print `title` and the header of a Markdown table with `columns`."""
    print(f"\n{title}\n")
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_row(*cells: object) -> None:
    """Print `cells` as a row of a Markdown table. Floats have three significant digits."""
    texts = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells)
    print(f"| {' | '.join(texts)} |", flush=True)
