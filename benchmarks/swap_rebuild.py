"""How long a full, idle swap device takes to regain its redundancy after a producer is killed.

The victim is the producer with the most slabs. The time until the first page is rebuilt goes to
noticing the loss and leasing replacements, and is given apart. Every page is then read back.
"""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from benchmarks import fio
from benchmarks.figures import Figure
from benchmarks.nbd_servers import SwapServer, swap_server
from benchmarks.peers import local_market
from memtrade_cli.local_market import LocalMarket
from memtrade_protocol.units import MIB

DEVICE_BYTES = 256 * MIB
DURABILITIES = ["replicas:2", "ec:2+1"]
PRODUCERS = 4
ROUNDS = 3
BROKER_SETTINGS = {"heartbeat_interval": "1s", "heartbeat_timeout": "4s"}
# The store counts its pages for each answer, which takes time from the rebuild.
POLL_SECONDS = 0.025
GIVE_UP_SECONDS = 120


@dataclass(frozen=True)
class Rebuild:
    waiting_seconds: float
    copying_seconds: float
    pages: int


def _await_stats(server: SwapServer, is_reached: Callable[[Any], bool]) -> Any:
    deadline = time.monotonic() + GIVE_UP_SECONDS
    while not is_reached(stats := server.stats()):
        assert time.monotonic() < deadline, f"the device was not rebuilt: {stats}"
        time.sleep(POLL_SECONDS)
    return stats


def _lose_producer(market: LocalMarket, server: SwapServer) -> Rebuild:
    before = server.stats()
    victim = max(before["producers"], key=lambda producer: producer["slabs"])["producer_id"]
    killed = time.perf_counter()
    market.kill_producer(victim)
    _await_stats(server, lambda stats: stats["rebuilt_pages"] > before["rebuilt_pages"])
    begun = time.perf_counter()
    after = _await_stats(server, lambda it: (it["health"], it["degraded_pages"]) == ("healthy", 0))
    ended = time.perf_counter()
    assert (after["lost_pages"], after["disk_pages"]) == (0, 0), after
    fio.check_filled(server.socket_path)
    market.start_producer(victim)
    return Rebuild(begun - killed, ended - begun, after["rebuilt_pages"] - before["rebuilt_pages"])


def _figures(durability: str) -> list[Figure]:
    with (
        local_market(PRODUCERS, broker_settings=BROKER_SETTINGS) as market,
        swap_server(market, DEVICE_BYTES, durability) as server,
    ):
        fio.fill(server.socket_path)
        rounds = [_lose_producer(market, server) for _ in range(ROUNDS)]
    waiting_seconds = statistics.median(one.waiting_seconds for one in rounds)
    copying_seconds = statistics.median(one.copying_seconds for one in rounds)
    rebuilt_mib = [one.pages * fio.PAGE_BYTES / MIB for one in rounds]
    return [
        Figure(
            f"swap rebuild, {durability}, seconds from the kill",
            statistics.median(one.waiting_seconds + one.copying_seconds for one in rounds),
            f"{waiting_seconds:.2f} s until the first page, with a heartbeat timeout of "
            f"{BROKER_SETTINGS['heartbeat_timeout']}",
        ),
        Figure(
            f"swap rebuild, {durability}, MiB of pages a second",
            statistics.median(
                mib / one.copying_seconds for mib, one in zip(rebuilt_mib, rounds, strict=True)
            ),
            f"{statistics.median(rebuilt_mib):.0f} MiB in {copying_seconds:.2f} s",
        ),
    ]


def measure() -> list[Figure]:
    return [figure for durability in DURABILITIES for figure in _figures(durability)]
