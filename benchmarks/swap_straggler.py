"""The 99th percentile of random 4 KiB reads, one at a time, while one producer is slow.

The slow producer's slabd is stopped for 10 ms in every 11, as on an overloaded machine. Each
producer of a lease is the slow one in turn, and the figure is that of the worst. A lease with a
single copy shows what waiting for it costs.
"""

import os
import random
import signal
import statistics
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from benchmarks import fio
from benchmarks.figures import Figure
from benchmarks.nbd_servers import SwapServer, swap_server
from benchmarks.peers import local_market
from memtrade_cli.local_market import LocalMarket
from memtrade_protocol.units import MIB

# Small enough for one stripe, so that the slow producer has a part of every page.
DEVICE_BYTES = 32 * MIB
DURABILITIES = ["replicas:1", "replicas:2", "ec:2+1"]
PRODUCERS = 3
STOPPED_SECONDS = 0.010
RUNNING_SECONDS = 0.001
ROUNDS = 5
ROUND_SECONDS = 1.0


@contextmanager
def _slowed(pid: int) -> Iterator[None]:
    finished = threading.Event()

    def stutter() -> None:
        while not finished.wait(RUNNING_SECONDS):
            os.kill(pid, signal.SIGSTOP)
            time.sleep(STOPPED_SECONDS)
            os.kill(pid, signal.SIGCONT)

    thread = threading.Thread(target=stutter)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()


def _p99_seconds(server: SwapServer, slow_pid: int | None, seed: int) -> float:
    with _slowed(slow_pid) if slow_pid else nullcontext():
        return server.random_pages("read", 1, ROUND_SECONDS, seed).p99_seconds


def _compare(market: LocalMarket, durability: str) -> Figure:
    with swap_server(market, DEVICE_BYTES, durability) as server:
        fio.fill(server.socket_path)
        holders = server.stats()["producers"]
        assert all(holder["slabs"] == 1 for holder in holders), holders
        pids = [market.producer_status(holder["producer_id"])["slabd_pid"] for holder in holders]
        rounds = []
        for seed in range(ROUNDS):
            order = random.Random(seed).sample([None, *pids], len(pids) + 1)
            rounds.append({pid: _p99_seconds(server, pid, seed) for pid in order})
        fio.check_filled(server.socket_path)

    def slowdown(pid: int) -> float:
        return statistics.median(one[pid] / one[None] for one in rounds)

    def p99(pid: int | None) -> str:
        return f"{statistics.median(one[pid] for one in rounds) * 1e6:,.0f} us"

    worst = max(pids, key=slowdown)
    return Figure(
        f"swap read p99, {durability}, one slow producer / none",
        slowdown(worst),
        f"{p99(worst)} against {p99(None)}",
    )


def measure() -> list[Figure]:
    with local_market(PRODUCERS) as market:
        return [_compare(market, durability) for durability in DURABILITIES]
