"""`memtrade swap status`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from memtrade_cli.flags import JsonOption
from memtrade_cli.output import print_json, print_line
from memtrade_cli.swap import server
from memtrade_cli.swap.report import print_status


def status(
    socket: Annotated[
        Path | None, typer.Option(metavar="PATH", help="Ask the `swap serve` that listens here.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Show where the pages are, how well they compress, and whether they are safe."""
    found = {"state": "serving"} | server.server_status(socket) if socket else _machines_swap()
    if as_json:
        print_json(found)
    elif found["state"] == "off":
        print_line("Swap on leased memory is off. Turn it on with `memtrade swap on SIZE`.")
    else:
        print_status(found)


def _machines_swap() -> dict[str, Any]:
    from memtrade_cli.swap import record

    if (state := record.load()) is None:
        return {"state": "off"}
    area = state.require_working()
    kernels = {"state": "on", "used_bytes": area.used_bytes, "priority": area.priority}
    return kernels | server.server_status(record.SOCKET)
