"""fio's random 4 KiB reads and writes against the swap server, and against nbdkit over two hops.

Every device is first filled with 256 MiB that do not compress. Ours are encrypted, redundant and
wholly remote; nbdkit keeps one copy in plaintext. They take turns in short rounds, and each figure
is the median of the rounds' ratios. We acknowledge a write once it is sealed in a bounded send
window, while nbdkit waits for its far end.
"""

import random
import statistics
from collections.abc import Mapping
from contextlib import ExitStack

from benchmarks import fio
from benchmarks.figures import Figure
from benchmarks.nbd_servers import NbdServer, nbdkit_relay, nbdkit_version, swap_server
from benchmarks.peers import local_market
from memtrade_protocol.units import GIB, MIB

DEVICE_BYTES = 256 * MIB
DURABILITIES = ["replicas:2", "ec:2+1", "ec:4+2"]
PRODUCERS = 6
DEPTHS = [1, 16]
ROUNDS = {"read": 9, "write": 3}
ROUND_SECONDS = 0.5
TARGET_OVER_NBDKIT = {("replicas:2", "read", 1): 1.2, ("replicas:2", "read", 16): 2.5}


def _compare(servers: Mapping[str, NbdServer], action: str, depth: int) -> list[Figure]:
    rounds = []
    for seed in range(ROUNDS[action]):
        order = random.Random(seed).sample(list(servers), len(servers))
        rounds.append(
            {name: servers[name].random_pages(action, depth, ROUND_SECONDS, seed) for name in order}
        )

    def rate(name: str) -> str:
        return f"{statistics.median(one[name].per_second for one in rounds) / 1000:.1f}k/s"

    caveat = ", acknowledged from the send window" if action == "write" else ""
    return [
        Figure(
            f"swap {action}s, {name}, depth {depth} / nbdkit",
            statistics.median(one[name].per_second / one["nbdkit"].per_second for one in rounds),
            f"ours {rate(name)}{caveat}, {nbdkit_version()} {rate('nbdkit')}",
            at_least=TARGET_OVER_NBDKIT.get((name, action, depth)),
        )
        for name in DURABILITIES
    ]


def measure() -> list[Figure]:
    with (
        nbdkit_relay(DEVICE_BYTES) as peer,
        local_market(PRODUCERS, lend_bytes=GIB) as market,
        ExitStack() as ours,
    ):
        servers = {"nbdkit": peer}
        for name in DURABILITIES:
            servers[name] = ours.enter_context(swap_server(market, DEVICE_BYTES, name))
        for server in servers.values():
            fio.fill(server.socket_path)
            fio.check_filled(server.socket_path)
        return [
            figure
            for action in ROUNDS
            for depth in DEPTHS
            for figure in _compare(servers, action, depth)
        ]
