"""Tables for reports."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    _create_monthly_totals()
    _create_samples()
    _create_budgets()
    op.create_index("ix_events_type_id", "events", ["type", "id"])


def _required(kind: Any, *names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=False) for name in names]


def _usage() -> list[sa.Column[Any]]:
    return [
        *_required(sa.BigInteger, "spent_nanousd", "spot_cost_nanousd", "revocations"),
        *_required(sa.BigInteger, "earned_nanousd", "commission_nanousd", "revocations_caused"),
        *_required(sa.Double, "leased_gib_hours", "lent_gib_hours"),
    ]


def _create_monthly_totals() -> None:
    op.create_table(
        "account_months",
        *_required(sa.String, "account_id", "month"),
        *_required(sa.BigInteger, "deposits_nanousd", "allowance_nanousd", "payouts_nanousd"),
        *_usage(),
        sa.PrimaryKeyConstraint("account_id", "month", name="pk_account_months"),
    )
    op.create_table(
        "lease_months",
        *_required(sa.String, "account_id", "month", "lease_id"),
        *_usage(),
        sa.PrimaryKeyConstraint("account_id", "month", "lease_id", name="pk_lease_months"),
    )


def _create_samples() -> None:
    op.create_table(
        "report_turns",
        *_required(sa.String, "job"),
        *_required(sa.BigInteger, "taken_us"),
        sa.PrimaryKeyConstraint("job", name="pk_report_turns"),
    )
    op.create_table(
        "market_samples",
        *_required(sa.String, "zone"),
        *_required(sa.BigInteger, "at_us", "expires_us"),
        *_required(sa.BigInteger, "price_nanousd_per_gib_hour", "spot_nanousd_per_gib_hour"),
        *_required(sa.BigInteger, "producers", "supply_bytes", "leased_bytes", "demand_bytes"),
        *_required(sa.Double, "utilisation"),
        sa.PrimaryKeyConstraint("zone", "at_us", name="pk_market_samples"),
    )
    op.create_table(
        "memory_samples",
        *_required(sa.String, "producer_id"),
        *_required(sa.BigInteger, "at_us", "expires_us", "in_use_bytes", "silo_bytes"),
        *_required(sa.BigInteger, "harvested_bytes", "leased_bytes", "free_bytes"),
        sa.PrimaryKeyConstraint("producer_id", "at_us", name="pk_memory_samples"),
    )
    for table in ("market_samples", "memory_samples"):
        op.create_index(f"ix_{table}_expires_us", table, ["expires_us"])


def _create_budgets() -> None:
    op.create_table(
        "budgets",
        *_required(sa.String, "account_id", "allowance_month"),
        sa.Column("monthly_allowance_nanousd", sa.BigInteger),
        sa.Column("low_balance_nanousd", sa.BigInteger),
        *_required(sa.BigInteger, "runway_seconds"),
        *_required(sa.Boolean, "is_warned"),
        sa.PrimaryKeyConstraint("account_id", name="pk_budgets"),
        sa.ForeignKeyConstraint(["account_id"], ["accounts.id"], name="fk_budgets_account_id"),
    )
