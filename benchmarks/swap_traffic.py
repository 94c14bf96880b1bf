"""Bytes sent to producers for each byte swapped out, with compression and without.

The pages are those of a real Python heap. They are copied to the device once, and read back.
"""

import filecmp
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import fio, heap_image
from benchmarks.figures import Figure
from benchmarks.nbd_servers import swap_server
from benchmarks.peers import find_program, local_market
from memtrade_cli.local_market import LocalMarket
from memtrade_protocol.units import MIB

DURABILITIES = ["replicas:2", "ec:2+1"]
PRODUCERS = 3
GIVE_UP_SECONDS = 300


def _copy(source: Path | str, destination: Path | str) -> None:
    command = [find_program("nbdcopy", "libnbd-bin"), "--flush", source, destination]
    subprocess.run(command, check=True, timeout=GIVE_UP_SECONDS)


def _traffic(market: LocalMarket, image: Path, durability: str, compress: bool) -> Figure:
    size_bytes = image.stat().st_size
    flags = [] if compress else ["--no-compress"]
    with swap_server(market, size_bytes, durability, *flags) as server:
        _copy(image, fio.nbd_uri(server.socket_path))
        stats = server.stats()
        _copy(fio.nbd_uri(server.socket_path), returned := image.with_name("returned"))
    assert stats["remote_pages"] * fio.PAGE_BYTES == size_bytes, stats
    assert filecmp.cmp(image, returned, shallow=False), "the pages came back changed"
    return Figure(
        f"swap bytes sent / written, {durability}, {'LZ4' if compress else 'uncompressed'}",
        stats["sent_bytes"] / size_bytes,
        f"{stats['sent_bytes'] / MIB:.1f} MiB for {size_bytes / MIB:.1f} MiB of a Python heap",
    )


def measure() -> list[Figure]:
    with tempfile.TemporaryDirectory() as directory, local_market(PRODUCERS) as market:
        image = Path(directory, "heap")
        with image.open("wb") as pages:
            command = [sys.executable, "-I", heap_image.__file__]
            subprocess.run(command, stdout=pages, check=True, timeout=GIVE_UP_SECONDS)
        return [
            _traffic(market, image, durability, compress)
            for durability in DURABILITIES
            for compress in (False, True)
        ]
