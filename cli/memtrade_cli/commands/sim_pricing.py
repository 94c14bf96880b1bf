"""`memtrade sim pricing`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from memtrade_cli import output, trace_options
from memtrade_cli.extras import needs_extra
from memtrade_cli.flags import JsonOption, ReportOption
from memtrade_cli.progress import progress_bar
from memtrade_protocol.errors import InvalidInput
from memtrade_protocol.units import MIB, SLAB_BYTES, format_size, parse_share, parse_size

if TYPE_CHECKING:
    from memtrade_broker.pricing.spot import SpotHistory
    from memtrade_sim.miss_curves import MissCurves
    from memtrade_sim.pricing import Comparison

MOST_CONSUMERS = 1_000_000
GENERATED_CURVES = 36
UNSCALED = "trace"


def _path(text: str, panel: str | None = None) -> Any:
    return typer.Option(metavar="PATH", help=text, rich_help_panel=panel)


def _spot(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text, rich_help_panel="Spot prices")


PolicyOption = Annotated[
    list[str] | None,
    typer.Option(
        "--policy",
        metavar="POLICY",
        help="fixed, fixed:SHARE, revenue, volume, an entry point or file.py:Class. "
        "May be repeated. Default: fixed, revenue and volume.",
    ),
]
ScaleOption = Annotated[
    str,
    typer.Option(
        metavar="SIZE",
        help=f"Scale the supply to this mean, or give '{UNSCALED}' to leave it as it is.",
    ),
]


def pricing(
    supply: Annotated[Path | None, _path("A trace of memory use. Default: generated.")] = None,
    spot: Annotated[Path | None, _path("A spot price history. Default: generated.")] = None,
    curves: Annotated[Path | None, _path("Miss-ratio curves. Default: generated.")] = None,
    curve_stats: Annotated[Path | None, _path("Twitter's table, if not beside the curves.")] = None,
    policy: PolicyOption = None,
    consumers: Annotated[int, typer.Option(min=1, max=MOST_CONSUMERS)] = 10_000,
    supply_per_consumer: ScaleOption = "1GiB",
    risk: Annotated[str, typer.Option(metavar="SHARE", help="Of revocation.")] = "1%",
    seed: int = 0,
    zone: Annotated[str | None, _spot("ZONE", "Default: the cheapest.")] = None,
    instance_type: Annotated[str | None, _spot("TYPE", "Default: the cheapest per GiB.")] = None,
    instance_memory: Annotated[str | None, _spot("SIZE", "If its name does not tell.")] = None,
    instances: Annotated[str | None, _spot("FILE", "Sizes as JSON, or 'aws' for the API.")] = None,
    days: trace_options.DaysOption = None,
    machines: trace_options.MachinesOption = None,
    complete: trace_options.CompleteOption = False,
    capacity: trace_options.CapacityOption = None,
    column: trace_options.ColumnOption = None,
    unit: trace_options.UnitOption = None,
    dates: trace_options.DatesOption = None,
    csv: Annotated[Path | None, _path("Write each step of each policy as CSV.")] = None,
    report: ReportOption = None,
    as_json: JsonOption = False,
) -> None:
    """Compare price policies on the same consumers, supply and spot prices."""
    with needs_extra("sim"):
        from memtrade_sim.pricing import compare, replay_conditions
        from memtrade_sim.pricing.comparison import DEFAULT_POLICIES
        from memtrade_sim.pricing.trading import objective_of

    _check_outputs([csv, report], inputs=[supply, spot, curves, curve_stats])
    policies = [it.strip() for it in policy or DEFAULT_POLICIES]
    for spec in policies:
        objective_of(spec)
    mean_bytes, risk_share = _parse_scale(supply_per_consumer), _parse_risk(risk)
    shapes = _load_curves(curves, curve_stats, seed)
    trace = trace_options.load_trace(
        supply, days=days, machines=machines, complete=complete, capacity=capacity,
        column=column, unit=unit, dates=dates, seed=seed, default_machines=10, default_days=4,
    )  # fmt: skip
    history = _load_spot(
        spot, trace.days, seed, dates,
        zone=zone, instance_type=instance_type, instance_memory=instance_memory,
        instances=instances,
    )  # fmt: skip
    with progress_bar("Forecasting the supply") as progress:
        conditions = replay_conditions(trace, history, risk_share, progress)
    with progress_bar("Trading") as progress:
        found = compare(
            conditions, shapes.curves, policies, consumers=consumers,
            supply_per_consumer_bytes=mean_bytes, seed=seed, progress=progress,
        )  # fmt: skip
    notes = [*trace.describe(), _describe_supply(found), _describe_spot(history, spot, trace.days)]
    notes.append(f"{consumers:,} consumers on {shapes.describe()}")
    notes.append(f"Mean hit ratio on local memory alone: {found.local_hit_ratio:.1%}")
    dropped = {"supply": trace.dropped, "spot": history.dropped, "curves": shapes.dropped}
    _show(found, notes, {"consumers": consumers, "seed": seed, "dropped": dropped}, as_json)
    _save(found, notes, csv, report)


def _check_outputs(outputs: list[Path | None], inputs: list[Path | None]) -> None:
    from memtrade_sim.report import check_report_path

    taken = {it.resolve() for it in inputs if it}
    for path in filter(None, outputs):
        check_report_path(path)
        if path.resolve() in taken:
            raise InvalidInput(f"{path} is named twice and would be overwritten; name another file")
        taken.add(path.resolve())


def _parse_scale(text: str) -> int | None:
    if text.strip().lower() == UNSCALED:
        return None
    if not MIB <= (size_bytes := parse_size(text)) <= MIB * MIB:
        raise InvalidInput(f"--supply-per-consumer cannot be {text}; give from 1MiB to 1TiB")
    return size_bytes


def _parse_risk(text: str) -> float:
    if not 0 < (risk := parse_share(text)) <= 0.5:
        raise InvalidInput(f"--risk cannot be {text}; give a share above 0 and up to 50%")
    return risk


def _load_curves(path: Path | None, stats: Path | None, seed: int) -> "MissCurves":
    from memtrade_sim.miss_curves import generated_miss_curves, read_miss_curves

    if path is None and stats:
        raise InvalidInput("--curve-stats describes curves; name them with --curves")
    return read_miss_curves(path, stats) if path else generated_miss_curves(GENERATED_CURVES, seed)


def _load_spot(
    path: Path | None, days: float, seed: int, dates: trace_options.DateOrder | None, **choice: Any
) -> "SpotHistory":
    from memtrade_broker.pricing.spot import read_spot_history
    from memtrade_sim.spot import generated_spot_history

    if path:
        day_first = None if dates is None else dates is trace_options.DateOrder.day_first
        return read_spot_history(path, day_first=day_first, **choice)
    if any(choice.values()):
        raise InvalidInput("--zone and the --instance flags describe spot prices; give --spot")
    return generated_spot_history(days, seed)


def _describe_spot(history: "SpotHistory", path: Path | None, days: float) -> str:
    if path is None:
        return "No spot prices given, so these are generated"
    short = history.end_seconds - history.start_seconds < days * 86_400
    return history.describe() + ("; the last price holds until the supply ends" if short else "")


def _describe_supply(found: "Comparison") -> str:
    mean = format_size(found.conditions.offered_slabs.mean() * SLAB_BYTES)
    line = f"On offer at {found.conditions.risk * 100:g}% risk: {mean} on average"
    if found.supply_scale == 1:
        return line
    return f"{line}, scaled {found.supply_scale:,.2f}x (--supply-per-consumer {UNSCALED} does not)"


def _show(found: "Comparison", notes: list[str], inputs: dict[str, Any], as_json: bool) -> None:
    from memtrade_sim.pricing import display

    if as_json:
        figures = {
            "steps": len(found.conditions.offered_slabs),
            "supply_scale": found.supply_scale,
            "local_hit_ratio": found.local_hit_ratio,
            "policies": found.outcomes,
        }
        output.print_json(inputs | figures | {"notes": notes})
        return
    for note in notes:
        output.print_line(note)
    output.print_line("")
    table = display.summary(found)
    output.print_table(table.columns, table.rows, right=table.columns[1:])
    output.print_line(display.LEGEND, "dim")


def _save(found: "Comparison", notes: list[str], csv: Path | None, report: Path | None) -> None:
    from memtrade_sim.pricing import display
    from memtrade_sim.report import write_report

    if csv:
        display.write_steps(csv, found)
    if report:
        tables, plots = [display.summary(found)], display.plots(found)
        with needs_extra("sim"):
            write_report(report, "Price policies", [*notes, display.LEGEND], tables, plots)
