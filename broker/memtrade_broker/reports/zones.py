"""Price, supply and demand in each zone, now and in the past."""

from collections import Counter
from collections.abc import Collection

from sqlalchemy import func, insert, select

from memtrade_broker.clock import to_datetime
from memtrade_broker.leases.lifecycle import missing_slabs
from memtrade_broker.market import Transaction
from memtrade_broker.pricing import service as pricing
from memtrade_broker.producers.service import SERVING
from memtrade_broker.reports.retention import thin
from memtrade_broker.reports.tables import MarketSampleRow
from memtrade_broker.tables import LeaseRow, ProducerRow, ZoneRow
from memtrade_protocol.models import ANY_ZONE, MarketHistory, MarketPoint, ZoneState
from memtrade_protocol.units import SLAB_BYTES


def names(tx: Transaction) -> list[str]:
    """Those that the operator listed, or else those with a producer that has not left."""
    its_producers = select(ProducerRow.id).where(
        ProducerRow.state.in_((*SERVING, "lost")), ProducerRow.zone == ZoneRow.zone
    )
    inhabited = select(ZoneRow.zone).where(its_producers.exists())
    found = tx.settings.zones or tx.session.scalars(inhabited).all()
    return sorted(set(found)) or [tx.settings.default_zone]


def states(tx: Transaction, zones: Collection[str]) -> list[ZoneState]:
    by_zone = select(
        ProducerRow.zone,
        func.count().filter(ProducerRow.state == "active"),
        func.sum(ProducerRow.free_slabs),
        func.sum(ProducerRow.leased_slabs),
    ).where(ProducerRow.state.in_(SERVING))
    if ANY_ZONE not in zones:
        by_zone = by_zone.where(ProducerRow.zone.in_(zones))
    counts: Counter[tuple[str, str]] = Counter()
    for zone, *sums in tx.session.execute(by_zone.group_by(ProducerRow.zone)):
        for name, amount in zip(("producers", "free", "leased"), sums, strict=True):
            counts.update(dict.fromkeys([(zone, name), (ANY_ZONE, name)], int(amount)))
    for lease in tx.session.scalars(select(LeaseRow).where(LeaseRow.waiting_since_us.is_not(None))):
        keys = [(lease.zone, "missing"), (ANY_ZONE, "missing")]
        counts.update(dict.fromkeys(keys, missing_slabs(lease)))
    return [_state(tx, zone, counts) for zone in zones]


def _state(tx: Transaction, zone: str, counts: Counter[tuple[str, str]]) -> ZoneState:
    prices = pricing.standing(tx, zone)
    leased_slabs = counts[zone, "leased"]
    supply_slabs = leased_slabs + counts[zone, "free"]
    return ZoneState(
        zone=zone,
        price_nanousd_per_gib_hour=prices.price_nanousd_per_gib_hour,
        spot_nanousd_per_gib_hour=prices.spot_nanousd_per_gib_hour,
        producers=counts[zone, "producers"],
        supply_bytes=supply_slabs * SLAB_BYTES,
        leased_bytes=leased_slabs * SLAB_BYTES,
        demand_bytes=(leased_slabs + counts[zone, "missing"]) * SLAB_BYTES,
        utilisation=leased_slabs / max(supply_slabs, 1),
    )


def sample(tx: Transaction, expires_us: int) -> None:
    times = {"at_us": tx.now_us, "expires_us": expires_us}
    rows = [state.model_dump() | times for state in states(tx, [ANY_ZONE, *names(tx)])]
    tx.session.connection().execute(insert(MarketSampleRow), rows)


def history(tx: Transaction, zone: str, last_us: int) -> MarketHistory:
    past = select(MarketSampleRow.__table__).where(
        MarketSampleRow.zone == zone,
        MarketSampleRow.at_us.between(tx.now_us - last_us, tx.now_us - 1),
    )
    rows = tx.session.execute(past.order_by(MarketSampleRow.at_us))
    points = [
        MarketPoint(at=to_datetime(row.at_us), **row._asdict())
        for row in thin([(row.at_us, row) for row in rows], tx.now_us)
    ]
    (present,) = states(tx, [zone])
    points.append(MarketPoint(at=to_datetime(tx.now_us), **present.model_dump()))
    return MarketHistory(zone=zone, points=points)
