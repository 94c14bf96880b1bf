"""`/metrics`, and the alert rules that read it."""

import re
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families
from sqlalchemy import insert, update

from broker.tests.world import PRICE_NANOUSD, wish
from memtrade_broker.metrics import ledger_check, market
from memtrade_broker.tables import AccountRow, EntryRow

ROOT = Path(__file__).parents[2]
METRICS_TOKEN = "m" * 32

on_sqlite = pytest.mark.parametrize("backend", ["sqlite"])


def get(world, token):
    return world.http.get("/metrics", headers={"Authorization": f"Bearer {token}".strip()})


def scrape(world):
    """Each sample under its short name, followed by its labels' values in order of their names."""
    families = text_string_to_metric_families(get(world, world.operator.token).text)
    return {
        " ".join([name.removeprefix("memtrade_broker_"), *map(labels.get, sorted(labels))]): value
        for family in families
        for name, labels, value, *_ in family.samples
    }


def test_it_shows_the_market_and_finds_money_from_nowhere(world):
    world.machine(4)
    world.machine(8, observing=True)
    consumer = world.consumer()
    consumer.release_lease(world.lease(consumer, 1).id)
    world.lease(consumer, 3)
    consumer.create_lease(wish(2, queue_seconds=500))
    world.jump(30)
    expected = {
        "producers active default": 1,
        "producers observing default": 1,
        "producers lost default": 0,
        "slabs lendable default": 4,
        "slabs leased default": 3,
        "slabs free default": 1,
        "leases active": 1,
        "leases pending": 1,
        "queued_leases": 1,
        "queue_wait_seconds": 30,
        "price_usd_per_gib_hour default": PRICE_NANOUSD / 1e9,
        "spot_usd_per_gib_hour default": 4 * PRICE_NANOUSD / 1e9,
        "spot_age_seconds default": 30,
        "spot_failing default": 0,
        "upkeep_lag_seconds": 30,
        "ledger_sum_usd": 0,
        "ledger_drift_usd": 0,
        "database_up": 1,
    }
    found = scrape(world)
    assert {name: found[name] for name in expected} == expected

    def tamper(nanousd):
        with world.market.transaction() as tx:
            entry = {"transfer_id": "t", "kind": "deposit", "book": "outside", "created_us": 0}
            tx.session.execute(insert(EntryRow).values(**entry, amount_nanousd=nanousd))
            more = AccountRow.balance_nanousd + 2 * nanousd
            theirs = AccountRow.name == "consumer"
            tx.session.execute(update(AccountRow).where(theirs).values(balance_nanousd=more))
        found = scrape(world)
        return found["ledger_sum_usd"], found["ledger_drift_usd"]

    assert tamper(1) == (1e-9, 2e-9)
    assert tamper(-1) == (0, 0)


@on_sqlite
def test_a_long_ledger_is_checked_over_several_scrapes_with_no_false_alarm(world, monkeypatch):
    monkeypatch.setattr(ledger_check, "BATCH_ENTRIES", 1)
    monkeypatch.setattr(ledger_check, "BUDGET_SECONDS", -1)
    world.consumer()
    first, second = scrape(world), scrape(world)
    assert (first["ledger_unchecked_entries"], "ledger_sum_usd" in first) == (1, False)
    assert (second["ledger_unchecked_entries"], second["ledger_sum_usd"]) == (0, 0)


@on_sqlite
def test_labels_are_bounded_and_long_polls_are_not_timed(world, monkeypatch):
    monkeypatch.setattr(market, "MAX_ZONES", 1)
    machine, *_ = [world.machine(1, zone=zone) for zone in "aabc"]
    version = machine.client.assignments(machine.id).version
    before = scrape(world)
    machine.client.assignments(machine.id, after_version=version, wait_seconds=0.01)
    machine.send([])
    world.call(machine.client, "GET", "/producers/prod_none")
    world.call(machine.client, "PURGE", "/whatever")
    after = scrape(world)
    counted = {
        name.replace("request_duration_seconds_count", "timed")
        for name, value in after.items()
        if value == before.get(name, 0) + 1 and re.match(r"requests_total|\w+_count ", name)
    }
    assert {name for name in counted if "/metrics" not in name} == {
        "requests_total GET /v1/producers/{producer_id}/grants 200",
        "requests_total POST /v1/producers/{producer_id}/heartbeat 200",
        "requests_total GET /v1/producers/{producer_id} 404",
        "requests_total other unrouted 404",
        "timed POST /v1/producers/{producer_id}/heartbeat",
        "timed GET /v1/producers/{producer_id}",
        "timed other unrouted",
    }
    active = {name: value for name, value in after.items() if name.startswith("producers active")}
    assert active == {"producers active a": 2, "producers active (other)": 2}


@on_sqlite
def test_it_takes_a_token_that_is_good_for_nothing_else_and_outlasts_the_database(open_world):
    world = open_world(metrics_token=METRICS_TOKEN)
    tokens = ["", "m" * 31, world.tenant("consumer").token, METRICS_TOKEN]
    assert [get(world, token).status_code for token in tokens] == [401, 401, 403, 200]
    assert world.call(world.connect(METRICS_TOKEN), "GET", "/price").status_code == 401
    with world.market.database.begin(writes=True) as connection:
        connection.exec_driver_sql("DROP TABLE zones")
    assert "memtrade_broker_database_up 0.0" in get(world, METRICS_TOKEN).text


@on_sqlite
def test_the_alert_rules_and_the_manual_name_the_metrics_that_exist(world):
    served = {
        re.sub("_(bucket|count|sum)$", "", name.split()[0])
        for name in (world.machine(1) and scrape(world))
        if not re.match(r"process_|\w+_created\b", name)
    }
    served.add("certificate_expiry_timestamp_seconds")  # Only with HTTPS; see test_https.py.

    def named_in(path):
        names = re.findall(r"memtrade_broker_(\w+)", (ROOT / path).read_text())
        return {name.removesuffix("_bucket") for name in names}

    assert set() < named_in("infra/alerts.yml") <= served
    assert named_in("docs/monitoring.md") == served
