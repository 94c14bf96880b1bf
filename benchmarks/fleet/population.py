"""Writes a generated fleet straight to the database, as it would be after two weeks."""

import random
import secrets
import time
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np
from sqlalchemy import insert, literal, select, text, update

from benchmarks.fleet.agents import BANDWIDTH_BYTES_PER_SECOND, CAPACITY_BYTES, Identity
from memtrade_broker.accounts import service as accounts
from memtrade_broker.forecast import arima
from memtrade_broker.forecast.outlook import DAY_STEPS, HISTORY_STEPS
from memtrade_broker.forecast.series import Series
from memtrade_broker.forecast.supply import STEP_US, Forecast, SupplyHistory
from memtrade_broker.leases import lifecycle
from memtrade_broker.leases import service as leases
from memtrade_broker.ledger import service as ledger
from memtrade_broker.market import Market, Transaction
from memtrade_broker.migrations import migrate
from memtrade_broker.pricing import service as pricing
from memtrade_broker.producers import offers
from memtrade_broker.producers.reputation import TrackRecord
from memtrade_broker.tables import HistoryRow, ProducerRow, TokenRow, new_id
from memtrade_protocol.models import LeaseCreate, TransferCreate
from memtrade_protocol.units import MIB

ZONE = "default"
PRODUCERS_PER_STANDING_LEASE = 100
STANDING_LEASE = LeaseCreate(slabs=640, spread=10, duration_seconds=3600)
ROWS_AT_ONCE = 200


class Population(NamedTuple):
    identities: list[Identity]
    consumer_token: str
    refresh_cpu_seconds: float
    """Of one forecast, which each producer needs once a step."""


def populate(market: Market, count: int) -> Population:
    migrate(market.database)
    rng = random.Random(0)
    identities = [Identity(new_id("prod"), _secret(), rng.randint(128, 256)) for _ in range(count)]
    days = np.arange(HISTORY_STEPS) / DAY_STEPS
    noise = np.random.default_rng(0).normal(0, 0.003, HISTORY_STEPS)
    free_share = 0.3 + 0.03 * np.sin(2 * np.pi * days) + noise
    outlook = arima.refresh(free_share, None, tune=True)
    started = time.thread_time()
    arima.refresh(free_share, outlook, tune=False)
    refresh_cpu_seconds = time.thread_time() - started

    consumer_token = _secret()
    with market.transaction() as tx:
        market.database.lift_deadlines(tx.connection)
        seller, buyer = accounts.create(tx, "fleet"), accounts.create(tx, "consumer")
        buyer_id = buyer.id
        ledger.deposit(tx, buyer, TransferCreate(amount_nanousd=10**15))
        accounts.issue_token(tx, buyer.id, "consumer", None, consumer_token)
        pricing.open_zone(tx, ZONE)
        forecast = Forecast(outlook, tx.now_us // STEP_US - 2, CAPACITY_BYTES // MIB)
        for identity in identities:
            _add_machine(tx, seller.id, identity)
        tx.session.flush()
        tx.connection.execute(update(ProducerRow).values(forecast=forecast))
        free_mib = (free_share * forecast.capacity_mib).round().astype("<f4")
        _add_histories(tx, Series(forecast.step, free_mib.tobytes()))
        tx.connection.execute(text("ANALYZE"))  # A running server does this by itself.
    for _ in range(count // PRODUCERS_PER_STANDING_LEASE):
        with market.transaction() as tx:
            _add_standing_lease(tx, buyer_id)
    with market.database.connect() as connection:
        connection.execute(text("VACUUM ANALYZE producers, grants, leases"))
    return Population(identities, consumer_token, refresh_cpu_seconds)


def end_a_step(market: Market, identities: list[Identity]) -> None:
    """Do to every producer what the clock does once in five minutes."""
    left = {identity.producer_id for identity in identities}
    while left:
        rows = select(ProducerRow).where(ProducerRow.id.in_([*islice(left, ROWS_AT_ONCE)]))
        with market.transaction("rows") as tx:
            for row in tx.session.scalars(rows.with_for_update(key_share=True, skip_locked=True)):
                ended = tx.now_us // STEP_US - 1, row.history.step_free_mib
                row.history = replace(row.history, ended=ended)
                left.remove(row.id)


def _secret() -> str:
    return accounts.SECRET_PREFIX + secrets.token_hex(32)


def _add_machine(tx: Transaction, account_id: str, identity: Identity) -> None:
    slabs = identity.lendable_slabs
    common = {"account_id": account_id, "name": identity.producer_id, "created_us": tx.now_us}
    producer = ProducerRow(
        id=identity.producer_id,
        zone=ZONE,
        address="127.0.0.1:8471",
        state="active",
        heard_us=tx.now_us,
        last_heartbeat_us=tx.now_us,
        history=SupplyHistory(((tx.now_us, slabs),), unseen_free_mib=slabs * 64),
        lendable_slabs=slabs,
        sellable_slabs=slabs,
        leased_slabs=0,
        cpu_idle=0.5,
        bandwidth=BANDWIDTH_BYTES_PER_SECOND,
        traffic=0,
        reserved_bandwidth=0,
        track_record=TrackRecord(),
        **common,
    )
    offers.refresh(producer)
    token = TokenRow(id=new_id("tok"), role="machine", producer_id=producer.id, **common)
    token.secret_hash = accounts.hash_secret(identity.token)
    tx.session.add_all([producer, token])


def _add_histories(tx: Transaction, series: Series) -> None:
    stored = literal(series, HistoryRow.free_mib.type)
    now_us = literal(tx.now_us, HistoryRow.extended_us.type)
    names = ["producer_id", "free_mib", "forecast_mib", "extended_us", "tuned_us"]
    rows = select(ProducerRow.id, stored, stored, now_us, now_us)
    tx.connection.execute(insert(HistoryRow).from_select(names, rows))


def _add_standing_lease(tx: Transaction, account_id: str) -> None:
    lease = leases.create(tx, account_id, STANDING_LEASE)
    for grant in lease.grants:
        served = {slab.id for slab in grant.meter.slabs}
        grant.meter = grant.meter.observe(served, {}, tx.now_us, tx.now_us)
    lifecycle.schedule(tx, lease)
