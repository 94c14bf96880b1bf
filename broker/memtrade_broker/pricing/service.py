"""Each zone's price and its history. Nothing here calls a policy or a feed: pricer.py does."""

from sqlalchemy import delete, func, select

from memtrade_broker.accounts.service import Caller
from memtrade_broker.clock import to_datetime
from memtrade_broker.ledger import service as ledger
from memtrade_broker.ledger.meter import cost_nanousd
from memtrade_broker.market import Transaction
from memtrade_broker.pricing.inbox import Unfilled
from memtrade_broker.producers import offers
from memtrade_broker.tables import LeaseRow, PriceRow, ProducerRow, ZoneRow
from memtrade_protocol import models

MAX_HISTORY_POINTS = 10_000


def standing(tx: Transaction, zone: str) -> ZoneRow:
    """The zone whose price applies: for any zone, the dearest. One with none gets the opening."""
    rows = (
        tx.session.get(ZoneRow, name) or _opened(tx, name) for name in offers.zones_of(tx, zone)
    )
    return max(rows, key=lambda row: row.price_nanousd_per_gib_hour)


def current(tx: Transaction, zone: str) -> int:
    """The price of a term that starts now."""
    return standing(tx, zone).price_nanousd_per_gib_hour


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
    price = row.price_nanousd_per_gib_hour
    cost = cost_nanousd(slabs, lease.term_us, price if cap is None else min(price, cap))
    if max(cost, 1) <= ledger.balance_nanousd(tx, lease.account_id):
        tx.market.request_inbox.add(Unfilled(row.zone, lease.account_id, slabs, cap))


def spot_error(row: ZoneRow, caller: Caller) -> str | None:
    """The cause may name the operator's files or cloud account."""
    if row.spot_error is None or caller.role == "operator":
        return row.spot_error
    return "the spot feed gave no price; the market's operator can see why"


def show(tx: Transaction, caller: Caller, zone: str, kind: models.Kind) -> models.Price:
    row = standing(tx, zone)
    is_willing = ProducerRow.floor_nanousd_per_gib_hour <= row.price_nanousd_per_gib_hour
    totals = select(
        func.count().filter(ProducerRow.state == "active"),
        func.sum(ProducerRow.free_slabs).filter(is_willing),
        func.sum(ProducerRow.free_slabs).filter(~is_willing),
        func.sum(ProducerRow.leased_slabs),
    ).where(ProducerRow.state.in_(["active", "draining"]), offers.serves(kind))
    if zone != models.ANY_ZONE:
        totals = totals.where(ProducerRow.zone == zone)
    producers, free, withheld, leased = (int(n or 0) for n in tx.session.execute(totals).one())
    return models.Price(
        zone=zone,
        kind=kind,
        tier="tcp",
        price_nanousd_per_gib_hour=row.price_nanousd_per_gib_hour,
        spot_nanousd_per_gib_hour=row.spot_nanousd_per_gib_hour,
        spot_is_anchor=tx.market.spot_is_anchor,
        spot_at=to_datetime(row.spot_us) if row.spot_us else None,
        spot_error=spot_error(row, caller),
        policy=tx.settings.policy_name,
        risk=tx.settings.risk,
        commission=tx.settings.commission,
        producers=producers,
        free_slabs=free,
        withheld_slabs=withheld,
        leased_slabs=leased,
    )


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
