"""`memtrade broker backup` and `restore`."""

from pathlib import Path
from typing import Annotated

import typer

from memtrade_cli.extras import needs_extra
from memtrade_cli.flags import ConfigOption, JsonOption
from memtrade_cli.output import print_json, print_line

app = typer.Typer()

FileArgument = Annotated[Path, typer.Argument(metavar="FILE", show_default=False)]
DatabaseOption = Annotated[
    str | None,
    typer.Option(metavar="URL", help="A SQLite file or a PostgreSQL URL. Default: as for serve."),
]


@app.command()
def backup(
    file: FileArgument,
    database: DatabaseOption = None,
    force: Annotated[
        bool, typer.Option("--force", help="Replace FILE if it is an earlier backup.")
    ] = False,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Copy the market as it is at one instant to FILE. Brokers may go on serving."""
    with needs_extra("broker"):
        from memtrade_broker.backup.service import back_up
        from memtrade_broker.clock import to_datetime
        from memtrade_broker.settings import BrokerSettings

    label = back_up(BrokerSettings.load(config, database=database).database, file, overwrite=force)
    taken_at = to_datetime(label.taken_us)
    if as_json:
        print_json({"file": str(file), "taken_at": taken_at, "rows": label.row_count})
    else:
        print_line(f"Saved {label.row_count:,} rows as of {taken_at:%F %T} UTC to {file}.")
        print_line("Guard it: it holds the secrets of live grants.")


@app.command()
def restore(
    file: FileArgument,
    database: DatabaseOption = None,
    keep_leases: Annotated[
        bool,
        typer.Option(
            "--keep-leases", help="For a move. Safe only if no broker has run since the backup."
        ),
    ] = False,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Fill an empty database from a backup. Its leases end, and caches lease again."""
    with needs_extra("broker"):
        from memtrade_broker.backup import service
        from memtrade_broker.clock import to_datetime
        from memtrade_broker.settings import BrokerSettings

    settings = BrokerSettings.load(config, database=database)
    name, label, ended_leases = service.restore(settings, file, keep_leases=keep_leases)
    taken_at = to_datetime(label.taken_us)
    if as_json:
        counts = {"rows": label.row_count, "ended_leases": ended_leases}
        print_json({"database": name, "taken_at": taken_at} | counts)
        return
    print_line(f"Restored {label.row_count:,} rows as of {taken_at:%F %T} UTC to {name}.")
    if not keep_leases:
        print_line(f"Leases ended, and billed up to then: {ended_leases:,}.")
        print_line("Revoke again any token revoked since, and record later deposits and payouts.")
