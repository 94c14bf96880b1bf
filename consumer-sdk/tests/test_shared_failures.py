"""A shared cache on both kinds of server, while stores and the broker come and go."""

import os
import time
from contextlib import ExitStack, closing

import pytest

from memtrade_cli.local_market import LocalMarket
from memtrade_protocol import models
from memtrade_protocol.client import BrokerClient
from memtrade_protocol.units import MIB
from tests.support.certificates import write_certificate
from tests.support.consumer import connect, count_hits, fill, round_trips, wait_until
from tests.support.shared_cache import StoreProxy, attach, new_cache, store_client
from tests.support.valkey import needs_valkey

pytestmark = needs_valkey
SERVERS = ["redis-server", "valkey-server"]


class MixedMarket(LocalMarket):
    """One producer for each server. The second speaks TLS."""

    def _launch_producer(self, name, token, state_dir):
        names = [producer.name for producer in self.producers]
        number = [*names, name].index(name)
        self._producer_settings["store_server"] = SERVERS[number]
        if number:
            certificate, key = write_certificate(self.directory)
            self._producer_settings |= {"store_tls_certificate": certificate, "store_tls_key": key}
        return super()._launch_producer(name, token, state_dir)


@pytest.fixture(scope="module")
def market(new_market_directory):
    with MixedMarket(new_market_directory()) as running:
        yield running


@pytest.fixture
def shared(client):
    with new_cache(client, "128MiB", spread=2) as cache:
        wait_until(lambda: is_settled(cache, producers=2))
        yield cache


@pytest.fixture
def network(market):
    with closing(StoreProxy(market.url)) as running:
        yield running


def is_settled(cache, producers):
    stats = cache.stats()
    return (stats.producers, stats.served_share) == (producers, 1)


def grant_of(client, cache, producer):
    (grant,) = (it for it in client.lease(cache.lease_id).grants if it.producer_id == producer.id)
    return grant


@pytest.mark.parametrize("server", SERVERS)
def test_every_call_works_under_the_acl_and_a_lost_piece_is_a_clean_miss(
    market, client, network, shared, server
):
    grant = grant_of(client, shared, market.producer(SERVERS.index(server)))
    with store_client(grant) as store, connect(market, network.url) as far:
        assert ("valkey_version" in store.info()) == grant.tls == (server == "valkey-server")
        cache = attach(far, shared.name)
        keys = [f"key:{index}" for index in range(40)]
        for call, expected in [
            (lambda: cache.set_many(dict.fromkeys(keys, b"value"), ttl="1h"), 40),
            (lambda: cache.get_many(keys), [b"value"] * 40),
            (lambda: [cache._update(key, lambda old: old).value for key in keys], [b"value"] * 40),
            (lambda: [cache._update(key, lambda old: None) for key in keys], [None] * 40),
            (lambda: (len(cache), cache.stats().records), (40, 40)),
            (lambda: cache.delete_many(keys[:30]), 30),
            (lambda: (cache.clear(), store.dbsize()), (True, 0)),
        ]:
            network.restore()  # So that each has to connect anew.
            assert call() == expected

        large = {"large": os.urandom(6 * MIB)}
        for which in (min, max):
            assert cache.set_many(large) == count_hits(cache, large) == 1
            assert "large" in cache
            store.delete(which(name for name in store.scan_iter(count=1000) if b":p" in name))
            assert (cache.get("large"), "large" in cache) == (None, False)

        values = fill(cache, 40)
        assert all(key in cache for key in values)
        evicted = store.delete(*store.keys("*:h*"))
        assert 40 - evicted <= count_hits(cache, values) < 40
        assert cache.stats().integrity_failures == 0


def test_large_values_in_stores_that_evict_are_whole_or_missing(shared):
    block = os.urandom(3 * MIB)
    values = {f"key:{index}": index.to_bytes(4) + block for index in range(40)}
    # Only while there is room is a value sure to be whole: later, any piece may be evicted.
    first = dict(list(values.items())[:4])
    assert shared.set_many(first) == count_hits(shared, first) == 4
    assert shared.set_many(values) == 40
    assert count_hits(shared, values) < 40
    stats = shared.stats()
    assert (stats.evictions > 0, stats.integrity_failures) == (True, 0)


def test_a_stale_map_gives_no_old_value_while_stores_come_and_go(market, client, network):
    with ExitStack() as stack:
        current = stack.enter_context(new_cache(client))
        outage = stack.enter_context(closing(StoreProxy(market.url)))
        # Neither hears of any change. One can ask the broker, and the other cannot.
        behind, cut_off = (
            attach(stack.enter_context(connect(market, each.url)), current.name)
            for each in (network, outage)
        )
        network.follows_polls = outage.has_broker = False
        stack.callback(setattr, network, "follows_polls", True)
        values = fill(current, 200)
        assert count_hits(behind, values) == count_hits(cut_off, values) == 200
        (first,) = client.lease(current.lease_id).grants

        def overwrite_or_delete_all(seed):
            values = fill(current, 200, seed=seed)
            deleted = list(values)[::4]
            assert current.delete_many(deleted) == 50
            return values | dict.fromkeys(deleted)

        # Its producer has no ninth slab, so a second store comes, and the first stays up.
        current.resize("576MiB")
        wait_until(lambda: is_settled(current, producers=2))
        with store_client(first) as store:
            assert store.dbsize() == 200, "the old values must be there to be misread"
        values = overwrite_or_delete_all(1)
        assert count_hits(behind, values) == 150
        wait_until(lambda: cut_off.stats().lease_error)
        kept_hits = count_hits(cut_off, values)
        assert 0 < kept_hits < 150

        # The second goes, and its partitions return to where their oldest values still lie.
        (second,) = (it for it in client.lease(current.lease_id).grants if it.id != first.id)
        gone = models.GrantSlabs(grant_id=second.id, slab_ids=second.slab_ids)
        update = models.LeaseUpdate(slabs=9 - len(gone.slab_ids), release=[gone])
        with BrokerClient(market.url, market.consumer_token) as broker:
            broker.update_lease(current.lease_id, update)
        wait_until(lambda: is_settled(current, producers=1))
        assert count_hits(current, values) == kept_hits
        values = overwrite_or_delete_all(2)
        assert count_hits(behind, values) >= count_hits(cut_off, values) == kept_hits
        assert (cut_off.set_many(dict.fromkeys(values, b"")) < 200, cut_off.clear()) == (1, False)
        outage.has_broker = True


@pytest.mark.parametrize("reason", ["corrupt", "unreachable"])
def test_a_failing_store_is_reported_and_replaced(market, client, network, shared, reason):
    values = fill(shared, 40)
    before = {grant.id for grant in client.lease(shared.lease_id).grants}
    with connect(market, network.url) as far:
        cache = attach(far, shared.name, timeout="1s")
        if reason == "corrupt":
            with store_client(client.lease(shared.lease_id).grants[0]) as store:
                store.append(store.keys()[0], b"!")
            assert count_hits(cache, values) == 39
        else:
            network.withheld = []
            assert count_hits(cache, values, timeout="100ms") == 0

        def reasons():
            return [event.data.get("reason") for event in client.events(shared.lease_id)]

        wait_until(lambda: reason in reasons())
    assert before - {grant.id for grant in client.lease(shared.lease_id).grants}
    wait_until(lambda: count_hits(shared, values) < 39 and shared.stats().served_share == 1)
    wait_until(lambda: round_trips(shared))  # A report on the other store may be on its way.


def test_a_killed_producer_costs_misses_and_leaves_no_old_value(market, client, shared):
    values = fill(shared, 40)
    market.kill_producer(1)
    try:
        wait_until(lambda: count_hits(shared, values) < 40)
        newer = dict.fromkeys(values, b"newer")
        stored = shared.set_many(newer, timeout="4s")
        assert 0 < stored == count_hits(shared, newer) < 40
    finally:
        market.start_producer(1)
    assert shared.sync()
    wait_until(lambda: shared.stats().served_share == 1)
    assert set(attach(client, shared.name).get_many(values)) == {b"newer", None}
    wait_until(lambda: shared.set_many(values) == count_hits(shared, values) == 40)


def test_it_works_until_expiry_without_the_broker_and_then_takes_a_new_lease(market, client):
    with new_cache(client) as cache, BrokerClient(market.url, market.consumer_token) as broker:
        other, lapsed = attach(client, cache.name), cache.lease_id
        values = fill(cache, 10)
        earliest_expiry = time.monotonic() + 3
        broker.update_lease(lapsed, models.LeaseUpdate(duration_seconds=3))
        for each in (cache, other):
            each._attachment.refresh()
        market.kill_broker()
        try:
            works = count_hits(other, values) == 10 and round_trips(cache)
            assert works or time.monotonic() > earliest_expiry
            # On a busy machine the broker may have had time to renew it for a minute.
            wait_until(lambda: {it.stats().lease_state for it in (cache, other)} == {"expired"}, 90)
            assert (count_hits(other, values), cache.set("key", b"value")) == (0, False)
        finally:
            market.start_broker()
        wait_until(lambda: round_trips(cache) and other.get("probe"))
        assert lapsed != cache.lease_id == other.lease_id
        assert count_hits(other, values) == 0
