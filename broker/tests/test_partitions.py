"""The partition map's rules, against producers that hear and answer late or never."""

import random
from collections import Counter
from contextlib import suppress
from itertools import count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from broker.tests.world import shared_wish
from memtrade_broker.sharing.partitions import PartitionMap, Slot, Store, Versions, advance
from memtrade_protocol import models
from memtrade_protocol.errors import Conflict
from memtrade_protocol.partitions import partition_prefix

generated = settings(deadline=None, database=None, derandomize=True, max_examples=30)
PRODUCERS = "abc"
PROMPT = Versions(acknowledged=1, upcoming=1)
SLOWEST_REPLY = 3


def settled(before, slabs, down=""):
    """The map once producers that acknowledge at once have been told everything."""
    stores = [Store(name, name, size, name not in down) for name, size in slabs.items()]
    versions = dict.fromkeys([*slabs, *before.holders], PROMPT)
    return advance(advance(before, stores, versions, 0, 100), stores, versions, 0, 100)


def shares(partitions):
    return Counter(grant_id for grant_id, _ in partitions.routes())


sizes = st.dictionaries(st.sampled_from("abcdefg"), st.integers(1, 400), min_size=1)


@generated
@given(sizes, sizes)
def test_shares_follow_the_slabs_and_no_more_partitions_move_than_must(first, second):
    before = settled(PartitionMap(), first)
    after = settled(before, second)
    exact = {name: 256 * slabs / sum(second.values()) for name, slabs in second.items()}
    assert None not in shares(after)
    assert all(abs(shares(after)[name] - share) < 1 for name, share in exact.items())

    moves = [
        (old, new) for old, new in zip(before.routes(), after.routes(), strict=True) if old != new
    ]
    assert all(new[1] == old[1] + 1 for old, new in moves)
    held = shares(before)
    could_keep_one_more = sum(held[name] > share and share % 1 > 0 for name, share in exact.items())
    spare = 256 - sum(map(int, exact.values()))
    kept = sum(min(held[name], int(share)) for name, share in exact.items())
    assert len(moves) == 256 - kept - min(could_keep_one_more, spare)
    assert settled(after, second) == after


def test_stores_that_start_one_after_the_other_move_nothing():
    first = settled(PartitionMap(), {"a": 1, "b": 3}, down="b")
    assert shares(first) == {"a": 64, None: 192}
    both = settled(first, {"a": 1, "b": 3})
    assert Counter(both.routes()) == {("a", 0): 64, ("b", 0): 192}


def test_a_store_under_notice_serves_until_another_can_take_over():
    alone = settled(PartitionMap(), {"a": 1})
    assert settled(alone, {"a": 0}).routes() == alone.routes()
    assert settled(alone, {"a": 0, "b": 1}, down="b").routes() == alone.routes()
    assert settled(alone, {"a": 0, "b": 1}).routes() == [("b", 1)] * 256


class Witness:
    """Looks at what the stores really allow, whatever the broker believes."""

    def __init__(self):
        self.server_of = {}
        self.newest = Counter()

    def check(self, machines, routes):
        served = [
            (prefix, grant_id)
            for grants in machines
            for grant_id, prefixes in grants.items()
            for prefix in prefixes
        ]
        assert len({prefix[:2] for prefix, _ in served}) == len(served), "served twice"
        for prefix, grant_id in served:
            assert self.server_of.setdefault(prefix, grant_id) == grant_id
            assert int(prefix[3:-1]) >= self.newest[prefix[:2]], "a generation returned"
            self.newest[prefix[:2]] = int(prefix[3:-1])
        for number, (grant_id, generation) in enumerate(routes):
            assert grant_id in (None, self.server_of.get(partition_prefix(number, generation)))


class Network:
    """A broker and its producers. Any message may be lost, repeated or overtaken."""

    def __init__(self, rng):
        self.rng = rng
        self.now, self.expires = 0, 20
        self.grant_ids = map(str, count())
        self.map = PartitionMap((Slot(),) * 6)
        self.stores = {}
        self.version, self.acknowledged = Counter(), Counter()
        self.replies, self.heartbeats, self.cut_off = [], [], None
        self.in_force = dict.fromkeys(PRODUCERS, (0, 0, {}))
        """By producer: the version, the expiry by its own clock, and each grant's prefixes."""
        self.witness = Witness()

    def step(self):
        producer = self.rng.choice(PRODUCERS)
        often = [self.read, self.deliver, self.beat, self.hear, self.exchange, self.exchange] * 2
        changes = [self.place, self.place, self.drain, self.end, self.renew, self.restart]
        self.rng.choice([*often, *changes, self.cut, self.wait, self.wait, self.wait])(producer)
        self.check()

    def commit(self, touched=""):
        """As a transaction does: the versions of the producers that must be told rise by one."""
        if self.now >= self.expires:  # The lease lapses, and the next of its name takes the map.
            self.stores, self.expires, touched = {}, self.now + 20, PRODUCERS
        versions = {it: Versions(self.acknowledged[it], self.version[it] + 1) for it in PRODUCERS}
        before, stores = self.map, list(self.stores.values())
        self.map = advance(before, stores, versions, self.now, self.expires + SLOWEST_REPLY)
        told = {name for name, it in self.map.awaited_versions() if it > self.version[name]}
        self.version.update(told | set(touched))
        assert all(
            a.generation <= b.generation for a, b in zip(before.slots, self.map.slots, strict=True)
        )

    def place(self, producer):
        store = self.stores.get(producer) or Store(next(self.grant_ids), producer, 0, False)
        self.stores[producer] = store._replace(slabs=self.rng.randint(1, 4))
        self.commit(producer)

    def drain(self, producer):
        if producer in self.stores:
            self.stores[producer] = self.stores[producer]._replace(slabs=0)
            self.commit(producer)

    def end(self, producer):
        """Lost, reported as failed or removed: whatever it runs goes on."""
        self.stores.pop(producer, None)
        self.commit(producer)

    def restart(self, producer):
        self.in_force[producer] = (0, 0, {})
        self.replies = [reply for reply in self.replies if reply[0] != producer]
        self.end(producer)

    def renew(self, _):
        self.commit()
        self.expires = self.now + self.rng.choice([2, 10, 20])
        self.commit(PRODUCERS)

    def wait(self, _):
        self.now += self.rng.choice([1, 2, 3])
        if self.rng.random() < 0.7:  # Or else the broker is down.
            self.commit()

    def cut(self, producer):
        """One producer at a time cannot reach the broker, while its stores run on."""
        if self.rng.random() < 0.4:
            self.cut_off = producer

    def read(self, producer):
        if producer == self.cut_off:
            return
        store = self.stores.get(producer)
        grants = {store.grant_id: self.map.prefixes(store.grant_id)} if store else {}
        term = self.expires - self.now
        self.replies.append((producer, self.now, self.version[producer], term, grants))

    def deliver(self, _):
        self.replies = [reply for reply in self.replies if self.now - reply[1] <= SLOWEST_REPLY]
        if self.replies:
            place = self.rng.choice([-1, self.rng.randrange(len(self.replies))])
            producer, _, version, term, grants = self.replies.pop(place)
            if version >= self.in_force[producer][0]:
                self.in_force[producer] = (version, self.now + term if term > 0 else 0, grants)

    def beat(self, producer):
        version, _, grants = self.in_force[producer]
        self.heartbeats = [*self.heartbeats[-3:], (producer, version, set(grants))]

    def hear(self, _):
        if self.heartbeats:
            producer, version, grant_ids = self.rng.choice(self.heartbeats)
            self.acknowledged[producer] = max(self.acknowledged[producer], version)
            if (store := self.stores.get(producer)) and store.grant_id in grant_ids:
                self.stores[producer] = store._replace(is_up=True)
            self.commit()

    def exchange(self, producer):
        for action in (self.read, self.deliver, self.beat, self.hear):
            action(producer)
            self.check()

    def check(self):
        serving = [grants for _, expires, grants in self.in_force.values() if self.now < expires]
        self.witness.check(serving, self.map.routes())
        for grant_id, prefixes in (item for grants in serving for item in grants.items()):
            holders = {self.map.slots[int(prefix[:2], 16)].grant_id for prefix in prefixes}
            assert holders <= {grant_id}, "taken for free while it is still served"

    def heal(self):
        self.replies, self.cut_off = [], None
        self.renew(None)
        self.place("a")
        for producer in PRODUCERS * 4:
            self.heartbeats.clear()
            self.exchange(producer)


def test_no_schedule_serves_a_partition_twice_or_brings_back_a_generation():
    moves = 0
    for seed in range(15):
        network = Network(random.Random(seed))
        for _ in range(1000):
            network.step()
        network.heal()
        assert None not in shares(network.map), seed
        assert len(network.map.holders) == len(network.stores), seed
        moves += len(network.witness.server_of)
    assert moves > 300


class Fleet:
    """The real broker, with machines that serve what they last heard until it expires."""

    def __init__(self, world, rng):
        self.world, self.rng = world, rng
        self.consumer = world.consumer()
        self.heard = {world.redis_machine(4): (0, []) for _ in range(3)}
        self.witness = Witness()

    def step(self):
        """Whichever lease has the name is used, so a release or a lapse leads to another."""
        with suppress(Conflict):
            self.lease = self.consumer.create_lease(shared_wish(3, spread=2, queue_seconds=900))
            self.rng.choice([self.change, self.disturb, self.wait])()
        for machine in self.world.machines * 2:
            if not machine.silent:
                self.heard[machine] = (self.world.now_us, machine.assigned())
                machine.beat()
                self.check()

    def change(self):
        update = models.LeaseUpdate(
            slabs=self.rng.randint(2, 7), duration_seconds=self.rng.choice([None, 100, 1500])
        )
        if self.rng.random() < 0.2:
            self.consumer.release_lease(self.lease.id)
        else:
            self.consumer.update_lease(self.lease.id, update)

    def disturb(self):
        machine = self.rng.choice(self.world.machines)
        machine.silent = self.rng.random() < 0.4
        match self.rng.randrange(4):
            case 0:
                machine.client.drain_producer(machine.id, models.ProducerDrain(notice_seconds=90))
            case 1 if self.lease.grants:
                grant_id = self.rng.choice(self.lease.grants).id
                failure = models.FailureReport(grant_id=grant_id, reason="unreachable")
                self.consumer.report(self.lease.id, models.LeaseReport(failures=[failure]))
            case _:
                self.heard[machine] = (0, [])
                again = machine.request.model_copy(update={"id": machine.id})
                machine.client.register_producer(again)

    def wait(self):
        self.world.jump(self.rng.choice([50, 140, 140, 900]))
        self.world.upkeep.round()

    def check(self):
        serving = [
            {
                grant.grant_id: grant.key_prefixes
                for grant in grants
                if self.world.now_us < heard_us + grant.expires_in_seconds * 1e6
            }
            for heard_us, grants in self.heard.values()
        ]
        shown = self.consumer.lease(self.lease.id).partitions
        self.witness.check(serving, [(it.grant_id, it.generation) for it in shown])


@pytest.mark.parametrize(("backend", "seed"), [("sqlite", 1)])
def test_the_broker_keeps_to_those_rules(world, seed):
    fleet = Fleet(world, random.Random(seed))
    for _ in range(12):
        fleet.step()
    assert len(fleet.witness.server_of) > 256
