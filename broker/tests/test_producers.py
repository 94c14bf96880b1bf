"""Producers join, sell, drain, leave and fall silent."""

import pytest

from broker.tests.world import TIMEOUT_SECONDS, slabs_by_producer, wish
from memtrade_protocol.errors import BrokerError, Conflict
from memtrade_protocol.models import ProducerDrain, ProducerRegister


def test_a_newcomer_sells_a_share_of_its_recent_minimum(open_world):
    world = open_world(new_producer_share="50%")
    machine = world.machine(10)
    assert machine.show().free_slabs == 5
    machine.slabs = 4
    machine.beat()
    machine.slabs = 10
    world.run(100)
    assert machine.show().free_slabs == 2
    world.run(200)
    assert machine.show().free_slabs == world.operator.price().free_slabs == 5


def test_silence_does_not_count_while_the_broker_is_down(world):
    machine, consumer = world.machine(4), world.consumer()
    lease = world.lease(consumer, 1, 9000)
    unacknowledged = consumer.create_lease(wish(1, 9000))
    machine.silent = True
    world.jump(5 * TIMEOUT_SECONDS)
    world.run(TIMEOUT_SECONDS)
    assert consumer.lease(lease.id).grants == lease.grants
    assert consumer.lease(unacknowledged.id).grants == unacknowledged.grants
    world.run(200)
    assert machine.show().state == "lost"


def test_a_lost_producer_is_replaced_and_returns_with_no_grants(world):
    first, consumer = world.machine(4), world.consumer()
    lease = world.lease(consumer, 2)
    second, still_serving = world.machine(4), first.serving()
    first.silent = True
    world.run(TIMEOUT_SECONDS + 1)
    assert slabs_by_producer(consumer.lease(lease.id)) == {second.id: 2}
    returned = first.send(still_serving)
    assert (returned.state, returned.leased_slabs, returned.free_slabs) == ("active", 0, 4)


def test_a_producer_drains_leaves_and_registers_again(world):
    machine, consumer = world.machine(4), world.consumer()
    lease = world.lease(consumer, 2)
    machine.client.drain_producer(machine.id, ProducerDrain(notice_seconds=60))
    assert (machine.beat().state, machine.show().free_slabs) == ("draining", 0)
    assert [notice.in_seconds for notice in machine.assigned()[0].revocations] == [60, 60]
    world.jump(10)
    assert machine.client.remove_producer(machine.id).earned_nanousd == 18_000
    with pytest.raises(Conflict, match="has left"):
        machine.beat()
    machine.client.register_producer(machine.request.model_copy(update={"id": machine.id}))
    machine.beat()
    world.upkeep.tick()
    assert consumer.lease(lease.id).granted_slabs == 2


def test_a_draining_producer_that_is_lost_returns_draining_until_it_registers(world):
    machine = world.machine(4)
    machine.client.drain_producer(machine.id, ProducerDrain())
    for state, free_slabs in (("draining", 0), ("active", 4)):
        machine.silent = True
        world.run(TIMEOUT_SECONDS + 1)
        assert machine.show().state == "lost"
        returned = machine.beat()
        assert (returned.state, returned.free_slabs) == (state, free_slabs)
        machine.client.register_producer(machine.request.model_copy(update={"id": machine.id}))


def test_a_restart_ends_earlier_grants_at_the_last_heartbeat(world):
    machine, consumer = world.machine(4), world.consumer()
    lease = world.lease(consumer, 1)
    world.run(20)
    world.jump(50)
    machine.client.register_producer(machine.request.model_copy(update={"id": machine.id}))
    lease = consumer.lease(lease.id)
    assert (lease.grants, lease.spent_nanousd) == ([], 20_000)


def test_only_addresses_in_the_allowed_networks_are_registered(open_world):
    client = open_world(allowed_networks="10.1.0.0/16, fd00::/8").tenant("producer")

    def register(address):
        return client.register_producer(ProducerRegister(name="m", address=address)).address

    assert register("[FD00::0001]:80") == "[fd00::1]:80"
    assert register("[::ffff:10.1.0.9]:80") == "10.1.0.9:80"
    refused = ["10.2.0.1:80", "[::ffff:10.2.0.1]:80", "0.0.0.0:80", "localhost:80", "", "\0:1"]
    for address in [*refused, "10.1.0.1", "10.1.0.1:0", "10.1.0.1:65536", "[fd00::1%lo]:80"]:
        with pytest.raises(BrokerError) as refusal:
            register(address)
        assert refusal.value.status == 422


@pytest.mark.parametrize("backend", ["postgresql"])
def test_a_routine_heartbeat_does_not_wait_for_the_market_lock(world):
    machine = world.machine(4)
    world.lease(world.consumer(), 1)
    with world.market.transaction("market"):
        assert machine.beat().free_slabs == 3
