"""`memtrade swap serve`: checks the flags, then becomes the swap server's own executable."""

from pathlib import Path
from typing import Annotated

import typer

from memtrade_cli import handover
from memtrade_cli import lease_options as options
from memtrade_cli.connection import chosen_zone, connect
from memtrade_cli.flags import (
    AllowHttpOption,
    CaFileOption,
    ConfigOption,
    JsonOption,
    LogFormatOption,
    TokenOption,
    UrlOption,
)
from memtrade_cli.swap import options as swap_options
from memtrade_cli.swap import server
from memtrade_cli.transports import Transport, TransportOption
from memtrade_protocol.settings import Settings


def serve(
    size: Annotated[str, typer.Option("--size", metavar="SIZE", help="Of the device, as in 2GiB.")],
    socket: Annotated[Path, typer.Option(metavar="PATH", help="The Unix socket to listen on.")],
    durability: swap_options.DurabilityOption = None,
    pool: swap_options.PoolOption = "0",
    remote: swap_options.RemoteOption = None,
    spill: swap_options.SpillOption = "auto",
    compress: swap_options.CompressOption = True,
    prefetch: swap_options.PrefetchOption = True,
    transport: TransportOption = Transport.auto,
    timeout: swap_options.TimeoutOption = None,
    patience: swap_options.PatienceOption = None,
    as_swap: Annotated[
        bool,
        typer.Option("--as-swap", help="Lock memory and take the other steps that swap needs."),
    ] = False,
    duration: swap_options.DurationOption = None,
    name: swap_options.NameOption = "swap",
    zone: options.ZoneOption = None,
    risk: options.RiskOption = None,
    max_price: options.MaxPriceOption = None,
    max_latency: options.MaxLatencyOption = None,
    bandwidth: options.BandwidthOption = None,
    weight: options.WeightOption = None,
    queue: swap_options.QueueOption = None,
    log_format: LogFormatOption = None,
    as_json: JsonOption = False,
    url: UrlOption = None,
    token: TokenOption = None,
    allow_http: AllowHttpOption = False,
    ca_file: CaFileOption = None,
    config: ConfigOption = None,
) -> None:
    """Serve encrypted, leased memory to NBD clients, until interrupted.

    The data lasts as long as the server does. Its lease is released on exit.
    """
    store = server.store_settings(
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
    with connect(url, token, config, allow_http=allow_http or None, ca_file=ca_file) as broker:
        settings = server.server_settings(
            broker, store, socket, as_swap=as_swap, prints_json=as_json
        )
    handover.become(
        server.EXECUTABLE, settings, Settings.load(config, log_format=log_format).log_format
    )
