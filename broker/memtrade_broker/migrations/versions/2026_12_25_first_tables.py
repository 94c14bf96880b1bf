"""The first tables."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

SERIAL = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    _create_accounts()
    _create_events()
    _create_ledger()
    _create_market()
    _create_zones()
    _create_prices()
    _create_leases()
    _create_producers()
    _create_fabric_members()
    _create_seats()
    _create_histories()
    _create_tokens()
    _create_grants()
    _create_attachments()
    _create_awaited_versions()
    _create_latencies()
    _create_replies()
    op.execute("INSERT INTO market VALUES (1, 0, 0, 0, 0, 0)")
    _make_ledger_append_only()


def _make_ledger_append_only() -> None:
    if op.get_bind().dialect.name == "sqlite":
        for action in ("update", "delete"):
            op.execute(
                f"CREATE TRIGGER ledger_no_{action} BEFORE {action} ON ledger "
                "BEGIN SELECT RAISE(ABORT, 'the ledger is append-only'); END"
            )
        return
    op.execute(
        "CREATE FUNCTION ledger_refuse_change() RETURNS trigger LANGUAGE plpgsql "
        "AS $$ BEGIN RAISE EXCEPTION 'the ledger is append-only'; END $$"
    )
    op.execute(
        "CREATE TRIGGER ledger_no_change BEFORE UPDATE OR DELETE OR TRUNCATE ON ledger "
        "EXECUTE FUNCTION ledger_refuse_change()"
    )


def _create_accounts() -> None:
    op.create_table(
        "accounts",
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("name", sa.String(), nullable=False),
        sa.Column("balance_nanousd", sa.BigInteger(), nullable=False),
        sa.Column("held_nanousd", sa.BigInteger(), nullable=False),
        sa.Column("spent_nanousd", sa.BigInteger(), nullable=False),
        sa.Column("earned_nanousd", sa.BigInteger(), nullable=False),
        sa.Column("producers_paused", sa.Boolean(), nullable=False),
        sa.Column("created_us", sa.BigInteger(), nullable=False),
        sa.CheckConstraint(
            "balance_nanousd >= 0 AND held_nanousd >= 0", name="ck_accounts_not_overdrawn"
        ),
        sa.PrimaryKeyConstraint("id", name="pk_accounts"),
    )


def _create_events() -> None:
    op.create_table(
        "events",
        sa.Column("id", SERIAL, nullable=False),
        sa.Column("type", sa.String(), nullable=False),
        sa.Column("consumer_account_id", sa.String(), nullable=True),
        sa.Column("producer_account_id", sa.String(), nullable=True),
        sa.Column("lease_id", sa.String(), nullable=True),
        sa.Column("producer_id", sa.String(), nullable=True),
        sa.Column("data", sa.JSON(), nullable=False),
        sa.Column("created_us", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_events"),
        sqlite_autoincrement=True,
    )
    op.create_index("ix_events_consumer_account_id_id", "events", ["consumer_account_id", "id"])
    op.create_index("ix_events_created_us", "events", ["created_us"])
    op.create_index("ix_events_lease_id_id", "events", ["lease_id", "id"])
    op.create_index("ix_events_producer_account_id_id", "events", ["producer_account_id", "id"])


def _create_ledger() -> None:
    op.create_table(
        "ledger",
        sa.Column("id", SERIAL, nullable=False),
        sa.Column("transfer_id", sa.String(), nullable=False),
        sa.Column("kind", sa.String(), nullable=False),
        sa.Column("account_id", sa.String(), nullable=True),
        sa.Column("book", sa.String(), nullable=False),
        sa.Column("amount_nanousd", sa.BigInteger(), nullable=False),
        sa.Column("lease_id", sa.String(), nullable=True),
        sa.Column("producer_id", sa.String(), nullable=True),
        sa.Column("memo", sa.String(), nullable=True),
        sa.Column("created_us", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_ledger"),
    )
    op.create_index("ix_ledger_account_id_id", "ledger", ["account_id", "id"])
    op.create_index("ix_ledger_lease_id_id", "ledger", ["lease_id", "id"])


def _create_market() -> None:
    op.create_table(
        "market",
        sa.Column("id", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("revision", sa.BigInteger(), nullable=False),
        sa.Column("up_since_us", sa.BigInteger(), nullable=False),
        sa.Column("up_until_us", sa.BigInteger(), nullable=False),
        sa.Column("chores_us", sa.BigInteger(), nullable=False),
        sa.Column("all_heard_us", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_market"),
    )


def _create_zones() -> None:
    op.create_table(
        "zones",
        sa.Column("zone", sa.String(), nullable=False),
        sa.Column("price_nanousd_per_gib_hour", sa.BigInteger(), nullable=False),
        sa.Column("priced_us", sa.BigInteger(), nullable=False),
        sa.Column("setup", sa.String(), nullable=True),
        sa.Column("memory", sa.JSON(), nullable=False),
        sa.Column("requests", sa.JSON(), nullable=False),
        sa.Column("spot_nanousd_per_gib_hour", sa.BigInteger(), nullable=False),
        sa.Column("spot_us", sa.BigInteger(), nullable=True),
        sa.Column("spot_error", sa.String(), nullable=True),
        sa.PrimaryKeyConstraint("zone", name="pk_zones"),
    )


def _create_prices() -> None:
    op.create_table(
        "prices",
        sa.Column("id", SERIAL, nullable=False),
        sa.Column("zone", sa.String(), nullable=False),
        sa.Column("price_nanousd_per_gib_hour", sa.BigInteger(), nullable=False),
        sa.Column("spot_nanousd_per_gib_hour", sa.BigInteger(), nullable=False),
        sa.Column("created_us", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_prices"),
        sqlite_autoincrement=True,
    )
    op.create_index("ix_prices_zone_id", "prices", ["zone", "id"])


def _create_leases() -> None:
    op.create_table(
        "leases",
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("account_id", sa.String(), nullable=False),
        sa.Column("name", sa.String(), nullable=True),
        sa.Column("state", sa.String(), nullable=False),
        sa.Column("end_reason", sa.String(), nullable=True),
        sa.Column("version", sa.BigInteger(), nullable=False),
        sa.Column("revision", sa.BigInteger(), nullable=False),
        sa.Column("kind", sa.String(), nullable=False),
        sa.Column("tier", sa.String(), nullable=True),
        sa.Column("fabrics", sa.JSON(), nullable=False),
        sa.Column("zone", sa.String(), nullable=False),
        sa.Column("slabs", sa.BigInteger(), nullable=False),
        sa.Column("min_slabs", sa.BigInteger(), nullable=False),
        sa.Column("spread", sa.BigInteger(), nullable=False),
        sa.Column("durability", sa.String(), nullable=True),
        sa.Column("risk", sa.Double(), nullable=True),
        sa.Column("weights", sa.JSON(), nullable=False),
        sa.Column("max_latency_ms", sa.Double(), nullable=True),
        sa.Column("bandwidth", sa.BigInteger(), nullable=True),
        sa.Column("max_price_nanousd_per_gib_hour", sa.BigInteger(), nullable=True),
        sa.Column("term_us", sa.BigInteger(), nullable=False),
        sa.Column("auto_renew", sa.Boolean(), nullable=False),
        sa.Column("price_nanousd_per_gib_hour", sa.BigInteger(), nullable=False),
        sa.Column("held_nanousd", sa.BigInteger(), nullable=False),
        sa.Column("spent_nanousd", sa.BigInteger(), nullable=False),
        sa.Column("avoided_until_us", sa.JSON(), nullable=False),
        sa.Column("created_us", sa.BigInteger(), nullable=False),
        sa.Column("expires_us", sa.BigInteger(), nullable=False),
        sa.Column("renews_us", sa.BigInteger(), nullable=False),
        sa.Column("settled_us", sa.BigInteger(), nullable=False),
        sa.Column("ended_us", sa.BigInteger(), nullable=True),
        sa.Column("waiting_since_us", sa.BigInteger(), nullable=True),
        sa.Column("failed_searches", sa.BigInteger(), nullable=False),
        sa.Column("retry_us", sa.BigInteger(), nullable=False),
        sa.Column("seen_free_slabs", sa.BigInteger(), nullable=False),
        sa.Column("seen_sellers", sa.BigInteger(), nullable=False),
        sa.Column("due_us", sa.BigInteger(), nullable=True),
        sa.Column("shared_name", sa.String(), nullable=True),
        sa.Column("linger_us", sa.BigInteger(), nullable=True),
        sa.Column("attended_us", sa.BigInteger(), nullable=False),
        sa.Column("partitions", sa.Text(), nullable=True),
        sa.CheckConstraint("held_nanousd >= 0", name="ck_leases_not_overdrawn"),
        sa.ForeignKeyConstraint(["account_id"], ["accounts.id"], name="fk_leases_account_id"),
        sa.PrimaryKeyConstraint("id", name="pk_leases"),
        sa.UniqueConstraint("account_id", "shared_name", name="uq_leases_account_id_shared_name"),
    )
    op.create_index("ix_leases_account_id_id", "leases", ["account_id", "id"])
    op.create_index("ix_leases_due_us", "leases", ["due_us"])
    op.create_index("ix_leases_revision", "leases", ["revision"])
    op.create_index("ix_leases_waiting_since_us", "leases", ["waiting_since_us"])


def _create_producers() -> None:
    op.create_table(
        "producers",
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("account_id", sa.String(), nullable=False),
        sa.Column("name", sa.String(), nullable=False),
        sa.Column("zone", sa.String(), nullable=False),
        sa.Column("address", sa.String(), nullable=False),
        sa.Column("state", sa.String(), nullable=False),
        sa.Column("version", sa.BigInteger(), nullable=False),
        sa.Column("revision", sa.BigInteger(), nullable=False),
        sa.Column("created_us", sa.BigInteger(), nullable=False),
        sa.Column("was_drained", sa.Boolean(), nullable=False),
        sa.Column("is_paused", sa.Boolean(), nullable=False),
        sa.Column("heard_us", sa.BigInteger(), nullable=False),
        sa.Column("last_heartbeat_us", sa.BigInteger(), nullable=True),
        sa.Column("acknowledged_version", sa.BigInteger(), nullable=False),
        sa.Column("serves_slabs", sa.Boolean(), nullable=False),
        sa.Column("serves_redis", sa.Boolean(), nullable=False),
        sa.Column("fabrics", sa.JSON(), nullable=False),
        sa.Column("capacity_bytes", sa.BigInteger(), nullable=False),
        sa.Column("owner_bytes", sa.BigInteger(), nullable=False),
        sa.Column("headroom_bytes", sa.BigInteger(), nullable=False),
        sa.Column("silo_bytes", sa.BigInteger(), nullable=False),
        sa.Column("harvested_bytes", sa.BigInteger(), nullable=False),
        sa.Column("is_observing", sa.Boolean(), nullable=False),
        sa.Column("floor_nanousd_per_gib_hour", sa.BigInteger(), nullable=False),
        sa.Column("lendable_slabs", sa.BigInteger(), nullable=False),
        sa.Column("cpu_idle", sa.Double(), nullable=False),
        sa.Column("bandwidth", sa.BigInteger(), nullable=False),
        sa.Column("traffic", sa.BigInteger(), nullable=False),
        sa.Column("history", sa.Text(), nullable=False),
        sa.Column("forecast", sa.LargeBinary(), nullable=True),
        sa.Column("sellable_slabs", sa.BigInteger(), nullable=False),
        sa.Column("leased_slabs", sa.BigInteger(), nullable=False),
        sa.Column("reserved_bandwidth", sa.BigInteger(), nullable=False),
        sa.Column("track_record", sa.Text(), nullable=False),
        sa.Column("earned_nanousd", sa.BigInteger(), nullable=False),
        sa.Column("selling_zone", sa.String(), nullable=True),
        sa.Column("free_slabs", sa.BigInteger(), nullable=False),
        sa.Column("availability", sa.Double(), nullable=False),
        sa.Column("spare_bandwidth", sa.BigInteger(), nullable=False),
        sa.Column("reputation", sa.Double(), nullable=False),
        sa.Column("cost", sa.Double(), nullable=False),
        sa.ForeignKeyConstraint(["account_id"], ["accounts.id"], name="fk_producers_account_id"),
        sa.PrimaryKeyConstraint("id", name="pk_producers"),
    )
    op.create_index("ix_producers_account_id", "producers", ["account_id"])
    op.create_index("ix_producers_revision", "producers", ["revision"])
    op.create_index(
        "ix_producers_selling_zone_availability", "producers", ["selling_zone", "availability"]
    )
    op.create_index("ix_producers_selling_zone_cost", "producers", ["selling_zone", "cost"])
    op.create_index("ix_producers_selling_zone_cpu_idle", "producers", ["selling_zone", "cpu_idle"])
    op.create_index(
        "ix_producers_selling_zone_free_slabs", "producers", ["selling_zone", "free_slabs"]
    )
    op.create_index(
        "ix_producers_selling_zone_reputation", "producers", ["selling_zone", "reputation"]
    )
    op.create_index(
        "ix_producers_selling_zone_spare_bandwidth",
        "producers",
        ["selling_zone", "spare_bandwidth"],
    )
    op.create_index("ix_producers_state_zone", "producers", ["state", "zone"])
    if op.get_bind().dialect.name == "postgresql":
        # Every heartbeat rewrites a row. With room in its page, and its forecast kept elsewhere,
        # that copies little and writes to no index.
        op.execute("ALTER TABLE producers SET (fillfactor = 50, toast_tuple_target = 1024)")


def _create_fabric_members() -> None:
    op.create_table(
        "fabric_members",
        sa.Column("producer_id", sa.String(), nullable=False),
        sa.Column("fabric", sa.String(), nullable=False),
        sa.Column("scope", sa.String(), nullable=False),
        sa.Column("zone", sa.String(), nullable=False),
        sa.Column("tier", sa.String(), nullable=False),
        sa.Column("is_bounded", sa.Boolean(), nullable=False),
        sa.ForeignKeyConstraint(
            ["producer_id"], ["producers.id"], name="fk_fabric_members_producer_id"
        ),
        sa.PrimaryKeyConstraint("producer_id", "fabric", name="pk_fabric_members"),
    )
    op.create_index(
        "ix_fabric_members_fabric_scope_zone_producer_id",
        "fabric_members",
        ["fabric", "scope", "zone", "producer_id"],
    )


def _create_histories() -> None:
    op.create_table(
        "histories",
        sa.Column("producer_id", sa.String(), nullable=False),
        sa.Column("free_mib", sa.LargeBinary(), nullable=False),
        sa.Column("forecast_mib", sa.LargeBinary(), nullable=False),
        sa.Column("extended_us", sa.BigInteger(), nullable=False),
        sa.Column("tuned_us", sa.BigInteger(), nullable=True),
        sa.Column("due_us", sa.BigInteger(), nullable=True),
        sa.ForeignKeyConstraint(["producer_id"], ["producers.id"], name="fk_histories_producer_id"),
        sa.PrimaryKeyConstraint("producer_id", name="pk_histories"),
    )
    op.create_index("ix_histories_due_us", "histories", ["due_us"])
    op.create_index("ix_histories_extended_us", "histories", ["extended_us"])


def _create_tokens() -> None:
    op.create_table(
        "tokens",
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("account_id", sa.String(), nullable=False),
        sa.Column("role", sa.String(), nullable=False),
        sa.Column("name", sa.String(), nullable=True),
        sa.Column("producer_id", sa.String(), nullable=True),
        sa.Column("secret_hash", sa.String(), nullable=False),
        sa.Column("created_us", sa.BigInteger(), nullable=False),
        sa.Column("revoked_us", sa.BigInteger(), nullable=True),
        sa.ForeignKeyConstraint(["account_id"], ["accounts.id"], name="fk_tokens_account_id"),
        sa.PrimaryKeyConstraint("id", name="pk_tokens"),
        sa.UniqueConstraint("secret_hash", name="uq_tokens_secret_hash"),
    )
    op.create_index("ix_tokens_account_id", "tokens", ["account_id"])


def _create_grants() -> None:
    op.create_table(
        "grants",
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("lease_id", sa.String(), nullable=False),
        sa.Column("producer_id", sa.String(), nullable=False),
        sa.Column("zone", sa.String(), nullable=False),
        sa.Column("address", sa.String(), nullable=False),
        sa.Column("secret", sa.String(), nullable=False),
        sa.Column("meter", sa.Text(), nullable=False),
        sa.Column("bandwidth", sa.BigInteger(), nullable=False),
        sa.Column("commission_ppm", sa.BigInteger(), nullable=False),
        sa.Column("paid_nanousd", sa.BigInteger(), nullable=False),
        sa.Column("is_priced_out", sa.Boolean(), nullable=False),
        sa.Column("fabric", sa.String(), nullable=True),
        sa.Column("tier_in_use", sa.String(), nullable=True),
        sa.Column("port", sa.BigInteger(), nullable=True),
        sa.Column("tls", sa.Boolean(), nullable=False),
        sa.Column("certificate", sa.Text(), nullable=True),
        sa.ForeignKeyConstraint(["lease_id"], ["leases.id"], name="fk_grants_lease_id"),
        sa.ForeignKeyConstraint(["producer_id"], ["producers.id"], name="fk_grants_producer_id"),
        sa.PrimaryKeyConstraint("id", name="pk_grants"),
        sa.UniqueConstraint("lease_id", "producer_id", name="uq_grants_lease_id_producer_id"),
    )
    op.create_index("ix_grants_producer_id", "grants", ["producer_id"])


def _create_attachments() -> None:
    op.create_table(
        "attachments",
        sa.Column("lease_id", sa.String(), nullable=False),
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("until_us", sa.BigInteger(), nullable=False),
        sa.ForeignKeyConstraint(["lease_id"], ["leases.id"], name="fk_attachments_lease_id"),
        sa.PrimaryKeyConstraint("lease_id", "id", name="pk_attachments"),
    )
    op.create_index("ix_attachments_lease_id_until_us", "attachments", ["lease_id", "until_us"])


def _create_awaited_versions() -> None:
    op.create_table(
        "awaited_versions",
        sa.Column("lease_id", sa.String(), nullable=False),
        sa.Column("producer_id", sa.String(), nullable=False),
        sa.Column("version", sa.BigInteger(), nullable=False),
        sa.ForeignKeyConstraint(["lease_id"], ["leases.id"], name="fk_awaited_versions_lease_id"),
        sa.ForeignKeyConstraint(
            ["producer_id"], ["producers.id"], name="fk_awaited_versions_producer_id"
        ),
        sa.PrimaryKeyConstraint("lease_id", "producer_id", "version", name="pk_awaited_versions"),
    )
    op.create_index("ix_awaited_versions_producer_id", "awaited_versions", ["producer_id"])


def _create_latencies() -> None:
    op.create_table(
        "latencies",
        sa.Column("account_id", sa.String(), nullable=False),
        sa.Column("producer_id", sa.String(), nullable=False),
        sa.Column("zone", sa.String(), nullable=False),
        sa.Column("round_trip_ms", sa.Double(), nullable=False),
        sa.Column("measured_us", sa.BigInteger(), nullable=False),
        sa.ForeignKeyConstraint(["account_id"], ["accounts.id"], name="fk_latencies_account_id"),
        sa.ForeignKeyConstraint(["producer_id"], ["producers.id"], name="fk_latencies_producer_id"),
        sa.PrimaryKeyConstraint("account_id", "producer_id", name="pk_latencies"),
    )
    op.create_index(
        "ix_latencies_account_id_zone_round_trip_ms",
        "latencies",
        ["account_id", "zone", "round_trip_ms"],
    )
    op.create_index("ix_latencies_zone_measured_us", "latencies", ["zone", "measured_us"])


def _create_seats() -> None:
    op.create_table(
        "seats",
        sa.Column("zone", sa.String(), nullable=False),
        sa.Column("number", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("producer_id", sa.String(), nullable=True),
        sa.ForeignKeyConstraint(["producer_id"], ["producers.id"], name="fk_seats_producer_id"),
        sa.PrimaryKeyConstraint("zone", "number", name="pk_seats"),
    )
    op.create_index("ix_seats_producer_id_zone_number", "seats", ["producer_id", "zone", "number"])


def _create_replies() -> None:
    op.create_table(
        "replies",
        sa.Column("token_id", sa.String(), nullable=False),
        sa.Column("key", sa.String(), nullable=False),
        sa.Column("request_hash", sa.String(), nullable=False),
        sa.Column("body", sa.Text(), nullable=False),
        sa.Column("created_us", sa.BigInteger(), nullable=False),
        sa.ForeignKeyConstraint(["token_id"], ["tokens.id"], name="fk_replies_token_id"),
        sa.PrimaryKeyConstraint("token_id", "key", name="pk_replies"),
    )
    op.create_index("ix_replies_created_us", "replies", ["created_us"])
