"""Leases as the API shows them."""

from memtrade_broker.accounts.service import Caller
from memtrade_broker.clock import SECOND_US, seconds_until, to_datetime
from memtrade_broker.ledger.meter import Meter
from memtrade_broker.market import Transaction
from memtrade_broker.tables import LeaseRow
from memtrade_protocol import models


def show(tx: Transaction, caller: Caller, lease: LeaseRow) -> models.Lease:
    grants = [
        models.Grant(
            id=grant.id,
            producer_id=grant.producer_id,
            zone=grant.zone,
            address=grant.address,
            secret=grant.secret if caller.account_id == lease.account_id else None,
            slabs=len(grant.meter.standing),
            slab_ids=[slab.id for slab in grant.meter.slabs if slab.acknowledged],
            revocations=revocations(grant.meter, tx.now_us),
            price_nanousd_per_gib_hour=grant.meter.rates[-1][1],
            bandwidth_bytes_per_second=grant.bandwidth or None,
        )
        for grant in lease.grants
    ]
    is_active = lease.state == "active"
    return models.Lease(
        id=lease.id,
        account_id=lease.account_id,
        name=lease.name,
        state=lease.state,
        end_reason=lease.end_reason,
        version=lease.version,
        kind=lease.kind,
        zone=lease.zone,
        slabs=lease.slabs,
        min_slabs=lease.min_slabs,
        granted_slabs=sum(grant.slabs for grant in grants),
        grants=grants,
        duration_seconds=lease.term_us / SECOND_US,
        expires_in_seconds=seconds_until(lease.expires_us, tx.now_us) if is_active else None,
        auto_renew=lease.auto_renew,
        price_nanousd_per_gib_hour=lease.price_nanousd_per_gib_hour,
        max_price_nanousd_per_gib_hour=lease.max_price_nanousd_per_gib_hour,
        held_nanousd=lease.held_nanousd,
        spent_nanousd=lease.spent_nanousd,
        created_at=to_datetime(lease.created_us),
        ended_at=to_datetime(lease.ended_us) if lease.ended_us else None,
    )


def revocations(meter: Meter, now_us: int) -> list[models.Revocation]:
    return [
        models.Revocation(slab_id=slab.id, in_seconds=seconds_until(slab.ends_us, now_us))
        for slab in meter.slabs
        if slab.ends_us is not None
    ]
