"""`memtrade swap serve`: checks the flags, then becomes the swap server's own executable."""

from pathlib import Path
from typing import Annotated

import typer

from memtrade_cli import lease_options as options
from memtrade_cli.connection import chosen_zone, connect
from memtrade_cli.output import ConfigOption, JsonOption, TokenOption, UrlOption
from memtrade_cli.swap import server
from memtrade_cli.transports import Transport, TransportOption
from memtrade_protocol.settings import Settings


def serve(
    size: Annotated[str, typer.Option("--size", metavar="SIZE", help="Of the device, as in 2GiB.")],
    socket: Annotated[Path, typer.Option(metavar="PATH", help="The Unix socket to listen on.")],
    durability: server.DurabilityOption = None,
    pool: server.PoolOption = "0",
    remote: server.RemoteOption = None,
    spill: server.SpillOption = "auto",
    compress: server.CompressOption = True,
    prefetch: server.PrefetchOption = True,
    transport: TransportOption = Transport.auto,
    timeout: server.TimeoutOption = None,
    patience: server.PatienceOption = None,
    as_swap: Annotated[
        bool,
        typer.Option("--as-swap", help="Lock memory and take the other steps that swap needs."),
    ] = False,
    duration: server.DurationOption = None,
    name: server.NameOption = "swap",
    zone: options.ZoneOption = None,
    risk: options.RiskOption = None,
    max_price: options.MaxPriceOption = None,
    max_latency: options.MaxLatencyOption = None,
    bandwidth: options.BandwidthOption = None,
    weight: options.WeightOption = None,
    queue: server.QueueOption = None,
    log_format: server.LogFormatOption = None,
    as_json: JsonOption = False,
    url: UrlOption = None,
    token: TokenOption = None,
    allow_http: server.AllowHttpOption = False,
    ca_file: server.CaFileOption = None,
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
    server.become_server(settings, Settings.load(config, log_format=log_format).log_format)
