"""The audit log's table."""

from typing import Any

from sqlalchemy import JSON, Index, String
from sqlalchemy.orm import Mapped, mapped_column

from memtrade_broker.tables import Serial, Table
from memtrade_protocol.models.audit import AuditOutcome


class AuditRow(Table):
    """Written under the market's lock, so ids commit in order and a reader misses none."""

    __tablename__ = "audit"
    __table_args__ = (
        Index(None, "token_id", "id"),
        Index(None, "subject_id", "id"),
        Index(None, "action", "id"),
        {"sqlite_autoincrement": True},  # Old entries are deleted; their ids must not come back.
    )

    id: Mapped[int] = mapped_column(Serial, primary_key=True)
    created_us: Mapped[int] = mapped_column(index=True)
    action: Mapped[str]
    outcome: Mapped[AuditOutcome] = mapped_column(String)
    refusal: Mapped[str | None]
    subject_id: Mapped[str | None]
    details: Mapped[dict[str, Any]] = mapped_column(JSON)
    token_id: Mapped[str | None]
    address: Mapped[str | None]
