"""Monthly totals, written in the same transaction as the entries that they add up."""

from sqlalchemy.orm import Mapped, mapped_column

from memtrade_broker.tables import Table


class Usage:
    spent_nanousd: Mapped[int]
    spot_cost_nanousd: Mapped[int]
    # A large account's slab-microseconds would overflow 64 bits within a month.
    leased_gib_hours: Mapped[float]
    revocations: Mapped[int]
    earned_nanousd: Mapped[int]
    commission_nanousd: Mapped[int]
    lent_gib_hours: Mapped[float]
    revocations_caused: Mapped[int]


class AccountMonthRow(Usage, Table):
    __tablename__ = "account_months"

    account_id: Mapped[str] = mapped_column(primary_key=True)
    month: Mapped[str] = mapped_column(primary_key=True)
    deposits_nanousd: Mapped[int]
    allowance_nanousd: Mapped[int]
    payouts_nanousd: Mapped[int]


class LeaseMonthRow(Usage, Table):
    """An account's part in one lease, as its consumer, as one of its producers, or as both."""

    __tablename__ = "lease_months"

    account_id: Mapped[str] = mapped_column(primary_key=True)
    month: Mapped[str] = mapped_column(primary_key=True)
    lease_id: Mapped[str] = mapped_column(primary_key=True)
