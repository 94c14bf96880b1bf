"""Builds and upgrades the database with Alembic."""

from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import Connection

from memtrade_broker.database import Database
from memtrade_protocol.errors import MemtradeError

ADVISORY_LOCK_ID = int.from_bytes(b"memtrade")


def alembic_config(connection: Connection) -> Config:
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    return config


def migrate(database: Database, *, only_if_empty: bool = False) -> tuple[str | None, str]:
    """Bring the schema up to date. Returns its revisions before and after."""
    with database.explaining_failure(), database.begin(writes=True) as connection:
        if not database.is_sqlite:
            connection.exec_driver_sql("SET LOCAL lock_timeout = '10min'")
            connection.exec_driver_sql("SET LOCAL statement_timeout = '1h'")
            connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({ADVISORY_LOCK_ID})")
        config = alembic_config(connection)
        known = [script.revision for script in ScriptDirectory.from_config(config).walk_revisions()]
        current = MigrationContext.configure(connection).get_current_revision()
        if current is not None and current not in known:
            raise MemtradeError(
                f"{database.name} was made by a newer Memtrade or by another program; "
                "upgrade Memtrade or choose another database"
            )
        if current != known[0]:
            if current is not None and only_if_empty:
                raise MemtradeError(
                    f"{database.name} is from an older Memtrade; "
                    "back it up and run `memtrade broker migrate`"
                )
            command.upgrade(config, "head")
        return current, known[0]
