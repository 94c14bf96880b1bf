"""`memtrade sim forecast`."""

import csv
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from memtrade_cli import output, trace_options
from memtrade_cli.extras import needs_extra
from memtrade_cli.flags import JsonOption, ReportOption
from memtrade_cli.progress import progress_bar
from memtrade_protocol.errors import InvalidInput
from memtrade_protocol.units import format_duration, parse_duration, parse_share

if TYPE_CHECKING:
    from memtrade_sim.forecast import Replay, Score

FIGURES = ["Yield", "Revoked"]
REPORTED_MACHINES = 20


def forecast(
    trace: trace_options.TraceArgument = None,
    horizon: Annotated[str, typer.Option(metavar="DURATION", help="The length of a lease.")] = "1h",
    risk: Annotated[
        str, typer.Option(metavar="SHARE", help="How much of what is sold may be revoked.")
    ] = "1%",
    offers: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write every offer as CSV.")
    ] = None,
    report: ReportOption = None,
    days: trace_options.DaysOption = None,
    machines: trace_options.MachinesOption = None,
    complete: trace_options.CompleteOption = False,
    capacity: trace_options.CapacityOption = None,
    column: trace_options.ColumnOption = None,
    unit: trace_options.UnitOption = None,
    dates: trace_options.DatesOption = None,
    seed: Annotated[int, typer.Option(min=0, help="For the generated fleet.")] = 0,
    as_json: JsonOption = False,
) -> None:
    """Replay the broker's forecaster over a memory trace, beside simple rules."""
    with needs_extra("sim"):
        import statsmodels  # noqa: F401  (A worker would only miss it much later.)

        from memtrade_sim.forecast import replay_all

    horizon_seconds, risk_share = parse_duration(horizon), parse_share(risk)
    if horizon_seconds <= 0:
        raise InvalidInput(f"a lease cannot last {horizon}; give a --horizon such as 1h")
    _check_outputs(trace, offers, report)
    loaded = trace_options.load_trace(
        trace,
        days=days,
        machines=machines,
        complete=complete,
        capacity=capacity,
        column=column,
        unit=unit,
        dates=dates,
        seed=seed,
    )
    with progress_bar("Forecasting") as progress:
        replays = replay_all(loaded.machines, horizon_seconds, risk_share, progress)
    notes = loaded.describe()
    if skipped := len(loaded.machines) - len(replays):
        notes.append(f"Machines left out as shorter than the warm-up and a lease: {skipped:,}")
    title = f"Leases of {format_duration(horizon_seconds)} at a risk of {risk_share * 100:g}%"
    if offers:
        _write_offers(offers, replays)
    if report:
        _write_report(report, title, notes, replays)
    if as_json:
        asked = {"risk": risk_share, "horizon_seconds": horizon_seconds}
        read = {"format": loaded.format, "dropped": loaded.dropped, "notes": notes}
        output.print_json(_figures(replays, risk_share) | asked | read)
    else:
        _print(title, notes, replays, risk_share)


def _check_outputs(trace: Path | None, offers: Path | None, report: Path | None) -> None:
    from memtrade_sim.report import check_report_path

    check_report_path(offers, trace)
    check_report_path(report, trace)
    paths = [path.resolve() for path in (trace, offers, report) if path]
    if len(set(paths)) < len(paths):
        raise InvalidInput("one file would overwrite another; give each output its own name")
    if report:
        with needs_extra("sim"):
            import matplotlib  # noqa: F401


def _totals(replays: "list[Replay]") -> "dict[str, Score]":
    from memtrade_sim.forecast import Score

    return {rule: Score.total(it.scores[rule] for it in replays) for rule in replays[0].scores}


def _figures(replays: "list[Replay]", risk: float) -> dict[str, object]:
    from memtrade_sim.forecast import OURS

    totals = _totals(replays)
    ours = totals.pop(OURS)
    return {
        "yield": ours.yield_share,
        "revoked": ours.revoked_share,
        "leases": ours.leases,
        "machines": len(replays),
        "machines_over_risk": sum(it.scores[OURS].revoked_share > risk for it in replays),
        "simple_rules": [
            {"rule": rule, "yield": score.yield_share, "revoked": score.revoked_share}
            for rule, score in totals.items()
        ],
    }


def _row(label: str, score: "Score") -> list[str]:
    return [label, f"{score.yield_share:.2%}", f"{score.revoked_share:.2%}"]


def _print(title: str, notes: list[str], replays: "list[Replay]", risk: float) -> None:
    for note in notes:
        output.print_line(note, "dim")
    output.print_line(title, "bold")
    rows = (_row(rule, score) for rule, score in _totals(replays).items())
    output.print_table(["Rule", *FIGURES], rows, right=FIGURES)
    output.print_line("Yield is of the memory that stayed free; revoked is of what was offered.")
    over = _figures(replays, risk)["machines_over_risk"]
    output.print_line(f"Machines that alone went over the risk: {over} of {len(replays)}")


def _write_offers(path: Path, replays: "list[Replay]") -> None:
    with path.open("w", newline="", encoding="utf-8", errors="replace") as file:
        writer = csv.writer(file)
        writer.writerow(["machine", "step", "offer", "actual"])
        for it in replays:
            # A spreadsheet would run such a name as a formula.
            is_formula = it.name.lstrip().startswith(tuple("=+-@")) or it.name[:1] in "\t\r\n"
            name = f"'{it.name}" if is_formula else it.name
            leases = zip(it.steps, it.offers.tolist(), it.actuals.tolist(), strict=True)
            writer.writerows([name, step, f"{o:.9g}", f"{m:.9g}"] for step, o, m in leases)


def _write_report(path: Path, title: str, notes: list[str], replays: "list[Replay]") -> None:
    from memtrade_sim.forecast import OURS
    from memtrade_sim.memory_trace.model import STEPS_PER_DAY
    from memtrade_sim.report import Plot, Table, write_report

    def over_time(which: str, it: "Replay") -> Plot:
        days = [step / STEPS_PER_DAY for step in it.steps]
        lines = {"lowest free": (days, it.actuals * 100), "offered": (days, it.offers * 100)}
        return Plot(f"{which}: {it.name}", "day", "% of memory", lines)

    ranked = sorted(replays, key=lambda it: -it.scores[OURS].revoked_share)
    worst = [_row(it.name, it.scores[OURS]) for it in ranked[:REPORTED_MACHINES]]
    tables = [
        Table("Rules", ["Rule", *FIGURES], [_row(*each) for each in _totals(replays).items()]),
        Table("The machines with most revoked", ["Machine", *FIGURES], worst),
    ]
    plots = [over_time("The median machine", ranked[len(ranked) // 2])]
    if len(ranked) > 1:
        plots.append(over_time("The machine with most revoked", ranked[0]))
    write_report(path, title, notes, tables, plots)
