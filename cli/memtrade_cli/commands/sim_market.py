"""`memtrade sim market`."""

import math
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from memtrade_cli import output
from memtrade_cli import trace_options as traces
from memtrade_cli.extras import needs_extra
from memtrade_cli.flags import JsonOption, ReportOption
from memtrade_cli.progress import progress_bar
from memtrade_protocol.errors import InvalidInput
from memtrade_protocol.units import (
    GIB,
    SLAB_BYTES,
    counted,
    format_duration,
    format_rounded_usd,
    format_size,
    format_usd,
    parse_duration,
    parse_share,
    parse_size,
    parse_usd,
)

if TYPE_CHECKING:
    from memtrade_broker.pricing.spot import SpotHistory
    from memtrade_sim.market import Fleet, Outcome, Rules, Split


def _spot(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text, rich_help_panel="Spot history")


def market(
    trace: traces.TraceArgument = None,
    consumers: Annotated[
        str, typer.Option(metavar="SHARE", help="How many machines, fullest first, consume.")
    ] = "50%",
    keep: Annotated[
        str, typer.Option(metavar="SHARE", help="How much of its median use a consumer owns.")
    ] = "100%",
    producer_memory: Annotated[
        list[str] | None,
        typer.Option(metavar="SIZE", help="Give every producer this much. May be repeated."),
    ] = None,
    consumer_memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Give every consumer this much.")
    ] = None,
    term: Annotated[str, typer.Option(metavar="DURATION", help="Of each lease.")] = "10m",
    risk: Annotated[str, typer.Option(metavar="SHARE", help="The market's risk.")] = "1%",
    spot: Annotated[
        str | None,
        typer.Option(
            metavar="FILE|USD", help="A spot history, or dollars per GiB-hour. Default: generated."
        ),
    ] = None,
    zone: Annotated[str | None, _spot("ZONE", "Default: the cheapest.")] = None,
    instance_type: Annotated[str | None, _spot("TYPE", "Default: the cheapest per GiB.")] = None,
    instance_memory: Annotated[str | None, _spot("SIZE", "If its name does not tell.")] = None,
    instances: Annotated[str | None, _spot("FILE", "Sizes as JSON, or 'aws' for the API.")] = None,
    policy: Annotated[str, typer.Option(help="The price policy.")] = "fixed",
    seed: Annotated[
        int, typer.Option(help="For what is generated, and the order of requests.")
    ] = 0,
    report: ReportOption = None,
    as_json: JsonOption = False,
    days: traces.DaysOption = None,
    machines: traces.MachinesOption = None,
    complete: traces.CompleteOption = False,
    capacity: traces.CapacityOption = None,
    column: traces.ColumnOption = None,
    unit: traces.UnitOption = None,
    dates: traces.DatesOption = None,
) -> None:
    """What a fleet would save if its fullest machines leased their peaks from the others."""
    with needs_extra("sim"):
        from memtrade_broker.pricing.plugins import load_policy
        from memtrade_sim.market import Rules, Split, replay, split_fleet
        from memtrade_sim.memory_trace import STEP_SECONDS
        from memtrade_sim.parallel import run_all
        from memtrade_sim.report import check_report_path

    check_report_path(report, trace, Path(spot) if spot else None)
    load_policy(policy)
    term_seconds = parse_duration(term)
    if term_seconds <= 0:
        raise InvalidInput(f"--term cannot be {term}; give a duration such as 10m")
    term_seconds = math.ceil(term_seconds / STEP_SECONDS) * STEP_SECONDS
    split = Split(parse_share(consumers), parse_share(keep), term_seconds, parse_share(risk))
    producer_sizes = [_machine_bytes(size) for size in producer_memory or []] or [None]
    consumer_size = _machine_bytes(consumer_memory)
    read = traces.load_trace(
        trace,
        days=days,
        machines=machines,
        complete=complete,
        capacity=capacity,
        column=column,
        unit=unit,
        dates=dates,
        seed=seed,
        default_machines=40,
        default_days=4,
    )
    prices, price_note = _spot_history(
        spot, read.days, seed, dates,
        zone=zone, instance_type=instance_type, instance_memory=instance_memory,
        instances=instances,
    )  # fmt: skip
    with progress_bar("Forecasting") as progress:
        fleet = split_fleet(read, split, progress)
    rules = Rules(term_seconds, prices, policy, seed=seed)
    with progress_bar("Trading") as progress:
        fleets = [fleet.resized(size, consumer_size) for size in producer_sizes]
        outcomes = run_all(partial(replay, rules=rules), fleets, progress)
    notes = [
        *read.describe(),
        price_note,
        *_describe(fleet, split, rules),
    ]
    if report:
        _write_report(report, notes, outcomes)
    if as_json:
        figures = [{k: v for k, v in vars(it).items() if k != "steps"} for it in outcomes]
        output.print_json({"notes": notes, "dropped": read.dropped, "markets": figures})
        return
    for note in notes:
        output.print_line(note, "dim")
    columns, rows = _table(outcomes)
    output.print_table(columns, rows, right=columns[1:])


def _machine_bytes(size: str | None) -> int | None:
    size_bytes = None if size is None else parse_size(size)
    if size_bytes is not None and size_bytes < SLAB_BYTES:
        raise InvalidInput(f"a machine of {size} holds no slab; give a size such as 64GiB")
    return size_bytes


def _spot_history(
    spot: str | None, days: float, seed: int, dates: traces.DateOrder | None, **choice: Any
) -> tuple["SpotHistory", str]:
    from memtrade_broker.pricing.spot import SpotHistory, read_spot_history
    from memtrade_sim.spot import generated_spot_history

    price = None
    with suppress(InvalidInput):
        price = parse_usd(spot or "")
    if spot is not None and price is None:
        day_first = None if dates is None else dates is traces.DateOrder.day_first
        history = read_spot_history(spot, day_first=day_first, **choice)
        return history, history.describe()
    if any(choice.values()):
        raise InvalidInput("--zone and the --instance flags describe a file; name it with --spot")
    if price is None:
        return generated_spot_history(days, seed), "No --spot given, so spot prices are generated"
    if price == 0:
        raise InvalidInput(f"--spot cannot be {spot}; give dollars per GiB-hour, such as 0.003")
    return SpotHistory([0], [price], 0), f"Memory costs {format_usd(price)} per GiB-hour to own"


def _describe(fleet: "Fleet", split: "Split", rules: "Rules") -> list[str]:
    from memtrade_sim.market.fleet import WARM_UP_STEPS
    from memtrade_sim.memory_trace.model import STEP_SECONDS

    notes = [
        f"{counted(len(fleet.consumer_bytes), 'consumer')} and "
        f"{counted(len(fleet.producer_bytes), 'producer')} trade for "
        f"{format_duration(fleet.seconds)}, after a warm-up of "
        f"{format_duration(fleet.warm_up_seconds)}",
        f"A consumer owns {split.kept_share:.0%} of its median use, and leases the rest for "
        f"{format_duration(split.term_seconds)} at a time",
    ]
    if fleet.warm_up_seconds < WARM_UP_STEPS * STEP_SECONDS:
        notes.append("The warm-up is cut short; a trace of 4 days or more gives better forecasts")
    if rules.spot.records and rules.spot.end_seconds - rules.spot.start_seconds < fleet.seconds:
        notes.append("The spot history is shorter than the trading, so its last price holds")
    return notes


def _table(outcomes: list["Outcome"]) -> tuple[list[str], list[list[object]]]:
    def percent(share: float | None, digits: int = 1) -> str | None:
        return None if share is None else f"{share:.{digits}%}"

    figures = [
        {
            "Requests": f"{it.requests:,}",
            "Filled whole": percent(it.filled),
            "Filled in part": percent(it.partly_filled),
            "Need served": percent(it.need_served),
            "Producers' utilisation before": percent(it.utilisation_before),
            "Producers' utilisation after": percent(it.utilisation_after),
            "Slabs revoked": percent(it.revoked, 2),
            "Memory not bought": format_size(it.avoided_bytes),
            "As a share of the fleet's": percent(it.avoided_share),
            "Its cost at spot": format_rounded_usd(it.owning_nanousd),
            "Rent paid instead": format_rounded_usd(it.rent_nanousd),
            "Saving on that cost": percent(it.saving),
        }
        for it in outcomes
    ]
    columns = ["Producers' memory", *(format_size(it.producer_bytes) for it in outcomes)]
    return columns, [[name, *(it[name] for it in figures)] for name in figures[0]]


def _write_report(path: Path, notes: list[str], outcomes: list["Outcome"]) -> None:
    from memtrade_sim.market.replay import STEP_HOURS
    from memtrade_sim.report import Plot, Table, write_report

    first = outcomes[0].steps
    hours = [step * STEP_HOURS for step in range(len(first))]
    memory = {"needed": (hours, [it.needed_bytes / GIB for it in first])}
    use = {"owners alone": (hours, [100 * it.owner_share for it in first])}
    for outcome in outcomes:
        size = format_size(outcome.producer_bytes)
        memory[f"served, {size} of producers"] = (
            hours,
            [it.served_bytes / GIB for it in outcome.steps],
        )
        use[f"with leases, {size}"] = hours, [100 * it.busy_share for it in outcome.steps]
    plots = [
        Plot("Consumers' use beyond their own memory", "Hours", "GiB", memory, against_first=True),
        Plot("Utilisation of producers' memory", "Hours", "%", use, against_first=True),
    ]
    write_report(path, "Market simulation", notes, [Table("Results", *_table(outcomes))], plots)
