"""Keeps a shared lease's partition map in step with its grants and its producers' word."""

from sqlalchemy import select

from memtrade_broker.clock import to_us
from memtrade_broker.market import Transaction
from memtrade_broker.sharing import partitions
from memtrade_broker.sharing.partitions import Store, Versions
from memtrade_broker.tables import AwaitedVersionRow, LeaseRow, ProducerRow

# A producer counts a term on its own clock, which may be slow by one part in this many.
CLOCK_DRIFT_PARTS = 1000


def advance(tx: Transaction, lease: LeaseRow) -> None:
    """Call it in every transaction that changes the lease's grants or term."""
    before = lease.partitions
    if before is None:
        return
    stores = [
        Store(grant.id, grant.producer_id, len(grant.meter.standing), grant.port is not None)
        for grant in lease.grants
    ]
    producer_ids = {it.producer_id for it in stores} | {
        holder.producer_id for holder in before.holders.values()
    }
    versions = {name: _versions(tx, tx.producer(name)) for name in sorted(producer_ids)}
    after = partitions.advance(before, stores, versions, tx.now_us, _stops_by_us(tx, lease))
    lease.partitions = after
    if after.routes() != before.routes():
        tx.touch(lease)

    awaited = after.awaited_versions()
    for producer_id, version in awaited:
        if version == versions[producer_id].upcoming:
            tx.touch(tx.producer(producer_id))
    if lease.state == "ended":
        awaited = set()  # The next lease of its name takes the map over, and waits in its place.
    rows = {(row.producer_id, row.version): row for row in lease.awaited_versions}
    lease.awaited_versions = [
        rows.get(key) or AwaitedVersionRow(producer_id=key[0], version=key[1]) for key in awaited
    ]


def leases_waiting_for(tx: Transaction, producer: ProducerRow, version: int) -> list[str]:
    """The ids of those whose partitions can go on once the producer has acknowledged a version."""
    if version <= producer.acknowledged_version:
        return []
    waiting = select(AwaitedVersionRow.lease_id).where(
        AwaitedVersionRow.producer_id == producer.id, AwaitedVersionRow.version <= version
    )
    return sorted(set(tx.session.scalars(waiting)))


def _versions(tx: Transaction, producer: ProducerRow) -> Versions:
    upcoming = producer.version if producer.id in tx.changed else producer.version + 1
    return Versions(producer.acknowledged_version, upcoming)


def _stops_by_us(tx: Transaction, lease: LeaseRow) -> int:
    """Expiry travels as seconds remaining, so a reply that is slow to arrive lengthens the term."""
    drift_us = max(lease.expires_us - tx.now_us, 0) // CLOCK_DRIFT_PARTS
    return lease.expires_us + to_us(tx.settings.heartbeat_timeout) + drift_us
