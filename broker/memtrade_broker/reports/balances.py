"""Which accounts are low on money, and the events that say so."""

from collections.abc import Collection

from sqlalchemy import Double, cast, func, select

from memtrade_broker.clock import to_datetime, to_us
from memtrade_broker.events import service as events
from memtrade_broker.market import Transaction
from memtrade_broker.reports import budgets
from memtrade_broker.reports.tables import BudgetRow
from memtrade_broker.tables import AccountRow, LeaseRow
from memtrade_protocol.models import BalanceWarning
from memtrade_protocol.units import GIB, SLAB_BYTES

CENTURY_SECONDS = 100 * 365 * 86_400


def warnings(tx: Transaction, account_ids: Collection[str] | None = None) -> list[BalanceWarning]:
    """Among the given accounts or, with None, among all. In order of account id."""
    hourly = func.sum(cast(LeaseRow.slabs, Double) * LeaseRow.price_nanousd_per_gib_hour)
    # Every lease that has not ended is due at some time, and that column has an index.
    running = select(LeaseRow.account_id, hourly.label("hourly")).where(
        LeaseRow.due_us.is_not(None), LeaseRow.state == "active"
    )
    rows = select(AccountRow, BudgetRow).outerjoin(BudgetRow)
    if account_ids is not None:
        running = running.where(LeaseRow.account_id.in_(account_ids))
        rows = rows.where(AccountRow.id.in_(account_ids))
    spend = running.group_by(LeaseRow.account_id).subquery()
    candidates = (
        rows.add_columns(spend.c.hourly)
        .outerjoin(spend, spend.c.account_id == AccountRow.id)
        .where((spend.c.hourly > 0) | (AccountRow.balance_nanousd < BudgetRow.low_balance_nanousd))
        .order_by(AccountRow.id)
    )
    found = (
        _judge(tx, account, budget or budgets.default(account.id), (rate or 0) * SLAB_BYTES / GIB)
        for account, budget, rate in tx.session.execute(candidates)
    )
    return [warning for warning in found if warning]


def _judge(
    tx: Transaction, account: AccountRow, budget: BudgetRow, nanousd_per_hour: float
) -> BalanceWarning | None:
    funds_nanousd = account.balance_nanousd + account.held_nanousd
    seconds = funds_nanousd * 3600 / nanousd_per_hour if nanousd_per_hour else CENTURY_SECONDS
    runs_out_at = to_datetime(tx.now_us + to_us(seconds)) if seconds < CENTURY_SECONDS else None
    allowance_at = budgets.next_allowance_at(budget)
    is_topped_up_first = allowance_at and runs_out_at and allowance_at < runs_out_at
    is_running_out = seconds < budget.runway_seconds and not is_topped_up_first
    if not is_running_out and account.balance_nanousd >= (budget.low_balance_nanousd or 0):
        return None
    return BalanceWarning(
        account_id=account.id,
        account_name=account.name,
        reason="running_out" if is_running_out else "below_threshold",
        balance_nanousd=account.balance_nanousd,
        low_balance_nanousd=budget.low_balance_nanousd,
        spend_nanousd_per_hour=round(nanousd_per_hour),
        runs_out_at=runs_out_at,
    )


def changed_accounts(tx: Transaction) -> list[str]:
    """Those that have become low, or stopped being so, since their last event."""
    warned = tx.session.scalars(select(BudgetRow.account_id).where(BudgetRow.is_warned)).all()
    return sorted({warning.account_id for warning in warnings(tx)}.symmetric_difference(warned))


def announce(tx: Transaction, account_ids: Collection[str]) -> None:
    """Looks again under the market's lock, so that each change has one event."""
    low = {warning.account_id: warning for warning in warnings(tx, account_ids)}
    for account_id in account_ids:
        budget, warning = budgets.find(tx, account_id), low.get(account_id)
        if budget.is_warned == (warning is not None):
            continue
        budget.is_warned = warning is not None
        tx.session.add(budget)
        if warning:
            data = warning.model_dump(mode="json", exclude={"account_id", "account_name"})
            events.record_for_account(tx, "account.balance_low", account_id, **data)
        else:
            events.record_for_account(tx, "account.balance_recovered", account_id)
