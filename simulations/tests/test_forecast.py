import os
from pathlib import Path

import numpy as np
import pytest

from memtrade_broker.forecast.arima import refresh
from memtrade_broker.forecast.outlook import DAY_STEPS, HISTORY_STEPS
from memtrade_sim.forecast import OURS, Score, offers, replay, simple_offers
from memtrade_sim.memory_trace import Machine, TraceOptions, read_memory_trace


def busy(days, seed=0):
    """A daily cycle with noise, spikes, short gaps and one long gap."""
    random = np.random.default_rng(seed)
    steps = np.arange(days * DAY_STEPS)
    free = 0.6 + 0.2 * np.sin(steps / DAY_STEPS * 2 * np.pi) + random.normal(0, 0.02, len(steps))
    free -= 0.2 * (random.random(len(steps)) < 0.004)
    free[random.random(len(steps)) < 0.05] = np.nan
    free[850:890] = np.nan
    return free


def scored(free_share, risk=0.01, horizon_seconds=3600):
    return replay(Machine("a", 1, 0.0, free_share), horizon_seconds, risk).scores


@pytest.mark.parametrize(
    ("days", "horizon_seconds", "risk"), [(15, 3600, 0.01), (4, 700, 0.04), (4, 200_000, 0.0)]
)
def test_offers_are_what_the_broker_would_get(days, horizon_seconds, risk):
    free = busy(days)
    free[1100:1500] = np.nan
    found = offers(free, horizon_seconds, risk)
    outlook = None
    for step in sorted({*range(0, len(free), DAY_STEPS), *range(1, len(free), 331), 860, 1501}):
        if step < len(free):
            kept = free[:step][-HISTORY_STEPS:]
            outlook = refresh(kept, outlook, tune=step % DAY_STEPS == 0)
            expected = outlook.bound_share(horizon_seconds, risk, outlook.latest_share)
            assert found[step] == pytest.approx(expected, abs=1e-9), step
    assert found.max() > 0.1


# At the start, around a tuning, inside a gap that holds a tuning, and just after that gap.
@pytest.mark.parametrize("step", [1, 400, 575, 576, 860, 890])
def test_changing_the_future_changes_no_earlier_offer(step):
    def every_rule(free):
        # The calibration decides the first, and the limit for a new low the second.
        ours = offers(free, 3600, 0.01), offers(free, 6 * 3600, 0.002)
        return np.array([*ours, *simple_offers(free, 12).values()])

    free = busy(4)[: step + 50]
    before = every_rule(free)
    for future in (np.zeros(50), np.ones(50), np.full(50, np.nan), np.zeros(1)):
        after = every_rule(np.r_[free[:step], future])
        assert np.array_equal(after[:, : step + 1], before[:, : step + 1])
        assert not np.array_equal(after[0], before[0])


def test_scores_follow_their_definition():
    score = Score.of(np.array([0.5, 0.2]), np.array([0.4, 0.6]))
    assert (score.yield_share, score.revoked_share) == pytest.approx((0.6 / 1.0, 0.1 / 0.7))


def test_a_lease_is_scored_against_its_own_lowest_sample():
    free = np.full(620, 0.8)
    free[590], free[595:610] = 0.3, np.nan
    found = replay(Machine("a", 1, 0.0, free), 3600, 0.01)
    actuals = dict(zip(found.steps, found.actuals, strict=True))
    assert list(actuals) == [*range(576, 595), *range(599, 609)]
    assert [step for step, low in actuals.items() if low == 0.3] == list(range(579, 591))


@pytest.mark.parametrize("risk", [0.002, 0.01, 0.05])
def test_a_noisy_machine_keeps_to_a_risk_that_its_last_value_breaks(risk):
    scores = scored(np.random.default_rng(2).normal(0.6, 0.07, 7 * DAY_STEPS), risk)
    assert scores[OURS].revoked_share <= risk < scores["last value"].revoked_share
    assert scores[OURS].yield_share > 0.7


def test_a_leak_is_sold_below_its_lowest_point_so_far():
    scores = scored(np.linspace(0.9, 0.02, 4 * DAY_STEPS))
    assert scores[OURS].revoked_share <= 0.01 < scores["minimum of the last day"].revoked_share


def test_a_calm_machine_sells_more_at_a_higher_risk():
    free = np.random.default_rng(4).normal(0.6, 0.005, 4 * DAY_STEPS)
    tight, loose = (scored(free, risk)[OURS] for risk in (0.01, 0.1))
    assert tight.yield_share + 0.002 < loose.yield_share
    assert loose.revoked_share <= 0.1 / 4


def test_a_daily_job_is_foreseen():
    scores = scored(np.where(np.arange(7 * DAY_STEPS) % DAY_STEPS // 12 == 9, 0.2, 0.9))
    assert scores[OURS].revoked_share <= 0.01 < scores["minimum of the last hour"].revoked_share
    assert scores[OURS].yield_share > 0.95


@pytest.mark.parametrize(("horizon_seconds", "least_yield"), [(3600, 0.54), (6 * 3600, 0.15)])
def test_the_alibaba_machines_keep_to_the_risk(horizon_seconds, least_yield):
    path = Path(os.environ["MEMTRADE_TEST_DATA"], "memory/alibaba-2018-machine_usage.csv.xz")
    machines = read_memory_trace(path, TraceOptions(days=7)).machines
    total = Score.total(scored(it.free_share, 0.01, horizon_seconds)[OURS] for it in machines)
    assert total.revoked_share <= 0.01
    assert total.yield_share >= least_yield


test_the_alibaba_machines_keep_to_the_risk.__test__ = "MEMTRADE_TEST_DATA" in os.environ
