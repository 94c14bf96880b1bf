"""fio's nbd engine, as the client of an NBD server on a Unix socket."""

import json
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from benchmarks.peers import find_program

PAGE_BYTES = 4096
GIVE_UP_SECONDS = 300
# With a checksum in each page, fio fills the rest with random bytes, which do not compress.
CHECKSUMMED_PASS = {
    "bs": "64k",
    "iodepth": 4,
    "verify": "crc32c",
    "verify_interval": PAGE_BYTES,
    "verify_state_save": 0,
}


@dataclass(frozen=True)
class Run:
    requests: int
    per_second: float
    p99_seconds: float


def nbd_uri(socket_path: Path) -> str:
    return f"nbd+unix:///?socket={quote(str(socket_path))}"


def fill(socket_path: Path) -> None:
    """Write every page once, and flush."""
    _run(socket_path, rw="write", do_verify=0, end_fsync=1, **CHECKSUMMED_PASS)


def check_filled(socket_path: Path) -> None:
    """Every page must be as `fill` left it."""
    _run(socket_path, rw="read", **CHECKSUMMED_PASS)


def random_pages(socket_path: Path, action: str, depth: int, seconds: float, seed: int) -> Run:
    """`action` is "read" or "write". What is written is random, and ends with a flush."""
    job = _run(
        socket_path,
        rw=f"rand{action}",
        bs=PAGE_BYTES,
        iodepth=depth,
        time_based=1,
        runtime=f"{seconds * 1000:.0f}ms",
        norandommap=1,
        randrepeat=0,  # Otherwise some versions ignore the seed.
        randseed=seed + 1,
        lat_percentiles=1,
        refill_buffers=1,  # The buffers that fio reuses by default compress a little.
        end_fsync=int(action == "write"),
    )[action]
    return Run(job["total_ios"], job["iops"], job["lat_ns"]["percentile"]["99.000000"] / 1e9)


def _run(socket_path: Path, **options: object) -> Any:
    command = [find_program("fio", "fio"), "--output-format=json", "--name=pages", "--thread"]
    options = {"ioengine": "nbd", "uri": nbd_uri(socket_path), **options}
    command += [f"--{name}={value}" for name, value in options.items()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=GIVE_UP_SECONDS)
    if done.returncode != 0:
        raise SystemExit(f"fio failed on {socket_path}: {done.stderr.strip()[:1000]}")
    # The engine announces its connection ahead of the report.
    return json.loads(done.stdout[done.stdout.index("{") :])["jobs"][0]
