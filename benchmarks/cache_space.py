"""How much of a lease holds values, and what an entry costs the consumer, on generated data."""

import os
import random
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import memtrade
from benchmarks.figures import Figure
from benchmarks.peers import one_producer_market, redis_server, resident_bytes
from memtrade_protocol.units import KIB, MIB

LEASE_BYTES = 256 * MIB
CHURN_TURNOVERS = 8
SMALLEST_BYTES, LARGEST_BYTES = 32, 64 * KIB
KEY_BYTES = 17
# They span a growth of the hash table, so that one of them finds it at about its emptiest.
ENTRY_COUNTS = (930_000, 1_150_000, 1_300_000, 1_550_000)
# A lease holds 0.93 and 1.2 million of these; the second comes soon after the table has grown.
EVICTING_VALUE_BYTES = (272, 208)
EVICTING_TURNOVERS = 3


def _payload_share(cache: memtrade.Cache) -> float:
    stats = cache.stats()
    assert stats.capacity_bytes == LEASE_BYTES
    assert stats.evictions > 0
    return stats.payload_bytes / stats.capacity_bytes


def _uniform_share(cache: memtrade.Cache) -> float:
    value = os.urandom(KIB)
    for number in range(2 * LEASE_BYTES // KIB):
        cache.set(f"key:{number}", value)
    return _payload_share(cache)


def _redis_uniform_share() -> float:
    value = os.urandom(KIB)
    with redis_server() as peer:
        for start in range(0, LEASE_BYTES // KIB, KIB):
            peer.client.mset({f"key:{number}": value for number in range(start, start + KIB)})
        return LEASE_BYTES / resident_bytes(peer.pid)


def _lowest_share_under_churn(cache: memtrade.Cache) -> float:
    """Writes, overwrites and deletes, of log-uniform sizes in a range that keeps shifting."""
    chance, noise, shares = random.Random(1), os.urandom(LARGEST_BYTES), []
    for turnover in range(CHURN_TURNOVERS):
        largest = (LARGEST_BYTES, 2 * KIB, 16 * KIB)[turnover % 3]
        written_bytes = 0
        while written_bytes < LEASE_BYTES:
            key = f"key:{chance.randrange(2_000_000)}"
            if chance.random() < 0.1:
                cache.delete(key)
                continue
            size = round(SMALLEST_BYTES * (largest / SMALLEST_BYTES) ** chance.random())
            cache.set(key, noise[:size])
            written_bytes += size
        shares.append(_payload_share(cache))
    return min(shares)


def _resident_bytes_per_entry(url: str, token: str) -> list[float]:
    """Runs in a fresh process, whose heap has no freed memory to hide growth in."""
    with memtrade.Client(url, token) as client, client.cache(LEASE_BYTES) as cache:
        value, costs, written = bytes(100), [], 0
        before = resident_bytes(os.getpid())
        for count in ENTRY_COUNTS:
            for number in range(written, count):
                cache.set(f"{number:0{KEY_BYTES}}", value)
            written = count
            assert cache.sync()
            assert len(cache) == count
            costs.append((resident_bytes(os.getpid()) - before) / count - KEY_BYTES)
        return costs


def _resident_bytes_per_entry_when_full(url: str, token: str, value_bytes: int) -> float:
    """As above, but only a cache that evicts has a history."""
    with memtrade.Client(url, token) as client, client.cache(LEASE_BYTES) as cache:
        value, before = bytes(value_bytes), resident_bytes(os.getpid())
        for number in range(EVICTING_TURNOVERS * LEASE_BYTES // value_bytes):
            cache.set(f"{number:0{KEY_BYTES}}", value)
        assert cache.sync()
        assert cache.stats().evictions > len(cache)
        return (resident_bytes(os.getpid()) - before) / len(cache) - KEY_BYTES


def measure() -> list[Figure]:
    with one_producer_market() as market:
        with (
            memtrade.Client(market.url, market.consumer_token) as client,
            client.cache(LEASE_BYTES) as cache,
        ):
            uniform, churned = _uniform_share(cache), _lowest_share_under_churn(cache)
        with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as fresh:
            job = fresh.submit(_resident_bytes_per_entry, market.url, market.consumer_token)
            costs = job.result()
            when_full = partial(
                _resident_bytes_per_entry_when_full, market.url, market.consumer_token
            )
            full_costs = list(fresh.map(when_full, EVICTING_VALUE_BYTES))
    peer = f"1 KiB values; Redis {_redis_uniform_share():.2f} of its resident size"
    mix = f"32 B to 64 KiB, lowest of {CHURN_TURNOVERS} turnovers"
    spread, full_spread = (
        f"resident; highest of {', '.join(f'{cost:.1f}' for cost in each)}"
        for each in (costs, full_costs)
    )
    return [
        Figure("payload per leased byte", uniform, peer, at_least=0.93),
        Figure("the same after mixed churn", churned, mix, at_least=0.8),
        Figure("consumer bytes per entry beside the key", max(costs), spread, at_most=64),
        Figure(
            "the same while evicting, with the history", max(full_costs), full_spread, at_most=64
        ),
    ]
