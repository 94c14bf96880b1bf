"""The broker rolls up what owners leave free, and sells what its workers forecast."""

import math
import os
import random
import signal
import subprocess
import sys
from contextlib import closing

import pytest

from broker.tests.world import wish
from memtrade_broker.forecast import service
from memtrade_broker.forecast.outlook import DAY_STEPS, HISTORY_STEPS, STEP_SECONDS
from memtrade_broker.forecast.series import Series
from memtrade_broker.forecast.supply import STALE_STEPS, STEP_US
from memtrade_broker.forecast.worker import ForecastFailed, Worker
from memtrade_broker.tables import HistoryRow, ProducerRow
from memtrade_protocol.errors import Conflict
from memtrade_protocol.models import LeaseUpdate
from memtrade_protocol.units import GIB, MIB, SLAB_BYTES
from tests.support.signals import freeze

CAPACITY_BYTES = 64 * GIB


@pytest.fixture(scope="module")
def worker():
    with closing(Worker()) as shared:
        yield shared


@pytest.fixture
def world(open_world, worker):
    world = open_world(new_producer_share="25%", new_producer_period=600)
    world.refresher.workers[0] = worker
    yield world
    world.refresher.workers[0] = Worker()


def arrive(world, slabs):
    sizes = {"capacity_bytes": CAPACITY_BYTES, "headroom_bytes": GIB}
    return world.machine(slabs, owner_bytes=CAPACITY_BYTES - GIB - slabs * SLAB_BYTES, **sizes)


def leave_free(machine, slabs):
    machine.slabs = slabs
    machine.load["owner_bytes"] = CAPACITY_BYTES - GIB - slabs * SLAB_BYTES
    return machine.beat()


def step(world, machine, slabs):
    world.jump(STEP_SECONDS)
    leave_free(machine, slabs)
    world.refresher.catch_up()


def join(world, past_slabs):
    """A machine that has been heard from in each of the steps before this one."""
    machine = arrive(world, past_slabs[-1])
    series = Series()
    for at, slabs in enumerate(past_slabs, world.now_us // STEP_US - len(past_slabs)):
        series = series.append(at, slabs * 64)
    with world.market.transaction() as tx:
        row = HistoryRow(producer_id=machine.id, extended_us=tx.now_us)
        row.free_mib, row.forecast_mib = series, Series()
        tx.session.add(row)
    step(world, machine, past_slabs[-1])
    return machine


def available(world, seconds, **options):
    return world.operator.quote(wish(1024, seconds, min_slabs=1, **options)).available_slabs


def test_a_lease_gets_the_bound_for_its_term_at_a_risk_that_it_can_only_tighten(world):
    rng, level, past = random.Random(1), 0, []
    for _ in range(4 * DAY_STEPS):
        level = 0.97 * level + rng.gauss(0, 15)
        past.append(round(500 + level))
    machine = join(world, past)
    with world.market.transaction("read") as tx:
        outlook = tx.session.get(ProducerRow, machine.id).forecast.outlook
    hour = available(world, 3600)
    assert hour == int(outlook.bound_share(3600, 0.01, 1) * 1024)
    assert past[-1] >= available(world, 300) > hour > available(world, 86_400)
    assert available(world, 3600, risk=0.5) == hour > available(world, 3600, risk=0.001)
    with pytest.raises(Conflict, match="shorter term"):
        world.consumer().create_lease(wish(hour + 1, 3600))
    assert world.consumer().create_lease(wish(hour, 3600)).granted_slabs == hour


def test_a_renewal_for_a_longer_term_needs_the_bound_for_that_term(world):
    join(world, [400] * 2 * DAY_STEPS)
    consumer, week = world.consumer(10**13), LeaseUpdate(duration_seconds=7 * 86_400)
    fitting = available(world, week.duration_seconds)
    lease = world.lease(consumer, fitting + 1, 60)
    with pytest.raises(Conflict, match="present term of 1m") as refusal:
        consumer.update_lease(lease.id, week)
    assert (refusal.value.code, consumer.lease(lease.id).duration_seconds) == ("no_capacity", 60)
    consumer.update_lease(lease.id, LeaseUpdate(duration_seconds=300))
    smaller = consumer.update_lease(lease.id, week.model_copy(update={"slabs": fitting}))
    assert (smaller.granted_slabs, smaller.duration_seconds) == (fitting, week.duration_seconds)


def test_a_quote_tells_what_has_no_forecast_and_an_old_one_puts_no_more_on_sale(world):
    machine = join(world, [400, 20] * DAY_STEPS + [400])
    arrive(world, 40)
    request = wish(1024, 3600, min_slabs=1)
    fresh = world.operator.quote(request)
    assert fresh.unforecast_slabs == 10 < fresh.available_slabs < 100
    world.jump((STALE_STEPS + 1) * STEP_SECONDS)
    machine.beat()
    old = world.operator.quote(request)
    assert old.unforecast_slabs == old.available_slabs == fresh.available_slabs


def test_the_forecast_follows_the_owner_and_not_our_leases(world):
    machine = join(world, [400] * 2 * DAY_STEPS)
    world.lease(world.consumer(), 100, 86_400)
    for _ in range(2):
        step(world, machine, 400)
    shown = machine.show()
    assert shown.forecast_bytes == shown.free_bytes == 400 * SLAB_BYTES
    assert shown.free_slabs == 300
    assert leave_free(machine, 200).forecast_bytes == 200 * SLAB_BYTES  # Before any refresh.

    for _ in range(11):
        step(world, machine, 200)
    view = machine.client.producer_forecast(machine.id, last_seconds=7200)
    scored = [point for point in view.points if point.forecast_bytes and point.actual_bytes]
    assert {(p.forecast_bytes, p.actual_bytes) for p in scored} == {(400 << 26, 200 << 26)}
    assert (view.shortfall, view.points[-1].actual_bytes) == (0.5, None)
    assert view.model.startswith("ARIMA(")


def test_a_model_is_tuned_daily_and_an_old_forecast_is_not_sold(world):
    machine = join(world, [400] * 2 * DAY_STEPS)
    tuned_at = machine.client.producer_forecast(machine.id).tuned_at
    step(world, machine, 400)
    assert machine.client.producer_forecast(machine.id).tuned_at == tuned_at
    world.jump(STALE_STEPS * STEP_SECONDS)
    assert (machine.beat().forecast_bytes, machine.show().free_slabs) == (None, 100)
    world.jump(86_400)
    step(world, machine, 400)
    assert machine.client.producer_forecast(machine.id).tuned_at > tuned_at
    world.jump((HISTORY_STEPS + 1) * STEP_SECONDS)
    world.upkeep.round()
    assert machine.client.producer_forecast(machine.id, 30 * 86_400).points == []


def test_a_newcomer_starts_no_worker_and_an_abandoned_claim_lapses(open_world):
    world = open_world(new_producer_period=600)
    machine = arrive(world, 30)
    for slabs in (20, 40):
        leave_free(machine, slabs)
    step(world, machine, 40)
    assert [worker.pid for worker in world.refresher.workers] == [None, None]
    (point,) = machine.client.producer_forecast(machine.id).points
    assert (point.free_bytes, point.forecast_bytes) == (20 * 64 * MIB, None)

    def claimed():
        with world.market.transaction("rows") as tx:
            return [job.producer_id for job in service.claim(tx, 10)]

    world.jump(STEP_SECONDS)
    machine.beat()
    assert (claimed(), claimed()) == ([machine.id], [])
    world.now_us += service.CLAIM_US
    assert claimed() == [machine.id]


def test_a_series_marks_gaps_stays_bounded_and_survives_a_clock_set_back():
    series = Series().append(10, 1).append(13, 2)
    assert [math.isnan(value) for value in series.values()] == [False, True, True, False]
    assert series.append(12, 3).by_step() == {10: 1, 12: 3}
    assert series.append(5, 3).by_step() == {5: 3}
    longest = Series.from_bytes(series.append(10 + HISTORY_STEPS, 4).to_bytes())
    assert len(longest.values()) == HISTORY_STEPS
    assert longest.by_step() == {13: 2, 10 + HISTORY_STEPS: 4}


def test_a_worker_that_hangs_or_dies_is_replaced():
    with closing(Worker()) as worker:
        worker.refresh([0.5], None, False)
        freeze(worker.pid)
        worker.deadline_seconds = 0.05
        with pytest.raises(ForecastFailed, match="no answer"):
            worker.refresh([0.5], None, False)
        worker.deadline_seconds = 60
        assert worker.refresh([0.25], None, False).latest_share == 0.25
        os.kill(worker.pid, signal.SIGKILL)
        os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOWAIT)
        assert worker.refresh([0.75], None, False).latest_share == 0.75


def test_a_broker_starts_without_numpy_and_its_worker_ends_with_it(sqlite_template, tmp_path):
    program = f"""
import os, shutil, sys
from memtrade_broker import server
from memtrade_broker.forecast.worker import Worker
database = shutil.copy({sqlite_template!r}, {str(tmp_path)!r})
def on_ready(url):
    worker = Worker()
    worker.refresh([0.5], None, False)
    print(sorted({{"numpy", "statsmodels", "boto3"}} & set(sys.modules)), flush=True)
    os.kill(os.getpid(), 9)
server.serve(server.BrokerSettings(database=database, listen="127.0.0.1:0"), on_ready)
"""
    # The worker shares the broker's stderr, so this returns only once both have gone.
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=120)
    assert (done.returncode, done.stdout) == (-signal.SIGKILL, b"[]\n")
