"""What a fleet adds to its database: measured bytes for each row, times the rows of a day."""

from sqlalchemy import func, select, text

from benchmarks.figures import Figure
from memtrade_broker.clock import to_us
from memtrade_broker.forecast.outlook import DAY_STEPS, HISTORY_STEPS
from memtrade_broker.market import Market
from memtrade_broker.reports import memory, retention
from memtrade_broker.tables import EntryRow, GrantRow, LeaseRow, Table

DAY_SECONDS = 86_400
MEASURED_SAMPLINGS = 4
ENTRIES_PER_SETTLEMENT = 3
FLEET_TABLES = ("producers", "histories", "tokens", "memory_samples")


def table_bytes(market: Market) -> dict[str, int]:
    with market.transaction("read") as tx:
        return {
            name: tx.session.execute(select(func.pg_total_relation_size(name))).scalar_one()
            for name in Table.metadata.tables
        }


def counters(market: Market) -> tuple[int, int, int]:
    """Bytes of write-ahead log, updates of producers, and those that wrote to no index."""
    query = text(
        "SELECT (pg_current_wal_insert_lsn() - '0/0')::bigint, n_tup_upd, n_tup_hot_upd "
        "FROM pg_stat_user_tables WHERE relname = 'producers'"
    )
    with market.transaction("read") as tx:
        log_bytes, updates, in_place = tx.session.execute(query).one()
    return log_bytes, updates, in_place


def figures(market: Market, before: dict[str, int], short_leases: int) -> list[Figure]:
    settings, after = market.settings, table_bytes(market)
    with market.transaction("read") as tx:
        entries = tx.session.execute(select(func.count()).select_from(EntryRow)).scalar_one()
        standing = select(func.count(GrantRow.id)).join(LeaseRow)
        grants = tx.session.execute(standing).scalar_one()
    for _ in range(MEASURED_SAMPLINGS):
        with market.transaction("rows") as tx:
            memory.sample(tx, tx.now_us)
    sampled_bytes = table_bytes(market)["memory_samples"] - after["memory_samples"]
    first_day, settled = (
        _samplings_kept(days, settings.sample_interval) * sampled_bytes / MEASURED_SAMPLINGS
        for days in (1, 60)
    )
    history_bytes = before["histories"] * DAY_STEPS / HISTORY_STEPS
    settlements = grants * DAY_SECONDS / settings.settle_interval
    ledger_bytes = settlements * ENTRIES_PER_SETTLEMENT * after["ledger"] / entries
    lease_bytes = sum(after[name] - before[name] for name in after if name not in FLEET_TABLES)
    return [
        Figure(
            "database growth on the first day, MB",
            (first_day + history_bytes + ledger_bytes) / 1e6,
            f"samples {first_day / 1e6:.0f}, level at {settled / 1e6:.0f} after a month; "
            f"histories {history_bytes / 1e6:.0f}, level at {before['histories'] / 1e6:.0f} "
            f"after 13 days; ledger {ledger_bytes / 1e6:.0f} for {grants:,} grants, without end",
        ),
        Figure("and for each short lease, kB", lease_bytes / short_leases / 1e3),
    ]


def _samplings_kept(days: int, interval_seconds: float) -> int:
    interval_us, end_us = to_us(interval_seconds), to_us(days * DAY_SECONDS)
    return sum(
        retention.MEMORY.expires_us(at_us, at_us - interval_us, interval_us) > end_us
        for at_us in range(interval_us, end_us + 1, interval_us)
    )
