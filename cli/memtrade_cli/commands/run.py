"""`memtrade run`: a program with some of its memory here, and the rest on leased swap."""

import contextlib
import subprocess
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from memtrade_cli import lease_options as options
from memtrade_cli.commands import swap_on
from memtrade_cli.connection import chosen_zone, connect
from memtrade_cli.flags import (
    AllowHttpOption,
    CaFileOption,
    ConfigOption,
    TokenOption,
    UrlOption,
)
from memtrade_cli.output import print_error, print_line
from memtrade_cli.swap import foreground
from memtrade_cli.swap import options as swap_options
from memtrade_cli.transports import Transport, TransportOption
from memtrade_protocol import units
from memtrade_protocol.errors import InvalidInput, MemtradeError

MIN_LOCAL_BYTES = units.MIB
MAX_LOCAL_BYTES = 1 << 50

app = typer.Typer()


@app.command(context_settings={"allow_interspersed_args": False})
def run(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="What to run.")],
    local: Annotated[
        str, typer.Option(metavar="SIZE", help="The memory that it may use on this machine.")
    ],
    swap: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Turn this much swap on until the command ends."),
    ] = None,
    user: Annotated[
        str | None, typer.Option(metavar="NAME", help="Run the command as this user.")
    ] = None,
    durability: swap_options.DurabilityOption = None,
    pool: swap_on.PoolOption = None,
    spill: swap_options.SpillOption = "auto",
    transport: TransportOption = Transport.auto,
    zone: options.ZoneOption = None,
    max_price: options.MaxPriceOption = None,
    url: UrlOption = None,
    token: TokenOption = None,
    allow_http: AllowHttpOption = False,
    ca_file: CaFileOption = None,
    config: ConfigOption = None,
) -> None:
    """Run a program with --local memory here and the rest on leased swap.

    It uses the swap of `memtrade swap on`, or one of its own with --swap. Either is machine-wide.
    Signals and the exit status are passed on.
    """
    from memtrade_cli.swap import confinement, machine, switch

    local_bytes = _parse_local(local)
    if refusal := foreground.why_not_runnable(command[0]):
        print_error(refusal[1])
        raise typer.Exit(refusal[0])
    if account := options.if_given(confinement.find_user, user):
        machine.require_root("--user")
    flags = {"durability": durability, "pool": pool, "zone": zone, "max_price": max_price}
    flags["transport"] = transport.tier
    settings = None
    if swap is None:
        _refuse_swap_flags(flags | {"spill": None if spill == "auto" else spill})
        _require_swap()
    else:
        flags["zone"] = chosen_zone(zone, config)
        store = swap_on.swap_store(swap, config, spill=spill, name="run", **flags)
        switch.require_machine("--swap")
        with connect(url, token, config, allow_http=allow_http or None, ca_file=ca_file) as broker:
            settings = swap_on.swap_settings(broker, store)
    confinement.require_memory_controller()
    confinement.require_swappiness()
    environment = confinement.environment_for(account)
    with _own_swap(settings), confinement.confinement(local_bytes, account) as place:
        try:
            status = foreground.run_to_end([*place.wrapper, *command], environment, place.enter)
        except OSError as error:
            print_error(f"cannot run {command[0]} ({error.strerror}); check its mode and format")
            status = foreground.NOT_EXECUTABLE_STATUS
        except subprocess.SubprocessError as error:
            raise MemtradeError(
                "cannot put the command in its cgroup, or change its user; run this as root"
            ) from error
    raise typer.Exit(status)


def _parse_local(local: str) -> int:
    if not MIN_LOCAL_BYTES <= (local_bytes := units.parse_size(local)) <= MAX_LOCAL_BYTES:
        raise InvalidInput(f"--local cannot be {local}; give 1MiB or more, such as 512MiB")
    return local_bytes


def _refuse_swap_flags(flags: dict[str, str | None]) -> None:
    if given := [name.replace("_", "-") for name, value in flags.items() if value is not None]:
        raise InvalidInput(f"--{given[0]} describes a new swap; add --swap SIZE, or leave it out")


def _require_swap() -> None:
    from memtrade_cli.swap import record

    if (state := record.load()) is None:
        raise MemtradeError("no leased swap is on; add --swap SIZE, or run `memtrade swap on SIZE`")
    state.require_working()
    if state.run and state.run.is_running:
        raise MemtradeError(
            f"the swap that is on ends with another run (pid {state.run.pid}); "
            "to share one, use `memtrade swap on`"
        )


@contextlib.contextmanager
def _own_swap(settings: dict[str, Any] | None) -> Iterator[None]:
    """Says what it does on standard error, since standard output is the command's."""
    from memtrade_cli.swap import switch

    if settings is None:
        yield
        return
    ready = switch.turn_on(settings, swap_on.DEFAULT_PRIORITY, for_run=True)
    try:
        print_line(f"{swap_on.describe_on(ready)} Swap is machine-wide.", stderr=True)
        yield
    finally:
        try:
            outcome = switch.turn_off(for_run=True)
        except MemtradeError as error:  # The exit status stays the command's.
            print_error(str(error))
        else:
            if outcome and (outcome.had_died or outcome.lost_bytes):
                print_line(swap_on.describe_off(outcome), stderr=True)
