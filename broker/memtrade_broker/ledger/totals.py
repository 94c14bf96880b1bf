"""Keeps the monthly totals, so that a statement never has to read the ledger."""

import functools
from collections.abc import Mapping

from sqlalchemy import TextClause, text

from memtrade_broker.ledger.months import month_of
from memtrade_broker.ledger.tables import AccountMonthRow, LeaseMonthRow
from memtrade_broker.market import Transaction
from memtrade_broker.tables import LeaseRow, ProducerRow, Table

Amounts = Mapping[str, float]


def add(tx: Transaction, account_id: str, **amounts: int) -> None:
    _add(tx, AccountMonthRow, [{"account_id": account_id, **amounts}])


def add_trade(
    tx: Transaction, lease: LeaseRow, producer: ProducerRow, bought: Amounts, sold: Amounts
) -> None:
    sides = [
        {"account_id": lease.account_id, "lease_id": lease.id, **bought},
        {"account_id": producer.account_id, "lease_id": lease.id, **sold},
    ]
    for table in (AccountMonthRow, LeaseMonthRow):
        _add(tx, table, sides)


def count_revocation(tx: Transaction, lease: LeaseRow, producer: ProducerRow) -> None:
    add_trade(tx, lease, producer, {"revocations": 1}, {"revocations_caused": 1})


def _add(tx: Transaction, table: type[Table], rows: list[dict[str, object]]) -> None:
    statement, zeros = _adding(table)
    month = {"month": month_of(tx.now_us)}
    tx.session.connection().execute(statement, [zeros | month | row for row in rows])


@functools.cache
def _adding(table: type[Table]) -> tuple[TextClause, dict[str, object]]:
    """SQLAlchemy would compile its own upsert afresh each time, under the market's lock."""
    name, columns = table.__tablename__, table.__table__.columns
    keys = [column.name for column in columns if column.primary_key]
    amounts = [column.name for column in columns if not column.primary_key]
    statement = text(
        f"INSERT INTO {name} ({', '.join(keys + amounts)}) "
        f"VALUES ({', '.join(f':{column}' for column in keys + amounts)}) "
        f"ON CONFLICT ({', '.join(keys)}) DO UPDATE SET "
        + ", ".join(f"{column} = {name}.{column} + excluded.{column}" for column in amounts)
    )
    return statement, dict.fromkeys(amounts, 0)
