"""Reads a generated table of ten million rows, beside a bare `pandas.read_csv` of the same file."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.figures import Figure

MACHINES = 1000
STEPS = 10_000
ROUNDS = 3
PROGRAMS = {
    "ours": "from memtrade_sim.memory_trace import read_memory_trace as read\n"
    f"assert len(read(path).machines) == {MACHINES}",
    "pandas": "import pandas\npandas.read_csv(path, parse_dates=['time'])",
}


def measure() -> list[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        _write_table(path := Path(folder, "fleet.csv"))
        rounds = [[_run(it, path) for it in PROGRAMS.values()] for _ in range(ROUNDS)]
    seconds, peer_seconds = (statistics.median(it[at][0] for it in rounds) for at in (0, 1))
    peak_mib, peer_mib = (max(it[at][1] for it in rounds) for at in (0, 1))
    return [
        Figure("10 million rows: seconds", seconds, "with Python's start", at_most=20),
        Figure(
            "10 million rows: time over pandas'", seconds / peer_seconds, f"{peer_seconds:.3g} s"
        ),
        Figure("10 million rows: peak MiB", peak_mib, f"pandas: {peer_mib:.0f}", at_most=2048),
    ]


def _write_table(path: Path) -> None:
    chance = np.random.default_rng(0)
    with path.open("w") as file:
        file.write("time,host,mem_used_gb,mem_total_gb\n")
        for moment in pd.date_range("2025-03-01", periods=STEPS, freq="5min").astype(str):
            used = chance.uniform(8, 56, MACHINES).tolist()
            file.writelines(f"{moment},web-{at},{it:.2f},64\n" for at, it in enumerate(used))


def _run(program: str, path: Path) -> tuple[float, float]:
    """Seconds, and the peak in MiB."""
    command = [sys.executable, "-c", f"path = {str(path)!r}\n{program}"]
    start = time.perf_counter()
    with subprocess.Popen(command) as process:
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return time.perf_counter() - start, usage.ru_maxrss / 1024
