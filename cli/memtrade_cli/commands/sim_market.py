"""`memtrade sim market`."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from memtrade_cli import output
from memtrade_cli import trace_options as traces
from memtrade_cli.extras import needs_extra
from memtrade_cli.output import JsonOption, ReportOption
from memtrade_cli.progress import progress_bar
from memtrade_protocol.errors import InvalidInput
from memtrade_protocol.units import (
    GIB,
    SLAB_BYTES,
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
    from memtrade_sim.market import Outcome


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
    policy: Annotated[str, typer.Option(help="The price policy.")] = "fixed",
    seed: int = 0,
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
        from memtrade_sim.parallel import run_all
        from memtrade_sim.report import check_report_path

    check_report_path(report)
    load_policy(policy)
    term_seconds = parse_duration(term)
    if term_seconds <= 0:
        raise InvalidInput(f"--term cannot be {term}; give a duration such as 10m")
    split = Split(parse_share(consumers), parse_share(keep), term_seconds, parse_share(risk))
    producer_sizes = [_machine_bytes(size) for size in producer_memory or [None]]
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
    prices, price_note = _spot_history(spot, read.days, seed)
    with progress_bar("Forecasting") as progress:
        fleet = split_fleet(read, split, progress)
    rules = Rules(term_seconds, prices, policy, seed=seed)
    with progress_bar("Trading") as progress:
        fleets = [fleet.resized(size, consumer_size) for size in producer_sizes]
        outcomes = run_all(partial(replay, rules=rules), fleets, progress)
    notes = [
        *read.describe(),
        price_note,
        f"{len(fleet.consumer_bytes):,} consumers lease from {len(fleet.producer_bytes):,} "
        f"producers for {format_duration(fleet.seconds)} after the warm-up",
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


def _spot_history(spot: str | None, days: float, seed: int) -> tuple["SpotHistory", str]:
    from memtrade_broker.pricing.spot import SpotHistory, read_spot_history
    from memtrade_sim.spot import generated_spot_history

    if spot is None:
        return generated_spot_history(days, seed), "No --spot given, so spot prices are generated"
    try:
        price = parse_usd(spot)
    except InvalidInput:
        history = read_spot_history(spot)
        return history, history.describe()
    return SpotHistory([0], [price], 0), f"Memory costs {format_usd(price)} per GiB-hour to own"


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
            "Its cost at spot": format_rounded_usd(it.owning_nanousd),
            "Rent paid instead": format_rounded_usd(it.rent_nanousd),
            "Saving": percent(it.saving),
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
        memory[f"served by {size}"] = hours, [it.served_bytes / GIB for it in outcome.steps]
        use[f"with leases, {size}"] = hours, [100 * it.busy_share for it in outcome.steps]
    plots = [
        Plot("Consumers' use beyond their own memory", "Hours", "GiB", memory),
        Plot("Utilisation of producers' memory", "Hours", "%", use),
    ]
    write_report(path, "Market simulation", notes, [Table("Results", *_table(outcomes))], plots)
