"""What lets brokers share a database and carry a large fleet."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from unittest.mock import Mock

import pytest
from sqlalchemy import exc, select, text

from broker.tests.world import HEARTBEAT_SECONDS, TIMEOUT_SECONDS
from memtrade_broker import changes
from memtrade_broker import market as markets
from memtrade_broker.accounts.service import Caller
from memtrade_broker.api.runner import Runner
from memtrade_broker.errors import NotFound, Unavailable
from memtrade_broker.market import Market
from memtrade_broker.producers import heartbeats
from memtrade_broker.tables import HistoryRow, ProducerRow
from memtrade_broker.upkeep import Upkeep
from memtrade_protocol.models import Heartbeat
from tests.support.consumer import wait_until

on_postgres = pytest.mark.parametrize("backend", ["postgresql"])
on_sqlite = pytest.mark.parametrize("backend", ["sqlite"])


def beat_of(machine, sender=None, **report):
    caller = Caller("token", (sender or machine).show().account_id, "producer", "")
    report = machine.load | {"lendable_slabs": machine.slabs} | report
    return heartbeats.Beat(caller, machine.id, Heartbeat(**report))


def take(world, beats):
    with world.market.transaction("rows") as tx:
        return heartbeats.take_many(tx, beats)


@on_postgres
def test_a_long_poll_hears_of_another_broker_by_notification_or_without(world, monkeypatch):
    machine = world.machine(1)

    def check_woken(before_the_change=lambda: None):
        version = machine.client.assignments(machine.id).version
        wait = {"after_version": version, "wait_seconds": 60}
        poll = threads.submit(machine.client.assignments, machine.id, **wait)
        wait_until(lambda: world.market.watchers.count and listeners())
        before_the_change()
        with other.transaction() as tx:
            tx.touch(tx.producer(machine.id))
        assert poll.result(30).version == version + 1

    def listeners(column="pid"):
        with other.transaction("read") as tx:
            ours = "datname = current_database() AND application_name = 'memtrade listener'"
            return tx.session.execute(
                text(f"SELECT {column} FROM pg_stat_activity WHERE {ours}")
            ).all()

    monkeypatch.setattr(changes, "UNPROMPTED_SECONDS", 3600)
    with closing(Market(world.market.settings)) as other, ThreadPoolExecutor(1) as threads:
        with changes.ChangeFeed(world.market).running():
            check_woken()
            check_woken(lambda: listeners("pg_terminate_backend(pid, 10000)"))
            check_woken()  # It listens again.
        monkeypatch.setattr(changes, "UNPROMPTED_SECONDS", 0.1)
        monkeypatch.setattr(markets, "CHANNEL", "unheard")
        with changes.ChangeFeed(world.market).running():
            check_woken()


@on_sqlite
def test_a_broker_that_starts_gives_producers_more_time_only_after_an_outage(world):
    machine = world.machine(1)
    machine.silent = True
    world.run(TIMEOUT_SECONDS)
    world.jump(10)
    Upkeep(world.market).tick()
    assert machine.show().state == "active"

    for _ in range(TIMEOUT_SECONDS // HEARTBEAT_SECONDS):
        world.run(HEARTBEAT_SECONDS)
        Upkeep(world.market).round()
    world.run(1)
    assert machine.show().state == "lost"


@on_sqlite
@pytest.mark.parametrize("error", [Unavailable("busy", "busy"), exc.TimeoutError()])
def test_a_producer_that_a_busy_broker_turns_away_is_not_lost(world, monkeypatch, error):
    machine = world.machine(1)
    machine.silent = True
    world.run(TIMEOUT_SECONDS)
    with monkeypatch.context() as overloaded:
        overloaded.setattr(Runner, "run_with_others", Mock(side_effect=error))
        beat = machine.load | {"lendable_slabs": 1}
        reply = world.call(machine.client, "POST", f"/producers/{machine.id}/heartbeat", json=beat)
    assert reply.status_code == 503
    world.run(TIMEOUT_SECONDS)
    assert machine.show().state == "active"
    world.run(2 * HEARTBEAT_SECONDS)
    assert machine.show().state == "lost"


@on_sqlite
def test_a_crowd_is_asked_to_beat_less_often_but_twice_within_the_timeout(open_world):
    world = open_world(heartbeat_rate=2)
    machine = world.machine(1)
    for open_polls, seconds in [(200, HEARTBEAT_SECONDS), (300, 150), (900, TIMEOUT_SECONDS / 2)]:
        world.market.watchers.count = open_polls
        assert machine.send([]).heartbeat_seconds == seconds


@on_sqlite
def test_a_round_that_one_broker_has_done_is_not_done_by_the_next(world, monkeypatch):
    other = Upkeep(world.market)
    monkeypatch.setattr(other, "round", lambda: "a round")
    world.jump(1)
    assert other.tick() == "a round"
    world.upkeep.tick()
    assert other.tick() == 1


def test_each_heartbeat_of_a_batch_gets_its_own_outcome(world):
    lending, consumer = world.machine(4), world.consumer()
    world.lease(consumer, 1)
    idle, robbed = world.machine(8), world.machine(2)
    beats = [
        beat_of(idle, lendable_slabs=6),
        beat_of(robbed, sender=idle, lendable_slabs=0),
        beat_of(lending),  # It leaves its grant out.
        beat_of(robbed, floor_nanousd_per_gib_hour=7),
    ]
    shown = take(world, beats)
    assert shown == [idle.show(), "passed_over", "changes_grants", robbed.show()]
    assert [it.show().free_slabs for it in (idle, robbed, lending)] == [6, 2, 3]
    assert robbed.show().floor_nanousd_per_gib_hour == 7


@on_postgres
def test_a_batch_passes_over_a_locked_row_and_small_changes_rewrite_no_index(world):
    locked, free = world.machine(4), world.machine(100)
    noisy = {"cpu_idle": 0.95, "traffic_bytes_per_second": 10**6, "lendable_slabs": 102}
    beats = [beat_of(locked), beat_of(free, **noisy)]
    world.jump(5)
    with world.market.transaction() as holder, world.market.transaction("rows") as tx:
        holder.producer(locked.id)
        passed_over, shown = heartbeats.take_many(tx, beats)
        in_place = text("SELECT pg_stat_get_xact_tuples_hot_updated('producers'::regclass)")
        updated = text("SELECT pg_stat_get_xact_tuples_updated('producers'::regclass)")
        before = [tx.session.scalar(count) for count in (in_place, updated)]
        heartbeats.take_many(
            tx, [beat_of(free, **noisy | {"cpu_idle": 0.92, "lendable_slabs": 101})]
        )
        assert [tx.session.scalar(count) - 1 for count in (in_place, updated)] == before
    assert (passed_over, shown.lendable_slabs) == ("passed_over", 102)


@on_sqlite
def test_a_fleet_saves_its_ended_steps_a_few_at_a_time_and_loses_none(world):
    beats = [beat_of(world.machine(1)) for _ in range(3)]

    def saved_steps():
        with world.market.transaction("read") as tx:
            rows = tx.session.scalars(select(HistoryRow).join(ProducerRow).order_by(ProducerRow.id))
            return [len(row.free_mib.by_step()) for row in rows]

    for seconds, expected in ((300, [1]), (300, [2, 1, 1]), (5, [2, 2, 1]), (5, [2, 2, 2])):
        world.jump(seconds)
        take(world, beats)
        assert saved_steps() == expected


@on_sqlite
def test_overlapping_requests_share_a_transaction_and_a_bad_one_fails_alone(world):
    batches = []

    def invert(tx, numbers):
        batches.append(numbers)
        return [NotFound("number", "below zero") if it < 0 else 1 / it for it in numbers]

    async def ask(runner):
        asked = (runner.run_with_others("read", invert, number) for number in (1, 0, -1, 4))
        return await asyncio.gather(*asked, return_exceptions=True)

    with closing(Runner(world.market)) as runner:
        one, zero, negative, four = asyncio.run(ask(runner))
    assert (one, type(zero), type(negative), four) == (1, ZeroDivisionError, NotFound, 0.25)
    assert batches[0] == [1, 0, -1, 4]
