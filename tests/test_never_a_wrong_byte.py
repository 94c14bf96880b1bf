"""A producer can neither read data nor alter it unnoticed, and a bad one costs only misses."""

import os
import random
import signal
from contextlib import closing
from dataclasses import replace

import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from tests.support.consumer import (
    PATIENT,
    connect,
    count_hits,
    fill,
    round_trips,
    run_program,
    stored_bytes,
    wait_until,
)
from tests.support.proxy import DONE, HEADER, MarketProxy, flip_bit, substitute, trickle
from tests.support.signals import freeze, paused

SEALED = ["encrypt", "integrity"]
SECRET = b"the launch code is 0000, as ever"


@pytest.fixture(scope="module")
def market(start_module_market):
    return start_module_market(producers=3)


@pytest.fixture
def proxy(market):
    with closing(MarketProxy(market.url)) as running:
        yield running


@pytest.fixture
def client(market, proxy):
    with connect(market, proxy.url) as connected:
        yield connected


def nonce(counter):
    return counter.to_bytes(12, "little")


def only_grant(client, cache):
    (grant,) = client.lease(cache.lease_id).grants
    return grant


def store(cache, key, value):
    assert cache.set(key, value)
    assert cache.sync(PATIENT)


class TestWhatAProducerHolds:
    def test_encrypted_values_are_aes_gcm_with_a_fresh_nonce_for_each_write(self, client):
        cache = client.cache("64MiB", timeout=PATIENT)
        store(cache, "first", SECRET)
        store(cache, "second", SECRET)
        stored, cipher = stored_bytes(only_grant(client, cache), 96), AESGCM(cache.export_key())
        assert len(cache.export_key()) == 32
        assert cipher.decrypt(nonce(1), stored[:48], None) == SECRET
        assert cipher.decrypt(nonce(2), stored[48:], None) == SECRET

    def test_integrity_stores_the_value_and_a_tag_over_it(self, client):
        cache = client.cache("64MiB", protection="integrity", timeout=PATIENT)
        store(cache, "key", SECRET)
        tag = AESGCM(cache.export_key()).encrypt(nonce(1), b"", SECRET)
        assert stored_bytes(only_grant(client, cache), 48) == SECRET + tag

    @pytest.mark.parametrize("protection", [*SEALED, "none"])
    def test_keys_never_leave_and_values_do_only_unencrypted(self, client, proxy, protection):
        cache = client.cache("64MiB", protection=protection, timeout=PATIENT)
        store(cache, "a telling key", SECRET * 100)
        assert cache.get("a telling key") == SECRET * 100
        for seen in (proxy.sent_to_producers, stored_bytes(only_grant(client, cache), 1 << 16)):
            assert b"a telling key" not in seen
            assert cache.export_key() not in seen
            assert (SECRET[:8] in seen) == (protection != "encrypt")


@pytest.mark.parametrize("protection", SEALED)
class TestALyingProducer:
    @pytest.fixture
    def cache(self, client, protection):
        return client.cache("64MiB", protection=protection, timeout=PATIENT)

    @pytest.mark.parametrize("index", [0, -1], ids=["value", "tag"])
    def test_a_flipped_bit_is_a_miss_and_ends_the_grant(self, client, proxy, cache, index):
        store(cache, "key", SECRET)
        liar = only_grant(client, cache).id
        with proxy.fault(flip_bit(index)):
            assert cache.get("key") is None
        assert cache.stats().integrity_failures == 1
        wait_until(lambda: liar not in [grant.id for grant in client.lease(cache.lease_id).grants])
        wait_until(lambda: round_trips(cache))

    def test_another_keys_value_is_a_miss(self, proxy, cache):
        store(cache, "mine", b"1" * 32)
        store(cache, "theirs", b"2" * 32)
        assert cache.get("theirs") == b"2" * 32
        with proxy.fault(substitute(proxy.last_data)):
            assert cache.get("theirs") == b"2" * 32
            assert cache.get("mine") is None
        assert cache.stats().integrity_failures == 1

    def test_a_replayed_older_value_is_a_miss(self, proxy, cache):
        store(cache, "balance", b"100")
        assert cache.get("balance") == b"100"
        older = proxy.last_data
        store(cache, "balance", b"000")
        with proxy.fault(substitute(older)):
            assert cache.get("balance") is None
        assert cache.stats().integrity_failures == 1

    def test_a_batch_with_one_bad_value_has_no_wrong_one(self, proxy, cache):
        values = fill(cache, 50)
        with proxy.fault(flip_bit(-1)):
            assert count_hits(cache, values) < 50


def hang_up_halfway(frame):
    yield frame.encode()[:20]
    raise ConnectionResetError


BROKEN_REPLIES = {
    "noise": lambda frame: [random.Random(0).randbytes(4096)],
    "another protocol": lambda frame: [b"HTTP/1.1 400 Bad Request\r\n\r\n"],
    "huge length": lambda frame: [HEADER.pack(DONE, frame.count, frame.tag, 2**32 - 1)],
    "wrong tag": lambda frame: [replace(frame, tag=frame.tag + 7).encode()],
    "no outcomes": lambda frame: [replace(frame, count=0, body=b"").encode()],
    "too short": lambda frame: [frame.with_data(frame.data[:-1]).encode()],
    "too long": lambda frame: [frame.with_data(b"!" + frame.data).encode()],
    "endless throttle": lambda frame: [HEADER.pack(17, 0, frame.tag, 4) + b"\xff" * 4],
    "cut off": hang_up_halfway,
    "silence": lambda frame: [],
    "trickle": trickle,
}


# No seal stands behind the framing here, so a mistake in it would show as a wrong value.
@pytest.mark.parametrize("answer", BROKEN_REPLIES.values(), ids=BROKEN_REPLIES)
def test_a_broken_reply_is_a_miss_and_the_cache_recovers(client, proxy, answer):
    cache = client.cache("64MiB", protection="none")
    values = fill(cache, 10)
    with proxy.fault(answer):
        assert cache.get("key:0", timeout=0.2) is None
        assert count_hits(cache, values, timeout=0.2) == 0
    wait_until(lambda: round_trips(cache))
    count_hits(cache, values)


def test_a_late_reply_is_not_taken_for_the_next_one(client, proxy):
    cache = client.cache("64MiB", protection="none", timeout=PATIENT)
    values = fill(cache, 2)
    for _ in range(3):
        with proxy.late_replies():
            assert cache.get("key:0", timeout="50ms") is None
        assert wait_until(lambda: cache.get("key:1")) == values["key:1"]
    assert cache.stats().timeouts >= 3
    assert cache.stats().lost_slabs == 0


def test_a_producer_that_only_ever_throttles_is_replaced(client, proxy):
    cache = client.cache("64MiB")
    fill(cache, 1)
    with proxy.fault(BROKEN_REPLIES["endless throttle"]):
        wait_until(lambda: cache.get("key:0") is None and cache.stats().lost_slabs)


def test_a_stalled_producer_costs_none_of_the_others_values(market):
    with connect(market) as client:
        cache = client.cache("128MiB", spread=2, timeout=PATIENT)
        values = fill(cache, 400, size_bytes=20_000)
        stalled, _ = client.lease(cache.lease_id).grants
        slabd_pid = market.producer_status(stalled.producer_id)["slabd_pid"]
        with paused(slabd_pid):
            # First with connections to open, then with one already open.
            hits = [count_hits(cache, values, timeout=4) for _ in range(2)]
        assert 150 < hits[0] == hits[1] < 250


def test_connections_that_children_inherited_do_not_use_up_the_grant(market):
    program = """
        with memtrade.Client() as market:
            cache = market.cache("64MiB", timeout=30)
            cache.set("key", bytes(4 << 20))
            cache.sync()
            hold, release = os.pipe()
            for _ in range(40):
                assert cache.get("key")
                if os.fork() == 0:
                    os.close(release)
                    os.read(hold, 1)
                    os._exit(0)
                while cache.get("key", timeout=1e-6):  # Gives up its connection.
                    pass
            print(json.dumps([bool(cache.get("key")), cache.stats().lost_slabs]))
    """
    assert run_program(market, program) == [[True, 0]]


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"])
def test_a_dead_producer_costs_its_entries_and_is_replaced(market, fate):
    with connect(market) as client:
        cache = client.cache("64MiB", timeout="500ms")
        values, dead = fill(cache, 100), only_grant(client, cache)
        slabd_pid = market.producer_status(dead.producer_id)["slabd_pid"]
        if fate == signal.SIGSTOP:
            freeze(slabd_pid)
        else:
            os.kill(slabd_pid, fate)
        try:
            assert cache.get("key:0") is None
            # More than a socket holds: writes must not wait for ever either.
            cache.set("key:1", bytes(32 << 20))
            values["key:1"] = bytes(32 << 20)
            wait_until(lambda: round_trips(cache) and cache.stats().lost_slabs)
        finally:
            if fate == signal.SIGSTOP:
                os.kill(slabd_pid, signal.SIGCONT)
        assert only_grant(client, cache).id != dead.id
        assert count_hits(cache, values) <= 1
        assert count_hits(cache, fill(cache, 100, seed=1)) == 100
