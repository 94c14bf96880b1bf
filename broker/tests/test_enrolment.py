"""Enrolment, what a machine's own token may do, observing, and the operator's pause."""

import pytest

from broker.tests.world import Machine, slabs_by_producer, wish
from memtrade_protocol import models
from memtrade_protocol.errors import NoCapacity, NotFound, Unauthorized


class Fleet:
    """One account, whose machines all join with the same token."""

    def __init__(self, world):
        self.world = world
        self.enrolment = world.tenant("enrolment")
        self.account_id = self.enrolment.own_token().account_id

    def enrol(self):
        return self.world.connect(self.enrolment.enrol(models.Enrolment(name="host")).secret)

    def machine(self, slabs, **options):
        self.world.machines.append(Machine(self.enrol(), slabs, **options))
        return self.world.machines[-1]

    def pause(self, notice_seconds=30):
        request = models.ProducerDrain(notice_seconds=notice_seconds)
        return self.world.operator.pause_producers(self.account_id, request)

    def resume(self):
        return self.world.operator.resume_producers(self.account_id)


@pytest.fixture
def fleet(world):
    return Fleet(world)


def test_each_machine_gets_one_identity_that_outlives_the_enrolment_token(world, fleet):
    retry = {"headers": {"Idempotency-Key": "once"}, "json": {"name": "host"}}
    issued = world.call(fleet.enrolment, "POST", "/enrolments", **retry).json()
    assert world.call(fleet.enrolment, "POST", "/enrolments", **retry).json() == issued
    assert (issued["role"], issued["account_id"]) == ("machine", fleet.account_id)
    first, second = Machine(world.connect(issued["secret"]), 4), fleet.machine(4)
    assert first.id == issued["producer_id"] != second.id

    world.operator.revoke_token(fleet.enrolment.own_token().id)
    with pytest.raises(Unauthorized):
        fleet.enrol()
    first.client.remove_producer(first.id)
    again = first.client.register_producer(first.request)
    assert (again.id, again.state) == (first.id, "active")
    world.operator.revoke_token(issued["id"])
    with pytest.raises(Unauthorized):
        first.beat()
    assert second.beat().free_slabs == 4


def test_a_machine_serves_only_itself_and_an_enrolment_token_only_enrols(world, fleet):
    own, sibling = fleet.machine(0), fleet.machine(4)
    world.lease(world.consumer(), 2)
    assert [it.id for it in own.client.producers()] == [own.id]
    assert own.client.price().price_nanousd_per_gib_hour > 0
    beat = models.Heartbeat(lendable_slabs=0, **sibling.load)
    for attempt in (
        lambda: own.client.producer(sibling.id),
        lambda: own.client.producer_forecast(sibling.id),
        lambda: own.client.assignments(sibling.id),
        lambda: own.client.heartbeat(sibling.id, beat),
        lambda: own.client.drain_producer(sibling.id, models.ProducerDrain()),
        lambda: own.client.remove_producer(sibling.id),
        lambda: own.client.register_producer(own.request.model_copy(update={"id": sibling.id})),
        lambda: own.client.revoke_token(sibling.client.own_token().id),
    ):
        with pytest.raises((NotFound, Unauthorized)):
            attempt()
    assert (sibling.beat().state, sibling.show().leased_slabs) == ("active", 2)

    account = f"/accounts/{fleet.account_id}"
    private = [("GET", it) for it in ("/account", f"{account}/tokens", "/ledger", "/events")]
    private += [("POST", it) for it in ("/leases", f"{account}/tokens", f"{account}/resume")]
    for client, routes in (
        (own.client, [*private, ("POST", "/enrolments")]),
        (fleet.enrolment, [*private, ("POST", "/producers"), ("GET", f"/producers/{own.id}")]),
        (world.tenant("producer"), [("POST", "/enrolments"), ("POST", f"{account}/pause")]),
    ):
        answers = {route: world.call(client, *route).status_code for route in routes}
        assert answers == dict.fromkeys(routes, 403)
    direct = world.call(world.operator, "POST", f"{account}/tokens", json={"role": "machine"})
    assert direct.status_code == 422


def test_an_observer_is_listed_but_sells_nothing_until_it_goes_live(world, fleet):
    machine, consumer = fleet.machine(4, observing=True), world.consumer()
    shown = machine.show()
    assert (shown.observing, shown.lendable_slabs, shown.free_slabs) == (True, 4, 0)
    with pytest.raises(NoCapacity):
        consumer.create_lease(wish(1))
    waiting = consumer.create_lease(wish(2, queue_seconds=600))
    machine.load["observing"] = False
    world.run(200)
    assert slabs_by_producer(consumer.lease(waiting.id)) == {machine.id: 2}


def test_a_pause_moves_running_leases_to_other_accounts_after_the_notice(world, fleet):
    ours, consumer = [fleet.machine(2), fleet.machine(2)], world.consumer()
    lease = world.lease(consumer, 3)
    spare, stranger = fleet.machine(8), world.machine(3)
    assert fleet.pause(notice_seconds=50).producers_paused
    assert [it.beat().paused for it in (*ours, spare, stranger)] == [True, True, True, False]
    notices = [it for each in ours for grant in each.assigned() for it in grant.revocations]
    assert [it.in_seconds for it in notices] == [50] * 3
    fleet.pause(notice_seconds=500)  # Saying it again gives nobody longer.
    world.run(100)
    world.beat()
    assert slabs_by_producer(consumer.lease(lease.id)) == {stranger.id: 3}
    assert [it.assigned() for it in (*ours, spare)] == [[], [], []]
    with pytest.raises(NoCapacity):
        consumer.create_lease(wish(1))


def test_no_machine_slips_out_of_a_pause_and_all_sell_after_it(world, fleet):
    restarted, silent, consumer = fleet.machine(1), fleet.machine(1), world.consumer()
    silent.silent = True
    world.run(600)
    assert silent.show().state == "lost"
    fleet.pause()
    silent.silent = False
    assert restarted.client.register_producer(restarted.request).paused
    machines = [restarted, silent, fleet.machine(1)]
    waiting = consumer.create_lease(wish(3, queue_seconds=3600))
    world.run(200)
    assert [(it.show().paused, it.assigned()) for it in machines] == [(True, [])] * 3

    assert not fleet.resume().producers_paused
    world.run(200)
    assert not any(it.show().paused for it in machines)
    assert slabs_by_producer(consumer.lease(waiting.id)) == {it.id: 1 for it in machines}
