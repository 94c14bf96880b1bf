"""Statements by account and month, from the ledger's monthly totals."""

from typing import Any

from sqlalchemy import ColumnElement, Row, Select, func, select

from memtrade_broker.clock import to_us
from memtrade_broker.ledger.months import end_of, month_of
from memtrade_broker.ledger.tables import AccountMonthRow, LeaseMonthRow
from memtrade_broker.market import Transaction
from memtrade_broker.tables import AccountRow, LeaseRow
from memtrade_protocol.models import Statement, StatementFigures, Statements

_AMOUNTS = [column for column in AccountMonthRow.__table__.columns if not column.primary_key]
_GAIN = (
    AccountMonthRow.deposits_nanousd
    - AccountMonthRow.payouts_nanousd
    + AccountMonthRow.allowance_nanousd
    + AccountMonthRow.earned_nanousd
    - AccountMonthRow.spent_nanousd
)


def page(
    tx: Transaction, month: str, account_id: str | None, starting_after: str | None, limit: int
) -> Statements:
    """For one account or, with None, for all."""
    chosen = [AccountMonthRow.account_id == account_id] if account_id else []
    total = select(*_figures(month)).where(AccountMonthRow.month <= month, *chosen)
    months = tx.session.scalars(select(AccountMonthRow.month).where(*chosen).distinct())
    found = by_account(tx, month, account_id, starting_after, limit + 1)
    return Statements(
        data=found[:limit],
        has_more=len(found) > limit,
        month=month,
        months=sorted({month_of(tx.now_us), *months}, reverse=True),
        total=StatementFigures(**_completed(tx.session.execute(total).one())),
    )


def by_account(
    tx: Transaction,
    month: str,
    account_id: str | None,
    starting_after: str | None = None,
    limit: int | None = None,
) -> list[Statement]:
    chosen = (
        AccountRow.id == account_id
        if account_id
        else AccountRow.created_us < to_us(end_of(month).timestamp())
    )
    its_months = (AccountMonthRow.account_id == AccountRow.id) & (AccountMonthRow.month <= month)
    rows = (
        select(AccountRow.id, AccountRow.name, *_figures(month))
        .outerjoin(AccountMonthRow, its_months)
        .where(chosen, AccountRow.id > (starting_after or ""))
        .group_by(AccountRow.id)
        .order_by(AccountRow.id)
        .limit(limit)
    )
    return [
        Statement(account_id=row.id, account_name=row.name, month=month, **_completed(row))
        for row in tx.session.execute(rows)
    ]


def by_lease(month: str, account_id: str) -> Select[Any]:
    """A lease's name and zone are its consumer's, so its producers get none."""
    own_lease = (LeaseRow.id == LeaseMonthRow.lease_id) & (LeaseRow.account_id == account_id)
    savings = LeaseMonthRow.spot_cost_nanousd - LeaseMonthRow.spent_nanousd
    return (
        select(
            LeaseMonthRow.__table__,
            savings.label("savings_nanousd"),
            LeaseRow.name.label("lease_name"),
            LeaseRow.zone,
        )
        .outerjoin(LeaseRow, own_lease)
        .where(LeaseMonthRow.account_id == account_id, LeaseMonthRow.month == month)
        .order_by(LeaseMonthRow.lease_id)
    )


def _figures(month: str) -> list[ColumnElement[Any]]:
    """Sums over rows up to and including the month."""
    is_now = AccountMonthRow.month == month
    sums: dict[str, ColumnElement[Any]]
    sums = {column.name: func.sum(column).filter(is_now) for column in _AMOUNTS}
    sums |= {"opening_nanousd": func.sum(_GAIN).filter(~is_now), "closing_nanousd": func.sum(_GAIN)}
    return [func.coalesce(amount, 0).label(name) for name, amount in sums.items()]


def _completed(row: Row[Any]) -> dict[str, Any]:
    return row._asdict() | {"savings_nanousd": row.spot_cost_nanousd - row.spent_nanousd}
