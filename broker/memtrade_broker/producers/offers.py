"""What each producer has for sale, and in which zones."""

from sqlalchemy import func, select

from memtrade_broker.errors import Invalid
from memtrade_broker.leases import placement
from memtrade_broker.market import Transaction
from memtrade_broker.producers.reputation import reputation
from memtrade_broker.tables import ProducerRow
from memtrade_protocol.models import ANY_ZONE


def refresh(producer: ProducerRow) -> None:
    """Work out the indexed offer again. Call it after any change to the row."""
    unsold_slabs = max(producer.sellable_slabs - producer.leased_slabs, 0)
    busy_bandwidth = max(producer.traffic, producer.reserved_bandwidth)
    offer = placement.Offer(
        producer.id,
        free_slabs=unsold_slabs if producer.state == "active" else 0,
        availability=producer.sellable_slabs / max(producer.lendable_slabs, 1),
        spare_bandwidth_bytes_per_second=max(producer.bandwidth - busy_bandwidth, 0),
        cpu_idle=producer.cpu_idle,
        reputation=reputation(producer.kept_slabs, producer.revoked_slabs),
    )
    producer.selling_zone = producer.zone if offer.free_slabs else None
    producer.free_slabs = offer.free_slabs
    producer.availability = offer.availability
    producer.spare_bandwidth = offer.spare_bandwidth_bytes_per_second
    producer.reputation = offer.reputation
    producer.cost = placement.cost(offer)


def active_zones(tx: Transaction) -> list[str]:
    # One step through the index for each zone, where DISTINCT would read every producer.
    first = select(func.min(ProducerRow.zone)).where(ProducerRow.state == "active")
    zones: list[str] = []
    while zone := tx.session.scalar(first.where(ProducerRow.zone > (zones[-1] if zones else ""))):
        zones.append(zone)
    return zones


def zones_of(tx: Transaction, zone: str) -> list[str]:
    return (active_zones(tx) or [tx.settings.default_zone]) if zone == ANY_ZONE else [zone]


def choose_zone(tx: Transaction, asked: str | None) -> str:
    """The zone asked for, or else the market's only one."""
    zones = [asked] if asked else zones_of(tx, ANY_ZONE)
    if len(zones) > 1:
        raise Invalid(
            "zone_required",
            f"this market has several zones ({', '.join(zones[:20])}); "
            f"set zone or MEMTRADE_ZONE to one of them, or to {ANY_ZONE!r}",
        )
    return zones[0]
