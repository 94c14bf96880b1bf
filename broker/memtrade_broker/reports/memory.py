"""What producers' memory is made of: one machine's over time, and the fleet's now."""

from collections.abc import Mapping
from typing import Any

from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Double,
    SQLColumnExpression,
    case,
    cast,
    func,
    insert,
    literal,
    select,
)

from memtrade_broker.accounts.service import Caller
from memtrade_broker.clock import to_datetime
from memtrade_broker.market import Transaction
from memtrade_broker.producers.service import SERVING
from memtrade_broker.reports.retention import thin
from memtrade_broker.reports.tables import MemorySampleRow
from memtrade_broker.tables import ProducerRow
from memtrade_protocol.models import Fleet, MemoryHistory, MemoryPoint
from memtrade_protocol.units import SLAB_BYTES


def _least(one: SQLColumnExpression[int], other: SQLColumnExpression[int]) -> ColumnElement[int]:
    return case((one < other, one), else_=other)


def _bands() -> dict[str, ColumnElement[int]]:
    """A heartbeat's figures overlap and are not read at one instant, so each is cut to fit.

    What Silo holds is reported both as the owner's and as harvested, and counts only as Silo's.
    The rest of the harvest is a part of what the owner leaves spare, as are leases.
    """
    owner = _least(ProducerRow.owner_bytes, ProducerRow.capacity_bytes)
    silo = _least(ProducerRow.silo_bytes, owner)
    spare = ProducerRow.capacity_bytes - owner
    leased = _least(ProducerRow.leased_slabs * SLAB_BYTES, spare)
    freed = ProducerRow.harvested_bytes - _least(silo, ProducerRow.harvested_bytes)
    harvested = _least(freed, spare - leased)
    return {
        "in_use_bytes": owner - silo,
        "silo_bytes": silo,
        "harvested_bytes": harvested,
        "leased_bytes": leased,
        "free_bytes": spare - leased - harvested,
    }


BANDS = _bands()
IS_SERVING = ProducerRow.state.in_(SERVING) & ProducerRow.last_heartbeat_us.is_not(None)


def sample(tx: Transaction, expires_us: int) -> None:
    """One statement for the whole fleet, which locks none of its rows."""
    times = (literal(time_us, BigInteger) for time_us in (tx.now_us, expires_us))
    present = select(ProducerRow.id, *times, *BANDS.values()).where(IS_SERVING)
    columns = ["producer_id", "at_us", "expires_us", *BANDS]
    tx.session.connection().execute(insert(MemorySampleRow).from_select(columns, present))


def history(tx: Transaction, producer_id: str, last_us: int) -> MemoryHistory:
    past = select(MemorySampleRow.__table__).where(
        MemorySampleRow.producer_id == producer_id,
        MemorySampleRow.at_us.between(tx.now_us - last_us, tx.now_us - 1),
    )
    rows = tx.session.execute(past.order_by(MemorySampleRow.at_us))
    kept = thin([(row.at_us, row) for row in rows], tx.now_us)
    present = select(*(band.label(name) for name, band in BANDS.items()))
    now = tx.session.execute(present.where(ProducerRow.id == producer_id, IS_SERVING)).first()
    points = [_point(row.at_us, row._asdict()) for row in kept]
    points.append(_point(tx.now_us, now._asdict() if now else {}))
    return MemoryHistory(producer_id=producer_id, points=points)


def _point(at_us: int, row: Mapping[str, Any]) -> MemoryPoint:
    return MemoryPoint(at=to_datetime(at_us), **_with_capacity(row))


def _with_capacity(row: Mapping[str, Any]) -> dict[str, int]:
    bands = {name: row.get(name, 0) for name in BANDS}
    return bands | {"capacity_bytes": sum(bands.values())}


def fleet(tx: Transaction, caller: Caller) -> Fleet:
    is_present = ProducerRow.state != "left"
    sizes = BANDS | {
        "lendable_bytes": ProducerRow.lendable_slabs * SLAB_BYTES,
        "for_sale_bytes": ProducerRow.free_slabs * SLAB_BYTES,
    }
    figures: dict[str, ColumnElement[Any]] = {
        # Doubles are exact up to 8 PiB, and absurd heartbeats cannot make their sum overflow.
        **{name: func.sum(cast(size, Double)).filter(IS_SERVING) for name, size in sizes.items()},
        **{name: func.count().filter(ProducerRow.state == name) for name in (*SERVING, "lost")},
        "producers": func.count().filter(is_present),
        "observing": func.count().filter(is_present, ProducerRow.is_observing),
        "paused": func.count().filter(is_present, ProducerRow.is_paused),
        "earned_nanousd": func.sum(ProducerRow.earned_nanousd),
    }
    query = select(*figures.values())
    if caller.role != "operator":
        query = query.where(ProducerRow.account_id == caller.account_id)
    row = tx.session.execute(query).one()
    found = {name: int(amount or 0) for name, amount in zip(figures, row, strict=True)}
    return Fleet(**found | _with_capacity(found))
