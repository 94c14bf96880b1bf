"""Adds a release's database to the samples: `python -m tests.compatibility.make_database`.

It runs a local market, trades in it, and stops the broker while leases are live. That market is
then deleted, so the tokens and grant secrets in the files open nothing but these files.
"""

import json
import sqlite3
import sys
import tempfile
import time
from contextlib import closing
from importlib.metadata import version

import httpx

from memtrade_broker.backup.service import back_up
from memtrade_cli.local_market import LocalMarket
from memtrade_protocol import models
from memtrade_protocol.client import BrokerClient
from memtrade_protocol.units import MIB, NANOUSD_PER_USD
from tests.compatibility.releases import SAMPLES
from tests.support.consumer import PATIENT, connect, wait_until

# The fields that change with the clock or with each heartbeat are left out.
STEADY_FIELDS = {
    "/v1/accounts": None,
    "/v1/ledger": None,
    "/v1/audit": None,
    "/v1/events": None,
    "/v1/producers": ["id", "account_id", "name", "zone", "address", "state", "leased_slabs"],
    "/v1/leases": [
        *("id", "account_id", "name", "kind", "state", "end_reason", "slabs", "granted_slabs"),
        *("durability", "shared", "price_nanousd_per_gib_hour", "created_at"),
    ],
}


def trade(market, client, operator):
    with client.cache("128MiB", name="released") as cache:
        cache.set("key", b"value")
        time.sleep(2)  # Long enough to be billed.
    with BrokerClient(market.url, market.consumer_token) as consumer:
        for name, options in {
            "expired": {"slabs": 1, "duration_seconds": 2},
            "live": {"slabs": 2, "spread": 2},
            "durable": {"slabs": 3, "durability": "ec:2+1"},
            "queued": {"slabs": 500, "queue_seconds": 3600},
        }.items():
            lease = {"name": name, "duration_seconds": 3600} | options
            consumer.create_lease(models.LeaseCreate(**lease))
        wait_until(lambda: len(list(consumer.leases("ended"))) == 2)
    shared = client.shared_cache(
        "shared", "64MiB", "1h", secret="only for this sample", timeout=PATIENT
    )
    assert shared.set("key", b"value")

    team = operator.create_account(models.AccountCreate(name="Équipe données"))
    operator.deposit(team.id, models.TransferCreate(amount_nanousd=5 * NANOUSD_PER_USD, memo="Q1"))
    operator.pay_out(team.id, models.TransferCreate(amount_nanousd=NANOUSD_PER_USD))
    operator.set_budget(team.id, models.BudgetUpdate(low_balance_nanousd=NANOUSD_PER_USD))
    operator.revoke_token(operator.create_token(team.id, models.TokenCreate(role="consumer")).id)
    time.sleep(6)  # Heartbeats and reports catch up.
    return shared


def replies(market):
    found = {}
    headers = {"Authorization": f"Bearer {market.operator_token}"}
    with httpx.Client(base_url=market.url, headers=headers, trust_env=False) as http:
        for path, fields in STEADY_FIELDS.items():
            page = http.get(path, params={"limit": 1000}).raise_for_status().json()
            assert not page["has_more"]
            found[path] = [{name: it[name] for name in fields or it} for it in page["data"]]
    return found


def main():
    target = SAMPLES / version("memtrade")
    if (target / "broker.db").exists():
        sys.exit(f"{target} has a database already, and a release's samples never change")
    target.mkdir(exist_ok=True)
    with (
        tempfile.TemporaryDirectory() as directory,
        LocalMarket(directory, producers=3, lend_bytes=512 * MIB) as market,
        BrokerClient(market.url, market.operator_token) as operator,
        connect(market) as client,
    ):
        _attached = trade(market, client, operator)
        contents = {"operator_token": market.operator_token, "replies": replies(market)}
        market.stop_broker()
        contents["stopped_us"] = back_up(f"{directory}/broker.db", target / "backup.db").taken_us
        with closing(sqlite3.connect(f"{directory}/broker.db")) as database:
            database.execute("VACUUM INTO ?", [str(target / "broker.db")])
            query = (
                "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE 'sqlite%'"
            )
            contents["rows"] = {
                name: database.execute(f"SELECT count(*) FROM {name}").fetchone()[0]
                for (name,) in database.execute(query).fetchall()
            }
        market.start_broker()
    (target / "database.json").write_text(json.dumps(contents, indent=1) + "\n")


if __name__ == "__main__":
    main()
