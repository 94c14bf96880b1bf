"""redis-benchmark against the gateway, twemproxy in front of Redis, and that Redis itself.

All hold the same 200,000 values of 1 KiB, and the gateway's are encrypted and remote, with no near
cache. The three take turns in short rounds, and each figure is the median of the rounds' ratios.
"""

import csv
import os
import random
import statistics
import subprocess
from collections.abc import Mapping

from benchmarks.figures import Figure
from benchmarks.peers import RedisPeer, gateway, one_producer_market, redis_server, twemproxy

VALUE_BYTES = 1024
# The names that redis-benchmark draws from.
KEYS = [f"key:{number:012}" for number in range(200_000)]
CLIENTS = 16
ROUNDS = 13
# By pipeline depth. A round of SETs fills the gateway's write queue at least ten times over.
REQUESTS_PER_ROUND = {1: 25_000, 16: 100_000}
TARGET_OVER_TWEMPROXY = {1: 1.2, 16: 2.0}


def _fill(server: RedisPeer) -> None:
    for start in range(0, len(KEYS), 1000):
        server.client.mset({key: os.urandom(VALUE_BYTES) for key in KEYS[start : start + 1000]})


def _requests_per_second(server: RedisPeer, command: str, depth: int) -> float:
    """redis-benchmark exits with a failure at the first error reply."""
    flags = {
        "-h": "127.0.0.1",
        "-p": server.port,
        "-t": command,
        "-n": REQUESTS_PER_ROUND[depth],
        "-P": depth,
        "-c": CLIENTS,
        "-d": VALUE_BYTES,
        "-r": len(KEYS),
    }
    arguments = ["redis-benchmark", "--csv", *(str(it) for pair in flags.items() for it in pair)]
    report = subprocess.run(arguments, capture_output=True, text=True, check=True, timeout=300)
    return float(next(csv.DictReader(report.stdout.splitlines()))["rps"])


def _compare(servers: Mapping[str, RedisPeer], command: str, depth: int) -> list[Figure]:
    rounds = []
    for seed in range(ROUNDS):
        order = random.Random(seed).sample(list(servers), len(servers))
        rounds.append({name: _requests_per_second(servers[name], command, depth) for name in order})

    def against(peer: str, at_least: float | None) -> Figure:
        rates = (
            f"{name} {statistics.median(one[name] for one in rounds) / 1000:.0f}k/s"
            for name in ("gateway", peer)
        )
        return Figure(
            f"gateway {command}, pipeline {depth} / {peer}",
            statistics.median(one["gateway"] / one[peer] for one in rounds),
            ", ".join([*rates, servers["Redis"].version]),
            at_least=at_least,
        )

    return [against("twemproxy", TARGET_OVER_TWEMPROXY[depth]), against("Redis", None)]


def measure() -> list[Figure]:
    with (
        redis_server() as plain,
        twemproxy(plain) as proxy,
        one_producer_market() as market,
        gateway(market, "--size", "256MiB", "--local", "0") as ours,
    ):
        _fill(plain)
        _fill(ours)
        servers = {"gateway": ours, "twemproxy": proxy, "Redis": plain}
        figures = [
            figure
            for depth in REQUESTS_PER_ROUND
            for command in ("GET", "SET")
            for figure in _compare(servers, command, depth)
        ]
        for server in (ours, plain):
            info = server.client.info()
            assert (info["keyspace_misses"], server.client.dbsize()) == (0, len(KEYS)), info
    return figures
