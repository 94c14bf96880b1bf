"""What becomes of a gateway's data when gateways and producers fail, and when its pool fills up."""

import itertools
import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest
import redis

import memtrade
from memtrade_protocol.units import KIB, MIB, SLAB_BYTES
from tests.faults import processes
from tests.support.commands import eventually
from tests.support.consumer import PATIENT, as_operator
from tests.support.gateway import SECRET, new_pool, start_gateway
from tests.support.signals import paused

# A slab ends in these blocks, and a segment fills one.
BLOCK_BYTES = 130 * KIB
BLOCK_STARTS = range(SLAB_BYTES - 465 * BLOCK_BYTES, SLAB_BYTES, BLOCK_BYTES)
SET_ALL = "for i, key in ipairs(KEYS) do redis.call('SET', key, ARGV[i]) end"


@pytest.fixture(scope="module")
def market(start_module_market):
    return start_module_market(producers=3, lend_bytes=256 * MIB)


@pytest.fixture
def start(market):
    """Each gateway of a test is on the same pool, and keeps hardly any of it locally."""
    with new_pool(market) as pool, ExitStack() as running:

        def start(*flags, size="64MiB", is_named=True, timeout=PATIENT):
            flags = [*(pool if is_named else ()), "--local", "1MiB", "--timeout", timeout, *flags]
            return running.enter_context(start_gateway(market, *flags, size=size))

        yield start


def figure(gateway, name):
    with gateway.client() as client:
        return client.info("memtrade")[name]


def lease_of(market, gateway):
    with as_operator(market) as broker:
        return broker.lease(gateway.lease_id)


def holders(market, gateway):
    """The producers of its slabs, from the first replica of its first shard on."""
    lease = lease_of(market, gateway)
    producers = {grant.id: grant.producer_id for grant in lease.grants}
    replicas = [replica for shard in lease.pool.shards for replica in shard.replicas]
    return [market.producer(it) for it in dict.fromkeys(producers[it.grant_id] for it in replicas)]


def filled_replicas(market, gateway):
    shards = lease_of(market, gateway).pool.shards
    return {sum(it.is_filled for it in shard.replicas) for shard in shards}


def slabd(producer):
    (pid,) = (it.pid for it in processes.children(producer.pid) if it.name == "memtrade-slabd")
    return pid


@contextmanager
def killed(market, producer):
    market.kill_producer(producer)
    try:
        yield
    finally:
        market.start_producer(producer)


def value_of(key, version=0, size_bytes=8 * KIB):
    label = f"{version}:{key}:".encode()
    return (label * (size_bytes // len(label) + 1))[:size_bytes]


def fill(client, count, version=0, prefix="key", **options):
    values = {f"{prefix}:{it}": value_of(f"{prefix}:{it}", version) for it in range(count)}
    with client.pipeline(transaction=False) as pipeline:
        for key, value in values.items():
            pipeline.set(key, value, **options)
        pipeline.execute()
    return values


def read_all(client, keys):
    """The value of each key, or the error that it gave."""
    with client.pipeline(transaction=False) as pipeline:
        for key in keys:
            pipeline.get(key)
        return dict(zip(keys, pipeline.execute(raise_on_error=False), strict=True))


def differing(client, values):
    return [key for key, found in read_all(client, values).items() if found != values[key]]


class Writer:
    """Gives all the keys of one random group after another a new version, in one atomic write."""

    def __init__(self, way, groups, keys_each, size_bytes):
        self.way, self.size_bytes = way, size_bytes
        name = f"{way}-{size_bytes}"
        self.groups = [[f"{name}:{at}:{it}" for it in range(keys_each)] for at in range(groups)]
        self.sent, self.acknowledged = [0] * groups, [0] * groups
        draws = random.Random(name)
        self.turns = itertools.chain(range(groups), iter(lambda: draws.randrange(groups), None))

    def run(self, gateway, stop):
        with gateway.client() as client, suppress(redis.ConnectionError):
            while not stop.is_set():
                group = next(self.turns)
                self.sent[group] += 1
                self.write(client, self.values(group, self.sent[group]))
                self.acknowledged[group] = self.sent[group]

    def values(self, group, version):
        keys = self.groups[group]
        return {it: value_of(it, version, self.size_bytes) if version else None for it in keys}

    def write(self, client, values):
        if self.way == "mset":
            client.mset(values)
        elif self.way == "script":
            client.eval(SET_ALL, len(values), *values, *values.values())
        else:
            with client.pipeline(transaction=True) as transaction:
                for key, value in values.items():
                    transaction.set(key, value)
                transaction.execute()

    def check(self, client):
        """A write that got no answer may have happened, but only as a whole."""
        for group, keys in enumerate(self.groups):
            found = dict(zip(keys, client.mget(keys), strict=True))
            versions = (self.acknowledged[group], self.sent[group])
            matching = [it for it in versions if found == self.values(group, it)]
            assert matching, (versions, [it and it[:30] for it in found.values()])
            self.sent[group] = self.acknowledged[group] = matching[0]


class Load:
    """About 20 MiB, in writes that take part of a log's object, several, and more than the log."""

    def __init__(self):
        self.writers = [
            Writer("mset", groups=200, keys_each=8, size_bytes=8 * KIB),
            Writer("multi", groups=100, keys_each=20, size_bytes=40),
            Writer("script", groups=100, keys_each=5, size_bytes=2 * KIB),
            Writer("multi", groups=8, keys_each=4, size_bytes=100 * KIB),
            Writer("script", groups=2, keys_each=3, size_bytes=400 * KIB),
        ]

    @contextmanager
    def on(self, gateway):
        stop = threading.Event()
        with ThreadPoolExecutor(len(self.writers)) as threads:
            self._running = [threads.submit(it.run, gateway, stop) for it in self.writers]
            try:
                yield
            finally:
                stop.set()
        for writer in self._running:
            writer.result()

    def run_until(self, condition):
        """And until every writer has had more writes acknowledged."""
        goals = [sum(writer.acknowledged) + 3 for writer in self.writers]

        def is_done():
            for ended in filter(lambda it: it.done(), self._running):
                pytest.fail(f"a writer stopped: {ended.exception()}")
            counts = (sum(writer.acknowledged) for writer in self.writers)
            return all(map(int.__ge__, counts, goals)) and condition()

        eventually(is_done)

    def check(self, gateway):
        with gateway.client() as client:
            for writer in self.writers:
                writer.check(client)


def test_a_killed_gateway_loses_no_acknowledged_write_and_leaves_none_half_done(start):
    load, gateway = Load(), start()
    for moved_values in (1000, 0, 300):
        with load.on(gateway):
            load.run_until(lambda: figure(gateway, "moved_keys") >= moved_values)  # noqa: B023
            gateway.process.kill()
        gateway = start()
        load.check(gateway)
    assert figure(gateway, "stored_bytes") > 10 * MIB


def take_over(old, new):
    """Gives the seconds until `new` acknowledges a write. `old` must then refuse a late one."""
    with old.client(single_connection_client=True) as client, new.client() as successor:

        def is_taken_over():
            with suppress(redis.ConnectionError):
                return successor.set("owner", "new")

        client.set("owner", "old")
        with paused(old.process.pid):
            began = time.monotonic()
            eventually(is_taken_over)
            seconds = time.monotonic() - began
            client.connection.send_command("APPEND", "owner", " and late")
        with pytest.raises(redis.ConnectionError):
            client.connection.read_response()
    return seconds


def test_a_takeover_takes_under_3_s_with_no_broker_and_fences_the_old_holder(market, start):
    gateways = [start(), start()]
    with gateways[0].client() as client, paused(market.broker_pid):
        values = fill(client, 300) | {"owner": b"new"}

        def is_quick():
            """A busy machine can make any one of them slow."""
            seconds = take_over(*gateways)
            gateways.reverse()
            for gateway in gateways:
                with gateway.client() as client:
                    assert differing(client, values) == []
            return seconds < 3

        eventually(is_quick)


def test_two_replicas_lose_nothing_with_a_producer_and_then_the_gateway(market, start):
    load, gateway = Load(), start()
    first, _ = holders(market, gateway)

    def is_replaced():
        (shard,) = lease_of(market, gateway).pool.shards
        is_filled = [it.is_filled for it in shard.replicas] == [True, True]
        return is_filled and first not in holders(market, gateway)

    with ExitStack() as down:
        with load.on(gateway):
            load.run_until(lambda: figure(gateway, "stored_bytes") > 16 * MIB)
            down.enter_context(killed(market, first))
            eventually(is_replaced)
            load.run_until(lambda: True)
            gateway.process.kill()
        # Only the copy that has just been made is left.
        down.enter_context(killed(market, holders(market, gateway)[0]))
        load.check(start())


def test_keys_that_went_with_every_replica_are_errors_until_the_loss_is_accepted(market, start):
    gateway = start()
    with gateway.client() as client:
        values = fill(client, 500)
        eventually(lambda: figure(gateway, "local_bytes") < 2 * MIB)
        first, second = holders(market, gateway)
        with killed(market, first), killed(market, second):
            pass
        eventually(lambda: "data was lost" in str(read_all(client, ["key:0"])["key:0"]))
        assert None not in read_all(client, values).values()
        client.config_set("accept-loss", "yes")
        eventually(lambda: client.get("key:0") is None)
        values = fill(client, 500, version=1)
    gateway.process.kill()
    with start().client() as client:
        assert differing(client, values) == []


def test_with_one_replica_a_collection_is_whole_or_gone(market, start):
    gateway = start("--replicas", 1, "--spread", 3, size="192MiB")
    hashes = {
        f"hash:{number}": {b"%d" % it: value_of(number, it, KIB) for it in range(100)}
        for number in range(150)
    }
    with gateway.client() as client:
        for key, fields in hashes.items():
            client.hset(key, mapping=fields)
        with killed(market, holders(market, gateway)[0]):
            eventually(lambda: lease_of(market, gateway).pool.loss_epoch)
            found = {key: client.hgetall(key) for key in hashes}
            whole = [key for key in hashes if found[key] == hashes[key]]
            assert [key for key in hashes if found[key] and key not in whole] == []
            assert len(whole) < len(hashes)
            assert [key for key in hashes if client.hlen(key)] == whole
            values = fill(client, 200)
            assert differing(client, values) == []


def test_a_cluster_frees_the_segments_of_partitions_whose_roots_were_lost(market, start):
    flags = ("--cluster", "--replicas", 1, "--spread", 2)
    gateway = start(*flags, size="128MiB")
    with gateway.client() as client:
        fill(client, 4000)
    gateway.process.kill()
    name = lease_of(market, gateway).name
    with killed(market, holders(market, gateway)[0]):
        start(*flags, size="128MiB")
        with (
            memtrade.Client(market.url, market.consumer_token) as consumer,
            consumer.shared_cache(name, "128MiB", secret=SECRET) as pool,
        ):

            def is_empty():
                stats = pool.stats()
                return stats.served_share == 1 and stats.used_bytes < MIB

            eventually(is_empty)


def test_a_full_pool_evicts_only_what_expires_and_then_refuses_until_deletes(start):
    gateway = start()
    with gateway.client() as client:
        expiring, kept = fill(client, 1000, prefix="expiring", ex=3600), {}
        with pytest.raises(redis.OutOfMemoryError):  # noqa: PT012
            for batch in range(SLAB_BYTES // MIB):
                kept |= fill(client, 128, prefix=batch)
        assert len(kept) * 8 * KIB > SLAB_BYTES / 2
        assert client.exists(*expiring) == 0
        assert client.info("stats")["evicted_keys"] == len(expiring)
        assert differing(client, kept) == []

        # Every fourth, so that the cleaner has to copy the rest to get their room.
        deleted = list(kept)[::4]
        assert client.delete(*deleted) == len(deleted)
        kept |= dict.fromkeys(deleted)
        for version in range(3):
            kept |= fill(client, len(deleted) * 3 // 4, version, prefix="new")
    gateway.process.kill()
    with start().client() as client:
        assert differing(client, kept) == []


def test_a_full_cache_leaks_no_room_however_long_it_is_overwritten(start):
    draws, value = random.Random(0), bytes(300 * KIB)
    with start(is_named=False).client() as client:
        for _ in range(150):
            with client.pipeline(transaction=False) as pipeline:
                for _ in range(300):
                    pipeline.set(draws.randrange(20_000), value[: draws.choice((100, 1000, 8000))])
                pipeline.execute()
        # These are dead before they have reached the producer.
        for _ in range(20):
            pipeline = client.pipeline(transaction=False)
            pipeline.mset(dict.fromkeys(range(16), value)).flushall().execute()
        values = fill(client, 5000)
        assert differing(client, values) == []


def test_slabs_follow_the_data_up_and_down(market, start):
    gateway = start(size="256MiB")
    assert lease_of(market, gateway).slabs == 2
    with gateway.client() as client:
        kept, passing = fill(client, 500, prefix="kept"), fill(client, 7000)
        assert lease_of(market, gateway).slabs >= 4
        assert differing(client, passing) == []
        client.delete(*passing)
        eventually(lambda: sum(it.slabs for it in lease_of(market, gateway).grants) == 2)
        assert differing(client, kept) == []
    gateway.process.kill()
    with start(size="256MiB").client() as client:
        assert (differing(client, kept), client.dbsize()) == ([], len(kept))


@contextmanager
def slab_of(producer):
    """The memory of its one slab, and the address of that."""
    pid = slabd(producer)
    eventually(lambda: len(processes.slabs(pid)[0]) == 1)
    with paused(pid), Path(f"/proc/{pid}/mem").open("r+b") as memory:
        yield memory, processes.slabs(pid)[0][0]


def read_slab(producer):
    with slab_of(producer) as (memory, start):
        memory.seek(start)
        return memory.read(SLAB_BYTES)


def write_slab(producer, content):
    with slab_of(producer) as (memory, start):
        memory.seek(start)
        memory.write(content)


def flip_bits(producer, offsets):
    with slab_of(producer) as (memory, start):
        for at in (start + it for it in offsets):
            os.pwrite(memory.fileno(), bytes([os.pread(memory.fileno(), 1, at)[0] ^ 1]), at)


def alter_segments(producer):
    """Where no header is, and not in a root or the log, which are too short to reach that far."""
    flip_bits(producer, [it + 127 * KIB for it in BLOCK_STARTS])


def test_altered_pages_are_read_from_the_other_replica_and_stored_again(market, start):
    gateway = start()
    with gateway.client() as client:
        values = fill(client, 1000)
        first, second = holders(market, gateway)
        alter_segments(first)

        def is_noticed():
            """Reads go to the replica that was quicker last."""
            with ThreadPoolExecutor() as threads, paused(slabd(second)):
                reading = threads.submit(differing, client, values)
                time.sleep(0.1)
            assert reading.result() == []
            return figure(gateway, "integrity_failures")

        eventually(is_noticed)
        eventually(lambda: first not in holders(market, gateway))
        eventually(lambda: figure(gateway, "moved_keys") >= len(values))
        # Until the broker hears that the new replica is filled, it has only `second` to go by.
        eventually(lambda: filled_replicas(market, gateway) == {2})
        with killed(market, second):
            eventually(lambda: differing(client, values) == [])


def test_a_slab_that_is_rolled_back_brings_no_old_value_back(market, start):
    gateway = start(is_named=False)
    (producer,) = holders(market, gateway)
    with gateway.client() as client:
        fill(client, 1000, version=1)
        before = read_slab(producer)
        values = fill(client, 1000, version=2)
        eventually(lambda: figure(gateway, "local_bytes") < 2 * MIB)
        write_slab(producer, before)
        found = read_all(client, values)
    served = {key for key, value in found.items() if isinstance(value, bytes)}
    assert [key for key in served if found[key] != values[key]] == []
    assert len(served) < len(values) / 2


def test_a_stalled_producer_delays_only_the_commands_that_need_it(market, start):
    gateway = start("--replicas", 1, "--spread", 3, size="192MiB")
    with gateway.client() as client, ExitStack() as connections:
        values = fill(client, 2000)
        keys = list(values)[:1200:20]
        waiting = {key: connections.enter_context(gateway.client()) for key in keys}
        with ThreadPoolExecutor(len(keys)) as threads:
            with paused(slabd(holders(market, gateway)[0])):
                reads = {key: threads.submit(it.get, key) for key, it in waiting.items()}
                eventually(lambda: sum(it.done() for it in reads.values()) >= len(keys) / 4)
                # More than one turn of each of the log's lanes.
                for version in range(40):
                    assert client.set("written", value_of("written", version, 64 * KIB))
                assert not all(it.done() for it in reads.values())
            assert [key for key in keys if reads[key].result() != values[key]] == []


def test_a_producer_that_stays_slow_is_left_with_no_loss(market, start):
    gateway = start()
    slow, _ = holders(market, gateway)
    pid = slabd(slow)

    def is_left_after_a_stall():
        with paused(pid):
            time.sleep(0.4)
            return slow not in holders(market, gateway)

    with gateway.client() as client:
        values = fill(client, 300)
        eventually(is_left_after_a_stall)
        assert differing(client, values) == []
    assert len(holders(market, gateway)) == 2
