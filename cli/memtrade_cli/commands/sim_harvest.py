"""`memtrade sim harvest`."""

from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from memtrade_cli import output
from memtrade_cli.flags import JsonOption
from memtrade_cli.progress import progress_bar
from memtrade_protocol.errors import InvalidInput
from memtrade_protocol.units import format_duration, parse_duration, parse_share, parse_size

if TYPE_CHECKING:
    from memtrade_sim.harvest.comparison import Comparison, Outcome

LONGEST_SECONDS = 30 * 86_400
FIGURES = ["Harvested", "Offered", "Slowdown", "Back-offs/day", "False alarms/day"]


class Workload(StrEnum):
    steady = "steady"
    noisy = "noisy"
    bursty = "bursty"
    daily = "daily"


def harvest(
    workload: Annotated[
        list[Workload] | None, typer.Option(help="May be repeated. Default: all four.")
    ] = None,
    duration: Annotated[str, typer.Option(metavar="DURATION", help="Simulated time.")] = "24h",
    chunk: Annotated[
        str, typer.Option(metavar="SIZE", help="The most to reclaim at once.")
    ] = "64MiB",
    cooling: Annotated[
        str, typer.Option(metavar="DURATION", help="How long memory must stay cold.")
    ] = "5m",
    threshold: Annotated[
        str, typer.Option(metavar="SHARE", help="The slowdown that counts as harm.")
    ] = "1%",
    sensitivity: Annotated[
        bool, typer.Option(help="Also try a quarter and four times each of those three.")
    ] = True,
    seed: int = 0,
    as_json: JsonOption = False,
) -> None:
    """Compare the harvester with the paper's rule, Senpai and TMO on modelled services."""
    from memtrade_producer.harvest.machine import HarvestPolicy
    from memtrade_sim.harvest.comparison import compare

    seconds = round(parse_duration(duration))
    if not 60 <= seconds <= LONGEST_SECONDS:
        raise InvalidInput(f"cannot simulate {duration}; give a duration from 1m to 30d")
    policy = HarvestPolicy(
        chunk_bytes=parse_size(chunk),
        cooling_seconds=parse_duration(cooling),
        threshold=parse_share(threshold),
    )
    names = [each.value for each in dict.fromkeys(workload or Workload)]
    with progress_bar("Simulating") as progress:
        found = compare(names, policy, seconds, seed, sensitivity=sensitivity, progress=progress)
    if as_json:
        output.print_json(found)
    else:
        _print(found, seconds)


def _print(found: "Comparison", seconds: int) -> None:
    output.print_line(f"Modelled 8 GiB services over {format_duration(seconds)}", "bold")
    rows = ([it.workload, it.rule, *_figures(it)] for it in found.rules)
    output.print_table(["Workload", "Rule", *FIGURES], rows, right=FIGURES)
    output.print_line("")
    output.print_line(
        "Target: at most 1% slowdown, and as much as any other rule within that", "bold"
    )
    output.print_report(
        {
            rule: f"missed on {', '.join(missed)}" if missed else "met on every workload"
            for rule, missed in found.target_missed.items()
        }
    )
    if found.sensitivity:
        output.print_line("")
        output.print_line("Memtrade's rule with one setting changed", "bold")
        rows = ([it.setting, it.workload, *_figures(it)] for it in found.sensitivity)
        output.print_table(["Setting", "Workload", *FIGURES], rows, right=FIGURES)


def _figures(outcome: "Outcome") -> list[str | None]:
    return [
        f"{outcome.harvested:.1%}",
        None if outcome.offered is None else f"{outcome.offered:.1%}",
        f"{outcome.slowdown:.2%}",
        f"{outcome.backoffs_per_day:,.0f}",
        f"{outcome.false_alarms_per_day:,.0f}",
    ]
