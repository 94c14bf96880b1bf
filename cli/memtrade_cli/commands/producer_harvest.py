"""`memtrade producer harvest`, and the options and reports that `producer run` shares with it."""

import logging
import math
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from memtrade_cli.flags import ConfigOption, option
from memtrade_cli.output import print_table, printable
from memtrade_protocol import logs
from memtrade_protocol.errors import InvalidInput
from memtrade_protocol.units import format_size, parse_duration

if TYPE_CHECKING:
    from memtrade_producer.harvest.reports import Event, ServiceStatus


def _harvesting(metavar: str, meaning: str, *names: str) -> Any:
    return option(metavar, meaning, *names, panel="Harvesting")


StateDirOption = Annotated[
    Path | None, option("DIR", "The agent's own. Default: ~/.local/state/memtrade/producer.")
]
KernelRootOption = Annotated[Path | None, option("DIR", "Where proc/ and sys/ are. Default: /.")]
CommandArgument = Annotated[
    list[str] | None,
    typer.Argument(metavar="[-- COMMAND...]", help="Start this in a new cgroup, and harvest it."),
]
CgroupOption = Annotated[
    list[str] | None, _harvesting("PATH", "A cgroup to harvest. May be repeated.", "--cgroup")
]
UnitOption = Annotated[
    list[str] | None, _harvesting("NAME", "A systemd unit to harvest. May be repeated.", "--unit")
]
ChunkOption = Annotated[str | None, _harvesting("SIZE", "Taken in one step. Default: 64MiB.")]
CoolingOption = Annotated[
    str | None, _harvesting("DURATION", "How long memory must stay cold. Default: 5m.")
]
EpochOption = Annotated[str | None, _harvesting("DURATION", "Between decisions. Default: 1s.")]
RuleOption = Annotated[str | None, _harvesting("default|p99", "The test for harm.")]
ThresholdOption = Annotated[
    str | None, _harvesting("SHARE", "The slowdown that counts as harm. Default: 1%.")
]
MetricOption = Annotated[
    str | None, _harvesting("SOURCE", "The service's own metric: a URL, a file or unix:PATH.")
]
SeriesOption = Annotated[
    str | None, _harvesting("SELECTOR", 'For a Prometheus URL: name{label="value"}.')
]
BetterOption = Annotated[str | None, _harvesting("higher|lower", "Which way the metric is better.")]
SwapOption = Annotated[
    str | None,
    _harvesting("KIND", "Set up zram:SIZE, silo:DEVICE or silo:FILE:SIZE. Default: what is there."),
]


def named_services(
    cgroups: list[str] | None,
    units: list[str] | None,
    command: list[str] | None,
    **metric: str | None,
) -> list[dict[str, Any]] | None:
    """The services on the command line, which replace those in the config file."""
    # A stray word, as in `--unit nginx redis-server`, must not start a program.
    if command and sys.argv[-len(command) - 1 :] != ["--", *command]:
        raise InvalidInput(f"{command[0]!r} belongs to no flag; to start a command, put -- first")
    services: list[dict[str, Any]] = [{"cgroup": path} for path in cgroups or []]
    services += [{"unit": unit} for unit in units or []]
    services += [{"command": command}] if command else []
    if any(metric.values()) and len(services) != 1:
        raise InvalidInput("a metric is one service's; name one here, or several in a config file")
    return [service | metric for service in services] or None


def start_logging(log_format: logs.LogFormat) -> None:
    logs.configure(log_format)
    logging.getLogger("memtrade_producer").setLevel(logging.INFO)


def harvest(
    command: CommandArgument = None,
    cgroups: CgroupOption = None,
    units: UnitOption = None,
    chunk: ChunkOption = None,
    cooling: CoolingOption = None,
    epoch: EpochOption = None,
    rule: RuleOption = None,
    threshold: ThresholdOption = None,
    metric: MetricOption = None,
    series: SeriesOption = None,
    better: BetterOption = None,
    swap: SwapOption = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Say what would be taken, and take nothing.")
    ] = False,
    period: Annotated[
        str | None, option("DURATION", "Stop after this long. Default: never.", "--for")
    ] = None,
    state_dir: StateDirOption = None,
    kernel_root: KernelRootOption = None,
    config: ConfigOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object a line.")] = False,
) -> None:
    """Take idle memory from the services that you name, without lending it. Needs no broker."""
    from memtrade_producer.harvest import alone
    from memtrade_producer.service.files import load_settings

    settings = load_settings(
        config,
        services=named_services(
            cgroups, units, command, metric=metric, series=series, better=better
        ),
        chunk=chunk,
        cooling=cooling,
        epoch=epoch,
        rule=rule,
        threshold=threshold,
        swap=swap,
        state_dir=state_dir,
        kernel_root=kernel_root,
    )
    start_logging(settings.log_format)
    status = alone.run(
        settings,
        lambda event: print(event.model_dump_json() if as_json else _line(event), flush=True),
        dry_run=dry_run,
        for_seconds=math.inf if period is None else parse_duration(period),
        keep_stdout=as_json,
    )
    raise typer.Exit(status)


def _line(event: "Event") -> str:
    return printable(f"{time.strftime('%H:%M:%S', time.localtime(event.time))} {event.text}")


def print_services(services: Sequence["ServiceStatus"]) -> None:
    slow = ["On slow nodes"] if any(each.slow_bytes for each in services) else []
    amounts = ["Memory", *slow, "Taken", "Offered", "Stall", "Back-offs"]
    rows = [
        (
            each.name,
            format_size(each.usage_bytes),
            *(format_size(each.slow_bytes) for _ in slow),
            *map(format_size, (each.taken_bytes, each.offered_bytes)),
            each.stall_text,
            each.backoffs,
            f"{each.phase}: {each.reason}",
        )
        for each in services
    ]
    print_table(["Service", *amounts, "Now"], rows, right=amounts)
