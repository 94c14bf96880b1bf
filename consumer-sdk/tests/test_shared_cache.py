"""Many workers on one shared cache, and stores that misbehave toward one of them."""

import asyncio
import itertools
import os
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

import memtrade
from memtrade._shared import unsettled
from memtrade._shared.deadline import Deadline
from memtrade._shared.link import StoreFailed
from memtrade._shared.seal import HEADER, SALT_BYTES, Forged, Pieces, Seal
from memtrade._shared.store import Store
from memtrade_protocol.units import MIB
from tests.support.consumer import PATIENT, connect, count_hits, fill, run_program, wait_until
from tests.support.shared_cache import (
    SECRET,
    StoreProxy,
    attach,
    new_cache,
    store_client,
    unique_name,
)

# For calls that are bound to fail, and wait this long to do so.
BRIEF = "50ms"


@pytest.fixture(scope="module")
def standing(market):
    with connect(market) as client, new_cache(client) as cache:
        yield cache


@pytest.fixture
def shared(standing):
    assert standing.clear()
    return standing


@pytest.fixture
def store(client, shared):
    with store_client(*client.lease(shared.lease_id).grants) as connected:
        yield connected


@pytest.fixture
def network(market):
    with closing(StoreProxy(market.url)) as running:
        yield running


@pytest.fixture
def remote(market, network, shared):
    """Another worker, behind `network`. Its reports are lost, so the store stays."""
    with connect(market, network.url) as client:
        network.passes_reports = False
        yield attach(client, shared.name)


def test_sixteen_workers_start_at_once_are_all_killed_and_find_their_data(market, client):
    name = unique_name()
    first, second = run_program(
        market,
        f"""
        import multiprocessing, signal
        # Slow imports happen here, once. Workers inherit no cache.
        memtrade.SharedCache, memtrade.Client().account()
        context = multiprocessing.get_context("fork")

        def square(number):
            return [number * number, os.getpid()]

        def work(number, barrier, results, is_restarted):
            barrier.wait()
            market = memtrade.Client()
            cache = market.shared_cache({name!r}, "64MiB", secret={SECRET!r}, timeout={PATIENT!r})
            if not is_restarted:
                assert cache.set(f"worker:{{number}}", str(number).encode() * 20_000)
            memoized = cache.memoize()(square)((number + is_restarted) % 16)
            barrier.wait()
            found = cache.get_many(f"worker:{{other}}" for other in range(16))
            hits = sum(it == str(other).encode() * 20_000 for other, it in enumerate(found))
            results.put([cache.lease_id, hits, memoized])
            signal.pause()

        for is_restarted in (False, True):
            shared = (context.Barrier(16), context.Queue(), is_restarted)
            workers = [
                context.Process(target=work, args=(number, *shared), daemon=True)
                for number in range(16)
            ]
            for worker in workers:
                worker.start()
            print(json.dumps([shared[1].get(timeout=50) for _ in workers]), flush=True)
            for worker in workers:
                worker.kill()
                worker.join()
        """,
    )
    (lease,) = (lease for lease in client.leases() if lease.name == name)
    assert [result[:2] for result in first + second] == [[lease.id, 16]] * 32
    assert sorted(result[2] for result in second) == sorted(result[2] for result in first)
    attach(client, name).release()


def test_forked_children_attach_for_themselves_and_never_repeat_a_salt(market, client, shared):
    (outcome,) = run_program(
        market,
        f"""
        import gc
        market = memtrade.Client()
        cache = market.shared_cache({shared.name!r}, "64MiB", secret={SECRET!r}, timeout="30s")
        cache.set("parent", b"before")
        gc.freeze()  # Children exit sooner.
        children = []
        for child in range(4):
            if not (pid := os.fork()):
                values = {{f"{{child}}:{{number}}": b"same" for number in range(500)}}
                is_right = cache.set_many(values) == 500 and cache.get("parent") == b"before"
                sys.exit(not is_right)
            children.append(pid)
        codes = [os.waitpid(pid, 0)[1] for pid in children]
        attachments = market.lease(cache.lease_id).attachments
        print(json.dumps([codes, cache.get("3:499").decode(), attachments]))
        """,
    )
    assert outcome == [[0] * 4, "same", 2]
    with store_client(*client.lease(shared.lease_id).grants) as store:
        assert len({head[:SALT_BYTES] for head in store.mget(store.scan_iter(count=5000))}) == 2001


def test_a_fork_that_runs_no_hooks_shares_no_connection(market, shared):
    (outcome,) = run_program(
        market,
        f"""
        # As under uWSGI. A fork in C would also do, but can leave Python's own lock stuck.
        assert "memtrade._shared.worker" not in sys.modules
        os.register_at_fork = lambda **hooks: None
        market = memtrade.Client()
        cache = market.shared_cache({shared.name!r}, "64MiB", secret={SECRET!r}, timeout="30s")
        cache.set("key", b"value")

        def ports():
            (store,) = cache._attachment.map.stores.values()
            return [link._socket.getsockname()[1] for link in store._idle]

        parents = ports()
        if not (pid := os.fork()):
            os._exit(cache.get("key") != b"value" or ports() == parents)
        code = os.waitpid(pid, 0)[1]
        print(json.dumps([code, cache.get("key").decode(), ports() == parents]))
        """,
    )
    assert outcome == [0, "value", True]


def test_many_threads_move_large_values_over_a_few_connections(shared, store):
    common = os.urandom(2 * MIB)
    assert shared.set("common", common)
    before = store.info()["total_connections_received"]

    def work(number):
        own = os.urandom(200_000)
        return shared.set(str(number), own), shared.get_many([str(number), "common"]) == [
            own,
            common,
        ]

    with ThreadPoolExecutor(32) as threads:
        assert list(threads.map(work, range(32))) == [(True, True)] * 32
        assert store.info()["total_connections_received"] - before <= 4
        # An update needs a second connection for its pieces, and must not wait for a turn.
        assert all(threads.map(lambda key: shared._update(str(key), lambda old: old), range(32)))


def test_a_dropped_connection_is_retried_unless_it_carried_a_set(network, remote):
    def drop(times):
        left = iter(range(times))
        return lambda reply: [reply] if next(left, None) is None else hang_up(reply)

    assert remote.set_many({"read": b"value", "deleted": b"value"}) == 2
    with network.fault(drop(4)):
        assert remote.get("read") == b"value"
    with network.fault(drop(1)):
        assert remote.delete("deleted") is not None
    with network.fault(drop(1)):
        assert remote.set("set", b"value") is False


def test_a_certificate_that_is_not_one_costs_a_miss(client, shared):
    (grant,) = client.lease(shared.lease_id).grants
    for certificate in ("not PEM", "n\u00f6t PEM"):
        store = Store(grant.model_copy(update={"tls": True, "certificate": certificate}))
        with pytest.raises(StoreFailed):
            store.ask([("PING",)], 0, Deadline(5))


def test_a_lease_outlasts_its_workers_by_its_linger_and_release_ends_it_for_all(client):
    name = unique_name()
    first = attach(client, name, linger="1s")
    first.set("key", b"value")
    time.sleep(1.2)
    second = attach(client, name, "256MiB")
    first.close()
    lease = client.lease(second.lease_id)
    assert (lease.id, lease.slabs, lease.attachments) == (first.lease_id, 1, 1)
    assert second.get("key") == b"value"
    second.close()
    wait_until(lambda: client.lease(lease.id).end_reason == "idle")

    third, fourth = attach(client, name), attach(client, name)
    assert (third.get("key"), third.set("key", b"new")) == (None, True)
    third.release()
    wait_until(lambda: fourth.stats().lease_state == "released")
    assert (third.closed, fourth.get("key"), fourth.set("key", b"newer")) == (True, None, False)
    assert [it for it in client.leases("active") if it.name == name] == []


def test_options_that_cannot_work_are_refused_before_anything_is_leased(client):
    usual = {"name": "refused", "size": "64MiB", "secret": SECRET}
    for wrong, complaint in [
        ({"secret": "short"}, "16 bytes"),
        ({"secret": None}, "16 bytes"),
        ({"name": ""}, "name"),
        ({"name": None}, "name"),
        ({"size": "auto"}, "resize"),
        ({"linger": "soon"}, "linger"),
        ({"linger": 0}, "linger"),
        ({"protection": "none"}, "always encrypted"),
    ]:
        with pytest.raises(memtrade.InvalidInput, match=complaint):
            client.shared_cache(**usual | wrong)
    for option, value in {"local": "1MiB", "policy": "lru"}.items():
        with pytest.raises(TypeError, match=f"'{option}' is only for a private cache"):
            client.shared_cache(**usual | {option: value})
    with pytest.raises(memtrade.NoCapacity):
        client.shared_cache(**usual | {"size": "100GiB"})
    assert [it for it in client.leases("active") if it.name == "refused"] == []


def test_a_store_is_told_no_key_or_value_and_another_secret_finds_none(network, remote, client):
    values = {"a telling key": b"a telling value", "large": b"a telling value" * 20_000}
    assert remote.set_many(values) == count_hits(remote, values) == 2
    assert b"telling" not in network.sent_to_producers
    stranger = attach(client, remote.name, secret=SECRET + "?")
    assert (count_hits(stranger, values), stranger.stats().integrity_failures) == (0, 0)


def test_sealed_bytes_open_only_unchanged_and_in_their_own_place():
    seal = Seal(SECRET.encode(), "name")
    pieces, other = Pieces(b"1" * SALT_BYTES, MIB), Pieces(b"2" * SALT_BYTES, MIB)
    for content in (b"value", pieces):
        head = seal.seal_head(b"place", content, 1234)
        assert seal.open_head(b"place", head)[1:] == (1234, content)
        flipped = [head[:at] + bytes([head[at] ^ 1]) + head[at + 1 :] for at in range(len(head))]
        for wrong in [*flipped, *(head[:end] for end in range(len(head))), head + b"\0", 5]:
            with pytest.raises(Forged):
                seal.open_head(b"place", wrong)
    with pytest.raises(Forged):
        seal.open_head(b"elsewhere", head)
    with pytest.raises(Forged):
        Seal(SECRET.encode(), "another name").open_head(b"place", head)
    piece = seal.seal_piece(pieces, 1, bytes(MIB))
    assert set(seal.open_piece(pieces, 1, piece)) == {0}
    for of, index in [(pieces, 0), (other, 1)]:
        with pytest.raises(Forged):
            seal.open_piece(of, index, piece)


def test_a_store_cannot_swap_values_or_prolong_them(remote, store):
    remote.set("key", b"value", ttl="1h")
    (name,) = store.keys()
    head = store.get(name)
    remote.set("key", b"brief", ttl="1ms")
    remote.set("other", b"other")
    time.sleep(0.01)
    (other,) = store.keys()
    store.set(other, head)
    salt, _, length = HEADER.unpack_from(head)
    store.set(name, HEADER.pack(salt, 0, length) + head[HEADER.size :])
    assert remote.get_many(["key", "other"]) == [None, None]
    assert remote.stats().integrity_failures == 2


def test_an_entry_expires_even_if_its_store_keeps_it(shared, store, monkeypatch):
    shared.set("key", b"value", ttl="1h")
    assert shared.get("key") == b"value"
    later_ns = time.time_ns() + 3601 * 10**9
    monkeypatch.setattr(time, "time_ns", lambda: later_ns)
    assert (shared.get("key"), store.dbsize()) == (None, 1)


def test_replacing_or_deleting_a_large_value_frees_its_pieces(shared, store):
    shared.set("key", bytes(MIB))
    records = store.dbsize()
    shared.set("key", bytes(MIB))
    assert store.dbsize() == shared.stats().records == records > 2
    assert (shared.delete("key"), store.dbsize()) == (True, 0)


def test_memoize_unpickles_neither_a_plain_set_nor_fails_on_a_class_that_is_gone(shared):
    class Outdated:
        def __reduce__(self):
            return struct.unpack, ("no such format", b"")

    results = [Outdated(), "recomputed", "not planted"]
    memoized = shared.memoize(name="next")(lambda: results.pop(0))
    memoized()
    assert memoized() == memoized() == "recomputed"
    key = shared.memoize(name="next")._key_maker(lambda: None)()
    assert shared.set(key, shared.get(key).replace(b"recomputed", b"substitute"))
    assert memoized() == "not planted"


def trickle(reply):
    for byte in itertools.chain(b"$9999\r\n", itertools.repeat(48)):
        time.sleep(0.01)
        yield bytes([byte])


def hang_up(reply):
    raise ConnectionResetError


LIES = {
    "silence": lambda reply: [],
    "trickle": trickle,
    "hang-up": hang_up,
    "garbage": lambda reply: [b"\xff\x00 not the protocol\r\n" * 9],
    "endless value": lambda reply: itertools.chain(
        [b"$9999999999\r\n"], itertools.repeat(b"0" * MIB)
    ),
    "vast array": lambda reply: [b"*4000000000\r\n"],
    "deep array": lambda reply: [b"*1\r\n" * 5000],
    "errors": lambda reply: [b"-OOM no room\r\n" * 300],
    "refusals": lambda reply: [b"-NOPERM no\r\n" * 300],
    "wrong types": lambda reply: [b"*1\r\n:7\r\n" * 300],
}


def test_a_lying_store_costs_misses_and_a_failed_write_hides_the_old_value(network, remote):
    values = dict.fromkeys(["read", "set", "deleted"], b"old")
    for name, lie in LIES.items():
        wait_until(lambda: remote.set_many(values) == 3)
        with network.fault(lie):
            assert remote.get("read", timeout=BRIEF) is None, name
            assert remote.set("set", b"new", timeout=BRIEF) is False, name
            assert remote.delete("deleted", timeout=BRIEF) is None, name
        assert remote.get_many(["set", "deleted"]) == [None, None], name
        network.restore()
        assert remote.sync(), name
        wait_until(lambda: remote.get_many(values) == [b"old", None, None])


def test_what_a_worker_failed_to_change_is_removed_for_the_others_too(network, remote, shared):
    values = fill(remote, 3)
    network.withheld = []
    assert remote.set("key:1", b"new", timeout=BRIEF) is False
    assert remote.delete("key:2", timeout=BRIEF) is None
    assert (remote.sync(BRIEF), count_hits(shared, values)) == (False, 3)
    network.restore()
    assert remote.get_many(["key:1", "key:2"]) == [None, None]
    wait_until(lambda: count_hits(shared, values) == 1)


def test_a_write_that_was_given_up_is_not_read_when_it_arrives_after_a_newer(
    network, remote, shared
):
    remote.set("key", b"old")
    network.withheld = withheld = []
    assert remote.set("key", b"late", timeout="3s") is False  # Time enough to send it.
    wait_until(lambda: withheld)
    network.restore()
    wait_until(lambda: remote.set("key", b"newer"))
    connection, request = withheld[0]
    connection.sendall(request)
    wait_until(lambda: shared.get("key") == b"late")
    assert remote.get("key") is None


@pytest.mark.parametrize("cause", ["clear", "too many keys"])
def test_a_worker_that_cannot_say_what_is_stale_clears_all(
    network, remote, shared, cause, monkeypatch
):
    monkeypatch.setattr(unsettled, "MAX_KEYS", 5)
    values = fill(remote, 20)
    network.withheld = []
    if cause == "clear":
        assert remote.clear(timeout=BRIEF) is False
    else:
        assert remote.delete_many(values, timeout=BRIEF) is None
    assert (count_hits(remote, values), count_hits(shared, values)) == (0, 20)
    network.restore()
    assert (remote.sync(), count_hits(shared, values)) == (True, 0)
    assert remote.set("key", b"new")
    assert remote.get("key") == b"new"


def test_an_async_write_that_gets_no_turn_is_not_undone_by_an_earlier_one(network, remote, shared):
    def slowly(reply):
        time.sleep(0.3)
        yield reply

    async def main():
        cache = memtrade.AsyncSharedCache(remote)
        with network.fault(slowly):
            writes = [cache.set("first", b"1"), cache.set("key", b"earlier")]
            outcomes = await asyncio.gather(*writes, cache.set("key", b"later", timeout="1ms"))
        assert (outcomes, await cache.get("key")) == ([True, True, False], None)
        assert await cache.sync()

    asyncio.run(main())
    assert shared.get_many(["first", "key"]) == [b"1", None]
