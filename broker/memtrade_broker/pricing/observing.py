"""What a price policy may see of a zone: supply, floors, and requests with their caps and fills."""

import math

from sqlalchemy import func, select

from memtrade_broker.leases.lifecycle import missing_slabs
from memtrade_broker.market import Transaction
from memtrade_broker.pricing import service
from memtrade_broker.pricing.inbox import RequestInbox, Unfilled
from memtrade_broker.pricing.policy import SeenRequest, Supply, ZoneSnapshot
from memtrade_broker.tables import LeaseRow, ProducerRow, ZoneRow
from memtrade_protocol.models import ANY_ZONE


def record(row: ZoneRow, requests: list[Unfilled]) -> None:
    row.requests = RequestInbox([*_recorded(row), *requests]).take()


def snapshot(tx: Transaction, row: ZoneRow) -> ZoneSnapshot:
    floor = ProducerRow.floor_nanousd_per_gib_hour
    by_floor = (
        select(
            floor,
            func.count(),
            func.sum(ProducerRow.free_slabs),
            func.sum(ProducerRow.leased_slabs),
        )
        .where(ProducerRow.state == "active", ProducerRow.zone == row.zone)
        .group_by(floor)
        .order_by(floor)
    )
    groups = [tuple(map(int, group)) for group in tx.session.execute(by_floor)]
    factor = tx.settings.tier_factor("tcp")
    return ZoneSnapshot(
        zone=row.zone,
        now_us=tx.now_us,
        producers=sum(count for _, count, _, _ in groups),
        free_slabs=sum(free for _, _, free, _ in groups),
        leased_slabs=sum(leased for *_, leased in groups),
        price_nanousd_per_gib_hour=row.price_nanousd_per_gib_hour,
        spot_nanousd_per_gib_hour=row.spot_nanousd_per_gib_hour,
        requests=_requests(tx, row),
        floors=[
            Supply(free + leased, math.ceil(floor / factor)) for floor, _, free, leased in groups
        ],
        memory=row.memory,
    )


def _requests(tx: Transaction, row: ZoneRow) -> list[SeenRequest]:
    """A lease for any zone is seen by the zone whose price it pays."""
    zones = [row.zone, ANY_ZONE] if service.standing(tx, ANY_ZONE) is row else [row.zone]
    # Every lease that has not ended has a time at which it is due.
    live = (LeaseRow.due_us.is_not(None), LeaseRow.zone.in_(zones))
    waiting = select(LeaseRow).where(*live, LeaseRow.waiting_since_us.is_not(None))
    missing = {lease.id: missing_slabs(lease) for lease in tx.session.scalars(waiting)}
    leases = select(
        LeaseRow.id,
        LeaseRow.account_id,
        LeaseRow.slabs,
        LeaseRow.tier,
        LeaseRow.max_price_nanousd_per_gib_hour,
    )
    unfilled = dict.fromkeys(_recorded(row))
    seen = []
    for lease_id, account_id, slabs, tier, own_cap in tx.session.execute(leases.where(*live)):
        cap = service.cap_on_zone_price(tx, own_cap, tier)
        seen.append(SeenRequest(slabs, cap, slabs - missing.get(lease_id, 0)))
        unfilled.pop(Unfilled(row.zone, account_id, slabs, cap), None)  # It has since got in.
    return seen + [SeenRequest(it.slabs, it.cap_nanousd_per_gib_hour, 0) for it in unfilled]


def _recorded(row: ZoneRow) -> list[Unfilled]:
    return [Unfilled(*request) for request in row.requests]
