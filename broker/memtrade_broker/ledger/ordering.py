"""Pages of a log, from either end."""

from collections.abc import Callable
from typing import Any, TypeVar

from sqlalchemy import Select

from memtrade_broker.api.paging import page
from memtrade_broker.market import Transaction
from memtrade_protocol.models import Page
from memtrade_protocol.models.reports import Order

Item = TypeVar("Item")


def ordered_page(
    tx: Transaction,
    rows: Select[Any],
    order: Order,
    starting_after: int | None,
    limit: int,
    show: Callable[[Any], Item],
) -> Page[Item]:
    if order == "asc":
        return page(tx, rows, starting_after, limit, show)
    row_id = rows.selected_columns.id
    if starting_after is not None:
        rows = rows.where(row_id < starting_after)
    found = tx.session.scalars(rows.order_by(row_id.desc()).limit(limit + 1)).all()
    return Page(data=[show(row) for row in found[:limit]], has_more=len(found) > limit)
