"""Encrypted, remote 1 KiB values against plaintext redis-py with hiredis, both over loopback TCP.

Both hold the same 200 MiB. The contenders take turns in short rounds on the same random keys, and
each figure is the median of the rounds' ratios.
"""

import os
import random
import socket
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import redis.utils

import memtrade
from benchmarks.figures import Figure
from benchmarks.peers import one_producer_market, redis_server

VALUE_BYTES = 1024
KEYS = [f"key:{number:07}" for number in range(200 * 1024)]
BATCH_KEYS = 64
ROUNDS = 21
CALLS_PER_ROUND = 2000
# Ours are queued, so a round must be long enough to fill the queue many times over.
QUEUED_SETS_PER_ROUND = 40_000


def _seconds_per_call(call: Callable[[Any], object], arguments: Sequence[Any]) -> float:
    started = time.perf_counter()
    for argument in arguments:
        call(argument)
    return (time.perf_counter() - started) / len(arguments)


def _seconds_per_set(store: Any, keys: Sequence[str], finish: Callable[[], object]) -> float:
    value = os.urandom(VALUE_BYTES)
    started = time.perf_counter()
    for key in keys:
        store.set(key, value)
    has_finished = finish()
    elapsed = time.perf_counter() - started
    assert has_finished, "the writes did not all reach the server"
    return elapsed / len(keys)


def _seconds_per_bare_get(connection: socket.socket, keys: Sequence[str]) -> float:
    """The least that Python can do: the requests are built beforehand and nothing is parsed."""
    requests = [f"*2\r\n$3\r\nGET\r\n${len(key)}\r\n{key}\r\n".encode() for key in keys]
    reply_bytes = len(f"${VALUE_BYTES}\r\n\r\n") + VALUE_BYTES
    started = time.perf_counter()
    for request in requests:
        connection.sendall(request)
        connection.recv(reply_bytes, socket.MSG_WAITALL)
    return (time.perf_counter() - started) / len(keys)


def _round(cache: memtrade.Cache, peer: Any, bare: socket.socket, seed: int) -> dict[str, float]:
    chance = random.Random(seed)
    keys = chance.choices(KEYS, k=CALLS_PER_ROUND)
    batches = [chance.choices(KEYS, k=BATCH_KEYS) for _ in range(CALLS_PER_ROUND // 10)]
    queued_keys = chance.choices(KEYS, k=QUEUED_SETS_PER_ROUND)
    turns: list[tuple[str, Callable[[], float]]] = [
        ("get", lambda: _seconds_per_call(cache.get, keys)),
        ("redis get", lambda: _seconds_per_call(peer.get, keys)),
        ("bare get", lambda: _seconds_per_bare_get(bare, keys)),
        ("get_many", lambda: _seconds_per_call(cache.get_many, batches)),
        ("redis mget", lambda: _seconds_per_call(peer.mget, batches)),
        ("set", lambda: _seconds_per_set(cache, queued_keys, cache.sync)),
        ("redis set", lambda: _seconds_per_set(peer, keys, lambda: True)),
    ]
    chance.shuffle(turns)
    return {name: turn() for name, turn in turns}


def _fill(cache: memtrade.Cache, peer: Any) -> None:
    for start in range(0, len(KEYS), 1024):
        items = {key: os.urandom(VALUE_BYTES) for key in KEYS[start : start + 1024]}
        cache.set_many(items)
        peer.mset(items)
    assert cache.sync()
    assert cache.get_many(KEYS[::100]) == peer.mget(KEYS[::100])


def measure() -> list[Figure]:
    assert redis.utils.HIREDIS_AVAILABLE, "the peer must have its fast parser"
    with (
        redis_server() as peer,
        socket.create_connection(("127.0.0.1", peer.port)) as bare,
        one_producer_market() as market,
        memtrade.Client(market.url, market.consumer_token) as client,
        client.cache("256MiB", transport="tcp") as cache,
    ):
        bare.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        _fill(cache, peer.client)
        rounds = [_round(cache, peer.client, bare, seed) for seed in range(ROUNDS)]
        stats, version = cache.stats(), peer.version
    assert (stats.misses, stats.failed_writes, stats.entries) == (0, 0, len(KEYS)), stats

    def compare(above: str, below: str) -> tuple[float, str]:
        times = (
            f"{name} {statistics.median(one[name] for one in rounds) * 1e6:.1f} us"
            for name in (above, below)
        )
        ratio = statistics.median(one[above] / one[below] for one in rounds)
        return ratio, ", ".join([*times, version])

    return [
        Figure("get latency / redis-py", *compare("get", "redis get"), at_most=0.3),
        Figure("get latency / bare socket", *compare("get", "bare get"), at_most=1),
        Figure("get_many(64) keys/s / MGET", *compare("redis mget", "get_many"), at_least=2),
        Figure("set rate with sync / redis-py", *compare("redis set", "set"), at_least=30),
    ]
