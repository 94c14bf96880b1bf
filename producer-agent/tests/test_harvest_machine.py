"""The state machine alone, against a scripted service."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from memtrade_producer.harvest.detectors import Epoch, MetricBelow, P99Below
from memtrade_producer.harvest.machine import Harvester, HarvestPolicy, Observation
from memtrade_protocol.errors import InvalidInput
from memtrade_protocol.units import GIB, MIB

CHUNK = 64 * MIB
COOLING = 300
DAY = 86_400


class Script:
    def __init__(self, usage=8 * GIB, has_pressure=True, **policy):
        self.harvester = Harvester(HarvestPolicy(**policy))
        self.usage, self.has_pressure = usage, has_pressure
        self.now = self.stall = self.refaulted = 0

    def run(self, epochs, stall=0.0, refault=0, metric=None, frees=None, reclaimable=None):
        decisions = []
        for _ in range(epochs):
            self.now += 1
            self.stall += stall
            self.refaulted += refault
            self.usage += refault
            decision = self.harvester.step(
                Observation(
                    self.now,
                    self.usage,
                    self.usage if reclaimable is None else reclaimable,
                    self.stall if self.has_pressure else None,
                    self.refaulted,
                    metric,
                )
            )
            if decision.reclaim_bytes:
                freed = decision.reclaim_bytes if frees is None else frees
                self.usage -= freed
                self.harvester.credit(freed)
            decisions.append(decision)
        return decisions


def asked(decisions):
    return [decision.reclaim_bytes for decision in decisions if decision.reclaim_bytes]


def test_memory_is_offered_only_after_it_has_stayed_away_for_the_cooling_period():
    script = Script()
    assert asked(script.run(COOLING)) == [CHUNK]
    assert (script.harvester.offered_bytes, script.harvester.withheld_bytes) == (0, CHUNK)
    script.run(3)
    assert script.harvester.offered_bytes == CHUNK


def test_only_what_was_measured_as_freed_and_has_not_come_back_counts():
    script = Script()
    script.run(100, frees=10 * MIB)
    script.run(1, refault=3 * MIB)
    script.run(COOLING - 90, reclaimable=0)
    assert script.harvester.offered_bytes == script.harvester.taken_bytes == 7 * MIB


@pytest.mark.parametrize(("rule", "chunks"), [("default", 1 + 2 + 4), ("p99", 3)])
def test_rounds_double_while_all_stays_cold_but_not_under_the_papers_rule(rule, chunks):
    assert asked(Script(rule=rule).run(3 * COOLING)) == [CHUNK] * chunks


def test_it_never_asks_for_more_than_is_reclaimable_or_goes_below_the_floor():
    assert asked(Script().run(DAY // 10, reclaimable=0)) == []
    script = Script(usage=100 * MIB)
    script.run(DAY // 10)
    assert script.usage == script.harvester.policy.floor_bytes


def test_missing_pressure_data_is_not_taken_for_calm():
    decisions = Script(has_pressure=False).run(2 * COOLING)
    assert asked(decisions) == []
    assert "psi=1" in decisions[-1].reason


def test_a_metric_alone_is_enough_once_it_has_a_baseline():
    script = Script(has_pressure=False)
    assert asked(script.run(60, metric=100)) == []
    assert asked(script.run(60, metric=100)) == [CHUNK]


def test_a_hot_chunk_backs_off_without_withdrawing_what_is_cold():
    script = Script()
    script.run(COOLING + 10)
    assert script.run(1, refault=100 * MIB)[0].phase == "recover"
    assert (script.harvester.offered_bytes, script.harvester.backoffs) == (CHUNK, 1)
    assert asked(script.run(COOLING - 1)) == []
    assert asked(script.run(5)) == [CHUNK // 2]


def test_a_burst_withdraws_everything_and_prefetches_no_more_than_was_taken():
    script = Script()
    script.run(5 * COOLING)
    taken = script.harvester.taken_bytes
    assert script.harvester.offered_bytes > 0
    decisions = script.run(60, stall=0.5, refault=4 * MIB)
    assert [it.phase for it in decisions[:3]] == ["recover", "recover", "prefetch"]
    assert asked(decisions) == []
    assert script.harvester.offered_bytes == 0
    assert taken - 60 * 4 * MIB <= sum(it.prefetch_bytes for it in decisions) <= taken
    script.run(COOLING + 1)
    assert script.harvester.offered_bytes == taken - 60 * 4 * MIB


def test_pages_pouring_back_from_fast_swap_are_a_burst_even_without_stall():
    script = Script()
    script.run(5 * COOLING)
    script.run(20, refault=96 * MIB)
    assert (script.harvester.phase, script.harvester.offered_bytes) == ("recover", 0)


def test_costly_bursts_lower_how_much_is_taken_until_they_are_forgotten():
    script = Script()
    script.run(5 * COOLING)
    script.run(script.harvester.taken_bytes // (4 * MIB), stall=0.9, refault=4 * MIB)
    script.run(DAY // 6)
    # At 4 MiB for each 0.9 s of stall, 0.7% of six hours brings back 672 MiB.
    assert script.harvester.taken_bytes == pytest.approx(672 * MIB, rel=0.01)
    script.run(DAY)
    assert script.harvester.taken_bytes > 4 * GIB


def test_cache_that_is_replaced_and_never_read_again_does_not_pile_up_as_taken():
    script = Script(usage=2 * GIB)
    for _ in range(600):
        script.usage += 60 * MIB
        script.run(60, reclaimable=script.usage - GIB)
    assert script.harvester.taken_bytes <= 2 * GIB


@pytest.mark.parametrize(("calm", "epochs", "stall"), [(299, 1, 0.4), (3600, 12, 0.2)])
def test_stalls_with_nothing_coming_back_do_not_stop_the_harvest(calm, epochs, stall):
    script = Script()
    while script.now < DAY // 6:
        script.run(calm, reclaimable=script.usage - 2 * GIB)
        assert asked(script.run(epochs, stall=stall)) == []
    assert script.harvester.offered_bytes >= 6 * GIB
    assert script.harvester.backoffs == 0


@settings(max_examples=60, deadline=None)
@given(
    st.sampled_from(["default", "p99"]),
    st.lists(
        st.tuples(
            st.integers(1, 40),
            st.sampled_from([0, 0, 0.005, 0.5]),
            st.sampled_from([0, 0, 4096, 20 * MIB]),
            st.sampled_from([None, 0, 100, 50]),
            st.sampled_from([None, 0, MIB]),
        ),
        max_size=30,
    ),
)
def test_whatever_happens_the_books_stay_within_what_is_really_out(rule, steps):
    script, freed = Script(rule=rule, cooling_seconds=10), 0
    for step in steps:
        for decision in script.run(*step):
            assert 0 <= decision.reclaim_bytes <= CHUNK
            assert decision.phase == "harvest" or not decision.reclaim_bytes
            freed += decision.reclaim_bytes and (
                decision.reclaim_bytes if step[4] is None else step[4]
            )
        harvester = script.harvester
        assert 0 <= harvester.offered_bytes <= harvester.taken_bytes <= freed


def test_a_setting_of_zero_is_refused_by_name():
    with pytest.raises(InvalidInput, match="cooling"):
        HarvestPolicy(cooling_seconds=0)


def alarm_times(detector, seed, seconds, drop=0.0):
    """An hour with no page-in, then page-ins in every other epoch, under 7% noise."""
    chance, alarms = random.Random(seed), []
    for now in range(-3600, seconds):
        is_paging = now >= 0 and now % 2 == 0
        metric = chance.gauss(1 - drop * is_paging, 0.07)
        if detector.judge(Epoch(now, 1, None, 4096 * is_paging, metric)):
            alarms.append(now)
    return alarms


def test_noise_alone_alarms_the_papers_rule_but_not_the_default():
    assert alarm_times(MetricBelow(0.01, 6 * 3600), 0, DAY) == []
    assert alarm_times(P99Below(0.01, 6 * 3600), 0, DAY) != []


@pytest.mark.parametrize("seed", range(5))
def test_the_default_sees_a_tenth_lost_under_that_noise_within_a_cooling_period(seed):
    assert alarm_times(MetricBelow(0.01, 6 * 3600), seed, COOLING, drop=0.1) != []
