"""The flags that the commands on a producer's machine share."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from memtrade_cli.flags import option
from memtrade_protocol.errors import InvalidInput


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
