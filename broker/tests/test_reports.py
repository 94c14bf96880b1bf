"""Histories of the market and of producers' memory, the fleet, and logs from either end."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import func, select

from broker.tests.world import PRICE_NANOUSD, wish
from memtrade_broker.clock import to_us
from memtrade_broker.reports import jobs, retention
from memtrade_broker.reports.tables import MarketSampleRow, MemorySampleRow
from memtrade_protocol.models import AccountCreate, Enrolment, TokenCreate
from memtrade_protocol.units import GIB, SLAB_BYTES

BANDS = ("in_use_bytes", "silo_bytes", "harvested_bytes", "leased_bytes", "free_bytes")
DAY_US = to_us(86_400)


def bands(point):
    sizes = [getattr(point, name) for name in BANDS]
    assert sum(sizes) == point.capacity_bytes
    return [size / GIB for size in sizes]


def load(capacity, owner, silo, harvested):
    names = ("capacity_bytes", "owner_bytes", "silo_bytes", "harvested_bytes")
    return dict(zip(names, (capacity * GIB, owner * GIB, silo * GIB, harvested * GIB), strict=True))


def slabs(state):
    sizes = (state.supply_bytes, state.leased_bytes, state.demand_bytes)
    return tuple(size // SLAB_BYTES for size in sizes)


def count(world, table):
    with world.market.transaction("read") as tx:
        return tx.session.scalar(select(func.count()).select_from(table))


def test_histories_are_sampled_once_end_with_the_present_and_expire(world):
    consumer = world.consumer()
    (only,) = consumer.market_history().points
    assert (slabs(only), only.price_nanousd_per_gib_hour) == ((0, 0, 0), PRICE_NANOUSD)

    machine = world.machine(64, zone="east", **load(16, 8, 1, 4))
    other = world.machine(16, zone="west", **load(4, 1, 0, 0))
    with ThreadPoolExecutor(3) as replicas:
        list(replicas.map(jobs.tick, [world.market] * 3))
    world.lease(consumer, 32, zone="east")
    consumer.create_lease(wish(48, zone="west", queue_seconds=1000))
    world.run(100)
    jobs.tick(world.market)
    assert (count(world, MarketSampleRow), count(world, MemorySampleRow)) == (3, 2)

    before, now = consumer.market_history().points
    assert (slabs(before), slabs(now), now.utilisation) == ((80, 0, 0), (80, 32, 80), 0.4)
    assert now.spot_nanousd_per_gib_hour == 4 * PRICE_NANOUSD
    assert [slabs(it) for it in consumer.market_history("east").points] == [
        (64, 0, 0),
        (64, 32, 32),
    ]
    assert len(consumer.market_history(last_seconds=99).points) == 1
    zones = {it.zone: slabs(it) for it in consumer.zones()}
    assert zones == {"east": (64, 32, 32), "west": (16, 0, 48)}

    points = machine.client.memory_history(machine.id).points
    assert [bands(it) for it in points] == [[7, 1, 3, 0, 5], [7, 1, 3, 2, 3]]
    assert bands(machine.client.fleet()) == [7, 1, 3, 2, 3]
    assert bands(world.operator.fleet()) == [8, 1, 3, 2, 6]
    assert (world.operator.fleet().active, consumer.fleet().producers) == (2, 0)
    assert world.call(other.client, "GET", f"/producers/{machine.id}/memory").status_code == 404
    assert world.call(consumer, "GET", f"/producers/{machine.id}/memory").status_code == 403

    for reported, expected in [
        (load(16, 8, 2, 1), [6, 2, 0, 2, 6]),
        (load(16, 13, 1, 3), [12, 1, 1, 2, 0]),
        (load(16, 15, 0, 3), [15, 0, 0, 1, 0]),
        (load(16, 20, 30, 40), [0, 16, 0, 0, 0]),
    ]:
        machine.load |= reported
        machine.beat()
        assert bands(world.operator.memory_history(machine.id).points[-1]) == expected

    machine.client.remove_producer(machine.id)
    assert world.operator.memory_history(machine.id).points[-1].capacity_bytes == 0
    world.jump(32 * 86_400)
    jobs.tick(world.market)
    assert (count(world, MarketSampleRow), count(world, MemorySampleRow)) == (5, 1)


@pytest.mark.parametrize("missed_every", [10**9, 4])
def test_a_producer_keeps_a_month_in_under_190_rows(missed_every):
    interval_us, previous_us, expiries = to_us(300), 0, {}
    for step in range(6_000_000, 6_000_000 + 40 * 288):
        now_us = step * interval_us + 7
        if step % missed_every:
            expiries[now_us] = retention.MEMORY.expires_us(now_us, previous_us, interval_us)
            previous_us = now_us
    ages = [now_us - at_us for at_us, expires_us in expiries.items() if expires_us > now_us]
    assert len(ages) < 190
    assert 30 * DAY_US < max(ages) <= 31 * DAY_US
    assert sum(age < DAY_US for age in ages) > 70


@pytest.mark.parametrize("samples", [300, 301, 1200, 4999])
def test_thinning_leaves_room_for_the_present_and_covers_the_whole_span(samples):
    times = [to_us(1_800_000_000 + 300 * step) for step in range(samples)]
    kept = retention.thin([(at_us, at_us) for at_us in times], times[-1] + 1)
    assert 250 < len(kept) < retention.MAX_POINTS
    assert kept[0] == times[0]
    assert times[-1] - kept[-1] < (times[-1] - times[0]) / 250


@pytest.mark.parametrize("backend", ["sqlite"])
def test_logs_page_from_either_end_and_events_filter_by_type(world):
    machine, consumer, stranger = world.machine(4), world.consumer(), world.consumer(0)
    world.lease(consumer, 4)
    machine.revoke(1, 0)
    for path, oldest_first in [("/ledger", consumer.ledger()), ("/events", consumer.events())]:
        ids = [item.id for item in oldest_first][::-1]
        first = world.call(consumer, "GET", f"{path}?order=desc&limit=2").json()
        rest = world.call(consumer, "GET", f"{path}?order=desc&starting_after={ids[1]}").json()
        assert [item["id"] for item in first["data"] + rest["data"]] == ids
        assert (first["has_more"], rest["has_more"]) == (True, False)
    types = ["grant.placed", "grant.revoked"]
    assert [event.type for event in consumer.events(types=types, order="desc")] == types[::-1]
    assert list(stranger.events(types=types)) == list(stranger.ledger(order="desc")) == []


@pytest.mark.parametrize("backend", ["sqlite"])
def test_bad_queries_and_machine_tokens_are_refused(open_world):
    world = open_world(zones="east")
    for query in [
        "/events?order=sideways",
        "/events?type=revoked",
        "/market/history?last_seconds=-1",
        "/market/history?last_seconds=nan",
        "/market/history?zone=west",
        "/statements?month=2027-13",
        "/statements.csv?month=2027-01%0A",
    ]:
        assert world.call(world.operator, "GET", query).status_code == 422, query

    account = world.operator.create_account(AccountCreate(name="fleet")).id
    enrolling = world.connect(
        world.operator.create_token(account, TokenCreate(role="enrolment")).secret
    )
    machine = world.connect(enrolling.enrol(Enrolment(name="host")).secret)
    own = [f"/accounts/{account}/budget", f"/accounts/{account}/statement.csv"]
    for path in [
        "/market/history",
        "/zones",
        "/fleet",
        "/statements",
        "/statements.csv",
        "/warnings",
        *own,
    ]:
        assert world.call(machine, "GET", path).status_code == 403, path
