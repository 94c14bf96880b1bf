"""Which zone a producer or a request is in."""

import pytest

from broker.tests.world import TIMEOUT_SECONDS, wish
from memtrade_broker.settings import BrokerSettings
from memtrade_protocol.errors import BrokerError, InvalidInput
from memtrade_protocol.models import ProducerRegister


def test_a_zone_without_a_heartbeat_does_not_count(world):
    world.machine(2, zone="east")
    typo = ProducerRegister(name="m", zone="eats", address="10.0.0.1:8471")
    world.tenant("producer").register_producer(typo)
    assert world.consumer().create_lease(wish(1)).zone == world.operator.price().zone == "east"


@pytest.mark.parametrize("state", ["lost", "left"])
def test_a_request_waits_in_the_only_zone_while_its_producers_are_down(world, state):
    machine, consumer = world.machine(2, zone="east"), world.consumer()
    machine.silent = True
    world.run(TIMEOUT_SECONDS + 1)
    if state == "left":
        machine.client.remove_producer(machine.id)
    lease = consumer.create_lease(wish(1, queue_seconds=60))
    assert (machine.show().state, lease.zone) == (state, "east")
    world.machine(2, zone="east")
    world.upkeep.tick()
    assert consumer.lease(lease.id).state == "active"


def test_the_operators_zone_is_the_default_among_several(open_world):
    world = open_world(zone="east")
    world.machine(2, zone="west")
    assert world.machine(2).show().zone == world.consumer().create_lease(wish(1)).zone == "east"


def test_a_single_listed_zone_is_the_default_and_others_are_refused(open_world):
    world = open_world(zones="east")
    consumer = world.consumer()
    assert consumer.quote(wish(1)).zone == world.machine(2).show().zone == "east"
    with pytest.raises(BrokerError, match=r"no zone 'eats'.*east"):
        world.machine(2, zone="eats")
    with pytest.raises(BrokerError, match=r"no zone 'eats'.*east"):
        consumer.create_lease(wish(1, zone="eats", queue_seconds=60))
    assert consumer.create_lease(wish(1, zone="any")).state == "active"


def test_with_several_listed_zones_a_producer_must_name_one(open_world):
    world = open_world(zones="east, west")
    with pytest.raises(BrokerError, match="one of east, west"):
        world.machine(2)
    with pytest.raises(BrokerError, match="several zones"):
        world.operator.price()
    world.machine(2, zone="west")
    assert world.operator.price().zone == "west"


@pytest.mark.parametrize("zones", ["west", "east, any", "east, we/st"])
def test_zones_that_cannot_work_are_refused(monkeypatch, zones):
    monkeypatch.setenv("MEMTRADE_ZONES", zones)
    with pytest.raises(InvalidInput, match="zone"):
        BrokerSettings.load(zone="east")
