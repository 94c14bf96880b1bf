"""The state of the whole market, from a few aggregate queries. Every replica reports the same."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import get_args

from prometheus_client.core import GaugeMetricFamily
from sqlalchemy import func, select

from memtrade_broker import tiers
from memtrade_broker.clock import SECOND_US
from memtrade_broker.market import Transaction
from memtrade_broker.metrics.ledger_check import LedgerCheck
from memtrade_broker.pricing.service import price_of
from memtrade_broker.tables import (
    FabricMemberRow,
    GrantRow,
    LeaseRow,
    MarketRow,
    ProducerRow,
    ZoneRow,
)
from memtrade_protocol.models import ProducerState
from memtrade_protocol.units import NANOUSD_PER_USD

# Producers can make up zones, unless the operator lists them.
MAX_ZONES = 100
OTHER_ZONES = "(other)"
UNREPORTED = "unreported"

Gauges = Iterator[GaugeMetricFamily]


def gauge(name: str, meaning: str, value: float) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"memtrade_broker_{name}", meaning, value)


def _gauges(
    name: str, meaning: str, labels: list[str], values: Mapping[tuple[str, ...], float]
) -> GaugeMetricFamily:
    family = GaugeMetricFamily(f"memtrade_broker_{name}", meaning, labels=labels)
    for key, value in sorted(values.items()):
        family.add_metric(key, value)
    return family


def read(tx: Transaction, ledger: LedgerCheck) -> list[GaugeMetricFamily]:
    zones, supply = _supply(tx)
    return [
        *supply,
        *_prices(tx, zones),
        *_leases(tx),
        *_tiers(tx),
        *_upkeep(tx),
        *_ledger(tx, ledger),
    ]


def _supply(tx: Transaction) -> tuple[set[str], list[GaugeMetricFamily]]:
    """Also picks the zones to name: those with the most active producers."""
    groups = (ProducerRow.zone, ProducerRow.state, ProducerRow.is_paused, ProducerRow.is_observing)
    totals = select(
        *groups,
        func.count().label("producers"),
        func.sum(ProducerRow.lendable_slabs).label("lendable"),
        func.sum(ProducerRow.leased_slabs).label("leased"),
        func.sum(ProducerRow.free_slabs).label("free"),
    )
    rows = tx.session.execute(totals.group_by(*groups)).all()
    sizes = Counter(dict.fromkeys(tx.session.scalars(select(ZoneRow.zone).order_by("zone")), 0))
    for row in rows:
        sizes[row.zone] += row.producers * (row.state == "active")
    zones = {zone for zone, _ in sizes.most_common(MAX_ZONES)}

    labels = {*zones, OTHER_ZONES} if len(sizes) > MAX_ZONES else zones
    states = (*get_args(ProducerState), "paused", "observing")
    uses = ("lendable", "leased", "free")
    producers: dict[tuple[str, ...], int] = {(zone, it): 0 for zone in labels for it in states}
    slabs: dict[tuple[str, ...], int] = {(zone, it): 0 for zone in labels for it in uses}
    for row in rows:
        zone, state = row.zone if row.zone in zones else OTHER_ZONES, row.state
        if state == "active" and (row.is_paused or row.is_observing):
            state = "paused" if row.is_paused else "observing"
        producers[zone, state] += row.producers
        slabs[zone, "leased"] += int(row.leased)
        if state == "active":
            slabs[zone, "lendable"] += int(row.lendable)
            slabs[zone, "free"] += int(row.free)
    return zones, [
        _gauges("producers", "Producers by state.", ["zone", "state"], producers),
        _gauges("slabs", "Slabs of 64 MiB: lendable, leased and free.", ["zone", "use"], slabs),
    ]


def _prices(tx: Transaction, zones: set[str]) -> Gauges:
    rows = tx.session.scalars(select(ZoneRow).where(ZoneRow.zone.in_(zones))).all()
    prices = {row.zone: row.price_nanousd_per_gib_hour / NANOUSD_PER_USD for row in rows}
    spots = {row.zone: row.spot_nanousd_per_gib_hour / NANOUSD_PER_USD for row in rows}
    ages = {row.zone: _seconds_since(tx, row.spot_us) for row in rows if row.spot_us}
    failures = {row.zone: float(row.spot_error is not None) for row in rows}
    for name, meaning, values in (
        ("price_usd_per_gib_hour", "The zone's price, before a tier's factor.", prices),
        ("spot_usd_per_gib_hour", "The last good spot price.", spots),
        ("spot_age_seconds", "Since the spot feed last gave a price.", ages),
        ("spot_failing", "1 if the spot feed's last answer was an error.", failures),
    ):
        yield _gauges(name, meaning, ["zone"], {(zone,): it for zone, it in values.items()})
    by_tier: dict[tuple[str, ...], float] = {
        (row.zone, tier): price_of(tx, row, tier) / NANOUSD_PER_USD
        for row in rows
        for tier in tiers.SPEEDS
    }
    meaning = "The price for a lease that names the tier."
    yield _gauges("tier_price_usd_per_gib_hour", meaning, ["zone", "tier"], by_tier)


def _leases(tx: Transaction) -> Gauges:
    # An ended lease is never due, so the index passes over all of history.
    live = select(LeaseRow.state, func.count()).where(LeaseRow.due_us >= 0).group_by(LeaseRow.state)
    counts = {row[0]: row[1] for row in tx.session.execute(live)}
    by_state: dict[tuple[str, ...], float] = {
        (state,): counts.get(state, 0) for state in ("pending", "active")
    }
    yield _gauges("leases", "Leases that have not ended.", ["state"], by_state)
    since_us = LeaseRow.waiting_since_us
    queue = select(func.count(), func.min(since_us)).where(since_us >= 0)
    waiting, oldest_us = tx.session.execute(queue).one()
    yield gauge("queued_leases", "Leases that are pending or short of slabs.", waiting)
    yield gauge("queue_wait_seconds", "The longest present wait.", _seconds_since(tx, oldest_us))


def _tiers(tx: Transaction) -> Gauges:
    """By kind of fabric and not by id: producers make those up, and they are private."""
    members = select(FabricMemberRow.fabric, func.count()).join(ProducerRow)
    members = members.where(ProducerRow.state == "active").group_by(FabricMemberRow.fabric)
    offers: dict[tuple[str, ...], int] = {(tiers.tier_of(f"{it}:"), it): 0 for it in tiers.KINDS}
    for fabric, count in tx.session.execute(members):
        offers[tiers.tier_of(fabric), fabric.partition(":")[0]] += count
    meaning = "Fabrics that active producers offer, once for each producer."
    yield _gauges("fabric_offers", meaning, ["tier", "kind"], offers)

    grants: dict[tuple[str, ...], int] = {
        (tier, in_use): 0 for tier in tiers.SPEEDS for in_use in (tier, "tcp", UNREPORTED)
    }
    groups = (GrantRow.fabric, GrantRow.tier_in_use)
    for sold, in_use, count in tx.session.execute(select(*groups, func.count()).group_by(*groups)):
        grants[tiers.tier_of(sold), in_use or UNREPORTED] += count
    meaning = "Live grants, by the tier sold and the one that the consumer last reported."
    yield _gauges("grants", meaning, ["tier", "in_use"], grants)


def _upkeep(tx: Transaction) -> Gauges:
    due_us = tx.session.scalar(select(func.min(LeaseRow.due_us)))
    round_us = tx.session.scalar(select(MarketRow.up_until_us))
    lag_seconds = max(_seconds_since(tx, due_us), _seconds_since(tx, round_us))
    meaning = "Since the last round of upkeep, or since the most overdue lease fell due."
    yield gauge("upkeep_lag_seconds", meaning, lag_seconds)


def _ledger(tx: Transaction, ledger: LedgerCheck) -> Gauges:
    unchecked, total, drift = ledger.advance(tx)
    yield gauge("ledger_unchecked_entries", "Not yet added up by this replica.", unchecked)
    if not unchecked:
        meaning = "The sum of all entries, which must be zero."
        yield gauge("ledger_sum_usd", meaning, total / NANOUSD_PER_USD)
        meaning = "What the accounts hold beyond their entries, which must be zero."
        yield gauge("ledger_drift_usd", meaning, drift / NANOUSD_PER_USD)


def _seconds_since(tx: Transaction, time_us: int | None) -> float:
    return max(tx.now_us - time_us, 0) / SECOND_US if time_us else 0
