"""Leases that cannot be filled cost little, and hold nobody up."""

import pytest

from broker.tests.world import wish
from memtrade_broker.leases import candidates, filling, service
from memtrade_protocol.errors import Conflict, NoCapacity

TOO_FAST = {"bandwidth_bytes_per_second": 2 * 10**9, "queue_seconds": 900}


@pytest.fixture
def searched(monkeypatch):
    """The id of each lease that supply is searched for."""
    lease_ids, search = [], candidates.search

    def recording(tx, lease, demand):
        lease_ids.append(lease.id)
        return search(tx, lease, demand)

    monkeypatch.setattr(candidates, "search", recording)
    return lease_ids


def queue_impossible_leases(world, count):
    consumer = world.consumer()
    lease_ids = [consumer.create_lease(wish(1, **TOO_FAST)).id for _ in range(count)]
    world.upkeep.round()
    return lease_ids


def test_failed_searches_are_repeated_only_after_a_pause_and_in_batches(world, searched):
    world.machine(4)
    stuck = queue_impossible_leases(world, filling.RETRY_BATCH_SIZE + 2)
    consumer = world.consumer()
    searched.clear()
    lease = consumer.release_lease(consumer.create_lease(wish(1)).id)
    world.upkeep.round()
    assert searched == [lease.id]

    searched.clear()
    world.jump(1)
    world.upkeep.round()
    assert searched == stuck[:-2]
    world.upkeep.tick()
    world.jump(1)
    world.upkeep.round()
    assert searched == stuck


def test_new_supply_goes_to_a_pausing_lease_before_a_newcomer(world):
    world.machine(1)
    (lease_id,) = queue_impossible_leases(world, 1)
    world.machine(1, bandwidth_bytes_per_second=10**10)
    with pytest.raises(NoCapacity):
        world.consumer().create_lease(wish(2))
    world.upkeep.tick()
    assert world.operator.lease(lease_id).state == "active"


def test_impossible_leases_do_not_let_a_newcomer_pass_a_waiting_one(world):
    world.machine(1)
    queue_impossible_leases(world, 2 * filling.RETRY_BATCH_SIZE)
    consumer = world.consumer()
    older = consumer.create_lease(wish(2, queue_seconds=60))
    world.machine(1)
    assert consumer.create_lease(wish(2, queue_seconds=60)).state == "pending"
    assert consumer.lease(older.id).state == "active"


def test_short_leases_count_toward_the_cap_on_waiting(world, monkeypatch):
    monkeypatch.setattr(service, "MAX_WAITING_PER_ACCOUNT", 1)
    world.machine(4)
    consumer = world.consumer()
    consumer.create_lease(wish(1, **TOO_FAST))
    with pytest.raises(Conflict, match="release some"):
        consumer.create_lease(wish(9, min_slabs=1))
    assert consumer.create_lease(wish(4)).granted_slabs == 4
