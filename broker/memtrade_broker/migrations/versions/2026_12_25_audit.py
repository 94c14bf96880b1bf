"""The audit log, and an index of revoked tokens."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.create_table(
        "audit",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        sa.Column("created_us", sa.BigInteger(), nullable=False),
        sa.Column("action", sa.String(), nullable=False),
        sa.Column("outcome", sa.String(), nullable=False),
        sa.Column("refusal", sa.String()),
        sa.Column("subject_id", sa.String()),
        sa.Column("details", sa.JSON(), nullable=False),
        sa.Column("token_id", sa.String()),
        sa.Column("address", sa.String()),
        sa.PrimaryKeyConstraint("id", name="pk_audit"),
        sqlite_autoincrement=True,
    )
    op.create_index("ix_audit_created_us", "audit", ["created_us"])
    for column in ("token_id", "subject_id", "action"):
        op.create_index(f"ix_audit_{column}_id", "audit", [column, "id"])
    op.create_index("ix_tokens_revoked_us", "tokens", ["revoked_us"])
