"""`memtrade quote`."""

import typer
from rich.text import Text

from memtrade_cli import lease_options as options
from memtrade_cli import output
from memtrade_cli.amounts import format_price, format_slabs
from memtrade_cli.commands.price import format_spot, warn_of_old_spot
from memtrade_cli.connection import chosen_zone, connect
from memtrade_cli.flags import ConfigOption, JsonOption, TokenOption, UrlOption
from memtrade_protocol.models import Quote
from memtrade_protocol.units import counted, format_duration, format_usd

_TIER_NEEDS = (
    "it needs producers with room on one of this machine's fabrics, the kind slabs, "
    "and no --bandwidth"
)

app = typer.Typer()


@app.command()
def quote(
    size: options.SizeArgument,
    duration: options.DurationOption = options.DEFAULT_DURATION,
    kind: options.KindOption = options.Kind.slabs,
    tier: options.TierOption = options.Tier.auto,
    min_size: options.MinSizeOption = None,
    zone: options.ZoneOption = None,
    spread: options.SpreadOption = 1,
    durability: options.DurabilityOption = None,
    risk: options.RiskOption = None,
    max_price: options.MaxPriceOption = None,
    max_latency: options.MaxLatencyOption = None,
    bandwidth: options.BandwidthOption = None,
    weight: options.WeightOption = None,
    as_json: JsonOption = False,
    url: UrlOption = None,
    token: TokenOption = None,
    config: ConfigOption = None,
) -> None:
    """Show what a lease would cost and whether it can be had. Reserves nothing."""
    request = options.lease_request(
        size,
        duration,
        kind=kind.value,
        min_size=min_size,
        zone=chosen_zone(zone, config),
        spread=spread,
        durability=durability,
        risk=risk,
        max_price=max_price,
        max_latency=max_latency,
        bandwidth=bandwidth,
        weight=weight,
        **options.tier_fields(tier, config),
    )
    with connect(url, token, config) as broker:
        found = broker.quote(request)
    if as_json:
        output.print_json(found)
    else:
        _print_quote(found, request.max_price_nanousd_per_gib_hour)


def _print_quote(found: Quote, cap: int | None) -> None:
    limit = found.constraint
    if limit == "price":
        is_over_cap = cap is not None and found.price_nanousd_per_gib_hour > cap
        limit += ": it is above --max-price" if is_over_cap else ": producers' floors are higher"
    elif limit == "kind":
        limit += f": too few producers serve {found.kind} leases"
    elif limit == "tier":
        limit += f": {_TIER_NEEDS}"
    elif limit == "durability":
        limit += ": too few distinct producers have memory free"
    risk = f"{found.risk * 100:g}% of sold memory revoked early"
    if found.unforecast_slabs:
        risk += f"; no forecast backs it yet for {format_slabs(found.unforecast_slabs)}"
    transfer = (
        f"{format_usd(found.transfer_nanousd_per_gb)} per GB that crosses zones, not in the total"
    )
    supply = f"{format_slabs(found.available_slabs)} on {counted(found.producers, 'producer')}"
    output.print_report(
        {
            "Size": f"{format_slabs(found.slabs)} ({counted(found.slabs, 'slab')})",
            "Kind": found.kind,
            "Tier": found.tier,
            **options.describe_durability(found),
            "Term": format_duration(found.duration_seconds),
            "Zone": found.zone,
            "Price": format_price(found.price_nanousd_per_gib_hour),
            "Total": Text(format_usd(found.total_nanousd), "bold"),
            "Saving": f"{found.saving:.0%} against spot at {format_spot(found)}",
            "Transfer": transfer if found.transfer_nanousd_per_gb else "no fee",
            "Risk": risk,
            "Available": supply,
            "Can be placed": output.cell(f"no, limited by {limit}", "yellow")
            if limit
            else Text("yes", "green"),
        }
    )
    warn_of_old_spot(found.spot_error)
