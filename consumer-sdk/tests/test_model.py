"""Seeded workloads checked against a dictionary: a read gives the latest value or a miss."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from memtrade_protocol.units import KIB
from tests.support.consumer import PATIENT, connect

THREADS = 4
STEPS = 2500
KEYS_PER_THREAD = 400
SIZES_BYTES = [8, 100, KIB, 20 * KIB, 150 * KIB, 600 * KIB]


def run_model(cache, seed):
    """Each thread has keys of its own, but they all compete for the same space."""
    generator = random.Random(seed)
    model, hits = {}, 0

    def some_keys(count):
        return [f"{seed}:{generator.randrange(KEYS_PER_THREAD)}" for _ in range(count)]

    def new_value():
        return generator.randbytes(8) * generator.randint(0, generator.choice(SIZES_BYTES) // 4)

    for step in range(STEPS):
        (key,), action = some_keys(1), generator.random()
        reads = []
        if action < 0.35:
            model[key] = new_value()
            assert cache.set(key, model[key])
        elif action < 0.4:
            batch = [(each, new_value()) for each in some_keys(8)]
            model.update(batch)
            cache.set_many(batch)
        elif action < 0.5:
            assert cache.delete(key) <= (model.pop(key, None) is not None)
        elif action < 0.9:
            reads = [(key, cache.get(key))]
        else:
            keys = some_keys(8)
            reads = zip(keys, cache.get_many(keys), strict=True)
        for key, value in reads:
            is_right = value is None or value == model.get(key)
            assert is_right, f"seed {seed}, step {step}, key {key}"
            hits += value is not None
    return hits


# Without a seal to catch them, reads of space that was reused would show as wrong values.
@pytest.mark.parametrize("protection", ["encrypt", "none"])
def test_reads_match_a_model_under_eviction_and_threads(client, protection):
    cache = client.cache("64MiB", protection=protection, timeout=PATIENT)
    with ThreadPoolExecutor(THREADS) as pool:
        hits = list(pool.map(run_model, [cache] * THREADS, range(THREADS)))
    stats = cache.stats()
    assert min(hits) > STEPS / 10
    assert stats.evictions > 0
    assert (stats.hits, stats.integrity_failures, stats.lost_slabs) == (sum(hits), 0, 0)


@pytest.mark.parametrize("protection", ["encrypt", "none"])
def test_readers_of_a_busy_key_never_go_back_in_time(client, protection):
    cache = client.cache("64MiB", protection=protection, timeout=PATIENT)
    written, done = 0, threading.Event()

    def read():
        hits = 0
        while not (done.is_set() and hits):
            at_least = written
            if (value := cache.get("key")) is not None:
                assert value == value[:4] * 2 * KIB
                assert int.from_bytes(value[:4]) >= at_least
                hits += 1

    with ThreadPoolExecutor(3) as pool:
        readers = [pool.submit(read) for _ in range(3)]
        try:
            for version in range(1, 10_000):
                cache.set("key", version.to_bytes(4) * 2 * KIB)
                written = version
        finally:
            done.set()
        for reader in readers:
            reader.result()
    assert cache.stats().integrity_failures == 0


def test_other_threads_run_while_a_read_waits(market, proxy):
    arrived, proceed = threading.Event(), threading.Event()

    def hold(frame):
        arrived.set()
        proceed.wait(60)
        yield frame.encode()

    with connect(market, proxy.url) as client, ThreadPoolExecutor(1) as pool:
        cache = client.cache("64MiB", timeout=PATIENT)
        assert cache.set("key", b"value")
        assert cache.sync()
        with proxy.fault(hold):
            reading = pool.submit(cache.get, "key")
            assert arrived.wait(60)
            assert cache.set("other", b"value")
            assert not reading.done()
            proceed.set()
            assert reading.result() == b"value"
