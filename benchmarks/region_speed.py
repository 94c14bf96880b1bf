"""A far region's page faults against `get`s of 1 KiB from an encrypted cache in the same market.

Each region holds 256 MiB that do not compress, with a sixteenth of it local and no pool. Pages are
touched in a random order that repeats only after all of them, so every touch is a remote fault,
and evicts a page. The contenders take turns, and each figure is the median of the rounds' ratios.
"""

import itertools
import os
import random
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import memtrade
from benchmarks.figures import Figure
from benchmarks.peers import local_market
from memtrade_protocol.units import KIB, MIB

PAGE_BYTES = 4096
REGION_BYTES = 256 * MIB
LOCAL_BYTES = REGION_BYTES // 16
DURABILITIES = ["replicas:2", "ec:2+1"]
PRODUCERS = 3
VALUE_BYTES = KIB
KEYS = [f"key:{number:07}" for number in range(200 * 1024)]
ROUNDS = 21
CALLS_PER_ROUND = 2000
LEAST_REMOTE_SHARE = 0.99
TARGET_OVER_GET = {"read": 3.0, "write": None}


class _Toucher:
    def __init__(self, region: memtrade.Region) -> None:
        self._region = region
        for start in range(0, REGION_BYTES, MIB):
            region.buffer[start : start + MIB] = os.urandom(MIB)
        region.sync()
        offsets = range(0, REGION_BYTES, PAGE_BYTES)
        self._offsets = itertools.cycle(random.Random(0).sample(offsets, len(offsets)))

    def settle(self, action: str) -> None:
        """Leave resident only what `action` touched, so that it pays for its own evictions."""
        self._touch(action, 2 * LOCAL_BYTES // PAGE_BYTES)

    def seconds_per_fault(self, action: str) -> float:
        before = self._region.stats()
        seconds = self._touch(action, CALLS_PER_ROUND)
        after = self._region.stats()
        remote_reads = after.remote_reads - before.remote_reads
        assert remote_reads >= LEAST_REMOTE_SHARE * CALLS_PER_ROUND, (before, after)
        return seconds / CALLS_PER_ROUND

    def _touch(self, action: str, count: int) -> float:
        buffer, offsets = self._region.buffer, list(itertools.islice(self._offsets, count))
        started = time.perf_counter()
        if action == "read":
            for offset in offsets:
                buffer[offset]
        else:
            for offset in offsets:
                buffer[offset] = 1
        return time.perf_counter() - started


def _seconds_per_get(cache: memtrade.Cache, chance: random.Random) -> float:
    keys = chance.choices(KEYS, k=CALLS_PER_ROUND)
    started = time.perf_counter()
    for key in keys:
        cache.get(key)
    return (time.perf_counter() - started) / len(keys)


def _compare(cache: memtrade.Cache, regions: dict[str, _Toucher], action: str) -> list[Figure]:
    chance = random.Random(0)
    turns: dict[str, Callable[[], float]] = {"get": partial(_seconds_per_get, cache, chance)}
    for name, region in regions.items():
        region.settle(action)
        turns[name] = partial(region.seconds_per_fault, action)
    rounds = [
        {name: turns[name]() for name in chance.sample(list(turns), len(turns))}
        for _ in range(ROUNDS)
    ]

    def latency(name: str) -> str:
        return f"{statistics.median(one[name] for one in rounds) * 1e6:.1f} us"

    return [
        Figure(
            f"region {action} fault, {name} / cache get",
            statistics.median(one[name] / one["get"] for one in rounds),
            f"fault {latency(name)}, get {latency('get')}",
            at_most=TARGET_OVER_GET[action],
        )
        for name in regions
    ]


def measure() -> list[Figure]:
    with (
        local_market(PRODUCERS, lend_bytes=1024 * MIB) as market,
        memtrade.Client(market.url, market.consumer_token) as client,
        client.cache("256MiB", transport="tcp") as cache,
        ExitStack() as opened,
    ):
        for start in range(0, len(KEYS), 1024):
            cache.set_many({key: os.urandom(VALUE_BYTES) for key in KEYS[start : start + 1024]})
        assert cache.sync()
        regions = {}
        for name in DURABILITIES:
            region = client.region(
                REGION_BYTES,
                local=LOCAL_BYTES,
                durability=name,
                pool=0,
                spill="none",
                transport="tcp",
            )
            regions[name] = _Toucher(opened.enter_context(region))
        figures = [it for action in TARGET_OVER_GET for it in _compare(cache, regions, action)]
        stats = cache.stats()
    assert (stats.misses, stats.entries) == (0, len(KEYS)), stats
    return figures
