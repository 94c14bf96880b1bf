"""Shared leases: finding them by name, staying attached, and moving their partitions."""

from collections import Counter

import pytest

from broker.tests.world import TIMEOUT_SECONDS, shared_wish
from memtrade_broker.sharing import attachments
from memtrade_protocol import models
from memtrade_protocol.errors import Conflict, MemtradeError, NotFound

on_sqlite = pytest.mark.parametrize("backend", ["sqlite"])


def serve(world, consumer, request):
    lease = consumer.create_lease(request)
    world.beat()  # The stores start,
    world.beat()  # and then allow their partitions.
    return consumer.lease(lease.id)


def routes(consumer, lease):
    """How many partitions each producer is shown to serve, by generation."""
    lease = consumer.lease(lease.id)
    producers = {grant.id: grant.producer_id for grant in lease.grants} | {None: None}
    return Counter((producers[it.grant_id], it.generation) for it in lease.partitions)


def prefixes(machine):
    return [prefix for grant in machine.assigned() for prefix in grant.key_prefixes]


@pytest.fixture
def failing(world):
    """A lease that is all on one machine, which then falls silent, and a spare machine."""
    old, consumer = world.redis_machine(1), world.consumer()
    lease = serve(world, consumer, shared_wish(1, linger_seconds=10**6))
    assert routes(consumer, lease) == {(old.id, 0): 256}
    old.silent, old.slabs = True, 0
    return consumer, lease, old, world.redis_machine(1)


def report_failure(consumer, lease):
    failure = models.FailureReport(grant_id=lease.grants[0].id, reason="unreachable")
    consumer.report(lease.id, models.LeaseReport(failures=[failure]))


def test_a_name_gives_one_lease_to_each_account(world):
    world.redis_machine(8)
    consumer, other = world.consumer(), world.consumer()

    def post(client, key, slabs=1):
        body = shared_wish(slabs).model_dump(mode="json")
        reply = world.call(client, "POST", "/leases", {"Idempotency-Key": key}, json=body)
        return reply.status_code, reply.json()["id"], reply.json()["slabs"]

    status, lease_id, _ = post(consumer, "first")
    assert (status, post(consumer, "first")) == (201, (201, lease_id, 1))
    assert post(consumer, "second", 3) == post(consumer, "second", 3) == (200, lease_id, 1)
    assert post(other, "first")[0] == 201
    assert consumer.create_lease(shared_wish(1, name="pages")).id != lease_id
    for stranger in (other, world.operator):
        with pytest.raises(NotFound):
            stranger.attach(lease_id, "worker", 10)
    with pytest.raises(MemtradeError, match="release it"):
        consumer.update_lease(lease_id, models.LeaseUpdate(auto_renew=False))

    world.jump(1000)  # It has lapsed, and upkeep has not noticed yet.
    with pytest.raises(Conflict, match="has ended"):
        consumer.attach(lease_id, "worker", 10)
    with pytest.raises(Conflict, match="cannot place"):
        consumer.create_lease(shared_wish(100))
    assert post(consumer, "third")[0] == 201
    assert consumer.lease(lease_id).end_reason == "expired"


@pytest.mark.parametrize(
    "fields",
    [{"shared": True, "name": "a"}, {"shared": True, "kind": "redis"}, {"linger_seconds": 5}],
)
def test_sharing_needs_a_name_and_the_redis_kind(fields):
    with pytest.raises(ValueError, match="shared lease"):
        models.LeaseCreate(slabs=1, duration_seconds=60, **fields)


def test_it_is_renewed_until_nobody_has_been_attached_for_its_linger(world, monkeypatch):
    monkeypatch.setattr(attachments, "MAX_ATTACHMENTS", 2)
    world.redis_machine(1)
    consumer, request = world.consumer(), shared_wish(1, 250, linger_seconds=250)
    lease = serve(world, consumer, request)
    consumer.attach(lease.id, "stays", 3000)
    attached = consumer.attach(lease.id, "crashes", 50)
    assert (attached.attachments, attached.version) == (2, lease.version)
    with pytest.raises(Conflict, match="2 attachments"):
        consumer.attach(lease.id, "third", 50)
    world.run(400)
    assert consumer.attach(lease.id, "third", 50).attachments == 2
    assert consumer.detach(lease.id, "stays").attachments == 1
    world.run(200)
    assert consumer.create_lease(request).id == lease.id
    world.run(200)
    assert consumer.detach(lease.id, "stays").state == "active"
    world.run(50)
    ended = consumer.detach(lease.id, "third")
    assert (ended.end_reason, ended.held_nanousd, ended.attachments) == ("idle", 0, 0)
    assert world.machines[0].show().reputation > 0.9


@on_sqlite
def test_workers_get_time_to_attach_again_after_an_outage(world):
    world.redis_machine(1)
    consumer = world.consumer()
    kept, deserted = (
        consumer.create_lease(shared_wish(1, 5000, name, linger_seconds=10, queue_seconds=5000))
        for name in ("kept", "deserted")
    )
    consumer.attach(kept.id, "worker", 30)
    world.jump(1000)
    world.run(TIMEOUT_SECONDS)
    assert consumer.lease(deserted.id).state == "pending"
    consumer.attach(kept.id, "worker", 300)
    world.run(100)
    assert [consumer.lease(it.id).end_reason for it in (kept, deserted)] == [None, "idle"]


def test_a_move_waits_for_the_old_producer_and_then_for_the_new(world):
    old, consumer = world.redis_machine(1), world.consumer()
    lease = serve(world, consumer, shared_wish(1))
    new = world.redis_machine(3)
    consumer.update_lease(lease.id, models.LeaseUpdate(slabs=4))
    assert routes(consumer, lease) == {(old.id, 0): 256}
    late = old.serving()
    new.beat()
    old.send(late)
    old.load["assignments_version"] = 10**9  # From before the database was replaced.
    old.send(late)
    assert (len(prefixes(old)), prefixes(new)) == (64, [])
    old.beat()
    assert prefixes(new) == [models.partition_prefix(number, 1) for number in range(192)]
    assert routes(consumer, lease) == {(old.id, 0): 64, (None, 1): 192}
    version = consumer.lease(lease.id).version
    new.beat()
    assert routes(consumer, lease) == {(old.id, 0): 64, (new.id, 1): 192}
    assert consumer.lease(lease.id).version > version


@on_sqlite
@pytest.mark.parametrize("how", ["answers", "restarts", "leaves"])
def test_the_old_producers_own_word_ends_the_wait(world, failing, how):
    consumer, lease, old, new = failing
    report_failure(consumer, lease)
    world.beat()
    assert prefixes(new) == []
    if how == "restarts":
        old.client.register_producer(old.request.model_copy(update={"id": old.id}))
    if how == "leaves":
        old.client.remove_producer(old.id)
    else:
        old.beat()
    world.beat()
    assert routes(consumer, lease) == {(new.id, 1): 256}


@on_sqlite
@pytest.mark.parametrize("how", ["lost", "removed", "shortened", "released"])
def test_a_silent_producer_is_waited_out_to_the_latest_expiry_it_was_told(world, failing, how):
    consumer, lease, old, new = failing
    if how == "removed":
        world.operator.remove_producer(old.id)
    elif how == "shortened":
        consumer.update_lease(lease.id, models.LeaseUpdate(duration_seconds=300))
        report_failure(consumer, lease)
    elif how == "released":
        consumer.release_lease(lease.id)
        old.send([])  # It has no memory to sell, and has not heard of the release.
        consumer.release_lease(consumer.create_lease(shared_wish(1)).id)
        lease = consumer.create_lease(shared_wish(1))
    world.run(1000 + TIMEOUT_SECONDS)
    assert (prefixes(new), routes(consumer, lease)) == ([], {(None, 1): 256})
    world.run(2)
    assert routes(consumer, lease) == {(new.id, 1): 256}
