"""Producers and their assignments as the API shows them."""

from sqlalchemy import select

from memtrade_broker.clock import seconds_until, to_datetime
from memtrade_broker.forecast.service import free_mib
from memtrade_broker.forecast.views import current_bytes
from memtrade_broker.leases.views import revocations
from memtrade_broker.market import Transaction
from memtrade_broker.tables import GrantRow, LeaseRow, ProducerRow
from memtrade_protocol import models
from memtrade_protocol.units import MIB


def show(tx: Transaction, producer: ProducerRow) -> models.Producer:
    heartbeat_us = producer.last_heartbeat_us
    owner_free_mib = free_mib(
        producer.capacity_bytes, producer.owner_bytes, producer.headroom_bytes
    )
    kinds = {"slabs": producer.serves_slabs, "redis": producer.serves_redis}
    return models.Producer(
        id=producer.id,
        account_id=producer.account_id,
        name=producer.name,
        zone=producer.zone,
        address=producer.address,
        state=producer.state,
        kinds=[kind for kind, is_served in kinds.items() if is_served],
        observing=producer.is_observing,
        paused=producer.is_paused,
        heartbeat_seconds=tx.settings.heartbeat_interval,
        capacity_bytes=producer.capacity_bytes,
        lendable_slabs=producer.lendable_slabs,
        leased_slabs=producer.leased_slabs,
        free_slabs=producer.free_slabs,
        free_bytes=owner_free_mib * MIB,
        forecast_bytes=current_bytes(tx, producer),
        floor_nanousd_per_gib_hour=producer.floor_nanousd_per_gib_hour,
        reputation=producer.reputation,
        earned_nanousd=producer.earned_nanousd,
        last_heartbeat_at=to_datetime(heartbeat_us) if heartbeat_us else None,
        created_at=to_datetime(producer.created_us),
    )


def assignments(tx: Transaction, producer: ProducerRow) -> models.Assignments:
    rows = select(
        GrantRow, LeaseRow.account_id, LeaseRow.expires_us, LeaseRow.kind, LeaseRow.partitions
    )
    rows = rows.join(LeaseRow).where(GrantRow.producer_id == producer.id).order_by(GrantRow.id)
    grants = [
        models.Assignment(
            grant_id=grant.id,
            lease_id=grant.lease_id,
            account_id=account_id,
            secret=grant.secret,
            slab_ids=[slab.id for slab in grant.meter.slabs],
            revocations=revocations(grant.meter, tx.now_us),
            expires_in_seconds=seconds_until(expires_us, tx.now_us),
            bandwidth_bytes_per_second=grant.bandwidth or None,
            kind=kind,
            key_prefixes=partitions.prefixes(grant.id) if partitions else None,
        )
        for grant, account_id, expires_us, kind, partitions in tx.session.execute(rows)
    ]
    return models.Assignments(version=producer.version, state=producer.state, grants=grants)
