"""Reputation is the share of leased slab-time that was kept."""

import pytest

from broker.tests.world import AVOID_SECONDS
from memtrade_broker.producers.reputation import HALF_LIFE_US, MAX_REPORTERS, TrackRecord
from memtrade_protocol.models import FailureReport, LeaseReport, LeaseUpdate

PRIOR, PRIOR_KEPT = 57_600, 51_840


def test_time_served_counts_for_a_producer_and_a_term_cut_short_against_it(world):
    machine, consumer = world.machine(100), world.consumer()
    assert machine.show().reputation == 0.9
    lease = world.lease(consumer, 100, 1000)
    world.run(700)  # Past a settlement, which must not count the same time twice.
    assert machine.show().reputation > 0.9
    machine.slabs = 60
    machine.revoke(40, in_seconds=100)
    world.run(100)
    consumer.release_lease(lease.id)
    expected = (100 * 800 + PRIOR_KEPT) / (100 * 800 + 40 * 200 + PRIOR)
    assert machine.show().reputation == pytest.approx(expected, abs=2e-4)


def test_one_consumer_cannot_ruin_a_producer_but_several_are_believed(world):
    machine, first = world.machine(100), world.consumer(10**13)

    def accuse(consumer):
        lease = world.lease(consumer, 100, 86_400)
        failure = FailureReport(grant_id=lease.grants[0].id, reason="corrupt")
        consumer.report(lease.id, LeaseReport(failures=[failure]))
        consumer.release_lease(lease.id)
        world.jump(AVOID_SECONDS)
        return machine.beat().reputation

    assert [accuse(first) for _ in range(3)] == [0.81] * 3
    assert [accuse(world.consumer()) for _ in range(2)] == [0.729, 0.6561]


def test_lengthening_a_term_under_notice_cannot_ruin_a_producer(world):
    machine, consumer = world.machine(4), world.consumer()
    lease = world.lease(consumer, 4, 1000)
    machine.slabs = 0
    machine.revoke(4, in_seconds=100)
    consumer.update_lease(lease.id, LeaseUpdate(duration_seconds=30 * 86_400))
    world.run(100)
    expected = 0.9 * (4 * 100 + PRIOR_KEPT) / (4 * 100 + 4 * 3600 + PRIOR)
    assert machine.show().reputation == pytest.approx(expected, abs=2e-4)


def test_evidence_halves_each_week_and_reports_stay_bounded():
    record = TrackRecord().add(0, revoked_slab_seconds=2 * PRIOR)
    scores = [record.reputation(weeks * HALF_LIFE_US) for weeks in (0, 1, 40)]
    assert scores == pytest.approx([0.3, 0.45, 0.9])
    for number in range(100):
        record = record.report(0, f"account {number}", number)
    assert sorted(lost for _, lost in record.reports) == list(range(100 - MAX_REPORTERS, 100))
