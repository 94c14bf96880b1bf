"""`memtrade demo`."""

from contextlib import ExitStack
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from memtrade_cli import output
from memtrade_cli.extras import require_market_extras
from memtrade_cli.flags import JsonOption
from memtrade_cli.interrupts import interrupt_on_termination
from memtrade_protocol.errors import InvalidInput
from memtrade_protocol.units import parse_duration

app = typer.Typer()


class Protection(StrEnum):
    encrypt = "encrypt"
    integrity = "integrity"
    none = "none"


@app.command()
def demo(
    trace: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Replay these keys: cache2k binary, ARC, CSV or one per line; may be compressed.",
        ),
    ] = None,
    key_column: Annotated[
        str | None,
        typer.Option(
            metavar="COLUMN",
            help="The trace's key column, if not headed `key`: a header, or a position from 1.",
        ),
    ] = None,
    time_limit: Annotated[
        str, typer.Option(metavar="DURATION", help="Stop the workload after this long.")
    ] = "20s",
    protection: Annotated[
        Protection, typer.Option(help="Try `none` to see what a producer could read without it.")
    ] = Protection.encrypt,
    as_json: JsonOption = False,
) -> None:
    """See the whole story on this machine: lease, cache, take memory back, settle up."""
    require_market_extras()
    from memtrade_cli.demo.narrator import Narrator
    from memtrade_cli.demo.story import run_demo
    from memtrade_cli.demo.workload import generated_workload, traced_workload

    if (limit_seconds := parse_duration(time_limit)) == 0:
        raise InvalidInput("a time limit of 0 leaves nothing to show; give one like 20s")
    if key_column and not trace:
        raise InvalidInput("--key-column describes a trace; add --trace FILE")
    with interrupt_on_termination(), ExitStack() as files:
        workload = (
            files.enter_context(traced_workload(trace, key_column))
            if trace
            else generated_workload()
        )
        report = run_demo(workload, limit_seconds, protection.value, Narrator(quiet=as_json))
    if as_json:
        output.print_json(report)
