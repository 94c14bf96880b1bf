"""Keeps each zone's price, and its history, in step with the price policy."""

from sqlalchemy import func, select

from memtrade_broker.market import Transaction
from memtrade_broker.pricing.policy import ZoneSnapshot
from memtrade_broker.producers import offers
from memtrade_broker.tables import PriceRow, ProducerRow
from memtrade_protocol.models import ANY_ZONE


def current(tx: Transaction, zone: str) -> int:
    """The price of a term that starts now. A lease for any zone pays the dearest zone's."""
    return max(_in_zone(tx, name) for name in offers.zones_of(tx, zone))


def snapshot(tx: Transaction, zone: str) -> ZoneSnapshot:
    totals = select(
        func.count().filter(ProducerRow.state == "active"),
        func.coalesce(func.sum(ProducerRow.free_slabs), 0),
        func.coalesce(func.sum(ProducerRow.leased_slabs), 0),
    ).where(ProducerRow.state.in_(["active", "draining"]))
    if zone != ANY_ZONE:
        totals = totals.where(ProducerRow.zone == zone)
    producers, free_slabs, leased_slabs = map(int, tx.session.execute(totals).one())
    return ZoneSnapshot(zone, tx.now_us, producers, free_slabs, leased_slabs, _recorded(tx, zone))


def open_zone(tx: Transaction, zone: str) -> None:
    if _recorded(tx, zone) is None:
        _reprice_zone(tx, zone)


def reprice(tx: Transaction) -> None:
    for zone in {tx.settings.default_zone, *tx.session.scalars(select(PriceRow.zone).distinct())}:
        _reprice_zone(tx, zone)


def _reprice_zone(tx: Transaction, zone: str) -> None:
    seen = snapshot(tx, zone)
    price = tx.market.price_policy.next_price(seen)
    if price != seen.price_nanousd_per_gib_hour:
        tx.session.add(PriceRow(zone=zone, price_nanousd_per_gib_hour=price, created_us=tx.now_us))


def _in_zone(tx: Transaction, zone: str) -> int:
    price = _recorded(tx, zone)
    return tx.market.price_policy.next_price(snapshot(tx, zone)) if price is None else price


def _recorded(tx: Transaction, zone: str) -> int | None:
    prices = select(PriceRow.price_nanousd_per_gib_hour).where(PriceRow.zone == zone)
    return tx.session.scalar(prices.order_by(PriceRow.id.desc()).limit(1))
