"""Finds the few producers worth scoring, so that placement does not slow as the market grows."""

import functools
import statistics
from typing import Any

from sqlalchemy import Executable, Select, and_, bindparam, select, union

from memtrade_broker.leases.grants import avoided_producers
from memtrade_broker.leases.placement import Demand, Offer, Placement, place
from memtrade_broker.market import Transaction
from memtrade_broker.producers import offers
from memtrade_broker.tables import LatencyRow, LeaseRow, ProducerRow
from memtrade_protocol.models import Weights

FIRST_WIDTH = 24
WIDENING = 8
MEDIAN_SAMPLES = 101

_QUALITIES = {
    "free_slabs": ProducerRow.free_slabs,
    "availability": ProducerRow.availability,
    "bandwidth": ProducerRow.spare_bandwidth,
    "cpu": ProducerRow.cpu_idle,
    "reputation": ProducerRow.reputation,
}


def search(tx: Transaction, lease: LeaseRow, demand: Demand, width: int = FIRST_WIDTH) -> Placement:
    """Place among the best `width` of each ranking, and widen that until the demand is met."""
    tx.session.flush()
    avoided = avoided_producers(lease, tx.now_us)
    latency_by_zone = {zone: _median_ms(tx, zone) for zone in offers.zones_of(tx, lease.zone)}
    while True:
        by_zone = [
            _offers(tx, lease, demand.weights, zone, median_ms, width)
            for zone, median_ms in latency_by_zone.items()
        ]
        found = place(demand, (o for zone in by_zone for o in zone if o.producer_id not in avoided))
        if found.slabs == demand.slabs or all(len(zone) < width for zone in by_zone):
            return found
        width *= WIDENING


def _offers(
    tx: Transaction,
    lease: LeaseRow,
    weights: Weights,
    zone: str,
    median_ms: float | None,
    width: int,
) -> list[Offer]:
    query = _query(tuple(name for name in _QUALITIES if getattr(weights, name)))
    values = {"zone": zone, "account_id": lease.account_id, "width": width}
    found = []
    for row in tx.session.connection().execute(query, values):
        sellable_slabs = tx.market.forecaster.sellable_slabs(
            row.history, tx.now_us, lease.term_us, lease.risk
        )
        found.append(
            Offer(
                row.id,
                free_slabs=min(row.free_slabs, sellable_slabs - row.leased_slabs),
                availability=row.availability,
                spare_bandwidth_bytes_per_second=row.spare_bandwidth,
                cpu_idle=row.cpu_idle,
                reputation=row.reputation,
                latency_ms=row.round_trip_ms or median_ms,
            )
        )
    return found


@functools.cache
def _query(qualities: tuple[str, ...]) -> Executable:
    """The best overall, the best in each quality that counts, and the nearest to this consumer."""
    selling = select(ProducerRow.id).where(ProducerRow.selling_zone == bindparam("zone"))
    measured = LatencyRow.account_id == bindparam("account_id")
    rankings: list[Select[Any]] = [
        selling.order_by(ProducerRow.cost),
        *(selling.order_by(_QUALITIES[name].desc()) for name in qualities),
        select(LatencyRow.producer_id)
        .where(measured, LatencyRow.zone == bindparam("zone"))
        .order_by(LatencyRow.round_trip_ms),
    ]
    tops = (select(ranking.limit(bindparam("width")).subquery()) for ranking in rankings)
    best = union(*tops).subquery()
    return (
        select(
            ProducerRow.id,
            ProducerRow.history,
            ProducerRow.leased_slabs,
            *_QUALITIES.values(),
            LatencyRow.round_trip_ms,
        )
        .select_from(best)
        .join(ProducerRow, ProducerRow.id == best.c[0])
        .outerjoin(LatencyRow, and_(measured, LatencyRow.producer_id == ProducerRow.id))
    )


def _median_ms(tx: Transaction, zone: str) -> float | None:
    latest = select(LatencyRow.round_trip_ms).where(LatencyRow.zone == zone)
    latest = latest.order_by(LatencyRow.measured_us.desc()).limit(MEDIAN_SAMPLES)
    samples_ms = tx.session.scalars(latest).all()
    return statistics.median(samples_ms) if samples_ms else None
