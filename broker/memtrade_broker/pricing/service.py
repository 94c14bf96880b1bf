"""Each zone's price and its history. Nothing here calls a policy or a feed: pricer.py does."""

from typing import Any

from sqlalchemy import ColumnElement, Select, delete, func, select

from memtrade_broker.accounts.service import Caller
from memtrade_broker.clock import to_datetime
from memtrade_broker.ledger import service as ledger
from memtrade_broker.ledger.meter import cost_nanousd
from memtrade_broker.market import Transaction
from memtrade_broker.pricing.inbox import Unfilled
from memtrade_broker.producers import fabrics, offers
from memtrade_broker.tables import FabricMemberRow, LeaseRow, PriceRow, ProducerRow, ZoneRow
from memtrade_protocol import models
from memtrade_protocol.models.common import Tier

MAX_HISTORY_POINTS = 10_000


def standing(tx: Transaction, zone: str) -> ZoneRow:
    """The zone whose price applies: for any zone, the dearest. One with none gets the opening."""
    rows = (
        tx.session.get(ZoneRow, name) or _opened(tx, name) for name in offers.zones_of(tx, zone)
    )
    return max(rows, key=lambda row: row.price_nanousd_per_gib_hour)


def current(tx: Transaction, zone: str, tier: Tier | None = None) -> int:
    """The price of a term that starts now."""
    return price_of(tx, standing(tx, zone), tier)


def price_of(tx: Transaction, row: ZoneRow, tier: Tier | None) -> int:
    price = round(row.price_nanousd_per_gib_hour * tx.settings.tier_factor(tier))
    return min(price, row.spot_nanousd_per_gib_hour)


def cap_on_zone_price(tx: Transaction, cap: int | None, tier: Tier | None) -> int | None:
    """A policy sets the zone's price, so it sees a lease's cap without the tier's factor."""
    return None if cap is None else int(cap / tx.settings.tier_factor(tier))


def open_zone(tx: Transaction, zone: str) -> None:
    """Needs the market's lock."""
    if tx.session.get(ZoneRow, zone) is None:
        row = _opened(tx, zone)
        tx.session.add(row)
        _add_point(tx, row)


def set_prices(tx: Transaction, row: ZoneRow, price: int, spot: int) -> None:
    """The caller has locked the row."""
    prices = (min(price, spot), spot)
    if prices != (row.price_nanousd_per_gib_hour, row.spot_nanousd_per_gib_hour):
        row.price_nanousd_per_gib_hour, row.spot_nanousd_per_gib_hour = prices
        _add_point(tx, row)
        tx.queue_has_work = True


def note_unfilled(tx: Transaction, lease: LeaseRow, slabs: int) -> None:
    """Let the policy know of demand that was turned away, if the account could have paid."""
    row, cap = standing(tx, lease.zone), lease.max_price_nanousd_per_gib_hour
    price = price_of(tx, row, lease.tier)
    cost = cost_nanousd(slabs, lease.term_us, price if cap is None else min(price, cap))
    if max(cost, 1) <= ledger.balance_nanousd(tx, lease.account_id):
        cap = cap_on_zone_price(tx, cap, lease.tier)
        tx.market.request_inbox.add(Unfilled(row.zone, lease.account_id, slabs, cap))


def spot_error(row: ZoneRow, caller: Caller) -> str | None:
    """The cause may name the operator's files or cloud account."""
    if row.spot_error is None or caller.role == "operator":
        return row.spot_error
    return "the spot feed gave no price; the market's operator can see why"


def show(tx: Transaction, caller: Caller, zone: str, kind: models.Kind, tier: Tier) -> models.Price:
    row = standing(tx, zone)
    price = price_of(tx, row, tier)
    is_willing = ProducerRow.floor_nanousd_per_gib_hour <= price
    totals = select(
        func.count().filter(ProducerRow.state == "active"),
        func.sum(ProducerRow.free_slabs).filter(is_willing),
        func.sum(ProducerRow.free_slabs).filter(~is_willing),
        func.sum(ProducerRow.leased_slabs),
    )
    serving: list[ColumnElement[bool]] = [
        ProducerRow.state.in_(["active", "draining"]),
        offers.serves(kind),
    ]
    if zone != models.ANY_ZONE:
        serving.append(ProducerRow.zone == zone)
    off_device = {True: 0, False: 0}
    if tier != "tcp":
        members = select(FabricMemberRow.producer_id).where(FabricMemberRow.tier == tier)
        if caller.role != "operator":
            members = members.where(FabricMemberRow.scope.in_(["", caller.account_id]))
        serving.append(ProducerRow.id.in_(members))
        off_device = _off_device(tx, members.where(*serving[:-1]), price)
    sums = tx.session.execute(totals.where(*serving)).one()
    producers, free, withheld, leased = (int(n or 0) for n in sums)
    return models.Price(
        zone=zone,
        kind=kind,
        tier=tier,
        price_nanousd_per_gib_hour=price,
        spot_nanousd_per_gib_hour=row.spot_nanousd_per_gib_hour,
        spot_is_anchor=tx.market.spot_is_anchor,
        spot_at=to_datetime(row.spot_us) if row.spot_us else None,
        spot_error=spot_error(row, caller),
        policy=tx.settings.policy_name,
        risk=tx.settings.risk,
        commission=tx.settings.commission,
        producers=producers,
        free_slabs=free - off_device[True],
        withheld_slabs=withheld - off_device[False],
        leased_slabs=leased,
    )


def _off_device(tx: Transaction, members: Select[Any], price: int) -> dict[bool, int]:
    """The free slabs that members' devices have no room for, by whether the price suits them."""
    unbounded = members.join(ProducerRow).where(~FabricMemberRow.is_bounded).correlate(None)
    bounded = members.join(ProducerRow).where(
        FabricMemberRow.is_bounded, ProducerRow.id.not_in(unbounded)
    )
    columns = (ProducerRow.id, ProducerRow.fabrics, ProducerRow.free_slabs, FabricMemberRow.fabric)
    floor = ProducerRow.floor_nanousd_per_gib_hour
    rows = tx.session.execute(bounded.add_columns(*columns, floor)).all()
    rooms = fabrics.rooms(tx, rows)
    left = {row.id: row.free_slabs for row in rows}
    for row in rows:
        left[row.id] = max(left[row.id] - rooms[row.id][row.fabric], 0)
    totals = {True: 0, False: 0}
    for row in rows:
        totals[row.floor_nanousd_per_gib_hour <= price] += left.pop(row.id, 0)
    return totals


def _opened(tx: Transaction, zone: str) -> ZoneRow:
    price, spot = tx.market.opening
    return ZoneRow(
        zone=zone,
        price_nanousd_per_gib_hour=price,
        priced_us=tx.now_us,
        memory={},
        requests=[],
        spot_nanousd_per_gib_hour=spot,
    )


def _add_point(tx: Transaction, row: ZoneRow) -> None:
    tx.session.add(
        PriceRow(
            zone=row.zone,
            price_nanousd_per_gib_hour=row.price_nanousd_per_gib_hour,
            spot_nanousd_per_gib_hour=row.spot_nanousd_per_gib_hour,
            created_us=tx.now_us,
        )
    )
    in_zone = PriceRow.zone == row.zone
    newest = select(PriceRow.id).where(in_zone).order_by(PriceRow.id.desc())
    if too_old := tx.session.scalar(newest.offset(MAX_HISTORY_POINTS).limit(1)):
        tx.session.execute(delete(PriceRow).where(in_zone, PriceRow.id <= too_old))
