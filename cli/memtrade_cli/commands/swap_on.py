"""`memtrade swap on` and `off`, and what `memtrade run` shares with them."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from memtrade_cli import lease_options as options
from memtrade_cli.connection import chosen_zone, connect
from memtrade_cli.flags import (
    AllowHttpOption,
    CaFileOption,
    ConfigOption,
    JsonOption,
    TokenOption,
    UrlOption,
)
from memtrade_cli.output import print_json, print_line
from memtrade_cli.swap import options as swap_options
from memtrade_cli.swap import server
from memtrade_cli.transports import Transport, TransportOption
from memtrade_protocol import units
from memtrade_protocol.client import BrokerClient
from memtrade_protocol.errors import InvalidInput

if TYPE_CHECKING:
    from memtrade_cli.swap.switch import TurnedOff

# Above disks (negative) and distributions' own zram (100).
DEFAULT_PRIORITY = 1000
MAX_PRIORITY = 32_767
MIN_SIZE_BYTES = units.MIB
POOL_SHARE = 1 / 16
MAX_DEFAULT_POOL_BYTES = 256 * units.MIB
SHUTDOWN_WAIT_SECONDS = 300.0

PoolOption = Annotated[
    str | None,
    typer.Option(
        metavar="SIZE",
        help="Keep this much of the newest pages here, compressed. "
        "Default: a sixteenth of the swap, up to 256MiB.",
    ),
]


def swap_store(size: str, config: Path | None, *, pool: str | None, **flags: Any) -> dict[str, Any]:
    options.parse_slabs(size)
    if (size_bytes := units.parse_size(size)) < MIN_SIZE_BYTES:
        raise InvalidInput(f"swap cannot be {size}; ask for 1MiB or more")
    usual_pool_bytes = min(int(size_bytes * POOL_SHARE), MAX_DEFAULT_POOL_BYTES)
    pool_size = usual_pool_bytes if pool is None else pool
    store = server.store_settings(size, config, pool=pool_size, **flags)
    request = store["request"]
    if "tier" not in request:
        # It would prefer this machine's own producer, whose slabs go just when swap is needed.
        request["fabrics"] = [fabric for fabric in request["fabrics"] if fabric["kind"] != "host"]
    return store


def swap_settings(broker: BrokerClient, store: dict[str, Any]) -> dict[str, Any]:
    from memtrade_cli.swap import record

    settings = server.server_settings(broker, store, record.SOCKET, as_swap=True, device=True)
    return settings | {"stops_on_hangup": False}


def on(
    size: Annotated[str, typer.Argument(metavar="SIZE", help="Of the swap, such as 2GiB.")],
    durability: swap_options.DurabilityOption = None,
    pool: PoolOption = None,
    remote: swap_options.RemoteOption = None,
    spill: swap_options.SpillOption = "auto",
    compress: swap_options.CompressOption = True,
    prefetch: swap_options.PrefetchOption = True,
    priority: Annotated[
        int, typer.Option(min=0, max=MAX_PRIORITY, help="The kernel fills higher ones first.")
    ] = DEFAULT_PRIORITY,
    transport: TransportOption = Transport.auto,
    timeout: swap_options.TimeoutOption = None,
    patience: swap_options.PatienceOption = None,
    duration: swap_options.DurationOption = None,
    name: swap_options.NameOption = "swap",
    zone: options.ZoneOption = None,
    risk: options.RiskOption = None,
    max_price: options.MaxPriceOption = None,
    max_latency: options.MaxLatencyOption = None,
    bandwidth: options.BandwidthOption = None,
    weight: options.WeightOption = None,
    queue: swap_options.QueueOption = None,
    as_json: JsonOption = False,
    url: UrlOption = None,
    token: TokenOption = None,
    allow_http: AllowHttpOption = False,
    ca_file: CaFileOption = None,
    config: ConfigOption = None,
) -> None:
    """Lease memory and make it swap for the whole machine. Needs root.

    It stays on, and is billed, until `memtrade swap off` or a shutdown.
    """
    from memtrade_cli.swap import switch

    store = swap_store(
        size,
        config,
        durability=durability,
        pool=pool,
        remote=remote,
        spill=spill,
        compress=compress,
        prefetch=prefetch,
        transport=transport.value,
        timeout=timeout,
        patience=patience,
        duration=duration,
        name=name,
        zone=chosen_zone(zone, config),
        risk=risk,
        max_price=max_price,
        max_latency=max_latency,
        bandwidth=bandwidth,
        weight=weight,
        queue=queue,
    )
    switch.require_machine("turning swap on")
    with connect(url, token, config, allow_http=allow_http or None, ca_file=ca_file) as broker:
        settings = swap_settings(broker, store)
    ready = switch.turn_on(settings, priority)
    if as_json:
        print_json(ready)
    else:
        print_line(describe_on(ready))
        print_line(
            "Swap is machine-wide: any program's pages may go there until `memtrade swap off`."
        )


def off(
    force: Annotated[
        bool, typer.Option("--force", help="Give up the pages whose producers cannot be reached.")
    ] = False,
    as_json: JsonOption = False,
    from_unit: Annotated[bool, typer.Option("--from-unit", hidden=True)] = False,
) -> None:
    """Bring every page home and release the lease. Needs root.

    If the pages would not fit in memory, or cannot be reached, the swap stays on.
    """
    from memtrade_cli.swap import record, switch

    outcome = None
    if record.DIRECTORY.exists():
        switch.require_machine("turning swap off")
        wait_seconds = SHUTDOWN_WAIT_SECONDS if from_unit else 0
        outcome = switch.turn_off(wait_seconds, force=force or from_unit, from_unit=from_unit)
    if as_json:
        print_json(
            {"state": "off", "was_on": outcome is not None} | (vars(outcome) if outcome else {})
        )
    else:
        print_line(describe_off(outcome))


def describe_on(ready: dict[str, Any]) -> str:
    return (
        f"Swapping to {ready['device']}: {units.format_size(ready['size_bytes'])} "
        f"on lease {ready['lease_id']} ({ready['durability']})."
    )


def describe_off(outcome: "TurnedOff | None") -> str:
    if outcome is None:
        return "Swap on leased memory is already off."
    said = f"Swap is off, and {units.format_size(outcome.returned_bytes)} came home."
    if outcome.had_died:
        said = "Swap is off. Its server had died, so its lease runs until it expires."
    if outcome.lost_bytes:
        lost = units.format_size(outcome.lost_bytes)
        said += f" Up to {lost} was lost, and a program that touches it gets SIGBUS."
    return said
