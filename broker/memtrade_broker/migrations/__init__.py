"""Builds and upgrades the database with Alembic."""

import functools
from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import Connection, inspect

from memtrade_broker.database import Database
from memtrade_protocol.errors import MemtradeError

ADVISORY_LOCK_ID = int.from_bytes(b"memtrade")
BACKUP_TABLE = "memtrade_backup"


def alembic_config(connection: Connection | None) -> Config:
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    return config


def migrate(database: Database, *, only_if_empty: bool = False) -> tuple[str | None, str]:
    """Bring the schema up to date. Returns its revisions before and after."""
    with database.explaining_failure(), database.begin(writes=True) as connection:
        lock_schema(database, connection)
        current, head = revision_of(connection, database.name), _revisions()[0]
        if current != head:
            if current is not None and only_if_empty:
                raise MemtradeError(
                    f"{database.name} is from an older Memtrade; "
                    "back it up and run `memtrade broker migrate`"
                )
            upgrade(connection, head)
        return current, head


def lock_schema(database: Database, connection: Connection) -> None:
    """Until the transaction ends. On SQLite, writing is lock enough."""
    database.lift_deadlines(connection)
    if not database.is_sqlite:
        connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({ADVISORY_LOCK_ID})")


def upgrade(connection: Connection, revision: str) -> None:
    command.upgrade(alembic_config(connection), revision)


def revision_of(connection: Connection, name: str) -> str | None:
    revision = MigrationContext.configure(connection).get_current_revision()
    if revision is not None:
        check_is_known(revision, name)
    elif inspect(connection).has_table(BACKUP_TABLE):
        raise MemtradeError(f"{name} is a backup; run `memtrade broker restore` to use it")
    return revision


def check_is_known(revision: str, name: str) -> None:
    if revision not in _revisions():
        raise MemtradeError(
            f"{name} was made by a newer Memtrade or by another program; "
            "upgrade Memtrade or choose another database"
        )


@functools.cache
def _revisions() -> list[str]:
    """The newest first."""
    scripts = ScriptDirectory.from_config(alembic_config(None))
    return [script.revision for script in scripts.walk_revisions()]
