"""Fills leases from the supply, and serves those that wait in order of arrival."""

from dataclasses import dataclass

from sqlalchemy import func, select

from memtrade_broker.errors import Conflict, Refusal
from memtrade_broker.events import service as events
from memtrade_broker.leases import candidates, grants, lifecycle
from memtrade_broker.leases.placement import Constraint, Demand, Placement
from memtrade_broker.ledger import service as ledger
from memtrade_broker.ledger.meter import UNITS_PER_NANOUSD, cost_nanousd
from memtrade_broker.market import Transaction
from memtrade_broker.pricing import service as pricing
from memtrade_broker.producers import offers
from memtrade_broker.tables import LeaseRow, ProducerRow
from memtrade_protocol.models import ANY_ZONE, Weights

_ADVICE: dict[Constraint, str] = {
    "capacity": "not enough memory is free; ask for less, or wait with queue_seconds",
    "zone": "that zone has no producers; choose another, or zone 'any'",
    "latency": "too few producers are near enough; raise max_latency_ms",
    "bandwidth": "too few producers have the bandwidth; lower bandwidth_bytes_per_second",
    "spread": "too few distinct machines have memory free; lower spread",
}


@dataclass(frozen=True)
class Plan:
    price_nanousd_per_gib_hour: int
    placement: Placement
    refusal: Refusal | None


def demand_of(lease: LeaseRow, slabs: int, min_slabs: int) -> Demand:
    return Demand(
        slabs,
        min_slabs,
        spread=lease.spread,
        weights=Weights(**lease.weights),
        max_latency_ms=lease.max_latency_ms,
        slab_bandwidth_bytes_per_second=-(-(lease.bandwidth or 0) // lease.slabs),
        held_slabs=lifecycle.held_slabs(lease),
    )


def fewest_slabs(lease: LeaseRow) -> int:
    """The smallest placement that is of use to a lease."""
    return max(lease.min_slabs, lease.spread) if lease.state == "pending" else 1


def plan(tx: Transaction, lease: LeaseRow, min_slabs: int) -> Plan:
    """Work out how to fill a lease as far as supply and funds go. Changes nothing."""
    if lease.state == "pending":
        price, term_us = pricing.current(tx, lease.zone), lease.term_us
        if refusal := lifecycle.price_refusal(lease, price):
            return Plan(price, Placement({}, constraint="price"), refusal)
    else:
        price, term_us = lease.price_nanousd_per_gib_hour, lease.expires_us - tx.now_us

    slabs = lifecycle.missing_slabs(lease)
    balance_nanousd = ledger.balance_nanousd(tx, lease.account_id)
    if price:
        funds_units = (balance_nanousd + lease.held_nanousd) * UNITS_PER_NANOUSD
        spare_units = funds_units - lifecycle.exposure_units(lease, lease.expires_us)
        slabs = min(slabs, spare_units // (term_us * price))
    if slabs < min_slabs:
        shortfall = ledger.shortfall(cost_nanousd(min_slabs, term_us, price), balance_nanousd)
        return Plan(price, Placement({}, constraint="funds"), shortfall)

    found = find_supply(tx, lease, slabs, min_slabs)
    if found.constraint is None:
        return Plan(price, found, None)
    detail = f"cannot place {min_slabs} slabs in zone {lease.zone}: {_ADVICE[found.constraint]}"
    return Plan(price, found, Conflict("no_capacity", detail, found.constraint))


def find_supply(tx: Transaction, lease: LeaseRow, slabs: int, min_slabs: int) -> Placement:
    found = candidates.search(tx, lease, demand_of(lease, slabs, min_slabs))
    if found.constraint == "capacity" and lease.zone != ANY_ZONE:
        zones = offers.active_zones(tx)
        if zones and lease.zone not in zones:
            return Placement({}, constraint="zone")
    return found


def fill(tx: Transaction, lease: LeaseRow, min_slabs: int) -> Refusal | None:
    """Place at least `min_slabs` more, or change nothing and say why."""
    planned = plan(tx, lease, min_slabs)
    if planned.refusal:
        return planned.refusal
    if lease.state == "pending":
        lease.state = "active"
        lifecycle.start_term(tx, lease, planned.price_nanousd_per_gib_hour)
        events.record(tx, "lease.activated", lease, slabs=planned.placement.slabs)
    for producer_id, slabs in planned.placement.slabs_by_producer.items():
        grants.add_slabs(tx, lease, producer_id, slabs)
    lifecycle.adjust_hold(tx, lease)
    lifecycle.schedule(tx, lease)
    return None


def serve_queue(tx: Transaction) -> None:
    """Offer the supply to each waiting lease, oldest first.

    One that cannot use it keeps its place and is passed over, or a single impossible request would
    close the market.
    """
    waiting = select(LeaseRow).where(LeaseRow.waiting_since_us.is_not(None))
    if tx.session.scalar(waiting.with_only_columns(LeaseRow.id).limit(1)) is None:
        return
    if not (free_slabs := _free_slabs_by_zone(tx))[ANY_ZONE]:
        return
    waiting = waiting.where(LeaseRow.zone.in_(free_slabs), LeaseRow.expires_us > tx.now_us)
    for lease in tx.session.scalars(waiting.order_by(LeaseRow.waiting_since_us, LeaseRow.id)).all():
        needed = fewest_slabs(lease)
        if needed <= free_slabs.get(lease.zone, 0) and fill(tx, lease, needed) is None:
            free_slabs = _free_slabs_by_zone(tx)


def _free_slabs_by_zone(tx: Transaction) -> dict[str, int]:
    zone = ProducerRow.selling_zone
    totals = select(zone, func.sum(ProducerRow.free_slabs)).where(zone.is_not(None)).group_by(zone)
    free_slabs = {str(name): int(slabs) for name, slabs in tx.session.execute(totals)}
    return free_slabs | {ANY_ZONE: sum(free_slabs.values())}
