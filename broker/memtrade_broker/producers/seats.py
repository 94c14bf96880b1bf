"""Numbers the serving producers of each zone. Coding groups are runs of these numbers.

A newcomer takes the lowest vacant seat, which mends the group that lost a member and moves nobody.
All of this needs the market's lock.
"""

from sqlalchemy import func, select

from memtrade_broker.market import Transaction
from memtrade_broker.tables import ProducerRow, SeatRow


def take(tx: Transaction, producer: ProducerRow) -> None:
    seat = tx.session.scalar(select(SeatRow).where(SeatRow.producer_id == producer.id))
    if seat is not None:
        if seat.zone == producer.zone:
            return
        seat.producer_id = None
    in_zone = SeatRow.zone == producer.zone
    vacant = select(SeatRow).where(in_zone, SeatRow.producer_id.is_(None))
    seat = tx.session.scalar(vacant.order_by(SeatRow.number).limit(1))
    if seat is None:
        last = tx.session.scalar(select(func.max(SeatRow.number)).where(in_zone))
        seat = SeatRow(zone=producer.zone, number=0 if last is None else last + 1)
        tx.session.add(seat)
    seat.producer_id = producer.id


def vacate(tx: Transaction, producer: ProducerRow) -> None:
    for seat in tx.session.scalars(select(SeatRow).where(SeatRow.producer_id == producer.id)):
        seat.producer_id = None
