"""Finds the few producers worth scoring, so that placement does not slow as the market grows."""

import functools
import statistics
from collections import defaultdict
from typing import Any, NamedTuple

from sqlalchemy import Executable, Select, and_, bindparam, select, union

from memtrade_broker.clock import to_us
from memtrade_broker.leases.grants import avoided_producers
from memtrade_broker.leases.placement import Demand, Offer, Placement, place
from memtrade_broker.market import Transaction
from memtrade_broker.producers import offers
from memtrade_broker.tables import GrantRow, LatencyRow, LeaseRow, ProducerRow

FIRST_WIDTH = 24
WIDENING = 8
MEDIAN_SAMPLES = 101
# The fewest for which no one account decides the median.
MEDIAN_ACCOUNTS = 3

_QUALITIES = {
    "free_slabs": ProducerRow.free_slabs,
    "availability": ProducerRow.availability,
    "bandwidth": ProducerRow.spare_bandwidth,
    "cpu": ProducerRow.cpu_idle,
    "reputation": ProducerRow.reputation,
}


class ZoneLatency(NamedTuple):
    median_ms: float | None
    accounts: int


def search(tx: Transaction, lease: LeaseRow, demand: Demand, width: int = FIRST_WIDTH) -> Placement:
    """Place among the best `width` of each ranking, and widen that until the demand is met."""
    tx.session.flush()
    avoided = avoided_producers(lease, tx.now_us)
    latency_by_zone = {zone: _zone_latency(tx, zone) for zone in offers.zones_of(tx, lease.zone)}
    while True:
        by_zone = [
            _offers(tx, lease, demand, zone, latency, width)
            for zone, latency in latency_by_zone.items()
        ]
        found = place(demand, (o for zone in by_zone for o in zone if o.producer_id not in avoided))
        if found.slabs == demand.slabs or all(len(zone) < width for zone in by_zone):
            return found
        width *= WIDENING


def _offers(
    tx: Transaction,
    lease: LeaseRow,
    demand: Demand,
    zone: str,
    latency: ZoneLatency,
    width: int,
) -> list[Offer]:
    qualities = tuple(
        name
        for name in _QUALITIES
        if getattr(demand.weights, name) or (demand.is_compact and name == "free_slabs")
    )
    query = _query(qualities, lease.kind, demand.is_compact)
    values = {
        "zone": zone,
        "account_id": lease.account_id,
        "lease_id": lease.id,
        "width": width,
        "measured_from_us": measured_from_us(tx),
    }
    found = []
    for row in tx.session.connection().execute(query, values):
        sellable_slabs = tx.market.sales_rule.sellable_slabs(
            row.history, row.forecast, tx.now_us, lease.term_us, lease.risk
        )
        found.append(
            Offer(
                row.id,
                free_slabs=min(row.free_slabs, sellable_slabs - row.leased_slabs),
                availability=sellable_slabs / max(row.lendable_slabs, 1),
                spare_bandwidth_bytes_per_second=row.spare_bandwidth,
                cpu_idle=row.cpu_idle,
                reputation=row.reputation,
                latency_ms=row.round_trip_ms or latency.median_ms,
                latency_is_guess=not row.round_trip_ms and latency.accounts < MEDIAN_ACCOUNTS,
                floor_nanousd_per_gib_hour=row.floor_nanousd_per_gib_hour,
            )
        )
    return found


@functools.cache
def _query(qualities: tuple[str, ...], kind: str, with_own: bool) -> Executable:
    """The best overall, the best in each quality that counts, and the nearest to this consumer.

    `with_own` adds those that the lease is on already.
    """
    serving = offers.serves(kind)
    selling = select(ProducerRow.id).where(ProducerRow.selling_zone == bindparam("zone"), serving)
    measured = and_(
        LatencyRow.account_id == bindparam("account_id"),
        LatencyRow.measured_us >= bindparam("measured_from_us"),
    )
    rankings: list[Select[Any]] = [
        selling.order_by(ProducerRow.cost),
        *(selling.order_by(_QUALITIES[name].desc()) for name in qualities),
        select(LatencyRow.producer_id)
        .where(measured, LatencyRow.zone == bindparam("zone"))
        .order_by(LatencyRow.round_trip_ms),
    ]
    if with_own:
        rankings.append(selling.join(GrantRow).where(GrantRow.lease_id == bindparam("lease_id")))
    tops = (select(ranking.limit(bindparam("width")).subquery()) for ranking in rankings)
    best = union(*tops).subquery()
    return (
        select(
            ProducerRow.id,
            ProducerRow.history,
            ProducerRow.forecast,
            ProducerRow.floor_nanousd_per_gib_hour,
            ProducerRow.lendable_slabs,
            ProducerRow.leased_slabs,
            *_QUALITIES.values(),
            LatencyRow.round_trip_ms,
        )
        .select_from(best)
        .join(ProducerRow, ProducerRow.id == best.c[0])
        .outerjoin(LatencyRow, and_(measured, LatencyRow.producer_id == ProducerRow.id))
        .where(serving)
    )


def measured_from_us(tx: Transaction) -> int:
    """Older measurements are forgotten: an excluded producer is never measured again."""
    return tx.now_us - to_us(tx.settings.latency_retention)


def _zone_latency(tx: Transaction, zone: str) -> ZoneLatency:
    """Each account has one voice, however many producers it has measured."""
    latest = select(LatencyRow.account_id, LatencyRow.round_trip_ms).where(
        LatencyRow.zone == zone, LatencyRow.measured_us >= measured_from_us(tx)
    )
    latest = latest.order_by(LatencyRow.measured_us.desc()).limit(MEDIAN_SAMPLES)
    samples_ms: defaultdict[str, list[float]] = defaultdict(list)
    for account_id, round_trip_ms in tx.session.execute(latest):
        samples_ms[account_id].append(round_trip_ms)
    medians_ms = [statistics.median(samples) for samples in samples_ms.values()]
    return ZoneLatency(statistics.median(medians_ms) if medians_ms else None, len(medians_ms))
