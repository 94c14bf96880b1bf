"""How the simulations' time and memory grow with ten times the machines or consumers.

Each run is the real command on generated input. Starting Python costs the same at any size and
would flatter the ratio, so the time of the smallest possible run is taken off both sides. Peak
memory is compared as it is: the libraries set it in small runs, and a difference would be noise.
"""

import os
import subprocess
import sys
from typing import NamedTuple

from benchmarks.figures import Figure

# The command up to the number that grows, and the smaller of its two values.
RUNS = {
    "sim forecast, machines": (["forecast", "--days", "4", "--machines"], 100),
    "sim market, machines": (["market", "--days", "3", "--machines"], 200),
    "sim pricing, consumers": (["pricing", "--days", "3", "--consumers"], 10_000),
}
SMALLEST = 4
TARGET = 12


class Cost(NamedTuple):
    cpu_seconds: float
    peak_mib: float
    """Of the largest process."""


def measure() -> list[Figure]:
    figures = []
    for name, (command, size) in RUNS.items():
        fixed, small, large = (_run([*command, str(it)]) for it in (SMALLEST, size, 10 * size))
        sizes = f"at {SMALLEST}, {size:,}, {10 * size:,}"
        times = [it.cpu_seconds for it in (fixed, small, large)]
        peaks = [it.peak_mib for it in (fixed, small, large)]
        for what, ratio, costs, unit in [
            ("CPU time", (times[2] - times[0]) / (times[1] - times[0]), times, "s"),
            ("memory", peaks[2] / peaks[1], peaks, "MiB"),
        ]:
            detail = f"{', '.join(f'{it:.3g}' for it in costs)} {unit} {sizes}"
            figures.append(Figure(f"{name} x10: {what}", ratio, detail, at_most=TARGET))
    return figures


def _run(arguments: list[str]) -> Cost:
    command = [sys.executable, "-m", "memtrade_cli", "sim", *arguments, "--json"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return Cost(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)
