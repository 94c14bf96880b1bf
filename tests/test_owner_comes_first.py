"""An owner gets memory back, and the consumer carries on."""

import pytest

from memtrade_protocol.units import KIB, MIB, SLAB_BYTES
from tests.support.consumer import PATIENT, connect, count_hits, fill, wait_until
from tests.support.fake_machine import process_bytes

ENTRIES = 1600


@pytest.fixture(scope="module")
def market(start_module_market):
    """Each test needs three producers, and leaves one of them with nothing to lend."""
    return start_module_market(producers=5, lend_bytes=SLAB_BYTES)


@pytest.fixture
def client(market):
    with connect(market) as connected:
        yield connected


@pytest.fixture
def cache(client):
    return client.cache("128MiB", timeout=PATIENT)


@pytest.fixture
def owner(client, cache):
    """One of the cache's two producers."""
    return client.lease(cache.lease_id).grants[0].producer_id


@pytest.fixture
def values(cache):
    """More than one slab holds, so both producers have some."""
    return fill(cache, ENTRIES, size_bytes=64 * KIB)


def wait_until_replaced(owner, client, cache):
    def is_replaced():
        grants = client.lease(cache.lease_id).grants
        places = [grant.producer_id for grant in grants for _ in grant.slab_ids]
        return owner not in places and len(places) == cache.stats().slabs == 2

    wait_until(is_replaced)


def test_with_notice_every_entry_moves_while_some_are_rewritten(
    market, client, cache, values, owner
):
    market.reclaim(owner, SLAB_BYTES, notice="10s")
    for key in list(values)[::10]:
        # Small, so that they need no eviction even before the replacement slab arrives.
        values[key] = values[key][:32]
        assert cache.set(key, values[key])
    wait_until_replaced(owner, client, cache)
    stats = cache.stats()
    assert count_hits(cache, values) == ENTRIES, stats
    assert stats.moved_entries > 0
    assert stats.lost_entries == stats.integrity_failures == 0


def test_without_notice_only_that_producers_entries_miss(market, client, cache, values, owner):
    market.reclaim(owner, SLAB_BYTES, notice="0s")
    count_hits(cache, values)
    wait_until_replaced(owner, client, cache)
    stats = cache.stats()
    assert 0 < count_hits(cache, values) == ENTRIES - stats.lost_entries < ENTRIES
    assert (stats.lost_slabs, stats.integrity_failures) == (1, 0)
    assert "grant.revoked" in {event.type for event in client.events(cache.lease_id)}
    cache.clear()
    assert count_hits(cache, fill(cache, ENTRIES, 64 * KIB, seed=1)) == ENTRIES


def test_memory_returns_without_the_broker(market, cache, values, owner):
    slabd_pid = market.producer_status(owner)["slabd_pid"]
    before_bytes = process_bytes(slabd_pid)
    market.kill_broker()
    market.reclaim(owner, SLAB_BYTES, notice="0s")
    wait_until(lambda: process_bytes(slabd_pid) < before_bytes - 32 * MIB)
    assert 0 < count_hits(cache, values) < ENTRIES
    market.start_broker()
    wait_until(lambda: cache.stats().lost_slabs == 1 and cache.stats().slabs == 2)
