"""Mapped slabs that are taken back, or whose producer dies, while they are being copied."""

import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest
from redis import ResponseError

from memtrade_producer.control import Order, ask
from memtrade_protocol.units import KIB, MIB, SLAB_BYTES
from tests.support import regions
from tests.support.consumer import PATIENT, connect, count_hits, fill, wait_until
from tests.support.gateway import start_gateway
from tests.support.signals import paused

ENTRIES = 1200


@pytest.fixture(scope="module")
def market(start_module_market):
    """Each test needs up to three producers, and gives back the one that it has spoilt."""
    beats = {"heartbeat_interval": "1s", "heartbeat_timeout": "4s"}
    return start_module_market(
        producers=3, lend_bytes=SLAB_BYTES, mapped=True, broker_settings=beats
    )


@pytest.fixture
def client(market):
    with connect(market) as connected:
        yield connected


@pytest.fixture(params=["reclaimed", "killed"])
def take_slab(request, market):
    """Takes a producer's slab without notice, one way or the other."""
    spoilt = []

    def take(producer_id):
        spoilt.append(producer_id)
        if request.param == "reclaimed":
            order = Order(
                action="reclaim", size_bytes=SLAB_BYTES, notice_seconds=0, for_seconds=600
            )
            ask(market.producer(producer_id).state_dir, order)
        else:
            market.kill_producer(producer_id)

    yield take
    for producer_id in spoilt:
        market.stop_producer(producer_id)
        market.start_producer(producer_id)


@contextmanager
def slab_file(market, producer_id):
    """Gives a function for the RAM that the producer's slab occupies, by the kernel's count."""
    slabd_pid = ask(market.producer(producer_id).state_dir, Order(action="status")).slabd_pid
    with ExitStack() as closing:
        files = []
        for link in Path(f"/proc/{slabd_pid}/fd").iterdir():
            with suppress(FileNotFoundError):
                if "memtrade-slab" in str(link.readlink()) and link.stat().st_size >= SLAB_BYTES:
                    files.append(closing.enter_context(link.open("rb")))
        (file,) = files
        yield lambda: os.fstat(file.fileno()).st_blocks * 512


@contextmanager
def repeating(*works):
    """Each runs over and over in a thread, from before the block until after it."""
    is_over, have_run = threading.Event(), threading.Barrier(len(works) + 1, timeout=60)

    def repeat(work):
        try:
            work()
        finally:
            have_run.wait()
        while not is_over.is_set():
            work()
        work()

    with ThreadPoolExecutor() as threads:
        running = [threads.submit(repeat, work) for work in works]
        try:
            have_run.wait()
            yield
        finally:
            is_over.set()
            for each in running:
                each.result()


def a_holder(client, lease_id):
    return client.lease(lease_id).grants[0].producer_id


def test_a_busy_cache_gives_misses_and_the_memory_comes_back(market, client, take_slab):
    """With no protection, nothing but the tier stands between a hole and the caller."""
    cache = client.cache("128MiB", protection="none", transport="cxl", timeout=PATIENT)
    values, owner = fill(cache, ENTRIES, 64 * KIB), a_holder(client, cache.lease_id)
    keys = list(values)

    def read_one_by_one():
        sample = random.sample(keys, 50)
        assert [key for key in sample if cache.get(key) not in (None, values[key])] == []

    def read_in_batches():
        count_hits(cache, {key: values[key] for key in random.sample(keys, 50)})

    def rewrite():
        key = random.choice(keys[:100])
        cache.set(key, values[key])

    with slab_file(market, owner) as occupied_bytes:
        assert count_hits(cache, values) == ENTRIES
        assert (occupied_bytes() >= SLAB_BYTES, cache.stats().tcp_batches) == (True, 0)
        with repeating(read_one_by_one, read_in_batches, rewrite):
            take_slab(owner)
            wait_until(lambda: occupied_bytes() < 4 * MIB)
            wait_until(lambda: count_hits(cache, values) < ENTRIES)
        assert count_hits(cache, values) > 0
        assert occupied_bytes() < 4 * MIB


def test_a_busy_region_loses_nothing(client, take_slab):
    region = regions.open_region(client, 1024, local_pages=64, durability="replicas:2", pool=0)
    plain, words = regions.fill(region), regions.words(region)

    def change_and_check():
        words[::512] += np.uint64(1)
        plain[::512] += np.uint64(1)
        assert np.array_equal(words, plain)

    def is_rebuilt():
        stats = region.stats()
        holders = {it.producer_id for it in stats.producers if it.is_up and it.slabs}
        return owner not in holders and len(holders) == 2 and stats.health == "healthy"

    owner = region.stats().producers[0].producer_id
    with repeating(change_and_check):
        take_slab(owner)
        wait_until(is_rebuilt, seconds=120)
    stats = region.stats()
    assert (stats.lost_pages, stats.corrupt_splits) == (0, 0)
    assert (stats.tiers["cxl"] >= 2, stats.tier_trouble) == (True, None)


def test_a_frozen_consumer_cannot_keep_the_memory(market, client, take_slab):
    flags = ["--min-size", "64MiB", "--timeout", PATIENT]
    with start_gateway(market, *flags, size="64MiB") as gateway, gateway.client() as redis:
        value, owner = os.urandom(MIB), a_holder(client, gateway.lease_id)
        assert redis.set("key", value)
        wait_until(lambda: redis.info("memtrade")["direct_batches"])
        with slab_file(market, owner) as occupied_bytes, paused(gateway.process.pid):
            assert occupied_bytes() >= SLAB_BYTES
            take_slab(owner)
            wait_until(lambda: occupied_bytes() < 4 * MIB)
        # An error until the gateway gives a dead producer up.
        with suppress(ResponseError):
            assert redis.get("key") in (None, value)
        assert redis.ping()
