"""The broker follows spot, asks its policy, and respects producers' floors."""

from contextlib import closing

import pytest

from broker.tests.world import PRICE_NANOUSD, SLAB_SECOND_NANOUSD, slabs_by_producer, wish
from memtrade_broker.market import Market
from memtrade_broker.pricing import service
from memtrade_broker.pricing.inbox import MAX_REQUESTS, RequestInbox, Unfilled
from memtrade_broker.pricing.pricer import Pricer
from memtrade_broker.settings import BrokerSettings
from memtrade_protocol.errors import Conflict, MemtradeError
from memtrade_protocol.models import LeaseUpdate

COUNTING_POLICY = """
class Counting:
    def next_price(self, snapshot):
        snapshot.memory["calls"] = snapshot.memory.get("calls", 0) + 1
        if snapshot.memory["calls"] > 3:
            raise RuntimeError("tired")
        return 1000 * snapshot.memory["calls"]
"""


class Watching:
    def next_price(self, snapshot):
        self.seen = snapshot
        return PRICE_NANOUSD


def write_spot(path, dollars_per_gib_hour):
    path.write_text(
        "Timestamp,InstanceType,SpotPrice\n"
        f"2024-01-01T00:00:00Z,r5.large,{dollars_per_gib_hour * 16:.6f}\n"
    )


def prices(client):
    price = client.price()
    return price.price_nanousd_per_gib_hour, price.spot_nanousd_per_gib_hour


def test_the_price_opens_at_a_quarter_of_spot_and_a_quote_shows_its_terms(open_world):
    world = open_world(price=None, risk="2%")
    world.machine(4, zone="east")
    world.run(200)
    assert (prices(world.operator), world.operator.price().policy) == (
        (400_000, 1_600_000),
        "revenue",
    )
    near = world.operator.quote(wish(1, risk=0.5))
    assert (near.risk, near.transfer_nanousd_per_gb, near.saving) == (0.02, 0, 0.75)
    assert near.spot_is_anchor
    far = world.operator.quote(wish(1, risk=0.001, zone="any"))
    assert (far.risk, far.transfer_nanousd_per_gb) == (0.001, 20_000_000)


def test_spot_caps_the_price_and_an_outage_keeps_the_last_one(open_world, tmp_path, caplog):
    write_spot(feed := tmp_path / "spot.csv", 0.004)
    world = open_world(price=None, spot=str(feed), price_interval="1d")
    consumer = world.consumer()
    write_spot(feed, 0.0005)
    world.run(100)
    good = consumer.price()
    assert (prices(consumer), good.spot_error) == ((500_000, 500_000), None)

    feed.write_text("")
    world.run(200)
    Pricer(world.market).start()  # Nor does the outage keep a broker from restarting.
    assert (prices(consumer), consumer.price().spot_at) == ((500_000, 500_000), good.spot_at)
    assert "spot.csv" in world.operator.price().spot_error
    assert "spot.csv" not in consumer.quote(wish(1)).spot_error
    assert caplog.text.count("keeps its last good spot price") == 1

    write_spot(feed, 0.002)
    world.run(100)
    assert consumer.price().spot_error is None
    history = [
        (point.price_nanousd_per_gib_hour, point.spot_nanousd_per_gib_hour)
        for point in consumer.price_history()
    ]
    assert history == [(1_000_000, 4_000_000), (500_000, 500_000), (500_000, 2_000_000)]


def test_replicas_share_a_policys_memory_and_its_fault_keeps_the_price(
    open_world, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(service, "MAX_HISTORY_POINTS", 2)
    (tmp_path / "mine.py").write_text(COUNTING_POLICY)
    world = open_world(price=None, policy=f"{tmp_path}/mine.py:Counting")
    replicas, seen = [world.pricer, Pricer(world.market)], []
    for _ in range(4):
        world.jump(100)
        replicas.reverse()
        for replica in replicas:
            replica.reprice()
        seen.append(prices(world.operator)[0])
    assert seen == [1000, 2000, 3000, 3000]
    assert "tired" in caplog.text
    assert [at.price_nanousd_per_gib_hour for at in world.operator.price_history()] == [2000, 3000]


@pytest.mark.parametrize("backend", ["sqlite"])
def test_a_policy_that_fails_at_once_is_reported_at_the_start(open_world, tmp_path, caplog):
    (tmp_path / "mine.py").write_text("class Mute:\n    def next_price(self, snapshot): pass\n")
    world = open_world(price=None, policy=f"{tmp_path}/mine.py:Mute")
    assert prices(world.operator) == (400_000, 1_600_000)
    assert "the policy returned None" in caplog.text


def test_a_new_policy_or_feed_reopens_every_zone(open_world, database):
    world = open_world()
    world.machine(1, zone="east")
    with closing(
        Market(BrokerSettings(database=database, policy="fixed:50%", spot=0.002))
    ) as other:
        Pricer(other).start()
    assert prices(world.operator) == (1_000_000, 2_000_000)


def test_a_policy_sees_leases_and_each_funded_refusal_once(world):
    world.pricer.policy = policy = Watching()
    world.machine(4)
    world.machine(6, floor_nanousd_per_gib_hour=2 * PRICE_NANOUSD)
    consumer, penniless = world.consumer(), world.consumer(0)
    world.lease(consumer, 5, min_slabs=1)
    refused = [(consumer, wish(50))] * 2 + [
        (consumer, wish(2, max_price_nanousd_per_gib_hour=7)),
        (penniless, wish(3, max_price_nanousd_per_gib_hour=7)),
    ]
    for client, request in refused:
        with pytest.raises(Conflict):
            client.create_lease(request)
    consumer.create_lease(wish(9, queue_seconds=900))
    world.run(100)
    assert set(policy.seen.requests) == {(5, None, 4), (9, None, 0), (50, None, 0), (2, 7, 0)}
    assert len(policy.seen.requests) == 4
    assert policy.seen.floors == [(4, 0), (6, 2 * PRICE_NANOUSD)]
    world.run(100)
    assert set(policy.seen.requests) == {(5, None, 4), (9, None, 0)}


def test_the_record_of_refusals_is_bounded_for_all_and_for_each():
    assert len(RequestInbox(Unfilled("z", "one", n, None) for n in range(99)).take()) == 32
    assert (
        len(RequestInbox(Unfilled("z", str(n), 1, 1) for n in range(2000)).take()) == MAX_REQUESTS
    )


def test_nothing_is_sold_below_a_floor_until_the_price_reaches_it(world):
    world.machine(4, floor_nanousd_per_gib_hour=2 * PRICE_NANOUSD)
    consumer = world.consumer()
    assert (consumer.price().free_slabs, consumer.price().withheld_slabs) == (0, 4)
    assert consumer.quote(wish(1)).constraint == "price"
    refusal = world.call(consumer, "POST", "/leases", json={"slabs": 1, "duration_seconds": 60})
    assert refusal.status_code == 409
    assert (refusal.json()["code"], refusal.json()["constraint"]) == ("price_below_floor", "price")
    queued = consumer.create_lease(wish(1, queue_seconds=900))
    world.set_price(2 * PRICE_NANOUSD)
    assert consumer.lease(queued.id).granted_slabs == 1


def test_a_renewal_below_a_floor_moves_those_slabs_or_is_refused(world):
    dear, consumer = world.machine(2, floor_nanousd_per_gib_hour=PRICE_NANOUSD), world.consumer()
    lease, renewal = world.lease(consumer, 2), LeaseUpdate(duration_seconds=1000)
    world.set_price(PRICE_NANOUSD // 2)
    with pytest.raises(Conflict, match="below the floor") as refusal:
        consumer.update_lease(lease.id, renewal)
    assert refusal.value.constraint == "price"

    cheap = world.machine(2)
    renewed = consumer.update_lease(lease.id, renewal)
    assert slabs_by_producer(renewed) == {cheap.id: 2}
    leaving = next(grant for grant in renewed.grants if grant.producer_id == dear.id)
    assert [notice.in_seconds for notice in leaving.revocations] == [300, 300]
    assert leaving.price_nanousd_per_gib_hour == PRICE_NANOUSD
    world.run(300)
    assert dear.show().earned_nanousd == 2 * 400 * SLAB_SECOND_NANOUSD * 9 // 10
    assert (dear.show().leased_slabs, dear.show().reputation > 0.9) == (0, True)


@pytest.mark.parametrize("backend", ["sqlite"])
@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"policy": "greed"}, "no price policy 'greed'"),
        ({"policy": "fixed", "price": 1}, "only one"),
        ({"spot": "missing.json"}, "not a file that exists"),
        ({"spot": __file__}, "no spot price for zone default"),
        ({"spot": "99999999999"}, r"at most \$4,000"),
        ({"risk": "150%"}, "risk"),
        ({"risk": "1"}, "write 1%"),
    ],
)
def test_a_bad_feed_or_policy_stops_the_start(database, settings, complaint):
    with (
        pytest.raises(MemtradeError, match=complaint),
        closing(Market(BrokerSettings.load(database=database, **settings))) as market,
    ):
        Pricer(market).start()
